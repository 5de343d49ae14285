"""Classify the candidates of all probes of one image together, and record each probe's calibration."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass
from itertools import permutations

import numpy as np

from nuclens.core.array_types import Array, ColumnTable
from nuclens.core.column_table import concatenate_tables, count_rows, sort_by_label
from nuclens.gene_position.coincidence import find_ghosts, mark_particles
from nuclens.gene_position.order_statistics import compute_median
from nuclens.gene_position.probe_windows import ProbeChannel
from nuclens.gene_position.spot_classification import accept_imported_spots, classify_spots
from nuclens.gene_position.spot_columns import Rejection, select_signals
from nuclens.gene_position.spot_model import SpotModel, estimate_spot_model
from nuclens.gene_position.unmixing import Mixing
from nuclens.gene_position.zones import SearchedAreas

_MAX_MASKED_FRACTION = 0.05
"""If spots are ignored in more of the nuclear area, the copy numbers are lower bounds."""


@dataclass(frozen=True)
class GroupResult:
    """The candidates and the conditions of each probe in one group of nuclei, in image coordinates."""

    candidates: list[ColumnTable]
    conditions: list[ColumnTable]
    areas: SearchedAreas


def classify_probes(
    results: Sequence[GroupResult],
    channels: Sequence[ProbeChannel],
    mixing: Mixing,
    source_names: Sequence[str],
) -> tuple[list[ColumnTable], list[ColumnTable], ColumnTable]:
    """Return the spots and the conditions of each probe, without radial positions, and the calibration.

    `source_names` are the names of all channels of `mixing`, which begin with `channels`.
    """
    areas = SearchedAreas(*np.sum([astuple(result.areas) for result in results], axis=0))
    candidate_tables = [
        sort_by_label(concatenate_tables(result.candidates[index] for result in results))
        for index in range(len(channels))
    ]
    are_imported = [channel.imported_points is not None for channel in channels]
    spot_tables = []
    condition_tables = []
    calibration_rows = []
    for index, channel in enumerate(channels):
        other_probes = [
            table
            for other, table in enumerate(candidate_tables)
            if other != index and not are_imported[other]
        ]
        spots, exterior_density, calibration = _classify_probe(
            channel, candidate_tables[index], other_probes, areas
        )
        conditions = sort_by_label(concatenate_tables(result.conditions[index] for result in results))
        conditions["exterior_spots"] = exterior_density * conditions["area_px"]
        spots["lower_bound"] |= conditions["masked_fraction"].mean() > _MAX_MASKED_FRACTION
        spot_tables.append(spots)
        condition_tables.append(_add_constants(conditions, channel.name))
        calibration["bleed_through"] = np.array([mixing.bleed_through[index]])
        calibration["share_ghosts"] = np.array([mixing.ghost_fractions[index]])
        for name, coefficient in zip(source_names, mixing.crosstalk[index], strict=True):
            calibration[f"crosstalk_from_{name}"] = np.array([coefficient])
        calibration_rows.append(calibration)
    for index, source_index in permutations(range(len(channels)), 2):
        if not are_imported[index] and (crosstalk := mixing.crosstalk[index, source_index]):
            is_ghost = find_ghosts(spot_tables[index], select_signals(spot_tables[source_index]), crosstalk)
            spot_tables[index]["rejection"][is_ghost] = Rejection.CROSSTALK.value
    spot_tables = mark_particles(spot_tables, are_imported)
    for spots, conditions in zip(spot_tables, condition_tables, strict=True):
        conditions |= _count_by_nucleus(spots, conditions["label"])
    return spot_tables, condition_tables, concatenate_tables(calibration_rows)


def describe_calibration(probe_name: str, model: SpotModel) -> ColumnTable:
    """Return one row of calibration.csv, with NaN for what `model` does not determine."""
    values = {
        "sigma_px": model.sigma_px,
        "amplitude": model.amplitude,
        "integrated_intensity": model.integrated_intensity,
        "has_unknown_unit": model.has_unknown_unit,
        **dict.fromkeys(("imported_snr", "imported_share_outside", "bleed_through", "share_ghosts"), np.nan),
    }
    return {"probe": np.array([probe_name], object)} | {
        name: np.array([value]) for name, value in values.items()
    }


def _classify_probe(
    channel: ProbeChannel, candidates: ColumnTable, other_probes: Sequence[ColumnTable], areas: SearchedAreas
) -> tuple[ColumnTable, float, ColumnTable]:
    """Return the two results of `classify_spots` for one probe, and its row of `describe_calibration`."""
    settings = channel.settings
    if channel.imported_points is None:
        model = estimate_spot_model(
            candidates, areas, settings.sigma_px, settings.single_intensity, other_probes
        )
        spots, exterior_density = classify_spots(candidates, model, areas, settings)
        calibration = describe_calibration(channel.name, model)
    else:
        spots, model = accept_imported_spots(candidates)
        exterior_density = np.nan
        calibration = describe_calibration(channel.name, model)
        calibration["imported_snr"][0] = compute_median(spots["snr"])
        calibration["imported_share_outside"][0] = 1 - count_rows(spots) / (
            len(channel.imported_points) or np.nan
        )
    # This is the mean of a Gaussian over the 3 × 3 pixels at its peak.
    spots["intensity"] = (
        spots["amplitude"] * ((1 + 2 * np.exp(-0.5 / spots["fitted_sigma_px"] ** 2)) / 3) ** 2
    )
    return _add_constants(spots, channel.name, sigma_px=model.sigma_px), exterior_density, calibration


def _add_constants(table: ColumnTable, probe_name: str, **values: float) -> ColumnTable:
    row_count = count_rows(table)
    return (
        table
        | {"probe": np.full(row_count, probe_name, object)}
        | {name: np.full(row_count, value) for name, value in values.items()}
    )


def _count_by_nucleus(spots: ColumnTable, nucleus_labels: Array) -> ColumnTable:
    """Return the number of `specks` in each nucleus, and the fraction of its signals that are saturated."""
    nucleus_indices = np.searchsorted(nucleus_labels, spots["label"])
    is_signal = spots["rejection"] == Rejection.NONE.value
    is_speck = (spots["rejection"] == Rejection.SPECK.value) & (spots["outside_px"] == 0)
    signal_counts, saturated_counts, speck_counts = (
        np.bincount(nucleus_indices, flags, len(nucleus_labels))
        for flags in (is_signal, is_signal & spots["saturated"], is_speck)
    )
    return {
        "specks": speck_counts,
        "probe_saturation": saturated_counts / np.where(signal_counts, signal_counts, np.nan),
    }
