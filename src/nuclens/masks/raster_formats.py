"""Readers for the pixels of raster mask files.

Every reader returns an array of shape (height, width) or (height, width, color samples). The `source` of the
result is a prefix for `Mask.source`, which is empty unless the reader selected a part of the file.
"""

import math
from contextlib import closing
from pathlib import Path

import imagecodecs
import numpy as np
from PIL import Image
from tifffile import TiffFile

from nuclens.core.array_types import Array, ResolvedValue
from nuclens.core.errors import InputError
from nuclens.core.windows import get_full_window
from nuclens.images.channels import find_nuclear_channels, merge_names_and_dyes, resolve_raster_channels
from nuclens.io.files import get_format_suffix
from nuclens.io.planes import RasterPlane
from nuclens.io.readers import open_rasters
from nuclens.io.readers.npy import open_npy_memmap
from nuclens.io.readers.tiff import check_page_chain, check_pages, list_scenes
from nuclens.io.readers.tiff_integrity import guard_page, raise_logged_errors
from nuclens.io.readers.tiff_metadata import read_channel_dyes, read_channel_names

MAX_MASK_PIXELS = 1 << 30
_MAX_INFORM_PAGES = 8


def check_mask_size(path: Path, shape: tuple[int, ...]) -> None:
    """Raise `InputError` if `shape` has more than `MAX_MASK_PIXELS` elements."""
    if math.prod(shape) > MAX_MASK_PIXELS:
        raise InputError(
            f"{path}: the mask exceeds the limit of {MAX_MASK_PIXELS:,} pixels. Split it into fields."
        )


def read_tiff(path: Path) -> ResolvedValue[Array]:
    """Read a 2D TIFF, the nuclear channel of a multichannel TIFF, or the nucleus page of an inForm map."""
    with raise_logged_errors(), TiffFile(path) as tiff:
        check_page_chain(tiff)
        if (inform_pixels := _read_inform_nucleus_page(path, tiff)) is not None:
            return ResolvedValue(inform_pixels, "inForm's nucleus page, as ")
        scenes = list_scenes(tiff)
        _, series = scenes[0]
        check_mask_size(path, series.shape)
        check_pages(path, series)
        axes = "".join(
            axis for axis, length in zip(series.axes, series.shape, strict=True) if length > 1 or axis in "YX"
        )
        channel_names: tuple[str, ...] = ()
        if axes == "CYX":
            channel_names = merge_names_and_dyes(read_channel_names(tiff, 0), read_channel_dyes(tiff, 0))
        nuclear_indices = find_nuclear_channels(channel_names)
        if len(scenes) > 1 or not (axes in ("YX", "YXS", "SYX") or nuclear_indices):
            raise _create_multiple_planes_error(path)
        pixels = series.asarray().reshape([series.shape[series.axes.index(axis)] for axis in axes])
        if nuclear_indices:
            channel_index = nuclear_indices[0]
            return ResolvedValue(pixels[channel_index], f"channel {channel_names[channel_index]}, as ")
        return ResolvedValue(np.moveaxis(pixels, 0, 2) if axes == "SYX" else pixels, "")


def _read_inform_nucleus_page(path: Path, tiff: TiffFile) -> Array | None:
    """Return the pixels of the nucleus page, or None if `tiff` is not an inForm segmentation map."""
    pages = [page.aspage() for page in tiff.pages[:_MAX_INFORM_PAGES]]
    descriptions = [
        " ".join(str(tag.value) for tag in page.tags.getall("ImageDescription") or []) for page in pages
    ]
    if not any("<CompartmentType>" in description for description in descriptions):
        return None
    for page, description in zip(pages, descriptions, strict=True):
        if "<CompartmentType>Nucleus<" in description:
            check_mask_size(path, page.shape)
            guard_page(page)
            return page.asarray()
    raise InputError(f"{path}: the inForm map has no nucleus page. Export the cell segmentation maps.")


def read_zarr(path: Path) -> ResolvedValue[Array]:
    """Read an OME-Zarr image that consists of a single plane."""
    raster, *other_scenes = open_rasters(path)
    if other_scenes or raster.stack_axes:
        raise _create_multiple_planes_error(path)
    check_mask_size(path, raster.shape)
    plane = RasterPlane(raster, raster.axes, {})
    plane.check_complete()
    return ResolvedValue(plane[get_full_window(plane.shape)], "")


def read_png(path: Path) -> ResolvedValue[Array]:
    """Read a PNG file. An indexed image yields its palette indices if index 0 is the background."""
    with Image.open(path, formats=["PNG"]) as image:
        if image.mode != "P":
            return ResolvedValue(imagecodecs.png_decode(path.read_bytes()), "")
        palette_indices = np.asarray(image)
        # A palette either colors a label image or compresses an RGB image, whose indices are arbitrary.
        palette = np.reshape(image.getpalette() or [], (-1, 3))
        if np.bincount(palette_indices.ravel()).argmax() == 0 or not palette[0].any():
            return ResolvedValue(palette_indices, "palette indices, as ")
        return ResolvedValue(np.asarray(image.convert("RGBA")), "")


def read_npy(path: Path) -> ResolvedValue[Array]:
    """Read a NumPy file that is 2D after its singleton dimensions are removed."""
    pixels = open_npy_memmap(path)
    check_mask_size(path, pixels.shape)
    if pixels.ndim != 2 and pixels.squeeze().ndim != 2:
        raise _create_multiple_planes_error(path)
    return ResolvedValue(np.array(pixels if pixels.ndim == 2 else pixels.squeeze()), "")


def read_time_point(path: Path, time_index: int, time_count: int) -> ResolvedValue[Array]:
    """Read plane `time_index` of a stack, or raise `InputError` unless it has `time_count` planes.

    The stack axis may be T, Z or unlabeled, because writers rarely label it as time.
    """
    is_stack_format = get_format_suffix(path) in (".tif", ".tiff", ".zarr", ".npy")
    rasters = list(map(resolve_raster_channels, open_rasters(path))) if is_stack_format else []
    if len(rasters) != 1 or rasters[0].stack_axes not in [[(axis, time_count)] for axis in "TZ?"]:
        raise InputError(
            f"{path}: the image has {time_count} time points. Pass a stack of {time_count} masks, "
            "or one mask per time point, named after its image id."
        )
    (raster,) = rasters
    axes = "".join(
        axis if axis in "YX" else "T" if length > 1 else "?"
        for axis, length in zip(raster.axes, raster.shape, strict=True)
    )
    plane = RasterPlane(raster, axes, {"T": time_index})
    check_mask_size(path, plane.shape)
    with closing(raster):
        return ResolvedValue(plane[get_full_window(plane.shape)], f"plane {time_index} of a stack, as ")


def _create_multiple_planes_error(path: Path) -> InputError:
    return InputError(
        f"{path}: the file contains several masks or planes. Save only the 2D nuclear mask or, if there is "
        "one mask per image plane, measure the planes as time points with --axes, such as TYX."
    )
