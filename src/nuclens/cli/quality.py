"""The commands that grade and rank nuclei."""

import math
import webbrowser
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import Parameter

import nuclens
from nuclens.api.options import SelectingOptions
from nuclens.cli.app import StringList, register_command
from nuclens.cli.terminal import TEXT_FORMAT, print_line, print_table, show_progress
from nuclens.core.errors import UsageError


@register_command("where", "images")
def review(
    run: Path,
    /,
    *,
    reviewer: str | None = None,
    order: Literal["informative", "ranked", "random"] = "informative",
    port: int = 0,
    browser: Annotated[bool, Parameter(negative="--no-browser")] = True,
    **options: Any,
) -> int:
    """Grade nuclei as good, maybe or reject in a browser.

    Parameters
    ----------
    run
        The run directory. The grades are saved in it.
    reviewer
        The reviewer name under which grades are saved. If omitted, the review page prompts for it.
    order
        The review order: informative (the default) alternates between subjects and prioritizes nuclei with
        uncertain scores; ranked sorts by descending quality; random gives an unbiased sample.
    port
        The TCP port of the review server. By default, the operating system assigns an unused port.
    browser
        Open the review page in a browser (the default). With --no-browser, only its URL is printed.
    """
    server = nuclens.review(run, reviewer=reviewer, order=order, port=port, **options)
    with server, suppress(KeyboardInterrupt):
        print_line(f"Grade the nuclei at {server.url}")
        print_line("Each grade is saved at once. Press Ctrl-C to stop.")
        if browser:
            webbrowser.open(server.url)
        server.wait()
    print_line("`nuclens rank` applies the grades, and `nuclens rank --fit` fits a ranker to them.")
    return 0


@register_command(SelectingOptions, "images", "workers")
def rank(
    run: Path,
    /,
    *,
    ranker: Path | None = None,
    wanted: int | None = None,
    fit: Annotated[bool, Parameter(group="Fitting")] = False,
    output: Annotated[Path | None, Parameter(name=["--output", "-o"], group="Fitting")] = None,
    truth: Annotated[Path | None, Parameter(group="Fitting")] = None,
    features: Annotated[StringList, Parameter(group="Fitting")] = (),
    target: Annotated[Literal["good", "mean"] | None, Parameter(group="Fitting")] = None,
    **options: Any,
) -> int:
    """Score a run's nuclei and select the good ones, or fit a ranker to its grades.

    Parameters
    ----------
    run
        The run directory.
    ranker
        A ranker file from --fit, or "default" for the built-in ranker. If omitted, the run's ranker is used.
    wanted
        The target number of good nuclei per sample. By default, the value stored in the run (initially 100).
    fit
        Fit a ranker, and write it with a report.
    output
        The output path of the fitted ranker, such as ranker.json.
    truth
        A directory of ground-truth masks, from which grades are derived instead of using the reviewers'.
    features
        The feature groups: network, shape, texture, surroundings, layout or fish. By default, all except
        layout and fish.
    target
        The fit target: good (the default) is the fraction of good grades; mean also counts maybe as 0.5.
    """
    if not fit:
        if any([output, truth, features, target]):
            raise UsageError("-o, --truth, --features and --target belong to --fit. Add --fit, or omit them.")
        with show_progress() as on_progress:
            ranking = nuclens.rank(run, ranker=ranker, wanted=wanted, on_progress=on_progress, **options)
        _print_ranking(ranking)
        return 0
    if output is None:
        raise UsageError("--fit needs -o FILE, the path of the fitted ranker.")
    if ranker or wanted or options.keys() & SelectingOptions.__annotations__.keys():
        raise UsageError(
            "--fit does not accept --ranker, --wanted or selection options. "
            "Fit first, then run `nuclens rank --ranker FILE` with them."
        )
    with show_progress() as on_progress:
        ranker_fit = nuclens.fit_ranker(
            run,
            output,
            truth=truth,
            features=features,
            target=target or "good",
            on_progress=on_progress,
            **options,
        )
    _print_ranker_fit(ranker_fit, output)
    return 0


def _print_ranking(ranking: nuclens.Ranking) -> None:
    column_formats = {
        "sample": TEXT_FORMAT,
        "nuclei": "{:,}",
        "quality_score": "{:.2f}",
        "expected_good": "{:,.0f}",
        "more_images": "{:.0f}",
        "selected": "{:,.0f}",
        "differs_in": TEXT_FORMAT,
    }
    print_table(ranking.samples, column_formats)
    print_line(
        f"Selected: {ranking.selection}. more_images would bring a sample to {ranking.wanted:,} good nuclei."
    )
    print_line(f"See {ranking.run.folder.report}, and quality.csv and selected.csv beside it.")


def _print_ranker_fit(ranker_fit: nuclens.RankerFit, ranker_path: Path) -> None:
    validation = ranker_fit.validation
    print_line(f"{ranker_fit.ranker.description}.")
    roc_areas = f"{validation.roc_area:.3f} (before: {validation.roc_area_before:.3f})"
    if math.isnan(validation.roc_area):
        roc_areas = "unknown, because no fold has both good and other grades"
    print_line(f"ROC area, leaving out {validation.holdout_unit}: {roc_areas}")
    print_line(
        f"Calibration error: {validation.calibration_error:.3f} "
        f"(before: {validation.calibration_error_before:.3f})"
    )
    print_line(str(validation.squared_errors))
    advice = (
        f" To use it, pass `nuclens rank` or `segment` the option --ranker {ranker_path}"
        if validation.gained
        else ""
    )
    print_line(validation.conclusion + advice)
    print_line(f"See {ranker_fit.report}")
