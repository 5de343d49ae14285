"""Rank segmentation methods without ground truth, using neither their names nor the network's features.

The blind ranker first scores each method independently. That determines the best method, its scores and its
margin. The ranker is too imprecise to order the remaining methods if they are similar, so they are ranked by
how many of the best method's good nuclei they match.
"""

from collections.abc import Mapping
from itertools import combinations

import numpy as np
import pandas as pd

from nuclens.core.array_types import Array, LabelArray
from nuclens.core.column_table import to_column_table
from nuclens.evaluation import find_overlaps, match_objects
from nuclens.measurement import measure_features
from nuclens.quality.features import TYPICAL_DIAMETER_COLUMN, add_relative_features
from nuclens.quality.grades import MIN_MAYBE_IOU
from nuclens.quality.ranker import load_builtin_ranker

_RANK_DECIMALS = 6


def cross_score_methods(
    labels_by_method: Mapping[str, LabelArray], nuclear_channel: Array, diameter_px: float | None
) -> pd.DataFrame:
    """Score each method's segmentation of one field against the segmentation of every method.

    Parameters
    ----------
    labels_by_method : mapping of (rows, columns) integer arrays
        The segmentations.
    nuclear_channel : (rows, columns) array
        The nuclear channel of the field.
    diameter_px
        The typical nuclear diameter. If None, the median over all segmentations is used.

    Returns
    -------
    pd.DataFrame
        One row per `method` and `reference` method. `objects` counts the method's objects, and `good` is the
        expected number of the reference's good nuclei that the method matches. If `method` equals
        `reference`, all objects match.
    """
    features = {
        method: measure_features(labels, nuclear_channel) for method, labels in labels_by_method.items()
    }
    diameters_px = np.concatenate([feature_table["diameter_px"] for feature_table in features.values()])
    typical_diameter_px = diameter_px or (np.median(diameters_px) if len(diameters_px) else np.nan)
    qualities = {
        method: load_builtin_ranker("blind").predict_quality(
            add_relative_features(
                to_column_table(feature_table) | {TYPICAL_DIAMETER_COLUMN: np.array(typical_diameter_px)}
            )
        )
        for method, feature_table in features.items()
    }
    good_counts = {(method, method): quality.sum() for method, quality in qualities.items()}
    for method_a, method_b in combinations(labels_by_method, 2):
        overlaps = find_overlaps(labels_by_method[method_a], labels_by_method[method_b])
        match_indices = match_objects(overlaps, MIN_MAYBE_IOU)
        good_counts[method_b, method_a] = qualities[method_a][overlaps.true_indices[match_indices]].sum()
        good_counts[method_a, method_b] = qualities[method_b][overlaps.predicted_indices[match_indices]].sum()
    score_rows = [
        (method, reference, len(qualities[method]), good_count)
        for (method, reference), good_count in good_counts.items()
    ]
    return pd.DataFrame(score_rows, columns=["method", "reference", "objects", "good"])


def estimate_field_scores(cross_scores: pd.DataFrame) -> pd.DataFrame:
    """Estimate each method's accuracy in each field.

    Parameters
    ----------
    cross_scores
        The results of `cross_score_methods` for all fields, with an additional `image` column.

    Returns
    -------
    pd.DataFrame
        One row per `method` and `image`, with `objects`, `estimated_good`, `estimated_share`, `estimated_f1`,
        and `estimated_f1_alone`, which ignores the other methods' outlines.
    """
    independent_scores = cross_scores[cross_scores["method"] == cross_scores["reference"]].reset_index(
        drop=True
    )
    object_counts = independent_scores["objects"]
    by_image = independent_scores.groupby("image")
    nucleus_counts = np.maximum(by_image["objects"].transform("median"), by_image["good"].transform("max"))

    def compute_f1(good_counts: pd.Series[float]) -> pd.Series[float]:
        return (2 * good_counts / (object_counts + nucleus_counts)).fillna((object_counts == 0).astype(float))

    def compute_top_mean_f1(good_counts: pd.Series[float], row_mask: pd.Series[bool]) -> pd.Series[float]:
        return (
            compute_f1(good_counts)[row_mask]
            .groupby(independent_scores["method"], sort=False)
            .mean()
            .nlargest(1)
        )

    independent_counts = independent_scores["good"]
    best_method = compute_top_mean_f1(independent_counts, independent_counts.notna()).index[0]
    is_other_method = independent_scores["method"] != best_method
    matched_counts = independent_scores[["image", "method"]].merge(
        cross_scores[cross_scores["reference"] == best_method]
    )["good"]
    estimated_counts = independent_counts
    if matched_counts[is_other_method].any():
        # Scaling preserves the second-best independent score, so the best method's margin never increases.
        row_mask = is_other_method & (nucleus_counts > 0)
        scale_factor = (
            compute_top_mean_f1(independent_counts, row_mask).iloc[0]
            / compute_top_mean_f1(matched_counts, row_mask).iloc[0]
        )
        scaled_counts = np.minimum(matched_counts * scale_factor, np.minimum(object_counts, nucleus_counts))
        estimated_counts = independent_counts.where(~is_other_method, scaled_counts)
    return independent_scores[["method", "image", "objects"]].assign(
        estimated_good=estimated_counts,
        estimated_share=estimated_counts / object_counts,
        estimated_f1=compute_f1(estimated_counts),
        estimated_f1_alone=compute_f1(independent_counts),
    )


def rank_methods(field_scores: pd.DataFrame) -> pd.DataFrame:
    """Aggregate the result of `estimate_field_scores` into one row per method, by descending mean F1."""
    by_method = field_scores.groupby("method", sort=False)
    summary = by_method[["objects", "estimated_good"]].sum().assign(n_images=by_method.size())
    summary["estimated_share"] = summary["estimated_good"] / summary["objects"]
    summary = summary.join(by_method[["estimated_f1", "estimated_f1_alone"]].mean())
    summary = summary.sort_values("estimated_f1", ascending=False, kind="stable").reset_index()
    ranks = summary["estimated_f1"].round(_RANK_DECIMALS).rank(method="min", ascending=False)
    summary.insert(0, "rank", ranks.astype(int))
    return summary
