"""Run jobs on local threads or on a Dask cluster, with checkpoints for slides."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from nuclens.core.array_types import ColumnTable, Shape
from nuclens.core.errors import InputError
from nuclens.core.parallel import map_in_threads
from nuclens.io.temporary_arrays import is_slide, load_arrays, save_arrays
from nuclens.segmentation.tiling import count_concurrent_tiles


class Executor(Protocol):
    """Runs independent jobs concurrently."""

    @property
    def worker_count(self) -> int:
        """The number of cores that one job may use."""

    def map[Job, Result](self, function: Callable[[Job], Result], jobs: Sequence[Job]) -> Iterator[Result]:
        """Yield `function(job)` in order, with bounded prefetching. Dask pickles `function` and `jobs`."""


@dataclass(frozen=True)
class ThreadExecutor:
    """Runs jobs on up to `worker_count` threads of this process."""

    worker_count: int

    def map[Job, Result](self, function: Callable[[Job], Result], jobs: Sequence[Job]) -> Iterator[Result]:
        """Yield `function(job)` for each of `jobs` in order, with bounded prefetching."""
        return map_in_threads(function, jobs, max(count_concurrent_tiles(len(jobs), self.worker_count), 1))


def requires_serial_processing(shape: Shape, *, shares_open_file: bool) -> bool:
    """Return whether an image must be processed alone, so that only its tiles are processed concurrently.

    One slide uses the whole memory budget. A scene or time point could close a shared file handle while
    another thread reads.
    """
    return is_slide(shape) or shares_open_file


def map_with_checkpoints[Job](
    function: Callable[[Job], ColumnTable], jobs: Sequence[Job], directory: Path | None, executor: Executor
) -> Iterator[ColumnTable]:
    """Yield the result of each job in order.

    Each result is saved as a checkpoint in `directory` by the worker that computes it, and existing
    checkpoints are reused. If `directory` is None, the jobs run on local threads.
    """
    if directory is None:
        yield from ThreadExecutor(executor.worker_count).map(function, jobs)
        return
    save_result = _CheckpointWriter(function, directory)
    pending_jobs = {index: job for index, job in enumerate(jobs) if not save_result.get_path(index).exists()}
    completions = executor.map(save_result, list(pending_jobs.items()))
    for index, job in enumerate(jobs):
        if index in pending_jobs:
            next(completions)
        path = save_result.get_path(index)
        if (arrays := load_arrays(path)) is None:  # The checkpoint is corrupt, as after a power failure.
            save_result((index, job))
            arrays = load_arrays(path)
        if arrays is None:
            raise InputError(f"{path} cannot be read back. Check the drive.")
        yield arrays


@dataclass(frozen=True)
class _CheckpointWriter[Job]:
    function: Callable[[Job], ColumnTable]
    directory: Path

    def __call__(self, indexed_job: tuple[int, Job]) -> None:
        index, job = indexed_job
        save_arrays(self.get_path(index), self.function(job))

    def get_path(self, index: int) -> Path:
        return self.directory / f"{index}.npz.zst"
