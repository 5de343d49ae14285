"""The accuracy of the default network under the variation of real images. No `test` split is used."""

import cv2
import numpy as np
import pytest
import tifffile
from helpers import compute_f1, draw_discs
from scipy import ndimage

import nuclens
from nuclens import score_labels, simulate_tissue
from nuclens.core.label_operations import measure_typical_diameter
from nuclens.masks.annotated_datasets import read_annotated_split


def segment_labels(image, **options):
    return nuclens.segment(image, **options).labels


def find_matched_ids(true_labels, image):
    return set(score_labels(true_labels, segment_labels(image)).matched_true_ids.tolist())


def simulate_parts(small_diameter_px, large_diameter_px, large_width_px):
    """Return lymphoid tissue of 192 px width and a tumor of `large_width_px`, with the same height."""
    return (
        simulate_tissue((640, 192), diameter_px=small_diameter_px, scene="lymphoid", seed=2),
        simulate_tissue((640, large_width_px), diameter_px=large_diameter_px, scene="tumour", seed=1),
    )


@pytest.fixture(scope="module")
def real_fields(data):
    """The images, as float32, and the labels of the `hnscc` validation split."""
    annotated_images = read_annotated_split(data / "nuclei" / "hnscc" / "val")
    return [(image.astype(np.float32), labels) for _, image, labels in annotated_images]


@pytest.mark.parametrize(
    ("small_diameter_px", "large_diameter_px", "large_width_px"),
    [(14, 30, 576), (14, 56, 1536), (18, 65, 384), (30, 120, 1536), (13, 52, 768)],
)
def test_adjacent_populations_are_segmented_as_accurately_as_alone(
    small_diameter_px, large_diameter_px, large_width_px
):
    parts = simulate_parts(small_diameter_px, large_diameter_px, large_width_px)
    labels = segment_labels(np.hstack([part.image for part in parts]))
    for part, part_labels in zip(parts, np.hsplit(labels, [192]), strict=True):
        separate_f1 = compute_f1(part.labels, segment_labels(part.image))
        assert compute_f1(part.labels, np.ascontiguousarray(part_labels)) > 0.9 * separate_f1


@pytest.mark.parametrize(("large_spacing_px", "small_spacing_px"), [(90, 45), (270, 22.5)])
def test_interleaved_nuclei_with_diameter_ratio_of_4_are_all_found(large_spacing_px, small_spacing_px):
    def create_grid(spacing_px):
        coordinates = np.arange(45, 500, spacing_px)
        return np.array([(row, column) for row in coordinates for column in coordinates])

    large_centers = create_grid(large_spacing_px)
    small_centers = create_grid(small_spacing_px)
    small_centers = small_centers[np.linalg.norm(small_centers[:, None] - large_centers, axis=2).min(1) > 40]
    large_image, large_labels = draw_discs((540, 540), large_centers, 56)
    small_image, small_labels = draw_discs((540, 540), small_centers, 14, noise=0)
    true_labels = np.where(small_labels, small_labels + large_labels.max(), large_labels)
    assert compute_f1(true_labels, segment_labels(large_image + small_image), 0.6) >= 0.99


@pytest.mark.parametrize("large_width_px", [192, 1536])
def test_mixed_sizes_are_invariant_to_tiling(large_width_px):
    image = np.hstack([part.image for part in simulate_parts(15, 55, large_width_px)])
    tiled_labels = segment_labels(image, tile_px=256)
    assert compute_f1(segment_labels(image), tiled_labels, 0.9) >= 0.995
    assert np.array_equal(np.unique(tiled_labels), np.arange(tiled_labels.max() + 1))


def test_count_of_heterogeneous_image_is_invariant_to_rotation():
    tumor, lymphoid = (
        np.tile(simulate_tissue((512, 512), diameter_px=diameter_px, scene=scene, seed=seed).image, (2, 2))
        for diameter_px, scene, seed in [(30, "tumour", 1), (14, "lymphoid", 2)]
    )
    image = np.block([[tumor, tumor], [lymphoid, tumor]])
    counts = [int(segment_labels(np.rot90(image, turn_count)).max()) for turn_count in range(4)]
    assert max(counts) < 1.03 * min(counts)
    assert counts[0] == pytest.approx(
        3 * int(segment_labels(tumor).max()) + int(segment_labels(lymphoid).max()), rel=0.1
    )


def test_small_part_of_slide_has_its_own_scale_and_contrast():
    lymphoid = simulate_tissue((640, 640), diameter_px=14, scene="lymphoid", seed=2)
    tumor = simulate_tissue((640, 640), diameter_px=36, scene="tumour", seed=1)
    slide = np.tile(tumor.image, (8, 8))
    window = np.s_[1280:1920, 3200:3840]
    slide[window] = lymphoid.image / 2 + 0.5 * lymphoid.image.min()
    part_f1 = compute_f1(lymphoid.labels, np.ascontiguousarray(segment_labels(slide)[window]))
    assert part_f1 > 0.9 * compute_f1(lymphoid.labels, segment_labels(lymphoid.image))


def test_small_nuclei_among_large_ones_have_normal_quality():
    lymphoid, tumor = simulate_parts(14, 40, 768)
    nuclei = nuclens.segment(np.hstack([lymphoid.image, tumor.image])).nuclei
    separate_quality = nuclens.segment(lymphoid.image).nuclei["quality"].median()
    assert nuclei.query("x_px < 192")["quality"].median() > separate_quality - 0.1


