"""An executor on a Dask cluster, whose workers read the images and write to the run directory."""

import asyncio
import logging
import pickle
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from nuclens import __version__
from nuclens.core.errors import NuclensError, ProcessingError, UsageError, format_error

logger = logging.getLogger(__name__)

_CONNECT_TIMEOUT_S = 10
_RESPONSE_TIMEOUT_S = 60
"""The timeout for a scheduler response. A closed connection is detected without this timeout."""
_POLL_INTERVAL_S = 0.5
_CLOSE_TIMEOUT_S = 2
_RESUME_HINT = "Start the scheduler and run the same command again: it resumes from the finished work."
_QUEUED_JOBS_PER_THREAD = 3


class SchedulerError(NuclensError):
    """The Dask scheduler is unreachable. This aborts the command, instead of failing a single image."""


@dataclass(frozen=True)
class DaskExecutor:
    """Runs jobs through a `distributed.Client`, each on one core."""

    client: Any
    worker_count: int = 1

    def map[Job, Result](self, function: Callable[[Job], Result], jobs: Sequence[Job]) -> Iterator[Result]:
        """Yield `function(job)` for each of `jobs` in order, with a bounded number of pending futures."""
        from distributed import KilledWorker

        # Pre-pickled, so that the scheduler opens no image and each worker loads the model only once.
        pickled_function = pickle.dumps(function)
        futures = deque[Any]()
        try:
            for job in jobs:
                futures.append(
                    _await_request(
                        self.client, partial(self._submit_job, pickled_function, pickle.dumps(job))
                    )
                )
                while len(futures) > _QUEUED_JOBS_PER_THREAD * max(_count_threads(self.client), 1):
                    yield self._collect_result(futures.popleft())
            while futures:
                yield self._collect_result(futures.popleft())
        except KilledWorker as error:
            raise ProcessingError(
                "Several workers died on the same job. Give them 2 GB for each thread, or a smaller --tile."
            ) from error

    async def _submit_job(self, pickled_function: bytes, pickled_job: bytes) -> Any:
        return self.client.submit(_run_job, pickled_function, pickled_job, pure=False)

    def _collect_result(self, future: Any) -> Any:
        try:
            return _await_request(self.client, future.result)
        except SchedulerError:
            if future.status == "error":  # The job itself raised OSError, such as ENOSPC.
                raise future.exception() from None
            raise


def _count_threads(client: Any) -> int:
    return int(sum(_await_request(client, client.nthreads).values()))


def _await_request(client: Any, request: Callable[[], Awaitable[Any]]) -> Any:
    """Await `request()` on the client's event loop, where the client's methods return awaitables.

    Raises `SchedulerError` if the scheduler connection is lost, where Dask itself could block indefinitely.
    """
    from distributed.client import ClosedClientError

    async def watch_scheduler() -> None:
        while True:
            await asyncio.sleep(_POLL_INTERVAL_S)
            await asyncio.wait_for(client.nthreads(), _RESPONSE_TIMEOUT_S)

    async def race_tasks() -> Any:
        tasks = [asyncio.ensure_future(request()), asyncio.create_task(watch_scheduler())]
        try:
            while client.status == "running":
                done_tasks, _ = await asyncio.wait(
                    tasks, timeout=_POLL_INTERVAL_S, return_when="FIRST_COMPLETED"
                )
                if done_tasks:
                    return min(done_tasks, key=tasks.index).result()
            raise ConnectionResetError
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    try:
        if client.status != "running":
            raise ConnectionResetError
        return client.sync(race_tasks)
    except (OSError, CancelledError, ClosedClientError) as error:
        raise SchedulerError(f"The connection to the Dask scheduler was lost. {_RESUME_HINT}") from error


@contextmanager
def _connect_client(address: str) -> Iterator[Any]:
    try:
        from distributed import Client
        from distributed.utils import silence_logging_cmgr
    except ImportError as error:
        raise UsageError(
            "--scheduler needs the 'cluster' extra. Install it as the README describes under Extras."
        ) from error

    class TimeoutClient(Client):  # type: ignore[misc]
        def start(self, **options: Any) -> None:
            """Connect with a timeout that, unlike Dask's own, also covers the handshake."""
            super().start(callback_timeout=2 * _CONNECT_TIMEOUT_S, **options)

    with silence_logging_cmgr(logging.CRITICAL):  # Dask logs a traceback for each failed connection.
        try:
            client = TimeoutClient(address, timeout=_CONNECT_TIMEOUT_S, set_as_default=False)
        except (OSError, ValueError) as error:
            cause = f"--scheduler {address}: no Dask scheduler answers ({format_error(error)})."
            if isinstance(error, ValueError):
                raise UsageError(f"{cause} Check the address.") from error
            raise SchedulerError(f"{cause} Check the address. {_RESUME_HINT}") from error
        try:
            yield client
        finally:
            with suppress(OSError):
                client.close(timeout=_CLOSE_TIMEOUT_S)


@contextmanager
def connect_to_cluster(address: str, shared_paths: Sequence[Path]) -> Iterator[DaskExecutor]:
    """Yield an executor for the scheduler at `address`.

    Raises
    ------
    UsageError
        If a worker lacks this version of nuclens, or cannot access one of `shared_paths`.
    SchedulerError
        If the scheduler is unreachable.
    """
    with _connect_client(address) as client:
        if not _count_threads(client):
            logger.warning("The scheduler has no workers yet. Waiting for one.")
            _await_request(client, partial(client.wait_for_workers, 1))
        try:
            check_workers = partial(
                client.run, _find_worker_error, __version__, [str(path) for path in shared_paths]
            )
            worker_errors = [
                worker_error
                for worker_error in _await_request(client, check_workers).values()
                if worker_error
            ]
        except ImportError as error:
            worker_errors = [f"lacks nuclens ({format_error(error)})"]
        if worker_errors:
            raise UsageError(
                f"A worker {worker_errors[0]}. All need this environment, and "
                "the images and run directory at the same paths."
            )
        yield DaskExecutor(client)


def _find_worker_error(version: str, paths: list[str]) -> str:
    if version != __version__:
        return f"has nuclens {__version__}, not {version}"
    return next((f"cannot see {path}" for path in paths if not Path(path).exists()), "")


def _run_job(pickled_function: bytes, pickled_job: bytes) -> Any:
    return _unpickle_function(pickled_function)(pickle.loads(pickled_job))


# Cache the unpickled function, so that a worker reuses its loaded model across jobs.
_unpickle_function = lru_cache(maxsize=2)(pickle.loads)
