"""Segmentation of one window of an image at one working scale."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from nuclens.core.array_types import FloatArray, Plane, Window
from nuclens.core.filters import blur_gaussian
from nuclens.core.windows import expand_window, get_full_window, get_window_shape, to_local_window
from nuclens.segmentation.base import TileResult
from nuclens.segmentation.network.background import is_background
from nuclens.segmentation.network.border_trimming import trim_border_contacts
from nuclens.segmentation.network.diameter_estimation import Photometry
from nuclens.segmentation.network.label_decoder import MIN_AREA_PX, decode_labels
from nuclens.segmentation.network.label_interpolation import interpolate_labels
from nuclens.segmentation.network.model_format import (
    COLUMN_VECTOR_MAP,
    DIAMETER_MAP,
    FOREGROUND_MAP,
    METHOD_KEY,
    ROW_VECTOR_MAP,
)
from nuclens.segmentation.network.normalization import (
    BLOCK_PX,
    CONTEXT_RADIUS_PX,
    attenuate_bright_pixels,
    compute_local_range,
    normalize_contrast,
)
from nuclens.segmentation.network.object_merging import clean_objects, create_empty_result
from nuclens.segmentation.network.pixel_repair import repair_pixels
from nuclens.segmentation.network.presets import NetworkPreset
from nuclens.segmentation.network.runtime import Network
from nuclens.segmentation.network.scale import resample_image, subtract_dark_level, to_working_length

HALO_BLOCKS = 7
"""The margin of a tile in blocks, which covers the radius of the outline network's receptive field."""
MAX_TILE_PX = 3072

_MIN_RELATIVE_CONTRAST = 0.25
"""Normalization does not amplify structures below this fraction of the nuclear contrast to full scale."""
_RELATIVE_KNEE = 1.7
"""The multiple of the typical nuclear signal above which `attenuates_bright_nuclei` compresses intensity."""
_SMOOTHING_SIGMAS_PX = {0.1: 0.0, 0.13: 0.6, 0.25: 1.0, 1.0: 1.2}
"""The filter size for each ratio of noise to signal. A ratio of 0.33 corresponds to 10 counts per pixel."""
_MIRRORED_MAP_ORDER = [FOREGROUND_MAP, COLUMN_VECTOR_MAP, ROW_VECTOR_MAP, DIAMETER_MAP]
_MIRRORED_MAP_SIGNS = np.array([1, -1, -1, 1], np.float32).reshape(-1, 1, 1, 1, 1)


@dataclass(frozen=True)
class NormalizedWindow:
    """A window of an image, prepared for a network.

    Attributes
    ----------
    image
        The network's input, at the working resolution.
    intensity
        The repaired pixels at the image's resolution, with the dark level subtracted.
    background, intensity_range
        The statistics of each block, from `compute_local_range`.
    """

    image: FloatArray
    intensity: FloatArray
    background: FloatArray
    intensity_range: FloatArray


@dataclass(frozen=True)
class WindowPrediction:
    """The input, the packed maps and the decoded objects of one window."""

    source: NormalizedWindow
    maps: FloatArray
    objects: TileResult


