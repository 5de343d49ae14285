"""Score a region under the `standard` protocol or the benchmark paper's `gapped` protocol."""

from dataclasses import dataclass
from typing import Literal, get_args

import cv2
import numpy as np

from nuclens.core.array_types import Array, LabelArray, Window
from nuclens.core.errors import InputError, UsageError
from nuclens.core.filters import get_border_pixels
from nuclens.core.jit import compile_kernel
from nuclens.core.windows import expand_window, get_full_window, to_local_window
from nuclens.evaluation.matching import MatchCounts, Overlaps, count_matches, find_overlaps, match_objects
from nuclens.measurement.validation import validate_labels

ScoringProtocol = Literal["standard", "gapped"]
IOU_THRESHOLDS = tuple(step / 10 for step in range(11))
MEAN_F1_IOU_THRESHOLDS = IOU_THRESHOLDS[5:10]
MIN_DETECTED_FRACTION = 0.1
_MATCH_IOU_THRESHOLD = 0.5


@dataclass(frozen=True)
class Score:
    """The agreement between a predicted label image and the ground truth, as `score_labels` returns it.

    Attributes
    ----------
    counts : dict of float to MatchCounts
        The detection counts at each IoU threshold from 0 to 1, in steps of 0.1. A value has the attributes
        ``tp``, ``fp``, ``fn``, ``precision``, ``recall``, ``f1`` and ``jaccard``.
    auc : float
        Under the ``"standard"`` protocol, the mean F1 at the IoU thresholds from 0.5 to 0.9. Under
        ``"gapped"``, the trapezoidal area under the F1 curve for thresholds from 0 to 1.
    panoptic_quality : float
        The F1 at IoU 0.5, multiplied by the mean IoU of the matched pairs.
    splits : int
        The number of true nuclei that contain more than half of each of two or more predicted objects.
    merges : int
        The number of predicted objects that contain more than half of each of two or more true nuclei.
    misses : int
        The number of true nuclei with less than 10% of their area inside predicted objects.
    inventions : int
        The number of predicted objects with less than 10% of their area inside true nuclei.
    matched_true_ids : numpy.ndarray, shape (matches,)
        The labels of the true nuclei that are matched at IoU 0.5.
    matched_predicted_ids : numpy.ndarray, shape (matches,)
        The labels of the corresponding predicted objects, in the same order.
    """

    counts: dict[float, MatchCounts]
    auc: float
    panoptic_quality: float
    splits: int
    merges: int
    misses: int
    inventions: int
    matched_true_ids: Array
    matched_predicted_ids: Array


def prepare_labels(
    labels: LabelArray, protocol: ScoringProtocol, window: Window | None = None, area: Array | None = None
) -> LabelArray:
    """Extract the objects that a scoring protocol counts.

    Apply this function to both the true and the predicted labels before calling `score_labels`.

    Parameters
    ----------
    labels : array_like of int, shape (rows, columns)
        Label image with non-negative values, where 0 is the background.
    protocol : {"standard", "gapped"}
        ``"standard"`` only crops the labels to ``window``. ``"gapped"`` also removes the pixels that touch
        another object, relabels the 8-connected components, and discards the components on the window's
        border.
    window : tuple of slice, optional
        The row and column slices of the region to score, with step 1. By default, the entire image.
    area : array_like, optional
        Mask with the shape of ``window``, nonzero where the image was annotated. Objects with less than half
        of their pixels inside it are discarded.

    Returns
    -------
    numpy.ndarray
        Label image with the shape of ``window``. Under ``"standard"`` without ``area``, it may be a view of
        ``labels``.

    Raises
    ------
    InputError
        If ``labels`` is not a valid 2D label image, or ``area`` does not have the shape of ``window``.
    UsageError
        If ``protocol`` is unknown, or ``window`` is not two non-empty slices with step 1.
    """
    _validate_protocol(protocol)
    labels = validate_labels(labels, "labels")
    window = get_full_window(labels.shape) if window is None else _resolve_window(window, labels.shape)
    prepared_labels = labels[window] if protocol == "standard" else _extract_gapped_objects(labels, window)
    return prepared_labels if area is None else _remove_unannotated_objects(prepared_labels, area)


