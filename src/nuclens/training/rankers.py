"""`python -m nuclens.training.rankers DATA OUTPUT` refits the built-in rankers. It does not import torch."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import cyclopts
import numpy as np
import pandas as pd

from nuclens.core.array_types import Array, LabelArray
from nuclens.core.column_table import to_column_table
from nuclens.core.parallel import count_cores, map_in_threads
from nuclens.evaluation.matching import find_best_ious, find_overlaps
from nuclens.io.atomic_writes import write_json
from nuclens.masks.annotated_datasets import read_annotated_split
from nuclens.measurement import measure_features
from nuclens.pipeline.segmenter_registry import MethodSpec, load_segmenter
from nuclens.quality.features import FEATURE_GROUPS, add_relative_features, list_features
from nuclens.quality.grades import MIN_GOOD_IOU, MIN_MAYBE_IOU
from nuclens.quality.logistic_regression import fit_logistic_ranker
from nuclens.quality.network_features import measure_network_agreement, predict_with_network
from nuclens.quality.ranker import Ranker
from nuclens.segmentation.classical.algorithms import CLASSICAL_ALGORITHMS
from nuclens.segmentation.network.presets import DEFAULT_METHOD
from nuclens.segmentation.network.runtime import load_network
from nuclens.segmentation.tiling import segment_array
from nuclens.simulation import SCENES, simulate_specimen
from nuclens.simulation.camera import degrade_image
from nuclens.simulation.populations import simulate_mixed_sizes
from nuclens.simulation.random_fields import sample_log_uniform
from nuclens.training.datasets import DATASET_WEIGHTS

type AnnotatedImage = tuple[str, Array, LabelArray]

GROUND_TRUTH_NAME = "truth"
_SIMULATED_DATASET_NAME = "simulated"
_DEFAULT_RANKER_FEATURES = (
    *FEATURE_GROUPS["network"],
    "solidity",
    "circularity",
    "on_border",
)
"""Features that segmentation already computes. Adding all others increased the ROC AUC by under 0.005.
`relative_size` is omitted, because it would reject lymphocytes among tumor nuclei."""
_BLIND_RANKER_FEATURES = list_features(["shape", "surroundings"])
_SIMULATED_FIELD_COUNT = 120
_MIXED_SIZE_INTERVAL = 5
_SIMULATED_DATASET_WEIGHT = 2
_SIMULATION_SEED = (777, 2)
"""The seed of the validation fields. It differs from every training seed, which prevents data leakage."""
_EFFECTIVE_SAMPLE_SIZE = 4000
"""The sample weights sum to this value, because the candidates are not statistically independent."""


def measure_candidates(annotated_images: Iterable[AnnotatedImage]) -> pd.DataFrame:
    """Measure the objects of the network, of each classical method and of the ground truth.

    Parameters
    ----------
    annotated_images
        The name, nuclear channel and ground-truth labels of each image.

    Returns
    -------
    pandas.DataFrame
        One row for each object, with its features, its `image`, its `method`, and its highest `iou` with a
        ground-truth object.
    """
    classical_segmenters = {
        method: load_segmenter(MethodSpec.from_text(method), 1) for method in CLASSICAL_ALGORITHMS
    }

    def measure_image(annotated_image: AnnotatedImage) -> pd.DataFrame:
        image_name, image, true_labels = annotated_image
        prediction = predict_with_network(image)
        labels_by_method = {DEFAULT_METHOD: np.asarray(prediction.labels), GROUND_TRUTH_NAME: true_labels}
        for method, segmenter in classical_segmenters.items():
            plan = segmenter.create_plan(image, diameter_px=prediction.diameter_px, pixel_size_um=None)
            labels_by_method[method] = segment_array(plan, image.shape)
        candidate_tables = []
        for method, labels in labels_by_method.items():
            if labels.any():
                features = add_relative_features(
                    to_column_table(measure_features(labels, image))
                    | measure_network_agreement(labels, prediction)
                )
                best_ious = find_best_ious(find_overlaps(true_labels, labels))
                candidate_tables.append(
                    pd.DataFrame(features).assign(image=image_name, method=method, iou=best_ious)
                )
        return pd.concat(candidate_tables)

    return pd.concat(map_in_threads(measure_image, annotated_images, count_cores()), ignore_index=True)


def collect_validation_candidates(data_directory: Path) -> pd.DataFrame:
    """Return `measure_candidates` of the validation splits and of simulated tissue, with a `set` column.

    None of these images is in the training set of the network.
    """
    datasets = {
        dataset_name: read_annotated_split(data_directory / dataset_name / "val")
        for dataset_name in DATASET_WEIGHTS
    } | {_SIMULATED_DATASET_NAME: _simulate_validation_images()}
    return pd.concat(
        (measure_candidates(images).assign(set=dataset_name) for dataset_name, images in datasets.items()),
        ignore_index=True,
    )


def fit_balanced_ranker(candidates: pd.DataFrame, feature_names: Iterable[str], min_iou: float) -> Ranker:
    """Fit a ranker that predicts from `feature_names` whether a candidate's `iou` is at least `min_iou`.

    `candidates` is a table from `collect_validation_candidates`. Every public dataset has the same total
    weight. Within a dataset, the network, the ground truth and the combined classical methods have equal
    total weights.
    """
    is_classical = candidates["method"].isin(CLASSICAL_ALGORITHMS)
    method_groups = candidates["method"].where(~is_classical, "classical")
    weights = 1 / candidates.groupby(["set", method_groups])["iou"].transform("size").to_numpy()
    weights *= np.where(candidates["set"] == _SIMULATED_DATASET_NAME, _SIMULATED_DATASET_WEIGHT, 1)
    targets = (candidates["iou"] >= min_iou).to_numpy(float)
    return fit_logistic_ranker(
        candidates, targets, list(feature_names), weights=weights * _EFFECTIVE_SAMPLE_SIZE / weights.sum()
    )


def refit_rankers(data: Path, output: Path) -> None:
    """Fit the two built-in rankers to the outputs of the built-in network.

    Parameters
    ----------
    data
        The directory that contains SET/val/{images,labels} for dsb2018, kromp, bitdepth and hnscc.
    output
        The directory for default.json and blind.json.
    """
    candidates = collect_validation_candidates(data)
    provenance = f"in the val splits of {', '.join(DATASET_WEIGHTS)}, and in simulated tissue"
    predicted_candidates = candidates[candidates["method"] != GROUND_TRUTH_NAME]
    default_ranker = replace(
        fit_balanced_ranker(predicted_candidates, _DEFAULT_RANKER_FEATURES, MIN_GOOD_IOU),
        description=f"The default ranker: {len(predicted_candidates):,} outline-derived grades {provenance}",
        network_digest=load_network("outlines").digest,
    )
    # Without ground-truth examples, the blind ranker would favor the network's outlines for their smoothness.
    # The ground truth is weighted as one more method, so that irregular outlines are not favored instead.
    blind_ranker = replace(
        fit_balanced_ranker(candidates.assign(method="any"), _BLIND_RANKER_FEATURES, MIN_MAYBE_IOU),
        description=f"Whether an outline matches at IoU {MIN_MAYBE_IOU}: "
        f"{len(candidates):,} outlines {provenance}",
    )
    write_json(output / "default.json", default_ranker.to_dict())
    write_json(output / "blind.json", blind_ranker.to_dict())


def _simulate_validation_images() -> Iterator[AnnotatedImage]:
    scene_names = ("glands", *SCENES)  # "glands" is used twice as often as any other scene.
    for field_index in range(_SIMULATED_FIELD_COUNT):
        rng = np.random.default_rng([*_SIMULATION_SEED, field_index])
        diameter_px = sample_log_uniform(rng, 11, 24)
        if field_index % _MIXED_SIZE_INTERVAL:
            specimen = simulate_specimen(
                rng, (256, 256), diameter_px, scene_names[field_index % len(scene_names)]
            )
        else:
            specimen = simulate_mixed_sizes(rng, (384, 384), diameter_px, rng.uniform(2, 4))
        if specimen.labels.any():
            yield str(field_index), degrade_image(rng, specimen.image, diameter_px), specimen.labels


if __name__ == "__main__":
    cyclopts.run(refit_rankers)
