"""Caches for the results of one image's stages, in memory and on disk.

A stored table has its cache key in its file name. A command therefore never overwrites a table that the
current manifest lists, and other processes can read the run until the manifest is replaced.
"""

import hashlib
import json
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Annotated, override

import numpy as np
import xxhash
from pydantic import Field

from nuclens import __version__
from nuclens.core.array_types import Array, ColumnTable, Plane, ResolvedValue, Shape
from nuclens.core.column_table import concatenate_tables, sort_by_label
from nuclens.core.errors import InputError
from nuclens.core.serialization import StoredModel, declare_json_key
from nuclens.core.windows import make_tile_grid
from nuclens.images.image import Image
from nuclens.io.atomic_writes import write_atomically, write_json
from nuclens.io.hashing import compute_partial_hash
from nuclens.io.label_images import open_labels, write_labels
from nuclens.io.tables import LazyTable, write_parquet
from nuclens.io.temporary_arrays import is_slide, load_arrays, save_arrays
from nuclens.runs.directory import RunDirectory
from nuclens.runs.manifest import CORRECTED_STAGES, Stage

type Diameter = ResolvedValue[int | float | None]
type TableChunks = ColumnTable | Iterable[ColumnTable]

_CHECKSUM_TILE_PX = 2048


def compute_cache_key(inputs: Mapping[str, object]) -> str:
    """Return a hash of `inputs`, the JSON values of everything that a result depends on."""
    return hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()[:32]


def hash_plane(plane: Plane) -> str:
    """Return a checksum of the shape and of every pixel of `plane`, which is read tile by tile."""
    digest = xxhash.xxh3_128(str(tuple(plane.shape)).encode())
    for window in make_tile_grid(plane.shape, _CHECKSUM_TILE_PX):
        digest.update(np.ascontiguousarray(plane[window]).data)
    return digest.hexdigest()


class LabelCacheEntry(StoredModel):
    """The metadata of a stored label image, including the cache key that its fixed file name lacks.

    `implausible_diameter_um` is the median nuclear diameter, if it shows that the pixel size is wrong.
    `partial_hash` identifies the uncorrected file. `corrected_hashes` maps the hash of each corrected file
    that may be in `labels/` to the key of its corrections.
    """

    diameter_px: Annotated[Diameter, declare_json_key("diameter_px")]
    key: Annotated[str, declare_json_key("fingerprint")] = ""
    partial_hash: Annotated[str, declare_json_key("output")] = ""
    nuclear_checksum: Annotated[str | None, declare_json_key("nuclear_checksum")] = None
    implausible_diameter_um: Annotated[float | None, declare_json_key("implausible_diameter_um")] = None
    corrected_hashes: Annotated[dict[str, str], declare_json_key("corrected")] = Field(default_factory=dict)

    def find_corrections_key(self, file_hash: str | None) -> str | None:
        """Return the key of the corrections in the file with `file_hash`, or None if it is unknown."""
        return "" if file_hash == self.partial_hash else self.corrected_hashes.get(file_hash or "")


def hash_label_file(path: Path) -> str | None:
    """Return the hash by which a cache entry identifies a label file, or None if the file is missing."""
    try:
        return compute_partial_hash(path, include_mtime=False)
    except FileNotFoundError:
        return None


def read_label_entry(directory: RunDirectory, image_id: str, key: str) -> LabelCacheEntry | None:
    """Return the cache entry of an image's labels if it has `key`, without checking the label file."""
    try:
        content = directory.get_stage_path(Stage.SEGMENT, image_id, ".json").read_bytes()
        entry = LabelCacheEntry.model_validate(json.loads(content))
    except FileNotFoundError, ValueError:
        return None
    return entry if entry.key == key else None


def find_base_labels(directory: RunDirectory, image_id: str, entry: LabelCacheEntry) -> Path | None:
    """Return a file that has the uncorrected labels of `entry`, or None if there is none."""
    paths = (directory.get_base_labels_path(image_id), directory.labels(image_id))
    return next((path for path in paths if hash_label_file(path) == entry.partial_hash), None)


def store_base_labels(directory: RunDirectory, image_id: str) -> None:
    """Copy the uncorrected label file of an image, so that later edits of it can be found and undone."""
    with write_atomically(directory.get_base_labels_path(image_id)) as temporary_path:
        shutil.copyfile(directory.labels(image_id), temporary_path)


