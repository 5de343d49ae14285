"""Summarize the spots of a run, and the conditions under which they were detected, by sample."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from nuclens.core.array_types import ColumnTable
from nuclens.core.column_table import concatenate_tables, count_rows
from nuclens.gene_position.radial_position import RADIAL_MEASURES
from nuclens.measurement.schema import CONDITION_COLUMNS
from nuclens.runs.manifest import ProcessedImage, Stage
from nuclens.runs.run import Run

_SPOT_COLUMNS = (*RADIAL_MEASURES, "copies", "estimated", "coincident", "relative_intensity", "snr")
_MAX_DIM_INTENSITY = 0.7
"""The `relative_intensity` below which a spot counts toward `dim_spot_bias`."""


def collect_spot_positions(run: Run, nuclei: pd.DataFrame) -> pd.DataFrame:
    """Return the spots of usable nuclei, with their radial position, `copies`, `sample` and `weight`.

    `nuclei` is the table of a `SelectionAccumulator`, and each spot's `nucleus` is a row index into it.
    """
    return _join_nuclei(run.images_with_spots, run.read_image_spots, _SPOT_COLUMNS, nuclei)


def list_uncounted_samples(nuclei: pd.DataFrame, probe_name: str) -> list[str]:
    """Return the samples in which any of `nuclei`, selected or not, has only a lower bound of its copies.

    A mean over their other nuclei would omit the most amplified ones.
    """
    is_uncounted = nuclei[f"copies_{probe_name}"].isna() & nuclei[f"lower_bound_{probe_name}"].notna()
    return list(map(str, nuclei["sample"][is_uncounted].unique()))


def summarize_signals(
    run: Run, nuclei: pd.DataFrame, spots: pd.DataFrame, sample_names: list[str]
) -> pd.DataFrame:
    """Return the content of signals.csv, from the selected nuclei of each sample."""
    probe_names = [probe.name for probe in run.manifest.probes]
    samples = nuclei["sample"].cat.set_categories(sample_names)

    def sum_weighted(values: Any) -> pd.Series[Any]:
        return nuclei["weight"].mul(values).groupby(samples, observed=False).sum()

    def average_weighted(values: pd.Series[Any]) -> pd.Series[Any]:
        """Return each sample's mean of `values`, which are indexed by nucleus and may lack some."""
        values = values.reindex(nuclei.index).astype(float)
        return sum_weighted(values) / sum_weighted(values.notna())

    def average_cedt(probe_spots: pd.DataFrame) -> pd.Series[Any]:
        sums = probe_spots.assign(cedt=probe_spots["cedt"] * probe_spots["copies"]).groupby("nucleus")
        return average_weighted(sums["cedt"].sum() / sums["copies"].sum())

    def average_by_copy(probe_spots: pd.DataFrame, column: str) -> pd.Series[Any]:
        weights = probe_spots["weight"] * probe_spots["copies"]
        sums = pd.DataFrame({"value": weights * probe_spots[column], "weight": weights})
        sums = sums.groupby(probe_spots["sample"]).sum().reindex(sample_names)
        return (sums["value"] / sums["weight"]).set_axis(mean_copies[probe_names[0]].index)

    conditions = _collect_conditions(run, nuclei)
    min_copies = {name: average_weighted(nuclei[f"lower_bound_{name}"]) for name in probe_names}
    mean_copies = {
        name: means.mask(means.index.isin(list_uncounted_samples(nuclei, name)))
        for name, means in min_copies.items()
    }
    probe_tables = []
    for name in probe_names:
        copies = nuclei[f"lower_bound_{name}"]
        probe_spots = spots[spots["probe"] == name]
        columns = {
            "probe": name,
            "n_nuclei": sum_weighted(copies.notna()),
            "share_with_signal": average_weighted(copies.dropna() > 0),
            "mean_copies": mean_copies[name],
            "mean_cedt": (mean_cedt := average_cedt(probe_spots)),
        }
        if len(probe_names) > 1:
            for other_name in probe_names:
                columns[f"ratio_to_{other_name}"] = mean_copies[name] / mean_copies[other_name].replace(
                    0, np.nan
                )
        columns["min_mean_copies"] = min_copies[name]
        if conditions is not None:
            probe_conditions = conditions[conditions["probe"] == name].set_index("nucleus")
            planted_cedt = probe_conditions["planted_cedt"]
            recovered_cedt = planted_cedt[probe_conditions["planted_recovery"] > 0]
            is_dim = probe_spots["relative_intensity"] < _MAX_DIM_INTENSITY
            columns |= {
                "share_estimated": average_by_copy(probe_spots, "estimated"),
                "share_coincident": average_by_copy(probe_spots, "coincident"),
                "spot_snr": average_by_copy(probe_spots, "snr"),
                "mean_quality": average_weighted(nuclei["effective_quality"]),
                **{column: average_weighted(probe_conditions[column]) for column in CONDITION_COLUMNS},
                "planted_bias": average_weighted(recovered_cedt) - average_weighted(planted_cedt),
                "dim_spot_bias": mean_cedt - average_cedt(probe_spots[~is_dim]),
                "coincident_spot_bias": mean_cedt - average_cedt(probe_spots[~probe_spots["coincident"]]),
            }
        probe_tables.append(pd.DataFrame(columns))
    signal_table = pd.concat(probe_tables).sort_index(kind="stable")
    return signal_table.rename_axis("sample").reset_index().astype({"sample": str})


