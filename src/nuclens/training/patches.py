"""Geometric augmentation: randomly warped patches of annotated fields, and composites of two patches."""

from dataclasses import dataclass

import cv2
import numpy as np

from nuclens.core.array_types import Array, FloatArray, LabelArray
from nuclens.core.filters import blur_gaussian, downsample_mean
from nuclens.segmentation.network.normalization import BLOCK_PX
from nuclens.simulation.random_fields import sample_uniform_or_zero
from nuclens.training.datasets import TrainingField

EXAMPLE_SIDE_PX = 160
"""The side length of a training example, which contains a nucleus of 70 px with its surroundings."""
MARGIN_PX = BLOCK_PX
"""The margin of a patch around its example, which provides the context for contrast normalization."""
PATCH_SIDE_PX = EXAMPLE_SIDE_PX + 2 * MARGIN_PX

_FOREGROUND_SEARCH_PROBABILITY = 0.8
_MAX_FOREGROUND_RETRIES = 3
_MAX_ANNOTATION_RETRIES = 100
_SEARCH_RADIUS_PX = 32
_MIN_VISIBLE_FRACTION = 0.3


@dataclass(frozen=True)
class Patch:
    """An annotated square of a field. All images have the shape (`PATCH_SIDE_PX`, `PATCH_SIDE_PX`).

    Attributes
    ----------
    image
        The intensity, which is near 1 in nuclei. Outside the field, it is a reflection of the field.
    labels
        The label image, with the label values of the source field.
    foreground_probability
        The fraction of each pixel's area that lies inside a nucleus.
    field_mask
        1 inside the field, and 0 outside.
    annotated_mask
        1 where the field is annotated, and 0 elsewhere.
    diameters_px
        The diameter of each nucleus in the patch, indexed by label.
    typical_diameter_px
        The diameter that determines the spatial scale of simulated blur and noise.
    """

    image: FloatArray
    labels: LabelArray
    foreground_probability: FloatArray
    field_mask: Array
    annotated_mask: Array
    diameters_px: FloatArray
    typical_diameter_px: float


def sample_patch(
    rng: np.random.Generator, field: TrainingField, scale: float, *, reflect_border: bool = False
) -> Patch:
    """Return a patch of `field` with a random position, rotation, reflection and stretch.

    Parameters
    ----------
    rng
        The random number generator.
    field
        The annotated image.
    scale
        The number of patch pixels per field pixel, along each axis.
    reflect_border
        Whether the annotation is extended beyond the field by reflection. Labels then repeat, so their
        centroids are meaningless.
    """
    patch_to_field = _sample_patch_transform(rng, field, scale)
    pyramid_level = int(np.clip(np.floor(np.log2(0.0001 + 1.25 / scale)), 0, len(field.pyramid) - 1))
    patch_to_level = _build_scaling(0.5**pyramid_level) @ patch_to_field
    image = _warp_image(
        field.pyramid[pyramid_level], patch_to_level, PATCH_SIDE_PX, cv2.INTER_CUBIC, reflect_border=True
    )
    patch_to_labels = _build_translation(*-np.array(field.label_offset_px)) @ patch_to_field

    def warp_labels(labels: Array, supersampling: int = 1) -> Array:
        transform = patch_to_labels @ _build_scaling(1 / supersampling)
        side_px = supersampling * PATCH_SIDE_PX
        return _warp_image(labels, transform, side_px, cv2.INTER_NEAREST, reflect_border=reflect_border)

    supersampled_foreground = (warp_labels(field.labels, supersampling=2) > 0).astype(np.float32)
    field_mask = warp_labels(np.ones(field.labels.shape, np.uint8))
    return Patch(
        image=image,
        labels=warp_labels(field.labels),
        foreground_probability=downsample_mean(supersampled_foreground, 2),
        field_mask=field_mask,
        annotated_mask=field_mask if field.annotated_mask is None else warp_labels(field.annotated_mask),
        diameters_px=np.asarray(field.diameters_px * scale, np.float32),
        typical_diameter_px=field.typical_diameter_px * scale,
    )


