"""Replace the label image in `labels/` by a corrected one, and keep the uncorrected one in `stages/`."""

import logging
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

from nuclens.corrections.corrected_labels import CorrectedLabels
from nuclens.io.atomic_writes import write_json
from nuclens.io.label_images import can_patch_labels, write_labels, write_patched_labels
from nuclens.io.outputs import OutputDirectory
from nuclens.runs.directory import RunDirectory
from nuclens.runs.manifest import ProcessedImage, Stage
from nuclens.runs.stage_cache import (
    LabelCacheEntry,
    find_base_labels,
    hash_label_file,
    read_label_entry,
    store_base_labels,
)

logger = logging.getLogger(__name__)


def read_image_entry(directory: RunDirectory, image: ProcessedImage) -> LabelCacheEntry | None:
    """Return the cache entry of the labels of `image`, regardless of the state of its label file."""
    return read_label_entry(directory, image.id, image.stage_keys[Stage.SEGMENT])


def is_label_file_edited(directory: RunDirectory, image: ProcessedImage) -> bool:
    """Return whether the label file of `image` exists, and is not one that nuclens wrote."""
    entry = read_image_entry(directory, image)
    file_hash = hash_label_file(directory.labels(image.id))
    return entry is not None and file_hash is not None and entry.find_corrections_key(file_hash) is None


def is_label_file_current(directory: RunDirectory, image: ProcessedImage) -> bool:
    """Return whether the label file of `image` has exactly the corrections that its record lists."""
    entry = read_image_entry(directory, image)
    file_hash = hash_label_file(directory.labels(image.id))
    return entry is not None and entry.find_corrections_key(file_hash) == image.corrections_key


def replace_label_file(directory: RunDirectory, image: ProcessedImage, labels: CorrectedLabels) -> None:
    """Write `labels`, which have the corrections in the record `image`, to its label file.

    A file that a user edited is first copied to `earlier/`. The cache entry lists the old and the new file
    while one replaces the other, so that neither is mistaken for an edited file after a crash.
    """
    path = directory.labels(image.id)
    entry = read_image_entry(directory, image)
    assert entry is not None
    if find_base_labels(directory, image.id, entry) == path:  # The run predates the stored copies.
        store_base_labels(directory, image.id)
    if is_label_file_edited(directory, image):
        name = path.relative_to(directory.path).as_posix()
        archived_path = OutputDirectory(directory.path).archive_file(name, copy=True)
        logger.warning("The edited %s is now %s.", name, archived_path)

    def write_entry(corrected_hashes: dict[str, str]) -> None:
        content = entry.model_copy(update={"corrected_hashes": corrected_hashes}).model_dump()
        write_json(directory.get_stage_path(Stage.SEGMENT, image.id, ".json"), content)

    base_path = directory.get_base_labels_path(image.id)
    staged_path = directory.get_stage_path(Stage.SEGMENT, image.id, ".staged")
    new_hashes = {}
    if image.corrections:
        _write_corrected_labels(staged_path, base_path, labels, image.pixel_size_um.value)
        new_hashes = {str(hash_label_file(staged_path)): image.corrections_key}
    else:
        shutil.copyfile(base_path, staged_path)
    write_entry(entry.corrected_hashes | new_hashes)
    path.parent.mkdir(parents=True, exist_ok=True)
    staged_path.replace(path)
    write_entry(new_hashes)


def _write_corrected_labels(
    path: Path, base_path: Path, labels: CorrectedLabels, pixel_size_um: float | None
) -> None:
    if can_patch_labels(base_path, labels.max_label):
        write_patched_labels(path, base_path, labels, pixel_size_um)
        return
    with TemporaryDirectory(dir=base_path.parent) as temporary_directory:
        write_labels(path, labels, labels.max_label, pixel_size_um, Path(temporary_directory))
