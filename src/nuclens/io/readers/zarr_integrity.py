"""Detection of the chunks that an incomplete copy of a Zarr array lacks.

Zarr omits a chunk that contains only the fill value, so an absent chunk alone is not evidence of damage.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from nuclens.core.array_types import Array, Window
from nuclens.core.errors import InputError
from nuclens.io.readers.raster import Index, translate_read_errors

_MIN_COARSE_CHUNK_PX = 16
_COARSE_MARGIN_PX = 3
"""The margin of a chunk in a coarser level, into which a downsampling filter can spread adjacent signal."""
_MIN_CUT_LENGTH_PX = 16
_EDGE_DEPTH_PX = 4
_MIN_CUT_RATIO = 0.8
"""The minimum ratio of the signal's length on the edge to that at `_EDGE_DEPTH_PX`. A round object tapers."""


@dataclass(frozen=True)
class _LevelPlane:
    """The YX plane at `index` of one pyramid level, whose Zarr `array` is stored under `root`."""

    root: Path
    array: Any
    index: Index

    @property
    def shape(self) -> list[int]:
        return self._select_spatial(self.array.shape)

    @property
    def file_shape(self) -> list[int]:
        """The height and width of one file, which is a chunk or a shard."""
        return self._select_spatial(self.array.shards or self.array.chunks)

    def has_file(self, position: Sequence[int]) -> bool:
        """Return whether the file that contains the pixel at `position` exists."""
        lengths = self.array.shards or self.array.chunks
        coordinates = tuple(
            offset // length for offset, length in zip(self._expand(position), lengths, strict=True)
        )
        return bool(
            (self.root / self.array.path / self.array.metadata.encode_chunk_key(coordinates)).exists()
        )

    def find_signal(self, window: Sequence[slice]) -> Array:
        """Return the mask of the pixels in `window` that differ from the fill value."""
        pixels = np.asarray(self.array[self._expand(window)])
        return np.asarray((pixels != (self.array.fill_value or 0)) & ~np.isnan(pixels))

    def _select_spatial(self, lengths: Sequence[int]) -> list[int]:
        return [length for length, item in zip(lengths, self.index, strict=True) if isinstance(item, slice)]

    def _expand(self, spatial_items: Sequence[Any]) -> tuple[Any, ...]:
        remaining_items = iter(spatial_items)
        return tuple(next(remaining_items) if isinstance(item, slice) else item for item in self.index)


def check_chunks_complete(root: Path, group: Any, level_paths: Sequence[str], index: Index) -> None:
    """Raise `InputError` if the full-resolution plane at `index` lacks a chunk that was not empty.

    The evidence is signal at the chunk's position in a coarser level. If no coarser level is stored for that
    position, it is signal that is cut off at the chunk's edge.

    Parameters
    ----------
    root
        The directory of the store.
    group, level_paths
        The Zarr group of the image, and the paths of its arrays from the finest level to the coarsest.
    index
        A slice for Y and X, and an integer for each other axis.
    """
    with translate_read_errors(root):
        plane = _LevelPlane(root, group[level_paths[0]], index)

        @cache
        def open_coarse_planes() -> list[_LevelPlane]:
            arrays = [group[path] for path in reversed(level_paths[1:]) if path in group]
            levels = [_LevelPlane(root, array, index) for array in arrays]
            # A level that is also downsampled along Z has no corresponding plane.
            plane_count = plane.array.size // math.prod(plane.shape)
            return [level for level in levels if level.array.size == plane_count * math.prod(level.shape)]

        row_slices, column_slices = (
            [slice(start, min(start + step, length)) for start in range(0, length, step)]
            for length, step in zip(plane.shape, plane.file_shape, strict=True)
        )
        for rows, columns in product(row_slices, column_slices):
            if plane.has_file((rows.start, columns.start)):
                continue
            if evidence := _find_evidence(plane, open_coarse_planes(), (rows, columns)):
                raise InputError(
                    f"{root}: the store is incomplete. The chunk at x {columns.start}, y {rows.start} is "
                    f"absent, although {evidence}. Copy the store again."
                )


def _find_evidence(plane: _LevelPlane, coarse_planes: Sequence[_LevelPlane], window: Window) -> str | None:
    for level in coarse_planes:
        scales = np.divide(level.shape, plane.shape)
        starts = np.ceil(scales * [axis_slice.start for axis_slice in window]).astype(int)
        stops = np.floor(scales * [axis_slice.stop for axis_slice in window]).astype(int)
        if (stops - starts).min() >= _MIN_COARSE_CHUNK_PX and level.has_file(
            ((starts + stops) // 2).tolist()
        ):
            interior = [
                slice(int(start) + _COARSE_MARGIN_PX, int(stop) - _COARSE_MARGIN_PX)
                for start, stop in zip(starts, stops, strict=True)
            ]
            return "a coarser level has signal there" if level.find_signal(interior).any() else None
    return "the adjacent signal is cut off at its edge" if _is_signal_cut_off(plane, window) else None


def _is_signal_cut_off(plane: _LevelPlane, window: Window) -> bool:
    for axis, axis_slice in enumerate(window):
        for start, edge_index, inner_index in [
            (axis_slice.start - _EDGE_DEPTH_PX, -1, 0),
            (axis_slice.stop, 0, -1),
        ]:
            strip = list(window)
            strip[axis] = slice(start, min(start + _EDGE_DEPTH_PX, plane.shape[axis]))
            if not 0 <= start < plane.shape[axis] or not plane.has_file([item.start for item in strip]):
                continue
            lengths_px = plane.find_signal(strip).sum(axis=1 - axis)
            if lengths_px[edge_index] >= max(_MIN_CUT_LENGTH_PX, _MIN_CUT_RATIO * lengths_px[inner_index]):
                return True
    return False
