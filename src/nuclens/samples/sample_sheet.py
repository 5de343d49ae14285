"""Loading of a sample sheet and region files, and their validation against the input images."""

import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from nuclens.core.errors import InputError, UsageError
from nuclens.images.discovery import ImageSource
from nuclens.images.locations import LOCATION_COLUMNS
from nuclens.images.name_matching import ImageReferenceResolver
from nuclens.io.files import find_files, normalize_name
from nuclens.io.spreadsheets import normalize_heading, read_spreadsheet
from nuclens.samples.location_matching import RowMatcher
from nuclens.samples.sample_table import SampleTable

# Shapely is slow to import, so it is loaded only for runs that have regions.
if TYPE_CHECKING:
    from shapely.geometry.base import BaseGeometry

    from nuclens.samples.regions import RegionAnnotation

logger = logging.getLogger(__name__)

_SheetRow = dict[str, str]

_SAMPLE_COLUMNS = ("sample", "patient", "group")
_STANDARD_COLUMNS = ("image", "region", *_SAMPLE_COLUMNS)
_REGION_FILE_SUFFIXES = {".geojson", ".json", ".geojson.gz"}
_MAX_LISTED_SELECTORS = 40


class SampleOptions(Protocol):
    """The settings that `load_sample_table` reads."""

    @property
    def samples(self) -> Path | None:
        """The path of the sample sheet."""

    @property
    def regions(self) -> Path | None:
        """The path of a GeoJSON file, or of a directory with one file per image."""

    @property
    def include(self) -> Collection[str]:
        """The names or classes of the regions to which the analysis is restricted."""

    @property
    def exclude(self) -> Collection[str]:
        """The names or classes of the regions that are excluded from the analysis."""


def load_sample_table(sources: Sequence[ImageSource], settings: SampleOptions) -> SampleTable:
    """Load the sample sheet and the regions that `settings` specify for the images `sources`.

    Raises
    ------
    UsageError
        If a file is invalid, a row or region file matches no image, or `include` or `exclude` matches no
        region.
    """
    if settings.regions is None:
        return load_sample_sheet(sources, settings.samples, {})
    from nuclens.samples.regions import compute_included_area, merge_regions_by_name

    annotations_by_image = _load_region_files(settings.regions, sources)
    _check_region_selectors([*settings.include, *settings.exclude], annotations_by_image)
    if settings.include and (missing_ids := _list_missing_ids(sources, annotations_by_image)):
        raise UsageError(
            f"--include requires regions for every image, but {settings.regions} has none "
            f"for '{missing_ids[0]}'."
        )

    regions = {}
    included_areas = {}
    for image_id, annotations in annotations_by_image.items():
        regions[image_id] = merge_regions_by_name(annotations)
        included_area = compute_included_area(annotations, settings.include, settings.exclude)
        if included_area is None:
            continue
        included_areas[image_id] = included_area
        if included_area.is_empty:
            logger.warning(
                "%s: no region is included, so no nuclei are counted. Check --include and --exclude.",
                image_id,
            )
    return replace(load_sample_sheet(sources, settings.samples, regions), included_areas=included_areas)


