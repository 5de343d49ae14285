"""Select the nuclei to analyze, by rank, by a quality threshold or by quality weighting."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from nuclens.core.arguments import to_boolean, to_integer, to_number
from nuclens.core.array_types import Array
from nuclens.core.errors import UsageError

DEFAULT_MIN_QUALITY = 0.5
MIN_ACCEPTED_GRADE = 0.75
MAX_REJECTED_GRADE = 0.25


@dataclass(frozen=True, kw_only=True)
class Selection:
    """The rule that assigns a weight to each nucleus. The field names are also the keys in run.json.

    At most one of `top`, `min_quality` and `weighted` may be set; an invalid value raises `UsageError`. If
    none is set, nuclei with a quality of at least `DEFAULT_MIN_QUALITY` are selected.

    Attributes
    ----------
    top
        The number of nuclei to select from each sample, by descending quality.
    min_quality
        The minimum quality of a selected nucleus.
    weighted
        Whether to select all nuclei, weighted by their quality.
    where
        A filter expression that nuclei must also satisfy.
    """

    top: int | None = None
    min_quality: float | None = None
    weighted: bool = False
    where: str | None = None

    def __post_init__(self) -> None:
        if self.top is not None:
            object.__setattr__(self, "top", to_integer("--top", self.top))
        if self.min_quality is not None:
            object.__setattr__(self, "min_quality", to_number("--min-quality", self.min_quality))
        object.__setattr__(self, "weighted", to_boolean("--weighted", self.weighted))
        if sum([self.top is not None, self.min_quality is not None, self.weighted]) > 1:
            raise UsageError("Pass only one of --top, --min-quality and --weighted.")
        if self.top is not None and self.top < 1:
            raise UsageError(f"--top must be at least 1; got {self.top}.")
        if self.min_quality is not None and not 0 <= self.min_quality <= 1:
            raise UsageError(f"--min-quality must be a probability from 0 to 1; got {self.min_quality}.")

    @property
    def threshold(self) -> float:
        """The value of `min_quality`, or its default."""
        return DEFAULT_MIN_QUALITY if self.min_quality is None else self.min_quality

    def __str__(self) -> str:
        """Describe the rule of `compute_weights`, including the exclusions that apply to every selection."""
        candidates = "those that are not on the image border"
        if self.where:
            candidates += f' and match "{self.where}"'
        if self.weighted:
            description = f"all of {candidates}, each weighted by its quality"
        elif self.top:
            description = f"each sample's best {self.top:,} of {candidates}"
        else:
            description = f"{candidates}, with a quality of {self.threshold:g} or more"
        return f"{description} (reviewers' grades override the quality)"

    def compute_weights(self, nuclei: pd.DataFrame) -> Array:
        """Return a weight in [0, 1] for each row of `nuclei`.

        The required columns are `sample`, the `effective_quality`, and the boolean `usable`, which
        must already account for `where`. Unusable nuclei have a weight of 0.
        """
        quality = nuclei["effective_quality"].where(nuclei["usable"])
        if self.weighted:
            return np.asarray(quality.fillna(0).to_numpy(float))
        if self.top:
            ranks = quality.groupby(nuclei["sample"], observed=True).rank(method="first", ascending=False)
            return np.asarray((ranks <= self.top).to_numpy(float))
        return np.asarray((quality >= self.threshold).to_numpy(float))


def apply_review_grades(quality: Array, mean_grades: Array) -> tuple[Array, Array]:
    """Override the predicted `quality` where reviewers agree.

    `mean_grades` is in [0, 1], or NaN if ungraded. Returns the effective quality, which is 1 where
    `mean_grades >= MIN_ACCEPTED_GRADE` and 0 where `mean_grades <= MAX_REJECTED_GRADE`, and the mask of
    rejected outlines.
    """
    is_rejected = mean_grades <= MAX_REJECTED_GRADE
    return np.where(mean_grades >= MIN_ACCEPTED_GRADE, 1, np.where(is_rejected, 0, quality)), is_rejected
