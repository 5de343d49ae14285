"""Operations on the network's objects that keep their labels and their uncertainty rows consistent."""

from collections.abc import Iterable

import numpy as np

from nuclens.core.array_types import Array, LabelArray, Window
from nuclens.core.jit import compile_kernel
from nuclens.core.label_operations import (
    clean_labels,
    filter_labels,
    find_adjacent_pairs,
    find_source_labels,
    measure_centroids,
    remap_labels,
)
from nuclens.segmentation.base import TileResult
from nuclens.segmentation.network.uncertainty import UNCERTAINTY_COLUMNS

_MAX_OVERLAP_FRACTION = 0.4

type CroppedObjects = tuple[Window, TileResult]
"""A crop of a label image, and objects whose labels have the shape of that crop."""


def create_empty_result(shape: tuple[int, int]) -> TileResult:
    """Return the result for a window of this `shape` without objects."""
    return TileResult(np.zeros(shape, np.int32), np.zeros((1, len(UNCERTAINTY_COLUMNS)), np.float32))


def clean_objects(labels: LabelArray, uncertainty: Array, min_area_px: float) -> TileResult:
    """Apply `clean_labels`, and give each resulting object the `uncertainty` row of its source label."""
    cleaned_labels = clean_labels(labels, min_area_px)
    return TileResult(cleaned_labels, uncertainty[find_source_labels(cleaned_labels, labels)])


def select_objects(objects: TileResult, is_selected: Array) -> TileResult:
    """Return the objects for which `is_selected[label]` is true. `objects.labels` is modified."""
    assert objects.uncertainty is not None
    filter_labels(objects.labels, is_selected)
    return TileResult(objects.labels, objects.uncertainty[np.union1d(0, np.flatnonzero(is_selected))])


def merge_objects(
    objects: TileResult, replacements: Iterable[CroppedObjects], min_area_px: float
) -> TileResult:
    """Return `objects` with `replacements` drawn over them. The labels of `objects` are modified.

    An object is removed if replacements cover more than 40% of it, and so are its remnants of less than
    `min_area_px`. A replacement that a remaining object encloses is taken to be a part of that object, such
    as a nucleolus.
    """
    labels = objects.labels
    uncertainty = objects.uncertainty
    assert uncertainty is not None
    for crop, crop_objects in replacements:
        if not crop_objects.labels.any():
            continue
        crop_labels = labels[crop]
        changed_objects = _replace_objects(crop_labels, uncertainty, crop_objects, min_area_px)
        assert changed_objects.uncertainty is not None
        changed_mask = (changed_objects.labels > 0) & (crop_labels == 0)
        np.add(changed_objects.labels, len(uncertainty), out=crop_labels, where=changed_mask)
        uncertainty = np.concatenate([uncertainty, changed_objects.uncertainty])
    if uncertainty is objects.uncertainty:
        return objects
    areas, _, _ = measure_centroids(labels)
    return select_objects(TileResult(labels, uncertainty), areas > 0)


def _replace_objects(
    labels: LabelArray, uncertainty: Array, replacements: TileResult, min_area_px: float
) -> TileResult:
    """Erase the objects that `replacements` overlap from `labels`, and return both kinds, merged."""
    assert replacements.uncertainty is not None
    replacement_mask = replacements.labels > 0
    areas = np.bincount(labels.ravel())
    overlap_areas = np.bincount(labels[replacement_mask], minlength=len(areas))
    is_overlapped = overlap_areas > 0
    merged_labels = labels * (is_overlapped & (overlap_areas <= _MAX_OVERLAP_FRACTION * areas))[labels]
    labels[is_overlapped[labels]] = 0
    np.add(replacements.labels, len(uncertainty), out=merged_labels, where=replacement_mask)
    _merge_enclosed_objects(merged_labels)
    return clean_objects(merged_labels, np.concatenate([uncertainty, replacements.uncertainty]), min_area_px)


def _merge_enclosed_objects(labels: LabelArray) -> None:
    """Give each interior object whose only neighbor is another object that object's label, in place."""
    enclosing_labels = _find_only_neighbors(np.pad(labels, 1))
    enclosing_labels[0] = 0
    remap_labels(labels, np.where(enclosing_labels > 0, enclosing_labels, np.arange(len(enclosing_labels))))


@compile_kernel
def _find_only_neighbors(labels: LabelArray) -> Array:
    """Return, by label, the only label that is adjacent to it, or a value below 1 if there is none."""
    neighbors = np.full(labels.max() + 1, -1)
    for label_a, label_b in find_adjacent_pairs(labels):
        for label, neighbor in ((label_a, label_b), (label_b, label_a)):
            neighbors[label] = neighbor if neighbors[label] < 0 or neighbors[label] == neighbor else 0
    return neighbors