def load_label_entry(
    directory: RunDirectory, image_id: str, key: str, *, restore_archived: bool = False
) -> LabelCacheEntry | None:
    """Return the cache entry of an image's labels, or None unless they have `key` and are unedited.

    If `restore_archived` is true, labels that were moved to `earlier/` are moved back.
    """
    path = directory.labels(image_id)
    if (entry := read_label_entry(directory, image_id, key)) is None:
        return None
    if restore_archived and not path.exists():
        for file_hash in (*entry.corrected_hashes, entry.partial_hash):
            if (archived_path := directory.get_archived_labels_path(image_id, file_hash)).exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                archived_path.replace(path)
                break
    corrections_key = entry.find_corrections_key(hash_label_file(path))
    if corrections_key is None or (corrections_key and not find_base_labels(directory, image_id, entry)):
        return None
    return entry


class StageCache:
    """Holds the labels and tables of one image in memory.

    Attributes
    ----------
    keys
        The cache key of each stage that has a valid result.
    memory_tables
        The tables that are in memory.
    label_entry
        The cache entry of the labels, or None if there are no valid labels.
    corrections_key
        The key of the corrections on which the `CORRECTED_STAGES` depend, or an empty string.
    """

    def __init__(self, shape: Shape, keys: Mapping[Stage, str] | None = None) -> None:
        self.shape = shape
        self.keys = dict(keys or {})
        self.memory_tables: dict[Stage, LazyTable] = {}
        self.label_entry: LabelCacheEntry | None = None
        self.corrections_key = ""
        self._labels: Plane | None = None

    def save_labels(
        self,
        image: Image,
        labels: Plane,
        max_label: int,
        entry: LabelCacheEntry,
        checkpoint_directory: Path | None,
    ) -> None:
        """Cache the `labels` of `image`, whose largest value is `max_label`, with the sizes in `entry`."""
        self.label_entry = entry
        if checkpoint_directory is None:  # Otherwise `labels` is deleted with `checkpoint_directory`.
            self._labels = labels

    def open_labels(self) -> AbstractContextManager[Plane]:
        """Return a context manager for the saved labels, without corrections."""
        assert self._labels is not None
        return nullcontext(self._labels)

    def get_or_compute(
        self, stage: Stage, get_inputs: Callable[[], object], compute: Callable[[], TableChunks]
    ) -> LazyTable:
        """Return the table of `stage`, and compute it only if it is not cached.

        Parameters
        ----------
        get_inputs
            Returns, as JSON values, everything besides the labels that the table depends on. It is not called
            if `keys` lists a valid result, because it may need to open the image or load a network.
        compute
            Returns the table, whole or in chunks. Chunks are sorted by label, except those of a slide that is
            written to disk.
        """
        if stage in self.memory_tables:
            return self.memory_tables[stage]
        if stage in self.keys and (table := self._load_table(stage, self.keys[stage])) is not None:
            return table
        key = self._compute_key(stage, get_inputs())
        if (table := self._load_table(stage, key)) is None:
            table = self._save_table(stage, key, compute())
        self.keys[stage] = key
        return table

    def open_checkpoint_directory(self, stage: Stage, inputs: object) -> AbstractContextManager[Path | None]:
        """Return a context manager that yields a checkpoint directory, or None without checkpointing."""
        return nullcontext()

    def store_overview(self, compute: Callable[[], Array]) -> None:
        """Store the downsampled slide image that `compute` returns. The in-memory cache does nothing."""

    def _compute_key(self, stage: Stage, inputs: object) -> str:
        # Labels that are recomputed under the same key can differ, for example with a plug-in's new weights.
        labels = [self.keys.get(Stage.SEGMENT), self.label_entry and self.label_entry.partial_hash]
        if self.corrections_key and stage in CORRECTED_STAGES:
            labels.append(self.corrections_key)
        return compute_cache_key({"nuclens": __version__, "labels": labels, stage: inputs})[:16]

    def _load_table(self, stage: Stage, key: str) -> LazyTable | None:
        return None

    def _save_table(self, stage: Stage, key: str, chunks: TableChunks) -> LazyTable:
        table = chunks if isinstance(chunks, dict) else sort_by_label(concatenate_tables(chunks))
        self.memory_tables[stage] = LazyTable(table)
        return self.memory_tables[stage]


