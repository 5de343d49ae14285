"""Assign each nucleus to its region, sample, patient and group."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from nuclens.core.array_types import Array, ColumnTable
from nuclens.core.column_table import count_rows, select_rows
from nuclens.images.locations import ImageLocation
from nuclens.io.files import normalize_name

if TYPE_CHECKING:  # shapely is slow to import, and only regions need it.
    from shapely.geometry.base import BaseGeometry

Row = dict[str, str]
"""A row of the sample sheet, by heading."""


@dataclass(frozen=True)
class SampleTable:
    """A sample sheet and named regions, matched to the images of a run.

    Attributes
    ----------
    columns
        The columns that the sheet, the regions and the locations add to each nucleus.
    rows
        The sheet's rows by image id, then by normalized region name. The region name "" denotes the default
        row of the image.
    regions
        The outlines in pixels, by image id and region name.
    included_areas
        The area selected by `--include` and `--exclude`, by image id. Unrestricted images have no entry.
    locations
        The plate, well, site and time point, by image id. A sheet's column of the same name takes precedence.
    """

    columns: list[str]
    rows: dict[str, dict[str, Row]]
    regions: dict[str, dict[str, BaseGeometry]]
    included_areas: dict[str, BaseGeometry] = field(default_factory=dict)
    locations: dict[str, ImageLocation] = field(default_factory=dict)

    def annotate_nuclei(self, image_id: str, nuclei: ColumnTable) -> ColumnTable:
        """Return the included `nuclei` of an image, with `image` first and the sheet's columns last."""
        row_indices = np.zeros(count_rows(nuclei), int)
        rows = [self.find_row(image_id, "")]
        if image_id in self.regions:
            from nuclens.samples.regions import assign_region_names, contains_points

            if image_id in self.included_areas:
                is_included = contains_points(self.included_areas[image_id], nuclei["x_px"], nuclei["y_px"])
                nuclei = select_rows(nuclei, is_included)
            row_indices, region_names = pd.factorize(
                assign_region_names(self._sort_regions(image_id), nuclei["x_px"], nuclei["y_px"])
            )
            rows = [self.find_row(image_id, name) for name in region_names]
        sheet_columns = {
            name: np.array([row.get(name, "") for row in rows], object)[row_indices] for name in self.columns
        }
        return {"image": np.array([image_id], object).repeat(len(row_indices)), **nuclei, **sheet_columns}

    def find_row(self, image_id: str, region_name: str) -> Row:
        """Return the sheet row of `region_name` in `image_id`, falling back to the image's default row."""
        rows = self.rows.get(image_id, {})
        if image_id not in self.regions:
            return self._get_location_row(image_id) | next(iter(rows.values()), {})
        return {
            **self._get_location_row(image_id),
            **rows.get(normalize_name(region_name), rows.get("", {})),
            "region": region_name,
        }

    def measure_region_areas(self, image_id: str, shape: Sequence[int]) -> dict[str, float]:
        """Return the area in pixels assigned to each region. The key "" is the area outside all regions."""
        if image_id not in self.regions:
            return {"": shape[0] * shape[1]}
        from nuclens.samples.regions import measure_areas

        return measure_areas(self._sort_regions(image_id), self.included_areas.get(image_id), shape)

    def list_rows_by_image(self) -> dict[str, list[Row]]:
        """Return the sheet's rows by image id, as a run's manifest stores them."""
        return {image_id: list(rows.values()) for image_id, rows in self.rows.items()}

    def list_column_values(self) -> dict[str, set[str]]:
        """Return the values that occur in each of `columns`."""
        rows = self._list_rows() + list(map(self._get_location_row, self.locations))
        rows += [{"region": name} for regions in self.regions.values() for name in regions]
        return {column: {row.get(column, "") for row in rows} for column in self.columns}

    def list_sample_names(self, image_id: str) -> list[str]:
        """Return the names of the samples in the image `image_id`, including samples without nuclei."""
        rows = list(self.rows.get(image_id, {}).values())
        if not rows and image_id in self.regions:
            from nuclens.samples.regions import list_included_regions

            names = list_included_regions(self.regions[image_id], self.included_areas.get(image_id))
            rows = [{"region": name} for name in names]
        return [self._format_sample_name(image_id, row) for row in rows or [{}]]

    def assign_samples(self, image_id: str, nuclei: ColumnTable) -> tuple[Array, Sequence[str | None]]:
        """Return the sample index of each row of `nuclei`, and the sample names that the indices refer to.

        `nuclei` is a table from `annotate_nuclei`. The sample name is None for nuclei outside all regions
        that the sheet lists.
        """
        if image_id not in self.regions:
            return np.zeros(count_rows(nuclei), int), self.list_sample_names(image_id)
        sample_indices, region_names = pd.factorize(nuclei["region"])
        rows = [self.find_row(image_id, name) for name in region_names]
        is_unlisted_image = image_id not in self.rows
        return sample_indices, [
            self._format_sample_name(image_id, row) if "image" in row or is_unlisted_image else None
            for row in rows
        ]

    def assign_subjects(self, image_id: str, nuclei: ColumnTable) -> Array:
        """Return the patient of each row of the annotated `nuclei`, or its sample if it has no patient."""
        sample_indices, names_by_index = self.assign_samples(image_id, nuclei)
        sample_names = np.array([name or image_id for name in names_by_index], object)[sample_indices]
        if "patient" not in self.columns:
            return sample_names
        return np.where(nuclei["patient"] == "", sample_names, nuclei["patient"])

    def _get_location_row(self, image_id: str) -> Row:
        values = vars(self.locations.get(image_id, ImageLocation()))
        return {column: value for column, value in values.items() if column in self.columns}

    def _list_rows(self) -> list[Row]:
        return [row for rows in self.rows.values() for row in rows.values()]

    def _sort_regions(self, image_id: str) -> dict[str, BaseGeometry]:
        """Return the regions of `image_id` by precedence: regions in the sheet first, then by ascending area.

        Otherwise, the nuclei in a named area within a TMA core would not be assigned to the core's patient.
        """
        rows = self.rows.get(image_id, {})
        regions = self.regions[image_id]
        sorted_names = sorted(
            regions, key=lambda name: (normalize_name(name) not in rows, regions[name].area)
        )
        return {name: regions[name] for name in sorted_names}

    def _format_sample_name(self, image_id: str, row: Row) -> str:
        """Return the sample name of `row`, falling back to its patient and then to `image_id`.

        An ambiguous name is qualified with the patient or the group.
        """
        patient = row.get("patient", "")
        sample_name = row.get("sample") or patient
        if not sample_name:
            region = row.get("region", "")
            is_separate_sample = "image" not in row or normalize_name(region) in self.rows[image_id]
            return f"{image_id} / {region}" if region and is_separate_sample else image_id
        group = row.get("group", "")
        patient_groups = self._patient_groups_by_sample_name[sample_name]
        name_parts = [sample_name]
        if any(other_patient != patient for other_patient, _ in patient_groups):
            name_parts.insert(0, patient)
        if any(
            other_patient == patient and other_group != group for other_patient, other_group in patient_groups
        ):
            name_parts.append(group)
        return " / ".join(filter(None, name_parts))

    @cached_property
    def _patient_groups_by_sample_name(self) -> dict[str, set[tuple[str, str]]]:
        """The `(patient, group)` pairs that occur with each sample name."""
        patient_groups: dict[str, set[tuple[str, str]]] = {}
        for row in self._list_rows():
            patient = row.get("patient", "")
            patient_groups.setdefault(row.get("sample") or patient, set()).add(
                (patient, row.get("group", ""))
            )
        return patient_groups
