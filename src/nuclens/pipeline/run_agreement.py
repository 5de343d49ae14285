"""The stage of `agree`: compare the radial positions and verdicts of two runs of the same images."""

import logging
from collections import Counter
from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np
import pandas as pd

from nuclens import __version__
from nuclens.core.array_types import Array
from nuclens.core.errors import UsageError
from nuclens.core.sequences import select_spaced_indices
from nuclens.core.serialization import StoredModel, declare_json_key
from nuclens.gene_position.agreement import (
    PAIR_COLUMNS,
    pair_spots,
    pair_verdicts,
    sample_matched_points,
    summarize_pairs,
)
from nuclens.gene_position.comparison import COMPARISON_COLUMNS
from nuclens.gene_position.settings import ComparisonSettings
from nuclens.images.channels import find_channel
from nuclens.pipeline.group_comparison import attach_comparison
from nuclens.pipeline.labeled_image import LabeledImage
from nuclens.pipeline.run_pipeline import RunPipeline
from nuclens.pipeline.run_summary import RunSummary, summarize_run
from nuclens.quality.selection import Selection
from nuclens.runs.manifest import ProcessedImage
from nuclens.runs.run import Run
from nuclens.samples.sample_table import SampleTable

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
_MAX_SAMPLED_NUCLEI = 20_000
"""The approximate number of nuclei, over all images, in which random points are sampled."""
_MIN_SAMPLED_NUCLEI_PER_IMAGE = 20


class AgreementMetadata(StoredModel):
    """The content of agreement.json."""

    format_version: Annotated[int, declare_json_key("format_version")] = FORMAT_VERSION
    nuclens_version: Annotated[str, declare_json_key("nuclens_version")] = __version__
    run_paths: Annotated[list[str], declare_json_key("runs")]
    selections: Annotated[list[str], declare_json_key("selections")]
    image_count: Annotated[int, declare_json_key("images")]
    min_iou: Annotated[float, declare_json_key("min_iou")]
    sampled_count: Annotated[int, declare_json_key("nuclei")]
    matched_count: Annotated[int, declare_json_key("matched_nuclei")]
    spot_count_a: Annotated[int, declare_json_key("spots_a")]
    spot_count_b: Annotated[int, declare_json_key("spots_b")]


@dataclass(frozen=True)
class Agreement:
    """The result of `agree`: the paired positions and verdicts of two runs, and their statistics.

    Attributes
    ----------
    summary
        The correlation, error and bias of the radial positions, overall and by shell.
    positions
        The radial position of each point and spot in both runs.
    verdicts
        Both runs' verdicts for each group and sample.
    """

    summary: pd.DataFrame
    positions: pd.DataFrame
    verdicts: pd.DataFrame
    metadata: AgreementMetadata


