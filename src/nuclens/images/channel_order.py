"""Naming and ordering of the channels of multi-file images, consistently across a run."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import pairwise
from pathlib import Path

from nuclens.core.errors import InputError
from nuclens.images.channels import CHANNEL_NUMBER_PATTERN, find_nuclear_channels, make_unique_channel_names
from nuclens.images.file_groups import FileAssignment, FileGroup, NameTokens, RastersByPath, tokenize_name
from nuclens.images.image import ReadOptions
from nuclens.io.readers.raster import Raster

type _ChannelKey = tuple[NameTokens, NameTokens]

_SEPARATE_IMAGES_HINT = "If the files are separate images, pass --pair off"


def name_channels(groups: Sequence[FileGroup], rasters_by_path: RastersByPath) -> None:
    """Set the `channel_names` of `groups`, and reorder their files so that equal channels have one order.

    A name that is repeated within an image receives a suffix, as in `DAPI_2`. The suffix is the same in all
    images of an acquisition, even in one that lacks the first occurrence.
    """
    channel_groups = [group for group in groups if group.assignments[group.first_path].channel is not None]
    spellings: dict[NameTokens, str] = {}
    for acquisition_groups in _partition_groups(channel_groups, _get_acquisition_key):
        for group in acquisition_groups:
            names_by_key: dict[_ChannelKey, str] = {}
            for path, assignment in group.assignments.items():
                name = _get_channel_name(
                    assignment, rasters_by_path[path], is_scheme=group.scheme is not None
                )
                name = spellings.setdefault(tokenize_name(name), name)
                group.channel_names[path] = names_by_key.setdefault(assignment.channel_key, name)
        _number_repeated_names(acquisition_groups)

    orders: dict[frozenset[str], list[str]] = {}
    for group in channel_groups:
        order = orders.setdefault(frozenset(group.channels), group.channels)
        indices = {name: index for index, name in enumerate(order)}
        sort_keys = {
            path: (indices[group.channel_names[path]], assignment.plane or 0)
            for path, assignment in group.assignments.items()
        }
        group.assignments = {
            path: group.assignments[path] for path in sorted(sort_keys, key=sort_keys.__getitem__)
        }


def unassign_only_channel(groups: Sequence[FileGroup]) -> None:
    """Treat the images of a naming scheme as single-channel images if all its files have the same channel."""
    for scheme_groups in _partition_groups([group for group in groups if group.scheme], _get_scheme_name):
        if len({item.channel_key for group in scheme_groups for item in group.assignments.values()}) == 1:
            for group in scheme_groups:
                group.assignments = {
                    path: replace(assignment, channel=None) for path, assignment in group.assignments.items()
                }


def flag_incomplete_stacks(groups: Sequence[FileGroup]) -> None:
    """Reject the groups that lack a plane, or have two files for one.

    An instrument acquires the same planes at every site, so its images are compared with each other. Other
    images may differ in depth, and their channels are compared with each other.
    """
    for acquisition_groups in _partition_groups(groups, _get_acquisition_key):
        stacks_by_group = [_list_stacks(group) for group in acquisition_groups]
        plane_counts: dict[_ChannelKey, Counter[int]] = {}
        for stacks in stacks_by_group:
            for key, stack in stacks.items():
                plane_counts.setdefault(key, Counter())[len(stack)] += 1
        usual_counts = {
            key: max((image_count, plane_count) for plane_count, image_count in counts.items())[1]
            for key, counts in plane_counts.items()
        }
        for group, stacks in zip(acquisition_groups, stacks_by_group, strict=True):
            # A channel with a single plane is valid, since it is a common way to reduce light exposure.
            z_stacks = [stack for stack in stacks.values() if len(stack) > 1]
            if group.scheme and len(acquisition_groups) > 1:
                is_shallow = any(len(stack) < usual_counts[key] for key, stack in stacks.items())
            else:
                is_shallow = any(stack != z_stacks[0] for stack in z_stacks)
            if any(len(set(stack)) < len(stack) for stack in z_stacks):
                group.reject(f"two files have the same channel and plane. {_SEPARATE_IMAGES_HINT}")
            elif is_shallow or any(
                len({upper - lower for lower, upper in pairwise(stack)}) > 1 for stack in z_stacks
            ):
                group.reject(f"some planes of the Z-stack are missing. {_SEPARATE_IMAGES_HINT}")


def flag_shifted_channels(groups: Sequence[FileGroup], read_options: ReadOptions) -> None:
    """Reject the groups in which a numeric `--channel` or a marker sheet's row denotes another channel."""
    channel_text = str(read_options.channel)
    channel_groups = [group for group in groups if group.channels]
    run_counts = _count_channel_lists(channel_groups)

    @cache
    def select_expected_names(names: tuple[str, ...]) -> tuple[str, ...]:
        """Ignore the images that share no channel with `names`, which are of another experiment."""
        return _select_complete_list(
            {key: count for key, count in run_counts.items() if set(key) & set(names)}
        )

    for acquisition_groups in _partition_groups(channel_groups, _get_acquisition_key):
        expected_names = select_expected_names(
            _select_complete_list(_count_channel_lists(acquisition_groups))
        )
        index = int(channel_text) if channel_text.isdecimal() else len(expected_names)
        for group in acquisition_groups:
            names = tuple(group.channels)
            if index < len(expected_names) and not _is_same_stain(
                expected_names[index], names[index : index + 1]
            ):
                _reject_index(group, index, expected_names[index])
            elif len(read_options.marker_names) == len(names) and names != expected_names:
                group.reject(
                    f"its channels are {', '.join(names)}, but other images have "
                    f"{', '.join(expected_names)}, so one marker sheet cannot name both. "
                    "Segment them separately"
                )


