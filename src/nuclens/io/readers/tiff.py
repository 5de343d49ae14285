"""Reader for TIFF files: plain, OME, ImageJ, QPTIFF and inForm component data."""

import math
import re
import struct
from functools import partial
from pathlib import Path

from tifffile import COMPRESSION, PHOTOMETRIC, TiffFile, TiffPageSeries

from nuclens.core.array_types import Array
from nuclens.core.errors import InputError
from nuclens.io.readers.raster import Raster, translate_read_errors
from nuclens.io.readers.tiff_integrity import guard_page, raise_logged_errors
from nuclens.io.readers.tiff_metadata import (
    check_ome_metadata,
    read_channel_dyes,
    read_channel_names,
    read_metadata_file_name,
    read_plate_position,
    read_slice_labels,
    read_spacing,
)
from nuclens.io.readers.tiff_pixels import TiffSeriesReader

_ASSOCIATED_IMAGE_PATTERN = re.compile(r"(thumbnail|overview|label|macro)( image)?", re.IGNORECASE)


def open_tiff(path: Path) -> list[Raster]:
    """Return one raster for each series that `list_scenes` selects."""
    # tifffile's Micro-Manager mode would ignore the channel names and calibration in the OME metadata.
    with raise_logged_errors(), TiffFile(path, is_mmstack=False) as tiff:
        check_page_chain(tiff)
        scenes = list_scenes(tiff)
        is_appended_stack = len(scenes) > 1 and all(
            series.kind == "shaped" and series.ndim == 2 for _, series in scenes
        )
        if not is_appended_stack:
            return [_create_raster(path, tiff, index, series) for index, series in scenes]
    # Planes that a script appended individually form one stack with an unspecified axis, not separate scenes.
    with raise_logged_errors(), TiffFile(path, is_shaped=False) as tiff:
        return [_create_raster(path, tiff, index, series) for index, series in list_scenes(tiff)]


def open_tiff_dataset(metadata_path: Path, first_path: Path, ome_xml: str) -> list[Raster]:
    """Return the images of `ome_xml`, the content of `metadata_path`. `first_path` is one of their files."""
    with (
        raise_logged_errors(),
        TiffFile(first_path, omexml=ome_xml, is_shaped=False, is_mmstack=False) as tiff,
    ):
        scenes = list_scenes(tiff)
        if any(series.kind != "ome" for _, series in scenes):
            raise ValueError("the metadata does not match the TIFF files")
        return [_create_raster(metadata_path, tiff, index, series) for index, series in scenes]


def read_first_series(path: Path) -> Array:
    """Read the first series of `path` like `tifffile.imread`, but raise `InputError` for a corrupt file."""
    with translate_read_errors(path), raise_logged_errors(), TiffFile(path) as tiff:
        check_page_chain(tiff)
        check_pages(path, tiff.series[0])
        return tiff.asarray()


def list_scenes(tiff: TiffFile) -> list[tuple[int, TiffPageSeries]]:
    """Return each series with its index, excluding thumbnails and a slide's label and overview images.

    The first series is always included. Invalid OME metadata raises `ValueError`.
    """
    check_ome_metadata(tiff)
    return [
        (index, series)
        for index, series in enumerate(tiff.series)
        if index == 0 or not (_ASSOCIATED_IMAGE_PATTERN.fullmatch(series.name) or series.keyframe.is_reduced)
    ]


def _create_raster(path: Path, tiff: TiffFile, series_index: int, series: TiffPageSeries) -> Raster:
    keyframe = series.keyframe
    if "<CompartmentType>" in keyframe.description or path.stem.endswith("_binary_seg_maps"):
        raise InputError(
            f"{path}: the file contains inForm's label maps, not an image. Pass the component_data file."
        )
    if keyframe.photometric == PHOTOMETRIC.YCBCR and "JPEG" not in COMPRESSION(keyframe.compression).name:
        raise InputError(f"{path}: the color space is YCbCr, which mixes the channels. Save it as RGB.")
    files = check_pages(path, series)
    axes = re.sub("[^YXCSZT]", "?", series.axes)
    is_color = keyframe.photometric in (PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR)
    if "S" in axes and not (is_color and axes.endswith("S")):
        # Some writers store any stack of three or four planes as color samples.
        axes = axes.replace("S", "?")
    # A plate has tens of thousands of single-page files, whose parsed tags would fill the memory.
    is_single_page = len(tiff.pages) == len(tiff.series) == len(files) == 1
    reader = TiffSeriesReader(
        path, partial(_parse_single_page, path.absolute()) if is_single_page else series
    )
    is_imagej_stack = series.kind == "imagej" and axes in ("ZYX", "?YX")
    well, site = read_plate_position(tiff, series_index)
    metadata_name = read_metadata_file_name(tiff)
    return Raster(
        name=str(path),
        axes=axes,
        shape=series.shape,
        dtype=series.dtype,
        read=reader.read,
        close=reader.close,
        files=files,
        channel_names=read_channel_names(tiff, series_index),
        channel_dyes=read_channel_dyes(tiff, series_index),
        slice_labels=read_slice_labels(tiff) if is_imagej_stack else (),
        spacing=read_spacing(tiff, series_index),
        scene=series.name if len(tiff.series) > 1 and series.kind == "ome" else "",
        well=well,
        site=site,
        metadata_file=path.parent / metadata_name if metadata_name else None,
    )


def _parse_single_page(path: Path) -> TiffPageSeries:
    with raise_logged_errors(), TiffFile(path, is_mmstack=False) as tiff:
        check_pages(path, tiff.series[0])
        return tiff.series[0]


def check_page_chain(tiff: TiffFile) -> None:
    """Raise `EOFError` if trailing pages are missing.

    tifffile returns the remaining pages of a truncated file, which resemble an image with fewer planes.
    """
    pointer_offset = tiff.pages.next_page_offset
    if pointer_offset is not None:
        tiff.filehandle.seek(pointer_offset)
        if struct.unpack(tiff.tiff.offsetformat, tiff.filehandle.read(tiff.tiff.offsetsize))[0]:
            raise EOFError(f"the pages after page {len(tiff.pages)} are missing")
    plane_count = (tiff.imagej_metadata or {}).get("images", 1)
    if plane_count > 1 and math.prod(tiff.series[0].shape) < plane_count * tiff.series[0].keyframe.size:
        raise EOFError(f"some of its {plane_count} planes are missing")


def check_pages(path: Path, series: TiffPageSeries) -> tuple[Path, ...]:
    """Apply `guard_page` to every page of `series`, and return the files that contain the pages.

    Raises
    ------
    EOFError
        If a page is missing, which tifffile would fill with zeros.
    InputError
        If a file of a multi-file OME-TIFF is missing.
    """
    files = {path.resolve(): path}
    for page in series.pages:
        if page is None and series.kind != "ome":
            raise EOFError("some of its planes are missing")
        if page is None:
            raise InputError(
                f"{path}: some planes are in files that are not here. Move all files into one directory."
            )
        guard_page(page)
        page_path = Path(page.parent.filehandle.path)
        files.setdefault(page_path.resolve(), page_path)
    return tuple(files.values())
