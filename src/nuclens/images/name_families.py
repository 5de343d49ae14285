"""Families of images whose file names differ in one part, which may denote a channel or a plane."""

import re
from collections.abc import Iterator, Sequence
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

from nuclens.core.errors import InputError
from nuclens.images.channels import MARKER_NAME_REGEX, NUCLEAR_STAIN_REGEX, find_nuclear_channels
from nuclens.images.file_groups import (
    FileGroup,
    RastersByPath,
    get_plane_shape,
    get_stem,
    may_be_single_channel,
)

_WORD_PATTERN = re.compile(r"[^ _./-]*[^\d _./-][^ _./-]*")
_NUMBER_PATTERN = re.compile(r"\d+")
_SUFFIX_START_PATTERN = re.compile(r"(?<=[ _./-])(?=[^ _.-]+[ _.-])|(?<=\d)(?=[^\W\d_])")
_FIELD_LABEL_PATTERN = re.compile(
    r"(?<![a-z])(?:field|fld|fov|f|site|s|pos|position|tile|xy|roi|t|tp|time|timepoint|frame|day)[ _-]?$",
    re.IGNORECASE,
)
_CHANNEL_WORD_PATTERN = re.compile(
    rf"{MARKER_NAME_REGEX}|far ?red|nir|uv|bf|dic|phase|trans|tl|edu|brdu|tunel|wga|mito(?:tracker)?"
    r"|[gy]?h2ax|53bp1|ph3|neun|gfap|iba1|lamin[abc]?\d?",
    re.IGNORECASE,
)
_SPECIMEN_WORD_PATTERN = re.compile(
    r"(?:[a-z]|tumou?r|stroma|normal|cancer|benign|margin|core|cent(?:er|re)|edge|control|ctrl|mock|sham|dmso"
    r"|vehicle|(?:un)?treated|wt|ko|kd|mut(?:ant)?|pre|post|before|after|left|right|top|bottom|upper|lower"
    r"|liver|kidney|lung|brain|spleen|heart|colon|tonsil|skin|muscle|cortex"
    r"|img|image|masks?|labels?|seg|gt|truth)\d*",
    re.IGNORECASE,
)
"""Matches a word that distinguishes specimens, or an image from its mask, and so is not a channel."""
_MAX_NUMBERED_FILES = 100
"""A longer numbered series is one of fields or of time points."""


class _SpanKind(Enum):
    NUMBER = auto()
    WORD = auto()
    SUFFIX = auto()


class FamilyMember(NamedTuple):
    """An image, one of its files, that file's `directory/stem`, and the span in which the family differs."""

    group: FileGroup
    path: Path
    name: str
    span: tuple[int, int]

    @property
    def value(self) -> str:
        """The part of the name in which the family differs."""
        return self.name[slice(*self.span)]


class NameLayout(NamedTuple):
    """Families with the same values at the same position, such as `f1_a, f1_b` and `f2_a, f2_b`."""

    families: list[list[FamilyMember]]

    @property
    def may_be_channels(self) -> bool:
        """Whether the values are different words, or a last number that recurs in several fields."""
        family = self.families[0]
        _, _, name, (start, stop) = family[0]
        if re.search(NUCLEAR_STAIN_REGEX, name[name.index("/") : start] + name[stop:], re.IGNORECASE):
            return False
        if family[0].value.isdecimal():
            return len(self.families) > 1 and stop == len(name)
        return 2 * len({_NUMBER_PATTERN.sub("", member.value) for member in family}) > len(family)

    @property
    def has_channel_word(self) -> bool:
        """Whether a name ends in a marker or a light path. An earlier marker may describe the specimen."""
        return self._has_unknown_words and any(
            _CHANNEL_WORD_PATTERN.fullmatch(match[0]) and match.end() == len(member.name)
            for member in self.families[0]
            for match in _WORD_PATTERN.finditer(member.name, *member.span)
        )

    @property
    def named_field_count(self) -> int:
        """The number of names that precede the values, or 0 if these are numbers or name a specimen."""
        prefixes = {family[0].name[: family[0].span[0]] for family in self.families}
        # A single directory is not the name of a field, because any set of images has one.
        has_names = len(prefixes) > 1 or any(prefix.partition("/")[2] for prefix in prefixes)
        return len(prefixes) if has_names and self._has_unknown_words else 0

    @property
    def _has_unknown_words(self) -> bool:
        is_known = all(
            member.value.isdecimal() or find_nuclear_channels([member.value]) for member in self.families[0]
        )
        return self.may_be_channels and not is_known and not self._has_specimen_word

    @property
    def _has_specimen_word(self) -> bool:
        return any(
            any(map(_SPECIMEN_WORD_PATTERN.fullmatch, _WORD_PATTERN.findall(member.value)))
            for member in self.families[0]
        )


