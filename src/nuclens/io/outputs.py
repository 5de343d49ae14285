"""Transactional replacement of output files, which preserves every file that a user created or edited.

A hidden file in each output directory stores the checksum of every output. A file is replaced or deleted
only while its checksum matches. Any other conflicting file is moved to `earlier/`.
"""

import json
import logging
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from nuclens.io.atomic_writes import remove_path, write_json
from nuclens.io.files import is_zarr
from nuclens.io.hashing import hash_contents
from nuclens.io.output_layout import ARCHIVE_DIRECTORY, CHECKSUMS_FILE

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class OutputDirectory:
    """A directory to which a command writes its results.

    Attributes
    ----------
    path
        The path of the directory, which need not exist.
    manifest_name
        The file that describes the other outputs. It is replaced last, atomically.
    stores_checksums
        Whether checksums are stored. It is False for a user's directory, such as the working directory.
        Edits cannot be detected without checksums, so every file that would be replaced is archived.
    """

    path: Path
    manifest_name: str | None = None
    stores_checksums: bool = True

    @contextmanager
    def replace_files(self, obsolete_names: Iterable[str] = (), *, kind: str = "outputs") -> Iterator[Path]:
        """Yield an empty staging directory, whose files replace the outputs if the block succeeds.

        If the block or the replacement fails, the existing outputs are unchanged.

        Parameters
        ----------
        obsolete_names
            Outputs to remove unless they are staged again, as POSIX paths relative to `path`. The iterable
            is consumed when the block exits.
        kind
            A part of the staging directory's name, which separates commands that may write concurrently.
        """
        temporary_directory = self.path / f".{kind}.part"
        shutil.rmtree(temporary_directory, ignore_errors=True)  # A killed process skips the cleanup.
        (temporary_directory / "new").mkdir(parents=True)
        try:
            yield temporary_directory / "new"
            self._commit_staged_files(temporary_directory, obsolete_names)
        finally:
            shutil.rmtree(temporary_directory, ignore_errors=True)

    def list_outputs(self) -> list[str]:
        """Return the names of the files that nuclens is known to have written to the directory."""
        return list(self._read_checksums())

    def archive_file(self, name: str, *, copy: bool = False) -> Path:
        """Move or copy a file to `earlier/`, under a name that includes its checksum, and return its path."""
        source_path = self.path / name
        suffix = (
            "".join(source_path.suffixes[-2:]) if source_path.stem.endswith(".ome") else source_path.suffix
        )
        archived_path = (
            self.path
            / ARCHIVE_DIRECTORY
            / f"{name.removesuffix(suffix)}.{hash_contents(source_path)[:8]}{suffix}"
        )
        # An archived file with this name can differ if the user edited it in the archive.
        while archived_path.exists() and hash_contents(archived_path) != hash_contents(source_path):
            archived_path = archived_path.with_name(f"{archived_path.name.removesuffix(suffix)}_{suffix}")
        archived_path.parent.mkdir(parents=True, exist_ok=True)
        if not archived_path.exists():
            (source_path.copy if copy else source_path.move)(archived_path)
        elif not copy:
            remove_path(source_path)
        return archived_path

    def _commit_staged_files(self, temporary_directory: Path, obsolete_names: Iterable[str]) -> None:
        staging_directory = temporary_directory / "new"
        old_checksums = self._read_checksums()
        new_checksums = {
            name: hash_contents(staging_directory / name) for name in list_staged_names(staging_directory)
        }
        affected_names = list(dict.fromkeys([*filter(_is_contained_path, obsolete_names), *new_checksums]))
        archived_names = []
        with ExitStack() as rollback:

            def move_file(source: Path, target: Path) -> None:
                target.parent.mkdir(parents=True, exist_ok=True)
                source.rename(target)
                rollback.callback(target.rename, source)

            for name in sorted(affected_names, key=lambda name: name == self.manifest_name):
                path = self.path / name
                is_manifest = name == self.manifest_name
                if path.exists() and self._needs_archiving(name, old_checksums, new_checksums):
                    archived_path = self.archive_file(name, copy=is_manifest)
                    archived_names.append(name)
                    if not is_manifest:
                        rollback.callback(archived_path.copy, path)
                if is_manifest:
                    (staging_directory / name).replace(path)
                    continue
                if path.exists():
                    move_file(path, temporary_directory / "old" / name)
                if name in new_checksums:
                    move_file(staging_directory / name, path)
            rollback.pop_all()
        self._log_archived_files(archived_names)
        if self.stores_checksums:
            unchanged_checksums = {
                name: old_checksums[name] for name in old_checksums.keys() - affected_names
            }
            write_json(
                self.path / CHECKSUMS_FILE, dict(sorted((unchanged_checksums | new_checksums).items()))
            )

    def _needs_archiving(
        self, name: str, old_checksums: Mapping[str, str], new_checksums: Mapping[str, str]
    ) -> bool:
        # Outputs of format version 1 have no checksums.
        if name == self.manifest_name and name not in old_checksums:
            return False
        return hash_contents(self.path / name) not in (old_checksums.get(name), new_checksums.get(name))

    def _log_archived_files(self, names: Sequence[str]) -> None:
        if names:
            count_suffix = f" and {len(names) - 1} more" if len(names) > 1 else ""
            logger.warning(
                "Kept the previous %s%s in %s, because the content may have been edited.",
                names[0],
                count_suffix,
                self.path / ARCHIVE_DIRECTORY,
            )

    def _read_checksums(self) -> dict[str, str]:
        """Return the stored checksums. If there are none, every existing file is treated as edited."""
        if not self.stores_checksums:
            return {}
        try:
            return dict(json.loads((self.path / CHECKSUMS_FILE).read_bytes()))
        except FileNotFoundError, ValueError, TypeError:
            return {}


def list_staged_names(staging_directory: Path) -> list[str]:
    """Return the relative POSIX path of each file in `staging_directory`. A Zarr store counts as one file."""
    paths = []
    for directory, subdirectories, file_names in staging_directory.walk():
        zarr_store_names = [name for name in subdirectories if is_zarr(directory / name)]
        subdirectories[:] = set(subdirectories).difference(zarr_store_names)
        paths += [directory / name for name in (*file_names, *zarr_store_names)]
    return sorted(path.relative_to(staging_directory).as_posix() for path in paths)


def _is_contained_path(name: str) -> bool:
    """Return whether `name` stays inside the directory. Names come from editable files and are untrusted."""
    path = Path(name)
    return bool(path.parts) and not path.anchor and ".." not in path.parts
