"""The report and the figures of `nuclens benchmark`, with or without ground truth."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from nuclens.benchmarking.estimation import Estimate
from nuclens.benchmarking.region_scores import RegionPreview
from nuclens.benchmarking.results import Benchmark
from nuclens.core.array_types import Array, LabelArray
from nuclens.core.windows import get_full_window
from nuclens.evaluation import MatchCounts
from nuclens.evaluation.summaries import DENSITY_BIN_COUNTS, ERROR_TYPES, OVERALL_STRATUM
from nuclens.io.atomic_writes import write_atomically
from nuclens.reporting.figures import CATEGORY_COLORS, compute_bar_layout, render_svgs, set_row_labels
from nuclens.reporting.html_output import RgbColor, render_template
from nuclens.reporting.overlays import OUTLINE_RGB, Overlay, draw_overlay, resize_for_display

_METRIC_TITLES = {
    "f1": "F1",
    "precision": "Precision",
    "recall": "Recall",
    "jaccard": "Jaccard",
    "auc": "Area under the F1 curve",
    "panoptic_quality": "Panoptic quality",
}
_PREVIEW_IOU_THRESHOLD = 0.5
_PREVIEW_COLORS = {
    "true_outline": (0, 220, 255),
    "predicted_outline": OUTLINE_RGB,
    "true_positive": (0, 158, 115),
    "false_positive": (230, 110, 0),
    "false_negative": (200, 110, 220),
}


@dataclass(frozen=True)
class _MethodView:
    """One method's match counts and overlay in one region, with two results of `_draw_match_map`."""

    name: str
    counts: MatchCounts
    overlay: Array
    true_match_map: Array
    predicted_match_map: Array


@dataclass(frozen=True)
class _RegionView:
    region_id: str
    density: float
    methods: list[_MethodView]


@dataclass(frozen=True)
class _BenchmarkContext:
    """The variables of benchmark_report.html. The charts are SVG documents, by the stem of their file."""

    benchmark: Benchmark
    overall_scores: pd.DataFrame
    stratum_levels: pd.DataFrame
    f1_differences: pd.DataFrame
    charts: dict[str, bytes]
    stratum_charts: dict[str, bytes]
    regions: list[_RegionView]
    metric_titles: Mapping[str, str]
    colors: Mapping[str, RgbColor]


@dataclass(frozen=True)
class _EstimateContext:
    """The variables of estimate_report.html."""

    estimate: Estimate
    overlays_by_field: dict[str, list[Overlay]]
    outline_palette: tuple[RgbColor] = (OUTLINE_RGB,)


def write_benchmark_report(benchmark: Benchmark, directory: Path) -> None:
    """Write report.html, and its figures as `figures/*.svg`, to `directory`."""
    is_overall = benchmark.summary["stratum"] == OVERALL_STRATUM
    overall_scores = benchmark.summary[is_overall]
    stratum_scores = benchmark.summary[~is_overall]
    method_colors = dict(zip(overall_scores["method"], cycle(CATEGORY_COLORS)))
    charts = render_svgs(_plot_overall_figures(benchmark, overall_scores, method_colors))
    stratum_charts = render_svgs(
        (f"strata-{stratum_number}", _plot_stratum(str(stratum), level_scores, method_colors))
        for stratum_number, (stratum, level_scores) in enumerate(
            stratum_scores.groupby("stratum", sort=False), 1
        )
    )
    for name, svg in (charts | stratum_charts).items():
        with write_atomically(directory / "figures" / f"{name}.svg") as temporary_path:
            temporary_path.write_bytes(svg)
    differences = benchmark.differences
    is_overall_f1 = (differences["stratum"] == OVERALL_STRATUM) & (differences["metric"] == "f1")
    context = _BenchmarkContext(
        benchmark=benchmark,
        overall_scores=overall_scores.sort_values("f1", ascending=False),
        stratum_levels=stratum_scores.drop_duplicates(["stratum", "level"]),
        f1_differences=differences[is_overall_f1],
        charts=charts,
        stratum_charts=stratum_charts,
        regions=[_draw_region(preview) for preview in benchmark.previews],
        metric_titles=_METRIC_TITLES,
        colors=_PREVIEW_COLORS,
    )
    render_template("benchmark_report.html", directory / "report.html", context)


