"""Recognize an image whose typical signal is a cluster, and find the single spots that it still has."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nuclens.core.array_types import Array, ColumnTable
from nuclens.gene_position.order_statistics import MODE_BANDWIDTH, compute_median, find_mode
from nuclens.gene_position.spot_groups import NuclearSpots, is_elongated
from nuclens.gene_position.zones import SearchedAreas

_MIN_DEFORMATION = 0.03
"""The elongation of a cluster of about 30 copies. It falls with the square root of their number."""
_MIN_DEFORMED_FRACTION = 0.4
_MIN_UNREFERENCED_DEFORMED_FRACTION = 0.7
_MIN_CLUSTER_SIGMA_DIAMETERS = 0.022
_MIN_COMPARED_NUCLEI = 3
_MIN_WIDTH_RATIO = 1.4
"""Wavelength and probe size make one probe's single spots up to about 1.3 times as wide as another's."""
_MIN_BRIGHT_WIDTH_RATIO = 1.1
_MIN_STRENGTH_RATIO = 2.2
"""Signals this much stronger than another probe's are clusters already at `_MIN_BRIGHT_WIDTH_RATIO`."""

MIN_SINGLE_COUNT = 4
_MAX_SINGLE_INTENSITY_DEVIATION = 0.5
_MIN_CLUSTER_CONTRAST = 1.15
"""The minimum amplitude of a cluster over that of a single spot. A dimmer one is a spot out of focus."""
_SINGLES_PER_NUCLEUS_RANGE = (0.1, 4)
_MIN_SINGLE_SNR = 8
_MAX_SINGLE_WIDTH_FRACTION = 0.87
_MAX_SINGLE_EXTERIOR_FRACTION = 0.6
_CLUSTER_COPY_RANGE = (2, 40)
_MIN_IRREGULAR_FRACTION = 0.4

_CLUSTER_RADIUS_SIGMAS = 7
_MIN_MEMBER_FRACTION = 0.15
_MIN_CLUSTER_MEMBERS = 3
_MIN_CLUSTER_CONCENTRATION = 4
"""The minimum density of components in a cluster, over their mean density in the nuclei."""
_SINGLE_MEMBER_QUANTILE = 0.2
_MAX_MEMBER_INTENSITY_DEVIATION = 0.4
_MIN_RESOLVED_MEMBERS = 0.7
"""The minimum number of isolated components per cluster. Fewer are often pairs that coincide by chance."""


@dataclass(frozen=True)
class SignalShape:
    """The brightest signal of a typical nucleus.

    Attributes
    ----------
    sigma_px
        The sigma of all its components together.
    strength
        Its integrated intensity in units of the noise, up to a constant factor.
    deformed_fraction
        The fraction of the nuclei in which it is measurably different from one round Gaussian.
    """

    sigma_px: float
    strength: float
    deformed_fraction: float


def measure_signal_shape(spots: NuclearSpots) -> SignalShape:
    """Describe the brightest of `spots` in each nucleus. There must be at least one."""
    table = spots.table
    strengths = np.bincount(spots.groups, table["snr"] * table["fitted_sigma_px"])[spots.groups]
    is_deformed = ~spots.is_isolated | is_elongated(table, _MIN_DEFORMATION)
    return SignalShape(
        compute_median(spots.group_sigmas_px[spots.brightest]),
        compute_median(strengths[spots.brightest]),
        float(is_deformed[spots.brightest].mean()),
    )


def are_mostly_clusters(
    spots: NuclearSpots, other_probes: Sequence[NuclearSpots], areas: SearchedAreas, sigma_px: float | None
) -> bool:
    """Return whether the brightest signal of most nuclei is a cluster, judging by its shape.

    A cluster is not a round Gaussian, and is wider than a single spot. That width is `sigma_px`, or else that
    of the narrowest of `other_probes`. Without either, only the size of the nuclei gives a scale.
    """
    shape = measure_signal_shape(spots)
    diameter_px = 2 * np.sqrt(areas.nuclear_px / areas.nucleus_count / np.pi)
    is_extended = bool(shape.sigma_px > _MIN_CLUSTER_SIGMA_DIAMETERS * diameter_px)
    if shape.deformed_fraction < _MIN_DEFORMED_FRACTION:
        return False
    if len(spots.brightest) < _MIN_COMPARED_NUCLEI and not is_extended:
        return False
    reference = min(
        (
            measure_signal_shape(other)
            for other in other_probes
            if 2 * len(other.brightest) >= len(spots.brightest)
        ),
        key=lambda other_shape: other_shape.sigma_px,
        default=None,
    )
    if reference is None:
        if sigma_px is None:
            return is_extended and shape.deformed_fraction > _MIN_UNREFERENCED_DEFORMED_FRACTION
        return shape.sigma_px > _MIN_BRIGHT_WIDTH_RATIO * sigma_px
    is_stronger = shape.strength > _MIN_STRENGTH_RATIO * reference.strength
    min_width_ratio = _MIN_BRIGHT_WIDTH_RATIO if is_stronger else _MIN_WIDTH_RATIO
    return shape.sigma_px > min_width_ratio * (sigma_px or reference.sigma_px)