def score_labels(truth: LabelArray, found: LabelArray, protocol: ScoringProtocol = "standard") -> Score:
    """Score a predicted label image against the ground truth.

    Parameters
    ----------
    truth : array_like of int, shape (rows, columns)
        True labels. The background is 0, and the other labels need not be consecutive.
    found : array_like of int, shape (rows, columns)
        Predicted labels.
    protocol : {"standard", "gapped"}, default "standard"
        ``"standard"`` uses a maximum one-to-one matching at each IoU threshold. ``"gapped"`` pairs each true
        nucleus with its highest-IoU prediction and counts each prediction at most once; pass it the results
        of `prepare_labels` for that protocol.

    Returns
    -------
    Score
        The detection counts by IoU threshold, the summary metrics and the error counts.

    Raises
    ------
    InputError
        If either argument is not a valid 2D label image, or their shapes differ.
    UsageError
        If ``protocol`` is unknown.

    Examples
    --------
    >>> import nuclens
    >>> score = nuclens.score_labels([[1, 1, 0, 2]], [[7, 7, 0, 0]])
    >>> score.counts[0.5].recall, score.misses
    (0.5, 1)
    """
    _validate_protocol(protocol)
    overlaps = find_overlaps(validate_labels(truth, "truth"), validate_labels(found, "found"))
    if protocol == "standard":
        counts_by_threshold = {threshold: count_matches(overlaps, threshold) for threshold in IOU_THRESHOLDS}
        auc = np.mean([counts_by_threshold[threshold].f1 for threshold in MEAN_F1_IOU_THRESHOLDS])
        matched_pairs = match_objects(overlaps, _MATCH_IOU_THRESHOLD)
    else:
        best_pairs = _match_objects_greedily(overlaps)
        best_ious = overlaps.iou[best_pairs]
        counts_by_threshold = {
            threshold: MatchCounts.from_overlaps(overlaps, int((best_ious >= threshold).sum()))
            for threshold in IOU_THRESHOLDS
        }
        auc = np.trapezoid(
            [counts_by_threshold[threshold].f1 for threshold in IOU_THRESHOLDS], IOU_THRESHOLDS
        )
        matched_pairs = best_pairs[best_ious >= _MATCH_IOU_THRESHOLD]
    split_count, miss_count = _count_errors(
        overlaps.true_indices,
        overlaps.true_areas,
        overlaps.predicted_areas[overlaps.predicted_indices],
        overlaps.intersection_areas,
    )
    merge_count, spurious_count = _count_errors(
        overlaps.predicted_indices,
        overlaps.predicted_areas,
        overlaps.true_areas[overlaps.true_indices],
        overlaps.intersection_areas,
    )
    mean_matched_iou = overlaps.iou[matched_pairs].mean() if len(matched_pairs) else 1
    return Score(
        counts=counts_by_threshold,
        auc=float(auc),
        panoptic_quality=float(counts_by_threshold[_MATCH_IOU_THRESHOLD].f1 * mean_matched_iou),
        splits=split_count,
        merges=merge_count,
        misses=miss_count,
        inventions=spurious_count,
        matched_true_ids=overlaps.true_ids[overlaps.true_indices[matched_pairs]],
        matched_predicted_ids=overlaps.predicted_ids[overlaps.predicted_indices[matched_pairs]],
    )


def _validate_protocol(protocol: str) -> None:
    protocols = get_args(ScoringProtocol)
    if protocol not in protocols:
        raise UsageError(f"protocol must be {' or '.join(map(repr, protocols))}; got {protocol!r}.")


