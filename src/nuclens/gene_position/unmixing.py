"""Estimate and remove the light of other dyes in a probe's channel.

Bleed-through is the nuclear stain in a probe's channel. Cross-talk is one probe in another's channel.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nuclens.core.array_types import Array, ColumnTable, FloatArray
from nuclens.core.column_table import select_rows
from nuclens.core.jit import compile_kernel
from nuclens.gene_position.gaussians import measure_amplitude
from nuclens.gene_position.order_statistics import NORMAL_MAD, compute_median
from nuclens.gene_position.zones import Zones

_MAX_TEXTURE_SAMPLES = 8000
_MIN_TEXTURE_SAMPLES = 100
_MIN_TEXTURE_STEP_PX = 3
_TEXTURE_STEP_DIAMETERS = 1 / 7
"""The scale of the compared texture. At a finer one, JPEG and demosaicing distort the channels' ratio."""
_CLIPPING_ITERATIONS = 4
_OUTLIER_MADS = 4
_MIN_BLEED_THROUGH_SNR = 6

_MIN_SOURCE_SPOTS = 8
_MIN_CROSSTALK = 0.03
_MAX_CROSSTALK = 0.9
_MAX_UNAFFECTED_FRACTION = 0.15
"""Cross-talk affects every spot, so at most this fraction of them may lack a ghost in the other channel."""
_MAX_RATIO_SPREAD = 0.12
"""The relative spread of the amplitude ratio, beyond the noise, below which two spots are one dye."""
_MIN_INDEPENDENT_FRACTION = 0.2
_MAX_GHOST_AMPLITUDE_FRACTION = 0.75
_MAX_SOURCE_RATIO = 1.7
MAX_GHOST_DISPLACEMENT_SIGMAS = 0.6
_MAX_DISPLACED_FRACTION = 0.7


@dataclass(frozen=True)
class Mixing:
    """The coefficients by which dyes appear in other channels.

    Attributes
    ----------
    bleed_through : (channels,) array
        The intensity in each channel per unit of the nuclear channel.
    crosstalk : (channels, channels) array
        The intensity in the channel of a row per unit of the dye of a column. The diagonal is 0.
    ghost_fractions : (channels,) array
        The fraction of each channel's spots that lie exactly on a brighter spot of another channel, for which
        no coefficient holds.
    """

    bleed_through: Array
    crosstalk: Array
    ghost_fractions: Array

    def unmix_channel(self, index: int, stacks: Sequence[FloatArray], nuclear: FloatArray) -> FloatArray:
        """Return the stack of the dye `index` alone, from all channels' `stacks` and the `nuclear` one."""
        weights = np.linalg.inv(np.eye(len(stacks)) + self.crosstalk)[index]
        unmixed = stacks[index] if weights[index] == 1 else stacks[index] * np.float32(weights[index])
        other_weights = [*(weights * (np.arange(len(stacks)) != index)), -weights @ self.bleed_through]
        for stack, weight in zip([*stacks, nuclear], other_weights, strict=True):
            if weight:
                unmixed = unmixed + np.float32(weight) * stack
        return unmixed


