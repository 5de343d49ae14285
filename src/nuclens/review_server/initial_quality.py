"""Store each outline's quality when the review begins, so that a new ranker keeps the order of grading."""

import logging
from pathlib import Path

import numpy as np
import pandas as pd

from nuclens.core.array_types import Array
from nuclens.core.column_table import to_column_table
from nuclens.core.errors import InputError, format_error
from nuclens.io.tables import LazyTable, write_parquet
from nuclens.measurement.schema import HASH_COLUMN

logger = logging.getLogger(__name__)

_KEY_COLUMNS = ["image", HASH_COLUMN]


def load_initial_quality(path: Path, nuclei: pd.DataFrame) -> Array:
    """Return the quality that `path` stores for each row of `nuclei`, after adding the rows that it lacks.

    Outlines that are no longer in the run stay in the file, as their grades do.

    Raises
    ------
    InputError
        If the file is corrupt.
    """
    current_rows = nuclei[[*_KEY_COLUMNS, "quality"]]
    stored_rows = current_rows[:0]
    if path.exists():
        try:
            stored_rows = pd.DataFrame(LazyTable(path).read_columns(list(current_rows.columns)))
        except InputError as error:
            raise InputError(
                f"{path} is corrupt. Delete it to compute a new order of grading. No grade is lost."
            ) from error
    stored_quality = nuclei[_KEY_COLUMNS].merge(stored_rows, "left", _KEY_COLUMNS)["quality"].to_numpy()
    is_new = np.isnan(stored_quality)
    if is_new.any():
        try:
            write_parquet(path, [to_column_table(pd.concat([stored_rows, current_rows[is_new]]))])
        except OSError as error:
            logger.warning(
                "%s: %s. A new ranker will change the order of grading.", path, format_error(error)
            )
    return np.where(is_new, nuclei["quality"], stored_quality)
