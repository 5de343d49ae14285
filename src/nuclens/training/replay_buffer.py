"""A ring buffer of training examples, which worker processes fill."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from nuclens.core.parallel import count_cores
from nuclens.training.datasets import TrainingDataset
from nuclens.training.examples import EXAMPLE_SHAPE, ExamplePlane
from nuclens.training.mixture import CHUNK_SIZE, Category, generate_chunk
from nuclens.training.trainer import get_training_device

_CAPACITIES = {"cuda": 2048, "cpu": 64}
"""The number of chunks that are stored, by device type. A chunk occupies 10 MB."""


@dataclass(frozen=True)
class _ChunkDataset(Dataset[tuple[Tensor, Category]]):
    real_datasets: Sequence[TrainingDataset]
    seed: int

    def __getitem__(self, chunk_index: int) -> tuple[Tensor, Category]:
        chunk = generate_chunk(self.real_datasets, self.seed, chunk_index)
        return torch.from_numpy(chunk.examples), chunk.category


class ReplayBuffer:
    """The most recent chunks of the example mixture, on the training device.

    A GPU consumes examples faster than they are generated, so each example is sampled several times, in
    random orientations. The contents depend only on `seed` and on the last argument of `fill_to`.

    Parameters
    ----------
    real_datasets
        The annotated real images.
    seed
        The random seed of the chunk sequence.
    initial_chunk_count, final_chunk_count
        The arguments of the first and the last call of `fill_to`.
    """

    def __init__(
        self,
        real_datasets: Sequence[TrainingDataset],
        seed: int,
        initial_chunk_count: int,
        final_chunk_count: int,
    ) -> None:
        device = get_training_device()
        self._capacity = min(_CAPACITIES[device.type], final_chunk_count)
        self._examples = torch.empty(
            (self._capacity * CHUNK_SIZE, *EXAMPLE_SHAPE), dtype=torch.float16, device=device
        )
        self._categories: dict[int, Category] = {}
        self._chunk_count = max(initial_chunk_count - self._capacity, 0)
        is_gpu = device.type == "cuda"
        loader = DataLoader(
            _ChunkDataset(real_datasets, seed),
            batch_size=None,
            sampler=range(self._chunk_count, final_chunk_count),
            # On a CPU, the cores are better spent on the optimizer steps.
            num_workers=count_cores() - 1 if is_gpu else 0,
            pin_memory=is_gpu,
            prefetch_factor=6 if is_gpu and count_cores() > 1 else None,
            worker_init_fn=_disable_opencv_threads,
        )
        self._chunks = iter(loader)

    def fill_to(self, chunk_count: int) -> None:
        """Add chunks, each in place of the oldest, until the first `chunk_count` chunks have been added."""
        for chunk_index in range(self._chunk_count, chunk_count):
            slot = chunk_index % self._capacity
            examples, self._categories[slot] = next(self._chunks)
            self._examples[slot * CHUNK_SIZE : (slot + 1) * CHUNK_SIZE].copy_(examples, non_blocking=True)
            self._chunk_count += 1

    def sample_batch(
        self, rng: np.random.Generator, category_weights: Mapping[Category, float], batch_size: int
    ) -> Tensor:
        """Return `batch_size` random examples, all with the same random reflections and transposition."""
        weights = np.zeros(self._capacity)
        weights[list(self._categories)] = [
            category_weights.get(category, 1) for category in self._categories.values()
        ]
        slots = rng.choice(self._capacity, batch_size, p=weights / weights.sum())
        indices = torch.from_numpy(slots * CHUNK_SIZE + rng.integers(CHUNK_SIZE, size=batch_size))
        batch = self._examples[indices.to(self._examples.device, non_blocking=True)]
        return transform_batch(batch, *(rng.random(3) < 0.5))


def transform_batch(batch: Tensor, flips_rows: bool, flips_columns: bool, transposes: bool) -> Tensor:
    """Apply a symmetry of the square to a `batch` of examples and to their vectors. It may be modified."""
    if flips_rows:
        batch = batch.flip(2)
        batch[:, ExamplePlane.ROW_VECTOR].neg_()
    if flips_columns:
        batch = batch.flip(3)
        batch[:, ExamplePlane.COLUMN_VECTOR].neg_()
    if transposes:
        vector_planes = slice(ExamplePlane.ROW_VECTOR, ExamplePlane.COLUMN_VECTOR + 1)
        batch[:, vector_planes] = batch[:, vector_planes].flip(1)
        batch = batch.transpose(2, 3)
    return batch


def _disable_opencv_threads(worker_id: int) -> None:
    cv2.setNumThreads(0)
