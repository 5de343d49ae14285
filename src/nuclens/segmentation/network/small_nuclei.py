"""A search for nuclei that are too small to be visible at an image's main scale, with the size network."""

import math
from dataclasses import dataclass

import numpy as np

from nuclens.core.array_types import Array, FloatArray, Window
from nuclens.core.windows import align_window, to_local_window
from nuclens.segmentation.network.diameter_estimation import predict_area_fractions
from nuclens.segmentation.network.inference import WindowSegmenter
from nuclens.segmentation.network.model_format import SIZE_BINS_LOG2, SIZE_CELL_PX
from nuclens.segmentation.network.normalization import BLOCK_PX
from nuclens.segmentation.network.runtime import Network

_MAX_SMALL_DIAMETER_PX = 9
"""The maximum diameter of a small nucleus, in working pixels of the main scale."""
_MAX_SEARCH_ZOOM = 2.5
"""The resolution of the search, relative to the main scale. The search never upsamples the image."""
_MIN_CELL_FRACTION = 0.1
"""Lower area fractions are ignored, because over a large area they would add up to several nuclei."""


@dataclass(frozen=True)
class SmallNucleusMap:
    """The size network's evidence for small nuclei in a window, on a grid of square cells.

    Attributes
    ----------
    area_fractions, counts
        The fraction of each cell that small nuclei cover, and their expected number in the cell.
    cell_px
        The side length of a cell, in image pixels.
    window
        The window, relative to the corner of the first cell.
    """

    area_fractions: FloatArray
    counts: FloatArray
    cell_px: float
    window: Window

    def sample_area_fractions(self, rows: Array, columns: Array) -> Array:
        """Return the area fraction at each position, given in pixels relative to the window."""
        cell_rows, cell_columns = (
            ((positions + axis_slice.start) / self.cell_px).astype(int)
            for positions, axis_slice in zip((rows, columns), self.window, strict=True)
        )
        return np.asarray(self.area_fractions[cell_rows, cell_columns])

    def count_per_block(self, grid_px: int) -> FloatArray:
        """Return the expected number of small nuclei in each square of `grid_px` pixels of the window."""
        counts = self.counts
        for axis, axis_slice in enumerate(self.window):
            centers_px = (np.arange(counts.shape[axis]) + 0.5) * self.cell_px
            first_cells = np.searchsorted(centers_px, range(axis_slice.start, axis_slice.stop, grid_px))
            counts = np.add.reduceat(counts, first_cells.clip(max=len(centers_px) - 1), axis)
        return counts


def map_small_nuclei(
    size_network: Network, segmenter: WindowSegmenter, window: Window, grid_px: int
) -> SmallNucleusMap | None:
    """Search `window` for nuclei that are small at the scale of `grid_px`. Return None for background."""
    search_grid_px = max(round(grid_px / _MAX_SEARCH_ZOOM), BLOCK_PX)
    region = align_window(window, search_grid_px, segmenter.plane.shape)
    source = segmenter.normalize_window(region, search_grid_px)
    if source is None:
        return None
    bin_fractions = predict_area_fractions(size_network, source.image)[1:]
    max_diameter_log2 = math.log2(_MAX_SMALL_DIAMETER_PX * grid_px / search_grid_px)
    bin_weights = np.clip(2 * (max_diameter_log2 - SIZE_BINS_LOG2) + 0.5, 0, 1)
    nuclei_per_cell = SIZE_CELL_PX**2 / (np.pi / 4 * 4**SIZE_BINS_LOG2)
    weights = np.array([bin_weights, bin_weights * nuclei_per_cell], np.float32)
    area_fractions, counts = np.einsum("wb,brc->wrc", weights, bin_fractions)
    counts *= area_fractions >= _MIN_CELL_FRACTION
    cell_px = SIZE_CELL_PX * search_grid_px / BLOCK_PX
    return SmallNucleusMap(area_fractions, counts, cell_px, to_local_window(window, region))
