"""Multiresolution pyramids, built tile by tile so that a slide is never loaded into memory."""

from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from nuclens.core.array_types import Array, Plane, Shape, Window, WritablePlane
from nuclens.core.windows import make_tile_grid
from nuclens.io.temporary_arrays import CHUNK_PX, create_temporary_plane

_MAX_COARSEST_SIDE_PX = 1024
TileIterator = Iterator[tuple[Window, Array]]


def list_level_shapes(shape: tuple[int, ...]) -> list[Shape]:
    """Return the shape of each pyramid level, halving `shape` until no side exceeds 1,024 px."""
    shapes = [(shape[0], shape[1])]
    while max(shapes[-1]) > _MAX_COARSEST_SIDE_PX:
        height, width = shapes[-1]
        shapes.append(((height + 1) // 2, (width + 1) // 2))
    return shapes


def build_pyramid_levels(
    plane: Plane, dtype: Any, temporary_directory: Path
) -> Iterator[tuple[Shape, TileIterator]]:
    """Yield the shape and the row-major tiles of each pyramid level, starting at full resolution.

    Each level subsamples the previous level by a factor of 2, which preserves label values. The caller must
    exhaust a level's tiles before it requests the next level. Large levels are buffered in
    `temporary_directory`.
    """
    full_shape, *reduced_shapes = list_level_shapes(plane.shape)
    windows = make_tile_grid(full_shape, CHUNK_PX)
    yield full_shape, ((window, np.asarray(plane[window], dtype)) for window in windows)
    source = plane
    with ExitStack() as exit_stack:
        for level, shape in enumerate(reduced_shapes, 1):
            store_path = temporary_directory / f"level{level}.zarr"
            target = exit_stack.enter_context(create_temporary_plane(shape, store_path, dtype))
            yield shape, _subsample_tiles(source, target, dtype)
            source = target


def _subsample_tiles(source: Plane, target: WritablePlane, dtype: Any) -> TileIterator:
    """Write every second row and column of `source` to `target`, and yield each written tile."""
    for window in make_tile_grid(target.shape, CHUNK_PX):
        rows, columns = (
            slice(2 * axis_slice.start, min(2 * axis_slice.stop, length))
            for axis_slice, length in zip(window, source.shape, strict=True)
        )
        tile = np.ascontiguousarray(source[rows, columns][::2, ::2], dtype)
        target[window] = tile
        yield window, tile
