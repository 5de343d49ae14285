"""Split the annotations into a training set and a holdout set, and compare two models on the holdout set."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from nuclens.core.array_types import Array, LabelArray
from nuclens.core.errors import UsageError
from nuclens.core.label_operations import measure_centroids
from nuclens.evaluation import find_overlaps, prepare_labels
from nuclens.evaluation.matching import find_best_ious
from nuclens.evaluation.protocols import MEAN_F1_IOU_THRESHOLDS
from nuclens.segmentation.base import Segmenter
from nuclens.training.annotations import AnnotatedCrop

MIN_TRAINING_NUCLEI = 20

# The holdout set sizes, as fractions of the number of annotated nuclei.
_TARGET_HOLDOUT_FRACTION = 0.2
_SUFFICIENT_HOLDOUT_FRACTION = 0.15
_MIN_HOLDOUT_FRACTION = 0.1
_MAX_HOLDOUT_FRACTION = 0.4

_BLOCK_SIDE_DIAMETERS = 3
"""The side of a bootstrap block in nucleus diameters. Blocks are resampled, because the errors of adjacent
nuclei are correlated."""
_MIN_BLOCK_COUNT = 8
_BOOTSTRAP_SAMPLE_COUNT = 2000
_INTERVAL_QUANTILES = (0.05, 0.95)


@dataclass(frozen=True)
class ScoreChange:
    """A score on the held-out nuclei before and after training.

    Attributes
    ----------
    before, after : float
        The scores of the initial and the fine-tuned model, from 0 to 1.
    low, high : float
        The bounds of the 90% bootstrap confidence interval of ``after - before``. They are NaN if the
        holdout set is too small.
    """

    before: float
    after: float
    low: float
    high: float


def split_holdout(
    mask_crops: Sequence[AnnotatedCrop], graded_crops: Sequence[AnnotatedCrop] = ()
) -> tuple[list[AnnotatedCrop], list[AnnotatedCrop]]:
    """Split `mask_crops` and `graded_crops` into a training set and a holdout set.

    Returns
    -------
    training_crops
        The crops to train on. Pixels that are also in the holdout set are marked as unannotated.
    holdout_crops
        The crops to score on, which contain about 20% of the nuclei.

    Raises
    ------
    UsageError
        If there are fewer than `MIN_TRAINING_NUCLEI` nuclei, or none remains outside the holdout set.
    """
    crops = [*mask_crops, *graded_crops]
    if (nucleus_count := _count_nuclei(crops)) < MIN_TRAINING_NUCLEI:
        raise UsageError(
            f"Only {nucleus_count} nuclei are outlined or graded good. "
            f"Training requires at least {MIN_TRAINING_NUCLEI}, and several hundred are recommended."
        )
    # Graded outlines are biased toward the method that produced them, so masks are the preferred holdout.
    holdout_crops = _select_holdout(mask_crops if _count_nuclei(mask_crops) >= MIN_TRAINING_NUCLEI else crops)
    disjoint_crops = (_remove_holdout_overlap(crop, holdout_crops) for crop in crops)
    training_crops = [crop for crop in disjoint_crops if crop.annotated_mask.any()]
    if not _count_nuclei(training_crops):
        raise UsageError(
            "Every training region overlaps the holdout set. Pass only one mask for each part of an image."
        )
    return training_crops, holdout_crops


def _count_nuclei(crops: Sequence[AnnotatedCrop]) -> int:
    return sum(crop.nucleus_count for crop in crops)


def _select_holdout(crops: Sequence[AnnotatedCrop]) -> list[AnnotatedCrop]:
    """Select entire images if possible, else entire crops, else a strip of the crop with the most nuclei.

    Regions of one image resemble each other, so the fallbacks overestimate the improvement on other images.
    """
    nucleus_counts = pd.Series([crop.nucleus_count for crop in crops], dtype=int)
    for group_ids in (pd.Series([crop.image_id for crop in crops]), nucleus_counts.index.to_series()):
        group_fractions = nucleus_counts.groupby(group_ids).sum() / nucleus_counts.sum()
        # Sort groups that reach `_SUFFICIENT_HOLDOUT_FRACTION` first, so that most remain for training.
        group_fractions = group_fractions.sample(frac=1, random_state=0).sort_values(
            key=lambda nucleus_fractions: nucleus_fractions < _SUFFICIENT_HOLDOUT_FRACTION, kind="stable"
        )
        holdout_ids: list[object] = []
        holdout_fraction = 0.0
        for group_id, group_fraction in group_fractions.items():
            if holdout_fraction >= _SUFFICIENT_HOLDOUT_FRACTION:
                break
            if holdout_fraction + group_fraction <= _MAX_HOLDOUT_FRACTION:
                holdout_ids.append(group_id)
                holdout_fraction += group_fraction
        if holdout_fraction >= _MIN_HOLDOUT_FRACTION:
            return [crops[index] for index in group_ids.index[group_ids.isin(holdout_ids)]]
    largest_crop = crops[int(nucleus_counts.argmax())]
    strip_fraction = min(_TARGET_HOLDOUT_FRACTION * nucleus_counts.sum() / largest_crop.nucleus_count, 0.5)
    return [_select_right_strip(largest_crop, strip_fraction)]


def _select_right_strip(crop: AnnotatedCrop, nucleus_fraction: float) -> AnnotatedCrop:
    _, _, centroid_columns = measure_centroids(crop.labels)
    boundary_column = np.quantile(centroid_columns[1:], 1 - nucleus_fraction)
    # Assign each nucleus pixel the column of its centroid, so that the boundary splits no nucleus.
    column_coordinates = np.where(crop.labels, centroid_columns[crop.labels], np.arange(crop.labels.shape[1]))
    return replace(
        crop.remove_annotations(column_coordinates < boundary_column), name=f"{crop.name} (right strip)"
    )


def _remove_holdout_overlap(crop: AnnotatedCrop, holdout_crops: Sequence[AnnotatedCrop]) -> AnnotatedCrop:
    for holdout_crop in holdout_crops:
        # Two ids of the same image may include different numbers of parent directories.
        shorter_id, longer_id = sorted([crop.image_id, holdout_crop.image_id], key=len)
        if longer_id != shorter_id and not longer_id.endswith(f"_{shorter_id}"):
            continue
        offset = np.subtract(holdout_crop.origin, crop.origin)
        overlap_start = np.maximum(offset, 0)
        overlap_stop = np.minimum(offset + holdout_crop.annotated_mask.shape, crop.annotated_mask.shape)
        if (overlap_start < overlap_stop).all():
            overlap_mask = np.zeros_like(crop.annotated_mask)
            overlap_mask[*map(slice, overlap_start, overlap_stop, strict=True)] = holdout_crop.annotated_mask[
                *map(slice, overlap_start - offset, overlap_stop - offset, strict=True)
            ]
            crop = crop.remove_annotations(overlap_mask)
    return crop


def compare_models(
    crops: Sequence[AnnotatedCrop], baseline: Segmenter, fine_tuned: Segmenter
) -> tuple[ScoreChange, ScoreChange]:
    """Score two segmenters on `crops`, with confidence intervals from a paired block bootstrap.

    Returns
    -------
    f1
        The pooled F1 score at IoU 0.5.
    mean_f1
        The mean of the pooled F1 scores at the IoU thresholds from 0.5 to 0.9.
    """
    block_counts_per_model = [
        np.concatenate([_count_block_matches(crop, segmenter) for crop in crops])
        for segmenter in (baseline, fine_tuned)
    ]
    block_counts = np.stack(block_counts_per_model, axis=1)  # The axes are (block, model, count).
    block_counts = block_counts[block_counts[..., 0].sum(axis=1) > 0]
    block_count = len(block_counts)
    rng = np.random.default_rng(0)
    resampled_totals = (rng.choice(block_counts, block_count).sum(0) for _ in range(_BOOTSTRAP_SAMPLE_COUNT))
    sample_totals = np.stack([block_counts.sum(0), *resampled_totals])
    object_totals, match_totals = np.split(sample_totals, [1], axis=-1)
    f1_scores = 2 * match_totals / np.maximum(object_totals, 1)

    def summarize_change(scores: Array) -> ScoreChange:
        """Summarize `scores` of shape (sample, model), in which sample 0 is the observed data."""
        scores_before, scores_after = scores.T
        differences = scores_after[1:] - scores_before[1:] if block_count >= _MIN_BLOCK_COUNT else np.nan
        ci_lower, ci_upper = np.quantile(differences, _INTERVAL_QUANTILES)
        return ScoreChange(float(scores_before[0]), float(scores_after[0]), float(ci_lower), float(ci_upper))

    return summarize_change(f1_scores[..., 0]), summarize_change(f1_scores.mean(-1))


def _count_block_matches(crop: AnnotatedCrop, segmenter: Segmenter) -> Array:
    """Return one row per block: the true plus predicted object count, then the matches per IoU threshold."""
    mean_area_px = (
        np.count_nonzero(crop.labels) / crop.nucleus_count if crop.nucleus_count else crop.labels.size
    )
    block_side_px = _BLOCK_SIDE_DIAMETERS * np.sqrt(4 / np.pi * mean_area_px)
    row_count, column_count = (int(length // block_side_px) + 1 for length in crop.labels.shape)

    def get_block_indices(labels: LabelArray) -> Array:
        areas_px, centroid_rows, centroid_columns = measure_centroids(labels)
        return np.asarray(
            centroid_rows // block_side_px * column_count + centroid_columns // block_side_px, int
        )[areas_px > 0]

    predicted_labels = prepare_labels(crop.predict_labels(segmenter), "standard", area=crop.annotated_mask)
    true_indices = get_block_indices(crop.labels)
    best_ious = find_best_ious(find_overlaps(predicted_labels, crop.labels))
    index_arrays = [
        np.append(true_indices, get_block_indices(predicted_labels)),
        *(true_indices[best_ious >= threshold] for threshold in MEAN_F1_IOU_THRESHOLDS),
    ]
    return np.stack([np.bincount(indices, minlength=row_count * column_count) for indices in index_arrays], 1)
