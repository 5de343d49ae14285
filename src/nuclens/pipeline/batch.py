"""Process a list of images, and store the results in a run directory."""

import logging
import math
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import dropwhile, groupby

from nuclens.core.array_types import Progress, ProgressCallback
from nuclens.core.errors import InputError
from nuclens.core.messages import summarize_failures
from nuclens.images.discovery import ImageSource
from nuclens.images.image import Image
from nuclens.io.hashing import PartialHasher
from nuclens.pipeline.column_validation import check_column_names
from nuclens.pipeline.executors import Executor, ThreadExecutor, requires_serial_processing
from nuclens.pipeline.image_pipeline import (
    check_content,
    compute_labels_key,
    describe_implausible_pixel_sizes,
    drop_implausible_pixel_size,
    process_image,
)
from nuclens.pipeline.label_sources import LabelSource
from nuclens.pipeline.labeled_image import PipelineConfig, compute_expansion_px, select_measured_channels
from nuclens.runs.directory import RunDirectory
from nuclens.runs.editor import RunEditor
from nuclens.runs.image_locator import hash_source_files, hash_source_mtimes
from nuclens.runs.manifest import FailedImage, ProcessedImage, Stage, WaitingImage, WarningSource
from nuclens.runs.manifest_store import write_regions
from nuclens.runs.run import Run
from nuclens.runs.stage_cache import DiskCache, hash_plane, load_label_entry

logger = logging.getLogger(__name__)

_MAX_CONCURRENT_IMAGE_VALUES = 1 << 24
"""Images with more pixel values (over all channels and planes) are processed serially, to limit memory."""


@dataclass(frozen=True)
class _ImageJob:
    image: Image
    record: WaitingImage
    labels_key: str
    file_channels: tuple[str, ...]


@dataclass(frozen=True)
class _JobResult:
    record: ProcessedImage
    implausible_diameter_um: float | None


class _ProgressAccumulator:
    """Sums the progress of images that are processed concurrently."""

    def __init__(self, image_count: int, on_progress: ProgressCallback | None) -> None:
        self._image_count = image_count
        self._on_progress = on_progress
        self._fractions: dict[str, float] = defaultdict(float)
        self._completed_total = 0.0
        self._lock = threading.Lock()

    def report_fraction(self, image_id: str, fraction: float) -> None:
        with self._lock:
            self._completed_total += fraction - self._fractions[image_id]
            self._fractions[image_id] = fraction
            if self._on_progress:
                self._on_progress(Progress(image_id, round(self._completed_total, 6), self._image_count))


