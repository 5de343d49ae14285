"""Rank methods by their estimated accuracy on images that have no ground truth."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from nuclens import __version__
from nuclens.benchmarking.image_collection import ImageCollection
from nuclens.benchmarking.metadata import FORMAT_VERSION, EstimateMetadata, Failure
from nuclens.benchmarking.predictors import Predictor
from nuclens.benchmarking.region_scores import get_preview_window
from nuclens.benchmarking.results import write_result_files
from nuclens.core.array_types import Array, LabelArray, Progress, ProgressCallback, Shape
from nuclens.core.errors import InputError
from nuclens.core.sequences import select_spaced_indices
from nuclens.core.windows import get_window_shape
from nuclens.images.discovery import ImageSource
from nuclens.images.name_matching import CropLocation, strip_mask_affixes
from nuclens.io.temporary_arrays import is_slide
from nuclens.masks.annotated_regions import AnnotatedRegion
from nuclens.quality.method_estimation import cross_score_methods, estimate_field_scores, rank_methods
from nuclens.segmentation.network.diameter_estimation import estimate_diameter
from nuclens.segmentation.network.runtime import load_network

logger = logging.getLogger(__name__)

_MAX_IMAGE_COUNT = 100
_MAX_FIELDS_PER_SLIDE = 6
_MAX_PREVIEW_COUNT = 3
_MIN_F1_DIFFERENCE = 0.02
"""A smaller difference between two estimated F1 scores is reported as a tie."""
_IMAGE_FAILURE_NAME = "images"
"""The `method` of a failure that occurs before any method has run on the image."""


class FieldPreview(NamedTuple):
    """The nuclear channel and each method's labels in the central window of a field."""

    nuclear: Array
    predictions: dict[str, LabelArray]


@dataclass(frozen=True)
class Estimate:
    """A ranking of methods without ground truth, as returned by :func:`nuclens.benchmark`.

    The manual's page on scoring describes the columns of the two tables.

    Attributes
    ----------
    summary : pandas.DataFrame
        One row for each method, in rank order, with its estimated F1 score, the estimated number and
        fraction of its outlines that are good, and its median run time.
    images : pandas.DataFrame
        The estimates for each method and field.
    advice : str
        A conclusion that names the highest-ranked method.
    failures : list of dict
        The ``method``, ``image`` and ``error`` of each image that could not be evaluated.
    metadata : dict
        The content of ``benchmark.json``.
    previews : dict of str to FieldPreview
        The preview arrays of the fields that the report shows, by field id.
    """

    summary: pd.DataFrame
    images: pd.DataFrame
    advice: str
    failures: list[Failure]
    metadata: EstimateMetadata
    previews: dict[str, FieldPreview]

    def save_tables(self, directory: Path) -> None:
        """Write ``benchmark.json``, ``summary.csv`` and ``images.csv`` to ``directory``."""
        write_result_files(directory, self.metadata, {"summary": self.summary, "images": self.images})


