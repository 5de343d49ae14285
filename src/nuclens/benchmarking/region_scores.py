"""Score every predictor on every annotated region."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from nuclens.benchmarking.image_collection import ImageCollection
from nuclens.benchmarking.metadata import Failure
from nuclens.benchmarking.parameter_search import TunedPredictor
from nuclens.benchmarking.predictors import Predictor, StoredMaskPredictor
from nuclens.core.array_types import Array, LabelArray, Progress, ProgressCallback, Shape
from nuclens.core.errors import InputError
from nuclens.core.sequences import select_spaced_indices
from nuclens.evaluation import Score, prepare_labels, score_labels
from nuclens.evaluation.protocols import ScoringProtocol
from nuclens.masks.annotated_regions import AnnotatedRegion
from nuclens.masks.ground_truth import read_ground_truth

logger = logging.getLogger(__name__)

GROUND_TRUTH_NAME = "truth"
_MAX_PREVIEW_COUNT = 6
_PREVIEW_SIDE_PX = 280
_DENSITY_AREA_PX = 1e5
"""The reference area of a density, which is the nucleus count per `_DENSITY_AREA_PX` annotated pixels."""
_FIRST_PASS_PROGRESS_FRACTION = 0.1
_TUNING_PASS_PROGRESS_FRACTION = 0.85
"""Replaces `_FIRST_PASS_PROGRESS_FRACTION` when the first pass includes the parameter search."""


@dataclass(frozen=True)
class RegionScore:
    """The score and run time of one method on one region. `density` is in nuclei per 100,000 pixels."""

    method: str
    region_id: str
    score: Score
    density: float
    seconds_per_megapixel: float


@dataclass(frozen=True)
class RegionPreview:
    """The arrays from which the report renders a region, cropped to `get_preview_window`.

    Attributes
    ----------
    region_id
        The id of the region.
    density
        The number of true nuclei per 100,000 annotated pixels.
    nuclear
        The nuclear channel, or None if the image is unavailable.
    truth
        The ground-truth labels.
    predictions
        The labels of each method, with its score on the entire region.
    """

    region_id: str
    density: float
    nuclear: Array | None
    truth: LabelArray
    predictions: dict[str, tuple[LabelArray, Score]]


@dataclass
class RegionScorer:
    """Scores predictors against ground truth, and accumulates the results.

    Attributes
    ----------
    predictors
        The predictors, by method name.
    images
        The images that contain the regions, or None if only stored masks are scored.
    protocol
        The scoring protocol.
    region_scores
        One `RegionScore` for each region and method that could be scored.
    failures
        One `Failure` for each ground truth that could not be read and each prediction that failed.
    mask_description_counts
        The number of masks by (method name, description of how the mask was interpreted).
    previews
        The previews of up to `_MAX_PREVIEW_COUNT` regions that span the range of densities.
    """

    predictors: Mapping[str, Predictor]
    images: ImageCollection | None
    protocol: ScoringProtocol
    region_scores: list[RegionScore] = field(default_factory=list, init=False)
    failures: list[Failure] = field(default_factory=list, init=False)
    mask_description_counts: Counter[tuple[str, str]] = field(default_factory=Counter, init=False)
    previews: list[RegionPreview] = field(default_factory=list, init=False)

    def score_regions(self, regions: Sequence[AnnotatedRegion], on_progress: ProgressCallback | None) -> None:
        """Score every predictor on `regions`, and record each `InputError` in `failures`.

        The first pass measures the densities and searches the parameter grids, and the second pass scores
        the predictions. Each pass reads the ground truth, so that only one region is in memory at a time.
        """
        tuned_predictors = [
            predictor for predictor in self.predictors.values() if isinstance(predictor, TunedPredictor)
        ]
        first_pass_fraction = (
            _TUNING_PASS_PROGRESS_FRACTION if tuned_predictors else _FIRST_PASS_PROGRESS_FRACTION
        )
        region_count = len(regions)
        densities: dict[str, float] = {}
        for region_index, region in enumerate(regions):
            if on_progress:
                on_progress(Progress(region.id, first_pass_fraction * region_index, region_count))
            try:
                true_labels, annotated_mask, mask_description = self._read_true_labels(region)
            except InputError as error:
                self._record_failure(region, GROUND_TRUTH_NAME, error)
                continue
            self.mask_description_counts[GROUND_TRUTH_NAME, mask_description] += 1
            densities[region.id] = _compute_density(true_labels, annotated_mask)
            for tuned_predictor in tuned_predictors:
                with suppress(InputError):  # The second pass raises the same error, and records it.
                    tuned_predictor.score_parameter_grid(region, true_labels, annotated_mask)

        ids_by_density = sorted(densities, key=densities.__getitem__)
        preview_ids = {
            ids_by_density[region_index]
            for region_index in select_spaced_indices(len(ids_by_density), _MAX_PREVIEW_COUNT)
        }
        for completed_count, region in enumerate(regions, 1):
            if region.id in densities:
                self._score_region(region, densities[region.id], has_preview=region.id in preview_ids)
            if on_progress:
                remaining_work = (1 - first_pass_fraction) * (region_count - completed_count)
                on_progress(Progress(region.id, region_count - remaining_work, region_count))
        self._log_unmatched_masks()

    def _read_true_labels(self, region: AnnotatedRegion) -> tuple[LabelArray, Array | None, str]:
        """Return the prepared labels, the mask of annotated pixels, and a description of the mask file."""
        ground_truth = read_ground_truth(region, self._infer_region_shape)
        mask_description = ground_truth.source
        if ground_truth.annotated_area is not None:
            mask_description += ", within the region around them"
        true_labels = prepare_labels(ground_truth.value, self.protocol, area=ground_truth.annotated_area)
        return true_labels, ground_truth.annotated_area, mask_description

    def _infer_region_shape(self, region: AnnotatedRegion) -> Shape | None:
        """Return the shape of the image of `region` or, if `self.images` is None, of a stored mask of it."""
        if self.images:
            return self.images.infer_region_shape(region)
        for predictor in self.predictors.values():
            if isinstance(predictor, StoredMaskPredictor) and (shape := predictor.infer_region_shape(region)):
                return shape
        return None

    def _score_region(self, region: AnnotatedRegion, density: float, *, has_preview: bool) -> None:
        true_labels, annotated_mask, _ = self._read_true_labels(region)
        shape = (len(true_labels), true_labels.shape[1])
        preview_window = get_preview_window(shape)
        preview_predictions = {}
        for method, predictor in self.predictors.items():
            try:
                prediction = predictor.predict_region(region, shape)
            except InputError as error:
                self._record_failure(region, method, error)
                continue
            predicted_labels = prepare_labels(
                prediction.labels, self.protocol, prediction.region_window, annotated_mask
            )
            score = score_labels(true_labels, predicted_labels, self.protocol)
            self.region_scores.append(
                RegionScore(method, region.id, score, density, prediction.seconds_per_megapixel)
            )
            if prediction.mask_description:
                self.mask_description_counts[method, prediction.mask_description] += 1
            preview_predictions[method] = (predicted_labels[preview_window].copy(), score)
        if has_preview and preview_predictions:
            nuclear_pixels = None
            if self.images:
                with suppress(InputError):  # Stored masks can be scored without their image.
                    nuclear_pixels = (
                        self.images.read_field(region, shape).region_pixels[preview_window].copy()
                    )
            self.previews.append(
                RegionPreview(
                    region.id,
                    density,
                    nuclear_pixels,
                    true_labels[preview_window].copy(),
                    preview_predictions,
                )
            )

    def _record_failure(self, region: AnnotatedRegion, method: str, error: InputError) -> None:
        logger.error("%s: %s", method, error)
        self.failures.append(Failure(method=method, image=region.id, error=str(error)))

    def _log_unmatched_masks(self) -> None:
        for method, predictor in self.predictors.items():
            if isinstance(predictor, StoredMaskPredictor) and (unmatched_paths := predictor.unmatched_paths):
                logger.warning(
                    "%s: %d masks match no ground truth, such as %s.",
                    method,
                    len(unmatched_paths),
                    unmatched_paths[0],
                )


def get_preview_window(shape: Shape) -> tuple[slice, ...]:
    """Return the central preview window of a region whose `shape` is `(height, width)` in pixels."""
    return tuple(
        slice(max(length - _PREVIEW_SIDE_PX, 0) // 2, (length + _PREVIEW_SIDE_PX) // 2) for length in shape
    )


def _compute_density(true_labels: LabelArray, annotated_mask: Array | None) -> float:
    area_px = true_labels.size if annotated_mask is None else max(int(annotated_mask.sum()), 1)
    return len(np.unique(true_labels[true_labels > 0])) / area_px * _DENSITY_AREA_PX
