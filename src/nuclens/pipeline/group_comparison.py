"""The stage of `compare`: compute verdicts from a run's spots and sample sheet."""

import difflib
from collections.abc import Iterator
from dataclasses import replace
from itertools import permutations
from pathlib import Path

import numpy as np
import pandas as pd

from nuclens.core.errors import UsageError
from nuclens.gene_position.comparison import (
    ALPHA,
    ComparisonLevel,
    Verdict,
    compare_positions,
    join_batch_names,
    withhold_verdicts,
)
from nuclens.gene_position.settings import COPY_MEASURE, ComparisonSettings
from nuclens.gene_position.technical_bias import estimate_biases
from nuclens.images.discovery import ImageSource
from nuclens.pipeline.spot_signals import list_uncounted_samples
from nuclens.quality.selection import Selection
from nuclens.runs.run import Run
from nuclens.samples.sample_sheet import load_sample_sheet

SENSITIVITY_THRESHOLDS = (0.1, 0.5, 0.8)
"""The `min_quality` values of the sensitivity analysis. The ranking paper uses 0.1."""
_MIN_MASKING_SHIFT = 0.05


def replace_sample_sheet(run: Run, sheet_path: Path) -> Run:
    """Return `run` with its sample sheet replaced by the file at `sheet_path`. Regions are preserved."""
    settings = replace(run.manifest.settings, samples=sheet_path)
    sources = [
        ImageSource(image.id, image.files, settings, id_suffix=image.id_suffix, location=image.location)
        for image in run.manifest.inputs
    ]
    samples = load_sample_sheet(sources, sheet_path, run.samples.regions)
    samples = replace(samples, included_areas=run.samples.included_areas)
    return run.with_samples(samples).with_manifest(settings=settings)


def attach_comparison(run: Run, comparison: ComparisonSettings) -> Run:
    """Return `run` with `comparison` in its manifest, and the reference group spelled as in the sheet.

    Raises
    ------
    UsageError
        If the run lacks the measure, or its sheet lacks the reference group or a patient.
    """
    _check_measure(run, comparison)
    group_names = list(list_grouped_samples(run)["group"].unique())
    matching_groups = [name for name in group_names if name == comparison.reference] or [
        name for name in group_names if name.casefold() == comparison.reference.strip().casefold()
    ]
    if len(matching_groups) != 1:
        raise UsageError(
            f"--reference {comparison.reference} is not a group of the sample sheet. "
            f"Choose from {', '.join(group_names)}."
        )
    return run.with_manifest(comparison=replace(comparison, reference=matching_groups[0]))


def list_comparison_warnings(run: Run, comparisons: pd.DataFrame) -> Iterator[str]:
    """Yield the warnings of `compare`, given the content of comparisons.csv."""
    if "patient" not in run.samples.columns:
        yield "The sample sheet has no patient column, so each sample counts as another patient."
    ungrouped_ids = [
        image.id
        for image in run.images
        if not any(row.get("group") for row in run.samples.rows.get(image.id, {}).values())
    ]
    for cause, image_ids in [("have no group", ungrouped_ids), ("failed", list(run.failures))]:
        if image_ids:
            yield f"{len(image_ids)} images {cause}, such as '{image_ids[0]}', and are in no comparison."
    for row in comparisons[comparisons["level"] == ComparisonLevel.GROUP].to_dict("records"):
        subject = ", ".join(filter(None, [row["name"], row["probe"]]))
        if row["n_left_out"]:
            yield (
                f"{subject}: {row['n_left_out']} patients are excluded, because they have too few nuclei or "
                "their batch lacks a group."
            )
        if row["verdict"] == Verdict.UNDECIDED and row["p_adjusted"] <= ALPHA:
            yield f"{subject}: the shift of {row['shift']:+.3f} is undecided, because {row['note']}."
        elif row["verdict"] == Verdict.NO_SHIFT and row["technical_shift"] > _MIN_MASKING_SHIFT:
            yield (
                f"{subject}: technical differences between the groups can move the mean position by "
                f"{row['technical_shift']:.2f}, so they could hide a shift of that size."
            )


def _check_measure(run: Run, comparison: ComparisonSettings) -> None:
    """Raise `UsageError` unless all images of `run` have the measure of `comparison` in the same unit."""
    measure = comparison.measure
    if comparison.is_radial or measure == COPY_MEASURE:
        run.check_has_spots()
    elif measure not in run.columns:
        suggestions = difflib.get_close_matches(str(measure), run.columns) or ["area_px"]
        raise UsageError(
            f"--measure must be cedt, nedt, copies or a column of nuclei.csv, such as {suggestions[0]}; "
            f"got {measure}."
        )
    pixel_sizes_um = [image.pixel_size_um.value for image in run.images if image.pixel_size_um.value]
    if measure.endswith("_px") and pixel_sizes_um and max(pixel_sizes_um) > 1.01 * min(pixel_sizes_um):
        raise UsageError(
            f"--measure {measure} is in pixels, but the pixel size ranges from {min(pixel_sizes_um):g} to "
            f"{max(pixel_sizes_um):g} µm. Pass a column in µm."
        )


