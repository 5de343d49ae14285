"""Read the spot tables of RS-FISH, big-fish, U-FISH, Spotiflow, napari and nuclens itself."""

import re
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd

from nuclens.core.array_types import Array, Shape
from nuclens.core.errors import InputError, UsageError, format_error
from nuclens.io.spreadsheets import normalize_heading, read_spreadsheet

SPOT_TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx", ".npy")
_COLUMNS_BY_HEADING = {
    **{f"{axis}{unit}": axis for axis in "xyz" for unit in ("", "_px", "_(px)", "_[px]")},
    **{f"axis_{index}": f"axis_{index}" for index in range(5)},
    **{name: name for name in ("image", "probe", "channel", "c", "copies", "lower_bound")},
    **dict.fromkeys(("gene", "target"), "probe"),
    **dict.fromkeys(("t", "frame", "time", "timepoint"), "t"),
}
_KEY_HEADINGS = [heading for heading, column in _COLUMNS_BY_HEADING.items() if column in ("x", "axis_0")]
_TEXT_COLUMNS = ["image", "probe", "channel", "lower_bound"]
_MAX_COPIES = 1000
_HEADER_REMEDY = "Give the table a header with the columns x, y and, for a stack, z."
_BOUNDS_TOLERANCE_PX = 1


def read_spot_table(path: Path) -> pd.DataFrame:
    """Return the known columns of the spot table at `path`.

    These are `x`, `y` and `z`, or else `axis_0`, `axis_1` and so on in array order, as in a table without a
    header; `image`, `probe`, `channel` and `copies`; and the one-based channel `c` and time point `t` of
    RS-FISH. The index is the row number in the file.

    Raises
    ------
    UsageError
        If the file is unreadable, lacks a coordinate column, has an invalid number, or mixes time
        points.
    """
    if (coordinates := _read_bare_array(path)) is not None:
        return pd.DataFrame(coordinates).add_prefix("axis_")
    header, rows = read_spreadsheet(path, _KEY_HEADINGS, is_program_output=True)
    cells = pd.DataFrame(list(rows.values()), list(rows), pd.Index(map(normalize_heading, header)), str)
    cells = cells.loc[:, cells.columns.isin(_COLUMNS_BY_HEADING)].rename(columns=_COLUMNS_BY_HEADING)
    if cells.columns.has_duplicates:
        raise UsageError(f"{path}: two columns are headed '{cells.columns[cells.columns.duplicated()][0]}'.")
    if "axis_1" not in cells and not {"x", "y"} <= set(cells):
        raise UsageError(f"{path}: a coordinate column is missing. {_HEADER_REMEDY}")
    if "z" in cells and (cells["z"] == "").all():
        cells = cells.drop(columns="z")
    table = cells.copy()
    for name in cells.columns.difference(_TEXT_COLUMNS):
        # No coordinate has a thousands separator, so a comma is a decimal comma.
        table[name] = pd.to_numeric(cells[name].str.replace(",", "."), errors="coerce").astype(float)
        if len(invalid_cells := cells[name][~np.isfinite(table[name])]):
            raise UsageError(
                f"{path}: row {invalid_cells.index[0]} has '{invalid_cells.iloc[0]}' in the column {name}, "
                "which is not a number."
            )
    _check_counts(table, path)
    # A tool that was given one channel alone writes its first channel number in every row.
    for name in cells.columns.intersection(["c", "channel"]):
        if set(pd.to_numeric(table[name], errors="coerce")) in ({0}, {1}):
            table = table.drop(columns=name)
    return table


def select_probe_rows(
    table: pd.DataFrame,
    path: Path,
    probe_name: str,
    probe_channels: Mapping[str, int | None],
    channel_names: Sequence[str],
    *,
    is_shared: bool,
) -> pd.DataFrame:
    """Return the rows of one image's `table`, which was read from `path`, that belong to `probe_name`.

    Parameters
    ----------
    probe_channels
        The zero-based channel of every probe of the run.
    channel_names
        The image's channels. A row may name its probe, or that probe's channel.
    is_shared
        Whether other probes use the same table.

    Raises
    ------
    UsageError
        If a row belongs to no probe and no channel, or the table does not say which rows are the probe's.
    InputError
        If it has rows of other probes only.
    """
    if table.empty:
        return table
    channel_index = probe_channels[probe_name] or 0
    indices_by_name = {name.casefold(): index for index, name in enumerate(channel_names)}
    indices_by_name |= {name.casefold(): index or 0 for name, index in probe_channels.items()}
    if "probe" in table or "channel" in table:
        cells = table["probe" if "probe" in table else "channel"]
        row_channels = cells.str.casefold().map(indices_by_name)
        choices = ", ".join(dict.fromkeys([*probe_channels, *channel_names]))
    elif "c" in table:
        cells = table["c"].map("{:g}".format)
        row_channels = (table["c"] - 1).where(table["c"].isin(range(1, len(channel_names) + 1)))
        choices = f"1 to {len(channel_names)}"
    elif is_shared:
        raise UsageError(
            f"{path} does not say which probe each spot belongs to. "
            f"Add a column headed probe, or pass --spots {probe_name}=FILE for each probe."
        )
    else:
        return table
    if len(unknown_cells := cells[row_channels.isna()]):
        raise UsageError(
            f"{path}: row {unknown_cells.index[0]} has the {cells.name} '{unknown_cells.iloc[0]}', "
            f"which is not a probe or a channel. Choose from {choices}, or remove such rows."
        )
    if not (is_selected := row_channels == channel_index).any():
        raise InputError(f"{path} has no row for the probe {probe_name}, which is channel {channel_index}.")
    return table[is_selected]


