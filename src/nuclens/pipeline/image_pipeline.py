"""Run all stages on one image. This is the entry point for every per-image computation of a run."""

import statistics
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from nuclens import __version__
from nuclens.core.array_types import ResolvedValue, WritablePlane
from nuclens.core.messages import format_examples
from nuclens.images.content_checks import check_image_content
from nuclens.images.image import Image
from nuclens.images.pixel_size_check import is_pixel_size_plausible, measure_nuclear_size
from nuclens.io.hashing import PartialHasher
from nuclens.io.readers.raster import translate_read_errors
from nuclens.io.temporary_arrays import is_slide
from nuclens.pipeline.executors import Executor
from nuclens.pipeline.label_sources import (
    FractionCallback,
    LabelResult,
    LabelSource,
    SegmenterLabelSource,
    ignore_progress,
)
from nuclens.pipeline.labeled_image import ImageOpener, LabeledImage, PipelineConfig, create_label_plane
from nuclens.pipeline.overview import compute_overview
from nuclens.quality.network_features import measure_self_agreement
from nuclens.runs.manifest import Stage
from nuclens.runs.settings import Settings
from nuclens.runs.stage_cache import LabelCacheEntry, StageCache, compute_cache_key

_SEGMENTATION_FRACTION = 0.75
"""The fraction of an image's progress assigned to segmentation. The remainder is for measurement."""


@contextmanager
def process_image(
    open_image: ImageOpener,
    label_source: LabelSource | None,
    cache: StageCache,
    executor: Executor,
    config: PipelineConfig,
    *,
    pixels_key: str | None = None,
    apply_corrections: Callable[[LabeledImage], LabeledImage] | None = None,
    on_progress: FractionCallback = ignore_progress,
) -> Iterator[LabeledImage]:
    """Compute an image's labels, measurements, spots and quality, unless they are in `cache`.

    Parameters
    ----------
    open_image
        Returns the image. It is not called if everything is cached.
    label_source
        Provides the labels, or None if they must already be in `cache`.
    cache
        A `StageCache` in memory or on disk. Afterwards its `keys` list every valid result.
    executor
        Runs the tiles of a slide.
    pixels_key
        A hash that identifies the pixels of all channels, used in the marker and spot cache keys.
    apply_corrections
        Returns the corrected image, given the measured image with the labels in `cache`.

    Yields
    ------
    LabeledImage
        The image with its labels, which stay open until the context exits.

    Raises
    ------
    InputError
        If the image cannot be read or processed.
    """
    if cache.label_entry is None:
        assert label_source is not None
        with open_image() as image:
            _compute_labels(image, label_source, cache, executor, config, on_progress)

    def report_measurement(fraction: float) -> None:
        on_progress(_SEGMENTATION_FRACTION + (1 - _SEGMENTATION_FRACTION) * fraction)

    label_entry = cache.label_entry
    assert label_entry is not None

    @contextmanager
    def open_checked_image() -> Iterator[Image]:
        with open_image() as image:
            yield drop_implausible_pixel_size(image, label_entry, config.settings)

    with cache.open_labels() as labels:
        labeled_image = LabeledImage(labels, open_checked_image, cache, executor, config, pixels_key)
        labeled_image.measure_nuclei(report_measurement)
        if apply_corrections:
            labeled_image = apply_corrections(labeled_image)
            labeled_image.measure_nuclei()
        if config.probes:
            labeled_image.measure_spot_patterns()
        labeled_image.predict_quality()
        if label_source is not None and is_slide(cache.shape):
            with open_image() as image:
                cache.store_overview(lambda: compute_overview(image.nuclear))
        yield labeled_image


def check_content(image: Image, label_source: LabelSource, settings: Settings) -> None:
    """Apply `check_image_content` to the parts of `image` that a run with `settings` depends on."""
    if settings.check_content:
        is_segmented = isinstance(label_source, SegmenterLabelSource)
        check_image_content(image, is_segmented=is_segmented, has_markers=settings.markers)


