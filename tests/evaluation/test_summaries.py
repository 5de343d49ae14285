import numpy as np
import pandas as pd
import pytest
from scipy import stats

from nuclens.evaluation.summaries import estimate_mean, iterate_strata, recommend_method

BASELINE_F1 = np.array([0.2, 0.9, 0.5, 0.7, 0.4])


def build_score_table(**f1_by_method):
    return pd.DataFrame(
        {"method": method, "image": index, "unit": index, "f1": f1, "density": index}
        for method, f1_values in f1_by_method.items()
        for index, f1 in enumerate(f1_values)
    )


def test_interval_of_independent_values_matches_t_test():
    observations = np.random.default_rng(0).normal(0.1, 0.1, 9)
    estimate = estimate_mean(observations, np.arange(9))
    expected = stats.ttest_1samp(observations, 0)
    assert (estimate.lower_bound, estimate.upper_bound) == pytest.approx(
        tuple(expected.confidence_interval())
    )
    assert estimate.p_value == pytest.approx(expected.pvalue)


def test_duplicates_within_units_do_not_narrow_interval():
    observations = np.random.default_rng(0).normal(size=5)
    estimate = estimate_mean(observations.repeat(7), np.arange(5).repeat(7))
    assert estimate.lower_bound == pytest.approx(estimate_mean(observations, np.arange(5)).lower_bound)


def test_small_consistent_difference_selects_winner():
    f1_differences = np.array([0.02, 0.01, 0.02, 0.03, 0.02])
    assert recommend_method(build_score_table(a=BASELINE_F1, b=BASELINE_F1 + f1_differences)).winner == "b"


def test_large_inconsistent_difference_selects_no_winner():
    f1_differences = np.array([0.6, -0.1, 0, -0.1, 0.3])
    scores = build_score_table(a=BASELINE_F1, b=BASELINE_F1 + f1_differences, c=BASELINE_F1 - 0.2)
    recommendation = recommend_method(scores)
    assert recommendation.winner is None
    assert recommendation.contenders[:2] == ["b", "a"]
    assert recommendation.text.startswith("No clear winner")


def test_identical_scores_select_no_winner():
    assert recommend_method(build_score_table(a=BASELINE_F1, b=BASELINE_F1)).winner is None


def test_two_units_select_no_winner():
    assert recommend_method(build_score_table(a=[0.1, 0.1], b=[0.9, 0.9])).winner is None


def test_false_positive_rate_is_at_most_five_percent():
    rng = np.random.default_rng(0)
    winners = [
        recommend_method(build_score_table(a=rng.random(6), b=rng.random(6), c=rng.random(6))).winner
        for _ in range(200)
    ]
    assert sum(map(bool, winners)) <= 10


def test_density_strata_partition_images():
    scores = build_score_table(a=range(8))
    strata = [
        (stratum, stratum_scores["image"].tolist())
        for stratum, _, stratum_scores in iterate_strata(scores, [])
    ]
    assert strata[1:3] == [("density half", [0, 1, 2, 3]), ("density half", [4, 5, 6, 7])]
    assert [images for _, images in strata[3:]] == [[0, 1], [2, 3], [4, 5], [6, 7]]
