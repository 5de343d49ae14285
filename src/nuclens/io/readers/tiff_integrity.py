"""Integrity checks that raise an error wherever tifffile would substitute pixel data.

tifffile has no strict mode. It pads a short segment (a strip or a tile), skips an unreadable structural tag,
and reports both only to its logger, at the level ERROR, which it documents as "the returned image data may
be wrong or incomplete". A logging handler or filter would miss those records under `logging.disable` or a
raised level, so this module wraps `tifffile.logger` itself. Outside `raise_logged_errors`, the wrapper
returns tifffile's own logger: other users of tifffile in the process are unaffected.
"""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, override

import tifffile.tifffile
from imagecodecs import lzw_decode
from tifffile import COMPRESSION, FILLORDER, TiffFileError, TiffFrame, TiffPage

from nuclens.io.readers.raster import JPEG_END_MARKER

_JPEG_COMPRESSIONS = {
    COMPRESSION.JPEG,
    COMPRESSION.JPEG2000,
    COMPRESSION.JPEG_2000_LOSSY,
    COMPRESSION.APERIO_JP2000_RGB,
    COMPRESSION.APERIO_JP2000_YCBC,
}


class _ErrorRecorder(logging.Logger):
    """Stores the first error, regardless of the logging configuration, and forwards other records."""

    first_error: str | None = None

    @override
    def isEnabledFor(self, level: int) -> bool:
        return level >= logging.ERROR or tifffile.logger().isEnabledFor(level)

    @override
    def handle(self, record: logging.LogRecord) -> None:
        # OME metadata also lists the files of other images. `check_pages` verifies the planes that are read.
        if record.levelno >= logging.ERROR and record.funcName != "series_ome":
            self.first_error = self.first_error or record.getMessage()
        elif tifffile.logger().isEnabledFor(record.levelno):
            tifffile.logger().handle(record)


_recorder: ContextVar[_ErrorRecorder | None] = ContextVar("tifffile_error_recorder", default=None)


def _get_logger() -> logging.Logger:
    return _recorder.get() or logging.getLogger("tifffile")


tifffile.tifffile.logger = _get_logger


@contextmanager
def raise_logged_errors() -> Iterator[None]:
    """Raise `TiffFileError` on exit if tifffile logged an error in this thread.

    The error is not raised from the logging call, because many such calls are inside tifffile's `try` blocks.
    """
    recorder = _ErrorRecorder("tifffile")
    with _recorder.set(recorder):
        yield
    if recorder.first_error is not None:
        raise TiffFileError(recorder.first_error)


def _has_jpeg_end_marker(segment_bytes: bytes) -> bool:
    return segment_bytes.rfind(JPEG_END_MARKER) >= 0


def _has_valid_lzw_tail(segment_bytes: bytes) -> bool:
    """Return whether any trailing zeros in `segment_bytes` are padding after the LZW end code.

    If the end code is missing, the zeros would decode as black pixels.
    """
    if not segment_bytes.endswith(bytes(4)):
        return True
    return len(lzw_decode(segment_bytes)) == len(lzw_decode(segment_bytes.rstrip(b"\0") + b"\0"))


def _select_tail_check(keyframe: TiffPage) -> Callable[[bytes], bool] | None:
    """Return the function that validates the end of a segment of `keyframe`, or None if none applies.

    The JPEG and LZW decoders can return a full-size segment for a stream whose trailing bytes were zeroed.
    """
    if keyframe.compression in _JPEG_COMPRESSIONS and keyframe.jpegheader is None:
        return _has_jpeg_end_marker
    if keyframe.compression == COMPRESSION.LZW and keyframe.fillorder == FILLORDER.MSB2LSB:
        return _has_valid_lzw_tail
    return None


@dataclass(frozen=True)
class _StrictDecoder:
    """Wraps `TiffPage.decode`, which `asarray`, `segments` and the Zarr store call in their own threads."""

    decode: Callable[..., Any]
    has_valid_tail: Callable[[bytes], bool] | None

    def __call__(self, data: bytes | None, index: int, /, **options: Any) -> Any:
        if data is not None and self.has_valid_tail and not self.has_valid_tail(bytes(data)):
            raise TiffFileError(f"strip or tile {index} has no end marker")
        with raise_logged_errors():
            return self.decode(data, index, **options)


def guard_page(page: TiffPage | TiffFrame) -> None:
    """Validate the segment table of `page`, and make later reads of a truncated segment raise an error.

    A sparse segment, whose offset and byte count are both 0, is valid.
    """
    keyframe = page.keyframe
    assert keyframe is not None  # Every frame of a series has a keyframe.
    if len(keyframe.dataoffsets) < math.prod(keyframe.chunked):
        raise EOFError("the header declares more strips or tiles than the file contains")
    file_size = page.parent.filehandle.size
    for offset, byte_count in zip(page.dataoffsets, page.databytecounts, strict=True):
        if offset + byte_count > file_size:
            raise EOFError("a strip or tile extends beyond the end of the file")
        if (offset > 0) != (byte_count > 0):
            raise TiffFileError(f"a strip or tile has offset {offset} and byte count {byte_count}")
    if not isinstance(keyframe.decode, _StrictDecoder):
        keyframe.decode = _StrictDecoder(keyframe.decode, _select_tail_check(keyframe))
