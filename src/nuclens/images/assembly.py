"""Assembly of an image's channels and metadata from the rasters of its files."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nuclens.core.array_types import ResolvedValue
from nuclens.core.errors import InputError
from nuclens.images.axes import convert_time_to_cycles, resolve_axes
from nuclens.images.channels import (
    MARKER_PATTERN,
    RGB_CHANNEL_NAMES,
    find_nuclear_channels,
    make_unique_channel_names,
    resolve_nuclear_channel,
)
from nuclens.images.image import Image, ImageInfo, ImagePart, ReadOptions
from nuclens.images.marker_sheet import check_marker_sheet
from nuclens.images.pixel_size import resolve_pixel_size
from nuclens.images.rgb_classification import RgbContent, classify_rgb_content
from nuclens.io.planes import Channel, RasterPlane, split_z_planes
from nuclens.io.readers.raster import Raster

_PlaneGrid = list[list[RasterPlane]]
"""The planes of one raster, indexed by channel or color sample, and then by Z."""

_BLUE_CHANNEL_SOURCE = "blue is taken for the counterstain"


class _ChannelLayout(NamedTuple):
    """Channels, their stored names, and the nuclear channel to use if no name identifies one.

    `parts` has the first part of each channel, if the image has one file per channel.
    """

    channels: list[Channel]
    names: list[str]
    nuclear_fallback: ResolvedValue[int] | None = None
    parts: Sequence[ImagePart] = ()


def assemble_image(
    parts: Sequence[ImagePart],
    read_options: ReadOptions,
    *,
    image_id: str,
    scene_id: str,
    time_index: int,
    file_grouping: str,
    stored_nuclear_channel: ResolvedValue[int] | None = None,
) -> Image:
    """Combine `parts` into the channels and Z planes of the time point `time_index`.

    Pixels are read only from RGB images, in order to classify their content. `image_id`, `scene_id` and
    `file_grouping` are copied to the `ImageInfo`. `stored_nuclear_channel` is the channel that a run
    segmented, which replaces the selection.

    Raises
    ------
    InputError
        If the parts are inconsistent, contradict the marker sheet, or have no identifiable nuclear channel.
    """
    first_raster = parts[0].raster
    image_name = first_raster.name
    if len(parts) > 1:
        image_name += f" and {len(parts) - 1} paired with it (--pair off separates them)"
    part_axes = [resolve_part_axes(part, read_options) for part in parts]
    plane_grids = [
        _list_planes(part.raster, axes.value, time_index) for part, axes in zip(parts, part_axes, strict=True)
    ]
    has_channel_files = parts[0].channel is not None
    shapes_differ = len({grid[0][0].shape for grid in plane_grids}) > 1
    if shapes_differ or (not has_channel_files and len(set(map(len, plane_grids))) > 1):
        raise InputError(f"{image_name}: the files differ in size or number of channels.")

    if has_channel_files:
        layout = _combine_channel_files(parts, plane_grids)
    else:
        layout = _combine_plane_files(image_name, first_raster, part_axes[0].value, plane_grids, read_options)
    channels, stored_names, nuclear_fallback, channel_parts = layout
    if read_options.marker_names:
        sheet_columns = [read_options.marker_names, *read_options.channel_notes]
        check_marker_sheet(image_name, sheet_columns, stored_names, len(channels))
        stored_names = list(read_options.marker_names)
        channel_names_source = "a marker sheet"
        if len(channels) != 1 or MARKER_PATTERN.search(stored_names[0]):
            nuclear_fallback = None
    elif len(stored_names) == len(channels) and any(stored_names):
        channel_names_source = _describe_name_source(channel_parts)
    else:
        channel_names_source = "none is stated"

    channel_names = make_unique_channel_names(stored_names, len(channels))
    if stored_nuclear_channel:
        nuclear_channel, is_explicit = stored_nuclear_channel, False
    else:
        aliases = [part.alias for part in channel_parts or (parts[:1] if len(channels) == 1 else [])]
        nuclear_channel, is_explicit = resolve_nuclear_channel(
            image_name, channel_names, read_options.channel, nuclear_fallback, aliases
        )
    info = ImageInfo(
        id=image_id,
        scene_id=scene_id,
        files=tuple(path for part in parts for path in part.raster.files),
        shape=channels[0].shape,
        plane_count=len(split_z_planes(channels[0])),
        channel_names=channel_names,
        axes=ResolvedValue(part_axes[0].value.replace("?", ""), part_axes[0].source),
        nuclear_channel=nuclear_channel,
        pixel_size_um=resolve_pixel_size([part.raster.spacing for part in parts], read_options.pixel_size_um),
        file_grouping=file_grouping,
        scene=first_raster.scene,
        channel_names_source=channel_names_source,
    )
    return Image(info, channels, is_explicit, _find_repeated_stains(channel_parts, info))


def resolve_part_axes(part: ImagePart, read_options: ReadOptions) -> ResolvedValue[str]:
    """Resolve the axes of `part`. No channel axis is inferred if its file name encodes a channel."""
    expects_channels = read_options.implies_channels and part.channel is None
    axes = resolve_axes(part.raster, read_options.axes, expects_channels=expects_channels)
    if read_options.axes or part.channel is not None:
        return axes
    return convert_time_to_cycles(part.raster, axes, len(read_options.marker_names))


def _list_planes(raster: Raster, axes: str, time_index: int) -> _PlaneGrid:
    axis_sizes = dict(zip(axes, raster.shape, strict=True))
    cycle_indices = range(axis_sizes.get("R", 1))
    # A position is a part of the labels' cache key, so it has no entry for an absent cycle axis.
    cycle_positions = [{"R": index} for index in cycle_indices] if "R" in axes else [{}]
    return [
        [
            RasterPlane(
                raster, axes, {"T": time_index, "C": channel_index, "S": sample_index, "Z": z_index} | cycle
            )
            for z_index in range(axis_sizes.get("Z", 1))
        ]
        for cycle in cycle_positions
        for channel_index, sample_index in np.ndindex(axis_sizes.get("C", 1), axis_sizes.get("S", 1))
    ]


def _combine_channel_files(parts: Sequence[ImagePart], grids: Sequence[_PlaneGrid]) -> _ChannelLayout:
    """Build one channel per channel name. The RGB samples of a pseudocolor file are max-projected.

    A file with several channels, such as one cycle, contributes each of them under its stored name.
    """
    planes_by_channel: dict[tuple[str | None, int], list[RasterPlane]] = {}
    channel_names = []
    channel_parts = []
    for part, grid in zip(parts, grids, strict=True):
        if grid[-1][0].position["C"]:
            stacks = grid
            names = (
                list(part.raster.channel_names)
                if len(part.raster.channel_names) == len(grid)
                else [""] * len(grid)
            )
        else:
            stacks = [[plane for z_stack in grid[:3] for plane in z_stack]]
            names = [str(part.channel)]
        for index, (name, planes) in enumerate(zip(names, stacks, strict=True)):
            if (part.channel, index) not in planes_by_channel:
                channel_names.append(name)
                channel_parts.append(part)
            planes_by_channel.setdefault((part.channel, index), []).extend(planes)
    nuclear_fallback = (
        ResolvedValue(channel_names.index("blue"), _BLUE_CHANNEL_SOURCE) if "blue" in channel_names else None
    )
    channels = [Channel(planes) for planes in planes_by_channel.values()]
    return _ChannelLayout(channels, channel_names, nuclear_fallback, channel_parts)


def _describe_name_source(channel_parts: Sequence[ImagePart]) -> str:
    if not channel_parts:
        return "the file"
    has_stored_names = any(
        part.channel and part.channel.startswith(name) and name not in part.raster.name
        for part in channel_parts
        for name in part.raster.channel_names
    )
    return "the metadata" if has_stored_names else "the file names"


def _find_repeated_stains(channel_parts: Sequence[ImagePart], info: ImageInfo) -> tuple[int, ...]:
    """Return the channels of other raw cycles that have a nuclear name, or the nuclear channel's filter."""
    if not any(part.raw_cycle for part in channel_parts):
        return ()
    nuclear_part = channel_parts[info.nuclear_channel.value]
    return tuple(
        index
        for index, (part, name) in enumerate(zip(channel_parts, info.channel_names, strict=True))
        if part.raw_cycle != nuclear_part.raw_cycle
        and (find_nuclear_channels([name]) or part.alias == nuclear_part.alias)
    )


