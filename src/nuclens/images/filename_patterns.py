"""The general rule, which infers channels and Z planes from file names that follow no instrument's scheme."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from nuclens.images.channels import MARKER_NAME_REGEX, NUCLEAR_STAIN_REGEX, RGB_CHANNEL_NAMES
from nuclens.images.file_groups import DERIVED_FILE_PATTERN, PLANE_PLACEHOLDER, FileAssignment

_CHANNEL_NUMBER_PREFIX_REGEX = r"(?:(?<![a-z])(?:channel|ch|w|c)\d+[ _-]?)"
_CHANNEL_NAME_REGEX = r"((?!\d\d?(?:[ _-]|$))[^\W_].*)"
_PLANE_PATTERN = re.compile(
    r"(?<=[\d _.-])(?:z|z?plane|zstep|zslice)[_=-]?(\d+)(?![a-bd-su-z])", re.IGNORECASE
)
_CHANNEL_NUMBER_PATTERN = re.compile(r"(?<![a-z])(?:channel|ch)[ _-]?\d+|(?<=f\d\d)d\d$", re.IGNORECASE)
# Tokens such as w1 and c1 can also number wells, weeks and controls.
_AMBIGUOUS_CHANNEL_NUMBER_PATTERNS = [
    re.compile(r"(?<=_)w\d[^_]*", re.IGNORECASE),
    re.compile(r"(?<![a-z])(?<!r\d)(?<!r\d\d)c=?\d+(?![a-su-y\d])", re.IGNORECASE),
]
_SPECIMEN_ID_PATTERN = re.compile(r"(?<![a-z\d])[abd-vxy]\d+", re.IGNORECASE)
_STAIN_SUFFIX_PATTERN = re.compile(rf"({NUCLEAR_STAIN_REGEX})$", re.IGNORECASE)
_COLOR_PATTERN = re.compile(r"(?<![^ _.-])(?:\(?(?:red|green|blue)\)?|(?<!^)[a-z])$", re.IGNORECASE)
_STAIN_REGEX = (
    rf"(?:{NUCLEAR_STAIN_REGEX})(?: ?33342| ?33258)?|hoe"
    r"|(?<![a-z])(?:(?:ds)?dna|nuclei|nucleus)(?![a-z])"
)
_MARKER_WORD_REGEX = rf"(?<![^ _.-]){MARKER_NAME_REGEX}(?![^ _.-])"
_WAVELENGTH_PATTERN = re.compile(r"(?<![^ _.-])(\d+)(?: ?nm)?(?![^ _.-])", re.IGNORECASE)
_COMMON_WAVELENGTHS_NM = {
    *[350, 365, 385, 390, 395, 405, 440, 445, 450, 458, 460, 470, 475, 488, 514, 520, 525, 532, 543, 546],
    *[550, 555, 561, 568, 570, 594, 620, 633, 635, 637, 638, 640, 642, 647, 650, 680, 690, 730, 750, 780],
}
_NO_AFFIXES = ("", "")


def assign_files(
    stems: Sequence[str], channel_option: str | int | None, *, may_be_channels: bool
) -> list[FileAssignment]:
    """Return the assignment of every file name in `stems`.

    Parameters
    ----------
    stems
        The file names of one directory, without extensions.
    channel_option
        The value of `--channel`. If it is a name, it is recognized as an additional nuclear stain.
    may_be_channels
        Whether the files are single-channel. Other files can only be assigned to Z planes.
    """
    plane_assignments = _assign_planes(stems)
    if not may_be_channels:
        return plane_assignments
    stack_stems = list(dict.fromkeys(assignment.image_key[0] for assignment in plane_assignments))
    channel_assignments = _assign_channels(stack_stems, channel_option)
    return [
        replace(channel_assignments.get(assignment.image_key[0], assignment), plane=assignment.plane)
        for assignment in plane_assignments
    ]


def _assign_planes(stems: Sequence[str]) -> list[FileAssignment]:
    """Return one assignment per stem, with Z plane numbers only if some image has several planes."""
    assignments = []
    planes_by_image: dict[tuple[str, ...], set[int | None]] = {}
    for stem in stems:
        if match := _PLANE_PATTERN.search(stem):
            stack_stem = stem[: match.start()] + PLANE_PLACEHOLDER + stem[match.end() :]
            assignment = FileAssignment((stack_stem,), plane=int(match[1]))
        else:
            assignment = FileAssignment((stem,))
        assignments.append(assignment)
        planes_by_image.setdefault(assignment.image_key, set()).add(assignment.plane)
    if any(len(planes) > 1 for planes in planes_by_image.values()):
        return assignments
    return [FileAssignment((stem,)) for stem in stems]


def _assign_channels(stems: list[str], channel_option: str | int | None) -> dict[str, FileAssignment]:
    """Return the channel assignments by stem, trying naming conventions from most to least reliable."""
    assignments: dict[str, FileAssignment] = {}

    def list_unassigned() -> list[str]:
        return [
            stem
            for stem in stems
            if stem not in assignments and not DERIVED_FILE_PATTERN.search(stem.rpartition("_")[2])
        ]

    stain_regex = _STAIN_REGEX
    if channel_option is not None and not re.fullmatch(r"\d\d?", str(channel_option)):
        stain_regex += rf"|(?<![a-z]){re.escape(str(channel_option))}(?![a-z\d])"
    candidate_stems = list_unassigned()
    assignments |= _assign_by_name(candidate_stems, stain_regex, "")
    assignments |= _assign_marker_directory(candidate_stems, assignments)
    assignments |= _assign_by_name(list_unassigned(), stain_regex, f"{_CHANNEL_NUMBER_PREFIX_REGEX}?")
    assignments |= _assign_by_token(list_unassigned(), _CHANNEL_NUMBER_PATTERN, _parse_number_tokens)

    # C1 and C2 denote specimens if B1 or T1 follows the same prefix, or if the name ends with a stain.
    specimen_prefixes = {
        stem[: match.start()] for stem in stems for match in _SPECIMEN_ID_PATTERN.finditer(stem)
    }
    for pattern in _AMBIGUOUS_CHANNEL_NUMBER_PATTERNS:
        for stem, assignment in _assign_by_token(list_unassigned(), pattern, _parse_number_tokens).items():
            prefix, suffix = assignment.image_key
            is_imagej_split_channel = not prefix and suffix.startswith("-")
            is_specimen = prefix in specimen_prefixes or _STAIN_SUFFIX_PATTERN.search(stem)
            if is_imagej_split_channel or not is_specimen:
                assignments[stem] = assignment

    assignments |= _assign_by_token(list_unassigned(), _COLOR_PATTERN, _parse_color_tokens)
    for prefix_regex in ("", f"{_CHANNEL_NUMBER_PREFIX_REGEX}?"):
        # A marker in the name of a nuclear file describes the specimen, as in GFP_DAPI and WT_DAPI.
        unstained_stems = [
            stem for stem in list_unassigned() if not re.search(stain_regex, stem, re.IGNORECASE)
        ]
        assignments |= _assign_by_name(
            unstained_stems, _MARKER_WORD_REGEX, prefix_regex, pairs_known_names=True
        )
    assignments |= _assign_by_wavelength(list_unassigned())
    return assignments | dict(_assign_by_known_channel(list_unassigned(), list(assignments.values())))


def _assign_by_name(
    stems: Sequence[str], known_regex: str, prefix_regex: str, *, pairs_known_names: bool = False
) -> dict[str, FileAssignment]:
    """Pair each of the `stems` that contains a known channel name with those that differ only in it.

    Parameters
    ----------
    known_regex
        Matches a known channel name.
    prefix_regex
        Matches text before the channel name that belongs to neither the image nor the channel.
    pairs_known_names
        Whether two known names suffice for an image. Two nuclear stains do not, but two markers do.
    """
    known_pattern = re.compile(rf"{prefix_regex}({known_regex})", re.IGNORECASE)
    channel_pattern = re.compile(prefix_regex + _CHANNEL_NAME_REGEX, re.IGNORECASE)

    assignments: dict[str, FileAssignment] = {}
    for stem in stems:
        # The last match is the channel, because a name may list the complete antibody panel first.
        if match := _find_last_match(known_pattern, stem):
            assignments[stem] = FileAssignment(_split_around_match(match), match[1])
    known_counts = Counter(assignment.image_key for assignment in assignments.values())
    affix_lengths = sorted(
        {(len(prefix), len(suffix)) for prefix, suffix in known_counts},
        key=lambda lengths: (-sum(lengths), lengths),
    )

    paired_keys = {key for key, count in known_counts.items() if count > 1 and pairs_known_names}
    for stem in stems:
        for prefix_length, suffix_length in affix_lengths:
            suffix_start = len(stem) - suffix_length
            image_key = (stem[:prefix_length], stem[suffix_start:])
            token = stem[prefix_length:suffix_start]
            if (
                image_key in known_counts
                and (match := channel_pattern.fullmatch(token))
                and not DERIVED_FILE_PATTERN.search(token)
            ):
                # Without a prefix, a token that contains underscores is more likely another image's name.
                if not known_pattern.search(token) and (prefix_length or "_" not in match[1]):
                    paired_keys.add(image_key)
                    assignments[stem] = FileAssignment(image_key, match[1])
                break
    return {
        stem: assignment for stem, assignment in assignments.items() if assignment.image_key in paired_keys
    }


def _assign_marker_directory(
    stems: Sequence[str], assignments: Mapping[str, FileAssignment]
) -> dict[str, FileAssignment]:
    """Treat entire `stems` as channel names if at least two of them are common markers, as in MIBI exports.

    This overrides the `assignments` that took a number for the image, as in DAPI1, DAPI2, CD3 and CD31.
    """
    if sum(bool(re.fullmatch(MARKER_NAME_REGEX, stem, re.IGNORECASE)) for stem in stems) < 2:
        return {}
    return {
        stem: FileAssignment(_NO_AFFIXES, stem)
        for stem in stems
        if stem not in assignments or re.fullmatch(r"\d*", "".join(assignments[stem].image_key))
    }


def _assign_by_wavelength(stems: Sequence[str]) -> dict[str, FileAssignment]:
    """Pair the `stems` that differ only in a number, if all these numbers are common wavelengths in nm."""
    matches_by_image: dict[tuple[str, str], list[re.Match[str]]] = {}
    for stem in stems:
        for match in _WAVELENGTH_PATTERN.finditer(stem):
            matches_by_image.setdefault(_split_around_match(match), []).append(match)
    return {
        match.string: FileAssignment(image_key, match[0])
        for image_key, matches in matches_by_image.items()
        if len(matches) > 1 and all(int(match[1]) in _COMMON_WAVELENGTHS_NM for match in matches)
        for match in matches
    }


def _assign_by_token(
    stems: Sequence[str], pattern: re.Pattern[str], parse_tokens: Callable[[list[str]], list[str]]
) -> dict[str, FileAssignment]:
    """Pair the `stems` that differ only in the last match of `pattern`.

    `parse_tokens` converts the matches of one image to channel names, or returns [] to reject them.
    """
    tokens_by_image: dict[tuple[str, str], dict[str, str]] = {}
    for stem in stems:
        if match := _find_last_match(pattern, stem):
            tokens_by_image.setdefault(_split_around_match(match), {})[stem] = match[0]
    return {
        stem: FileAssignment(image_key, channel)
        for image_key, tokens_by_stem in tokens_by_image.items()
        for stem, channel in zip(tokens_by_stem, parse_tokens(list(tokens_by_stem.values())), strict=False)
    }


def _parse_number_tokens(tokens: list[str]) -> list[str]:
    return tokens if len(tokens) > 1 else []


def _parse_color_tokens(tokens: list[str]) -> list[str]:
    """Return the color names of `tokens`, or [] unless there are several, all are colors and one is blue.

    This condition prevents samples named A, B and C from being paired.
    """
    colors_by_token = {token: color for color in RGB_CHANNEL_NAMES for token in (color, color[0])}
    colors = [colors_by_token.get(token.lower().strip("()"), "") for token in tokens]
    return colors if all(colors) and "blue" in colors and len(colors) > 1 else []


def _assign_by_known_channel(
    stems: Sequence[str], assignments: Sequence[FileAssignment]
) -> Iterator[tuple[str, FileAssignment]]:
    """Recognize the channel names of `assignments` in unpaired `stems`.

    Otherwise a marker file whose nuclear file is missing would be segmented as a nuclear channel.
    """
    channels = {str(assignment.channel) for assignment in assignments}
    if not channels:
        return
    alternatives = "|".join(map(re.escape, sorted(channels, key=lambda name: (-len(name), name))))
    pattern = re.compile(rf"(?<![a-z])({alternatives})(?![a-z\d])", re.IGNORECASE)
    for stem in stems:
        if (match := _find_last_match(pattern, stem)) and not DERIVED_FILE_PATTERN.search(stem):
            yield stem, FileAssignment(_split_around_match(match), match[0])


def _find_last_match(pattern: re.Pattern[str], text: str) -> re.Match[str] | None:
    matches = list(pattern.finditer(text))
    return matches[-1] if matches else None


def _split_around_match(match: re.Match[str]) -> tuple[str, str]:
    return match.string[: match.start()], match.string[match.end() :]
