"""Sources of predicted labels: masks that another tool stored, and segmenters that run in nuclens."""

import time
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

import numpy as np

from nuclens.benchmarking.image_collection import FieldView, ImageCollection
from nuclens.core.array_types import LabelArray, Shape, Window
from nuclens.core.errors import InputError
from nuclens.core.windows import get_full_window
from nuclens.images.name_matching import CropLocation, NameIndex
from nuclens.masks import is_vector_format, read_mask
from nuclens.masks.annotated_regions import AnnotatedRegion
from nuclens.masks.discovery import check_mask_shape, get_unique_mask
from nuclens.segmentation.base import Segmenter
from nuclens.segmentation.tiling import segment_array

_WARM_UP_SIDE_PX = 256


@dataclass(frozen=True)
class Prediction:
    """The labels that one method predicts for an annotated region.

    Attributes
    ----------
    labels
        A label image of shape (rows, columns), which may extend beyond the region.
    region_window
        The position of the region in `labels`.
    mask_description
        A description of how a stored mask was interpreted, or an empty string for a segmenter.
    seconds_per_megapixel
        The segmentation time in seconds per megapixel, or NaN for a stored mask.
    """

    labels: LabelArray
    region_window: Window
    mask_description: str = ""
    seconds_per_megapixel: float = np.nan


class Predictor(Protocol):
    """A method that can be scored in a benchmark."""

    @property
    def identity(self) -> dict[str, str]:
        """The settings and versions that benchmark.json records for this method."""

    def predict_region(self, region: AnnotatedRegion, shape: Shape) -> Prediction:
        """Return the labels for `region`, whose `shape` is `(height, width)`, or raise `InputError`."""


class StoredMaskPredictor:
    """A predictor that reads the masks of another tool.

    Parameters
    ----------
    directory
        The directory that contains the masks.
    masks
        The name and path of each mask.
    images
        The images against which the mask sizes are validated, or None.
    """

    def __init__(
        self, directory: Path, masks: list[tuple[str, Path]], images: ImageCollection | None
    ) -> None:
        self._directory = directory
        self._name_index = NameIndex(masks)
        self._names_by_path = {path: name for name, path in masks}
        self._images = images
        self._matched_paths: set[Path] = set()
        self._cache_key: tuple[Path, Shape | None] | None = None
        self._cached_prediction: Prediction | None = None

    @property
    def identity(self) -> dict[str, str]:
        """The absolute path of the mask directory."""
        return {"masks": str(self._directory.absolute())}

    @property
    def unmatched_paths(self) -> list[Path]:
        """The paths of the masks that have not matched any region yet."""
        return [path for path in self._names_by_path if path not in self._matched_paths]

    def predict_region(self, region: AnnotatedRegion, shape: Shape) -> Prediction:
        """Read the mask that contains `region`, whose `shape` is `(height, width)`.

        Raises
        ------
        InputError
            If the mask is missing, ambiguous or unreadable, or has the wrong size.
        """
        path, origin = self._find_mask(region, shape)
        raster_shape = None
        if is_vector_format(path):
            covers_only_region = origin is None and not region.files_span_field
            raster_shape = shape if covers_only_region else self._get_expected_shape(path)
        if self._cached_prediction is None or self._cache_key != (path, raster_shape):
            mask = read_mask(path, raster_shape)
            if expected_shape := self._get_expected_shape(path):
                check_mask_shape(path, mask.value.shape, expected_shape, "its name or its image says")
            self._cached_prediction = Prediction(mask.value, get_full_window(mask.value.shape), mask.source)
            self._cache_key = (path, raster_shape)
        row_count, column_count = self._cached_prediction.labels.shape
        region_window = region.get_window(path, (row_count, column_count), origin, shape)
        return replace(self._cached_prediction, region_window=region_window)

    def infer_region_shape(self, region: AnnotatedRegion) -> Shape | None:
        """Return `(height, width)` of the mask that covers exactly `region`, or None if no mask does."""
        with suppress(InputError):
            path, origin = self._find_mask(region, None)
            if origin is None and not region.files_span_field:
                row_count, column_count = read_mask(path).value.shape
                return row_count, column_count
        return None

    def _find_mask(self, region: AnnotatedRegion, shape: Shape | None) -> tuple[Path, tuple[int, int] | None]:
        paths, origin = region.find_sources(self._name_index, shape)
        self._matched_paths.update(paths)
        return get_unique_mask(paths, region.id, self._directory), origin

    def _get_expected_shape(self, path: Path) -> Shape | None:
        """Return the shape that the mask's name specifies, or else the shape of the image of that name."""
        name = self._names_by_path[path]
        mask_region = AnnotatedRegion(name, path, CropLocation.from_name(name))
        if mask_region.location.shape or self._images is None:
            return mask_region.location.shape
        with suppress(InputError):
            return self._images.infer_region_shape(mask_region)
        return None


class SegmenterPredictor:
    """A predictor that segments the field around each region, and measures the elapsed time.

    Parameters
    ----------
    segmenter
        The segmenter to run. The caller manages its lifetime.
    images
        The images that contain the regions.
    diameter_px
        The typical nucleus diameter, or None to estimate it for each field.
    worker_count
        The number of threads.
    """

    def __init__(
        self, segmenter: Segmenter, images: ImageCollection, diameter_px: float | None, worker_count: int
    ) -> None:
        self._segmenter = segmenter
        self._images = images
        self._diameter_px = diameter_px
        self._worker_count = worker_count
        self._cache_key: tuple[str, Window] | None = None
        self._cached_prediction: Prediction | None = None

    @property
    def identity(self) -> dict[str, str]:
        """The identity of the segmenter."""
        return self._segmenter.identity

    def predict_region(self, region: AnnotatedRegion, shape: Shape) -> Prediction:
        """Segment the field that contains `region`, whose `shape` is `(height, width)`.

        Consecutive regions in the same field reuse one segmentation.

        Raises
        ------
        InputError
            If the field cannot be read or segmented.
        """
        field_view = self._images.read_field(region, shape)
        if self._cached_prediction is None:
            # An untimed warm-up call excludes compilation and model loading from the measured time.
            self._segment_field(
                replace(field_view, pixels=field_view.region_pixels[:_WARM_UP_SIDE_PX, :_WARM_UP_SIDE_PX])
            )
        if self._cached_prediction is None or self._cache_key != field_view.cache_key:
            start_time = time.perf_counter()
            labels = self._segment_field(field_view)
            elapsed_s = time.perf_counter() - start_time
            self._cached_prediction = Prediction(
                labels, field_view.region_window, seconds_per_megapixel=elapsed_s / labels.size * 1e6
            )
            self._cache_key = field_view.cache_key
        return replace(self._cached_prediction, region_window=field_view.region_window)

    def _segment_field(self, field_view: FieldView) -> LabelArray:
        plan = self._segmenter.create_plan(
            field_view.pixels, diameter_px=self._diameter_px, pixel_size_um=field_view.pixel_size_um
        )
        return segment_array(plan, field_view.pixels.shape, self._worker_count)
