"""Order the nuclei of a run for review, read their pixels, and store the reviewers' grades."""

import threading
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from nuclens.core.array_types import Array, LabelArray, Plane, Window
from nuclens.core.column_table import concatenate_tables, count_rows
from nuclens.core.errors import InputError, UsageError
from nuclens.core.windows import expand_window, get_full_window
from nuclens.io.label_images import open_labels
from nuclens.measurement.bounding_boxes import find_bounding_boxes
from nuclens.measurement.object_groups import ObjectGroup
from nuclens.measurement.outline_hash import hash_outlines
from nuclens.measurement.schema import HASH_COLUMN
from nuclens.pipeline.selection import parse_filter
from nuclens.quality.grades import Grade
from nuclens.quality.grading_order import Order, sort_for_grading
from nuclens.review_server.initial_quality import load_initial_quality
from nuclens.runs.grade_store import add_grade, read_grades, remove_grade
from nuclens.runs.image_locator import ImageLocator
from nuclens.runs.manifest import Stage
from nuclens.runs.run import Run
from nuclens.runs.stage_cache import load_label_entry

_MAX_REVIEWER_NAME_LENGTH = 60
_CROP_RADIUS_IN_MAJOR_AXES = 2.5
_MIN_MAJOR_AXIS_PX = 8
_MAX_CROP_RADIUS_PX = 2048
_KEY_COLUMNS = ["image", HASH_COLUMN]
_MEASURED_COLUMNS = ["area_px", "major_axis_px", "on_border"]
_COLUMNS = [*_KEY_COLUMNS, "label", "x_px", "y_px", "quality", *_MEASURED_COLUMNS]


class NucleusKey(NamedTuple):
    """The identity of a nucleus in the grade store. It does not depend on the nucleus's label."""

    image_id: str
    outline_hash: int


@dataclass(frozen=True)
class NucleusCrop:
    """The nuclear channel and the label image in a window around the nucleus with the id `label`."""

    label: int
    nuclear: Array
    labels: LabelArray


class GradedNucleus(NamedTuple):
    """A nucleus, and its grade by one reviewer."""

    key: NucleusKey
    label: int
    grade: Grade


@dataclass(frozen=True)
class ReviewerGrades:
    """The grades of one reviewer.

    Attributes
    ----------
    nuclei
        The graded nuclei that match the filter, oldest grade first.
    filtered_count
        The number of grades of nuclei that do not match the filter.
    orphaned_count
        The number of grades of outlines that are not in the run, as after a new segmentation.
    """

    nuclei: list[GradedNucleus]
    filtered_count: int
    orphaned_count: int


