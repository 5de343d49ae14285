"""The `LabelSource` protocol, and its implementation that runs a segmenter."""

import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

from nuclens.core.array_types import ColumnTable, Plane, Window, WritablePlane
from nuclens.core.errors import InputError, ProcessingError
from nuclens.images.image import Image
from nuclens.io.temporary_arrays import is_slide
from nuclens.pipeline.executors import Executor, map_with_checkpoints
from nuclens.pipeline.segmenter_registry import MethodSpec, load_segmenter
from nuclens.quality.network_features import NetworkPrediction
from nuclens.runs.settings import Settings
from nuclens.runs.stage_cache import Diameter
from nuclens.segmentation.base import SegmentationPlan, Segmenter, TileResult
from nuclens.segmentation.network.presets import DEFAULT_METHOD, NETWORK_PRESETS
from nuclens.segmentation.tiling import segment_tiles

type FractionCallback = Callable[[float], None]
"""Receives the fraction of a job that is done, from 0 to 1."""


def ignore_progress(fraction: float) -> None:
    """Do nothing. This is the default `FractionCallback`."""


@dataclass(frozen=True)
class LabelResult:
    """The metadata that `LabelSource.write_labels` returns.

    Attributes
    ----------
    max_label
        The largest value in the labels.
    diameter_px
        The nuclear diameter that a segmenter used, or else a description of the imported mask.
    prediction
        The network's objects and uncertainty, or None if no network produced the labels.
    """

    max_label: int
    diameter_px: Diameter
    prediction: NetworkPrediction | None = None


class LabelSource(Protocol):
    """Provides the labels of images. Implementations must be thread-safe and picklable."""

    @property
    def identity(self) -> dict[str, str]:
        """The method and the hashes of its models, for the run's manifest."""

    def list_cache_inputs(self, image_id: str) -> list[object]:
        """Return, as JSON values, everything besides the image that its labels depend on."""

    def write_labels(
        self,
        image: Image,
        labels: WritablePlane,
        checkpoint_directory: Path | None,
        executor: Executor,
        on_progress: FractionCallback = ignore_progress,
    ) -> LabelResult:
        """Write the objects of `image` into `labels`, an empty uint32 plane of its shape."""

    def close(self) -> None:
        """Release any models and processes."""


class SegmenterLabelSource:
    """Segments images with one method, which is loaded when it is first needed.

    Parameters
    ----------
    diameter_px, tile_px
        The user's options, or None to let the segmenter choose.
    expected_identity
        Entries that the identity of the loaded segmenter must have.
    """

    def __init__(
        self,
        method: MethodSpec,
        worker_count: int,
        diameter_px: float | None = None,
        tile_px: int | None = None,
        expected_identity: Mapping[str, str] | None = None,
    ) -> None:
        self.method = method
        self._worker_count = worker_count
        self._diameter_px = diameter_px
        self._tile_px = tile_px
        self._expected_identity = expected_identity or {}
        self._segmenter: Segmenter | None = None
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle without the segmenter. A Dask worker loads it with one thread and checks its identity."""
        return SegmenterLabelSource, (self.method, 1, self._diameter_px, self._tile_px, self.identity)

    @cached_property
    def identity(self) -> dict[str, str]:
        """The identity of the segmenter."""
        return self.get_segmenter().identity

    def get_segmenter(self) -> Segmenter:
        """Return the segmenter, or raise `ProcessingError` if it lacks the expected identity."""
        with self._lock:
            if self._segmenter is None:
                segmenter = load_segmenter(self.method, self._worker_count)
                if not self._expected_identity.items() <= segmenter.identity.items():
                    raise ProcessingError(
                        f"the model of {self.method.label} is not the one that the run uses. "
                        "Restore its file, and on a cluster install the same environment on all workers."
                    )
                self._segmenter = segmenter
            return self._segmenter

    def list_cache_inputs(self, image_id: str) -> list[object]:
        """Return the identity and the options, which are the same for all images."""
        return [self.identity, self._diameter_px, self._tile_px]

    def write_labels(
        self,
        image: Image,
        labels: WritablePlane,
        checkpoint_directory: Path | None,
        executor: Executor,
        on_progress: FractionCallback = ignore_progress,
    ) -> LabelResult:
        """Segment the nuclear channel of `image` into `labels`, tile by tile."""
        segment_tile = _TileSegmenter(self, image.nuclear, image.info.pixel_size_um.value, self._diameter_px)

        def segment_windows(windows: list[Window]) -> Iterator[TileResult]:
            for arrays in map_with_checkpoints(segment_tile, windows, checkpoint_directory, executor):
                yield TileResult(arrays["labels"], arrays.get("doubts"))

        try:
            plan = segment_tile.plan
            objects = segment_tiles(
                plan, labels, tile_px=self._tile_px, segment_windows=segment_windows, on_tile=on_progress
            )
        except ProcessingError as error:
            raise InputError(f"{image.info.id}: {error}") from error
        if is_slide(image.info.shape):
            plan.release_memory()
        prediction = None
        if objects.uncertainty is not None:
            prediction = NetworkPrediction(labels, objects, plan.diameter_px.value)
        return LabelResult(len(objects.areas), plan.diameter_px, prediction)

    def close(self) -> None:
        """Close the segmenter, if it was loaded."""
        if self._segmenter is not None:
            self._segmenter.close()


def create_feature_network(
    settings: Settings, segmenter_identity: Mapping[str, str], worker_count: int
) -> SegmenterLabelSource:
    """Return the network whose prediction gives the quality features of a run.

    If a network segmented the run, that network is returned, including a custom model. The outlines of any
    other method are compared with those of the default network.
    """
    if segmenter_identity.get("method") not in NETWORK_PRESETS:
        return SegmenterLabelSource(MethodSpec.from_text(DEFAULT_METHOD), worker_count, settings.diameter_px)
    method = MethodSpec.from_text(settings.method).with_model(settings.model)
    expected_identity = {"outlines": segmenter_identity["outlines"]} if method.model_path else None
    return SegmenterLabelSource(
        method, worker_count, settings.diameter_px, settings.tile_px, expected_identity
    )


@dataclass(frozen=True)
class _TileSegmenter:
    """Segments windows of one image, in this process or on a Dask worker."""

    source: SegmenterLabelSource
    nuclear: Plane
    pixel_size_um: float | None
    diameter_px: float | None

    @cached_property
    def plan(self) -> SegmentationPlan:
        return self.source.get_segmenter().create_plan(
            self.nuclear, diameter_px=self.diameter_px, pixel_size_um=self.pixel_size_um
        )

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle without `plan`. A Dask worker recreates it with the diameter from this process."""
        return _TileSegmenter, (self.source, self.nuclear, self.pixel_size_um, self.plan.diameter_px.value)

    def __call__(self, window: Window) -> ColumnTable:
        """Return the arrays of the tile's checkpoint, under their stored names."""
        tile = self.plan.segment_window(window)
        if tile.uncertainty is None:
            return {"labels": tile.labels}
        return {"labels": tile.labels, "doubts": tile.uncertainty}
