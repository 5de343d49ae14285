"""Read a finished run: `open_run` and `export`. Neither locks the run or writes to it."""

from pathlib import Path

from nuclens.api.inputs import open_pipeline, to_path
from nuclens.api.options import (
    ExecutionOptions,
    PathLike,
    Paths,
    document_options,
)
from nuclens.core.array_types import ProgressCallback
from nuclens.core.errors import UsageError
from nuclens.runs.run import Run


def open_run(path: PathLike) -> Run:
    """Open the results in a run directory, which may be read-only or in use by another command.

    Parameters
    ----------
    path
        The run directory, or its run.json.

    Returns
    -------
    Run
        The run, whose tables are read lazily.

    Raises
    ------
    UsageError
        If `path` is not a run, is unfinished, or has a newer format version.
    """
    with open_pipeline(path) as pipeline:
        return pipeline.run


@document_options(ExecutionOptions)
def export(
    run: Run | PathLike,
    to: str,
    output: PathLike,
    *,
    images: Paths | None = None,
    workers: int | None = None,
    on_progress: ProgressCallback | None = None,
) -> list[Path]:
    """Write a run's nuclei for another tool.

    Parameters
    ----------
    run
        A run, or its directory.
    to
        "geojson" for QuPath, "rois" for ImageJ, "h5ad" for AnnData, or "ome-zarr".
    output
        The output directory, which may contain other exports of the same run.
    images
        Paths to search for the run's images, if they were moved. Only "ome-zarr" reads them.

    Returns
    -------
    list of pathlib.Path
        The files that were written.

    Raises
    ------
    UsageError
        If `to` is unknown, or a file that is not an export of this run would be replaced.
    InputError
        If an image or its labels cannot be read. The other images are still exported.
    """
    from nuclens.pipeline.run_export import EXPORTERS, export_run  # Slow to import.

    if to not in EXPORTERS:
        raise UsageError(f"--to must be one of {', '.join(EXPORTERS)}; got {to}.")
    with open_pipeline(run, images, workers, on_progress) as pipeline:
        return export_run(pipeline, to, to_path(output))
