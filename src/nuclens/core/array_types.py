"""Type aliases, protocols and value classes that all packages use."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
FloatArray = NDArray[np.float32]
LabelArray = NDArray[np.integer[Any]]
"""A 2D label image, in which 0 is the background and every other value identifies one object."""

ColumnTable = dict[str, Array]
"""A table that maps column names to 1D arrays of equal length."""

Shape = tuple[int, int]
Window = tuple[slice, slice]
"""A row slice and a column slice, with explicit starts and stops inside the image bounds."""


class Plane(Protocol):
    """A 2D image that can be indexed by a window, such as a NumPy or Zarr array."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, window: Window, /) -> Any: ...


class WritablePlane(Plane, Protocol):
    """A plane that also supports assignment to a window."""

    def __setitem__(self, window: Window, values: Any, /) -> None: ...


@dataclass(frozen=True)
class ResolvedValue[Value]:
    """A resolved property of an image. `source` is display text for how `value` was determined."""

    value: Value
    source: str


@dataclass(frozen=True)
class Progress:
    """The progress of a batch, in which `done` of `total` images are complete.

    `image` identifies the current image, whose completed fraction is included in `done`.
    """

    image: str
    done: float
    total: int


ProgressCallback = Callable[[Progress], None]
