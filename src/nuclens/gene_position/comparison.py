"""Compare each probe's radial position in each group and each sample against a reference group."""

from collections.abc import Iterable, Iterator, Mapping
from enum import StrEnum
from typing import Any

import numpy as np
import pandas as pd

from nuclens.core.array_types import Array
from nuclens.gene_position.settings import DEFAULT_MIN_NUCLEI
from nuclens.gene_position.statistical_tests import (
    ShiftEstimate,
    UndecidedReason,
    adjust_holm,
    run_permutation_test,
    run_pooled_ks_test,
    run_prediction_interval_test,
)
from nuclens.gene_position.technical_bias import explain_shift, is_explained


class ComparisonLevel(StrEnum):
    """The values of the `level` column: the unit that is compared with the reference group."""

    GROUP = "group"
    SAMPLE = "sample"


class Verdict(StrEnum):
    """The values of the `verdict` column. `DIFFERENT` replaces `REPOSITIONED` for a property of nuclei."""

    REPOSITIONED = "repositioned"
    DIFFERENT = "different"
    NO_SHIFT = "no shift found"
    UNDECIDED = "undecided"


class Direction(StrEnum):
    """The values of the `direction` column. It is `NONE` unless a shift was found."""

    NONE = ""
    INWARD = "inward"
    OUTWARD = "outward"
    LOWER = "lower"
    HIGHER = "higher"


ALPHA = 0.05
POOLED_TEST_ALPHA = 0.01
KEY_COLUMNS = ["level", "name", "probe"]
COMPARISON_COLUMNS = [
    *KEY_COLUMNS,
    *["n_patients", "n_nuclei", "shift", "shift_low", "shift_high", "p", "p_adjusted", "p_pooled_ks"],
    *["verdict", "direction", "group", "n_reference_patients", "n_left_out", "note", "technical_shift"],
]
_MIN_PATIENT_NUCLEI_FRACTION = 0.4
"""The minimum weighted nucleus count of a patient in a group test, as a fraction of `min_nuclei`."""
_MIN_POOLED_TEST_WEIGHT = 0.5


