"""Tests of the advice after a fit, on simulated grades."""

import numpy as np
import pandas as pd
import pytest

from nuclens.quality.metrics import average_fold_roc_curves, measure_fold_roc_auc, measure_roc_auc
from nuclens.quality.ranker import Ranker, Term
from nuclens.quality.validation import GradedDataset, HoldoutUnit, validate_ranker
from nuclens.quality.verdict import ErrorComparison, Verdict

GRADES = np.tile([0.0, 1.0], 50)
NOISE = np.random.default_rng(0).uniform(0, 0.3, 100)


@pytest.mark.parametrize(
    ("fitted", "current", "expected_verdict"),
    [
        (abs(GRADES - NOISE), np.full(100, 0.9), Verdict.BETTER),
        (np.full(100, 0.9), abs(GRADES - NOISE), Verdict.WORSE),
        (abs(GRADES - NOISE), abs(GRADES - NOISE[::-1]), Verdict.UNCERTAIN_GAIN),
        (0.35 + NOISE, np.full(100, 0.95), Verdict.UNCERTAIN_DISCRIMINATION),
    ],
)
def test_verdict_follows_from_displayed_errors(fitted, current, expected_verdict):
    comparison = ErrorComparison.from_predictions(GRADES, fitted, current, np.full(100, 0.5))
    assert comparison.verdict is expected_verdict
    for predictions in (fitted, current, 0.5):
        assert f"{np.mean((predictions - GRADES) ** 2):.3f}" in str(comparison)


def test_fold_roc_area_ignores_offsets_between_folds():
    folds = np.repeat([0, 1], 10)
    grades = np.array([0] * 9 + [1] + [0] + [1] * 9, float)
    scores = 0.1 * grades + np.where(folds, 0.1, 0.8)
    assert measure_roc_auc(scores, grades) < 0.5
    assert measure_fold_roc_auc(scores, grades, folds) == 1
    assert np.isnan(measure_fold_roc_auc(scores, folds.astype(float), folds))


def test_mean_roc_curve_has_reported_area():
    scores = 0.1 * GRADES + NOISE
    folds = (np.arange(100) >= 20).astype(int)
    false_positive_rates, true_positive_rates = average_fold_roc_curves(scores, GRADES, folds)
    area = np.trapezoid(true_positive_rates, false_positive_rates)
    assert area == pytest.approx(measure_fold_roc_auc(scores, GRADES, folds), abs=0.005)


def test_strict_grades_of_one_nucleus_per_subject_yield_better_ranker():
    solidity = np.random.default_rng(0).uniform(0.8, 1, 48)
    features = pd.DataFrame({"solidity": solidity, "subject": np.arange(48).astype(str)})
    lenient_ranker = Ranker(-1, (Term("solidity", 0.8, 1, 25),))
    features["quality"] = lenient_ranker.predict_quality(features)
    grades = pd.DataFrame({"simulated": (solidity > 0.95).astype(float)})
    validation = validate_ranker(GradedDataset(features, grades, ["solidity"], lenient_ranker))
    assert validation.holdout_unit is HoldoutUnit.SUBJECT_GROUP
    assert validation.roc_area == 1
    assert validation.gained
