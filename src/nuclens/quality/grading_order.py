"""The orders in which reviewers grade nuclei."""

from typing import Literal

import numpy as np
import pandas as pd

from nuclens.core.array_types import Array
from nuclens.measurement.schema import HASH_COLUMN

Order = Literal["informative", "ranked", "random"]

_RANDOM_KEY_RANGE = 1 << 24
_MIN_WEIGHT = 0.02
"""Added to each sampling weight, because a reviewer may reject outlines that have a quality near 1."""
_BORDER_WEIGHT = 0.1
"""The sampling weight factor of nuclei on the image border, which are never selected for analysis."""


def sort_for_grading(nuclei: pd.DataFrame, order: Order) -> Array:
    """Return the permutation of the rows of `nuclei` that puts them in `order`.

    Parameters
    ----------
    nuclei
        A table with the columns `image`, `subject`, `outline_hash`, `on_border` and `quality`.
    order
        "ranked" sorts by descending quality, and "random" by outline hash. "informative" alternates between
        the subjects, and between the images of each subject. Within an image, it samples the nuclei in
        proportion to the variance of their predicted grade.
    """
    quality = nuclei["quality"].to_numpy(float)
    if order == "ranked":
        return np.argsort(-quality, kind="stable")
    # Keys derived from the outline hashes give all reviewers the same order, so their grades can be compared.
    random_keys = (nuclei[HASH_COLUMN].to_numpy() % _RANDOM_KEY_RANGE + 0.5) / _RANDOM_KEY_RANGE
    if order == "random":
        return np.argsort(random_keys, kind="stable")
    # Sorting by the variance, instead of sampling by it, would yield only similar nuclei.
    weights = (quality * (1 - quality) + _MIN_WEIGHT) * np.where(nuclei["on_border"], _BORDER_WEIGHT, 1)
    row_indices = np.argsort(-np.log(random_keys) / weights, kind="stable")
    # Border nuclei keep their positions. Otherwise they would fill the turns of an image with few nuclei.
    is_interior = ~nuclei["on_border"].to_numpy(bool)[row_indices]
    interior_rows = row_indices[is_interior]
    for group_columns in (["subject", "image"], ["subject"]):
        group_ranks = nuclei[group_columns].iloc[interior_rows].groupby(group_columns, sort=False).cumcount()
        interior_rows = interior_rows[np.argsort(group_ranks.to_numpy(), kind="stable")]
    row_indices[is_interior] = interior_rows
    return row_indices