class Batch:
    """Processes `sources` into the run of `editor`. A failed image does not abort the batch."""

    def __init__(
        self,
        sources: Sequence[ImageSource],
        label_source: LabelSource,
        config: PipelineConfig,
        editor: RunEditor,
        on_progress: ProgressCallback | None,
    ) -> None:
        self._sources = {source.id: source for source in sources}
        self._label_source = label_source
        self._config = config
        self._editor = editor
        self._progress = _ProgressAccumulator(len(sources), on_progress)
        self._unreported_failures: dict[str, str] = {}
        self._implausible_diameters_um: dict[str, float] = {}
        previous_inputs = editor.manifest.inputs if editor.manifest else ()
        # Keep the previous cache keys in the manifest, so that their files are deleted when superseded.
        previous_keys = {image.id: image.stage_keys for image in previous_inputs}
        self._records: dict[str, WaitingImage | FailedImage | ProcessedImage] = {
            source.id: WaitingImage(
                id=source.id,
                files=tuple(path.absolute() for path in source.files),
                id_suffix=source.id_suffix,
                linked_files=tuple(path.absolute() for path in source.linked_files),
                location=source.location,
                stage_keys=previous_keys.get(source.id, {}),
            )
            for source in sources
        }

    def process_images(self, empty_run: Run, executor: Executor) -> Run:
        """Return `empty_run` with the records of all images. Its manifest on disk is still unfinished.

        Raises
        ------
        InputError
            If no image can be decoded and the directory holds earlier labels. The directory is not modified.
        UsageError
            If a threshold or a heading of the sample sheet conflicts with the channel names.
        """
        directory = self._editor.directory
        jobs = self._open_images()
        self._report_failures()
        if jobs:
            settings = self._config.settings
            channel_names = {
                name: None for job in jobs for name in select_measured_channels(job.image, settings)
            }
            check_column_names(empty_run.samples.columns, list(channel_names), settings)
        current_ids = [
            job.record.id
            for job in jobs
            if load_label_entry(directory, job.record.id, job.labels_key, restore_archived=True)
        ]
        if not current_ids and any(directory.labels_directory.glob("*")):
            jobs = list(dropwhile(lambda job: not self._try_decode_image(job), jobs))
            if not jobs:
                self._report_failures()
                raise InputError(f"No image could be read, so {directory.path} is unchanged.")
        self._editor.update_manifest(empty_run.with_manifest(inputs=tuple(self._records.values())).manifest)
        write_regions(directory, empty_run.samples)
        self._editor.archive_stale_labels(current_ids)
        for is_serial, group in groupby(jobs, partial(self._is_serial, executor=executor)):
            self._run_jobs(list(group), executor, is_serial=is_serial)
        self._report_failures()
        run = empty_run.with_manifest(inputs=tuple(self._records.values()))
        self._editor.archive_stale_labels([image.id for image in run.images])
        warnings = [
            warning.message for warning in run.manifest.warnings if warning.source is WarningSource.SEGMENT
        ]
        warnings += describe_implausible_pixel_sizes(self._implausible_diameters_um, self._config.settings)
        for message in warnings:
            logger.warning("%s", message)
        return run.with_warnings(WarningSource.SEGMENT, warnings)

    def _open_images(self) -> list[_ImageJob]:
        """Open every image, record the failures, and return a job for each readable image.

        All headers are read first, so that ambiguous files are reported before any image is processed.
        """
        jobs = []
        hash_file = PartialHasher()
        for source in self._sources.values():
            try:
                image = source.open_image()
                # Called only to validate `expand_um` against the pixel size; raises `InputError`.
                compute_expansion_px(image.info, self._config.settings)
                labels_key = compute_labels_key(image, self._label_source, hash_file)
                record_fields = self._records[source.id].get_common_fields()
                record_fields |= {
                    "partial_hashes": hash_source_files(source, hash_file),
                    "mtime_hash": hash_source_mtimes(source, hash_file),
                }
            except InputError as error:
                self._record_failure(source.id, error)
            else:
                file_channels = tuple(part.channel for part in source.parts if part.channel is not None)
                jobs.append(_ImageJob(image, WaitingImage(**record_fields), labels_key, file_channels))
                self._records[source.id] = jobs[-1].record
        return jobs

    def _try_decode_image(self, job: _ImageJob) -> bool:
        """Return whether the nuclear channel of `job` decodes to intensities, and record a failure if not."""
        try:
            with job.image:
                check_content(job.image, self._label_source, self._config.settings)
                hash_plane(job.image.nuclear)  # Called only to decode every tile.
        except InputError as error:
            self._record_failure(job.record.id, error)
            return False
        return True

    def _is_serial(self, job: _ImageJob, executor: Executor) -> bool:
        """Return whether `job` must not run concurrently with other images.

        The limits for shared file handles and `_MAX_CONCURRENT_IMAGE_VALUES` apply only to local threads,
        because each Dask worker has its own file handles and memory.
        """
        source = self._sources[job.record.id]
        is_local = isinstance(executor, ThreadExecutor)
        if requires_serial_processing(
            job.image.info.shape, shares_open_file=is_local and bool(source.id_suffix)
        ):
            return True
        value_count = sum(math.prod(part.raster.shape) for part in source.parts)
        return is_local and value_count > _MAX_CONCURRENT_IMAGE_VALUES

    def _run_jobs(self, jobs: list[_ImageJob], executor: Executor, *, is_serial: bool) -> None:
        """Run `jobs` on `executor`, in parallel over tiles if `is_serial`, and otherwise over images."""
        is_in_process = is_serial or isinstance(executor, ThreadExecutor)
        process_job = partial(
            _process_job,
            RunDirectory(self._editor.directory.path.absolute()),
            self._label_source,
            self._config,
            executor if is_serial else ThreadExecutor(executor.worker_count),
            self._progress.report_fraction if is_in_process else None,
        )
        results: Iterable[_JobResult | InputError]
        results = map(process_job, jobs) if is_serial else executor.map(process_job, jobs)
        for job, result in zip(jobs, results, strict=True):
            if isinstance(result, InputError):
                self._record_failure(job.record.id, result)
            else:
                self._records[job.record.id] = result.record
                if result.implausible_diameter_um is not None:
                    self._implausible_diameters_um[job.record.id] = result.implausible_diameter_um
                self._progress.report_fraction(job.record.id, 1)

    def _report_failures(self) -> None:
        """Log the failures since the previous call, with one line per cause."""
        for line in summarize_failures(self._unreported_failures.items()):
            logger.error("%s", line)
        self._unreported_failures.clear()

    def _record_failure(self, image_id: str, error: InputError) -> None:
        self._unreported_failures[image_id] = str(error)
        self._records[image_id] = FailedImage(**self._records[image_id].get_common_fields(), error=str(error))
        self._progress.report_fraction(image_id, 1)


def _process_job(
    directory: RunDirectory,
    label_source: LabelSource,
    config: PipelineConfig,
    executor: Executor,
    report_fraction: Callable[[str, float], None] | None,
    job: _ImageJob,
) -> _JobResult | InputError:
    """Process one image in this process or on a Dask worker, and return its record.

    An `InputError` is returned instead of raised, so that the remaining jobs still run.
    """
    info = job.image.info

    def on_progress(fraction: float) -> None:
        if report_fraction:
            report_fraction(info.id, fraction)

    on_progress(0)
    cache = DiskCache(directory, info.id, info.shape, {Stage.SEGMENT: job.labels_key})
    try:
        with (
            job.image,
            process_image(
                lambda: nullcontext(job.image),
                label_source,
                cache,
                executor,
                config,
                pixels_key=job.record.mtime_hash,
                on_progress=on_progress,
            ) as labeled_image,
        ):
            nuclei = labeled_image.measure_nuclei()
            assert cache.label_entry is not None
            info = drop_implausible_pixel_size(job.image, cache.label_entry, config.settings).info
            record = ProcessedImage(
                **job.record.model_copy(update={"stage_keys": cache.keys}).get_common_fields(),
                shape=info.shape,
                plane_count=info.plane_count,
                channel_names=info.channel_names,
                channel_names_source=info.channel_names_source,
                axes=info.axes,
                nuclear_channel=info.nuclear_channel,
                pixel_size_um=info.pixel_size_um,
                file_grouping=info.file_grouping,
                scene_name=info.scene,
                nucleus_count=len(nuclei),
                diameter_px=cache.label_entry.diameter_px,
                nuclear_checksum=cache.label_entry.nuclear_checksum,
                measured_columns=tuple(nuclei.columns),
                file_channels=job.file_channels,
            )
            return _JobResult(record, cache.label_entry.implausible_diameter_um)
    except InputError as error:
        return error
