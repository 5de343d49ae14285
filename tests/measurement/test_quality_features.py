import numpy as np
import pandas as pd
import pytest
from helpers import draw_discs
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from scipy import ndimage
from scipy.spatial import ConvexHull
from scipy.spatial.distance import pdist
from skimage.feature import graycomatrix, graycoprops
from skimage.measure import find_contours, regionprops, shannon_entropy

from nuclens import InputError, UsageError
from nuclens.measurement import measure_features
from nuclens.measurement.interior import compute_bounded_distance_transform

LABEL_IMAGES = arrays(np.int32, array_shapes(min_dims=2, max_dims=2, max_side=9), elements=st.integers(0, 3))
SCALE_INVARIANT_COLUMNS = [
    "hull_perimeter_ratio",
    "mean_pairwise_distance",
    "circle_ratio",
    "ellipse_error",
    "erosion_split",
]


def measure_mask(mask):
    return measure_features(mask.astype(np.int32), mask * 1.0).iloc[0]


def draw_overlapping_discs(diameter_px):
    centers = np.array([(1, 1), (1, 1.9)]) * diameter_px
    _, labels = draw_discs((2 * diameter_px, 3 * diameter_px), centers, diameter_px)
    return labels > 0


@given(LABEL_IMAGES)
def test_features_are_finite_for_arbitrary_labels(labels):
    image = np.where(labels == 3, np.nan, np.arange(labels.size).reshape(labels.shape))
    features = measure_features(labels, image, layout=True)
    assert features["label"].tolist() == sorted(set(labels.ravel()) - {0})
    assert np.isfinite(features.to_numpy(float)).all()


@given(LABEL_IMAGES)
def test_bounded_distance_transform_matches_scipy(labels):
    mask = labels > 0
    mask[0, 0] = False
    np.testing.assert_allclose(
        compute_bounded_distance_transform(mask, 99), ndimage.distance_transform_edt(mask), rtol=1e-6
    )


def test_disc_features_match_analytic_values():
    disc_features = measure_mask(draw_discs((120, 120), [(60, 60)], 100)[1])
    assert disc_features.mean_pairwise_distance == pytest.approx(2 / np.pi, rel=0.04)
    assert min(disc_features.circle_ratio, disc_features.hull_perimeter_ratio) > 0.87
    assert max(disc_features.ellipse_error, disc_features.polar_spread) < 0.08
    assert (
        disc_features.corners,
        disc_features.fourier_harmonics,
        disc_features.erosion_split,
        disc_features.contact,
    ) == (0, 1, 0, 0)
    assert disc_features.box_dimension == pytest.approx(np.log2(28 / 4) / 2, abs=0.1)
    assert (disc_features.band_ratio, disc_features.edge_contrast) == (0, 1)


def test_square_features_match_analytic_values():
    square_features = measure_mask(np.pad(np.ones((31, 31)), 5))
    assert square_features.corners == 4
    assert square_features.circle_ratio == pytest.approx(np.pi / 4, rel=0.05)


def test_shape_features_detect_merged_discs():
    features = measure_mask(draw_overlapping_discs(30))
    assert features.erosion_split == pytest.approx(0.5, abs=0.06)
    assert features.corners == 2
    assert features.fourier_harmonics >= 3
    assert features.ellipse_error > 0.15


def test_contour_features_match_scikit_image_contour():
    mask = draw_overlapping_discs(60)
    (contour,) = find_contours(mask, 0.5)
    arc_lengths = np.cumsum([0, *np.hypot(*np.diff(contour, axis=0).T)])
    sample_positions = np.linspace(0, arc_lengths[-1], 64, endpoint=False)
    points = np.transpose(
        [np.interp(sample_positions, arc_lengths, coordinates) for coordinates in contour.T]
    )
    perimeter = np.hypot(*(points - np.roll(points, 1, axis=0)).T).sum()
    features = measure_mask(mask)
    assert features.hull_perimeter_ratio == pytest.approx(ConvexHull(points).area / perimeter, rel=0.02)
    assert features.mean_pairwise_distance == pytest.approx(
        pdist(points).mean() / features.diameter_px, rel=0.03
    )


