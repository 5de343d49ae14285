"""Apply a run's selection to its nuclei, sample by sample."""

from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from nuclens.core.array_types import Array, ColumnTable
from nuclens.core.column_table import select_rows
from nuclens.core.errors import UsageError
from nuclens.measurement.schema import GRADE_COLUMN, SELECTED_COLUMNS, Origin, format_marker_column
from nuclens.quality.filter_expressions import FilterExpression
from nuclens.quality.sample_yield import BIAS_FEATURES, compute_quality_curves, summarize_sample_yield
from nuclens.quality.selection import Selection, apply_review_grades
from nuclens.runs.manifest import ProcessedImage
from nuclens.runs.run import Run

ALL_SAMPLES = "(all)"
_NO_SAMPLE = -1


@dataclass(frozen=True)
class Ranking:
    """The selected nuclei of a run, and the yield of good nuclei per sample.

    Attributes
    ----------
    run
        The run, with its new selection.
    wanted
        The target number of good nuclei per sample.
    samples
        The content of quality.csv.
    selected
        The content of selected.csv.
    curves
        For each sample, evenly spaced quantiles of its quality scores, in descending order.
    """

    run: Run
    selection: Selection
    wanted: int
    samples: pd.DataFrame
    selected: pd.DataFrame
    curves: dict[str, Array]


def parse_filter(run: Run, where: str | None) -> FilterExpression | None:
    """Parse the text of `--where`, or raise `UsageError` if it names a column or value that `run` lacks."""
    if where is None:
        return None
    text_values = {
        "image": [image.id for image in run.images],
        run.origin_column: [origin.value for origin in Origin],
        **run.samples.list_column_values(),
    }
    return FilterExpression.from_text(where, run.columns, text_values)


def drop_invalid_filter(run: Run) -> Run:
    """Return `run` without its stored `--where`, if the filter references a missing column or value."""
    try:
        parse_filter(run, run.manifest.selection.where)
    except UsageError:
        return run.with_manifest(selection=replace(run.manifest.selection, where=None))
    return run


class SelectionAccumulator:
    """Collects the columns that the selection requires, for the nuclei of all samples."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._filter = parse_filter(run, run.manifest.selection.where)
        self._area_column = "area_um2" if run.is_calibrated else "area_px"
        self._codes: dict[str, dict[str, int]] = {"image": {}, "sample": {}}
        self._chunks: dict[str, list[Array]] = defaultdict(list)

    @property
    def required_columns(self) -> list[str]:
        """The names of the columns that `add_chunk` reads."""
        if self._filter:
            return self._run.columns
        intensity_columns = {format_marker_column(image.nuclear_channel_name) for image in self._run.images}
        return ["on_border", self._area_column, "circularity", *intensity_columns]

    def add_chunk(self, image: ProcessedImage, nuclei: ColumnTable) -> None:
        """Add `nuclei`, a chunk of the rows of `image`. Nuclei that belong to no sample are omitted."""
        quality = nuclei["quality"]
        mean_grades = nuclei.get(GRADE_COLUMN, np.full(len(quality), np.nan))
        effective_quality, is_rejected = apply_review_grades(quality, mean_grades)
        is_usable = ~nuclei["on_border"] & ~is_rejected
        if self._filter:
            is_usable &= self._filter.match_rows(nuclei)
        sample_indices, sample_names = self._run.samples.assign_samples(image.id, nuclei)
        sample_codes = [
            _NO_SAMPLE if name is None else self._get_code("sample", name) for name in sample_names
        ]
        columns = {
            "image": np.full(len(quality), self._get_code("image", image.id), np.int32),
            "label": nuclei["label"].astype(np.uint32),
            "sample": np.array(sample_codes, np.int32)[sample_indices],
            "quality": quality,
            "effective_quality": effective_quality,
            "usable": is_usable,
        }
        for probe in self._run.manifest.probes:
            copies = nuclei[f"copies_{probe.name}"]
            columns[f"copies_{probe.name}"] = copies
            # Format version 1 has no lower bounds.
            columns[f"lower_bound_{probe.name}"] = nuclei.get(f"lower_bound_{probe.name}", copies)
        bias_columns = [self._area_column, "circularity", format_marker_column(image.nuclear_channel_name)]
        for feature, name in zip(BIAS_FEATURES, bias_columns, strict=True):
            columns[feature] = nuclei[name].astype(np.float32)
        for name, values in select_rows(columns, columns["sample"] != _NO_SAMPLE).items():
            self._chunks[name].append(values)

    def build_table(self) -> pd.DataFrame:
        """Return the collected nuclei, with their selection `weight`. This consumes the stored chunks."""
        columns: dict[str, Any] = {
            name: np.concatenate(self._chunks.pop(name)) for name in list(self._chunks)
        }
        for name, codes in self._codes.items():
            columns[name] = pd.Categorical.from_codes(columns[name], pd.Index(list(codes)))
        nuclei = pd.DataFrame(columns, copy=False)
        nuclei["weight"] = self._run.manifest.selection.compute_weights(nuclei)
        return nuclei

    def _get_code(self, column: str, value: str) -> int:
        return self._codes[column].setdefault(value, len(self._codes[column]))


def rank_samples(run: Run, nuclei: pd.DataFrame) -> Ranking:
    """Summarize `nuclei`, the table of a `SelectionAccumulator`, by sample, and list the selected ones."""
    target_count = run.manifest.target_count
    image_counts = _count_images_by_sample(run, nuclei)
    sample_codes = nuclei["sample"].cat.set_categories(list(image_counts)).cat.codes.to_numpy()
    sample_yields = summarize_sample_yield(nuclei, sample_codes, image_counts, target_count)
    if len(image_counts) > 1:
        pooled_counts = {ALL_SAMPLES: len(run.images)}
        pooled_yield = summarize_sample_yield(
            nuclei, np.zeros_like(sample_codes), pooled_counts, target_count
        )
        sample_yields = pd.concat([sample_yields, pooled_yield], ignore_index=True)
    selected_indices = np.flatnonzero(nuclei["weight"])
    selected_indices = selected_indices[
        np.lexsort(
            [-nuclei["effective_quality"].to_numpy()[selected_indices], sample_codes[selected_indices]]
        )
    ]
    selected_nuclei = pd.DataFrame(
        {name: nuclei[name].array.take(selected_indices) for name in SELECTED_COLUMNS}, copy=False
    )
    return Ranking(
        run,
        run.manifest.selection,
        target_count,
        sample_yields,
        selected_nuclei,
        compute_quality_curves(nuclei),
    )


def _count_images_by_sample(run: Run, nuclei: pd.DataFrame) -> Counter[str]:
    """Return the number of images of each sample.

    An image counts if it is listed for the sample, even with no nuclei, or if it contains nuclei of the
    sample.
    """
    listed_pairs = [
        (image.id, name) for image in run.images for name in run.samples.list_sample_names(image.id)
    ]
    pairs = nuclei[["image", "sample"]]
    # Dropping consecutive repeats first is much faster than `drop_duplicates` on every row.
    is_change = np.diff(pairs["sample"].cat.codes, prepend=-1) | np.diff(pairs["image"].cat.codes, prepend=-1)
    observed_pairs = pairs[is_change != 0].drop_duplicates().itertuples(index=False, name=None)
    return Counter(name for _, name in dict.fromkeys([*listed_pairs, *observed_pairs]))
