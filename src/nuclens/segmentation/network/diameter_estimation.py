"""Estimation of an image's nuclear diameter and contrast, by running the size network on patch pyramids."""

from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

from nuclens.core.array_types import Array, FloatArray, Plane, ResolvedValue, Window
from nuclens.core.filters import blur_gaussian, downsample_mean, get_border_pixels
from nuclens.core.parallel import map_in_threads
from nuclens.core.windows import sort_quasirandomly, split_into_windows
from nuclens.segmentation.network.model_format import SIZE_BINS_LOG2, SIZE_CELL_PX
from nuclens.segmentation.network.normalization import BLOCK_PX, compute_local_range, normalize_contrast
from nuclens.segmentation.network.pixel_repair import repair_pixels
from nuclens.segmentation.network.runtime import Network
from nuclens.segmentation.network.scale import subtract_dark_level

_PATCH_PX = 1024
_LEVEL_COUNT = 4
_MIN_NUCLEUS_COUNT = 300
_MIN_POPULATED_PATCH_COUNT = 16
_TRUNCATED_SIZE_WEIGHT = 0.02
_BINS_PER_LEVEL = 2
_DIAMETERS_LOG2 = SIZE_BINS_LOG2[0] + 0.5 * np.arange(
    len(SIZE_BINS_LOG2) + _BINS_PER_LEVEL * (_LEVEL_COUNT - 1)
)
"""The diameter bins of all pyramid levels combined, as log2 of image pixels."""
_BIN_WEIGHTS = np.array([0.3, 0.7, 1, 1, 1, 0.7, 0.3])
"""The weights for combining overlapping bins of several pyramid levels. Central bins have more weight."""
_DIAMETER_PRIOR = 2 ** (-0.4 * _DIAMETERS_LOG2) * np.interp(_DIAMETERS_LOG2, [7.5, 8, 8.5], [1, 0.4, 0.1])
_MAX_RELATIVE_SIGNAL = 4
"""A cell is weighted by its squared signal, up to this multiple of the median, which limits bright debris."""
_MAX_CONTRAST_TO_SIGNAL_RATIO = 3
"""The ratio is about 1.8 in most images. Scattered bright nuclei would raise it without this limit."""
_TYPICAL_DIAMETER_UM = 8.0
_OUTLIER_RATIOS = (2, 2.8, 6, 8.5)
"""The ratios to the typical diameter between which the weight of an outlier rises, is 1, and falls."""
_DEFAULT_OUTLIER_RATIO = 2.8


class Photometry(NamedTuple):
    """The medians over an image's nuclei, in the image's intensity units. All are 0 without nuclei.

    Attributes
    ----------
    contrast
        The local intensity range, from the background to the brightest parts of the nuclei.
    signal
        The mean intensity above the local background.
    noise
        The standard deviation of the pixel noise.
    """

    contrast: float = 0
    signal: float = 0
    noise: float = 0


@dataclass(frozen=True)
class DiameterEstimate:
    """The typical size and intensity of an image's nuclei.

    Attributes
    ----------
    diameter_px
        The typical diameter in pixels, or None if no nucleus was detected.
    photometry
        The intensity of the nuclei of that diameter.
    windows_with_nuclei
        The sampled patches in which nuclei were detected.
    bin_areas
        The area in pixels that the sampled nuclei of each diameter cover.
    """

    diameter_px: float | None
    photometry: Photometry
    windows_with_nuclei: list[Window]
    bin_areas: Array

    def find_outlying_diameters(self, typical_px: float) -> tuple[float, float]:
        """Return the diameters of the nuclei that are much smaller and much larger than `typical_px`.

        If the sample contains few such nuclei, a result approaches `_DEFAULT_OUTLIER_RATIO`.
        """

        def find_diameter(sign: int) -> float:
            ratios_log2 = sign * (_DIAMETERS_LOG2 - np.log2(typical_px))
            areas = self.bin_areas * np.interp(ratios_log2, np.log2(_OUTLIER_RATIOS), [0, 1, 1, 0])
            default_log2 = np.log2(_DEFAULT_OUTLIER_RATIO)
            mean_log2 = np.average([*ratios_log2, default_log2], weights=[*areas, typical_px**2])
            return float(typical_px * 2 ** (sign * mean_log2))

        return find_diameter(-1), find_diameter(1)