def test_shape_features_are_scale_invariant():
    small_features = measure_mask(draw_overlapping_discs(25))[SCALE_INVARIANT_COLUMNS]
    large_features = measure_mask(draw_overlapping_discs(150))[SCALE_INVARIANT_COLUMNS]
    np.testing.assert_allclose(small_features.astype(float), large_features.astype(float), atol=0.08)


def test_texture_features_match_scikit_image(tissue):
    features = measure_features(tissue.labels, tissue.image).set_index("label")
    for region in regionprops(tissue.labels, tissue.image)[:40]:
        nucleus_features = features.loc[region.label]
        intensities = region.image_intensity[region.image].astype(int)
        gray_levels = np.full(region.image.shape, 16, np.uint8)
        gray_levels[region.image] = np.minimum(
            16 * (intensities - intensities.min()) // np.ptp(intensities), 15
        )
        offset_px = max(round(region.equivalent_diameter_area / 16), 1)
        glcm_by_angle = graycomatrix(gray_levels, [offset_px], [0, np.pi / 2], 17, symmetric=True)
        glcm = glcm_by_angle[:16, :16].sum(axis=3, keepdims=True)
        assert nucleus_features.intensity_mean == pytest.approx(region.intensity_mean)
        assert nucleus_features.intensity_range == pytest.approx(np.ptp(intensities))
        assert nucleus_features.entropy == pytest.approx(shannon_entropy(gray_levels[region.image]))
        for property_name in ("contrast", "homogeneity", "energy", "correlation"):
            assert nucleus_features[f"glcm_{property_name}"] == pytest.approx(
                graycoprops(glcm, property_name).item()
            )


@pytest.mark.parametrize("scale", [1, 4])
def test_features_are_invariant_to_tiling_gain_and_offset(tissue, scale):
    labels = tissue.labels.repeat(scale, axis=0).repeat(scale, axis=1)
    image = tissue.image.repeat(scale, axis=0).repeat(scale, axis=1)
    absolute_columns = ["intensity_mean", "intensity_range"]
    expected = measure_features(labels, image).drop(columns=absolute_columns)
    actual = measure_features(labels, image * 0.001 + 7, tile_px=77, workers=2).drop(columns=absolute_columns)
    pd.testing.assert_frame_equal(expected, actual, atol=1e-6)


def test_contact_and_graph_features_of_collinear_squares():
    labels = np.zeros((30, 50), np.int32)
    labels[10:20, 10:20] = 1
    labels[10:20, 20:30] = 2
    labels[10:20, 35:45] = 3
    features = measure_features(labels, labels * 1.0, layout=True)
    assert features["contact"].tolist() == [0.25, 0.25, 0]
    assert features["neighbours"].tolist() == [1, 2, 1]
    assert features["betweenness"].tolist() == [0, 1, 0]
    np.testing.assert_allclose(features["neighbour_distance"] * features["diameter_px"], [10, 12.5, 15])


@pytest.mark.parametrize(
    ("label_value", "expected_message"),
    [(True, "boolean mask"), (1.5, "dtype float64"), (-1, "negative label"), (2**32 + 1, "Renumber")],
)
def test_measure_features_rejects_labels_not_representable_as_uint32(label_value, expected_message):
    image, labels = draw_discs((60, 60), [(45, 45)], 16)
    with pytest.raises(InputError, match=expected_message):
        measure_features((labels > 0) * label_value, image, tile_px=20)


def test_measure_features_rejects_invalid_images():
    image, labels = draw_discs((60, 60), [(45, 45)], 16)
    for invalid_image in (image[1:], image * 1j, image.tolist(), np.ma.masked_less(image, 200)):
        with pytest.raises(InputError):
            measure_features(labels, invalid_image)


@pytest.mark.parametrize("options", [{"tile_px": 0}, {"tile_px": 2.5}, {"workers": 0}])
def test_measure_features_rejects_invalid_options(options):
    with pytest.raises(UsageError, match="must be an integer of at least 1"):
        measure_features(np.ones((9, 9), int), np.ones((9, 9)), **options)


def test_numpy_scalars_and_byte_order_do_not_change_features():
    image, labels = draw_discs((300, 300), [(45, 45), (280, 280)], 16)
    pd.testing.assert_frame_equal(
        measure_features(
            labels.astype(">i8"), image.astype(">u2"), tile_px=np.uint8(200), workers=np.int8(1)
        ),
        measure_features(labels, image, tile_px=200),
    )