class ReadOnlyDiskCache(StageCache):
    """Reads the results of one image from a run directory, and holds any new ones in memory."""

    def __init__(
        self, directory: RunDirectory, image_id: str, shape: Shape, keys: Mapping[Stage, str]
    ) -> None:
        super().__init__(shape, keys)
        self._directory = directory
        self._image_id = image_id
        self.label_entry = load_label_entry(directory, image_id, keys[Stage.SEGMENT])

    @override
    def open_labels(self) -> AbstractContextManager[Plane]:
        if self._labels is not None:
            return nullcontext(self._labels)
        assert self.label_entry is not None
        path = find_base_labels(self._directory, self._image_id, self.label_entry)
        if path is None:
            raise InputError(f"The labels of {self._image_id} were replaced. Run the command again.")
        return open_labels(path, self.shape)

    @override
    def _load_table(self, stage: Stage, key: str) -> LazyTable | None:
        table = LazyTable(self._directory.get_result_path(stage, self._image_id, key))
        try:
            len(table)  # `len` reads the Parquet footer, which a missing or truncated file lacks.
        except InputError:
            return None
        return table


class DiskCache(ReadOnlyDiskCache):
    """Reads and writes the results of one image in a run directory, whose lock the caller holds."""

    @override
    def save_labels(
        self,
        image: Image,
        labels: Plane,
        max_label: int,
        entry: LabelCacheEntry,
        checkpoint_directory: Path | None,
    ) -> None:
        super().save_labels(image, labels, max_label, entry, checkpoint_directory)
        path = self._directory.labels(self._image_id)
        entry_path = self._directory.get_stage_path(Stage.SEGMENT, self._image_id, ".json")
        entry_path.unlink(missing_ok=True)
        write_labels(path, labels, max_label, image.info.pixel_size_um.value, checkpoint_directory)
        store_base_labels(self._directory, self._image_id)
        self.label_entry = entry.model_copy(
            update={
                "key": self.keys[Stage.SEGMENT],
                "partial_hash": hash_label_file(path),
                "nuclear_checksum": hash_plane(image.nuclear),
            }
        )
        write_json(entry_path, self.label_entry.model_dump())

    @override
    @contextmanager
    def open_checkpoint_directory(self, stage: Stage, inputs: object) -> Iterator[Path | None]:
        """Yield the checkpoint directory of `stage` for a slide, or None for a smaller image.

        The directory is kept after an exception and deleted on success. Checkpoints for different `inputs`
        are deleted.
        """
        if not is_slide(self.shape):
            yield None
            return
        parent = self._directory.get_stage_path(stage, self._image_id, ".work").absolute()
        directory = parent / self._compute_key(stage, inputs)
        for obsolete_directory in set(parent.glob("*")) - {directory}:
            shutil.rmtree(obsolete_directory)
        directory.mkdir(parents=True, exist_ok=True)
        yield directory
        shutil.rmtree(parent, ignore_errors=True)

    @override
    def store_overview(self, compute: Callable[[], Array]) -> None:
        key = self.keys.get(Stage.OVERVIEW) or self._compute_key(Stage.OVERVIEW, None)
        path = self._directory.get_result_path(Stage.OVERVIEW, self._image_id, key)
        if not path.exists():
            save_arrays(path, {"overview": compute()})
        self.keys[Stage.OVERVIEW] = key

    @override
    def _save_table(self, stage: Stage, key: str, chunks: TableChunks) -> LazyTable:
        path = self._directory.get_result_path(stage, self._image_id, key)
        if not isinstance(chunks, dict) and is_slide(self.shape):
            write_parquet(path, chunks)
            return LazyTable(path)
        table = super()._save_table(stage, key, chunks)
        write_parquet(path, table.read_chunks())
        return table


def load_overview(directory: RunDirectory, image_id: str, keys: Mapping[Stage, str]) -> Array | None:
    """Return the stored overview of a slide, or None if it has none."""
    if Stage.OVERVIEW not in keys:
        return None
    arrays = load_arrays(directory.get_result_path(Stage.OVERVIEW, image_id, keys[Stage.OVERVIEW]))
    return None if arrays is None else arrays["overview"]
