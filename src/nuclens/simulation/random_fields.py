"""Sample the random scalars and random fields that the simulation modules share."""

import cv2
import numpy as np

from nuclens.core.array_types import FloatArray, Shape
from nuclens.core.filters import blur_gaussian


def sample_log_uniform(rng: np.random.Generator, lower_bound: float, upper_bound: float) -> float:
    """Sample a value between `lower_bound` and `upper_bound` whose logarithm is uniformly distributed."""
    return float(np.exp(rng.uniform(np.log(lower_bound), np.log(upper_bound))))


def sample_uniform_or_zero(
    rng: np.random.Generator, probability: float, lower_bound: float, upper_bound: float
) -> float:
    """Return a uniform sample from `[lower_bound, upper_bound)` with `probability`, and 0 otherwise."""
    return float(rng.uniform(lower_bound, upper_bound)) if rng.random() < probability else 0.0


def sample_smooth_noise(rng: np.random.Generator, shape: Shape, sigma_px: float) -> FloatArray:
    """Sample white noise blurred by `sigma_px`, with a mean near 0 and a standard deviation near 1."""
    scale = max(sigma_px / 1.2, 1.0)
    row_count, column_count = (int(length / scale) + 4 for length in shape)
    coarse_noise = blur_gaussian(rng.standard_normal((row_count, column_count), np.float32), sigma_px / scale)
    coarse_noise = (coarse_noise - coarse_noise.mean()) / coarse_noise.std()
    # In float32, the least significant bits would depend on the number of idle OpenCV threads.
    noise = cv2.resize(
        coarse_noise.astype(np.float64), None, fx=scale, fy=scale, interpolation=cv2.INTER_CUBIC
    )
    return np.ascontiguousarray(noise[: shape[0], : shape[1]], np.float32)


def sample_speckles(rng: np.random.Generator, shape: Shape, spacing_px: float, sigma_px: float) -> FloatArray:
    """Sample an image of Gaussian spots with amplitudes near 1, at a mean density of `spacing_px ** -2`."""
    impulses = np.zeros(shape, np.float32)
    spot_count = rng.poisson(impulses.size / spacing_px**2)
    amplitudes = rng.uniform(0.4, 1.3, spot_count)
    impulses.flat[rng.integers(impulses.size, size=spot_count)] = amplitudes
    return blur_gaussian(impulses, sigma_px) * np.float32(max(2 * np.pi * sigma_px**2, 1))
