"""The image type, its metadata, and the options that control how image files are interpreted."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from nuclens.core.arguments import to_boolean
from nuclens.core.array_types import ResolvedValue, Shape
from nuclens.core.errors import UsageError
from nuclens.images.locations import ImageLocation
from nuclens.images.marker_sheet import read_marker_sheet
from nuclens.io.planes import Channel
from nuclens.io.readers.raster import Raster

_MAX_PIXEL_SIZE_UM = 100


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """Options that control how image files are interpreted.

    Attributes
    ----------
    channel
        The name or index of the nuclear channel. If it is None, it is inferred from the channel names.
    axes
        An axis order that overrides the metadata, such as `ZCYX`.
    pixel_size_um
        A pixel size that overrides the metadata.
    pair
        How files are grouped into images: `auto`, `off`, or a pattern such as `{image}_{channel}`.
    channel_names
        The names of all channels, or the path of a marker sheet. The sheet is read on construction, so that
        the run manifest stores the names instead of the path.
    channel_notes
        The other columns of the marker sheet, such as dyes, against which stored channel names are checked.
    check_content
        Whether an image is rejected if its pixels show that it cannot give a valid result.

    Raises
    ------
    UsageError
        If `axes`, `pixel_size_um` or the marker sheet is invalid.
    """

    channel: str | int | None = None
    axes: str | None = None
    pixel_size_um: float | None = None
    pair: str = "auto"
    channel_names: Sequence[str] | str | os.PathLike[str] = ()
    channel_notes: Sequence[Sequence[str]] = ()
    check_content: bool = True

    def __post_init__(self) -> None:
        # The normalization must be idempotent: it also runs on stored settings and in `dataclasses.replace`.
        if isinstance(self.channel_names, str | os.PathLike):
            names, *notes = read_marker_sheet(Path(self.channel_names).expanduser())
        else:
            names = tuple(map(str, self.channel_names))
            notes = [tuple(column) for column in self.channel_notes if len(column) == len(names)]
        object.__setattr__(self, "channel_names", names)
        object.__setattr__(self, "channel_notes", tuple(notes))
        object.__setattr__(self, "check_content", to_boolean("--check-content", self.check_content))
        if self.axes is not None:
            object.__setattr__(self, "axes", _normalize_axes(self.axes))
        if self.pixel_size_um is not None and not 0 < self.pixel_size_um < _MAX_PIXEL_SIZE_UM:
            raise UsageError(
                f"--pixel-size must be between 0 and {_MAX_PIXEL_SIZE_UM} µm; got {self.pixel_size_um}."
            )

    @property
    def marker_names(self) -> tuple[str, ...]:
        """The value of `channel_names`, narrowed to the type that it has after construction."""
        assert isinstance(self.channel_names, tuple)
        return self.channel_names

    @property
    def implies_channels(self) -> bool:
        """Whether the options imply a multichannel image, by selecting a channel or naming several."""
        return self.channel is not None or len(self.marker_names) > 1


def _normalize_axes(axes_option: str) -> str:
    axes = re.sub("C(?=.*C)", "R", axes_option.upper(), count=1)
    if not re.fullmatch("[TRZCSYX]+", axes) or len(set(axes)) < len(axes) or not {"Y", "X"} <= set(axes):
        raise UsageError(
            f"--axes {axes_option} is not valid. Use Y and X, and each of T, R, Z, C and S at most once."
        )
    return axes


@dataclass(frozen=True)
class ImagePart:
    """One raster of an image.

    Attributes
    ----------
    channel
        The name of the raster's channel, if the image has one file per channel.
    alias
        The text of the file name by which `--channel` can also select it, such as `w1`.
    raw_cycle
        The cycle in the file name, unless the cycles are known to be registered to each other.
    """

    raster: Raster
    channel: str | None = None
    alias: str = ""
    raw_cycle: str = ""


@dataclass(frozen=True)
class ImageInfo:
    """The metadata of an image, with the source of every inferred value.

    Attributes
    ----------
    id
        The image id, which is unique within a run.
    scene_id
        The image id without its time point. All time points of one scene have the same value.
    files
        The files that contain the image. The tuple is empty for an in-memory array.
    shape
        `(height, width)` in pixels.
    plane_count
        The number of Z planes in the maximum intensity projection.
    channel_names
        One distinct name per channel.
    axes
        The axis order of the first file.
    nuclear_channel
        The index of the nuclear channel.
    pixel_size_um
        The pixel size, whose value is None if it is missing or implausible.
    file_grouping
        A description of how the files were grouped.
    scene
        The name of the scene within its file, which may be empty.
    channel_names_source
        A description of the source of `channel_names`.
    location
        The plate, well, site and time point.
    """

    id: str
    scene_id: str
    files: tuple[Path, ...]
    shape: Shape
    plane_count: int
    channel_names: tuple[str, ...]
    axes: ResolvedValue[str]
    nuclear_channel: ResolvedValue[int]
    pixel_size_um: ResolvedValue[float | None]
    file_grouping: str
    scene: str
    channel_names_source: str
    location: ImageLocation = field(default_factory=ImageLocation)


@dataclass(frozen=True)
class Image:
    """A 2D multichannel image whose pixels are read lazily. Exiting its context closes the files."""

    info: ImageInfo
    channels: Sequence[Channel]
    is_nuclear_channel_explicit: bool = False
    """Whether `ReadOptions.channel` selected the nuclear channel."""
    repeated_nuclear_indices: tuple[int, ...] = ()
    """The channels that repeat the nuclear stain in other cycles, if the cycles may be unregistered."""

    @property
    def nuclear(self) -> Channel:
        """The nuclear channel."""
        return self.channels[self.info.nuclear_channel.value]

    def with_info(self, **changes: Any) -> Self:
        """Return a copy in which `changes` replace fields of `info`."""
        return replace(self, info=replace(self.info, **changes))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        for channel in self.channels:
            for plane in channel.raster_planes:
                plane.raster.close()
