"""Convert the arrays, paths and runs that callers pass."""

import os
from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, TypeIs

from nuclens.api.options import PathLike, Paths
from nuclens.core.array_types import Array, ProgressCallback
from nuclens.core.errors import UsageError
from nuclens.core.parallel import resolve_worker_count
from nuclens.images.discovery import (
    Discovery,
    ImageSource,
    discover_images,
    discover_inputs,
    split_time_points,
)
from nuclens.images.image import ImagePart, ReadOptions
from nuclens.io.readers.raster import wrap_array

if TYPE_CHECKING:  # These modules are slow to import, and `inspect` does not need them.
    from nuclens.pipeline.run_pipeline import RunPipeline
    from nuclens.runs.run import Run


def is_array(source: object) -> TypeIs[Array]:
    """Return whether `source` is a numeric array of any library, as opposed to a collection of paths."""
    return hasattr(source, "shape") and getattr(getattr(source, "dtype", None), "kind", "O") not in "OU"


def to_path(path: PathLike) -> Path:
    """Return `path` with a leading ~ expanded."""
    return Path(path).expanduser()


def list_paths(source: Paths) -> list[Path]:
    """Return one path or several as a list, or raise `UsageError` if `source` holds anything else."""
    paths = list(source) if isinstance(source, Iterable) and not isinstance(source, str) else [source]
    if not all(isinstance(path, str | os.PathLike) for path in paths):
        raise UsageError("The source is not an image. Pass one array, or the paths of files or directories.")
    return list(map(to_path, paths))


def list_image_sources(source: Array | Paths, read_options: ReadOptions) -> list[ImageSource]:
    """Return the images in an array, or in files and directories. Only their headers are read."""
    if not is_array(source):
        return discover_images(list_paths(source), read_options)
    array_source = ImageSource("image", (), read_options, [ImagePart(wrap_array(source))], "an array")
    return [
        replace(time_point, id=time_point.id + time_point.id_suffix)
        for time_point in split_time_points(array_source)
    ]


def discover_source(source: Array | Paths, read_options: ReadOptions) -> Discovery:
    """Return the images of `list_image_sources` with the skipped files and the warnings, and log nothing."""
    if is_array(source):
        return Discovery(list_image_sources(source, read_options))
    return discover_inputs(list_paths(source), read_options)


def open_pipeline(
    run: Run | PathLike,
    images: Paths | None = None,
    workers: int | None = None,
    on_progress: ProgressCallback | None = None,
    *,
    lock: bool = False,
    allow_missing_images: bool = False,
    update: bool = True,
) -> AbstractContextManager[RunPipeline]:
    """Call `open_run_pipeline` with the arguments that the public functions share."""
    from nuclens.pipeline.run_pipeline import open_run_pipeline

    return open_run_pipeline(
        to_path(run) if isinstance(run, str | os.PathLike) else run.folder.path,
        resolve_worker_count(workers),
        search_paths=list_paths(images) if images else [],
        on_progress=on_progress,
        lock=lock,
        allow_missing_images=allow_missing_images,
        update=update,
    )
