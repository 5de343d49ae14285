"""Tests of the conversion of IoUs and grades into fitting targets."""

import numpy as np
import pandas as pd

from nuclens.quality.grades import aggregate_grades, derive_grades


def test_derive_grades_uses_inclusive_iou_thresholds():
    assert derive_grades(np.array([0.49, 0.5, 0.69, 0.7])).tolist() == [0, 0.5, 0.5, 1]


def test_aggregate_grades_ignores_missing_grades_for_both_targets():
    grades = pd.DataFrame({"a": [1, 0.5, 0], "b": [0.5, np.nan, 1]})
    assert aggregate_grades(grades).tolist() == [0.5, 0, 0.5]
    assert aggregate_grades(grades, "mean").tolist() == [0.75, 0.5, 0.5]