def flag_permuted_files(
    groups: Sequence[FileGroup], rasters_by_path: RastersByPath, channel_option: str | int | None
) -> None:
    """Reject the multichannel files in which a numeric `--channel` selects another stain than in most files.

    Only files that store the same channel names are compared.
    """
    if not str(channel_option).isdecimal():
        return
    index = int(str(channel_option))
    selections: dict[frozenset[str], list[tuple[FileGroup, str]]] = {}
    for group in groups:
        rasters = rasters_by_path[group.first_path]
        if (
            not isinstance(rasters, InputError)
            and not group.channels
            and index < len(names := rasters[0].channel_names)
        ):
            selections.setdefault(frozenset(names), []).append((group, names[index]))
    for selection in selections.values():
        ((expected_name, _),) = Counter(name for _, name in selection).most_common(1)
        for group, name in selection:
            if not _is_same_stain(expected_name, [name]):
                _reject_index(group, index, expected_name)


def _reject_index(group: FileGroup, index: int, expected_name: str) -> None:
    group.reject(
        f"channel {index} is {expected_name} in other images, but not in this one. "
        "Pass a channel name to --channel"
    )


def describe_missing_channels(groups: Sequence[FileGroup]) -> Iterator[str]:
    """Yield a warning for each channel that some images of an instrument's acquisition lack."""
    valid_groups = [group for group in groups if group.scheme and group.channels and not group.error_message]
    for acquisition_groups in _partition_groups(valid_groups, _get_acquisition_key):
        channels_by_group = [set(group.channels) for group in acquisition_groups]
        for name in _select_complete_list(_count_channel_lists(acquisition_groups)):
            incomplete_groups = [
                group
                for group, channels in zip(acquisition_groups, channels_by_group, strict=True)
                if name not in channels
            ]
            if incomplete_groups:
                yield (
                    f"The channel {name} has no file in {len(incomplete_groups)} of "
                    f"{len(acquisition_groups)} images, such as {incomplete_groups[0].name}. "
                    "Its columns are empty there."
                )


def _partition_groups(
    groups: Sequence[FileGroup], get_key: Callable[[FileGroup], Hashable]
) -> list[list[FileGroup]]:
    partitions: dict[Hashable, list[FileGroup]] = {}
    for group in groups:
        partitions.setdefault(get_key(group), []).append(group)
    return list(partitions.values())


def _get_scheme_name(group: FileGroup) -> str:
    return group.scheme.name if group.scheme else ""


def _get_acquisition_key(group: FileGroup) -> tuple[str, Path]:
    return _get_scheme_name(group), group.acquisition or group.directory


def _get_channel_name(
    assignment: FileAssignment, rasters: Sequence[Raster] | InputError, *, is_scheme: bool
) -> str:
    """Return the marker in the file name, else a numbered channel's stored name, else its number."""
    token = str(assignment.channel)
    is_numbered = CHANNEL_NUMBER_PATTERN.fullmatch(token)
    stored_names = () if isinstance(rasters, InputError) else rasters[0].channel_names
    if assignment.marker:
        return assignment.marker
    if is_numbered and len(stored_names) == 1 and stored_names[0]:
        return stored_names[0]
    if is_numbered and assignment.cycle:
        return f"{assignment.cycle}_{token}" if is_scheme else f"cycle{assignment.cycle}_{token}"
    return token


def _number_repeated_names(groups: Sequence[FileGroup]) -> None:
    channels_by_group = [
        {
            (assignment.channel_key, group.channel_names[path])
            for path, assignment in group.assignments.items()
        }
        for group in groups
    ]
    repeated_names = {
        name
        for channels in channels_by_group
        for name, count in Counter(name for _, name in channels).items()
        if count > 1
    }
    all_channels = {channel for channels in channels_by_group for channel in channels}
    repeated_channels = sorted(channel for channel in all_channels if channel[1] in repeated_names)
    # The other names are appended only so that no suffix produces one of them.
    names = [name for _, name in repeated_channels] + sorted(
        {name for _, name in all_channels} - repeated_names
    )
    unique_names = dict(zip(repeated_channels, make_unique_channel_names(names, len(names)), strict=False))
    for group in groups:
        for path, name in group.channel_names.items():
            group.channel_names[path] = unique_names.get((group.assignments[path].channel_key, name), name)


def _list_stacks(group: FileGroup) -> dict[_ChannelKey, list[int]]:
    stacks: dict[_ChannelKey, list[int]] = {}
    for assignment in group.assignments.values():
        stacks.setdefault(assignment.channel_key, []).append(assignment.plane or 0)
    return {key: sorted(stack) for key, stack in stacks.items()}


def _count_channel_lists(groups: Sequence[FileGroup]) -> Counter[tuple[str, ...]]:
    return Counter(tuple(group.channels) for group in groups)


def _select_complete_list(counts: Mapping[tuple[str, ...], int]) -> tuple[str, ...]:
    """Return the most frequent of the longest channel lists."""
    return max(counts, key=lambda names: (len(names), counts[names]))


def _is_same_stain(expected_name: str, names: Sequence[str]) -> bool:
    return expected_name in names or bool(
        find_nuclear_channels([expected_name]) and find_nuclear_channels(names)
    )
