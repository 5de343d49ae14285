"""Measure position, size and shape with scikit-image's definitions and the Crofton perimeter."""

import numpy as np

from nuclens.core.array_types import Array, ColumnTable, LabelArray, Window
from nuclens.core.jit import compile_kernel
from nuclens.measurement.bounding_boxes import LEFT, TOP


def measure_geometry(labels: LabelArray, boxes: Array, window: Window) -> ColumnTable:
    """Return the centroid, size and shape columns of the objects in `boxes`, in pixels.

    `labels` is the crop of the image at `window`, and `boxes` are relative to that crop. The returned
    centroids are in image coordinates.
    """
    area, sum_y, sum_x, sum_yy, sum_xx, sum_xy, perimeter, hull_area = _compute_shape_sums(labels, boxes).T
    y = sum_y / area
    x = sum_x / area
    variance_y = sum_yy / area - y * y
    variance_x = sum_xx / area - x * x
    covariance = sum_xy / area - x * y
    eigenvalue_mean = (variance_y + variance_x) / 2
    eigenvalue_offset = np.hypot((variance_y - variance_x) / 2, covariance)
    major_eigenvalue = eigenvalue_mean + eigenvalue_offset
    minor_eigenvalue = np.maximum(eigenvalue_mean - eigenvalue_offset, 0)
    return {
        "x_px": x + (boxes[:, LEFT] + window[1].start),
        "y_px": y + (boxes[:, TOP] + window[0].start),
        "area_px": area.astype(np.int64),
        "diameter_px": np.sqrt(4 * area / np.pi),
        "perimeter_px": perimeter,
        "major_axis_px": 4 * np.sqrt(major_eigenvalue),
        "minor_axis_px": 4 * np.sqrt(minor_eigenvalue),
        "eccentricity": np.sqrt(2 * eigenvalue_offset / np.maximum(major_eigenvalue, 1e-12)).clip(max=1),
        "solidity": area / hull_area,
        "circularity": np.minimum(4 * np.pi * area / perimeter**2, 1),
    }


@compile_kernel
def extract_padded_mask(labels: LabelArray, box: Array) -> Array:
    """Return the uint8 mask of the object in `box`, padded with one background pixel on every side."""
    label, top, bottom, left, right = box
    mask = np.zeros((bottom - top + 2, right - left + 2), np.uint8)
    for row in range(top, bottom):
        for column in range(left, right):
            mask[row - top + 1, column - left + 1] = labels[row, column] == label
    return mask


@compile_kernel
def _compute_shape_sums(labels: LabelArray, boxes: Array) -> Array:
    """Return each object's six raw moments up to order 2, its perimeter and its convex hull area."""
    shape_sums = np.empty((len(boxes), 8))
    for object_index in range(len(boxes)):
        _, top, bottom, left, right = boxes[object_index]
        mask = extract_padded_mask(labels, boxes[object_index])[1:]
        area = sum_y = sum_x = sum_yy = sum_xx = sum_xy = 0
        axial_crossings = diagonal_crossings = 0
        left_extents = np.full(bottom - top, -np.inf)  # Negated, so that both hull sides are maxima.
        right_extents = np.full(bottom - top, -np.inf)
        for y in range(bottom - top):
            for x in range(right - left):
                if mask[y, x + 1]:
                    area += 1
                    sum_y += y
                    sum_x += x
                    sum_yy += y * y
                    sum_xx += x * x
                    sum_xy += x * y
                    axial_crossings += int(not mask[y, x + 2]) + int(not mask[y + 1, x + 1])
                    diagonal_crossings += int(not mask[y + 1, x]) + int(not mask[y + 1, x + 2])
                    left_extents[y] = max(left_extents[y], -x)
                    right_extents[y] = x
        hull_area = _sum_hull_extents(left_extents) + _sum_hull_extents(right_extents) + bottom - top
        perimeter = np.pi / 4 * (axial_crossings + diagonal_crossings / np.sqrt(2))
        shape_sums[object_index, :6] = area, sum_y, sum_x, sum_yy, sum_xx, sum_xy
        shape_sums[object_index, 6:] = perimeter, hull_area
    return shape_sums


@compile_kernel
def _sum_hull_extents(row_extents: Array) -> float:
    """Return the sum, over all rows, of the maximum column of an object's convex hull.

    `row_extents` holds the object's maximum column in each row. The hull passes through the midpoints of the
    pixel edges, so it is built at half-row resolution.
    """
    half_row_extents = np.full(2 * len(row_extents) + 1, -np.inf)
    for row in range(len(row_extents)):
        half_row_extents[2 * row] = max(half_row_extents[2 * row], row_extents[row])
        half_row_extents[2 * row + 1] = row_extents[row] + 0.5
        half_row_extents[2 * row + 2] = row_extents[row]
    vertices = np.empty(len(half_row_extents), np.int64)
    vertex_count = 0
    for half_row in range(len(half_row_extents)):
        if np.isfinite(half_row_extents[half_row]):
            while vertex_count > 1:
                start = vertices[vertex_count - 2]
                end = vertices[vertex_count - 1]
                edge_rise = half_row_extents[end] - half_row_extents[start]
                if edge_rise * (half_row - start) > (half_row_extents[half_row] - half_row_extents[start]) * (
                    end - start
                ):
                    break
                vertex_count -= 1
            vertices[vertex_count] = half_row
            vertex_count += 1
    extent_sum = 0.0
    for vertex_index in range(vertex_count - 1):
        start = vertices[vertex_index]
        end = vertices[vertex_index + 1]
        edge_rise = half_row_extents[end] - half_row_extents[start]
        for half_row in range(start | 1, end, 2):  # Odd half rows are pixel centers.
            extent_sum += np.floor(
                half_row_extents[start] + edge_rise * (half_row - start) / (end - start) + 1e-9
            )
    return extent_sum
