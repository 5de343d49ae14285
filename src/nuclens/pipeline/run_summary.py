"""Aggregate a run's stored tables, according to the selection and the comparison in its manifest."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from nuclens.core.array_types import Array, ColumnTable
from nuclens.core.column_table import count_rows
from nuclens.measurement.schema import format_marker_column
from nuclens.pipeline.counts import CountAccumulator
from nuclens.pipeline.selection import ALL_SAMPLES, Ranking, SelectionAccumulator, rank_samples
from nuclens.pipeline.spot_signals import (
    collect_calibrations,
    collect_spot_positions,
    summarize_ratios,
    summarize_signals,
)
from nuclens.pipeline.spot_warnings import list_spot_warnings
from nuclens.runs.manifest import ProcessedImage, WarningSource
from nuclens.runs.run import Run

_MAX_HISTOGRAM_NUCLEI = 40_000


class Distributions:
    """Collects the values that a report shows as histograms.

    Attributes
    ----------
    nucleus_counts
        By image id, the number of nuclei within the included regions.
    quality_sums
        By image id, the sum of the quality of these nuclei.
    """

    def __init__(self, run: Run) -> None:
        marker_columns = [format_marker_column(name) for name in run.marker_names]
        self._marker_columns = list(
            dict.fromkeys([*marker_columns, *(threshold.column for threshold in run.thresholds)])
        )
        self._diameter_column = "diameter_um" if run.is_calibrated else "diameter_px"
        self._stride = sum(image.nucleus_count for image in run.images) // _MAX_HISTOGRAM_NUCLEI + 1
        self._row_count = 0
        self._marker_chunks: dict[str, list[Array]] = defaultdict(list)
        self._diameter_chunks: dict[str, list[Array]] = defaultdict(list)
        self.nucleus_counts = Counter[str]()
        self.quality_sums = defaultdict[str, float](float)

    @property
    def required_columns(self) -> list[str]:
        """The names of the columns that `add_chunk` reads."""
        return ["on_border", self._diameter_column, *self._marker_columns]

    def add_chunk(self, image: ProcessedImage, nuclei: ColumnTable) -> None:
        """Add `nuclei`, a chunk of the rows of `image`, to the distributions."""
        sampled_rows = slice(-self._row_count % self._stride, None, self._stride)
        for name in self._marker_columns:
            if name in nuclei:
                self._marker_chunks[name].append(nuclei[name][sampled_rows].astype(np.float32))
        diameters = nuclei[self._diameter_column][~nuclei["on_border"]]
        self._diameter_chunks[image.id].append(diameters.astype(np.float32))
        self._row_count += count_rows(nuclei)
        self.nucleus_counts[image.id] += count_rows(nuclei)
        self.quality_sums[image.id] += float(nuclei["quality"].sum())

    def get_marker_values(self) -> dict[str, Array]:
        """Return, by column, the values of an evenly spaced subset of all nuclei."""
        return {name: np.concatenate(chunks) for name, chunks in self._marker_chunks.items()}

    def get_diameters(self, image_id: str) -> Array:
        """Return the diameters of an image's interior nuclei, in µm if the run is calibrated."""
        return np.concatenate(self._diameter_chunks[image_id])


@dataclass(frozen=True)
class RunSummary:
    """The aggregate tables of a run.

    A table is None if it requires images, probes or a comparison that the run does not have.

    Attributes
    ----------
    run
        The run, with the warnings that follow from these tables.
    counts, signals, calibration, ratios, comparisons
        The content of the CSV files of these names.
    nuclei
        The table of a `SelectionAccumulator`.
    spots
        The table of `collect_spot_positions`.
    """

    run: Run
    distributions: Distributions = field(repr=False)
    counts: pd.DataFrame | None = None
    ranking: Ranking | None = None
    nuclei: pd.DataFrame | None = None
    spots: pd.DataFrame | None = None
    signals: pd.DataFrame | None = None
    calibration: pd.DataFrame | None = None
    ratios: pd.DataFrame | None = None
    comparisons: pd.DataFrame | None = None

    def list_tables(self) -> dict[str, pd.DataFrame]:
        """Return the tables that exist, by the stem of their CSV file."""
        tables = {
            "counts": self.counts,
            "signals": self.signals,
            "calibration": self.calibration,
            "ratios": self.ratios,
            "comparisons": self.comparisons,
        }
        if self.ranking:
            tables |= {"quality": self.ranking.samples, "selected": self.ranking.selected}
        return {name: table for name, table in tables.items() if table is not None}


def summarize_run(run: Run) -> RunSummary:
    """Compute all aggregates of `run`, in one pass over the columns that they need. Nothing is written."""
    distributions = Distributions(run)
    if not run.images:
        return RunSummary(run, distributions)
    count_accumulator = CountAccumulator(run)
    selection_accumulator = SelectionAccumulator(run)
    accumulators = (count_accumulator, selection_accumulator, distributions)
    columns = {name for accumulator in accumulators for name in accumulator.required_columns}
    for image, chunk in run.read_chunks(columns):
        for accumulator in accumulators:
            accumulator.add_chunk(image, chunk)
    nuclei = selection_accumulator.build_table()
    ranking = rank_samples(run, nuclei)
    summary = RunSummary(run, distributions, count_accumulator.build_table(), ranking, nuclei)
    if run.manifest.probes:
        summary = _add_spot_tables(summary, nuclei, ranking)
    run = summary.run.with_warnings(WarningSource.COMPARE, [])
    if run.manifest.comparison is None:
        return replace(summary, run=run)
    from nuclens.pipeline.group_comparison import compare_groups, list_comparison_warnings  # Slow to import.

    comparisons = compare_groups(run, run.manifest.comparison, nuclei, summary.spots, summary.signals)
    run = run.with_warnings(WarningSource.COMPARE, list_comparison_warnings(run, comparisons))
    return replace(summary, run=run, comparisons=comparisons)


def _add_spot_tables(summary: RunSummary, nuclei: pd.DataFrame, ranking: Ranking) -> RunSummary:
    run = summary.run
    spots = collect_spot_positions(run, nuclei)
    sample_names = [name for name in ranking.samples["sample"] if name != ALL_SAMPLES]
    signals = summarize_signals(run, nuclei, spots, sample_names)
    calibration = collect_calibrations(run)
    return replace(
        summary,
        run=run.with_warnings(WarningSource.FISH, list_spot_warnings(run, signals, calibration)),
        spots=spots,
        signals=signals,
        calibration=calibration,
        ratios=summarize_ratios(run, nuclei, signals) if run.manifest.ratios else None,
    )
