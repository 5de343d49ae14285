import numpy as np

from nuclens.segmentation.network.runtime import Network, load_network


def test_onnx_module_matches_onnxruntime(torch):
    from nuclens.training.onnx_graph import OnnxModule

    network = Network(load_network("outlines").float_weights, 1)
    module = OnnxModule(network.weights)
    image = np.random.default_rng(0).random((64, 80), np.float32)
    assert np.allclose(module(torch.from_numpy(image)[None, None])[0].detach(), network(image), atol=1e-3)
    assert np.array_equal(Network(module.serialize_model("network"), 1)(image), network(image))
