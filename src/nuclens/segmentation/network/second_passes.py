"""Second passes for the nuclei that are too large, too small or too dim for the main pass.

The outline network's diameter map identifies large nuclei, which are segmented at a coarser scale. Small,
dense nuclei may be invisible at the main scale, so the size network searches for them at a higher resolution.
Every decision depends only on image-wide parameters and on an object's neighborhood, so the result does not
depend on the tiling.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from nuclens.core.array_types import Array, FloatArray, LabelArray, Window
from nuclens.core.filters import downsample_mean
from nuclens.core.label_operations import measure_centroids
from nuclens.core.windows import get_full_window, get_window_shape
from nuclens.segmentation.base import TileResult
from nuclens.segmentation.network.block_regions import find_dense_blocks, segment_blocks
from nuclens.segmentation.network.inference import NormalizedWindow, WindowPrediction, WindowSegmenter
from nuclens.segmentation.network.label_decoder import MIN_AREA_PX
from nuclens.segmentation.network.model_format import (
    DIAMETER_MAP,
    FOREGROUND_MAP,
    REFERENCE_DIAMETER_PX,
    get_half_resolution_map,
    has_diameter_map,
)
from nuclens.segmentation.network.normalization import BLOCK_PX
from nuclens.segmentation.network.object_merging import (
    CroppedObjects,
    create_empty_result,
    merge_objects,
    select_objects,
)
from nuclens.segmentation.network.runtime import Network
from nuclens.segmentation.network.small_nuclei import map_small_nuclei
from nuclens.segmentation.network.uncertainty import VECTOR_UNCERTAINTY_INDEX

_MIN_LARGE_DIAMETER_PX = 38
_MIN_LARGE_AREA_PX = 600
"""The coarse scale is used where nuclei of `_MIN_LARGE_DIAMETER_PX` cover this area of a neighborhood. Both
values are in working pixels of the main scale."""
_MIN_SMALL_COUNT = 3
"""The fine scale is used where a neighborhood contains this many small nuclei."""
_BEST_DIAMETER_PX = 18
"""Each nucleus is taken from the scale at which its working diameter has the smallest ratio to this value."""
_DIAMETER_MAP_TOLERANCE = 0.78
"""The diameter map underestimates large nuclei, so it only has to reach this fraction of a limit."""
_MIN_EVIDENCE = 0.12
_MIN_EVIDENCE_TO_UNCERTAINTY_RATIO = 0.55
_MIN_BRIGHT_RANGE_RATIO = 4.5
_MAX_DIM_SIGNAL_RATIO = 2.5
"""The limits between bright and dim nuclei, as multiples of the image's typical nuclear signal."""
_MAX_TEXTURE_SIGNAL_RATIO = 0.4
_MIN_TEXTURE_UNCERTAINTY = 0.35
"""The texture of autofluorescent cytoplasm resembles small nuclei, but is both dim and uncertain."""


