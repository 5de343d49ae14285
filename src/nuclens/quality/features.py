"""The features available to a ranker. All are invariant to scale and gain; docs/features.md defines them."""

from collections.abc import Iterable

import numpy as np

from nuclens.core.array_types import ColumnTable
from nuclens.segmentation.network.uncertainty import UNCERTAINTY_COLUMNS

NETWORK_AGREEMENT_FEATURES = ("network_iou", "network_inside", "network_covered")
_BASIC_SHAPE_FEATURES = (
    *["relative_size", "relative_length", "relative_width"],
    *["solidity", "circularity", "eccentricity", "on_border"],
)
"""The shape features that derive from the table of nuclei and need no further measurement."""

FEATURE_GROUPS = {
    "network": (*NETWORK_AGREEMENT_FEATURES, *UNCERTAINTY_COLUMNS),
    "shape": (
        *_BASIC_SHAPE_FEATURES,
        *["hull_perimeter_ratio", "mean_pairwise_distance", "polar_spread", "corners", "box_dimension"],
        *["fourier_harmonics", "circle_ratio", "ellipse_error", "erosion_split"],
    ),
    "texture": (
        *["relative_intensity", "relative_range", "entropy"],
        *["glcm_contrast", "glcm_homogeneity", "glcm_energy", "glcm_correlation"],
    ),
    "surroundings": ("band_ratio", "edge_contrast", "contact"),
    "layout": ("nuclei_in_image", "neighbours", "neighbour_distance", "betweenness"),
    "fish": ("fish_count", "fish_per_area", "fish_hull_area", "fish_hull_crosses", "fish_distance"),
}
DEFAULT_FEATURE_GROUPS = ("network", "shape", "texture", "surroundings")
TYPICAL_DIAMETER_COLUMN = "typical_diameter_px"
_RELATIVE_FEATURE_SOURCES = {
    "relative_size": "diameter_px",
    "relative_length": "major_axis_px",
    "relative_width": "minor_axis_px",
}


def list_features(groups: Iterable[str]) -> list[str]:
    """Return the feature names of `groups`, which are keys of `FEATURE_GROUPS`. Repeated keys are ignored."""
    return [name for group in dict.fromkeys(groups) for name in FEATURE_GROUPS[group]]


def find_required_groups(features: Iterable[str]) -> set[str]:
    """Return the groups that must be measured, in addition to the table of nuclei, to obtain `features`."""
    missing_features = set(features) - set(_BASIC_SHAPE_FEATURES)
    return {
        group
        for group, group_features in FEATURE_GROUPS.items()
        if missing_features.intersection(group_features)
    }


def add_relative_features(nucleus_table: ColumnTable) -> ColumnTable:
    """Return `nucleus_table` with additional scale-invariant columns.

    The `relative_` features are the log2 ratios of lengths to the image's typical nuclear diameter, which
    `nucleus_table` must contain. If the table has `fish_count`, `fish_per_area` and `fish_distance` are also
    added.
    """
    features = {
        name: np.log2(np.maximum(nucleus_table[column], 1) / nucleus_table[TYPICAL_DIAMETER_COLUMN])
        for name, column in _RELATIVE_FEATURE_SOURCES.items()
    }
    if "fish_count" in nucleus_table:
        relative_area = 4 ** features["relative_size"]
        features["fish_per_area"] = nucleus_table["fish_count"] / relative_area
        features["fish_distance"] = nucleus_table["fish_distance_px"] / nucleus_table["diameter_px"]
    return nucleus_table | features
