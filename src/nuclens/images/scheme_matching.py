"""Grouping of the files whose names follow one of `NAMING_SCHEMES`."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

from nuclens.images.file_groups import (
    DERIVED_FILE_PATTERN,
    SEPARATORS,
    FileAssignment,
    FileGroup,
    NameTokens,
    join_name_fragments,
    tokenize_name,
)
from nuclens.images.locations import create_location, get_plate_directory, parse_field_number
from nuclens.images.naming_schemes import NAMING_SCHEMES, NamingScheme
from nuclens.io.files import SkipCallback, SkipReason, get_image_format, strip_extension

_FILE_FIELDS = (
    "cycle",
    "channel",
    "exposure",
    "marker",
    "plane",
    "thumbnail",
    "guid",
    "ignored",
    "ignored_2",
)
"""The fields that do not identify the image."""


@dataclass(frozen=True)
class _ParsedPath:
    """A file whose name, and possibly whose directory's name, matches `scheme`."""

    path: Path
    scheme: NamingScheme
    file_match: re.Match[str]
    directory_match: re.Match[str] | None

    @cached_property
    def fields(self) -> dict[str, str]:
        """The text of each field that is present, without surrounding separators."""
        matches = filter(None, [self.directory_match, self.file_match])
        return {
            name: text.strip(SEPARATORS)
            for match in matches
            for name, text in match.groupdict().items()
            if text
        }

    @cached_property
    def directory(self) -> Path:
        """The directory that contains all files of the image."""
        return self.path.parent.parent if self.directory_match else self.path.parent

    @property
    def image_key(self) -> tuple[str, NameTokens]:
        """A value that is equal for the files of one image in `directory`."""
        return get_image_format(self.path), tokenize_name(self.format_name(_FILE_FIELDS, with_directory=True))

    def format_name(self, omitted_fields: Collection[str], *, with_directory: bool) -> str:
        """Return the file name, and optionally the directory name before it, without `omitted_fields`."""
        fragments = []
        for match in filter(None, [self.directory_match if with_directory else None, self.file_match]):
            names = [name for name in omitted_fields if name in match.re.groupindex and match[name]]
            position = 0
            for start, stop in sorted(map(match.span, names)):
                fragments.append(match.string[position:start])
                position = max(position, stop)
            fragments.append(match.string[position:])
        return join_name_fragments(fragments).replace("_)", ")").removesuffix("()")


def group_by_schemes(paths: Sequence[Path], on_skip: SkipCallback) -> tuple[list[FileGroup], list[Path]]:
    """Group the single-channel files `paths` that follow a naming scheme.

    Returns
    -------
    groups : list of FileGroup
        The images, whose files are sorted by cycle, channel and plane.
    other_paths : list of Path
        The files that follow no scheme. Thumbnails, stored projections and correction images are in neither
        list, and are passed to `on_skip`.
    """
    groups = []
    other_paths = list(paths)
    for scheme in NAMING_SCHEMES:
        files_by_directory: dict[Path, list[_ParsedPath]] = {}
        for path in other_paths:
            if parsed_path := _parse_path(path, scheme):
                files_by_directory.setdefault(parsed_path.directory, []).append(parsed_path)
        signature_pattern = _compile_regex(scheme.signature_regex)
        used_paths: set[Path] = set()
        for files in files_by_directory.values():
            if any(signature_pattern.search(_get_path_tail(file.path)) for file in files):
                groups += _group_directory(files, on_skip)
                used_paths.update(file.path for file in files)
        if scheme.correction_regex:
            correction_pattern = _compile_regex(scheme.correction_regex)
            for path in other_paths:
                if path.parent in files_by_directory and correction_pattern.fullmatch(path.stem):
                    on_skip(path, SkipReason.CORRECTION_IMAGE)
                    used_paths.add(path)
        other_paths = [path for path in other_paths if path not in used_paths]
    return groups, other_paths


@cache
def _compile_regex(regex: str) -> re.Pattern[str]:
    return re.compile(regex.replace("~", "[ _.-]"), re.IGNORECASE)


def _get_path_tail(path: Path) -> str:
    return f"{path.parent.name}/{strip_extension(path.name)}"


