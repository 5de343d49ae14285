"""Grade, score and select nuclei: `review`, `rank` and `fit_ranker`.

scikit-learn, Matplotlib and FastAPI are slow to import, so their imports are deferred to function bodies.
"""

from __future__ import annotations  # `inspect.signature` must not evaluate TYPE_CHECKING imports.

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, get_args

from nuclens.api.inputs import open_pipeline, to_path
from nuclens.api.options import (
    ExecutionOptions,
    LocatingOptions,
    PathLike,
    Paths,
    SelectingOptions,
    document_options,
)
from nuclens.core.arguments import to_integer
from nuclens.core.array_types import ProgressCallback
from nuclens.core.errors import UsageError
from nuclens.io.atomic_writes import write_json
from nuclens.io.outputs import OutputDirectory
from nuclens.pipeline.ranker_files import read_ranker
from nuclens.pipeline.selection import Ranking, parse_filter
from nuclens.quality.features import DEFAULT_FEATURE_GROUPS, FEATURE_GROUPS
from nuclens.quality.grades import FitTarget
from nuclens.quality.grading_order import Order
from nuclens.quality.ranker import Ranker
from nuclens.quality.selection import Selection
from nuclens.reporting.run_outputs import write_run_outputs
from nuclens.runs.manifest import Stage
from nuclens.runs.run import Run

if TYPE_CHECKING:
    from nuclens.quality.validation import RankerValidation
    from nuclens.review_server.server import ReviewServer

_DEFAULT_RANKER_NAME = "default"


@dataclass(frozen=True)
class RankerFit:
    """A fitted ranker.

    Attributes
    ----------
    validation
        The cross-validated `roc_area` and `calibration_error`, and `gained`, which is true if the new ranker
        outperforms the run's ranker. `squared_errors` holds the figures that decide it.
    report
        The path of the HTML report.
    """

    ranker: Ranker
    validation: RankerValidation
    report: Path


@document_options(SelectingOptions, LocatingOptions)
def review(
    run: Run | PathLike,
    *,
    reviewer: str | None = None,
    order: Order = "informative",
    where: str | None = None,
    images: Paths | None = None,
    port: int = 0,
) -> ReviewServer:
    """Start a local HTTP server with a page for grading a run's nuclei.

    Parameters
    ----------
    run
        A run, or its directory.
    reviewer
        The name under which grades are saved. If None, the review page prompts for it.
    order
        "informative" alternates between subjects and prioritizes nuclei with uncertain scores, "ranked" sorts
        by descending quality, and "random" gives an unbiased sample.
    port
        The TCP port of the server. If 0 (the default), the operating system assigns an unused port.

    Returns
    -------
    ReviewServer
        The running server. Open its `url` in a browser.

    Raises
    ------
    UsageError
        If an option is invalid, the port is in use, or no nucleus passes the filter.
    InputError
        If the images are missing or have changed.
    """
    from nuclens.review_server.server import start_review_server

    if order not in get_args(Order):
        raise UsageError(f"--order must be one of {', '.join(get_args(Order))}; got {order}.")
    with open_pipeline(run, images) as pipeline:
        return start_review_server(pipeline.run, pipeline.locator, reviewer, order, where, port)


