"""Measure region-based shape features: inscribed circle, ellipse fit and splitting under erosion."""

import numpy as np

from nuclens.core.array_types import Array, ColumnTable, LabelArray
from nuclens.core.jit import compile_kernel
from nuclens.measurement.bounding_boxes import LABEL
from nuclens.measurement.geometry import extract_padded_mask
from nuclens.measurement.object_groups import ObjectGroup

MAX_SAMPLING_MARGIN_PX = 64
_MIN_SAMPLES_PER_DIAMETER = 20
_EROSION_DEPTH_FRACTIONS = (0.25, 0.5, 0.75)
_KERNEL_COLUMNS = ("circle_ratio", "ellipse_error", "erosion_split")


def measure_interiors(group: ObjectGroup) -> ColumnTable:
    """Return the `circle_ratio`, `ellipse_error` and `erosion_split` columns."""
    return dict(zip(_KERNEL_COLUMNS, _compute_interior_features(group.labels, group.boxes).T, strict=True))


@compile_kernel
def get_sampling_grid(labels: LabelArray, box: Array, margin_diameters: float) -> tuple[range, range, float]:
    """Return the rows and columns that subsample an object, and its equivalent diameter in grid steps.

    The diameter spans at most 40 steps, which suffices for shape features and bounds their cost for large
    nuclei. The grid extends beyond `box` by `margin_diameters`, up to `MAX_SAMPLING_MARGIN_PX`.
    """
    label, top, bottom, left, right = box
    area_px = 0
    for row in range(top, bottom):
        for column in range(left, right):
            area_px += labels[row, column] == label
    diameter_px = np.sqrt(4 * area_px / np.pi)
    step_px = max(int(diameter_px / _MIN_SAMPLES_PER_DIAMETER), 1)
    margin_px = 0
    if margin_diameters:
        margin_px = min(step_px * (int(margin_diameters * diameter_px / step_px) + 2), MAX_SAMPLING_MARGIN_PX)
    # Anchoring the grid on the object's first pixel guarantees that it samples the object.
    anchor_column = left + int((labels[top, left:right] == label).argmax())
    first_row = top - min(margin_px, top) // step_px * step_px
    first_column = anchor_column - min(anchor_column - left + margin_px, anchor_column) // step_px * step_px
    rows = range(first_row, min(bottom + margin_px, labels.shape[0]), step_px)
    columns = range(first_column, min(right + margin_px, labels.shape[1]), step_px)
    return rows, columns, diameter_px / step_px


@compile_kernel
def compute_bounded_distance_transform(mask: Array, max_distance: int) -> Array:
    """Return each pixel's float32 Euclidean distance to the background, clipped to `max_distance`.

    The array border is not background. Kernels call this once per object, and compiled code cannot call
    `core.filters.compute_distance_transform`, which uses OpenCV.
    """
    row_count, column_count = mask.shape
    vertical_distances = np.empty(mask.shape, np.int32)
    for row in range(row_count):
        for column in range(column_count):
            distance = vertical_distances[row - 1, column] + 1 if row else max_distance
            vertical_distances[row, column] = min(distance, max_distance) * mask[row, column]
    distances = np.empty(mask.shape, np.float32)
    for row in range(row_count - 1, -1, -1):
        if row < row_count - 1:
            for column in range(column_count):
                vertical_distances[row, column] = min(
                    vertical_distances[row, column], vertical_distances[row + 1, column] + 1
                )
        for column in range(column_count):
            min_squared_distance = vertical_distances[row, column] ** 2
            dx = 1
            while dx * dx < min_squared_distance:
                dy = min(
                    vertical_distances[row, max(column - dx, 0)],
                    vertical_distances[row, min(column + dx, column_count - 1)],
                )
                min_squared_distance = min(min_squared_distance, dx * dx + dy * dy)
                dx += 1
            distances[row, column] = np.sqrt(min_squared_distance)
    return distances


@compile_kernel
def _compute_interior_features(labels: LabelArray, boxes: Array) -> Array:
    """Return the features in `_KERNEL_COLUMNS`, as an array with one row per box."""
    features = np.empty((len(boxes), len(_KERNEL_COLUMNS)))
    for object_index in range(len(boxes)):
        rows, columns, _ = get_sampling_grid(labels, boxes[object_index], 0)
        label_crop = labels[rows.start : rows.stop : rows.step, columns.start : columns.stop : columns.step]
        mask = extract_padded_mask(
            label_crop, np.array([boxes[object_index, LABEL], 0, label_crop.shape[0], 0, label_crop.shape[1]])
        )
        distances = compute_bounded_distance_transform(mask > 0, len(mask))
        inscribed_radius = distances.max()
        circle_ratio = min(np.pi * (inscribed_radius - 0.25) ** 2 / mask.sum(), 1)
        erosion_split = 0.0
        for depth_fraction in _EROSION_DEPTH_FRACTIONS:
            erosion_split = max(
                erosion_split, _measure_detached_fraction(distances > depth_fraction * inscribed_radius)
            )
        features[object_index] = circle_ratio, _measure_ellipse_error(mask), erosion_split
    return features


@compile_kernel
def _measure_ellipse_error(mask: Array) -> float:
    """Return the symmetric difference between `mask` and its moment ellipse, relative to the mask area."""
    rows, columns = np.nonzero(mask)
    y = rows - rows.mean()
    x = columns - columns.mean()
    variance_y = (y * y).mean() + 1 / 12  # 1 / 12 is the variance within a unit pixel.
    variance_x = (x * x).mean() + 1 / 12
    covariance = (x * y).mean()
    determinant = variance_y * variance_x - covariance * covariance
    is_in_ellipse = variance_x * y * y - 2 * covariance * x * y + variance_y * x * x <= 4 * determinant
    intersection_area = is_in_ellipse.sum()
    ellipse_area = max(4 * np.pi * np.sqrt(determinant), intersection_area)
    return float((len(y) + ellipse_area - 2 * intersection_area) / len(y))


@compile_kernel
def _measure_detached_fraction(mask: Array) -> float:
    """Return the fraction of a padded `mask` outside its largest 8-connected component. Clears `mask`."""
    is_unvisited = mask.ravel()
    width = mask.shape[1]
    queue = np.empty(len(is_unvisited), np.int64)
    largest_area = total_area = 0
    for seed_index in range(len(is_unvisited)):
        if not is_unvisited[seed_index]:
            continue
        is_unvisited[seed_index] = False
        queue[0] = seed_index
        queue_head = 0
        component_area = 1
        while queue_head < component_area:
            for offset in (-width - 1, -width, -width + 1, -1, 1, width - 1, width, width + 1):
                neighbor_index = queue[queue_head] + offset
                if is_unvisited[neighbor_index]:
                    is_unvisited[neighbor_index] = False
                    queue[component_area] = neighbor_index
                    component_area += 1
            queue_head += 1
        largest_area = max(largest_area, component_area)
        total_area += component_area
    return 1 - largest_area / total_area
