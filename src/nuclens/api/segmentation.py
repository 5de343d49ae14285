"""Segment and measure nuclei: `segment` and `measure`."""

from collections.abc import Mapping
from typing import Any, Unpack, overload

import numpy as np

from nuclens.api.inputs import discover_source, is_array, list_image_sources, to_path
from nuclens.api.options import (
    PathLike,
    Paths,
    RunOptions,
    SegmentOptions,
    document_options,
)
from nuclens.api.settings import read_config_options, resolve_settings
from nuclens.core.array_types import Array
from nuclens.core.errors import UsageError
from nuclens.core.parallel import resolve_worker_count
from nuclens.images.discovery import Discovery
from nuclens.pipeline.run_creation import Segmentation, check_run_directory, create_run, segment_in_memory
from nuclens.runs.directory import RunDirectory
from nuclens.runs.run import Run


@overload
def segment(
    source: Array | Paths, output: None = None, **options: Unpack[SegmentOptions]
) -> Segmentation: ...
@overload
def segment(source: Paths, output: PathLike, **options: Unpack[SegmentOptions]) -> Run: ...
@document_options(SegmentOptions)
def segment(
    source: Array | Paths, output: PathLike | None = None, **options: Unpack[SegmentOptions]
) -> Segmentation | Run:
    """Segment and measure nuclei.

    If `output` is None, `source` must be one image, the result is a `Segmentation`, and no file is written.
    Otherwise `source` is any number of files and directories, and the result is a `Run`, whose `failures`
    list the images that could not be read.

    Parameters
    ----------
    source
        An array, or the paths of files or directories.
    output
        The run directory. Cached results for the same images and settings are reused.

    Returns
    -------
    Segmentation or Run
        A `Segmentation` if `output` is None, and otherwise a `Run`.

    Raises
    ------
    UsageError
        If an option is invalid. It is raised before processing starts.
    InputError
        If `output` is None and the image cannot be read.
    """
    return _process_source(source, None, output, options, SegmentOptions)


@overload
def measure(
    source: Array | Paths,
    masks: Array | PathLike,
    output: None = None,
    *,
    manual: bool = False,
    **options: Unpack[RunOptions],
) -> Segmentation: ...
@overload
def measure(
    source: Paths, masks: PathLike, output: PathLike, *, manual: bool = False, **options: Unpack[RunOptions]
) -> Run: ...
@document_options(RunOptions)
def measure(
    source: Array | Paths,
    masks: Array | PathLike,
    output: PathLike | None = None,
    *,
    manual: bool = False,
    **options: Unpack[RunOptions],
) -> Segmentation | Run:
    """Measure the nuclei in another tool's masks, as `segment` does, preserving their label values.

    Parameters
    ----------
    source, output
        As in `segment`.
    masks
        A directory with a mask named after each image, or one image's mask as a file or an array.
    manual
        Whether a person drew every outline. Each then has a quality of 1, so no ranker filters it.

    Returns
    -------
    Segmentation or Run
        A `Segmentation` if `output` is None, and otherwise a `Run`.

    Raises
    ------
    UsageError
        If an option is invalid. It is raised before processing starts.
    InputError
        If `output` is None and the image or its mask cannot be read.
    """
    return _process_source(source, masks, output, options, RunOptions, manual=manual)


def _process_source(
    source: Array | Paths,
    masks: Array | PathLike | None,
    output: PathLike | None,
    options: Mapping[str, Any],
    declaration: type,
    *,
    manual: bool = False,
) -> Segmentation | Run:
    mask_array = np.asarray(masks) if is_array(masks) else None
    masks_path = None if is_array(masks) else masks
    settings = resolve_settings(
        options, declaration, **read_config_options(options, declaration), masks=masks_path, manual=manual
    )
    worker_count = resolve_worker_count(options.get("workers"))
    directory = None if output is None else RunDirectory(to_path(output))
    if directory:
        if is_array(source) or mask_array is not None:
            raise UsageError("A run directory records files. Save the array first, or omit `output`.")
        check_run_directory(directory, settings)
    elif options.get("scheduler"):
        raise UsageError("A cluster writes to a run directory. Pass `output`.")
    # A run stores the skipped files and the warnings, which are otherwise logged.
    discovery = (
        discover_source(source, settings) if directory else Discovery(list_image_sources(source, settings))
    )
    sources = discovery.sources
    if config_options := read_config_options(options, declaration, [source.id for source in sources]):
        settings = resolve_settings(options, declaration, **config_options, masks=masks_path, manual=manual)
    if directory is None:
        if len(sources) > 1:
            raise UsageError(
                f"The source holds {len(sources)} images. Pass `output`, a directory for their results."
            )
        return segment_in_memory(sources[0], settings, mask_array, worker_count, options.get("on_progress"))
    from nuclens.reporting.run_outputs import write_run_outputs  # Slow to import, and arrays do not need it.

    with create_run(
        discovery,
        settings,
        directory,
        worker_count=worker_count,
        scheduler_address=options.get("scheduler"),
        on_progress=options.get("on_progress"),
    ) as pipeline:
        return write_run_outputs(pipeline).run
