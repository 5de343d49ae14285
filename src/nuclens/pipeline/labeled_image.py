"""The stages that derive tables from an image and its labels. Each runs only if its table is not cached."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import astuple, dataclass
from functools import cache, reduce
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from nuclens.core.array_types import Array, ColumnTable, Plane, Shape, WritablePlane
from nuclens.core.column_table import concatenate_tables, join_by_label, sort_by_label, to_column_table
from nuclens.core.errors import InputError, UsageError
from nuclens.core.windows import make_tile_grid
from nuclens.gene_position.settings import Probe
from nuclens.gene_position.spot_columns import fill_spot_defaults, select_signals
from nuclens.images.channels import find_channel
from nuclens.images.image import Image, ImageInfo
from nuclens.io.tables import LazyTable
from nuclens.io.temporary_arrays import create_temporary_plane, is_slide
from nuclens.measurement import measure_features
from nuclens.measurement.bounding_boxes import MAX_SLIDE_OBJECT_PX, find_bounding_boxes
from nuclens.measurement.expansion import MAX_EXPANSION_PX
from nuclens.measurement.neighbor_graph import measure_neighbor_graph
from nuclens.measurement.nucleus_table import NucleusMeasurer
from nuclens.measurement.object_groups import group_boxes_by_tile
from nuclens.measurement.schema import SHAPE_COLUMNS
from nuclens.pipeline.executors import Executor, map_with_checkpoints
from nuclens.pipeline.label_sources import FractionCallback, SegmenterLabelSource, ignore_progress
from nuclens.quality.features import add_relative_features, find_required_groups
from nuclens.quality.network_features import measure_network_agreement
from nuclens.quality.ranker import Ranker
from nuclens.runs.manifest import SPOT_STAGES, ProcessedImage, Stage
from nuclens.runs.settings import Settings
from nuclens.runs.stage_cache import StageCache, hash_plane
from nuclens.segmentation.tiling import count_concurrent_tiles

if TYPE_CHECKING:
    from nuclens.gene_position.probe_analysis import ProbeAnalysis

type ImageOpener = Callable[[], AbstractContextManager[Image]]

_SPOT_ALGORITHM_VERSION = 3
"""Part of the cache key of the spots. Increment it when a change to `gene_position` alters its tables."""
_FIELD_TILE_PX = 512
_SLIDE_TILE_PX = 2048


@dataclass(frozen=True)
class PipelineConfig:
    """The stage configuration that all images of a run share.

    Attributes
    ----------
    feature_network
        The network whose prediction gives the quality features.
    read_imported_points
        Returns the image's points for the probes that have a `spots_path`, by probe name.
    """

    settings: Settings
    ranker: Ranker
    feature_network: SegmenterLabelSource
    probes: Sequence[Probe] = ()
    read_imported_points: Callable[[], Mapping[str, Array]] = dict


@dataclass(frozen=True)
class LabeledImage:
    """An image with its labels, and the tables derived from the image and labels.

    Attributes
    ----------
    open_image
        Opens the image. It is called only if a table must be computed, so a run can be ranked again
        without its images.
    pixels_key
        A hash that identifies the pixels of all channels, used in the marker and spot cache keys.
    """

    labels: Plane
    open_image: ImageOpener
    cache: StageCache
    executor: Executor
    config: PipelineConfig
    pixels_key: str | None

    def measure_nuclei(self, on_progress: FractionCallback = ignore_progress) -> LazyTable:
        """Return the position, shape and marker intensities of each nucleus."""

        def get_inputs() -> object:
            with self.open_image() as image:
                channels = select_measured_channels(image, self.config.settings)
                return [
                    list(channels),
                    compute_expansion_px(image.info, self.config.settings),
                    self.pixels_key,
                    image.info.pixel_size_um.value,
                ]

        return self.cache.get_or_compute(
            Stage.MEASURE, get_inputs, lambda: self._measure_chunks(get_inputs(), on_progress)
        )

    def detect_spots(self) -> LazyTable:
        """Return a row for each accepted or rejected spot, and store their conditions and calibration."""
        probes = self.config.probes

        @cache
        def analyze_image() -> ProbeAnalysis:
            from nuclens.gene_position.probe_analysis import analyze_probes  # Slow to import.

            with self.open_image() as image:
                imported_points = self.config.read_imported_points()
                return analyze_probes(
                    self.labels,
                    image,
                    probes,
                    imported_points,
                    self.executor.worker_count,
                    correct_outlines=not self.config.settings.masks,
                )

        @cache
        def get_inputs() -> object:
            if not probes:
                raise InputError("An image has no spots, which the ranker needs. Run `nuclens fish` again.")
            with self.open_image() as image:
                channel_names = image.info.channel_names
            return [
                _SPOT_ALGORITHM_VERSION,
                [
                    [probe.name, astuple(probe.detection), find_channel(channel_names, probe.channel)]
                    for probe in probes
                ],
                channel_names,
                {name: hash_plane(points) for name, points in self.config.read_imported_points().items()},
                self.pixels_key,
            ]

        stored_key = self.cache.keys.get(Stage.SPOTS)
        spots = self.cache.get_or_compute(Stage.SPOTS, get_inputs, lambda: analyze_image().spots)
        if self.cache.keys[Stage.SPOTS] != stored_key:
            for stage in set(SPOT_STAGES) - {Stage.SPOTS}:
                self.cache.keys.pop(stage, None)
        elif Stage.SPOT_CONDITIONS not in self.cache.keys:  # The spots are from format version 1.
            return spots
        self.cache.get_or_compute(Stage.SPOT_CONDITIONS, get_inputs, lambda: analyze_image().conditions)
        self.cache.get_or_compute(Stage.SPOT_CALIBRATION, get_inputs, lambda: analyze_image().calibration)
        return spots

    def measure_spot_patterns(self) -> LazyTable:
        """Return the spot counts, copy numbers and distances of each nucleus."""
        spots = self.detect_spots()

        def compute_patterns() -> ColumnTable:
            from nuclens.gene_position.spot_patterns import measure_spot_patterns  # SciPy is slow to import.

            probe_names = [probe.name for probe in self.config.probes]
            with self.open_image() as image:
                pixel_size_um = image.info.pixel_size_um.value
            signals = select_signals(fill_spot_defaults(spots.read_columns()))
            return measure_spot_patterns(
                self.labels, signals, probe_names, pixel_size_um, self.executor.worker_count
            )

        return self.cache.get_or_compute(
            Stage.SPOT_PATTERNS, lambda: self.cache.keys[Stage.SPOTS], compute_patterns
        )

    def predict_quality(self) -> LazyTable:
        """Return the `label` and the `quality` of each nucleus, which is 1 for a manual outline."""
        ranker = self.config.ranker

        def get_inputs() -> object:
            if self.config.settings.manual:
                return "manual"
            stages = self._get_feature_tables(ranker.features)
            return [ranker.digest, {stage: self.cache.keys[stage] for stage in stages}]

        return self.cache.get_or_compute(
            Stage.QUALITY, get_inputs, lambda: sort_by_label(self._compute_quality())
        )

    def read_feature_chunks(self, feature_names: Iterable[str]) -> Iterator[ColumnTable]:
        """Yield the nuclei in chunks, with at least the features in `feature_names`."""
        tables = [table.read_columns() for table in self._get_feature_tables(feature_names).values()]
        for chunk in self._read_shape_chunks():
            yield add_relative_features(reduce(join_by_label, tables, chunk))

    def _compute_quality(self) -> ColumnTable:
        if self.config.settings.manual:
            labels = np.concatenate([chunk["label"] for chunk in self._read_shape_chunks()])
            return {"label": labels, "quality": np.ones(len(labels))}
        ranker = self.config.ranker
        return concatenate_tables(
            {"label": features["label"], "quality": ranker.predict_quality(features)}
            for features in self.read_feature_chunks(ranker.features)
        )

    def _read_shape_chunks(self) -> Iterator[ColumnTable]:
        return self.measure_nuclei().read_chunks(SHAPE_COLUMNS)

    def _get_feature_tables(self, feature_names: Iterable[str]) -> dict[Stage, LazyTable]:
        feature_groups = find_required_groups(feature_names)
        tables = self._get_outline_feature_tables(feature_groups)
        if "fish" in feature_groups:
            tables[Stage.SPOT_PATTERNS] = self.measure_spot_patterns()
        return tables

    def _get_outline_feature_tables(self, feature_groups: set[str]) -> dict[Stage, LazyTable]:
        get_or_compute = self.cache.get_or_compute
        tables = {
            Stage.NETWORK_FEATURES: get_or_compute(
                Stage.NETWORK_FEATURES,
                lambda: self.config.feature_network.identity,
                self._compare_with_network,
            )
        }
        if feature_groups & {"shape", "texture", "surroundings"}:
            stage = Stage.APPEARANCE_FEATURES
            tables[stage] = get_or_compute(stage, lambda: None, self._measure_appearance)
        if "layout" in feature_groups:
            tables[Stage.LAYOUT_FEATURES] = get_or_compute(
                Stage.LAYOUT_FEATURES, lambda: None, self._measure_layout
            )
        return tables

    def _create_measurer(self, image: Image) -> NucleusMeasurer:
        info = image.info
        return NucleusMeasurer(
            self.labels,
            select_measured_channels(image, self.config.settings),
            info.channel_names[info.nuclear_channel.value],
            info.pixel_size_um.value,
            compute_expansion_px(info, self.config.settings),
        )

    def _measure_chunks(self, inputs: object, on_progress: FractionCallback) -> Iterator[ColumnTable]:
        with (
            self.open_image() as image,
            self.cache.open_checkpoint_directory(Stage.MEASURE, inputs) as directory,
        ):
            box_groups = self._group_bounding_boxes(image.info)
            chunks = map_with_checkpoints(self._create_measurer(image), box_groups, directory, self.executor)
            for done_count, chunk in enumerate(chunks, 1):
                yield chunk
                on_progress(done_count / len(box_groups))

    def _group_bounding_boxes(self, info: ImageInfo) -> Sequence[Array]:
        tile_px = _SLIDE_TILE_PX if is_slide(info.shape) else _FIELD_TILE_PX
        tiles = make_tile_grid(info.shape, tile_px)
        boxes = find_bounding_boxes(
            self.labels, tiles, count_concurrent_tiles(len(tiles), self.executor.worker_count)
        )
        labels, top, bottom, left, right = boxes.T
        is_too_wide = np.maximum(bottom - top, right - left) > MAX_SLIDE_OBJECT_PX
        if is_slide(info.shape) and is_too_wide.any():
            raise InputError(
                f"{info.id}: object {labels[is_too_wide][0]} spans more than {MAX_SLIDE_OBJECT_PX} px. "
                "If each tile of the mask counts from 1, give every nucleus a label of its own."
            )
        return group_boxes_by_tile(boxes, tile_px)

    def _compare_with_network(self) -> ColumnTable:
        network = self.config.feature_network
        with (
            self.open_image() as image,
            self.cache.open_checkpoint_directory(Stage.NETWORK_FEATURES, network.identity) as directory,
            create_label_plane(self.cache.shape, directory) as network_labels,
        ):
            prediction = network.write_labels(image, network_labels, directory, self.executor).prediction
            assert prediction is not None
            return measure_network_agreement(self.labels, prediction, self.executor.worker_count)

    def _measure_appearance(self) -> ColumnTable:
        with self.open_image() as image:
            features = measure_features(self.labels, image.nuclear, workers=self.executor.worker_count)
        return to_column_table(features[["label", *features.columns.difference(list(SHAPE_COLUMNS))]])

    def _measure_layout(self) -> ColumnTable:
        nuclei = sort_by_label(self.measure_nuclei().read_columns(["label", "x_px", "y_px", "diameter_px"]))
        features = measure_neighbor_graph(nuclei["x_px"], nuclei["y_px"], nuclei["diameter_px"])
        return {"label": nuclei["label"], **features}


def create_label_plane(shape: Shape, directory: Path | None) -> AbstractContextManager[WritablePlane]:
    """Return a context manager for an empty uint32 plane: in memory, or on disk within `directory`."""
    if directory is None:
        return nullcontext(np.zeros(shape, np.uint32))
    return create_temporary_plane(shape, directory / "labels.zarr")


def select_measured_channels(image: Image, settings: Settings) -> dict[str, Plane]:
    """Return all channels of `image` by name, or only the nuclear channel if `settings.markers` is false."""
    channel_names = image.info.channel_names
    if settings.markers:
        return dict(zip(channel_names, image.channels, strict=True))
    return {channel_names[image.info.nuclear_channel.value]: image.nuclear}


def compute_expansion_px(info: ImageInfo | ProcessedImage, settings: Settings) -> float:
    """Return the width of the ring of `--expand` in pixels, or 0 if `settings.expand_um` is unset.

    Raises
    ------
    InputError
        If the image has no pixel size, or the width is out of range.
    """
    if not settings.expand_um:
        return 0.0
    prefix = f"{info.id}: --expand {settings.expand_um:g} µm"
    if not info.pixel_size_um.value:
        raise InputError(f"{prefix} needs the pixel size. Pass --pixel-size.")
    expansion_px = settings.expand_um / info.pixel_size_um.value
    if not 1 <= expansion_px <= MAX_EXPANSION_PX:
        raise InputError(
            f"{prefix} is {expansion_px:.3g} px, not 1 to {MAX_EXPANSION_PX}. Check it, and --pixel-size."
        )
    return expansion_px


def check_features_available(
    feature_names: Iterable[str], probes: Sequence[Probe], requester: str = "The ranker"
) -> None:
    """Raise `UsageError`, naming `requester`, if a feature needs spots and there are no `probes`."""
    if "fish" in find_required_groups(feature_names) and not probes:
        raise UsageError(
            f"{requester} needs the FISH features, which this run lacks. "
            "Run `nuclens fish` first, then `nuclens rank`."
        )