def compare_positions(
    spots: pd.DataFrame,
    samples: pd.DataFrame,
    reference: str,
    probe_names: list[str],
    min_nuclei: int = DEFAULT_MIN_NUCLEI,
    *,
    include_pooled_test: bool = True,
    biases: Mapping[str, pd.DataFrame] | None = None,
    is_radial: bool = True,
) -> pd.DataFrame:
    """Test each group and each sample for a shift against the `reference` group.

    Parameters
    ----------
    spots
        One row per spot, with its `sample`, `probe`, radial `position`, selection `weight`, a `nucleus`
        identifier that is unique across samples, and optionally its number of `copies`.
    samples
        The `patient`, `group` and `batch` of each sample, indexed by sample name.
    reference
        The name of the reference group.
    probe_names
        The probes to test. Holm's correction is applied across them.
    min_nuclei
        A sample is undecided if its weighted number of nuclei with a spot is below `min_nuclei`.
    include_pooled_test
        Whether to run the test of Cukierski et al. 2012. If False, `p_pooled_ks` is NaN.
    biases
        The result of `estimate_biases` for each probe. A shift that they could explain is undecided.
    is_radial
        If False, `position` is any property of a nucleus, and the verdicts are worded accordingly.

    Returns
    -------
    pd.DataFrame
        The content of comparisons.csv, with `COMPARISON_COLUMNS`: one row per probe and group or sample.
    """
    spots = spots[(spots["weight"] > 0) & spots["sample"].isin(samples.index)]
    if "copies" not in spots:
        spots = spots.assign(copies=1)
    comparison_rows = []
    for probe in probe_names:
        probe_spots = spots[spots["probe"] == probe]
        positions_by_sample = {}
        if include_pooled_test:
            pooled_spots = probe_spots[probe_spots["weight"] >= _MIN_POOLED_TEST_WEIGHT]
            for name, positions in pooled_spots.groupby("sample", observed=True)["position"]:
                positions_by_sample[str(name)] = positions.to_numpy()
        probe_biases = biases[probe] if biases else pd.DataFrame(index=samples.index)
        for row in _compare_probe(
            probe_spots, samples, reference, min_nuclei, positions_by_sample, probe_biases
        ):
            comparison_rows.append({"probe": probe, **row})
    comparisons = pd.DataFrame(comparison_rows)
    p_by_family = comparisons.groupby(["level", "name"], sort=False)["p"]
    comparisons["p_adjusted"] = p_by_family.transform(lambda p_values: adjust_holm(p_values.to_numpy()))
    min_adjusted_p = comparisons["min_attainable_p"] * p_by_family.transform("count")
    is_underpowered = (min_adjusted_p > ALPHA) & (comparisons["p_adjusted"] > ALPHA)
    comparisons.loc[is_underpowered, "note"] = UndecidedReason.TOO_FEW_PATIENTS.value
    is_undecided = comparisons["is_undecided"] | is_underpowered
    is_shifted = ~is_undecided & (comparisons["p_adjusted"] <= ALPHA)
    is_technical = is_shifted & is_explained(comparisons)
    comparisons["note"] = comparisons["note"].mask(is_technical, comparisons["technical_note"])
    shift_verdict, negative_direction, positive_direction = (
        (Verdict.REPOSITIONED, Direction.INWARD, Direction.OUTWARD)
        if is_radial
        else (Verdict.DIFFERENT, Direction.LOWER, Direction.HIGHER)
    )
    comparisons["verdict"] = np.select(
        [is_undecided | is_technical, is_shifted],
        [Verdict.UNDECIDED.value, shift_verdict.value],
        Verdict.NO_SHIFT.value,
    )
    comparisons["direction"] = np.select(
        [~is_shifted | is_technical, comparisons["shift"] > 0],
        [Direction.NONE.value, positive_direction.value],
        negative_direction.value,
    )
    row_order = np.argsort(p_by_family.ngroup().to_numpy(), kind="stable")
    return comparisons.iloc[row_order][COMPARISON_COLUMNS].reset_index(drop=True)


def withhold_verdicts(
    comparisons: pd.DataFrame, samples: pd.DataFrame, reference: str, unknown_samples: Mapping[str, list[str]]
) -> pd.DataFrame:
    """Return `comparisons`, with the rows undecided that depend on the `unknown_samples` of their probe.

    Omitting those samples instead would omit the most amplified ones.
    """
    comparisons = comparisons.copy()
    for probe, sample_names in unknown_samples.items():
        groups = set(samples["group"][samples.index.isin(sample_names)])
        is_tested = np.where(
            comparisons["level"] == ComparisonLevel.GROUP,
            comparisons["name"].isin(groups),
            comparisons["name"].isin(sample_names),
        )
        is_affected = (comparisons["probe"] == probe) & (is_tested | (reference in groups))
        comparisons.loc[
            is_affected, ["shift", "shift_low", "shift_high", "p", "p_adjusted", "p_pooled_ks"]
        ] = np.nan
        comparisons.loc[is_affected, "verdict"] = Verdict.UNDECIDED.value
        comparisons.loc[is_affected, "direction"] = Direction.NONE.value
        comparisons.loc[is_affected, "note"] = UndecidedReason.UNKNOWN_COPIES.value
    return comparisons


def join_batch_names(batches: Iterable[str]) -> str:
    """Join the sorted distinct `batches` with " + ", so that only equal sets of batches have equal names."""
    return " + ".join(sorted(set(batches)))