def compare_runs(
    pipeline_a: RunPipeline, pipeline_b: RunPipeline, reference: str | None, min_iou: float
) -> Agreement:
    """Compare run B with run A, at random points in nuclei that match at `min_iou` and at their spots.

    Raises
    ------
    UsageError
        If the runs share no image or no nucleus, or define a probe differently.
    """
    paired_images = _pair_images(pipeline_a.run, pipeline_b.run)
    run_a, run_b = _align_comparisons(pipeline_a.run, pipeline_b.run, reference, paired_images)
    run_a = _select_manual_nuclei(run_a)
    run_b = _select_manual_nuclei(run_b)
    summary_a = summarize_run(run_a)
    summary_b = summarize_run(run_b)
    probe_names = sorted(_list_probe_channels(run_a).keys() & _list_probe_channels(run_b).keys())
    selected_a = _list_selected_labels(summary_a)
    selected_b = _list_selected_labels(summary_b)
    sample_size = max(_MAX_SAMPLED_NUCLEI // len(paired_images), _MIN_SAMPLED_NUCLEI_PER_IMAGE)

    def read_selected_spots(run: Run, image: ProcessedImage, labels: dict[str, Array]) -> pd.DataFrame:
        spots = pd.DataFrame(run.read_image_spots(image))
        return spots[spots["probe"].isin(probe_names) & spots["label"].isin(labels.get(image.id, []))]

    def compare_image(
        image: ProcessedImage, labeled_a: LabeledImage
    ) -> tuple[list[pd.DataFrame], dict[str, int]]:
        image_b = paired_images[image.id]
        interior_labels = _list_interior_labels(run_a, image)
        sampled_labels = interior_labels[select_spaced_indices(len(interior_labels), sample_size)]
        with pipeline_b.open_labeled_image(image_b) as labeled_b:
            points = sample_matched_points(
                labeled_a.labels, labeled_b.labels, sampled_labels, min_iou, pipeline_a.worker_count
            )
        points = points[points["label_b"].isin(_list_interior_labels(run_b, image_b))]
        tables = [points.assign(points="random points")]
        pair_counts = {"sampled": len(sampled_labels), "matched": points["label_a"].nunique()}
        if probe_names:
            spots_a = read_selected_spots(run_a, image, selected_a)
            spots_b = read_selected_spots(run_b, image_b, selected_b)
            tables.append(pair_spots(spots_a, spots_b).assign(points="spots"))
            pair_counts |= {"spots_a": len(spots_a), "spots_b": len(spots_b)}
        return [table.assign(image=image.id) for table in tables], pair_counts

    position_tables = []
    total_counts = Counter[str]()
    shared_images = [image for image in run_a.images if image.id in paired_images]
    for tables, pair_counts in pipeline_a.map_images(compare_image, shared_images):
        position_tables += tables
        total_counts.update(pair_counts)
    positions = pd.concat(position_tables, ignore_index=True)[["points", "image", *PAIR_COLUMNS]]
    if positions.empty:
        raise UsageError(
            f"No interior nucleus of {run_a.folder.path} matches one of {run_b.folder.path} at IoU {min_iou}."
        )
    summary = pd.DataFrame(
        {"points": point_type, **row}
        for point_type, rows in positions.groupby("points")
        for row in summarize_pairs(rows)
    )
    metadata = AgreementMetadata(
        run_paths=[str(run.folder.path.resolve()) for run in (run_a, run_b)],
        selections=[_describe_selection(run) for run in (run_a, run_b)],
        image_count=len(paired_images),
        min_iou=min_iou,
        sampled_count=total_counts["sampled"],
        matched_count=total_counts["matched"],
        spot_count_a=total_counts["spots_a"],
        spot_count_b=total_counts["spots_b"],
    )
    verdicts = pair_verdicts(_get_comparisons(summary_a), _get_comparisons(summary_b))
    return Agreement(summary, positions, verdicts, metadata)


def _select_manual_nuclei(run: Run) -> Run:
    """Return `run` without its rule of selection by quality, if a person drew its outlines."""
    if not run.manifest.settings.manual:
        return run
    return run.with_manifest(selection=Selection(where=run.manifest.selection.where))


def _describe_selection(run: Run) -> str:
    selection = run.manifest.selection
    if not run.manifest.settings.manual:
        return str(selection)
    condition = f' and match "{selection.where}"' if selection.where else ""
    return (
        f"all that are not on the image border{condition}, because they were drawn manually "
        "(except any that reviewers rejected)"
    )


def _get_comparisons(summary: RunSummary) -> pd.DataFrame:
    return pd.DataFrame(columns=COMPARISON_COLUMNS) if summary.comparisons is None else summary.comparisons


def _list_selected_labels(summary: RunSummary) -> dict[str, Array]:
    assert summary.ranking is not None
    groups = summary.ranking.selected.groupby("image", observed=True)["label"]
    return {str(image_id): labels.to_numpy() for image_id, labels in groups}


def _list_interior_labels(run: Run, image: ProcessedImage) -> Array:
    nuclei = run.read_image_nuclei(image, ["on_border"])
    return np.sort(nuclei["label"][~nuclei["on_border"]])


def _list_probe_channels(run: Run) -> dict[str, int | None]:
    return {
        probe.name: find_channel(run.images[0].channel_names, probe.channel) for probe in run.manifest.probes
    }


def _align_comparisons(
    run_a: Run, run_b: Run, reference: str | None, paired_images: dict[str, ProcessedImage]
) -> tuple[Run, Run]:
    """Return both runs with the same comparison settings and sample sheet.

    Otherwise their verdicts could differ because of these settings alone.
    """
    channels_a = _list_probe_channels(run_a)
    channels_b = _list_probe_channels(run_b)
    for name, channel in channels_a.items():
        if channels_b.get(name, channel) != channel:
            raise UsageError(
                f"The probe {name} is another channel in each run. Run `nuclens fish` alike on both."
            )
    comparison = run_a.manifest.comparison or run_b.manifest.comparison
    if reference is not None:
        comparison = (
            replace(comparison, reference=reference)
            if comparison
            else ComparisonSettings(reference=reference)
        )
    elif not (comparison and channels_a and channels_b):
        return run_a.with_manifest(comparison=None), run_b.with_manifest(comparison=None)
    if run_a.samples.rows:
        ids_in_b = {image_id: image_b.id for image_id, image_b in paired_images.items()}
        run_b = run_b.with_samples(_rename_images(run_a.samples, ids_in_b))
    else:
        ids_in_a = {image_b.id: image_id for image_id, image_b in paired_images.items()}
        run_a = run_a.with_samples(_rename_images(run_b.samples, ids_in_a))
    return attach_comparison(run_a, comparison), attach_comparison(run_b, comparison)


def _rename_images(samples: SampleTable, new_ids: dict[str, str]) -> SampleTable:
    def rename_keys[Value](values_by_id: dict[str, Value]) -> dict[str, Value]:
        return {new_ids[image_id]: value for image_id, value in values_by_id.items() if image_id in new_ids}

    return SampleTable(
        samples.columns,
        rename_keys(samples.rows),
        rename_keys(samples.regions),
        rename_keys(samples.included_areas),
        rename_keys(samples.locations),
    )


def _pair_images(run_a: Run, run_b: Run) -> dict[str, ProcessedImage]:
    """Return, for each image id of `run_a`, the record in `run_b` of the same image files."""

    def get_file_key(image: ProcessedImage) -> tuple[str, ...]:
        return image.id_suffix, *image.partial_hashes, *(path.name for path in image.files)

    images_by_id = {image.id: image for image in run_b.images}
    images_by_files = {get_file_key(image): image for image in run_b.images}
    paired_images = {}
    for image in run_a.images:
        image_b = images_by_id.get(image.id) or images_by_files.get(get_file_key(image))
        if image_b is None:
            continue
        if image_b.partial_hashes != image.partial_hashes:
            raise UsageError(
                f"The two runs were made from different files called {image.id}. Run both on the same images."
            )
        paired_images[image.id] = image_b
    if not paired_images:
        raise UsageError(f"{run_a.folder.path} and {run_b.folder.path} share no image.")
    if unpaired_count := len(run_a.images) + len(run_b.images) - 2 * len(paired_images):
        logger.warning("%d images are in one run only. Their positions are not compared.", unpaired_count)
    return paired_images
