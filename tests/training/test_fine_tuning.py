import numpy as np
import pandas as pd
import pytest
from helpers import compute_f1, draw_discs, save_tiff

import nuclens
from nuclens import UsageError, simulate_tissue
from nuclens.api.inputs import open_pipeline
from nuclens.measurement.schema import HASH_COLUMN
from nuclens.runs.grade_store import add_grade
from nuclens.segmentation.network.segmenter import NetworkSegmenter
from nuclens.training.annotations import read_graded_crops

CENTERS = [(20 + 32 * row, 20 + 32 * column) for row in range(6) for column in range(8)]
SHAPE = (200, 264)


def draw_field_with_dilated_labels(seed):
    """Return an image of discs with a diameter of 15 px, and labels with a diameter of 22 px."""
    centers = np.add(CENTERS, np.random.default_rng(seed).uniform(-3, 3, (len(CENTERS), 2)))
    image, _ = draw_discs(SHAPE, centers, 15, seed=seed)
    _, labels = draw_discs(SHAPE, centers, 22)
    return image, labels.astype(np.uint16)


def test_train_learns_dilated_outlines_and_reports_improvement(torch, cli, tmp_path):
    for seed in range(5):
        image, labels = draw_field_with_dilated_labels(seed)
        save_tiff(tmp_path / "images" / f"{seed}.tif", image)
        labels[:, 196:] = 0  # Simulate an incomplete annotation: columns from 196 are unlabeled.
        save_tiff(tmp_path / "labels" / f"{seed}_mask.tif", labels)
    model_path = tmp_path / "model.onnx"
    arguments = ["train", "--images", tmp_path / "images", "--labels", tmp_path / "labels", "-o", model_path]
    exit_status, stdout, _ = cli(*arguments, "--steps", 80, "--workers", 1)
    assert (exit_status, stdout.count("held out"), stdout.count("learnt")) == (0, 1, 4)
    assert "has improved" in stdout
    image, labels = draw_field_with_dilated_labels(9)
    assert compute_f1(labels, nuclens.segment(image).labels, 0.7) < 0.1
    assert compute_f1(labels, nuclens.segment(image, model=model_path).labels, 0.7) > 0.95
    with pytest.raises(UsageError, match="--method network"):
        nuclens.segment(image, method="accurate", model=model_path)
    model_bytes = model_path.read_bytes()
    assert cli(*arguments)[0] == 2
    assert model_path.read_bytes() == model_bytes


def test_train_is_reproducible_and_reports_no_improvement(torch, cli, tmp_path):
    image, _ = draw_field_with_dilated_labels(0)
    save_tiff(tmp_path / "images" / "a.tif", image)
    save_tiff(tmp_path / "labels" / "a.tif", nuclens.segment(image).labels)
    arguments = ["train", "--images", tmp_path / "images", "--labels", tmp_path / "labels", "--workers", 1]
    for name in ("a.onnx", "b.onnx"):
        exit_status, stdout, _ = cli(*arguments, "--steps", 3, "-o", tmp_path / name)
        assert exit_status == 0
        assert "Nothing was gained" in stdout
        assert "a (right strip)" in stdout
    assert (tmp_path / "a.onnx").read_bytes() == (tmp_path / "b.onnx").read_bytes()


@pytest.mark.parametrize("mask_name", ["a_gt.tif", "a_mask.tif", "Mask of a.tif"])
def test_mask_in_image_directory_is_not_read_as_image(torch, tmp_path, monkeypatch, mask_name):
    tissue = simulate_tissue((128, 128), seed=1)
    training_crops = []

    def record_crops(segmenter, crops, **_):
        training_crops.extend(crops)
        return segmenter.outline_network.weights, 0

    monkeypatch.setattr("nuclens.training.fine_tuning.fine_tune_network", record_crops)
    save_tiff(tmp_path / "a.tif", tissue.image)
    save_tiff(tmp_path / mask_name, tissue.labels.astype(np.uint16))
    nuclens.train(tmp_path / "model.onnx", images=tmp_path, labels=tmp_path)
    assert np.array_equal(training_crops[0].pixels, tissue.image)
    benchmark_f1 = nuclens.benchmark(tmp_path, images=tmp_path, methods=["network"]).summary["f1"][0]
    assert benchmark_f1 == pytest.approx(compute_f1(tissue.labels, nuclens.segment(tissue.image).labels))


def test_train_uses_nuclei_graded_good(torch, tmp_path):
    image, labels = draw_field_with_dilated_labels(0)
    save_tiff(tmp_path / "images" / "a.tif", image)
    save_tiff(tmp_path / "masks" / "a.tif", labels)
    run = nuclens.measure(tmp_path / "images", tmp_path / "masks", tmp_path / "run")
    with pytest.raises(UsageError, match="Only 0 nuclei"):
        nuclens.train(tmp_path / "model.onnx", run=run)
    for label, outline_hash in pd.DataFrame(run.read_image_nuclei(run.images[0]))[
        ["label", HASH_COLUMN]
    ].itertuples(index=False):
        add_grade(run.folder.grades, "one", "a", outline_hash, "good" if label % 6 else "reject")
    with open_pipeline(run) as pipeline:
        crops = list(read_graded_crops(pipeline, NetworkSegmenter(), None))
    assert sum(crop.labels.max() for crop in crops) == 40
    training_result = nuclens.train(tmp_path / "model.onnx", run=run, steps=80, workers=1)
    assert training_result.mean_f1.after > training_result.mean_f1.before + 0.3


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({}, "--labels"),
        ({"labels": "x"}, "--images"),
        ({"minutes": 0}, "--minutes"),
        ({"steps": 0}, "--steps"),
    ],
)
def test_train_rejects_invalid_arguments_without_writing(torch, tmp_path, options, expected_message):
    with pytest.raises(UsageError, match=expected_message):
        nuclens.train(tmp_path / "model.onnx", **options)
    assert not list(tmp_path.iterdir())


def test_train_error_names_missing_extra(monkeypatch, tmp_path):
    monkeypatch.setattr("nuclens.api.training.find_spec", lambda name: None)
    with pytest.raises(UsageError, match="the 'train' extra"):
        nuclens.train(tmp_path / "model.onnx")
