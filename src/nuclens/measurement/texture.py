"""Measure the intensity distribution and the gray-level co-occurrence matrix (GLCM) of each object."""

import numpy as np

from nuclens.core.array_types import Array, ColumnTable, LabelArray
from nuclens.core.jit import compile_kernel
from nuclens.measurement.bounding_boxes import LEFT, TOP
from nuclens.measurement.geometry import extract_padded_mask
from nuclens.measurement.object_groups import ObjectGroup

_LEVEL_COUNT = 16
_GLCM_OFFSETS_PER_DIAMETER = 16
_KERNEL_COLUMNS = (
    *["intensity_mean", "intensity_range", "entropy"],
    *["glcm_contrast", "glcm_homogeneity", "glcm_energy", "glcm_correlation"],
)


def measure_textures(group: ObjectGroup, pixels: Array) -> ColumnTable:
    """Return the intensity mean and range, the entropy in bits and the GLCM features of each object.

    `pixels` must be finite and have the shape of `group.labels`.
    """
    features = _compute_texture_features(group.labels, group.boxes, pixels)
    return dict(zip(_KERNEL_COLUMNS, features.T, strict=True))


def normalize_intensities(intensity_means: Array, intensity_ranges: Array) -> ColumnTable:
    """Return `relative_intensity` and `relative_range`, which are invariant to gain and offset.

    `intensity_means` and `intensity_ranges` must include every object of the image, because their medians are
    the reference.
    """
    reference_mean = np.median(intensity_means) if len(intensity_means) else 0
    reference_range = (
        (np.median(intensity_ranges) or np.ptp(intensity_means) or 1) if len(intensity_means) else 1
    )
    return {
        "relative_intensity": ((intensity_means - reference_mean) / reference_range).clip(-2, 2),
        "relative_range": np.log2((intensity_ranges / reference_range).clip(1 / 8, 8)),
    }


@compile_kernel
def _compute_texture_features(labels: LabelArray, boxes: Array, pixels: Array) -> Array:
    """Return the features in `_KERNEL_COLUMNS`, as an array with one row per box."""
    features = np.empty((len(boxes), len(_KERNEL_COLUMNS)))
    for object_index in range(len(boxes)):
        mask = extract_padded_mask(labels, boxes[object_index])
        rows, columns = np.nonzero(mask)
        top = boxes[object_index, TOP] - 1
        left = boxes[object_index, LEFT] - 1
        intensities = np.array(
            [float(pixels[top + rows[index], left + columns[index]]) for index in range(len(rows))]
        )
        min_intensity = intensities.min()
        intensity_range = intensities.max() - min_intensity
        gray_levels = np.full(mask.shape, -1, np.int8)
        histogram = np.zeros(_LEVEL_COUNT)
        for index in range(len(intensities)):
            level = 0
            if intensity_range:
                # The epsilon quantizes a value on a bin edge to the same level at every gain.
                level = min(
                    int((intensities[index] - min_intensity) / intensity_range * _LEVEL_COUNT + 1e-4),
                    _LEVEL_COUNT - 1,
                )
            gray_levels[rows[index], columns[index]] = level
            histogram[level] += 1 / len(intensities)
        entropy = -(histogram * np.log2(np.maximum(histogram, 1e-300))).sum()
        offset_px = max(round(np.sqrt(4 * len(intensities) / np.pi) / _GLCM_OFFSETS_PER_DIAMETER), 1)
        contrast, homogeneity, energy, correlation = _compute_glcm_features(gray_levels, offset_px)
        features[object_index] = (
            intensities.mean(),
            intensity_range,
            entropy,
            contrast,
            homogeneity,
            energy,
            correlation,
        )
    return features


@compile_kernel
def _compute_glcm_features(gray_levels: Array, offset_px: int) -> tuple[float, float, float, float]:
    """Return the contrast, homogeneity, energy and correlation of the symmetric GLCM.

    Pixel pairs are `offset_px` apart along rows and columns. The level -1 marks pixels outside the object.
    """
    glcm = np.zeros((_LEVEL_COUNT, _LEVEL_COUNT))
    for row in range(gray_levels.shape[0]):
        for column in range(gray_levels.shape[1]):
            level = gray_levels[row, column]
            for neighbor_row, neighbor_column in ((row - offset_px, column), (row, column - offset_px)):
                if (
                    level >= 0
                    and min(neighbor_row, neighbor_column) >= 0
                    and gray_levels[neighbor_row, neighbor_column] >= 0
                ):
                    glcm[level, gray_levels[neighbor_row, neighbor_column]] += 1
                    glcm[gray_levels[neighbor_row, neighbor_column], level] += 1
    pair_count = glcm.sum()
    if not pair_count:
        return 0.0, 1.0, 1.0, 1.0
    contrast = homogeneity = angular_second_moment = mean = mean_square = 0.0
    for first_level in range(_LEVEL_COUNT):
        for second_level in range(_LEVEL_COUNT):
            probability = glcm[first_level, second_level] / pair_count
            squared_difference = (first_level - second_level) ** 2
            contrast += probability * squared_difference
            homogeneity += probability / (1 + squared_difference)
            angular_second_moment += probability * probability
            mean += probability * first_level
            mean_square += probability * first_level * first_level
    variance = mean_square - mean * mean
    correlation = 1 - contrast / (2 * variance) if variance > 1e-12 else 1.0
    return contrast, homogeneity, np.sqrt(angular_second_moment), correlation
