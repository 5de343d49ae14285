"""The worker process of external methods and its client, tested with a mock package."""

import ast
import gc
from pathlib import Path

import numpy as np
import pytest
from helpers import draw_discs, save_tiff
from mock_distributions import install_distribution

import nuclens
from nuclens.quality.fusion import FusionSegmenter
from nuclens.segmentation.external import worker, worker_client
from nuclens.segmentation.external.segmenter import ExternalSegmenter
from nuclens.segmentation.external.worker_client import EXTERNAL_METHODS, ExternalProcess
from nuclens.segmentation.network.runtime import load_network

MOCK_IDENTITY = {"method": "instanseg", "version": "1.2", "model": "pretrained"}
# The row count of an image selects the behavior of the mock.
VALID_ROW_COUNT = 60
EXCEPTION_ROW_COUNT = 50
CRASH_ROW_COUNT = 40
HANG_ROW_COUNT = 30


@pytest.fixture
def load_log_path(tmp_path, monkeypatch):
    """Install a mock InstanSeg package, and return the path of the file that logs each model load."""
    source = (
        "import os, time\n"
        "class InstanSeg:\n"
        "    def __init__(self, model, verbosity):\n"
        "        print('unrelated output')\n"
        "        with open(__file__ + '.loads', 'a') as log: log.write('load ')\n"
        "        if os.path.exists(__file__ + '.hang'): time.sleep(600)\n"
        "    def eval_small_image(self, image, pixel_size_um, **options):\n"
        f"        if image.shape[1] == {EXCEPTION_ROW_COUNT}: raise MemoryError('too large')\n"
        f"        if image.shape[1] == {CRASH_ROW_COUNT}: os._exit(9)\n"
        f"        if image.shape[1] == {HANG_ROW_COUNT}: time.sleep(600)\n"
        "        return image > 700\n"
    )
    install_distribution(tmp_path, "instanseg", source)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    return tmp_path / "instanseg.py.loads"


@pytest.fixture
def client(load_log_path):
    client = ExternalProcess("instanseg", None, None)
    yield client
    client.close()


def segment_batch(directory, row_counts, method):
    """Segment one single-nucleus image per item of `row_counts` (a.tif, b.tif, ...), and return the run."""
    for index, row_count in enumerate(row_counts):
        image, _ = draw_discs((row_count, 60), [(20, 20)], 16)
        save_tiff(directory / "images" / f"{chr(ord('a') + index)}.tif", image)
    return nuclens.segment(directory / "images", directory / "run", method=method, workers=1)


def test_model_loads_once_and_each_failure_affects_one_image(load_log_path, tmp_path):
    row_counts = [VALID_ROW_COUNT, EXCEPTION_ROW_COUNT, VALID_ROW_COUNT, CRASH_ROW_COUNT]
    run = segment_batch(tmp_path, row_counts, "instanseg")
    assert [(image.id, image.nucleus_count) for image in run.images] == [("a", 1), ("c", 1)]
    assert "b: instanseg failed (too large)" in run.failures["b"]
    assert "ended with status 9" in run.failures["d"]
    assert load_log_path.read_text() == "load "
    assert run.record["segmenter"] == MOCK_IDENTITY | {"sizes": load_network("sizes").digest}


@pytest.mark.parametrize(
    ("row_count", "expected_message"),
    [(CRASH_ROW_COUNT, "ended with status 9"), (HANG_ROW_COUNT, "no reply within 3 s")],
    ids=["crash", "hang"],
)
def test_worker_restarts_and_only_current_image_fails(row_count, expected_message, load_log_path, tmp_path):
    run = segment_batch(tmp_path, [VALID_ROW_COUNT, row_count, VALID_ROW_COUNT], "instanseg:timeout=3")
    assert [(image.id, image.nucleus_count) for image in run.images] == [("a", 1), ("c", 1)]
    assert expected_message in run.failures["b"]
    assert load_log_path.read_text() == "load load "
    assert run.record["segmenter"] == MOCK_IDENTITY | {"sizes": load_network("sizes").digest}


def test_garbage_collection_terminates_worker(load_log_path):
    segmenter = ExternalSegmenter(ExternalProcess("instanseg", None, None), MOCK_IDENTITY)
    process = segmenter.function._process
    directory = segmenter.function._directory
    del segmenter
    gc.collect()
    assert not process.is_running()
    assert not directory.exists()


@pytest.mark.parametrize("is_fusion_member", [False, True])
def test_close_terminates_worker(client, is_fusion_member):
    segmenter = ExternalSegmenter(client, client.identity)
    if is_fusion_member:
        segmenter = FusionSegmenter([segmenter], 1)
    for _ in range(2):
        segmenter.close()
        assert not client._process.is_running()
        assert not client._directory.exists()


def test_closed_client_does_not_restart_worker(client, load_log_path):
    client.close()
    with pytest.raises(nuclens.InputError, match="was closed"):
        client(np.zeros((9, 9)), None, None)
    assert load_log_path.read_text() == "load "


def test_worker_exit_between_images_causes_no_failure(client):
    client._process.close()
    assert client(np.full((9, 9), 800), None, None).all()


def test_interrupted_client_does_not_return_previous_labels(client, monkeypatch):
    def raise_interrupt(timeout_s):
        raise KeyboardInterrupt

    monkeypatch.setattr(client._process, "receive_reply", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        client(np.full((9, 9), 800), None, None)
    assert not client(np.full((9, 9), 5), None, None).any()


def test_restarted_worker_is_rejected_if_version_changed(client, tmp_path):
    client._process.close()
    (tmp_path / "instanseg-1.2.dist-info" / "METADATA").write_text("Name: instanseg\nVersion: 1.3\n")
    for _ in range(2):
        with pytest.raises(nuclens.InputError, match="changed during the run"):
            client(np.zeros((9, 9)), None, None)


def test_model_load_times_out(load_log_path, monkeypatch):
    load_log_path.with_suffix(".hang").touch()
    monkeypatch.setattr(worker_client, "_LOAD_TIMEOUT_S", 0.5)
    with pytest.raises(nuclens.UsageError, match=r"could not load its model \(no reply within 0.5 s"):
        ExternalProcess("instanseg", None, None)


def test_package_version_is_detected_without_top_level_txt(load_log_path, tmp_path):
    (tmp_path / "instanseg-1.2.dist-info" / "top_level.txt").unlink()
    (tmp_path / "instanseg-1.2.dist-info" / "RECORD").write_text("instanseg.py,,\n")
    assert ExternalProcess("instanseg", None, None).identity["version"] == "1.2"


def test_worker_has_loader_for_each_external_method():
    assert worker.MODEL_LOADERS.keys() == EXTERNAL_METHODS.keys()


def test_worker_uses_only_syntax_and_imports_of_python_3_9():
    tree = ast.parse(Path(worker.__file__).read_text(encoding="utf-8"), feature_version=(3, 9))
    imports = {
        f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
        for node in ast.walk(tree)
        if isinstance(node, ast.Import | ast.ImportFrom)
        for alias in node.names
    }
    # Add an import to this set only if it is available in Python 3.9.
    assert imports == {
        *["__future__.annotations", "collections.abc.Callable", "importlib.import_module", "json", "numpy"],
        *["importlib.metadata.distributions", "os", "pathlib.Path", "sys", "typing.Any"],
    }
