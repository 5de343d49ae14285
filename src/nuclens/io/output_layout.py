"""Output file names, and a check that prevents overwriting files that nuclens did not write."""

from collections.abc import Sequence
from pathlib import Path

from nuclens.core.errors import UsageError

RUN_FILE = "run.json"
EXPORT_FILE = "export.json"
CHECKSUMS_FILE = ".checksums.json"
ARCHIVE_DIRECTORY = "earlier"
RUN_OUTPUT_FILES = (
    "nuclei.csv",
    "counts.csv",
    "quality.csv",
    "selected.csv",
    "spots.csv",
    "signals.csv",
    "calibration.csv",
    "ratios.csv",
    "comparisons.csv",
    "report.html",
)
RUN_ENTRY_NAMES = ("labels", "stages", ARCHIVE_DIRECTORY, *RUN_OUTPUT_FILES)


def check_output_directory(directory: Path, manifest_name: str, output_names: Sequence[str]) -> None:
    """Verify that writing `output_names` to `directory` would overwrite only outputs of nuclens.

    Raises
    ------
    UsageError
        If `directory` is a file, or contains one of `output_names` but no file called `manifest_name`.
    """
    if directory.is_file():
        raise UsageError(f"{directory} is a file. Pass a directory to -o.")
    existing_names = [name for name in output_names if (directory / name).exists()]
    if existing_names and not (directory / manifest_name).exists():
        raise UsageError(
            f"{directory} already contains '{existing_names[0]}' but no {manifest_name}. "
            "Pass a new directory to -o."
        )
