"""The classical algorithms. Length settings are in nuclear diameters, so they are scale-invariant.

The defaults were chosen on training and validation images.
"""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import ClassVar, Literal

import cv2
import numpy as np

from nuclens.core.array_types import Array, FloatArray, LabelArray
from nuclens.core.filters import blur_gaussian, compute_distance_transform
from nuclens.core.label_operations import clean_labels
from nuclens.segmentation.classical.fragment_merge import (
    LOG_AREA,
    SOLIDITY,
    ShapeModel,
    measure_shape_features,
    merge_fragments,
)
from nuclens.segmentation.classical.operations import (
    DISTANCE_STEP_PX,
    ThresholdMethod,
    fill_holes,
    filter_by_diameter,
    remove_background,
    split_by_shape,
)
from nuclens.segmentation.classical.watershed import find_peaks, quantize_heights, run_watershed

_LEVELS_PER_THRESHOLD = 256
"""The number of watershed quantization levels between intensity 0 and the threshold."""
_MIN_FRAGMENT_SOLIDITY = 0.85
_SCHARR_GAIN = 32


@dataclass(frozen=True)
class ClassicalAlgorithm:
    """The base class of algorithms that segment with one global threshold for each image.

    The field names of this class and its subclasses are a public format: each is a setting of `--method` and
    a key of the stored segmenter identity. Renaming or adding a field invalidates cached results.

    Attributes
    ----------
    threshold
        The method that computes the threshold from samples of the preprocessed image.
    correction
        The multiplier of the threshold, which is measured from the dark level.
    blur
        The sigma of the Gaussian filter.
    smallest, largest
        The minimum and maximum equivalent diameter of an accepted object, in nuclear diameters.
    PARAMETER_GRID
        The candidate values of each setting, for a grid search.
    """

    threshold: ThresholdMethod = "li"
    correction: float = 1.0
    blur: float = 0.03
    smallest: float = 0.35
    largest: float = 4.0

    PARAMETER_GRID: ClassVar[dict[str, list[float | str]]]

    def preprocess_image(self, image: FloatArray, diameter_px: float) -> FloatArray:
        """Return the filtered image to which the threshold applies."""
        return blur_gaussian(image, self.blur * diameter_px)

    def fit_to_samples(
        self, samples: Iterable[FloatArray], threshold: float, diameter_px: float
    ) -> ClassicalAlgorithm:
        """Return the algorithm with any further image-wide parameters fitted to preprocessed `samples`."""
        return self

    def segment_image(self, image: FloatArray, threshold: float, diameter_px: float) -> LabelArray:
        """Return the label image of the objects within the accepted size range.

        Parameters
        ----------
        image
            A 2D float32 image from which the dark level was subtracted.
        threshold
            The positive intensity threshold, including `correction`.
        diameter_px
            The typical nuclear diameter.
        """
        labels = self._label_objects(image, threshold, diameter_px)
        return filter_by_diameter(labels, self.smallest * diameter_px, self.largest * diameter_px)

    def _label_objects(self, image: FloatArray, threshold: float, diameter_px: float) -> LabelArray:
        """Return the label image before the size filter. Subclasses must override this method."""
        raise NotImplementedError


@dataclass(frozen=True)
class FijiLike(ClassicalAlgorithm):
    """Applies a Gaussian filter, a threshold and a watershed on the distance transform.

    Attributes
    ----------
    tolerance
        The minimum prominence of a maximum of the distance transform that seeds an object.
    """

    tolerance: float = 0.015

    PARAMETER_GRID: ClassVar = {
        "correction": [0.6, 0.8, 1.0, 1.3, 1.7],
        "blur": [0.03, 0.06, 0.1],
        "tolerance": [0.004, 0.015, 0.04],
    }

    def _label_objects(self, image: FloatArray, threshold: float, diameter_px: float) -> LabelArray:
        mask = (self.preprocess_image(image, diameter_px) > threshold).view(np.uint8)
        return split_by_shape(mask, self.tolerance * diameter_px)


