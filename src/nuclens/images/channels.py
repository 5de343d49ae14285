"""Channel names and selection of the nuclear channel."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import zip_longest

from nuclens.core.array_types import ResolvedValue
from nuclens.core.errors import InputError
from nuclens.images.file_groups import tokenize_name
from nuclens.io.readers.raster import Raster

NUCLEAR_STAIN_REGEX = r"dapi|hoechst|hoescht|h33342|h33258|draq ?[57]|sytox|to-?pro-?3"
MARKER_PATTERN = re.compile(
    r"(?<![a-z])(fitc|tritc|e?[gry]fp|mcherry|texas ?red|txred|(cy|cd|opal ?|af|alexa[ _]?(fluor ?)?)\d"
    r"|ki-?67|pan-?ck|phalloidin|bright ?field)",
    re.IGNORECASE,
)
"""Matches common marker and fluorophore names, which never denote a nuclear counterstain."""
MARKER_NAME_REGEX = (
    r"(?:fitc|tritc|e?[cgry]fp|mcherry|texas ?red|txred|cy\d|cd\d{1,3}(?:[a-e]|r[ao])?|ki-?67|pan-?ck"
    r"|(?:opal|af|alexa[ _]?(?:fluor)?) ?\d{3}|phalloidin|bright ?field|hh3|histone[ _-]?h3"
    r"|membrane|cyto(?:plasm)?|actin|tubulin|vimentin|keratin|e-?cadherin|a?sma|foxp3|pd-?l?1|hla-?dr)"
)
"""Matches the entire name of a common marker or fluorophore, which shows that a file is a channel."""
CHANNEL_NUMBER_PATTERN = re.compile(r"(channel|cha?|[cwd])[ _=-]?\d{1,3}", re.IGNORECASE)
RGB_CHANNEL_NAMES = ("red", "green", "blue")

# IN Cell names a transmitted-light channel after its emission filter too, as in "TL-Brightfield - DAPI".
_UNSTAINED_CHANNEL_PATTERN = re.compile(
    r"blank|empty|autofluo|background|bright ?field|phase ?contrast|^tl[ _-]", re.IGNORECASE
)
# The patterns are in descending order of specificity.
_NUCLEAR_NAME_PATTERNS = [
    re.compile(r"^([\W\d_]*(dapi|hoechst))+[\W\d_]*$", re.IGNORECASE),
    re.compile(rf"(?<![a-z])(?<!non-)({NUCLEAR_STAIN_REGEX}|hoe)(?![a-z])", re.IGNORECASE),
    # DNA1 and DNA2(Ir193Di) are nuclear stains, but DNA-PKcs and DNA FISH must not match.
    re.compile(r"^([\W\d_]|ir|ch?)*(ds)?dna([\W\d_]|ir|di|cycle)*$", re.IGNORECASE),
    re.compile(r"^[\W\d_]*(nuc|nuclei|nucleus|nuclear|nuclear stain|counterstain)[\W\d_]*$", re.IGNORECASE),
    # Mass cytometry uses an iridium intercalator or total histone H3. Modified histones must not match.
    re.compile(r"^(19[13]ir|ir19[13]|hh3|histone[ _-]?h3)(di)?( ?\(.*\))?$", re.IGNORECASE),
]
_MAX_LISTED_CHANNELS = 12


def make_unique_channel_names(names: Sequence[str], channel_count: int) -> tuple[str, ...]:
    """Return `channel_count` distinct channel names.

    An empty name becomes `channel_INDEX`, and a duplicate receives a numeric suffix. If the length of `names`
    differs from `channel_count`, `names` is ignored as stale metadata of another image.
    """
    if len(names) != channel_count:
        names = [""] * channel_count
    base_names = [" ".join(name.split()) or f"channel_{index}" for index, name in enumerate(names)]
    unique_names: list[str] = []
    for base_name in base_names:
        candidate = base_name
        occurrence = 1
        while candidate in unique_names or (occurrence > 1 and candidate in base_names):
            occurrence += 1
            candidate = f"{base_name}_{occurrence}"
        unique_names.append(candidate)
    return tuple(unique_names)


def find_nuclear_channels(names: Sequence[str]) -> list[int]:
    """Return the indices of the `names` that match the most specific nuclear stain pattern, if any."""
    for pattern in _NUCLEAR_NAME_PATTERNS:
        indices = [
            index
            for index, name in enumerate(names)
            if pattern.search(name) and not _UNSTAINED_CHANNEL_PATTERN.search(name)
        ]
        if indices:
            return indices
    return []


def resolve_nuclear_channel(
    image_name: str,
    names: Sequence[str],
    channel_option: str | int | None,
    fallback: ResolvedValue[int] | None,
    aliases: Sequence[str],
) -> tuple[ResolvedValue[int], bool]:
    """Select the nuclear channel by `channel_option`, else by a stain name, else by `fallback`.

    `aliases` has the text of the file name for each channel, such as `w1`, or is empty. It is matched if
    `channel_option` matches none of `names`.

    Returns
    -------
    channel : ResolvedValue
        The index into `names`.
    is_explicit : bool
        Whether `channel_option` selected the channel.

    Raises
    ------
    InputError
        If `channel_option` does not match exactly one channel, or if no rule selects a channel.
    """
    if channel_option is not None:
        indices = _match_channels(names, channel_option) or _match_aliases(
            names, aliases, str(channel_option)
        )
        if len(indices) != 1:
            cause = "several channels match" if indices else "no channel matches"
            raise InputError(
                f"{image_name}: {cause} --channel {channel_option}. Choose from {_format_channels(names)}."
            )
        return ResolvedValue(indices[0], "given"), True
    if indices := find_nuclear_channels(names):
        source = "its name" if len(indices) == 1 else f"the first of {len(indices)} with a nuclear name"
        return ResolvedValue(indices[0], source), False
    if fallback is None:
        raise InputError(
            f"{image_name}: no channel is named as a nuclear stain ({_format_channels(names)}). "
            "Select one with --channel."
        )
    return fallback, False


def find_channel(names: Sequence[str], query: str | int) -> int | None:
    """Return the index of the channel that matches `query`, or None if zero or several channels match."""
    indices = _match_channels(names, query)
    return indices[0] if len(indices) == 1 else None


def _match_channels(names: Sequence[str], query: str | int) -> list[int]:
    """Match `query` as an index, an exact name, a case-insensitive name or a word, in that order."""
    query_text = str(query).strip()
    if query_text.isdecimal() and int(query_text) < len(names):
        return [int(query_text)]
    word_pattern = re.compile(rf"(?<![^\W_]){re.escape(query_text)}(?![^\W_])", re.IGNORECASE)
    return (
        [index for index, name in enumerate(names) if name == query_text]
        or [index for index, name in enumerate(names) if name.casefold() == query_text.casefold()]
        or [
            index
            for index, name in enumerate(names)
            if not query_text.isdecimal() and word_pattern.search(name)
        ]
    )


def _match_aliases(names: Sequence[str], aliases: Sequence[str], query: str) -> list[int]:
    """Match `query` as consecutive words and numbers of an alias, or as the default name of a channel."""
    query_tokens = tokenize_name(query)
    if not query_tokens or re.fullmatch(r"-?\d\d?", query):
        return []
    return [
        index
        for index, tokens in enumerate(map(tokenize_name, aliases))
        if any(tokens[start : start + len(query_tokens)] == query_tokens for start in range(len(tokens)))
    ] or [index for index in range(len(names)) if query == f"channel_{index}"]


def _format_channels(names: Sequence[str]) -> str:
    channel_list = ", ".join(f"{index} {name}" for index, name in enumerate(names[:_MAX_LISTED_CHANNELS]))
    if len(names) > _MAX_LISTED_CHANNELS:
        channel_list += f" and {len(names) - _MAX_LISTED_CHANNELS} more"
    return channel_list


def resolve_raster_channels(raster: Raster) -> Raster:
    """Return `raster` with `channel_names` derived from its stored names, dyes and slice labels."""
    slice_labels = raster.slice_labels
    # ImageJ's "Images to Stack" command stores channels as labeled slices.
    if len(slice_labels) == raster.shape[0] > len(find_nuclear_channels(slice_labels)) > 0:
        return replace(raster, axes="CYX", channel_names=slice_labels)
    return replace(raster, channel_names=merge_names_and_dyes(raster.channel_names, raster.channel_dyes))


def merge_names_and_dyes(names: Sequence[str], dyes: Sequence[str]) -> tuple[str, ...]:
    """Return each name, or its dye if the name is empty.

    If only the dye identifies a nuclear stain, both are returned, as in "Ch1 (DAPI)", so that the nuclear
    channel can be detected.
    """
    return tuple(
        f"{name} ({dye})"
        if name and find_nuclear_channels([dye]) and not find_nuclear_channels([name])
        else name or dye
        for name, dye in zip_longest(names, dyes, fillvalue="")
    )
