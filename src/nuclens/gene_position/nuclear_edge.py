"""Locate the edge of the nuclear stain relative to the outlines, and measure its sharpness.

A segmenter's outlines swell or shrink by a fraction of a pixel with the size, brightness and focus of the
nuclei, which shifts every radial position. The stain's half height depends far less on these.
"""

from dataclasses import dataclass

import numpy as np

from nuclens.core.array_types import Array, FloatArray
from nuclens.core.jit import compile_kernel
from nuclens.gene_position.order_statistics import compute_median
from nuclens.gene_position.radial_position import interpolate_bilinear
from nuclens.gene_position.scale_space import measure_pixel_noise
from nuclens.gene_position.zones import Zones

_PROFILE_SAMPLES = 33
_MIN_PROFILE_RADIUS_PX = 5
_PROFILE_RADIUS_DIAMETERS = 0.16
_NORMAL_RADIUS_PX = 3
_TARGET_RAY_COUNT = 3000
_MIN_RAY_COUNT = 30
_MIN_EDGE_SNR = 8
_ENVELOPE_DIAMETERS = 0.011
"""The edge is this fraction of a diameter beyond the half height, where sharp nuclei are usually outlined."""


@dataclass(frozen=True)
class NuclearEdge:
    """The typical edge of the nuclei in one window.

    Attributes
    ----------
    offset_px
        The distance from the outlines outward to the edge. It is 0 if no edge could be measured.
    width_px
        The Gaussian sigma of the edge's blur, or NaN.
    snr
        The edge's height over the pixel noise, or NaN.
    """

    offset_px: float = 0
    width_px: float = np.nan
    snr: float = np.nan


def measure_nuclear_edge(nuclear: FloatArray, zones: Zones) -> NuclearEdge:
    """Measure the edge in the mean profile of the 2D `nuclear` image across the free outlines of `zones`."""
    radius_px = float(max(_PROFILE_RADIUS_DIAMETERS * zones.diameter_px, _MIN_PROFILE_RADIUS_PX))
    perimeter_px = 2 * np.sqrt(np.pi * zones.areas_px).sum()
    profiles = _sample_profiles(
        nuclear, zones.indices, radius_px, int(perimeter_px / _TARGET_RAY_COUNT / 2) + 1
    )
    if len(profiles) < _MIN_RAY_COUNT:
        return NuclearEdge()
    center = _PROFILE_SAMPLES // 2
    profile = profiles.mean(0)
    peak_index = profile[: center + 1].argmax()
    descent = np.minimum.accumulate(profile[peak_index:])
    height = descent[0] - descent[-1]
    if not height > _MIN_EDGE_SNR * np.std(profiles[:, peak_index] - profiles[:, -1]) / np.sqrt(
        len(profiles)
    ):
        return NuclearEdge()
    distances_px, step_px = np.linspace(-radius_px, radius_px, _PROFILE_SAMPLES, retstep=True)
    half_height_px = np.interp(height / 2 - descent[0], -descent, distances_px[peak_index:])
    noises = measure_pixel_noise(nuclear, nuclear, zones.sample_points, zones.sample_starts, 0.0)
    return NuclearEdge(
        offset_px=float(half_height_px + _ENVELOPE_DIAMETERS * zones.diameter_px),
        width_px=float(height * step_px / -np.diff(descent).min() / np.sqrt(2 * np.pi)),
        snr=float(height / compute_median(noises)),
    )


@compile_kernel
def _sample_profiles(nuclear: FloatArray, indices: Array, radius_px: float, stride: int) -> Array:
    """Return the intensity along outward normals of the outlines, as (rays, `_PROFILE_SAMPLES`).

    A profile runs from -`radius_px` to `radius_px` around the outline. Every `stride`-th boundary pixel
    starts one, unless it would meet another nucleus or the image border.
    """
    margin = int(radius_px) + 3
    profiles = np.empty((4 * _TARGET_RAY_COUNT, _PROFILE_SAMPLES))
    count = 0
    boundary_count = 0
    for row in range(margin, len(indices) - margin):
        upper_row, middle_row, lower_row = indices[row - 1], indices[row], indices[row + 1]
        for column in range(margin, len(middle_row) - margin):
            index = middle_row[column]
            if (
                index < 0
                or min(upper_row[column], lower_row[column], middle_row[column - 1], middle_row[column + 1])
                >= 0
            ):
                continue
            boundary_count += 1
            if boundary_count % stride or count == len(profiles):
                continue
            dy, dx = _estimate_normal(indices, row, column)
            outline_px = _locate_outline(indices, row, column, dy, dx, radius_px)
            if np.isfinite(outline_px):
                for sample in range(_PROFILE_SAMPLES):
                    distance_px = outline_px + radius_px * (2 * sample / (_PROFILE_SAMPLES - 1) - 1)
                    profiles[count, sample] = interpolate_bilinear(
                        nuclear, row + distance_px * dy, column + distance_px * dx
                    )
                count += 1
    return profiles[:count]


@compile_kernel
def _estimate_normal(indices: Array, row: int, column: int) -> tuple[float, float]:
    """Return the unit vector that points away from the nearby pixels of the nucleus, or NaN."""
    y_sum = x_sum = 0.0
    for dy in range(-_NORMAL_RADIUS_PX, _NORMAL_RADIUS_PX + 1):
        for dx in range(-_NORMAL_RADIUS_PX, _NORMAL_RADIUS_PX + 1):
            if indices[row + dy, column + dx] == indices[row, column]:
                weight = max((_NORMAL_RADIUS_PX + 1) ** 2 - dy * dy - dx * dx, 0)
                y_sum -= weight * dy
                x_sum -= weight * dx
    length = np.hypot(y_sum, x_sum)
    return y_sum / length, x_sum / length


@compile_kernel
def _locate_outline(indices: Array, row: int, column: int, dy: float, dx: float, radius_px: float) -> float:
    """Return the distance from a boundary pixel to the outline along (`dy`, `dx`), or NaN if blocked."""
    if not np.isfinite(dy):
        return np.nan
    for step in range(2, int(radius_px) + 3):
        is_inward_blocked = step < radius_px and (
            indices[round(row - step * dy), round(column - step * dx)] != indices[row, column]
        )
        if is_inward_blocked or indices[round(row + step * dy), round(column + step * dx)] >= 0:
            return np.nan
    # Boundary pixels are spread evenly over the depth of one pixel step along the normal's major axis.
    return max(abs(dy), abs(dx)) / 2
