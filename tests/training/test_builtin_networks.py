import pytest
from helpers import compute_f1, draw_discs, save_tiff

import nuclens
from nuclens.segmentation.network.runtime import WEIGHTS_DIRECTORY
from nuclens.training.datasets import DATASET_WEIGHTS


def test_rebuild_networks_requires_only_train_splits(torch, tmp_path):
    from nuclens.training.builtin_networks import rebuild_networks

    image, labels = draw_discs((160, 160), [(40, 40), (100, 60), (70, 120)], 18)
    for dataset_name in DATASET_WEIGHTS:
        save_tiff(tmp_path / dataset_name / "train" / "images" / "a.tif", image)
        save_tiff(tmp_path / dataset_name / "train" / "labels" / "a.tif", labels)
    rebuild_networks(tmp_path, tmp_path / "out", only=["outlines"], length=0.002)
    rebuild_networks(tmp_path, tmp_path / "out", only=["large", "sizes"], length=0.0001, batch_size=2)
    assert compute_f1(labels, nuclens.segment(image, model=tmp_path / "out" / "outlines.onnx").labels) > 0.8
    with pytest.raises(nuclens.UsageError, match="not an outline network"):
        nuclens.segment(image, model=tmp_path / "out" / "sizes.onnx")


def test_rebuild_networks_continues_from_initial_models(torch, tissue, tmp_path):
    from nuclens.training.builtin_networks import rebuild_networks

    for dataset_name in DATASET_WEIGHTS:
        save_tiff(tmp_path / dataset_name / "train" / "images" / "a.tif", tissue.image)
        save_tiff(tmp_path / dataset_name / "train" / "labels" / "a.tif", tissue.labels)
    rebuild_networks(tmp_path, tmp_path / "out", only=["large"], initial=WEIGHTS_DIRECTORY, length=4e-5)
    model_path = tmp_path / "out" / "large.onnx"
    assert model_path.read_bytes() != (WEIGHTS_DIRECTORY / "large.onnx").read_bytes()
    labels = nuclens.segment(tissue.image, method="accurate", model=model_path).labels
    assert compute_f1(nuclens.segment(tissue.image, method="accurate").labels, labels) > 0.95


def test_builtin_networks_total_less_than_6_mb():
    assert 0 < sum(path.stat().st_size for path in WEIGHTS_DIRECTORY.glob("*.onnx")) < 6_000_000
