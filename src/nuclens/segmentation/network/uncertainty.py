"""The outline network's uncertainty about each object, computed from the predicted maps."""

import numpy as np

from nuclens.core.array_types import Array, FloatArray, LabelArray
from nuclens.core.jit import compile_kernel
from nuclens.core.label_operations import measure_centroids
from nuclens.segmentation.network.model_format import (
    COLUMN_VECTOR_MAP,
    ROW_VECTOR_MAP,
    compute_target_vector,
    read_foreground_probability,
    read_map,
)

UNCERTAINTY_COLUMNS = ("vector_doubt", "cover_doubt", "edge_doubt")
"""The output columns of the vector, foreground and boundary uncertainty. docs/features.md defines them."""
VECTOR_UNCERTAINTY_INDEX = UNCERTAINTY_COLUMNS.index("vector_doubt")
FOREGROUND_UNCERTAINTY_INDEX = UNCERTAINTY_COLUMNS.index("cover_doubt")

# The column indices of the accumulator, which has one row per label.
_SQUARED_ERROR = 0
_ABSOLUTE_ERROR = 1
_BACKGROUND_PROBABILITY = 2
_EDGE_COUNT = 3
_EXTERIOR_SCORE = 4
_ACCUMULATOR_WIDTH = 5

_EXTERIOR_DISTANCE_PX = 2


def measure_uncertainty(maps: FloatArray, labels: LabelArray) -> tuple[Array, Array]:
    """Measure the consistency of each object in `labels` with the packed `maps`, at the working resolution.

    Returns
    -------
    vector_errors
        The mean squared error of each object's vectors, relative to the vectors toward its centroid.
        The shape is (max label + 1,).
    uncertainty
        A float32 array of shape (max label + 1, len(UNCERTAINTY_COLUMNS)).
    """
    areas, centroid_rows, centroid_columns = measure_centroids(labels)
    accumulator = np.zeros((len(areas), _ACCUMULATOR_WIDTH))
    _accumulate_interior(maps, labels, centroid_rows, centroid_columns, accumulator)
    _accumulate_boundary(maps, labels, centroid_rows, centroid_columns, accumulator)
    pixel_counts = np.maximum(areas, 1)
    uncertainty = np.column_stack(
        [
            accumulator[:, _ABSOLUTE_ERROR] / pixel_counts,
            accumulator[:, _BACKGROUND_PROBABILITY] / pixel_counts,
            accumulator[:, _EXTERIOR_SCORE] / np.maximum(accumulator[:, _EDGE_COUNT], 1),
        ]
    )
    return accumulator[:, _SQUARED_ERROR] / pixel_counts, uncertainty.astype(np.float32)


@compile_kernel
def _accumulate_interior(
    maps: FloatArray, labels: LabelArray, centroid_rows: Array, centroid_columns: Array, accumulator: Array
) -> None:
    for row, row_labels in enumerate(labels):
        for column, label in enumerate(row_labels):
            if label:
                index = np.uint32(label)
                target_y, target_x = compute_target_vector(
                    centroid_rows[index] - row, centroid_columns[index] - column
                )
                error_y = target_y - read_map(maps, ROW_VECTOR_MAP, row, column)
                error_x = target_x - read_map(maps, COLUMN_VECTOR_MAP, row, column)
                squared_error = error_y**2 + error_x**2
                accumulator[index, _SQUARED_ERROR] += squared_error
                accumulator[index, _ABSOLUTE_ERROR] += np.sqrt(squared_error)
                accumulator[index, _BACKGROUND_PROBABILITY] += 1 - read_foreground_probability(
                    maps, row, column
                )


@compile_kernel
def _accumulate_boundary(
    maps: FloatArray, labels: LabelArray, centroid_rows: Array, centroid_columns: Array, accumulator: Array
) -> None:
    """Count each object's boundary edges, and score the pixel at `_EXTERIOR_DISTANCE_PX` outside each edge.

    The score is high if that pixel is foreground and its vector points to the object's centroid.
    """
    column_buffer = np.empty(labels.shape[1], np.int32)
    for row, row_labels in enumerate(labels):
        for dy, dx in ((0, 1), (1, 0), (0, -1), (-1, 0)):
            y = min(max(row + _EXTERIOR_DISTANCE_PX * dy, 0), len(labels) - 1)
            for column in _find_boundary_columns(labels, row, dy, dx, column_buffer):
                label = np.uint32(row_labels[column])
                x = min(max(column + _EXTERIOR_DISTANCE_PX * dx, 0), len(row_labels) - 1)
                target_y, target_x = compute_target_vector(
                    centroid_rows[label] - y, centroid_columns[label] - x
                )
                vector_y = read_map(maps, ROW_VECTOR_MAP, y, x)
                vector_x = read_map(maps, COLUMN_VECTOR_MAP, y, x)
                alignment = target_y * vector_y + target_x * vector_x
                probability = read_foreground_probability(maps, y, x)
                accumulator[label, _EDGE_COUNT] += 1
                accumulator[label, _EXTERIOR_SCORE] += (
                    (labels[y, x] != label) * (1 + alignment) / 2 * probability
                )


@compile_kernel
def _find_boundary_columns(labels: LabelArray, row: int, dy: int, dx: int, column_buffer: Array) -> Array:
    """Return the foreground columns of `row` whose neighbor at (`dy`, `dx`) has a different label.

    The result is a view of `column_buffer`, which has the length of a row.
    """
    row_labels = labels[row]
    neighbor_labels = labels[min(max(row + dy, 0), len(labels) - 1)]
    column_count = 0
    # The loop is branchless, because the CPU could not predict the condition.
    for column in range(max(-dx, 0), len(row_labels) - max(dx, 0)):
        label = row_labels[np.uint32(column)]
        column_buffer[np.uint32(column_count)] = column
        column_count += (label != 0) & (label != neighbor_labels[np.uint32(column + dx)])
    return column_buffer[:column_count]
