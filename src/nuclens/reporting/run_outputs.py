"""Write a run's manifest, CSV files and report. This is the last step of each command that modifies a run."""

from contextlib import ExitStack
from pathlib import Path

from nuclens.io.tables import open_csv_writer, write_csv
from nuclens.pipeline.run_pipeline import RunPipeline
from nuclens.pipeline.run_summary import RunSummary, summarize_run
from nuclens.reporting.run_report import write_run_report
from nuclens.runs.run import Run


def write_run_outputs(pipeline: RunPipeline) -> RunSummary:
    """Save the manifest, the CSV files and the report of a locked run, and return its aggregates.

    The existing files are replaced only after all new files have been written.
    """
    summary = summarize_run(pipeline.run)
    pipeline = pipeline.with_run(summary.run)
    assert pipeline.editor is not None
    with pipeline.editor.write_outputs(pipeline.run.manifest) as staging_directory:
        _write_nuclei_and_spots(pipeline.run, staging_directory)
        for table_name, table in summary.list_tables().items():
            write_csv(staging_directory / f"{table_name}.csv", list(table.columns), [table])
        write_run_report(pipeline, summary, staging_directory / "report.html")
    return summary


def _write_nuclei_and_spots(run: Run, directory: Path) -> None:
    with ExitStack() as exit_stack:
        write_nuclei = exit_stack.enter_context(open_csv_writer(directory / "nuclei.csv", run.columns))
        write_spots = None
        if run.manifest.probes:
            write_spots = exit_stack.enter_context(open_csv_writer(directory / "spots.csv", run.spot_columns))
        for nucleus_table, chunks in run.read_batches():
            write_nuclei(nucleus_table)
            if write_spots:
                write_spots(run.join_spots(chunks))
