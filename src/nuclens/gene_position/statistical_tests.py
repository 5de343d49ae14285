"""Hypothesis tests for a shift in radial position.

The permutation test and the prediction interval treat the patient as the independent unit. The pooled
Kolmogorov-Smirnov test of Cukierski et al. 2012 treats every spot as independent.
"""

import math
from dataclasses import dataclass
from enum import StrEnum
from itertools import combinations
from typing import Literal

import numpy as np
import pandas as pd
from scipy.special import stdtr, stdtrit
from scipy.stats import kstwo

from nuclens.core.array_types import Array

_MAX_PERMUTATIONS = 20_000
_MIN_PATIENTS = 3
_UPPER_QUANTILE = 0.975
_VARIANCE_EPSILON = 1e-24
_TIE_TOLERANCE = 1e-9


class UndecidedReason(StrEnum):
    """The reason why a comparison has no result. A value is the format string of the `note` column."""

    TOO_FEW_NUCLEI = "too few nuclei: {min_nuclei} are needed"
    TOO_FEW_PATIENTS = "too few patients"
    TOO_FEW_REFERENCE_PATIENTS = "too few reference patients"
    NO_COMMON_BATCH = "no batch holds both groups"
    NO_REFERENCE_IN_BATCH = "no reference patient in its batch"
    UNKNOWN_COPIES = "a sample has only lower bounds of its copy numbers"
    TECHNICAL_DIFFERENCE = "a technical difference could explain the shift: {cause}"


@dataclass(frozen=True)
class ShiftEstimate:
    """A radial shift, its confidence interval and its p-value. A value that cannot be estimated is NaN.

    Attributes
    ----------
    shift
        The mean tested position minus the mean reference position.
    low, high
        The bounds of the 95% confidence interval of `shift`, or of the prediction interval for one sample.
    p_value
        The two-sided p-value.
    min_attainable_p
        The smallest p-value that the number of patients permits.
    undecided_reason
        The reason why the test was not run, or None.
    """

    shift: float = np.nan
    low: float = np.nan
    high: float = np.nan
    p_value: float = np.nan
    min_attainable_p: float = 0
    undecided_reason: UndecidedReason | None = None


def run_permutation_test(mean_positions: Array, is_tested: Array, blocks: Array) -> ShiftEstimate:
    """Compare two groups of patients by permuting their group labels within blocks.

    The statistic is Welch's t, after each block's mean is subtracted. Permutation alone has an inflated false
    positive rate if the smaller group has the larger variance, so the p-value is the maximum of the
    permutation p-value and that of Welch's t-test.

    Parameters
    ----------
    mean_positions : (patients,) float array
        The mean position of each patient.
    is_tested : (patients,) bool array
        True for the tested group, and False for the reference group.
    blocks : (patients,) array
        The block of each row: a batch, or a patient who is in both groups. A block must contain both groups.
    """
    patients = pd.DataFrame({"indicator": is_tested.astype(float), "mean": mean_positions, "block": blocks})
    patients = patients.sort_values("block", kind="stable")
    if patients.empty:
        return ShiftEstimate(undecided_reason=UndecidedReason.TOO_FEW_PATIENTS)
    by_block = patients.groupby("block", sort=False)
    centered_columns = patients[["indicator", "mean"]] - by_block[["indicator", "mean"]].transform("mean")
    contrast, response = centered_columns.to_numpy().T
    block_sizes = by_block["mean"].transform("size").to_numpy()
    sum_of_squares = contrast @ contrast
    shift = float(contrast @ response / sum_of_squares)
    group_masks = (contrast > 0, contrast < 0)
    if min(mask.sum() for mask in group_masks) < _MIN_PATIENTS:
        return ShiftEstimate(shift, undecided_reason=UndecidedReason.TOO_FEW_PATIENTS)

    def compute_variance_terms(contrasts: Array) -> Array:
        """Return each patient's contribution to the variance of the shift, corrected for leverage."""
        residuals = response - contrasts * (contrasts @ response)[..., None] / sum_of_squares
        leverage_correction = np.maximum(1 - 1 / block_sizes - contrasts**2 / sum_of_squares, 1e-9)
        return np.asarray((contrasts * residuals / sum_of_squares) ** 2 / leverage_correction)

    def compute_statistic(contrasts: Array) -> Array:
        variances = compute_variance_terms(contrasts).sum(-1) + _VARIANCE_EPSILON
        return np.asarray(np.abs(contrasts @ response) / np.sqrt(variances))

    permutations, is_exhaustive = _permute_within_blocks(
        np.split(contrast, np.cumsum(by_block.size().to_numpy())[:-1])
    )
    # A random sample of permutations must also count the observed assignment.
    pseudocount = 0 if is_exhaustive else 1
    is_as_extreme = compute_statistic(permutations) >= compute_statistic(contrast) * (1 - _TIE_TOLERANCE)
    is_equivalent = np.abs(permutations @ contrast) > sum_of_squares * (1 - _TIE_TOLERANCE)
    permutation_p = (is_as_extreme.sum() + pseudocount) / (len(permutations) + pseudocount)
    min_attainable_p = (is_equivalent.sum() + pseudocount) / (len(permutations) + pseudocount)

    group_variances = [
        compute_variance_terms(contrast)[mask].sum() + _VARIANCE_EPSILON for mask in group_masks
    ]
    variance = sum(group_variances)
    welch_dof = variance**2 / sum(
        group_variance**2 / (mask.sum() - 1)
        for group_variance, mask in zip(group_variances, group_masks, strict=True)
    )
    residual_dof = len(contrast) - by_block.ngroups - 1
    half_width, welch_p = _run_t_test(shift, np.sqrt(variance), min(welch_dof, residual_dof))
    p_value = float(max(permutation_p, welch_p))
    return ShiftEstimate(shift, shift - half_width, shift + half_width, p_value, float(min_attainable_p))


