"""Filters for 2D images that several packages use."""

import cv2
import numpy as np

from nuclens.core.array_types import Array, FloatArray

_MIN_SIGMA_PX = 0.2
_DOWNSAMPLED_SIGMA_PX = 3
_MAX_DISTANCE_PX = 4000
_MAX_MEASURED_MAGNITUDE = np.float64(3e38)
_MAX_NO_DATA_SENTINEL = -999


def blur_gaussian(image: FloatArray, sigma_px: float) -> FloatArray:
    """Apply a Gaussian filter with standard deviation `sigma_px` to a 2D image.

    If `sigma_px` is at least 6, the filter runs on a downsampled copy, so that the run time is nearly
    independent of `sigma_px`. If `sigma_px` is less than 0.2, `image` is returned without a copy.
    """
    if sigma_px < _MIN_SIGMA_PX:
        return image
    if sigma_px < 2 * _DOWNSAMPLED_SIGMA_PX:
        return np.asarray(cv2.GaussianBlur(image, (0, 0), sigma_px), np.float32)
    original_size = image.shape[::-1]
    downsampled_size = [max(round(length * _DOWNSAMPLED_SIGMA_PX / sigma_px), 1) for length in original_size]
    downsampled = cv2.resize(image, downsampled_size, interpolation=cv2.INTER_AREA)
    blurred = cv2.GaussianBlur(downsampled, (0, 0), _DOWNSAMPLED_SIGMA_PX)
    return np.asarray(cv2.resize(blurred, original_size), np.float32)


def downsample_mean(image: FloatArray, factor: int) -> FloatArray:
    """Return the mean of each block of `factor` by `factor` pixels.

    Incomplete blocks are padded by replicating the last row and column.
    """
    height, width = image.shape
    padded = cv2.copyMakeBorder(image, 0, -height % factor, 0, -width % factor, cv2.BORDER_REPLICATE)
    downsampled_size = [length // factor for length in padded.shape[::-1]]
    return np.asarray(cv2.resize(padded, downsampled_size, interpolation=cv2.INTER_AREA), np.float32)


def compute_distance_transform(mask: Array) -> FloatArray:
    """Return the Euclidean distance in pixels from each pixel of a uint8 `mask` to the nearest zero.

    Pixels outside the image do not count as zeros. Distances are clipped at 4,000 px.
    """
    distances = np.minimum(cv2.distanceTransform(mask, cv2.DIST_L2, cv2.DIST_MASK_PRECISE), _MAX_DISTANCE_PX)
    # OpenCV's square roots have rounding errors that vary between calls, so equal distances would compare
    # unequal. Rounding the squared distances, which are integers, makes the result exact.
    np.rint(np.square(distances, out=distances), out=distances)
    return np.asarray(np.sqrt(distances, out=distances), np.float32)


def fill_no_data(pixels: Array) -> Array:
    """Replace the pixels that mark missing data by the minimum of the others, or by 0 if there are none.

    The markers are NaN, infinities, the limits of float32 and float64, and a minimum of -999 or less (such as
    -9999 or -32768) that lies further below the other values than their range. `pixels` is not modified.
    """
    if pixels.dtype.kind in "ub" or not pixels.size:
        return pixels
    minimum = pixels.min()
    if pixels.dtype.kind == "f" and not max(float(pixels.max()), -float(minimum)) < _MAX_MEASURED_MAGNITUDE:
        is_measured = np.abs(pixels) < _MAX_MEASURED_MAGNITUDE
        minimum = pixels[is_measured].min() if is_measured.any() else 0
        pixels = np.where(is_measured, pixels, minimum)
    if minimum <= _MAX_NO_DATA_SENTINEL and (other_values := pixels[pixels > minimum]).size:
        second_minimum = other_values.min()
        if 0 < float(other_values.max()) - float(second_minimum) < float(second_minimum) - float(minimum):
            return np.asarray(np.maximum(pixels, second_minimum))
    return pixels


def get_border_pixels(pixels: Array) -> Array:
    """Return the first and last rows and columns as one 1D array, in which each corner appears twice."""
    return np.concatenate([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]])
