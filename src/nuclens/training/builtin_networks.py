"""The training configuration of the built-in networks."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np
from torch import nn

from nuclens.segmentation.network.presets import NETWORK_PRESETS
from nuclens.segmentation.network.runtime import load_network
from nuclens.training.datasets import load_public_datasets
from nuclens.training.examples import ExamplePlane
from nuclens.training.joint_training import TrainingSchedule, TrainingTask, train_jointly
from nuclens.training.losses import compute_outline_loss, compute_size_loss
from nuclens.training.mixture import CHUNK_SIZE, Category, generate_chunk
from nuclens.training.networks import OutlineNetwork, SizeNetwork
from nuclens.training.onnx_export import export_network
from nuclens.training.onnx_graph import OnnxModule
from nuclens.training.quantization import quantize_model

NetworkName = Literal["outlines", "large", "sizes"]

_STEP_COUNT = 50_000
_USES_PER_EXAMPLE = 2
_SEED = 1
_PRETRAINED_LEARNING_RATE_FACTOR = 0.15
_MAX_CALIBRATION_CHUNK_COUNT = 48
_CALIBRATION_EXAMPLES_PER_CHUNK = 3
_ANY_SCALE_CATEGORIES = (Category.REAL_ANY_SCALE, Category.SIMULATED_ANY_SCALE)

TASKS: dict[NetworkName, TrainingTask] = {
    "outlines": TrainingTask(
        partial(OutlineNetwork, widths=(24, 48, 64, 96), depths=(1, 1, 2, 3)),
        compute_outline_loss,
        dict.fromkeys(_ANY_SCALE_CATEGORIES, 0),
    ),
    "large": TrainingTask(
        partial(OutlineNetwork, widths=(40, 72, 112, 160), depths=(1, 2, 2, 2)),
        compute_outline_loss,
        dict.fromkeys(_ANY_SCALE_CATEGORIES, 0),
    ),
    "sizes": TrainingTask(
        SizeNetwork,
        compute_size_loss,
        dict.fromkeys([*_ANY_SCALE_CATEGORIES, Category.BACKGROUND, Category.EMBRYO], 4),
    ),
}


def rebuild_networks(
    data: Path,
    output: Path,
    *,
    only: Sequence[NetworkName] = (),
    initial: Path | None = None,
    length: float = 1,
    batch_size: int = 8,
) -> None:
    """Train the built-in networks. After an interruption, the same command resumes from its checkpoint.

    Parameters
    ----------
    data
        The directory that contains SET/train/{images,labels} for dsb2018, kromp, bitdepth and hnscc.
    output
        The directory for outlines.onnx, large.onnx, sizes.onnx and the checkpoint.
    only
        The networks to train. The default is all three.
    initial
        A directory of such ONNX files to train further, at a lower learning rate. By default, the training
        starts from random weights.
    length
        A factor by which the 50,000 steps are multiplied.
    batch_size
        The number of examples in each step.
    """
    public_datasets = load_public_datasets(data)
    output.mkdir(parents=True, exist_ok=True)
    tasks: dict[str, TrainingTask] = {
        name: replace(TASKS[name], build_network=partial(_load_module, initial, name))
        if initial
        else TASKS[name]
        for name in only or TASKS
    }
    schedule = TrainingSchedule(
        step_count=max(round(_STEP_COUNT * length), 1),
        batch_size=batch_size,
        chunks_per_step=batch_size / CHUNK_SIZE / _USES_PER_EXAMPLE,
        peak_learning_rate_factor=_PRETRAINED_LEARNING_RATE_FACTOR if initial else 1,
        seed=_SEED,
    )
    networks = train_jointly(tasks, public_datasets, schedule, output / f"{'-'.join(tasks)}.pt")
    calibration_images = [
        example[ExamplePlane.IMAGE].astype(np.float32)
        for chunk_index in range(min(schedule.count_chunks(0), _MAX_CALIBRATION_CHUNK_COUNT))
        for example in generate_chunk(public_datasets, 0, chunk_index).examples[
            :_CALIBRATION_EXAMPLES_PER_CHUNK
        ]
    ]
    float_names = {preset.weights_name for preset in NETWORK_PRESETS.values() if not preset.is_quantized}
    for name, network in networks.items():
        if isinstance(network, OnnxModule):
            model_bytes = network.serialize_model()
        else:
            model_bytes = export_network(network, _get_kind(name))
        if name not in float_names:
            model_bytes = quantize_model(model_bytes, calibration_images)
        (output / f"{name}.onnx").write_bytes(model_bytes)


def _get_kind(name: str) -> str:
    return "sizes" if name == "sizes" else "outlines"


def _load_module(directory: Path, name: str) -> nn.Module:
    return OnnxModule(load_network(_get_kind(name), directory / f"{name}.onnx").float_weights)
