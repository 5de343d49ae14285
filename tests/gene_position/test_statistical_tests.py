"""Tests of the hypothesis tests, against SciPy and by simulation."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from nuclens.gene_position.statistical_tests import (
    adjust_holm,
    run_permutation_test,
    run_prediction_interval_test,
)

PATIENT_MEANS = np.random.default_rng(0).normal(0.5, 0.03, 12) + np.repeat([0, 0.03], 6)


def test_unpaired_groups_match_welch_interval_and_exact_permutation_p_value():
    is_tested = np.arange(12) >= 7
    estimate = run_permutation_test(PATIENT_MEANS, is_tested, np.zeros(12))
    groups = (PATIENT_MEANS[is_tested], PATIENT_MEANS[~is_tested])
    permutation_result = stats.permutation_test(
        groups,
        lambda tested, reference, axis: abs(
            stats.ttest_ind(tested, reference, equal_var=False, axis=axis).statistic
        ),
        alternative="greater",
    )
    welch_result = stats.ttest_ind(*groups, equal_var=False)
    assert estimate.p_value == pytest.approx(max(permutation_result.pvalue, welch_result.pvalue))
    assert (estimate.low, estimate.high) == pytest.approx(welch_result.confidence_interval())


def test_paired_groups_match_paired_t_interval():
    estimate = run_permutation_test(PATIENT_MEANS, np.arange(12) >= 6, np.tile(np.arange(6), 2))
    expected_interval = stats.ttest_rel(PATIENT_MEANS[6:], PATIENT_MEANS[:6]).confidence_interval()
    assert (estimate.low, estimate.high) == pytest.approx(expected_interval)
    assert estimate.min_attainable_p == 2 / 64


def test_false_positive_rates_match_significance_level():
    rng = np.random.default_rng(0)
    is_tested = np.arange(12) >= 6
    p_values = []
    for _ in range(300):
        patient_means = rng.normal(0.5, 0.04, 12)
        reference_patients = pd.DataFrame(
            {"mean": patient_means[:6], "variance": 1e-4, "batch": "", "pooling_correction": 0}
        )
        group_estimate = run_permutation_test(patient_means, is_tested, np.zeros(12))
        sample_estimate = run_prediction_interval_test(patient_means[6], 1e-4, "", reference_patients)
        p_values.append([group_estimate.p_value, sample_estimate.p_value])
    assert (np.array(p_values) <= 0.05).mean(0) == pytest.approx([0.05, 0.05], abs=0.03)


def test_false_positive_rate_is_bounded_when_smaller_group_has_larger_variance():
    rng = np.random.default_rng(0)
    is_tested = np.arange(15) >= 12
    is_significant = [
        run_permutation_test(rng.normal(0, 1 + 2 * is_tested), is_tested, np.zeros(15)).p_value <= 0.05
        for _ in range(300)
    ]
    assert np.mean(is_significant) < 0.075


def test_adjust_holm_is_monotonic_and_ignores_nan():
    adjusted_p_values = adjust_holm(np.array([0.04, np.nan, 0.01, 0.03]))
    assert adjusted_p_values == pytest.approx([0.06, np.nan, 0.03, 0.06], nan_ok=True)
