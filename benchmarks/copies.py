"""Measure the error of the mean copy number, for signals that are simulated in real nuclei.

    python benchmarks/copies.py [--tissue real|simulated]

The outlines are the true ones, so the figures cover detection and counting, and not segmentation.
"""

from dataclasses import replace
from typing import Literal

import cyclopts
import numpy as np
from common import read_fish_backgrounds
from technical_studies import magnify_tissue

from nuclens.gene_position.probe_analysis import analyze_channels
from nuclens.gene_position.probe_windows import ProbeChannel
from nuclens.gene_position.settings import SpotDetectionSettings
from nuclens.gene_position.spot_columns import select_signals
from nuclens.gene_position.spot_patterns import measure_spot_patterns
from nuclens.simulation.fish_artifacts import FishConditions, simulate_fish_image

PROBE_NAMES = ["A", "B"]
PIXEL_SIZE_UM = 0.25
"""The nominal pixel size before magnification."""
CLUSTER_RADIUS_UM = 0.7


def analyze_tissue(tissue, conditions, seed, first_settings):
    """Return the `ProbeAnalysis` of a simulated image, and the true number of its first probe's copies."""
    image = simulate_fish_image(tissue, dict.fromkeys(PROBE_NAMES, 0.4), conditions, seed)
    probes = [
        ProbeChannel(name, [image.channels[name]], settings)
        for name, settings in zip(PROBE_NAMES, [first_settings, SpotDetectionSettings()], strict=True)
    ]
    return analyze_channels(tissue.labels, [image.channels["DAPI"]], probes), (
        image.spots["probe"] == "A"
    ).sum()


def measure_error(tissues, factor, conditions, *, has_control=False):
    """Return the relative error of the first probe's copies, in `tissues` that are magnified by `factor`.

    With `has_control`, the single spot is taken from an image without clusters.
    """
    counts = []
    for seed, tissue in enumerate(tissues):
        tissue = magnify_tissue(tissue, factor)
        settings = SpotDetectionSettings()
        if has_control:
            control, _ = analyze_tissue(tissue, replace(conditions, cluster_copies=0), seed + 100, settings)
            settings = SpotDetectionSettings(
                sigma_px=control.calibration["sigma_px"][0],
                single_intensity=control.calibration["integrated_intensity"][0],
            )
        analysis, true_count = analyze_tissue(tissue, conditions, seed, settings)
        signals = select_signals(analysis.spots)
        nuclei = measure_spot_patterns(tissue.labels, signals, PROBE_NAMES, PIXEL_SIZE_UM / factor)
        counts.append((nuclei["copies_A"].sum(), true_count))
    counts = np.array(counts)
    is_counted = np.isfinite(counts[:, 0])
    if not is_counted.any():
        return "lower bound"
    error = f"{np.divide(*counts[is_counted].sum(0)) - 1:+.1%}"
    return error if is_counted.all() else f"{error} or lower bound"


def main(tissue: Literal["real", "simulated"] = "real"):
    tissues = read_fish_backgrounds(tissue, 2)
    print("| Separate copies, 35% cross-talk | 1 | 2 | 4 | 8 |\n" + "|---" * 5 + "|")
    for sigma_px, factor in [(1, 1.2), (2, 1.8), (4, 3)]:
        errors = [
            measure_error(
                tissues,
                factor,
                FishConditions(
                    copies=copies, sigma_px=sigma_px, min_separation_px=4 * sigma_px, crosstalk=0.35
                ),
            )
            for copies in (1, 2, 4, 8)
        ]
        print(f"| Sigma {sigma_px} px | {' | '.join(errors)} |", flush=True)
    print("\n| Copies in two clusters | 6 | 10 | 20 |\n" + "|---" * 4 + "|")
    for sigma_px, factor in [(1.2, 1), (1.5, 2.5)]:
        radius_px = CLUSTER_RADIUS_UM / PIXEL_SIZE_UM * factor
        for fraction, has_control in [(0.3, False), (0.8, False), (1, False), (1, True)]:
            errors = [
                measure_error(
                    tissues,
                    factor,
                    FishConditions(
                        cluster_copies=copies,
                        cluster_radius_px=radius_px,
                        amplified_fraction=fraction,
                        sigma_px=sigma_px,
                        min_separation_px=2 * radius_px,
                    ),
                    has_control=has_control,
                )
                for copies in (6, 10, 20)
            ]
            name = f"{PIXEL_SIZE_UM / factor:g} µm/px, {fraction:.0%} of nuclei"
            if has_control:
                name += ", with --spot-intensity"
            print(f"| {name} | {' | '.join(errors)} |", flush=True)


if __name__ == "__main__":
    cyclopts.run(main)