@document_options(SelectingOptions, LocatingOptions, ExecutionOptions)
def rank(
    run: Run | PathLike,
    *,
    ranker: PathLike | None = None,
    top: int | None = None,
    min_quality: float | None = None,
    weighted: bool = False,
    where: str | None = None,
    wanted: int | None = None,
    images: Paths | None = None,
    workers: int | None = None,
    on_progress: ProgressCallback | None = None,
) -> Ranking:
    """Score a run's nuclei, apply the selection, and update the run's tables and report.

    Nuclei on an image's border are never selected, and reviewers' grades override the ranker.

    Parameters
    ----------
    run
        A run, or its directory.
    ranker
        A file from `fit_ranker`, or "default" for the built-in ranker. If None, the run's ranker is used.
    wanted
        The target number of good nuclei per sample. If None, the value stored in the run (initially 100).

    Returns
    -------
    Ranking
        The selected nuclei, and the yield of each sample.

    Raises
    ------
    UsageError
        If an option is invalid, or another command is changing the run.
    InputError
        If labels were edited, or the ranker needs an image that is missing.
    """
    selection = Selection(top=top, min_quality=min_quality, weighted=weighted, where=where)
    if wanted is not None and (wanted := to_integer("--wanted", wanted)) < 1:
        raise UsageError(f"--wanted must be at least 1; got {wanted}.")
    with open_pipeline(run, images, workers, on_progress, lock=True) as pipeline:
        manifest = pipeline.run.manifest
        parse_filter(pipeline.run, where)  # Called only to validate `where`.
        pipeline = pipeline.with_manifest(
            selection=selection, target_count=wanted or manifest.target_count, comparison=None
        )
        if ranker is not None:
            ranker_path = None if str(ranker) == _DEFAULT_RANKER_NAME else to_path(ranker).resolve()
            pipeline = pipeline.with_manifest(
                ranker=read_ranker(ranker_path), settings=replace(manifest.settings, ranker=ranker_path)
            )
        stale_stages = [] if pipeline.run.manifest.ranker == manifest.ranker else [Stage.QUALITY]
        ranking = write_run_outputs(pipeline.update_tables(stale_stages)).ranking
    assert ranking is not None
    return ranking


@document_options(LocatingOptions, ExecutionOptions)
def fit_ranker(
    run: Run | PathLike,
    output: PathLike,
    *,
    truth: PathLike | None = None,
    features: Sequence[str] = (),
    target: FitTarget = "good",
    images: Paths | None = None,
    workers: int | None = None,
    on_progress: ProgressCallback | None = None,
) -> RankerFit:
    """Fit a ranker to a run's grades, and cross-validate it. The run's quality scores do not change.

    Parameters
    ----------
    run
        A run, or its directory.
    output
        The output path of the ranker, for the `ranker` option of `rank` and `segment`. The report is written
        to the same directory.
    truth
        A directory of ground-truth masks, from which grades are derived instead of using the reviewers'.
    features
        The feature groups: network, shape, texture, surroundings, layout or fish. By default, all except
        layout and fish.
    target
        "good" fits the fraction of good votes, which makes quality a probability. "mean" counts a vote of
        maybe as half.

    Returns
    -------
    RankerFit
        The ranker, its validation and the path of its report.

    Raises
    ------
    UsageError
        If an option is invalid, there are too few grades, or `output` exists and is not a ranker.
    InputError
        If an image or a mask cannot be read.
    """
    from nuclens.pipeline.ranker_fitting import fit_run_ranker
    from nuclens.reporting.ranker_report import write_ranker_report

    feature_groups = _parse_feature_groups(features)
    if target not in get_args(FitTarget):
        raise UsageError(f"--target must be good or mean; got {target}.")
    ranker_path = to_path(output)
    _check_is_ranker_or_missing(ranker_path)
    # The lock lets the features be cached in the run, for later fits and for `rank`.
    with open_pipeline(run, images, workers, on_progress, lock=True) as pipeline:
        ranker, validation = fit_run_ranker(
            pipeline, feature_groups, to_path(truth) if truth else None, target
        )
    report_path = ranker_path.with_name(f"{ranker_path.stem}-report.html")
    with OutputDirectory(ranker_path.parent, stores_checksums=False).replace_files(
        kind=ranker_path.name
    ) as staging_directory:
        write_json(staging_directory / ranker_path.name, ranker.to_dict())
        write_ranker_report(ranker, validation, staging_directory / report_path.name)
    return RankerFit(ranker, validation, report_path)


def _parse_feature_groups(features: Sequence[str]) -> Sequence[str]:
    arguments = [features] if isinstance(features, str) else features
    groups = [name.strip().lower() for argument in arguments for name in argument.split(",")]
    for name in groups:
        if name not in FEATURE_GROUPS:
            raise UsageError(f"--features {name} is not valid. Choose from {', '.join(FEATURE_GROUPS)}.")
    return groups or DEFAULT_FEATURE_GROUPS


def _check_is_ranker_or_missing(path: Path) -> None:
    if not path.exists():
        return
    try:
        read_ranker(path)
    except UsageError as error:
        raise UsageError(
            f"{path} exists, and is not a ranker. Pass a new file to -o, such as ranker.json."
        ) from error
