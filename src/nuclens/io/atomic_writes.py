"""Atomic file writes, which never leave a partially written file at the target path."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path that is renamed to `path` if the block succeeds, and deleted otherwise.

    The caller creates a file at the temporary path, or a directory if `path` does not exist yet. Missing
    parent directories are created.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{hashlib.sha256(os.fsencode(path.name)).hexdigest()[:16]}.part")
    try:
        yield temporary_path
        temporary_path.replace(path)
    finally:
        remove_path(temporary_path)


def remove_path(path: Path) -> None:
    """Delete a file or a directory tree, if it exists."""
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    """Write indented JSON atomically. Paths become strings, and non-finite numbers raise `ValueError`."""
    with write_atomically(path) as temporary_path:
        json_text = json.dumps(content, indent=2, allow_nan=False, default=os.fspath)
        temporary_path.write_text(json_text + "\n", "utf-8")