@dataclass(frozen=True)
class CellProfilerLike(ClassicalAlgorithm):
    """Applies a threshold, and then a watershed that is seeded at local maxima.

    Attributes
    ----------
    declump
        Whether the watershed uses the smoothed intensity or the distance transform.
    spacing
        The minimum expected diameter, which determines the smoothing and the distance between seeds.
    """

    declump: Literal["intensity", "shape"] = "shape"
    correction: float = 1.1
    spacing: float = 0.45

    PARAMETER_GRID: ClassVar = {
        "correction": [0.6, 0.85, 1.1, 1.4, 1.8],
        "declump": ["intensity", "shape"],
        "spacing": [0.3, 0.45, 0.6, 0.8],
    }

    def _label_objects(self, image: FloatArray, threshold: float, diameter_px: float) -> LabelArray:
        smoothed_image = self.preprocess_image(image, diameter_px)
        spacing_px = self.spacing * diameter_px
        mask = _compute_foreground_mask(smoothed_image, threshold, diameter_px)
        if self.declump == "shape":
            distances = compute_distance_transform(mask)
            seed_heights = blur_gaussian(distances, 1)
            height_levels = quantize_heights(distances, DISTANCE_STEP_PX)
        else:
            seed_heights = blur_gaussian(image, spacing_px / 3.5)
            height_levels = quantize_heights(smoothed_image, threshold / _LEVELS_PER_THRESHOLD)
        return run_watershed(height_levels, _find_seeds(seed_heights, mask, spacing_px / 1.5), mask)


def _find_seeds(heights: FloatArray, mask: Array, radius_px: float) -> LabelArray:
    """Label the pixels that are maximal within `radius_px`. A large radius uses a subsampled grid."""
    stride = max(int(radius_px / 4), 1)
    coarse_heights = heights[::stride, ::stride]
    coarse_mask = mask[::stride, ::stride]
    coarse_radius = radius_px / stride
    offsets = np.arange(-int(coarse_radius), int(coarse_radius) + 1)
    footprint = (np.hypot(offsets, offsets[:, None]) <= coarse_radius).view(np.uint8)
    is_maximum = (coarse_heights >= cv2.dilate(coarse_heights * coarse_mask, footprint)) & coarse_mask
    seeds = np.zeros(mask.shape, np.int32)
    seeds[::stride, ::stride] = cv2.connectedComponents(is_maximum.astype(np.uint8))[1]
    return seeds


@dataclass(frozen=True)
class QuPathLike(ClassicalAlgorithm):
    """Subtracts the background, selects bright Laplacian-of-Gaussian blobs, and splits them by shape.

    Attributes
    ----------
    background
        The radius of the opening that estimates the background.
    tolerance
        The minimum prominence of a maximum of the distance transform that seeds an object.
    """

    blur: float = 0.18
    correction: float = 0.5
    background: float = 1.5
    tolerance: float = 0.035

    PARAMETER_GRID: ClassVar = {
        "correction": [0.3, 0.5, 0.8, 1.2],
        "blur": [0.1, 0.14, 0.18, 0.25],
        "tolerance": [0.01, 0.035],
    }

    def preprocess_image(self, image: FloatArray, diameter_px: float) -> FloatArray:
        """Return `image` after background subtraction."""
        return remove_background(image, self.background * diameter_px, diameter_px)

    def _label_objects(self, image: FloatArray, threshold: float, diameter_px: float) -> LabelArray:
        preprocessed_image = self.preprocess_image(image, diameter_px)
        sigma_px = self.blur * diameter_px
        blob_response = np.asarray(
            cv2.Laplacian(blur_gaussian(preprocessed_image, sigma_px), cv2.CV_32F, scale=-(sigma_px**2)),
            np.float32,
        )
        height_levels = quantize_heights(blob_response, threshold / 1024)
        blob_mask = blob_response > 0
        basins = run_watershed(height_levels, find_peaks(height_levels, blob_mask, 0), blob_mask)
        is_bright = np.bincount(basins.ravel(), preprocessed_image.ravel()) > threshold * np.bincount(
            basins.ravel()
        )
        is_bright[0] = False
        mask = fill_holes(is_bright.view(np.uint8)[basins], (0.8 * diameter_px) ** 2)
        return split_by_shape(mask, self.tolerance * diameter_px)


