"""A downsampled copy of a whole image, for reports."""

import numpy as np

from nuclens.core.array_types import FloatArray, Plane
from nuclens.core.filters import downsample_mean
from nuclens.core.windows import split_into_windows

OVERVIEW_SIDE_PX = 560
_TILE_PX = 2048


def get_overview_factor(shape: tuple[int, ...], max_side_px: int = OVERVIEW_SIDE_PX) -> int:
    """Return the smallest integer factor that reduces `shape` to at most `max_side_px`."""
    return -(-max(shape) // max_side_px)


def compute_overview(plane: Plane, max_side_px: int = OVERVIEW_SIDE_PX) -> FloatArray:
    """Return `plane` downsampled by `get_overview_factor`, reading it tile by tile."""
    factor = get_overview_factor(plane.shape, max_side_px)
    overview = np.zeros([-(-length // factor) for length in plane.shape], np.float32)
    for tile in split_into_windows(plane.shape, _TILE_PX, factor):
        overview_window = tuple(slice(span.start // factor, -(-span.stop // factor)) for span in tile)
        overview[overview_window] = downsample_mean(plane[tile].astype(np.float32), factor)
    return overview
