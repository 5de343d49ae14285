"""Group fitted components by nucleus and by overlap, and describe the shapes of the groups."""

from dataclasses import dataclass

import numpy as np

from nuclens.core.array_types import Array, ColumnTable
from nuclens.core.column_table import select_rows
from nuclens.core.jit import compile_kernel

_MAX_GROUP_DISTANCE_SIGMAS = 1.6
"""Components form one group if their distance is below this multiple of the sum of their sigmas."""
_MAX_GROUP_DISTANCE_PLANES = 2
_MIN_ELONGATION_SNR = 3.5


@dataclass(frozen=True)
class NuclearSpots:
    """The candidates of one probe that lie inside the nuclei.

    Attributes
    ----------
    table
        The candidates, sorted by label.
    groups
        The result of `label_groups`.
    brightest
        The row with the highest amplitude in each nucleus that has a candidate.
    is_isolated, group_intensities, group_sigmas_px
        For each row, whether it is its group's only component, and the integrated intensity and the sigma
        of that group.
    """

    table: ColumnTable
    groups: Array
    brightest: Array
    is_isolated: Array
    group_intensities: Array
    group_sigmas_px: Array


def group_nuclear_spots(candidates: ColumnTable) -> NuclearSpots:
    """Select and group the `candidates`, which are sorted by label, that lie inside the nuclei."""
    table = select_rows(candidates, candidates["outside_px"] == 0)
    groups = label_groups(table)
    return NuclearSpots(
        table,
        groups,
        find_brightest_rows(table["label"], table["amplitude"]),
        np.bincount(groups)[groups] == 1,
        np.bincount(groups, table["integrated_intensity"])[groups],
        measure_groups(table, groups)[2][groups],
    )


def label_groups(spots: ColumnTable) -> Array:
    """Return, for each of `spots`, the first row of its group of overlapping components."""
    return _link_overlaps(spots["label"], spots["y_px"], spots["x_px"], spots["z"], spots["fitted_sigma_px"])


def measure_groups(spots: ColumnTable, groups: Array) -> tuple[Array, Array, Array]:
    """Return the centroid's y and x, and the sigma of a Gaussian with the same second moment, by group."""
    weights = spots["integrated_intensity"] / np.bincount(groups, spots["integrated_intensity"])[groups]
    y_px = np.bincount(groups, weights * spots["y_px"])
    x_px = np.bincount(groups, weights * spots["x_px"])
    squared_distances = (spots["y_px"] - y_px[groups]) ** 2 + (spots["x_px"] - x_px[groups]) ** 2
    return (
        y_px,
        x_px,
        np.sqrt(np.bincount(groups, weights * (spots["fitted_sigma_px"] ** 2 + squared_distances / 2))),
    )


def is_elongated(spots: ColumnTable, min_elongation: float = 0.06) -> Array:
    """Return which `spots` have an `elongation` that exceeds both `min_elongation` and the noise."""
    return np.asarray(spots["elongation"] > np.maximum(min_elongation, _MIN_ELONGATION_SNR / spots["snr"]))


@compile_kernel
def find_brightest_rows(labels: Array, values: Array) -> Array:
    """Return the row of the maximum of `values` for each of the sorted `labels`."""
    rows = np.empty(len(labels), np.int64)
    count = 0
    for row in range(len(labels)):
        if row == 0 or labels[row] != labels[row - 1]:
            rows[count] = row
            count += 1
        elif values[row] > values[rows[count - 1]]:
            rows[count - 1] = row
    return rows[:count]


def broadcast_maxima(labels: Array, values: Array) -> Array:
    """Return, for each row, the maximum of `values` among the rows of its nucleus. `labels` is sorted."""
    brightest = find_brightest_rows(labels, values)
    return np.asarray(values[brightest][np.searchsorted(labels[brightest], labels)])


@compile_kernel
def _link_overlaps(labels: Array, y_px: Array, x_px: Array, z: Array, sigmas_px: Array) -> Array:
    groups = np.arange(len(labels))
    start = 0
    for row in range(len(labels)):
        if labels[row] != labels[start]:
            start = row
        for other in range(start, row):
            distance_px = np.hypot(y_px[row] - y_px[other], x_px[row] - x_px[other])
            is_near = distance_px < _MAX_GROUP_DISTANCE_SIGMAS * (sigmas_px[row] + sigmas_px[other])
            # The comparison is negated so that the NaN `z` of a 2D image evaluates to True.
            if is_near and not abs(z[row] - z[other]) > _MAX_GROUP_DISTANCE_PLANES:
                first, last = min(groups[row], groups[other]), max(groups[row], groups[other])
                for member in range(start, row + 1):
                    if groups[member] == last:
                        groups[member] = first
    return groups
