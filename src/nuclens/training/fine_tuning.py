"""Fine-tune an outline network on a user's annotations."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import cycle, islice

import numpy as np
import torch

from nuclens.core.array_types import FloatArray
from nuclens.segmentation.network.normalization import BLOCK_PX
from nuclens.segmentation.network.presets import NetworkPreset
from nuclens.segmentation.network.scale import choose_grid_size, subtract_dark_level
from nuclens.segmentation.network.segmenter import NetworkSegmenter
from nuclens.simulation.random_fields import sample_log_uniform
from nuclens.training.annotations import AnnotatedCrop
from nuclens.training.datasets import prepare_field
from nuclens.training.examples import ExamplePlane, create_example
from nuclens.training.losses import compute_outline_loss
from nuclens.training.mixture import Category, generate_examples
from nuclens.training.onnx_graph import OnnxModule
from nuclens.training.patches import sample_patch
from nuclens.training.quantization import quantize_model
from nuclens.training.trainer import Trainer

_MAX_TIME_LIMITED_STEP_COUNT = 6000
"""The step limit if `step_count` is None. More steps would overfit the few annotated regions."""
_PEAK_LEARNING_RATE_FACTOR = 0.1
_WARM_UP_STEP_COUNT = 30
_BATCH_SIZE = 5
_CALIBRATION_IMAGE_COUNT = 128
_SIMULATED_FRACTION = 0.18
"""The fraction of simulated examples, which limit catastrophic forgetting of unannotated tissue types."""
_SIMULATED_CATEGORIES = (
    Category.FLAT,
    Category.SECTION,
    Category.SIMULATED_MIXED_SIZES,
    Category.BACKGROUND,
    Category.FLAT,
    Category.SIMULATED_EXTREME_SIZE,
)
_EXAMPLES_PER_SIMULATED_FIELD = 8
_ARTIFACT_PROBABILITY = 0.1
_MAX_SCALE_JITTER_FACTOR = 1.25


def fine_tune_network(
    segmenter: NetworkSegmenter,
    crops: Sequence[AnnotatedCrop],
    *,
    time_limit_s: float,
    step_count: int | None,
    worker_count: int,
    on_progress: Callable[[float], None],
) -> tuple[bytes, int]:
    """Fine-tune a copy of the outline network of `segmenter`.

    Parameters
    ----------
    segmenter
        Provides the initial weights and the preset.
    crops
        The training set.
    time_limit_s
        The time in seconds after which the training stops, if `step_count` is None.
    step_count
        The exact number of optimizer steps, or None to train until `time_limit_s` has elapsed.
    worker_count
        The number of torch threads.
    on_progress
        Called after each step with the completed fraction, from 0 to 1.

    Returns
    -------
    model_bytes
        The serialized ONNX model, which is quantized if `segmenter.preset.is_quantized` is true.
    completed_step_count
        The number of steps that were run.
    """
    start_time = time.monotonic()
    examples = _generate_examples(crops, segmenter.preset)
    network = OnnxModule(segmenter.outline_network.float_weights)
    trainer = Trainer(network, compute_outline_loss)
    max_step_count = step_count or _MAX_TIME_LIMITED_STEP_COUNT
    completed_step_count = 0
    completed_fraction = 0.0
    original_thread_count = torch.get_num_threads()
    torch.set_num_threads(worker_count)
    try:
        while completed_fraction < 1:
            batch = torch.from_numpy(np.stack(list(islice(examples, _BATCH_SIZE))))
            completed_step_count += 1
            schedule_factor = min(completed_step_count / _WARM_UP_STEP_COUNT, 1 - completed_fraction)
            trainer.run_step(batch, _PEAK_LEARNING_RATE_FACTOR * schedule_factor)
            completed_fraction = completed_step_count / max_step_count
            if not step_count:
                completed_fraction = max(completed_fraction, (time.monotonic() - start_time) / time_limit_s)
            on_progress(min(completed_fraction, 1))
        trainer.wait_for_step()
    finally:
        torch.set_num_threads(original_thread_count)
    model_bytes = network.serialize_model(segmenter.identity["method"])
    if segmenter.preset.is_quantized:
        calibration_images = [
            example[ExamplePlane.IMAGE] for example in islice(examples, _CALIBRATION_IMAGE_COUNT)
        ]
        model_bytes = quantize_model(model_bytes, calibration_images)
    return model_bytes, completed_step_count


def _generate_examples(crops: Sequence[AnnotatedCrop], preset: NetworkPreset) -> Iterator[FloatArray]:
    """Yield a reproducible, endless sequence of examples from `crops` and from simulated tissue.

    A crop is sampled in proportion to sqrt(nuclei + 1), at about the scale that inference will use.
    """
    rng = np.random.default_rng(0)
    fields = [
        replace(
            prepare_field(subtract_dark_level(crop.pixels[crop.window]), crop.labels),
            annotated_mask=None if crop.annotated_mask.all() else crop.annotated_mask.astype(np.uint8),
        )
        for crop in crops
    ]
    crop_weights = np.sqrt([crop.nucleus_count + 1 for crop in crops])
    simulated_examples = (
        example
        for category in cycle(_SIMULATED_CATEGORIES)
        for example in islice(
            generate_examples(rng, [], category, has_artifacts=rng.random() < 0.5),
            _EXAMPLES_PER_SIMULATED_FIELD,
        )
    )
    while True:
        if rng.random() < _SIMULATED_FRACTION:
            yield next(simulated_examples)
            continue
        crop_index = rng.choice(len(crops), p=crop_weights / crop_weights.sum())
        scale = BLOCK_PX / choose_grid_size(crops[crop_index].diameter_px, preset)
        scale *= sample_log_uniform(rng, 1 / _MAX_SCALE_JITTER_FACTOR, _MAX_SCALE_JITTER_FACTOR)
        patch = sample_patch(rng, fields[crop_index], scale)
        yield create_example(rng, patch, severity=None, has_artifacts=rng.random() < _ARTIFACT_PROBABILITY)