def _compare_probe(
    spots: pd.DataFrame,
    samples: pd.DataFrame,
    reference: str,
    min_nuclei: int,
    positions_by_sample: Mapping[str, Array],
    biases: pd.DataFrame,
) -> Iterator[dict[str, Any]]:
    """Yield a row for each non-reference group and then for each sample, from the `spots` of one probe."""
    nuclei = (
        spots.assign(position=spots["position"] * spots["copies"])
        .groupby("nucleus")
        .agg(
            sample=("sample", "first"),
            position=("position", "sum"),
            copies=("copies", "sum"),
            weight=("weight", "first"),
        )
    )
    nuclei["position"] /= nuclei["copies"]
    causes = list(biases.columns)
    samples = samples.join(_average_positions(nuclei, "sample")).fillna({"nuclei": 0}).join(biases)
    patients = _aggregate_patients(samples, nuclei, causes)
    patients = patients[patients["nuclei"] >= _MIN_PATIENT_NUCLEI_FRACTION * min_nuclei]

    def pool_positions(sample_names: Iterable[Any]) -> Array:
        return np.sort(
            np.concatenate([np.empty(0), *(positions_by_sample.get(name, []) for name in sample_names)])
        )

    is_reference = samples["group"] == reference
    reference_positions = pool_positions(samples.index[is_reference])
    for group in samples["group"][~is_reference].unique():
        eligible_patients = patients[patients["group"].isin([group, reference])]
        included_patients = _assign_blocks(eligible_patients)
        is_tested = (included_patients["group"] == group).to_numpy()
        if included_patients.empty and eligible_patients["group"].nunique() == 2:
            estimate = ShiftEstimate(undecided_reason=UndecidedReason.NO_COMMON_BATCH)
        else:
            estimate = run_permutation_test(
                included_patients["mean"].to_numpy(), is_tested, included_patients["block"].to_numpy()
            )
        contrast = is_tested - pd.Series(is_tested).groupby(included_patients["block"].to_numpy()).transform(
            "mean"
        )
        contrast_weights = contrast.to_numpy(float) / (contrast @ contrast or 1)
        bias_differences = dict(
            zip(causes, contrast_weights @ included_patients[causes].to_numpy(float), strict=True)
        )
        all_patients = samples[samples["group"].isin([group, reference])].drop_duplicates(
            ["patient", "group"]
        )
        group_positions = pool_positions(samples.index[samples["group"] == group])
        yield {
            "level": ComparisonLevel.GROUP.value,
            "name": group,
            "group": group,
            "n_patients": int(is_tested.sum()),
            "n_nuclei": round(included_patients["nuclei"][is_tested].sum()),
            "n_reference_patients": int((~is_tested).sum()),
            "n_left_out": len(all_patients) - len(included_patients),
            **_get_estimate_columns(estimate, min_nuclei, bias_differences),
            "p_pooled_ks": run_pooled_ks_test(group_positions, reference_positions, np.empty(0)),
        }

    reference_patients = patients[patients["group"] == reference]
    reference_biases = reference_patients[causes].to_numpy(float)
    reference_samples_by_patient = samples[is_reference].groupby("patient").groups
    for name, sample in samples.to_dict("index").items():
        # Both tests exclude the reference samples of the same patient, which are not independent of `sample`.
        is_other_patient = reference_patients["patient"].to_numpy() != sample["patient"]
        other_patients = reference_patients[is_other_patient]
        excluded_positions = pool_positions(reference_samples_by_patient.get(sample["patient"], []))
        estimate = run_prediction_interval_test(
            sample["mean"], sample["variance"], sample["batch"], other_patients
        )
        is_in_batch = (reference_patients["batch"].to_numpy() == sample["batch"]) & is_other_patient
        batch_biases = reference_biases[is_in_batch].sum(0) / max(is_in_batch.sum(), 1)
        bias_differences = dict(zip(causes, [sample[cause] for cause in causes] - batch_biases, strict=True))
        if sample["nuclei"] < min_nuclei:
            estimate = ShiftEstimate(estimate.shift, undecided_reason=UndecidedReason.TOO_FEW_NUCLEI)
        yield {
            "level": ComparisonLevel.SAMPLE.value,
            "name": name,
            "group": sample["group"],
            "n_patients": 1,
            "n_nuclei": round(sample["nuclei"]),
            "n_reference_patients": len(other_patients),
            "n_left_out": 0,
            **_get_estimate_columns(estimate, min_nuclei, bias_differences),
            "p_pooled_ks": run_pooled_ks_test(
                pool_positions([name]), reference_positions, excluded_positions
            ),
        }