def drop_implausible_pixel_size(image: Image, label_entry: LabelCacheEntry, settings: Settings) -> Image:
    """Return `image` without its pixel size if the size of its nuclei refutes it, unless the user gave it."""
    pixel_size = image.info.pixel_size_um
    if label_entry.implausible_diameter_um is None or settings.pixel_size_um or pixel_size.value is None:
        return image
    reason = (
        f"{pixel_size.source} says {pixel_size.value:.4g} µm, which would make the nuclei "
        f"{label_entry.implausible_diameter_um:.3g} µm wide"
    )
    return image.with_info(pixel_size_um=ResolvedValue(None, reason))


def describe_implausible_pixel_sizes(diameters_um: Mapping[str, float], settings: Settings) -> list[str]:
    """Return a warning unless `diameters_um`, the implausible median diameters by image id, is empty."""
    if not diameters_um:
        return []
    diameter_um = statistics.median(diameters_um.values())
    subject = (
        f"would make the nuclei of {format_examples(list(diameters_um))} about {diameter_um:.3g} µm wide"
    )
    if settings.pixel_size_um:
        return [
            f"--pixel-size {settings.pixel_size_um:g} {subject}, which is not plausible. Check the value."
        ]
    return [f"The pixel size in the metadata {subject}, so it is treated as unknown. Pass --pixel-size."]


def compute_labels_key(image: Image, label_source: LabelSource, hash_file: PartialHasher) -> str:
    """Return the cache key of the labels of an image that is read from files."""
    info = image.info
    with translate_read_errors(info.files[0]):
        file_hashes = [hash_file(path) for path in info.files]
    return compute_cache_key(
        {
            "nuclens": __version__,
            "files": file_hashes,
            "layers": [[plane.axes, plane.position] for plane in image.nuclear.raster_planes],
            "channel": [info.nuclear_channel.value, len(info.channel_names)],
            "settings": [info.pixel_size_um.value, *label_source.list_cache_inputs(info.id)],
        }
    )


def _compute_labels(
    image: Image,
    label_source: LabelSource,
    cache: StageCache,
    executor: Executor,
    config: PipelineConfig,
    on_progress: FractionCallback,
) -> None:
    def write_labels(source_image: Image, directory: Path | None) -> tuple[WritablePlane, LabelResult]:
        labels = exit_stack.enter_context(create_label_plane(cache.shape, directory))
        return labels, label_source.write_labels(
            source_image,
            labels,
            directory,
            executor,
            lambda fraction: on_progress(_SEGMENTATION_FRACTION * fraction),
        )

    check_content(image, label_source, config.settings)
    with (
        cache.open_checkpoint_directory(Stage.SEGMENT, None) as checkpoint_directory,
        ExitStack() as exit_stack,
    ):
        labels, label_result = write_labels(image, checkpoint_directory)
        entry = LabelCacheEntry(diameter_px=label_result.diameter_px)
        if (pixel_size_um := image.info.pixel_size_um.value) and label_result.max_label:
            size = measure_nuclear_size(labels)
            if size and not is_pixel_size_plausible(pixel_size_um, size):
                entry = entry.model_copy(update={"implausible_diameter_um": size.diameter_px * pixel_size_um})
        checked_image = drop_implausible_pixel_size(image, entry, config.settings)
        if checked_image is not image and isinstance(label_source, SegmenterLabelSource):
            # A segmenter may derive its scale from the pixel size, so the first labels are not valid.
            exit_stack.close()
            if retry_directory := checkpoint_directory and checkpoint_directory / "uncalibrated":
                retry_directory.mkdir(exist_ok=True)
            labels, label_result = write_labels(checked_image, retry_directory)
            entry = entry.model_copy(update={"diameter_px": label_result.diameter_px})
        cache.save_labels(checked_image, labels, label_result.max_label, entry, checkpoint_directory)
        if prediction := label_result.prediction:  # Reusing `prediction` avoids a second inference pass.
            cache.get_or_compute(
                Stage.NETWORK_FEATURES,
                lambda: config.feature_network.identity,
                lambda: measure_self_agreement(prediction),
            )
