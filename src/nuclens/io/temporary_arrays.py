"""Disk storage for intermediate arrays: temporary planes of slides, and checkpoints."""

import io
import math
import shutil
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np

from nuclens.core.array_types import Array, WritablePlane
from nuclens.io.atomic_writes import write_atomically

MAX_FIELD_PIXELS = 1 << 24
"""The maximum pixel count of a field.

A larger image is a slide, whose labels are stored on disk and whose results are checkpointed in chunks.
"""
CHUNK_PX = 512


def is_slide(shape: tuple[int, ...] | list[int]) -> bool:
    """Return whether an image of this `shape` has more than `MAX_FIELD_PIXELS` pixels."""
    return math.prod(shape) > MAX_FIELD_PIXELS


@contextmanager
def create_temporary_plane(
    shape: tuple[int, ...], store_path: Path, dtype: Any = np.uint32
) -> Iterator[WritablePlane]:
    """Yield a zero-filled plane. For a slide, it is a Zarr array at `store_path` that is deleted on exit."""
    if not is_slide(shape):
        yield np.zeros(shape, dtype)
        return
    import zarr  # The import is slow, and only slides need it.
    from zarr.codecs import BloscCodec

    try:
        codec = BloscCodec(cname="lz4", clevel=5, shuffle="noshuffle")
        yield zarr.create_array(
            store_path, shape=shape, chunks=(CHUNK_PX,) * 2, dtype=dtype, compressors=codec, overwrite=True
        )
    finally:
        shutil.rmtree(store_path, ignore_errors=True)


def save_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    """Write named `arrays` atomically as a Zstandard-compressed NPZ archive."""
    buffer = io.BytesIO()
    np.savez(buffer, np.array(list(arrays)), *arrays.values(), allow_pickle=False)
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(imagecodecs.zstd_encode(buffer.getvalue(), level=1))


def load_arrays(path: Path) -> dict[str, Array] | None:
    """Read a file that `save_arrays` wrote. Return None if it is missing or corrupt, as after a crash."""
    try:
        with np.load(io.BytesIO(imagecodecs.zstd_decode(path.read_bytes()))) as archive:
            names, *arrays = archive.values()
    except FileNotFoundError, EOFError, ValueError, RuntimeError, zipfile.BadZipFile:
        return None
    return dict(zip(names.tolist(), arrays, strict=True))
