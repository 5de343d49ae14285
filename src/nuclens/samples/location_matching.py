"""Matching of a sample sheet's rows to images, by name or by plate, well, site and time point."""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property

from nuclens.core.errors import UsageError
from nuclens.images.discovery import ImageSource
from nuclens.images.locations import LOCATION_COLUMNS, Well
from nuclens.images.name_matching import ImageReferenceResolver
from nuclens.io.files import normalize_name

_NUMBER_PATTERN = re.compile(r"(?:s|f|t|site|field|fld)?[ _]?(\d+(?:[.,]0+)?(?:e\+?0\d)?)", re.IGNORECASE)


class RowMatcher:
    """Finds the images among `sources` to which a row applies.

    Attributes
    ----------
    locations
        The location of each image, by id.
    location_columns
        The location columns that the images have. A time point counts only if there are several.
    """

    def __init__(self, sources: Sequence[ImageSource]) -> None:
        self._sources = sources
        self.locations = {source.id: source.location for source in sources}
        self._ids_by_well: dict[str, list[str]] = {}
        for source in sources:
            self._ids_by_well.setdefault(source.location.well, []).append(source.id)
        values = {name: {getattr(source.location, name) for source in sources} for name in LOCATION_COLUMNS}
        self.location_columns = [
            name
            for name in LOCATION_COLUMNS
            if any(values[name]) and (name != "time_point" or len(values[name]) > 1)
        ]

    def find_images(self, row: Mapping[str, str], error_prefix: str, *, required: bool) -> list[str]:
        """Return the ids of the images that the `image` of `row` names, or its `well` if it has no `image`.

        A number as `site` or `time_point` selects among these images. A well without images is not an error,
        because a plate map often lists wells that were not imaged.

        Raises
        ------
        UsageError
            If the row is ambiguous, or if it is `required` and names neither an image nor a well. The message
            starts with `error_prefix`.
        """
        key_column = "image" if "image" in row else "well"
        reference = row[key_column]
        if not reference:
            raise UsageError(
                f"{error_prefix}: the {key_column} cell is empty. Fill it in, or remove the row."
            )
        well = Well.from_text(reference) if "well" in self.location_columns else None
        if key_column == "image":
            image_ids = self._resolver.resolve_reference(
                reference, error_prefix, required=required and not well
            )
            if image_ids or not well:
                # For a named image, a number that selects nothing is an ordinary value, such as hours.
                return self._select_by_numbers(image_ids, row) or image_ids
        if not well:
            raise UsageError(f"{error_prefix}: '{reference}' is not a well. Write it as A1, A01 or A/1.")
        return self._select_by_numbers(self._find_well(well, row.get("plate", ""), error_prefix), row)

    def complete_row(self, row: Mapping[str, str], image_id: str) -> dict[str, str]:
        """Return `row` with an `image`, and the location of `image_id` in blank or equivalent cells."""
        values = {"image": row.get("well", ""), **row}
        for column in self.location_columns:
            value = getattr(self.locations[image_id], column)
            cell = row.get(column, "")
            well = Well.from_text(cell) if column == "well" else None
            if column in row and (not cell or (well.name if well else _parse_number(cell)) == value):
                values[column] = value
        return values

    @cached_property
    def _resolver(self) -> ImageReferenceResolver:
        return ImageReferenceResolver(self._sources)

    def _find_well(self, well: Well, plate: str, error_prefix: str) -> list[str]:
        plates_by_id = {
            image_id: self.locations[image_id].plate for image_id in self._ids_by_well.get(well.name, [])
        }
        plates = list(dict.fromkeys(plates_by_id.values()))
        if (key := normalize_name(plate)) and "plate" in self.location_columns:
            plates = [name for name in plates if normalize_name(name) == key] or [
                name for name in plates if f"/{key}/" in f"/{normalize_name(name)}/"
            ]
        if len(plates) > 1:
            raise UsageError(
                f"{error_prefix}: the well {well.name} is in both '{plates[0]}' and '{plates[1]}'. "
                "Add a column 'plate' with these names."
            )
        return [image_id for image_id, name in plates_by_id.items() if name in plates]

    def _select_by_numbers(self, image_ids: list[str], row: Mapping[str, str]) -> list[str]:
        for column in ("site", "time_point"):
            if column in self.location_columns and (number := _parse_number(row.get(column, ""))):
                image_ids = [
                    image_id for image_id in image_ids if getattr(self.locations[image_id], column) == number
                ]
        return image_ids


def _parse_number(cell: str) -> str | None:
    match = _NUMBER_PATTERN.fullmatch(cell)
    return str(int(float(match[1].replace(",", ".")))) if match else None
