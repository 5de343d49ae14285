"""Measure the F1 gain of `nuclens train` on five evenly spaced images of `intestine/train`.

python benchmarks/training.py validation    scores the split's other images, for selecting settings
python benchmarks/training.py test          once per released model
"""

import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

import cyclopts
import numpy as np
from common import NUCLEI_DIRECTORY, describe_machine, print_table, time_call

import nuclens
from nuclens.core.sequences import select_spaced_indices
from nuclens.evaluation import score_labels
from nuclens.masks.annotated_datasets import read_annotated_split


def main(split: Literal["validation", "test"], *, steps: int | None = None, workers: int | None = None):
    train_directory = NUCLEI_DIRECTORY / "intestine" / "train"
    image_names = sorted(path.stem for path in (train_directory / "images").iterdir())
    training_names = [image_names[index] for index in select_spaced_indices(len(image_names), 5)]
    scored_directory = train_directory.with_name("test") if split == "test" else train_directory
    annotated_images = [
        (image, true_labels)
        for image_name, image, true_labels in read_annotated_split(scored_directory)
        if image_name not in training_names
    ]
    with TemporaryDirectory() as temporary_path:
        directory = Path(temporary_path)
        for image_name in training_names:
            shutil.copy(train_directory / "labels" / f"{image_name}.tif", directory)
        training_result, elapsed_s = time_call(
            lambda: nuclens.train(
                directory / "model.onnx",
                images=train_directory / "images",
                labels=directory,
                steps=steps,
                workers=workers,
            )
        )
        scores_by_stage = {}
        for stage, model in {"before": None, "after": training_result.model}.items():
            scores = [
                score_labels(true_labels, nuclens.segment(image, model=model).labels)
                for image, true_labels in annotated_images
            ]
            scores_by_stage[stage] = {
                "F1 at IoU 0.5": np.mean([score.counts[0.5].f1 for score in scores]),
                "Mean F1, IoU 0.5 to 0.9": np.mean([score.auc for score in scores]),
            }
    print(
        f"{describe_machine()}; {training_result.steps} steps in {elapsed_s:.0f} s\n{training_result.regions}"
    )
    print(f"Held out: {training_result.f1}, gained: {training_result.gained}")
    print_table(f"{len(annotated_images)} images", scores_by_stage)


if __name__ == "__main__":
    cyclopts.run(main)
