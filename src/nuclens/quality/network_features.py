"""Quality features that compare the outlines of any method with the network's prediction for that image."""

from contextlib import closing
from dataclasses import dataclass

import numpy as np

from nuclens.core.array_types import Array, ColumnTable, Plane
from nuclens.evaluation import find_overlaps
from nuclens.evaluation.matching import find_best_matches
from nuclens.measurement.object_groups import ObjectGroup, measure_object_groups
from nuclens.quality.features import NETWORK_AGREEMENT_FEATURES, TYPICAL_DIAMETER_COLUMN
from nuclens.segmentation.network.segmenter import NetworkSegmenter
from nuclens.segmentation.network.uncertainty import UNCERTAINTY_COLUMNS
from nuclens.segmentation.tiling import StitchedObjects, segment_tiles

_UNCERTAINTY_RAMP_IOU = (0.4, 1.0)
"""The IoU range over which the uncertainty weight rises from 0 to 1. Dissimilar outlines have weight 0."""


@dataclass(frozen=True)
class NetworkPrediction:
    """The network's segmentation of an image.

    Attributes
    ----------
    labels
        The label image, with consecutive labels from 1.
    objects
        The area and the uncertainty of each object.
    diameter_px
        The nuclear diameter that determined the scale, or None if it could not be estimated.
    """

    labels: Plane
    objects: StitchedObjects
    diameter_px: float | None


def predict_with_network(image: Array) -> NetworkPrediction:
    """Segment an in-memory nuclear channel of shape (rows, columns) with the default network."""
    labels = np.zeros(image.shape, np.uint32)
    with closing(NetworkSegmenter()) as segmenter:
        plan = segmenter.create_plan(image)
        return NetworkPrediction(labels, segment_tiles(plan, labels), plan.diameter_px.value)


def measure_self_agreement(prediction: NetworkPrediction) -> ColumnTable:
    """Return the result of `measure_network_agreement` for `prediction.labels`, without reading pixels."""
    areas = prediction.objects.areas
    labels = np.arange(1, len(areas) + 1)
    matches = {"label": labels, "network_label": labels, "intersection": areas, "area": areas}
    return _build_feature_table(prediction, matches)


def measure_network_agreement(
    labels: Plane, prediction: NetworkPrediction, worker_count: int = 1
) -> ColumnTable:
    """Compare each object with the network's object that has the highest IoU with it.

    Parameters
    ----------
    labels
        A label image of the same shape as `prediction.labels`.
    prediction
        The network's segmentation of the same image, including its uncertainty.
    worker_count
        The maximum number of threads.

    Returns
    -------
    ColumnTable
        One row per object, with the columns "label", `TYPICAL_DIAMETER_COLUMN`,
        `NETWORK_AGREEMENT_FEATURES` and `UNCERTAINTY_COLUMNS`. Agreement and uncertainty are 0 for an object
        without any overlap.
    """
    network_areas = np.append(np.uint32(0), prediction.objects.areas)

    def match_objects(group: ObjectGroup) -> ColumnTable:
        overlaps = find_overlaps(np.asarray(prediction.labels[group.window]), group.labels)
        network_labels, intersections = find_best_matches(overlaps, network_areas[overlaps.true_ids])
        group_labels, *_ = group.boxes.T
        overlap_indices = np.searchsorted(overlaps.predicted_ids, group_labels)
        return {
            "network_label": network_labels[overlap_indices],
            "intersection": intersections[overlap_indices],
            "area": overlaps.predicted_areas[overlap_indices],
        }

    matches = measure_object_groups(labels, match_objects, tile_px=1024, workers=worker_count)
    return _build_feature_table(prediction, matches)


def _build_feature_table(prediction: NetworkPrediction, matches: ColumnTable) -> ColumnTable:
    assert prediction.objects.uncertainty is not None
    network_labels = matches["network_label"]
    intersections = matches["intersection"].astype(np.float32)
    areas = matches["area"].astype(np.float32)
    # An unmatched object has the network label 0, whose area is set to 1 to avoid a division by zero.
    network_areas = np.append(1, prediction.objects.areas).astype(np.float32)[network_labels]
    iou = intersections / (areas + network_areas - intersections)
    agreements = [iou, intersections / areas, intersections / network_areas]
    weights = np.interp(iou, _UNCERTAINTY_RAMP_IOU, [0, 1]).astype(np.float32)
    uncertainties = [
        np.append(np.float32(0), column)[network_labels] * weights
        for column in prediction.objects.uncertainty.T
    ]
    diameter_px = prediction.diameter_px or (np.sqrt(4 / np.pi * np.median(areas)) if len(areas) else 1)
    return {
        "label": matches["label"],
        TYPICAL_DIAMETER_COLUMN: np.full(len(areas), diameter_px, np.float32),
        **dict(zip(NETWORK_AGREEMENT_FEATURES, agreements, strict=True)),
        **dict(zip(UNCERTAINTY_COLUMNS, uncertainties, strict=True)),
    }
