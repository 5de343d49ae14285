"""Dispatch of a mask file to the reader of its format."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from nuclens.core.array_types import Array, ResolvedValue, Shape
from nuclens.core.errors import InputError
from nuclens.io.files import get_format_suffix
from nuclens.io.readers.raster import translate_read_errors
from nuclens.masks.mask import Mask, MaskEncoding
from nuclens.masks.pixel_encodings import ENCODING_DESCRIPTIONS, decode_mask_pixels
from nuclens.masks.raster_formats import read_npy, read_png, read_tiff, read_time_point, read_zarr
from nuclens.masks.rasterization import rasterize_outlines
from nuclens.masks.vector_formats import Outlines, read_geojson, read_imagej_rois
from nuclens.masks.xenium_boundaries import BOUNDARY_SUFFIX

_RASTER_READERS: dict[str, Callable[[Path], ResolvedValue[Array]]] = {
    ".tif": read_tiff,
    ".tiff": read_tiff,
    ".png": read_png,
    ".npy": read_npy,
    ".zarr": read_zarr,
}
_VECTOR_READERS: dict[str, Callable[[Path], Outlines]] = {
    ".zip": read_imagej_rois,
    ".roi": read_imagej_rois,
    ".geojson": read_geojson,
    ".json": read_geojson,
    ".geojson.gz": read_geojson,
}
_UNSUPPORTED_SUFFIXES = (".jpg", ".jpeg", ".bmp", ".gif", ".webp", ".npz")
MASK_SUFFIXES = frozenset([*_RASTER_READERS, *_VECTOR_READERS, BOUNDARY_SUFFIX, *_UNSUPPORTED_SUFFIXES])
"""The suffixes of mask files. Unsupported formats are included so that they are reported, not skipped."""


def is_vector_format(path: Path) -> bool:
    """Return whether `path` stores outlines, in which case `read_mask` requires the image shape."""
    return get_format_suffix(path) in _VECTOR_READERS


def read_mask(path: Path, shape: Shape | None = None, time_point: tuple[int, int] | None = None) -> Mask:
    """Read a mask file of any supported format as a label image.

    Parameters
    ----------
    path
        A TIFF, PNG, NumPy, OME-Zarr, ImageJ ROI or GeoJSON file.
    shape
        `(height, width)` of the image in pixels. Vector formats require it, and raster formats ignore it.
    time_point
        The plane index and the expected plane count, if the file is a stack with one mask per time point.

    Raises
    ------
    InputError
        If the file is unreadable, has an unsupported format or is not a valid mask.
    """
    suffix = get_format_suffix(path)
    with translate_read_errors(path):
        if time_point or suffix in _RASTER_READERS:
            pixels = read_time_point(path, *time_point) if time_point else _RASTER_READERS[suffix](path)
            mask = decode_mask_pixels(path, pixels.value)
            if time_point and mask.value.max() == 1 and np.array_equal(mask.value > 0, pixels.value > 0):
                # A plane with one nucleus decodes as binary, but the label identifies it across time points.
                mask = Mask(
                    np.ceil(pixels.value).astype(np.uint32),
                    ENCODING_DESCRIPTIONS[MaskEncoding.LABELS],
                    MaskEncoding.LABELS,
                )
            return replace(mask, source=pixels.source + mask.source)
        if suffix == BOUNDARY_SUFFIX:
            raise InputError(
                f"{path}: a boundary table applies to one calibrated image. Import it with "
                "`nuclens measure`, and pass that run instead."
            )
        if suffix not in _VECTOR_READERS:
            raise InputError(
                f"{path}: {suffix} is not a supported mask format. Save the mask as TIFF or PNG."
            )
        if shape is None:
            raise InputError(f"{path}: a file of outlines does not store the image size. Pass --images.")
        return rasterize_outlines(path, _VECTOR_READERS[suffix](path), shape)
