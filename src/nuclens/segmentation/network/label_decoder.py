"""Decoding of the outline network's maps into a label image.

Each foreground pixel follows the predicted vectors toward the centroid of its nucleus. Pixels whose paths
end at the same pixel, or at connected pixels, form one object. Objects are not merged afterwards: in
validation, the accuracy gain on one dense tissue equaled the loss on another.
"""

import cv2
import numpy as np

from nuclens.core.array_types import Array, FloatArray, LabelArray, Shape
from nuclens.core.jit import compile_kernel
from nuclens.core.label_operations import clean_labels, filter_labels
from nuclens.segmentation.network.model_format import (
    COLUMN_VECTOR_MAP,
    FOREGROUND_MAP,
    ROW_VECTOR_MAP,
    VECTOR_SOFTNESS_PX,
    read_map,
)
from nuclens.segmentation.network.presets import NetworkPreset
from nuclens.segmentation.network.uncertainty import FOREGROUND_UNCERTAINTY_INDEX, measure_uncertainty

MIN_AREA_PX = 25.0
"""The minimum area of an object, in working pixels."""

_STEP_PX = np.float32(VECTOR_SOFTNESS_PX)
_MAX_SPUR_NEIGHBOR_COUNT = 2
_MAX_VECTOR_ERROR = 0.42
"""An object whose vectors have a larger mean squared error is a fragment or a cluster of nuclei."""
_MAX_FOREGROUND_UNCERTAINTY = 0.33
"""Objects with a higher uncertainty are defocused or debris. Removing them raises validation F1 by 0.003."""


def decode_labels(maps: FloatArray, shape: Shape, preset: NetworkPreset) -> tuple[LabelArray, Array]:
    """Convert the outline network's output to objects.

    Parameters
    ----------
    maps
        The packed maps, as described in `model_format`.
    shape
        The shape of the image in working pixels, without its padding.
    preset
        The preset that provides `flow_step_count` and `flow_doubling_count`.

    Returns
    -------
    labels
        A label image of `shape`, with consecutive labels from 1.
    uncertainty
        An array of shape (objects + 1, len(UNCERTAINTY_COLUMNS)), indexed by label.
    """
    foreground_indices, endpoints, endpoint_mask = _follow_vectors(
        maps, shape, preset.flow_step_count, preset.flow_doubling_count
    )
    endpoint_labels = np.asarray(cv2.connectedComponents(endpoint_mask, connectivity=8)[1], np.int32)
    raw_labels = _label_by_endpoint(foreground_indices, endpoints, endpoint_labels)
    labels = clean_labels(_remove_spurs(raw_labels), MIN_AREA_PX)
    vector_errors, uncertainty = measure_uncertainty(maps, labels)
    is_accepted = vector_errors <= _MAX_VECTOR_ERROR
    is_accepted &= uncertainty[:, FOREGROUND_UNCERTAINTY_INDEX] <= _MAX_FOREGROUND_UNCERTAINTY
    filter_labels(labels, is_accepted)
    return labels, uncertainty[np.union1d(0, np.flatnonzero(is_accepted))]


@compile_kernel
def _follow_vectors(
    maps: FloatArray, shape: Shape, step_count: int, doubling_count: int
) -> tuple[Array, Array, Array]:
    """Return the flat indices of the foreground, the endpoint of every pixel, and a mask of the endpoints."""
    row_count, column_count = shape
    endpoints = np.empty(row_count * column_count, np.uint32)
    foreground_indices = np.empty(row_count * column_count, np.uint32)
    pixel_count = 0
    y_positions, x_positions = np.empty((2, column_count), np.float32)
    for row in range(row_count):
        row_start = pixel_count
        # A branch on the foreground would be unpredictable, so background entries are overwritten instead.
        for column in range(column_count):
            pixel_index = np.uint32(row * column_count + column)
            offset = np.uint32(pixel_count - row_start)
            endpoints[pixel_index] = pixel_index
            foreground_indices[np.uint32(pixel_count)] = pixel_index
            y_positions[offset] = np.float32(row) + _STEP_PX * read_map(maps, ROW_VECTOR_MAP, row, column)
            x_positions[offset] = np.float32(column) + _STEP_PX * read_map(
                maps, COLUMN_VECTOR_MAP, row, column
            )
            pixel_count += int(read_map(maps, FOREGROUND_MAP, row, column) > 0)
        # Advancing a full row per step hides the latency between the dependent steps of one pixel.
        for _ in range(step_count - 1):
            _advance_positions(maps, shape, y_positions[: pixel_count - row_start], x_positions)
        for index, pixel_index in enumerate(foreground_indices[row_start:pixel_count]):
            end_row = min(max(int(y_positions[index] + 0.5), 0), row_count - 1)
            end_column = min(max(int(x_positions[index] + 0.5), 0), column_count - 1)
            endpoints[pixel_index] = end_row * column_count + end_column
    foreground_indices = foreground_indices[:pixel_count]
    for _ in range(doubling_count):
        for pixel_index in foreground_indices:
            endpoints[pixel_index] = endpoints[endpoints[pixel_index]]
    endpoint_mask = np.zeros(row_count * column_count, np.uint8)
    for pixel_index in foreground_indices:
        endpoint_mask[endpoints[pixel_index]] = 1
    return foreground_indices, endpoints, endpoint_mask.reshape(shape)


