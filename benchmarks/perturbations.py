"""Perturbations of annotated images, each with the reference score that its result is compared with.

Every `measure_*` function takes a function that segments an image, a `Sample` and a strength. It returns the
score on the perturbed image and the reference score, or None if the sample has no nuclei to score.
"""

from dataclasses import dataclass

import cv2
import numpy as np

from nuclens.core.label_operations import measure_typical_diameter
from nuclens.evaluation import score_labels

SIDE_PX = 512
SMALL_DIAMETER_PX = 15
LOW_COUNT_DIAMETER_PX = 9
"""The nuclear diameter in imaging mass cytometry, at 1 µm/px."""


@dataclass(frozen=True)
class Sample:
    """An image with a background of 0 and a median nuclear intensity of 1, and its true labels."""

    image: np.ndarray
    labels: np.ndarray


def create_sample(image, labels):
    """Normalize the intensity of `image`, and crop it to `SIDE_PX`."""
    background = np.percentile(image, 5)
    normalized_image = (image - background) / (np.median(image[labels > 0]) - background)
    return crop_sample(Sample(normalized_image.astype(np.float32), labels.astype(np.int32)), SIDE_PX, SIDE_PX)


def measure_low_resolution_shot_noise(segment_image, sample, mean_count):
    """Return F1 at `mean_count` per nuclear pixel with 9 px nuclei, and F1 after a Gaussian filter."""
    sample = resize_sample(sample, LOW_COUNT_DIAMETER_PX)
    counts = sample_counts(sample, mean_count)
    filtered_counts = cv2.GaussianBlur(counts, (0, 0), 1)
    return tuple(compute_f1(sample.labels, segment_image(image)) for image in (counts, filtered_counts))


def measure_shot_noise(segment_image, sample, mean_count):
    """Compare F1 at `mean_count` per nuclear pixel, at the image's own resolution."""
    return compare_f1(segment_image, sample, sample_counts(sample, mean_count))


def measure_bright_neighbors(segment_image, sample, gain):
    """Return the retention of the other nuclei if every eighth nucleus is multiplied by `gain`."""
    bright_mask = np.isin(sample.labels, np.unique(sample.labels)[1::8])
    added_intensity = cv2.GaussianBlur(bright_mask * sample.image * (gain - 1), (0, 0), 1)
    return compute_retention(
        segment_image, sample, sample.image + added_intensity, sample.labels[~bright_mask]
    )


def measure_dim_part(segment_image, sample, gain):
    """Compare F1 beside a copy of the image that is multiplied by `gain`, as on a tissue microarray."""
    predicted_labels = segment_image(
        np.hstack([sample.image, np.zeros_like(sample.image), gain * sample.image])
    )
    part_f1 = compute_f1(sample.labels, predicted_labels[:, : sample.image.shape[1]])
    return part_f1, compute_f1(sample.labels, segment_image(sample.image))


def measure_tile_gaps(segment_image, sample, width_px):
    """Return the retention of the nuclei on lines of zeros that are 128 px apart."""
    is_gap_row, is_gap_column = (np.arange(length) % 128 >= 128 - width_px for length in sample.image.shape)
    gap_mask = is_gap_row[:, None] | is_gap_column
    mosaic = np.maximum(sample.image + 0.2, 0) * ~gap_mask
    return compute_retention(segment_image, sample, mosaic, sample.labels[gap_mask])


def measure_hot_pixels(segment_image, sample, fraction):
    """Compare F1 if `fraction` of the pixels are 200 times as bright as the nuclei."""
    hot_mask = np.random.default_rng(0).random(sample.image.shape) < fraction
    return compare_f1(segment_image, sample, np.where(hot_mask, np.float32(200), sample.image))


def measure_no_data(segment_image, sample, no_data_value):
    """Compare F1 beside a band of 50 rows of `no_data_value`."""
    padded_image = np.pad(sample.image, [(50, 0), (0, 0)], constant_values=no_data_value)
    padded_f1 = compute_f1(sample.labels, segment_image(padded_image)[50:])
    return padded_f1, compute_f1(sample.labels, segment_image(sample.image))


def measure_saturation(segment_image, sample, fraction):
    """Compare F1 if `fraction` of the nuclear pixels are clipped."""
    saturation_level = np.quantile(sample.image[sample.labels > 0], 1 - fraction)
    return compare_f1(segment_image, sample, np.minimum(sample.image, saturation_level))


def measure_defocus(segment_image, sample, relative_sigma):
    """Compare F1 after a Gaussian blur of `relative_sigma` nuclear diameters."""
    sigma_px = relative_sigma * measure_typical_diameter(sample.labels)
    return compare_f1(segment_image, sample, cv2.GaussianBlur(sample.image, (0, 0), sigma_px))


def measure_zero_background(segment_image, sample, offset):
    """Compare F1 if `offset` times the nuclear intensity is subtracted, and the result is clipped at 0."""
    return compare_f1(segment_image, sample, np.maximum(sample.image - offset, 0))


