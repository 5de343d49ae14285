"""Evaluate the default ranker, refitting, F1 estimation and fusion, with grades derived from true outlines.

python benchmarks/quality.py validation    for tuning; the ranker was fitted to its first four datasets
python benchmarks/quality.py test          once per released ranker
"""

from typing import Literal

import cyclopts
import numpy as np
import pandas as pd
from common import NUCLEI_DIRECTORY, VALIDATION_SPLITS, get_split_directory, print_table
from scipy.stats import spearmanr

import nuclens
from nuclens.masks.annotated_datasets import read_annotated_split
from nuclens.quality.features import DEFAULT_FEATURE_GROUPS, list_features
from nuclens.quality.grades import MIN_GOOD_IOU
from nuclens.quality.logistic_regression import fit_logistic_ranker
from nuclens.quality.metrics import measure_calibration_error, measure_roc_auc
from nuclens.quality.ranker import load_builtin_ranker
from nuclens.segmentation.classical.algorithms import CLASSICAL_ALGORITHMS
from nuclens.training.rankers import (
    GROUND_TRUTH_NAME,
    collect_validation_candidates,
    fit_balanced_ranker,
    measure_candidates,
)

METHODS = ["network", *CLASSICAL_ALGORITHMS]
PAPER_FEATURES = [*list_features(["shape", "texture"]), "band_ratio"]
PAPER_FEATURES.remove("on_border")


def evaluate_rankers(candidates, paper_ranker):
    is_good = (candidates["iou"] >= MIN_GOOD_IOU).to_numpy(float)
    predicted_quality = load_builtin_ranker().predict_quality(candidates)
    feature_names = list_features(DEFAULT_FEATURE_GROUPS)
    rng = np.random.default_rng(0)

    def fit_and_predict(train_rows, test_rows):
        return fit_logistic_ranker(
            candidates.iloc[train_rows], is_good[train_rows], feature_names, prior=load_builtin_ranker()
        ).predict_quality(candidates.iloc[test_rows])

    fold_indices = rng.permutation(len(is_good)) % 10
    cross_validated_quality = np.empty(len(is_good))
    for fold_index in range(10):
        cross_validated_quality[fold_indices == fold_index] = fit_and_predict(
            fold_indices != fold_index, fold_indices == fold_index
        )
    random_splits = [
        np.split(rng.permutation(len(is_good)), [min(256, len(is_good) // 2)]) for _ in range(20)
    ]
    subset_predictions = [
        (fit_and_predict(train_rows, test_rows), is_good[test_rows])
        for train_rows, test_rows in random_splits
    ]
    return {
        "Share good": is_good.mean(),
        "ROC area": measure_roc_auc(predicted_quality, is_good),
        "Calibration error": measure_calibration_error(predicted_quality, is_good),
        "Paper's features": measure_roc_auc(paper_ranker.predict_quality(candidates), is_good),
        "Solidity": measure_roc_auc(candidates["solidity"].to_numpy(), is_good),
        "256 grades": np.mean([measure_roc_auc(*prediction) for prediction in subset_predictions]),
        "Error after 256": np.mean(
            [measure_calibration_error(*prediction) for prediction in subset_predictions]
        ),
        "All grades": measure_roc_auc(cross_validated_quality, is_good),
    }


def evaluate_method_estimates(split_directory):
    summary = nuclens.benchmark(
        split_directory / "labels", images=split_directory / "images", methods=[*METHODS, "fuse"]
    ).summary
    true_f1 = summary[summary["stratum"] == "all"].set_index("method")["f1"]
    estimates = (
        nuclens.benchmark(images=split_directory / "images", methods=METHODS)
        .summary.set_index("method")
        .loc[METHODS]
    )
    classical_fusion = nuclens.benchmark(
        split_directory / "labels",
        images=split_directory / "images",
        methods=[f"fuse:{'+'.join(CLASSICAL_ALGORITHMS)}"],
    )
    return {
        "Spearman": spearmanr(estimates["estimated_f1"], true_f1[METHODS])[0],
        "Spearman, judged alone": spearmanr(estimates["estimated_f1_alone"], true_f1[METHODS])[0],
        "Network's estimate minus its F1": estimates["estimated_f1"]["network"] - true_f1["network"],
        "The others'": (estimates["estimated_f1"] - true_f1)[list(CLASSICAL_ALGORITHMS)].mean(),
        "Fusing all five": true_f1["fuse"] - true_f1[METHODS].max(),
        "Fusing the classical four": classical_fusion.summary["f1"][0]
        - true_f1[list(CLASSICAL_ALGORITHMS)].max(),
    }


def main(split: Literal["validation", "test"]):
    training_candidates = collect_validation_candidates(NUCLEI_DIRECTORY)
    candidates_by_dataset = {
        dataset_name: measure_candidates(read_annotated_split(get_split_directory(dataset_name, split)))
        for dataset_name in VALIDATION_SPLITS
    }
    for candidate_kind, methods in [
        ("classical", list(CLASSICAL_ALGORITHMS)),
        ("the network's", ["network"]),
    ]:
        paper_ranker = fit_balanced_ranker(
            training_candidates[training_candidates["method"].isin(methods)], PAPER_FEATURES, MIN_GOOD_IOU
        )
        print_table(
            f"Candidates: {candidate_kind}",
            {
                dataset_name: evaluate_rankers(candidates[candidates["method"].isin(methods)], paper_ranker)
                for dataset_name, candidates in candidates_by_dataset.items()
            },
        )
    pooled_candidates = pd.concat(
        candidates[candidates["method"] != GROUND_TRUTH_NAME] for candidates in candidates_by_dataset.values()
    )
    for is_network, group_candidates in pooled_candidates.groupby(pooled_candidates["method"] == "network"):
        calibration_error = measure_calibration_error(
            load_builtin_ranker().predict_quality(group_candidates),
            (group_candidates["iou"] >= MIN_GOOD_IOU).to_numpy(float),
        )
        print(
            f"Calibration error of all {len(group_candidates):,} {'network' if is_network else 'classical'} "
            f"candidates together: {calibration_error:.3f}"
        )
    print_table(
        "Without truth",
        {
            dataset_name: evaluate_method_estimates(get_split_directory(dataset_name, split))
            for dataset_name in VALIDATION_SPLITS
        },
    )


if __name__ == "__main__":
    cyclopts.run(main)
