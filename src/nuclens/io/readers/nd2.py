"""Reader for Nikon ND2 files, based on the nd2 library."""

import math
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from nuclens.core.array_types import Array
from nuclens.io.readers.raster import Index, PixelSpacing, Raster
from nuclens.io.readers.vendor_support import LazyFileHandle, check_scene_count, read_frames

_STAGE_AXIS = "P"


def open_nd2(path: Path) -> list[Raster]:
    """Return one raster for each stage position of an ND2 file."""
    import nd2  # A module-level import would increase the startup time of every command.

    handle = LazyFileHandle(path, partial(nd2.ND2File, path))
    with closing(handle), handle.acquire_file() as file:
        axis_sizes = dict(file.sizes)
        channels = file.metadata.channels or []
        scene_count = axis_sizes.get(_STAGE_AXIS, 1)
        check_scene_count(path, scene_count)
        loop_sizes = {axis: length for axis, length in axis_sizes.items() if axis not in "CYXS"}
        frame_count = math.prod(loop_sizes.values())
        if frame_count > file.attributes.sequenceCount:
            raise EOFError(f"the experiment has {frame_count} frames, but the file has fewer")
        file.read_frame(frame_count - 1)  # This raises an error if the file is truncated.
        is_calibrated = file.is_legacy or not channels or channels[0].volume.axesCalibrated[0]
        width_um, height_um, _ = file.voxel_size()
        scene_names = [
            point.name or ""
            for loop in file.experiment
            if loop.type == "XYPosLoop"
            for point in loop.parameters.points
        ]
        channel_names = tuple(channel.channel.name for channel in channels)
        dtype = np.dtype(file.dtype)
    outer_axes = [axis for axis in loop_sizes if axis != _STAGE_AXIS]
    axes = [axis for axis in axis_sizes if axis != _STAGE_AXIS]
    shape = tuple(axis_sizes[axis] for axis in axes)

    def read_frame(scene_index: int, position: tuple[int, ...], index: Index) -> Array:
        coordinates = {_STAGE_AXIS: scene_index, **dict(zip(outer_axes, position, strict=True))}
        loop_indices = [coordinates[axis] for axis in loop_sizes]
        frame_index = int(np.ravel_multi_index(loop_indices, list(loop_sizes.values()))) if loop_sizes else 0

        def decode_frame(file: Any) -> Array:
            frame = file.read_frame(frame_index).reshape(shape[len(outer_axes) :])
            return np.asarray(frame[..., ::-1] if "S" in axes else frame)  # Samples are stored in BGR order.

        return handle.read_frame_region(frame_index, decode_frame, index)

    return [
        Raster(
            name=str(path),
            axes="".join(axis if axis in "TCZYXS" else "?" for axis in axes),
            shape=shape,
            dtype=dtype,
            read=partial(read_frames, shape, len(outer_axes), partial(read_frame, scene_index)),
            close=handle.close,
            files=(path,),
            channel_names=channel_names,
            spacing=PixelSpacing(width_um, height_um, "um", "the ND2 metadata") if is_calibrated else None,
            scene=scene_names[scene_index] if scene_index < len(scene_names) else "",
        )
        for scene_index in range(scene_count)
    ]
