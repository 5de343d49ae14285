"""Replacement of pixels that are not measurements: hot pixels, and gaps between the tiles of a scan."""

import cv2
import numpy as np

from nuclens.core.array_types import Array, FloatArray
from nuclens.core.jit import compile_kernel

_MIN_HOT_PIXEL_EXCESS = 4
"""A hot pixel exceeds its 3 x 3 median by this multiple of the local range of the median-filtered image."""
_MAX_GAP_WIDTH_PX = 6
_MIN_GAP_LENGTH_PX = 65


def repair_pixels(intensity: FloatArray, block_px: int) -> None:
    """Interpolate across tile gaps and replace hot pixels, in place.

    `intensity` is a contiguous 2D image. The hot-pixel threshold is computed for blocks
    of `block_px` pixels, so windows that start at multiples of `block_px` agree except near their borders.
    """
    _fill_tile_gaps(intensity)
    _replace_hot_pixels(intensity, block_px)


def _fill_tile_gaps(intensity: FloatArray) -> None:
    """Fill the long, thin, horizontal or vertical lines of the minimum intensity inside the image.

    The zeros of a subtracted background or of a low-count image do not form such lines.
    """
    minimum_mask = (intensity == intensity.min()).view(np.uint8)
    if cv2.countNonZero(minimum_mask) < _MIN_GAP_LENGTH_PX:
        return
    for is_vertical in (False, True):
        width_footprint = np.ones((_MAX_GAP_WIDTH_PX + 1, 1), np.uint8)
        length_footprint = np.ones((1, _MIN_GAP_LENGTH_PX), np.uint8)
        if is_vertical:
            width_footprint = width_footprint.T
            length_footprint = length_footprint.T
        thin_mask = cv2.morphologyEx(minimum_mask, cv2.MORPH_TOPHAT, width_footprint)
        gap_mask = cv2.morphologyEx(thin_mask, cv2.MORPH_OPEN, length_footprint, borderValue=0)
        if not cv2.countNonZero(gap_mask):
            continue
        if is_vertical:
            _interpolate_rows(intensity.T, gap_mask.T)
        else:
            _interpolate_rows(intensity, gap_mask)
            minimum_mask -= gap_mask  # This makes each crossing a thin part of its vertical line.


@compile_kernel
def _interpolate_rows(intensity: FloatArray, gap_mask: Array) -> None:
    """Replace each pixel in `gap_mask` by linear interpolation between the nearest rows outside the gap."""
    for row in range(1, len(intensity)):
        for column in range(intensity.shape[1]):
            if gap_mask[row, column] and not gap_mask[row - 1, column]:
                stop_row = row
                while stop_row < len(intensity) and gap_mask[stop_row, column]:
                    stop_row += 1
                if stop_row < len(intensity):
                    slope = (intensity[stop_row, column] - intensity[row - 1, column]) / (stop_row - row + 1)
                    for gap_row in range(row, stop_row):
                        intensity[gap_row, column] = intensity[gap_row - 1, column] + slope


def _replace_hot_pixels(intensity: FloatArray, block_px: int) -> None:
    """Replace hot pixels by their 3 x 3 median. The threshold is local, so shot noise in nuclei remains."""
    median_image = np.asarray(cv2.medianBlur(intensity, 3), np.float32)
    minima, maxima, max_excesses = _compute_block_statistics(intensity, median_image, block_px)
    footprint = np.ones((3, 3), np.uint8)
    thresholds = _MIN_HOT_PIXEL_EXCESS * (cv2.dilate(maxima, footprint) - cv2.erode(minima, footprint))
    _replace_in_blocks(intensity, median_image, np.argwhere(max_excesses > thresholds), thresholds, block_px)


@compile_kernel
def _compute_block_statistics(intensity: FloatArray, median_image: FloatArray, block_px: int) -> FloatArray:
    """Return the minimum and maximum of `median_image`, and the maximum excess over it, for each block."""
    row_count, column_count = median_image.shape
    statistics = np.empty((3, -(-row_count // block_px), -(-column_count // block_px)), np.float32)
    for block_row in range(statistics.shape[1]):
        top = block_row * block_px
        minima = median_image[top].copy()
        maxima = median_image[top].copy()
        max_excesses = np.zeros(column_count, np.float32)
        for row in range(top, min(top + block_px, row_count)):
            for column in range(column_count):  # Reducing the rows first lets Numba vectorize this loop.
                median = median_image[row, column]
                minima[column] = min(minima[column], median)
                maxima[column] = max(maxima[column], median)
                max_excesses[column] = max(max_excesses[column], intensity[row, column] - median)
        for block_column in range(statistics.shape[2]):
            columns = slice(block_column * block_px, (block_column + 1) * block_px)
            statistics[0, block_row, block_column] = minima[columns].min()
            statistics[1, block_row, block_column] = maxima[columns].max()
            statistics[2, block_row, block_column] = max_excesses[columns].max()
    return statistics


@compile_kernel
def _replace_in_blocks(
    intensity: FloatArray, median_image: FloatArray, block_indices: Array, thresholds: Array, block_px: int
) -> None:
    row_count, column_count = intensity.shape
    for block_row, block_column in block_indices:
        for row in range(block_row * block_px, min((block_row + 1) * block_px, row_count)):
            for column in range(block_column * block_px, min((block_column + 1) * block_px, column_count)):
                if intensity[row, column] - median_image[row, column] > thresholds[block_row, block_column]:
                    intensity[row, column] = median_image[row, column]
