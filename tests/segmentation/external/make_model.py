"""Create a minimal model for an external package, and segment a test image with the package's own API.

    python make_model.py PACKAGE DIRECTORY

The script runs in the package's environment. It reads image.npy and true_labels.npy from DIRECTORY, and
writes `model` and expected_labels.npy. The models only need to detect some objects, so their results do not
indicate the accuracy of the packages.
"""

import sys
from pathlib import Path

import numpy as np

PIXEL_SIZE_UM = 0.4
directory = Path(sys.argv[2])
image = np.load(directory / "image.npy")
true_labels = np.load(directory / "true_labels.npy")
model_path = str(directory / "model")


def run_stardist():
    from csbdeep.utils import normalize
    from stardist.models import Config2D, StarDist2D

    config = Config2D(n_rays=8, unet_n_depth=1, unet_n_filter_base=2, net_conv_after_unet=2, grid=(2, 2))
    network = StarDist2D(config, "model", str(directory)).keras_model
    network.set_weights([np.abs(weights) for weights in network.get_weights()])
    for name, bias in [("prob", -0.1), ("dist", 7)]:
        kernel, biases = network.get_layer(name).get_weights()
        network.get_layer(name).set_weights([kernel * (name == "prob"), biases + bias])
    network.save_weights(f"{model_path}/best.weights.h5")
    return StarDist2D(None, "model", str(directory)).predict_instances(normalize(image, 1, 99.8))[0]


def fit_flows(network, channel_count, padded_shape, step_count):
    """Overfit a Cellpose `network` to the test image."""
    import torch
    from cellpose import dynamics, transforms

    _, foreground, flow_y, flow_x = dynamics.labels_to_flows([true_labels], device=torch.device("cpu"))[0][:4]
    padding = [(excess // 2, excess - excess // 2) for excess in padded_shape - np.array(image.shape)]
    intensity = np.pad(transforms.normalize99(image.astype(np.float32)), padding)
    inputs = torch.tensor(np.stack([intensity] + [0 * intensity] * (channel_count - 1))[None])
    target = torch.tensor(np.pad([5 * flow_y, 5 * flow_x, 6 * foreground], [(0, 0), *padding])).float()
    target[2] -= 3
    optimizer = torch.optim.Adam(network.parameters(), 1e-3)
    for _ in range(step_count):
        optimizer.zero_grad()
        (network(inputs)[0][0] - target).square().mean().backward()
        optimizer.step()


def run_cellpose3():
    import torch
    from cellpose import models

    torch.manual_seed(0)
    network = models.CellposeModel(pretrained_model=False, model_type=None).net
    network.mkldnn = False
    fit_flows(network.eval(), 2, (96, 112), 120)
    network.save_model(model_path)
    return models.CellposeModel(pretrained_model=model_path).eval(image, channels=[0, 0], diameter=None)[0]


def run_cellpose4():
    import torch
    from cellpose import models, vit

    torch.manual_seed(0)
    network = vit.CPSAM().eval()
    # The architecture is fixed, so zero weights disable the transformer blocks. The other layers are fitted.
    zero_weights = {
        name: torch.zeros(1).expand(value.shape)
        for name, value in network.state_dict().items()
        if ".blocks." in name
    }
    network.encoder.blocks = torch.nn.ModuleList()
    fit_flows(network, 3, 256, 150)
    torch.save({**network.state_dict(), **zero_weights}, model_path)
    return models.CellposeModel(pretrained_model=model_path, use_bfloat16=False).eval(image)[0]


def run_mesmer():
    from deepcell.applications import Mesmer
    from tensorflow import keras

    inputs = keras.Input((256, 256, 2))
    smoothed = keras.layers.AveragePooling2D(7, 1, "same")(inputs[..., :1])
    classes = keras.layers.Concatenate()([0 * smoothed, smoothed, 1 - smoothed])
    keras.Model(inputs, [0 * smoothed, 0 * classes, smoothed, classes]).save(model_path)
    batch = np.stack([image, 0 * image], axis=-1)[None]
    segmenter = Mesmer(model=keras.models.load_model(model_path))
    return segmenter.predict(batch, image_mpp=PIXEL_SIZE_UM, compartment="nuclear")


def run_instanseg():
    import torch
    from instanseg import InstanSeg

    class ComponentLabeler(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.pixel_size = 0.5
            self.cells_and_nuclei = False

        def forward(self, x: torch.Tensor, target_segmentation: torch.Tensor):
            mask = (x[:, :1] > 0.5).float()
            labels = mask * torch.arange(1, mask.numel() + 1).reshape(mask.shape)
            for _ in range(30):
                labels = mask * torch.max_pool2d(labels, 3, 1, 1)
            return labels

    torch.jit.script(ComponentLabeler()).save(model_path)
    segmenter = InstanSeg(torch.jit.load(model_path))
    return segmenter.eval_small_image(image[None], PIXEL_SIZE_UM, target="nuclei", return_image_tensor=False)


expected_labels = np.asarray(globals()[f"run_{sys.argv[1]}"]())
np.save(directory / "expected_labels.npy", expected_labels.astype(np.int32).reshape(image.shape))
