"""The format-independent `Raster` that every reader returns, and the readers' common error handling."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from nuclens.core.array_types import Array
from nuclens.core.errors import InputError, NuclensError, format_error

MAX_PIXELS = 10**11
JPEG_END_MARKER = b"\xff\xd9"
Index = tuple[int | slice, ...]


@dataclass(frozen=True)
class PixelSpacing:
    """The unvalidated pixel width `x` and height `y` in `unit`.

    Attributes
    ----------
    source
        The name of the metadata, for display.
    y_unit
        The unit of `y`, if the file states it separately.
    is_resolution_tag
        Whether the values are the plain TIFF resolution, which may describe a camera or a printer.
    """

    x: float
    y: float
    unit: str
    source: str
    y_unit: str | None = None
    is_resolution_tag: bool = False


@dataclass(frozen=True)
class Raster:
    """A multidimensional array whose pixels are read on demand, with its metadata.

    Attributes
    ----------
    name
        The name in error messages, which is usually the file path.
    axes
        One letter per dimension: Y, X, C (channel), S (color sample), Z, T, or ? if it is unspecified.
    shape, dtype
        The shape and data type of the array.
    read
        Returns the pixels for an index that has an integer or a slice for each axis.
    close
        Releases file handles and caches. A later `read` reopens the files.
    files
        All files that contain the pixels.
    channel_names
        The channel names in the file's metadata, if any.
    channel_dyes
        The dye of each channel, if the file stores it separately from the channel name.
    slice_labels
        The label of each plane of an ImageJ stack that has no channel axis, if any.
    spacing
        The pixel size in the file's metadata, if any.
    scene
        The name of this raster within its file, if any.
    well, site
        The plate position in the file's metadata, such as `A/1` and `0`, if any.
    metadata_file
        The file that describes this one as a part of a larger OME-TIFF dataset, if any.
    check_complete
        Raises `InputError` if the plane at an index lacks pixels that `read` would replace by a fill value.
    reopen
        Opens the raster again. It is used for pickling, so that each process has separate file handles.
    """

    name: str
    axes: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    read: Callable[[Index], Array]
    close: Callable[[], None] = lambda: None
    files: tuple[Path, ...] = ()
    channel_names: tuple[str, ...] = ()
    spacing: PixelSpacing | None = None
    scene: str = ""
    channel_dyes: tuple[str, ...] = ()
    slice_labels: tuple[str, ...] = ()
    well: str = ""
    site: str = ""
    metadata_file: Path | None = None
    check_complete: Callable[[Index], None] = lambda index: None
    reopen: Callable[[], Raster] | None = None

    @property
    def stack_axes(self) -> list[tuple[str, int]]:
        """The letter and length of each non-singleton axis other than Y and X."""
        return [
            (axis, length)
            for axis, length in zip(self.axes, self.shape, strict=True)
            if length > 1 and axis not in "YX"
        ]

    def __reduce__(self) -> tuple[Any, ...]:
        return self.reopen, ()


def wrap_array(array: Array, name: str = "array") -> Raster:
    """Wrap an array as a raster in which all axes except Y and X are unspecified.

    Y and X are the last two axes. If the last axis is shorter than the two preceding axes, the array is
    treated as channels-last, and the two preceding axes are Y and X.

    Raises
    ------
    InputError
        If `array` has fewer than two dimensions.
    """
    if array.ndim < 2:
        raise InputError(f"{name}: {array.shape} is not a valid image shape. Pass at least two dimensions.")
    is_channels_last = array.ndim > 2 and array.shape[-1] < min(array.shape[-3:-1])
    axes = ("YX?" if is_channels_last else "YX").rjust(array.ndim, "?")
    return Raster(name, axes, array.shape, array.dtype, lambda index: np.asarray(array[index]))


def check_file_unchanged(path: Path, expected_mtime_ns: int) -> None:
    """Raise `InputError` if the modification time of `path` differs from `expected_mtime_ns`."""
    if path.stat().st_mtime_ns != expected_mtime_ns:
        raise InputError(f"{path}: the file changed during the run. Run the command again.")


@contextmanager
def translate_read_errors(path: Path) -> Iterator[None]:
    """Convert any third-party exception in the block to an `InputError` that names `path`."""
    try:
        yield
    except NuclensError:
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno:
            raise InputError(f"{path}: {format_error(error)}. Check the file and its drive.") from error
        raise InputError(
            f"{path}: the file is damaged or truncated ({format_error(error)}). Copy or export it again."
        ) from error
