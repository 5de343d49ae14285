"""Estimate the mean copy numbers of two probes in one sample, and their ratio, with confidence intervals."""

import numpy as np
from scipy.special import stdtrit

from nuclens.core.array_types import Array

RATIO_COLUMNS = [
    *["n_nuclei", "n_nuclei_with_both"],
    *[
        f"{name}{bound}"
        for name in ("numerator_copies", "denominator_copies", "ratio")
        for bound in ("", "_low", "_high")
    ],
]
_UPPER_QUANTILE = 0.975


def estimate_copy_ratio(numerators: Array, denominators: Array, weights: Array) -> dict[str, float]:
    """Return the `RATIO_COLUMNS` of one sample. A value that cannot be estimated is NaN.

    The 95% intervals treat the nuclei as independent. Those of the means are t intervals. That of the ratio
    is a t interval of its logarithm, whose variance comes from the delta method.

    Parameters
    ----------
    numerators, denominators : (nuclei,) arrays
        The copy numbers of the two probes.
    weights : (nuclei,) array
        The positive selection weight of each nucleus.
    """
    row = dict.fromkeys(RATIO_COLUMNS, np.nan)
    row["n_nuclei"] = weights.sum()
    row["n_nuclei_with_both"] = float(weights[(numerators > 0) & (denominators > 0)].sum())
    if not len(weights):
        return row
    fractions = weights / weights.sum()
    degrees_of_freedom = 1 / (fractions @ fractions) - 1

    def compute_half_width(deviations: Array) -> float:
        if degrees_of_freedom < 1:
            return np.nan
        variance = np.square(fractions * deviations).sum() * (1 + 1 / degrees_of_freedom)
        return float(stdtrit(degrees_of_freedom, _UPPER_QUANTILE) * np.sqrt(variance))

    for name, copies in (("numerator_copies", numerators), ("denominator_copies", denominators)):
        mean = fractions @ copies
        half_width = compute_half_width(copies - mean)
        row |= {
            name: mean,
            f"{name}_low": np.maximum(mean - half_width, 0),
            f"{name}_high": mean + half_width,
        }
    if row["denominator_copies"]:
        row["ratio"] = row["numerator_copies"] / row["denominator_copies"]
    if row["ratio"] > 0:
        factor = np.exp(
            compute_half_width(
                numerators / row["numerator_copies"] - denominators / row["denominator_copies"]
            )
        )
        row |= {"ratio_low": row["ratio"] / factor, "ratio_high": row["ratio"] * factor}
    return row


def keep_valid_bounds(
    row: dict[str, float], *, is_numerator_bound: bool, is_denominator_bound: bool
) -> dict[str, float]:
    """Return `row` of `estimate_copy_ratio` with NaN for what lower bounds of the copies do not determine."""
    unknown_columns = []
    if is_numerator_bound:
        unknown_columns += ["numerator_copies", "numerator_copies_high", "ratio", "ratio_high"]
    if is_denominator_bound:
        unknown_columns += ["denominator_copies", "denominator_copies_high", "ratio", "ratio_low"]
    return row | dict.fromkeys(unknown_columns, np.nan)
