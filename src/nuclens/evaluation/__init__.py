"""Score predicted label images against the ground truth."""

from nuclens.evaluation.matching import MatchCounts, Overlaps, count_matches, find_overlaps, match_objects
from nuclens.evaluation.protocols import Score, prepare_labels, score_labels

__all__ = [
    "MatchCounts",
    "Overlaps",
    "Score",
    "count_matches",
    "find_overlaps",
    "match_objects",
    "prepare_labels",
    "score_labels",
]