def _read_nucleus_values(run: Run, measure: str, nuclei: pd.DataFrame) -> pd.DataFrame:
    """Return the finite values of `measure` in `nuclei`, as the `spots` table of `compare_positions`."""
    if measure == COPY_MEASURE:
        values_by_probe = {probe.name: nuclei[f"copies_{probe.name}"] for probe in run.manifest.probes}
    else:
        chunks = [
            pd.DataFrame({"image": image.id, "label": chunk["label"], "value": chunk.get(measure, np.nan)})
            for image, chunk in run.read_chunks(run.columns)
        ]
        keys = nuclei[["image", "label"]].astype({"image": str, "label": np.int64})
        values = keys.merge(pd.concat(chunks), "left", on=["image", "label"])["value"]
        try:
            values_by_probe = {"": pd.to_numeric(values).astype(float)}
        except ValueError as error:
            raise UsageError(f"--measure {measure} is not a numeric column ({error}).") from error
    table = pd.concat(
        pd.DataFrame(
            {
                "sample": nuclei["sample"].astype(str),
                "nucleus": nuclei.index,
                "probe": probe,
                "position": values,
            }
        )
        for probe, values in values_by_probe.items()
    )
    return table[table["position"].abs() < np.inf].reset_index(drop=True)


def _list_unknown_samples(run: Run, measure: str, nuclei: pd.DataFrame) -> dict[str, list[str]]:
    """Return the samples whose `measure` needs a copy number that is unknown, by the `probe` of its rows."""
    uncounted = {probe.name: list_uncounted_samples(nuclei, probe.name) for probe in run.manifest.probes}
    if measure == COPY_MEASURE:
        return uncounted
    samples_by_column = {f"copies_{name}": samples for name, samples in uncounted.items()}
    for first, second in permutations(uncounted, 2):
        samples_by_column[f"ratio_{first}_{second}"] = uncounted[first] + uncounted[second]
    return {"": samples_by_column.get(measure, [])}


def list_grouped_samples(run: Run) -> pd.DataFrame:
    """Return the `patient`, `group` and `batch` of each sample that has a group, indexed by its name."""
    batch_column = next((name for name in run.samples.columns if name.casefold() == "batch"), "")
    subject_column = "patient" if "patient" in run.samples.columns else "sample"
    rows = []
    for image_id, sheet_rows in run.samples.rows.items():
        for name, row in zip(run.samples.list_sample_names(image_id), sheet_rows.values(), strict=True):
            if not row.get("group"):
                continue
            if not row.get(subject_column):
                raise UsageError(
                    f"The sample sheet gives no patient for '{image_id}'. Fill in a column headed patient: "
                    "images of one patient are not independent."
                )
            rows.append(
                (name, row.get("patient") or name, row["group"], row.get(batch_column, "").casefold())
            )
    if not rows:
        raise UsageError(
            "No image has a group. Pass --samples a sheet with the columns image, patient and group."
        )
    samples = pd.DataFrame(rows, columns=["sample", "patient", "group", "batch"]).groupby(
        "sample", sort=False
    )
    return samples.first().assign(batch=samples["batch"].unique().map(join_batch_names))


def compare_groups(
    run: Run,
    comparison: ComparisonSettings,
    nuclei: pd.DataFrame,
    spots: pd.DataFrame | None,
    signals: pd.DataFrame | None,
) -> pd.DataFrame:
    """Return the content of comparisons.csv, from the `nuclei`, `spots` and `signals` of a `RunSummary`."""
    samples = list_grouped_samples(run)
    probe_names = [probe.name for probe in run.manifest.probes]
    biases = None
    if comparison.is_radial:
        assert spots is not None
        assert signals is not None
        observations = spots.assign(position=spots[comparison.measure])
        reference_samples = samples.index[samples["group"] == comparison.reference]
        if run.has_spot_conditions:
            biases = {
                name: estimate_biases(
                    signals[signals["probe"] == name].set_index("sample"), reference_samples
                )
                for name in probe_names
            }
    else:
        observations = _read_nucleus_values(run, comparison.measure, nuclei)
        if comparison.measure != COPY_MEASURE:
            probe_names = [""]
    unknown_samples = _list_unknown_samples(run, comparison.measure, nuclei)

    def compare_selected(selection: Selection, *, include_pooled_test: bool) -> pd.DataFrame:
        comparisons = compare_positions(
            observations.assign(weight=selection.compute_weights(nuclei)[observations["nucleus"]]),
            samples,
            comparison.reference,
            probe_names,
            comparison.min_nuclei,
            include_pooled_test=include_pooled_test,
            biases=biases,
            is_radial=comparison.is_radial,
        )
        return withhold_verdicts(comparisons, samples, comparison.reference, unknown_samples)

    def format_verdicts(comparison_table: pd.DataFrame) -> pd.Series[str]:
        return (comparison_table["verdict"] + " " + comparison_table["direction"]).str.strip()

    comparison_table = compare_selected(run.manifest.selection, include_pooled_test=True)
    verdict_changes = []
    for threshold in SENSITIVITY_THRESHOLDS:
        verdicts = format_verdicts(
            compare_selected(Selection(min_quality=threshold), include_pooled_test=False)
        )
        verdict_changes.append(
            (verdicts + f" at {threshold}").where(verdicts != format_verdicts(comparison_table), "")
        )
    return comparison_table.assign(
        at_other_cut_offs=["; ".join(filter(None, row)) for row in zip(*verdict_changes, strict=True)],
        measure=comparison.measure,
    )