@dataclass(frozen=True)
class MultipassSegmenter:
    """Segments windows of one image at up to three scales, each given by its `grid_px`.

    Attributes
    ----------
    segmenter
        Runs the outline network. If it has no diameter map, there are no second passes.
    size_network
        The size network.
    grid_px, coarse_grid_px
        The main scale and the coarse scale.
    fine_grid_px
        The fine scale, or None if smaller nuclei would have too few pixels to be segmented.
    """

    segmenter: WindowSegmenter
    size_network: Network
    grid_px: int
    coarse_grid_px: int
    fine_grid_px: int | None

    def segment_window(self, window: Window) -> TileResult:
        """Return the objects in `window`, which starts at multiples of `grid_px`."""
        prediction = self.segmenter.predict_window(window, self.grid_px)
        if prediction is None:
            return create_empty_result(get_window_shape(window))
        if not has_diameter_map(prediction.maps) or not self.segmenter.photometry.signal:
            return prediction.objects
        replacements = [
            *self._find_dim_nuclei(prediction, window),
            *self._find_large_nuclei(prediction.maps, window),
        ]
        if self.fine_grid_px:
            replacements += self._find_small_nuclei(prediction.source, window, self.fine_grid_px)
        min_area_px = MIN_AREA_PX * ((self.fine_grid_px or self.grid_px) / BLOCK_PX) ** 2 / 2
        return merge_objects(prediction.objects, replacements, min_area_px)

    def _find_dim_nuclei(self, prediction: WindowPrediction, window: Window) -> Iterator[CroppedObjects]:
        """Segment the surroundings of very bright nuclei again, with those nuclei attenuated.

        Attenuation would enlarge the outlines of the bright nuclei, so only dim ones are returned.
        """
        source = prediction.source
        min_bright_range = _MIN_BRIGHT_RANGE_RATIO * self.segmenter.photometry.signal
        has_bright_neighbor = source.intensity_range > min_bright_range
        if not has_bright_neighbor.any():
            return
        # Where most nuclei are bright, as in one core of a microarray, dim structures are not nuclei.
        labels = prediction.objects.labels
        signals, block_rows, block_columns = self._measure_signals(
            source, labels, get_full_window(labels.shape)
        )
        is_dim = signals < _MAX_DIM_SIGNAL_RATIO
        dim_excess = np.zeros(source.background.shape, np.float32)
        np.add.at(dim_excess, (block_rows[1:], block_columns[1:]), np.where(is_dim[1:], 1, -1))
        block_mask = find_dense_blocks(dim_excess, 0) & has_bright_neighbor
        segmenter = replace(self.segmenter, attenuates_bright_nuclei=True)
        for crop, candidates in segment_blocks(segmenter, window, block_mask, self.grid_px, self.grid_px):
            signals, _, _ = self._measure_signals(source, candidates.labels, crop)
            yield crop, select_objects(candidates, signals < _MAX_DIM_SIGNAL_RATIO)

    def _find_large_nuclei(self, maps: FloatArray, window: Window) -> Iterator[CroppedObjects]:
        min_code = np.float32(math.log2(_MIN_LARGE_DIAMETER_PX / REFERENCE_DIAMETER_PX))
        large_mask = get_half_resolution_map(maps, DIAMETER_MAP) > min_code
        large_mask &= get_half_resolution_map(maps, FOREGROUND_MAP) > 0
        block_areas_px = downsample_mean(large_mask.astype(np.float32), BLOCK_PX // 2) * BLOCK_PX**2
        block_mask = find_dense_blocks(block_areas_px, _MIN_LARGE_AREA_PX)
        limit_px = self._get_limit_px(self.coarse_grid_px)
        for crop, candidates in segment_blocks(
            self.segmenter, window, block_mask, self.grid_px, self.coarse_grid_px
        ):
            areas, _, _ = measure_centroids(candidates.labels)
            top, left = (axis_slice.start // self.grid_px * BLOCK_PX // 2 for axis_slice in crop)
            mapped_diameters_px = _read_diameters(candidates.labels, maps[:, top:, left:], self.grid_px)
            is_large = areas > np.pi / 4 * limit_px**2
            # A cluster of small nuclei resembles one nucleus when downsampled, so the main scale must agree.
            is_large &= mapped_diameters_px > _DIAMETER_MAP_TOLERANCE * limit_px
            yield crop, select_objects(candidates, is_large)

    def _find_small_nuclei(
        self, source: NormalizedWindow, window: Window, fine_grid_px: int
    ) -> Iterator[CroppedObjects]:
        small_nuclei = map_small_nuclei(self.size_network, self.segmenter, window, self.grid_px)
        if small_nuclei is None:
            return
        block_mask = find_dense_blocks(small_nuclei.count_per_block(self.grid_px), _MIN_SMALL_COUNT)
        for crop, candidates in segment_blocks(
            self.segmenter, window, block_mask, self.grid_px, fine_grid_px
        ):
            assert candidates.uncertainty is not None
            areas, centroid_rows, centroid_columns = measure_centroids(candidates.labels)
            is_small = areas < np.pi / 4 * self._get_limit_px(fine_grid_px) ** 2
            # The chromatin of a large nucleus resembles small nuclei at the fine scale, so the size network
            # must agree, and more strongly for an uncertain object.
            evidence = small_nuclei.sample_area_fractions(
                centroid_rows + crop[0].start, centroid_columns + crop[1].start
            )
            uncertainty = candidates.uncertainty[: len(areas), VECTOR_UNCERTAINTY_INDEX]
            is_small &= evidence > np.maximum(_MIN_EVIDENCE_TO_UNCERTAINTY_RATIO * uncertainty, _MIN_EVIDENCE)
            signals, _, _ = self._measure_signals(source, candidates.labels, crop)
            is_small &= (signals > _MAX_TEXTURE_SIGNAL_RATIO) | (uncertainty < _MIN_TEXTURE_UNCERTAINTY)
            yield crop, select_objects(candidates, is_small)

    def _measure_signals(
        self, source: NormalizedWindow, labels: LabelArray, crop: Window
    ) -> tuple[Array, Array, Array]:
        """Return each object's signal relative to typical nuclei, and its centroid's block row and column.

        `labels` covers `crop` of `source`. The results are indexed by label.
        """
        areas, *centroids = measure_centroids(labels)
        block_rows, block_columns = (
            (coordinates.astype(int) + span.start) // self.grid_px
            for coordinates, span in zip(centroids, crop, strict=True)
        )
        means = np.bincount(labels.ravel(), source.intensity[crop].ravel()) / np.maximum(areas, 1)
        signals = means - source.background[block_rows, block_columns]
        return signals / self.segmenter.photometry.signal, block_rows, block_columns

    def _get_limit_px(self, second_grid_px: int) -> float:
        """Return the diameter in image pixels that separates the main scale from that of `second_grid_px`."""
        return _BEST_DIAMETER_PX * math.sqrt(self.grid_px * second_grid_px) / BLOCK_PX


def _read_diameters(labels: LabelArray, maps: FloatArray, grid_px: int) -> Array:
    """Return the mean of the diameter map within each object, in image pixels and indexed by label.

    `maps` covers the same window as `labels`, at the scale of `grid_px`.
    """
    zoom = grid_px / BLOCK_PX
    sample_rows, sample_columns = (
        np.arange(zoom / 2, length, 2 * zoom).astype(int) for length in labels.shape
    )
    sampled_labels = labels[np.ix_(sample_rows, sample_columns)].ravel()
    foreground_logits, diameter_codes = (
        get_half_resolution_map(maps, map_index)[: len(sample_rows), : len(sample_columns)].ravel()
        for map_index in (FOREGROUND_MAP, DIAMETER_MAP)
    )
    # The diameter map is trained only on the foreground, so background pixels have a negligible weight.
    weights = 1.01 + np.tanh(foreground_logits / 2)
    label_count = int(labels.max()) + 1
    weight_sums = np.maximum(np.bincount(sampled_labels, weights, label_count), 1e-6)
    mean_codes = np.bincount(sampled_labels, weights * diameter_codes, label_count) / weight_sums
    return np.asarray(REFERENCE_DIAMETER_PX * zoom * 2**mean_codes)
