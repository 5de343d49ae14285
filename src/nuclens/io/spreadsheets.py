"""Reader for user-edited tables in Excel workbooks and delimited text files. All cells are read as text."""

import csv
import io
import re
import unicodedata
import zipfile
from collections.abc import Sequence
from pathlib import Path

from nuclens.core.errors import UsageError, format_error

MAX_FILE_BYTES = 20_000_000
_WORKBOOK_SUFFIXES = {".xlsx", ".xlsm", ".xls"}
_TEXT_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")
"""The candidate encodings. Without this list, chardet misdetects a short table that contains "µm"."""
_DELIMITERS = ",;\t"
_INVISIBLE_CHARACTERS = re.compile(r"[\0\u200b\ufeff]")
Rows = list[list[str]]


def read_spreadsheet(
    path: Path, key_headings: Sequence[str], *, allow_bare_list: bool = False, is_program_output: bool = False
) -> tuple[list[str], dict[int, list[str]]]:
    """Read the table that has a key column from a workbook or a delimited text file.

    Parameters
    ----------
    path
        An Excel workbook, or text with commas, semicolons or tabs in UTF-8, UTF-16 or Windows-1252.
    key_headings
        The accepted headings of the key column, in the form that `normalize_heading` returns. The first row
        that contains such a heading is the header, and the preceding rows are ignored.
    allow_bare_list
        Whether to read a single row or column without a header as the column `key_headings[0]`.
    is_program_output
        Whether to accept a table without rows, and ignore a first column of row numbers without a heading.

    Returns
    -------
    header
        The non-empty column headings.
    rows
        The non-empty rows below the header, by 1-based row number. Each has one cell per heading.

    Raises
    ------
    UsageError
        If the file is unreadable or too large, does not contain exactly one table with a key column, has
        no data rows, or has a value in a column without a heading.
    """
    table = _select_table(path, _read_tables(path, key_headings), key_headings, allow_bare_list)
    header_index = _find_header_index(table, key_headings) or 0
    header, *data_rows = ([_normalize_cell(cell) for cell in row] for row in table[header_index:])
    rows = {row_number: row for row_number, row in enumerate(data_rows, header_index + 2) if any(row)}
    if not rows and not is_program_output:
        raise UsageError(f"{path}: there are no rows below the header. Check that it is the correct sheet.")
    headings = {index: heading for index, heading in enumerate(header) if heading}
    for row_number, row in rows.items():
        if any(
            cell and index not in headings for index, cell in enumerate(row) if index or not is_program_output
        ):
            raise UsageError(
                f"{path}: row {row_number} has a value under no heading. "
                "Add a heading to its column, or quote the cell."
            )
    return list(headings.values()), {
        row_number: [row[index] if index < len(row) else "" for index in headings]
        for row_number, row in rows.items()
    }


def normalize_heading(heading: str) -> str:
    """Strip and case-fold a column heading, and replace its spaces and hyphens by underscores."""
    return re.sub("[ -]", "_", _normalize_cell(heading).casefold())


def _normalize_cell(cell: str) -> str:
    return " ".join(unicodedata.normalize("NFC", _INVISIBLE_CHARACTERS.sub("", cell)).split())


def _find_header_index(rows: Rows, key_headings: Sequence[str]) -> int | None:
    for index, row in enumerate(rows):
        if any(normalize_heading(cell) in key_headings for cell in row):
            return index
    return None


def _select_table(path: Path, tables: list[Rows], key_headings: Sequence[str], allow_bare_list: bool) -> Rows:
    key_heading = key_headings[0]
    matching_tables = [table for table in tables if _find_header_index(table, key_headings) is not None]
    if len(matching_tables) > 1:
        raise UsageError(
            f"{path}: {len(matching_tables)} worksheets have a column '{key_heading}'. "
            "Save the correct one as a separate file."
        )
    if matching_tables:
        return matching_tables[0]
    if allow_bare_list and len(tables) == 1:
        cells_by_row = [
            nonempty_cells for row in tables[0] if (nonempty_cells := [cell for cell in row if cell.strip()])
        ]
        if len(cells_by_row) == 1 or all(len(nonempty_cells) == 1 for nonempty_cells in cells_by_row):
            return [[key_heading], *([value] for nonempty_cells in cells_by_row for value in nonempty_cells)]
    raise UsageError(f"{path}: no column is headed '{key_heading}'. Add a header row with this heading.")


def _read_tables(path: Path, key_headings: Sequence[str]) -> list[Rows]:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise UsageError(
                f"{path}: the file exceeds the limit of {MAX_FILE_BYTES // 10**6} MB for a spreadsheet. "
                "Check the path."
            )
        if path.suffix.lower() in _WORKBOOK_SUFFIXES:
            return _read_workbook(path, key_headings)
        return [_read_delimited_text(path, key_headings)]
    except UsageError:
        raise
    except Exception as error:  # The errors of the workbook reader have no narrower common base class.
        raise UsageError(
            f"{path}: cannot be read ({format_error(error)}). Check the path, or save it again as .xlsx."
        ) from error


def _read_workbook(path: Path, key_headings: Sequence[str]) -> list[Rows]:
    """Return the non-empty worksheets. A cell merged across data rows is repeated in each of them."""
    from python_calamine import CalamineWorkbook

    if zipfile.is_zipfile(path):
        max_uncompressed_bytes = 10 * MAX_FILE_BYTES
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > max_uncompressed_bytes:
                raise UsageError(
                    f"{path}: the uncompressed workbook exceeds the limit of "
                    f"{max_uncompressed_bytes // 10**6} MB. Check the path."
                )
    tables = []
    with CalamineWorkbook.from_path(path) as workbook:
        for sheet_name in workbook.sheet_names:
            worksheet = workbook.get_sheet_by_name(sheet_name, load_merged_cells=True)
            rows = [
                [f"{cell:.15g}" if isinstance(cell, float) else str(cell) for cell in row]
                for row in worksheet.to_python(skip_empty_area=False)
            ]
            if (header_index := _find_header_index(rows, key_headings)) is not None:
                for (first_row, column), (last_row, _) in worksheet.merged_cell_ranges:
                    if first_row > header_index and column < len(rows[header_index]):
                        for row in rows[first_row : last_row + 1]:
                            row[column] = rows[first_row][column]
            if rows:
                tables.append(rows)
    return tables


def _read_delimited_text(path: Path, key_headings: Sequence[str]) -> Rows:
    """Parse the file with the delimiter that produces the longest header row."""
    import chardet

    content = path.read_bytes()
    encoding = chardet.detect(content, include_encodings=_TEXT_ENCODINGS, max_bytes=MAX_FILE_BYTES)[
        "encoding"
    ]
    if encoding is None:
        raise UsageError(f"{path}: cannot be read as text. Save it as .csv or .xlsx.")
    text = content.decode(encoding)

    def parse_rows(delimiter: str, strict: bool = False) -> Rows:
        lines = io.StringIO(text, newline="")
        return list(csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict))

    def score_delimiter(delimiter: str) -> tuple[int, bool]:
        """Return the header length. Without a header, prefer a delimiter that splits at least one row."""
        rows = parse_rows(delimiter)
        header_index = _find_header_index(rows, key_headings)
        if header_index is None:
            return 0, any(len(row) > 1 for row in rows)
        return len(rows[header_index]), False

    delimiter = max(_DELIMITERS, key=score_delimiter)
    try:
        return parse_rows(delimiter, strict=True)
    except csv.Error as error:
        raise UsageError(f"{path}: a quote is not closed, or text follows it. Correct that cell.") from error
