"""Detection of dark nuclei on a bright background, as in bright-field, H&E and inverted images.

The brightness alone is not evidence, because dense tissue and a high background are bright too. The shape is:
the edges of nuclei are long arcs around the nuclei, whereas the edges curve around a gap only at its corners.
`benchmarks/content_checks.py` measures the error rates on the data from which the thresholds were chosen.
"""

import numpy as np

from nuclens.core.array_types import Array, Plane
from nuclens.core.windows import get_central_window, sort_quasirandomly, split_into_windows
from nuclens.images.edge_curvature import compute_edge_balance, remove_noise

_WINDOW_SIZE_PX = 768
_MAX_WINDOW_COUNT = 8
_MIN_SIDE_PX = 32
_RANGE_QUANTILES = (0.005, 0.5, 0.995)
_THRESHOLD_LEVELS = np.linspace(0.2, 0.8, 7)
_MIN_OBJECT_AREA_PX = 30
_MAX_OBJECT_FRACTION = 1 / 16
_MIN_SOLIDITY = 0.9
_MIN_OBJECT_COUNT = 5
_MIN_INTEGER_RANGE = 8
_MIN_CONTRAST_TO_NOISE = 2.5
_MAX_LEVEL = 100
"""The limit of a pixel's distance from the median, in intensity ranges, which prevents an overflow."""

_MAX_BRIGHT_EXCURSION = 3
"""The ratio of the brightest to the darkest deviation from the median above which objects are bright."""
_MAX_DARK_BACKGROUND_LEVEL = 0.3
_MIN_ARC_BALANCE = 0.04
_MIN_EDGE_BALANCE = 0.6
_SAMPLING_MARGIN = 2.5
"""Divided by the square root of the number of edge pixels, it bounds the balance of a random texture."""
_SATURATION_MARGIN = 0.35
"""The margin per saturated fraction. Saturation removes the edges between nuclei, but not dark nucleoli."""
_MAX_SATURATED_FRACTION = 0.3
_SATURATION_TOLERANCE = 0.02
_MAX_DEBRIS_EDGE_PX = 2000
_MIN_BRIGHT_EXCURSION = 0.15
_MIN_BRIGHT_TAIL_RATIO = 1.5
"""The ratio of the maximum to the 90th percentile. The background of a bright-field image is a plateau."""
_MAX_BRIGHT_ARC_BALANCE = -0.1


def has_dark_objects(plane: Plane) -> bool:
    """Return whether the objects are darker than their background in most of a few windows of `plane`."""
    if min(plane.shape) < _MIN_SIDE_PX:
        return False
    windows = [get_central_window(plane.shape, _WINDOW_SIZE_PX)]
    if max(plane.shape) > 2 * _WINDOW_SIZE_PX:  # The center of a slide may be empty.
        windows += sort_quasirandomly(split_into_windows(plane.shape, _WINDOW_SIZE_PX))[1:_MAX_WINDOW_COUNT]
    votes = []
    for window in windows:
        pixels = plane[window]
        sample = pixels[::4, ::4]
        sample = sample[np.isfinite(sample)]
        if not sample.size or sample.min() == sample.max():
            continue
        if _compute_median_level(sample) < _MAX_DARK_BACKGROUND_LEVEL:
            return False
        if (vote := _classify_window(pixels)) is not None:
            votes.append(vote)
    return 2 * sum(votes) > len(votes)


def _compute_median_level(pixels: Array) -> float:
    """Return the position of the median in the intensity range, from 0 to 1."""
    low, median, high = np.quantile(pixels.astype(np.float64), _RANGE_QUANTILES)
    return float((median - low) / (high - low)) if high > low else 0.5


def _classify_window(pixels: Array) -> bool | None:
    """Return whether the objects in `pixels` are dark, or None if there are too few objects to tell."""
    values = pixels.astype(np.float64)
    low, median, high = np.quantile(values[np.isfinite(values)], _RANGE_QUANTILES)
    if high - low < (_MIN_INTEGER_RANGE if pixels.dtype.kind in "ui" else np.finfo(float).tiny):
        return None
    levels = np.nan_to_num((values - median) / (high - low), posinf=0, neginf=0).clip(-_MAX_LEVEL, _MAX_LEVEL)
    smoothed = remove_noise(levels)
    if smoothed.max() > _MAX_BRIGHT_EXCURSION * -smoothed.min():
        return False
    low, _, high = np.quantile(smoothed, _RANGE_QUANTILES)
    if high - low < _MIN_CONTRAST_TO_NOISE * np.abs(np.diff(levels)).mean():
        return None
    thresholds = low + (high - low) * _THRESHOLD_LEVELS
    dark_count = max(_count_convex_objects(smoothed < threshold) for threshold in thresholds)
    if dark_count < _MIN_OBJECT_COUNT:
        bright_count = max(_count_convex_objects(smoothed > threshold) for threshold in thresholds)
        if bright_count >= dark_count:
            return None if bright_count < _MIN_OBJECT_COUNT else False

    balance = compute_edge_balance(smoothed)
    if balance.pixel_count < _MAX_DEBRIS_EDGE_PX and _has_debris_among_bright_objects(smoothed):
        return False
    saturated_fraction = np.mean(levels >= np.quantile(levels, _RANGE_QUANTILES[-1]) - _SATURATION_TOLERANCE)
    margin = _SATURATION_MARGIN * min(saturated_fraction, _MAX_SATURATED_FRACTION)
    margin += _SAMPLING_MARGIN / np.sqrt(balance.pixel_count)
    return bool(balance.overall >= _MIN_EDGE_BALANCE or balance.arcs >= _MIN_ARC_BALANCE + margin)


def _has_debris_among_bright_objects(levels: Array) -> bool:
    """Return whether only a few objects are far below the median 0 of `levels`, and round ones above it."""
    return bool(
        levels.max() > _MIN_BRIGHT_EXCURSION * -levels.min()
        and levels.max() > _MIN_BRIGHT_TAIL_RATIO * np.quantile(levels, 0.9)
        and _count_convex_objects(levels < levels.min() / 2) < _MIN_OBJECT_COUNT
        and compute_edge_balance(levels.clip(0)).arcs < _MAX_BRIGHT_ARC_BALANCE
    )


def _count_convex_objects(mask: Array) -> int:
    """Return the number of connected components of `mask` that have the size and shape of a nucleus."""
    import cv2  # The import is slow, and an image with a dark background does not need it.

    contours, _ = cv2.findContours(mask.view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    return sum(
        _MIN_OBJECT_AREA_PX <= (area := cv2.contourArea(contour)) < _MAX_OBJECT_FRACTION * mask.size
        and area >= _MIN_SOLIDITY * cv2.contourArea(cv2.convexHull(contour))
        for contour in contours
    )