def join_patches(rng: np.random.Generator, first: Patch, second: Patch) -> Patch:
    """Return a patch that shows `first` on one side of a straight seam, and `second` on the other."""
    opacity = np.zeros(first.image.shape, np.float32)
    np.rot90(opacity, int(rng.integers(4)))[: rng.integers(PATCH_SIDE_PX // 3, 2 * PATCH_SIDE_PX // 3)] = 1
    return _blend_patches(rng, first, second, opacity, opacity > 0)


def paste_nuclei(rng: np.random.Generator, first: Patch, second: Patch) -> Patch:
    """Return `first` with a random subset of the nuclei of `second` pasted over it."""
    is_selected = rng.random(len(second.diameters_px)) < rng.uniform(0.2, 0.8)
    is_selected[0] = False
    pasted_mask = is_selected[second.labels] & (first.field_mask > 0)
    footprint = np.ones((int(rng.choice([1, 3, 5])),) * 2, np.uint8)
    dilated_mask = np.asarray(cv2.dilate(pasted_mask.astype(np.float32), footprint), np.float32)
    return _blend_patches(rng, first, second, blur_gaussian(dilated_mask, rng.uniform(0.6, 1.5)), pasted_mask)


def _blend_patches(
    rng: np.random.Generator, first: Patch, second: Patch, opacity: FloatArray, second_mask: Array
) -> Patch:
    """Blend the images by the `opacity` of `second`, and take its annotation within `second_mask`."""
    label_count = len(first.diameters_px)
    areas = np.bincount(first.labels.ravel(), minlength=label_count)
    visible_areas = np.bincount(first.labels[opacity < 0.5], minlength=label_count)
    first_mask = (visible_areas >= _MIN_VISIBLE_FRACTION * areas)[first.labels] & (opacity < 0.5)
    second_labels = (second.labels.astype(np.int32) + label_count) * (second.labels > 0)
    gain = np.float32(np.exp(rng.normal(-0.1, 0.3)))
    return Patch(
        image=first.image + opacity * (gain * second.image - first.image),
        labels=np.where(second_mask, second_labels, first.labels * first_mask),
        foreground_probability=np.where(
            second_mask, second.foreground_probability, first.foreground_probability * first_mask
        ),
        field_mask=np.where(second_mask, second.field_mask, first.field_mask),
        annotated_mask=np.where(second_mask, second.annotated_mask, first.annotated_mask),
        diameters_px=np.concatenate([first.diameters_px, second.diameters_px]),
        typical_diameter_px=min(first.typical_diameter_px, second.typical_diameter_px),
    )


def _sample_patch_transform(rng: np.random.Generator, field: TrainingField, scale: float) -> Array:
    """Return a random 3 x 3 matrix that maps (x, y, 1) in the patch to (x, y, 1) in the field."""
    stretch_factor = np.exp(rng.normal(0, 0.1))
    angle_rad = rng.integers(4) * np.pi / 2 + sample_uniform_or_zero(rng, 0.7, 0, np.pi / 2)
    reflection_sign = rng.choice([-1, 1])
    axis_scaling = np.diag([reflection_sign * stretch_factor / scale, 1 / stretch_factor / scale, 1])
    linear_transform = _build_rotation(angle_rad) @ axis_scaling
    field_shape = np.array(field.labels.shape)
    margin_px = np.minimum(0.5 * EXAMPLE_SIDE_PX / scale, field_shape / 2)
    center = np.clip(_sample_center(rng, field, scale), margin_px, field_shape - margin_px)
    patch_center_px = (PATCH_SIDE_PX - 1) / 2
    return np.asarray(
        _build_translation(*center - 0.5)
        @ linear_transform
        @ _build_translation(-patch_center_px, -patch_center_px)
    )


def _sample_center(rng: np.random.Generator, field: TrainingField, scale: float) -> Array:
    """Return a random (row, column) in `field`, preferably near annotated pixels or nuclei.

    Unannotated pixels contribute nothing to the loss, and uniformly sampled patches of a sparse field would
    contain mostly background.
    """
    field_shape = np.array(field.labels.shape)
    center = rng.uniform(0, field_shape)
    if field.annotated_mask is not None:
        preferred_mask = field.annotated_mask
        max_retries = _MAX_ANNOTATION_RETRIES
    else:
        preferred_mask = field.labels
        max_retries = _MAX_FOREGROUND_RETRIES if rng.random() < _FOREGROUND_SEARCH_PROBABILITY else 0
    radius_px = _SEARCH_RADIUS_PX / scale
    for _ in range(max_retries):
        window = tuple(
            slice(max(int(coordinate - radius_px), 0), int(coordinate + radius_px)) for coordinate in center
        )
        if preferred_mask[window].any():
            break
        center = rng.uniform(0, field_shape)
    return np.asarray(center)


def _build_rotation(angle_rad: float) -> Array:
    cosine = np.cos(angle_rad)
    sine = np.sin(angle_rad)
    return np.array([[cosine, -sine, 0], [sine, cosine, 0], [0, 0, 1]])


def _build_translation(row_offset_px: float, column_offset_px: float) -> Array:
    return np.array([[1, 0, column_offset_px], [0, 1, row_offset_px], [0, 0, 1]])


def _build_scaling(factor: float) -> Array:
    """Return the matrix that scales about the image corner, which is at (-0.5, -0.5) in pixel coordinates."""
    return np.asarray(
        _build_translation(-0.5, -0.5) @ np.diag([factor, factor, 1]) @ _build_translation(0.5, 0.5)
    )


def _warp_image(
    image: Array, output_to_input: Array, side_px: int, interpolation: int, *, reflect_border: bool
) -> Array:
    flags = interpolation | cv2.WARP_INVERSE_MAP
    border_mode = cv2.BORDER_REFLECT if reflect_border else cv2.BORDER_CONSTANT
    return cv2.warpAffine(image, output_to_input[:2], (side_px, side_px), flags=flags, borderMode=border_mode)
