"""Construction of the `--pair` pattern that an error message suggests for ambiguous file names."""

import re
from collections.abc import Mapping, Sequence

from nuclens.core.sequences import count_common_prefix
from nuclens.images.channels import NUCLEAR_STAIN_REGEX
from nuclens.images.file_groups import FileGroup, get_stem

type _Span = tuple[int, int]

STAIN_PATTERN = re.compile(rf"{NUCLEAR_STAIN_REGEX}|(?<![a-z])(ds)?dna\d*$", re.IGNORECASE)
WORD_PATTERN = re.compile(r"[^ _.-]+")
_PLANE_NUMBER_PATTERN = re.compile(r"(?:z|plane|step|slice)[ _=-]?(\d+)", re.IGNORECASE)
_SEGMENT_PATTERN = re.compile(r"(?P<separator>[ _./-]*)(?P<body>.*?)(?P<label>[ _./-]*[^\W\d_]*)")
_MAX_COMPARED_NAMES = 100


def suggest_pattern(group: FileGroup, name: str, span: _Span, placeholder: str) -> str:
    """Return a pattern with `placeholder` at `span` of `name`, a `directory/stem` of a file of `group`."""
    stem_start = name.index("/") + 1
    placeholders = {span: placeholder}
    words = list(WORD_PATTERN.finditer(name, *span))
    if len(words) > 1 and span[0] > stem_start:
        # Only one word is the channel, because a number beside it may be a file counter.
        channel_word = next((word for word in words if not word[0].isdecimal()), words[0])
        placeholders = {word.span(): placeholder if word is channel_word else "*" for word in words}
    if site_match := re.search(r"\d+$", name[: span[0]]):
        placeholders[site_match.span()] = "{site}"
    channels = {str(assignment.channel) for assignment in group.assignments.values() if assignment.channel}
    for channel in sorted(channels, key=len, reverse=True):
        if (start := name.rfind(channel)) >= 0 and not start <= span[0] < start + len(channel):
            placeholders[start, start + len(channel)] = "{channel}"
            break
    placeholders |= _find_plane_placeholder(group, name, placeholders)
    offset = stem_start if min(placeholders)[0] >= stem_start else 0
    shifted_placeholders = {
        (start - offset, stop - offset): text for (start, stop), text in placeholders.items()
    }
    return _build_pair_pattern(name[offset:], shifted_placeholders)


def suggest_marker_option(group: FileGroup, stain_stems: Sequence[str]) -> str:
    """Return the option that pairs the marker `group` with the most similar of `stain_stems`."""
    marker_stem = get_stem(group.first_path)
    marker_words = WORD_PATTERN.findall(marker_stem)
    candidates = []
    for stem in stain_stems[:_MAX_COMPARED_NAMES]:
        words = list(WORD_PATTERN.finditer(stem))
        stain_spans = [word.span() for word in words if STAIN_PATTERN.search(word[0])]
        if len(words) == len(marker_words) and stain_spans:
            pairs = zip(words, marker_words, strict=True)
            placeholders = {word.span(): "*" for word, marker_word in pairs if word[0] != marker_word}
            candidates.append((len(placeholders), stem, placeholders | {stain_spans[-1]: "{channel}"}))
    if candidates:
        _, stem, placeholders = min(candidates, key=lambda candidate: candidate[0])
        placeholders |= _find_plane_placeholder(group, stem, placeholders)
        return f"--pair '{_build_pair_pattern(stem, placeholders)}'"
    if not stain_stems:
        return "a pattern to --pair"
    prefix = re.sub(r"[^ _.-]*$", "", marker_stem[: count_common_prefix([marker_stem, stain_stems[0]])])
    return f"--pair '{prefix}{{channel}}' with the files of this field"


def _find_plane_placeholder(
    group: FileGroup, name: str, placeholders: Mapping[_Span, str]
) -> dict[_Span, str]:
    """Return `{plane}` at the plane number in `name`, without which each plane would become an image."""
    if group.assignments[group.first_path].plane is None or "{plane}" in placeholders.values():
        return {}
    spans = [
        match.span(1)
        for match in _PLANE_NUMBER_PATTERN.finditer(name)
        if not any(start <= match.start(1) < stop for start, stop in placeholders)
    ]
    return dict.fromkeys(spans[-1:], "{plane}")


def _build_pair_pattern(name: str, placeholders: Mapping[_Span, str]) -> str:
    """Return a pattern for `name`, a file name that may be preceded by its directory.

    `placeholders` replace the text at their spans. The other text becomes `{image}`, except for separators
    and for a label directly before a placeholder, such as the `p` of `p01`.
    """
    pattern = ""
    position = 0
    for (start, stop), placeholder in [*sorted(placeholders.items()), ((len(name), len(name)), "")]:
        *directories, text = name[position:start].split("/")
        for directory in directories:
            pattern += _generalize_segment(directory, keeps_label=False) + "/"
        pattern += _generalize_segment(text, keeps_label=bool(placeholder)) + placeholder
        position = stop
    return pattern


def _generalize_segment(text: str, *, keeps_label: bool) -> str:
    match = _SEGMENT_PATTERN.fullmatch(text)
    assert match is not None  # Every group can be empty.
    if keeps_label:
        return match["separator"] + ("{image}" if match["body"] else "") + match["label"]
    return match["separator"] + ("{image}" if match["body"] or match["label"] else "")
