"""Look up, color and order the rows of nuclei.csv of one image, without holding the whole table."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from matplotlib import colormaps

from nuclens.core.array_types import Array, ColumnTable
from nuclens.core.column_table import concatenate_tables, select_rows
from nuclens.measurement.schema import Origin
from nuclens.runs.manifest import ProcessedImage
from nuclens.runs.run import Run

_COLOR_QUANTILES = (0.01, 0.99)
_COLOR_COUNT = 64
_CATEGORY_COLOR_NAMES = ("blue", "orange", "green", "red", "purple", "brown", "pink", "gray", "olive", "cyan")

type ReviewPosition = tuple[float, int]
"""The quality and the label of a nucleus, by which nuclei are ordered."""


@dataclass(frozen=True)
class Coloring:
    """The RGBA color of each label that has a value, and a description of the colors."""

    colors: dict[int, Array]
    legend: str


@dataclass(frozen=True)
class NucleusBrowser:
    """The nuclei of `image` in `run`."""

    run: Run
    image: ProcessedImage

    @cached_property
    def columns(self) -> list[str]:
        """The columns of nuclei.csv that this image has."""
        first_chunk = next(self.run.read_image_chunks(self.image))
        return [name for name in self.run.columns if name in first_chunk]

    @cached_property
    def max_label(self) -> int:
        """The largest label, including those outside the included regions."""
        table = self.run.open_table(self.image, self.image.measurement_stage)
        return int(table.read_columns(["label"])["label"].max(initial=0))

    @cached_property
    def review_queue(self) -> ColumnTable:
        """The interior nuclei that are not manual, in ascending order of quality and then of label."""
        origin_column = self.run.origin_column
        nuclei = self._read_columns(["x_px", "y_px", "diameter_px", "quality", "on_border", origin_column])
        nuclei = select_rows(nuclei, ~nuclei["on_border"] & (nuclei[origin_column] != Origin.MANUAL))
        return select_rows(nuclei, np.lexsort([nuclei["label"], nuclei["quality"]]))

    def find_adjacent_index(self, position: ReviewPosition | None, *, is_forward: bool) -> int | None:
        """Return the row of `review_queue` after or before `position`, which need no longer be in it."""
        quality, label = position or (-np.inf, 0)
        queue = self.review_queue
        is_tied = queue["quality"] == quality
        preceding_count = int(((queue["quality"] < quality) | is_tied & (queue["label"] < label)).sum())
        index = preceding_count - 1
        if is_forward:
            index = preceding_count + int((is_tied & (queue["label"] == label)).sum())
        return index if 0 <= index < len(queue["label"]) else None

    def read_row(self, label: int) -> dict[str, object]:
        """Return the row of the nucleus `label`, which is empty if nuclei.csv lacks it."""
        for chunk in self.run.read_image_chunks(self.image):
            for index in np.flatnonzero(chunk["label"] == label):
                return {name: chunk[name][index] for name in self.columns}
        return {}

    def compute_coloring(self, column: str) -> Coloring:
        """Map a numeric `column` to the viridis scale, or each value of another column to one color."""
        nuclei = self._read_columns([column])
        nuclei = select_rows(nuclei, ~pd.isna(nuclei[column]))
        values = nuclei[column]
        if not len(values):
            return Coloring({}, f"No nucleus has a value of {column}.")
        if values.dtype.kind in "iuf":
            low, high = (
                (0, 1) if column == "quality" else np.quantile(values, _COLOR_QUANTILES, method="nearest")
            )
            if low == high:  # A rare value, such as a positive flag, must differ from the common one.
                low, high = values.min(), values.max()
            fractions = ((values.astype(float) - low) / (high - low or 1)).clip(0, 1)
            color_indices = np.round(np.nan_to_num(fractions) * (_COLOR_COUNT - 1)).astype(int)
            palette = list(colormaps["viridis"](np.linspace(0, 1, _COLOR_COUNT)))
            legend = f"From {low:.4g} (purple) to {high:.4g} (yellow)"
        else:
            codes, categories = pd.factorize(values, sort=True)
            color_indices = codes % len(_CATEGORY_COLOR_NAMES)
            palette = list(colormaps["tab10"](np.arange(len(_CATEGORY_COLOR_NAMES))))
            entries = zip(categories, _CATEGORY_COLOR_NAMES, strict=False)
            legend = ", ".join(f"{category} ({color_name})" for category, color_name in entries)
            if len(categories) > len(_CATEGORY_COLOR_NAMES):
                legend += ". The other values repeat these colours."
        colors = [palette[index] for index in color_indices.tolist()]
        return Coloring(dict(zip(nuclei["label"].tolist(), colors, strict=True)), legend)

    def _read_columns(self, columns: list[str]) -> ColumnTable:
        required_columns = [*columns, *(threshold.column for threshold in self.run.thresholds)]
        return concatenate_tables(
            {name: chunk[name] for name in ["label", *columns]}
            for chunk in self.run.read_image_chunks(self.image, required_columns)
        )
