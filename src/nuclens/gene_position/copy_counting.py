"""Count the gene copies in each signal, from its integrated intensity over that of a single spot."""

import numpy as np

from nuclens.core.array_types import Array, ColumnTable
from nuclens.core.column_table import select_rows
from nuclens.gene_position.spot_columns import Rejection
from nuclens.gene_position.spot_groups import (
    is_elongated,
    label_groups,
    measure_groups,
)
from nuclens.gene_position.spot_model import SpotModel

_MAX_GROUP_ROWS = 2000
_MIN_MULTIPLE_INTENSITY = 1.6
_MULTIPLE_DEVIATIONS = 2.5
_MIN_MULTIPLE_AMPLITUDE = 1.3
_MAX_COMPACT_INTENSITY = 2.5
_MIN_CLUSTER_WIDTH_RATIO = 1.12
"""A spot that is brighter than two copies, but not this much wider than a single spot, is one copy."""
_MIN_CLUSTER_AMPLITUDE = 0.8
"""A group whose components are all dimmer than this fraction of a single spot is not a cluster."""
_MIN_AMPLIFIED_COPIES = 2.5
_MIN_AMPLIFIED_FRACTION = 0.1
"""An image is amplified if clusters of `_MIN_AMPLIFIED_COPIES` have this fraction of its signals' copies."""
_MAX_FRAGMENTED_INTENSITY = 1.2


def count_copies(spots: ColumnTable, model: SpotModel) -> ColumnTable:
    """Add `copies`, `estimated` and `lower_bound` to `spots`, and merge the fragments of a single spot."""
    rows = np.flatnonzero(spots["rejection"] == Rejection.NONE.value)
    signals = select_rows(spots, rows)
    groups = label_groups(signals)
    y_px, x_px, sigmas_px = measure_groups(signals, groups)
    sizes = np.bincount(groups)
    intensities = np.bincount(groups, signals["integrated_intensity"])
    copy_numbers = intensities / model.integrated_intensity
    is_multiple = _find_multiples(signals, groups, sizes, copy_numbers, sigmas_px, model)
    extra_copies = np.where(is_multiple, np.maximum(np.rint(copy_numbers) - sizes, 0), 0)
    copies = np.ones(len(spots["label"]), np.int64)
    copies[rows] += _distribute_copies(
        groups, signals["integrated_intensity"] / model.integrated_intensity, extra_copies
    )
    is_estimated = np.zeros(len(copies), bool)
    is_estimated[rows] = extra_copies[groups] > 0
    spots = spots | {
        "copies": copies,
        "estimated": is_estimated,
        "lower_bound": np.full(len(copies), model.has_unknown_unit),
    }

    is_fragment = ((sizes > 1) & (copy_numbers < _MAX_FRAGMENTED_INTENSITY + model.intensity_spread))[groups]
    if not is_fragment.any():
        return spots
    merged_columns = {
        "y_px": y_px,
        "x_px": x_px,
        "fitted_sigma_px": sigmas_px,
        "integrated_intensity": intensities,
    }
    for name, group_values in merged_columns.items():
        spots[name][rows[is_fragment]] = group_values[groups[is_fragment]]
    is_kept = np.ones(len(copies), bool)
    is_kept[rows[is_fragment & (groups != np.arange(len(groups)))]] = False
    return select_rows(spots, is_kept)


def _find_multiples(
    signals: ColumnTable, groups: Array, sizes: Array, copy_numbers: Array, sigmas_px: Array, model: SpotModel
) -> Array:
    """Return which `groups` of `signals` hold more copies than components. Other arrays are by group."""
    min_multiple = max(_MIN_MULTIPLE_INTENSITY, np.exp(_MULTIPLE_DEVIATIONS * model.intensity_spread))
    min_dense_amplitude = max(_MIN_MULTIPLE_AMPLITUDE, np.exp(1.5 * model.amplitude_spread))
    # One wide spot of ordinary brightness is a single, and so is a saturated spot that is round.
    amplitudes = signals["relative_intensity"] * (~signals["saturated"] | is_elongated(signals))
    is_bright = np.bincount(groups, signals["relative_intensity"] > _MIN_CLUSTER_AMPLITUDE) > 0
    is_dense = np.bincount(groups, amplitudes > min_dense_amplitude) > 0
    is_wide = sigmas_px > _MIN_CLUSTER_WIDTH_RATIO * model.sigma_px
    is_multiple = (
        (copy_numbers > sizes * min_multiple ** (1 / np.sqrt(np.maximum(sizes, 1))))
        & (is_dense | (is_bright & (sizes > 2)))
        & (is_wide | (copy_numbers < _MAX_COMPACT_INTENSITY))
    )
    cluster_copies = copy_numbers[is_multiple & (copy_numbers > _MIN_AMPLIFIED_COPIES)].sum()
    if cluster_copies <= _MIN_AMPLIFIED_FRACTION * (cluster_copies + len(groups)):
        return np.asarray(is_multiple)
    # The limits above protect single spots. Where clusters are common, they would bias the counts downward.
    has_excess_amplitude = np.bincount(groups, amplitudes > _MIN_MULTIPLE_AMPLITUDE) > 0
    return np.asarray(
        is_multiple
        | (is_bright & (sizes > 1))
        | (has_excess_amplitude & (copy_numbers > _MIN_MULTIPLE_INTENSITY))
    )


def _distribute_copies(groups: Array, copy_numbers: Array, extra_copies: Array) -> Array:
    """Divide each group's `extra_copies` among its components, in proportion to their excess intensity."""
    additions = np.zeros(len(groups), np.int64)
    for group in np.flatnonzero(extra_copies).tolist():
        members = np.arange(group, min(group + _MAX_GROUP_ROWS, len(groups)))
        members = members[groups[members] == group]
        shares = np.maximum(copy_numbers[members] - 1, 1e-9).cumsum()
        additions[members] = np.diff(np.rint(shares / shares[-1] * extra_copies[group]), prepend=0)
    return additions
