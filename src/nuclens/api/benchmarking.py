"""The public function `nuclens.benchmark`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Unpack, get_args

from nuclens.api.inputs import list_image_sources, to_path
from nuclens.api.options import ExecutionOptions, InputOptions, PathLike, Paths, document_options
from nuclens.api.settings import resolve_settings
from nuclens.benchmarking.estimation import Estimate
from nuclens.benchmarking.results import Benchmark, check_benchmark_directory, replace_benchmark
from nuclens.benchmarking.workflow import run_benchmark
from nuclens.core.arguments import to_boolean
from nuclens.core.array_types import ProgressCallback
from nuclens.core.errors import UsageError
from nuclens.core.parallel import resolve_worker_count
from nuclens.evaluation.protocols import ScoringProtocol


@document_options(InputOptions, ExecutionOptions)
def benchmark(
    truth: PathLike | None = None,
    output: PathLike | None = None,
    *,
    predictions: Mapping[str, PathLike] | None = None,
    images: Paths | None = None,
    methods: Sequence[str] = (),
    protocol: ScoringProtocol = "standard",
    tune: bool = False,
    samples: PathLike | None = None,
    by: Sequence[str] = (),
    diameter_px: float | None = None,
    workers: int | None = None,
    on_progress: ProgressCallback | None = None,
    **read_options: Unpack[InputOptions],
) -> Benchmark | Estimate:
    """Compare segmentation methods on annotated regions, and recommend one.

    Without ``truth``, the methods are ranked by the estimated number and fraction of their good outlines.

    Parameters
    ----------
    truth : path-like, optional
        A ground-truth mask, a directory of masks that are named after their images, or a directory in the
        layout of the benchmark paper (``Fields/NAME/ground_truth``).
    output : path-like, optional
        The directory for the tables, figures and report. By default, no file is written.
    predictions : mapping of str to path-like, optional
        The masks of other tools: the directory for each method name.
    images : path-like or iterable of path-like, optional
        The image files or directories. They are required to run ``methods``, and the report shows them
        beneath the outlines.
    methods : str or sequence of str, optional
        The methods to run, in the syntax of :func:`nuclens.segment`. If ``images`` is specified, the default
        is the network and all classical methods.
    protocol : {"standard", "gapped"}, default "standard"
        The scoring protocol. ``"gapped"`` is the protocol of the benchmark paper.
    tune : bool, default False
        Whether to also score each classical method with parameters from a cross-validated grid search.
    samples : path-like, optional
        A sample sheet. Its ``patient`` column determines which regions are statistically independent.
    by : str or sequence of str, optional
        The columns of the sample sheet by which to stratify the scores. The default is every column that
        divides the regions into 2 to 12 groups.
    diameter_px : float, optional
        The typical nucleus diameter in pixels. By default, it is estimated for each image.

    Returns
    -------
    Benchmark or Estimate
        A :class:`nuclens.Benchmark` if ``truth`` is specified, and otherwise a :class:`nuclens.Estimate`.
        A mask or image that cannot be evaluated is listed in its ``failures``, and raises no error.

    Raises
    ------
    UsageError
        If an argument is invalid, two methods have the same name, there is no method to score, or writing
        to ``output`` would overwrite files that no benchmark created.
    InputError
        If there is no region or image on which every method could be evaluated or, without ``truth``, no
        method detects a nucleus.
    TypeError
        If ``read_options`` contains an unknown keyword.
    """
    if protocol not in get_args(ScoringProtocol):
        raise UsageError(f"--protocol {protocol} is not valid. Pass standard or gapped.")
    tune = to_boolean("--tune", tune)
    settings = resolve_settings(read_options, diameter_px=diameter_px, samples=samples)
    worker_count = resolve_worker_count(workers)
    output_directory = to_path(output) if output else None
    if output_directory:
        check_benchmark_directory(output_directory)
    image_sources = list_image_sources(images, settings) if images else []
    if truth is None and (not image_sources or tune or samples or by or protocol != "standard"):
        raise UsageError("Without --truth, pass --images, and omit --tune, --samples, --by and --protocol.")
    result = run_benchmark(
        truth_path=None if truth is None else to_path(truth),
        prediction_paths={name: to_path(path) for name, path in (predictions or {}).items()},
        image_sources=image_sources,
        method_specs=[methods] if isinstance(methods, str) else methods,
        protocol=protocol,
        tune=tune,
        sheet_path=settings.samples,
        stratify_by=[by] if isinstance(by, str) else by,
        diameter_px=settings.diameter_px,
        worker_count=worker_count,
        on_progress=on_progress,
    )
    if output_directory:
        _write_benchmark_outputs(result, output_directory)
    return result


def _write_benchmark_outputs(result: Benchmark | Estimate, output_directory: Path) -> None:
    # The import is deferred because it loads Matplotlib, which is slow.
    from nuclens.reporting.benchmark_report import write_benchmark_report, write_estimate_report

    with replace_benchmark(output_directory) as staging_directory:
        result.save_tables(staging_directory)
        if isinstance(result, Estimate):
            write_estimate_report(result, staging_directory)
        else:
            write_benchmark_report(result, staging_directory)
