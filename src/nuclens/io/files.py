"""Find the input files in directories, and normalize their names."""

import re
import unicodedata
from collections.abc import Callable, Collection, Iterator, Sequence
from enum import StrEnum
from pathlib import Path

from nuclens.core.errors import UsageError, format_error
from nuclens.io.output_layout import ARCHIVE_DIRECTORY, CHECKSUMS_FILE, RUN_ENTRY_NAMES, RUN_FILE

_SYSTEM_DIRECTORIES = {"__MACOSX", "$RECYCLE.BIN", "@eaDir", "System Volume Information"}


class SkipReason(StrEnum):
    """The reason why an entry of an input directory is not read. The value is stored in run.json."""

    SYSTEM_FILE = "hidden or system file"
    OWN_OUTPUT = "output of nuclens"
    OTHER_FORMAT = "not an image format"
    THUMBNAIL = "thumbnail"
    PROJECTION = "stored projection of planes that are read"
    CORRECTION_IMAGE = "dark-frame or shading reference"
    DERIVED_IMAGE = "composite, mask or thumbnail of another image"


type SkipCallback = Callable[[Path, SkipReason], object]


def find_files(
    inputs: Sequence[Path], suffixes: Collection[str], on_skip: SkipCallback = lambda path, reason: None
) -> dict[Path, Path]:
    """Expand files and directories into a collection of files without duplicates.

    Parameters
    ----------
    inputs
        Files, which are always included, and directories, which are searched recursively in natural sort
        order. The search skips hidden entries, system directories and the outputs of nuclens.
    suffixes
        The values of `get_format_suffix` that the search accepts.
    on_skip
        Called for each file or directory that the search skips.

    Returns
    -------
    dict
        Maps each file to the root directory that its image id is relative to. A Zarr store is one file.

    Raises
    ------
    UsageError
        If an input does not exist or a directory cannot be listed.
    """
    unique_files: dict[Path, tuple[Path, Path]] = {}
    for input_path in inputs:
        if not input_path.exists():
            raise UsageError(f"{input_path}: no such file or directory. Check the path.")
        if _is_plain_directory(input_path):
            root = input_path
            paths = list(_walk_directory(input_path, suffixes, on_skip, set()))
        else:
            root = input_path.parent
            paths = [input_path]
        for path in paths:
            unique_files.setdefault(path.parent.resolve() / path.name, (path, root))
    return dict(unique_files.values())


def is_zarr(path: Path) -> bool:
    """Return whether `path` is a Zarr group or array, in format version 2 or 3."""
    return any((path / name).exists() for name in (".zgroup", ".zarray", "zarr.json"))


def get_format_suffix(path: Path) -> str:
    """Return the lowercase suffix that identifies the file format, which is ".zarr" for any directory."""
    if path.name.lower().endswith(".geojson.gz"):
        return ".geojson.gz"
    return ".zarr" if path.is_dir() else path.suffix.lower()


def get_image_format(path: Path) -> str:
    """Return the lowercase suffix of `path`, with one spelling for .tif and .tiff, and for .jpg and .jpeg."""
    suffix = path.suffix.lower()
    return {".tiff": ".tif", ".jpeg": ".jpg"}.get(suffix, suffix)


def _is_plain_directory(path: Path) -> bool:
    return path.is_dir() and not is_zarr(path)


def _walk_directory(
    directory: Path, suffixes: Collection[str], on_skip: SkipCallback, visited_directories: set[Path]
) -> Iterator[Path]:
    if directory.resolve() in visited_directories:
        return
    visited_directories.add(directory.resolve())
    try:
        paths = sorted(directory.iterdir(), key=lambda path: get_natural_sort_key(path.name))
    except OSError as error:
        raise UsageError(
            f"{directory}: {format_error(error)}. Make it readable, or pass the other directories explicitly."
        ) from error
    for path in paths:
        if path.name.startswith(".") or path.name in _SYSTEM_DIRECTORIES:
            on_skip(path, SkipReason.SYSTEM_FILE)
        elif not _is_plain_directory(path):
            if get_format_suffix(path) in suffixes:
                yield path
            else:
                on_skip(path, SkipReason.OTHER_FORMAT)
        elif _contains_outputs(path):
            on_skip(path, SkipReason.OWN_OUTPUT)
        else:
            yield from _walk_directory(path, suffixes, on_skip, visited_directories)


def _contains_outputs(directory: Path) -> bool:
    """Return whether `directory` is a part of a run, or the archive of any output directory."""
    if directory.name == ARCHIVE_DIRECTORY and directory.with_name(CHECKSUMS_FILE).exists():
        return True
    return directory.name in RUN_ENTRY_NAMES and directory.with_name(RUN_FILE).exists()


def get_natural_sort_key(name: str) -> list[str]:
    """Return a case-insensitive sort key that compares numbers by value, so field2 precedes field10."""
    return [re.sub(r"\d+", lambda digits: digits[0].zfill(20), name.casefold()), name]


def strip_extension(name: str) -> str:
    """Remove the extension from a file name, including compound ones such as .ome.tif and .geojson.gz."""
    return re.sub(
        r"(?<=.)(\.ome|\.companion(?=\.ome$)|\.geojson(?=\.gz))?\.\w+$", "", name, flags=re.IGNORECASE
    )


def normalize_name(name: str) -> str:
    """Normalize case, Unicode form and separators, so names that collide on Windows or macOS are equal."""
    return unicodedata.normalize("NFC", name).replace("\\", "/").casefold()
