"""Single objects of a label image, and a sparse collection of them that can be drawn into any window."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import product
from typing import Self

import cv2
import numpy as np

from nuclens.core.array_types import Array, Window
from nuclens.core.windows import get_window_shape

_CELL_PX = 256

type Geometry = tuple[int, int, tuple[int, ...], bytes]


@dataclass(frozen=True, eq=False)
class Outline:
    """One object: its `label`, and a boolean `mask` of its bounding box, which starts at `top` and `left`."""

    label: int
    top: int
    left: int
    mask: Array

    @classmethod
    def from_mask(cls, label: int, mask: Array, window: Window) -> Self:
        """Crop the non-empty boolean `mask`, which covers `window` of the image, to its bounding box."""
        left, top, width, height = cv2.boundingRect(np.ascontiguousarray(mask).view(np.uint8))
        cropped_mask = mask[top : top + height, left : left + width].copy()
        return cls(label, int(window[0].start) + top, int(window[1].start) + left, cropped_mask)

    @property
    def window(self) -> Window:
        """The bounding box in the image."""
        height, width = self.mask.shape
        return slice(self.top, self.top + height), slice(self.left, self.left + width)

    @property
    def area_px(self) -> int:
        """The number of pixels."""
        return int(np.count_nonzero(self.mask))

    @property
    def geometry(self) -> Geometry:
        """A hashable value that is equal for outlines with the same pixels, regardless of their labels."""
        return self.top, self.left, self.mask.shape, self.mask.tobytes()

    def draw_into(self, pixels: Array, window: Window, value: int, step: int = 1) -> None:
        """Set this object to `value` in `pixels`, which hold every `step`-th row and column of `window`."""
        targets = []
        sources = []
        for requested, own in zip(window, self.window, strict=True):
            start = max(-((requested.start - own.start) // step), 0)
            stop = -((requested.start - min(own.stop, requested.stop)) // step)
            if stop <= start:
                return
            targets.append(slice(start, stop))
            offset = requested.start - own.start
            sources.append(slice(offset + start * step, offset + stop * step, step))
        pixels[tuple(targets)][self.mask[tuple(sources)]] = value


class OutlineSet:
    """Outlines with distinct labels and disjoint pixels, indexed by label and by position."""

    def __init__(self, outlines: Iterable[Outline] = ()) -> None:
        self._outlines: dict[int, Outline] = {}
        self._labels_by_cell: dict[tuple[int, int], set[int]] = defaultdict(set)
        for outline in outlines:
            self.add_outline(outline)

    def __contains__(self, label: int) -> bool:
        return label in self._outlines

    def __getitem__(self, label: int) -> Outline:
        return self._outlines[label]

    def __iter__(self) -> Iterator[Outline]:
        return iter(self._outlines.values())

    def __len__(self) -> int:
        return len(self._outlines)

    @property
    def labels(self) -> Array:
        """The labels of all outlines, in ascending order."""
        return np.array(sorted(self._outlines), np.int64)

    def add_outline(self, outline: Outline) -> None:
        """Add `outline`, whose label must not be in the set."""
        self._outlines[outline.label] = outline
        for cell in _list_cells(outline.window):
            self._labels_by_cell[cell].add(outline.label)

    def remove_outline(self, label: int) -> None:
        """Remove the outline that has `label`."""
        for cell in _list_cells(self._outlines.pop(label).window):
            self._labels_by_cell[cell].remove(label)

    def find_outlines(self, window: Window) -> list[Outline]:
        """Return every outline that intersects `window`, and possibly some that are near it."""
        labels = {label for cell in _list_cells(window) for label in self._labels_by_cell.get(cell, ())}
        return [self._outlines[label] for label in labels]

    def render_window(self, window: Window) -> Array:
        """Return `window` of the uint32 label image that contains only these outlines."""
        pixels = np.zeros(get_window_shape(window), np.uint32)
        for outline in self.find_outlines(window):
            outline.draw_into(pixels, window, outline.label)
        return pixels


def split_components(label: int, mask: Array, window: Window) -> list[Outline]:
    """Return the 8-connected components of the boolean `mask`, which covers `window`, each with `label`."""
    _, components, statistics, _ = cv2.connectedComponentsWithStats(mask.view(np.uint8), connectivity=8)
    return [
        Outline(
            label,
            int(window[0].start) + top,
            int(window[1].start) + left,
            components[top : top + height, left : left + width] == index,
        )
        for index, (left, top, width, height, _) in enumerate(statistics[1:].tolist(), 1)
    ]


def _list_cells(window: Window) -> Iterator[tuple[int, int]]:
    rows, columns = (range(span.start // _CELL_PX, (span.stop - 1) // _CELL_PX + 1) for span in window)
    return product(rows, columns)
