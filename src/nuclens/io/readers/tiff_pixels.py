"""Windowed reads of a TIFF series in bounded memory."""

import math
import threading
from collections.abc import Callable
from contextlib import ExitStack
from itertools import repeat
from pathlib import Path
from tempfile import TemporaryFile, gettempdir
from typing import IO, Any

import numpy as np
from tifffile import PHOTOMETRIC, TiffFile, TiffPageSeries

from nuclens.core.array_types import Array
from nuclens.core.errors import InputError, format_error
from nuclens.io.readers.raster import Index, check_file_unchanged, translate_read_errors

_MAX_CACHED_BYTES = 1 << 27
"""The maximum total size of the decoded page cache, in bytes."""
_MAX_CACHED_TILED_PAGE_SIZE = 1 << 24
"""The maximum element count of a cached tiled page. A larger page is always decoded tile by tile."""
_BLOCK_BYTES = 1 << 20


class TiffSeriesReader:
    """A thread-safe reader of one `series` of the TIFF file `path`.

    It retains the parsed pages, because parsing them for each scene or time point would take quadratic time.
    If `series` is a function, it is instead called to parse them on the first read after each `close`.
    """

    def __init__(self, path: Path, series: TiffPageSeries | Callable[[], TiffPageSeries]) -> None:
        self._path = path
        self._series_source = series
        self._series: TiffPageSeries | None = None
        self._mtime_ns = path.stat().st_mtime_ns
        self._lock = threading.Lock()
        self._exit_stack = ExitStack()
        self._page_cache: dict[int, Any] = {}

    def read(self, index: Index) -> Array:
        """Return the pixels at `index` in native byte order, or raise `InputError` if they are corrupt.

        Unsigned and boolean MINISWHITE pixels are inverted, except in ImageJ files.
        """
        with translate_read_errors(self._path):
            with self._lock:
                series = self._get_series()
                self._open_file(series.keyframe.parent)
                source, source_index = self._resolve_index(series, index)
            pixels = np.array(source[source_index], series.dtype.newbyteorder("="))
            if series.keyframe.photometric == PHOTOMETRIC.MINISWHITE and series.kind != "imagej":
                return np.invert(pixels) if pixels.dtype.kind in "ub" else pixels
            return pixels

    def close(self) -> None:
        """Close the files and clear the page cache. A later `read` reopens the files."""
        with self._lock:
            self._page_cache = {}
            self._series = None
            self._exit_stack.close()

    def _get_series(self) -> TiffPageSeries:
        if isinstance(self._series_source, TiffPageSeries):
            return self._series_source
        if self._series is None:
            check_file_unchanged(self._path, self._mtime_ns)
            self._series = self._series_source()
        return self._series

    def _open_file(self, tiff: TiffFile) -> None:
        if tiff.filehandle.closed:
            check_file_unchanged(self._path, self._mtime_ns)
            tiff.filehandle.open()
            tiff.filehandle.set_lock(True)
            self._exit_stack.callback(tiff.filehandle.close)

    def _resolve_index(self, series: TiffPageSeries, index: Index) -> tuple[Any, Index]:
        """Return an array-like object that contains the requested pixels, and their index within it."""
        if series.dataoffset is not None:
            # The file is mapped for one read only, so that the resident memory does not grow to its size.
            dtype = series.dtype.newbyteorder(series.parent.byteorder if series.parent else "=")
            file_path = series.keyframe.parent.filehandle.path
            return np.memmap(file_path, dtype, "r", series.dataoffset, series.shape), index
        outer_ndim = next(
            axis for axis in range(len(index)) if math.prod(series.shape[axis:]) == series.keyframe.size
        )
        position = [axis_index for axis_index in index[:outer_ndim] if isinstance(axis_index, int)]
        if len(position) < outer_ndim:  # The axes were overridden so that Y or X spans several pages.
            return series.asarray(), index
        page_index = int(np.ravel_multi_index(position, series.shape[:outer_ndim])) if outer_ndim else 0
        if page_index not in self._page_cache:
            self._page_cache[page_index] = self._decode_page(series, page_index, series.shape[outer_ndim:])
        return self._page_cache[page_index], index[outer_ndim:]

    def _decode_page(self, series: TiffPageSeries, page_index: int, shape: tuple[int, ...]) -> Any:
        page = series.pages[page_index]
        if page is None:
            raise EOFError(f"plane {page_index} is missing")
        self._open_file(page.parent)
        is_slide = series.keyframe.is_tiled and page.size > _MAX_CACHED_TILED_PAGE_SIZE
        if (len(self._page_cache) + 1) * page.nbytes <= _MAX_CACHED_BYTES and not is_slide:
            return page.asarray().reshape(shape)
        if series.keyframe.is_tiled and page.shape == shape:
            import zarr  # The import is slow, and only slides need it.

            return zarr.open_array(page.aszarr(), mode="r")
        # A strip spans the image width. Without a temporary file, it would be decoded again for each window.
        return _FileBackedPage(page, shape, self._exit_stack.enter_context(TemporaryFile()))


class _FileBackedPage:
    """A page decoded to a temporary file, which is mapped for one access at a time to bound memory use."""

    def __init__(self, page: Any, shape: tuple[int, ...], file: IO[bytes]) -> None:
        self._file = file
        self._dtype = page.dtype
        self._shape = shape
        # The file is preallocated, because writing to a sparse mapped file on a full disk kills the process.
        try:
            file.writelines(repeat(bytes(_BLOCK_BYTES), page.nbytes // _BLOCK_BYTES + 1))
            file.flush()
        except OSError as error:
            raise InputError(
                f"{page.parent.filehandle.path}: decoding needs {page.nbytes / 1e6:,.0f} MB "
                f"in {gettempdir()} ({format_error(error)}). Free some disk space, or set TMPDIR."
            ) from error
        for segment, (sample, plane, top, left, _), _ in page.segments(buffersize=1 << 24):
            if segment is not None:
                depth, height, width = segment.shape[:3]
                pixels = self._map_file(page.keyframe.shaped)
                target = pixels[sample, plane : plane + depth, top : top + height, left : left + width]
                target[:] = segment[:, : target.shape[1], : target.shape[2]]

    def __getitem__(self, index: Index) -> Array:
        return np.asarray(self._map_file(self._shape)[index])

    def _map_file(self, shape: tuple[int, ...]) -> Array:
        return np.memmap(self._file, self._dtype, "r+", shape=shape)