@dataclass(frozen=True)
class Multistage(ClassicalAlgorithm):
    """Oversegments the foreground, and merges the fragments according to a model of nuclear shape.

    The method follows Nandy et al. 2012 and Lin et al. 2007, but is not a reproduction. Only the instance
    that `fit_to_samples` returns can segment an image.

    Attributes
    ----------
    background
        The radius of the opening that estimates the background.
    smoothing
        The Gaussian sigma that is applied before the watershed seeds are detected.
    """

    correction: float = 0.9
    background: float = 1.5
    smoothing: float = 0.16

    PARAMETER_GRID: ClassVar = {
        "correction": [0.5, 0.7, 0.9, 1.2, 1.6],
        "smoothing": [0.1, 0.16, 0.24],
        "blur": [0.03, 0.08],
    }

    def preprocess_image(self, image: FloatArray, diameter_px: float) -> FloatArray:
        """Return `image` after Gaussian smoothing and background subtraction."""
        smoothed = super().preprocess_image(image, diameter_px)
        return remove_background(smoothed, self.background * diameter_px, diameter_px)

    def fit_to_samples(
        self, samples: Iterable[FloatArray], threshold: float, diameter_px: float
    ) -> ClassicalAlgorithm:
        """Return the algorithm with a shape model fitted to the connected components of `samples`."""
        masks = (_compute_foreground_mask(sample, threshold, diameter_px) for sample in samples)
        label_images = [np.asarray(cv2.connectedComponents(mask)[1], np.int32) for mask in masks]
        return _FittedMultistage(**asdict(self), model=ShapeModel.fit_to_objects(label_images, diameter_px))


@dataclass(frozen=True, kw_only=True)
class _FittedMultistage(Multistage):
    model: ShapeModel

    def _label_objects(self, image: FloatArray, threshold: float, diameter_px: float) -> LabelArray:
        preprocessed_image = self.preprocess_image(image, diameter_px)
        mask = _compute_foreground_mask(preprocessed_image, threshold, diameter_px)
        smoothed_image = blur_gaussian(preprocessed_image, self.smoothing * diameter_px)
        height_levels = quantize_heights(smoothed_image, threshold / _LEVELS_PER_THRESHOLD)
        fragments = run_watershed(height_levels, find_peaks(height_levels, mask, 2), mask)

        # Large or concave fragments may contain several nuclei, so a second watershed splits them by shape.
        features = measure_shape_features(fragments)
        is_large = features[:, LOG_AREA] > self.model.means[LOG_AREA] + self.model.deviations[LOG_AREA]
        needs_split = is_large | (features[:, SOLIDITY] < _MIN_FRAGMENT_SOLIDITY)
        needs_split[0] = False
        split_mask = needs_split.view(np.uint8)[fragments]
        # The intensity gradient attenuates the distance transform, so that watershed lines follow edges.
        gradient_x = cv2.Scharr(smoothed_image, cv2.CV_32F, 1, 0)
        gradient_y = cv2.Scharr(smoothed_image, cv2.CV_32F, 0, 1)
        gradient = cv2.magnitude(gradient_x, gradient_y) / _SCHARR_GAIN
        attenuation = np.exp(-gradient * diameter_px / 4 / np.maximum(smoothed_image, threshold))
        height_levels = quantize_heights(compute_distance_transform(mask) * attenuation, DISTANCE_STEP_PX)
        seeds = find_peaks(height_levels, split_mask, round(0.03 * diameter_px / DISTANCE_STEP_PX))
        basins = run_watershed(height_levels, seeds, split_mask)

        # Each distinct pair of a fragment and a basin becomes a new fragment.
        fragments = clean_labels(fragments + basins.astype(np.int64) * len(features), 1.0)
        return merge_fragments(fragments, self.model)


def _compute_foreground_mask(image: FloatArray, threshold: float, diameter_px: float) -> Array:
    # Holes of nuclear size or larger are gaps between nuclei, and must remain background.
    return fill_holes((image > threshold).view(np.uint8), (0.5 * diameter_px) ** 2)


CLASSICAL_ALGORITHMS: dict[str, type[ClassicalAlgorithm]] = {
    "fiji-like": FijiLike,
    "cellprofiler-like": CellProfilerLike,
    "qupath-like": QuPathLike,
    "multistage": Multistage,
}
