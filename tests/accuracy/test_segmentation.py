"""The accuracy and the invariances of the built-in networks, on synthetic and annotated images."""

import cv2
import numpy as np
import pytest
from helpers import compute_f1, draw_discs
from scipy import ndimage
from skimage.measure import label

import nuclens
from nuclens import simulate_tissue
from nuclens.masks.annotated_datasets import read_annotated_split
from nuclens.measurement.schema import SHAPE_COLUMNS


def generate_noise(seed=0, shape=(600, 700)):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def zero_left_half(image):
    image[:, : image.shape[1] // 2] = 0
    return image


BACKGROUND_GENERATORS = {
    "zeros": lambda: np.zeros((300, 400), np.uint16),
    "constant": lambda: np.full((300, 400), 1234.5, np.float32),
    "low-amplitude noise": lambda: generate_noise() * 1e-6,
    "high-amplitude noise": lambda: generate_noise(1) * 1e6,
    "camera noise": lambda: (generate_noise(2, (2048, 2048)) * 8 + 400).astype(np.uint16),
    "quantization noise": lambda: (generate_noise(3) * 0.3 + 10.5).astype(np.uint8),
    "uniform noise": lambda: np.random.default_rng(4).integers(256, size=(600, 700), dtype=np.uint8),
    "sparse shot noise": lambda: np.random.default_rng(5).poisson(0.02, (600, 700)).astype(np.uint8),
    "blurred noise": lambda: ndimage.gaussian_filter(generate_noise(6), 1),
    "half padding": lambda: zero_left_half(generate_noise(7) * 10 + 500),
    "half padding, low intensity": lambda: zero_left_half(np.abs(generate_noise(8))),
    "vignetting": lambda: generate_noise(9) + 60 * np.outer(np.hanning(600), np.hanning(700)),
    "all NaN": lambda: np.full((100, 100), np.nan),
}


@pytest.mark.parametrize("background_kind", BACKGROUND_GENERATORS)
def test_background_image_has_no_nuclei(background_kind):
    segmentation = nuclens.segment(BACKGROUND_GENERATORS[background_kind]())
    assert not segmentation.labels.any()
    assert segmentation.nuclei.empty
    assert list(segmentation.nuclei) == [
        "image",
        *SHAPE_COLUMNS[:5],
        "quality",
        *SHAPE_COLUMNS[5:],
        *(f"{statistic}_channel_0" for statistic in ("mean", "median", "total", "saturated")),
        "origin",
    ]


@pytest.mark.parametrize("side_px", [64, 128, 256])
@pytest.mark.parametrize("rotation_count", range(4))
def test_small_zero_padded_image_has_no_nuclei(side_px, rotation_count):
    image = zero_left_half(generate_noise(rotation_count, (side_px, side_px)) * 10 + 100)
    assert not nuclens.segment(np.rot90(image, rotation_count)).labels.any()


def test_zeros_around_masked_nucleus_are_not_cropped_as_padding():
    image, true_labels = draw_discs((140, 150), [(70, 75)], 110)
    assert compute_f1(true_labels, nuclens.segment(image * true_labels).labels, 0.8) == 1


@pytest.mark.parametrize("has_hot_pixels", [False, True])
@pytest.mark.parametrize("diameter_px", [10, 20, 60])
def test_sparse_nuclei_are_detected_in_large_image(diameter_px, has_hot_pixels):
    image, true_labels = draw_discs((2048, 2048), [(200, 300), (1030, 1010), (1900, 400)], diameter_px)
    if has_hot_pixels:
        image[700, 1500] = 65535
        image[200, 300 + diameter_px] = 65535
    labels = nuclens.segment(image).labels
    assert labels.max() == 3
    assert compute_f1(true_labels, labels) == 1


@pytest.mark.parametrize(
    ("gain", "offset", "dtype"),
    [
        (1, 0, np.uint16),
        (200, 5000, np.uint16),
        (0.001, 3, np.float32),
        (200, -1e5, np.float32),
        (0.001, 1e6, float),
    ],
)
@pytest.mark.parametrize("diameter_px", [16, 40])
def test_labels_are_invariant_to_gain_offset_and_dtype(diameter_px, gain, offset, dtype):
    image = simulate_tissue((400, 400), diameter_px=diameter_px, scene="tumour", seed=2).image
    image = (255.0 * image / image.max()).astype(np.uint8)
    expected_labels = nuclens.segment(image).labels
    assert expected_labels.max() > 30
    labels = nuclens.segment((image * float(gain) + offset).astype(dtype)).labels
    assert compute_f1(expected_labels, labels) >= 0.99
    # A rounding error can change a quantized activation, which changes a nucleus outline.
    assert compute_f1(expected_labels, labels, 0.95) >= 0.98


@pytest.mark.parametrize("diameter_px", [8, 12, 17, 30, 60, 110, 200])
def test_diameter_is_estimated_from_8_to_200_px(diameter_px):
    side_px = max(7 * diameter_px, 300)
    tissue = simulate_tissue((side_px, side_px), diameter_px=diameter_px, scene="culture", seed=4)
    segmentation = nuclens.segment(tissue.image)
    assert segmentation.diameter_px.value == pytest.approx(diameter_px, rel=0.25)
    assert compute_f1(tissue.labels, segmentation.labels) > 0.8


def test_explicit_diameter_overrides_estimate():
    image, true_labels = draw_discs((400, 400), [(100, 100), (300, 250)], 12)
    assert compute_f1(true_labels, nuclens.segment(image).labels) == 1
    segmentation = nuclens.segment(image, diameter_px=150)
    assert (segmentation.diameter_px.value, segmentation.diameter_px.source) == (150, "given")
    assert compute_f1(true_labels, segmentation.labels) == 0


def test_large_nuclei_have_smooth_outlines():
    image, true_labels = draw_discs((600, 700), [(150.3, 170.6), (420.8, 480.1)], 140)
    labels = nuclens.segment(image).labels
    assert compute_f1(true_labels, labels, 0.88) == 1

    def measure_roughness(mask):
        (outline,), _ = cv2.findContours(mask.astype(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_NONE)
        radii = np.hypot(*(outline[:, 0, ::-1] - ndimage.center_of_mass(mask)).T)
        return (radii - ndimage.gaussian_filter1d(radii, 10, mode="wrap")).std()

    pixelated_mask = np.kron(true_labels[::8, ::8] == 1, np.ones((8, 8)))
    max_roughness = max(measure_roughness(labels == 1), measure_roughness(labels == 2))
    assert max_roughness < 0.5 < measure_roughness(pixelated_mask)


@pytest.mark.parametrize("diameter_px", [9, 16, 27])
def test_centroid_is_correct_in_last_partial_tile(diameter_px):
    centers = [(100, 100), (500, 300), (975, 751)]
    image, _ = draw_discs((1001, 777), centers, diameter_px)
    segmentation = nuclens.segment(image, pixel_size_um=0.325, tile_px=256)
    np.testing.assert_allclose(segmentation.nuclei[["y_px", "x_px"]], centers, atol=0.5)


@pytest.mark.parametrize(("diameter_px", "tile_px"), [(16, 64), (16, 100), (16, 333), (9, 128), (37, 300)])
def test_tiled_labels_match_untiled_labels(diameter_px, tile_px):
    image = simulate_tissue((500, 620), diameter_px=diameter_px, seed=5).image
    untiled_labels = nuclens.segment(image).labels
    tiled_labels = nuclens.segment(image, tile_px=tile_px).labels
    # After upsampling, a rounding error can change a quantized activation, and thereby an outline.
    assert compute_f1(untiled_labels, tiled_labels, 0.99 if diameter_px > 12 else 0.9) >= 0.998
    assert np.array_equal(np.unique(tiled_labels), np.arange(tiled_labels.max() + 1))


def test_labels_do_not_depend_on_worker_count(tissue):
    serial_labels = nuclens.segment(tissue.image, tile_px=64, workers=1).labels
    parallel_labels = nuclens.segment(tissue.image, tile_px=64, workers=4).labels
    assert np.array_equal(serial_labels, parallel_labels)


@pytest.mark.parametrize("diameter_px", [9, 16, 37])
def test_each_nucleus_is_one_connected_component(diameter_px):
    labels = nuclens.segment(simulate_tissue((400, 400), diameter_px=diameter_px, seed=6).image).labels
    assert label(labels, connectivity=1).max() == labels.max() > 0


def test_bright_artifact_does_not_affect_distant_labels():
    image = simulate_tissue((900, 900), scene="stroma", seed=7).image.astype(np.float32)
    artifact_image = image.copy()
    artifact_image[:150, :200] = artifact_image[:150, :200] * 20 + 5000
    distant_window = np.s_[350:, 350:]
    expected_labels = nuclens.segment(image).labels[distant_window]
    assert compute_f1(expected_labels, nuclens.segment(artifact_image).labels[distant_window], 0.8) > 0.99


def test_nonfinite_pixels_are_treated_as_minimum_intensity():
    image, true_labels = draw_discs((200, 200), [(50, 50), (140, 120)], 20)
    image = image.astype(np.float32)
    image[:, 170:] = np.nan
    image[10, 100] = np.inf
    image[50, 50] = np.nan
    segmentation = nuclens.segment(image)
    assert compute_f1(true_labels, segmentation.labels) == 1
    assert segmentation.nuclei["mean_channel_0"].isna().tolist() == [True, False]


@pytest.mark.parametrize("shape", [(5, 7), (1, 1), (1, 300), (300, 2)])
@pytest.mark.parametrize("diameter_px", [None, 8, 100])
def test_labels_have_input_shape_for_degenerate_images(shape, diameter_px):
    assert nuclens.segment(generate_noise(shape=shape), diameter_px=diameter_px).labels.shape == shape


def test_read_only_big_endian_fortran_array_gives_same_labels(tissue):
    image = np.asfortranarray(tissue.image.astype(">f4"))
    image.setflags(write=False)
    assert np.array_equal(nuclens.segment(image).labels, nuclens.segment(tissue.image).labels)


@pytest.mark.parametrize(
    ("split_path", "min_f1"),
    [
        ("dsb2018/val", 0.87),
        ("kromp/val", 0.9),
        ("bitdepth/val", 0.8),
        ("hnscc/val", 0.86),
        ("polyps/train", 0.69),
    ],
)
def test_f1_on_validation_images_meets_minimum(data, split_path, min_f1):
    annotated_images = read_annotated_split(data / "nuclei" / split_path)
    f1_scores = [
        compute_f1(true_labels, nuclens.segment(image).labels) for _, image, true_labels in annotated_images
    ]
    assert np.mean(f1_scores) >= min_f1


def test_accurate_method_outperforms_default_and_is_invariant_to_tiling():
    tissue = simulate_tissue((400, 460), diameter_px=14, seed=8)
    accurate_labels = nuclens.segment(tissue.image, method="accurate").labels
    default_labels = nuclens.segment(tissue.image).labels
    assert compute_f1(tissue.labels, accurate_labels, 0.7) > compute_f1(tissue.labels, default_labels, 0.7)
    tiled_labels = nuclens.segment(tissue.image, method="accurate", tile_px=200).labels
    assert compute_f1(accurate_labels, tiled_labels, 0.95) > 0.99