class ReviewSession:
    """The nuclei of `run` that match the filter expression `where`, and their grades.

    Raises
    ------
    UsageError
        If the filter is invalid, or no nucleus matches it.
    InputError
        If the image of the highest-ranked nucleus is missing or has changed.
    """

    def __init__(self, run: Run, locator: ImageLocator, where: str | None = None) -> None:
        self.run_name = run.folder.path.resolve().name
        self._run = run
        self._locator = locator
        self._read_lock = threading.Lock()
        self._index_lock = threading.Lock()  # A pandas index is not thread-safe.
        self._write_lock = threading.Lock()
        self._images_by_id = {image.id: image for image in run.images}
        nuclei = _read_nuclei(run, where)
        self._nuclei = nuclei.set_index(_KEY_COLUMNS)
        self._is_matching = nuclei["is_matching"].to_numpy()
        matching_rows = np.flatnonzero(self._is_matching)
        # Read one crop, so that a missing image raises `InputError` before the server starts.
        self.read_crop(self._get_keys(matching_rows[[nuclei["quality"].iloc[matching_rows].argmax()]])[0])
        initial_nuclei = nuclei.assign(quality=load_initial_quality(run.folder.grading_order, nuclei))
        nuclei_by_order: dict[Order, pd.DataFrame] = {
            "informative": initial_nuclei,
            "ranked": nuclei,
            "random": nuclei,
        }
        self._row_orders = {
            order: matching_rows[sort_for_grading(table[self._is_matching], order)]
            for order, table in nuclei_by_order.items()
        }

    def __len__(self) -> int:
        return int(self._is_matching.sum())

    def list_reviewers(self) -> list[str]:
        """Return the names of the reviewers who have grades in the run."""
        return list(read_grades(self._run.folder.grades)["reviewer"].unique())

    def resolve_reviewer_name(self, entered_name: str) -> str:
        """Return the stored name that equals `entered_name` apart from whitespace and case, or a new name.

        Raises
        ------
        UsageError
            If the name is empty, is too long, or contains an unprintable character.
        """
        name = " ".join(entered_name.split())
        if not (0 < len(name) <= _MAX_REVIEWER_NAME_LENGTH and name.isprintable()):
            raise UsageError(
                f"A reviewer's name must have 1 to {_MAX_REVIEWER_NAME_LENGTH} printable characters."
            )
        matching_names = (
            stored_name for stored_name in self.list_reviewers() if stored_name.casefold() == name.casefold()
        )
        return next(matching_names, name)

    def list_ungraded(self, grades: ReviewerGrades, order: Order, max_count: int) -> list[NucleusKey]:
        """Return the first `max_count` nuclei in `order` that are not among `grades`."""
        graded_keys = {nucleus.key for nucleus in grades.nuclei}
        keys = self._get_keys(self._row_orders[order][: max_count + len(graded_keys)])
        return [key for key in keys if key not in graded_keys][:max_count]

    def read_reviewer_grades(self, reviewer: str) -> ReviewerGrades:
        """Return the current grades of `reviewer`, who is named by `resolve_reviewer_name`."""
        grades = read_grades(self._run.folder.grades)
        grades = grades[grades["reviewer"] == reviewer]
        row_indices = self._find_rows(pd.MultiIndex.from_frame(grades[_KEY_COLUMNS]))
        is_in_run = row_indices >= 0
        is_listed = is_in_run & self._is_matching[row_indices]
        listed_rows = row_indices[is_listed]
        labels = self._nuclei["label"].to_numpy()[listed_rows].tolist()
        keys = self._get_keys(listed_rows)
        return ReviewerGrades(
            nuclei=list(map(GradedNucleus, keys, labels, grades["grade"][is_listed], strict=True)),
            filtered_count=int((is_in_run & ~is_listed).sum()),
            orphaned_count=int((~is_in_run).sum()),
        )

    def replace_grade(
        self, reviewer: str, key: NucleusKey, expected_grade: Grade | None, new_grade: Grade | None
    ) -> Grade | None:
        """Store `new_grade` if the reviewer's grade of the nucleus is `expected_grade`. None means ungraded.

        The comparison keeps a page from overwriting a grade that it has not displayed, such as one that was
        saved in another tab.

        Returns
        -------
        Grade or None
            The grade before the call.

        Raises
        ------
        InputError
            If `key` is not in this session.
        """
        self._find_row(key)
        with self._write_lock:
            grades_by_key = {key: grade for key, _, grade in self.read_reviewer_grades(reviewer).nuclei}
            previous_grade = grades_by_key.get(key)
            if previous_grade == expected_grade and previous_grade != new_grade:
                if new_grade is None:
                    remove_grade(self._run.folder.grades, reviewer, *key)
                else:
                    add_grade(self._run.folder.grades, reviewer, *key, new_grade)
        return previous_grade

    def read_crop(self, key: NucleusKey) -> NucleusCrop:
        """Read a nucleus and its surroundings.

        The outline hash is recomputed from the crop, so a grade refers to the pixels that the reviewer saw.

        Raises
        ------
        InputError
            If `key` is not in this session, or the image or its labels have changed.
        """
        nucleus = self._nuclei.iloc[self._find_row(key)]
        label = int(nucleus["label"])
        image_record = self._images_by_id[key.image_id]
        if not load_label_entry(self._run.folder, image_record.id, image_record.stage_keys[Stage.SEGMENT]):
            raise InputError(
                f"{image_record.id} has been segmented again, or its labels were edited or deleted. "
                "Restart `nuclens review`."
            )
        with (
            self._read_lock,
            self._locator.open_image(image_record) as image,
            open_labels(self._run.folder.labels(image_record.id), image.info.shape) as label_plane,
        ):
            window, labels = _read_enclosing_labels(label_plane, nucleus)
            nuclear = image.nuclear[window]
        boxes = find_bounding_boxes(labels, [get_full_window(labels.shape)], 1).astype(np.int64)
        box_labels = boxes[:, 0]
        outline_hashes = hash_outlines(ObjectGroup(labels, boxes[box_labels == label], window), nuclear)
        if list(outline_hashes) != [key.outline_hash]:
            raise InputError(
                f"Object {label} of {image_record.id} does not match the outline that was measured. Skip it."
            )
        return NucleusCrop(label, nuclear, labels)

    def _find_row(self, key: NucleusKey) -> int:
        row_index = int(self._find_rows(pd.MultiIndex.from_tuples([key]))[0])
        if row_index < 0 or not self._is_matching[row_index]:
            raise InputError(f"The requested nucleus of {key.image_id} is not under review. Reload the page.")
        return row_index

    def _find_rows(self, keys: pd.MultiIndex) -> Array:
        """Return the row index of each of `keys`, or -1 if it is not in the run."""
        with self._index_lock:
            return self._nuclei.index.get_indexer(keys)

    def _get_keys(self, row_indices: Array) -> list[NucleusKey]:
        return [NucleusKey(*key) for key in self._nuclei.index[row_indices]]


def _read_nuclei(run: Run, where: str | None) -> pd.DataFrame:
    """Return all nuclei of `run`, with their `subject`, and `is_matching` for the filter `where`."""
    row_filter = parse_filter(run, where)
    chunks = (
        {name: chunk[name] for name in _COLUMNS}
        | {
            "subject": run.samples.assign_subjects(image.id, chunk),
            "is_matching": row_filter.match_rows(chunk) if row_filter else np.ones(count_rows(chunk), bool),
        }
        for image, chunk in run.read_chunks(None if row_filter else _MEASURED_COLUMNS)
    )
    nuclei = pd.DataFrame(concatenate_tables(chunks))
    if not nuclei["is_matching"].any():
        filter_clause = f" where {where}" if where else ""
        raise UsageError(f"{run.folder.path} has no nuclei to grade{filter_clause}.")
    return nuclei


def _read_enclosing_labels(label_plane: Plane, nucleus: pd.Series[float]) -> tuple[Window, LabelArray]:
    """Return a window around `nucleus` and its labels.

    The radius doubles until the window encloses `nucleus` or the radius reaches `_MAX_CROP_RADIUS_PX`.
    """
    label = int(nucleus["label"])
    y = round(nucleus["y_px"])
    x = round(nucleus["x_px"])
    centroid_window = (slice(y, y + 1), slice(x, x + 1))
    radius_px = round(_CROP_RADIUS_IN_MAJOR_AXES * max(nucleus["major_axis_px"], _MIN_MAJOR_AXIS_PX))
    while True:
        window = expand_window(centroid_window, min(radius_px, _MAX_CROP_RADIUS_PX), label_plane.shape)
        labels = np.ascontiguousarray(label_plane[window], np.uint32)
        if np.count_nonzero(labels == label) >= nucleus["area_px"] or radius_px > _MAX_CROP_RADIUS_PX:
            return window, labels
        radius_px *= 2
