"""Measure the mean F1 of a segmenter with its default settings.

python benchmarks/accuracy.py validation    for selecting settings and training configurations
python benchmarks/accuracy.py test          once per released model

--sizes adds F1 at IoU 0.5 with the true nucleus diameter, and with upscaled images.
"""

from pathlib import Path
from typing import Literal

import cv2
import cyclopts
import numpy as np
from common import VALIDATION_SPLITS, get_split_directory, print_table

import nuclens
from nuclens.core.label_operations import measure_typical_diameter
from nuclens.evaluation import score_labels
from nuclens.masks.annotated_datasets import read_annotated_split


def score_image(image, true_labels, include_sizes, **options):
    def segment_resized(scale_factor=1, diameter_px=None):
        """Segment the image resized by `scale_factor`, and return labels of the original shape."""
        resized_image = cv2.resize(
            image.astype(np.float32), None, fx=scale_factor, fy=scale_factor, interpolation=cv2.INTER_CUBIC
        )
        labels = nuclens.segment(resized_image, diameter_px=diameter_px, **options).labels
        return cv2.resize(
            labels.astype(np.int32), true_labels.shape[::-1], interpolation=cv2.INTER_NEAREST_EXACT
        )

    score = score_labels(true_labels, segment_resized())
    match_counts = score.counts[0.5]
    image_scores = {
        "F1 at IoU 0.5": match_counts.f1,
        "Precision": match_counts.precision,
        "Recall": match_counts.recall,
        "Mean F1, IoU 0.5 to 0.9": score.auc,
    }
    if include_sizes:
        labels_by_variant = {
            "True size": segment_resized(diameter_px=measure_typical_diameter(true_labels)),
            "Enlarged 1.5x": segment_resized(scale_factor=1.5),
            "Enlarged 3x": segment_resized(scale_factor=3),
        }
        image_scores |= {
            variant_name: score_labels(true_labels, labels).counts[0.5].f1
            for variant_name, labels in labels_by_variant.items()
        }
    return image_scores


def main(
    split: Literal["validation", "test"],
    *,
    method: str = "network",
    model: Path | None = None,
    sizes: bool = False,
):
    scores_by_dataset = {}
    for dataset_name in VALIDATION_SPLITS:
        annotated_images = list(read_annotated_split(get_split_directory(dataset_name, split)))
        scores_per_image = [
            score_image(image, true_labels, sizes, method=method, model=model)
            for _, image, true_labels in annotated_images
        ]
        scores_by_dataset[dataset_name] = {
            column: np.mean([image_scores[column] for image_scores in scores_per_image])
            for column in scores_per_image[0]
        }
        nucleus_count = sum(len(np.unique(true_labels)) - 1 for *_, true_labels in annotated_images)
        print(f"{dataset_name}: {len(annotated_images)} images, {nucleus_count:,} nuclei")
    print_table(method, scores_by_dataset)


if __name__ == "__main__":
    cyclopts.run(main)
