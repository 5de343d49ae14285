"""Tell the signals of one probe from specks and from spots outside the nuclei.

A candidate is compared with the image's typical single spot, so the result does not depend on the gain.
"""

import numpy as np

from nuclens.core.array_types import Array, ColumnTable
from nuclens.core.column_table import select_rows
from nuclens.gene_position.copy_counting import count_copies
from nuclens.gene_position.order_statistics import compute_median
from nuclens.gene_position.settings import SpotDetectionSettings
from nuclens.gene_position.spot_columns import Rejection, fill_spot_defaults
from nuclens.gene_position.spot_groups import (
    broadcast_maxima,
)
from nuclens.gene_position.spot_model import MAX_SPECK_FRACTION, MIN_DISTINCT_SNR, SpotModel
from nuclens.gene_position.zones import SearchedAreas

_MIN_CANDIDATES_PER_NUCLEUS = 0.25
_SPARSE_THRESHOLD_FACTOR = 1.5
"""In a channel with fewer candidates, those near the threshold are mostly noise, so it rises by this."""
_MIN_SPECKS_PER_SIGNAL = 0.1
_MIN_DIFFUSE_WIDTH_RATIO = 2.2
"""A faint blob that is this much wider than a single spot is background."""
_MIN_NUCLEUS_BRIGHTNESS = 0.5
"""A nucleus whose spots are all dim, but distinct, lowers its own speck limit down to this fraction."""
_MIN_DEFOCUSED_INTENSITY = 0.85
"""A dim spot with this fraction of a single spot's integrated intensity is a signal that is out of focus."""
_MAX_DEFOCUSED_INTENSITY = 3
"""Defocus conserves the integrated intensity, so a faint blob with this multiple of it is background."""


def classify_spots(
    candidates: ColumnTable, model: SpotModel, areas: SearchedAreas, settings: SpotDetectionSettings
) -> tuple[ColumnTable, float]:
    """Classify `candidates`, which are sorted by label.

    Returns
    -------
    spots : ColumnTable
        The candidates in the nuclei and their margins, with `rejection`, `copies`, `estimated` and
        `relative_intensity`. The fragments of one spot are merged into one row.
    exterior_density : float
        The number of spots per pixel around the nuclei that are as bright as signals.
    """
    relative_intensities = candidates["amplitude"] / model.amplitude
    is_speck = _find_specks(candidates, relative_intensities, model, settings.min_relative_intensity)
    if (
        settings.min_relative_intensity
        and len(is_speck) + 1 < _MIN_CANDIDATES_PER_NUCLEUS * areas.nucleus_count
    ):
        is_speck |= candidates["snr"] < _SPARSE_THRESHOLD_FACTOR * settings.threshold
    is_assigned = _is_within_tolerance(candidates)
    is_surrounding = ~is_speck & (candidates["outside_px"] > candidates["tolerance_px"])
    exterior_density = np.count_nonzero(is_surrounding) / max(areas.surrounding_px, 1)
    # Exterior spots fall into the margin at their own density, so that many of the outermost are rejected.
    margin_rows = np.flatnonzero(is_assigned & ~is_speck & (candidates["outside_px"] > 0))
    exterior_count = round(exterior_density * areas.margin_px)
    rejections = np.where(is_speck, Rejection.SPECK.value, Rejection.NONE.value).astype(object)
    rejections[margin_rows[np.argsort(-candidates["outside_px"][margin_rows])[:exterior_count]]] = (
        Rejection.OUTSIDE.value
    )
    spots = candidates | {"rejection": rejections, "relative_intensity": relative_intensities}
    return count_copies(select_rows(spots, is_assigned), model), exterior_density


def accept_imported_spots(candidates: ColumnTable) -> tuple[ColumnTable, SpotModel]:
    """Return the `candidates` in the nuclei and their margins as one copy each, and their typical spot."""
    spots = fill_spot_defaults(select_rows(candidates, _is_within_tolerance(candidates)))
    return spots, SpotModel(
        amplitude=compute_median(spots["amplitude"]),
        sigma_px=compute_median(spots["fitted_sigma_px"]),
        integrated_intensity=compute_median(spots["integrated_intensity"]),
    )


def _is_within_tolerance(candidates: ColumnTable) -> Array:
    distances_px = candidates["outside_px"] - candidates["outline_offset_px"]
    return np.asarray((distances_px <= candidates["tolerance_px"]) | (candidates["outside_px"] == 0))


def _find_specks(
    candidates: ColumnTable, relative_intensities: Array, model: SpotModel, min_fraction: float
) -> Array:
    """Return which `candidates` are too dim to be signals."""
    if not min_fraction:
        return np.zeros(len(relative_intensities), bool)
    nucleus_maxima = broadcast_maxima(candidates["label"], relative_intensities)
    is_dim = relative_intensities < model.speck_limit
    speck_count = np.count_nonzero(is_dim & (nucleus_maxima >= model.speck_limit))
    brightnesses = np.where(
        candidates["snr"] > MIN_DISTINCT_SNR, nucleus_maxima.clip(_MIN_NUCLEUS_BRIGHTNESS, 1), 1
    )
    is_speck = ~(relative_intensities >= min_fraction * brightnesses)
    is_wide = candidates["fitted_sigma_px"] > _MIN_DIFFUSE_WIDTH_RATIO * model.sigma_px
    is_speck |= (
        is_wide
        & (relative_intensities < MAX_SPECK_FRACTION)
        & (
            (candidates["snr"] < MIN_DISTINCT_SNR)
            | (candidates["integrated_intensity"] > _MAX_DEFOCUSED_INTENSITY * model.integrated_intensity)
        )
    )
    is_speck |= is_dim & (candidates["snr"] < MIN_DISTINCT_SNR)
    if speck_count > _MIN_SPECKS_PER_SIGNAL * np.count_nonzero(~is_dim):
        is_defocused = (
            candidates["integrated_intensity"] > _MIN_DEFOCUSED_INTENSITY * model.integrated_intensity
        ) & (candidates["snr"] > MIN_DISTINCT_SNR)
        is_speck |= is_dim & ~is_defocused
    return np.asarray(is_speck)
