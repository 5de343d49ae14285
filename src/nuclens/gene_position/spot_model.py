"""Estimate the typical single spot of one probe in one image."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from nuclens.core.array_types import Array, ColumnTable
from nuclens.gene_position.clusters import (
    MIN_SINGLE_COUNT,
    are_mostly_clusters,
    find_singles_beside_clusters,
    find_singles_within_clusters,
)
from nuclens.gene_position.order_statistics import NORMAL_MAD, compute_median, find_mode
from nuclens.gene_position.spot_groups import NuclearSpots, find_brightest_rows, group_nuclear_spots
from nuclens.gene_position.zones import SearchedAreas

MIN_DISTINCT_SNR = 11
"""A spot above this SNR is not noise or texture."""
MAX_SPECK_FRACTION = 0.65
"""A spot above this fraction of the typical amplitude is never a speck."""
_MIN_DISTINCT_FRACTION = 0.25
_MIN_MODE_FRACTION = 0.6
"""The typical amplitude is at least this fraction of `estimate_signal_amplitude`."""
_MAX_SINGLE_DEVIATION = 0.75
"""The maximum difference in log amplitude between the typical spot and one that describes it."""
_MIN_SPREAD = 0.15
_DEFAULT_SPREAD = 0.5
_GIVEN_SPREAD = 0.25
_MIN_SPREAD_SAMPLES = 10

_SPECK_DEVIATIONS = 2.6
_MAX_VALLEY_FRACTION = 0.75
_MIN_VALLEY_SAMPLES = 50
_MIN_EXTERIOR_SAMPLES = 15
_MIN_OVERLAPPING_SPECK_FRACTION = 0.3
_VALLEY_BIN_EDGES = np.arange(-1.8, 0.5, 0.1)
_VALLEY_KERNEL = np.array([0.5, 1, 1, 1, 0.5])


@dataclass(frozen=True)
class SpotModel:
    """The typical single spot of one probe in one image.

    Attributes
    ----------
    amplitude, sigma_px, integrated_intensity
        Its peak height, its Gaussian sigma and its sum over all pixels. They are NaN without spots.
    amplitude_spread, intensity_spread
        The standard deviations of the logarithms of `amplitude` and `integrated_intensity`.
    speck_limit
        The fraction of `amplitude` below which a spot does not belong to the population of signals.
    has_unknown_unit
        Whether most signals are clusters, and too few single spots give the intensity of one copy.
        The model then describes a cluster, and the copy numbers are lower bounds.
    """

    amplitude: float = np.nan
    sigma_px: float = np.nan
    integrated_intensity: float = np.nan
    amplitude_spread: float = _DEFAULT_SPREAD
    intensity_spread: float = _DEFAULT_SPREAD
    speck_limit: float = 0
    has_unknown_unit: bool = False


def estimate_spot_model(
    candidates: ColumnTable,
    areas: SearchedAreas,
    sigma_px: float | None,
    single_intensity: float | None = None,
    other_probes: Sequence[ColumnTable] = (),
) -> SpotModel:
    """Estimate the typical single spot from `candidates`, which are sorted by label.

    Parameters
    ----------
    sigma_px, single_intensity
        The sigma and the integrated intensity of a single spot, if they are known.
    other_probes
        The candidates of the image's other probes, which show how narrow a single spot can be.
    """
    spots = group_nuclear_spots(candidates)
    if not len(spots.brightest):
        return SpotModel(sigma_px=sigma_px or np.nan)
    if single_intensity and sigma_px:
        return _create_given_model(spots.table, sigma_px, single_intensity)
    is_single = find_singles_beside_clusters(candidates, spots, areas)
    has_only_clusters = is_single is None and are_mostly_clusters(
        spots, list(map(group_nuclear_spots, other_probes)), areas, sigma_px
    )
    if has_only_clusters:
        is_single = find_singles_within_clusters(spots, areas)
    if is_single is None:
        model = _describe_singles(spots, *_find_typical_signals(spots, candidates, areas))
    else:
        model = _describe_singles(spots, is_single, compute_median(spots.table["amplitude"][is_single]), 0)
    return replace(
        model, sigma_px=sigma_px or model.sigma_px, has_unknown_unit=has_only_clusters and is_single is None
    )


def estimate_signal_amplitude(candidates: ColumnTable) -> float:
    """Return the median amplitude of the brightest of `candidates` in each nucleus, or NaN if there are none.

    In a section many nuclei have no signal, and their brightest candidate is barely detected texture.
    Such nuclei are ignored if enough others have a distinct spot.
    """
    brightest = find_brightest_rows(candidates["label"], candidates["amplitude"])
    distinct = brightest[candidates["snr"][brightest] > MIN_DISTINCT_SNR]
    has_enough = len(distinct) > _MIN_DISTINCT_FRACTION * len(brightest)
    return compute_median(candidates["amplitude"][distinct if has_enough else brightest])


def _create_given_model(spots: ColumnTable, sigma_px: float, single_intensity: float) -> SpotModel:
    # The ratio is 2 pi in a plane, times the axial extent of a spot in a stack.
    volume_factor = compute_median(
        spots["integrated_intensity"] / spots["amplitude"] / spots["fitted_sigma_px"] ** 2
    )
    return SpotModel(
        amplitude=single_intensity / volume_factor / sigma_px**2,
        sigma_px=sigma_px,
        integrated_intensity=single_intensity,
        amplitude_spread=_GIVEN_SPREAD,
        intensity_spread=_GIVEN_SPREAD,
        speck_limit=np.exp(-_SPECK_DEVIATIONS * _GIVEN_SPREAD),
    )


def _find_typical_signals(
    spots: NuclearSpots, candidates: ColumnTable, areas: SearchedAreas
) -> tuple[Array, float, float]:
    """Return the arguments of `_describe_singles`, taking the nuclei's brightest spots to be single ones."""
    log_amplitudes = np.log(spots.table["amplitude"])
    start = np.log(estimate_signal_amplitude(spots.table))
    valley = start + _find_density_minimum(log_amplitudes - start)
    if valley == -np.inf:
        exterior_amplitudes = candidates["amplitude"][candidates["outside_px"] > candidates["tolerance_px"]]
        valley = start + _find_exterior_limit(
            log_amplitudes - start, np.log(exterior_amplitudes) - start, areas
        )
    mode = max(find_mode(log_amplitudes[log_amplitudes > valley], start), start + np.log(_MIN_MODE_FRACTION))
    is_single = (np.abs(log_amplitudes - mode) < _MAX_SINGLE_DEVIATION) & (log_amplitudes > valley)
    if np.count_nonzero(is_single & spots.is_isolated) >= MIN_SINGLE_COUNT:
        is_single &= spots.is_isolated
    elif not is_single.any():
        is_single[spots.brightest] = True
    return is_single, float(np.exp(mode)), float(np.exp(valley))


