import numpy as np
import pytest

from nuclens import UsageError
from nuclens.simulation import SCENES, simulate_tissue


@pytest.mark.parametrize("scene_name", SCENES)
def test_labels_have_requested_diameter_and_bright_foreground(scene_name):
    tissue = simulate_tissue((300, 400), diameter_px=20, scene=scene_name, seed=1)
    areas = np.bincount(tissue.labels.ravel())[1:]
    assert 10 < np.sqrt(4 * np.median(areas[areas > 0]) / np.pi) < 27
    assert tissue.image[tissue.labels > 0].mean() > 1.3 * tissue.image[tissue.labels == 0].mean()


def test_seed_determines_image():
    image = simulate_tissue((100, 100), seed=1).image
    assert np.array_equal(image, simulate_tissue((100, 100), seed=1).image)
    assert not np.array_equal(image, simulate_tissue((100, 100), seed=2).image)


@pytest.mark.parametrize(
    ("argument_name", "invalid_value"),
    [
        *[("scene", invalid_value) for invalid_value in ("Glands", "tumor", None)],
        *[("shape", invalid_value) for invalid_value in (64, (64, 64, 3), (64, 0), (64.5, 64))],
        *[("diameter_px", invalid_value) for invalid_value in (0, -17, np.nan, np.inf, "17")],
        *[("seed", invalid_value) for invalid_value in (-1, 1.5, None)],
    ],
)
def test_simulate_tissue_rejects_invalid_arguments(argument_name, invalid_value):
    with pytest.raises(UsageError, match=f"{argument_name} must be"):
        simulate_tissue(**{argument_name: invalid_value})


@pytest.mark.parametrize("diameter_px", [np.uint8(20), np.float16(20), np.float32(20)])
def test_numpy_scalar_arguments_do_not_change_image(diameter_px):
    tissue = simulate_tissue(np.array([90, 100], np.uint8), diameter_px=diameter_px, seed=np.int64(1))
    assert np.array_equal(tissue.image, simulate_tissue((90, 100), diameter_px=20, seed=1).image)


@pytest.mark.parametrize("scene_name", SCENES)
@pytest.mark.parametrize("diameter_px", [2, 17, 1000])
def test_minimum_shape_supports_full_diameter_range(scene_name, diameter_px):
    assert simulate_tissue((8, 8), diameter_px=diameter_px, scene=scene_name).labels.shape == (8, 8)
