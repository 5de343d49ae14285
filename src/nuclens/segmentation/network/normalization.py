"""Local contrast normalization of the networks' input.

Each pixel is scaled between the minimum and the maximum intensity of its neighborhood. The result is
invariant to gain and offset, is similar for sparse and dense fields, and is unaffected by a bright artifact
beyond `CONTEXT_RADIUS_PX`.
"""

import cv2
import numpy as np

from nuclens.core.array_types import FloatArray
from nuclens.core.filters import downsample_mean
from nuclens.core.jit import compile_kernel

BLOCK_PX = 16
"""The side length of a block, in working pixels. A network input's height and width are multiples of it."""
CONTEXT_RADIUS_PX = 4 * BLOCK_PX
"""Pixels beyond this distance from a block-aligned window do not affect the result inside it."""


def compute_local_range(image: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the local background level of a 2D float32 image, and the intensity range above that level.

    Both arrays have one value for each block of `BLOCK_PX` x `BLOCK_PX` pixels.
    """
    # The median filter removes hot pixels.
    block_minima, block_maxima = _compute_block_extrema(
        np.asarray(cv2.medianBlur(downsample_mean(image, 2), 3))
    )
    footprint = np.ones((3, 3), np.uint8)
    background = cv2.GaussianBlur(
        cv2.erode(block_minima, footprint), (3, 3), 0, borderType=cv2.BORDER_REPLICATE
    )
    peak_intensity = cv2.GaussianBlur(
        cv2.dilate(block_maxima, footprint), (3, 3), 0, borderType=cv2.BORDER_REPLICATE
    )
    return np.asarray(background, np.float32), np.asarray(peak_intensity - background, np.float32)


def normalize_contrast(
    image: FloatArray, background: FloatArray, intensity_range: FloatArray, min_range: float
) -> FloatArray:
    """Map the background to 0 and nuclei to approximately 1, with all values between -2 and 2.

    Parameters
    ----------
    image
        A 2D float32 image.
    background, intensity_range
        The block statistics from `compute_local_range`.
    min_range
        A lower bound on `intensity_range`, which limits the amplification of structures in empty regions.

    Returns
    -------
    FloatArray
        The normalized image, padded with zeros to multiples of `BLOCK_PX`.
    """
    # Bounding `intensity_range` by `rounding_error` prevents noise amplification in a constant image.
    rounding_error = 1e-3 * np.abs(background) + 1e-28
    intensity_range = np.maximum(np.maximum(intensity_range, np.float32(min_range)), rounding_error)
    return _compress_intensity(image, _upsample_blocks(background, 1), _upsample_blocks(intensity_range, 1))


def attenuate_bright_pixels(image: FloatArray, knee: float) -> FloatArray:
    """Subtract the local background of `image`, and compress intensities above `knee` logarithmically."""
    background, _ = compute_local_range(image)
    signal = image - _upsample_blocks(background, BLOCK_PX)[: image.shape[0], : image.shape[1]]
    softness = knee / 3
    compressed_excess = softness * np.log1p(np.maximum(signal - knee, 0) / softness)
    return np.asarray(np.minimum(signal, knee) + compressed_excess, np.float32)


def _upsample_blocks(block_values: FloatArray, rows_per_block: int) -> FloatArray:
    return np.asarray(cv2.resize(block_values, None, fx=BLOCK_PX, fy=rows_per_block), np.float32)


@compile_kernel
def _compute_block_extrema(half_resolution_image: FloatArray) -> tuple[FloatArray, FloatArray]:
    row_count, column_count = half_resolution_image.shape
    block_px = BLOCK_PX // 2
    shape = (-(-row_count // block_px), -(-column_count // block_px))
    minima = np.full(shape, np.inf, np.float32)
    maxima = np.full(shape, -np.inf, np.float32)
    for row in range(row_count):
        for column in range(column_count):
            block_index = (row // block_px, column // block_px)
            minima[block_index] = min(minima[block_index], half_resolution_image[row, column])
            maxima[block_index] = max(maxima[block_index], half_resolution_image[row, column])
    return minima, maxima


@compile_kernel
def _compress_intensity(image: FloatArray, background: FloatArray, intensity_range: FloatArray) -> FloatArray:
    """Normalize `image`. The statistics have a row for each block, and are interpolated between rows."""
    normalized_image = np.zeros((len(background) * BLOCK_PX, background.shape[1]), np.float32)
    for row in range(image.shape[0]):
        position = max((row + 0.5) / BLOCK_PX - 0.5, 0)
        above = int(position)
        below = min(above + 1, len(background) - 1)
        weight = np.float32(position - above)
        for column in range(image.shape[1]):
            low = background[above, column] + weight * (background[below, column] - background[above, column])
            span = intensity_range[above, column]
            span += weight * (intensity_range[below, column] - span)
            signal = image[row, column] - low
            normalized_image[row, column] = (signal + signal) / (span + abs(signal))
    return normalized_image
