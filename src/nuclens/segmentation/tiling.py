"""Tiled segmentation of images of any size. Each object is taken from the tile that contains its centroid."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from nuclens.core.array_types import Array, LabelArray, Window, WritablePlane
from nuclens.core.jit import compile_kernel
from nuclens.core.label_operations import measure_centroids
from nuclens.core.parallel import map_in_threads
from nuclens.core.windows import expand_window, split_into_windows, to_local_window
from nuclens.segmentation.base import SegmentationPlan, TileResult

_MAX_CONCURRENT_TILES = 4
"""Bounds the peak memory. `NetworkSegmenter` uses any additional cores as inference threads."""
_CENTROID_MARGIN_PX = 2
"""The centroid tolerance at a tile border, where adjacent tiles may compute different centroids."""


@dataclass(frozen=True)
class StitchedObjects:
    """Properties of the objects in a stitched label image. Row `i` describes label `i + 1`.

    Attributes
    ----------
    areas
        The pixel counts, of shape (objects,).
    uncertainty
        An array of shape (objects, len(UNCERTAINTY_COLUMNS)), or None if the method reports none.
    """

    areas: Array
    uncertainty: Array | None


def segment_tiles(
    plan: SegmentationPlan,
    output: WritablePlane,
    *,
    tile_px: int | None = None,
    worker_count: int = 1,
    segment_windows: Callable[[list[Window]], Iterable[TileResult]] | None = None,
    on_tile: Callable[[float], None] = lambda completed_fraction: None,
) -> StitchedObjects:
    """Segment an image tile by tile, and write its objects to `output` with consecutive labels from 1.

    Tiles are segmented in parallel but stitched in order, so the result does not depend on `worker_count`.

    Parameters
    ----------
    plan
        The segmenter's plan for the image.
    output
        A zero-filled uint32 plane of the image's shape.
    tile_px
        Overrides `plan.tile_px`.
    worker_count
        The maximum number of threads.
    segment_windows
        If not None, it is called instead of using a thread pool. It must yield the result of
        `plan.segment_window` for each window, in order.
    on_tile
        Called after each tile with the completed fraction, from 0 to 1.

    Returns
    -------
    StitchedObjects
        The areas and the uncertainty of the objects in `output`.
    """
    tiles = split_into_windows(output.shape, tile_px or plan.tile_px, plan.grid_px)
    windows = [expand_window(tile, plan.halo_px, output.shape) for tile in tiles]
    if segment_windows:
        tile_results = segment_windows(windows)
    else:
        tile_results = map_in_threads(
            plan.segment_window, windows, count_concurrent_tiles(len(tiles), worker_count)
        )
    object_count = 0
    areas_by_tile = []
    uncertainty_by_tile = []
    for tile_number, (tile, window, tile_result) in enumerate(
        zip(tiles, windows, tile_results, strict=True), 1
    ):
        areas = measure_areas_in_tile(tile_result.labels, to_local_window(tile, window), _CENTROID_MARGIN_PX)
        if areas.any():
            stitched_labels = np.ascontiguousarray(output[window])
            areas = _stitch_tile(stitched_labels, tile_result.labels, areas, object_count)
            output[window] = stitched_labels
        object_count += int(np.count_nonzero(areas))
        areas_by_tile.append(areas[areas > 0].astype(np.uint32))
        if tile_result.uncertainty is not None:
            uncertainty_by_tile.append(tile_result.uncertainty[np.flatnonzero(areas)])
        on_tile(tile_number / len(tiles))
    uncertainty = np.concatenate(uncertainty_by_tile) if uncertainty_by_tile else None
    return StitchedObjects(np.concatenate(areas_by_tile), uncertainty)


def count_concurrent_tiles(tile_count: int, worker_count: int) -> int:
    """Return the number of tiles to process concurrently."""
    return min(tile_count, worker_count, _MAX_CONCURRENT_TILES)


def segment_array(plan: SegmentationPlan, shape: tuple[int, ...], worker_count: int = 1) -> LabelArray:
    """Return the uint32 label image, in memory, of the image of `shape` for which `plan` was created."""
    labels = np.zeros(shape, np.uint32)
    segment_tiles(plan, labels, worker_count=worker_count)
    return labels


def measure_areas_in_tile(labels: LabelArray, tile: Window, margin_px: int = 0) -> Array:
    """Return the area in pixels of each object whose centroid lies within `margin_px` of `tile`.

    `tile` is in the coordinates of `labels`. The result is indexed by label, and is 0 for all other objects.
    """
    areas, *centroids = measure_centroids(labels)
    for coordinates, axis_slice in zip(centroids, tile, strict=True):
        areas *= (coordinates >= axis_slice.start - margin_px) & (coordinates < axis_slice.stop + margin_px)
    return areas


@compile_kernel
def _stitch_tile(stitched_labels: LabelArray, labels: LabelArray, areas: Array, label_offset: int) -> Array:
    """Copy objects onto the unlabeled pixels of `stitched_labels`, and return the copied area by label.

    An object with at least half of its area already labeled in `stitched_labels` is a duplicate from an
    earlier tile, and is skipped.
    """
    overlap_areas = np.zeros_like(areas)
    for row in range(labels.shape[0]):
        for column in range(labels.shape[1]):
            if stitched_labels[row, column]:
                overlap_areas[labels[row, column]] += 1
    is_new = 2 * overlap_areas < areas
    global_labels = (label_offset + np.cumsum(is_new)) * is_new
    for row in range(labels.shape[0]):
        for column in range(labels.shape[1]):
            if not stitched_labels[row, column]:
                stitched_labels[row, column] = global_labels[labels[row, column]]
    return np.asarray((areas - overlap_areas) * is_new)
