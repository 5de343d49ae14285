"""Storage of label images as OME-TIFF files."""

import threading
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import tifffile

from nuclens.core.array_types import Array, Plane, Window
from nuclens.core.windows import get_full_window, make_tile_grid
from nuclens.io.atomic_writes import write_atomically
from nuclens.io.planes import RasterPlane
from nuclens.io.pyramids import build_pyramid_levels, list_level_shapes
from nuclens.io.readers import open_rasters
from nuclens.io.temporary_arrays import CHUNK_PX, is_slide
from nuclens.io.writers.ome_tiff import build_pixel_size_metadata

_UM_PER_CM = 1e4
_LABEL_DTYPES = (np.uint16, np.int32, np.uint32)
"""In order of preference. QuPath cannot read uint32, so it is used only for imported ids of 2³¹ and more."""


def write_labels(
    path: Path,
    labels: Plane,
    max_label: int,
    pixel_size_um: float | None,
    temporary_directory: Path | None = None,
) -> None:
    """Write a label image atomically as a compressed OME-TIFF file.

    Parameters
    ----------
    path
        The output file.
    labels
        The 2D label image.
    max_label
        The largest value in `labels`. The data type is the first of uint16, int32 and uint32 that it fits.
    pixel_size_um
        The pixel size, or None for an uncalibrated image.
    temporary_directory
        The directory for intermediate pyramid levels. If it is not None, a slide is written as a tiled,
        pyramidal BigTIFF. Otherwise, the entire image is loaded into memory.
    """
    dtype = next(dtype for dtype in _LABEL_DTYPES if max_label <= np.iinfo(dtype).max)
    is_tiled = temporary_directory is not None and is_slide(labels.shape)
    with (
        write_atomically(path) as temporary_path,
        tifffile.TiffWriter(temporary_path, bigtiff=is_tiled, ome=True) as tiff,
    ):
        if temporary_directory is None or not is_tiled:
            pixels = labels[get_full_window(labels.shape)].astype(dtype)
            tiff.write(pixels, **_build_level_options(0, pixel_size_um))
            return
        for level, (shape, tiles) in enumerate(build_pyramid_levels(labels, dtype, temporary_directory)):
            tiff.write(
                (tile for _, tile in tiles),
                shape=shape,
                dtype=dtype,
                tile=(CHUNK_PX, CHUNK_PX),
                subifds=None if level else len(list_level_shapes(shape)) - 1,
                maxworkers=2,
                buffersize=1 << 24,
                **_build_level_options(level, pixel_size_um),
            )


class LabelPatch(Protocol):
    """Sparse changes to a label image."""

    def is_modified(self, window: Window) -> bool:
        """Return whether `window` may contain a change."""

    def patch_pixels(self, pixels: Array, window: Window, step: int) -> None:
        """Apply the changes to `pixels`, which hold every `step`-th row and column of `window`."""


def can_patch_labels(source_path: Path, max_label: int) -> bool:
    """Return whether a file from `write_labels` is tiled, and its data type can store `max_label`."""
    with tifffile.TiffFile(source_path) as tiff:
        return tiff.pages.first.is_tiled and max_label <= np.iinfo(tiff.series[0].dtype).max


def write_patched_labels(
    path: Path, source_path: Path, patch: LabelPatch, pixel_size_um: float | None
) -> None:
    """Write a copy of a tiled file from `write_labels` with `patch` applied. Other tiles are not decoded."""

    def encode_tiles(page: tifffile.TiffPage, step: int) -> Iterator[bytes]:
        tiles = make_tile_grid(page.shape, page.tilewidth)
        for tile, offset, byte_count in zip(tiles, page.dataoffsets, page.databytecounts, strict=True):
            source.filehandle.seek(offset)
            encoded_tile = source.filehandle.read(byte_count)
            rows, columns = (slice(span.start * step, span.stop * step) for span in tile)
            if patch.is_modified((rows, columns)):
                pixels = np.frombuffer(zlib.decompress(encoded_tile), page.dtype).reshape(page.chunks).copy()
                patch.patch_pixels(pixels, (rows, columns), step)
                encoded_tile = zlib.compress(pixels.tobytes(), level=1)
            yield encoded_tile

    with (
        tifffile.TiffFile(source_path) as source,
        write_atomically(path) as temporary_path,
        tifffile.TiffWriter(temporary_path, bigtiff=True, ome=True) as tiff,
    ):
        pages = [level.keyframe for level in source.series[0].levels]
        for level, page in enumerate(pages):
            tiff.write(
                encode_tiles(page, 2**level),
                shape=page.shape,
                dtype=page.dtype,
                tile=page.chunks,
                subifds=None if level else len(pages) - 1,
                **_build_level_options(level, pixel_size_um),
            )


def _build_level_options(level: int, pixel_size_um: float | None) -> dict[str, Any]:
    # No TIFF predictor is used, because ImageJ decodes such files incorrectly.
    options: dict[str, Any] = {
        "photometric": "minisblack",
        "compression": "zlib",
        "compressionargs": {"level": 1},
    }
    if pixel_size_um:
        options["resolution"] = (_UM_PER_CM / 2**level / pixel_size_um,) * 2
        options["resolutionunit"] = "centimeter"
    if level:
        options["subfiletype"] = tifffile.FILETYPE.REDUCEDIMAGE
    else:
        options["metadata"] = {"axes": "YX", **build_pixel_size_metadata(pixel_size_um)}
    return options


@dataclass
class _LazyLabelPlane:
    """A label plane that opens `path` on the first read, because many callers never read a pixel."""

    path: Path
    shape: tuple[int, ...]
    exit_stack: ExitStack
    _lock: threading.Lock = field(default_factory=threading.Lock)
    _plane: RasterPlane | None = None

    def __getitem__(self, window: Window) -> Array:
        return self._open_plane()[window]

    def __reduce__(self) -> tuple[Any, ...]:
        plane = self._open_plane()
        return RasterPlane, (plane.raster, plane.axes, plane.position)

    def _open_plane(self) -> RasterPlane:
        with self._lock:
            if self._plane is None:
                raster = self.exit_stack.enter_context(closing(open_rasters(self.path)[0]))
                self._plane = RasterPlane(raster, raster.axes, {})
            return self._plane


@contextmanager
def open_labels(path: Path, shape: Sequence[int]) -> Iterator[Plane]:
    """Yield the label image in `path`, whose height and width are `shape`, as a picklable plane.

    The file is opened on the first read, which raises `InputError` if it is missing or corrupt.
    """
    with ExitStack() as exit_stack:
        yield _LazyLabelPlane(path, tuple(shape), exit_stack)
