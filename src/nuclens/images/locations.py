"""The position of an image in an experiment: its plate, well, site and time point."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from string import ascii_uppercase
from typing import NamedTuple, Self

from nuclens.core.sequences import count_common_prefix

LOCATION_COLUMNS = ("plate", "well", "site", "time_point")

_ROW_NAMES = (*ascii_uppercase, *(f"A{letter}" for letter in "ABCDEF"))
_MAX_COLUMN_COUNT = 48
_WELL_PATTERN = re.compile(
    r"(?:well)?[ _-]*(?:r(?P<row_number>\d\d?)[ _.-]?c|(?P<row_name>[a-z]{1,2})[ _./\\-]*)"
    r"(?P<column>\d{1,3})",
    re.IGNORECASE,
)
_SITE_REGEX = r"[ _-]?(?:s|f|fld|fov|site|field)[ _-]?(?P<site>\d+)"
_TIME_REGEX = r"(?:time[ _-]?point|time|t)[ _-]?(\d+)"
_LABELED_WELL_PATTERN = re.compile(
    rf"(?<![a-z])well[ _-]?(?P<well>[a-z]{{1,2}}[ _-]?\d\d?)(?!\d)(?:{_SITE_REGEX})?", re.IGNORECASE
)
_BARE_WELL_PATTERN = re.compile(rf"(?<![a-z\d])(?P<well>[a-p]\d\d){_SITE_REGEX}", re.IGNORECASE)
_TIME_PATTERN = re.compile(rf"(?<![a-z]){_TIME_REGEX}", re.IGNORECASE)


class Well(NamedTuple):
    """The zero-based row and column of a well, in a plate of up to 1,536 wells."""

    row: int
    column: int

    @classmethod
    def from_text(cls, text: str) -> Self | None:
        """Parse a well such as `A1`, `A01`, `A/1`, `A - 01` or `r01c01`, or return None."""
        match = _WELL_PATTERN.fullmatch(text.strip(" _.-"))
        if match is None:
            return None
        row_name = (match["row_name"] or "").upper()
        row = _ROW_NAMES.index(row_name) if row_name in _ROW_NAMES else int(match["row_number"] or 0) - 1
        column = int(match["column"]) - 1
        return cls(row, column) if 0 <= row < len(_ROW_NAMES) and 0 <= column < _MAX_COLUMN_COUNT else None

    @property
    def row_name(self) -> str:
        """The letter of the row."""
        return _ROW_NAMES[self.row]

    @property
    def name(self) -> str:
        """The canonical name, such as `A01`."""
        return f"{self.row_name}{self.column + 1:02}"


@dataclass(frozen=True)
class ImageLocation:
    """Where and when an image was acquired. An unknown value is empty.

    Attributes
    ----------
    plate
        The part of the path that distinguishes the plate from the others of the run.
    well
        The name of the well, such as `A01`.
    site, time_point
        The numbers in the file name without padding, or the indices within the file.
    """

    plate: str = ""
    well: str = ""
    site: str = ""
    time_point: str = ""


def create_location(directory: Path, plate: str, well: str, site: str, time_point: str) -> ImageLocation:
    """Return the location of an image in `directory`, from the text of each field in its name.

    A field may include its label, as in `_s01`. `plate` becomes a path, which `shorten_plate_names` reduces.
    """
    if not time_point and _TIME_PATTERN.fullmatch(directory.name):
        time_point = directory.name
    if well.isdecimal():  # Columbus writes three digits each for the row and the column.
        well = f"r{int(well[:3])}c{int(well[3:])}"
    parsed_well = Well.from_text(well)
    return ImageLocation(
        (get_plate_directory(directory) / plate.strip(" _.-")).as_posix() if parsed_well else "",
        parsed_well.name if parsed_well else "",
        _format_number(site),
        _format_number(time_point),
    )


def get_plate_directory(directory: Path) -> Path:
    """Return the absolute path of `directory`, without trailing directories for one well or time point."""
    directory = directory.absolute()
    while _TIME_PATTERN.fullmatch(directory.name) or (
        Well.from_text(directory.name) and not re.fullmatch(r"p\d+", directory.name, re.IGNORECASE)
    ):
        directory = directory.parent
    return directory


def infer_locations(images: Sequence[tuple[Path, str]]) -> list[ImageLocation]:
    """Return the location of each `(directory, name)` pair of `images` that no naming scheme covers.

    A name has a well if it contains the word "well", or a well and a site as in `B02_s1`. The second form
    also fits patients and sections, such as `P01_s1`, so it requires wells in at least two rows.
    """
    bare_matches = [_BARE_WELL_PATTERN.search(name) for _, name in images]
    has_several_rows = len({match["well"][0].upper() for match in bare_matches if match}) > 1
    locations = []
    for (directory, name), bare_match in zip(images, bare_matches, strict=True):
        match = _LABELED_WELL_PATTERN.search(name) or (bare_match if has_several_rows else None)
        if match is None:
            locations.append(ImageLocation())
            continue
        time_match = _TIME_PATTERN.search(name, match.end())
        fields = (
            name[: match.start()],
            match["well"],
            match["site"] or "",
            time_match[1] if time_match else "",
        )
        locations.append(create_location(directory, *fields))
    return locations


def shorten_plate_names(locations: Sequence[ImageLocation]) -> list[ImageLocation]:
    """Remove the leading path components that all plates share. The name of an only plate becomes empty."""
    components_by_plate = {
        location.plate: location.plate.split("/") for location in locations if location.plate
    }
    if not components_by_plate:
        return list(locations)
    prefix_length = count_common_prefix(list(components_by_plate.values()))
    if len(components_by_plate) > 1:
        prefix_length = min(prefix_length, *(len(parts) - 1 for parts in components_by_plate.values()))
    names = {plate: "/".join(parts[prefix_length:]) for plate, parts in components_by_plate.items()}
    return [replace(location, plate=names.get(location.plate, "")) for location in locations]


def parse_field_number(text: str) -> int | None:
    """Return the first number in `text`, such as 3 for `_z003`, or None if there is none."""
    match = re.search(r"\d+", text)
    return int(match[0]) if match else None


def _format_number(text: str) -> str:
    number = parse_field_number(text)
    return "" if number is None else str(number)