def sample_textures(stacks: Sequence[FloatArray], zones: Zones) -> Array:
    """Return the band-pass response of each of `stacks` at the same voxels in the nuclei, as (stacks, n).

    The voxels are away from the outlines, because a nucleus may also glow in a probe's channel by itself.
    """
    points = zones.sample_points[:: len(zones.sample_points) // _MAX_TEXTURE_SAMPLES + 1]
    step_px = max(round(_TEXTURE_STEP_DIAMETERS * zones.diameter_px), _MIN_TEXTURE_STEP_PX)
    points = _select_interior_points(zones.indices, points, step_px + max(step_px // 3, 2))
    return np.stack([_sample_band_pass(stack, points, step_px) for stack in stacks])


def estimate_bleed_through(nuclear_texture: Array, probe_texture: Array) -> float:
    """Return the slope of `probe_texture` on `nuclear_texture`, or 0 unless it is clearly positive.

    Both come from `sample_textures`. The probe's own spots are excluded as outliers.
    """
    slope = 0.0
    if len(nuclear_texture) < _MIN_TEXTURE_SAMPLES:
        return slope
    for _ in range(_CLIPPING_ITERATIONS):
        deviations = np.abs(probe_texture - slope * nuclear_texture)
        typical_deviation = compute_median(deviations)
        inliers = nuclear_texture * (deviations <= _OUTLIER_MADS * typical_deviation)
        if not (energy := inliers @ inliers):
            return 0.0
        slope = float(inliers @ probe_texture / energy)
    standard_error = typical_deviation / NORMAL_MAD / np.sqrt(energy)
    return slope if slope > _MIN_BLEED_THROUGH_SNR * standard_error else 0.0


def measure_amplitudes(stack: FloatArray, spots: ColumnTable) -> Array:
    """Return the amplitude in `stack` at the position and with the sigma of each of `spots`."""
    planes = np.rint(np.nan_to_num(spots["z"])).clip(0, len(stack) - 1).astype(np.int64)
    return _measure_amplitudes(stack, planes, spots["y_px"], spots["x_px"], spots["fitted_sigma_px"])


def estimate_crosstalk(pairs: ColumnTable, independent_amplitudes: Array) -> float:
    """Return the fraction of a source channel's dye that appears in a target channel, or 0.

    Cross-talk gives every source spot a ghost at a fixed ratio. Two adjacent probes also coincide, but their
    amplitudes vary independently, and are the target's ordinary ones.

    Parameters
    ----------
    pairs
        For each spot of the source channel, the amplitude there in the `source` and in the `target`, the
        target's amplitude at a nearby `control` position, whether the spot is `saturated`, and the
        `displacement` in sigmas of the target's spot there, which is NaN if it has none.
    independent_amplitudes
        The amplitudes of the target's spots that coincide with none of the source.
    """
    # A spot that is brighter in the target may be the target's own ghost.
    is_usable = pairs["target"] < _MAX_SOURCE_RATIO * pairs["source"]
    is_usable &= pairs["source"] > 0
    if np.count_nonzero(is_usable & ~pairs["saturated"]) >= _MIN_SOURCE_SPOTS:
        is_usable &= ~pairs["saturated"]
    pairs = select_rows(pairs, is_usable)
    ratios = pairs["target"] / pairs["source"]
    if len(ratios) < _MIN_SOURCE_SPOTS:
        return 0.0
    if np.mean(pairs["displacement"] > MAX_GHOST_DISPLACEMENT_SIGMAS) > _MAX_DISPLACED_FRACTION:
        return 0.0
    noise = compute_median(np.abs(pairs["control"] / pairs["source"])) / NORMAL_MAD
    crosstalk = compute_median(ratios)
    for _ in range(2):  # Chance neighbors and particles give high outliers.
        inliers = ratios[ratios <= crosstalk + max(3 * noise, abs(crosstalk) / 2)]
        crosstalk = compute_median(inliers)
    spread = compute_median(np.abs(inliers - crosstalk)) / NORMAL_MAD
    if not max(_MIN_CROSSTALK, 4 * spread / np.sqrt(len(inliers))) < crosstalk < _MAX_CROSSTALK:
        return 0.0
    if np.mean(ratios < min(crosstalk / 2, crosstalk - 2.5 * noise)) > _MAX_UNAFFECTED_FRACTION:
        return 0.0
    is_proportional = spread**2 - noise**2 < (_MAX_RATIO_SPREAD * crosstalk) ** 2
    is_unlike_target = len(independent_amplitudes) > _MIN_INDEPENDENT_FRACTION * len(ratios) and (
        compute_median(pairs["target"])
        < _MAX_GHOST_AMPLITUDE_FRACTION * compute_median(independent_amplitudes)
    )
    return crosstalk if is_proportional or is_unlike_target else 0.0


@compile_kernel
def _measure_amplitudes(
    stack: FloatArray, planes: Array, y_px: Array, x_px: Array, sigmas_px: Array
) -> Array:
    amplitudes = np.empty(len(planes))
    for index, plane in enumerate(planes):
        amplitudes[index] = measure_amplitude(stack[plane], y_px[index], x_px[index], sigmas_px[index])
    return amplitudes


@compile_kernel
def _select_interior_points(indices: Array, points: Array, radius: int) -> Array:
    is_interior = np.zeros(len(points), np.bool_)
    for point in range(len(points)):
        y, x = points[point, 0], points[point, 1]
        if radius <= y < len(indices) - radius and radius <= x < indices.shape[1] - radius:
            index = indices[y, x]
            is_interior[point] = (
                indices[y - radius, x] == index
                and indices[y + radius, x] == index
                and indices[y, x - radius] == index
                and indices[y, x + radius] == index
            )
    return points[is_interior]


@compile_kernel
def _sample_band_pass(stack: FloatArray, points: Array, step: int) -> Array:
    """Return the local mean at each point minus those `step` pixels away. The plane cycles by point."""
    responses = np.zeros(len(points))
    spacing = step // 3
    for point in range(len(points)):
        plane = stack[point % len(stack)]
        for y in range(points[point, 0] - spacing, points[point, 0] + spacing + 1, spacing):
            for x in range(points[point, 1] - spacing, points[point, 1] + spacing + 1, spacing):
                neighbor_sum = (
                    plane[y - step, x] + plane[y + step, x] + plane[y, x - step] + plane[y, x + step]
                )
                responses[point] += (plane[y, x] - neighbor_sum / 4) / 9
    return responses
