"""Simulate acquisition artifacts for training.

Each function takes a float32 image in which nuclei have an intensity near 1, and returns a new image.
"""

import cv2
import numpy as np

from nuclens.core.array_types import FloatArray, LabelArray
from nuclens.core.filters import blur_gaussian
from nuclens.simulation.random_fields import sample_log_uniform, sample_smooth_noise, sample_uniform_or_zero


def brighten_nuclei(rng: np.random.Generator, image: FloatArray, labels: LabelArray) -> FloatArray:
    """Multiply the intensity of a random subset of the nuclei in `labels` by a factor of up to 30."""
    label_count = int(labels.max()) + 1
    gains = sample_log_uniform(rng, 2.5, 22) * np.exp(rng.normal(0, 0.2, label_count)) - 1
    gains *= rng.random(label_count) < sample_log_uniform(rng, 0.03, 0.3)
    gains[0] = 0
    added_intensity = gains.astype(np.float32)[labels] * np.maximum(image, 0)
    return np.asarray(image + blur_gaussian(added_intensity, rng.uniform(0.3, 1.3)), np.float32)


def add_fibers(rng: np.random.Generator, image: FloatArray, diameter_px: float) -> FloatArray:
    """Add the oriented autofluorescence of muscle or collagen, for nuclei of `diameter_px`."""
    side_px = round(1.5 * max(image.shape))
    elongation = rng.uniform(2, 8)
    noise_shape = (side_px, round(side_px / elongation) + 1)
    fine_noise = sample_smooth_noise(rng, noise_shape, diameter_px * rng.uniform(0.04, 0.2))
    coarse_noise = sample_smooth_noise(rng, noise_shape, diameter_px * rng.uniform(0.25, 0.8))
    log_intensity = rng.uniform(0.05, 0.4) * fine_noise + rng.uniform(0.1, 0.6) * coarse_noise
    fibers = cv2.resize(np.exp(np.minimum(log_intensity, 0.5)), (side_px, side_px))
    rotation = cv2.getRotationMatrix2D((side_px / 2, side_px / 2), rng.uniform(0, 180), 1)
    rotation[:, 2] -= (side_px - max(image.shape)) / 2
    rotated_fibers = cv2.warpAffine(fibers, rotation, image.shape[::-1], borderMode=cv2.BORDER_REFLECT)
    visibility = np.exp(-np.maximum(image, 0))
    return np.asarray(image + sample_log_uniform(rng, 0.1, 0.6) * visibility * rotated_fibers, np.float32)


def add_shot_noise(rng: np.random.Generator, image: FloatArray, diameter_px: float) -> FloatArray:
    """Sample 0.7 to 30 counts per nuclear pixel, as in mass imaging and fast confocal scans.

    The detector's pixels may be larger than those of `image`, as they are when small nuclei are upsampled
    for the network. The counts may then be smoothed, thresholded and clipped, as in MIBI pipelines.
    """
    detector_pixel_px = 1.0
    if rng.random() < 0.4:
        detector_pixel_px = float(np.clip(diameter_px / rng.uniform(6.5, 12), 1, 3))
    size = image.shape[::-1]
    detector_size = [round(length / detector_pixel_px) for length in size]
    detector_image = cv2.resize(image, detector_size, interpolation=cv2.INTER_AREA)
    mean_count = sample_log_uniform(rng, 0.7, 30)
    rates = mean_count * (np.maximum(detector_image, 0) + sample_uniform_or_zero(rng, 0.4, 0, 0.15))
    noisy_image = (rng.poisson(rates) / mean_count).astype(np.float32)
    if rng.random() < 0.4:
        noisy_image = blur_gaussian(noisy_image, rng.uniform(0.5, 1.2))
        if rng.random() < 0.6:
            noisy_image = np.clip(noisy_image - rng.uniform(0, 0.3), 0, rng.uniform(1.2, 3))
    return np.asarray(cv2.resize(noisy_image, size, interpolation=cv2.INTER_CUBIC), np.float32)


def add_unmixing_errors(rng: np.random.Generator, image: FloatArray, diameter_px: float) -> FloatArray:
    """Sharpen `image`, subtract a patchy background and clip at zero, as spectral unmixing does."""
    sharpened_image = image + sample_uniform_or_zero(rng, 0.5, 0, 1.5) * (
        image - blur_gaussian(image, rng.uniform(0.8, 2))
    )
    shape = (image.shape[0], image.shape[1])
    cross_talk = np.maximum(sample_smooth_noise(rng, shape, diameter_px * rng.uniform(0.1, 0.6)), 0)
    offset = np.quantile(image[::4, ::4], 0.05) + rng.uniform(0.05, 0.35)
    return np.maximum(sharpened_image - offset - rng.uniform(0, 0.15) * cross_talk, 0).astype(np.float32)


def saturate_nuclei(rng: np.random.Generator, image: FloatArray, labels: LabelArray) -> FloatArray:
    """Clip the brightest 10% to 80% of the pixels of the nuclei in `labels`."""
    nuclear_intensities = image[::2, ::2][labels[::2, ::2] > 0]
    if not nuclear_intensities.size:
        return image
    return np.minimum(image, np.float32(np.quantile(nuclear_intensities, rng.uniform(0.2, 0.9))))


def add_tile_gaps(rng: np.random.Generator, image: FloatArray) -> FloatArray:
    """Add dark horizontal and vertical lines of 0.3 to 5 px, with an intensity step at some of them."""
    gap_intensity = np.float32(image.min() - sample_uniform_or_zero(rng, 0.5, 0, 1) ** 2)
    width_px = sample_log_uniform(rng, 0.3, 5)
    log_step_std = sample_uniform_or_zero(rng, 0.35, 0, 0.3)
    for axis in (0, 1):
        positions = np.arange(image.shape[axis], dtype=np.float32)
        for subpixel_start in rng.uniform(0, image.shape[axis], rng.integers(1, 3)):
            start = round(subpixel_start) if rng.random() < 0.5 else subpixel_start
            overlaps = np.minimum(positions + 1, start + width_px) - np.maximum(positions, start)
            gains = (1 - overlaps.clip(0, 1)) * np.exp(rng.normal(0, log_step_std) * (positions > start))
            axis_gains = np.expand_dims(gains.astype(np.float32), 1 - axis)
            image = gap_intensity + (image - gap_intensity) * axis_gains
    return image


def add_hot_pixels(rng: np.random.Generator, image: FloatArray) -> FloatArray:
    """Add isolated bright pixels, most of which are too dim for `repair_pixels` to replace."""
    noisy_image = image.copy()
    indices = rng.integers(image.size, size=int(image.size * sample_log_uniform(rng, 3e-4, 0.03)))
    noisy_image.flat[indices] += sample_log_uniform(rng, 0.5, 6) * rng.uniform(0.5, 1, len(indices))
    return noisy_image
