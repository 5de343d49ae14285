"""A marker-controlled watershed on quantized heights, which runs in linear time with a bucket queue."""

import numpy as np

from nuclens.core.array_types import Array, FloatArray, LabelArray
from nuclens.core.jit import compile_kernel
from nuclens.core.label_operations import find_root

_LEVEL_COUNT = 1 << 16


def quantize_heights(heights: FloatArray, step: float) -> Array:
    """Return `heights` in units of `step`, truncated and clipped to uint16."""
    return np.asarray((heights * np.float32(1 / step)).clip(0, _LEVEL_COUNT - 1), np.uint16)


def find_peaks(levels: Array, mask: Array, prominence: int) -> LabelArray:
    """Mark one pixel of each prominent 8-connected local maximum.

    Parameters
    ----------
    levels
        A 2D uint16 image.
    mask
        An array with the shape of `levels`. Only its nonzero pixels are considered.
    prominence
        A maximum is marked if it exceeds its saddle toward a higher maximum by more than `prominence` levels.
        The highest maximum of each connected component is always marked.

    Returns
    -------
    LabelArray
        The markers, numbered from 1 in descending order of level.
    """
    padded_levels = np.pad(levels, 1)
    pixels = np.flatnonzero(np.pad(mask != 0, 1))
    descending_pixels = pixels[np.argsort(~padded_levels.ravel()[pixels], kind="stable")]
    markers = _mark_peaks(padded_levels.ravel(), descending_pixels, padded_levels.shape[1], prominence)
    return markers.reshape(padded_levels.shape)[1:-1, 1:-1]


def run_watershed(levels: Array, markers: LabelArray, mask: Array) -> LabelArray:
    """Propagate `markers` over `mask` with 4-connectivity, in descending order of the uint16 `levels`.

    All arrays have the same 2D shape. The result is 0 outside `mask` and in components without a marker.
    """
    labels = np.pad(np.where(mask, markers, -1).astype(np.int32), 1, constant_values=-1)
    _propagate_labels(np.pad(levels, 1).ravel(), labels.ravel(), labels.shape[1])
    return np.maximum(labels[1:-1, 1:-1], 0)


@compile_kernel
def _mark_peaks(levels: Array, descending_pixels: Array, width: int, prominence: int) -> LabelArray:
    """Return the flat marker image of the prominent maxima, by merging components with union-find.

    A component's root is the index of its maximum in `descending_pixels`.
    """
    pixel_components = np.full(len(levels), -1, np.int32)
    parents = np.empty(len(descending_pixels), np.int32)
    is_peak = np.zeros(len(descending_pixels), np.bool_)
    for rank, pixel in enumerate(descending_pixels):
        root = rank
        parents[rank] = rank
        is_peak[rank] = True
        for offset in (-width - 1, -width, -width + 1, -1, 1, width - 1, width, width + 1):
            if pixel_components[pixel + offset] >= 0:
                neighbor_root = find_root(parents, pixel_components[pixel + offset])
                if neighbor_root != root:
                    merged_root = max(root, neighbor_root)
                    root = min(root, neighbor_root)
                    is_peak[merged_root] = levels[descending_pixels[merged_root]] - levels[pixel] > prominence
                    parents[merged_root] = root
        pixel_components[pixel] = root
    markers = np.zeros(len(levels), np.int32)
    markers[descending_pixels[is_peak]] = np.arange(1, is_peak.sum() + 1)
    return markers


@compile_kernel
def _propagate_labels(levels: Array, labels: LabelArray, width: int) -> None:
    """Label the zeros of the flat array `labels` in place. Each level has a FIFO queue, as a linked list."""
    queue_heads = np.full(_LEVEL_COUNT, -1, np.int32)
    queue_tails = np.full(_LEVEL_COUNT, -1, np.int32)
    next_pixels = np.full(len(levels), -1, np.int32)

    def enqueue_pixel(pixel: int, level: int) -> None:
        if queue_heads[level] < 0:
            queue_heads[level] = pixel
        else:
            next_pixels[queue_tails[level]] = pixel
        queue_tails[level] = pixel

    for marker in np.flatnonzero(labels > 0):
        enqueue_pixel(int(marker), levels[marker])
    for level in range(_LEVEL_COUNT - 1, -1, -1):
        pixel = queue_heads[level]
        while pixel >= 0:
            for offset in (-width, -1, 1, width):
                if labels[pixel + offset] == 0:
                    labels[pixel + offset] = labels[pixel]
                    enqueue_pixel(pixel + offset, min(levels[pixel + offset], level))
            pixel = next_pixels[pixel]
