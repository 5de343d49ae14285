"""Users' corrections, in SQLite. Rows are only added or marked as undone, so no correction is ever lost."""

import uuid
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass
from pathlib import Path

import numpy as np

from nuclens.core.errors import InputError
from nuclens.corrections.corrected_labels import Edit
from nuclens.corrections.outlines import Outline
from nuclens.runs.database import open_database, read_version
from nuclens.runs.manifest import ProcessedImage
from nuclens.runs.stage_cache import compute_cache_key

FORMAT_VERSION = 1
_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS revisions (
    id TEXT PRIMARY KEY,
    batch INTEGER NOT NULL,
    image TEXT NOT NULL,
    files_hash TEXT NOT NULL,
    nuclear_checksum TEXT,
    time TEXT NOT NULL DEFAULT (strftime('%Y-%m-%dT%H:%M:%SZ', 'now')),
    undone INTEGER NOT NULL DEFAULT 0
);
CREATE TABLE IF NOT EXISTS outlines (
    revision TEXT NOT NULL REFERENCES revisions,
    is_drawn INTEGER NOT NULL,
    label INTEGER NOT NULL,
    top_px INTEGER NOT NULL,
    left_px INTEGER NOT NULL,
    height_px INTEGER NOT NULL,
    width_px INTEGER NOT NULL,
    packed_mask BLOB NOT NULL
);
CREATE INDEX IF NOT EXISTS outlines_by_revision ON outlines (revision);
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""


@dataclass(frozen=True)
class Revision:
    """The metadata of one stored `Edit`. The revisions that one command saved have the same `batch`."""

    id: str
    batch: int
    image_id: str
    files_hash: str
    nuclear_checksum: str | None

    def matches_pixels(self, image: ProcessedImage) -> bool:
        """Return whether `image` has the files or the nuclear channel for which the edit was made."""
        return self.files_hash == _hash_files(image) or (
            self.nuclear_checksum is not None and self.nuclear_checksum == image.nuclear_checksum
        )


def save_edits(path: Path, edits: Iterable[tuple[ProcessedImage, Edit]]) -> None:
    """Commit the edit of each image to the database at `path`, in one transaction."""
    with open_database(path, FORMAT_VERSION, _SCHEMA) as database:
        (batch,) = database.execute("SELECT coalesce(max(batch), 0) + 1 FROM revisions").fetchone()
        for image, edit in edits:
            revision = Revision(uuid.uuid4().hex, batch, image.id, _hash_files(image), image.nuclear_checksum)
            database.execute(
                "INSERT INTO revisions (id, batch, image, files_hash, nuclear_checksum) "
                "VALUES (?, ?, ?, ?, ?)",
                astuple(revision),
            )
            database.executemany(
                "INSERT INTO outlines VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
                (
                    (
                        *(revision.id, is_drawn, outline.label, outline.top, outline.left),
                        *(*outline.mask.shape, np.packbits(outline.mask).tobytes()),
                    )
                    for is_drawn, outlines in [(False, edit.erased), (True, edit.drawn)]
                    for outline in outlines
                ),
            )


def undo_revisions(path: Path, revisions: Iterable[Revision]) -> None:
    """Mark `revisions` as undone, in one transaction."""
    with open_database(path, FORMAT_VERSION) as database:
        database.executemany(
            "UPDATE revisions SET undone = 1 WHERE id = ?", ([revision.id] for revision in revisions)
        )


def read_revisions(path: Path) -> list[Revision]:
    """Return the revisions that are not undone, oldest first. A missing database has none."""
    if not path.exists():
        return []
    with open_database(path, FORMAT_VERSION) as database:
        if not read_version(database):
            return []
        rows = database.execute(
            "SELECT id, batch, image, files_hash, nuclear_checksum FROM revisions "
            "WHERE NOT undone ORDER BY rowid"
        )
        return [Revision(*row) for row in rows]


def assign_revisions(
    revisions: Sequence[Revision], images: Sequence[ProcessedImage]
) -> dict[str, list[Revision]]:
    """Return the `revisions` that apply to each of `images`, by image id.

    A revision needs the same pixels and the same id. If the id is no longer in the run, as after segmenting a
    parent directory, it applies to the only image with the same nuclear channel.
    """
    images_by_id = {image.id: image for image in images}
    images_by_checksum = defaultdict(list)
    for image in images:
        images_by_checksum[image.nuclear_checksum].append(image)
    assigned: dict[str, list[Revision]] = {image.id: [] for image in images}
    for revision in revisions:
        if revision.image_id in images_by_id:
            candidates = [images_by_id[revision.image_id]]
        else:
            candidates = images_by_checksum[revision.nuclear_checksum]
        if len(candidates) == 1 and revision.matches_pixels(candidates[0]):
            assigned[candidates[0].id].append(revision)
    return assigned


def read_edits(path: Path, revision_ids: Sequence[str]) -> list[Edit]:
    """Return the edit of each revision, even if it was undone, or raise `InputError` if one is missing."""
    edits = []
    if revision_ids and path.exists():
        with open_database(path, FORMAT_VERSION) as database:
            for revision_id in revision_ids:
                erased: list[Outline] = []
                drawn: list[Outline] = []
                rows = database.execute(
                    "SELECT * FROM outlines WHERE revision = ? ORDER BY rowid", [revision_id]
                )
                for _, is_drawn, label, top, left, height, width, packed_mask in rows:
                    bits = np.unpackbits(np.frombuffer(packed_mask, np.uint8), count=height * width)
                    outlines = drawn if is_drawn else erased
                    outlines.append(Outline(label, top, left, bits.reshape(height, width).view(bool)))
                if erased or drawn:
                    edits.append(Edit(erased, drawn))
    if len(edits) < len(revision_ids):
        raise InputError(
            f"{path} is missing, or lacks corrections that the run contains. Restore the file, "
            "or repeat the command that made the run to drop them."
        )
    return edits


def _hash_files(image: ProcessedImage) -> str:
    return compute_cache_key({"files": image.partial_hashes, "scene": image.id_suffix, "shape": image.shape})
