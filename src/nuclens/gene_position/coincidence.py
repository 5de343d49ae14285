"""Find the spots that are one source of light in the channels of several probes."""

from collections.abc import Sequence
from itertools import permutations

import numpy as np
from scipy.spatial import KDTree

from nuclens.core.array_types import Array, ColumnTable
from nuclens.gene_position.spot_columns import Rejection, select_signals

_MIN_RADIUS_PX = 1.5
_RADIUS_SIGMAS = 0.6
_MIN_PARTICLE_CHANNELS = 3
_MAX_PARTICLE_FRACTION = 0.7
"""If more of every probe's spots coincide, the probes are taken to label one locus."""
_GHOST_RADIUS_SIGMAS = 1.2
_MAX_GHOST_REMAINDER = 1.2
"""Unmixing leaves a remainder of a saturated or non-linear source, up to this multiple of what it removed."""


def find_nearest_spots(spots: ColumnTable, others: ColumnTable) -> tuple[Array, Array]:
    """Return the distance from each of `spots` to the nearest of `others`, and its row. A plane is one pixel.

    Without `others`, the distances are infinite and the rows are out of range.
    """
    points, other_points = (
        np.column_stack([table["y_px"], table["x_px"], np.nan_to_num(table["z"])])
        for table in (spots, others)
    )
    distances_px, rows = KDTree(other_points).query(points)
    return np.asarray(distances_px), np.asarray(rows)


def _find_coincident_spots(spots: ColumnTable, others: ColumnTable) -> Array:
    """Return which `spots` have one of `others` at the same position, within the error of localization."""
    radii_px = np.fmax(_RADIUS_SIGMAS * spots["fitted_sigma_px"], _MIN_RADIUS_PX)
    return np.asarray(find_nearest_spots(spots, others)[0] < radii_px)


def find_ghosts(spots: ColumnTable, sources: ColumnTable, crosstalk: float) -> Array:
    """Return which unmixed `spots` are a remainder of the `sources`, which were subtracted by `crosstalk`."""
    distances_px, rows = find_nearest_spots(spots, sources)
    sigmas_px, amplitudes = (np.append(sources[name], 0)[rows] for name in ("fitted_sigma_px", "amplitude"))
    is_near = distances_px < _GHOST_RADIUS_SIGMAS * sigmas_px
    return np.asarray(is_near & (spots["amplitude"] < _MAX_GHOST_REMAINDER * crosstalk * amplitudes))


def mark_particles(spot_tables: Sequence[ColumnTable], are_imported: Sequence[bool]) -> list[ColumnTable]:
    """Add the column `coincident` to each probe's table: whether a spot shows in every other probe's channel.

    Autofluorescent particles do. With three or more probes they are rejected, unless they were imported. With
    two, they may be a true pair.
    """
    signal_tables = [select_signals(spots) for spots in spot_tables]
    flags = [(spots["rejection"] == Rejection.NONE.value) & (len(spot_tables) > 1) for spots in spot_tables]
    for index, other_index in permutations(range(len(spot_tables)), 2):
        flags[index] &= _find_coincident_spots(spot_tables[index], signal_tables[other_index])
    are_particles = len(spot_tables) >= _MIN_PARTICLE_CHANNELS and any(
        np.count_nonzero(is_coincident) < _MAX_PARTICLE_FRACTION * len(signals["label"])
        for is_coincident, signals in zip(flags, signal_tables, strict=True)
    )
    return [
        spots
        | {
            "coincident": is_coincident,
            "rejection": np.where(
                is_coincident & (are_particles and not is_imported),
                Rejection.PARTICLE.value,
                spots["rejection"],
            ),
        }
        for spots, is_coincident, is_imported in zip(spot_tables, flags, are_imported, strict=True)
    ]
