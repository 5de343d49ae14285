"""Propose a Gaussian component for each blob in a pyramid, at the blob's own scale."""

import numpy as np

from nuclens.core.array_types import Array, FloatArray
from nuclens.core.jit import compile_kernel
from nuclens.gene_position.gaussians import AMPLITUDE, PARAMETER_COUNT, SIGMA, X, Y
from nuclens.gene_position.scale_space import BASE_SIGMA_PX, RESPONSE_PER_AMPLITUDE, PyramidLevel
from nuclens.gene_position.zones import Zones, find_nearest_zone

_MIN_FINE_RESPONSE_FRACTION = 0.65
"""A maximum replaces a coarser one around it if it reaches this fraction of that one's response."""
_MIN_PROMINENCE_PER_RESPONSE = 1.0
"""The minimum prominence of a spot, which rejects ridges and edges."""
_MIN_PROMINENCE_PER_THRESHOLD = 1.3
_EDGE_STEP_FRACTION = 0.1
"""The sharpness of an edge is unknown, so a response must exceed this fraction of the background's step."""
_MAX_HOT_NEIGHBOR_FRACTION = 0.18
"""A pixel is hot if its four neighbors average less than this fraction of its height."""
_RAY_COUNT = 32
_RAY_ANGLES = np.arange(_RAY_COUNT) * 2 * np.pi / _RAY_COUNT
_RAY_OFFSETS = np.rint(
    np.array([2.5, 3.8, 5.2, 7])[:, None] * np.stack([np.sin(_RAY_ANGLES), np.cos(_RAY_ANGLES)], 1)[:, None]
).astype(np.int64)
"""The (dy, dx) of four points on each ray, because a neighboring spot may distort a single point."""


def find_blobs(
    levels: list[PyramidLevel], background: FloatArray, zones: Zones, thresholds: Array
) -> tuple[Array, Array, Array]:
    """Return the blobs in or near a nucleus, from fine to coarse. One spot may be a blob at several levels.

    Parameters
    ----------
    levels
        Levels of the pyramid of an image without its `background`.
    thresholds : (nuclei, levels) array
        The minimum response.

    Returns
    -------
    components : (blobs, 4) array
        The approximate Gaussians.
    zone_indices, level_indices : (blobs,) arrays
        The nucleus of each blob, and its index in `levels`.
    """
    blobs = [
        _find_level_blobs(
            *level,
            background,
            zones.indices,
            zones.surrounding_px,
            level_thresholds,
            _find_local_maxima(level.response, level_thresholds.min()),
        )
        for level, level_thresholds in zip(levels, thresholds.T.copy(), strict=True)
    ]
    rows = np.concatenate(blobs)
    level_indices = np.arange(len(levels)).repeat(list(map(len, blobs)))
    return rows[:, :PARAMETER_COUNT].copy(), rows[:, PARAMETER_COUNT].astype(np.int64), level_indices


@compile_kernel
def select_scales(blobs: Array) -> Array:
    """Return which `blobs`, sorted from fine to coarse, represent their spot. Each spot keeps one scale."""
    is_selected = np.empty(len(blobs), np.bool_)
    for index in range(len(blobs)):
        is_selected[index] = True
        if blobs[index, SIGMA] == blobs[0, SIGMA]:
            continue
        max_amplitude = 0.0
        for other in range(index):
            if _is_within(blobs, other, index) and is_selected[other]:
                max_amplitude = max(max_amplitude, blobs[other, AMPLITUDE])
        if max_amplitude > _MIN_FINE_RESPONSE_FRACTION * blobs[index, AMPLITUDE]:
            is_selected[index] = False
        elif max_amplitude:
            for other in range(index):
                is_selected[other] &= not _is_within(blobs, other, index)
    return is_selected


def repair_hot_pixels(image: FloatArray, min_height: float, *, is_projection: bool) -> None:
    """Replace each pixel that exceeds `min_height` and is far above its neighbors by their mean, in place.

    A projection collects the hot pixels of all planes, so there the brightest neighbor may be one too.
    """
    if _repair_maxima(image, _find_local_maxima(image, min_height), is_projection) and is_projection:
        _repair_maxima(image, _find_local_maxima(image, min_height), is_projection)


@compile_kernel
def _repair_maxima(image: FloatArray, maxima: Array, ignore_brightest: bool) -> int:
    repair_count = 0
    for index in range(len(maxima)):
        y, x = maxima[index, 0], maxima[index, 1]
        if 0 < y < len(image) - 1 and 0 < x < image.shape[1] - 1:
            up, down, left, right = image[y - 1, x], image[y + 1, x], image[y, x - 1], image[y, x + 1]
            neighbor_mean = (up + down + left + right) / 4
            if ignore_brightest:
                neighbor_mean = (4 * neighbor_mean - max(up, down, left, right)) / 3
            if neighbor_mean < _MAX_HOT_NEIGHBOR_FRACTION * image[y, x]:
                image[y, x] = neighbor_mean
                repair_count += 1
    return repair_count


