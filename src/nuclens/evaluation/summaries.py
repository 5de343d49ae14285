"""Summarize per-image scores with confidence intervals, paired differences and a recommended method.

A `scores` table has one row per method and image, with the same images for every method. Images with the
same `unit`, such as a patient, are not independent, so the confidence intervals treat each unit as one
cluster.
"""

from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass
from itertools import combinations

import numpy as np
import pandas as pd
from scipy.special import stdtr, stdtrit

from nuclens.core.array_types import Array
from nuclens.evaluation.matching import MatchCounts

METRICS = ("f1", "precision", "recall", "jaccard", "auc", "panoptic_quality")
ERROR_TYPES = ("splits", "merges", "misses", "inventions")
OVERALL_STRATUM = "all"
_MIN_UNIT_COUNT = 3
DENSITY_BIN_COUNTS = {"density half": 2, "density quartile": 4}


@dataclass(frozen=True)
class MeanEstimate:
    """A mean with its 95% confidence interval, and the two-sided p-value against a mean of 0."""

    mean: float
    lower_bound: float
    upper_bound: float
    p_value: float


@dataclass(frozen=True)
class Recommendation:
    """The winning method, the contenders and the conclusion text of a comparison of F1 scores."""

    winner: str | None
    """The method whose F1 is significantly higher than that of every other method, or None."""
    contenders: list[str]
    """The method with the highest mean F1, followed by the methods that are not significantly worse."""
    text: str
    """The conclusion, as it is shown to the user."""


def estimate_mean(values: Array, units: Array) -> MeanEstimate:
    """Estimate the mean of `values`, with a confidence interval from the leave-one-unit-out jackknife.

    `units` gives the cluster of each value. With one value per unit, the result is Student's t confidence
    interval. With fewer than two units, the bounds and the p-value are NaN.
    """
    mean = float(np.mean(values))
    _, unit_indices = np.unique(units, return_inverse=True)
    unit_count = unit_indices.max() + 1
    if unit_count < 2:
        return MeanEstimate(mean, np.nan, np.nan, np.nan)
    jackknife_sums = values.sum() - np.bincount(unit_indices, values)
    jackknife_means = jackknife_sums / (len(values) - np.bincount(unit_indices))
    standard_error = float(np.sqrt((unit_count - 1) / unit_count * np.sum((jackknife_means - mean) ** 2)))
    half_width = float(stdtrit(unit_count - 1, 0.975)) * standard_error
    p_value = float(2 * stdtr(unit_count - 1, -abs(mean) / max(standard_error, 1e-12)))
    return MeanEstimate(mean, mean - half_width, mean + half_width, p_value)


def iterate_strata(
    scores: pd.DataFrame, stratum_columns: Sequence[str]
) -> Iterator[tuple[str, str, pd.DataFrame]]:
    """Yield the stratum name, the level name and the rows of each subset of `scores`.

    The subsets are the full table, each value of each of `stratum_columns`, and the density quantile bins.
    A density stratum is omitted if it would average fewer than two images per bin.
    """
    yield OVERALL_STRATUM, OVERALL_STRATUM, scores
    for column in stratum_columns:
        for level, level_scores in scores.groupby(column):
            yield column, str(level) or "(empty)", level_scores
    densities = scores.drop_duplicates("image")["density"]
    for stratum, bin_count in DENSITY_BIN_COUNTS.items():
        if len(densities) >= 2 * bin_count:
            bin_edges = np.quantile(densities, np.linspace(0, 1, bin_count + 1))
            bin_indices = np.searchsorted(bin_edges[1:-1], scores["density"])
            for group_key, level_scores in scores.groupby(bin_indices):
                bin_index = int(str(group_key))
                yield (
                    stratum,
                    f"{bin_index + 1}: {bin_edges[bin_index]:.0f} to {bin_edges[bin_index + 1]:.0f}",
                    level_scores,
                )


def summarize_scores(scores: pd.DataFrame, stratum_columns: Sequence[str]) -> pd.DataFrame:
    """Return the mean `METRICS`, the total counts and the verdict for each stratum, level and method."""
    return pd.DataFrame(
        [
            {"stratum": stratum, "level": level, **method_summary}
            for stratum, level, level_scores in iterate_strata(scores, stratum_columns)
            for method_summary in _summarize_methods(level_scores)
        ]
    )


