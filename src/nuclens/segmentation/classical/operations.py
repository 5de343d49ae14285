"""Image operations that several classical algorithms use. Masks are 2D uint8 arrays of 0 and 1."""

from typing import Literal

import cv2
import numpy as np

from nuclens.core.array_types import Array, FloatArray, LabelArray
from nuclens.core.filters import compute_distance_transform, downsample_mean
from nuclens.core.label_operations import filter_labels, measure_centroids
from nuclens.segmentation.classical.reconstruction import reconstruct_by_dilation
from nuclens.segmentation.classical.watershed import find_peaks, quantize_heights, run_watershed

ThresholdMethod = Literal["otsu", "isodata", "li"]
DISTANCE_STEP_PX = 1 / 16
"""The quantization step of a distance transform for the watershed."""
_DISCRETIZATION_ERROR_PX = 0.35
"""The prominence of the spurious maxima that rasterization produces in a distance transform."""


def compute_threshold(values: Array, method: ThresholdMethod) -> float:
    """Return scikit-image's threshold for the 1D array `values`, or `values[0]` if it is constant."""
    from skimage import filters  # This import is slow, and the default method does not need it.

    if not np.ptp(values):
        return float(values[0])
    return float(getattr(filters, f"threshold_{method}")(values))


def fill_holes(mask: Array, max_area_px: float) -> Array:
    """Return `mask` with its 4-connected holes of up to `max_area_px` pixels filled."""
    # The padding joins all background at the image border into one component, which is not a hole.
    _, components, component_statistics, _ = cv2.connectedComponentsWithStats(
        np.pad(1 - mask, 1, constant_values=1), connectivity=4
    )
    is_foreground = component_statistics[:, cv2.CC_STAT_AREA] <= max_area_px
    is_foreground[0] = True
    is_foreground[components[0, 0]] = False
    return np.asarray(is_foreground.view(np.uint8)[np.asarray(components, np.int32)[1:-1, 1:-1]])


def split_by_shape(mask: Array, tolerance_px: float) -> LabelArray:
    """Label `mask` by a watershed on its distance transform.

    A component is split at a constriction whose radius is smaller than that of both sides by more than
    `tolerance_px` plus the discretization error.
    """
    levels = quantize_heights(compute_distance_transform(mask), DISTANCE_STEP_PX)
    prominence = round((tolerance_px + _DISCRETIZATION_ERROR_PX) / DISTANCE_STEP_PX)
    return run_watershed(levels, find_peaks(levels, mask, prominence), mask)


def filter_by_diameter(labels: LabelArray, min_diameter_px: float, max_diameter_px: float) -> LabelArray:
    """Remove the objects whose equivalent diameter is outside the range, in place, and return `labels`."""
    areas, _, _ = measure_centroids(labels)
    diameters_px = np.sqrt(4 / np.pi * areas)
    filter_labels(labels, (diameters_px >= min_diameter_px) & (diameters_px <= max_diameter_px))
    return labels


def remove_background(image: FloatArray, radius_px: float, diameter_px: float) -> FloatArray:
    """Subtract from `image` its opening by reconstruction with a disk of `radius_px`.

    The opening is smooth, so it is computed at a resolution where nuclei of `diameter_px` are 5 px wide.
    """
    downsampling_factor = max(round(diameter_px / 5), 1)
    downsampled_image = downsample_mean(image, downsampling_factor)
    footprint_px = 2 * round(radius_px / downsampling_factor) + 1
    eroded_image = cv2.erode(
        downsampled_image, cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (footprint_px, footprint_px))
    )
    opened_image = reconstruct_by_dilation(np.asarray(eroded_image, np.float32), downsampled_image)
    background = cv2.resize(opened_image, None, fx=downsampling_factor, fy=downsampling_factor)
    return np.asarray(image - background[: image.shape[0], : image.shape[1]], np.float32)
