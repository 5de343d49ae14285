"""Table storage: Parquet for intermediate results, and CSV for users."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import csv, parquet

from nuclens.core.array_types import ColumnTable
from nuclens.core.column_table import count_rows
from nuclens.core.errors import InputError, format_error
from nuclens.io.atomic_writes import write_atomically

_MAX_CHUNK_CELLS = 1 << 21
_MAX_FLOAT32_EXPONENT = 120
_FORMULA_PATTERN = r"^(?![+/-]*$|[+-][\d.,]+([eE][+-]?\d+)?$)(?=[=+@\t\r-])"
"""Matches the start of text that a spreadsheet would evaluate. Signed numbers and bare signs are exempt."""


@dataclass(frozen=True)
class LazyTable:
    """A table whose `source` is either a Parquet file, which is read on demand, or a table in memory.

    Every access raises `InputError` if the file is missing or corrupt.
    """

    source: Path | ColumnTable

    @property
    def columns(self) -> list[str]:
        """The column names."""
        if not isinstance(self.source, Path):
            return list(self.source)
        with _open_parquet(self.source) as file:
            return list(file.schema_arrow.names)

    def __len__(self) -> int:
        if isinstance(self.source, Path):
            with _open_parquet(self.source) as file:
                return int(file.metadata.num_rows)
        return count_rows(self.source)

    def read_columns(self, columns: Sequence[str] | None = None) -> ColumnTable:
        """Return all rows of the named `columns`, or of all columns by default."""
        if not isinstance(self.source, Path):
            return {name: self.source[name] for name in columns or self.source}
        with _open_parquet(self.source) as file:
            return _convert_from_arrow(file.read(columns, use_threads=False))

    def read_chunks(self, columns: Sequence[str] | None = None) -> Iterator[ColumnTable]:
        """Yield consecutive rows of the named `columns`, or of all columns by default.

        A file is read in chunks of at most `_MAX_CHUNK_CELLS` values. An empty table yields one empty chunk.
        """
        if not isinstance(self.source, Path):
            yield self.read_columns(columns)
            return
        with _open_parquet(self.source) as file:
            rows_per_chunk = _MAX_CHUNK_CELLS // (len(columns) if columns else file.metadata.num_columns)
            if file.metadata.num_rows <= rows_per_chunk:
                yield _convert_from_arrow(file.read(columns, use_threads=False))
            else:
                batches = file.iter_batches(rows_per_chunk, columns=columns, use_threads=False)
                yield from map(_convert_from_arrow, batches)


@contextmanager
def _open_parquet(path: Path) -> Iterator[parquet.ParquetFile]:
    try:
        with parquet.ParquetFile(path, pre_buffer=False, page_checksum_verification=True) as file:
            yield file
    except (OSError, pa.ArrowException) as error:
        raise InputError(
            f"{path}: the stored table is missing or damaged ({format_error(error)}). "
            "Delete it, and repeat the command that created the run."
        ) from error


def _convert_from_arrow(table: pa.Table | pa.RecordBatch) -> ColumnTable:
    return {name: np.asarray(column) for name, column in zip(table.column_names, table.columns, strict=True)}


def _convert_to_arrow(table: ColumnTable) -> pa.Table:
    arrays = {
        name: pa.array(column, pa.string() if column.dtype.kind == "O" else None)
        for name, column in table.items()
    }
    return pa.table(arrays)


def write_parquet(path: Path, chunks: Iterable[ColumnTable]) -> None:
    """Write one or more `chunks` with the same columns atomically to one Parquet file with page checksums."""
    tables = map(_convert_to_arrow, chunks)
    first_table = next(tables)
    with (
        write_atomically(path) as temporary_path,
        parquet.ParquetWriter(
            temporary_path,
            first_table.schema,
            use_dictionary=False,
            write_statistics=False,
            write_page_checksum=True,
        ) as writer,
    ):
        for table in chain([first_table], tables):
            writer.write_table(table)


def write_csv(path: Path, columns: list[str], tables: Iterable[pd.DataFrame]) -> None:
    """Write the named `columns` of all `tables` to one CSV file, in the format of `open_csv_writer`."""
    rows_per_chunk = _MAX_CHUNK_CELLS // max(len(columns), 16)
    with open_csv_writer(path, columns) as write_rows:
        for table in tables:
            for start in range(0, len(table), rows_per_chunk):
                write_rows(table.iloc[start : start + rows_per_chunk])


@contextmanager
def open_csv_writer(path: Path, columns: list[str]) -> Iterator[Callable[[pd.DataFrame], None]]:
    """Yield a function that appends the `columns` of a DataFrame to a UTF-8 CSV file, written atomically.

    Floats have single precision, and missing columns are empty. Text that a spreadsheet would evaluate as a
    formula is prefixed with an apostrophe.
    """
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:

        def write_rows(table: pd.DataFrame) -> None:
            selected = table.reindex(columns=columns)
            formatted = pa.table([_format_column(selected[name]) for name in columns], names=list(columns))
            csv.write_csv(formatted, file, csv.WriteOptions(include_header=False))

        header = pd.DataFrame(columns=_escape_formulas(pd.Series(columns)))
        file.write(header.to_csv(index=False, lineterminator="\n").encode())
        yield write_rows


def _format_column(column: pd.Series[float]) -> pa.Array:
    if column.dtype.kind == "O":  # Categorical columns also have this kind.
        codes, categories = pd.factorize(column)
        escaped = pa.array(_escape_formulas(pd.Series(categories)), pa.string())
        return escaped.take(pa.array(codes, mask=codes < 0))
    values = column.to_numpy()
    if values.dtype.kind == "f":
        _, exponents = np.frexp(values)
        # A very small p-value would underflow to 0 in float32.
        if not ((values != 0) & (np.abs(exponents) > _MAX_FLOAT32_EXPONENT)).any():
            column = column.astype("float32")
    return pa.array(column, from_pandas=True)


def _escape_formulas(cells: pd.Series[str]) -> list[str]:
    return [re.sub(_FORMULA_PATTERN, "'", cell) for cell in cells]
