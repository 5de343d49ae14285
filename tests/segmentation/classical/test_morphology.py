"""The morphological kernels, compared with slow reference implementations."""

import numpy as np
import pytest
from helpers import draw_discs
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from skimage.segmentation import watershed

from nuclens.core.filters import compute_distance_transform
from nuclens.segmentation.classical.reconstruction import reconstruct_by_dilation
from nuclens.segmentation.classical.watershed import find_peaks, run_watershed


def generate_distinct_levels(random_seed):
    return 1 + np.random.default_rng(random_seed).permutation(120).reshape(10, 12).astype(np.uint16)


def reconstruct_by_iteration(seed_image, mask):
    """Compute the reconstruction by dilation directly from its definition."""
    while not np.array_equal(dilated := np.minimum(ndimage.maximum_filter(seed_image, 3), mask), seed_image):
        seed_image = dilated
    return seed_image


@given(
    st.integers(0, 999),
    st.integers(1, 40),
    st.integers(1, 40),
    st.sampled_from([2, 5, 1000]),
    st.sampled_from("CF"),
)
def test_reconstruction_matches_definition(random_seed, row_count, column_count, level_count, memory_order):
    rng = np.random.default_rng(random_seed)
    mask = rng.integers(-1, level_count - 1, (row_count, column_count)).astype(np.float32, memory_order)
    seed_image = np.where(rng.random(mask.shape) < 0.02, mask, -2).astype(np.float32, memory_order)
    assert np.array_equal(
        reconstruct_by_dilation(seed_image, mask), reconstruct_by_iteration(seed_image, mask)
    )


@given(st.integers(0, 999), st.integers(0, 40))
def test_find_peaks_matches_h_maxima(random_seed, prominence):
    gray_levels = generate_distinct_levels(random_seed)
    seed_image = gray_levels - (prominence + 0.5)
    expected = reconstruct_by_iteration(seed_image, gray_levels) == seed_image
    assert np.array_equal(find_peaks(gray_levels, gray_levels > 0, prominence) > 0, expected)


@given(st.integers(0, 999))
def test_run_watershed_matches_scikit_image(random_seed):
    gray_levels = generate_distinct_levels(random_seed)
    markers, _ = ndimage.label(gray_levels > 112)
    mask = gray_levels > 20
    expected = watershed(-gray_levels.astype(int), markers, mask=mask)
    assert np.array_equal(run_watershed(gray_levels, markers, mask), expected)


@pytest.mark.parametrize("side_px", [30, 60, 150])
def test_distance_transform_matches_scipy_exactly(side_px):
    """Check exact equality, because the watershed is reproducible only if equal distances compare equal."""
    mask = draw_discs((side_px, side_px), [(side_px / 2, side_px / 2)], side_px - 4)[1].astype(np.uint8)
    expected = ndimage.distance_transform_edt(mask).astype(np.float32)
    assert np.array_equal(compute_distance_transform(mask), expected)
