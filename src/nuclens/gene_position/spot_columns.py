"""The columns that classify the rows of a spot table."""

from enum import StrEnum

import numpy as np

from nuclens.core.array_types import ColumnTable
from nuclens.core.column_table import count_rows, select_rows


class Rejection(StrEnum):
    """The values of the `rejection` column: why a candidate is not a signal."""

    NONE = ""
    SPECK = "speck"
    OUTSIDE = "outside"
    CROSSTALK = "cross-talk"
    PARTICLE = "particle"


_SPOT_DEFAULTS = {
    "copies": np.array(1),
    "estimated": np.array(False),
    "lower_bound": np.array(False),
    "coincident": np.array(False),
    "rejection": np.array(Rejection.NONE.value, object),
    **dict.fromkeys(("fitted_sigma_px", "integrated_intensity", "relative_intensity"), np.array(np.nan)),
}


def fill_spot_defaults(spots: ColumnTable) -> ColumnTable:
    """Return `spots` with the classifying columns that it lacks, so that each row is one accepted copy."""
    row_count = count_rows(spots)
    return spots | {
        name: value.repeat(row_count) for name, value in _SPOT_DEFAULTS.items() if name not in spots
    }


def select_signals(spots: ColumnTable) -> ColumnTable:
    """Return the rows of `spots` that were not rejected."""
    return select_rows(spots, spots["rejection"] == Rejection.NONE.value)
