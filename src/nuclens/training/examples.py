"""Conversion of a patch to a training example: photometric augmentation, normalization and targets."""

from collections.abc import Collection
from enum import Enum, IntEnum, auto

import numpy as np

from nuclens.core.array_types import Array, FloatArray, LabelArray
from nuclens.core.filters import blur_gaussian
from nuclens.core.jit import compile_kernel
from nuclens.core.label_operations import measure_centroids
from nuclens.segmentation.network.model_format import compute_target_vector
from nuclens.segmentation.network.normalization import BLOCK_PX, compute_local_range, normalize_contrast
from nuclens.segmentation.network.pixel_repair import repair_pixels
from nuclens.segmentation.network.scale import subtract_dark_level
from nuclens.simulation import artifacts
from nuclens.simulation.camera import degrade_image, simulate_background
from nuclens.simulation.random_fields import sample_log_uniform, sample_uniform_or_zero
from nuclens.training.patches import EXAMPLE_SIDE_PX, MARGIN_PX, PATCH_SIDE_PX, Patch


class ExamplePlane(IntEnum):
    """The planes of an example, which is a float32 array of `EXAMPLE_SHAPE`."""

    IMAGE = 0
    """The contrast-normalized network input."""
    FOREGROUND = 1
    """The fraction of each pixel's area that lies inside a nucleus."""
    ROW_VECTOR = 2
    COLUMN_VECTOR = 3
    DIAMETER = 4
    """The diameter in pixels of each pixel's nucleus, or 0 in the background."""
    ANNOTATED = 5
    """1 where the pixel contributes to the loss, and 0 elsewhere."""


class _Artifact(Enum):
    BRIGHT_NUCLEI = auto()
    FIBERS = auto()
    DEFOCUS = auto()
    SHOT_NOISE = auto()
    UNMIXING = auto()
    SATURATION = auto()
    TILE_GAPS = auto()
    HOT_PIXELS = auto()


EXAMPLE_SHAPE = (len(ExamplePlane), EXAMPLE_SIDE_PX, EXAMPLE_SIDE_PX)

_EXAMPLE_WINDOW = (slice(MARGIN_PX, -MARGIN_PX),) * 2
_ARTIFACT_PROBABILITIES = {
    _Artifact.BRIGHT_NUCLEI: 0.22,
    _Artifact.FIBERS: 0.08,
    _Artifact.DEFOCUS: 0.08,
    _Artifact.SHOT_NOISE: 0.3,
    _Artifact.UNMIXING: 0.1,
    _Artifact.SATURATION: 0.08,
    _Artifact.TILE_GAPS: 0.11,
    _Artifact.HOT_PIXELS: 0.03,
}
_SECOND_ARTIFACT_PROBABILITY = 0.25
_REAL_IMAGE_DEGRADATION_PROBABILITY = 0.35
_SCAN_PADDING_PROBABILITY = 0.06
_BLOCK_PADDING_PROBABILITY = 0.2


