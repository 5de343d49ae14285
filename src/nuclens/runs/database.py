"""Connections to the SQLite databases that hold users' work."""

import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from urllib.parse import quote

from nuclens.core.errors import UsageError, format_error
from nuclens.core.serialization import check_format_version
from nuclens.io.locking import acquire_lease, is_writable, supports_file_locks

_BUSY_TIMEOUT_S = 20


@contextmanager
def open_database(path: Path, format_version: int, schema: str | None = None) -> Iterator[sqlite3.Connection]:
    """Yield a connection to the database at `path`, within a transaction.

    The script `schema` is executed if the database is empty. On a file system without file locks, a lease
    file replaces SQLite's locking.

    Raises
    ------
    UsageError
        If the database is damaged or not writable, or is newer than `format_version`.
    """
    try:
        with ExitStack() as resources:
            has_locks = supports_file_locks(path.parent)
            if not has_locks and is_writable(path.parent):
                resources.enter_context(acquire_lease(path.with_name(f".{path.name}.lease")))
            location = path if has_locks else f"file://{quote(bytes(path.absolute()))}?nolock=1"
            database = sqlite3.connect(location, timeout=_BUSY_TIMEOUT_S, uri=not has_locks)
            resources.enter_context(closing(database))
            version = read_version(database)
            check_format_version(path, version, format_version)
            if schema and not version:
                database.executescript(schema)
            with database:
                yield database
    except sqlite3.Error as error:
        raise UsageError(
            f"{path}: {format_error(error)}. Restore the file, or make its directory writable."
        ) from error


def read_version(database: sqlite3.Connection) -> int:
    """Return the format version of `database`, which is 0 until its schema has been created."""
    return int(database.execute("PRAGMA user_version").fetchone()[0])
