"""Reader for Zeiss CZI files, based on the czifile library.

czifile parses and decodes the subblocks, and this module composites them. czifile's compositing skips
deleted subblocks, accepts truncated subblocks and converts between pixel types, all without an error.
"""

import math
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING
from xml.etree import ElementTree

import numpy as np

from nuclens.core.array_types import Array
from nuclens.core.errors import InputError
from nuclens.io.readers.raster import Index, PixelSpacing, Raster
from nuclens.io.readers.vendor_support import LazyFileHandle, check_scene_count, read_frames

if TYPE_CHECKING:
    from czifile import CziDirectoryEntryDV, CziFile

_PIXEL_TYPES = {"GRAY8", "GRAY16", "GRAY32FLOAT", "BGR24", "BGR48", "BGR96FLOAT"}
_NO_SCENE = -1
_MAX_CACHED_BYTES = 1 << 25
"""The maximum size of the decompressed subblock cache. Adjacent windows often read the same subblocks."""
type Coordinate = tuple[tuple[str, int], ...]
"""A plane's index along each dimension except Y and X, sorted by dimension. Indices need not start at 0."""


@dataclass(frozen=True)
class _Mosaic:
    """The full-resolution subblocks of one plane. Where they overlap, the later entry takes precedence."""

    entries: Sequence[CziDirectoryEntryDV]
    starts: Array
    """Each subblock's first row and column, in the file's coordinates."""
    stops: Array


def open_czi(path: Path) -> list[Raster]:
    """Return one raster for each scene of a CZI file, in which the tiles of a mosaic are composited."""
    import czifile  # A module-level import would increase the startup time of every command.

    handle = LazyFileHandle(path, partial(czifile.CziFile, path))
    with closing(handle), handle.acquire_file() as file:
        scenes = _group_subblocks(_read_directory(path, file))
        check_scene_count(path, len(scenes))
        metadata = ElementTree.fromstring(file.metadata())
        return [_create_raster(path, handle, metadata, index, scenes[index]) for index in sorted(scenes)]


def _read_directory(path: Path, file: CziFile) -> Sequence[CziDirectoryEntryDV]:
    """Return the validated subblock directory entries of `file`.

    `CziFile.subblock_directory` would return a partial list for an unfinished or multi-file image.
    """
    from czifile import CziSegment, CziSubBlockDirectorySegmentData

    entries = CziSubBlockDirectorySegmentData(CziSegment(file, file.header.directory_position)).entries
    for entry in entries:
        if entry.file_part or file.header.file_part:
            raise InputError(f"{path}: the image is split across files. Save it from ZEN as a single file.")
        if entry.pixel_type.name not in _PIXEL_TYPES or (entry.compression and entry.decode is None):
            raise InputError(
                f"{path}: pixel type {entry.pixel_type.name} with compression {entry.compression.name} "
                "is not supported. Export the image as OME-TIFF."
            )
    return entries


def _group_subblocks(entries: Sequence[CziDirectoryEntryDV]) -> dict[int, dict[Coordinate, _Mosaic]]:
    """Group `entries` by scene index and plane. A plane with only pyramid subblocks has an empty mosaic."""
    scenes: dict[int, dict[Coordinate, list[CziDirectoryEntryDV]]] = {}
    for entry in sorted(entries, key=lambda entry: entry.mosaic_index):
        starts = zip(entry.dims, entry.start, strict=True)
        coordinate = tuple(sorted((axis, start) for axis, start in starts if axis not in "YXS"))
        plane_entries = scenes.setdefault(entry.scene_index, {}).setdefault(coordinate, [])
        if not entry.is_pyramid:
            plane_entries.append(entry)
    if len(scenes) > 1 and any(scenes.pop(_NO_SCENE, {}).values()):
        raise ValueError("some full-resolution subblocks have no scene index")
    return {
        scene: {coordinate: _build_mosaic(plane_entries) for coordinate, plane_entries in planes.items()}
        for scene, planes in scenes.items()
    }


def _build_mosaic(entries: Sequence[CziDirectoryEntryDV]) -> _Mosaic:
    starts = [[entry.start[entry.dims.index(axis)] for axis in "YX"] for entry in entries]
    stops = [[entry.stop[entry.dims.index(axis)] for axis in "YX"] for entry in entries]
    return _Mosaic(entries, np.array(starts), np.array(stops))


def _list_plane_indices(path: Path, planes: dict[Coordinate, _Mosaic]) -> dict[str, list[int]]:
    """Return the indices along each dimension, or raise `InputError` if a plane or tile is missing."""
    indices = {axis: sorted({dict(plane)[axis] for plane in planes}) for axis, _ in next(iter(planes))}
    tile_counts = {len(mosaic.entries) for mosaic in planes.values()}
    if len(planes) != math.prod(map(len, indices.values())) or len(tile_counts) > 1 or 0 in tile_counts:
        raise InputError(
            f"{path}: some planes or tiles are missing, as after an aborted acquisition. "
            "Export the complete planes from ZEN."
        )
    return indices