def find_singles_beside_clusters(
    candidates: ColumnTable, spots: NuclearSpots, areas: SearchedAreas
) -> Array | None:
    """Return which `spots` are single spots, if the brightest ones are mostly clusters of them.

    Dim spots may also be specks beside ordinary signals, and the result is then None. Unlike specks, single
    spots are narrower than the bright ones, few, and confined to the nuclei. In addition, either they
    are a distinct population beside irregular bright spots, or they abound in nuclei without a bright spot.
    `candidates` includes the spots outside the nuclei.
    """
    table = spots.table
    nucleus_count = len(spots.brightest)
    log_intensities = np.log(spots.group_intensities)
    max_log_intensity = compute_median(log_intensities[spots.brightest]) - np.log(_CLUSTER_COPY_RANGE[0])
    is_dim = spots.is_isolated & (log_intensities < max_log_intensity) & (table["snr"] > _MIN_SINGLE_SNR)
    min_count = max(_SINGLES_PER_NUCLEUS_RANGE[0] * nucleus_count, MIN_SINGLE_COUNT)
    if np.count_nonzero(is_dim) < min_count:
        return None
    mode = find_mode(log_intensities[spots.is_isolated], compute_median(log_intensities[is_dim]))
    deviations = log_intensities - mode
    is_single = spots.is_isolated & (np.abs(deviations) < _MAX_SINGLE_INTENSITY_DEVIATION)
    single_count = np.count_nonzero(is_single)
    max_count = _SINGLES_PER_NUCLEUS_RANGE[1] * nucleus_count
    if mode > max_log_intensity or not min_count <= single_count < max_count:
        return None
    is_bright = deviations > np.log(_CLUSTER_COPY_RANGE[0])
    bright_rows = spots.brightest[is_bright[spots.brightest]]
    amplitude, sigma_px, snr = (
        compute_median(table[name][is_single]) for name in ("amplitude", "fitted_sigma_px", "snr")
    )
    is_exterior = (candidates["outside_px"] > candidates["tolerance_px"]) & (
        np.abs(np.log(candidates["integrated_intensity"]) - mode) < _MAX_SINGLE_INTENSITY_DEVIATION
    )
    exterior_count = np.count_nonzero(is_exterior) * areas.nuclear_px / max(areas.surrounding_px, 1)
    if not (
        sigma_px < _MAX_SINGLE_WIDTH_FRACTION * compute_median(spots.group_sigmas_px[bright_rows])
        and compute_median(table["amplitude"][is_bright]) > _MIN_CLUSTER_CONTRAST * amplitude
        and compute_median(deviations[bright_rows]) < np.log(_CLUSTER_COPY_RANGE[1])
        and snr > _MIN_SINGLE_SNR
        and exterior_count < _MAX_SINGLE_EXTERIOR_FRACTION * single_count
    ):
        return None
    amplified_singles = np.count_nonzero(is_single & np.isin(table["label"], table["label"][bright_rows]))
    # A nucleus without a bright spot has at least one other spot, or it would not be among the brightest.
    expected_singles = (nucleus_count - len(bright_rows)) * (1 + amplified_singles / len(bright_rows))
    is_enriched = single_count - amplified_singles > expected_singles + 2 * np.sqrt(expected_singles)
    is_distinct = (
        np.count_nonzero(np.abs(deviations + 4 * MODE_BANDWIDTH) < MODE_BANDWIDTH)
        < np.count_nonzero(np.abs(deviations) < MODE_BANDWIDTH) / 3
    )
    are_irregular = (~spots.is_isolated | is_elongated(table))[bright_rows].mean() > _MIN_IRREGULAR_FRACTION
    return np.asarray(is_single) if is_enriched or (is_distinct and are_irregular) else None


def find_singles_within_clusters(spots: NuclearSpots, areas: SearchedAreas) -> Array | None:
    """Return which `spots` are single spots, if the clusters around the brightest are partly resolved."""
    table = spots.table
    centers = spots.brightest[np.searchsorted(table["label"][spots.brightest], table["label"])]
    radius_px = _CLUSTER_RADIUS_SIGMAS * compute_median(table["fitted_sigma_px"])
    is_member = np.hypot(*(table[name] - table[name][centers] for name in ("y_px", "x_px"))) < radius_px
    is_member &= table["amplitude"] > _MIN_MEMBER_FRACTION * table["amplitude"][centers]
    member_count = np.count_nonzero(is_member) / len(spots.brightest)
    concentration = member_count / (np.pi * radius_px**2) / (len(centers) / areas.nuclear_px)
    is_resolved = is_member & spots.is_isolated
    if (
        member_count < _MIN_CLUSTER_MEMBERS
        or concentration < _MIN_CLUSTER_CONCENTRATION
        or np.count_nonzero(is_resolved) < max(_MIN_RESOLVED_MEMBERS * len(spots.brightest), MIN_SINGLE_COUNT)
    ):
        return None
    intensities = table["integrated_intensity"]
    deviations = np.log(
        intensities / np.quantile(intensities[is_resolved], _SINGLE_MEMBER_QUANTILE, method="lower")
    )
    is_single = is_resolved & (np.abs(deviations) < _MAX_MEMBER_INTENSITY_DEVIATION)
    return np.asarray(is_single)
