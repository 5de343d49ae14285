"""A lazy multiresolution view of a plane, in the form that napari's layers accept."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from nuclens.core.array_types import Array, Plane, Shape, Window
from nuclens.core.windows import get_full_window, intersect_windows, list_tiles
from nuclens.io.pyramids import list_level_shapes
from nuclens.io.temporary_arrays import is_slide

_TILE_PX = 2048


class Pyramid:
    """The levels of `plane`, each with every second row and column of the previous one.

    A field has one level. The first level of a slide that has the size of a field is read in one pass when it
    or a coarser level is first shown, and stays in memory. The finer levels are read by window.

    Attributes
    ----------
    hidden_window
        A window of `plane` that every level shows as 0, or None.
    """

    def __init__(self, plane: Plane, dtype: np.dtype[Any]) -> None:
        self.hidden_window: Window | None = None
        self._plane = plane
        self._dtype = dtype
        shapes = list_level_shapes(plane.shape)[: None if is_slide(plane.shape) else 1]
        self.levels = [PyramidLevel(self, 2**index, shape, dtype) for index, shape in enumerate(shapes)]
        self._cached_step = next(level.step for level in self.levels if not is_slide(level.shape))

    def read_window(self, window: Window, step: int) -> Array:
        """Return `window` of the level that has every `step`-th row and column."""
        if step >= self._cached_step:
            factor = step // self._cached_step
            pixels = self._cached_level[::factor, ::factor][window].copy()
        else:
            pixels = self._subsample_plane(window, step)
        if self.hidden_window:
            rows, columns = (
                slice(max(hidden.start - span.start, 0), max(hidden.stop - span.start, 0))
                for hidden, span in zip(_reduce_window(self.hidden_window, step), window, strict=True)
            )
            pixels[rows, columns] = 0
        return pixels

    def refresh_window(self, window: Window) -> None:
        """Read `window` of the plane again, after it has changed."""
        level_window = _reduce_window(window, self._cached_step)
        self._cached_level[level_window] = self._subsample_plane(level_window, self._cached_step)

    @cached_property
    def _cached_level(self) -> Array:
        window = _reduce_window(get_full_window(self._plane.shape), self._cached_step)
        return self._subsample_plane(window, self._cached_step)

    def _subsample_plane(self, window: Window, step: int) -> Array:
        pixels = np.empty([span.stop - span.start for span in window], self._dtype)
        if not pixels.size:
            return pixels
        rows, columns = (slice(span.start * step, (span.stop - 1) * step + 1) for span in window)
        for tile in list_tiles((rows, columns), _TILE_PX, self._plane.shape):
            part = intersect_windows(tile, (rows, columns))
            target = tuple(
                slice(span.start - outer.start, span.stop - outer.start)
                for span, outer in zip(_reduce_window(part, step), window, strict=True)
            )
            pixels[target] = self._plane[part][::step, ::step]
        return pixels


@dataclass(frozen=True, eq=False)
class PyramidLevel:
    """An array-like level of `pyramid`, which supports indexing by integers and slices."""

    pyramid: Pyramid
    step: int
    shape: Shape
    dtype: np.dtype[Any]
    ndim = 2

    @property
    def size(self) -> int:
        """The number of pixels."""
        return math.prod(self.shape)

    def __getitem__(self, key: tuple[int | slice, int | slice]) -> Array:
        spans = []
        local_key: list[int | slice] = []
        for index, length in zip(key, self.shape, strict=True):
            selection = range(length)[index]
            if isinstance(selection, int):
                spans.append(slice(selection, selection + 1))
                local_key.append(0)
            else:
                spans.append(slice(selection.start, max(selection.stop, selection.start)))
                local_key.append(slice(None, None, selection.step))
        return np.asarray(self.pyramid.read_window((spans[0], spans[1]), self.step)[tuple(local_key)])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self[:, :], dtype)


def _reduce_window(window: Window, step: int) -> Window:
    """Return the pixels of the level with `step` that lie within `window` of the full resolution."""
    rows, columns = (slice(-(-span.start // step), -(-span.stop // step)) for span in window)
    return rows, columns