@dataclass(frozen=True)
class WindowSegmenter:
    """Runs an outline network on windows of one image.

    Attributes
    ----------
    network, preset
        The outline network and its inference parameters.
    plane
        The nuclear channel, of shape (rows, columns).
    photometry
        The typical intensity and noise of the image's nuclei.
    dark_level
        The offset that is subtracted from every window, or None for the minimum of each. One offset for
        the whole image makes rounding errors, and therefore outlines, independent of the tiling.
    attenuates_bright_nuclei
        Whether intensities above those of typical nuclei are compressed before the normalization.
    """

    network: Network
    preset: NetworkPreset
    plane: Plane
    photometry: Photometry
    dark_level: float | None
    attenuates_bright_nuclei: bool = False

    def segment_window(self, window: Window, grid_px: int) -> TileResult:
        """Return the objects of `predict_window`."""
        prediction = self.predict_window(window, grid_px)
        return prediction.objects if prediction else create_empty_result(get_window_shape(window))

    def predict_window(self, window: Window, grid_px: int) -> WindowPrediction | None:
        """Segment `window`, which starts at multiples of `grid_px`, at the scale `BLOCK_PX / grid_px`.

        The result is None if the window contains only background.
        """
        source = self.normalize_window(window, grid_px)
        if source is None:
            return None
        maps = self._predict_maps(source.image)
        shape = get_window_shape(window)
        working_shape = (to_working_length(shape[0], grid_px), to_working_length(shape[1], grid_px))
        labels, uncertainty = decode_labels(maps, working_shape, self.preset)
        if grid_px == BLOCK_PX:
            return WindowPrediction(source, maps, TileResult(labels, uncertainty))
        zoom = grid_px / BLOCK_PX
        interpolated_labels = interpolate_labels(maps, labels, shape, zoom)
        trim_border_contacts(interpolated_labels, source.intensity, window, self.plane.shape, zoom)
        objects = clean_objects(interpolated_labels, uncertainty, MIN_AREA_PX * zoom**2 / 2)
        return WindowPrediction(source, maps, objects)

    def normalize_window(self, window: Window, grid_px: int) -> NormalizedWindow | None:
        """Prepare `window`, which starts at multiples of `grid_px`. Return None if it is background."""
        context_window = expand_window(window, CONTEXT_RADIUS_PX // BLOCK_PX * grid_px, self.plane.shape)
        local_window = to_local_window(window, context_window)
        intensity = subtract_dark_level(self.plane[context_window], self.dark_level)
        repair_pixels(intensity, grid_px)
        working_image = resample_image(blur_gaussian(intensity, self._choose_smoothing_px()), grid_px)
        contrast = self.photometry.contrast
        if context_window != get_full_window(self.plane.shape) and is_background(working_image, contrast):
            return None
        if self.attenuates_bright_nuclei:
            working_image = attenuate_bright_pixels(working_image, _RELATIVE_KNEE * self.photometry.signal)
        background, intensity_range = compute_local_range(working_image)
        image = normalize_contrast(
            working_image, background, intensity_range, _MIN_RELATIVE_CONTRAST * contrast
        )
        blocks = tuple(slice(span.start // grid_px, math.ceil(span.stop / grid_px)) for span in local_window)
        working_window = tuple(slice(span.start * BLOCK_PX, span.stop * BLOCK_PX) for span in blocks)
        return NormalizedWindow(
            image[working_window], intensity[local_window], background[blocks], intensity_range[blocks]
        )

    def _choose_smoothing_px(self) -> float:
        """Return the sigma of the Gaussian filter that precedes the network, in image pixels."""
        # A fine-tuned network has been trained on the unfiltered noise of its images.
        if METHOD_KEY in self.network.metadata or not self.photometry.signal:
            return 0
        noise_ratio = self.photometry.noise / self.photometry.signal
        return float(np.interp(noise_ratio, list(_SMOOTHING_SIGMAS_PX), list(_SMOOTHING_SIGMAS_PX.values())))

    def _predict_maps(self, image: FloatArray) -> FloatArray:
        if self.preset.uses_mirror_augmentation:
            return predict_with_mirroring(self.network, image)
        return self.network(image)


def predict_with_mirroring(network: Callable[[FloatArray], FloatArray], image: FloatArray) -> FloatArray:
    """Return the mean of the packed maps for `image` and for its reflection across the anti-diagonal.

    This reflection reverses and swaps both axes, so the vector components are negated and swapped.
    """
    maps = network(image)
    mirrored_maps = network(image[::-1, ::-1].T)
    # The axes are: map, row within a 2 x 2 square, column within the square, row of squares, column of
    # squares.
    unpacked_maps = mirrored_maps.reshape(-1, 2, 2, *mirrored_maps.shape[1:])
    map_count = len(unpacked_maps)
    reflected_maps = unpacked_maps[_MIRRORED_MAP_ORDER[:map_count]].transpose(0, 2, 1, 4, 3)
    restored_maps = _MIRRORED_MAP_SIGNS[:map_count] * reflected_maps[:, ::-1, ::-1, ::-1, ::-1]
    return np.asarray((maps + restored_maps.reshape(maps.shape)) / 2, np.float32)
