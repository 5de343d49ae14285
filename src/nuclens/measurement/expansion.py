"""Expand nucleus labels to approximate cells."""

import math

import numpy as np

from nuclens.core.array_types import LabelArray
from nuclens.core.jit import compile_kernel

MAX_EXPANSION_PX = 250


def get_expansion_margin(distance_px: float) -> int:
    """Return the margin in pixels within which other labels can affect the expansion of a nucleus."""
    return 2 * math.ceil(distance_px)


@compile_kernel
def expand_labels(labels: LabelArray, distance_px: float) -> LabelArray:
    """Return a copy of `labels` in which background pixels take the nearest label within `distance_px`.

    Among equidistant source pixels, the leftmost and then the topmost is selected. This is a faster
    equivalent of `skimage.segmentation.expand_labels`.
    """
    row_count, column_count = labels.shape
    radius_px = int(distance_px + 1e-9)
    max_squared_distance = distance_px**2 + 1e-9
    vertical_distances = np.empty(labels.shape, np.int16)
    vertical_labels = labels.copy()
    expanded_labels = labels.copy()
    for row in range(row_count):
        for column in range(column_count):
            if labels[row, column]:
                vertical_distances[row, column] = 0
            else:
                previous_distance = vertical_distances[row - 1, column] if row else radius_px
                vertical_distances[row, column] = min(previous_distance, radius_px) + 1
                vertical_labels[row, column] = vertical_labels[max(row - 1, 0), column]
    for row in range(row_count - 1, -1, -1):
        if row < row_count - 1:
            for column in range(column_count):
                if vertical_distances[row + 1, column] + 1 < vertical_distances[row, column]:
                    vertical_distances[row, column] = vertical_distances[row + 1, column] + 1
                    vertical_labels[row, column] = vertical_labels[row + 1, column]
        for column in range(column_count):
            if not vertical_distances[row, column]:
                continue
            min_squared_distance = max_squared_distance
            for source_column in range(max(column - radius_px, 0), min(column + radius_px + 1, column_count)):
                squared_distance = (
                    int(vertical_distances[row, source_column]) ** 2 + (source_column - column) ** 2
                )
                if squared_distance < min_squared_distance:
                    min_squared_distance = squared_distance
                    expanded_labels[row, column] = vertical_labels[row, source_column]
    return expanded_labels
