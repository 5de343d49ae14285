"""Extract annotated crops from a user's images, from masks or from the grades of a review."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import cv2
import numpy as np
import pandas as pd

from nuclens.benchmarking.image_collection import ImageCollection
from nuclens.core.array_types import Array, LabelArray, Plane, Window
from nuclens.core.windows import expand_window, split_into_windows, to_global_window, to_local_window
from nuclens.evaluation.protocols import MIN_DETECTED_FRACTION
from nuclens.images.image import Image
from nuclens.images.name_matching import CropLocation
from nuclens.masks import MaskEncoding
from nuclens.masks.annotated_regions import AnnotatedRegion
from nuclens.masks.ground_truth import read_ground_truth
from nuclens.measurement.schema import HASH_COLUMN, Origin
from nuclens.pipeline.run_pipeline import RunPipeline
from nuclens.quality.grades import aggregate_grades
from nuclens.segmentation.base import Segmenter
from nuclens.segmentation.tiling import segment_array

logger = logging.getLogger(__name__)

_MAX_CROP_SIDE_PX = 2048
_CROP_MARGIN_PX = 128
_MAX_AREA_TO_MEDIAN_RATIO = 12
"""An outline above this multiple of the median area is more likely a region or a cluster than a nucleus."""
_BOUNDARY_TOLERANCE_FACTOR = 0.12
"""A prediction may exceed an outline by this multiple of the square root of the mean nucleus area."""
_MAX_EXCESS_AREA_FRACTION = 0.15
"""A predicted object includes an unannotated nucleus if its area beyond the boundary tolerance exceeds this
fraction of the mean nucleus area."""


@dataclass(frozen=True)
class AnnotatedCrop:
    """A part of an image with its annotations, for training or for the holdout set.

    Attributes
    ----------
    name
        The display name in messages and result tables.
    image_id
        The id of the slide or field that contains the crop. Crops of one image are statistically dependent.
    origin
        The (row, column) of `labels` in the image `image_id`.
    pixels
        The nuclear channel, with a margin around `window`.
    window
        The position of `labels` and `annotated_mask` in `pixels`.
    labels
        The annotated nuclei, numbered consecutively from 1.
    annotated_mask
        True where `labels` reliably distinguishes nuclei from background.
    diameter_px
        The nucleus diameter that the segmenter assumes for this image.
    extent_description
        Display text that describes how the annotation was interpreted.
    """

    name: str
    image_id: str
    origin: tuple[int, int]
    pixels: Array
    window: Window
    labels: LabelArray
    annotated_mask: Array
    diameter_px: float | None
    extent_description: str

    @property
    def nucleus_count(self) -> int:
        """The number of annotated nuclei."""
        return int(self.labels.max())

    def predict_labels(self, segmenter: Segmenter) -> LabelArray:
        """Segment `pixels`, and return the labels within `window`."""
        plan = segmenter.create_plan(self.pixels, diameter_px=self.diameter_px, pixel_size_um=None)
        return segment_array(plan, self.pixels.shape)[self.window]

    def remove_annotations(self, mask: Array) -> Self:
        """Return a copy in which the boolean `mask`, and every nucleus that overlaps it, is unannotated."""
        removed_mask = mask | np.isin(self.labels, self.labels[mask & (self.labels > 0)])
        return replace(
            self,
            labels=_renumber_labels(self.labels * ~removed_mask),
            annotated_mask=self.annotated_mask & ~removed_mask,
        )


def read_annotated_crops(
    regions: Sequence[AnnotatedRegion],
    images: ImageCollection,
    segmenter: Segmenter,
    diameter_px: float | None,
    is_complete: bool,
) -> Iterator[AnnotatedCrop]:
    """Yield the annotated parts of `regions`, as crops of at most 2,048 pixels on a side.

    Parameters
    ----------
    regions
        The regions that have a mask.
    images
        The images that contain `regions`.
    segmenter
        Estimates the nucleus diameter, and detects the nuclei that a mask omits.
    diameter_px
        The typical nucleus diameter, or None to estimate it for each field.
    is_complete
        Whether the masks outline every nucleus. It has no effect on a mask that marks its annotated area.

    Raises
    ------
    InputError
        If a mask or its image is missing or cannot be read.
    """
    for region in regions:
        ground_truth = read_ground_truth(region, images.infer_region_shape)
        if ground_truth.encoding is MaskEncoding.BINARY:
            logger.warning("%s is binary, so touching nuclei are treated as one object.", region.truth_path)
        region_shape = (len(ground_truth.value), ground_truth.value.shape[1])
        field_view = images.read_field(region, region_shape)
        image_source, _ = images.find_image(region, region_shape)
        plan = segmenter.create_plan(
            field_view.pixels, diameter_px=diameter_px, pixel_size_um=field_view.pixel_size_um
        )
        if ground_truth.annotated_area is None:
            annotated_mask = np.full(region_shape, is_complete)
            extent_description = f"{ground_truth.source}; all annotated"
        else:
            annotated_mask = ground_truth.annotated_area
            extent_description = f"{ground_truth.source}; within its regions"
        windows = [
            window
            for window in split_into_windows(region_shape, _MAX_CROP_SIDE_PX)
            if annotated_mask[window].any() or ground_truth.value[window].any()
        ]
        if not windows:
            logger.warning("%s contains no outlines, and is skipped.", region.truth_path)
        for crop_number, window in enumerate(windows, 1):
            labels = _renumber_labels(ground_truth.value[window])
            window_in_field = to_global_window(window, field_view.region_window)
            image_id, origin = _locate_in_original_image(
                image_source.scene_id, to_global_window(window_in_field, field_view.field_window)
            )
            pixels, window_in_pixels = _read_with_margin(field_view.pixels, window_in_field)
            crop = AnnotatedCrop(
                name=f"{region.id} ({crop_number})" if len(windows) > 1 else region.id,
                image_id=image_id,
                origin=origin,
                pixels=pixels,
                window=window_in_pixels,
                labels=labels,
                annotated_mask=annotated_mask[window] | (labels > 0),
                diameter_px=plan.diameter_px.value,
                extent_description=extent_description,
            )
            if ground_truth.annotated_area is None and not is_complete:
                crop = _infer_annotated_mask(crop, ground_truth.source, segmenter)
            yield _remove_oversized_outlines(crop)


def read_graded_crops(
    pipeline: RunPipeline, segmenter: Segmenter, diameter_px: float | None
) -> Iterator[AnnotatedCrop]:
    """Yield crops of the nuclei that most of their reviewers graded good, and of ungraded manual ones.

    Only the good nuclei and a narrow ring of background around each nucleus are marked as annotated.

    Parameters
    ----------
    pipeline
        The pipeline of the reviewed run.
    segmenter
        Estimates the nucleus diameter.
    diameter_px
        The typical nucleus diameter, or None to estimate it for each image.
    """
    run = pipeline.run
    for image_record in run.images:
        nuclei = pd.DataFrame(run.read_image_nuclei(image_record, ["area_px"]))
        is_good = (nuclei[run.origin_column] == Origin.MANUAL).to_numpy()
        if image_record.id in run.grades.image_ids:
            mean_grades = aggregate_grades(
                run.grades.find_grades(image_record.id, nuclei[HASH_COLUMN].to_numpy())
            )
            is_good = np.where(np.isnan(mean_grades), is_good, mean_grades > 0.5)
        good_nuclei = nuclei[is_good]
        if len(good_nuclei):
            with (
                pipeline.open_labeled_image(image_record) as labeled_image,
                labeled_image.open_image() as image,
            ):
                plan = segmenter.create_plan(
                    image.nuclear, diameter_px=diameter_px, pixel_size_um=image.info.pixel_size_um.value
                )
                yield from _crop_graded_nuclei(
                    good_nuclei, labeled_image.labels, image, plan.diameter_px.value
                )


def _crop_graded_nuclei(
    good_nuclei: pd.DataFrame, label_plane: Plane, image: Image, diameter_px: float | None
) -> Iterator[AnnotatedCrop]:
    """Yield one crop for each cell of a square grid that contains the centroid of a good nucleus."""
    margin_px = int(3 * np.sqrt(good_nuclei["area_px"].max()))
    cell_side_px = 8 * margin_px
    ring_width_px = margin_px / 12
    grid_cells = good_nuclei.groupby([good_nuclei[column] // cell_side_px for column in ("y_px", "x_px")])
    for crop_number, (_, cell_nuclei) in enumerate(grid_cells, 1):
        row_slice = slice(int(cell_nuclei["y_px"].min()), int(cell_nuclei["y_px"].max()) + 1)
        column_slice = slice(int(cell_nuclei["x_px"].min()), int(cell_nuclei["x_px"].max()) + 1)
        window = expand_window((row_slice, column_slice), margin_px, image.info.shape)
        labels = np.asarray(label_plane[window])
        good_mask = np.isin(labels, cell_nuclei["label"])
        max_distances_px = np.minimum(_approximate_distance_to((labels > 0) & ~good_mask), ring_width_px)
        image_id, origin = _locate_in_original_image(image.info.scene_id, window)
        pixels, window_in_pixels = _read_with_margin(image.nuclear, window)
        yield AnnotatedCrop(
            name=f"{image.info.id} (graded {crop_number})",
            image_id=image_id,
            origin=origin,
            pixels=pixels,
            window=window_in_pixels,
            labels=_renumber_labels(labels * good_mask),
            annotated_mask=_approximate_distance_to(good_mask) < max_distances_px,
            diameter_px=diameter_px,
            extent_description="graded good, or drawn manually",
        )


def _infer_annotated_mask(crop: AnnotatedCrop, mask_description: str, segmenter: Segmenter) -> AnnotatedCrop:
    """Mark as unannotated the pixels that are closer to an omitted nucleus than to an outline.

    A mask does not record which nuclei were omitted, and omitted nuclei must not become background targets.
    A predicted object is classified as omitted if less than `MIN_DETECTED_FRACTION` of its area overlaps the
    outlines, or if its area beyond the boundary tolerance exceeds `_MAX_EXCESS_AREA_FRACTION` of the mean
    nucleus area.
    """
    foreground_mask = crop.labels > 0
    predicted_labels = crop.predict_labels(segmenter)
    mean_area_px = np.count_nonzero(foreground_mask) / crop.nucleus_count
    distances_px = _approximate_distance_to(foreground_mask)
    excess_mask = (predicted_labels > 0) & (distances_px > _BOUNDARY_TOLERANCE_FACTOR * np.sqrt(mean_area_px))
    areas_px = np.bincount(predicted_labels.ravel())
    overlap_areas_px = np.bincount(predicted_labels[foreground_mask], minlength=len(areas_px))
    excess_areas_px = np.bincount(predicted_labels[excess_mask], minlength=len(areas_px))
    is_omitted = overlap_areas_px < MIN_DETECTED_FRACTION * areas_px
    is_omitted |= excess_areas_px > _MAX_EXCESS_AREA_FRACTION * mean_area_px
    is_omitted[0] = False
    omitted_distances_px = _approximate_distance_to(is_omitted[predicted_labels] & ~foreground_mask)
    return replace(
        crop,
        annotated_mask=foreground_mask | (distances_px < omitted_distances_px),
        extent_description=(
            f"{mask_description}; {is_omitted.sum()} detected objects have no outline, and are ignored"
        ),
    )


def _remove_oversized_outlines(crop: AnnotatedCrop) -> AnnotatedCrop:
    areas_px = np.bincount(crop.labels.ravel())[1:]
    if not len(areas_px):
        return crop
    oversized_labels = np.flatnonzero(areas_px > _MAX_AREA_TO_MEDIAN_RATIO * np.median(areas_px)) + 1
    if not len(oversized_labels):
        return crop
    logger.warning(
        "%s: %d outlines exceed %d times the median area, and are ignored.",
        crop.name,
        len(oversized_labels),
        _MAX_AREA_TO_MEDIAN_RATIO,
    )
    return crop.remove_annotations(np.isin(crop.labels, oversized_labels))


def _locate_in_original_image(scene_id: str, window: Window) -> tuple[str, tuple[int, int]]:
    """Return the id of the original image, and the (row, column) of `window` in it.

    A crop from `nuclens sample` maps to the id of its slide. All time points map to one id, because they
    contain the same nuclei.
    """
    location = CropLocation.from_name(scene_id)
    top, left = location.origin or (0, 0)
    return location.image_name.replace("/", "_"), (top + window[0].start, left + window[1].start)


def _read_with_margin(plane: Plane, window: Window) -> tuple[Array, Window]:
    """Return a copy of `plane[window]` with a margin, and `window` in the coordinates of the copy."""
    expanded_window = expand_window(window, _CROP_MARGIN_PX, plane.shape)
    return np.array(plane[expanded_window]), to_local_window(window, expanded_window)


def _renumber_labels(labels: LabelArray) -> LabelArray:
    return np.searchsorted(np.union1d(0, labels), labels).astype(np.int32)


def _approximate_distance_to(mask: Array) -> Array:
    """Return each pixel's 3 x 3 chamfer distance to the boolean `mask`, in pixels.

    The exact `compute_distance_transform` would select different pixels, and so change the trained models.
    """
    return cv2.distanceTransform((~mask).view(np.uint8), cv2.DIST_L2, 3)
