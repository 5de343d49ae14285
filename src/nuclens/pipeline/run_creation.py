"""Process image sources: one image in memory, or any number of images into a run directory."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass
from typing import cast

import numpy as np
import pandas as pd

from nuclens import __version__
from nuclens.core.array_types import Array, LabelArray, Progress, ProgressCallback, ResolvedValue
from nuclens.core.column_table import join_by_label
from nuclens.core.errors import NuclensError, UsageError
from nuclens.core.messages import format_examples
from nuclens.images.discovery import Discovery, ImageSource
from nuclens.images.image import ImageInfo
from nuclens.io.output_layout import ARCHIVE_DIRECTORY, RUN_ENTRY_NAMES, RUN_FILE, check_output_directory
from nuclens.measurement.schema import HASH_COLUMN, LEADING_NUCLEUS_COLUMNS, Origin, get_origin_column
from nuclens.phenotyping.thresholds import add_positive_flags, resolve_thresholds
from nuclens.pipeline.batch import Batch
from nuclens.pipeline.column_validation import check_column_names
from nuclens.pipeline.correction_sync import sync_corrections
from nuclens.pipeline.executors import Executor, ThreadExecutor
from nuclens.pipeline.image_pipeline import (
    describe_implausible_pixel_sizes,
    drop_implausible_pixel_size,
    process_image,
)
from nuclens.pipeline.label_sources import LabelSource, SegmenterLabelSource, create_feature_network
from nuclens.pipeline.labeled_image import (
    PipelineConfig,
    check_features_available,
    compute_expansion_px,
    select_measured_channels,
)
from nuclens.pipeline.mask_import import MaskLabelSource
from nuclens.pipeline.ranker_files import read_ranker
from nuclens.pipeline.run_pipeline import RunPipeline
from nuclens.pipeline.segmenter_registry import MethodSpec
from nuclens.pipeline.selection import drop_invalid_filter
from nuclens.pipeline.spot_stage import update_spots
from nuclens.runs.directory import RunDirectory
from nuclens.runs.editor import edit_run
from nuclens.runs.image_locator import ImageLocator
from nuclens.runs.label_files import is_label_file_edited
from nuclens.runs.manifest import ProcessedImage, RunManifest, SkippedFiles, WarningSource
from nuclens.runs.manifest_store import read_manifest
from nuclens.runs.run import Run
from nuclens.runs.settings import Settings
from nuclens.runs.stage_cache import StageCache
from nuclens.samples.sample_sheet import load_sample_table
from nuclens.segmentation.network.presets import NETWORK_PRESETS

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Segmentation:
    """The nuclei of one image.

    Attributes
    ----------
    labels
        A uint32 array of shape `(height, width)`. 0 is background.
    nuclei
        A row for each nucleus, with the columns of nuclei.csv.
    diameter_px
        The typical nuclear diameter that was used, as a `value` and its `source`.
    image
        The image metadata: `id`, `shape`, `channel_names`, `nuclear_channel` and `pixel_size_um`.
    """

    labels: LabelArray
    nuclei: pd.DataFrame
    diameter_px: ResolvedValue[float | None]
    image: ImageInfo


def segment_in_memory(
    source: ImageSource,
    settings: Settings,
    mask_array: Array | None,
    worker_count: int,
    on_progress: ProgressCallback | None,
) -> Segmentation:
    """Process one image without writing files. If `mask_array` is not None, it is used as the labels."""
    samples = load_sample_table([source], settings)

    def report_fraction(fraction: float) -> None:
        if on_progress:
            on_progress(Progress(source.id, fraction, 1))

    with (
        _open_label_source([source], settings, mask_array, worker_count) as (label_source, config),
        source.open_image() as image,
    ):
        # Called only to validate `expand_um` against the pixel size; raises `InputError`.
        compute_expansion_px(image.info, settings)
        channel_names = list(select_measured_channels(image, settings))
        check_column_names(samples.columns, channel_names, settings)
        cache = StageCache(image.info.shape)
        with process_image(
            lambda: nullcontext(image),
            label_source,
            cache,
            ThreadExecutor(worker_count),
            config,
            on_progress=report_fraction,
        ) as labeled_image:
            measurements = labeled_image.measure_nuclei().read_columns()
            nuclei = join_by_label(measurements, labeled_image.predict_quality().read_columns())
    nuclei = add_positive_flags(nuclei, resolve_thresholds(settings.positive, channel_names, has_cells=True))
    origin = settings.origin if mask_array is None or settings.manual else Origin.IMPORTED
    nuclei[get_origin_column(samples.columns)] = np.full(len(nuclei["label"]), origin.value, object)
    nuclei = samples.annotate_nuclei(source.id, nuclei)
    columns = {name: nuclei[name] for name in [*LEADING_NUCLEUS_COLUMNS, *nuclei] if name != HASH_COLUMN}
    assert cache.label_entry is not None
    if diameter_um := cache.label_entry.implausible_diameter_um:
        logger.warning("%s", *describe_implausible_pixel_sizes({source.id: diameter_um}, settings))
    return Segmentation(
        cast(LabelArray, labeled_image.labels),
        pd.DataFrame(columns),
        cache.label_entry.diameter_px,
        drop_implausible_pixel_size(image, cache.label_entry, settings).info,
    )


def check_run_directory(directory: RunDirectory, settings: Settings) -> None:
    """Raise `UsageError` if a run in `directory` would replace other files, or the masks that it imports."""
    check_output_directory(directory.path, RUN_FILE, RUN_ENTRY_NAMES)
    if directory.manifest.exists():
        read_manifest(directory)  # Called only to validate run.json.
    run_path = directory.path.resolve()
    masks_path = settings.masks
    if masks_path and (
        masks_path == run_path or any(masks_path.is_relative_to(run_path / name) for name in RUN_ENTRY_NAMES)
    ):
        raise UsageError(
            f"The masks are in {directory.path}, whose labels would be replaced. Pass a new directory to -o."
        )


@contextmanager
def create_run(
    discovery: Discovery,
    settings: Settings,
    directory: RunDirectory,
    *,
    worker_count: int,
    scheduler_address: str | None,
    on_progress: ProgressCallback | None,
) -> Iterator[RunPipeline]:
    """Process the discovered images into `directory`, and yield the locked run for writing its outputs.

    Stored results are reused. The selection and the probes of an earlier run in `directory` are kept if
    they are still valid, and its corrections are applied to the new labels.
    """
    sources = discovery.sources
    samples = load_sample_table(sources, settings)
    with (
        _open_label_source(sources, settings, None, worker_count) as (label_source, config),
        edit_run(directory) as editor,
    ):
        manifest = RunManifest(
            nuclens_version=__version__,
            segmenter_identity=label_source.identity,
            settings=settings,
            sample_columns=samples.columns,
            sample_rows=samples.list_rows_by_image(),
            ranker=config.ranker,
            skipped=tuple(
                SkippedFiles(reason=reason.value, files=tuple(path.absolute() for path in paths))
                for reason, paths in discovery.skipped_files.items()
            ),
        )
        run = Run(directory, manifest, samples).with_warnings(WarningSource.SEGMENT, discovery.warnings)
        if previous_manifest := editor.manifest:
            _log_edited_labels(directory, previous_manifest)
            run = run.with_manifest(
                selection=previous_manifest.selection,
                target_count=previous_manifest.target_count,
                probes=previous_manifest.probes,
                ratios=previous_manifest.ratios,
            )
        with _open_executor(scheduler_address, worker_count, directory, sources) as executor:
            run = Batch(sources, label_source, config, editor, on_progress).process_images(run, executor)
        locator = ImageLocator(settings, known_sources=sources)
        pipeline = RunPipeline(run, locator, config.feature_network, worker_count, on_progress, editor)
        pipeline = _restore_spots(sync_corrections(pipeline)).restore_missing_tables()
        yield pipeline.with_run(drop_invalid_filter(pipeline.run))


@contextmanager
def _open_label_source(
    sources: Sequence[ImageSource], settings: Settings, mask_array: Array | None, worker_count: int
) -> Iterator[tuple[LabelSource, PipelineConfig]]:
    ranker = read_ranker(settings.ranker)
    check_features_available(ranker.features, probes=())
    label_source: LabelSource
    if mask_array is not None:
        label_source = MaskLabelSource.from_array(mask_array, sources[0].id)
    elif settings.masks:
        label_source = MaskLabelSource.from_path(settings.masks, sources)
    else:
        method = MethodSpec.from_text(settings.method).with_model(settings.model)
        label_source = SegmenterLabelSource(method, worker_count, settings.diameter_px, settings.tile_px)
    with ExitStack() as resources:
        if isinstance(label_source, SegmenterLabelSource) and label_source.method.name in NETWORK_PRESETS:
            # The network is not closed, so that the next call reuses its buffers, which the tile size
            # bounds. Reallocating them for each image costs 13% of the throughput.
            feature_network = label_source
            feature_network.get_segmenter()  # Called only so that an invalid model fails early.
        else:
            resources.enter_context(closing(label_source))
            feature_network = create_feature_network(settings, label_source.identity, worker_count)
            resources.enter_context(closing(feature_network))
        yield label_source, PipelineConfig(settings, ranker, feature_network)


def _open_executor(
    scheduler_address: str | None, worker_count: int, directory: RunDirectory, sources: Sequence[ImageSource]
) -> AbstractContextManager[Executor]:
    if not scheduler_address:
        return nullcontext(ThreadExecutor(worker_count))
    from nuclens.pipeline.dask_executor import connect_to_cluster

    image_directories = {path.absolute().parent for source in sources for path in source.files}
    return connect_to_cluster(scheduler_address, [directory.lock.absolute(), *image_directories])


def _log_edited_labels(directory: RunDirectory, manifest: RunManifest) -> None:
    edited_ids = [
        image.id
        for image in manifest.inputs
        if isinstance(image, ProcessedImage) and is_label_file_edited(directory, image)
    ]
    if edited_ids:
        logger.warning(
            "The label files of %s have edits that are not stored as corrections, and will be moved to %s. "
            "Import each from there with `nuclens correct %s --masks FILE --image ID`.",
            *(format_examples(edited_ids), directory.path / ARCHIVE_DIRECTORY, directory.path),
        )


def _restore_spots(pipeline: RunPipeline) -> RunPipeline:
    """Detect the spots of the run's probes in its new outlines, or drop the probes if that fails."""
    if pipeline.run.manifest.probes and pipeline.run.images:
        try:
            return update_spots(pipeline, pipeline.run.manifest.probes)
        except NuclensError as error:
            logger.warning("The spots cannot be detected again: %s", error)
    return pipeline.with_manifest(probes=(), ratios=())
