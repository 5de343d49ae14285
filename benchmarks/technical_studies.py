"""Measure how often a technical difference between two groups gives a false verdict, from images to verdicts.

    python benchmarks/technical_studies.py [--tissue real|simulated] [--kinds KIND...] [--true-outlines]

Each of 16 patients has one image of nuclei, into which FISH spots are simulated once for each condition. All
images go through `segment` and `fish` with default settings. A study then splits the patients at random into
8 reference patients and 8 tumours, whose images come from different conditions. Studies share images, so they
are not independent. `--true-outlines` uses `measure` with the outlines in which the spots were placed.
"""

from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Literal

import cv2
import cyclopts
import numpy as np
import pandas as pd
from common import read_fish_backgrounds

import nuclens
from nuclens.gene_position.comparison import Verdict, compare_positions
from nuclens.gene_position.technical_bias import estimate_biases
from nuclens.io.writers.ome_tiff import write_ome_tiff
from nuclens.pipeline.run_summary import summarize_run
from nuclens.simulation import Tissue
from nuclens.simulation.fish_artifacts import FishConditions, simulate_fish_image

PATIENT_COUNT = 16
PATIENT_STD = 0.02
NULL_CEDT = 0.35
TRUE_SHIFT = 0.08
PIXEL_SIZE_UM = 0.25
MAX_SIDE_PX = 768
CLEAN = FishConditions()
MODERATE = FishConditions(
    bleed_through=0.1,
    specks=1,
    granules=2,
    nuclear_overexposure=0.6,
    nuclear_defocus_px=1,
    hot_pixel_fraction=1e-4,
)
# A variant is (conditions, magnification of the nuclei, shift of the gene).
REFERENCE = (CLEAN, 1, 0)


def vary_field(name, values):
    return {f"{name} {value}": (REFERENCE, (replace(CLEAN, **{name: value}), 1, 0)) for value in values}


DESIGNS = {
    "copies": vary_field("copies", [4, 8]) | vary_field("cluster_copies", [20]),
    "saturation": vary_field("nuclear_overexposure", [0.8, 1.5, 3]),
    "bleed-through": vary_field("bleed_through", [0.1, 0.3, 0.6]),
    "size": {f"nuclear size × {factor}": (REFERENCE, (CLEAN, factor, 0)) for factor in (1.25, 1.5, 2)},
    "dim": vary_field("nuclear_photons", [100, 50, 25]),
    "granules": vary_field("granules", [3, 10, 20]),
    "defocus": vary_field("nuclear_defocus_px", [1, 2, 3]),
    "specks": vary_field("specks", [1, 3, 8]),
    "shift": {
        "true shift": (REFERENCE, (CLEAN, 1, TRUE_SHIFT)),
        "true shift, moderate artifacts in both groups": ((MODERATE, 1, 0), (MODERATE, 1, TRUE_SHIFT)),
        "true shift, nuclear size × 1.5": (REFERENCE, (CLEAN, 1.5, TRUE_SHIFT)),
    },
}
"""The reference's and the tumours' variant, by the kind of difference and its strength."""


def magnify_tissue(tissue, factor):
    def resize(pixels, interpolation):
        resized = cv2.resize(pixels, None, fx=factor, fy=factor, interpolation=interpolation)
        return resized[:MAX_SIDE_PX, :MAX_SIDE_PX]

    return Tissue(resize(tissue.image, cv2.INTER_LINEAR), resize(tissue.labels, cv2.INTER_NEAREST_EXACT))


def analyze_variants(tissues, variants, directory, true_outlines=False):
    """Return the `RunSummary` of the images `VARIANT_PATIENT`, both of which are indices."""
    patient_cedts = np.random.default_rng(0).normal(NULL_CEDT, PATIENT_STD, len(tissues))
    for variant_index, (conditions, factor, shift) in enumerate(variants):
        for patient, (tissue, mean_cedt) in enumerate(zip(tissues, patient_cedts, strict=True)):
            tissue = magnify_tissue(tissue, factor)
            image = simulate_fish_image(tissue, {"G": mean_cedt + shift}, conditions, patient)
            name = f"{variant_index}_{patient}.ome.tif"
            stack = np.stack(list(image.channels.values()))
            write_ome_tiff(directory / "images" / name, stack, list(image.channels), PIXEL_SIZE_UM)
            write_ome_tiff(directory / "masks" / name, tissue.labels[None], ["labels"], PIXEL_SIZE_UM)
    if true_outlines:
        run = nuclens.measure(
            directory / "images", directory / "masks", directory / "run", pair="off", workers=1
        )
    else:
        run = nuclens.segment(directory / "images", directory / "run", pair="off", workers=1)
    return summarize_run(nuclens.fish(run, {"G": "G"}, workers=1).run)


def run_studies(summary, variant_indices, study_count):
    """Return the group row of comparisons.csv for each of `study_count` random splits of the patients."""
    rng = np.random.default_rng(1)
    signals = summary.signals.set_index("sample")
    spots = summary.spots[
        summary.spots["sample"].str.startswith(tuple(f"{index}_" for index in variant_indices))
    ]
    rows = []
    for _ in range(study_count):
        is_tumor = rng.permutation(PATIENT_COUNT) % 2
        names = [f"{variant_indices[flag]}_{patient}" for patient, flag in enumerate(is_tumor)]
        samples = pd.DataFrame(
            {"patient": names, "group": np.where(is_tumor, "tumour", "normal"), "batch": ""}, names
        )
        biases = {"G": estimate_biases(signals, samples.index[is_tumor == 0])}
        comparisons = compare_positions(
            spots.assign(position=spots["cedt"]),
            samples,
            "normal",
            ["G"],
            include_pooled_test=False,
            biases=biases,
        )
        rows.append(comparisons.iloc[0])
    return pd.DataFrame(rows)


def format_row(name, studies):
    counts = (
        studies["verdict"].value_counts().reindex([Verdict.REPOSITIONED, Verdict.UNDECIDED, Verdict.NO_SHIFT])
    )
    cells = [name, len(studies), *counts.fillna(0).astype(int)]
    cells += [
        f"{studies['shift'].mean():+.3f}",
        f"{studies['shift'].std():.3f}",
        f"{studies['technical_shift'].mean():.3f}",
    ]
    return f"| {' | '.join(map(str, cells))} |"


def main(
    tissue: Literal["real", "simulated"] = "real",
    kinds: Annotated[tuple[str, ...], cyclopts.Parameter(consume_multiple=True)] = tuple(DESIGNS),
    studies: int = 20,
    true_outlines: bool = False,
):
    designs = {name: design for kind in kinds for name, design in DESIGNS[kind].items()}
    variants = list(dict.fromkeys(variant for design in designs.values() for variant in design))
    with TemporaryDirectory() as directory:
        summary = analyze_variants(
            read_fish_backgrounds(tissue, PATIENT_COUNT), variants, Path(directory), true_outlines
        )
    print("| Tumours | Studies | Repositioned | Undecided | No shift found | Shift | SD | Technical shift |")
    print("|---" * 8 + "|")
    null_studies = []
    for name, design in designs.items():
        results = run_studies(summary, [variants.index(variant) for variant in design], studies)
        print(format_row(name, results), flush=True)
        if name not in DESIGNS["shift"]:
            null_studies.append(results)
    if null_studies:
        print(format_row("All without a true shift", pd.concat(null_studies)))


if __name__ == "__main__":
    cyclopts.run(main)
