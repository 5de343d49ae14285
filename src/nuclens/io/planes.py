"""Lazy 2D views of multidimensional rasters, which are read by window."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, reduce

import numpy as np

from nuclens.core.array_types import Array, Plane, Shape, Window
from nuclens.core.windows import (
    get_full_window,
    get_window_shape,
    intersect_windows,
    list_tiles,
    to_local_window,
)
from nuclens.io.readers.raster import Index, Raster
from nuclens.io.temporary_arrays import CHUNK_PX

_MAX_CACHED_TILES = 64


@dataclass(frozen=True)
class RasterPlane:
    """One YX plane of a raster. Boolean, float16 and byte-swapped pixels are read as floating point.

    Attributes
    ----------
    raster
        The source of the pixels.
    axes
        One letter for each dimension of `raster`. This value overrides `raster.axes`.
    position
        The index along each axis other than Y and X. A missing axis has index 0.
    """

    raster: Raster
    axes: str
    position: dict[str, int]

    @property
    def shape(self) -> Shape:
        """The height and width in pixels."""
        return self.raster.shape[self.axes.index("Y")], self.raster.shape[self.axes.index("X")]

    def __getitem__(self, window: Window) -> Array:
        pixels = self.raster.read(self._build_index(window))
        if pixels.dtype.kind == "b" or pixels.dtype == np.float16 or not pixels.dtype.isnative:
            pixels = pixels.astype(np.result_type(pixels.dtype, np.float32))
        return pixels if self.axes.index("Y") < self.axes.index("X") else pixels.T

    def check_complete(self) -> None:
        """Raise `InputError` if the file lacks pixels of this plane, which would be read as background."""
        self.raster.check_complete(self._build_index(get_full_window(self.shape)))

    def _build_index(self, window: Window) -> Index:
        indices: dict[str, int | slice] = {**self.position, "Y": window[0], "X": window[1]}
        return tuple(indices.get(axis, 0) for axis in self.axes)


@dataclass(frozen=True)
class Channel:
    """The maximum projection of the planes of a Z-stack, or of the samples of a pseudocolor image."""

    raster_planes: Sequence[RasterPlane]

    @property
    def shape(self) -> Shape:
        """The height and width in pixels."""
        return self.raster_planes[0].shape

    def __getitem__(self, window: Window) -> Array:
        return reduce(np.fmax, (plane[window] for plane in self.raster_planes))


class CachedPlane:
    """A plane for many small reads, which keeps the most recently used tiles of `plane` in memory."""

    def __init__(self, plane: Plane) -> None:
        self.shape = plane.shape
        self._plane = plane
        self._read_tile = lru_cache(_MAX_CACHED_TILES)(lambda tile: plane[tile])

    def __getitem__(self, window: Window) -> Array:
        if isinstance(self._plane, np.ndarray) or max(get_window_shape(window)) >= CHUNK_PX:
            return np.asarray(self._plane[window])
        tiles = list_tiles(window, CHUNK_PX, self.shape)
        pixels = np.empty(get_window_shape(window), self._read_tile(tiles[0]).dtype)
        for tile in tiles:
            overlap = intersect_windows(window, tile)
            pixels[to_local_window(overlap, window)] = self._read_tile(tile)[to_local_window(overlap, tile)]
        return pixels


def split_z_planes(channel: Channel) -> list[Channel]:
    """Split a projected `channel` into one channel for each Z plane, in stack order."""
    planes_by_z: dict[tuple[str, int], list[RasterPlane]] = {}
    for plane in channel.raster_planes:
        planes_by_z.setdefault((plane.raster.name, plane.position["Z"]), []).append(plane)
    return [Channel(planes) for planes in planes_by_z.values()]
