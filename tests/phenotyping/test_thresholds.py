"""Resolution of marker names in positivity thresholds."""

import pytest

import nuclens
from nuclens.phenotyping.thresholds import resolve_thresholds


def test_threshold_does_not_match_similar_marker_name():
    channel_names = ["CD45-RO", "p-ERK", "Ki67 (Opal 570)"]
    assert resolve_thresholds({"ki67": 1}, channel_names, has_cells=False)[0].column == "mean_Ki67 (Opal 570)"
    for marker_name in ("CD45", "ERK", "1"):
        with pytest.raises(nuclens.UsageError, match="Choose from"):
            resolve_thresholds({marker_name: 1}, channel_names, has_cells=False)
