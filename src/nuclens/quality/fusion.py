"""Fusion of several segmenters, by greedy selection of their best non-overlapping candidate objects.

On the test sets, fusing the four classical methods increases F1 by 0.06 over the best single method. A fusion
that includes the network is, on average, no more accurate than the network alone.
"""

import json
import math
from collections.abc import Sequence
from contextlib import ExitStack

import numpy as np

from nuclens.core.array_types import Array, LabelArray, Plane, Window
from nuclens.core.jit import compile_kernel
from nuclens.core.label_operations import clean_labels, measure_centroids
from nuclens.core.windows import get_full_window
from nuclens.measurement.bounding_boxes import find_bounding_boxes
from nuclens.measurement.geometry import measure_geometry
from nuclens.measurement.object_groups import measure_object_groups
from nuclens.quality.features import add_relative_features
from nuclens.quality.network_features import NetworkPrediction, measure_network_agreement
from nuclens.quality.ranker import load_builtin_ranker
from nuclens.segmentation.base import SegmentationPlan, Segmenter, TileResult
from nuclens.segmentation.network.segmenter import NetworkSegmenter
from nuclens.segmentation.tiling import StitchedObjects

FUSION_METHOD = "fuse"
_MIN_QUALITY_WITH_NETWORK = 0.15
_MIN_QUALITY_WITHOUT_NETWORK = 0.05
"""The quality threshold if the network is not a member. It is low, because other methods have low recall."""
_MAX_OVERLAP_FRACTION = 0.3
"""The maximum area fraction of a candidate that accepted candidates may overlap. The overlap is trimmed."""


class FusionSegmenter:
    """A `Segmenter` that scores the objects of all members with the built-in ranker, and selects the best.

    Parameters
    ----------
    members
        The segmenters that generate the candidate objects. `close` also closes each member.
    worker_count
        The maximum number of cores for the default network, which computes the ranker's features even if
        it is not in `members`.
    """

    def __init__(self, members: Sequence[Segmenter], worker_count: int) -> None:
        self.members = members
        self._feature_network = NetworkSegmenter(None, worker_count)

    @property
    def identity(self) -> dict[str, str]:
        """The identities of the members, and the digests of the default network and the ranker."""
        member_identities = {
            f"member {number}": json.dumps(member.identity) for number, member in enumerate(self.members, 1)
        }
        return (
            self._feature_network.identity
            | member_identities
            | {"method": FUSION_METHOD, "ranker": load_builtin_ranker().digest}
        )

    def create_plan(
        self, plane: Plane, *, diameter_px: float | None = None, pixel_size_um: float | None = None
    ) -> SegmentationPlan:
        """Create each member's plan for `plane`, and combine them on a common tile grid."""
        network_plan = self._feature_network.create_plan(
            plane, diameter_px=diameter_px, pixel_size_um=pixel_size_um
        )
        member_plans = [
            network_plan
            if member.identity == self._feature_network.identity
            else member.create_plan(plane, diameter_px=diameter_px, pixel_size_um=pixel_size_um)
            for member in self.members
        ]
        all_plans = [network_plan, *member_plans]
        includes_network = any(plan is network_plan for plan in member_plans)
        min_quality = _MIN_QUALITY_WITH_NETWORK if includes_network else _MIN_QUALITY_WITHOUT_NETWORK

        def segment_window(window: Window) -> TileResult:
            network_result = network_plan.segment_window(window)
            prediction = _build_prediction(network_result, network_plan.diameter_px.value)
            candidates = [
                network_result.labels if plan is network_plan else plan.segment_window(window).labels
                for plan in member_plans
            ]
            qualities = [_predict_quality(labels, prediction) for labels in candidates]
            return TileResult(fuse_labels(candidates, qualities, min_quality))

        def release_memory() -> None:
            for plan in all_plans:
                plan.release_memory()

        tile_px = min(plan.tile_px for plan in member_plans)
        grid_px = math.lcm(*(plan.grid_px for plan in all_plans))
        halo_px = math.ceil(max(plan.halo_px for plan in all_plans) / grid_px) * grid_px
        return SegmentationPlan(
            segment_window, network_plan.diameter_px, tile_px, halo_px, grid_px, release_memory
        )

    def close(self) -> None:
        """Close the default network and all members, even if one of them raises an exception."""
        with ExitStack() as exit_stack:
            for segmenter in [self._feature_network, *self.members]:
                exit_stack.callback(segmenter.close)


def fuse_labels(
    candidates: Sequence[LabelArray],
    qualities: Sequence[Array],
    min_quality: float = _MIN_QUALITY_WITHOUT_NETWORK,
) -> LabelArray:
    """Combine label images by accepting their objects in descending order of quality.

    Parameters
    ----------
    candidates
        Label images of the same 2D shape.
    qualities
        For each label image, the qualities of its objects in ascending order of label.
    min_quality
        Objects below this quality are rejected.

    Returns
    -------
    LabelArray
        The fused label image, with consecutive labels from 1.
    """
    layers = np.stack(candidates).astype(np.uint32)
    boxes_by_layer = [find_bounding_boxes(layer, [get_full_window(layer.shape)], 1) for layer in layers]
    layer_indices = np.repeat(np.arange(len(layers)), [len(boxes) for boxes in boxes_by_layer])
    quality = np.concatenate(qualities)
    ranked_indices = np.argsort(-quality, kind="stable")[: np.count_nonzero(quality >= min_quality)]
    ranked_boxes = np.concatenate(boxes_by_layer)[ranked_indices].astype(np.int64)
    fused_labels, areas = _insert_candidates(layers, layer_indices[ranked_indices], ranked_boxes)
    # Trimming may have split a candidate into several connected components.
    return clean_labels(fused_labels, 0.5 * areas[areas > 0].min(initial=fused_labels.size))


def _build_prediction(tile_result: TileResult, diameter_px: float | None) -> NetworkPrediction:
    areas, _, _ = measure_centroids(tile_result.labels)
    uncertainty = None if tile_result.uncertainty is None else tile_result.uncertainty[1 : len(areas)]
    return NetworkPrediction(tile_result.labels, StitchedObjects(areas[1:], uncertainty), diameter_px)


def _predict_quality(labels: LabelArray, prediction: NetworkPrediction) -> Array:
    geometry = measure_object_groups(
        labels,
        lambda group: measure_geometry(group.labels, group.boxes, group.window),
        tile_px=4096,
        workers=1,
    )
    features = add_relative_features(geometry | measure_network_agreement(labels, prediction))
    return load_builtin_ranker().predict_quality(features)


@compile_kernel
def _insert_candidates(layers: Array, layer_indices: Array, boxes: Array) -> tuple[LabelArray, Array]:
    """Write the candidates in order onto unlabeled pixels, and return the labels and each written area."""
    fused_labels = np.zeros(layers.shape[1:], np.int32)
    areas = np.zeros(len(boxes), np.int64)
    for index in range(len(boxes)):
        label, top, bottom, left, right = boxes[index]
        candidate_mask = layers[layer_indices[index], top:bottom, left:right] == label
        fused_crop = fused_labels[top:bottom, left:right]
        unassigned_mask = candidate_mask & (fused_crop == 0)
        if unassigned_mask.sum() >= (1 - _MAX_OVERLAP_FRACTION) * candidate_mask.sum():
            fused_crop += unassigned_mask * np.int32(index + 1)
            areas[index] = unassigned_mask.sum()
    return fused_labels, areas
