"""Estimate the background of a probe's channel, including its steps at the nuclear outlines."""

import cv2
import numpy as np

from nuclens.core.array_types import Array, FloatArray
from nuclens.core.jit import compile_kernel
from nuclens.gene_position.order_statistics import select_quantile
from nuclens.gene_position.zones import Zones

_OPTICAL_BLUR_PX = 1.2
_OPTICAL_KERNEL_SIZE = (7, 7)
_MIN_BLOCK_PX = 16
_BLOCK_DIAMETERS = 0.5
_SAMPLES_PER_BLOCK_SIDE = 6
_OUTLIER_DEVIATIONS = 2.5
_CLIPPING_ITERATIONS = 2
_MIN_PLANE_POINTS = 12
_FALLBACK_WEIGHT = 1e-3


def estimate_background(image: FloatArray, zones: Zones) -> FloatArray:
    """Return the background of the 2D float32 `image`, without its spots.

    Each nucleus has an inclined plane of its own, and the exterior is interpolated between block medians.
    """
    block_px = max(round(_BLOCK_DIAMETERS * zones.diameter_px), _MIN_BLOCK_PX)
    block_levels = _estimate_exterior_levels(image, zones.indices, block_px)
    if (is_unknown := np.isnan(block_levels)).all():
        block_levels[:] = np.median(image)
    elif is_unknown.any():
        # A block inside the nuclei takes the mean of its known neighbors, or else of all known blocks.
        known_levels = np.where(is_unknown, np.float32(0), block_levels)
        sums = cv2.blur(known_levels, (3, 3)) + _FALLBACK_WEIGHT * block_levels[~is_unknown].mean()
        weights = cv2.blur((~is_unknown).astype(np.float32), (3, 3)) + _FALLBACK_WEIGHT
        block_levels[is_unknown] = (sums / weights)[is_unknown]
    background = np.asarray(cv2.resize(block_levels, image.shape[::-1]), np.float32)
    _fill_nuclei(image, zones.indices, zones.boxes, zones.sample_points, zones.sample_starts, background)
    return np.asarray(cv2.GaussianBlur(background, _OPTICAL_KERNEL_SIZE, _OPTICAL_BLUR_PX), np.float32)


@compile_kernel
def _estimate_exterior_levels(image: FloatArray, indices: Array, block_px: int) -> FloatArray:
    """Return the median exterior intensity of each block, or NaN for a block inside the nuclei."""
    row_count, column_count = image.shape
    levels = np.empty((-(-row_count // block_px), -(-column_count // block_px)), np.float32)
    stride = -(-block_px // _SAMPLES_PER_BLOCK_SIDE)
    samples = np.empty((_SAMPLES_PER_BLOCK_SIDE + 1) ** 2)
    for block_row, block_column in np.ndindex(levels.shape):
        top = block_row * row_count // len(levels)
        left = block_column * column_count // levels.shape[1]
        count = 0
        for row in range(top, min(top + block_px, row_count), stride):
            for column in range(left, min(left + block_px, column_count), stride):
                samples[count] = image[row, column]
                count += indices[row, column] < 0
        levels[block_row, block_column] = select_quantile(samples[:count], 0.5) if count > 2 else np.nan
    return levels


@compile_kernel
def _fill_nuclei(
    image: FloatArray,
    indices: Array,
    boxes: Array,
    sample_points: Array,
    sample_starts: Array,
    background: FloatArray,
) -> None:
    """Write the plane of each nucleus to its pixels of `background`."""
    for index in range(len(boxes)):
        _, top, bottom, left, right = boxes[index]
        points = sample_points[sample_starts[index] : sample_starts[index + 1]]
        level, y_slope, x_slope = image[top, left], 0.0, 0.0
        if len(points):
            level, y_slope, x_slope = _fit_lower_plane(image, points)
        for row in range(top, bottom):
            row_indices = indices[row, left:right]
            row_background = background[row, left:right]
            row_level = level + y_slope * row + x_slope * left
            for column in range(len(row_indices)):
                value = np.float32(row_level + x_slope * column)
                row_background[column] = value if row_indices[column] == index else row_background[column]


@compile_kernel
def _fit_lower_plane(image: FloatArray, points: Array) -> tuple[float, float, float]:
    """Return the intercept and the two slopes of a plane through `points`, ignoring bright outliers."""
    residuals = np.empty(len(points))
    level = y_slope = x_slope = 0.0
    for _ in range(_CLIPPING_ITERATIONS):
        for index in range(len(points)):
            y, x = points[index, 0], points[index, 1]
            residuals[index] = image[y, x] - y_slope * y - x_slope * x
        level = select_quantile(residuals, 0.5)
        # The spread is estimated below the median, because spots inflate only the upper quantiles.
        limit = _OUTLIER_DEVIATIONS * (level - select_quantile(residuals[: len(points) // 2 + 1], 1 / 3))
        count = sum_y = sum_x = sum_v = sum_yy = sum_xx = sum_yx = sum_yv = sum_xv = 0.0
        for index in range(len(points)):
            y, x = points[index, 0], points[index, 1]
            value = image[y, x]
            if abs(value - level - y_slope * y - x_slope * x) <= limit:
                count += 1
                sum_y += y
                sum_x += x
                sum_v += value
                sum_yy += y * y
                sum_xx += x * x
                sum_yx += y * x
                sum_yv += y * np.float64(value)
                sum_xv += x * np.float64(value)
        y_variance = sum_yy - sum_y * sum_y / count
        x_variance = sum_xx - sum_x * sum_x / count
        covariance = sum_yx - sum_y * sum_x / count
        determinant = y_variance * x_variance - covariance**2
        if count < _MIN_PLANE_POINTS or determinant < 1:
            break
        y_moment = sum_yv - sum_y * sum_v / count
        x_moment = sum_xv - sum_x * sum_v / count
        y_slope = (y_moment * x_variance - x_moment * covariance) / determinant
        x_slope = (x_moment * y_variance - y_moment * covariance) / determinant
        level = (sum_v - y_slope * sum_y - x_slope * sum_x) / count
    return level, y_slope, x_slope
