"""Apply the pipeline to the images of a finished run."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Self

from nuclens.core.array_types import Progress, ProgressCallback
from nuclens.core.errors import InputError
from nuclens.io.label_images import open_labels
from nuclens.pipeline.column_validation import check_column_names
from nuclens.pipeline.corrected_image import CorrectedImage
from nuclens.pipeline.correction_sync import check_corrections_applied, sync_corrections
from nuclens.pipeline.executors import ThreadExecutor, requires_serial_processing
from nuclens.pipeline.image_pipeline import process_image
from nuclens.pipeline.label_sources import SegmenterLabelSource, create_feature_network
from nuclens.pipeline.labeled_image import LabeledImage, PipelineConfig, check_features_available
from nuclens.pipeline.spot_import import SpotImporter
from nuclens.runs.correction_store import read_edits
from nuclens.runs.editor import RunEditor, edit_run
from nuclens.runs.image_locator import ImageLocator
from nuclens.runs.label_files import is_label_file_current, is_label_file_edited, read_image_entry
from nuclens.runs.manifest import ProcessedImage, Stage
from nuclens.runs.run import Run, find_run_directory, load_run
from nuclens.runs.stage_cache import DiskCache, ReadOnlyDiskCache, StageCache, find_base_labels


@dataclass(frozen=True)
class RunPipeline:
    """A run with its image locator and feature network, for computing additional tables.

    Attributes
    ----------
    editor
        The editor that holds the run's lock. If None, new tables stay in memory and no file is written.
    """

    run: Run
    locator: ImageLocator
    feature_network: SegmenterLabelSource
    worker_count: int
    on_progress: ProgressCallback | None = None
    editor: RunEditor | None = None

    def with_run(self, run: Run) -> Self:
        """Return a copy of this pipeline for `run`, which is a modified copy of `self.run`."""
        return replace(self, run=run)

    def with_manifest(self, **changes: object) -> Self:
        """Return a copy with `changes` applied to the manifest, which is saved with the outputs."""
        return self.with_run(self.run.with_manifest(**changes))

    def locate_images(self) -> Self:
        """Return a copy with the current image file paths, or raise `InputError` if a file is missing."""
        return self.with_run(self.run.with_images(map(self.locator.relocate_record, self.run.images)))

    def update_tables(self, stale_stages: Collection[Stage] = ()) -> Self:
        """Verify the labels, and compute the tables of `stale_stages` and any that are missing or damaged."""
        pipeline, errors = self.try_update_tables(self.run.images, stale_stages)
        return pipeline._check_no_errors(errors)

    def try_update_tables(
        self, images: Sequence[ProcessedImage], stale_stages: Collection[Stage]
    ) -> tuple[Self, dict[str, InputError]]:
        """Apply `update_tables` to `images`. Return the result, and the error of each image that failed."""
        run = self.run
        probes = run.manifest.probes
        check_column_names(
            run.samples.columns, run.marker_names, run.manifest.settings, [probe.name for probe in probes]
        )
        check_features_available(run.manifest.ranker.features, probes)
        return self._recompute_images([image.without_stages(stale_stages) for image in images])

    def restore_missing_tables(self) -> Self:
        """Recompute the tables of each image that lacks a table of `run.list_required_stages`."""

        def has_tables(image: ProcessedImage) -> bool:
            return all(
                stage in image.stage_keys
                and self.run.folder.get_result_path(stage, image.id, image.stage_keys[stage]).exists()
                for stage in self.run.list_required_stages(image)
            )

        pipeline, errors = self._recompute_images(
            [image for image in self.run.images if not has_tables(image)]
        )
        return pipeline._check_no_errors(errors)

    @contextmanager
    def open_labeled_image(self, image: ProcessedImage) -> Iterator[LabeledImage]:
        """Yield the labels and tables of `image`, or raise `InputError` if the labels were edited."""
        directory = self.run.folder
        cache = self._create_cache(image)
        if cache.label_entry is None or not is_label_file_current(directory, image):
            raise self.create_labels_error(image)

        def apply_corrections(base: LabeledImage) -> LabeledImage:
            return CorrectedImage(
                **vars(replace(base, labels=corrected_labels)),
                base=base,
                read_edits=partial(read_edits, directory.corrections, image.revision_ids),
            )

        with (
            open_labels(directory.labels(image.id), image.shape) as corrected_labels,
            process_image(
                partial(self.locator.open_image, image),
                None,
                cache,
                ThreadExecutor(self.worker_count),
                self._create_config(image),
                pixels_key=image.mtime_hash,
                apply_corrections=apply_corrections if image.corrections else None,
            ) as labeled_image,
        ):
            yield labeled_image

    @contextmanager
    def open_uncorrected_image(self, image: ProcessedImage) -> Iterator[LabeledImage]:
        """Yield `image` with the labels that its segmenter or mask gave, even if its label file was edited.

        Only its labels and measurements may be read. `InputError` is raised if those labels are lost.
        """
        directory = self.run.folder
        cache = self._create_cache(image)
        cache.label_entry = read_image_entry(directory, image)
        if cache.label_entry is None or not find_base_labels(directory, image.id, cache.label_entry):
            raise self.create_labels_error(image)
        with cache.open_labels() as labels:
            yield LabeledImage(
                labels,
                partial(self.locator.open_image, image),
                cache,
                ThreadExecutor(self.worker_count),
                self._create_config(image),
                image.mtime_hash,
            )

    def create_labels_error(self, image: ProcessedImage) -> InputError:
        """Return the error for a label file of `image` that is missing or edited, with its remedy."""
        directory = self.run.folder
        path = directory.labels(image.id)
        command = f"nuclens correct {directory.path}"
        entry = read_image_entry(directory, image)
        is_edited = is_label_file_edited(directory, image)
        if entry and find_base_labels(directory, image.id, entry):
            if is_edited:
                return InputError(
                    f"{path} was edited. Store the edits with `{command}`, "
                    "or delete the file to discard them."
                )
            return InputError(f"{path} is missing or out of date. Restore it with `{command}`.")
        if is_edited:
            return InputError(
                f"{path} was edited, and the run has no copy of the original. Move the file to another "
                f"directory DIR, repeat the command that made the run, and then run `{command} --masks DIR`."
            )
        return InputError(
            f"The stored labels of {image.id} are missing. Repeat the command that made the run."
        )

    def map_images[Result](
        self,
        function: Callable[[ProcessedImage, LabeledImage], Result],
        images: Sequence[ProcessedImage] | None = None,
    ) -> Iterator[Result]:
        """Yield the result of `function` for each of `images`, by default all, in order."""
        for result in self.try_map_images(function, images):
            if isinstance(result, InputError):
                raise result
            yield result

    def try_map_images[Result](
        self,
        function: Callable[[ProcessedImage, LabeledImage], Result],
        images: Sequence[ProcessedImage] | None = None,
    ) -> Iterator[Result | InputError]:
        """Yield the same results as `map_images`, but yield each `InputError` instead of raising it."""
        images = self.run.images if images is None else images

        def apply_function(image: ProcessedImage) -> Result | InputError:
            try:
                with self.open_labeled_image(image) as labeled_image:
                    return function(image, labeled_image)
            except InputError as error:
                return error

        results = self.create_image_executor(images).map(apply_function, images)
        for done_count, (image, result) in enumerate(zip(images, results, strict=True), 1):
            if self.on_progress:
                self.on_progress(Progress(image.id, done_count, len(images)))
            yield result

    def create_image_executor(self, images: Sequence[ProcessedImage]) -> ThreadExecutor:
        """Return an executor that processes `images` concurrently if that is safe, and otherwise serially."""
        is_serial = any(
            requires_serial_processing(image.shape, shares_open_file=bool(image.id_suffix))
            for image in images
        )
        return ThreadExecutor(1 if is_serial else self.worker_count)

    @property
    def _writes_tables(self) -> bool:
        return self.editor is not None and self.editor.is_writable

    @cached_property
    def _spot_importer(self) -> SpotImporter:
        return SpotImporter(self.run.manifest.probes, self.run.manifest.inputs)

    def _create_cache(self, image: ProcessedImage) -> ReadOnlyDiskCache:
        cache_type = DiskCache if self._writes_tables else ReadOnlyDiskCache
        cache = cache_type(self.run.folder, image.id, image.shape, image.stage_keys)
        cache.corrections_key = image.corrections_key
        for stage in image.stage_keys:
            if (image.id, stage) in self.run.memory_tables:
                cache.memory_tables[stage] = self.run.memory_tables[image.id, stage]
        return cache

    def _create_config(self, image: ProcessedImage) -> PipelineConfig:
        manifest = self.run.manifest
        return PipelineConfig(
            manifest.settings,
            manifest.ranker,
            self.feature_network,
            self.run.list_probes(image),
            partial(self._spot_importer.read_points, image),
        )

    def _check_no_errors(self, errors: Mapping[str, InputError]) -> Self:
        if errors:
            raise next(iter(errors.values()))
        return self

    def _recompute_images(self, images: Sequence[ProcessedImage]) -> tuple[Self, dict[str, InputError]]:
        def get_cache(_: ProcessedImage, labeled_image: LabeledImage) -> StageCache:
            return labeled_image.cache

        updated_images = []
        errors = {}
        memory_tables = dict(self.run.memory_tables)
        for image, cache in zip(images, self.try_map_images(get_cache, images), strict=True):
            if isinstance(cache, InputError):
                errors[image.id] = cache
                continue
            updated_images.append(image.model_copy(update={"stage_keys": cache.keys}))
            if not self._writes_tables:
                memory_tables |= {(image.id, stage): table for stage, table in cache.memory_tables.items()}
        if not updated_images:
            return self, errors
        return self.with_run(
            replace(self.run.with_images(updated_images), memory_tables=memory_tables)
        ), errors


@contextmanager
def open_run_pipeline(
    path: Path,
    worker_count: int,
    *,
    search_paths: Sequence[Path] = (),
    on_progress: ProgressCallback | None = None,
    lock: bool = False,
    allow_missing_images: bool = False,
    update: bool = True,
) -> Iterator[RunPipeline]:
    """Yield the pipeline of the finished run at `path`, with the tables of all required stages.

    Parameters
    ----------
    search_paths
        Paths to search for relocated images. If not empty, they must contain every image, unless
        `allow_missing_images` is set.
    lock
        Whether to lock the run for modification. If false, no file is written.
    update
        Whether to apply saved corrections and to restore missing tables. If false, the caller does both.

    Raises
    ------
    UsageError
        If `path` is not a finished run, or `lock` is set and another command holds the lock. Without
        `lock`, also if a saved correction has not been applied.
    """
    directory = find_run_directory(path)
    with ExitStack() as resources:
        editor = resources.enter_context(edit_run(directory)) if lock else None
        run = load_run(directory, editor.manifest if editor else None)
        settings = run.manifest.settings
        feature_network = create_feature_network(settings, run.manifest.segmenter_identity, worker_count)
        resources.enter_context(closing(feature_network))
        locator = ImageLocator(settings, search_paths=search_paths)
        pipeline = RunPipeline(run, locator, feature_network, worker_count, on_progress, editor)
        if search_paths and not allow_missing_images:
            pipeline = pipeline.locate_images()
        if not update:
            yield pipeline
            return
        if editor and editor.is_writable:
            pipeline = sync_corrections(pipeline)
        else:
            check_corrections_applied(run)
        yield pipeline.restore_missing_tables()
