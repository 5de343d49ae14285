"""The paths within a run directory. docs/run-folder.md describes their content."""

from dataclasses import dataclass
from pathlib import Path

from nuclens.io.output_layout import ARCHIVE_DIRECTORY, RUN_FILE
from nuclens.runs.manifest import Stage

LABELS_SUFFIX = ".ome.tif"


@dataclass(frozen=True)
class RunDirectory:
    """The directory of a run, at `path`."""

    path: Path

    @property
    def manifest(self) -> Path:
        """The path of run.json."""
        return self.path / RUN_FILE

    @property
    def report(self) -> Path:
        """The path of report.html."""
        return self.path / "report.html"

    @property
    def grades(self) -> Path:
        """The path of the database of reviewers' grades."""
        return self.path / "grades.sqlite"

    @property
    def grading_order(self) -> Path:
        """The path of the qualities from which the default order of grading is derived."""
        return self.path / "grading_order.parquet"

    @property
    def corrections(self) -> Path:
        """The path of the database of users' corrections."""
        return self.path / "corrections.sqlite"

    @property
    def regions(self) -> Path:
        """The path of the stored outlines of the regions."""
        return self.path / "stages" / "regions.json"

    @property
    def lock(self) -> Path:
        """The path of the lock file."""
        return self.path / ".lock"

    @property
    def labels_directory(self) -> Path:
        """The directory of the current label images."""
        return self.path / "labels"

    def labels(self, image_id: str) -> Path:
        """Return the path of the label image of `image_id`."""
        return self.labels_directory / (image_id + LABELS_SUFFIX)

    def get_base_labels_path(self, image_id: str) -> Path:
        """Return the path of the copy of the label image of `image_id` that is never corrected or edited."""
        return self.get_stage_path(Stage.SEGMENT, image_id, LABELS_SUFFIX)

    def get_archived_labels_path(self, image_id: str, partial_hash: str) -> Path:
        """Return the path under `earlier/` of the label image whose file has the hash `partial_hash`."""
        return self.path / ARCHIVE_DIRECTORY / f"{image_id}.{partial_hash}{LABELS_SUFFIX}"

    def get_stage_path(self, stage: Stage, image_id: str, suffix: str) -> Path:
        """Return the path of a file of `stage` for one image."""
        return self.path / "stages" / stage / (image_id + suffix)

    def get_result_path(self, stage: Stage, image_id: str, key: str) -> Path:
        """Return the path of the result with the cache `key`, which is empty for format version 1."""
        extension = ".npz.zst" if stage is Stage.OVERVIEW else ".parquet"
        return self.get_stage_path(stage, image_id, f".{key}{extension}" if key else extension)
