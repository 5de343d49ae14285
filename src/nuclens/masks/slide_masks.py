"""Windowed access to whole-slide masks that are too large to decode in memory."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from nuclens.core.array_types import Plane
from nuclens.core.windows import make_tile_grid
from nuclens.io.files import get_format_suffix
from nuclens.io.planes import RasterPlane
from nuclens.io.readers import open_rasters
from nuclens.masks.mask import MaskEncoding
from nuclens.masks.pixel_encodings import ENCODING_DESCRIPTIONS, check_label_values, decode_mask_pixels

_WINDOWED_FORMAT_SUFFIXES = (".tif", ".tiff", ".zarr")
_TILE_SIZE_PX = 2048


@dataclass(frozen=True)
class SlideMask:
    """The undecoded pixels of a mask whose `encoding` is `LABELS` or `BINARY`, with a background of 0."""

    plane: Plane
    encoding: MaskEncoding

    @property
    def source(self) -> str:
        """A description of the encoding, for display."""
        return ENCODING_DESCRIPTIONS[self.encoding]


@contextmanager
def open_slide_mask(path: Path) -> Iterator[SlideMask | None]:
    """Open a mask for windowed reading.

    Yields
    ------
    SlideMask or None
        None unless the file is a 2D label or binary TIFF or Zarr image with a background of 0. Other masks
        require `read_mask`.

    Raises
    ------
    InputError
        If the file is unreadable or is not a valid mask.
    """
    if (plane := open_mask_plane(path)) is None:
        yield None
        return
    with closing(plane.raster):
        plane.check_complete()
        encoding = _infer_encoding(path, plane)
        yield None if encoding is None else SlideMask(plane, encoding)


def open_mask_plane(path: Path) -> RasterPlane | None:
    """Return the undecoded pixels of a 2D TIFF or Zarr mask, or None. The caller closes its `raster`."""
    rasters = open_rasters(path) if get_format_suffix(path) in _WINDOWED_FORMAT_SUFFIXES else []
    if len(rasters) != 1 or rasters[0].stack_axes:
        return None
    return RasterPlane(rasters[0], rasters[0].axes, {})


def _infer_encoding(path: Path, plane: Plane) -> MaskEncoding | None:
    """Return the encoding of `plane`, or None if it does not support windowed reading.

    The encoding is inferred from the tile with the most value transitions, and checked against all tiles.
    """
    reference_tile = None
    max_transition_count = -1
    tile_maxima = set()
    are_tiles_binary = True
    for window in make_tile_grid(plane.shape, _TILE_SIZE_PX):
        tile = plane[window]
        check_label_values(path, tile)
        max_value = tile.max()
        tile_maxima.add(max_value)
        are_tiles_binary = are_tiles_binary and bool(((tile == 0) | (tile == max_value)).all())
        transition_count = int(np.count_nonzero(tile[::8, 1:] != tile[::8, :-1]))
        if transition_count > max_transition_count:
            reference_tile = tile
            max_transition_count = transition_count
    assert reference_tile is not None

    mask = decode_mask_pixels(path, reference_tile)
    if mask.background_value or mask.encoding not in (MaskEncoding.LABELS, MaskEncoding.BINARY):
        return None
    if mask.encoding is MaskEncoding.BINARY and not (are_tiles_binary and len(tile_maxima - {0}) == 1):
        # A tile of a label image that contains a single label also decodes as binary.
        has_single_label = len(np.unique(reference_tile)) == 2 and not reference_tile.min()
        return MaskEncoding.LABELS if has_single_label else None
    return mask.encoding
