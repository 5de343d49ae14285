"""Compare match counts and speed with stardist.matching, and measure the memory for a million objects.

    python benchmarks/matching.py PYTHON

PYTHON is an interpreter with `stardist` installed. The memory measurement requires Linux.
"""

import json
import resource
import statistics
import tempfile
from functools import partial
from pathlib import Path

import cyclopts
import numpy as np
import tifffile
from common import (
    NUCLEI_DIRECTORY,
    PEERS_DIRECTORY,
    VALIDATION_SPLITS,
    describe_machine,
    measure_seconds,
    start_worker,
)

import nuclens
from nuclens.evaluation import score_labels
from nuclens.evaluation.protocols import IOU_THRESHOLDS
from nuclens.masks.annotated_datasets import read_annotated_split


def time_million_objects(directory):
    """Time `nuclens.benchmark` on files in which each predicted square overlaps four true squares."""
    square = np.zeros((12, 12), np.uint32)
    square[1:, 1:] = 1
    true_labels = np.kron(np.arange(1, 1_000_001, dtype=np.uint32).reshape(1000, 1000), square)
    for directory_name, labels in [
        ("truth", true_labels),
        ("predicted", np.roll(true_labels, (2, 2), (0, 1))),
    ]:
        (directory / directory_name).mkdir()
        tifffile.imwrite(
            directory / directory_name / "a.tif", labels, compression="zlib", compressionargs={"level": 1}
        )
    del true_labels, labels
    elapsed_s = measure_seconds(
        lambda: nuclens.benchmark(
            directory / "truth", directory / "out", predictions={"predicted": directory / "predicted"}
        )
    )
    peak_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(
        f"A million objects in 12,000 x 12,000 px, file to report: {elapsed_s:.0f} s, peak {peak_gb:.1f} GB"
    )


def main(python: Path):
    print(describe_machine())
    with (
        tempfile.TemporaryDirectory() as directory,
        start_worker(python, PEERS_DIRECTORY / "stardist_matching.py") as send_request,
    ):
        time_million_objects(Path(directory))
        pair_count = 0
        mismatches = []
        for dataset_name in VALIDATION_SPLITS:
            for image_name, image, true_labels in read_annotated_split(
                NUCLEI_DIRECTORY / dataset_name / "test"
            ):
                for method in ("network", "fiji-like"):
                    predicted_labels = nuclens.segment(image, method=method).labels
                    tifffile.imwrite(f"{directory}/predicted.tif", predicted_labels)
                    stardist_s, expected_counts = json.loads(
                        send_request(
                            NUCLEI_DIRECTORY / dataset_name / "test" / "labels" / f"{image_name}.tif",
                            f"{directory}/predicted.tif",
                        )
                    )
                    match_counts = score_labels(true_labels, predicted_labels).counts
                    pair_count += 1
                    if [
                        [match_counts[threshold].tp, match_counts[threshold].fp, match_counts[threshold].fn]
                        for threshold in IOU_THRESHOLDS[1:10]
                    ] != expected_counts:
                        mismatches.append(f"{dataset_name}/{image_name}, {method}")
                    if dataset_name == "polyps" and method == "network":
                        nuclens_s = statistics.median(
                            measure_seconds(partial(score_labels, true_labels, predicted_labels))
                            for _ in range(5)
                        )
                        print(
                            f"{image_name}: StarDist {stardist_s:.1f} s, "
                            f"nuclens {nuclens_s:.3f} s, {stardist_s / nuclens_s:.0f}x"
                        )
    print(
        f"{pair_count} pairs of masks at nine thresholds; counts differ in {len(mismatches)}",
        *mismatches,
        sep="\n",
    )


if __name__ == "__main__":
    cyclopts.run(main)
