"""Reader for Leica LIF files, based on the liffile library."""

from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np

from nuclens.core.array_types import Array
from nuclens.io.readers.raster import Index, PixelSpacing, Raster
from nuclens.io.readers.vendor_support import LazyFileHandle, check_scene_count, read_frames

_MOSAIC_AXIS = "M"


def open_lif(path: Path) -> list[Raster]:
    """Return one raster for each image, and for each tile of an unmerged mosaic. FLIM data is skipped."""
    import liffile  # A module-level import would increase the startup time of every command.

    handle = LazyFileHandle(path, partial(liffile.LifFile, path))
    with closing(handle), handle.acquire_file() as file:
        images = [(index, image) for index, image in enumerate(file.images) if not image.is_flim]
        check_scene_count(path, sum(image.sizes.get(_MOSAIC_AXIS, 1) for _, image in images))
        return [raster for index, image in images for raster in _create_rasters(path, handle, index, image)]


def _create_rasters(path: Path, handle: LazyFileHandle, image_index: int, image: Any) -> Iterator[Raster]:
    memory_block = image.memory_block
    if memory_block.size < image.nbytes or memory_block.offset + memory_block.size > path.stat().st_size:
        raise EOFError(f"the pixels of {image.name} are missing")
    axes = [axis for axis in image.sizes if axis != _MOSAIC_AXIS]
    shape = tuple(image.sizes[axis] for axis in axes)
    frame_ndim = 3 if "S" in axes else 2
    outer_axes = axes[:-frame_ndim]
    frame_axes = axes[-frame_ndim:]
    # In a volume of XZ scans, Y is an outer axis. Its letter becomes "?", since no frame is a YX plane.
    axis_letters = "".join(
        axis if axis in ("TCZ" if axis in outer_axes else "ZYXS") else "?" for axis in axes
    )
    steps_m = [np.diff(image.coords.get(axis, [0])[:2]) for axis in frame_axes[:2]]
    spacing = None
    if len(steps_m) == 2 and all(map(len, steps_m)):
        row_step_m, column_step_m = (abs(step[0]) for step in steps_m)
        spacing = PixelSpacing(column_step_m, row_step_m, "m", "the LIF metadata")

    # liffile's frame access ignores the row padding of RGB images, and a second channel axis.
    supports_frames = "S" not in axes and "C0" not in axes and list(image.frames.frame_sizes) == frame_axes

    def read_frame(tile_coordinates: dict[str, int], position: tuple[int, ...], index: Index) -> Array:
        coordinates = {**tile_coordinates, **dict(zip(outer_axes, position, strict=True))}
        if supports_frames:
            return handle.read_frame_region(
                (image_index, coordinates), lambda file: file.images[image_index].frame(**coordinates), index
            )
        full_index = tuple(coordinates[axis] for axis in image.sizes if axis in coordinates) + index
        return handle.read_frame_region(
            image_index, lambda file: _read_full_image(file.images[image_index]), full_index
        )

    is_mosaic = _MOSAIC_AXIS in image.sizes
    for tile_index in range(image.sizes.get(_MOSAIC_AXIS, 1)):
        tile_coordinates = {_MOSAIC_AXIS: tile_index} if is_mosaic else {}
        channel_names, channel_dyes = _read_names_and_dyes(image)
        yield Raster(
            name=str(path),
            axes=axis_letters,
            shape=shape,
            dtype=np.dtype(image.dtype),
            read=partial(read_frames, shape, len(outer_axes), partial(read_frame, tile_coordinates)),
            close=handle.close,
            files=(path,),
            channel_names=channel_names,
            channel_dyes=channel_dyes,
            spacing=spacing,
            scene=f"{image.path}, tile {tile_index}" if is_mosaic else image.path,
        )


def _read_full_image(image: Any) -> Array:
    shape = image.shape  # liffile detects row padding only when `shape` is accessed, so it is read first.
    return np.reshape(image.asarray(), shape)


def _read_names_and_dyes(image: Any) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return the channel names and dyes from the first metadata location with one entry per channel."""
    root = image.xml_element
    widefield_channels = list(root.iter("WideFieldChannelInfo"))
    widefield_names = [channel.get("UserDefName", "") for channel in widefield_channels]
    filter_cubes = [channel.get("FluoCubeName", "") for channel in widefield_channels]
    for names, dyes in [
        (_read_dye_names(root), []),
        (widefield_names, filter_cubes),
        (_read_confocal_names(root), []),
    ]:
        if len(names) == image.sizes.get("C", 1) and any([*names, *dyes]):
            return tuple(names), tuple(dyes)
    return (), ()


def _read_dye_names(root: Element) -> list[str]:
    channels = root.findall("./Data/Image/ImageDescription/Channels/ChannelDescription")
    channels.sort(key=lambda channel: int(channel.get("BytesInc", 0)))
    return [channel.findtext(".//ChannelProperty[Key='DyeName']/Value", "") for channel in channels]


def _read_confocal_names(root: Element) -> list[str]:
    scans = (
        root.findall(".//LDM_Block_Sequential_List/ATLConfocalSettingDefinition")
        or root.findall(".//ATLConfocalSettingDefinition")[:1]
    )
    dye_names = []
    for scan in scans:
        for detector in scan.iter("Detector"):
            if detector.get("IsActive") == "1":
                bands = [
                    band for band in scan.iter("MultiBand") if band.get("Channel") == detector.get("Channel")
                ]
                dye_names.append(bands[0].get("DyeName", "") if bands else "")
    return dye_names
