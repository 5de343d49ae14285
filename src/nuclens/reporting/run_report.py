"""The report of a run: counts, image metadata, quality, markers and overlays."""

from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from nuclens.core.array_types import Array
from nuclens.core.column_table import concatenate_tables
from nuclens.core.errors import InputError
from nuclens.core.messages import group_by_cause
from nuclens.core.sequences import select_spaced_indices
from nuclens.io.label_images import open_labels
from nuclens.pipeline.run_pipeline import RunPipeline
from nuclens.pipeline.run_summary import RunSummary
from nuclens.quality.selection import MAX_REJECTED_GRADE, MIN_ACCEPTED_GRADE
from nuclens.reporting.html_output import RgbColor, render_template
from nuclens.reporting.overlays import LOW_QUALITY_RGB, OUTLINE_RGB, Overlay, draw_image_overlays
from nuclens.reporting.plate_maps import PlateMap, build_plate_maps
from nuclens.runs.manifest import ProcessedImage
from nuclens.runs.run import Run
from nuclens.runs.stage_cache import load_overview

if TYPE_CHECKING:
    from nuclens.reporting.gene_position_report import GenePositionSection

MAX_OVERLAY_IMAGES = 48
"""The maximum number of images with overlays, which limits the file size of the report."""
_MAX_QUALITY_CURVES = 48
_HISTOGRAM_BIN_COUNT = 40
_AXIS_LIMIT_MANTISSAS = (1.5, 2, 2.5, 3, 4, 5, 7.5, 10, 15)
_OVERLAY_COLUMN_DTYPES = {
    "label": np.uint32,
    "x_px": np.float32,
    "y_px": np.float32,
    "quality": np.float32,
    "diameter_px": np.float32,
}
"""The 32-bit dtypes of the overlay columns, which limit memory use for a slide with millions of nuclei."""


@dataclass(frozen=True)
class _Histogram:
    """Counts in equal bins from 0 to `upper_limit`. The last bin includes all larger values."""

    counts: list[int]
    upper_limit: float


@dataclass(frozen=True)
class _ImageSection:
    """The report's content for one image. `overlay_error` is set if the image could not be read."""

    record: ProcessedImage
    nucleus_count: int
    median_diameter: float | None
    overlays: list[Overlay] = field(default_factory=list)
    overlay_error: str | None = None


@dataclass(frozen=True)
class _RunContext:
    """The variables of run_report.html and of the sections that it includes."""

    run: Run
    summary: RunSummary
    images: list[_ImageSection]
    diameter_histogram: _Histogram | None
    marker_histograms: dict[str, _Histogram]
    quality_curves: dict[str, Array]
    gene_position: GenePositionSection | None
    failures_by_cause: dict[str, list[tuple[str, str]]]
    plate_maps: dict[str, list[PlateMap]]
    outline_palette: tuple[RgbColor, RgbColor] = (OUTLINE_RGB, LOW_QUALITY_RGB)
    min_accepted_grade: float = MIN_ACCEPTED_GRADE
    max_rejected_grade: float = MAX_REJECTED_GRADE


def write_run_report(pipeline: RunPipeline, summary: RunSummary, path: Path) -> None:
    """Write the HTML report of `pipeline.run`, whose aggregates are `summary`, to `path`."""
    run = pipeline.run
    overlay_image_ids = {
        run.images[index].id for index in select_spaced_indices(len(run.images), MAX_OVERLAY_IMAGES)
    }
    build_section = partial(_build_image_section, pipeline, summary, overlay_image_ids)
    image_sections = list(pipeline.create_image_executor(run.images).map(build_section, run.images))
    diameters = [summary.distributions.get_diameters(image.id) for image in run.images]
    curves = list(summary.ranking.curves.items()) if summary.ranking else []
    gene_position = None
    if summary.ranking and (run.manifest.probes or run.manifest.comparison):
        # This module imports Matplotlib, which is slow.
        from nuclens.reporting.gene_position_report import build_gene_position_section

        gene_position = build_gene_position_section(pipeline, summary)
    context = _RunContext(
        run=run,
        summary=summary,
        images=image_sections,
        diameter_histogram=_compute_histogram(np.concatenate(diameters)) if diameters else None,
        marker_histograms={
            column: histogram
            for column, marker_values in summary.distributions.get_marker_values().items()
            if (histogram := _compute_histogram(marker_values))
        },
        quality_curves=dict(
            curves[index] for index in select_spaced_indices(len(curves), _MAX_QUALITY_CURVES)
        ),
        gene_position=gene_position,
        failures_by_cause=group_by_cause(run.failures.items()),
        plate_maps=build_plate_maps(summary),
    )
    render_template("run_report.html", path, context)


def _build_image_section(
    pipeline: RunPipeline, summary: RunSummary, overlay_image_ids: set[str], image: ProcessedImage
) -> _ImageSection:
    diameters = summary.distributions.get_diameters(image.id)
    median_diameter = float(np.median(diameters)) if len(diameters) else None
    nucleus_count = summary.distributions.nucleus_counts[image.id]
    if image.id not in overlay_image_ids:
        return _ImageSection(image, nucleus_count, median_diameter)
    run = pipeline.run
    nuclei = concatenate_tables(
        {name: chunk[name].astype(dtype) for name, dtype in _OVERLAY_COLUMN_DTYPES.items()}
        for chunk in run.read_image_chunks(image, ["diameter_px"])
    )
    try:
        with (
            pipeline.locator.open_image(image) as source,
            open_labels(run.folder.labels(image.id), image.shape) as labels,
        ):
            overview = load_overview(run.folder, image.id, image.stage_keys)
            overlays = draw_image_overlays(source.nuclear, labels, pd.DataFrame(nuclei, copy=False), overview)
    except InputError as error:  # The measurements remain valid if the image file has since been removed.
        return _ImageSection(image, nucleus_count, median_diameter, overlay_error=str(error))
    return _ImageSection(image, nucleus_count, median_diameter, overlays)


def _compute_histogram(values: Array) -> _Histogram | None:
    """Bin `values` up to a round limit above the 99.5th percentile. Return None if no value is positive."""
    values = values[np.isfinite(values)]
    if not len(values):
        return None
    upper_quantile = float(np.quantile(values, 0.995) or values.max())
    if upper_quantile <= 0:
        return None
    decade = 10 ** np.floor(np.log10(upper_quantile))
    upper_limit = next(
        mantissa * decade for mantissa in _AXIS_LIMIT_MANTISSAS if mantissa * decade > upper_quantile
    )
    bin_counts, _ = np.histogram(values.clip(0, upper_limit), _HISTOGRAM_BIN_COUNT, (0, upper_limit))
    return _Histogram(bin_counts.tolist(), upper_limit)
