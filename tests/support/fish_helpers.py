"""Simulate and analyze FISH images in true outlines, so that no test depends on a segmenter."""

from functools import cache

import numpy as np
import pandas as pd

from nuclens.core.filters import blur_gaussian
from nuclens.gene_position.probe_analysis import analyze_channels
from nuclens.gene_position.probe_windows import ProbeChannel
from nuclens.gene_position.settings import SpotDetectionSettings
from nuclens.gene_position.spot_columns import select_signals
from nuclens.gene_position.spot_patterns import measure_spot_patterns
from nuclens.simulation import Tissue, simulate_specimen
from nuclens.simulation.fish_artifacts import FishConditions, simulate_fish_image


@cache
def make_tissue(diameter_px=34, diameters_per_side=9, seed=0):
    shape = (round(diameter_px * diameters_per_side),) * 2
    specimen = simulate_specimen(np.random.default_rng(seed), shape, diameter_px, "tumour")
    return Tissue(blur_gaussian(specimen.image, 1.2), specimen.labels)


def simulate_channels(tissue, probe_names="A", mean_cedt=0.5, seed=0, **conditions):
    return simulate_fish_image(
        tissue, dict.fromkeys(probe_names, mean_cedt), FishConditions(**conditions), seed
    )


def analyze_image(labels, channels, pixel_size_um=None):
    """Return the accepted spots, the table of nuclei and the calibration of `channels` with DAPI."""
    probes = [
        ProbeChannel(name, [plane], SpotDetectionSettings())
        for name, plane in channels.items()
        if name != "DAPI"
    ]
    analysis = analyze_channels(labels, [channels["DAPI"]], probes, correct_outlines=False)
    signals = select_signals(analysis.spots)
    nuclei = measure_spot_patterns(labels, signals, [probe.name for probe in probes], pixel_size_um)
    return pd.DataFrame(signals), pd.DataFrame(nuclei), pd.DataFrame(analysis.calibration).set_index("probe")
