"""The stage of `sample`: crop regions to annotate, from the sparsest tissue to the densest."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd

from nuclens.core.array_types import Plane, Progress, ProgressCallback, Shape, Window
from nuclens.core.errors import InputError, UsageError
from nuclens.core.parallel import map_in_threads
from nuclens.core.sequences import select_spaced_indices
from nuclens.core.windows import (
    align_window,
    expand_window,
    get_full_window,
    get_window_shape,
    sort_quasirandomly,
    to_local_window,
)
from nuclens.images.discovery import ImageSource
from nuclens.images.image import Image
from nuclens.io.files import normalize_name
from nuclens.io.outputs import OutputDirectory
from nuclens.io.tables import write_csv
from nuclens.io.writers.ome_tiff import write_ome_tiff
from nuclens.pipeline.label_sources import FractionCallback
from nuclens.segmentation.base import SegmentationPlan
from nuclens.segmentation.network.segmenter import NetworkSegmenter
from nuclens.segmentation.tiling import measure_areas_in_tile

MIN_SIDE_PX = 32
_MAX_FIELD_SIDE_PX = 8192
_DEFAULT_SIDE_PX = 256
_NUCLEI_PER_SIDE = 14
_SIDE_STEP_PX = 64
_MAX_CANDIDATES = 300
_MIN_NUCLEI = 5
_CANDIDATE_COLUMNS = ["x_px", "y_px", "nuclei_found"]

type OverviewWriter = Callable[[Path, Plane, Sequence[Window], Sequence[Window]], None]
"""Writes an image file that shows the fields and the regions on the nuclear channel."""


@dataclass(frozen=True)
class SamplingSettings:
    """The options of `nuclens.sample`, which documents them."""

    region_count: int
    side_px: int | None
    fields: Sequence[tuple[int, int, int, int]]
    diameter_px: float | None
    worker_count: int


def sample_regions(
    sources: Sequence[ImageSource],
    directory: Path,
    settings: SamplingSettings,
    write_overview: OverviewWriter,
    on_progress: ProgressCallback | None,
) -> pd.DataFrame:
    """Write the regions and fields of each image to `directory`, and return a row for each region.

    Raises
    ------
    UsageError
        If a field is out of bounds, or `directory` already contains crops of an image.
    InputError
        If an image cannot be read or has too few nuclei. The other images are still cropped.
    """
    stems = [source.id.replace("/", "_") for source in sources]
    _check_stems(stems, directory)
    for source in sources if settings.fields else []:
        # An unreadable image is reported by the main loop below.
        with suppress(InputError), source.open_image() as image:
            _to_field_windows(settings.fields, image.info.shape)  # Called only to validate the bounds.

    def report_fraction(index: int, fraction: float) -> None:
        if on_progress:
            on_progress(Progress(stems[index], index + fraction, len(stems)))

    region_tables = []
    error_messages = []
    for index, (source, stem) in enumerate(zip(sources, stems, strict=True)):
        try:
            with (
                source.open_image() as image,
                OutputDirectory(directory, stores_checksums=False).replace_files() as staging_directory,
            ):
                regions = _choose_regions(image, stem, settings, partial(report_fraction, index))
                region_tables.append(
                    _write_crops(image, staging_directory / stem, regions, settings, write_overview)
                )
            (directory / "truth").mkdir(exist_ok=True)
        except InputError as error:
            error_messages.append(str(error))
    if error_messages:
        if region_tables:
            error_messages.append(f"The other {len(region_tables)} were sampled.")
        raise InputError("\n".join(error_messages))
    return pd.concat(region_tables, ignore_index=True)


def _check_stems(stems: Sequence[str], directory: Path) -> None:
    for stem, image_count in Counter(map(normalize_name, stems)).items():
        if image_count > 1:
            raise UsageError(
                f"{image_count} images would be called {stem}. Sample them into separate directories."
            )
    for stem, suffix in product(stems, (".csv", ".jpg")):
        if (directory / (stem + suffix)).exists():
            raise UsageError(f"{directory} already has {stem}{suffix}. Pass a new directory to -o.")


def _to_field_windows(fields: Sequence[tuple[int, int, int, int]], shape: Shape) -> list[Window]:
    for x, y, width, height in fields:
        is_inside = min(x, y) >= 0 and x + width <= shape[1] and y + height <= shape[0]
        if not (is_inside and min(width, height) >= MIN_SIDE_PX and max(width, height) <= _MAX_FIELD_SIDE_PX):
            raise UsageError(
                f"--field {x},{y},{width},{height} is not valid. Pass X,Y,WIDTH,HEIGHT in pixels, "
                f"with sides of {MIN_SIDE_PX} to {_MAX_FIELD_SIDE_PX}, within {shape[1]} x {shape[0]}."
            )
    return [(slice(y, y + height), slice(x, x + width)) for x, y, width, height in fields]


def _choose_regions(
    image: Image, stem: str, settings: SamplingSettings, on_progress: FractionCallback
) -> pd.DataFrame:
    """Return `_CANDIDATE_COLUMNS` and `size_px` for regions at evenly spaced ranks of density."""
    if not settings.region_count:
        return pd.DataFrame({name: [] for name in _CANDIDATE_COLUMNS}).assign(size_px=0)
    shape = image.info.shape
    search_windows = _to_field_windows(settings.fields, shape) or [get_full_window(shape)]
    with closing(NetworkSegmenter(None, settings.worker_count)) as segmenter:
        plan = segmenter.create_plan(
            image.nuclear, diameter_px=settings.diameter_px, pixel_size_um=image.info.pixel_size_um.value
        )
        step_count = round(_NUCLEI_PER_SIDE * (plan.diameter_px.value or 0) / _SIDE_STEP_PX)
        side_px = settings.side_px or max(_DEFAULT_SIDE_PX, step_count * _SIDE_STEP_PX)
        side_px = min(
            side_px,
            *(length for search_window in search_windows for length in get_window_shape(search_window)),
        )
        candidates = _find_candidates(
            plan, shape, search_windows, side_px, settings.worker_count, on_progress
        )
    if candidates.empty:
        raise InputError(
            f"{stem}: no square of {side_px} px holds {_MIN_NUCLEI} nuclei. Check --channel and --size."
        )
    sorted_candidates = candidates.sort_values("nuclei_found", kind="stable")
    if settings.region_count > 1:
        ranks = select_spaced_indices(len(sorted_candidates), settings.region_count)
    else:
        ranks = [len(sorted_candidates) // 2]
    return sorted_candidates.iloc[ranks].reset_index(drop=True).assign(size_px=side_px)


def _find_candidates(
    plan: SegmentationPlan,
    shape: Shape,
    search_windows: Sequence[Window],
    side_px: int,
    worker_count: int,
    on_progress: FractionCallback,
) -> pd.DataFrame:
    """Return the origin and nucleus count of disjoint squares within `search_windows`.

    Squares with fewer than `_MIN_NUCLEI` nuclei are omitted.
    """

    def list_centered_starts(span: slice) -> range:
        return range(span.start + (span.stop - span.start) % side_px // 2, span.stop - side_px + 1, side_px)

    def count_nuclei(square: Window) -> int:
        window = align_window(expand_window(square, plan.grid_px, shape), plan.grid_px, shape)
        areas_px = measure_areas_in_tile(plan.segment_window(window).labels, to_local_window(square, window))
        return int(np.count_nonzero(areas_px))

    origins = dict.fromkeys(
        origin
        for search_window in search_windows
        for origin in product(*map(list_centered_starts, search_window))
    )
    squares = sort_quasirandomly([_to_square(x, y, side_px) for y, x in origins])
    nucleus_counts = map_in_threads(count_nuclei, squares, worker_count)
    candidates: list[tuple[int, int, int]] = []
    for done_count, ((rows, columns), nucleus_count) in enumerate(
        zip(squares, nucleus_counts, strict=True), 1
    ):
        is_disjoint = all(
            max(abs(rows.start - y), abs(columns.start - x)) >= side_px for x, y, _ in candidates
        )
        if nucleus_count >= _MIN_NUCLEI and is_disjoint:
            candidates.append((columns.start, rows.start, nucleus_count))
        on_progress(max(done_count / len(squares), len(candidates) / _MAX_CANDIDATES))
        if len(candidates) == _MAX_CANDIDATES:
            break
    return pd.DataFrame(candidates, columns=_CANDIDATE_COLUMNS)


def _to_square(x: int, y: int, side_px: int) -> Window:
    return slice(y, y + side_px), slice(x, x + side_px)


def _write_crops(
    image: Image,
    base_path: Path,
    regions: pd.DataFrame,
    settings: SamplingSettings,
    write_overview: OverviewWriter,
) -> pd.DataFrame:
    """Write the crops, the overview and the table, with `base_path.name` as the file name prefix."""
    info = image.info
    directory = base_path.parent
    stem = base_path.name

    def write_crop(subdirectory: str, window: Window, channel_indices: Sequence[int]) -> str:
        """Write the crop of `window` and return its name, which encodes its position for `benchmark`."""
        height, width = get_window_shape(window)
        crop_name = f"{stem}_x{window[1].start}_y{window[0].start}_w{width}_h{height}"
        pixels = np.stack([image.channels[index][window] for index in channel_indices])
        channel_names = [info.channel_names[index] for index in channel_indices]
        write_ome_tiff(
            directory / subdirectory / f"{crop_name}.ome.tif", pixels, channel_names, info.pixel_size_um.value
        )
        return crop_name

    squares = [_to_square(*row) for row in regions[["x_px", "y_px", "size_px"]].to_numpy().tolist()]
    fields = _to_field_windows(settings.fields, info.shape)
    padded_windows = [
        expand_window(square, get_window_shape(square)[0] // 2, info.shape) for square in squares
    ]
    for field in fields or padded_windows:
        write_crop("fields", field, range(len(image.channels)))
    write_overview(directory / f"{stem}.jpg", image.nuclear, fields, squares)
    region_table = regions.assign(density=regions["nuclei_found"] / regions["size_px"] ** 2 * 1e5)
    region_table.insert(
        0, "region", [write_crop("regions", square, [info.nuclear_channel.value]) for square in squares]
    )
    region_table.insert(0, "number", region_table.index + 1)
    region_table.insert(0, "image", info.id)
    write_csv(directory / f"{stem}.csv", list(region_table.columns), [region_table])
    return region_table