def summarize_ratios(run: Run, nuclei: pd.DataFrame, signals: pd.DataFrame) -> pd.DataFrame:
    """Return the content of ratios.csv, for the samples of `signals`."""
    from nuclens.gene_position.copy_ratios import estimate_copy_ratio, keep_valid_bounds  # Slow to import.

    signal_rows = signals.set_index(["sample", "probe"]).reindex(columns=["share_estimated"])
    selected = nuclei[nuclei["weight"] > 0]
    row_indices = selected.groupby("sample", observed=True).indices
    uncounted_samples = {
        probe.name: list_uncounted_samples(nuclei, probe.name) for probe in run.manifest.probes
    }
    rows = []
    for sample in signals["sample"].unique():
        sample_nuclei = selected.iloc[row_indices.get(sample, [])]
        for numerator, denominator in run.manifest.ratios:
            columns = sample_nuclei[
                [f"lower_bound_{numerator}", f"lower_bound_{denominator}", "weight"]
            ].dropna()
            estimates = keep_valid_bounds(
                estimate_copy_ratio(*columns.to_numpy(float).T),
                is_numerator_bound=sample in uncounted_samples[numerator],
                is_denominator_bound=sample in uncounted_samples[denominator],
            )
            rows.append(
                {
                    "sample": sample,
                    "numerator": numerator,
                    "denominator": denominator,
                    **estimates,
                    "numerator_share_estimated": signal_rows["share_estimated"][sample, numerator],
                }
            )
    return pd.DataFrame(rows)


def collect_calibrations(run: Run) -> pd.DataFrame | None:
    """Return the content of calibration.csv, or None if the spots are from a version that stored none."""
    if not run.has_spot_conditions:
        return None
    rows = []
    for image in run.images_with_spots:
        table = run.open_table(image, Stage.SPOT_CALIBRATION).read_columns()
        for index in range(count_rows(table)):
            rows.append({"image": image.id, **{name: column[index] for name, column in table.items()}})
    return pd.DataFrame(rows)


def _collect_conditions(run: Run, nuclei: pd.DataFrame) -> pd.DataFrame | None:
    if not run.has_spot_conditions:
        return None
    return _join_nuclei(
        run.images_with_spots,
        lambda image: run.open_table(image, Stage.SPOT_CONDITIONS).read_columns(),
        (*CONDITION_COLUMNS, "planted_cedt"),
        nuclei,
    )


def _join_nuclei(
    images: Sequence[ProcessedImage],
    read_table: Callable[[ProcessedImage], ColumnTable],
    columns: Sequence[str],
    nuclei: pd.DataFrame,
) -> pd.DataFrame:
    """Return the `probe` and `columns` of the tables of `images`, joined to their usable `nuclei`."""
    tables = []
    for image in images:
        table = read_table(image)
        image_ids = np.array([image.id], object).repeat(count_rows(table))
        tables.append({"image": image_ids, **{name: table[name] for name in ("label", "probe", *columns)}})
    parent_nuclei = nuclei[["image", "label", "sample", "weight"]].assign(nucleus=np.arange(len(nuclei)))
    parent_nuclei = parent_nuclei[nuclei["usable"]].astype({"image": str, "label": np.int64, "sample": str})
    return (
        pd.DataFrame(concatenate_tables(tables))
        .astype({"image": str})
        .merge(parent_nuclei, on=["image", "label"])
    )
