"""Intensity thresholds that classify a nucleus as positive for a marker."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from nuclens.core.array_types import ColumnTable
from nuclens.core.column_table import count_rows
from nuclens.core.errors import UsageError
from nuclens.measurement.schema import COMPARTMENTS, STATISTICS, format_marker_column, format_positive_column

_MARKER_COLUMN_PATTERN = re.compile(rf"({'|'.join(COMPARTMENTS)})({'|'.join(STATISTICS)})_(.+)")


@dataclass(frozen=True)
class MarkerThreshold:
    """A threshold that was passed to `--positive`.

    Attributes
    ----------
    name
        The name in `--positive`: a column name, or a channel name, which selects its mean nuclear intensity.
    column
        The column of nuclei.csv that is compared with `level`.
    level
        The minimum value of a positive nucleus, in the image's units.
    """

    name: str
    column: str
    level: float

    @property
    def flag_column(self) -> str:
        """The column of nuclei.csv that contains the positive flag."""
        return format_positive_column(self.name)


def add_positive_flags(nuclei: ColumnTable, thresholds: Sequence[MarkerThreshold]) -> ColumnTable:
    """Return `nuclei` with a column for each threshold: 1, 0, or NaN where the marker has no value."""
    flag_columns = {}
    for threshold in thresholds:
        intensities = nuclei.get(threshold.column, np.full(count_rows(nuclei), np.nan))
        flag_columns[threshold.flag_column] = np.where(
            np.isnan(intensities), np.nan, intensities >= threshold.level
        )
    return nuclei | flag_columns


def resolve_thresholds(
    levels: Mapping[str, float], channel_names: Sequence[str], *, has_cells: bool
) -> list[MarkerThreshold]:
    """Match the names in `levels` to the measured channels.

    Raises
    ------
    UsageError
        If a name matches no channel or several, names the ring or the cell although `has_cells` is false, or
        has a level that is not finite.
    """
    thresholds = []
    for name, level in levels.items():
        match = None if name in channel_names else _MARKER_COLUMN_PATTERN.fullmatch(name)
        compartment, statistic, marker = match.groups() if match else ("", "mean", name)
        # Only a dye in brackets may be omitted, because CD45 must not match CD45-RO.
        pattern = re.compile(rf"{re.escape(marker)}( ?\(.*\))?", re.IGNORECASE)
        matching_channels = (
            [marker] if marker in channel_names else list(filter(pattern.fullmatch, channel_names))
        )
        if len(matching_channels) != 1:
            raise UsageError(
                f"--positive {name}: the name must match exactly one measured channel. "
                f"Choose from {', '.join(channel_names)}."
            )
        if compartment and not has_cells:
            raise UsageError(f"--positive {name} needs --expand.")
        if not math.isfinite(level):
            raise UsageError(f"--positive {name} must be a finite number in the image's units; got {level}.")
        thresholds.append(
            MarkerThreshold(name, format_marker_column(matching_channels[0], statistic, compartment), level)
        )
    return thresholds
