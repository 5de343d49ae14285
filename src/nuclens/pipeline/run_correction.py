"""The stage of `correct`: compare edited masks with a run's labels, and store or undo the differences."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from nuclens.core.array_types import Array, ColumnTable, Progress
from nuclens.core.errors import InputError, UsageError
from nuclens.core.messages import format_examples
from nuclens.corrections.corrected_labels import Edit
from nuclens.corrections.differences import MIN_AREA_PX, Change, MaskComparison, MaskEdit, list_changes
from nuclens.corrections.edited_masks import EditedMask, open_edited_mask
from nuclens.images.name_matching import CropLocation, ImageIndex
from nuclens.io.files import get_format_suffix
from nuclens.masks import MaskEncoding
from nuclens.masks.discovery import check_mask_shape, get_unique_mask, list_masks
from nuclens.pipeline.corrected_image import apply_edits
from nuclens.pipeline.correction_sync import sync_corrections
from nuclens.pipeline.labeled_image import LabeledImage
from nuclens.pipeline.run_pipeline import RunPipeline
from nuclens.runs.correction_store import (
    assign_revisions,
    read_edits,
    read_revisions,
    save_edits,
    undo_revisions,
)
from nuclens.runs.label_files import is_label_file_edited
from nuclens.runs.manifest import ProcessedImage
from nuclens.runs.run import Run

logger = logging.getLogger(__name__)

_MIN_CHECKED_NUCLEI = 10
_MIN_MATCHED_FRACTION = 0.25
_MIN_PLAUSIBLE_AREA_FRACTION = 0.1
"""A drawn outline below this fraction of the median area is reported as a possible remnant."""

type MaskSource = Path | EditedMask


@dataclass(frozen=True)
class Correction:
    """The result of `correct`.

    Attributes
    ----------
    run
        The run, with its updated results.
    changes
        A row for each nucleus that this call corrected, or whose correction it undid, with the `image`, the
        `label` and the `change`: "added", "changed" or "deleted".
    """

    run: Run
    changes: pd.DataFrame

    def __str__(self) -> str:
        if self.changes.empty:
            return "No outline differs from the run."
        counts = ", ".join(f"{(self.changes['change'] == change).sum():,} {change}" for change in Change)
        return f"{counts} in {self.changes['image'].nunique():,} of {len(self.run.images):,} images."


def match_masks(run: Run, path: Path, image_id: str | None) -> dict[str, MaskSource]:
    """Return the mask file of each image that has one under `path`, by image id.

    If `image_id` is not None, `path` must hold one mask, which may have any name.

    Raises
    ------
    InputError
        If a mask matches no image or several, or two masks match one image.
    """
    masks = list_masks(path, (file for image in run.images for file in image.files))
    index = ImageIndex((image.id, image.files, image.id) for image in run.images)
    paths_by_id: dict[str, list[Path]] = {}
    for name, mask_path in masks:
        image_ids = [image_id] if image_id else index.find_region(name, CropLocation(name), None)[0]
        image_ids = list(dict.fromkeys(image_ids))
        if not image_ids:
            raise InputError(
                f"{mask_path} matches no image of the run. Remove it, or name it after one of "
                f"{format_examples([image.id for image in run.images])}."
            )
        if len(image_ids) > 1:
            raise InputError(
                f"{mask_path} matches both {image_ids[0]} and {image_ids[1]}. "
                "Name each mask after its image id."
            )
        paths_by_id.setdefault(image_ids[0], []).append(mask_path)
    return {image_id: get_unique_mask(paths, image_id, path) for image_id, paths in paths_by_id.items()}


def save_corrections(
    pipeline: RunPipeline, masks: Mapping[str, MaskSource], *, force: bool
) -> tuple[RunPipeline, pd.DataFrame]:
    """Store the differences of `masks` and of any edited label files, and update the tables.

    Returns the updated pipeline, and the `changes` of a `Correction`. Nothing is stored unless every mask is
    valid. `force` disables the checks that a mask belongs to its image.
    """
    run = pipeline.run
    revisions = assign_revisions(read_revisions(run.folder.corrections), run.images)
    sources = list(_list_mask_sources(run, masks))
    edits = []
    for done_count, (image, source) in enumerate(sources, 1):
        stored_edits = read_edits(run.folder.corrections, [revision.id for revision in revisions[image.id]])
        with pipeline.open_uncorrected_image(image) as base, _open_mask(source, image) as mask:
            edit = _find_edit(run, image, base, stored_edits, mask, force=force)
        if edit.erased or edit.drawn:
            edits.append((image, edit))
        if pipeline.on_progress:
            pipeline.on_progress(Progress(image.id, done_count, len(sources)))
    pipeline = _refresh_images(pipeline, [image for image, _ in edits])
    if edits:
        save_edits(run.folder.corrections, edits)
    pipeline = sync_corrections(pipeline, {image.id for image, _ in sources})
    return pipeline.restore_missing_tables(), _tabulate_changes(edits)


def undo_corrections(pipeline: RunPipeline, image_id: str | None) -> tuple[RunPipeline, pd.DataFrame]:
    """Undo the latest saved corrections of the run or of one image, and return as `save_corrections` does."""
    run = pipeline.run
    assigned = assign_revisions(read_revisions(run.folder.corrections), run.images)
    candidates = [
        (image, revision)
        for image in run.images
        if image_id in (None, image.id)
        for revision in assigned[image.id]
    ]
    if not candidates:
        raise UsageError(f"{image_id or run.folder.path} has no correction to undo.")
    last_batch = max(revision.batch for _, revision in candidates)
    images, revisions = zip(*(pair for pair in candidates if pair[1].batch == last_batch), strict=True)
    for image in images:
        if is_label_file_edited(run.folder, image):
            raise pipeline.create_labels_error(image)
    edits = read_edits(run.folder.corrections, [revision.id for revision in revisions])
    pipeline = _refresh_images(pipeline, images)
    undo_revisions(run.folder.corrections, revisions)
    pipeline = sync_corrections(pipeline).restore_missing_tables()
    return pipeline, _tabulate_changes(list(zip(images, edits, strict=True)))


def _list_mask_sources(
    run: Run, masks: Mapping[str, MaskSource]
) -> Iterator[tuple[ProcessedImage, MaskSource]]:
    """Yield each image that has a mask or an edited label file. Its unedited label file is not a mask."""
    for image in run.images:
        label_path = run.folder.labels(image.id)
        source = masks.get(image.id)
        if isinstance(source, Path) and source.resolve() == label_path.resolve():
            source = None
        if source is not None:
            yield image, source
        elif is_label_file_edited(run.folder, image):
            yield image, label_path


def _open_mask(source: MaskSource, image: ProcessedImage) -> AbstractContextManager[EditedMask]:
    if isinstance(source, Path):
        return open_edited_mask(source, image.shape)
    check_mask_shape(source.name, source.plane.shape, image.shape, "its image")
    return nullcontext(source)


def _refresh_images(pipeline: RunPipeline, images: Sequence[ProcessedImage]) -> RunPipeline:
    """Verify that `images` can be measured again, so that a saved correction can also be applied."""
    return pipeline.with_run(pipeline.run.with_images(map(pipeline.locator.refresh_record, images)))


def _find_edit(
    run: Run,
    image: ProcessedImage,
    base: LabeledImage,
    stored_edits: Sequence[Edit],
    mask: EditedMask,
    *,
    force: bool,
) -> Edit:
    labels = apply_edits(base, stored_edits)
    nuclei = labels.list_nuclei()
    is_listed = _find_listed_nuclei(run, image, mask, nuclei)
    comparison = MaskComparison(labels, mask, base.executor.worker_count)
    if not force and mask.edited_windows is None:  # Otherwise the mask is known to be of this image.
        _check_mask_complete(image, base, mask, nuclei["label"][is_listed], comparison)
    result = comparison.build_edit(nuclei["label"][~is_listed])
    _log_remnants(image, result, nuclei)
    return result.edit


def _find_listed_nuclei(run: Run, image: ProcessedImage, mask: EditedMask, nuclei: ColumnTable) -> Array:
    """Return whether each nucleus is deleted if `mask` omits it.

    Exported outlines omit the nuclei outside `--include`, and QuPath can export the content of one region.
    """
    is_listed = np.ones(len(nuclei["label"]), bool)
    if mask.encoding is MaskEncoding.POLYGONS and image.id in run.samples.included_areas:
        from nuclens.samples.regions import contains_points  # shapely is slow to import.

        is_listed &= contains_points(run.samples.included_areas[image.id], nuclei["x_px"], nuclei["y_px"])
    if mask.annotated_area is not None:
        is_listed &= mask.annotated_area[
            nuclei["y_px"].round().astype(int), nuclei["x_px"].round().astype(int)
        ]
    return is_listed


def _check_mask_complete(
    image: ProcessedImage,
    base: LabeledImage,
    mask: EditedMask,
    listed_labels: Array,
    comparison: MaskComparison,
) -> None:
    """Raise `InputError` if `mask` appears to be partial or of another image, or would merge nuclei."""
    remedy = "If that is intended, pass --force."
    nucleus_count = len(listed_labels)
    matched_count = nucleus_count - int(np.isin(listed_labels, list(comparison.unmatched_labels)).sum())
    if nucleus_count >= _MIN_CHECKED_NUCLEI and matched_count < _MIN_MATCHED_FRACTION * nucleus_count:
        raise InputError(
            f"{mask.name}: only {matched_count:,} of the {nucleus_count:,} nuclei of {image.id} are in this "
            f"mask, so the others would be deleted. A mask must contain all nuclei of its image. {remedy}"
        )
    if mask.is_binary and base.measure_nuclei().read_columns(["contact"])["contact"].any():
        raise InputError(
            f"{mask.name}: the mask is binary, so it merges the nuclei that touch. "
            f"Save a label image. {remedy}"
        )
    if mask.polygons and get_format_suffix(mask.name) == ".zip":
        from nuclens.io.writers.imagej import MAX_ROIS_PER_SET  # shapely is slow to import.

        if nucleus_count > MAX_ROIS_PER_SET and nucleus_count - matched_count > MAX_ROIS_PER_SET // 100:
            raise InputError(
                f"{mask.name}: {nucleus_count - matched_count:,} nuclei of {image.id} would be deleted, "
                f"as if this were one part of an export. Combine all parts in one ROI set. {remedy}"
            )


def _log_remnants(image: ProcessedImage, result: MaskEdit, nuclei: ColumnTable) -> None:
    if result.speck_count:
        logger.warning(
            "%s: %d edited components of less than %d px are ignored.",
            image.id,
            result.speck_count,
            MIN_AREA_PX,
        )
    min_area_px = _MIN_PLAUSIBLE_AREA_FRACTION * np.median(nuclei["area_px"]) if len(nuclei["label"]) else 0
    if small_labels := [outline.label for outline in result.edit.drawn if outline.area_px < min_area_px]:
        logger.warning(
            "%s: the corrected nuclei %s have less than a tenth of the median area. "
            "Erase any that are remnants.",
            *(image.id, format_examples(small_labels)),
        )


def _tabulate_changes(edits: Sequence[tuple[ProcessedImage, Edit]]) -> pd.DataFrame:
    rows = [
        (image.id, label, change.value)
        for image, edit in edits
        for label, change in list_changes(edit).items()
    ]
    column_types = {"image": "str", "label": "int64", "change": "str"}
    return pd.DataFrame(rows, columns=list(column_types)).astype(column_types)