def _combine_plane_files(
    image_name: str, first_raster: Raster, axes: str, grids: Sequence[_PlaneGrid], read_options: ReadOptions
) -> _ChannelLayout:
    """Build the channels of one file, or of several files that are Z planes with all channels."""
    channels = [
        Channel([plane for z_stack in z_stacks for plane in z_stack]) for z_stacks in zip(*grids, strict=True)
    ]
    channel_names = list(first_raster.channel_names)
    sample_count = dict(zip(axes, first_raster.shape, strict=True)).get("S")
    if len(channels) == 1 and not (len(channel_names) == 1 and MARKER_PATTERN.search(channel_names[0])):
        return _ChannelLayout(channels, channel_names, ResolvedValue(0, "the only channel"))
    if sample_count == len(channels) >= 3 and len(channel_names) != sample_count:
        return _interpret_rgb_samples(image_name, channels, expects_channels=read_options.implies_channels)
    return _ChannelLayout(channels, channel_names)


def _interpret_rgb_samples(
    image_name: str, samples: list[Channel], *, expects_channels: bool
) -> _ChannelLayout:
    nuclear_fallback = None
    match classify_rgb_content(samples):
        case RgbContent.FOUR_CHANNELS:
            return _ChannelLayout(samples, [])
        case RgbContent.GRAYSCALE if not expects_channels:
            return _ChannelLayout(samples[:1], [], ResolvedValue(0, "the picture is grey"))
        case RgbContent.BRIGHT_FIELD if not expects_channels:
            raise InputError(
                f"{image_name}: the bright background indicates a bright-field image. "
                "If it is a fluorescence image, pass --channel."
            )
        case RgbContent.BLUE_COUNTERSTAIN:
            nuclear_fallback = ResolvedValue(RGB_CHANNEL_NAMES.index("blue"), _BLUE_CHANNEL_SOURCE)
    return _ChannelLayout(samples[:3], list(RGB_CHANNEL_NAMES), nuclear_fallback)
