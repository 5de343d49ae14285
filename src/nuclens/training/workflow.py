"""The fine-tuning workflow: read the annotations, select a holdout set, train, and compare the models."""

import logging
from collections.abc import Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from nuclens.benchmarking.image_collection import ImageCollection, list_image_files
from nuclens.core.array_types import Progress, ProgressCallback
from nuclens.core.label_operations import measure_typical_diameter
from nuclens.images.discovery import ImageSource
from nuclens.io.outputs import OutputDirectory
from nuclens.masks.annotated_regions import list_annotated_regions
from nuclens.pipeline.run_pipeline import RunPipeline
from nuclens.segmentation.network.segmenter import NetworkSegmenter
from nuclens.training.annotations import AnnotatedCrop, read_annotated_crops, read_graded_crops
from nuclens.training.holdout_evaluation import (
    MIN_TRAINING_NUCLEI,
    ScoreChange,
    compare_models,
    split_holdout,
)

logger = logging.getLogger(__name__)

_MAX_DIAMETER_RATIO = 1.5
"""A warning is logged if the assumed and annotated nucleus diameters differ by more than this factor."""


@dataclass(frozen=True)
class Training:
    """The model path and the holdout scores that :func:`nuclens.train` returns.

    The scores are pooled over the held-out nuclei. Each ``ScoreChange`` has the score ``before`` and
    ``after`` training, and the bounds ``low`` and ``high`` of the 90% confidence interval of the difference.
    The bounds are NaN if the holdout set is too small.

    Attributes
    ----------
    model : pathlib.Path
        The ONNX file that was written.
    steps : int
        The number of optimizer steps that were run.
    regions : pandas.DataFrame
        One row for each ``region``, with its number of ``nuclei``, a description of the ``extent`` that was
        treated as annotated, and whether it was ``held_out``.
    f1 : ScoreChange
        The F1 score at IoU 0.5.
    mean_f1 : ScoreChange
        The mean F1 score over the IoU thresholds from 0.5 to 0.9.
    """

    model: Path
    steps: int
    regions: pd.DataFrame
    f1: ScoreChange
    mean_f1: ScoreChange

    @property
    def gained(self) -> bool:
        """Whether at least one confidence interval lies above 0, and neither score decreased."""
        changes = (self.f1, self.mean_f1)
        has_significant_increase = any(change.low > 0 for change in changes)
        return has_significant_increase and all(change.after >= change.before for change in changes)


def run_training(
    output_path: Path,
    *,
    image_sources: Sequence[ImageSource],
    labels_path: Path | None,
    is_complete: bool,
    run_context: AbstractContextManager[RunPipeline] | None,
    method: str,
    initial_model_path: Path | None,
    time_limit_s: float,
    step_count: int | None,
    diameter_px: float | None,
    worker_count: int,
    on_progress: ProgressCallback | None,
) -> Training:
    """Fine-tune the network of `method`, write it to `output_path`, and score it on a holdout set.

    `nuclens.train` validates the arguments, and documents the parameters and exceptions. If `run_context`
    is not None, it opens the reviewed run, and is exited before the training starts.
    """

    def load_segmenter(model_path: Path | None) -> NetworkSegmenter:
        return NetworkSegmenter(model_path, worker_count, method)

    def report_progress(completed_fraction: float) -> None:
        if on_progress:
            on_progress(Progress("Training", completed_fraction, 1))

    baseline_segmenter = load_segmenter(initial_model_path)
    mask_crops: list[AnnotatedCrop] = []
    if labels_path:
        regions, _ = list_annotated_regions(labels_path, list_image_files(image_sources))
        images = ImageCollection(image_sources, (region.truth_path for region in regions))
        mask_crops += read_annotated_crops(regions, images, baseline_segmenter, diameter_px, is_complete)
    graded_crops: list[AnnotatedCrop] = []
    if run_context:
        with run_context as pipeline:
            graded_crops += read_graded_crops(
                pipeline, baseline_segmenter, diameter_px or pipeline.run.manifest.settings.diameter_px
            )
    training_crops, holdout_crops = split_holdout(mask_crops, graded_crops)
    _log_diameter_mismatches(training_crops + holdout_crops)

    # The import is deferred because it loads torch, which is slow and optional.
    from nuclens.training.fine_tuning import fine_tune_network

    # The staging directory is created first, so that a read-only destination fails before the training.
    output_directory = OutputDirectory(output_path.parent, stores_checksums=False)
    with output_directory.replace_files(kind=output_path.name) as staging_directory:
        model_bytes, completed_step_count = fine_tune_network(
            baseline_segmenter,
            training_crops,
            time_limit_s=time_limit_s,
            step_count=step_count,
            worker_count=worker_count,
            on_progress=report_progress,
        )
        (staging_directory / output_path.name).write_bytes(model_bytes)
    # The written file is scored, so that the scores include the effect of quantization.
    with closing(baseline_segmenter), closing(load_segmenter(output_path)) as fine_tuned_segmenter:
        f1, mean_f1 = compare_models(holdout_crops, baseline_segmenter, fine_tuned_segmenter)
    region_table = _build_region_table(training_crops, holdout_crops)
    return Training(output_path, completed_step_count, region_table, f1, mean_f1)


def _build_region_table(
    training_crops: Sequence[AnnotatedCrop], holdout_crops: Sequence[AnnotatedCrop]
) -> pd.DataFrame:
    return pd.DataFrame(
        {
            "region": crop.name,
            "nuclei": crop.nucleus_count,
            "extent": crop.extent_description,
            "held_out": is_held_out,
        }
        for is_held_out, crops in [(False, training_crops), (True, holdout_crops)]
        for crop in crops
    )


def _log_diameter_mismatches(crops: Sequence[AnnotatedCrop]) -> None:
    for crop in crops:
        if crop.diameter_px and crop.nucleus_count >= MIN_TRAINING_NUCLEI:
            annotated_diameter_px = measure_typical_diameter(crop.labels)
            if abs(np.log(annotated_diameter_px / crop.diameter_px)) > np.log(_MAX_DIAMETER_RATIO):
                logger.warning(
                    "%s: the assumed nucleus diameter is %.0f px, but that of the outlines is %.0f px. "
                    "If the outlines are correct, pass --diameter %.0f to train and segment.",
                    crop.name,
                    crop.diameter_px,
                    annotated_diameter_px,
                    annotated_diameter_px,
                )
