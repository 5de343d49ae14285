"""Parse and evaluate `--where` filters, such as `region = tumour and mean_Ki67 > 500`, without `eval`."""

import operator
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from nuclens.core.array_types import Array, ColumnTable
from nuclens.core.column_table import count_rows
from nuclens.core.errors import UsageError

type _Operator = Callable[[Any, Any], Any]

# Two-character symbols come first, because the regular expression takes the first alternative that matches.
_OPERATORS: dict[str, _Operator] = {
    "<=": operator.le,
    ">=": operator.ge,
    "!=": operator.ne,
    "==": operator.eq,
    "<": operator.lt,
    ">": operator.gt,
    "=": operator.eq,
}
_QUOTED_PATTERN = r"""`[^`]*`|"[^"]*"|'[^']*'"""
_CLAUSE_PATTERN = re.compile(
    rf"(?P<column>{_QUOTED_PATTERN}|[^<>=!]+?)\s*(?P<operator>{'|'.join(_OPERATORS)})\s*"
    rf"(?P<value>{_QUOTED_PATTERN}|[^<>=!]+)"
)
_AND_PATTERN = "and|&&?"
_OR_PATTERN = r"or|\|\|?"
_BOOLEAN_LITERALS = {"true": 1.0, "false": 0.0}
_MAX_LISTED_VALUES = 30


@dataclass(frozen=True)
class _Clause:
    """A comparison of one column with a literal value."""

    column: str
    operator: _Operator
    value: str

    @property
    def numeric_value(self) -> float:
        return _BOOLEAN_LITERALS.get(self.value.casefold(), _to_numbers(pd.Series([self.value])).iloc[0])

    @property
    def is_equality_test(self) -> bool:
        return self.operator in (operator.eq, operator.ne)

    def match_rows(self, table: ColumnTable) -> Array:
        if self.column not in table:  # `self.column` refers to a channel that this image lacks.
            return np.zeros(count_rows(table), bool)
        cells: pd.Series[Any] = pd.Series(table[self.column])
        if cells.dtype.kind == "O" and self.is_equality_test:
            return np.asarray(self.operator(cells.str.casefold(), self.value.casefold()) & (cells != ""))
        numbers = _to_numbers(cells)
        return np.asarray(self.operator(numbers, self.numeric_value) & numbers.notna())


@dataclass(frozen=True)
class FilterExpression:
    """A row filter in disjunctive normal form: a row matches if it satisfies any of the `conjunctions`."""

    conjunctions: list[list[_Clause]]

    @classmethod
    def from_text(
        cls, text: str, columns: Collection[str], text_values: Mapping[str, Collection[str]]
    ) -> Self:
        """Parse a filter, and validate it against the table that it will be applied to.

        Parameters
        ----------
        text
            Comparisons joined by `and` and `or`. `and` has the higher precedence, and case is ignored.
        columns
            The names of all columns.
        text_values
            The values that occur in each text column, by column name.

        Raises
        ------
        UsageError
            If the syntax is invalid, a column is unknown, or a value is invalid for its column.
        """
        return cls(
            [
                [
                    _parse_clause(clause, columns, text_values)
                    for clause in _split_unquoted(conjunction, _AND_PATTERN)
                ]
                for conjunction in _split_unquoted(text, _OR_PATTERN)
            ]
        )

    def match_rows(self, table: ColumnTable) -> Array:
        """Return the boolean mask of the matching rows of `table`. A missing value satisfies no clause."""
        masks = [
            np.all([clause.match_rows(table) for clause in clauses], axis=0) for clauses in self.conjunctions
        ]
        return np.asarray(np.any(masks, axis=0))


def _split_unquoted(text: str, separator_pattern: str) -> list[str]:
    """Split `text` at each separator that is surrounded by whitespace and is not inside quotes."""
    masked_text = re.sub(_QUOTED_PATTERN, lambda quoted: "_" * len(quoted[0]), text)
    separators = list(re.finditer(rf"\s(?:{separator_pattern})\s", masked_text, re.IGNORECASE))
    starts = [0, *(separator.end() for separator in separators)]
    stops = [*(separator.start() for separator in separators), len(text)]
    return [text[start:stop].strip() for start, stop in zip(starts, stops, strict=True)]


def _parse_clause(
    clause_text: str, columns: Collection[str], text_values: Mapping[str, Collection[str]]
) -> _Clause:
    shorthand_match = re.fullmatch(r"(?P<negation>not\s+)?on_border", clause_text, re.IGNORECASE)
    match = _CLAUSE_PATTERN.fullmatch(
        f"on_border = {not shorthand_match['negation']}" if shorthand_match else clause_text
    )
    if not match:
        raise UsageError(
            f"--where: '{clause_text}' is not a valid comparison. Write COLUMN, one of = != < <= > >=, "
            "and a value; join comparisons with `and` or `or`."
        )
    column = _resolve_column(_strip_quotes(match["column"]), columns)
    clause = _Clause(column, _OPERATORS[match["operator"]], _strip_quotes(match["value"]))
    _check_clause_value(clause, text_values)
    return clause


def _strip_quotes(token: str) -> str:
    return token[1:-1] if re.fullmatch(_QUOTED_PATTERN, token) else token


def _resolve_column(column_name: str, columns: Collection[str]) -> str:
    if column_name in columns:
        return column_name
    matching_columns = [column for column in columns if column.casefold() == column_name.casefold()]
    if len(matching_columns) != 1:
        raise UsageError(f"--where: there is no column '{column_name}'. Choose from {', '.join(columns)}.")
    return matching_columns[0]


def _check_clause_value(clause: _Clause, text_values: Mapping[str, Collection[str]]) -> None:
    column_values = sorted(set(text_values.get(clause.column, ())) - {""})
    if clause.column in text_values and clause.is_equality_test:
        if clause.value.casefold() not in map(str.casefold, column_values):
            listed_values = ", ".join(column_values[:_MAX_LISTED_VALUES])
            hint = f"Choose from {listed_values}" if column_values else "The column is empty"
            raise UsageError(f"--where: {clause.column} has no value '{clause.value}'. {hint}.")
        return
    if np.isnan(clause.numeric_value):
        raise UsageError(f"--where: '{clause.value}' is not a valid number. Use a decimal point, as in 0.5.")
    for value, number in zip(column_values, _to_numbers(pd.Series(column_values)), strict=True):
        if np.isnan(number):
            raise UsageError(
                f"--where: {clause.column} contains '{value}', which is not a number. Use = or !=."
            )


def _to_numbers(cells: pd.Series[Any]) -> pd.Series[float]:
    return pd.to_numeric(cells, errors="coerce").astype(float)