def list_name_layouts(groups: Sequence[FileGroup], rasters_by_path: RastersByPath) -> list[NameLayout]:
    """Return the layouts of the `groups` with equal size and location, the one with most families first."""
    families: dict[tuple[_SpanKind, str, str, object], list[FamilyMember]] = {}
    for group in groups:
        path = _select_file(group)
        rasters = rasters_by_path[path]
        if isinstance(rasters, InputError) or len(rasters) > 1:
            continue
        name = f"{path.parent.name}/{get_stem(path)}"
        file_key = path.parent.parent, path.suffix, get_plane_shape(rasters), group.location.well
        may_be_channel = not group.channels and may_be_single_channel(rasters)
        for kind, (start, stop) in _list_spans(name, may_be_channel=may_be_channel):
            key = kind, name[:start], name[stop:], file_key
            families.setdefault(key, []).append(FamilyMember(group, path, name, (start, stop)))

    layouts: dict[object, NameLayout] = {}
    for (kind, prefix, *_), family in families.items():
        values = [member.value for member in family]
        unnumbered_values = {_NUMBER_PATTERN.sub("", value) for value in values}
        if kind is _SpanKind.NUMBER:
            is_candidate = 1 < len(values) <= _MAX_NUMBERED_FILES
        elif kind is _SpanKind.WORD:
            # Words that differ only in their digits are covered by the families of numbers.
            is_candidate = len(unnumbered_values) > 1
        else:  # A suffix that recurs with another number includes the field.
            is_candidate = 2 * len(unnumbered_values) > len(values) > 1
        if is_candidate:
            position = len(re.findall(r"[ _./-]", prefix))
            layout_key = (
                kind,
                position,
                len(values),
                frozenset(unnumbered_values if kind is _SpanKind.SUFFIX else values),
            )
            layouts.setdefault(layout_key, NameLayout([])).families.append(family)
    return sorted(
        layouts.values(), key=lambda layout: (-len(layout.families), len(layout.families[0][0].value))
    )


def _list_spans(name: str, *, may_be_channel: bool) -> Iterator[tuple[_SpanKind, tuple[int, int]]]:
    """Yield the kind and the span of each part of `name` that may be a channel or a plane.

    A suffix has several words, as in `f1_405_Sox2`, or follows a number directly, as in `img1Sox2`.
    """
    for match in _NUMBER_PATTERN.finditer(name):
        if not _FIELD_LABEL_PATTERN.search(name, 0, match.start()):
            yield _SpanKind.NUMBER, match.span()
    if may_be_channel:
        yield from ((_SpanKind.WORD, match.span()) for match in _WORD_PATTERN.finditer(name))
        for match in _SUFFIX_START_PATTERN.finditer(name, name.index("/")):
            yield _SpanKind.SUFFIX, (match.start(), len(name))


def _select_file(group: FileGroup) -> Path:
    """Return the first file of the nuclear channel, or of the first channel if no name is nuclear."""
    paths = list(group.assignments)
    indices = find_nuclear_channels([group.channel_names.get(path, "") for path in paths])
    return paths[indices[0] if indices else 0]
