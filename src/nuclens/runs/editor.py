"""Modify a run directory while holding its lock."""

import logging
import shutil
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from nuclens.core.errors import UsageError
from nuclens.io.atomic_writes import write_json
from nuclens.io.files import normalize_name
from nuclens.io.hashing import compute_partial_hash
from nuclens.io.locking import acquire_lock, is_writable
from nuclens.io.output_layout import ARCHIVE_DIRECTORY, RUN_FILE, RUN_OUTPUT_FILES
from nuclens.io.outputs import OutputDirectory
from nuclens.runs.directory import LABELS_SUFFIX, RunDirectory
from nuclens.runs.dropped_options import list_dropped_options
from nuclens.runs.manifest import RunManifest, Stage
from nuclens.runs.manifest_store import read_manifest

logger = logging.getLogger(__name__)


class RunEditor:
    """The only writer of a run's manifest and output files. `edit_run` creates one.

    Attributes
    ----------
    manifest
        The manifest that is on disk, or None in a new directory.
    is_writable
        False for a read-only directory, which is not locked because no command can change it.
    """

    def __init__(self, directory: RunDirectory, *, is_writable: bool) -> None:
        self.directory = directory
        self.is_writable = is_writable
        self.manifest = read_manifest(directory) if directory.manifest.exists() else None
        self._outputs = OutputDirectory(directory.path, RUN_FILE)

    def update_manifest(self, manifest: RunManifest) -> None:
        """Replace run.json with `manifest`, without modifying the output files."""
        with self.write_outputs(manifest, obsolete_names=()):
            pass

    @contextmanager
    def write_outputs(
        self, manifest: RunManifest, obsolete_names: Collection[str] = RUN_OUTPUT_FILES
    ) -> Iterator[Path]:
        """Yield a staging directory, whose files and `manifest` replace the run's if the block succeeds.

        If `manifest` changes the settings or drops an option, the previous run.json is kept for `--config`.
        """
        previous_manifest = self.manifest or manifest
        dropped_options = list_dropped_options(previous_manifest, manifest)
        with self._outputs.replace_files(obsolete_names) as staging_directory:
            yield staging_directory
            write_json(staging_directory / RUN_FILE, manifest.model_dump())
            if dropped_options or previous_manifest.settings != manifest.settings:
                archived_path = self._outputs.archive_file(RUN_FILE, copy=True)
        self.manifest = manifest
        self._delete_superseded_results(previous_manifest, manifest)
        if dropped_options:
            logger.warning(
                "This command drops %s. The previous settings are in %s.",
                *(", ".join(dropped_options), archived_path),
            )

    def archive_stale_labels(self, current_ids: Collection[str]) -> None:
        """Move label images whose id is not in `current_ids` to `earlier/`.

        If any label image is moved, the run's output files are archived too.
        """
        current_names = set(map(normalize_name, current_ids))
        labels_directory = self.directory.labels_directory
        archived_count = 0
        for path in list(labels_directory.rglob(f"*{LABELS_SUFFIX}")):
            image_id = path.relative_to(labels_directory).as_posix().removesuffix(LABELS_SUFFIX)
            if normalize_name(image_id) not in current_names:
                self._archive_labels(path, image_id)
                archived_count += 1
        if not archived_count:
            return
        for name in RUN_OUTPUT_FILES:
            if (self.directory.path / name).exists():
                self._outputs.archive_file(name)
        logger.warning(
            "%d label images of other inputs or settings, and their tables, are now in %s.",
            *(archived_count, self.directory.path / ARCHIVE_DIRECTORY),
        )

    def _archive_labels(self, path: Path, image_id: str) -> None:
        """Move the label image at `path` to `earlier/`.

        The file name that `load_label_entry` can restore is used, unless that file already exists.
        """
        archive_path = self.directory.get_archived_labels_path(
            image_id, compute_partial_hash(path, include_mtime=False)
        )
        if archive_path.exists():
            self._outputs.archive_file(path.relative_to(self.directory.path).as_posix())
        else:
            archive_path.parent.mkdir(parents=True, exist_ok=True)
            path.replace(archive_path)

    def _delete_superseded_results(self, previous: RunManifest, current: RunManifest) -> None:
        """Delete the result files whose cache keys are in `previous` but not in `current`.

        The results of an image that was removed from the run are kept, for reuse if it is added again.
        """
        current_keys = {image.id: image.stage_keys for image in current.inputs}
        for image in previous.inputs:
            for stage, key in image.stage_keys.items() - current_keys.get(image.id, image.stage_keys).items():
                if stage is not Stage.SEGMENT:
                    # On Windows a reader may hold the file open. The file is then not deleted.
                    with suppress(OSError):
                        self.directory.get_result_path(stage, image.id, key).unlink()


@contextmanager
def edit_run(directory: RunDirectory) -> Iterator[RunEditor]:
    """Lock `directory`, creating it if necessary, and yield its editor.

    Raises
    ------
    UsageError
        If another command holds the lock, or the manifest is invalid.
    """
    is_new = not directory.path.exists()
    directory.path.mkdir(parents=True, exist_ok=True)
    if not is_writable(directory.path):
        yield RunEditor(directory, is_writable=False)
        return
    with ExitStack() as resources:
        try:
            resources.enter_context(acquire_lock(directory.lock))
        except TimeoutError as error:
            raise UsageError(
                f"{directory.path} is in use by another nuclens command. Wait for it, or stop it."
            ) from error
        try:
            yield RunEditor(directory, is_writable=True)
        finally:
            resources.close()
            if is_new and set(directory.path.iterdir()) <= {directory.lock}:  # The command wrote nothing.
                shutil.rmtree(directory.path, ignore_errors=True)
