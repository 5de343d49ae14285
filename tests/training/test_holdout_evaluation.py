import numpy as np
import pytest
from helpers import compute_f1, draw_discs

import nuclens
from nuclens import simulate_tissue
from nuclens.core.windows import get_full_window
from nuclens.segmentation.network.segmenter import NetworkSegmenter
from nuclens.training.annotations import AnnotatedCrop
from nuclens.training.holdout_evaluation import compare_models, split_holdout

CENTERS = [(20 + 32 * row, 20 + 32 * column) for row in range(6) for column in range(8)]
SHAPE = (200, 264)


def build_crop(pixels, labels, image_id="a", top_px=0):
    return AnnotatedCrop(
        name="crop",
        image_id=image_id,
        origin=(top_px, 0),
        pixels=pixels,
        window=get_full_window(labels.shape),
        labels=labels,
        annotated_mask=np.ones(labels.shape, bool),
        diameter_px=17,
        extent_description="",
    )


def build_disjoint_crops(image_ids):
    pixels, labels = draw_discs(SHAPE, CENTERS[:20], 17)
    return [build_crop(pixels, labels, image_id, 500 * index) for index, image_id in enumerate(image_ids)]


def test_split_holdout_prefers_entire_images():
    training_crops, holdout_crops = split_holdout(build_disjoint_crops("aabbccdd"))
    assert len(holdout_crops) == 2
    assert not {crop.image_id for crop in training_crops} & {crop.image_id for crop in holdout_crops}


def test_split_holdout_selects_entire_crops_of_single_image():
    training_crops, holdout_crops = split_holdout(build_disjoint_crops("aaaaa"))
    assert (len(training_crops), len(holdout_crops)) == (4, 1)


def test_holdout_strip_does_not_split_nuclei():
    tissue = simulate_tissue(SHAPE, seed=1)
    (training_crop,), (holdout_crop,) = split_holdout([build_crop(tissue.image, tissue.labels)])
    assert not (training_crop.annotated_mask & holdout_crop.annotated_mask).any()
    assert training_crop.nucleus_count + holdout_crop.nucleus_count == len(np.unique(tissue.labels)) - 1


def test_confidence_interval_is_nan_for_small_holdout_set():
    rows, columns = np.indices(SHAPE)
    crop = build_crop(*draw_discs(SHAPE, CENTERS[:4], 17))
    crop = crop.remove_annotations(rows > 35).remove_annotations(columns > 130)
    f1_change, _ = compare_models([crop], NetworkSegmenter(), NetworkSegmenter())
    assert f1_change.after == 1
    assert np.isnan(f1_change.low)


def test_compare_models_f1_matches_benchmark_f1():
    tissue = simulate_tissue((200, 200))
    crop = build_crop(tissue.image, tissue.labels)
    f1_change, _ = compare_models([crop], NetworkSegmenter(), NetworkSegmenter())
    expected_f1 = compute_f1(tissue.labels, nuclens.segment(tissue.image, diameter_px=17).labels)
    assert f1_change.before == pytest.approx(expected_f1, abs=0.005)
    assert (f1_change.after, f1_change.low, f1_change.high) == (f1_change.before, 0, 0)
