"""Full and sampled content hashes of files and directories."""

import hashlib
import os
from functools import cache
from itertools import groupby
from pathlib import Path

import xxhash

_SYSTEM_FILES = {".DS_Store", "Thumbs.db", "desktop.ini"}
_SAMPLE_BLOCK_COUNT = 32
_SAMPLE_BLOCK_BYTES = 1024


def compute_partial_hash(path: Path, *, include_mtime: bool = True) -> str:
    """Return a 16-digit hexadecimal fingerprint that detects changes without reading the entire file.

    The hash includes the file size, the modification time if `include_mtime` is true, and 32 evenly spaced
    blocks of 1 KiB. For a Zarr store, it includes this metadata for every file, and the blocks are
    distributed over the files.
    """
    files = _list_files(path)
    stat_results = [file.stat() for file in files]
    metadata = " ".join(f"{stat.st_size} {include_mtime and stat.st_mtime_ns}" for stat in stat_results)
    digest = hashlib.sha256(metadata.encode())
    block_count = _SAMPLE_BLOCK_COUNT if files else 0
    blocks_by_file = groupby(range(block_count), lambda block_index: len(files) * block_index // block_count)
    for file_index, block_indices in blocks_by_file:
        with files[file_index].open("rb", buffering=0) as file:
            for block_index in block_indices:
                file.seek(stat_results[file_index].st_size * block_index // block_count)
                digest.update(file.read(_SAMPLE_BLOCK_BYTES))
    return digest.hexdigest()[:16]


class PartialHasher:
    """A `compute_partial_hash` that remembers its results, for the duration of one command.

    All images of an OME-Zarr plate share one store, so hashing it for each image would take quadratic time.
    """

    def __init__(self) -> None:
        self._hash_file = cache(compute_partial_hash)

    def __call__(self, path: Path, *, include_mtime: bool = True) -> str:
        """Return the partial hash that `path` had when it was first passed."""
        return self._hash_file(path, include_mtime=include_mtime)


def hash_contents(path: Path) -> str:
    """Return a checksum of every byte of a file, or of every name and byte in a directory."""
    digest = xxhash.xxh3_128()
    for member in _list_files(path):
        digest.update(os.fsencode(member.relative_to(path).as_posix()))
        with member.open("rb", buffering=0) as file:
            hashlib.file_digest(file, lambda: digest)
    return digest.hexdigest()


def _list_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    return sorted(member for member in path.rglob("*") if member.is_file() and not _is_system_file(member))


def _is_system_file(path: Path) -> bool:
    return path.name in _SYSTEM_FILES or path.name.startswith("._")
