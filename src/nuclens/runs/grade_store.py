"""Reviewers' grades, in SQLite. Rows are only added or marked as undone, so no grade is ever lost."""

from pathlib import Path

import numpy as np
import pandas as pd

from nuclens.core.array_types import Array
from nuclens.measurement.schema import HASH_COLUMN
from nuclens.quality.grades import GRADE_VALUES
from nuclens.runs.database import open_database, read_version

FORMAT_VERSION = 1
_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS grades (
    id INTEGER PRIMARY KEY,
    reviewer TEXT NOT NULL,
    image TEXT NOT NULL,
    outline_hash INTEGER NOT NULL,
    grade TEXT NOT NULL CHECK (grade IN ('good', 'maybe', 'reject')),
    time TEXT NOT NULL DEFAULT (strftime('%Y-%m-%dT%H:%M:%SZ', 'now')),
    undone INTEGER NOT NULL DEFAULT 0
);
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""
_COLUMN_TYPES = {"id": "int64", "reviewer": "str", "image": "str", HASH_COLUMN: "int64", "grade": "str"}


class GradeTable:
    """The rows of `read_grades` as numbers, for thread-safe lookup by image id and outline hash.

    Attributes
    ----------
    reviewers
        The reviewer names, in the order of the columns of `find_grades`.
    image_ids
        The ids of the images that have at least one grade.
    outline_count
        The number of outlines that have a grade.
    """

    def __init__(self, grades: pd.DataFrame) -> None:
        numeric_grades = grades.assign(grade=grades["grade"].map(GRADE_VALUES).astype(float))
        grade_matrix = numeric_grades.pivot(
            index=["image", HASH_COLUMN], columns="reviewer", values="grade"
        ).sort_index()
        # Convert to NumPy arrays, because a pandas index is not thread-safe.
        image_ids = grade_matrix.index.get_level_values("image").to_numpy()
        hashes = grade_matrix.index.get_level_values(HASH_COLUMN).to_numpy()
        grade_values = grade_matrix.to_numpy(float)
        self._grades_by_image = {
            str(image_id): (hashes[row_indices], grade_values[row_indices])
            for image_id, row_indices in pd.Series(image_ids).groupby(image_ids).indices.items()
        }
        self.reviewers = list(grade_matrix.columns)
        self.image_ids = self._grades_by_image.keys()
        self.outline_count = len(grade_matrix)

    def find_grades(self, image_id: str, outline_hashes: Array) -> pd.DataFrame:
        """Return 1, 0.5, 0 or NaN for each of `outline_hashes` (rows) and each reviewer (columns).

        `image_id` must be one of `image_ids`.
        """
        graded_hashes, grade_values = self._grades_by_image[image_id]
        row_indices = np.searchsorted(graded_hashes, outline_hashes).clip(max=len(graded_hashes) - 1)
        is_graded = graded_hashes[row_indices] == outline_hashes
        return pd.DataFrame(np.where(is_graded[:, None], grade_values[row_indices], np.nan))


def add_grade(path: Path, reviewer: str, image_id: str, outline_hash: int, grade: str) -> int:
    """Commit a grade to the database at `path`, and return the id of its row."""
    with open_database(path, FORMAT_VERSION, _SCHEMA) as database:
        statement = "INSERT INTO grades (reviewer, image, outline_hash, grade) VALUES (?, ?, ?, ?)"
        return database.execute(statement, (reviewer, image_id, outline_hash, grade)).lastrowid or 0


def remove_grade(path: Path, reviewer: str, image_id: str, outline_hash: int) -> None:
    """Mark all grades that `reviewer` gave to one outline as undone."""
    with open_database(path, FORMAT_VERSION) as database:
        statement = "UPDATE grades SET undone = 1 WHERE reviewer = ? AND image = ? AND outline_hash = ?"
        database.execute(statement, (reviewer, image_id, outline_hash))


def read_grades(path: Path) -> pd.DataFrame:
    """Return each reviewer's latest grade of each outline, oldest first. A missing database has no grades."""
    rows = []
    if path.exists():
        with open_database(path, FORMAT_VERSION) as database:
            if read_version(database):  # The version is 0 until the table has been created.
                rows = database.execute(
                    "SELECT max(id), reviewer, image, outline_hash, grade FROM grades WHERE NOT undone "
                    "GROUP BY reviewer, image, outline_hash ORDER BY 1"
                ).fetchall()
    return pd.DataFrame(rows, columns=list(_COLUMN_TYPES)).astype(_COLUMN_TYPES)
