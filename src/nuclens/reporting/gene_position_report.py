"""The gene position section of a run's report, and its plots."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import cycle

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from nuclens.core.array_types import Array
from nuclens.core.sequences import select_spaced_indices
from nuclens.gene_position.comparison import Verdict
from nuclens.gene_position.radial_position import SHELL_COUNT, assign_shells
from nuclens.gene_position.settings import ComparisonSettings
from nuclens.pipeline.run_pipeline import RunPipeline
from nuclens.pipeline.run_summary import RunSummary
from nuclens.reporting.figures import (
    BLUE,
    CATEGORY_COLORS,
    GRAY,
    VERMILION,
    compute_bar_layout,
    render_svgs,
    set_row_labels,
)
from nuclens.reporting.html_output import RgbColor
from nuclens.reporting.spot_gallery import SpotGallery, draw_spot_galleries

_MAX_COPY_NUMBER = 6
_MAX_SAMPLE_CURVES = 60
_MAX_SHIFT_ROWS = 120
_RADIAL_BIN_COUNT = 50
_VERDICT_COLORS = {
    Verdict.REPOSITIONED: VERMILION,
    Verdict.DIFFERENT: VERMILION,
    Verdict.UNDECIDED: "#bbbbbb",
}

_PROBE_PALETTE = ((255, 70, 70), (60, 255, 90), (255, 220, 0), (0, 230, 255), (255, 90, 255), (255, 255, 255))


@dataclass(frozen=True)
class GenePositionSection:
    """The graphics of gene_position_section.html.

    Attributes
    ----------
    probe_charts, probe_colors
        The SVG document and the gallery color of each probe, by its name.
    shift_chart
        The SVG document of the comparisons, or None if the run has none.
    """

    probe_charts: dict[str, bytes]
    probe_colors: dict[str, RgbColor]
    shift_chart: bytes | None
    galleries: list[SpotGallery]


def build_gene_position_section(pipeline: RunPipeline, summary: RunSummary) -> GenePositionSection:
    """Draw the plots and the galleries of a run that has images, and probes or a comparison."""
    assert summary.ranking is not None
    manifest = pipeline.run.manifest
    comparison = manifest.comparison
    shift_chart = None
    if comparison and summary.comparisons is not None:
        shift_chart = render_svgs(_plot_shifts(summary.comparisons, comparison))["shifts"]
    if not manifest.probes:
        return GenePositionSection({}, {}, shift_chart, [])
    probe_colors: dict[str, RgbColor] = {
        probe.name: color for probe, color in zip(manifest.probes, cycle(_PROBE_PALETTE))
    }
    return GenePositionSection(
        probe_charts=render_svgs(
            _plot_probes(summary, comparison.measure if comparison and comparison.is_radial else "cedt")
        ),
        probe_colors=probe_colors,
        shift_chart=shift_chart,
        galleries=draw_spot_galleries(pipeline, summary.ranking.selected, probe_colors),
    )


def _plot_probes(summary: RunSummary, measure: str) -> Iterator[tuple[str, Figure]]:
    """Yield each probe's name and figure, which shows radial positions, shells and copy numbers by group."""
    assert summary.nuclei is not None
    assert summary.spots is not None
    samples = summary.run.samples
    group_by_sample = {
        name: row.get("group", "")
        for image_id, sample_rows in samples.rows.items()
        for name, row in zip(samples.list_sample_names(image_id), sample_rows.values(), strict=True)
    }
    default_group = "no group" if any(group_by_sample.values()) else "all"

    def select_with_groups(table: pd.DataFrame) -> pd.DataFrame:
        selected = table[table["weight"] > 0]
        groups = selected["sample"].astype(str).map(lambda name: group_by_sample.get(name) or default_group)
        return selected.assign(group=groups)

    nuclei = select_with_groups(summary.nuclei)
    spots = select_with_groups(summary.spots.assign(weight=summary.spots["weight"] * summary.spots["copies"]))
    group_colors = dict(zip(nuclei["group"].unique(), cycle(CATEGORY_COLORS)))
    shell_labels = [str(shell) for shell in range(1, SHELL_COUNT + 1)]
    copy_labels = [*map(str, range(_MAX_COPY_NUMBER)), f"{_MAX_COPY_NUMBER}+"]
    for probe in summary.run.manifest.probes:
        probe_spots = spots[spots["probe"] == probe.name]
        figure = Figure((12, 3.2))
        radial_axes, shell_axes, copy_axes = figure.subplots(1, 3)
        _plot_radial_distributions(radial_axes, probe_spots, measure, group_colors)

        shell_indices = assign_shells(probe_spots["cedt"].to_numpy()) - 1
        _plot_group_histograms(shell_axes, probe_spots, shell_indices, shell_labels, group_colors)
        shell_axes.set(xlabel="Equal-area shell, from the centre", ylabel="Fraction of spots")

        counted_nuclei = nuclei.dropna(subset=f"copies_{probe.name}")
        copy_numbers = np.minimum(counted_nuclei[f"copies_{probe.name}"].to_numpy(), _MAX_COPY_NUMBER)
        _plot_group_histograms(copy_axes, counted_nuclei, copy_numbers, copy_labels, group_colors)
        copy_axes.set(xlabel="Copy number", ylabel="Fraction of nuclei")

        legend_handles = [Patch(facecolor=color) for color in group_colors.values()]
        figure.legend(legend_handles, list(group_colors), loc="outside right upper", frameon=False)
        yield probe.name, figure