def _assign_blocks(patients: pd.DataFrame) -> pd.DataFrame:
    """Add a `block` column to `patients`, and drop the rows whose block does not contain both groups.

    A patient who is in both groups within one batch forms a block, unless that would exclude other patients.
    The blocks are then the batches, because treating paired rows as independent only reduces power.
    """
    batch_blocks = "batch " + patients["batch"]
    is_paired = patients.duplicated(["patient", "batch"], keep=False)
    paired_blocks = batch_blocks.where(~is_paired, "patient " + patients["patient"])
    candidates = (
        patients.assign(block=blocks)[patients["group"].groupby(blocks).transform("nunique") == 2]
        for blocks in (paired_blocks, batch_blocks)
    )
    return max(candidates, key=len)


def _average_positions(nuclei: pd.DataFrame, key_column: str) -> pd.DataFrame:
    """Return the weighted number of `nuclei`, their `mean` position and its `variance`, by `key_column`."""
    weights = nuclei["weight"]
    positions = nuclei["position"]
    group_keys = nuclei[key_column]
    weight_sums = weights.groupby(group_keys).sum()
    nucleus_counts = weights.groupby(group_keys).size()
    means = (weights * positions).groupby(group_keys).sum() / weight_sums
    sums_of_squares = (
        ((weights * (positions - group_keys.map(means).astype(float))) ** 2).groupby(group_keys).sum()
    )
    variances = sums_of_squares / weight_sums**2 * nucleus_counts / (nucleus_counts - 1).clip(1)
    return pd.DataFrame({"nuclei": weight_sums, "mean": means, "variance": variances})


def _aggregate_patients(samples: pd.DataFrame, nuclei: pd.DataFrame, bias_columns: list[str]) -> pd.DataFrame:
    """Return one row per (patient, group) pair, for `run_prediction_interval_test`, with its mean biases."""
    samples = samples[samples["nuclei"] > 0]
    samples = samples.assign(unit=samples.groupby(["patient", "group"]).ngroup())
    by_unit = samples.groupby("unit")
    averages = _average_positions(nuclei.assign(unit=nuclei["sample"].map(samples["unit"])), "unit")
    patients = by_unit[["patient", "group"]].first().join(averages)
    patients["batch"] = pd.Series(
        {unit: join_batch_names(batches) for unit, batches in by_unit["batch"]}, dtype=object
    )
    replicates = samples[by_unit["mean"].transform("size") > 1]
    between_sample_variance = 0.0
    if len(replicates):
        total_variances = replicates.groupby("unit")["mean"].transform("var")
        between_sample_variance = max((total_variances - replicates["variance"]).mean(), 0)
    nucleus_fractions = samples["nuclei"] / by_unit["nuclei"].transform("sum")
    removed_fractions = 1 - (nucleus_fractions**2).groupby(samples["unit"]).sum()
    biases = samples[bias_columns].mul(nucleus_fractions, axis=0).groupby(samples["unit"]).sum()
    return patients.assign(pooling_correction=between_sample_variance * removed_fractions).join(biases)


def _get_estimate_columns(
    estimate: ShiftEstimate, min_nuclei: int, bias_differences: Mapping[str, float]
) -> dict[str, Any]:
    reason = estimate.undecided_reason
    technical_shift = np.nan
    technical_note = ""
    if len(bias_differences) and reason is None:
        technical_shift, cause = explain_shift(estimate.shift, bias_differences)
        technical_note = UndecidedReason.TECHNICAL_DIFFERENCE.value.format(cause=cause.value)
    return {
        "technical_shift": technical_shift,
        "technical_note": technical_note,
        "shift": estimate.shift,
        "shift_low": estimate.low,
        "shift_high": estimate.high,
        "p": estimate.p_value,
        "min_attainable_p": estimate.min_attainable_p,
        "is_undecided": reason is not None,
        "note": "" if reason is None else reason.value.format(min_nuclei=min_nuclei),
    }
