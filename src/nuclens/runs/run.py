"""Read a finished run, without locking or modifying its directory."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from operator import itemgetter
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from nuclens.core.array_types import ColumnTable
from nuclens.core.column_table import (
    batch_tables,
    concatenate_tables,
    count_rows,
    join_by_label,
    select_rows,
    sort_by_label,
)
from nuclens.core.errors import InputError, UsageError
from nuclens.core.messages import format_examples
from nuclens.gene_position.settings import Probe
from nuclens.gene_position.spot_columns import fill_spot_defaults, select_signals
from nuclens.io.output_layout import RUN_FILE
from nuclens.io.tables import LazyTable
from nuclens.measurement.schema import (
    GRADE_COLUMN,
    HASH_COLUMN,
    LEADING_NUCLEUS_COLUMNS,
    MANUAL_COLUMN,
    RADIAL_COLUMNS,
    SHAPE_COLUMNS,
    SPOT_COLUMNS,
    Origin,
    get_origin_column,
)
from nuclens.phenotyping.thresholds import MarkerThreshold, add_positive_flags, resolve_thresholds
from nuclens.quality.grades import aggregate_grades
from nuclens.runs.directory import RunDirectory
from nuclens.runs.grade_store import GradeTable, read_grades
from nuclens.runs.manifest import (
    SPOT_STAGES,
    FailedImage,
    ProcessedImage,
    RunManifest,
    RunWarning,
    Stage,
    WaitingImage,
    WarningSource,
)
from nuclens.runs.manifest_store import read_manifest, read_sample_table
from nuclens.samples.sample_table import SampleTable

type ImageChunk = tuple[ProcessedImage, ColumnTable]
"""An image record, and a chunk of that image's rows of nuclei.csv."""


