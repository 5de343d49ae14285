"""Matching of file names against a `--pair` pattern."""

import re
from dataclasses import dataclass
from typing import Self

from nuclens.core.errors import UsageError
from nuclens.images.file_groups import FileAssignment

_PLACEHOLDER_REGEXES = {
    "{image}": "([^/]+)",
    "{well}": r"(?P<well>[A-Za-z]{1,2}[ _-]*\d\d?|[rR]\d\d?[cC]\d\d?)",
    "{site}": r"(?P<site>\d+)",
    "{time}": r"(?P<time>\d+)",
    "{channel}": "(?P<channel>[^/]+?)",
    "{cycle}": r"(?P<cycle>\d+)",
    "{plane}": r"(?P<plane>\d+)",
    "*": "(?:[^/]*)",
}
_FILE_FIELDS = ("channel", "cycle", "plane")


@dataclass(frozen=True)
class PairPattern:
    """A compiled `--pair` pattern, which matches the last `directory_count` directories and the file name."""

    regex: re.Pattern[str]
    directory_count: int

    @classmethod
    def from_text(cls, pair: str) -> Self:
        """Compile the pattern `pair`, or raise `UsageError` if it is invalid."""
        tokens = re.split(r"(\{\w*\}|\*)", pair.replace("\\", "/"))
        fields = [token for token in tokens[1::2] if token not in ("{image}", "*")]
        if not fields or len(set(fields)) < len(fields) or not _PLACEHOLDER_REGEXES.keys() >= set(fields):
            raise UsageError(
                f"--pair {pair} is not valid. Pass auto, off, or a pattern such as '{{image}}_{{channel}}'."
            )
        regex = "".join(_PLACEHOLDER_REGEXES.get(token, re.escape(token)) for token in tokens)
        return cls(re.compile(regex), "".join(tokens).count("/"))

    @property
    def has_channels(self) -> bool:
        """Whether the pattern assigns files to channels, so that every single-channel file must match it."""
        return "channel" in self.regex.groupindex

    def assign_file(self, name: str, *, may_be_channel: bool) -> FileAssignment | None:
        """Return the assignment of `name`, a path without its extension, or None if it does not match."""
        match = self.regex.fullmatch(name)
        if match is None or (self.has_channels and not may_be_channel):
            return None
        fields = match.groupdict("")
        file_indices = [self.regex.groupindex.get(field) for field in _FILE_FIELDS]
        return FileAssignment(
            tuple(text for index, text in enumerate(match.groups(), 1) if index not in file_indices),
            channel=fields.get("channel", "cycle" if "cycle" in fields else None),
            plane=int(fields["plane"]) if "plane" in fields else None,
            cycle=fields.get("cycle", ""),
            location_fields=(fields.get("well", ""), fields.get("site", ""), fields.get("time", "")),
        )
