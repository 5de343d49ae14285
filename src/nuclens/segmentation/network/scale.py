"""Conversion of an image to the network's working resolution.

The scale is expressed as `grid_px`, the number of image pixels that map to `BLOCK_PX` working pixels. It is
an integer, so that all tiles are resampled on the same grid.
"""

import cv2
import numpy as np

from nuclens.core.array_types import Array, FloatArray
from nuclens.core.filters import fill_no_data
from nuclens.segmentation.network.normalization import BLOCK_PX
from nuclens.segmentation.network.presets import NetworkPreset

_DOWNSAMPLED_DIAMETER_PX = 18.0


def choose_grid_size(diameter_px: float | None, preset: NetworkPreset) -> int:
    """Return `grid_px` for nuclei of `diameter_px`. If `diameter_px` is None, return `BLOCK_PX`."""
    min_diameter_px, max_diameter_px = preset.native_diameters_px
    if diameter_px is None or min_diameter_px <= diameter_px <= max_diameter_px:
        return BLOCK_PX
    target_px = preset.upsampled_diameter_px if diameter_px < min_diameter_px else _DOWNSAMPLED_DIAMETER_PX
    return round(BLOCK_PX * diameter_px / target_px)


def subtract_dark_level(pixels: Array, dark_level: float | None = None) -> FloatArray:
    """Return `pixels - dark_level` as contiguous float32. If `dark_level` is None, use the minimum.

    No-data pixels are replaced by the minimum. The subtraction precedes the conversion to float32,
    so that a large offset causes no loss of precision.
    """
    subtraction_dtype = np.result_type(pixels.dtype, np.float32)
    pixels = fill_no_data(pixels)
    intensity = np.subtract(
        pixels, pixels.min() if dark_level is None else dark_level, dtype=subtraction_dtype
    )
    return np.ascontiguousarray(intensity, np.float32)


def resample_image(image: FloatArray, grid_px: int) -> FloatArray:
    """Resample a 2D image to the working resolution, by the factor `BLOCK_PX / grid_px`."""
    if grid_px == BLOCK_PX:
        return image
    row_count, column_count = image.shape
    padded_image = cv2.copyMakeBorder(
        image, 0, -row_count % grid_px, 0, -column_count % grid_px, cv2.BORDER_REPLICATE
    )
    output_size = [length // grid_px * BLOCK_PX for length in padded_image.shape[::-1]]
    interpolation = cv2.INTER_AREA if grid_px > BLOCK_PX else cv2.INTER_CUBIC
    resampled_image = cv2.resize(padded_image, output_size, interpolation=interpolation)
    return np.ascontiguousarray(
        resampled_image[: to_working_length(row_count, grid_px), : to_working_length(column_count, grid_px)],
        np.float32,
    )


def to_working_length(length_px: int, grid_px: int) -> int:
    """Convert a length from image pixels to working pixels, rounding up."""
    return -(-length_px * BLOCK_PX // grid_px)