@compile_kernel
def _is_within(blobs: Array, index: int, outer_index: int) -> bool:
    dy = blobs[index, Y] - blobs[outer_index, Y]
    dx = blobs[index, X] - blobs[outer_index, X]
    return bool(dy * dy + dx * dx < (1.5 * blobs[outer_index, SIGMA]) ** 2)


@compile_kernel
def _find_local_maxima(plane: FloatArray, threshold: float) -> Array:
    """Return the (y, x) of each pixel above `threshold` that none of its eight neighbors exceeds."""
    maxima = np.empty((plane.size, 2), np.int32)
    count = 0
    last_column = plane.shape[1] - 1
    limit = np.float32(threshold)
    for y in range(len(plane)):
        row = plane[y]
        upper_row = plane[max(y - 1, 0)]
        lower_row = plane[min(y + 1, len(plane) - 1)]
        for x in range(len(row)):
            height = row[x]
            if height > limit:
                left = max(x - 1, 0)
                right = min(x + 1, last_column)
                side_max = max(row[left], row[right], upper_row[x], lower_row[x])
                corner_max = max(upper_row[left], upper_row[right], lower_row[left], lower_row[right])
                maxima[count, 0] = y
                maxima[count, 1] = x
                count += height >= max(side_max, corner_max)
    return maxima[:count]


@compile_kernel
def _find_level_blobs(
    smoothed: FloatArray,
    response: FloatArray,
    scale: int,
    background: FloatArray,
    indices: Array,
    radius_px: int,
    thresholds: Array,
    maxima: Array,
) -> Array:
    """Return a component, followed by its nucleus's index, for each of `maxima` that is a blob."""
    blobs = np.empty((len(maxima), PARAMETER_COUNT + 1))
    count = 0
    for index in range(len(maxima)):
        y, x = maxima[index, 0], maxima[index, 1]
        zone, _ = find_nearest_zone(indices, float(y * scale), float(x * scale), radius_px)
        height = response[y, x]
        if (
            zone >= 0
            and height > thresholds[zone]
            and _is_blob(smoothed, background, scale, y, x, height, thresholds[zone])
        ):
            blobs[count, AMPLITUDE] = height / RESPONSE_PER_AMPLITUDE
            blobs[count, Y] = y * scale
            blobs[count, X] = x * scale
            blobs[count, SIGMA] = BASE_SIGMA_PX * scale
            blobs[count, PARAMETER_COUNT] = zone
            count += 1
    return blobs[:count]


@compile_kernel
def _is_blob(
    smoothed: FloatArray,
    background: FloatArray,
    scale: int,
    y: int,
    x: int,
    response: float,
    threshold: float,
) -> bool:
    """Return whether a maximum of one level is prominent in every direction, and is no edge's residual.

    The prominence is the height above the brightest line through the maximum, with and without `background`.
    A line consists of two rays, and may bend by up to 45 degrees without the background.
    """
    ray_minima = np.empty((2, _RAY_COUNT))
    min_background = max_background = background[y * scale, x * scale]
    for ray in range(_RAY_COUNT):
        ray_minima[0, ray] = ray_minima[1, ray] = np.inf
        for point in range(_RAY_OFFSETS.shape[1]):
            row = min(max(y + _RAY_OFFSETS[ray, point, 0], 0), len(smoothed) - 1)
            column = min(max(x + _RAY_OFFSETS[ray, point, 1], 0), smoothed.shape[1] - 1)
            level = background[row * scale, column * scale]
            ray_minima[0, ray] = min(ray_minima[0, ray], smoothed[row, column])
            ray_minima[1, ray] = min(ray_minima[1, ray], smoothed[row, column] + level)
            if point == 0:
                min_background = min(min_background, level)
                max_background = max(max_background, level)
    brightest_line = -np.inf
    for ray in range(_RAY_COUNT):
        opposite = ray - _RAY_COUNT // 2
        raw_line = (ray_minima[1, ray] + ray_minima[1, opposite]) / 2 - background[y * scale, x * scale]
        bent_minimum = ray_minima[0, opposite]
        for bend in range(1, _RAY_COUNT // 8 + 1):
            bent_minimum = max(bent_minimum, ray_minima[0, opposite + bend])
        brightest_line = max(brightest_line, raw_line, (ray_minima[0, ray] + bent_minimum) / 2)
    prominence = smoothed[y, x] - brightest_line
    return bool(
        prominence > max(_MIN_PROMINENCE_PER_RESPONSE * response, _MIN_PROMINENCE_PER_THRESHOLD * threshold)
        and response > 0.65 * threshold + _EDGE_STEP_FRACTION * (max_background - min_background)
    )