def load_sample_sheet(
    sources: Sequence[ImageSource],
    sheet_path: Path | None,
    regions: dict[str, dict[str, BaseGeometry]],
    *,
    allow_unmatched_rows: bool = False,
) -> SampleTable:
    """Read a sample sheet and assign its rows to images and regions.

    Parameters
    ----------
    sources
        The images to which the `image` or `well` column refers.
    sheet_path
        A text table or an Excel workbook, or None for a table without rows.
    regions
        The region geometries, by image id and region name.
    allow_unmatched_rows
        Whether a row that matches no image causes a warning instead of an error.

    Raises
    ------
    UsageError
        If the sheet is unreadable, or a row is ambiguous, duplicated or refers to an unknown image or region.
    """
    matcher = RowMatcher(sources)
    if sheet_path is None:
        columns = ["region", *matcher.location_columns] if regions else matcher.location_columns
        return SampleTable(columns, {}, regions, locations=matcher.locations)
    header, rows_by_number = _read_sheet_rows(sheet_path, matcher.location_columns)
    multi_file_ids = {source.id for source in sources if len(source.files) > 1}
    region_keys = {image_id: set(map(normalize_name, names)) for image_id, names in regions.items()}
    rows_by_image: dict[str, dict[str, _SheetRow]] = {}
    unmatched_references = []
    for row_number, sheet_row in rows_by_number.items():
        context = f"{sheet_path}, row {row_number}"
        image_ids = matcher.find_images(sheet_row, context, required=not allow_unmatched_rows)
        if not image_ids:
            unmatched_references.append(sheet_row.get("image") or sheet_row["well"])
        region = sheet_row.get("region", "")
        for image_id in image_ids:
            row = matcher.complete_row(sheet_row, image_id)
            rows_by_region = rows_by_image.setdefault(image_id, {})
            previous_row = rows_by_region.get(normalize_name(region))
            # A sheet may have one row per file of a multi-file image.
            if previous_row and image_id in multi_file_ids and _differ_only_in_image(previous_row, row):
                continue
            _check_row_region(context, image_id, region, rows_by_region, region_keys.get(image_id))
            rows_by_region[normalize_name(region)] = row

    if unmatched_references and not rows_by_image:
        if allow_unmatched_rows:
            raise UsageError(
                f"{sheet_path}: no row matches an annotated image. Use the names of the ground-truth masks."
            )
        raise UsageError(
            f"{sheet_path}: no row names a well that has images. `nuclens inspect` lists the wells."
        )
    if unmatched_references:
        logger.warning(
            "%s: %d rows match no %s, such as '%s'.",
            sheet_path,
            len(unmatched_references),
            "annotated image" if allow_unmatched_rows else "imaged well",
            unmatched_references[0],
        )
    if missing_ids := _list_missing_ids(sources, rows_by_image):
        logger.warning(
            "%s has no row for %d of the images, such as '%s'. Their sample columns are empty.",
            sheet_path,
            len(missing_ids),
            missing_ids[0],
        )
    columns = ["region"] if "region" in header or regions else []
    columns += [name for name in _SAMPLE_COLUMNS if name in header]
    columns += [name for name in header if name not in _STANDARD_COLUMNS]
    columns += [name for name in matcher.location_columns if name not in header]
    return SampleTable(columns, rows_by_image, regions, locations=matcher.locations)


def _list_missing_ids(sources: Sequence[ImageSource], present_ids: Collection[str]) -> list[str]:
    return [source.id for source in sources if source.id not in present_ids and not source.error]


def _read_sheet_rows(
    sheet_path: Path, location_columns: Collection[str]
) -> tuple[list[str], dict[int, _SheetRow]]:
    """Return the header, with lowercase standard and location columns, and the rows by their number."""
    header, cells_by_number = read_spreadsheet(
        sheet_path, ["image", "well"] if "well" in location_columns else ["image"]
    )
    known_columns = {
        *_STANDARD_COLUMNS,
        *(LOCATION_COLUMNS if "well" in location_columns else location_columns),
    }
    header = [
        normalize_heading(name) if normalize_heading(name) in known_columns else name for name in header
    ]
    for name, count in Counter(map(str.casefold, header)).items():
        if count > 1:
            raise UsageError(
                f"{sheet_path}: {count} columns have the heading '{name}'. Rename or remove the duplicates."
            )
    rows = {number: dict(zip(header, cells, strict=True)) for number, cells in cells_by_number.items()}
    for column in _SAMPLE_COLUMNS:
        if column in header:
            _unify_spellings(sheet_path, column, list(rows.values()))
    return header, rows


