import numpy as np
import pytest

from nuclens import simulate_tissue
from nuclens.core.filters import fill_no_data
from nuclens.segmentation.network.pixel_repair import repair_pixels


@pytest.fixture(scope="module")
def image():
    return simulate_tissue((200, 232), seed=1).image.astype(np.float32)


def repair_copy(image):
    repaired_image = image.copy()
    repair_pixels(repaired_image, 16)
    return repaired_image


@pytest.mark.parametrize(
    ("no_data_value", "dtype"),
    [
        (np.nan, np.float32),
        (-np.inf, np.float32),
        (np.inf, np.float16),
        (-9999, np.float32),
        (-32768, np.int16),
        (np.finfo(np.float32).min, np.float32),
        (np.finfo(np.float32).max, np.float32),
        (np.finfo(np.float64).min, np.float64),
    ],
)
def test_fill_no_data_assigns_lowest_measured_value(image, no_data_value, dtype):
    marked_image = image.astype(dtype)
    marked_image[:20] = no_data_value
    filled_image = fill_no_data(marked_image)
    assert (filled_image[:20] == image[20:].min()).all()
    np.testing.assert_array_equal(filled_image[20:], marked_image[20:])


def test_fill_no_data_preserves_image_with_negative_offset(image):
    np.testing.assert_array_equal(fill_no_data(image - 1e5), image - 1e5)


def test_repair_pixels_replaces_only_hot_pixels(image):
    hot_mask = np.random.default_rng(0).random(image.shape) < 0.01
    repaired_image = repair_copy(np.where(hot_mask, np.float32(65535), image))
    assert repaired_image.max() <= image.max()
    np.testing.assert_array_equal(repaired_image[~hot_mask], image[~hot_mask])


def test_repair_pixels_preserves_shot_noise(image):
    counts = np.random.default_rng(0).poisson(3 * (image - image.min()) / 300).astype(np.float32)
    assert repair_copy(counts).sum() == pytest.approx(counts.sum(), rel=0.01)


@pytest.mark.parametrize("width_px", [1, 2, 6])
def test_repair_pixels_restores_linear_ramp_across_tile_gaps(width_px):
    expected = np.add.outer(np.arange(200), np.arange(232)).astype(np.float32) + 50
    mosaic = expected.copy()
    mosaic[90 : 90 + width_px] = 0
    mosaic[:, 100 : 100 + width_px] = 0
    np.testing.assert_allclose(repair_copy(mosaic), expected, rtol=1e-5)


def test_repair_pixels_preserves_zeros_of_subtracted_background(image):
    clipped_image = np.maximum(image - np.median(image), 0)
    assert not repair_copy(clipped_image)[clipped_image == 0].any()