def _plot_radial_distributions(
    axes: Axes, spots: pd.DataFrame, measure: str, group_colors: Mapping[str, str]
) -> None:
    def plot_cumulative_curve(curve_spots: pd.DataFrame, line_width: float, alpha: float) -> None:
        bin_indices = np.minimum(curve_spots[measure].to_numpy() * _RADIAL_BIN_COUNT, _RADIAL_BIN_COUNT - 1)
        fractions = _compute_weighted_fractions(bin_indices, curve_spots, _RADIAL_BIN_COUNT)
        axes.plot(
            np.linspace(0, 1, _RADIAL_BIN_COUNT + 1),
            np.append(0, fractions.cumsum()),
            color=group_colors.get(curve_spots["group"].iloc[0], "gray"),
            linewidth=line_width,
            alpha=alpha,
        )

    sample_tables = [curve_spots for _, curve_spots in spots.groupby("sample")]
    for index in select_spaced_indices(len(sample_tables), _MAX_SAMPLE_CURVES):
        plot_cumulative_curve(sample_tables[index], line_width=0.6, alpha=0.5)
    for _, group_spots in spots.groupby("group"):
        plot_cumulative_curve(group_spots, line_width=2.2, alpha=1)
    axes.set(
        xlabel=f"{measure}, from the centre to the periphery",
        ylabel="Cumulative fraction of spots",
        xlim=(0, 1),
        ylim=(0, 1),
    )


def _plot_group_histograms(
    axes: Axes,
    weighted_rows: pd.DataFrame,
    bin_indices: Array,
    bin_labels: list[str],
    group_colors: Mapping[str, str],
) -> None:
    for group_index, (group, color) in enumerate(group_colors.items()):
        is_in_group = (weighted_rows["group"] == group).to_numpy()
        fractions = _compute_weighted_fractions(
            bin_indices[is_in_group], weighted_rows[is_in_group], len(bin_labels)
        )
        positions, width = compute_bar_layout(len(bin_labels), group_index, len(group_colors))
        axes.bar(positions, fractions, width, color=color)
    axes.set_xticks(range(len(bin_labels)), bin_labels)


def _compute_weighted_fractions(bin_indices: Array, weighted_rows: pd.DataFrame, bin_count: int) -> Array:
    weight_sums = np.bincount(bin_indices.astype(int), weighted_rows["weight"], bin_count)
    return np.asarray(weight_sums / (weight_sums.sum() or 1))


def _plot_shifts(comparisons: pd.DataFrame, settings: ComparisonSettings) -> Iterator[tuple[str, Figure]]:
    """Yield a forest plot of the shifts and their confidence intervals, with one panel for each probe."""
    rows_by_probe = {
        probe: probe_comparisons.head(_MAX_SHIFT_ROWS)
        for probe, probe_comparisons in comparisons.groupby("probe", sort=False)
    }
    row_count = len(next(iter(rows_by_probe.values())))
    figure = Figure((2.2 + 3.2 * len(rows_by_probe), 0.9 + 0.2 * row_count))
    panels = figure.subplots(1, len(rows_by_probe), sharex=True, sharey=True, squeeze=False)[0]
    for axes, (probe, probe_comparisons) in zip(panels, rows_by_probe.items(), strict=True):
        colors = [_VERDICT_COLORS.get(verdict, BLUE) for verdict in probe_comparisons["verdict"]]
        is_group = probe_comparisons["level"] == "group"
        axes.axvline(0, color=GRAY, linewidth=0.8)
        axes.hlines(range(row_count), probe_comparisons["shift_low"], probe_comparisons["shift_high"], colors)
        axes.scatter(probe_comparisons["shift"], range(row_count), np.where(is_group, 50, 16), colors)
        set_row_labels(
            axes,
            probe_comparisons["name"]
            + np.where(is_group, ", all patients", " (" + probe_comparisons["group"] + ")"),
        )
        axis_label = f"shift in {settings.measure}"
        if settings.is_radial:
            axis_label = f"inward   ←   {axis_label}   →   outward"
        axes.set(title=str(probe), xlabel=axis_label)
    yield "shifts", figure
