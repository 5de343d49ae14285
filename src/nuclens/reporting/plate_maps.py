"""The heat maps of a plate: the number of nuclei and their mean quality, by well."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from nuclens.images.locations import Well
from nuclens.pipeline.run_summary import RunSummary
from nuclens.runs.manifest import ImageRecord, ProcessedImage

_PLATE_FORMATS = ((8, 12), (16, 24), (32, 48))
"""The numbers of rows and columns of the standard plates."""


@dataclass(frozen=True)
class WellCell:
    """One well of a heat map.

    Attributes
    ----------
    value
        The mapped quantity, or None if the well has no result.
    level
        The position of `value` on the color scale, from 0 to 1.
    image_count, failure_count
        The numbers of processed and of failed images.
    """

    name: str
    value: float | None
    level: float
    image_count: int
    failure_count: int


@dataclass(frozen=True)
class PlateMap:
    """A heat map, whose `rows` have None for a well without images. The color scale is 0 to `upper_limit`."""

    title: str
    number_format: str
    upper_limit: float
    rows: dict[str, list[WellCell | None]]


def build_plate_maps(summary: RunSummary) -> dict[str, list[PlateMap]]:
    """Return the two heat maps of each plate, by its name. All plates share one color scale."""
    plates: dict[str, dict[Well, list[ImageRecord]]] = defaultdict(lambda: defaultdict(list))
    for record in summary.run.manifest.inputs:
        if well := Well.from_text(record.location.well):
            plates[record.location.plate][well].append(record)
    nucleus_counts = summary.distributions.nucleus_counts
    quality_sums = summary.distributions.quality_sums

    def compute_mean_count(image_ids: list[str]) -> float | None:
        return sum(nucleus_counts[image_id] for image_id in image_ids) / len(image_ids) if image_ids else None

    def compute_mean_quality(image_ids: list[str]) -> float | None:
        nucleus_count = sum(nucleus_counts[image_id] for image_id in image_ids)
        return (
            sum(quality_sums[image_id] for image_id in image_ids) / nucleus_count if nucleus_count else None
        )

    mean_counts = [
        compute_mean_count(_list_processed_ids(records))
        for wells in plates.values()
        for records in wells.values()
    ]
    max_count = max(filter(None, mean_counts), default=1)
    return {
        name: [
            PlateMap(
                "Nuclei per image", "%.0f", max_count, _build_rows(wells, compute_mean_count, max_count)
            ),
            PlateMap("Mean quality", "%.2f", 1, _build_rows(wells, compute_mean_quality, 1)),
        ]
        for name, wells in plates.items()
    }


def _list_processed_ids(records: list[ImageRecord]) -> list[str]:
    return [record.id for record in records if isinstance(record, ProcessedImage)]


def _build_rows(
    wells: Mapping[Well, list[ImageRecord]],
    compute_value: Callable[[list[str]], float | None],
    upper_limit: float,
) -> dict[str, list[WellCell | None]]:
    def build_cell(well: Well) -> WellCell | None:
        if well not in wells:
            return None
        image_ids = _list_processed_ids(wells[well])
        value = compute_value(image_ids)
        return WellCell(
            well.name, value, (value or 0) / upper_limit, len(image_ids), len(wells[well]) - len(image_ids)
        )

    row_count, column_count = next(
        size for size in _PLATE_FORMATS if all(well.row < size[0] and well.column < size[1] for well in wells)
    )
    return {
        Well(row, 0).row_name: [build_cell(Well(row, column)) for column in range(column_count)]
        for row in range(row_count)
    }
