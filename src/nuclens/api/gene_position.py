"""Measure and compare gene position: `fish`, `compare`, `agree`, and `demo`, which runs an example study."""

from __future__ import annotations  # `inspect.signature` must not evaluate TYPE_CHECKING imports.

import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pandas as pd

from nuclens.api.inputs import open_pipeline, to_path
from nuclens.api.options import (
    ExecutionOptions,
    LocatingOptions,
    PathLike,
    Paths,
    SelectingOptions,
    document_options,
)
from nuclens.api.segmentation import segment
from nuclens.core.arguments import to_integer, to_number
from nuclens.core.array_types import ProgressCallback
from nuclens.core.errors import UsageError
from nuclens.gene_position.settings import (
    DEFAULT_MIN_NUCLEI,
    ComparisonSettings,
    Probe,
    SpotDetectionSettings,
    parse_ratio,
    to_3d_offset,
)
from nuclens.pipeline.selection import parse_filter
from nuclens.pipeline.spot_stage import update_spots
from nuclens.quality.selection import Selection
from nuclens.reporting.run_outputs import write_run_outputs
from nuclens.runs.manifest import WarningSource
from nuclens.runs.run import Run

if TYPE_CHECKING:  # `run_agreement` is slow to import.
    from nuclens.pipeline.run_agreement import Agreement

logger = logging.getLogger(__name__)

PLANTED_SHIFTS = {"GeneA": 0.15, "GeneB": 0.0}
"""The shift of each gene in the tumours that `demo` simulates, in mean cedt."""
_LOWEST_MIN_IOU = 0.3


@dataclass(frozen=True)
class Signals:
    """The spots of a run.

    Attributes
    ----------
    run
        The run. Its `read_spots` returns the spots, its `read_nuclei` the copy numbers, and its
        `spot_failures` the images that could not be measured.
    samples
        The content of signals.csv.
    calibration
        The content of calibration.csv.
    ratios
        The content of ratios.csv, or None if no ratio was requested.
    """

    run: Run
    samples: pd.DataFrame
    calibration: pd.DataFrame
    ratios: pd.DataFrame | None


@dataclass(frozen=True)
class Comparison:
    """The verdicts of a comparison.

    Attributes
    ----------
    run
        The run, with its updated report.
    table
        The content of comparisons.csv.
    """

    run: Run
    table: pd.DataFrame


