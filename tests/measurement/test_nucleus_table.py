import numpy as np
import pytest
from helpers import measure_nuclei
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from skimage.measure import regionprops

REGION_PROPERTY_BY_COLUMN = {
    "label": "label",
    "area_px": "area",
    "diameter_px": "equivalent_diameter_area",
    "perimeter_px": "perimeter_crofton",
    "major_axis_px": "axis_major_length",
    "minor_axis_px": "axis_minor_length",
    "eccentricity": "eccentricity",
    "solidity": "solidity",
    "mean_DAPI": "intensity_mean",
}


def assert_table_matches_scikit_image(labels, image, tile_px):
    nucleus_table = measure_nuclei(labels, {"DAPI": image}, "DAPI", tile_px=tile_px)
    regions = regionprops(labels, image)
    for column, property_name in REGION_PROPERTY_BY_COLUMN.items():
        expected = [region[property_name] for region in regions]
        np.testing.assert_allclose(nucleus_table[column], expected, atol=1e-5, err_msg=column)
    expected_centroids = np.reshape([region.centroid for region in regions], (-1, 2))
    np.testing.assert_allclose(nucleus_table[["y_px", "x_px"]], expected_centroids)
    border_labels = {*labels[0], *labels[-1], *labels[:, 0], *labels[:, -1]}
    assert nucleus_table["on_border"].tolist() == [region.label in border_labels for region in regions]


@pytest.mark.parametrize("tile_px", [23, 1024])
def test_table_matches_scikit_image_for_simulated_tissue(tissue, tile_px):
    assert_table_matches_scikit_image(tissue.labels, tissue.image, tile_px)


@given(
    arrays(
        np.int32, array_shapes(min_dims=2, max_dims=2, min_side=2, max_side=9), elements=st.integers(0, 3)
    ),
    st.integers(1, 9),
)
def test_table_matches_scikit_image_for_arbitrary_labels(labels, tile_px):
    image = np.arange(labels.size, dtype=float).reshape(labels.shape)
    assert_table_matches_scikit_image(labels, image, tile_px)


def test_micrometer_columns_require_pixel_size():
    labels = np.zeros((9, 9), np.uint32)
    labels[2:4, 3:8] = 10**9
    nucleus_row = measure_nuclei(labels, {"DAPI": labels}, "DAPI", pixel_size_um=0.5).iloc[0]
    assert (nucleus_row.label, nucleus_row.x_um, nucleus_row.y_um, nucleus_row.area_um2) == (
        10**9,
        2.5,
        1.25,
        2.5,
    )
    assert nucleus_row.major_axis_um == nucleus_row.major_axis_px / 2
    assert measure_nuclei(labels, {"DAPI": labels}, "DAPI").filter(like="_um").isna().all(axis=None)