def compare_methods(scores: pd.DataFrame, stratum_columns: Sequence[str]) -> pd.DataFrame:
    """Return the paired differences in F1 and AUC for each stratum, level and pair of methods.

    A difference is the score of the method in the "method" column minus that of the method in the "other"
    column. The "method" column holds the method with the higher mean F1.
    """
    difference_records = [
        (
            stratum,
            level,
            method,
            baseline_method,
            metric,
            *astuple(_estimate_difference(level_scores, method, baseline_method, metric)),
        )
        for stratum, level, level_scores in iterate_strata(scores, stratum_columns)
        for method, baseline_method in combinations(_rank_methods(level_scores), 2)
        for metric in ("f1", "auc")
    ]
    return pd.DataFrame(
        difference_records,
        columns=["stratum", "level", "method", "other", "metric", "difference", "low", "high", "p"],
    )


def recommend_method(scores: pd.DataFrame) -> Recommendation:
    """Recommend the method whose F1 at IoU 0.5 is significantly higher than that of every other method.

    All comparisons must be significant (an intersection-union test), so they need no multiplicity correction.
    """
    best_method, *other_methods = _rank_methods(scores)
    if not other_methods:
        conclusion = f"Only {best_method} was scored, so there is nothing to choose between."
        return Recommendation(None, [best_method], conclusion)
    if (unit_count := scores["unit"].nunique()) < _MIN_UNIT_COUNT:
        conclusion = (
            f"No clear winner: too few independent regions ({unit_count}). {best_method} is ahead so far."
        )
        return Recommendation(None, [best_method, *other_methods], conclusion)
    differences = {
        method: _estimate_difference(scores, best_method, method, "f1") for method in other_methods
    }
    if tied_methods := [method for method, difference in differences.items() if difference.lower_bound <= 0]:
        conclusion = (
            f"No clear winner: {best_method} is ahead, but not clearly ahead of {' or '.join(tied_methods)}."
        )
        return Recommendation(None, [best_method, *tied_methods], conclusion)
    second_method = other_methods[0]
    difference = differences[second_method]
    conclusion = (
        f"Use {best_method}: its mean F1 is above that of the next, {second_method}, "
        f"by {difference.mean:.3f} "
        f"(95% interval {difference.lower_bound:.3f} to {difference.upper_bound:.3f})."
    )
    return Recommendation(best_method, [best_method], conclusion)


def _summarize_methods(scores: pd.DataFrame) -> Iterator[dict[str, object]]:
    recommendation = recommend_method(scores)
    for method, method_scores in scores.groupby("method", sort=False):
        method_summary: dict[str, object] = {
            "method": method,
            "n_images": len(method_scores),
            "n_units": method_scores["unit"].nunique(),
        }
        for metric in METRICS:
            estimate = estimate_mean(method_scores[metric].to_numpy(), method_scores["unit"].to_numpy())
            method_summary[metric] = estimate.mean
            method_summary[f"{metric}_low"] = np.clip(estimate.lower_bound, 0, 1)
            method_summary[f"{metric}_high"] = np.clip(estimate.upper_bound, 0, 1)
        total_counts = {
            column_name: int(method_scores[column_name].sum())
            for column_name in ("tp", "fp", "fn", *ERROR_TYPES)
        }
        method_summary |= total_counts
        method_summary["f1_pooled"] = MatchCounts(
            total_counts["tp"], total_counts["fp"], total_counts["fn"]
        ).f1
        method_summary["seconds_per_megapixel"] = method_scores["seconds_per_megapixel"].dropna().median()
        if method == recommendation.winner:
            method_summary["verdict"] = "winner"
        else:
            method_summary["verdict"] = "contender" if method in recommendation.contenders else "behind"
        method_summary["recommendation"] = recommendation.text
        yield method_summary


def _rank_methods(scores: pd.DataFrame) -> list[str]:
    mean_f1 = scores.groupby("method", sort=False)["f1"].mean()
    return list(mean_f1.sort_values(ascending=False, kind="stable").index)


def _estimate_difference(scores: pd.DataFrame, method: str, baseline: str, metric: str) -> MeanEstimate:
    method_rows = scores[scores["method"] == method].sort_values("image")
    baseline_rows = scores[scores["method"] == baseline].sort_values("image")
    differences = method_rows[metric].to_numpy() - baseline_rows[metric].to_numpy()
    return estimate_mean(differences, method_rows["unit"].to_numpy())