def estimate_diameter(
    network: Network, plane: Plane, pixel_size_um: float | None, worker_count: int
) -> DiameterEstimate:
    """Estimate the nuclear diameter and contrast of `plane` from a sample of patches.

    Patches are sampled in quasirandom order, so that they are spread over the image. Sampling stops once
    `_MIN_POPULATED_PATCH_COUNT` patches contain nuclei, and these total `_MIN_NUCLEUS_COUNT`.

    Parameters
    ----------
    network
        The size network.
    plane
        The nuclear channel, of shape (rows, columns).
    pixel_size_um
        The pixel size in micrometers, or None if unknown. It only breaks ties between diameters.
    worker_count
        The maximum number of threads. It does not affect the result.
    """
    patches = sort_quasirandomly(split_into_windows(plane.shape, _PATCH_PX, BLOCK_PX))
    predictions: list[tuple[Array, Array]] = []
    estimate = DiameterEstimate(None, Photometry(), [], np.zeros_like(_DIAMETERS_LOG2))
    while len(predictions) < len(patches):
        batch_size = max(_MIN_POPULATED_PATCH_COUNT, len(predictions) // 2)
        batch = patches[len(predictions) : len(predictions) + batch_size]
        predictions += map_in_threads(
            lambda window: _predict_size_distribution(network, plane[window]),
            batch,
            min(worker_count, len(batch)),
        )
        windows_with_nuclei = [
            patch for patch, (areas, _) in zip(patches, predictions, strict=False) if len(areas)
        ]
        if windows_with_nuclei:
            areas, photometries = (np.concatenate(arrays) for arrays in zip(*predictions, strict=True))
            diameter_px, photometry, nucleus_count = _find_dominant_size(areas, photometries, pixel_size_um)
            estimate = DiameterEstimate(diameter_px, photometry, windows_with_nuclei, areas.sum(0))
            if nucleus_count >= _MIN_NUCLEUS_COUNT and len(windows_with_nuclei) >= _MIN_POPULATED_PATCH_COUNT:
                break
    return estimate


def resolve_diameter(
    user_diameter_px: float | None, estimate: DiameterEstimate | None
) -> ResolvedValue[float | None]:
    """Return `user_diameter_px` or, if it is None, the estimate rounded to 0.1 px, with its source."""
    if user_diameter_px is not None:
        return ResolvedValue(user_diameter_px, "given")
    if estimate is None or estimate.diameter_px is None:
        return ResolvedValue(None, "nothing in the image showed a size")
    return ResolvedValue(round(estimate.diameter_px, 1), "estimated from the image")


def _predict_size_distribution(network: Network, pixels: Array) -> tuple[Array, Array]:
    """Return the area in each diameter bin, and the `Photometry`, for the foreground cells of all levels.

    The shapes are (cells, len(_DIAMETERS_LOG2)) and (cells, 3).
    """
    intensity = subtract_dark_level(pixels)
    if not intensity.any():  # Most patches of a sparsely scanned slide are constant.
        return np.empty((0, len(_DIAMETERS_LOG2))), np.empty((0, len(Photometry._fields)), np.float32)
    bin_paddings = [
        (_BINS_PER_LEVEL * level, _BINS_PER_LEVEL * (_LEVEL_COUNT - 1 - level))
        for level in range(_LEVEL_COUNT)
    ]
    level_weights = np.stack([np.pad(_BIN_WEIGHTS, bin_padding) for bin_padding in bin_paddings])
    level_weights /= level_weights.sum(0)
    cells_per_block = BLOCK_PX // SIZE_CELL_PX
    intensity = _crop_padding(intensity)
    repair_pixels(intensity, BLOCK_PX)
    level_weights *= _weigh_truncated_sizes(intensity)
    areas = []
    photometries = []
    cell_noise = _measure_cell_noise(intensity)
    for level, bin_padding in enumerate(bin_paddings):
        background, intensity_range = compute_local_range(intensity)
        area_fractions = predict_area_fractions(
            network, normalize_contrast(intensity, background, intensity_range, 0)
        )
        background_fraction = area_fractions[0]
        size_fractions = area_fractions[1:]
        cell_intensity = downsample_mean(intensity, SIZE_CELL_PX)
        row_count, column_count = cell_intensity.shape
        cell_background, cell_contrast = (
            block_values.repeat(cells_per_block, 0).repeat(cells_per_block, 1)[:row_count, :column_count]
            for block_values in (background, intensity_range)
        )
        cell_signal = cell_intensity - cell_background
        is_nuclear = background_fraction[:row_count, :column_count] < 0.5
        rows, columns = np.nonzero(is_nuclear & (cell_contrast > 0) & (cell_signal > 0))
        bin_fractions = np.pad(size_fractions[:, rows, columns].T, [(0, 0), bin_padding])
        areas.append(bin_fractions * level_weights[level] * (SIZE_CELL_PX << level) ** 2)
        cell_photometry = np.dstack([cell_contrast, cell_signal, cell_noise])
        photometries.append(cell_photometry[rows, columns])
        intensity = downsample_mean(intensity, 2)
        cell_noise = downsample_mean(cell_noise, 2)
    return np.concatenate(areas), np.concatenate(photometries)


def _measure_cell_noise(intensity: FloatArray) -> FloatArray:
    """Return the standard deviation of white noise in each cell, by Immerkær's (1996) method.

    The filter has no response to a horizontal or vertical edge, and multiplies white noise by 6.
    """
    second_difference = np.array([1, -2, 1], np.float32)
    residuals = np.abs(cv2.sepFilter2D(intensity, -1, second_difference, second_difference))
    return downsample_mean(residuals, SIZE_CELL_PX) * np.float32(np.sqrt(np.pi / 2) / 6)


def predict_area_fractions(network: Network, image: FloatArray) -> FloatArray:
    """Return the softmax of the size network's output, of shape (1 + bins, cell rows, cell columns)."""
    # Small images were zero-padded in training, so inference applies the same padding.
    margin_px = 2 * BLOCK_PX if min(image.shape) < 8 * BLOCK_PX else 0
    margin_cells = margin_px // SIZE_CELL_PX
    row_count, column_count = (length // SIZE_CELL_PX for length in image.shape)
    padded_logits = network(np.pad(image, margin_px))
    logits = padded_logits[
        :, margin_cells : margin_cells + row_count, margin_cells : margin_cells + column_count
    ]
    area_fractions: FloatArray = np.exp(logits - logits.max(0))
    area_fractions /= area_fractions.sum(0)
    return area_fractions


def _weigh_truncated_sizes(intensity: FloatArray) -> Array:
    """Return a weight for each diameter bin, which is low if the image border would truncate such an object.

    In a small image, an embryo or a piece of tissue resembles one large nucleus. It differs from a nucleus
    that was cropped on purpose in that much of the border of `intensity` is bright.
    """
    is_large = min(intensity.shape) / 2 <= 2**_DIAMETERS_LOG2
    if not is_large.any():
        return np.ones(len(_DIAMETERS_LOG2))
    smoothed_image = blur_gaussian(intensity, 2)
    background, peak_intensity = np.quantile(smoothed_image[::4, ::4], [0.01, 0.9])
    is_bright = get_border_pixels(smoothed_image) > background + 0.3 * (peak_intensity - background)
    return np.where(is_large, _TRUNCATED_SIZE_WEIGHT ** np.interp(is_bright.mean(), [0.15, 0.4], [0, 1]), 1)


def _crop_padding(image: FloatArray) -> FloatArray:
    """Crop the zero padding of a stitched scan, against which the scan would resemble one large nucleus.

    Only zero regions with a straight boundary are cropped, so the zeros around a masked nucleus are
    preserved.
    """
    for _ in range(4):
        if not image[0].any() and image.any():
            nonzero_counts = np.count_nonzero(image, axis=1)
            first_row = int((nonzero_counts > 0).argmax())
            min_edge_length_px = max(
                0.6 * np.median(nonzero_counts[nonzero_counts > 0]), 0.04 * image.shape[1]
            )
            if nonzero_counts[first_row : first_row + 2].mean() > min_edge_length_px:
                image = image[first_row:]
        image = np.rot90(image)
    return np.ascontiguousarray(image)


def _find_dominant_size(
    areas: Array, photometries: Array, pixel_size_um: float | None
) -> tuple[float, Photometry, float]:
    """Return the diameter, the photometry and the count of the nuclei within an octave of the best bin."""
    bin_areas = areas.sum(0)
    # Weighted by area alone, faint glare, a gland or muscle fibers would outweigh many bright nuclei.
    signals = photometries[:, 1]
    median_signal = np.quantile(signals, 0.5, weights=areas.sum(1), method="inverted_cdf")
    weighted_areas = np.minimum(signals / median_signal, _MAX_RELATIVE_SIGNAL) ** 2 @ areas
    bin_scores = np.convolve(weighted_areas * _DIAMETER_PRIOR, [0.5, 1, 0.5], "same")
    if pixel_size_um:  # This prior is weak, because the pixel size in a file is often wrong.
        bin_scores *= 0.3 + np.exp(-((_DIAMETERS_LOG2 - np.log2(_TYPICAL_DIAMETER_UM / pixel_size_um)) ** 2))
    is_near_mode = np.abs(_DIAMETERS_LOG2 - _DIAMETERS_LOG2[bin_scores.argmax()]) <= 1
    diameter_px = float(2 ** np.average(_DIAMETERS_LOG2[is_near_mode], weights=bin_areas[is_near_mode]))
    medians = np.quantile(photometries, 0.5, 0, weights=areas[:, is_near_mode].sum(1), method="inverted_cdf")
    contrast, signal, noise = medians.tolist()
    photometry = Photometry(min(contrast, _MAX_CONTRAST_TO_SIGNAL_RATIO * signal), signal, noise)
    return diameter_px, photometry, bin_areas[is_near_mode].sum() / (np.pi / 4 * diameter_px**2)
