"""Interpolation of labels from the working resolution to the image's resolution, with smooth outlines.

The foreground probability estimates the area fraction of a working pixel that belongs to nuclei, so a spline
through it locates an outline with subpixel precision. Between adjacent nuclei, the same spline weights a
vote among their labels.
"""

import numpy as np

from nuclens.core.array_types import Array, FloatArray, LabelArray, Shape
from nuclens.core.jit import compile_kernel
from nuclens.segmentation.network.model_format import FOREGROUND_MAP, read_foreground_probability, read_map

_SUPPORT_PX = 4
"""The width of a cubic B-spline's support, in working pixels."""
_TAP_COUNT = _SUPPORT_PX**2


def interpolate_labels(maps: FloatArray, labels: LabelArray, shape: Shape, zoom: float) -> LabelArray:
    """Resample a label image with cubic B-spline weights.

    Parameters
    ----------
    maps
        The outline network's packed maps.
    labels
        The label image that was decoded from `maps`, at the working resolution.
    shape
        The shape of the result.
    zoom
        The width of a working pixel, in pixels of the result.

    Returns
    -------
    LabelArray
        An int32 image with the same label values. An object may be removed or become disconnected.
    """
    padding_px = _SUPPORT_PX // 2
    return _rasterize_labels(
        np.pad(labels, padding_px, mode="edge"),
        np.pad(_compute_foreground_probability(maps, labels), padding_px, mode="edge"),
        *_compute_spline_weights(shape[0], labels.shape[0], zoom),
        *_compute_spline_weights(shape[1], labels.shape[1], zoom),
    )


def _compute_spline_weights(output_length: int, input_length: int, zoom: float) -> tuple[Array, Array]:
    """Return the first output pixel of each knot interval, and the four weights of each output pixel."""
    knot_intervals, t = np.divmod((np.arange(output_length) + 0.5) / zoom + 0.5, 1)
    weights = np.stack(
        [(1 - t) ** 3, 3 * t**3 - 6 * t**2 + 4, 3 * (1 - t) ** 3 - 6 * (1 - t) ** 2 + 4, t**3], 1
    )
    return np.searchsorted(knot_intervals, np.arange(input_length + 2)), weights / 6


@compile_kernel
def _compute_foreground_probability(maps: FloatArray, labels: LabelArray) -> FloatArray:
    """Return the foreground probability, set to 1 in filled holes and to 0 on rejected objects."""
    probability = np.zeros(labels.shape, np.float32)
    for row in range(labels.shape[0]):
        for column in range(labels.shape[1]):
            is_labeled = labels[row, column] > 0
            if (read_map(maps, FOREGROUND_MAP, row, column) > 0) == is_labeled:
                probability[row, column] = read_foreground_probability(maps, row, column)
            else:
                probability[row, column] = is_labeled
    return probability


@compile_kernel
def _rasterize_labels(
    labels: LabelArray,
    probability: FloatArray,
    row_starts: Array,
    row_weights: Array,
    column_starts: Array,
    column_weights: Array,
) -> LabelArray:
    output_labels = np.zeros((len(row_weights), len(column_weights)), np.int32)
    votes_by_label = np.zeros(labels.max() + 1)
    for top in range(len(row_starts) - 1):
        for left in range(len(column_starts) - 1):
            # Where the spline's support contains a single label, no interpolation is needed.
            first_label = labels[top, left]
            is_uniform = True
            for tap in range(_TAP_COUNT):
                is_uniform &= labels[top + tap // _SUPPORT_PX, left + tap % _SUPPORT_PX] == first_label
            if is_uniform and not first_label:
                continue
            for row in range(row_starts[top], row_starts[top + 1]):
                for column in range(column_starts[left], column_starts[left + 1]):
                    if is_uniform:
                        output_labels[row, column] = first_label
                        continue
                    interpolated_probability = 0.0
                    best_label = 0
                    max_vote = 0.0
                    for tap in range(_TAP_COUNT):
                        row_offset = tap // _SUPPORT_PX
                        column_offset = tap % _SUPPORT_PX
                        weight = row_weights[row, row_offset] * column_weights[column, column_offset]
                        interpolated_probability += (
                            weight * probability[top + row_offset, left + column_offset]
                        )
                        label = labels[top + row_offset, left + column_offset]
                        if label:
                            votes_by_label[label] += weight
                            if votes_by_label[label] > max_vote:
                                best_label = label
                                max_vote = votes_by_label[label]
                    for tap in range(_TAP_COUNT):
                        votes_by_label[labels[top + tap // _SUPPORT_PX, left + tap % _SUPPORT_PX]] = 0
                    if interpolated_probability > 0.5:
                        output_labels[row, column] = best_label
    return output_labels
