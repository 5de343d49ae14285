"""Measure the radial position of points in a nucleus, as in equations 3 to 5 of Cukierski et al. 2012."""

import math

import cv2
import numpy as np

from nuclens.core.array_types import Array
from nuclens.core.filters import compute_distance_transform
from nuclens.core.jit import compile_kernel

SHELL_COUNT = 5
RADIAL_MEASURES = ("cedt", "nedt")
_MIN_REFERENCE_POINTS = 2000
_PLASTIC_RATIO = 1.324717957244746
"""The constant p of the low-discrepancy sequence (n / p, n / p**2) modulo 1 in the unit square."""
_TIE_TOLERANCE_PX = 1e-6
_EXTERIOR_VALUE = 2


def fill_holes(mask: Array) -> Array:
    """Return a copy of a 2D boolean `mask` in which all enclosed background is foreground."""
    padded = _pad_mask(mask)
    cv2.floodFill(padded, None, (0, 0), (_EXTERIOR_VALUE,))
    return np.asarray(padded[1:-1, 1:-1] != _EXTERIOR_VALUE)


def measure_radial_position(mask: Array, points: Array, offset_px: float = 0) -> dict[str, Array]:
    """Measure the position of `points` relative to the boundary of one nucleus.

    Parameters
    ----------
    mask : (rows, columns) bool array
        The nucleus. Holes are filled, and the boundary follows the outer sides of its pixels.
    points : (n, 2) array
        Subpixel rows and columns. A point outside the nucleus is treated as a boundary point.
    offset_px
        The distance by which the boundary is moved outward, or inward if it is negative.

    Returns
    -------
    dict of (n,) arrays
        `edt_px` is the distance to the boundary. `nedt` is that distance, normalized to 0 at the center and 1
        at the boundary. `cedt` is the fraction of the area that is farther from the boundary than the point.
    """
    left, top, width, height = cv2.boundingRect(mask.view(np.uint8))
    margin_px = math.ceil(max(offset_px, 0)) + 1
    padded_mask = _pad_mask(fill_holes(mask[top : top + height, left : left + width]), margin_px)
    distance_map = compute_distance_transform(padded_mask) - np.float32(0.5)
    if margin_px > 1:
        distance_map -= np.maximum(compute_distance_transform(padded_mask ^ 1) - 1, 0)
    distance_map += np.float32(max(offset_px, -distance_map.max() / 2))
    padded_points = np.ascontiguousarray(points + np.array([margin_px - top, margin_px - left], float))
    # Without an offset, every pixel of the mask lies entirely inside the boundary.
    distances_px, cedt = _rank_distances(distance_map, padded_points, 0.0 if offset_px else -np.inf)
    edt_px = np.maximum(distances_px, 0)
    return {"edt_px": edt_px, "nedt": np.maximum(1 - edt_px / distance_map.max(), 0), "cedt": cedt}


def assign_shells(cedt: Array) -> Array:
    """Return the equal-area shell of each `cedt`, from 1 at the center to `SHELL_COUNT` at the boundary."""
    return np.asarray(np.minimum(np.floor(cedt * SHELL_COUNT), SHELL_COUNT - 1) + 1)


def _pad_mask(mask: Array, margin_px: int = 1) -> Array:
    return cv2.copyMakeBorder(
        mask.view(np.uint8), margin_px, margin_px, margin_px, margin_px, cv2.BORDER_CONSTANT
    )


@compile_kernel
def _rank_distances(distance_map: Array, points: Array, min_distance_px: float) -> tuple[Array, Array]:
    """Return each point's distance, and the area fraction with a greater distance. Ties count as half.

    The area excludes the parts of pixels that are not beyond `min_distance_px`.
    """
    distances = np.array([interpolate_bilinear(distance_map, y, x) for y, x in points])
    greater_counts = np.zeros(len(points))
    # A pixel whose center is slightly outside the boundary may still be partly inside.
    pixel_indices = np.flatnonzero(distance_map > -0.49)
    samples_per_pixel = -(-_MIN_REFERENCE_POINTS // len(pixel_indices))
    reference_distances = np.empty(samples_per_pixel * len(pixel_indices))
    count = 0
    dy = 0.0
    dx = 0.0
    for pixel_index in pixel_indices:
        row, column = divmod(pixel_index, distance_map.shape[1])
        for _ in range(samples_per_pixel):
            dy += 1 / _PLASTIC_RATIO
            dx += 1 / _PLASTIC_RATIO**2
            dy -= int(dy)
            dx -= int(dx)
            reference_distances[count] = interpolate_bilinear(distance_map, row + dy - 0.5, column + dx - 0.5)
            count += reference_distances[count] > min_distance_px
    for index, distance in enumerate(distances):
        half_count = 0
        for reference_distance in reference_distances[:count]:
            half_count += reference_distance > distance + _TIE_TOLERANCE_PX
            half_count += reference_distance > distance - _TIE_TOLERANCE_PX
        greater_counts[index] = half_count / 2
    return distances, greater_counts / count


@compile_kernel
def interpolate_bilinear(plane: Array, y: float, x: float) -> float:
    """Return the value of a 2D `plane` at (`y`, `x`), which is clipped to the plane."""
    y = min(max(y, 0), len(plane) - 1.000001)
    x = min(max(x, 0), plane.shape[1] - 1.000001)
    row = int(y)
    column = int(x)
    top_value = plane[row, column] + (x - column) * (plane[row, column + 1] - plane[row, column])
    bottom_value = plane[row + 1, column] + (x - column) * (
        plane[row + 1, column + 1] - plane[row + 1, column]
    )
    return float(top_value + (y - row) * (bottom_value - top_value))
