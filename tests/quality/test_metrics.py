"""Tests of the discrimination and calibration metrics."""

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from nuclens.quality.metrics import measure_calibration_error, measure_roc_auc


def test_roc_area_of_soft_labels_matches_sklearn_on_individual_grades():
    rng = np.random.default_rng(0)
    scores = rng.random(50).round(1)
    is_good = rng.random((3, 50)) < 0.4
    expected = roc_auc_score(is_good.ravel(), np.tile(scores, 3))
    assert measure_roc_auc(scores, is_good.mean(0)) == pytest.approx(expected)


def test_calibration_error_averages_bin_errors():
    quality = np.array([0.05, 0.05, 1, 1])
    assert measure_calibration_error(quality, np.array([0, 0, 1, 0])) == pytest.approx(0.275)
