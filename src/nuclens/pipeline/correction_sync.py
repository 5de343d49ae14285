"""Bring a run's label files and image records up to date with its stored corrections.

A correction is saved once its transaction is committed. Everything else derives from the database, so any
command that locks the run can finish the work of one that was killed.
"""

import logging
from collections.abc import Collection, Iterator, Sequence
from typing import TYPE_CHECKING

from nuclens.core.errors import UsageError
from nuclens.core.messages import format_examples
from nuclens.pipeline.corrected_image import apply_edits
from nuclens.runs.correction_store import Revision, assign_revisions, read_edits, read_revisions
from nuclens.runs.label_files import is_label_file_current, is_label_file_edited, replace_label_file
from nuclens.runs.manifest import CORRECTED_STAGES, AppliedCorrections, ProcessedImage, WarningSource
from nuclens.runs.run import Run

if TYPE_CHECKING:
    from nuclens.pipeline.run_pipeline import RunPipeline

logger = logging.getLogger(__name__)


def check_corrections_applied(run: Run) -> None:
    """Raise `UsageError` if the results of `run` lack a correction or an undo that was saved."""
    if not run.folder.corrections.exists():
        return
    assigned = assign_revisions(read_revisions(run.folder.corrections), run.images)
    if any(_list_ids(assigned[image.id]) != image.revision_ids for image in run.images):
        raise UsageError(
            f"{run.folder.path} has saved corrections that are not in its results yet. "
            f"Unless it is still running, finish with `nuclens correct {run.folder.path}`."
        )


def sync_corrections(pipeline: RunPipeline, imported_ids: Collection[str] = ()) -> RunPipeline:
    """Apply the stored corrections to the label files and records of a locked run.

    The records of the result list no table that depends on a changed correction. A missing label file is
    restored. An edited one is replaced only if its image is in `imported_ids`.
    """
    run = pipeline.run
    revisions = read_revisions(run.folder.corrections)
    assigned = assign_revisions(revisions, run.images)
    updated_images = []
    for image in run.images:
        revision_ids = _list_ids(assigned[image.id])
        is_record_current = revision_ids == image.revision_ids
        if is_record_current and is_label_file_current(run.folder, image):
            continue
        is_blocked = image.id not in imported_ids and is_label_file_edited(run.folder, image)
        if is_blocked and is_record_current:
            continue  # The commands that need these labels report the edit.
        if is_blocked:
            raise pipeline.create_labels_error(image)
        read_edits(run.folder.corrections, image.revision_ids)  # Called only to detect a lost database.
        updated_images.append(_update_image(pipeline, image, revision_ids))
    run = run.with_images(updated_images)
    assigned_ids = {revision.id for image_revisions in assigned.values() for revision in image_revisions}
    messages = list(
        _list_warnings(run, [revision for revision in revisions if revision.id not in assigned_ids])
    )
    stored_messages = {warning.message for warning in run.manifest.warnings}
    for message in messages:
        if message not in stored_messages:
            logger.warning("%s", message)
    return pipeline.with_run(run.with_warnings(WarningSource.CORRECT, messages))


def _update_image(
    pipeline: RunPipeline, image: ProcessedImage, revision_ids: tuple[str, ...]
) -> ProcessedImage:
    directory = pipeline.run.folder
    with pipeline.open_uncorrected_image(image) as base:
        labels = apply_edits(base, read_edits(directory.corrections, revision_ids))
        if revision_ids != image.revision_ids:
            corrections = AppliedCorrections(
                revision_ids=revision_ids,
                manual_count=len(labels.manual_labels),
                conflict_count=labels.conflict_count,
            )
            image = image.without_stages(CORRECTED_STAGES).model_copy(
                update={"corrections": corrections if revision_ids else None, "nucleus_count": len(labels)}
            )
        if not is_label_file_current(directory, image):
            replace_label_file(directory, image, labels)
    return image


def _list_warnings(run: Run, unassigned_revisions: Sequence[Revision]) -> Iterator[str]:
    conflict_counts = {
        image.id: image.corrections.conflict_count
        for image in run.images
        if image.corrections and image.corrections.conflict_count
    }
    if conflict_counts:
        yield (
            f"The corrections of {format_examples(list(conflict_counts))} were made on another segmentation. "
            f"They replace or trim {sum(conflict_counts.values()):,} of its outlines. "
            "Check the nuclei around them."
        )
    if image_ids := list(dict.fromkeys(revision.image_id for revision in unassigned_revisions)):
        yield (
            f"The corrections of {format_examples(image_ids)} are kept, but not applied, "
            "because the run has no such image or its pixels have changed."
        )


def _list_ids(revisions: Sequence[Revision]) -> tuple[str, ...]:
    return tuple(revision.id for revision in revisions)