@dataclass(frozen=True)
class Run:
    """The results in a run directory.

    Attributes
    ----------
    folder
        The paths within the run: `folder.labels(image_id)` and `folder.report`.
    """

    folder: RunDirectory
    manifest: RunManifest = field(repr=False)
    samples: SampleTable = field(repr=False)
    memory_tables: Mapping[tuple[str, Stage], LazyTable] = field(default_factory=dict, repr=False)
    """Tables that are missing on disk and were recomputed, by image id and stage."""

    @cached_property
    def record(self) -> dict[str, Any]:
        """The content of run.json."""
        return self.manifest.to_dict()

    @cached_property
    def images(self) -> list[ProcessedImage]:
        """The records of the images that were processed."""
        return [image for image in self.manifest.inputs if isinstance(image, ProcessedImage)]

    @property
    def failures(self) -> dict[str, str]:
        """The error message of each image that failed, by image id."""
        return {image.id: image.error for image in self.manifest.inputs if isinstance(image, FailedImage)}

    @property
    def spot_failures(self) -> dict[str, str]:
        """The error message of each image whose spots `fish` could not measure, by image id."""
        return {image.id: image.spot_error for image in self.images if image.spot_error}

    @cached_property
    def images_with_spots(self) -> list[ProcessedImage]:
        """The records of the images that `fish` measured."""
        return [image for image in self.images if self.list_probes(image)]

    @property
    def has_spot_conditions(self) -> bool:
        """Whether the spots have technical conditions and a calibration, which format version 1 lacks."""
        return all(Stage.SPOT_CONDITIONS in image.stage_keys for image in self.images_with_spots)

    @property
    def is_calibrated(self) -> bool:
        """Whether the run has at least one image, and every image has a pixel size."""
        return bool(self.images) and all(image.pixel_size_um.value for image in self.images)

    @cached_property
    def grades(self) -> GradeTable:
        """The reviewers' grades."""
        return GradeTable(read_grades(self.folder.grades))

    @cached_property
    def marker_names(self) -> list[str]:
        """The names of the channels that were measured in any image."""
        if not self.manifest.settings.markers:
            return list(dict.fromkeys(image.nuclear_channel_name for image in self.images))
        return list(dict.fromkeys(name for image in self.images for name in image.channel_names))

    @cached_property
    def thresholds(self) -> list[MarkerThreshold]:
        """The thresholds of `--positive`."""
        levels = self.manifest.settings.positive if self.images else {}
        return resolve_thresholds(levels, self.marker_names, has_cells=True)

    @cached_property
    def columns(self) -> list[str]:
        """The columns of nuclei.csv."""
        column_names = [*LEADING_NUCLEUS_COLUMNS, *SHAPE_COLUMNS]
        column_names += dict.fromkeys(name for image in self.images for name in image.measured_columns)
        column_names += [threshold.flag_column for threshold in self.thresholds]
        column_names.append(self.origin_column)
        if self.grades.image_ids:
            column_names.append(GRADE_COLUMN)
        if self.manifest.probes:
            column_names += self.open_table(self.images_with_spots[0], Stage.SPOT_PATTERNS).columns
        return [name for name in dict.fromkeys([*column_names, *self.samples.columns]) if name != HASH_COLUMN]

    @property
    def origin_column(self) -> str:
        """The name of the column that says who made each outline."""
        return get_origin_column(self.samples.columns)

    @property
    def spot_columns(self) -> list[str]:
        """The columns of spots.csv."""
        return [*SPOT_COLUMNS, *self._sheet_columns_of_spots]

    def get_image(self, image_id: str) -> ProcessedImage:
        """Return the record of the image `image_id`, or raise `UsageError` if it has no results."""
        for image in self.images:
            if image.id == image_id:
                return image
        raise UsageError(
            f"{self.folder.path} has no image {image_id!r}. "
            f"Its images are {format_examples([image.id for image in self.images])}."
        )

    def list_probes(self, image: ProcessedImage) -> tuple[Probe, ...]:
        """Return the probes whose spots `image` has."""
        return () if image.spot_error else self.manifest.probes

    def list_required_stages(self, image: ProcessedImage) -> list[Stage]:
        """Return the stages whose tables are required to read the nuclei and spots of `image`."""
        stages = [image.measurement_stage, Stage.QUALITY]
        if self.list_probes(image):
            stages += (
                SPOT_STAGES
                if Stage.SPOT_CONDITIONS in image.stage_keys
                else [Stage.SPOTS, Stage.SPOT_PATTERNS]
            )
        return stages

    def read_nuclei(self) -> pd.DataFrame:
        """Return the content of nuclei.csv, at full precision."""

        def read_table(run: Run) -> pd.DataFrame:
            tables = [table for table, _ in run.read_batches()] or [pd.DataFrame()]
            return pd.concat(tables, ignore_index=True).reindex(columns=run.columns)

        return self._read_or_reload(read_table)

    def read_spots(self) -> pd.DataFrame:
        """Return the content of spots.csv, at full precision.

        Raises
        ------
        UsageError
            If `nuclens.fish` has not been run.
        """

        def read_table(run: Run) -> pd.DataFrame:
            run.check_has_spots()
            return run.join_spots(run.read_chunks(["on_border"]))

        return self._read_or_reload(read_table)

    def check_has_spots(self) -> None:
        """Raise `UsageError` unless the run has probes."""
        if not self.manifest.probes:
            raise UsageError(f"{self.folder.path} has no spots. Detect them with `nuclens fish` first.")

    def open_table(self, image: ProcessedImage, stage: Stage) -> LazyTable:
        """Return the table of one `stage` for `image`. Its file is opened when it is read."""
        if (image.id, stage) in self.memory_tables:
            return self.memory_tables[image.id, stage]
        return LazyTable(self.folder.get_result_path(stage, image.id, image.stage_keys[stage]))

    def read_image_chunks(
        self, image: ProcessedImage, columns: Collection[str] | None = None
    ) -> Iterator[ColumnTable]:
        """Yield the rows of nuclei.csv for one image, with their outline hashes, in chunks of bounded size.

        Parameters
        ----------
        columns
            The measurements to read, besides label and position; None reads all. Quality, origin, grades,
            spot counts and the sample sheet's columns are always included.
        """
        joined_stages = [Stage.QUALITY, Stage.SPOT_PATTERNS] if self.list_probes(image) else [Stage.QUALITY]
        joined_tables = [self.open_table(image, stage).read_columns() for stage in joined_stages]
        column_names, thresholds = None, self.thresholds
        if columns is not None:
            requested_columns = {"label", "x_px", "y_px", HASH_COLUMN, *columns}
            column_names = [name for name in image.measured_columns if name in requested_columns]
            thresholds = [threshold for threshold in thresholds if threshold.column in requested_columns]
        for chunk in self.open_table(image, image.measurement_stage).read_chunks(column_names):
            nuclei = add_positive_flags(reduce(join_by_label, joined_tables, chunk), thresholds)
            origins = np.array([self.manifest.settings.origin.value], object).repeat(count_rows(nuclei))
            if image.corrections:
                origins[nuclei.pop(MANUAL_COLUMN)] = Origin.MANUAL.value
            nuclei[self.origin_column] = origins
            nuclei = self.samples.annotate_nuclei(image.id, nuclei)
            if image.spot_error and self.manifest.probes:
                pattern_columns = self.open_table(self.images_with_spots[0], Stage.SPOT_PATTERNS).columns
                nuclei = dict.fromkeys(pattern_columns, np.full(count_rows(nuclei), np.nan)) | nuclei
            if image.id in self.grades.image_ids:
                grades = self.grades.find_grades(image.id, nuclei[HASH_COLUMN])
                nuclei[GRADE_COLUMN] = aggregate_grades(grades, "mean")
            elif self.grades.image_ids:
                nuclei[GRADE_COLUMN] = np.full(count_rows(nuclei), np.nan)
            yield nuclei

    def read_image_nuclei(self, image: ProcessedImage, columns: Collection[str] | None = None) -> ColumnTable:
        """Return all chunks of `read_image_chunks` as one table."""
        return concatenate_tables(self.read_image_chunks(image, columns))

    def read_chunks(self, columns: Collection[str] | None = None) -> Iterator[ImageChunk]:
        """Yield the chunks of `read_image_chunks` for every image."""
        for image in self.images:
            for chunk in self.read_image_chunks(image, columns):
                yield image, chunk

    def read_batches(self) -> Iterator[tuple[pd.DataFrame, Sequence[ImageChunk]]]:
        """Yield `(table, chunks)` for batches of nuclei, where `table` is the concatenation of `chunks`."""
        for chunks in batch_tables(self.read_chunks(), itemgetter(1)):
            yield pd.DataFrame(concatenate_tables(table for _, table in chunks), copy=False), chunks

    def read_image_spots(self, image: ProcessedImage, *, include_rejected: bool = False) -> ColumnTable:
        """Return the spots of one image, sorted by the label of their nucleus.

        With `include_rejected`, the result also has the candidates whose `rejection` is not empty.
        """
        if image.spot_error:
            return select_rows(self.read_image_spots(self.images_with_spots[0]), slice(0))
        spots = fill_spot_defaults(self.open_table(image, Stage.SPOTS).read_columns())
        return spots if include_rejected else select_signals(spots)

    def join_spots(self, chunks: Iterable[ImageChunk]) -> pd.DataFrame:
        """Return the rows of spots.csv for the nuclei in `chunks`.

        Spots of a nucleus on the image's border have no radial position, because its outline is truncated.
        """
        nucleus_columns = {name: name for name in ("image", "label", "quality", "on_border")}
        nucleus_columns |= self._sheet_columns_of_spots
        tables = []
        for image, nuclei in chunks:
            spots = self.read_image_spots(image)
            parent_nuclei = sort_by_label(
                {name: nuclei[source_column] for name, source_column in nucleus_columns.items()}
            )
            tables.append(
                join_by_label(
                    select_rows(spots, np.isin(spots["label"], parent_nuclei["label"])), parent_nuclei
                )
            )
        spot_table = pd.DataFrame(concatenate_tables(tables), columns=self.spot_columns)
        spot_table.loc[spot_table["on_border"], list(RADIAL_COLUMNS)] = np.nan
        return spot_table

    def with_manifest(self, **changes: object) -> Self:
        """Return a copy whose manifest fields are replaced by `changes`. No file is written."""
        assert changes.keys() <= RunManifest.model_fields.keys()
        return replace(self, manifest=self.manifest.model_copy(update=changes))

    def with_images(self, images: Iterable[ProcessedImage]) -> Self:
        """Return a copy in which `images` replace the records that have their ids."""
        images_by_id = {image.id: image for image in images}
        return self.with_manifest(
            inputs=tuple(images_by_id.get(image.id, image) for image in self.manifest.inputs)
        )

    def with_warnings(self, source: WarningSource, messages: Iterable[str]) -> Self:
        """Return a copy in which `messages` replace the stored warnings of `source`."""
        kept_warnings = [warning for warning in self.manifest.warnings if warning.source is not source]
        new_warnings = [RunWarning(source=source, message=message) for message in dict.fromkeys(messages)]
        return self.with_manifest(warnings=(*kept_warnings, *new_warnings))

    def with_samples(self, samples: SampleTable) -> Self:
        """Return a copy whose sample table is `samples`."""
        run = self.with_manifest(sample_columns=samples.columns, sample_rows=samples.list_rows_by_image())
        return replace(run, samples=samples)

    @property
    def _sheet_columns_of_spots(self) -> dict[str, str]:
        """The sample sheet's columns, by their name in spots.csv."""
        return {f"sheet_{name}" if name in SPOT_COLUMNS else name: name for name in self.samples.columns}

    def _read_or_reload(self, read_table: Callable[[Run], pd.DataFrame]) -> pd.DataFrame:
        """Return `read_table(self)`, and retry once with the reloaded run on `InputError`.

        A later command may have deleted tables that this instance's manifest lists.
        """
        try:
            return read_table(self)
        except InputError:
            return read_table(load_run(self.folder))


def find_run_directory(path: Path) -> RunDirectory:
    """Return the run at `path`, which is its directory or its run.json, or raise `UsageError`."""
    directory = RunDirectory(path.parent if path.name == RUN_FILE else path)
    if not directory.manifest.exists():
        raise UsageError(
            f"{path} is not a run: it has no {RUN_FILE}. Make one with `nuclens segment` or `measure`."
        )
    return directory


def load_run(directory: RunDirectory, manifest: RunManifest | None = None) -> Run:
    """Return the run in `directory`. If `manifest` is None, it is read from run.json.

    Raises
    ------
    UsageError
        If the run is unfinished, or all its images failed.
    """
    manifest = manifest or read_manifest(directory)
    if any(isinstance(image, WaitingImage) for image in manifest.inputs):
        raise UsageError(f"{directory.path} is unfinished. Repeat the command that made it, which resumes.")
    run = Run(directory, manifest, read_sample_table(directory, manifest))
    if not run.images:
        raise UsageError(
            f"{directory.path} has no results, because all its images failed. Its report lists the causes."
        )
    return run