def _resolve_window(window: Window, shape: tuple[int, ...]) -> Window:
    """Replace omitted and negative slice bounds with non-negative indices, following NumPy's rules."""
    if isinstance(window, tuple | list) and [type(axis_slice) for axis_slice in window] == [slice, slice]:
        rows, columns = (range(length)[axis_slice] for axis_slice, length in zip(window, shape, strict=True))
        if rows and columns and rows.step == columns.step == 1:
            return slice(rows.start, rows.stop), slice(columns.start, columns.stop)
    raise UsageError(f"window must be two non-empty slices of step 1 within {shape}; got {window!r}.")


def _extract_gapped_objects(labels: LabelArray, window: Window) -> LabelArray:
    padded_window = expand_window(window, 1, labels.shape)  # A contact may be with a pixel outside `window`.
    mask = _remove_contact_pixels(np.ascontiguousarray(labels[padded_window]))
    label_count, components = cv2.connectedComponents(
        mask[to_local_window(window, padded_window)], connectivity=8
    )
    lookup_table = np.arange(label_count, dtype=np.int32)
    lookup_table[get_border_pixels(components)] = 0
    return lookup_table.take(np.asarray(components, np.int32))


def _remove_unannotated_objects(labels: LabelArray, annotated_mask: Array) -> LabelArray:
    if np.shape(annotated_mask) != labels.shape:
        raise InputError(
            f"area has shape {np.shape(annotated_mask)}. Pass a mask with the window's shape, {labels.shape}."
        )
    overlaps = find_overlaps(labels, np.not_equal(annotated_mask, 0).astype(np.uint8))
    is_annotated = 2 * overlaps.intersection_areas >= overlaps.true_areas[overlaps.true_indices]
    annotated_ids = overlaps.true_ids[overlaps.true_indices[is_annotated]]
    return np.where(np.isin(labels, annotated_ids), labels, 0)


def _match_objects_greedily(overlaps: Overlaps) -> Array:
    """Select each true object's highest-IoU pair, then keep the best pair per predicted object."""
    pair_indices = np.argsort(-overlaps.iou, kind="stable")
    for object_indices in (overlaps.true_indices, overlaps.predicted_indices):
        _, first_occurrences = np.unique(object_indices[pair_indices], return_index=True)
        pair_indices = pair_indices[np.sort(first_occurrences)]
    return np.asarray(pair_indices)


def _count_errors(
    object_indices: Array, object_areas: Array, counterpart_areas: Array, intersection_areas: Array
) -> tuple[int, int]:
    """Return the number of objects that contain several counterparts, and the number of undetected objects.

    A counterpart is an object of the other label image. An object is undetected if less than
    `MIN_DETECTED_FRACTION` of its area is overlapped. `object_areas` has one value per object. The other
    arguments have one value per overlapping pair.
    """
    contained_counts = np.bincount(object_indices[2 * intersection_areas > counterpart_areas])
    overlapped_areas = np.bincount(object_indices, intersection_areas, len(object_areas))
    is_undetected = overlapped_areas < MIN_DETECTED_FRACTION * object_areas
    return int((contained_counts > 1).sum()), int(is_undetected.sum())


@compile_kernel
def _remove_contact_pixels(labels: LabelArray) -> Array:
    """Return the uint8 foreground mask without the pixels that are 8-adjacent to another object."""
    row_count, column_count = labels.shape
    mask = np.asarray(labels != 0).astype(np.uint8)
    for row in range(row_count):
        for column in range(column_count):
            if labels[row, column]:
                for dy, dx in ((0, 1), (1, -1), (1, 0), (1, 1)):
                    if row + dy < row_count and 0 <= column + dx < column_count:
                        neighbor_label = labels[row + dy, column + dx]
                        if neighbor_label and neighbor_label != labels[row, column]:
                            mask[row, column] = mask[row + dy, column + dx] = 0
    return mask