def write_estimate_report(estimate: Estimate, directory: Path) -> None:
    """Write report.html for a comparison without ground truth to `directory`."""
    overlays_by_field = {
        field_id: [
            draw_overlay(method, nuclear, labels_by_method[method], get_full_window(nuclear.shape))
            for method in estimate.summary["method"]
        ]
        for field_id, (nuclear, labels_by_method) in estimate.previews.items()
    }
    context = _EstimateContext(estimate, overlays_by_field)
    render_template("estimate_report.html", directory / "report.html", context)


def _draw_region(preview: RegionPreview) -> _RegionView:
    window = get_full_window(preview.truth.shape)
    # If `preview.nuclear` is None, the ground-truth mask is the background, at half brightness.
    background = (preview.truth > 0).astype(np.uint8) if preview.nuclear is None else preview.nuclear
    true_overlay = draw_overlay("", background, preview.truth, window)
    gray = true_overlay.pixels // 2 if preview.nuclear is None else true_overlay.pixels
    true_outlines = true_overlay.outlines > 0
    methods = []
    for name, (labels, score) in preview.predictions.items():
        predicted_outlines = draw_overlay("", background, labels, window).outlines > 0
        rgb = np.dstack([gray] * 3)
        rgb[true_outlines] = _PREVIEW_COLORS["true_outline"]
        rgb[predicted_outlines] = _PREVIEW_COLORS["predicted_outline"]
        methods.append(
            _MethodView(
                name=name,
                counts=score.counts[_PREVIEW_IOU_THRESHOLD],
                overlay=rgb,
                true_match_map=_draw_match_map(preview.truth, score.matched_true_ids, true_outlines),
                predicted_match_map=_draw_match_map(labels, score.matched_predicted_ids, predicted_outlines),
            )
        )
    return _RegionView(preview.region_id, preview.density, methods)


def _draw_match_map(labels: LabelArray, matched_ids: Array, outlines: Array) -> Array:
    """Return an indexed image: 1 on unmatched objects, 2 on matched ones, 0 on background and `outlines`."""
    match_map = (labels > 0).astype(np.uint8) + np.isin(labels, matched_ids)
    return np.asarray(resize_for_display(match_map) * ~outlines)


def _plot_overall_figures(
    benchmark: Benchmark, overall_scores: pd.DataFrame, method_colors: Mapping[str, str]
) -> Iterator[tuple[str, Figure]]:
    """Yield the figures by file stem. They cover only the regions on which every method was scored."""
    region_scores = benchmark.images[benchmark.images["in_means"]]
    threshold_scores = benchmark.scores[benchmark.scores["image"].isin(region_scores["image"])]
    yield "means", _plot_mean_metrics(overall_scores, method_colors)
    yield "f1-by-iou", _plot_f1_curves(threshold_scores, method_colors)
    f1_figure, f1_axes = _create_box_plot(region_scores, "f1", method_colors)
    f1_axes.set(xlabel="F1 of each region, at IoU 0.5", xlim=(-0.01, 1.01))
    yield "f1-by-region", f1_figure
    yield "faults", _plot_error_rates(overall_scores, method_colors)
    timed_methods = overall_scores.dropna(subset="seconds_per_megapixel")["method"]
    if len(timed_methods):
        yield "time", _plot_run_times(region_scores, {name: method_colors[name] for name in timed_methods})


def _plot_mean_metrics(overall_scores: pd.DataFrame, method_colors: Mapping[str, str]) -> Figure:
    figure = Figure((10, 2 * _get_panel_height_inches(len(method_colors))))
    panels = figure.subplots(2, 3, sharey=True).flat
    for axes, (metric, title) in zip(panels, _METRIC_TITLES.items(), strict=True):
        axes.barh(
            range(len(method_colors)),
            overall_scores[metric].to_numpy(),
            xerr=_compute_error_bars(overall_scores, metric),
            color=list(method_colors.values()),
        )
        axes.set(title=title, xlim=(0, 1))
        set_row_labels(axes, method_colors)
    return figure


