"""Decoding of label, binary, color-coded and alpha-channel masks to label images."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from nuclens.core.array_types import Array, LabelArray
from nuclens.core.errors import InputError
from nuclens.core.filters import get_border_pixels
from nuclens.masks.mask import Mask, MaskEncoding

ENCODING_DESCRIPTIONS = {
    MaskEncoding.LABELS: "a label image",
    MaskEncoding.BINARY: "a binary image, divided into connected pieces",
    MaskEncoding.INVERTED_BINARY: "a binary image with its objects at the lower value, as connected pieces",
    MaskEncoding.REPEATED_VALUES: "values that recur, with an object for each patch of one value",
    MaskEncoding.COLOR_CODED: "a colour-coded picture, with an object for each patch of one colour",
    MaskEncoding.ALPHA: "the painted area, divided into connected pieces",
}
"""The text of `Mask.source` for each raster encoding. It is written to output files and must be stable."""


class _ObjectPixels(NamedTuple):
    """The foreground pixels of a label image. Coordinates have shape (2, n), with rows first."""

    label_values: Array
    object_indices: Array
    coordinates: Array
    centroids: Array


def decode_mask_pixels(path: Path, pixels: Array) -> Mask:
    """Infer the encoding of a mask and convert it to labels.

    Parameters
    ----------
    path
        The file to name in error messages.
    pixels
        An array of shape (height, width) or (height, width, color samples).

    Raises
    ------
    InputError
        If `pixels` contain intensities, object boundaries, several masks or invalid label values.
    """
    mask = _decode_grayscale(path, pixels) if pixels.ndim == 2 else _decode_color(path, pixels)
    is_plain_label_image = mask.encoding is MaskEncoding.LABELS and not mask.background_value
    if not is_plain_label_image and _has_hollow_objects(mask.value):
        raise InputError(
            f"{path}: the mask contains outlines or a boundary class. Export only filled objects."
        )
    return mask


def check_label_values(path: Path, pixels: Array) -> None:
    """Raise `InputError` unless all `pixels` are integers in the uint32 range."""
    kind = pixels.dtype.kind
    is_integral = kind in "bui" or (kind == "f" and (pixels == np.floor(pixels)).all())
    if not is_integral or pixels.min() < 0 or pixels.max() >= 1 << 32:
        raise InputError(f"{path}: labels must be integers from 0 to 2³² - 1. Save a label image.")


def _create_mask(labels: LabelArray, encoding: MaskEncoding) -> Mask:
    return Mask(labels, ENCODING_DESCRIPTIONS[encoding], encoding)


def _decode_color(path: Path, pixels: Array) -> Mask:
    sample_count = pixels.shape[2]
    if sample_count > 4 or pixels.dtype.kind != "u" or pixels.itemsize > 2:
        raise InputError(f"{path}: the file contains several masks or planes. Save only the 2D nuclear mask.")
    colors = pixels[..., : 1 if sample_count < 3 else 3]
    has_alpha = sample_count % 2 == 0
    if has_alpha and np.ptp(alpha := pixels[..., -1]):
        is_opaque = alpha > alpha.max() // 2
        # A soft-edged brush also varies the color, so the color does not identify objects.
        if len(np.unique(alpha)) > 2:
            return _create_mask(_label_foreground(is_opaque), MaskEncoding.ALPHA)
        return _decode_color_codes(path, np.where(is_opaque, _pack_colors(colors), 0))
    if (colors == colors[..., :1]).all():
        return _decode_grayscale(path, colors[..., 0])

    color_codes = _pack_colors(colors)
    unique_codes, pixel_counts = np.unique(color_codes, return_counts=True)
    # The background is black or white if either is frequent, and otherwise the most frequent color.
    black_and_white = _pack_colors(np.array([[0] * 3, [np.iinfo(pixels.dtype).max] * 3]))
    is_preferred = np.isin(unique_codes, black_and_white) & (pixel_counts > 0.1 * pixel_counts.max())
    background_code = unique_codes[np.lexsort((pixel_counts, is_preferred))[-1]]
    return _decode_color_codes(path, np.where(color_codes == background_code, 0, color_codes))


def _pack_colors(colors: Array) -> Array:
    """Pack the 16-bit samples on the last axis into one positive integer, leaving 0 for the background."""
    return np.asarray(colors.astype(np.int64) @ (1 << 16 * np.arange(colors.shape[-1])) + 1)


def _decode_color_codes(path: Path, color_codes: Array) -> Mask:
    labels = _label_constant_regions(color_codes)
    areas = np.bincount(labels.ravel())[1:]
    if len(areas) > 20 and np.median(areas) <= 2:
        raise InputError(
            f"{path}: the colors are interpolated, as in a photograph or a resized image. "
            "Export a label image."
        )
    return _create_mask(labels, MaskEncoding.COLOR_CODED)


def _decode_grayscale(path: Path, pixels: Array) -> Mask:
    check_label_values(path, pixels)
    min_value = pixels.min()
    max_value = pixels.max()
    if min_value == 0 and max_value and ((pixels == 0) | (pixels == max_value)).all():
        return _decode_binary(pixels != 0)

    labels = pixels.astype(np.uint32)
    if min_value:
        border_values, border_pixel_counts = np.unique(get_border_pixels(labels), return_counts=True)
        has_border_background = (
            border_pixel_counts.max() > 0.5 * border_pixel_counts.sum()
            and not np.isin(labels, border_values).all()
        )
        if has_border_background or min_value == max_value == 255:
            background_value = border_values[border_pixel_counts.argmax()]
            mask = _decode_grayscale(path, np.where(labels == background_value, 0, labels))
            source = f"{mask.source}, with {background_value} as its background"
            return replace(mask, source=source, background_value=int(background_value))

    # In an intensity image, most pixels differ from their neighbor and every value occurs many times.
    sampled_rows = labels[:: max(len(labels) // 256, 1)]
    is_transition = (sampled_rows[:, 1:] != sampled_rows[:, :-1]) & (sampled_rows[:, 1:] != 0)
    max_transitions = max(0.45 * np.count_nonzero(sampled_rows), 3 * len(np.unique(sampled_rows)), 100)
    if np.count_nonzero(is_transition) > max_transitions:
        raise _create_intensity_image_error(path)

    # 8-bit values may be palette indices or classes, which do not identify objects uniquely.
    if max_value < 256:
        value_count = np.count_nonzero(np.bincount(labels.ravel())[1:])
        region_labels = _label_constant_regions(labels)
        areas = np.bincount(region_labels.ravel())[1:]
        if len(areas) > 10 * value_count and np.median(areas) <= 3:
            raise _create_intensity_image_error(path)
        if np.count_nonzero(areas >= 10) >= max(1.5 * value_count, value_count + 2):
            if value_count == 2 and min_value:
                return _decode_binary(labels == max_value)
            return _create_mask(region_labels, MaskEncoding.REPEATED_VALUES)
    return _create_mask(labels, MaskEncoding.LABELS)


def _create_intensity_image_error(path: Path) -> InputError:
    return InputError(f"{path}: the file looks like an intensity image, not a mask. Check the path.")


def _decode_binary(foreground: Array) -> Mask:
    """Label `foreground`, or its complement if one component spans the image and encloses the objects."""
    labels = _label_foreground(foreground)
    areas = np.bincount(labels.ravel())[1:]
    largest_component = labels == areas.argmax() + 1
    spans_image = min(largest_component.any(axis=0).mean(), largest_component.any(axis=1).mean()) > 0.95
    if spans_image and areas.max() > 0.6 * areas.sum():
        inverted_labels = _label_foreground(~foreground)
        touches_border = np.isin(inverted_labels, get_border_pixels(inverted_labels))
        enclosed_labels = np.where(touches_border, 0, inverted_labels)
        has_sparse_objects = (
            get_border_pixels(largest_component).mean() > 0.6
            and enclosed_labels.any()
            and largest_component.mean() > 0.65
        )
        has_dense_objects = (
            np.count_nonzero(enclosed_labels) > 0.25 * np.count_nonzero(inverted_labels)
            and _measure_ellipse_fill(enclosed_labels) > 0.9
        )
        if has_sparse_objects or has_dense_objects:
            return _create_mask(inverted_labels, MaskEncoding.INVERTED_BINARY)
    return _create_mask(labels, MaskEncoding.BINARY)


def _list_object_pixels(labels: LabelArray) -> _ObjectPixels:
    coordinates = np.nonzero(labels)
    label_values, object_indices = np.unique(labels[coordinates], return_inverse=True)
    areas = np.bincount(object_indices)
    centroids = np.array([np.bincount(object_indices, positions) / areas for positions in coordinates])
    return _ObjectPixels(label_values, object_indices, np.array(coordinates), centroids)


def _has_hollow_objects(labels: LabelArray) -> bool:
    """Return whether at least 3 objects, and at least 40% of all objects, exclude their own centroid."""
    objects = _list_object_pixels(labels)
    is_hollow = labels[tuple(objects.centroids.round().astype(int))] != objects.label_values
    return bool(is_hollow.sum() >= max(3, 0.4 * len(is_hollow)))


def _measure_ellipse_fill(labels: LabelArray) -> float:
    """Return the area-weighted mean ratio of object area to the area of the second-moment ellipse.

    The ratio is close to 1 for nuclei, and lower for the gaps between nuclei.
    """
    objects = _list_object_pixels(labels)
    areas = np.bincount(objects.object_indices)
    y, x = objects.coordinates - objects.centroids[:, objects.object_indices]
    # The term 1 / 12 is the variance of a uniform distribution over one pixel.
    variance_y, variance_x, covariance = (
        np.bincount(objects.object_indices, product) / areas
        for product in (y * y + 1 / 12, x * x + 1 / 12, x * y)
    )
    ellipse_areas = 4 * np.pi * np.sqrt(variance_y * variance_x - covariance * covariance)
    return float(np.average(areas / ellipse_areas, weights=areas))


def _label_constant_regions(pixels: Array) -> LabelArray:
    from skimage.measure import label

    return np.asarray(label(pixels, connectivity=2), np.uint32)  # type: ignore[no-untyped-call]


def _label_foreground(foreground: Array) -> LabelArray:
    _, labels = cv2.connectedComponents(foreground.astype(np.uint8), connectivity=8)
    return labels.astype(np.uint32)
