"""Index the nuclei of one window, and assign points to them."""

import math
from dataclasses import dataclass

import cv2
import numpy as np

from nuclens.core.array_types import Array, LabelArray
from nuclens.core.jit import compile_kernel
from nuclens.core.windows import get_full_window
from nuclens.gene_position.order_statistics import compute_median
from nuclens.measurement.bounding_boxes import LABEL, find_bounding_boxes

_TOLERANCE_DIAMETERS = 0.06
_TOLERANCE_RANGE_PX = (2.0, 6.0)
_SURROUNDING_TOLERANCES = 3.5
_MAX_SAMPLED_PIXELS = 300


@dataclass(frozen=True)
class Zones:
    """The nuclei of one window, indexed from 0.

    Attributes
    ----------
    indices : (rows, columns) int32 array
        The index of the nucleus at each pixel, or -1 outside the nuclei.
    boxes : (nuclei, 5) int64 array
        The label and the bounding box of each nucleus, sorted by label.
    areas_px : (nuclei,) array
        The area of each nucleus.
    sample_points, sample_starts
        The rows `sample_starts[i]` to `sample_starts[i + 1]` of `sample_points` are the (row, column) of a
        regular subsample of the pixels of nucleus i.
    diameter_px
        The median diameter of the nuclei.
    """

    indices: Array
    boxes: Array
    areas_px: Array
    sample_points: Array
    sample_starts: Array
    diameter_px: float

    @property
    def labels(self) -> Array:
        """The label of each nucleus."""
        return self.boxes[:, LABEL]

    @property
    def tolerance_px(self) -> float:
        """The distance outside an outline up to which a spot belongs to the nucleus, for outline errors."""
        return min(
            max(_TOLERANCE_DIAMETERS * self.diameter_px, _TOLERANCE_RANGE_PX[0]), _TOLERANCE_RANGE_PX[1]
        )

    @property
    def surrounding_px(self) -> int:
        """The distance from an outline up to which spots are fitted, to measure non-specific signal."""
        return round(_SURROUNDING_TOLERANCES * self.tolerance_px)


@dataclass(frozen=True)
class SearchedAreas:
    """The areas in which candidates were searched, in pixels.

    Attributes
    ----------
    nuclear_px
        The area of the nuclei.
    margin_px
        The exterior within `Zones.tolerance_px` of the nuclei.
    surrounding_px
        The exterior beyond that margin, up to `Zones.surrounding_px`.
    nucleus_count
        The number of nuclei.
    """

    nuclear_px: float
    margin_px: float
    surrounding_px: float
    nucleus_count: float


def index_zones(labels: LabelArray) -> Zones:
    """Index the nuclei of the uint32 image `labels`."""
    boxes = find_bounding_boxes(labels, [get_full_window(labels.shape)], 1).astype(np.int64)
    indices = np.full(labels.shape, -1, np.int32)
    areas_px, sample_points, sample_starts = _index_pixels(labels, boxes, indices)
    diameter_px = 2 * math.sqrt(compute_median(areas_px) / math.pi)
    return Zones(indices, boxes, areas_px, sample_points, sample_starts, diameter_px)


def measure_areas(zones: Zones, own_indices: Array) -> SearchedAreas:
    """Return the areas that belong to the nuclei `own_indices`. They share the exterior by their area."""
    exterior = (zones.indices < 0).view(np.uint8)
    distances_px = cv2.distanceTransform(exterior, cv2.DIST_L2, cv2.DIST_MASK_3)
    nuclear_count, margin_count, surrounding_count = (
        np.count_nonzero(distances_px <= limit_px)
        for limit_px in (0, zones.tolerance_px + 0.5, zones.surrounding_px)
    )
    nuclear_px = zones.areas_px[own_indices].sum()
    fraction = nuclear_px / nuclear_count
    return SearchedAreas(
        nuclear_px,
        fraction * (margin_count - nuclear_count),
        fraction * (surrounding_count - margin_count),
        len(zones.labels[own_indices]),
    )


@compile_kernel
def _index_pixels(labels: LabelArray, boxes: Array, indices: Array) -> tuple[Array, Array, Array]:
    """Write the index of each nucleus to its pixels of `indices`. Return the areas and the subsample."""
    areas_px = np.empty(len(boxes))
    sample_points = np.empty((len(boxes) * _MAX_SAMPLED_PIXELS, 2), np.int32)
    sample_starts = np.empty(len(boxes) + 1, np.int64)
    sample_starts[0] = 0
    for index in range(len(boxes)):
        label, top, bottom, left, right = boxes[index]
        area_px = 0
        for row in range(top, bottom):
            row_labels = labels[row, left:right]
            row_indices = indices[row, left:right]
            for column in range(len(row_labels)):
                is_inside = row_labels[column] == label
                row_indices[column] = index if is_inside else row_indices[column]
                area_px += is_inside
        areas_px[index] = area_px
        stride = int(np.sqrt(1.2 * area_px / _MAX_SAMPLED_PIXELS)) + 1
        stop = sample_starts[index]
        for row in range(top, bottom, stride):
            for column in range(left, right, stride):
                if indices[row, column] == index and stop - sample_starts[index] < _MAX_SAMPLED_PIXELS:
                    sample_points[stop, 0] = row
                    sample_points[stop, 1] = column
                    stop += 1
        sample_starts[index + 1] = stop
    return areas_px, sample_points[: sample_starts[-1]], sample_starts


@compile_kernel
def assign_points(indices: Array, y_px: Array, x_px: Array, radius_px: int) -> tuple[Array, Array]:
    """Return the two results of `find_nearest_zone` for each point, as arrays."""
    zone_indices = np.empty(len(y_px), np.int64)
    distances_px = np.empty(len(y_px))
    for index in range(len(y_px)):
        zone_indices[index], distances_px[index] = find_nearest_zone(
            indices, y_px[index], x_px[index], radius_px
        )
    return zone_indices, distances_px


@compile_kernel
def find_nearest_zone(indices: Array, y: float, x: float, radius_px: int) -> tuple[int, float]:
    """Return the index of the nucleus nearest to (`y`, `x`), and the distance from its outline.

    The distance is 0 inside the nucleus and its holes. The index is -1 beyond `radius_px`.
    """
    row_count, column_count = indices.shape
    row = min(max(round(y), 0), row_count - 1)
    column = min(max(round(x), 0), column_count - 1)
    if indices[row, column] >= 0:
        return int(indices[row, column]), 0.0
    nearest_index = -1
    min_squared_distance = float(radius_px**2)
    for other_row in range(max(row - radius_px, 0), min(row + radius_px + 1, row_count)):
        for other_column in range(max(column - radius_px, 0), min(column + radius_px + 1, column_count)):
            squared_distance = (other_row - y) ** 2 + (other_column - x) ** 2
            if indices[other_row, other_column] >= 0 and squared_distance < min_squared_distance:
                min_squared_distance = squared_distance
                nearest_index = indices[other_row, other_column]
    index = _find_first_zone(indices[row, column::1])
    is_in_hole = (
        index >= 0
        and _find_first_zone(indices[row, column::-1]) == index
        and _find_first_zone(indices[row:, column]) == index
        and _find_first_zone(indices[row::-1, column]) == index
    )
    if is_in_hole:
        return index, 0.0
    return nearest_index, max(np.sqrt(min_squared_distance) - 0.5, 1e-3)


@compile_kernel
def _find_first_zone(ray: Array) -> int:
    for index in ray:
        if index >= 0:
            return int(index)
    return -1
