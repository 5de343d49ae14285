"""Summaries of repeated messages and long lists of files, for display."""

from collections.abc import Iterable, Sequence

_MAX_LISTED_NAMES = 5


def format_examples(names: Sequence[object]) -> str:
    """Join the first few `names`, and state the number of the others."""
    text = ", ".join(map(str, names[:_MAX_LISTED_NAMES]))
    return text if len(names) <= _MAX_LISTED_NAMES else f"{text} and {len(names) - _MAX_LISTED_NAMES:,} more"


def group_by_cause(failures: Iterable[tuple[str, str]]) -> dict[str, list[tuple[str, str]]]:
    """Group `(image_id, message)` pairs by the text after the first colon, which follows the file's name."""
    groups: dict[str, list[tuple[str, str]]] = {}
    for image_id, message in failures:
        groups.setdefault(message.partition(": ")[2] or message, []).append((image_id, message))
    return groups


def summarize_failures(failures: Iterable[tuple[str, str]]) -> list[str]:
    """Return one line per cause of the `(image_id, message)` pairs, with its number of images."""
    lines = []
    for cause, group in group_by_cause(failures).items():
        image_ids, messages = zip(*group, strict=True)
        lines.append(
            messages[0]
            if len(group) == 1
            else f"{len(group):,} images ({format_examples(image_ids)}): {cause}"
        )
    return lines
