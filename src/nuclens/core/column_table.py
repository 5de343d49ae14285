"""Operations on column tables, which are dictionaries of arrays of equal length.

They replace DataFrames, whose overhead exceeds the computation time for the table of one small image.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import pandas as pd

from nuclens.core.array_types import Array, ColumnTable
from nuclens.core.errors import InputError

_MAX_BATCH_CELLS = 1 << 19
_ARRAY_OVERHEAD_CELLS = 16
"""The approximate memory overhead of one array object, expressed as a number of table cells."""


def count_rows(table: ColumnTable | pd.DataFrame) -> int:
    """Return the number of rows. A column table must have at least one column."""
    return len(next(iter(table.values())) if isinstance(table, dict) else table)


def to_column_table(frame: pd.DataFrame) -> ColumnTable:
    """Convert `frame` to a column table, dropping its index."""
    return {str(name): column.to_numpy() for name, column in frame.items()}


def select_rows(table: ColumnTable, rows: Array | slice) -> ColumnTable:
    """Index every column by `rows`, which is a boolean mask, an integer array or a slice."""
    return {name: column[rows] for name, column in table.items()}


def concatenate_tables(tables: Iterable[ColumnTable]) -> ColumnTable:
    """Concatenate the rows of one or more tables that have the same columns."""
    table_list = list(tables)
    return {name: np.concatenate([table[name] for table in table_list]) for name in table_list[0]}


def sort_by_label(table: ColumnTable) -> ColumnTable:
    """Return the rows in ascending order of the `label` column. The sort is stable."""
    return select_rows(table, np.argsort(table["label"], kind="stable"))


def join_by_label(left: ColumnTable, right: ColumnTable) -> ColumnTable:
    """Left-join two tables of one image on the `label` column.

    `right` must be sorted by label. A column that both tables have is taken from `left`.

    Raises
    ------
    InputError
        If a label of `left` is missing from `right`.
    """
    right_indices = np.searchsorted(right["label"], left["label"])
    if (right_indices >= count_rows(right)).any() or (right["label"][right_indices] != left["label"]).any():
        raise InputError("The stored tables of an image list different labels. Segment to a new directory.")
    return left | {name: column[right_indices] for name, column in right.items() if name not in left}


def batch_tables[Item](
    items: Iterable[Item], get_table: Callable[[Item], ColumnTable]
) -> Iterator[Sequence[Item]]:
    """Group consecutive `items` into batches whose tables can be concatenated in bounded memory.

    `get_table` returns the table of an item. A batch ends when the column names change, or when its
    tables exceed `_MAX_BATCH_CELLS` values in total.
    """
    batch: list[Item] = []
    cell_count = 0
    for item in items:
        table = get_table(item)
        if batch and list(table) != list(get_table(batch[0])):
            yield batch
            batch = []
            cell_count = 0
        batch.append(item)
        cell_count += len(table) * (count_rows(table) + _ARRAY_OVERHEAD_CELLS)
        if cell_count > _MAX_BATCH_CELLS:
            yield batch
            batch = []
            cell_count = 0
    if batch:
        yield batch
