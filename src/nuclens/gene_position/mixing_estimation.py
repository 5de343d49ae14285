"""Estimate an image's bleed-through and cross-talk from a sample of its nuclei."""

from collections.abc import Sequence
from itertools import permutations

import numpy as np

from nuclens.core.array_types import Array, ColumnTable
from nuclens.core.column_table import concatenate_tables, select_rows
from nuclens.gene_position.coincidence import find_nearest_spots
from nuclens.gene_position.probe_windows import Detection, GroupWindow, ProbeChannel, detect_candidates
from nuclens.gene_position.spot_model import estimate_signal_amplitude
from nuclens.gene_position.unmixing import (
    MAX_GHOST_DISPLACEMENT_SIGMAS,
    Mixing,
    estimate_bleed_through,
    estimate_crosstalk,
    measure_amplitudes,
    sample_textures,
)

_MIN_SOURCE_FRACTION = 0.5
"""A source of cross-talk has at least this fraction of the amplitude of a typical signal."""
_MIN_GHOST_RATIO = 0.3
_MIN_COMPARED_SPOTS = 8
_CONTROL_OFFSET_SIGMAS = 4
_MAX_PAIR_DISTANCE_SIGMAS = 2.2


def estimate_mixing(
    windows: Sequence[GroupWindow], channels: Sequence[ProbeChannel]
) -> tuple[Mixing, list[list[Detection] | None]]:
    """Return the mixing of `channels`, and their detections in each of `windows` if those remain valid.

    Cross-talk is measured at the spots, which are detected for that purpose without the bleed-through.
    """
    textures = [
        sample_textures([pixels.stack for pixels in (window.nuclear, *window.channels)], window.zones)
        for window in windows
    ]
    nuclear_texture, *channel_textures = np.hstack(textures)
    bleed_through = np.array(
        [estimate_bleed_through(nuclear_texture, texture) for texture in channel_textures]
    )
    mixing = Mixing(bleed_through, np.zeros((len(channels), len(channels))), np.zeros(len(channels)))
    detections = [
        [detect_candidates(window, channel, index, mixing) for index, channel in enumerate(channels)]
        for window in windows
    ]
    crosstalk = np.zeros_like(mixing.crosstalk)
    ghost_fractions = np.zeros(len(channels))
    for target, source in permutations(range(len(channels)), 2):
        pair_tables, amplitudes = zip(
            *(_pair_amplitudes(by_channel[source], by_channel[target]) for by_channel in detections),
            strict=True,
        )
        pairs = concatenate_tables(pair_tables)
        independent_amplitudes = np.concatenate(amplitudes)
        crosstalk[target, source] = estimate_crosstalk(pairs, independent_amplitudes)
        if not crosstalk[target, source]:
            ghost_fraction = _measure_ghost_fraction(pairs, len(independent_amplitudes))
            ghost_fractions[target] = max(ghost_fractions[target], ghost_fraction)
    mixing = Mixing(bleed_through, crosstalk, ghost_fractions)
    return mixing, [None] * len(windows) if crosstalk.any() else list(detections)


def _measure_ghost_fraction(pairs: ColumnTable, independent_count: int) -> float:
    """Return the fraction of the target's spots that are a dimmer spot at the position of a source."""
    is_coincident = pairs["displacement"] < MAX_GHOST_DISPLACEMENT_SIGMAS
    ratios = pairs["target"][is_coincident] / pairs["source"][is_coincident]
    ghost_count = np.count_nonzero((ratios > _MIN_GHOST_RATIO) & (ratios < 1))
    return ghost_count / max(len(ratios) + independent_count, _MIN_COMPARED_SPOTS)


def _pair_amplitudes(source: Detection, target: Detection) -> tuple[ColumnTable, Array]:
    """Return the two arguments of `estimate_crosstalk` for one window."""
    sources, targets = (_select_bright_spots(detection.candidates) for detection in (source, target))
    offsets_px = _CONTROL_OFFSET_SIGMAS * sources["fitted_sigma_px"]
    displacements = find_nearest_spots(sources, target.candidates)[0] / sources["fitted_sigma_px"]
    pairs = {
        "displacement": np.where(displacements < _MAX_PAIR_DISTANCE_SIGMAS, displacements, np.nan),
        "source": measure_amplitudes(source.stack, sources),
        "target": measure_amplitudes(target.stack, sources),
        "control": measure_amplitudes(target.stack, sources | {"x_px": sources["x_px"] + offsets_px}),
        "saturated": sources["saturated"],
    }
    independent_targets = select_rows(
        targets, find_nearest_spots(targets, sources)[0] > targets["fitted_sigma_px"]
    )
    return pairs, measure_amplitudes(target.stack, independent_targets)


def _select_bright_spots(candidates: ColumnTable) -> ColumnTable:
    inside = select_rows(candidates, (candidates["outside_px"] == 0) & (candidates["amplitude"] > 0))
    return select_rows(inside, inside["amplitude"] > _MIN_SOURCE_FRACTION * estimate_signal_amplitude(inside))
