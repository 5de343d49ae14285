"""Joining of column tables."""

import numpy as np
import pytest

import nuclens
from nuclens.core.column_table import join_by_label


@pytest.mark.parametrize("missing_label", [2, 9])
def test_join_by_label_rejects_missing_label(missing_label):
    with pytest.raises(nuclens.InputError, match="different labels"):
        join_by_label(
            {"label": np.array([1, missing_label])}, {"label": np.array([1, 3]), "a": np.array([5, 6])}
        )
