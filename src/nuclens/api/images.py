"""Inspect and crop images before segmentation: `inspect` and `sample`."""

from __future__ import annotations  # `inspect.signature` must not evaluate TYPE_CHECKING imports.

from collections.abc import Sequence
from typing import TYPE_CHECKING, Unpack

from nuclens.api.inputs import discover_source, list_image_sources, to_path
from nuclens.api.options import (
    ExecutionOptions,
    InputOptions,
    PathLike,
    Paths,
    document_options,
    select_given_options,
)
from nuclens.core.arguments import to_integer
from nuclens.core.array_types import Array, ProgressCallback
from nuclens.core.errors import UsageError
from nuclens.core.parallel import resolve_worker_count
from nuclens.images.image import ReadOptions
from nuclens.images.inspection import Inspection, inspect_images

if TYPE_CHECKING:
    import pandas as pd

_MAX_REGION_COUNT = 200
_MAX_REGION_SIDE_PX = 2048


@document_options(InputOptions)
def inspect(source: Array | Paths, **read_options: Unpack[InputOptions]) -> Inspection:
    """Report how `segment` would read these images, without segmenting them.

    Parameters
    ----------
    source
        An array, or the paths of files or directories.

    Returns
    -------
    Inspection
        The axes, channels and pixel size of each image, each with the source of its value, and the use of
        every file.

    Raises
    ------
    UsageError
        If an option is invalid, or `source` holds no image.
    """
    options = ReadOptions(**select_given_options(read_options))
    return inspect_images(discover_source(source, options), check_content=options.check_content)


@document_options(InputOptions, ExecutionOptions)
def sample(
    image: Paths,
    output: PathLike,
    *,
    count: int = 8,
    size_px: int | None = None,
    fields: Sequence[tuple[int, int, int, int]] = (),
    diameter_px: float | None = None,
    workers: int | None = None,
    on_progress: ProgressCallback | None = None,
    **read_options: Unpack[InputOptions],
) -> pd.DataFrame:
    """Crop regions to annotate, from sparse tissue to dense, and the fields around them.

    Parameters
    ----------
    image
        The paths of fields or slides. Each image, and each scene of a file, is sampled separately.
    output
        The directory for `regions` (the nuclear channel), `fields` (all channels), an empty `truth`, and a
        table and an overview of each image.
    count
        The number of regions for each image. 0 crops the given fields only.
    size_px
        The side length of a region in pixels. By default 256, or more for large nuclei.
    fields
        The x, y, width and height in pixels of the fields to crop, within which the regions are then chosen.
        By default each region's field has twice the region's side length.
    diameter_px
        The typical nucleus diameter in pixels. By default, it is estimated for each image.

    Returns
    -------
    pandas.DataFrame
        A row for each region, with its name, position and density.

    Raises
    ------
    UsageError
        If an option is invalid, or `output` already contains crops of one of the images.
    InputError
        If an image cannot be read or has too few nuclei. The other images are still cropped.
    """
    from nuclens.api.settings import resolve_settings
    from nuclens.pipeline.region_sampling import MIN_SIDE_PX, SamplingSettings, sample_regions
    from nuclens.reporting.overlays import write_region_overview

    settings = resolve_settings(read_options, diameter_px=diameter_px)
    count = to_integer("--count", count)
    min_count = 0 if fields else 1
    if not min_count <= count <= _MAX_REGION_COUNT:
        raise UsageError(f"--count must be between {min_count} and {_MAX_REGION_COUNT}; got {count}.")
    if size_px is not None:
        size_px = to_integer("--size", size_px)
        if not MIN_SIDE_PX <= size_px <= _MAX_REGION_SIDE_PX:
            raise UsageError(
                f"--size must be between {MIN_SIDE_PX} and {_MAX_REGION_SIDE_PX}; got {size_px}."
            )
    sampling_settings = SamplingSettings(
        count, size_px, fields, settings.diameter_px, resolve_worker_count(workers)
    )
    sources = list_image_sources(image, settings)
    return sample_regions(sources, to_path(output), sampling_settings, write_region_overview, on_progress)