def _plot_f1_curves(threshold_scores: pd.DataFrame, method_colors: Mapping[str, str]) -> Figure:
    mean_f1 = threshold_scores.groupby(["method", "threshold"])["f1"].mean()
    figure = Figure((5.5, 3.2))
    axes = figure.subplots()
    lines = [
        axes.plot(mean_f1[method], "o-", color=color, markersize=3)[0]
        for method, color in method_colors.items()
    ]
    axes.set(xlabel="IoU threshold", ylabel="Mean F1", xlim=(0, 1), ylim=(0, 1.01))
    figure.legend(lines, list(method_colors), loc="outside right upper", frameon=False)
    return figure


def _plot_error_rates(overall_scores: pd.DataFrame, method_colors: Mapping[str, str]) -> Figure:
    true_counts = (overall_scores["tp"] + overall_scores["fn"]).clip(1)
    figure = Figure((10, _get_panel_height_inches(len(method_colors)) + 0.2))
    panels = figure.subplots(1, len(ERROR_TYPES), sharex=True, sharey=True)
    for axes, error_type in zip(panels, ERROR_TYPES, strict=True):
        error_rates = 100 * overall_scores[error_type] / true_counts
        axes.barh(range(len(method_colors)), error_rates, color=list(method_colors.values()))
        axes.set(title=error_type.capitalize(), xlabel="Per 100 true nuclei")
        set_row_labels(axes, method_colors)
    return figure


def _plot_run_times(region_scores: pd.DataFrame, method_colors: Mapping[str, str]) -> Figure:
    figure, axes = _create_box_plot(region_scores, "seconds_per_megapixel", method_colors)
    axes.set(xscale="log", xlabel="Seconds per megapixel")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter("")
    seconds_per_megapixel = region_scores["seconds_per_megapixel"]
    axes.set_xlim(
        10 ** np.floor(np.log10(seconds_per_megapixel.min())),
        10 ** np.ceil(np.log10(seconds_per_megapixel.max() * 1.01)),
    )
    return figure


def _plot_stratum(stratum: str, scores: pd.DataFrame, method_colors: Mapping[str, str]) -> Figure:
    levels = scores.drop_duplicates("level")
    figure = Figure((min(3 + len(levels) * max(1.1, 0.2 * len(method_colors)), 14), 3))
    axes = figure.subplots()
    legend_handles = []
    for method_index, (method, color) in enumerate(method_colors.items()):
        method_scores = scores[scores["method"] == method]
        positions, width = compute_bar_layout(len(levels), method_index, len(method_colors))
        bars = axes.bar(
            positions,
            method_scores["f1"].to_numpy(),
            width,
            yerr=_compute_error_bars(method_scores, "f1"),
            color=color,
            error_kw={"lw": 0.8},
        )
        legend_handles.append(bars[0])
    axes.set_xticks(range(len(levels)), [f"{row.level}\nn = {row.n_images}" for row in levels.itertuples()])
    x_label = f"{stratum}, in nuclei per 100,000 px" if stratum in DENSITY_BIN_COUNTS else stratum
    axes.set(xlabel=x_label, ylabel="Mean F1", ylim=(0, 1))
    figure.legend(legend_handles, list(method_colors), loc="outside right upper", frameon=False)
    return figure


def _create_box_plot(
    region_scores: pd.DataFrame, column: str, method_colors: Mapping[str, str]
) -> tuple[Figure, Axes]:
    figure = Figure((5, _get_panel_height_inches(len(method_colors))))
    axes = figure.subplots()
    for row_index, (method, color) in enumerate(method_colors.items()):
        axes.boxplot(
            region_scores.loc[region_scores["method"] == method, column].to_numpy(),
            positions=[row_index],
            widths=0.6,
            orientation="horizontal",
            patch_artist=True,
            boxprops={"facecolor": (color, 0.4)},
            medianprops={"color": "black"},
            flierprops={"markersize": 3},
        )
    set_row_labels(axes, method_colors)
    return figure, axes


def _compute_error_bars(scores: pd.DataFrame, metric: str) -> Array:
    """Return the distances from `metric` to both bounds of its confidence interval, with shape (2, n)."""
    ci_bounds = scores[[f"{metric}_low", f"{metric}_high"]].to_numpy().T
    return np.asarray(abs(ci_bounds - scores[metric].to_numpy()))


def _get_panel_height_inches(method_count: int) -> float:
    return 0.9 + 0.26 * method_count
