"""Measure the accuracy under real variation, with default settings. No `test` split is read.

python benchmarks/robustness.py [--method accurate] [--model FILE]

The first table scores the `unseen` datasets. The second perturbs up to `MAX_SAMPLE_COUNT` validation images
of each dataset, and gives the mean over the datasets. `perturbations.py` defines each score and reference.
"""

import hashlib
from functools import partial
from pathlib import Path

import cyclopts
import numpy as np
import pandas as pd
import perturbations
from common import NUCLEI_DIRECTORY, VALIDATION_SPLITS, get_split_directory, print_table

from nuclens.core.label_operations import measure_typical_diameter
from nuclens.core.parallel import count_cores, map_in_threads
from nuclens.evaluation import score_labels
from nuclens.masks.annotated_datasets import read_annotated_split
from nuclens.segmentation.network.segmenter import NetworkSegmenter
from nuclens.segmentation.tiling import segment_array

MAX_SAMPLE_COUNT = 6
MIN_NUCLEUS_COUNT = 15
UNSEEN_DATASETS = ("mibi", "deepliif", "blastoderm")
PERTURBATIONS = {
    "Counts per pixel, 9 px nuclei": (perturbations.measure_low_resolution_shot_noise, (10, 3, 1)),
    "Counts per pixel": (perturbations.measure_shot_noise, (10, 3, 1)),
    "Gain of every eighth nucleus": (perturbations.measure_bright_neighbors, (3, 10, 30)),
    "Gain of another part": (perturbations.measure_dim_part, (3, 10, 30)),
    "Tile gap, px": (perturbations.measure_tile_gaps, (1, 2, 4)),
    "Hot pixel fraction": (perturbations.measure_hot_pixels, (0.001, 0.01, 0.03)),
    "No-data value": (perturbations.measure_no_data, (-2, -9999, float(np.finfo(np.float32).min))),
    "Saturated fraction": (perturbations.measure_saturation, (0.25, 0.5, 0.75)),
    "Defocus, diameters": (perturbations.measure_defocus, (0.05, 0.1, 0.15)),
    "Subtracted background": (perturbations.measure_zero_background, (0.15, 0.3)),
    "Diameter ratio, side by side: small nuclei": (
        partial(perturbations.measure_adjacent_part, part_index=0, large_copy_count=4),
        (2, 3, 4),
    ),
    "Diameter ratio, side by side: large nuclei": (
        partial(perturbations.measure_adjacent_part, part_index=1, large_copy_count=1),
        (2, 3, 4),
    ),
    "Diameter ratio, interleaved: small nuclei": (
        partial(perturbations.measure_interleaved_part, part_index=0),
        (2, 3, 4),
    ),
    "Diameter ratio, interleaved: large nuclei": (
        partial(perturbations.measure_interleaved_part, part_index=1),
        (2, 3, 4),
    ),
    "Diameter ratio: count over rotations": (perturbations.measure_rotation, (2, 4)),
}


def score_dataset(segmenter, split_directory):
    def score_image(annotated_image):
        _, image, true_labels = annotated_image
        plan = segmenter.create_plan(image)
        score = score_labels(true_labels, segment_array(plan, image.shape))
        diameter_ratio = (plan.diameter_px.value or 0) / measure_typical_diameter(true_labels)
        return {
            "F1 at IoU 0.5": score.counts[0.5].f1,
            "Mean F1, IoU 0.5 to 0.9": score.auc,
            "Diameter off by a factor of 2": not 0.5 < diameter_ratio < 2,
        }

    image_scores = map_in_threads(score_image, read_annotated_split(split_directory), count_cores())
    return pd.DataFrame(image_scores).mean().to_dict()


def load_samples(dataset_name):
    """Return up to `MAX_SAMPLE_COUNT` evenly spaced crops with at least `MIN_NUCLEUS_COUNT` nuclei."""
    annotated_images = read_annotated_split(get_split_directory(dataset_name, "validation"))
    samples = [
        perturbations.create_sample(image, labels) for _, image, labels in annotated_images if labels.any()
    ]
    samples = [sample for sample in samples if len(np.unique(sample.labels)) > MIN_NUCLEUS_COUNT]
    return samples[:: -(-len(samples) // MAX_SAMPLE_COUNT)]


def score_sample(segmenter, sample):
    """Return the perturbation, score and reference score of each row that applies to `sample`."""
    labels_by_digest = {}

    def segment_image(image):
        digest = image.shape, hashlib.sha256(image.tobytes()).digest()
        if digest not in labels_by_digest:
            labels_by_digest[digest] = segment_array(segmenter.create_plan(image), image.shape)
        return labels_by_digest[digest]

    return [
        (f"{title} {strength:g}", *scores)
        for title, (measure_scores, strengths) in PERTURBATIONS.items()
        for strength in strengths
        if (scores := measure_scores(segment_image, sample, strength))
    ]


def score_perturbations(segmenter):
    scores = pd.DataFrame(
        (dataset_name, *row)
        for dataset_name in VALIDATION_SPLITS
        for rows in map_in_threads(
            partial(score_sample, segmenter), load_samples(dataset_name), count_cores()
        )
        for row in rows
    ).set_axis(["dataset", "perturbation", "Score", "Reference"], axis=1)
    dataset_means = scores.groupby(["perturbation", "dataset"], sort=False).mean()
    means = dataset_means.groupby("perturbation", sort=False).mean()
    return means.assign(Ratio=means["Score"] / means["Reference"]).to_dict("index")


def main(*, method: str = "network", model: Path | None = None):
    segmenter = NetworkSegmenter(model, 1, method)
    unseen_directory = NUCLEI_DIRECTORY.parent / "unseen"
    print_table(
        "Unseen", {name: score_dataset(segmenter, unseen_directory / name) for name in UNSEEN_DATASETS}
    )
    print_table("Perturbation", score_perturbations(segmenter))


if __name__ == "__main__":
    cyclopts.run(main)
