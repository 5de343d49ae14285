"""The loop that trains several networks on one sequence of examples, and resumes from a checkpoint."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import nn

from nuclens.core.errors import UsageError
from nuclens.io.atomic_writes import write_atomically
from nuclens.training.datasets import TrainingDataset
from nuclens.training.mixture import Category
from nuclens.training.replay_buffer import ReplayBuffer
from nuclens.training.trainer import LossFunction, Trainer, get_training_device

logger = logging.getLogger(__name__)

_WARM_UP_STEP_COUNT = 100
_DECAY_FRACTION = 0.7
_MAX_INITIAL_CHUNK_COUNT = 64


@dataclass(frozen=True)
class TrainingTask:
    """The architecture, loss function and sampling weights of one network. The default weight is 1."""

    build_network: Callable[[], nn.Module]
    compute_loss: LossFunction
    category_weights: Mapping[Category, float]


@dataclass(frozen=True)
class TrainingSchedule:
    """The length, learning rate and random seed of a training run.

    Attributes
    ----------
    step_count
        The number of optimizer steps of each network.
    batch_size
        The number of examples in each step.
    chunks_per_step
        The mean number of new chunks of examples that are generated for each step.
    peak_learning_rate_factor
        The highest learning rate, relative to the base rates of the optimizers.
    seed
        The random seed of the initial weights and of the batches.
    """

    step_count: int
    batch_size: int
    chunks_per_step: float
    peak_learning_rate_factor: float
    seed: int

    def count_chunks(self, step_index: int) -> int:
        """Return the number of chunks that have been generated when the step at `step_index` runs."""
        initial_count = min(self.step_count * self.chunks_per_step, _MAX_INITIAL_CHUNK_COUNT)
        return math.ceil(initial_count + step_index * self.chunks_per_step)

    def compute_learning_rate_factor(self, step_index: int) -> float:
        """Return the factor of a linear warm-up, a plateau, and a linear decay to 0."""
        remaining_fraction = 1 - step_index / self.step_count
        schedule_factor = min((step_index + 1) / _WARM_UP_STEP_COUNT, 1, remaining_fraction / _DECAY_FRACTION)
        return self.peak_learning_rate_factor * schedule_factor


def train_jointly(
    tasks: Mapping[str, TrainingTask],
    real_datasets: Sequence[TrainingDataset],
    schedule: TrainingSchedule,
    checkpoint_path: Path,
    checkpoint_interval: int = 500,
) -> dict[str, nn.Module]:
    """Train the networks of `tasks`, and return them by name, on the CPU in evaluation mode.

    Generating examples takes most of the CPU time, so all networks sample from the same ones.

    Parameters
    ----------
    tasks
        The networks to train, by name.
    real_datasets
        The annotated real images.
    schedule
        The length and the seed of the run.
    checkpoint_path
        The checkpoint file. If it exists, the training resumes from it, with the same batches.
    checkpoint_interval
        The number of steps between checkpoints.

    Raises
    ------
    UsageError
        If the checkpoint was written with other networks or another `schedule`.
    """
    trainers = {}
    for name, task in tasks.items():
        torch.manual_seed(schedule.seed)
        trainers[name] = Trainer(task.build_network(), task.compute_loss)
    stateful_objects = [
        stateful_object
        for trainer in trainers.values()
        for stateful_object in (trainer.network, *trainer.optimizers)
    ]
    settings = {"networks": list(tasks), **vars(schedule)}
    first_step_index = 0
    if checkpoint_path.exists():
        checkpoint = torch.load(checkpoint_path, map_location=get_training_device(), weights_only=True)
        if checkpoint["settings"] != settings:
            raise UsageError(
                f"{checkpoint_path} was written with the settings {checkpoint['settings']}. "
                "Use those settings, or another directory."
            )
        first_step_index = checkpoint["step_count"]
        for stateful_object, state_dict in zip(stateful_objects, checkpoint["states"], strict=True):
            stateful_object.load_state_dict(state_dict)
    buffer = ReplayBuffer(
        real_datasets,
        schedule.seed,
        schedule.count_chunks(first_step_index),
        schedule.count_chunks(schedule.step_count),
    )
    for start_index in range(first_step_index, schedule.step_count, checkpoint_interval):
        step_indices = range(start_index, min(start_index + checkpoint_interval, schedule.step_count))
        for step_index in step_indices:
            buffer.fill_to(schedule.count_chunks(step_index))
            for name, trainer in trainers.items():
                rng = np.random.default_rng([schedule.seed, 1, step_index])
                batch = buffer.sample_batch(rng, tasks[name].category_weights, schedule.batch_size)
                trainer.run_step(batch, schedule.compute_learning_rate_factor(step_index))
        for name, trainer in trainers.items():
            trainer.wait_for_step()
            mean_loss = trainer.loss_sum.item() / len(step_indices)
            logger.info(
                "%s: step %d of %d, loss %.4f", name, step_indices.stop, schedule.step_count, mean_loss
            )
            trainer.loss_sum.zero_()
        state_dicts = [stateful_object.state_dict() for stateful_object in stateful_objects]
        with write_atomically(checkpoint_path) as temporary_path, temporary_path.open("wb") as file:
            torch.save({"settings": settings, "step_count": step_indices.stop, "states": state_dicts}, file)
    return {name: trainer.network.cpu().eval() for name, trainer in trainers.items()}
