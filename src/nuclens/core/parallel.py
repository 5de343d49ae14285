"""Worker counts, and an ordered parallel map with bounded memory use."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

import cv2

from nuclens.core.errors import UsageError


def count_cores() -> int:
    """Return the number of CPU cores available to this process, respecting container and affinity limits."""
    return cv2.getNumberOfCPUs()


def resolve_worker_count(requested_count: int | None) -> int:
    """Return `requested_count` limited to the available cores, or the core count if it is None.

    Raises
    ------
    UsageError
        If `requested_count` is less than 1.
    """
    if requested_count is not None and requested_count < 1:
        raise UsageError(f"--workers {requested_count} is not valid. Pass 1 or more.")
    return min(requested_count or count_cores(), count_cores())


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], worker_count: int
) -> Iterator[Result]:
    """Yield `function(item)` for each item in order, computed in `worker_count` threads.

    At most `worker_count` results are buffered ahead of the consumer. Closing the iterator cancels the
    pending calls.
    """
    if worker_count == 1:  # The calling thread can be interrupted by Ctrl-C, unlike a worker thread.
        yield from map(function, items)
        return
    with ThreadPoolExecutor(worker_count) as executor:
        try:
            yield from executor.map(function, items, buffersize=worker_count)
        finally:
            executor.shutdown(cancel_futures=True)