def test_diameter_of_embryo_nuclei_is_within_factor_of_2(data):
    diameter_ratios = [
        nuclens.segment(image).diameter_px.value / measure_typical_diameter(labels)
        for _, image, labels in read_annotated_split(data / "unseen" / "blastoderm")
    ]
    assert np.abs(np.log2(diameter_ratios)).max() < 1


@pytest.mark.parametrize("name", ["liver_20x_1", "liver_20x_2", "liver_63x_oil_1", "muscle_20x_1"])
def test_autofluorescent_cytoplasm_changes_neither_diameter_nor_count(data, name):
    image, labels = (
        tifffile.imread(data / "nuclei" / "bitdepth" / "train" / kind / f"{name}.tif")
        for kind in ("images", "labels")
    )
    result = nuclens.segment(image)
    assert abs(np.log2(result.diameter_px.value / measure_typical_diameter(labels))) < 1
    assert len(result.nuclei) <= 1.5 * len(np.unique(labels))


def test_nuclei_remain_detected_beside_ten_times_brighter_ones(real_fields):
    for image, labels in real_fields:
        bright_ids = np.unique(labels)[1::8]
        expected_ids = find_matched_ids(labels, image) - set(bright_ids.tolist())
        modified_image = image + ndimage.gaussian_filter(np.isin(labels, bright_ids) * image * 9, 1)
        assert len(expected_ids & find_matched_ids(labels, modified_image)) >= 0.9 * len(expected_ids)


def test_bright_nucleus_keeps_its_area_among_dim_ones():
    centers = [(row, column) for row in range(30, 300, 30) for column in range(30, 300, 30)]
    image, labels = draw_discs((300, 300), centers, 17)
    image = image.astype(np.float32) - np.median(image)
    bright_image, _ = draw_discs((300, 300), [(150, 150)], 17, noise=0)
    areas = []
    for gain in (0, 9):
        predicted_labels = segment_labels(image + gain * (bright_image - float(bright_image.min())))
        assert compute_f1(labels, predicted_labels) == 1
        areas.append(np.count_nonzero(predicted_labels == predicted_labels[150, 150]))
    assert areas[1] == pytest.approx(areas[0], rel=0.1)


@pytest.mark.parametrize(("mean_count", "min_f1"), [(3, 0.6), (1, 0.45)])
def test_low_count_image_is_segmented_as_accurately_as_after_filtering(real_fields, mean_count, min_f1):
    scores = []
    for image, labels in real_fields:
        binned_image = cv2.resize(image, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
        binned_labels = np.ascontiguousarray(labels[::2, ::2])
        rates = mean_count * binned_image / np.median(binned_image[binned_labels > 0])
        counts = np.random.default_rng(0).poisson(rates).astype(np.float32)
        variants = (counts, ndimage.gaussian_filter(counts, 1))
        scores.append([compute_f1(binned_labels, segment_labels(variant)) for variant in variants])
    raw_f1, filtered_f1 = np.mean(scores, 0)
    assert raw_f1 >= max(filtered_f1 - 0.03, min_f1)


@pytest.mark.parametrize("background", [0, 10])
def test_nuclei_on_tile_gaps_remain_whole(real_fields, background):
    expected_count = 0
    retained_count = 0
    for image, labels in real_fields:
        is_gap_line = np.arange(len(image)) % 128 >= 126
        gap_mask = is_gap_line[:, None] | is_gap_line
        expected_ids = find_matched_ids(labels, image) & set(labels[gap_mask].tolist())
        expected_count += len(expected_ids)
        retained_count += len(expected_ids & find_matched_ids(labels, (image + background) * ~gap_mask))
    assert retained_count >= 0.9 * expected_count > 0


@pytest.mark.parametrize("method", ["network", "accurate"])
@pytest.mark.parametrize("no_data_value", [np.finfo(np.float32).min, -9999])
def test_hot_pixels_and_no_data_band_do_not_change_nuclei(method, no_data_value):
    image = simulate_tissue((400, 400), diameter_px=24, scene="tumour", seed=1).image.astype(np.float32)
    expected_labels = segment_labels(image, method=method)
    hot_image = np.where(np.random.default_rng(0).random(image.shape) < 0.01, np.float32(65535), image)
    assert compute_f1(expected_labels, segment_labels(hot_image, method=method)) > 0.95
    padded_image = np.pad(image, [(50, 0), (0, 0)], constant_values=no_data_value)
    assert compute_f1(expected_labels, segment_labels(padded_image, method=method)[50:]) > 0.9


@pytest.mark.parametrize(("gap_px", "is_on_border"), [(-10, True), (4, False), (7, False)])
@pytest.mark.parametrize("turn_count", range(4))
def test_large_nucleus_near_border_is_flagged_only_if_truncated(gap_px, is_on_border, turn_count):
    image, _ = draw_discs((260, 300), [(80 + gap_px, 150)], 160)
    assert nuclens.segment(np.rot90(image, turn_count)).nuclei["on_border"].tolist() == [is_on_border]


def test_masked_nucleus_that_fills_its_crop_is_interior(data):
    image = tifffile.imread(data / "files" / "fish" / "partseg" / "one_nucleus.tiff")[3]
    assert nuclens.segment(image).nuclei["on_border"].tolist() == [False]


@pytest.mark.parametrize(
    ("dataset_name", "min_f1"), [("mibi", 0.72), ("deepliif", 0.63), ("blastoderm", 0.7)]
)
def test_f1_on_unseen_images_meets_minimum(data, dataset_name, min_f1):
    annotated_images = read_annotated_split(data / "unseen" / dataset_name)
    assert (
        np.mean([compute_f1(labels, segment_labels(image)) for _, image, labels in annotated_images])
        >= min_f1
    )