@document_options(LocatingOptions, ExecutionOptions)
def fish(
    run: Run | PathLike,
    probes: Mapping[str, str | int],
    *,
    threshold: float = SpotDetectionSettings.threshold,
    faintest: float = SpotDetectionSettings.min_relative_intensity,
    spot_sigma_px: float | Mapping[str, float] | None = None,
    spot_intensity: float | Mapping[str, float] | None = None,
    offsets_px: Mapping[str, Sequence[float]] | None = None,
    ratio: str | Sequence[str] = (),
    spots: PathLike | Mapping[str, PathLike] | None = None,
    images: Paths | None = None,
    workers: int | None = None,
    on_progress: ProgressCallback | None = None,
) -> Signals:
    """Detect the spots of FISH probes, or other foci, in a run's nuclei, and measure their radial position.

    Parameters
    ----------
    run
        A run, or its directory.
    probes
        The channel name or index, by probe name. These probes replace the run's existing probes.
    threshold
        The minimum height of a spot, in standard deviations of the noise.
    faintest
        The minimum spot intensity, relative to a typical single spot. Dimmer spots are rejected as
        non-specific. The limit rises in an image with a distinct population of specks; 0 keeps all spots.
    spot_sigma_px
        The Gaussian sigma of a single spot in pixels, for all probes or by probe name. By default it is
        estimated for each image and probe.
    spot_intensity
        The integrated intensity of a single spot, for all probes or by probe name, as in calibration.csv of a
        control with the same exposure. It needs `spot_sigma_px`, and counts images that have only clusters.
    offsets_px
        By probe name, the shift of its channel relative to the nuclear channel: x and y in pixels, and
        optionally z in planes.
    ratio
        One or more pairs of probes, such as "HER2/CEP17", whose copy-number ratio is reported by sample.
    spots
        Another tool's spot table, or a directory with a table for each image, which replaces the detection:
        one path for all probes, or paths by probe name.

    Returns
    -------
    Signals
        The updated run, and a summary of each sample.

    Raises
    ------
    UsageError
        If an option or a spot table is invalid, or a probe names a channel in no image.
    InputError
        If no image can be measured, or a nuclear channel has changed since it was segmented.
    """
    if not probes:
        raise UsageError("Name a probe and its channel, as in --probe HES5=1.")
    offsets = _index_by_probe("--offset", offsets_px or {}, probes)
    sigmas = _index_by_probe("--spot-sigma", spot_sigma_px, probes)
    intensities = _index_by_probe("--spot-intensity", spot_intensity, probes)
    spot_paths = _index_by_probe("--spots", spots, probes)
    ratios = tuple(
        dict.fromkeys(
            parse_ratio(text, list(probes)) for text in ([ratio] if isinstance(ratio, str) else ratio)
        )
    )

    def create_probe(name: str, channel: str | int) -> Probe:
        detection = SpotDetectionSettings(
            threshold=float(to_number("--threshold", threshold)),
            min_relative_intensity=float(to_number("--faintest", faintest)),
            sigma_px=float(to_number("--spot-sigma", sigmas[name])) if name in sigmas else None,
            single_intensity=float(to_number("--spot-intensity", intensities[name]))
            if name in intensities
            else None,
            offset_px=to_3d_offset(offsets.get(name, (0, 0))),
        )
        spots_path = to_path(spot_paths[name]).resolve() if name in spot_paths else None
        return Probe(name, str(channel), detection, spots_path)

    new_probes = [create_probe(name, channel) for name, channel in probes.items()]
    with open_pipeline(run, images, workers, on_progress, lock=True, allow_missing_images=True) as pipeline:
        summary = write_run_outputs(update_spots(pipeline, new_probes).with_manifest(ratios=ratios))
    _log_warnings(summary.run, WarningSource.FISH)
    assert summary.signals is not None
    assert summary.calibration is not None
    return Signals(summary.run, summary.signals, summary.calibration, summary.ratios)


def _index_by_probe(option: str, value: Any, probe_names: Collection[str]) -> Mapping[str, Any]:
    """Return `value` by probe name. It may be such a mapping, one value for all probes, or None."""
    if not isinstance(value, Mapping):
        return {} if value is None else dict.fromkeys(probe_names, value)
    for name in value:
        if name not in probe_names:
            raise UsageError(f"{option} {name} names no probe. Choose from {', '.join(probe_names)}.")
    return value


def _log_warnings(run: Run, *sources: WarningSource) -> None:
    for warning in run.manifest.warnings:
        if warning.source in sources:
            logger.warning("%s", warning.message)


