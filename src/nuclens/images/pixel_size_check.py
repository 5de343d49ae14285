"""Plausibility check of the pixel size against the size of the nuclei that were found."""

from itertools import islice
from typing import NamedTuple

import numpy as np

from nuclens.core.array_types import Plane
from nuclens.core.windows import sort_quasirandomly, split_into_windows

# The range extends from yeast nuclei to polyploid nuclei, and to the whole cells of imported masks.
_MIN_DIAMETER_UM = 1.5
_MAX_DIAMETER_UM = 60.0
_MIN_NUCLEUS_COUNT = 5
_FEW_NUCLEI_TOLERANCE = 2.5
"""The factor by which the range widens for fewer objects, which may all be debris."""
_WINDOW_SIZE_PX = 1024
_MAX_WINDOW_COUNT = 8
_STRIDE_PX = 2


class NuclearSize(NamedTuple):
    """The median equivalent diameter of a sample of `nucleus_count` nuclei."""

    diameter_px: float
    nucleus_count: int


def measure_nuclear_size(labels: Plane) -> NuclearSize | None:
    """Measure the objects in a few evenly spread windows of `labels`, or return None if there are none."""
    windows = sort_quasirandomly(split_into_windows(labels.shape, _WINDOW_SIZE_PX))
    tiles = (labels[window][::_STRIDE_PX, ::_STRIDE_PX] for window in windows)
    occupied_tiles = islice((tile for tile in tiles if tile.any()), _MAX_WINDOW_COUNT)
    samples = [tile[tile != 0] for tile in occupied_tiles]
    if not samples:
        return None
    _, pixel_counts = np.unique(np.concatenate(samples), return_counts=True)
    return NuclearSize(float(2 * _STRIDE_PX * np.sqrt(np.median(pixel_counts) / np.pi)), len(pixel_counts))


def is_pixel_size_plausible(pixel_size_um: float, size: NuclearSize) -> bool:
    """Return False if `pixel_size_um` gives nuclei of `size` a diameter that nuclei do not have."""
    tolerance = 1 if size.nucleus_count >= _MIN_NUCLEUS_COUNT else _FEW_NUCLEI_TOLERANCE
    return _MIN_DIAMETER_UM / tolerance <= size.diameter_px * pixel_size_um <= _MAX_DIAMETER_UM * tolerance
