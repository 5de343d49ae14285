"""Grouping of files into images: by a `--pair` pattern, by a naming scheme, or by the general rule."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from nuclens.core.errors import UsageError
from nuclens.images.channel_order import (
    flag_incomplete_stacks,
    flag_permuted_files,
    flag_shifted_channels,
    name_channels,
    unassign_only_channel,
)
from nuclens.images.channels import MARKER_NAME_REGEX, NUCLEAR_STAIN_REGEX
from nuclens.images.file_groups import (
    DERIVED_FILE_PATTERN,
    SEPARATORS,
    FileAssignment,
    FileGroup,
    RastersByPath,
    get_stem,
    join_name_fragments,
    may_be_single_channel,
)
from nuclens.images.filename_patterns import assign_files
from nuclens.images.image import ReadOptions
from nuclens.images.instrument_channels import apply_instrument_metadata
from nuclens.images.locations import create_location, infer_locations
from nuclens.images.pair_pattern import PairPattern
from nuclens.images.scheme_matching import group_by_schemes
from nuclens.images.ungrouped_files import flag_ungrouped_files
from nuclens.io.files import SkipCallback, SkipReason, get_image_format, get_natural_sort_key, strip_extension

_CHANNEL_DIRECTORY_REGEX = (
    rf"(?:{NUCLEAR_STAIN_REGEX}|dna|nuclei|nuclear)[ _]?(?:33342|33258)?|{MARKER_NAME_REGEX}"
    r"|(?:channel|ch)[ _-]?\d+"
)
_PLANE_DIRECTORY_PATTERN = re.compile(r"(?:z[ _-]?(?:step|slice|plane)|plane)[ _-]?(\d+)", re.IGNORECASE)


class _PairingName(NamedTuple):
    """The directory and stem by which a file is paired."""

    directory: Path
    stem: str


def group_files(
    rasters_by_path: RastersByPath, read_options: ReadOptions, on_skip: SkipCallback
) -> tuple[list[FileGroup], RastersByPath]:
    """Group files into images by their names.

    Parameters
    ----------
    rasters_by_path
        The headers of all files.
    read_options
        The read options. Only `pair`, `channel` and the marker names are used.
    on_skip
        Called for each file that belongs to no group.

    Returns
    -------
    groups : list of FileGroup
        The images, including the invalid ones.
    rasters_by_path : dict
        The rasters, with the channel names and the calibration from the instrument's metadata files.

    Raises
    ------
    UsageError
        If `read_options.pair` is invalid, or has a `{channel}` field and matches no file.
    """
    # The stem has no GUID, whose leading digits would be sorted as a part of the preceding number.
    paths = sorted(rasters_by_path, key=lambda path: get_natural_sort_key(get_stem(path)))
    if read_options.pair == "off":
        return [_create_standalone_group(path) for path in paths], rasters_by_path
    single_channel_paths = {path for path in paths if may_be_single_channel(rasters_by_path[path])}
    if read_options.pair == "auto":
        groups, other_paths = group_by_schemes(
            [path for path in paths if path in single_channel_paths], on_skip
        )
        rasters_by_path = apply_instrument_metadata(groups, rasters_by_path)
        unassign_only_channel(groups)
        other_paths += [path for path in paths if path not in single_channel_paths]
        groups += _group_by_general_rule(other_paths, single_channel_paths, read_options.channel)
    else:
        groups = _group_by_pattern(paths, single_channel_paths, read_options.pair)

    name_channels(groups, rasters_by_path)
    groups = _remove_derived_files(groups, on_skip)
    flag_incomplete_stacks(groups)
    flag_shifted_channels(groups, read_options)
    flag_permuted_files(groups, rasters_by_path, read_options.channel)
    if read_options.pair == "auto":
        flag_ungrouped_files(groups, rasters_by_path)
    return groups, rasters_by_path


def _create_standalone_group(path: Path) -> FileGroup:
    name = strip_extension(path.name)
    return FileGroup(path.parent, name, {path: FileAssignment((name,))})


def _group_by_pattern(paths: Sequence[Path], single_channel_paths: set[Path], pair: str) -> list[FileGroup]:
    pattern = PairPattern.from_text(pair)
    groups: dict[object, FileGroup] = {}
    match_count = 0
    for path in paths:
        directory_names = path.absolute().parts[-1 - pattern.directory_count : -1]
        name = "/".join([*directory_names, get_stem(path)])
        assignment = pattern.assign_file(name, may_be_channel=path in single_channel_paths)
        if assignment is None:
            groups[path] = _create_standalone_group(path)
            if pattern.has_channels and path in single_channel_paths:
                groups[path].reject(
                    "the file name does not match the --pair pattern. Rename or remove the file"
                )
            continue
        match_count += 1
        directory = path.parents[min(pattern.directory_count, len(path.parents) - 1)]
        key = directory, get_image_format(path), assignment.image_key
        if key not in groups:
            location = create_location(directory, "", *assignment.location_fields)
            groups[key] = FileGroup(directory, join_name_fragments(assignment.image_key), location=location)
        groups[key].assignments[path] = assignment
    if pattern.has_channels and not match_count and len(single_channel_paths) == len(paths):
        raise UsageError(f"--pair {pair} matches no file name. Omit the extension from the pattern.")
    for group in groups.values():
        group.assignments = dict(sorted(group.assignments.items(), key=lambda item: item[1].channel_key[0]))
    return list(groups.values())


def _group_by_general_rule(
    paths: Sequence[Path], single_channel_paths: set[Path], channel_option: str | int | None
) -> list[FileGroup]:
    pairing_names = {path: _PairingName(path.parent, get_stem(path)) for path in paths}
    pairing_names = _flatten_plane_directories(pairing_names)
    pairing_names = _flatten_plane_directories(_flatten_channel_directories(pairing_names, channel_option))
    partitions: dict[tuple[Path, str, bool], list[Path]] = {}
    for path in sorted(paths, key=lambda path: get_natural_sort_key(pairing_names[path].stem)):
        partition_key = pairing_names[path].directory, get_image_format(path), path in single_channel_paths
        partitions.setdefault(partition_key, []).append(path)

    groups: dict[object, FileGroup] = {}
    for partition_key, partition_paths in partitions.items():
        directory, _, may_be_channels = partition_key
        stems = [pairing_names[path].stem for path in partition_paths]
        assignments = assign_files(stems, channel_option, may_be_channels=may_be_channels)
        for path, assignment in zip(partition_paths, assignments, strict=True):
            if assignment.is_standalone:
                groups[path] = _create_standalone_group(path)
            else:
                key = partition_key, assignment.image_key
                group = groups.setdefault(key, FileGroup(directory, assignment.image_name))
                group.assignments[path] = assignment
    locations = infer_locations([(group.directory, group.name) for group in groups.values()])
    for group, location in zip(groups.values(), locations, strict=True):
        group.location = location
    return list(groups.values())


def _flatten_plane_directories(pairing_names: dict[Path, _PairingName]) -> dict[Path, _PairingName]:
    """Treat one directory per plane as a name suffix, so that plane1/a becomes a_z1."""
    return pairing_names | {
        path: _PairingName(directory.parent, f"{stem}_z{match[1]}")
        for path, (directory, stem) in pairing_names.items()
        if (match := _PLANE_DIRECTORY_PATTERN.fullmatch(directory.name))
    }


def _flatten_channel_directories(
    pairing_names: dict[Path, _PairingName], channel_option: str | int | None
) -> dict[Path, _PairingName]:
    """Treat one directory per channel as a name suffix, so that DAPI/a and CD3/a become a_DAPI and a_CD3."""
    regex = _CHANNEL_DIRECTORY_REGEX
    if channel_option is not None and not re.fullmatch(r"\d\d?", str(channel_option)):
        regex += f"|{re.escape(str(channel_option))}"
    directories = {directory for directory, _ in pairing_names.values()}
    named_directories = {path for path in directories if re.fullmatch(regex, path.name, re.IGNORECASE)}
    directories_by_stem: dict[tuple[Path, str], set[Path]] = {}
    for directory, stem in pairing_names.values():
        # If the file name contains a stain, the directory denotes something else, such as a condition.
        if directory.name and not re.search(rf"(?<![a-z])(?:{NUCLEAR_STAIN_REGEX})", stem, re.IGNORECASE):
            directories_by_stem.setdefault((directory.parent, stem), set()).add(directory)
    channel_directories = {
        directory
        for siblings in directories_by_stem.values()
        if len(siblings) > 1 and not siblings.isdisjoint(named_directories)
        for directory in siblings
    }
    return pairing_names | {
        path: _PairingName(directory.parent, f"{stem}_{directory.name}")
        for path, (directory, stem) in pairing_names.items()
        if directory in channel_directories
    }


def _remove_derived_files(groups: list[FileGroup], on_skip: SkipCallback) -> list[FileGroup]:
    """Remove composites, masks and thumbnails of other inputs, whose nuclei would be counted twice."""
    multi_file_names = {(group.directory, group.name) for group in groups if len(group.assignments) > 1}
    image_names = {(group.directory, group.name) for group in groups} | {
        (path.parent, get_stem(path).removesuffix("_component_data"))
        for group in groups
        for path in group.assignments
    }

    def is_derived(group: FileGroup) -> bool:
        if len(group.assignments) > 1 or group.channels:
            return False
        name = get_stem(group.first_path)
        if (group.directory, name) in multi_file_names:
            return True
        match = DERIVED_FILE_PATTERN.search(name)
        return bool(match and (group.directory, name[: match.start()].rstrip(SEPARATORS)) in image_names)

    remaining_groups = []
    for group in groups:
        if is_derived(group):
            on_skip(group.first_path, SkipReason.DERIVED_IMAGE)
        else:
            remaining_groups.append(group)
    return remaining_groups
