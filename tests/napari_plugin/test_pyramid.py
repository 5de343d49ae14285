import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nuclens.io import temporary_arrays
from nuclens.napari_plugin.pyramid import Pyramid

PIXELS = np.random.default_rng(0).integers(1, 1000, (37, 4501), np.uint16)


@given(st.integers(0, 3), st.integers(0, 40), st.integers(0, 4600), st.integers(0, 3000))
def test_level_equals_subsampled_plane_outside_hidden_window(level, top, left, side_px):
    expected = PIXELS.copy()
    expected[5:20, 1001:2500] = 0
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(temporary_arrays, "MAX_FIELD_PIXELS", 20_000)
        pyramid = Pyramid(PIXELS, PIXELS.dtype)
    pyramid.hidden_window = np.s_[5:20, 1001:2500]
    window = np.s_[top : top + side_px, left : left + side_px]
    assert np.array_equal(pyramid.levels[level][window], expected[:: 2**level, :: 2**level][window])
