"""The stage of `export`: write a run's nuclei in other tools' formats."""

import json
import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated

import numpy as np

from nuclens import __version__
from nuclens.core.array_types import Array, Plane
from nuclens.core.column_table import count_rows, select_rows, sort_by_label
from nuclens.core.errors import InputError, UsageError, format_error
from nuclens.core.parallel import map_in_threads
from nuclens.core.serialization import StoredModel, check_format_version, declare_json_key
from nuclens.core.windows import get_full_window, make_tile_grid
from nuclens.io.atomic_writes import write_json
from nuclens.io.output_layout import EXPORT_FILE, check_output_directory
from nuclens.io.outputs import OutputDirectory
from nuclens.io.writers.qupath import NucleusPolygons, write_geojson
from nuclens.measurement.bounding_boxes import find_bounding_boxes
from nuclens.measurement.expansion import expand_labels, get_expansion_margin
from nuclens.measurement.object_groups import group_boxes_by_tile, read_object_group
from nuclens.measurement.polygons import trace_polygons
from nuclens.measurement.schema import COMPARTMENTS, MARKER_MEASURES
from nuclens.pipeline.labeled_image import LabeledImage, compute_expansion_px
from nuclens.pipeline.run_pipeline import RunPipeline
from nuclens.runs.manifest import ProcessedImage
from nuclens.runs.run import Run
from nuclens.segmentation.tiling import count_concurrent_tiles

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
_TILE_PX = 2048
_MAX_TRACING_THREADS = 2


class ExportManifest(StoredModel):
    """The content of export.json: the files in its directory that were exported from one run."""

    format_version: Annotated[int, declare_json_key("format_version")] = FORMAT_VERSION
    nuclens_version: Annotated[str, declare_json_key("nuclens_version")] = __version__
    run_path: Annotated[str, declare_json_key("run")]
    file_names: Annotated[list[str], declare_json_key("files")]


@dataclass(frozen=True)
class ImageExporter:
    """An export format with files per image.

    `write_image` receives the path of the first file, and returns the paths of all files it wrote.
    """

    suffix: str
    write_image: Callable[[Run, ProcessedImage, LabeledImage, Path], list[Path]]


@dataclass(frozen=True)
class TableExporter:
    """A format with one file for the whole run."""

    suffix: str
    write_table: Callable[[Run, Path], None]


def export_run(pipeline: RunPipeline, format_name: str, directory: Path) -> list[Path]:
    """Write the run to `directory` in one of `EXPORTERS`, and return the paths of the files.

    Earlier exports of this run in that format are replaced, or removed if they are obsolete.

    Raises
    ------
    UsageError
        If a file that is not an export of this run would be replaced. No file is modified.
    InputError
        If an image cannot be read. The other images are still exported.
    """
    run = pipeline.run
    exporter = EXPORTERS[format_name]
    stems = ["nuclei"] if isinstance(exporter, TableExporter) else [image.id for image in run.images]
    file_names = [stem + exporter.suffix for stem in stems]
    run_path = str(run.folder.path.resolve())
    check_output_directory(directory, EXPORT_FILE, file_names)
    exported_names = _read_exported_names(directory / EXPORT_FILE, run_path)
    _check_can_overwrite(directory, file_names, exported_names)
    obsolete_names = {name for name in exported_names if name.endswith(exporter.suffix)}
    with OutputDirectory(directory, EXPORT_FILE).replace_files(
        obsolete_names, kind=format_name
    ) as staging_directory:
        errors: list[InputError] = []
        if isinstance(exporter, TableExporter):
            exporter.write_table(run, staging_directory / file_names[0])
        else:
            file_names, errors = _export_images(pipeline, exporter, staging_directory)
        if errors:  # The previous export of an unreadable image may be its only copy.
            obsolete_names.clear()
        _check_can_overwrite(directory, file_names, exported_names)
        manifest = ExportManifest(
            run_path=run_path, file_names=sorted({*exported_names - obsolete_names, *file_names})
        )
        write_json(staging_directory / EXPORT_FILE, manifest.model_dump())
    if errors:
        for error in errors[:-1]:
            logger.error("%s", error)
        raise InputError(f"{errors[-1]} {len(stems) - len(errors)} of {len(stems)} images were exported.")
    return [directory / name for name in file_names]


def _export_images(
    pipeline: RunPipeline, exporter: ImageExporter, directory: Path
) -> tuple[list[str], list[InputError]]:
    def export_image(image: ProcessedImage, labeled_image: LabeledImage) -> list[Path]:
        return exporter.write_image(
            pipeline.run, image, labeled_image, directory / (image.id + exporter.suffix)
        )

    file_names = []
    errors = []
    for result in pipeline.try_map_images(export_image):
        if isinstance(result, InputError):
            errors.append(result)
        else:
            file_names += [path.relative_to(directory).as_posix() for path in result]
    return file_names, errors


