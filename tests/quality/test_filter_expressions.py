"""Tests of the parsing and evaluation of filter expressions."""

import numpy as np
import pandas as pd
import pytest

from nuclens.quality.filter_expressions import FilterExpression


@pytest.mark.parametrize(
    ("expression_text", "expected_rows"),
    [
        ("patient == 007", [0]),
        ("patient > 6.5 AND not on_border", [1]),
        ("region = 'head and neck' or mean_Opal 520 >= 3", [0, 2]),
        ("`mean_Opal 520` != 1", [2]),
        ("region != core", [0]),
    ],
)
def test_filter_expression_matches_expected_rows(expression_text, expected_rows):
    nucleus_table = pd.DataFrame(
        {
            "patient": ["007", "7", ""],
            "region": ["Head and neck", "core", ""],
            "mean_Opal 520": [1, np.nan, 3],
            "on_border": [True, False, False],
        }
    )
    text_values = {name: set(nucleus_table[name]) for name in ("patient", "region")}
    expression = FilterExpression.from_text(expression_text, list(nucleus_table), text_values)
    assert np.flatnonzero(expression.match_rows(nucleus_table)).tolist() == expected_rows
