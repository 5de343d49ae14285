"""Evaluate the default order of grading and the advice after a fit, with simulated grades.

python benchmarks/grading.py [DATASET]

A simulated reviewer grades an outline of the validation split as good if its IoU with the true outline
reaches a threshold, or at random. Each repeat draws other random keys for the order.
"""

from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

import cyclopts
import numpy as np
import pandas as pd
from common import get_split_directory

import nuclens
from nuclens.api.inputs import open_pipeline
from nuclens.core.column_table import concatenate_tables
from nuclens.evaluation.matching import find_best_ious, find_overlaps
from nuclens.masks import read_mask
from nuclens.quality.features import DEFAULT_FEATURE_GROUPS, list_features
from nuclens.quality.grading_order import sort_for_grading
from nuclens.quality.ranker import load_builtin_ranker
from nuclens.quality.validation import GradedDataset, predict_held_out
from nuclens.quality.verdict import Verdict

FEATURE_NAMES = list_features(DEFAULT_FEATURE_GROUPS)
MIN_GOOD_IOUS = {"IoU 0.7": 0.7, "IoU 0.85": 0.85, "IoU 0.9": 0.9, "Random": None}
GRADE_COUNTS = (30, 100)
REPEAT_COUNT = 20


def collect_nuclei(split_directory):
    """Segment a split, and return the features, the quality and the IoU of each nucleus."""

    def collect_image(image, labeled_image):
        true_labels = read_mask(split_directory / "labels" / f"{image.id}.tif").value
        overlaps = find_overlaps(true_labels, labeled_image.labels[:, :])
        features = pd.DataFrame(concatenate_tables(labeled_image.read_feature_chunks(FEATURE_NAMES)))
        ious = pd.Series(find_best_ious(overlaps), overlaps.predicted_ids)
        return features.assign(image=image.id, subject=image.id, iou=features["label"].map(ious))

    with TemporaryDirectory() as directory:
        run = nuclens.segment(split_directory / "images", Path(directory) / "run")
        with open_pipeline(run) as pipeline:
            nuclei = pd.concat(pipeline.map_images(collect_image), ignore_index=True)
    return nuclei.assign(quality=load_builtin_ranker().predict_quality(nuclei))


def simulate_review(nuclei, min_good_iou, grade_count, rng):
    """Return the verdict, the largest fraction of grades in one image, and the errors on ungraded nuclei."""
    random_hashes = rng.integers(2**62, size=len(nuclei))
    nuclei = nuclei.iloc[sort_for_grading(nuclei.assign(outline_hash=random_hashes), "informative")]
    is_good = nuclei["iou"].to_numpy() >= min_good_iou if min_good_iou else rng.random(len(nuclei)) < 0.5
    grades = pd.DataFrame({"simulated": is_good[:grade_count].astype(float)})
    dataset = GradedDataset(nuclei[:grade_count], grades, FEATURE_NAMES, load_builtin_ranker())
    ungraded_nuclei = nuclei[grade_count:]
    errors = [
        np.mean((ranker.predict_quality(ungraded_nuclei) - is_good[grade_count:]) ** 2)
        for ranker in (load_builtin_ranker(), dataset.fit_ranker())
    ]
    largest_fraction = dataset.features["image"].value_counts(normalize=True).max()
    return predict_held_out(dataset).squared_errors.verdict, largest_fraction, *errors


def main(dataset: str = "kromp"):
    nuclei = collect_nuclei(get_split_directory(dataset, "validation"))
    rng = np.random.default_rng(0)
    print("| Grades | Count | From one image | Error before | Error after | Better | Cannot tell | Worse |")
    print("|---" * 8 + "|")
    for reviewer_name, min_good_iou in MIN_GOOD_IOUS.items():
        for grade_count in GRADE_COUNTS:
            results = [simulate_review(nuclei, min_good_iou, grade_count, rng) for _ in range(REPEAT_COUNT)]
            verdicts = Counter(result[0] for result in results)
            largest_fraction, error_before, error_after = np.mean([result[1:] for result in results], axis=0)
            undecided_count = REPEAT_COUNT - verdicts[Verdict.BETTER] - verdicts[Verdict.WORSE]
            print(
                f"| {reviewer_name} | {grade_count} | {largest_fraction:.0%} | {error_before:.2f} | "
                f"{error_after:.2f} | {verdicts[Verdict.BETTER]} | {undecided_count} | "
                f"{verdicts[Verdict.WORSE]} |",
                flush=True,
            )


if __name__ == "__main__":
    cyclopts.run(main)