def _permute_within_blocks(blocks: list[Array]) -> tuple[Array, bool]:
    """Return permutations of the two-valued `blocks` as rows, and whether the enumeration is exhaustive.

    If there are more than `_MAX_PERMUTATIONS`, the result is a random sample with a fixed seed.
    """
    if math.prod(math.comb(len(block), int((block > 0).sum())) for block in blocks) > _MAX_PERMUTATIONS:
        rng = np.random.default_rng(0)
        shuffled_blocks = [
            rng.permuted(np.tile(block, (_MAX_PERMUTATIONS - 1, 1)), axis=1) for block in blocks
        ]
        return np.hstack(shuffled_blocks), False
    block_permutations = []
    for block in blocks:
        tested_indices = np.array(list(combinations(range(len(block)), int((block > 0).sum()))))
        permutations = np.full((len(tested_indices), len(block)), block.min())
        np.put_along_axis(permutations, tested_indices, block.max(), axis=1)
        block_permutations.append(permutations)
    product_indices = np.indices([len(permutation_rows) for permutation_rows in block_permutations]).reshape(
        len(blocks), -1
    )
    return np.hstack(
        [
            permutation_rows[indices]
            for permutation_rows, indices in zip(block_permutations, product_indices, strict=True)
        ]
    ), True


def run_prediction_interval_test(
    mean: float, variance: float, batch: str, references: pd.DataFrame
) -> ShiftEstimate:
    """Compare one sample with the prediction interval of the reference patients in its batch.

    Parameters
    ----------
    mean, variance
        The sample's mean position, and the sampling variance of that mean.
    batch
        The sample's batch.
    references
        One row per reference patient, with the `mean`, its sampling `variance`, the `batch`, and the
        `pooling_correction`: the between-sample variance that averaging the patient's samples has removed.
    """
    if references.empty:
        return ShiftEstimate(undecided_reason=UndecidedReason.TOO_FEW_REFERENCE_PATIENTS)
    batches = references["batch"].to_numpy()
    means = references["mean"].to_numpy()
    same_batch_means = means[batches == batch]
    if not len(same_batch_means):
        return ShiftEstimate(undecided_reason=UndecidedReason.NO_REFERENCE_IN_BATCH)
    shift = float(mean - same_batch_means.mean())
    batch_codes, _ = pd.factorize(batches)
    residual_dof = len(means) - batch_codes.max() - 1
    if residual_dof < _MIN_PATIENTS - 1:
        return ShiftEstimate(shift, undecided_reason=UndecidedReason.TOO_FEW_REFERENCE_PATIENTS)
    residuals = means - (np.bincount(batch_codes, means) / np.bincount(batch_codes))[batch_codes]
    sampling_variance = float(references["variance"].to_numpy().mean())
    patient_variance = max(float(residuals @ residuals / residual_dof), sampling_variance, _VARIANCE_EPSILON)
    standard_error = np.sqrt(
        patient_variance * (1 + 1 / len(same_batch_means))
        + references["pooling_correction"].to_numpy().mean()
        + max(variance - sampling_variance, 0)
    )
    half_width, p_value = _run_t_test(shift, standard_error, float(residual_dof))
    return ShiftEstimate(shift, shift - half_width, shift + half_width, p_value)


def _run_t_test(shift: float, standard_error: float, degrees_of_freedom: float) -> tuple[float, float]:
    """Return the half-width of the 95% confidence interval of `shift`, and its two-sided p-value."""
    half_width = stdtrit(degrees_of_freedom, _UPPER_QUANTILE) * standard_error
    return float(half_width), float(2 * stdtr(degrees_of_freedom, -abs(shift) / standard_error))


def run_pooled_ks_test(
    tested_positions: Array, reference_positions: Array, excluded_positions: Array
) -> float:
    """Return the asymptotic p-value of SciPy's `ks_2samp` for `tested_positions` against the reference.

    The reference is `reference_positions` minus its subset `excluded_positions`. All three arrays must be
    sorted, so that a test needs only binary searches. The result is NaN if either sample has
    fewer than two values.
    """
    tested_count = len(tested_positions)
    reference_count = len(reference_positions) - len(excluded_positions)
    if min(tested_count, reference_count) < 2:
        return np.nan

    def compute_max_cdf_difference(side: Literal["left", "right"]) -> float:
        reference_ranks = np.searchsorted(reference_positions, tested_positions, side) - np.searchsorted(
            excluded_positions, tested_positions, side
        )
        tested_ranks = np.searchsorted(tested_positions, tested_positions, side)
        return float(np.abs(tested_ranks / tested_count - reference_ranks / reference_count).max())

    statistic = max(compute_max_cdf_difference("left"), compute_max_cdf_difference("right"))
    return float(
        kstwo.sf(statistic, round(tested_count * reference_count / (tested_count + reference_count)))
    )


def adjust_holm(p_values: Array) -> Array:
    """Apply Holm's correction to 1D `p_values`. A NaN is preserved, and does not count as a test."""
    sort_order = np.argsort(p_values)
    multipliers = np.isfinite(p_values).sum() - np.arange(len(p_values))
    adjusted_p_values = np.empty(len(p_values))
    adjusted_p_values[sort_order] = np.minimum(np.maximum.accumulate(p_values[sort_order] * multipliers), 1)
    return adjusted_p_values
