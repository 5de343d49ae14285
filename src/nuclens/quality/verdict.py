"""Decide from held-out predictions whether a fitted ranker should replace the run's ranker."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Self

import numpy as np

from nuclens.core.array_types import Array

_BOOTSTRAP_SAMPLE_COUNT = 1000
_CONFIDENCE_LEVEL = 0.95


class Verdict(StrEnum):
    """The result of comparing a fitted ranker with the run's ranker."""

    BETTER = "better"
    WORSE = "worse"
    UNCERTAIN_GAIN = "uncertain gain"
    UNCERTAIN_DISCRIMINATION = "uncertain discrimination"


_CONCLUSIONS = {
    Verdict.BETTER: "The new ranker is better.",
    Verdict.WORSE: "The new ranker is worse on these grades, so keep the current one. If that was fitted to "
    "some of these grades, its error is optimistic: run `nuclens rank --ranker default`, and fit again.",
    Verdict.UNCERTAIN_GAIN: "Cannot tell whether the new ranker is better: the difference between the two "
    "rankers is within the sampling error of these grades. Keep the current one, or grade more nuclei.",
    Verdict.UNCERTAIN_DISCRIMINATION: "Cannot tell whether the new ranker is better: its error is lower, but "
    "not clearly below that of a constant quality, so it may not separate good outlines from others. "
    "Check the grades, or grade more nuclei.",
}


@dataclass(frozen=True)
class ErrorComparison:
    """The mean squared errors (Brier scores) of three predictions of the same held-out grades.

    Attributes
    ----------
    fitted, current, constant
        The errors of the fitted ranker, of the run's ranker, and of the fraction of good training grades.
    below_current, above_current, below_constant
        The fractions of bootstrap samples in which the fitted ranker's error is lower or higher.
    """

    fitted: float
    current: float
    constant: float
    below_current: float
    above_current: float
    below_constant: float

    @classmethod
    def from_predictions(cls, good_fractions: Array, fitted: Array, current: Array, constant: Array) -> Self:
        """Compare three predictions of `good_fractions`. Each array has one element per nucleus."""
        squared_errors = (np.stack([fitted, current, constant]) - good_fractions) ** 2
        row_count = len(good_fractions)
        rng = np.random.default_rng(0)
        fitted_errors, current_errors, constant_errors = np.transpose(
            [
                squared_errors[:, rng.integers(row_count, size=row_count)].mean(1)
                for _ in range(_BOOTSTRAP_SAMPLE_COUNT)
            ]
        )
        fitted_error, current_error, constant_error = squared_errors.mean(1).tolist()
        return cls(
            fitted=fitted_error,
            current=current_error,
            constant=constant_error,
            below_current=float(np.mean(fitted_errors < current_errors)),
            above_current=float(np.mean(fitted_errors > current_errors)),
            below_constant=float(np.mean(fitted_errors < constant_errors)),
        )

    @property
    def verdict(self) -> Verdict:
        """`BETTER` if the fitted ranker's error is significantly below both other errors."""
        if self.above_current >= _CONFIDENCE_LEVEL:
            return Verdict.WORSE
        if self.below_current < _CONFIDENCE_LEVEL:
            return Verdict.UNCERTAIN_GAIN
        if self.below_constant < _CONFIDENCE_LEVEL:
            return Verdict.UNCERTAIN_DISCRIMINATION
        return Verdict.BETTER

    @property
    def conclusion(self) -> str:
        """The recommendation that is shown to the user."""
        return _CONCLUSIONS[self.verdict]

    def __str__(self) -> str:
        return (
            f"The squared error on held-out nuclei is {self.fitted:.3f}. It is below that of the run's "
            f"ranker ({self.current:.3f}) in {self.below_current:.1%} of resamples, and below that of a "
            f"constant quality ({self.constant:.3f}) in {self.below_constant:.1%}. "
            f'"Better" requires {_CONFIDENCE_LEVEL:.0%} in both.'
        )
