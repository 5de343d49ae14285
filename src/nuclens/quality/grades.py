"""Convert reviewers' grades, or overlaps with ground truth, into the targets to which a ranker is fitted."""

from typing import Literal

import numpy as np
import pandas as pd

from nuclens.core.array_types import Array
from nuclens.core.errors import UsageError

Grade = Literal["good", "maybe", "reject"]
FitTarget = Literal["good", "mean"]
GRADE_VALUES: dict[Grade, float] = {"good": 1.0, "maybe": 0.5, "reject": 0.0}
MIN_GOOD_IOU = 0.7
MIN_MAYBE_IOU = 0.5
_MIN_GRADED_NUCLEI = 16
_MIN_NUCLEI_PER_CLASS = 2


def derive_grades(best_ious: Array) -> Array:
    """Return one of `GRADE_VALUES` for each outline, given its highest IoU with a ground-truth object."""
    return np.select(
        [best_ious >= MIN_GOOD_IOU, best_ious >= MIN_MAYBE_IOU],
        [GRADE_VALUES["good"], GRADE_VALUES["maybe"]],
        GRADE_VALUES["reject"],
    )


def aggregate_grades(grades: pd.DataFrame, target: FitTarget = "good") -> Array:
    """Combine the grades of all reviewers into one value per nucleus.

    Parameters
    ----------
    grades
        One row per nucleus and one column per reviewer, with `GRADE_VALUES`, or NaN where there is no grade.
    target
        "good" returns the fraction of grades that are good, and "mean" returns the mean grade value.

    Returns
    -------
    (nuclei,) float array
        Values in [0, 1], or NaN for a nucleus without any grade.
    """
    grade_values = grades.to_numpy(float) if target == "mean" else np.floor(grades.to_numpy(float))
    grade_counts = np.count_nonzero(~np.isnan(grade_values), axis=1)
    return np.asarray(np.nansum(grade_values, axis=1) / np.where(grade_counts, grade_counts, np.nan))


def check_grade_counts(grades: pd.DataFrame) -> None:
    """Raise `UsageError` if `grades` has too few rows, or too few of either class, to fit a ranker."""
    if len(grades) < _MIN_GRADED_NUCLEI:
        raise UsageError(
            f"Only {len(grades)} nuclei have a grade. "
            f"A ranker requires at least {_MIN_GRADED_NUCLEI}, and about 256 are recommended."
        )
    good_fractions = aggregate_grades(grades)
    positive_count = int((good_fractions > 0).sum())
    negative_count = int((good_fractions < 1).sum())
    if min(positive_count, negative_count) < _MIN_NUCLEI_PER_CLASS:
        quantifier = "nearly all" if positive_count and negative_count else "all"
        raise UsageError(
            f"The grades are {quantifier} of one class: {positive_count} good and {negative_count} not good. "
            f"A ranker requires at least {_MIN_NUCLEI_PER_CLASS} of each. "
            "`nuclens review --order informative` shows both classes."
        )