def _parse_path(path: Path, scheme: NamingScheme) -> _ParsedPath | None:
    file_match = _compile_regex(scheme.file_regex).fullmatch(strip_extension(path.name))
    if file_match is None:
        return None
    directory_match = None
    if scheme.directory_regex:
        directory_match = _compile_regex(scheme.directory_regex).fullmatch(path.parent.name)
    if scheme.requires_directory and directory_match is None:
        return None
    parsed_path = _ParsedPath(path, scheme, file_match, directory_match)
    channel_text = f"{parsed_path.fields.get('channel', '')} {parsed_path.fields.get('marker', '')}"
    return None if DERIVED_FILE_PATTERN.search(channel_text) else parsed_path


def _group_directory(files: Iterable[_ParsedPath], on_skip: SkipCallback) -> list[FileGroup]:
    files_by_image: dict[tuple[str, NameTokens], list[_ParsedPath]] = {}
    for file in files:
        if "thumbnail" in file.fields:
            on_skip(file.path, SkipReason.THUMBNAIL)
        else:
            files_by_image.setdefault(file.image_key, []).append(file)
    images = [_remove_redundant_files(image_files, on_skip) for image_files in files_by_image.values()]

    # An image keeps the fields that are constant within every image, so that a single file keeps its name.
    omitted_fields = {"guid"} | {
        name
        for image_files in images
        for name in _FILE_FIELDS
        if len({file.fields.get(name) for file in image_files}) > 1
    }
    if "cycle" in omitted_fields:
        omitted_fields |= {"channel", "exposure", "marker", "ignored"}
    spans_directories = any(
        len({file.path.parent for file in image_files}) > 1 for image_files in files_by_image.values()
    )
    return [_create_group(image_files, omitted_fields, spans_directories) for image_files in images]


def _remove_redundant_files(files: Sequence[_ParsedPath], on_skip: SkipCallback) -> list[_ParsedPath]:
    """Remove the projection of a channel that has planes, and a composite beside the channels."""
    has_channels = any("channel" in file.fields for file in files)
    stack_keys = {_assign_file(file).channel_key for file in files if "plane" in file.fields}
    remaining_files = []
    for file in files:
        if has_channels and "channel" not in file.fields:
            on_skip(file.path, SkipReason.DERIVED_IMAGE)
        elif "plane" not in file.fields and _assign_file(file).channel_key in stack_keys:
            on_skip(file.path, SkipReason.PROJECTION)
        else:
            remaining_files.append(file)
    return remaining_files


def _assign_file(file: _ParsedPath) -> FileAssignment:
    fields = file.fields
    channel = fields.get("channel")
    if channel and channel.isdecimal():  # As a name, a bare number would be confused with an index.
        channel = f"ch{int(channel)}"
    if "exposure" in fields:
        channel = f"{channel}_{fields['exposure']}"
    marker = fields.get("marker") or fields.get("dye", "")
    if "background" in fields:
        marker = f"{marker or channel} background"
    plane = parse_field_number(fields.get("plane", ""))
    return FileAssignment((), channel, plane, fields.get("cycle", ""), marker)


def _create_group(
    files: Sequence[_ParsedPath], omitted_fields: set[str], spans_directories: bool
) -> FileGroup:
    assignments = {file.path: _assign_file(file) for file in files}
    files = sorted(
        files, key=lambda file: (assignments[file.path].channel_key, assignments[file.path].plane or 0)
    )
    first_file = files[0]
    plate, well, site, time_point = (
        first_file.fields.get(name, "") for name in ("plate", "well", "site", "time")
    )
    if spans_directories and first_file.directory_match:
        omitted_fields = omitted_fields | first_file.directory_match.re.groupindex.keys()
    return FileGroup(
        directory=first_file.directory if spans_directories else first_file.path.parent,
        name=first_file.format_name(omitted_fields, with_directory=spans_directories),
        assignments={file.path: assignments[file.path] for file in files},
        scheme=first_file.scheme,
        location=create_location(first_file.directory, plate, well, site, time_point),
        acquisition=get_plate_directory(first_file.directory) / plate.casefold(),
    )
