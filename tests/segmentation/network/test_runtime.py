import hashlib
import subprocess
import sys
from contextlib import closing
from unittest.mock import Mock

import numpy as np
import onnxruntime
import pytest

import nuclens
from nuclens.segmentation.network import runtime
from nuclens.segmentation.network.model_format import FORMAT_KEY
from nuclens.segmentation.network.segmenter import NetworkSegmenter
from nuclens.segmentation.tiling import segment_array

CUDA_PROVIDER = "CUDAExecutionProvider"
CPU_PROVIDER = "CPUExecutionProvider"

MEMORY_SCRIPT = """
import ctypes
import sys
from pathlib import Path
from nuclens import simulate_tissue
from nuclens.segmentation.network.segmenter import NetworkSegmenter
import numpy as np

def measure_resident_pages():
    ctypes.CDLL(None).malloc_trim(0)
    return int(Path("/proc/self/statm").read_text().split()[1])

def segment_image(segmenter, image):
    plan = segmenter.create_plan(image, diameter_px=16)
    plan.segment_window(np.s_[0 : image.shape[0], 0 : image.shape[1]])
    return plan

small_image = simulate_tissue((128, 128), seed=1).image
# Another thread count selects another session, so this warm-up leaves the measured arena unused.
segment_image(NetworkSegmenter(None, 2, sys.argv[1]), small_image)
segmenter = NetworkSegmenter(None, 1, sys.argv[1])
baseline_pages = measure_resident_pages()
for use_close in (False, True):
    plan = segment_image(segmenter, np.tile(small_image, (8, 8)))
    allocated_pages = measure_resident_pages() - baseline_pages
    (segmenter.close if use_close else plan.release_memory)()
    print((measure_resident_pages() - baseline_pages) / allocated_pages)
"""


@pytest.fixture
def empty_caches():
    """Clear the session and provider caches before and after a test, so that no mock stays cached."""

    def clear_caches():
        runtime.find_gpu_providers.cache_clear()
        runtime._compile_model.cache_clear()

    clear_caches()
    yield
    clear_caches()


@pytest.mark.usefixtures("empty_caches")
@pytest.mark.parametrize("cuda_state", ["absent", "working", "fallback", "run_error"])
def test_float_weights_are_used_only_if_gpu_works(cuda_state, monkeypatch, caplog):
    create_real_session = onnxruntime.InferenceSession
    preload_dlls = Mock()

    def create_mock_session(weights, options, providers):
        session = Mock(wraps=create_real_session(weights, options, [CPU_PROVIDER]))
        if CUDA_PROVIDER in providers:
            preload_dlls.assert_called_once()
            session.get_providers.return_value = [CPU_PROVIDER] if cuda_state == "fallback" else providers
            if cuda_state == "run_error":
                session.run.side_effect = RuntimeError("no cuDNN")
        return session

    available_providers = [CPU_PROVIDER] if cuda_state == "absent" else [CUDA_PROVIDER, CPU_PROVIDER]
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: available_providers)
    monkeypatch.setattr(onnxruntime, "InferenceSession", create_mock_session)
    monkeypatch.setattr(onnxruntime, "preload_dlls", preload_dlls)
    for network_kind in ("outlines", "sizes"):
        weights = (runtime.WEIGHTS_DIRECTORY / f"{network_kind}.onnx").read_bytes()
        network = runtime.Network(weights, 1)
        assert network.float_weights != weights
        expected_weights = network.float_weights if cuda_state == "working" else weights
        assert network.digest == hashlib.sha256(expected_weights).hexdigest()[:16]
    assert preload_dlls.call_count == (cuda_state != "absent")
    assert caplog.text.count("run on the CPU") == (cuda_state in ("fallback", "run_error"))


def test_second_segmenter_reuses_sessions_of_closed_one(tissue, monkeypatch):
    def segment_tissue():
        with closing(NetworkSegmenter(None, 2)) as segmenter:
            return segment_array(segmenter.create_plan(tissue.image), tissue.image.shape)

    expected_labels = segment_tissue()
    monkeypatch.setattr(onnxruntime, "InferenceSession", Mock(side_effect=AssertionError))
    assert np.array_equal(segment_tissue(), expected_labels)


@pytest.mark.skipif(sys.platform != "linux", reason="the resident set size is read from /proc")
@pytest.mark.parametrize("method", ["network", "accurate"])
def test_release_memory_and_close_free_tile_buffers(method):
    stdout = subprocess.check_output([sys.executable, "-c", MEMORY_SCRIPT, method], text=True)
    fraction_after_release, fraction_after_close = map(float, stdout.split())
    assert fraction_after_release < 0.2
    assert fraction_after_close < 0.2


@pytest.mark.parametrize(
    ("metadata_key", "version_text", "expected_message"),
    [
        (FORMAT_KEY, "3", "newer nuclens"),
        (FORMAT_KEY, "0", "not a valid model"),
        (FORMAT_KEY, "x", "not a valid model"),
        (FORMAT_KEY.upper(), "1", "not a valid model"),
    ],
    ids=["newer", "zero", "non_numeric", "missing"],
)
def test_load_network_rejects_unsupported_format_version(
    metadata_key, version_text, expected_message, tmp_path
):
    # `value_header` is the protobuf field tag and length prefix of a 1-byte metadata value.
    value_header = "\x12\x01"
    weights = (runtime.WEIGHTS_DIRECTORY / "outlines.onnx").read_bytes()
    path = tmp_path / "model.onnx"
    path.write_bytes(
        weights.replace(
            f"{FORMAT_KEY}{value_header}2".encode(), f"{metadata_key}{value_header}{version_text}".encode()
        )
    )
    with pytest.raises(nuclens.UsageError, match=expected_message):
        runtime.load_network("outlines", path)
