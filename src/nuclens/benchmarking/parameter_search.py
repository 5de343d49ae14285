"""Cross-validated grid search of the parameters of a classical method."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

import numpy as np

from nuclens.benchmarking.image_collection import ImageCollection
from nuclens.benchmarking.predictors import Prediction, SegmenterPredictor
from nuclens.core.array_types import Array, LabelArray, Shape
from nuclens.core.errors import InputError
from nuclens.core.parallel import map_in_threads
from nuclens.core.windows import expand_window, to_local_window
from nuclens.evaluation import count_matches, find_overlaps, prepare_labels
from nuclens.evaluation.protocols import ScoringProtocol
from nuclens.masks.annotated_regions import AnnotatedRegion
from nuclens.segmentation.classical.segmenter import ClassicalSegmenter


@dataclass
class TunedPredictor:
    """A predictor that segments each region with the parameters that score best on the other folds.

    Call `score_parameter_grid` for every region before the first call of `predict_region`.

    Attributes
    ----------
    segmenter
        The untuned segmenter.
    images
        The images that contain the regions.
    diameter_px
        The typical nucleus diameter, or None to estimate it for each field.
    fixed_parameters
        The parameters that the user specified, which are excluded from the search.
    protocol
        The scoring protocol.
    folds
        The cross-validation fold of each region id. Regions in the same fold are held out together.
    """

    segmenter: ClassicalSegmenter
    images: ImageCollection
    diameter_px: float | None
    fixed_parameters: Mapping[str, str]
    protocol: ScoringProtocol
    folds: Mapping[str, str]
    _grid_scores: dict[str, list[float]] = field(default_factory=dict, init=False)

    @property
    def identity(self) -> dict[str, str]:
        """The parameters that score best on all regions, in the syntax of --method, under the key `use`."""
        parameters = {}
        if self._grid_scores:
            parameters = {**self.fixed_parameters, **self._select_best_parameters(list(self._grid_scores))}
        assignments = ",".join(f"{name}={value}" for name, value in parameters.items())
        return {"use": f"{self.segmenter.name}:{assignments}"}

    def score_parameter_grid(
        self, region: AnnotatedRegion, true_labels: LabelArray, annotated_mask: Array | None
    ) -> None:
        """Record the F1 score of every parameter combination on one region.

        Parameters
        ----------
        region
            The annotated region.
        true_labels
            The ground-truth labels of `region` after `prepare_labels`, of shape (rows, columns).
        annotated_mask
            The annotated pixels of `true_labels`, or None if all pixels are annotated.

        Raises
        ------
        InputError
            If the image of the region cannot be read.
        """
        field_view = self.images.read_field(region, (len(true_labels), true_labels.shape[1]))
        diameter_px = self.segmenter.create_plan(
            field_view.pixels, diameter_px=self.diameter_px, pixel_size_um=field_view.pixel_size_um
        ).diameter_px.value

        def score_parameters(parameters: Mapping[str, Any]) -> float:
            # The threshold depends on the entire field, but only the region and its halo need segmenting.
            plan = self._build_segmenter(parameters).create_plan(field_view.pixels, diameter_px=diameter_px)
            halo_window = expand_window(field_view.region_window, plan.halo_px, field_view.pixels.shape)
            predicted_labels = prepare_labels(
                plan.segment_window(halo_window).labels,
                self.protocol,
                to_local_window(field_view.region_window, halo_window),
                annotated_mask,
            )
            return count_matches(find_overlaps(true_labels, predicted_labels)).f1

        self._grid_scores[region.id] = list(
            map_in_threads(score_parameters, self._list_combinations(), self.segmenter.worker_count)
        )

    def predict_region(self, region: AnnotatedRegion, shape: Shape) -> Prediction:
        """Segment `region`, whose `shape` is `(height, width)`, with the best parameters of the other folds.

        Raises
        ------
        InputError
            If no region of another fold has been scored, or the image cannot be read.
        """
        training_ids = [
            region_id for region_id in self._grid_scores if self.folds[region_id] != self.folds[region.id]
        ]
        if not training_ids:
            raise InputError(
                f"{region.id}: there is no independent region on which to tune {self.segmenter.name}. "
                "Annotate more regions."
            )
        tuned_segmenter = self._build_segmenter(self._select_best_parameters(training_ids))
        predictor = SegmenterPredictor(
            tuned_segmenter, self.images, self.diameter_px, self.segmenter.worker_count
        )
        return predictor.predict_region(region, shape)

    def _list_combinations(self) -> list[dict[str, Any]]:
        parameter_grid = {
            name: parameter_values
            for name, parameter_values in self.segmenter.algorithm.PARAMETER_GRID.items()
            if name not in self.fixed_parameters
        }
        return [
            dict(zip(parameter_grid, parameter_values, strict=True))
            for parameter_values in product(*parameter_grid.values())
        ]

    def _select_best_parameters(self, region_ids: Sequence[str]) -> dict[str, Any]:
        mean_scores = np.mean([self._grid_scores[region_id] for region_id in region_ids], axis=0)
        return self._list_combinations()[int(mean_scores.argmax())]

    def _build_segmenter(self, parameters: Mapping[str, Any]) -> ClassicalSegmenter:
        return replace(self.segmenter, algorithm=replace(self.segmenter.algorithm, **parameters))
