"""Simulate the blur, noise and artifacts of image acquisition."""

import numpy as np

from nuclens.core.array_types import FloatArray
from nuclens.core.filters import blur_gaussian
from nuclens.simulation.random_fields import (
    sample_log_uniform,
    sample_smooth_noise,
    sample_speckles,
    sample_uniform_or_zero,
)


def degrade_image(
    rng: np.random.Generator, intensity: FloatArray, diameter_px: float, *, severity: float = 1
) -> FloatArray:
    """Apply random blur, gamma, shading, noise, clipping and quantization to an image.

    Parameters
    ----------
    rng : numpy.random.Generator
        Random number generator.
    intensity : numpy.ndarray, shape (rows, columns)
        float32 image in which nuclei have an intensity near 1.
    diameter_px : float
        Typical nucleus diameter, which sets the spatial scale of the artifacts.
    severity : float, default 1
        Multiplier of the blur sigma and the noise amplitude. Pass less than 1 for a real image, which already
        contains blur and noise.

    Returns
    -------
    numpy.ndarray
        float32 image of the same shape.
    """
    shape = (intensity.shape[0], intensity.shape[1])
    image = blur_gaussian(intensity, severity * diameter_px * rng.uniform(0.015, 0.095))
    image = np.maximum(image, 0) ** np.float32(np.exp(rng.normal(0, 0.2)))
    image *= np.exp(sample_smooth_noise(rng, shape, diameter_px * rng.uniform(1.5, 5)) * rng.uniform(0, 0.25))
    if rng.random() < 0.12:  # Air bubbles and out-of-focus debris cause glare.
        glare = np.maximum(sample_smooth_noise(rng, shape, diameter_px * sample_log_uniform(rng, 1.5, 8)), 0)
        image += glare**2 * sample_log_uniform(rng, 0.1, 1)
    if rng.random() < 0.1:
        hot_pixels = sample_speckles(rng, shape, rng.uniform(30, 90), rng.uniform(0, 0.9))
        image += hot_pixels * sample_log_uniform(rng, 0.5, 8)
    noise = sample_smooth_noise(rng, shape, sample_uniform_or_zero(rng, 0.4, 0.4, 0.9))
    noise = noise * severity * sample_log_uniform(rng, 0.006, 0.13)
    image += noise * np.sqrt(image + sample_log_uniform(rng, 0.02, 1))
    if rng.random() < 0.25:  # Spectral unmixing and background subtraction produce exact zeros.
        image = np.maximum(image - np.quantile(image[::4, ::4], 0.1) - rng.uniform(0, 0.2), 0)
    if rng.random() < 0.12:
        background_level, saturation_level = np.quantile(image[::4, ::4], [0.1, rng.uniform(0.85, 0.99)])
        image = np.minimum(image, max(saturation_level, background_level + 0.8))
    if rng.random() < 0.15:
        level_count = sample_log_uniform(rng, 6, 60)
        image = (np.round(image * level_count) / level_count).astype(np.float32)
    return np.asarray(image, np.float32)


def simulate_background(rng: np.random.Generator, shape: tuple[int, int]) -> FloatArray:
    """Simulate a float32 image without nuclei.

    The image contains Poisson or Gaussian noise. It may also contain uneven illumination, hot pixels and the
    zero padding of a stitched scan.
    """
    if rng.random() < 0.35:
        image = rng.poisson(sample_log_uniform(rng, 0.002, 5), shape).astype(np.float32)
        image = blur_gaussian(image, sample_uniform_or_zero(rng, 0.4, 0.4, 1.4))
    else:
        image = sample_smooth_noise(rng, shape, sample_uniform_or_zero(rng, 0.75, 0.3, 2.6))
        if rng.random() < 0.25:
            image = np.maximum(image - rng.uniform(-1, 2.5), 0)
    illumination = sample_smooth_noise(rng, shape, rng.uniform(25, 90))
    image += illumination * sample_uniform_or_zero(rng, 0.4, 0, 1) ** 3 * 30
    if rng.random() < 0.3:
        hot_pixels = sample_speckles(rng, shape, rng.uniform(25, 120), rng.uniform(0, 0.9))
        image += hot_pixels * sample_log_uniform(rng, 3, 300)
    if rng.random() < 0.4:
        rows, columns = np.ogrid[: shape[0], : shape[1]]
        is_scanned = (rows < rng.uniform(0.2, 1.3) * shape[0]) & (columns < rng.uniform(0.2, 1.3) * shape[1])
        image = np.rot90((image + sample_log_uniform(rng, 0.3, 300)) * is_scanned, 2 * int(rng.integers(2)))
    return np.ascontiguousarray(image, np.float32)
