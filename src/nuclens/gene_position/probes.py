"""Match FISH probes to channels."""

import re
from collections.abc import Iterable, Sequence

from nuclens.core.errors import UsageError
from nuclens.gene_position.settings import Probe
from nuclens.images.channels import RGB_CHANNEL_NAMES, find_channel

_UNINFORMATIVE_NAME_PATTERN = re.compile(rf"(channel|ch|c|w)?\d+|{'|'.join(RGB_CHANNEL_NAMES)}")
"""Matches a normalized channel name that does not identify a dye or a gene."""


def check_probe_channels(
    probes: Sequence[Probe], images: Iterable[tuple[str, Sequence[str], int]]
) -> dict[str, str]:
    """Return, by image id, an error message for each image in which a probe matches no channel of its own.

    Parameters
    ----------
    images
        The id, the channel names and the index of the nuclear channel of each image.

    Raises
    ------
    UsageError
        If every image has an error, or if a channel index has different names in different images.
    """
    errors = {}
    matched_images = []
    for image_id, channel_names, nuclear_index in images:
        if error := _describe_mismatch(probes, image_id, channel_names, nuclear_index):
            errors[image_id] = error
        else:
            matched_images.append((image_id, channel_names))
    if not matched_images:
        raise UsageError(next(iter(errors.values())))
    for probe in probes:
        if probe.channel.strip().isdecimal():
            _check_consistent_names(probe, matched_images)
    return errors


def _describe_mismatch(
    probes: Sequence[Probe], image_id: str, channel_names: Sequence[str], nuclear_index: int
) -> str | None:
    channel_list = ", ".join(f"{index} {name}" for index, name in enumerate(channel_names))
    probes_by_channel: dict[int, str] = {}
    for probe in probes:
        option = f"--probe {probe.name}={probe.channel}"
        channel_index = find_channel(channel_names, probe.channel)
        if channel_index is None:
            return f"{option} must match exactly one channel of {image_id}, which has {channel_list}."
        if channel_index == nuclear_index and len(channel_names) > 1:
            return f"{option} is the nuclear channel of {image_id}. Numbers start at 0: {channel_list}."
        if (other_probe_name := probes_by_channel.setdefault(channel_index, probe.name)) != probe.name:
            return (
                f"The probes {other_probe_name} and {probe.name} are both channel {channel_index}. "
                f"Choose from {channel_list}."
            )
    return None


def _check_consistent_names(probe: Probe, images: Sequence[tuple[str, Sequence[str]]]) -> None:
    """Raise `UsageError` if the channel index of `probe` names different dyes or genes in `images`."""
    first_name = None
    for image_id, channel_names in images:
        name = channel_names[find_channel(channel_names, probe.channel) or 0]
        if _UNINFORMATIVE_NAME_PATTERN.fullmatch(_normalize_channel_name(name)):
            continue
        first_name = first_name or name
        if _normalize_channel_name(name) != _normalize_channel_name(first_name):
            raise UsageError(
                f"--probe {probe.name}={probe.channel} is {first_name} in one image and {name} in "
                f"{image_id}. Pass the channel by name. If both are one probe, give them one name with "
                "`nuclens segment --marker-sheet`."
            )


def _normalize_channel_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())
