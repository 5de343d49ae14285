"""Tests of the comparison of groups and samples with a reference group."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from nuclens.gene_position.agreement import compare_significance
from nuclens.gene_position.comparison import compare_positions
from nuclens.simulation.fish import simulate_positions


def compare_with_normal(spots, samples):
    return compare_positions(spots, samples, "normal", ["gene"]).set_index("name")


@pytest.mark.parametrize(("shift", "direction"), [(0.08, "outward"), (-0.08, "inward")])
def test_detects_simulated_shift_and_its_direction(shift, direction):
    tumour_comparison = compare_with_normal(*simulate_positions(shift=shift, seed=2)).loc["tumour"]
    assert (tumour_comparison["verdict"], tumour_comparison["direction"]) == ("repositioned", direction)
    assert (tumour_comparison["n_patients"], tumour_comparison["n_nuclei"]) == (8, 800)
    assert tumour_comparison["shift_low"] < shift < tumour_comparison["shift_high"]


def test_batch_effect_is_not_reported_as_shift():
    spots, samples = simulate_positions(patient_counts=(12, 12), patient_std=0.005, seed=3)
    samples["batch"] = list("aaaaaaaaaabb" + "aabbbbbbbbbb")
    spots["position"] += 0.2 * (spots["sample"].map(samples["batch"]) == "b")
    assert compare_with_normal(spots, samples.assign(batch="")).loc["tumour", "verdict"] == "repositioned"
    assert (
        compare_with_normal(spots, samples).loc[["tumour", "P20"], "verdict"].tolist()
        == ["no shift found"] * 2
    )
    confounded_comparison = compare_with_normal(spots, samples.assign(batch=samples["group"]))
    assert confounded_comparison.loc[["tumour", "P20"], "note"].str.contains("batch").all()


def test_pairing_does_not_mask_batch_confounding():
    spots, samples = simulate_positions(shift=0.08)
    samples = samples.assign(patient=list("abcdefgh") * 2, batch=samples["group"])
    assert compare_with_normal(spots, samples).loc["tumour", "note"] == "no batch holds both groups"


def test_partial_pairing_excludes_no_patients():
    spots, samples = simulate_positions(patient_counts=(6, 10))
    tumour_comparison = compare_with_normal(spots, samples.assign(patient=list("abcdefabcdefwxyz"))).loc[
        "tumour"
    ]
    assert (tumour_comparison["n_patients"], tumour_comparison["n_left_out"]) == (10, 0)


def test_batch_without_reference_patients_is_excluded():
    spots, samples = simulate_positions(patient_counts=(6, 10))
    tumour_comparison = compare_with_normal(spots, samples.assign(batch=list("aaaaaaaaaaaabbbb"))).loc[
        "tumour"
    ]
    assert (
        tumour_comparison["n_patients"],
        tumour_comparison["n_nuclei"],
        tumour_comparison["n_left_out"],
    ) == (6, 600, 4)


def test_replicate_samples_do_not_count_as_independent_patients():
    spots, samples = simulate_positions(shift=0.2, patient_counts=(9, 9))
    tumour_comparison = compare_with_normal(spots, samples.assign(patient=np.repeat(list("abcdef"), 3))).loc[
        "tumour"
    ]
    assert (tumour_comparison["verdict"], tumour_comparison["note"], tumour_comparison["n_patients"]) == (
        "undecided",
        "too few patients",
        3,
    )
    assert tumour_comparison["p_pooled_ks"] < 1e-9


@pytest.mark.parametrize("decimals", [1, 9])
@pytest.mark.parametrize("patients", ["abcdefghijklmnop", "aabbccddaabbeeff"])
def test_pooled_test_matches_scipy_with_same_patient_references_excluded(decimals, patients):
    spots, samples = simulate_positions(shift=0.03)
    spots = spots.round({"position": decimals})
    samples = samples.assign(patient=list(patients))
    p_values = compare_with_normal(spots, samples)["p_pooled_ks"]

    spots = spots.join(samples, on="sample")
    reference_spots = spots[spots["group"] == "normal"]
    test_inputs = {"tumour": (spots[spots["group"] == "tumour"], reference_spots)} | {
        name: (sample_spots, reference_spots[reference_spots["patient"] != samples.loc[name, "patient"]])
        for name, sample_spots in spots.groupby("sample")
    }
    expected_p_values = {
        name: stats.ks_2samp(tested["position"], reference["position"], method="asymp").pvalue
        for name, (tested, reference) in test_inputs.items()
    }
    assert p_values.to_dict() == pytest.approx(expected_p_values)


@pytest.mark.parametrize(
    "study_design", [{"nuclei_per_patient": 10}, {"patient_counts": (1, 1)}, {"nuclei_per_patient": 0}]
)
def test_verdict_is_undecided_with_too_few_nuclei_or_patients(study_design):
    comparison_table = compare_with_normal(*simulate_positions(shift=0.3, **study_design))
    assert set(comparison_table["verdict"]) == {"undecided"}
    assert comparison_table["note"].str.startswith("too few").all()


def test_duplicated_spots_and_negligible_weights_do_not_change_result():
    spots, samples = simulate_positions()
    negligible_spots = spots.assign(position=1.0, weight=1e-9, nucleus=spots["nucleus"] + 10_000)
    augmented_spots = pd.concat([spots, *[spots[spots["nucleus"] % 3 == 0]] * 4, negligible_spots])
    columns = ["shift", "p", "n_nuclei"]
    expected = compare_with_normal(spots, samples)[columns]
    assert np.allclose(compare_with_normal(augmented_spots, samples)[columns], expected, atol=1e-3)


def test_compare_significance_reproduces_published_agreement():
    """Check the agreement of the p-values in table 3 of Cukierski et al. 2012 (FRA2, then HES5)."""
    manual_p_values = [0.1132, 0.2689, 0.005, 0, 0.0237, 0.0004, 0, 0.0002, 0, 0.0001, 0.0001, 0.0009, 0]
    manual_p_values += [0.1363, 0, 0.0003, 0, 0, 0.5239, 0.0724, 0.3017, 0, 0.0157, 0, 0, 0.0526]
    automatic_p_values = [0.1918, 0.436, 0.0001, 0.0001, 0, 0.0182, 0, 0, 0, 0.0005, 0.0007, 0.0048, 0.0004]
    automatic_p_values += [0.1321, 0, 0, 0, 0, 0.5019, 0.0013, 0.3576, 0, 0.0201, 0.0286, 0.013, 0.9827]
    has_same_significance = compare_significance(np.array(manual_p_values), np.array(automatic_p_values))
    assert (has_same_significance[:13].sum(), has_same_significance.sum(), len(has_same_significance)) == (
        11,
        21,
        26,
    )