def _unify_spellings(sheet_path: Path, column: str, rows: list[_SheetRow]) -> None:
    """Replace the variants of a group name, such as Tumor and tumor, by the most frequent spelling in place.

    Variants of any other value raise `UsageError`, because AA and Aa may be distinct genotypes, and p1 and P1
    distinct patients.
    """
    counts_by_key: dict[str, Counter[str]] = {}
    for row in rows:
        key = unicodedata.normalize("NFKC", row[column]).casefold().rstrip(".")
        counts_by_key.setdefault(key, Counter())[row[column]] += 1
    replacements = {}
    for key, spelling_counts in counts_by_key.items():
        canonical_spelling, *variants = (spelling for spelling, _ in spelling_counts.most_common())
        is_group_word = column == "group" and re.fullmatch(r"[^\W\d_]{4,}", key)
        if variants and not is_group_word:
            raise UsageError(
                f"{sheet_path}: the column '{column}' contains both '{canonical_spelling}' and "
                f"'{variants[0]}'. Use one spelling, or values that differ in more than case."
            )
        for variant in variants:
            logger.warning(
                "%s: %s '%s' is interpreted as '%s'.", sheet_path, column, variant, canonical_spelling
            )
            replacements[variant] = canonical_spelling
    for row in rows:
        row[column] = replacements.get(row[column], row[column])


def _differ_only_in_image(first_row: _SheetRow, second_row: _SheetRow) -> bool:
    return [column for column, value in first_row.items() if value != second_row[column]] == ["image"]


def _check_row_region(
    context: str,
    image_id: str,
    region: str,
    assigned_regions: Collection[str],
    defined_regions: Collection[str] | None,
) -> None:
    """Check the `region` of a row against the previous rows and the normalized regions of its image."""
    if normalize_name(region) in assigned_regions:
        subject = f"region '{region}' of '{image_id}'" if region else f"'{image_id}'"
        raise UsageError(f"{context}: {subject} is listed twice. Remove one of the rows.")
    if defined_regions is None:
        if assigned_regions:
            raise UsageError(
                f"{context}: '{image_id}' has several regions. Pass their outlines with --regions."
            )
    elif region and normalize_name(region) not in defined_regions:
        raise UsageError(
            f"{context}: '{image_id}' has no region '{region}'. Use a name from its GeoJSON file."
        )


def _load_region_files(path: Path, sources: Sequence[ImageSource]) -> dict[str, list[RegionAnnotation]]:
    """Return the annotations by image id. One file applies to all time points of a scene."""
    from nuclens.samples.regions import check_region_bounds, read_regions

    resolver = ImageReferenceResolver(sources)
    sources_by_id = {source.id: source for source in sources}
    annotations_by_image: dict[str, list[RegionAnnotation]] = {}
    for file, root in find_files([path], _REGION_FILE_SUFFIXES).items():
        reference = file.relative_to(root).as_posix().removesuffix(".gz").rpartition(".")[0]
        image_ids = resolver.resolve_reference(reference, str(file))
        if len({sources_by_id[image_id].scene_index for image_id in image_ids}) > 1:
            raise UsageError(
                f"{file}: the image has several scenes. Name the file after one of them, "
                f"such as {image_ids[0]}.geojson."
            )
        if duplicate_ids := annotations_by_image.keys() & image_ids:
            raise UsageError(f"{file}: '{min(duplicate_ids)}' already has a region file. Remove one.")
        annotations = read_regions(file)
        annotations_by_image |= dict.fromkeys(image_ids, annotations)
        # An unreadable image is reported when the batch processes it.
        with suppress(InputError), sources_by_id[image_ids[0]].open_image() as image:
            check_region_bounds(file, annotations, image.info.shape)
    if not annotations_by_image:
        raise UsageError(
            f"{path} contains no GeoJSON file. Pass a directory with one file per image to --regions."
        )
    return annotations_by_image


def _check_region_selectors(
    selectors: Sequence[str], annotations_by_image: Mapping[str, list[RegionAnnotation]]
) -> None:
    valid_selectors = dict.fromkeys(
        selector
        for annotations in annotations_by_image.values()
        for annotation in annotations
        for selector in annotation.selectors
    )
    for selector in selectors:
        if normalize_name(selector) not in map(normalize_name, valid_selectors):
            choices = ", ".join(list(valid_selectors)[:_MAX_LISTED_SELECTORS])
            raise UsageError(f"No region has the name or class '{selector}'. Choose from {choices}.")