@compile_kernel
def _advance_positions(
    maps: FloatArray, shape: Shape, y_positions: FloatArray, x_positions: FloatArray
) -> None:
    """Move each position, in place, by one step along the bilinearly interpolated vector field."""
    last_row = shape[0] - 1
    last_column = shape[1] - 1
    for index in range(len(y_positions)):
        y = min(max(np.float32(0), y_positions[index]), np.float32(last_row))
        x = min(max(np.float32(0), x_positions[index]), np.float32(last_column))
        top = int(y)
        left = int(x)
        bottom = min(top + 1, last_row)
        right = min(left + 1, last_column)
        y_fraction = y - np.float32(top)
        x_fraction = x - np.float32(left)
        for map_index in range(ROW_VECTOR_MAP, COLUMN_VECTOR_MAP + 1):
            top_value = read_map(maps, map_index, top, left)
            top_value += x_fraction * (read_map(maps, map_index, top, right) - top_value)
            bottom_value = read_map(maps, map_index, bottom, left)
            bottom_value += x_fraction * (read_map(maps, map_index, bottom, right) - bottom_value)
            displacement = _STEP_PX * (top_value + y_fraction * (bottom_value - top_value))
            if map_index == ROW_VECTOR_MAP:
                y_positions[index] = y + displacement
            else:
                x_positions[index] = x + displacement


@compile_kernel
def _label_by_endpoint(
    foreground_indices: Array, endpoints: Array, endpoint_labels: LabelArray
) -> LabelArray:
    labels = np.zeros(endpoint_labels.size, np.int32)
    flat_endpoint_labels = endpoint_labels.ravel()
    for pixel_index in foreground_indices:
        labels[pixel_index] = flat_endpoint_labels[endpoints[pixel_index]]
    return labels.reshape(endpoint_labels.shape)


@compile_kernel
def _remove_spurs(labels: LabelArray) -> LabelArray:
    """Give each pixel with at most `_MAX_SPUR_NEIGHBOR_COUNT` equal neighbors their most frequent label.

    Where nuclei touch, the vectors nearly cancel, so single pixels would join either nucleus at random.
    """
    smoothed_labels = labels.copy()
    neighbor_counts = np.empty(labels.shape[1], np.int32)
    for row in range(1, labels.shape[0] - 1):
        # Counting a full row first lets Numba vectorize the loop.
        for column in range(1, labels.shape[1] - 1):
            neighbor_counts[column] = _count_in_square(labels, row, column, labels[row, column]) - 1
        for column in range(1, labels.shape[1] - 1):
            if neighbor_counts[column] <= _MAX_SPUR_NEIGHBOR_COUNT and labels[row, column]:
                max_count = neighbor_counts[column] + 1
                for offset in range(9):
                    label = labels[row - 1 + offset // 3, column - 1 + offset % 3]
                    label_count = _count_in_square(labels, row, column, label)
                    if label_count > max_count:
                        max_count = label_count
                        smoothed_labels[row, column] = label
    return smoothed_labels


@compile_kernel
def _count_in_square(labels: LabelArray, row: int, column: int, label: int) -> int:
    """Count the pixels of `label` in the 3 x 3 square around an interior pixel."""
    pixel_count = 0
    for row_offset in range(-1, 2):
        for column_offset in range(-1, 2):
            pixel_count += labels[np.uint64(row + row_offset), np.uint64(column + column_offset)] == label
    return pixel_count
