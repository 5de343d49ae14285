"""Partitioning of images into windows."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from nuclens.core.windows import split_into_windows


@given(st.integers(1, 90), st.integers(1, 90), st.integers(1, 50), st.integers(1, 20))
def test_split_into_windows_partitions_image_on_grid(height, width, side_px, grid_px):
    window_counts = np.zeros((height, width), int)
    for window in split_into_windows(window_counts.shape, side_px, grid_px):
        window_counts[window] += 1
        for axis_slice in window:
            assert axis_slice.start % grid_px == 0
            assert 0 < axis_slice.stop - axis_slice.start <= max(side_px, grid_px)
    assert (window_counts == 1).all()
