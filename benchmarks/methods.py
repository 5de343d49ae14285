"""Measure the accuracy and speed of every available method on every test split.

    python benchmarks/methods.py --imagej ij.jar --cellprofiler PYTHON [--method stardist:python=PYTHON]...

ImageJ and CellProfiler have no usable defaults. They receive the diameter that nuclens estimates and, for
each dataset, the parameters from a grid search on its validation images. The nuclens reimplementations
of both tools use the same grids.
"""

import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from itertools import islice, product
from pathlib import Path
from typing import Literal

import cv2
import cyclopts
import numpy as np
import tifffile
from common import (
    NUCLEI_DIRECTORY,
    PEERS_DIRECTORY,
    VALIDATION_SPLITS,
    describe_machine,
    start_worker,
    time_call,
)

from nuclens.core.parallel import count_cores
from nuclens.evaluation import score_labels
from nuclens.masks.annotated_datasets import read_annotated_split
from nuclens.pipeline.segmenter_registry import MethodSpec, load_segmenter
from nuclens.segmentation.classical.algorithms import CLASSICAL_ALGORITHMS
from nuclens.segmentation.classical.operations import filter_by_diameter
from nuclens.segmentation.network.presets import NETWORK_PRESETS
from nuclens.segmentation.tiling import segment_array

VALIDATION_IMAGE_COUNT = 12
FALLBACK_DIAMETER_PX = 17


def create_parameter_grid(**values_by_parameter):
    return [
        dict(zip(values_by_parameter, combination, strict=True))
        for combination in product(*values_by_parameter.values())
    ]


FIJI_GRID = create_parameter_grid(threshold=["otsu", "li"], blur=[0.03, 0.08])
CELLPROFILER_GRID = create_parameter_grid(
    threshold=["otsu", "li"], declump=["intensity", "shape"], spacing=[0.45, 0.7]
)


def time_segmenter(segmenter, image, diameter_px):
    return time_call(
        lambda: segment_array(
            segmenter.create_plan(image, diameter_px=diameter_px), image.shape, count_cores()
        )
    )


def run_with_defaults(segmenter, image, _):
    return time_segmenter(segmenter, image, None)


def run_reimplementation(method_name, settings, image, diameter_px):
    options = {key: str(value) for key, value in settings.items()}
    return time_segmenter(
        load_segmenter(MethodSpec(method_name, options, method_name), count_cores()), image, diameter_px
    )


def run_imagej(send_request, path, settings, image, diameter_px):
    tifffile.imwrite(path, image.astype(np.float32))
    elapsed_s = float(send_request(path, settings["threshold"].capitalize(), settings["blur"] * diameter_px))
    labels = cv2.connectedComponents(tifffile.imread(path), connectivity=8)[1]
    return filter_by_diameter(labels, 0.35 * diameter_px, 4 * diameter_px), elapsed_s


def run_cellprofiler(send_request, path, settings, image, diameter_px):
    tifffile.imwrite(path, image.astype(np.float32))
    diameter_range_px = round(settings["spacing"] * diameter_px), round(4 * diameter_px)
    elapsed_s = float(send_request(path, settings["threshold"], settings["declump"], *diameter_range_px))
    return tifffile.imread(path), elapsed_s


def load_images(split_directory, target_count=None):
    network = load_segmenter(MethodSpec.from_text("network"), count_cores())
    image_stride = (
        max(len(list((split_directory / "images").iterdir())) // target_count, 1) if target_count else 1
    )
    annotated_images = islice(read_annotated_split(split_directory), 0, None, image_stride)
    return [
        (image, true_labels, network.create_plan(image).diameter_px.value or FALLBACK_DIAMETER_PX)
        for _, image, true_labels in annotated_images
    ]


def score_method(function, annotated_images):
    """Return the means of F1 at IoU 0.5, F1 over IoU 0.5 to 0.9, elapsed time (s) and image megapixels."""
    image_scores = []
    for image, true_labels, diameter_px in annotated_images:
        labels, elapsed_s = function(image, diameter_px)
        score = score_labels(true_labels, labels)
        image_scores.append([score.counts[0.5].f1, score.auc, elapsed_s, image.size / 1e6])
    return np.mean(image_scores, axis=0)


def main(
    imagej: Path | None = None,
    cellprofiler: Path | None = None,
    method: Sequence[str] = (),
    split: Literal["test", "validation"] = "test",
):
    validation_images = {
        dataset_name: load_images(NUCLEI_DIRECTORY / dataset_name / split_name, VALIDATION_IMAGE_COUNT)
        for dataset_name, split_name in VALIDATION_SPLITS.items()
    }
    scored_images = (
        validation_images
        if split == "validation"
        else {
            dataset_name: load_images(NUCLEI_DIRECTORY / dataset_name / "test")
            for dataset_name in VALIDATION_SPLITS
        }
    )
    with ExitStack() as exit_stack:
        image_path = Path(exit_stack.enter_context(tempfile.TemporaryDirectory())) / "image.tif"
        method_specs = map(MethodSpec.from_text, [*NETWORK_PRESETS, *method, *CLASSICAL_ALGORITHMS])
        candidates_by_method = {
            method_spec.label: [partial(run_with_defaults, load_segmenter(method_spec, count_cores()))]
            for method_spec in method_specs
        }
        if imagej:
            send_request = exit_stack.enter_context(
                start_worker(
                    "java", "-Djava.awt.headless=true", "-cp", imagej, PEERS_DIRECTORY / "ImageJWorker.java"
                )
            )
            candidates_by_method["ImageJ, chosen settings"] = [
                partial(run_imagej, send_request, image_path, settings) for settings in FIJI_GRID
            ]
            candidates_by_method["fiji-like, chosen settings"] = [
                partial(run_reimplementation, "fiji-like", settings) for settings in FIJI_GRID
            ]
        if cellprofiler:
            send_request = exit_stack.enter_context(
                start_worker(cellprofiler, PEERS_DIRECTORY / "cellprofiler_worker.py")
            )
            candidates_by_method["CellProfiler, chosen settings"] = [
                partial(run_cellprofiler, send_request, image_path, settings)
                for settings in CELLPROFILER_GRID
            ]
            candidates_by_method["cellprofiler-like, chosen settings"] = [
                partial(run_reimplementation, "cellprofiler-like", settings) for settings in CELLPROFILER_GRID
            ]
        print(describe_machine(), end="\n\n")
        print(
            "| Method |",
            " | ".join(VALIDATION_SPLITS),
            "| Mean | Seconds per megapixel |\n" + "|---" * (len(VALIDATION_SPLITS) + 3) + "|",
        )
        for method_label, candidates in candidates_by_method.items():
            score_method(candidates[0], validation_images["hnscc"])  # Warm-up run.
            dataset_scores = []
            for dataset_name in VALIDATION_SPLITS:
                validation_scores = (
                    [score_method(candidate, validation_images[dataset_name])[0] for candidate in candidates]
                    if len(candidates) > 1
                    else [0]
                )
                dataset_scores.append(
                    score_method(candidates[np.argmax(validation_scores)], scored_images[dataset_name])
                )
            f1, auc, elapsed_s, megapixels = np.transpose(dataset_scores)
            table_cells = [
                f"{f1_value:.3f} ({auc_value:.2f})"
                for f1_value, auc_value in zip([*f1, f1.mean()], [*auc, auc.mean()], strict=True)
            ]
            print(
                f"| {method_label} |",
                " | ".join(table_cells),
                f"| {np.mean(elapsed_s / megapixels):.2f} |",
                flush=True,
            )


if __name__ == "__main__":
    cyclopts.run(main)