def measure_adjacent_part(segment_image, sample, diameter_ratio, *, part_index, large_copy_count):
    """Return F1 of the small (0) or large (1) nuclei of a side-by-side image, and F1 of that part alone.

    The small nuclei have 15 px. The large part is repeated `large_copy_count` times, which determines the
    population that dominates the diameter estimate.
    """
    small, large = create_size_pair(sample, diameter_ratio)
    part = (small, large)[part_index]
    if not part.labels.any():
        return None
    predicted_labels = segment_image(np.hstack([small.image, *[large.image] * large_copy_count]))
    part_labels = np.hsplit(predicted_labels, 1 + large_copy_count)[-part_index]
    return compute_f1(part.labels, part_labels), compute_f1(part.labels, segment_image(part.image))


def measure_interleaved_part(segment_image, sample, diameter_ratio, *, part_index):
    """Return the retention of the small (0) or large (1) nuclei if every third large one is pasted in.

    One crop has few large nuclei, so the retention is pooled over crops along the enlarged image's diagonal.
    """
    small, _ = create_size_pair(sample, diameter_ratio)
    enlarged = resize_sample(sample, diameter_ratio * SMALL_DIAMETER_PX)
    is_retained = []
    for crop_index in range(diameter_ratio):
        window = tuple(slice(crop_index * length, (crop_index + 1) * length) for length in small.image.shape)
        large = Sample(enlarged.image[window], np.ascontiguousarray(enlarged.labels[window]))
        if large.image.shape != small.image.shape:
            break
        pasted_mask = np.isin(large.labels, np.unique(large.labels)[1::3])
        dilated_mask = cv2.dilate(pasted_mask.astype(np.float32), np.ones((3, 3), np.uint8))
        image = small.image + cv2.GaussianBlur(dilated_mask, (0, 0), 1) * (large.image - small.image)
        if part_index:
            is_retained += list_retained(segment_image, large, image, large.labels[pasted_mask])
        else:
            visible_ids = np.setdiff1d(small.labels, small.labels[pasted_mask])
            is_retained += list_retained(segment_image, small, image, visible_ids)
    return (float(np.mean(is_retained)), 1.0) if is_retained else None


def measure_rotation(segment_image, sample, diameter_ratio):
    """Return the lowest nucleus count of four rotations of a two-size image, as a fraction of the highest."""
    small, large = create_size_pair(sample, diameter_ratio)
    image = np.block([[large.image, large.image], [small.image, large.image]])
    counts = [int(segment_image(np.rot90(image, turn_count)).max()) for turn_count in range(4)]
    return min(counts) / max(*counts, 1), 1.0


def compute_f1(true_labels, predicted_labels):
    return (
        score_labels(np.ascontiguousarray(true_labels), np.ascontiguousarray(predicted_labels)).counts[0.5].f1
    )


def compare_f1(segment_image, sample, perturbed_image):
    return tuple(compute_f1(sample.labels, segment_image(image)) for image in (perturbed_image, sample.image))


def compute_retention(segment_image, sample, perturbed_image, label_ids):
    """Of the nuclei in `label_ids` that are matched in `sample`, return the fraction that remain matched."""
    is_retained = list_retained(segment_image, sample, perturbed_image, label_ids)
    return (float(np.mean(is_retained)), 1.0) if is_retained else None


def list_retained(segment_image, sample, perturbed_image, label_ids):
    """For each nucleus in `label_ids` that is matched in `sample`, return whether it remains matched."""
    matched_ids, retained_ids = (
        score_labels(sample.labels, segment_image(image)).matched_true_ids
        for image in (sample.image, perturbed_image)
    )
    return np.isin(np.intersect1d(matched_ids, label_ids), retained_ids).tolist()


def sample_counts(sample, mean_count):
    return np.random.default_rng(0).poisson(mean_count * np.maximum(sample.image, 0)).astype(np.float32)


def crop_sample(sample, row_count, column_count):
    window = np.s_[:row_count, :column_count]
    return Sample(np.ascontiguousarray(sample.image[window]), np.ascontiguousarray(sample.labels[window]))


def resize_sample(sample, diameter_px):
    scale = diameter_px / measure_typical_diameter(sample.labels)
    size = [round(length * scale) for length in sample.image.shape[::-1]]
    image = cv2.resize(sample.image, size, interpolation=cv2.INTER_AREA if scale < 1 else cv2.INTER_CUBIC)
    return Sample(image, cv2.resize(sample.labels, size, interpolation=cv2.INTER_NEAREST_EXACT))


def create_size_pair(sample, diameter_ratio):
    """Return `sample` with nuclei of 15 px, and `diameter_ratio` times as large, cropped to one shape."""
    small = crop_sample(resize_sample(sample, SMALL_DIAMETER_PX), SIDE_PX, SIDE_PX)
    return small, crop_sample(resize_sample(sample, diameter_ratio * SMALL_DIAMETER_PX), *small.image.shape)
