"""The names and the order of the output columns. docs/columns.md defines each column."""

from collections.abc import Collection, Iterable, Sequence
from enum import StrEnum
from itertools import permutations

LENGTH_NAMES = ("diameter", "perimeter", "major_axis", "minor_axis")
"""The length measurements. Each has a `_px` column in pixels and a `_um` column in micrometers."""
SHAPE_COLUMNS = (
    *["label", "x_px", "y_px", "area_px", "on_border", "x_um", "y_um", "area_um2"],
    *[f"{name}_{unit}" for unit in ("um", "px") for name in LENGTH_NAMES],
    *["eccentricity", "solidity", "circularity", "contact", "focus"],
)
HASH_COLUMN = "outline_hash"
"""The column that identifies an outline across segmentations. It is stored, but never displayed."""
GRADE_COLUMN = "review_grade"
MANUAL_COLUMN = "is_manual"
"""The stored flag of a corrected nucleus, from which the origin column is derived."""
LEADING_NUCLEUS_COLUMNS = ("image", "label", "x_px", "y_px", "area_px", "on_border", "quality")

STATISTICS = ("mean", "median", "total")
MARKER_MEASURES = (*STATISTICS, "saturated")
COMPARTMENTS = ("", "ring_", "cell_")
"""The column prefixes of the nucleus, the ring around it, and their union."""

RADIAL_COLUMNS = ("edt_px", "edt_um", "nedt", "cedt", "shell")
SPOT_COLUMNS = (
    *["image", "label", "probe", "x_px", "y_px", "edt_px", "nedt", "cedt", "shell", "quality"],
    *["z", "edt_um", "intensity", "snr", "sigma_px", "on_border"],
    *["copies", "estimated", "coincident", "fitted_sigma_px", "integrated_intensity", "relative_intensity"],
    "lower_bound",
)
CONDITION_COLUMNS = (
    *["radius_px", "edge_offset_px", "outline_offset_px", "edge_width_px"],
    *["nuclear_saturation", "nuclear_snr"],
    *["background", "probe_saturation", "masked_fraction", "specks", "exterior_spots", "planted_recovery"],
)
"""The technical conditions that are measured for each nucleus and probe, and averaged in signals.csv."""
SELECTED_COLUMNS = ("image", "label", "sample", "quality", "weight")


class Origin(StrEnum):
    """The source of an outline."""

    AUTOMATIC = "automatic"
    IMPORTED = "imported"
    MANUAL = "manual"


def get_origin_column(sheet_columns: Collection[str]) -> str:
    """Return the name of the column of `Origin` values, which yields to a sample sheet's column."""
    return "outline_origin" if "origin" in sheet_columns else "origin"


def format_marker_column(channel_name: str, measure: str = "mean", compartment: str = "") -> str:
    """Return the column name for one of `MARKER_MEASURES` of a channel, in one of `COMPARTMENTS`."""
    return f"{compartment}{measure}_{channel_name}"


def format_positive_column(threshold_name: str) -> str:
    """Return the name of the column that flags the nuclei at or above a threshold."""
    return f"positive_{threshold_name}"


def list_reserved_columns(
    channel_names: Iterable[str], threshold_names: Iterable[str], probe_names: Sequence[str] = ()
) -> set[str]:
    """Return the column names of the nucleus and count tables, which a sample sheet must not use."""
    probe_pairs = [
        f"{first_probe}_{second_probe}" for first_probe, second_probe in permutations(probe_names, 2)
    ]
    return {
        *SHAPE_COLUMNS,
        *["quality", HASH_COLUMN, GRADE_COLUMN, "outline_origin", "ring_area_px", "cell_area_px"],
        *["nuclei", "area_mm2", "nuclei_per_mm2"],
        *["fish_count", "fish_distance_px", "fish_hull_area", "fish_hull_crosses"],
        *(
            format_marker_column(name, measure, compartment)
            for name in channel_names
            for compartment in COMPARTMENTS
            for measure in MARKER_MEASURES
        ),
        *(
            format_positive_column(name) + suffix
            for name in threshold_names
            for suffix in ("", "_share", "_per_mm2")
        ),
        *(
            f"{count_prefix}_{name}"
            for name in probe_names
            for count_prefix in ("spots", "copies", "lower_bound", "estimated")
        ),
        *(f"distance_{name}_{unit}" for name in (*probe_names, *probe_pairs) for unit in ("px", "um")),
        *(f"ratio_{probe_pair}" for probe_pair in probe_pairs),
    }
