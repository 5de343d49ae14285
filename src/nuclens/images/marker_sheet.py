"""Marker sheets, which supply channel names for files that store none."""

import re
from collections.abc import Sequence
from pathlib import Path

from nuclens.core.errors import InputError, UsageError
from nuclens.images.channels import find_nuclear_channels
from nuclens.io.spreadsheets import normalize_heading, read_spreadsheet

# The headings are in descending order of priority.
_NAME_HEADINGS = ("marker_name", "marker", "markers", "channel_name", "name", "target", "antibody", "channel")
_INDEX_HEADING_PATTERN = re.compile(
    r"(ch|chan|channel|w|wave)?[\W_]*(number|num|no|nr|index|idx|id|order|#|)\W*"
)
_CYCLE_HEADING_PATTERN = re.compile(r"(cycle|round).*")
_NUMBER_PATTERN = re.compile(
    r"(?:ch?|chan|channel|w|wave|wavelength|no|nr|cyc|cycle|round|r)?[\W_]*(\d{1,9})(?:[.,]0*)?(?: ?nm)?",
    re.IGNORECASE,
)
_LABELED_NUMBER_PATTERN = re.compile(r"\D*(\d{1,3})\D*")
_SCIENTIFIC_NOTATION_PATTERN = re.compile(r"\d+(?:[.,]\d+)?e[+-]?\d\d?", re.IGNORECASE)
_NOT_A_NUMBER = -1
_MIN_WAVELENGTH_NM = 300


def read_marker_sheet(path: Path) -> list[tuple[str, ...]]:
    """Read a marker sheet, which is a table with one row per channel or a plain list of names.

    Returns
    -------
    list of tuple of str
        The column of names, followed by the other columns. The cells are in channel order.

    Raises
    ------
    UsageError
        If the sheet is unreadable, has no unique column of names, or has an ambiguous channel order.
    """
    header, rows = read_spreadsheet(path, _NAME_HEADINGS, allow_bare_list=True)
    headings = list(map(normalize_heading, header))
    columns = {heading: [row[index] for row in rows.values()] for index, heading in enumerate(headings)}
    name_heading = next(
        (heading for heading in _NAME_HEADINGS if _is_name_column(columns.get(heading, []))), None
    )
    if name_heading is None or headings.count(name_heading) > 1:
        raise UsageError(f"{path}: the sheet must have one column of names, with the heading 'marker'.")
    names = columns.pop(name_heading)
    row_order = _find_row_order(path, columns) or range(len(names))
    return [tuple(column[index] for index in row_order) for column in [names, *columns.values()]]


def check_marker_sheet(
    image_name: str, columns: Sequence[Sequence[str]], stored_names: Sequence[str], channel_count: int
) -> None:
    """Check the `columns` from `read_marker_sheet` against the channels of an image.

    Raises
    ------
    InputError
        If the row count differs from `channel_count`, or if the sheet lists the nuclear stain or one of the
        file's `stored_names` at a different channel index.
    """
    sheet_names = columns[0]
    if len(sheet_names) != channel_count:
        raise InputError(
            f"{image_name}: the image has {channel_count} channels, but the marker sheet lists "
            f"{len(sheet_names)}. List every channel."
        )
    if len(stored_names) != channel_count:
        return
    stored_nuclear_indices = find_nuclear_channels(stored_names)
    sheet_nuclear_indices = find_nuclear_channels(sheet_names)
    conflicting_indices = []
    if sheet_nuclear_indices and set(stored_nuclear_indices).isdisjoint(sheet_nuclear_indices):
        conflicting_indices += stored_nuclear_indices
    for column in columns:
        cells = [cell.casefold() for cell in column]
        conflicting_indices += [
            index
            for index, name in enumerate(map(str.casefold, stored_names))
            if name and not name.isdecimal() and name != cells[index] and name in cells
        ]
    if conflicting_indices:
        index = conflicting_indices[0]
        raise InputError(
            f"{image_name}: channel {index} is {stored_names[index]} in the file, but {sheet_names[index]} "
            "in the marker sheet. Check the order."
        )


def _is_name_column(cells: list[str]) -> bool:
    # In a plain list of numbers, the first cell may be a heading.
    data_cells = cells[1:] if len(cells) > 1 else cells
    return any(cells) and not all(map(str.isdecimal, data_cells))


def _find_row_order(path: Path, columns: dict[str, list[str]]) -> list[int] | None:
    """Return the row indices in channel order, or None if no column specifies an order."""
    parsed_columns = {heading: list(map(_parse_number, cells)) for heading, cells in columns.items()}
    numeric_columns = {
        heading: numbers
        for heading, numbers in parsed_columns.items()
        if 0 <= max(numbers) < _MIN_WAVELENGTH_NM
    }
    index_headings = list(filter(_INDEX_HEADING_PATTERN.fullmatch, numeric_columns))
    if not index_headings:
        for heading, cells in columns.items():
            numbers = numeric_columns.get(heading) or _parse_labeled_numbers(cells)
            if numbers and _is_permutation(numbers) and numbers != sorted(numbers):
                raise UsageError(
                    f"{path}: the column '{heading}' numbers the rows in a different order. "
                    "Replace it with plain numbers under the heading 'channel', or remove it."
                )
        return None

    # A channel number takes precedence over a row number.
    index_heading = min(index_headings, key=lambda heading: not heading.startswith("ch"))
    channel_numbers = numeric_columns[index_heading]
    row_indices = range(len(channel_numbers))
    if _is_permutation(channel_numbers):
        return sorted(row_indices, key=channel_numbers.__getitem__)
    # In cyclic imaging, the channel numbers restart in every cycle.
    if cycle_heading := next(filter(_CYCLE_HEADING_PATTERN.fullmatch, numeric_columns), None):
        cycle_numbers = numeric_columns[cycle_heading]
        sort_keys = list(zip(cycle_numbers, channel_numbers, strict=True))
        if _NOT_A_NUMBER not in channel_numbers + cycle_numbers and len(set(sort_keys)) == len(sort_keys):
            return sorted(row_indices, key=sort_keys.__getitem__)
    raise UsageError(
        f"{path}: the column '{index_heading}' must number the channels consecutively from 0 or 1."
    )


def _parse_number(cell: str) -> int:
    if _SCIENTIFIC_NOTATION_PATTERN.fullmatch(cell):
        value = float(cell.replace(",", "."))
        return int(value) if value.is_integer() else _NOT_A_NUMBER
    match = _NUMBER_PATTERN.fullmatch(cell)
    return int(match[1]) if match else _NOT_A_NUMBER


def _parse_labeled_numbers(cells: list[str]) -> list[int]:
    """Return the numbers in `cells` if each has one, amid any text as in Kanal 1, or else []."""
    matches = [match for cell in cells if (match := _LABELED_NUMBER_PATTERN.fullmatch(cell))]
    return [int(match[1]) for match in matches] if len(matches) == len(cells) else []


def _is_permutation(numbers: list[int]) -> bool:
    """Return whether `numbers` are consecutive integers from 0 or 1, in any order."""
    min_number = min(numbers)
    return min_number in (0, 1) and sorted(numbers) == list(range(min_number, min_number + len(numbers)))
