"""File handles and frame-wise indexing for the readers of microscope vendors' formats."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from nuclens.core.array_types import Array
from nuclens.core.errors import InputError
from nuclens.io.readers.raster import Index, check_file_unchanged, translate_read_errors

MAX_SCENES = 100_000


def check_scene_count(path: Path, scene_count: int) -> None:
    """Raise `InputError` if the `scene_count` of the file `path` exceeds `MAX_SCENES`."""
    if scene_count > MAX_SCENES:
        raise InputError(
            f"{path}: {scene_count:,} scenes exceed the limit of {MAX_SCENES:,}. Split the file."
        )


class LazyFileHandle:
    """A thread-safe handle to the file `path`, which calls `open_file` on demand, also after `close`."""

    def __init__(self, path: Path, open_file: Callable[[], AbstractContextManager[Any]]) -> None:
        self._path = path
        self._open_file = open_file
        self._mtime_ns = path.stat().st_mtime_ns
        self._lock = threading.Lock()
        self._exit_stack = ExitStack()
        self._file: Any = None
        self._cached_key: object = None
        self._cached_frame: Array | None = None

    @contextmanager
    def acquire_file(self) -> Iterator[Any]:
        """Yield the library's file object for exclusive use. Errors in the block become `InputError`."""
        with self._lock, translate_read_errors(self._path):
            if self._file is None:
                check_file_unchanged(self._path, self._mtime_ns)
                self._file = self._exit_stack.enter_context(self._open_file())
            yield self._file

    def read_frame_region(self, key: object, decode_frame: Callable[[Any], Array], index: Index) -> Array:
        """Return a copy of `decode_frame(file)[index]`.

        The libraries decode only entire frames, so the most recent frame is cached under `key`.
        """
        with self.acquire_file() as file:
            if self._cached_frame is None or self._cached_key != key:
                self._cached_frame = None  # Freeing the previous frame first halves the peak memory use.
                self._cached_frame = decode_frame(file)
                self._cached_key = key
            return np.array(self._cached_frame[index])

    def close(self) -> None:
        """Close the file and clear the frame cache."""
        with self._lock:
            self._file = None
            self._cached_frame = None
            self._exit_stack.close()


def read_frames(
    shape: tuple[int, ...],
    outer_ndim: int,
    read_frame: Callable[[tuple[int, ...], Index], Array],
    index: Index,
) -> Array:
    """Index an array that can only be read one frame at a time.

    Parameters
    ----------
    shape
        The shape of the array.
    outer_ndim
        The number of leading axes, which select a frame.
    read_frame
        Receives the integer indices along the leading axes and the index within the frame.
    index
        An integer or a slice for each axis.
    """
    outer_index = index[:outer_ndim]
    for axis, axis_index in enumerate(outer_index):
        # A leading axis is sliced only if --axes declares it to be Y or X.
        if isinstance(axis_index, slice):
            frames = [
                read_frames(shape, outer_ndim, read_frame, (*index[:axis], position, *index[axis + 1 :]))
                for position in range(shape[axis])[axis_index]
            ]
            return np.stack(frames)
    frame_position = tuple(axis_index for axis_index in outer_index if isinstance(axis_index, int))
    return read_frame(frame_position, index[outer_ndim:])
