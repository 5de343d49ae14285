"""The types that describe which files form an image, and the role of each file."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from nuclens.core.errors import InputError
from nuclens.images.locations import ImageLocation
from nuclens.images.naming_schemes import GUID_REGEX, NamingScheme
from nuclens.io.files import normalize_name, strip_extension
from nuclens.io.readers.raster import Raster

type RastersByPath = Mapping[Path, Sequence[Raster] | InputError]
"""The scenes of each file, or the error from reading its header."""
type NameTokens = tuple[str, ...]

SEPARATORS = " _-."
PLANE_PLACEHOLDER = "\0"
DERIVED_FILE_PATTERN = re.compile(
    r"(?<![a-z])(?:merged?|overlay|composite|(?:cp_)?masks?|labels?|outlines?|rgb|thumb(?:nail)?"
    r"|binary_seg_maps|c\d[+-]\d)(?![a-z])",
    re.IGNORECASE,
)
"""Matches the name of a file that was derived from an image and is not one of its channels."""

_GUID_PATTERN = re.compile(GUID_REGEX, re.IGNORECASE)
_TOKEN_PATTERN = re.compile(r"\d+|[^\d _.-]+")


@dataclass(frozen=True)
class FileAssignment:
    """The image, channel and Z plane that a file name encodes.

    Attributes
    ----------
    image_key
        The substrings of the name that remain without the other fields. Files with an equal key belong to one
        image.
    channel, cycle
        The text of the two fields that identify the channel.
    marker
        The name of the channel, if the file name contains it in addition to `channel`.
    location_fields
        The text of the well, the site and the time point in a `--pair` pattern.
    """

    image_key: tuple[str, ...]
    channel: str | None = None
    plane: int | None = None
    cycle: str = ""
    marker: str = ""
    location_fields: tuple[str, str, str] = ("", "", "")

    @property
    def is_standalone(self) -> bool:
        """Whether the file is a complete image."""
        return self.channel is None and self.plane is None

    @property
    def image_name(self) -> str:
        """The substrings of `image_key`, joined by underscores."""
        return self.image_key[0] if self.is_standalone else join_name_fragments(self.image_key)

    @property
    def channel_key(self) -> tuple[NameTokens, NameTokens]:
        """The cycle and the channel, independent of their spelling, in a form that sorts naturally."""
        return tokenize_name(self.cycle), tokenize_name(self.channel or "")


@dataclass
class FileGroup:
    """The files of one image, with an `error_message` if they do not form a valid image.

    Attributes
    ----------
    acquisition
        A path that is equal for the images whose channel numbers have the same meaning, such as one plate.
    channel_names
        The name of each file's channel. It is empty unless the file names encode channels.
    metadata_files
        The instrument's metadata files that describe the image.
    """

    directory: Path
    name: str
    assignments: dict[Path, FileAssignment] = field(default_factory=dict)
    error_message: str | None = None
    scheme: NamingScheme | None = None
    location: ImageLocation = field(default_factory=ImageLocation)
    acquisition: Path | None = None
    channel_names: dict[Path, str] = field(default_factory=dict)
    metadata_files: tuple[Path, ...] = ()

    @property
    def channels(self) -> list[str]:
        """The distinct channel names, in file order."""
        return list(
            dict.fromkeys(self.channel_names[path] for path in self.assignments if self.channel_names)
        )

    @property
    def first_path(self) -> Path:
        """The path of the first file."""
        return next(iter(self.assignments))

    def reject(self, message: str) -> None:
        """Set `error_message`, unless an earlier check has set it."""
        self.error_message = self.error_message or message


def get_stem(path: Path) -> str:
    """Return the name of `path` without its extension and without GUIDs."""
    return _GUID_PATTERN.sub("", strip_extension(path.name))


def tokenize_name(name: str) -> NameTokens:
    """Split `name` into words and numbers that do not depend on case, separators or zero padding."""
    tokens = _TOKEN_PATTERN.findall(normalize_name(name))
    return tuple(token.zfill(20) if token.isdecimal() else token for token in tokens)


def join_name_fragments(fragments: Sequence[str]) -> str:
    """Join the parts of a file name that remain without some fields, with one underscore between them."""
    words = (word.strip(SEPARATORS) for fragment in fragments for word in fragment.split(PLANE_PLACEHOLDER))
    return "_".join(filter(None, words))


def get_plane_shape(rasters: Sequence[Raster] | InputError) -> tuple[int, ...] | None:
    """Return the height and width of the first of a file's `rasters`, or None if the file is unreadable."""
    if isinstance(rasters, InputError):
        return None
    return tuple(size for axis, size in zip(rasters[0].axes, rasters[0].shape, strict=True) if axis in "YX")


def may_be_single_channel(rasters: Sequence[Raster] | InputError) -> bool:
    """Return whether a file can be one channel of a multi-file image.

    An unreadable file can, so that its image fails instead of lacking a channel.
    """
    if isinstance(rasters, InputError):
        return True
    axis_sizes = dict(zip(rasters[0].axes, rasters[0].shape, strict=True))
    return len(rasters) == len(rasters[0].files) == axis_sizes.get("C", 1) == 1
