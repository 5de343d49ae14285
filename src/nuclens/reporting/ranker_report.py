"""The validation report of a fitted ranker."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from nuclens.quality.ranker import Ranker
from nuclens.quality.validation import BASELINE_MODEL_NAME, FITTED_MODEL_NAME, RankerValidation
from nuclens.reporting.figures import BLUE, GRAY, ORANGE, render_svgs, set_row_labels
from nuclens.reporting.html_output import render_template

_FIGURE_SIZE_INCHES = (4.2, 3.6)
_MODEL_LABELS = {FITTED_MODEL_NAME: "fitted, held out", BASELINE_MODEL_NAME: "the run's ranker"}
_MODEL_COLORS = {FITTED_MODEL_NAME: BLUE, BASELINE_MODEL_NAME: ORANGE}
_MAX_SUBJECT_CURVES = 100


@dataclass(frozen=True)
class _RankerContext:
    """The variables of ranker_report.html. `charts` holds SVG documents by name."""

    ranker: Ranker
    validation: RankerValidation
    charts: dict[str, bytes]


def write_ranker_report(ranker: Ranker, validation: RankerValidation, path: Path) -> None:
    """Write an HTML report on the cross-validation of `ranker` to `path`."""
    context = _RankerContext(ranker, validation, render_svgs(_plot_figures(validation)))
    render_template("ranker_report.html", path, context)


def _plot_figures(validation: RankerValidation) -> Iterator[tuple[str, Figure]]:
    yield "roc", _plot_roc_curves(validation)
    yield "calibration", _plot_calibration(validation)
    for chart_name, roc_table, x_label in [
        ("learning_curve", validation.learning_curve.dropna(), "Grades in the training set"),
        ("reviewer_subsets", validation.reviewer_subsets.dropna(), "Reviewers in the training set"),
    ]:
        if len(roc_table):
            yield chart_name, _plot_roc_areas(roc_table, x_label, validation.roc_area)
    yield "feature_importance", _plot_feature_importance(validation.feature_importance)


def _plot_roc_curves(validation: RankerValidation) -> Figure:
    figure, axes = _create_unit_square_plot("False positive rate", "True positive rate")
    for curve in islice(validation.subject_roc_curves.values(), _MAX_SUBJECT_CURVES):
        axes.plot(*curve, color=GRAY, linewidth=0.6, alpha=0.6)
    for model, curve in validation.mean_roc_curves.items():
        line_width = 4 if model == FITTED_MODEL_NAME else 1.5  # The two curves may coincide.
        axes.plot(*curve, label=_MODEL_LABELS[model], color=_MODEL_COLORS[model], linewidth=line_width)
    if validation.mean_roc_curves:
        axes.legend(frameon=False, loc="lower right")
    return figure


def _plot_calibration(validation: RankerValidation) -> Figure:
    figure, axes = _create_unit_square_plot("Predicted quality", "Fraction graded good")
    for model, bins in validation.calibration.items():
        marker_areas = 4 + 300 * bins["nuclei"] / bins["nuclei"].sum()
        axes.plot(bins["quality"], bins["good"], label=_MODEL_LABELS[model], color=_MODEL_COLORS[model])
        axes.scatter(bins["quality"], bins["good"], marker_areas, _MODEL_COLORS[model])
    axes.legend(frameon=False, loc="upper left")
    return figure


def _plot_roc_areas(roc_table: pd.DataFrame, x_label: str, reference_roc_area: float) -> Figure:
    """Draw a box plot of `roc_area` for each training set size, which is the first column of `roc_table`."""
    roc_areas_by_size = {
        str(train_size): roc_areas
        for train_size, roc_areas in roc_table.groupby(roc_table.columns[0])["roc_area"]
    }
    figure = Figure(_FIGURE_SIZE_INCHES)
    axes = figure.subplots()
    axes.axhline(reference_roc_area, linestyle=":", color=GRAY)
    axes.boxplot(
        list(roc_areas_by_size.values()),
        tick_labels=list(roc_areas_by_size),
        medianprops={"color": BLUE, "linewidth": 2},
        flierprops={"markersize": 3},
    )
    axes.set(xlabel=x_label, ylabel="ROC area")
    return figure


def _plot_feature_importance(importance: pd.Series[float]) -> Figure:
    figure = Figure((5, 0.6 + 0.17 * len(importance)))
    axes = figure.subplots()
    axes.barh(range(len(importance)), importance.to_numpy(), color=BLUE)
    axes.set(xlabel="Feature importance")
    set_row_labels(axes, importance.index)
    return figure


def _create_unit_square_plot(x_label: str, y_label: str) -> tuple[Figure, Axes]:
    """Create axes from 0 to 1, with the diagonal as a reference line."""
    figure = Figure(_FIGURE_SIZE_INCHES)
    axes = figure.subplots()
    axes.plot([0, 1], [0, 1], ":", color=GRAY)
    axes.set(xlabel=x_label, ylabel=y_label, xlim=(-0.01, 1.01), ylim=(-0.01, 1.01))
    return figure, axes
