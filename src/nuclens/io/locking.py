"""Exclusive locks between processes, on local disks and on network file systems."""

import errno
import logging
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, SoftFileLease, Timeout

from nuclens.core.errors import NuclensError

logger = logging.getLogger(__name__)

LEASE_DURATION_S = 30.0
"""The time in seconds after which a lease that is not renewed expires, so that any host can acquire it."""

_UNSUPPORTED_ERRNOS = {errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP, errno.EINVAL}


def is_writable(directory: Path) -> bool:
    """Return whether a file can be created in `directory`. `os.access` ignores Windows permissions."""
    probe_path = directory / f".{uuid.uuid4().hex}"
    try:
        probe_path.touch()
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS):
            raise
        return False
    probe_path.unlink()
    return True


def supports_file_locks(directory: Path) -> bool:
    """Return whether the file system of `directory` supports locks. Lustre and some NFS mounts do not."""
    if sys.platform == "win32":
        return True
    import fcntl
    import os

    descriptor = os.open(directory, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return error.errno not in _UNSUPPORTED_ERRNOS
    finally:
        os.close(descriptor)
    return True


@contextmanager
def acquire_lock(path: Path) -> Iterator[None]:
    """Hold the lock file `path`, or a lease file next to it if the file system has no locks.

    If the holding process is killed, a lock can be acquired again immediately. A lease can be acquired
    immediately on the same host, and after `LEASE_DURATION_S` on another host.

    Raises
    ------
    TimeoutError
        If a running process holds the lock.
    """
    lock = FileLock(path, blocking=False, thread_local=False, fallback_to_soft=False)
    try:
        lock.acquire()
    except OSError as error:
        if error.errno not in _UNSUPPORTED_ERRNOS:
            raise
    else:
        try:
            yield
        finally:
            lock.release()
        return
    with acquire_lease(path.with_name(f"{path.name}.lease")):
        yield


@contextmanager
def acquire_lease(path: Path) -> Iterator[None]:
    """Hold the lease file `path`, waiting until an abandoned lease has expired."""
    lease = SoftFileLease(path, lease_duration=LEASE_DURATION_S, thread_local=False)
    try:
        lease.acquire(timeout=LEASE_DURATION_S / 10)
    except Timeout:
        logger.warning("Waiting up to %.0f s for the lock %s to expire.", 1.2 * LEASE_DURATION_S, path)
        lease.acquire(timeout=1.2 * LEASE_DURATION_S)
    try:
        yield
    finally:
        lease.release()
    if lease.compromise:
        raise NuclensError(
            f"Another process took over the lock {path} while this one was suspended. Run the command again."
        )
