"""Tests of the per-nucleus summary of spots."""

import numpy as np
import pandas as pd

from nuclens.core.column_table import to_column_table
from nuclens.gene_position.spot_patterns import measure_spot_patterns


def test_counts_ratios_distances_and_hulls_match_analytic_values():
    labels = np.zeros((50, 100), int)
    labels[:40, :40] = 1
    labels[:40, 50:90] = 2
    labels[:30, 60:80] = 0
    labels[45, 3] = 3
    spot_rows = [(1, "a", 5, 5), (1, "a", 35, 5), (1, "b", 5, 25), (2, "a", 55, 5), (2, "a", 85, 5)]
    spots = pd.DataFrame(spot_rows, columns=["label", "probe", "x_px", "y_px"]).assign(
        z=np.nan, snr=9, sigma_px=1, copies=1, estimated=False, lower_bound=False
    )
    pattern_table = pd.DataFrame(measure_spot_patterns(labels, to_column_table(spots), ["a", "b"], 0.5))
    expected_columns = {
        "copies_a": [2, 2, 0],
        "ratio_a_b": [2, np.nan, np.nan],
        "distance_a_px": [30, 30, np.nan],
        "distance_a_b_um": [10, np.nan, np.nan],
        "fish_count": [3, 2, 0],
        "fish_hull_area": [300 / 1600, 0, 0],
        "fish_hull_crosses": [0, 1, 0],
        "fish_distance_px": [(50 + np.hypot(30, 20)) / 3, 30, 0],
    }
    pd.testing.assert_frame_equal(
        pattern_table[list(expected_columns)], pd.DataFrame(expected_columns), check_dtype=False
    )
