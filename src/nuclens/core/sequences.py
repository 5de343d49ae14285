"""Sampling and comparison of sequences."""

from collections.abc import Iterable, Sequence
from itertools import takewhile

import numpy as np


def select_spaced_indices(length: int, max_count: int) -> list[int]:
    """Return up to `max_count` evenly spaced indices from 0 to `length - 1`."""
    return [round(position) for position in np.linspace(0, length - 1, min(length, max_count))]


def count_common_prefix(sequences: Iterable[Sequence[str]]) -> int:
    """Return the length of the longest common prefix of `sequences`."""
    return len(list(takewhile(lambda items: len(set(items)) == 1, zip(*sequences, strict=False))))