def _decode_subblock(entry: CziDirectoryEntryDV, file: CziFile) -> Array:
    """Return an array of shape (Y, X, S), with color samples in RGB order."""
    from czifile import CziSegment, CziSubBlockSegmentData

    subblock = CziSubBlockSegmentData(CziSegment(file, entry.file_position))
    byte_count = entry.stored_size * entry.dtype.itemsize
    if entry.compression and subblock.data_size == byte_count:
        # czifile would return the compressed bytes as pixels.
        raise ValueError(f"the compressed subblock at offset {entry.file_position} has its uncompressed size")
    file.maxcache = _MAX_CACHED_BYTES // byte_count
    pixels = subblock.data(copy=False)
    if pixels.size != entry.stored_size or pixels.dtype != entry.dtype:
        raise ValueError(f"the subblock at offset {entry.file_position} does not match its directory entry")
    return pixels.reshape([entry.shape[entry.dims.index(axis)] for axis in "YXS"])


def _composite_window(handle: LazyFileHandle, mosaic: _Mosaic, start: Array, output: Array) -> None:
    """Copy subblocks into `output`, whose first row and column are at `start` in the file's coordinates."""
    overlap_starts = np.maximum(mosaic.starts, start)
    overlap_stops = np.minimum(mosaic.stops, start + output.shape[:2])
    for index in np.flatnonzero((overlap_starts < overlap_stops).all(axis=1)).tolist():
        entry = mosaic.entries[index]
        source, target = (
            tuple(map(slice, overlap_starts[index] - origin, overlap_stops[index] - origin, strict=True))
            for origin in (mosaic.starts[index], start)
        )
        output[target] = handle.read_frame_region(
            entry.file_position, partial(_decode_subblock, entry), source
        )


def _create_raster(
    path: Path,
    handle: LazyFileHandle,
    metadata: ElementTree.Element,
    scene_index: int,
    planes: dict[Coordinate, _Mosaic],
) -> Raster:
    plane_indices = _list_plane_indices(path, planes)
    outer_axes = [axis for axis, indices in plane_indices.items() if len(indices) > 1]
    pixel_types = {entry.pixel_type for mosaic in planes.values() for entry in mosaic.entries}
    if len({pixel_type.samples for pixel_type in pixel_types}) > 1:
        raise InputError(
            f"{path}: the image mixes color and grayscale channels. Export only the fluorescence channels."
        )
    sample_count = next(iter(pixel_types)).samples
    is_color = sample_count > 1
    dtype = np.result_type(*(pixel_type.dtype for pixel_type in pixel_types))
    origin = np.min([mosaic.starts.min(axis=0) for mosaic in planes.values()], axis=0)
    extent = (np.max([mosaic.stops.max(axis=0) for mosaic in planes.values()], axis=0) - origin).tolist()
    axes = "".join(axis if axis in "TCZ" else "?" for axis in outer_axes) + "YX"
    shape = (*(len(plane_indices[axis]) for axis in outer_axes), *extent)
    if is_color:
        axes += "S"
        shape += (3,)

    def read_frame(position: tuple[int, ...], index: Index) -> Array:
        offsets = dict(zip(outer_axes, position, strict=True))
        coordinate = tuple((axis, indices[offsets.get(axis, 0)]) for axis, indices in plane_indices.items())
        rows, columns = (
            range(length)[axis_index] if isinstance(axis_index, slice) else range(axis_index, axis_index + 1)
            for axis_index, length in zip(index, extent, strict=False)
        )
        pixels = np.zeros((len(rows), len(columns), sample_count), dtype)
        start = np.add(origin, (rows.start, columns.start))
        _composite_window(handle, planes[coordinate], start, pixels)
        local_index = [slice(None) if isinstance(axis_index, slice) else 0 for axis_index in index[:2]]
        return np.asarray(pixels[*local_index, index[2] if is_color else 0])

    scene = metadata.find(f"Metadata/Information/Image/Dimensions/S/Scenes/Scene[@Index='{scene_index}']")
    well = None if scene is None else scene.find("Shape[RowIndex][ColumnIndex]")
    channels = _find_channel_elements(metadata, plane_indices.get("C", [0]))
    return Raster(
        name=str(path),
        axes=axes,
        shape=shape,
        dtype=dtype,
        read=partial(read_frames, shape, len(outer_axes), read_frame),
        close=handle.close,
        files=(path,),
        channel_names=tuple(channel.get("Name", "") for channel in channels),
        channel_dyes=tuple(channel.findtext("Fluor", "") for channel in channels),
        spacing=_read_spacing(metadata),
        scene="" if scene is None else scene.get("Name", ""),
        well="" if well is None else well.get("Name", ""),
    )


def _find_channel_elements(
    metadata: ElementTree.Element, channel_indices: Sequence[int]
) -> list[ElementTree.Element]:
    channels = metadata.findall("Metadata/Information/Image/Dimensions/Channels/Channel")
    return [channels[index] for index in channel_indices] if max(channel_indices) < len(channels) else []


def _read_spacing(metadata: ElementTree.Element) -> PixelSpacing | None:
    width_m, height_m = (
        float(metadata.findtext(f"Metadata/Scaling/Items/Distance[@Id='{axis}']/Value") or 0) for axis in "XY"
    )
    return PixelSpacing(width_m, height_m, "m", "the CZI metadata") if width_m and height_m else None
