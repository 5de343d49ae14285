"""Selection and segmentation of the regions of a window that need a second pass."""

from collections.abc import Iterator

import cv2
import numpy as np

from nuclens.core.array_types import Array, FloatArray, ResolvedValue, Window
from nuclens.core.label_operations import measure_centroids
from nuclens.core.windows import (
    align_window,
    expand_window,
    get_window_shape,
    intersect_windows,
    to_global_window,
    to_local_window,
)
from nuclens.segmentation.base import SegmentationPlan, TileResult
from nuclens.segmentation.network.inference import HALO_BLOCKS, MAX_TILE_PX, WindowSegmenter
from nuclens.segmentation.network.object_merging import CroppedObjects, select_objects
from nuclens.segmentation.tiling import segment_tiles

_NEIGHBORHOOD_BLOCKS = 5
_CONTEXT_BLOCKS = 5
"""The margin of a region, in blocks of its own scale. Its neighborhoods already add two main blocks."""
_TILE_BLOCKS = 64


def find_dense_blocks(block_values: FloatArray, min_sum: float) -> Array:
    """Return a uint8 mask of the blocks in whose neighborhood `block_values` add up to `min_sum`."""
    neighborhood = (_NEIGHBORHOOD_BLOCKS, _NEIGHBORHOOD_BLOCKS)
    sums = cv2.boxFilter(block_values, -1, neighborhood, normalize=False, borderType=cv2.BORDER_CONSTANT)
    return np.asarray(sums >= min_sum, np.uint8)


def segment_blocks(
    segmenter: WindowSegmenter, window: Window, block_mask: Array, block_px: int, grid_px: int
) -> Iterator[CroppedObjects]:
    """Segment each connected group of `block_mask` at the scale of `grid_px`.

    `block_mask` has a value for each square of `block_px` pixels in `window`. Each result has the objects
    whose centroids are in the group. Its crop of `window` adds the main scale's halo to the group's bounding
    box, so that it also contains the objects that these overlap.
    """
    image_shape = segmenter.plane.shape
    group_count, block_groups, statistics, _ = cv2.connectedComponentsWithStats(block_mask)
    for group_id in range(1, group_count):
        left, top, width, height, _ = (statistics[group_id] * block_px).tolist()
        box = to_global_window((slice(top, top + height), slice(left, left + width)), window)
        region = align_window(
            expand_window(box, _CONTEXT_BLOCKS * grid_px, image_shape), grid_px, image_shape
        )
        region_objects = _segment_region(segmenter, region, grid_px)
        crop = intersect_windows(expand_window(box, HALO_BLOCKS * block_px, image_shape), window)
        overlap = intersect_windows(region, crop)
        labels = np.zeros(get_window_shape(crop), np.int32)
        labels[to_local_window(overlap, crop)] = region_objects.labels[to_local_window(overlap, region)]
        rows, columns = to_local_window(crop, window)
        areas, centroid_rows, centroid_columns = measure_centroids(labels)
        centroid_groups = block_groups[
            (centroid_rows.astype(int) + rows.start) // block_px,
            (centroid_columns.astype(int) + columns.start) // block_px,
        ]
        is_member = (centroid_groups == group_id) & (areas > 0)
        yield (rows, columns), select_objects(TileResult(labels, region_objects.uncertainty), is_member)


def _segment_region(segmenter: WindowSegmenter, region: Window, grid_px: int) -> TileResult:
    """Return the objects of `region` at the scale of `grid_px`. Tiling bounds the memory."""
    labels = np.zeros(get_window_shape(region), np.uint32)
    plan = SegmentationPlan(
        segment_window=lambda tile: segmenter.segment_window(to_global_window(tile, region), grid_px),
        diameter_px=ResolvedValue(None, "not needed"),
        tile_px=min(_TILE_BLOCKS * grid_px, MAX_TILE_PX),
        halo_px=HALO_BLOCKS * grid_px,
        grid_px=grid_px,
    )
    uncertainty = segment_tiles(plan, labels).uncertainty
    assert uncertainty is not None
    return TileResult(labels, np.pad(uncertainty, [(1, 0), (0, 0)]))
