"""Derive the strata, statistical units and cross-validation folds of the regions from a sample sheet."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from nuclens.core.errors import UsageError
from nuclens.evaluation.summaries import ERROR_TYPES, METRICS
from nuclens.images.discovery import ImageSource
from nuclens.images.image import ReadOptions
from nuclens.images.name_matching import strip_mask_affixes
from nuclens.masks.annotated_regions import AnnotatedRegion
from nuclens.samples.sample_sheet import load_sample_sheet

logger = logging.getLogger(__name__)

_RESERVED_COLUMNS = {
    "all",
    "method",
    "score",
    "density",
    "unit",
    "in_means",
    "tp",
    "fp",
    "fn",
    "seconds_per_megapixel",
    *METRICS,
    *ERROR_TYPES,
}
_IDENTIFIER_COLUMNS = ("sample", "patient", "region")
_MAX_DEFAULT_STRATUM_LEVELS = 12

type _RowsByRegion = Mapping[str, Mapping[str, str]]


@dataclass(frozen=True)
class StudyDesign:
    """The statistical units, strata and cross-validation folds of the annotated regions.

    Attributes
    ----------
    region_metadata
        For each region id, its row of the sample sheet and its statistical `unit`. The unit is the patient
        if the sheet has more than one patient, and otherwise the region.
    strata
        The columns of the sample sheet by which the scores are stratified.
    folds
        For each region id, its cross-validation fold: the patient if there are multiple patients, else the
        image if there are multiple images, else the region.
    """

    region_metadata: dict[str, dict[str, str]]
    strata: list[str]
    folds: dict[str, str]


def read_study_design(
    regions: Sequence[AnnotatedRegion], sheet_path: Path | None, stratify_by: Sequence[str] | None
) -> StudyDesign:
    """Match `regions` to the rows of a sample sheet, and derive their strata, units and folds.

    Parameters
    ----------
    regions
        The annotated regions.
    sheet_path
        The path of the sample sheet, or None. A row names a region, or an image that contains regions.
    stratify_by
        Case-insensitive column names. If None or empty, every column that divides the regions into 2 to 12
        groups is a stratum, unless it is an identifier or has a different value for every region.

    Raises
    ------
    UsageError
        If the sheet has a reserved column name, or lacks a column of `stratify_by`.
    """
    region_sources = [
        ImageSource(
            region.id,
            (region.truth_path,),
            ReadOptions(),
            aliases=(strip_mask_affixes(region.id), region.location.image_name),
        )
        for region in regions
    ]
    sheet = load_sample_sheet(region_sources, sheet_path, {}, allow_unmatched_rows=True)
    if reserved_columns := _RESERVED_COLUMNS.intersection(sheet.columns):
        raise UsageError(
            f"{sheet_path}: the column name '{reserved_columns.pop()}' is reserved for a score. "
            "Rename that column."
        )
    rows_by_region = {region.id: next(iter(sheet.rows.get(region.id, {}).values()), {}) for region in regions}
    columns_by_key = {column_name.casefold(): column_name for column_name in sheet.columns}
    strata = []
    for column_name in stratify_by or []:
        if column_name.casefold() not in columns_by_key:
            hint = f"Choose from {', '.join(sheet.columns)}." if sheet_path else "Pass a sheet as --samples."
            raise UsageError(f"--by {column_name} is not a column of the sample sheet. {hint}")
        strata.append(columns_by_key[column_name.casefold()])
    units, folds = _assign_units_and_folds(regions, rows_by_region)
    region_metadata = {
        region_id: {
            **{column_name: row.get(column_name, "") for column_name in sheet.columns},
            "unit": units[region_id],
        }
        for region_id, row in rows_by_region.items()
    }
    return StudyDesign(
        region_metadata, strata or _select_default_strata(sheet.columns, rows_by_region), folds
    )


def _select_default_strata(columns: Sequence[str], rows_by_region: _RowsByRegion) -> list[str]:
    max_level_count = min(_MAX_DEFAULT_STRATUM_LEVELS, len(rows_by_region) - 1)
    return [
        column_name
        for column_name in columns
        if column_name not in _IDENTIFIER_COLUMNS
        and 1 < len({row.get(column_name, "") for row in rows_by_region.values()}) <= max_level_count
    ]


def _assign_units_and_folds(
    regions: Sequence[AnnotatedRegion], rows_by_region: _RowsByRegion
) -> tuple[dict[str, str], dict[str, str]]:
    """Return the statistical unit and the cross-validation fold of each region id."""
    region_groups = {region.id: region.id for region in regions}
    image_groups = {region.id: region.location.image_name for region in regions}
    patient_groups = {
        region_id: f"patient {row['patient']}" if row.get("patient") else image_groups[region_id]
        for region_id, row in rows_by_region.items()
    }
    ids_without_patient = [region_id for region_id, row in rows_by_region.items() if not row.get("patient")]
    has_patients = len(ids_without_patient) < len(rows_by_region)
    if has_patients and ids_without_patient:
        logger.warning(
            "%d regions have no patient, such as %s. Each of their images is treated as a separate patient.",
            len(ids_without_patient),
            ids_without_patient[0],
        )
    units = patient_groups if has_patients and len(set(patient_groups.values())) > 1 else region_groups
    if units == region_groups and len(set(image_groups.values())) > 1:
        return units, image_groups
    return units, units