def _read_exported_names(path: Path, run_path: str) -> set[str]:
    """Return the files that the export.json at `path` lists, if it belongs to the run at `run_path`."""
    if not path.exists():
        return set()
    try:
        manifest = ExportManifest.model_validate(json.loads(path.read_bytes()))
    except ValueError as error:
        raise UsageError(
            f"{path} is not valid ({format_error(error)}). Pass a new directory to -o."
        ) from error
    check_format_version(path, manifest.format_version, FORMAT_VERSION)
    return set(manifest.file_names) if manifest.run_path == run_path else set()


def _check_can_overwrite(directory: Path, file_names: Iterable[str], exported_names: set[str]) -> None:
    for name in file_names:
        if name not in exported_names and (directory / name).exists():
            raise UsageError(f"{directory / name} is not an export of this run. Pass a new directory to -o.")


def _write_geojson(run: Run, image: ProcessedImage, labeled_image: LabeledImage, path: Path) -> list[Path]:
    expansion_px = compute_expansion_px(image, run.manifest.settings)
    write_geojson(path, _trace_nuclei(run, image, labeled_image, expansion_px))
    return [path]


def _write_rois(run: Run, image: ProcessedImage, labeled_image: LabeledImage, path: Path) -> list[Path]:
    from nuclens.io.writers.imagej import write_roi_sets

    return write_roi_sets(path.parent, path.stem, _trace_nuclei(run, image, labeled_image, expansion_px=0))


def _write_ome_zarr(run: Run, image: ProcessedImage, labeled_image: LabeledImage, path: Path) -> list[Path]:
    from nuclens.io.writers.ome_zarr import write_ome_zarr

    with labeled_image.open_image() as pixels:
        write_ome_zarr(path, image.id, pixels.nuclear, labeled_image.labels, image.pixel_size_um.value)
    return [path]


def _write_h5ad(run: Run, path: Path) -> None:
    from nuclens.io.writers.h5ad import write_h5ad

    compartments = COMPARTMENTS if run.manifest.settings.expand_um else COMPARTMENTS[:1]
    layers = [compartment + measure for compartment in compartments for measure in MARKER_MEASURES]
    spatial_columns = ["x_um", "y_um"] if run.is_calibrated else ["x_px", "y_px"]
    tables = (table for table, _ in run.read_batches())
    write_h5ad(path, tables, run.columns, run.marker_names, layers, spatial_columns)


def _trace_nuclei(
    run: Run, image: ProcessedImage, labeled_image: LabeledImage, expansion_px: float
) -> Iterator[NucleusPolygons]:
    """Yield the rows of nuclei.csv with their polygons, and those of their cells if `expansion_px` is set."""
    labels = labeled_image.labels
    worker_count = labeled_image.executor.worker_count
    tiles = make_tile_grid(labels.shape, _TILE_PX)
    all_boxes = find_bounding_boxes(labels, tiles, count_concurrent_tiles(len(tiles), worker_count))
    for chunk in run.read_image_chunks(image):
        nucleus_table = sort_by_label({name: chunk[name] for name in run.columns if name in chunk})
        if not count_rows(nucleus_table):
            continue
        box_groups = group_boxes_by_tile(_select_boxes(all_boxes, nucleus_table["label"]), _TILE_PX)
        thread_count = min(worker_count, _MAX_TRACING_THREADS, len(box_groups))
        polygons = map_in_threads(partial(_trace_group, labels, expansion_px), box_groups, thread_count)
        for boxes, (nucleus_polygons, cell_polygons) in zip(box_groups, polygons, strict=True):
            yield NucleusPolygons(
                select_rows(nucleus_table, np.searchsorted(nucleus_table["label"], boxes[:, 0])),
                nucleus_polygons,
                cell_polygons,
            )


def _trace_group(labels: Plane, expansion_px: float, boxes: Array) -> tuple[Array, Array | None]:
    group = read_object_group(labels, boxes, get_expansion_margin(expansion_px))
    if not expansion_px:
        return trace_polygons(group), None
    cell_labels = expand_labels(group.labels, expansion_px)
    cell_boxes = find_bounding_boxes(cell_labels, [get_full_window(cell_labels.shape)], 1).astype(np.int64)
    cell_group = replace(group, labels=cell_labels, boxes=_select_boxes(cell_boxes, boxes[:, 0]))
    return trace_polygons(group), trace_polygons(cell_group)


def _select_boxes(boxes: Array, labels: Array) -> Array:
    """Return the rows of `boxes` for `labels`. Column 0 of `boxes` must contain ascending labels."""
    return boxes[np.searchsorted(boxes[:, 0], labels)]


EXPORTERS: dict[str, ImageExporter | TableExporter] = {
    "geojson": ImageExporter(".geojson", _write_geojson),
    "rois": ImageExporter(".zip", _write_rois),
    "h5ad": TableExporter(".h5ad", _write_h5ad),
    "ome-zarr": ImageExporter(".ome.zarr", _write_ome_zarr),
}
"""The export formats by name. Register a new format in this dict, and add its writer in `io/writers`."""
