"""A difference-of-Gaussians pyramid, and the noise at each of its scales.

Level l is subsampled by 2**l. Its smoothed image has a blur of 2**l px, and its response is that image minus
the image with twice the blur. Noise is expressed as the standard deviation of the white pixel noise that
would give the same response, so it grows with the level only in a textured background.
"""

from typing import NamedTuple

import cv2
import numpy as np

from nuclens.core.array_types import Array, FloatArray
from nuclens.core.jit import compile_kernel
from nuclens.gene_position.gaussians import AMPLITUDE, SIGMA
from nuclens.gene_position.order_statistics import NORMAL_MAD, select_quantile
from nuclens.gene_position.zones import Zones

BASE_SIGMA_PX = 1.4
"""The sigma of the spot to which level 0 responds most."""
RESPONSE_PER_AMPLITUDE = 1 / 3
RESPONSE_PER_NOISE = 0.189
"""The response of level 0 to such a spot of amplitude 1, and to white noise of standard deviation 1."""
_FIT_EFFICIENCY = 0.85
"""The SNR of a fitted amplitude over that of a matched filter with a known background."""
_MIN_RESOLVED_SIGMA_PX = 0.85
"""A narrower component mostly fits the noise of one pixel, so its SNR is discounted."""
_TEXTURE_EXPONENT = 0.4
"""Texture has heavier tails than white noise, so its excess over level 0 counts by this further power."""
_SECOND_DIFFERENCE_NOISE_GAIN = 6
_MAX_TEXTURE_SAMPLES = 3000
_MIN_NOISE_PER_HEIGHT = 2e-3
_MIN_NOISE_PER_BACKGROUND = 1e-4
"""These bounds keep rounding errors insignificant in an image without noise."""
_SMOOTHING_KERNEL = cv2.getGaussianKernel(7, 1, cv2.CV_32F)
_SURROUND_KERNEL = cv2.getGaussianKernel(11, np.sqrt(3), cv2.CV_32F)


class PyramidLevel(NamedTuple):
    """One level of the pyramid. `scale` is its subsampling factor."""

    smoothed: FloatArray
    response: FloatArray
    scale: int


def build_pyramid(image: FloatArray, level_count: int) -> list[PyramidLevel]:
    """Return the first `level_count` levels for a 2D float32 `image`."""
    levels = []
    smoothed = np.asarray(cv2.sepFilter2D(image, -1, _SMOOTHING_KERNEL, _SMOOTHING_KERNEL), np.float32)
    for level in range(level_count):
        surround = np.asarray(cv2.sepFilter2D(smoothed, -1, _SURROUND_KERNEL, _SURROUND_KERNEL), np.float32)
        next_smoothed = surround[::2, ::2].copy()
        levels.append(PyramidLevel(smoothed, np.subtract(smoothed, surround, out=surround), 2**level))
        smoothed = next_smoothed
    return levels


def measure_scale_noise(pyramid: list[PyramidLevel], zones: Zones, pixel_noises: Array) -> Array:
    """Return the noise of each nucleus at each level, as (nuclei, levels). It is at least `pixel_noises`.

    A nucleus holds too few independent values of a coarse level, so all nuclei share the ratios to level 0.
    """
    samples = zones.sample_points, zones.sample_starts
    base_noises = _measure_base_noise(pyramid[0].response, *samples, pixel_noises)
    ratios = [
        _measure_noise_ratio(level.response, level.scale, *samples, base_noises) for level in pyramid[1:]
    ]
    return np.asarray(base_noises[:, None] * np.array([1.0, *ratios]))


@compile_kernel
def measure_pixel_noise(
    image: FloatArray, background: FloatArray, sample_points: Array, sample_starts: Array, min_noise: float
) -> Array:
    """Return the white noise of each nucleus, from the second differences of `image` along y and x.

    `image` is without its `background`. The noise is at least `min_noise`, and is never 0.
    """
    noises = np.empty(len(sample_starts) - 1)
    differences = np.empty(len(sample_points))
    for index in range(len(noises)):
        noises[index] = max(min_noise, 1e-30)
        count = 0
        for point in range(sample_starts[index], sample_starts[index + 1], 2):
            y, x = sample_points[point, 0], sample_points[point, 1]
            if 0 < y < len(image) - 1 and 0 < x < image.shape[1] - 1:
                corners = (
                    image[y - 1, x - 1] + image[y - 1, x + 1] + image[y + 1, x - 1] + image[y + 1, x + 1]
                )
                sides = image[y - 1, x] + image[y + 1, x] + image[y, x - 1] + image[y, x + 1]
                differences[count] = abs(corners - 2 * sides + 4 * image[y, x])
                count += 1
                noises[index] = max(
                    noises[index],
                    _MIN_NOISE_PER_HEIGHT * image[y, x],
                    _MIN_NOISE_PER_BACKGROUND * abs(background[y, x]),
                )
        if count:
            noise = select_quantile(differences[:count], 0.5) / _SECOND_DIFFERENCE_NOISE_GAIN / NORMAL_MAD
            noises[index] = max(noise, noises[index])
    return noises


@compile_kernel
def compute_snrs(components: Array, zone_indices: Array, noises: Array) -> Array:
    """Return each component's amplitude over its standard deviation, given `measure_scale_noise`."""
    snrs = np.empty(len(components))
    last_level = noises.shape[1] - 1
    for index in range(len(components)):
        component = components[index]
        level = max(np.log2(component[SIGMA] / BASE_SIGMA_PX), 0.0)
        lower_level = max(min(int(level), last_level - 1), 0)
        zone_noises = noises[zone_indices[index]]
        noise = zone_noises[lower_level]
        noise *= max(zone_noises[min(lower_level + 1, last_level)] / noise, 1.0) ** (level - lower_level)
        noise *= (noise / zone_noises[0]) ** _TEXTURE_EXPONENT
        snrs[index] = _FIT_EFFICIENCY * np.sqrt(np.pi) * component[AMPLITUDE] * component[SIGMA] / noise
        snrs[index] *= min(component[SIGMA] / _MIN_RESOLVED_SIGMA_PX, 1.0) ** 2
    return snrs


@compile_kernel
def _measure_base_noise(
    response: FloatArray, sample_points: Array, sample_starts: Array, pixel_noises: Array
) -> Array:
    noises = np.empty(len(pixel_noises))
    magnitudes = np.empty(len(sample_points))
    for index in range(len(noises)):
        start, stop = sample_starts[index], sample_starts[index + 1]
        for point in range(start, stop):
            magnitudes[point] = abs(response[sample_points[point, 0], sample_points[point, 1]])
        noise = select_quantile(magnitudes[start:stop], 0.5) if stop > start else 0.0
        noises[index] = max(noise / NORMAL_MAD / RESPONSE_PER_NOISE, pixel_noises[index])
    return noises


@compile_kernel
def _measure_noise_ratio(
    response: FloatArray, scale: int, sample_points: Array, sample_starts: Array, base_noises: Array
) -> float:
    ratios = np.empty(_MAX_TEXTURE_SAMPLES)
    count = index = 0
    for point in range(0, len(sample_points), len(sample_points) // _MAX_TEXTURE_SAMPLES + 1):
        while point >= sample_starts[index + 1]:
            index += 1
        value = response[sample_points[point, 0] // scale, sample_points[point, 1] // scale]
        ratios[count] = abs(value) / base_noises[index]
        count += 1
    median_ratio = select_quantile(ratios[:count], 0.5) if count else 0.0
    return max(median_ratio * scale / NORMAL_MAD / RESPONSE_PER_NOISE, 1.0)