@document_options(SelectingOptions, LocatingOptions, ExecutionOptions)
def compare(
    run: Run | PathLike,
    reference: str,
    *,
    samples: PathLike | None = None,
    top: int | None = None,
    min_quality: float | None = None,
    weighted: bool = False,
    where: str | None = None,
    measure: str = "cedt",
    min_nuclei: int = DEFAULT_MIN_NUCLEI,
    images: Paths | None = None,
    workers: int | None = None,
    on_progress: ProgressCallback | None = None,
) -> Comparison:
    """Test which groups and samples differ from the reference group, in a gene's position or a column.

    A radial shift that a technical difference could explain has the verdict "undecided".
    If none of `top`, `min_quality`, `weighted` and `where` is passed, the run's stored selection is used.

    Parameters
    ----------
    run
        A run, or its directory. It needs spots, unless `measure` is a column.
    reference
        A value of the sample sheet's `group` column.
    samples
        A sample sheet that replaces the run's. It requires `patient` and `group` columns; `batch` is
        optional.
    measure
        The radial position, "cedt" or "nedt"; "copies", for the copy number of every probe; or any numeric
        column of nuclei.csv.
    min_nuclei
        The minimum number of selected nuclei with a signal that a sample needs for a verdict.

    Returns
    -------
    Comparison
        The updated run, and a verdict for each group, sample and probe.

    Raises
    ------
    UsageError
        If an option is invalid, the run lacks the measure, or the sheet lacks the reference group.
    """
    from nuclens.pipeline.group_comparison import attach_comparison, replace_sample_sheet

    selection = Selection(top=top, min_quality=min_quality, weighted=weighted, where=where)
    comparison = ComparisonSettings(
        reference=str(reference), measure=str(measure), min_nuclei=to_integer("--min-nuclei", min_nuclei)
    )
    with open_pipeline(run, images, workers, on_progress, lock=True) as pipeline:
        updated_run = pipeline.run
        if samples is not None:
            updated_run = replace_sample_sheet(updated_run, to_path(samples).resolve())
        if selection != Selection():
            updated_run = updated_run.with_manifest(selection=selection)
        updated_run = attach_comparison(updated_run, comparison)
        parse_filter(updated_run, updated_run.manifest.selection.where)  # Called only to validate the filter.
        summary = write_run_outputs(pipeline.with_run(updated_run).update_tables())
    _log_warnings(summary.run, WarningSource.FISH, WarningSource.COMPARE)
    assert summary.comparisons is not None
    return Comparison(summary.run, summary.comparisons)


@document_options(ExecutionOptions)
def agree(
    run_a: Run | PathLike,
    run_b: Run | PathLike,
    output: PathLike | None = None,
    *,
    reference: str | None = None,
    min_iou: float = 0.5,
    workers: int | None = None,
    on_progress: ProgressCallback | None = None,
) -> Agreement:
    """Test whether two runs of the same images, such as manual and automatic outlines, agree.

    Parameters
    ----------
    run_a, run_b
        The runs to compare; `run_a` is the baseline. Random points are always compared, and spots are
        compared if both runs have them.
    output
        The directory for the tables and the report. If None, no file is written.
    reference
        The reference group for the verdicts. By default, the group from the last `compare` of either run.
    min_iou
        The minimum IoU at which two nuclei match. Random points are sampled in matched nuclei.

    Returns
    -------
    Agreement
        The radial positions and the verdicts of both runs, and a summary of their differences.

    Raises
    ------
    UsageError
        If the runs share no image or no nucleus, or `output` holds other files of the same names.
    """
    from nuclens.pipeline.run_agreement import compare_runs
    from nuclens.reporting.agreement_report import check_agreement_directory, write_agreement_outputs

    min_iou = to_number("--min-iou", min_iou)
    if not _LOWEST_MIN_IOU <= min_iou <= 1:
        raise UsageError(f"--min-iou must be between {_LOWEST_MIN_IOU} and 1; got {min_iou}.")
    if output is not None:
        check_agreement_directory(to_path(output))
    with (
        open_pipeline(run_a, None, workers, on_progress) as pipeline_a,
        open_pipeline(run_b, None, workers) as pipeline_b,
    ):
        agreement = compare_runs(pipeline_a, pipeline_b, reference, min_iou)
    if output is not None:
        write_agreement_outputs(agreement, to_path(output))
    return agreement


@document_options(ExecutionOptions)
def demo(output: PathLike, *, on_progress: ProgressCallback | None = None) -> Comparison:
    """Simulate a small FISH study, and run `segment`, `fish` and `compare` on it.

    Parameters
    ----------
    output
        The run directory. The simulated images and their ground truth are written to `simulated` within it.

    Returns
    -------
    Comparison
        The verdicts on the simulated study.

    Raises
    ------
    UsageError
        If `output` contains files that are not from an earlier demo.
    """
    from nuclens.pipeline.demo_study import write_demo_study

    study_directory = write_demo_study(to_path(output), PLANTED_SHIFTS)
    run = segment(
        study_directory / "images", output, samples=study_directory / "samples.csv", on_progress=on_progress
    )
    signals = fish(run, {gene: gene for gene in PLANTED_SHIFTS}, on_progress=on_progress)
    return compare(signals.run, "normal")