def _describe_singles(
    spots: NuclearSpots, is_single: Array, amplitude: float, valley_amplitude: float
) -> SpotModel:
    """Return the model of the rows `is_single`. `valley_amplitude` separates them from specks, or is 0."""
    deviations = np.log(spots.table["amplitude"] / amplitude)
    amplitude_spread = _estimate_spread(deviations[is_single & (deviations > 0)])
    # Specks would widen the lower half of the distribution.
    is_single = is_single & (deviations > min(-2 * amplitude_spread, deviations[is_single].max() - 0.01))
    # Without enough isolated spots, overlapping components are taken to be the fragments of one spot.
    intensities = spots.group_intensities[is_single]
    intensity = compute_median(intensities)
    speck_limit = max(np.exp(-_SPECK_DEVIATIONS * amplitude_spread), valley_amplitude / amplitude)
    return SpotModel(
        amplitude=amplitude,
        sigma_px=compute_median(spots.group_sigmas_px[is_single]),
        integrated_intensity=intensity,
        amplitude_spread=amplitude_spread,
        intensity_spread=_estimate_spread(np.log(intensities / intensity)),
        speck_limit=min(speck_limit, MAX_SPECK_FRACTION),
    )


def _find_density_minimum(deviations: Array) -> float:
    """Return the valley below the signals in the `deviations` from their log amplitude, or -inf."""
    if len(deviations) < _MIN_VALLEY_SAMPLES:
        return -np.inf
    counts, edges = np.histogram(deviations, _VALLEY_BIN_EDGES)
    densities = np.convolve(counts, _VALLEY_KERNEL, "same")
    rims = np.minimum(np.maximum.accumulate(densities), np.maximum.accumulate(densities[::-1])[::-1])
    index = int(np.argmax((rims - densities) * (edges[1:] < np.log(_MAX_VALLEY_FRACTION))))
    if rims[index] - densities[index] <= 2 * np.sqrt(rims[index]):
        return -np.inf
    return float(edges[index : index + 2].mean())


def _find_exterior_limit(deviations: Array, exterior_deviations: Array, areas: SearchedAreas) -> float:
    """Return the deviation in log amplitude below which most spots in the nuclei are specks, or -inf.

    Specks are as dense around the nuclei as in them, so this works even if they overlap the signals.
    """
    if len(exterior_deviations) < _MIN_EXTERIOR_SAMPLES:
        return -np.inf
    limits = _VALLEY_BIN_EDGES[np.log(MAX_SPECK_FRACTION) > _VALLEY_BIN_EDGES]
    dim_counts = np.searchsorted(np.sort(deviations), limits)
    speck_counts = (
        np.searchsorted(np.sort(exterior_deviations), limits) * areas.nuclear_px / areas.surrounding_px
    )
    gains = 2 * speck_counts - dim_counts  # The rejected specks minus the rejected signals.
    index = gains.argmax()
    if gains[index] <= 0 or dim_counts[index] < _MIN_OVERLAPPING_SPECK_FRACTION * len(deviations):
        return -np.inf
    return float(limits[index])


def _estimate_spread(deviations: Array) -> float:
    if len(deviations) < _MIN_SPREAD_SAMPLES:
        return _DEFAULT_SPREAD
    return max(compute_median(np.abs(deviations)) / NORMAL_MAD, _MIN_SPREAD)
