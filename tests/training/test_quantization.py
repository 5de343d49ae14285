from unittest.mock import Mock

import numpy as np
import onnxruntime
import pytest

from nuclens import simulate_tissue
from nuclens.segmentation.network.normalization import compute_local_range, normalize_contrast
from nuclens.segmentation.network.runtime import Network, load_network


@pytest.mark.parametrize("network_kind", ["outlines", "sizes"])
def test_quantized_network_approximates_float_network(torch, network_kind):
    from nuclens.training.quantization import quantize_model

    raw_images = [simulate_tissue((128, 176), seed=seed).image.astype(np.float32) for seed in range(5)]
    image, *calibration_images = (
        normalize_contrast(raw_image, *compute_local_range(raw_image), 0) for raw_image in raw_images
    )
    builtin_network = load_network(network_kind)
    expected = Network(builtin_network.float_weights, 1)(image)
    requantized_network = Network(quantize_model(builtin_network.float_weights, calibration_images), 1)
    for network in (builtin_network, requantized_network):
        assert network.float_weights == builtin_network.float_weights != network.weights
        mean_errors = np.abs(network(image) - expected).mean((1, 2))
        assert (mean_errors < 0.1 * expected.std((1, 2))).all()


def test_quantize_model_sets_session_thread_count(torch, monkeypatch):
    """Check that `intra_op_num_threads` is set.

    By default, onnxruntime pins threads to every core of the machine, which fails under a cpuset.
    """
    from nuclens.training import quantization

    model_bytes = load_network("sizes").float_weights
    create_session = Mock(wraps=onnxruntime.InferenceSession)
    monkeypatch.setattr(onnxruntime, "InferenceSession", create_session)
    monkeypatch.setattr(quantization, "count_cores", lambda: 3)
    quantization.quantize_model(model_bytes, [np.random.default_rng(0).random((128, 176), np.float32)])
    assert [call.args[1].intra_op_num_threads for call in create_session.call_args_list] == [3]
