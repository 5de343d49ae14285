"""The outputs of `nuclens agree`: tables, metadata and a report."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from nuclens.core.sequences import select_spaced_indices
from nuclens.gene_position.radial_position import RADIAL_MEASURES, SHELL_COUNT, assign_shells
from nuclens.io.atomic_writes import write_json
from nuclens.io.output_layout import check_output_directory
from nuclens.io.outputs import OutputDirectory
from nuclens.io.tables import write_csv
from nuclens.pipeline.run_agreement import Agreement
from nuclens.reporting.figures import BLUE, render_svgs
from nuclens.reporting.html_output import render_template

_MAX_SCATTER_POINTS = 4000
_METADATA_FILE = "agreement.json"
_TABLE_NAMES = ("summary", "positions", "verdicts")


@dataclass(frozen=True)
class _AgreementContext:
    """The variables of agreement_report.html. `charts` holds an SVG document for each type of point."""

    agreement: Agreement
    charts: dict[str, bytes]


def check_agreement_directory(directory: Path) -> None:
    """Raise `UsageError` if writing the report and tables to `directory` would overwrite unrelated files."""
    check_output_directory(
        directory, _METADATA_FILE, ["report.html", *(f"{name}.csv" for name in _TABLE_NAMES)]
    )


def write_agreement_outputs(agreement: Agreement, directory: Path) -> None:
    """Write the tables, the report and agreement.json to `directory`."""
    with OutputDirectory(directory, _METADATA_FILE).replace_files() as staging_directory:
        write_json(staging_directory / _METADATA_FILE, agreement.metadata.model_dump())
        for table_name in _TABLE_NAMES:
            table = getattr(agreement, table_name)
            write_csv(staging_directory / f"{table_name}.csv", list(table.columns), [table])
        context = _AgreementContext(agreement, render_svgs(_plot_positions(agreement.positions)))
        render_template("agreement_report.html", staging_directory / "report.html", context)


def _plot_positions(positions: pd.DataFrame) -> Iterator[tuple[str, Figure]]:
    """Yield a figure for each type of point, with a scatter plot and the errors by shell for each measure."""
    for point_type, point_positions in positions.groupby("points"):
        shells = assign_shells(point_positions["cedt_a"].to_numpy())
        scatter_indices = select_spaced_indices(len(point_positions), _MAX_SCATTER_POINTS)
        figure = Figure((13, 3.3))
        panels = figure.subplots(1, 2 * len(RADIAL_MEASURES))
        for measure, scatter_axes, error_axes in zip(RADIAL_MEASURES, panels[::2], panels[1::2], strict=True):
            positions_a = point_positions[f"{measure}_a"].to_numpy()
            positions_b = point_positions[f"{measure}_b"].to_numpy()
            scatter_axes.plot(
                positions_a[scatter_indices],
                positions_b[scatter_indices],
                ".",
                color=BLUE,
                markersize=3,
                alpha=0.4,
                rasterized=True,
            )
            scatter_axes.set(xlabel=f"{measure} in A", ylabel=f"{measure} in B", xlim=(0, 1), ylim=(0, 1))
            absolute_errors = abs(positions_b - positions_a)
            error_axes.boxplot(
                [absolute_errors[shells == shell] for shell in range(1, SHELL_COUNT + 1)],
                showfliers=False,
                medianprops={"color": BLUE, "linewidth": 2},
            )
            error_axes.set(xlabel="Shell in A, from the centre", ylabel=f"Absolute error of {measure}")
        yield str(point_type), figure