def convert_to_points(table: pd.DataFrame, path: Path, shape: Shape, plane_count: int) -> Array:
    """Return the zero-based (z, y, x) of each copy in `table`, for an image of `shape`. `z` may be NaN.

    Raises
    ------
    InputError
        If the meaning of unnamed axes is ambiguous, or a point lies outside the image.
    """
    if table.empty:
        return np.empty((0, 3))
    if "x" not in table:
        axis_count = sum(bool(re.fullmatch(r"axis_\d", name)) for name in table.columns)
        has_z = plane_count > 1 or not table["axis_0"].any()
        if axis_count not in (2, 3) or (axis_count == 3 and not has_z):
            raise InputError(
                f"{path} has {axis_count} unnamed coordinate columns, but the image has "
                f"{2 + (plane_count > 1)} axes. {_HEADER_REMEDY}"
            )
        table = table.rename(
            columns={f"axis_{index}": axis for index, axis in enumerate("zyx"[-axis_count:])}
        )
    points = table.reindex(columns=["z", "y", "x"]).to_numpy(float, copy=True)
    if plane_count == 1:
        points[:, 0] = np.nan
    lengths = np.array([plane_count, *shape])
    is_outside = ((points < -_BOUNDS_TOLERANCE_PX) | (points > lengths - 1 + _BOUNDS_TOLERANCE_PX)).any(1)
    if is_outside.any():
        z, y, x = points[is_outside][0]
        raise InputError(
            f"{path}: the spot at x {x:g}, y {y:g}, z {np.nan_to_num(z):g} is outside the image of "
            f"{shape[1]} × {shape[0]} × {plane_count} px. Coordinates must be zero-based pixels; "
            "check their unit and order."
        )
    return points.repeat(table["copies"].to_numpy(int) if "copies" in table else 1, axis=0)


def _check_counts(table: pd.DataFrame, path: Path) -> None:
    """Raise `UsageError` unless each row of `table` is a known number of copies at one time point."""
    if "t" in table and table["t"].nunique() > 1:
        raise UsageError(f"{path} holds several time points. Pass one table for each image.")
    if "copies" in table and len(
        invalid := table["copies"][~table["copies"].isin(range(1, _MAX_COPIES + 1))]
    ):
        raise UsageError(
            f"{path}: row {invalid.index[0]} has {invalid.iloc[0]:g} copies, "
            f"which is not an integer from 1 to {_MAX_COPIES}."
        )
    if "lower_bound" in table and table["lower_bound"].str.casefold().isin(["true", "1"]).any():
        raise UsageError(
            f"{path} has copies that are only lower bounds. Correct them, and remove that column."
        )


def _read_bare_array(path: Path) -> Array | None:
    """Return the numbers of a NumPy file or of a text table without a header, and otherwise None."""
    coordinates = None
    try:
        if path.suffix.lower() == ".npy":
            coordinates = np.load(path, allow_pickle=False).astype(float)
        for delimiter in (";", ",", None):
            # NumPy warns of an empty file, which is how big-fish saves an image without spots.
            with suppress(ValueError), warnings.catch_warnings(action="ignore"):
                if coordinates is None:
                    coordinates = np.loadtxt(path, delimiter=delimiter, ndmin=2, encoding="utf-8-sig")
    except (OSError, ValueError, EOFError) as error:
        raise UsageError(f"{path}: cannot be read ({format_error(error)}). Check the path.") from error
    if coordinates is not None and (coordinates.ndim != 2 or not np.isfinite(coordinates).all()):
        raise UsageError(f"{path} must hold one row of finite coordinates for each spot.")
    return coordinates