def estimate_methods(
    image_sources: Sequence[ImageSource],
    images: ImageCollection,
    predictors: Mapping[str, Predictor],
    diameter_px: float | None,
    on_progress: ProgressCallback | None,
) -> Estimate:
    """Rank `predictors` without ground truth. A field on which one method fails is excluded for all methods.

    Parameters
    ----------
    image_sources
        The images to evaluate. If there are more than 100, an evenly spaced subset is used.
    images
        The collection from which the fields of `image_sources` are read.
    predictors
        The predictors, by method name.
    diameter_px
        The typical nucleus diameter, or None to estimate it for each image.
    on_progress
        Called before each image is evaluated.

    Raises
    ------
    InputError
        If no field could be evaluated for every method, or no method detects a nucleus.
    """
    selected_sources = [
        image_sources[image_index]
        for image_index in select_spaced_indices(len(image_sources), _MAX_IMAGE_COUNT)
    ]
    if len(selected_sources) < len(image_sources):
        logger.warning(
            "The methods are compared on %d evenly spaced images out of %d.",
            len(selected_sources),
            len(image_sources),
        )
    preview_indices = select_spaced_indices(len(selected_sources), _MAX_PREVIEW_COUNT)
    cross_scores = []
    method_timings = []
    failures = []
    previews: dict[str, FieldPreview] = {}
    for image_index, source in enumerate(selected_sources):
        if on_progress:
            on_progress(Progress(source.id, image_index, len(selected_sources)))
        method = _IMAGE_FAILURE_NAME
        try:
            for region, shape, estimated_diameter_px in _select_fields(source):
                nuclear_pixels = images.read_field(region, shape).region_pixels
                labels_by_method = {}
                for method, predictor in predictors.items():
                    prediction = predictor.predict_region(region, shape)
                    labels_by_method[method] = prediction.labels[prediction.region_window]
                    method_timings.append((method, prediction.seconds_per_megapixel))
                field_cross_scores = cross_score_methods(
                    labels_by_method, nuclear_pixels, diameter_px or estimated_diameter_px
                )
                cross_scores.append(field_cross_scores.assign(image=region.id))
                if image_index in preview_indices and len(previews) < _MAX_PREVIEW_COUNT:
                    window = get_preview_window(shape)
                    previews[region.id] = FieldPreview(
                        nuclear_pixels[window].copy(),
                        {name: labels[window].copy() for name, labels in labels_by_method.items()},
                    )
        except InputError as error:
            logger.error("%s: %s", method, error)
            failures.append(Failure(method=method, image=source.id, error=str(error)))
    if not cross_scores:
        raise InputError(
            "No image could be evaluated for every method. The preceding errors state the causes."
        )
    field_scores = estimate_field_scores(pd.concat(cross_scores, ignore_index=True))
    if not field_scores["objects"].any():
        raise InputError("No method detected any nucleus, so the methods cannot be ranked. Check --channel.")
    median_timings = (
        pd.DataFrame(method_timings, columns=["method", "seconds_per_megapixel"])
        .dropna()
        .groupby("method")
        .median()
    )
    summary = rank_methods(field_scores).join(median_timings, on="method")
    advice = _format_advice(summary)
    metadata = EstimateMetadata(
        format_version=FORMAT_VERSION,
        nuclens_version=__version__,
        protocol="estimated",
        recommendation=advice,
        methods={name: predictor.identity for name, predictor in predictors.items()},
        failures=failures,
    )
    return Estimate(summary, field_scores, advice, failures, metadata, previews)


def _select_fields(source: ImageSource) -> Iterator[tuple[AnnotatedRegion, Shape, float | None]]:
    """Yield the region, shape and estimated nucleus diameter (px) of each field to evaluate.

    The field is the entire image or, in a slide, one of several windows that contain nuclei.
    """
    with source.open_image() as image:
        size_network = load_network("sizes")
        diameter_estimate = estimate_diameter(size_network, image.nuclear, image.info.pixel_size_um.value, 1)
        size_network.release_memory()
    if not is_slide(image.info.shape):
        region = AnnotatedRegion(source.id, source.files[0], CropLocation.from_name(source.id))
        yield region, image.info.shape, diameter_estimate.diameter_px
        return
    for window in diameter_estimate.windows_with_nuclei[:_MAX_FIELDS_PER_SLIDE]:
        top = window[0].start
        left = window[1].start
        shape = get_window_shape(window)
        location = CropLocation(strip_mask_affixes(source.id), (top, left), shape)
        region = AnnotatedRegion(f"{source.id}_x{left}_y{top}", source.files[0], location)
        yield region, shape, diameter_estimate.diameter_px


def _format_advice(summary: pd.DataFrame) -> str:
    best_row, *other_rows = summary.to_dict("records")
    if not other_rows:
        return f"Only {best_row['method']} was run, so there is no ranking. Its scores are estimates."
    second_row = other_rows[0]
    f1_difference = best_row["estimated_f1"] - second_row["estimated_f1"]
    if f1_difference >= _MIN_F1_DIFFERENCE:
        comparison = f"ahead of {second_row['method']} by {f1_difference:.2f}"
    else:
        comparison = f"approximately tied with {second_row['method']}"
    return (
        f"These are estimates without ground truth: {best_row['method']} ranks first, {comparison}. "
        "To confirm this, annotate some regions from nuclens sample, and pass them as --truth."
    )
