"""Terminal output. Text may contain user input, so markup and control sequences are never interpreted."""

import logging
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, TextIO

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.table import Column, Table
from rich.text import Text

if TYPE_CHECKING:
    import pandas as pd

    import nuclens
    from nuclens.core.array_types import ProgressCallback

TEXT_FORMAT = "{}"
"""The format of a left-aligned column in `print_table`. Other formats are right-aligned."""
_MAX_TABLE_ROWS = 29
_MAX_TABLE_WIDTH = 10_000
"""A console width that exceeds the width of any table, so that no cell is wrapped or truncated."""
_MAX_DESCRIPTION_LENGTH = 40


def print_line(line: str, stream: TextIO | None = None) -> None:
    """Print `line` to `stream` (default: standard output), replacing unencodable characters."""
    stream = stream or sys.stdout
    encoding = stream.encoding or "utf-8"
    stream.write(_replace_control_characters(line).encode(encoding, "replace").decode(encoding) + "\n")
    stream.flush()


def print_error(message: str) -> None:
    """Print one line to standard error."""
    print_line(f"nuclens: {message}", sys.stderr)


class TerminalLogHandler(logging.Handler):
    """Prints each log record as one line on standard error."""

    def emit(self, record: logging.LogRecord) -> None:
        """Print the message of `record`."""
        print_error(record.getMessage())


@contextmanager
def show_progress() -> Iterator[ProgressCallback]:
    """Yield a callback that updates a progress bar, which is shown only on a terminal."""
    console = Console(stderr=True, soft_wrap=True)
    columns = (
        BarColumn(),
        TaskProgressColumn(),
        TimeRemainingColumn(),
        TextColumn("{task.description}", markup=False),
    )
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("Starting (slowly, the first time after installing)", total=None)

        def update_bar(progress: nuclens.Progress) -> None:
            description = _replace_control_characters(progress.image[-_MAX_DESCRIPTION_LENGTH:])
            bar.update(task, description=description, completed=progress.done, total=progress.total)

        yield update_bar


def print_table(table: pd.DataFrame, formats: Mapping[str, str]) -> None:
    """Print the columns in `formats`, each with its format string. Rows of a long table are elided."""
    formatted_rows = [
        ["-" if row[name] != row[name] else template.format(row[name]) for name, template in formats.items()]
        for row in table.to_dict("records")
    ]
    if len(formatted_rows) > _MAX_TABLE_ROWS:
        formatted_rows[_MAX_TABLE_ROWS - 2 : -1] = [["..."]]
    columns = (
        Column(name, justify="left" if template == TEXT_FORMAT else "right")
        for name, template in formats.items()
    )
    rich_table = Table(*columns, box=None, pad_edge=False)
    for row in formatted_rows:
        rich_table.add_row(*(Text(_replace_control_characters(cell)) for cell in row))
    for segments in Console(width=_MAX_TABLE_WIDTH).render_lines(rich_table, pad=False):
        print_line("".join(segment.text for segment in segments).rstrip())


def _replace_control_characters(text: str) -> str:
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", text)