def create_example(
    rng: np.random.Generator, patch: Patch, *, severity: float | None, has_artifacts: bool = False
) -> FloatArray:
    """Degrade `patch`, normalize it as inference does, and return an array of `EXAMPLE_SHAPE`.

    Parameters
    ----------
    rng
        The random number generator.
    patch
        The annotated patch.
    severity
        The severity of the simulated camera degradation, or None for a real image.
    has_artifacts
        Whether to add one or two acquisition artifacts.
    """
    image = patch.image
    diameter_px = patch.typical_diameter_px
    if severity:
        image = degrade_image(rng, image, diameter_px, severity=severity * (0.6 if has_artifacts else 1))
    elif not has_artifacts and rng.random() < _REAL_IMAGE_DEGRADATION_PROBABILITY:
        blurred_image = blur_gaussian(image, diameter_px * rng.uniform(0.3, 1.2))
        hazy_image = (image + blurred_image * sample_uniform_or_zero(rng, 0.4, 0, 1)) / 1.2
        image = degrade_image(rng, hazy_image.astype(np.float32), diameter_px, severity=rng.uniform(0.2, 0.8))
    selected_artifacts = _sample_artifacts(rng) if has_artifacts else set()
    image = _add_artifacts(rng, image, patch, selected_artifacts)

    scanned_mask = np.ones(image.shape, np.uint8)
    if rng.random() < _SCAN_PADDING_PROBABILITY:
        # A stitched scan is padded with black, which is darker than its background.
        np.rot90(scanned_mask, int(rng.integers(4)))[: rng.integers(PATCH_SIDE_PX // 2)] = 0
        padding_intensity = image.min() - np.float32(sample_uniform_or_zero(rng, 0.85, 0, 1.8) ** 2)
        image = np.where(scanned_mask, image, padding_intensity)
    min_range = sample_uniform_or_zero(rng, 0.8, 0.15, 0.55)
    if _Artifact.BRIGHT_NUCLEI in selected_artifacts:  # They raise the contrast estimate at inference.
        min_range *= sample_log_uniform(rng, 1, 6)
    field_mask = patch.field_mask[_EXAMPLE_WINDOW].copy()
    if rng.random() < _BLOCK_PADDING_PROBABILITY:
        _pad_to_blocks(rng, field_mask, BLOCK_PX)
    visible_mask = field_mask * scanned_mask[_EXAMPLE_WINDOW]
    labels = (patch.labels[_EXAMPLE_WINDOW] * visible_mask).astype(np.int32)
    planes = [
        _normalize_patch(image, min_range) * field_mask,
        patch.foreground_probability[_EXAMPLE_WINDOW] * visible_mask,
        *compute_centroid_vectors(labels),
        patch.diameters_px[labels],
        # Padding is annotated, because it is known to be background.
        patch.annotated_mask[_EXAMPLE_WINDOW] >= visible_mask,
    ]
    return np.stack(planes, dtype=np.float32)


def create_background_example(rng: np.random.Generator) -> FloatArray:
    """Return an example without nuclei, which trains a network not to detect objects in amplified noise."""
    image = simulate_background(rng, (PATCH_SIDE_PX, PATCH_SIDE_PX))
    if rng.random() < 0.1:
        image = artifacts.add_tile_gaps(rng, image)
    example = np.zeros(EXAMPLE_SHAPE, np.float32)
    example[ExamplePlane.IMAGE] = _normalize_patch(image, 0)
    example[ExamplePlane.ANNOTATED] = 1
    if rng.random() < 0.3:
        _pad_to_blocks(rng, example[ExamplePlane.IMAGE], EXAMPLE_SIDE_PX - BLOCK_PX)
    return example


def compute_centroid_vectors(labels: LabelArray) -> FloatArray:
    """Return the target vector of each pixel of `labels`, as an array of shape (2, rows, columns).

    The components are the row and the column. The vector is 0 in the background.
    """
    _, centroid_rows, centroid_columns = measure_centroids(labels)
    return _compute_vectors(labels, centroid_rows, centroid_columns)


@compile_kernel
def _compute_vectors(labels: LabelArray, centroid_rows: Array, centroid_columns: Array) -> FloatArray:
    vectors = np.zeros((2, *labels.shape), np.float32)
    for row, row_labels in enumerate(labels):
        for column, label in enumerate(row_labels):
            if label:
                vectors[0, row, column], vectors[1, row, column] = compute_target_vector(
                    centroid_rows[label] - row, centroid_columns[label] - column
                )
    return vectors


def _sample_artifacts(rng: np.random.Generator) -> set[_Artifact]:
    candidates = list(_ARTIFACT_PROBABILITIES)
    artifact_count = 2 if rng.random() < _SECOND_ARTIFACT_PROBABILITY else 1
    indices = rng.choice(len(candidates), artifact_count, p=list(_ARTIFACT_PROBABILITIES.values()))
    return {candidates[index] for index in indices}


def _add_artifacts(
    rng: np.random.Generator, image: FloatArray, patch: Patch, selected_artifacts: Collection[_Artifact]
) -> FloatArray:
    """Apply `selected_artifacts` in the order in which they arise in a microscope."""
    diameter_px = patch.typical_diameter_px
    if _Artifact.BRIGHT_NUCLEI in selected_artifacts:
        image = artifacts.brighten_nuclei(rng, image, patch.labels)
    if _Artifact.FIBERS in selected_artifacts:
        image = artifacts.add_fibers(rng, image, diameter_px)
    if _Artifact.DEFOCUS in selected_artifacts:
        image = blur_gaussian(image, diameter_px * rng.uniform(0.05, 0.15))
    if _Artifact.SHOT_NOISE in selected_artifacts:
        image = artifacts.add_shot_noise(rng, image, diameter_px)
    if _Artifact.UNMIXING in selected_artifacts:
        image = artifacts.add_unmixing_errors(rng, image, diameter_px)
    if _Artifact.SATURATION in selected_artifacts:
        image = artifacts.saturate_nuclei(rng, image, patch.labels)
    if _Artifact.TILE_GAPS in selected_artifacts:
        image = artifacts.add_tile_gaps(rng, image)
    if _Artifact.HOT_PIXELS in selected_artifacts:
        image = artifacts.add_hot_pixels(rng, image)
    return image


def _pad_to_blocks(rng: np.random.Generator, image: Array, max_padding_px: int) -> None:
    """Set the last rows and columns of `image` to 0, like the padding of an image at inference."""
    image[EXAMPLE_SIDE_PX - rng.integers(max_padding_px) :] = 0
    image[:, EXAMPLE_SIDE_PX - rng.integers(max_padding_px) :] = 0


def _normalize_patch(image: FloatArray, min_range: float) -> FloatArray:
    intensity = subtract_dark_level(image)
    repair_pixels(intensity, BLOCK_PX)
    return normalize_contrast(intensity, *compute_local_range(intensity), min_range)[_EXAMPLE_WINDOW]
