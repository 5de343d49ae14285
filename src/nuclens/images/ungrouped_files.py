"""Rejection of files that no rule groups, but that are probably channels, cycles or planes of one field."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from nuclens.images.channels import MARKER_PATTERN, NUCLEAR_STAIN_REGEX, find_nuclear_channels
from nuclens.images.file_groups import (
    FileGroup,
    RastersByPath,
    get_plane_shape,
    get_stem,
    may_be_single_channel,
)
from nuclens.images.pattern_suggestion import (
    STAIN_PATTERN,
    WORD_PATTERN,
    suggest_marker_option,
    suggest_pattern,
)
from nuclens.images.same_field_detection import find_same_field_groups

_STAIN_PREFIX_PATTERN = re.compile(rf"(\d+ir_|ds)?({NUCLEAR_STAIN_REGEX}|dna)", re.IGNORECASE)
_CYCLE_NUMBER_PATTERN = re.compile(r"(?<![a-z])cyc(?:le)?[ _-]?(\d+)", re.IGNORECASE)


def flag_ungrouped_files(groups: Sequence[FileGroup], rasters_by_path: RastersByPath) -> None:
    """Reject the `groups` that would segment a marker as nuclei, or count a field's nuclei repeatedly."""
    general_groups = [group for group in groups if group.scheme is None]
    unpaired_groups = [
        group
        for group in general_groups
        if not group.channels
        and all(may_be_single_channel(rasters_by_path[path]) for path in group.assignments)
    ]
    _flag_cycles(general_groups, rasters_by_path)
    _flag_scheme_violations([*unpaired_groups, *(group for group in groups if group.scheme)], rasters_by_path)
    _flag_unpaired_markers(unpaired_groups, [path for group in groups for path in group.assignments])
    _flag_same_fields([group for group in general_groups if not group.error_message], rasters_by_path)


def _flag_same_fields(groups: Sequence[FileGroup], rasters_by_path: RastersByPath) -> None:
    for member, evidence in find_same_field_groups(groups, rasters_by_path):
        group, path, name, span = member
        if group.channels or not may_be_single_channel(rasters_by_path[path]):
            placeholders = {"cycles": "{cycle}"}
        else:
            placeholders = {"channels": "{channel}"}
        if member.value.isdecimal():
            placeholders["Z planes"] = "{plane}"
        options = ", ".join(
            f"--pair '{suggest_pattern(group, name, span, placeholder)}' for {meaning}"
            for meaning, placeholder in placeholders.items()
        )
        # `--pair off` would also separate the channels and planes that are already combined.
        separate_option = "--pair off"
        if len(group.assignments) > 1:
            separate_option = f"--pair '{suggest_pattern(group, name, span, '{image}')}'"
        group.reject(
            f"{evidence}, so they may be the channels or planes of one image. "
            f"Pass {options}, or {separate_option} for separate images"
        )


def _flag_cycles(groups: Sequence[FileGroup], rasters_by_path: RastersByPath) -> None:
    """Reject the images of equal size whose names or directories differ only in a cycle number."""
    cycles_by_field: dict[object, list[FileGroup]] = {}
    for group in groups:
        name = f"{group.directory.name}/{group.name}"
        if _CYCLE_NUMBER_PATTERN.search(name):
            shape = get_plane_shape(rasters_by_path[group.first_path])
            key = group.directory.parent, _CYCLE_NUMBER_PATTERN.sub("", name), group.first_path.suffix, shape
            cycles_by_field.setdefault(key, []).append(group)
    for cycle_groups in cycles_by_field.values():
        for group in cycle_groups if len(cycle_groups) > 1 else []:
            name = f"{group.directory.name}/{get_stem(group.first_path)}"
            match = _CYCLE_NUMBER_PATTERN.search(name)
            pattern = (
                suggest_pattern(group, name, match.span(1), "{cycle}") if match else "{image}_cycle{cycle}"
            )
            group.reject(
                "other images differ from it only in the cycle number, so their nuclei would be counted "
                f"repeatedly. Pass --pair '{pattern}' to combine the cycles, or one cycle's files"
            )


def _flag_scheme_violations(groups: Sequence[FileGroup], rasters_by_path: RastersByPath) -> None:
    """Reject the files beside an instrument's channel files that have their size, but not their scheme."""
    scheme_counts: dict[object, Counter[str]] = {}
    for group in groups:
        if group.scheme and len(group.channels) > 1:
            for path in group.assignments:
                key = path.parent, get_plane_shape(rasters_by_path[path])
                scheme_counts.setdefault(key, Counter())[group.scheme.name] += 1
    for group in groups:
        path = group.first_path
        counts = scheme_counts.get((path.parent, get_plane_shape(rasters_by_path[path])))
        if counts and (scheme_name := counts.most_common(1)[0][0]) != (group.scheme and group.scheme.name):
            group.reject(
                f"the name does not follow the {scheme_name} scheme of the other files, so it may be a "
                "marker. Rename the file, or move it to another directory"
            )


def _flag_unpaired_markers(groups: Sequence[FileGroup], paths: Sequence[Path]) -> None:
    """Reject the `groups` that are probably markers, because other file names contain a nuclear stain."""
    stain_stems_by_prefix: dict[tuple[object, ...], list[str]] = {}
    stain_first_directories = set()
    for path in paths:
        stem = get_stem(path)
        if STAIN_PATTERN.search(stem):
            for prefix in _list_prefixes(path.parent, stem):
                stain_stems_by_prefix.setdefault(prefix, []).append(stem)
        if _STAIN_PREFIX_PATTERN.match(stem):
            stain_first_directories.add(path.parent)
    if not stain_stems_by_prefix:
        return
    for group in groups:
        if STAIN_PATTERN.search(group.name) or find_nuclear_channels([group.name]):
            continue
        stem = get_stem(group.first_path)
        prefixes = [
            prefix for prefix in _list_prefixes(group.directory, stem) if prefix in stain_stems_by_prefix
        ]
        if (
            group.directory in stain_first_directories
            or len(prefixes) > 1
            or MARKER_PATTERN.search(group.name)
        ):
            pattern = suggest_marker_option(group, stain_stems_by_prefix[prefixes[-1]] if prefixes else [])
            group.reject(
                "other file names contain a nuclear stain and this one does not, so it may be a marker. "
                f"Pass {pattern}, or --pair off if the file is a nuclear channel"
            )


def _list_prefixes(directory: Path, stem: str) -> list[tuple[object, ...]]:
    """Return `directory` followed by no word of `stem`, by the first word, by the first two, and so on."""
    words = WORD_PATTERN.findall(stem.casefold())
    return [(directory, *words[:length]) for length in range(len(words) + 1)]
