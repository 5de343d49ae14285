"""From images to verdicts: a technical difference between two groups is never reported as repositioning."""

import cv2
import numpy as np
import pandas as pd
import pytest
from fish_helpers import make_tissue, simulate_channels
from helpers import save_ome_tiff

import nuclens
from nuclens.simulation import Tissue

PATIENT_COUNT = 5
NULL_CEDT = 0.3
GROUP_CONDITIONS = {
    "normal": {},
    "amplified": {"copies": 8},
    "saturated": {"nuclear_overexposure": 1.5},
    "bleed-through": {"bleed_through": 0.3, "snr": 15},
    "larger": {},
    "dim": {"nuclear_photons": 25},
    "granules": {"granules": 20},
    "defocused": {"nuclear_defocus_px": 3},
    "specks": {"specks": 4, "speck_intensity": 0.6},
    "shifted": {"mean_cedt": NULL_CEDT + 0.12, "bleed_through": 0.05, "nuclear_defocus_px": 0.7},
}


@pytest.fixture(scope="module")
def comparison(tmp_path_factory):
    directory = tmp_path_factory.mktemp("technical")
    rows = []
    for patient in range(PATIENT_COUNT):
        for group, conditions in GROUP_CONDITIONS.items():
            tissue = make_tissue(30, 10, patient + 1)
            if group == "larger":
                tissue = Tissue(
                    cv2.resize(tissue.image, None, fx=1.5, fy=1.5),
                    cv2.resize(tissue.labels, None, fx=1.5, fy=1.5, interpolation=cv2.INTER_NEAREST_EXACT),
                )
            image = simulate_channels(tissue, seed=patient, **({"mean_cedt": NULL_CEDT} | conditions))
            name = f"{group}{patient}"
            save_ome_tiff(
                directory / f"in/{name}.ome.tif",
                np.stack(list(image.channels.values())),
                names=list(image.channels),
                PhysicalSizeX=0.25,
            )
            rows.append({"image": name, "patient": name, "group": group})
    pd.DataFrame(rows).to_csv(directory / "samples.csv", index=False)
    run = nuclens.segment(directory / "in", directory / "run", samples=directory / "samples.csv", pair="off")
    return nuclens.compare(nuclens.fish(run, {"A": "A"}).run, "normal", min_nuclei=20)


@pytest.fixture
def verdicts(comparison):
    return comparison.table.query("level == 'group'").set_index("name")


@pytest.mark.parametrize("group", ["amplified", "saturated", "dim", "granules", "defocused", "specks"])
def test_technical_difference_is_not_repositioning(verdicts, group):
    assert verdicts.loc[group, "n_patients"] >= 4
    assert verdicts.loc[group, "verdict"] != "repositioned"


@pytest.mark.parametrize("group", ["bleed-through", "larger"])
def test_corrected_difference_gives_no_shift(verdicts, group):
    assert verdicts.loc[group, "verdict"] == "no shift found"


def test_small_technical_difference_does_not_block_a_true_shift(verdicts):
    assert (verdicts.loc["shifted", "verdict"], verdicts.loc["shifted", "direction"]) == (
        "repositioned",
        "outward",
    )
    assert verdicts.loc["shifted", "shift"] == pytest.approx(0.12, abs=0.04)


def test_undecided_shift_names_its_cause_in_manifest_and_report(comparison, verdicts):
    assert verdicts.loc["specks", "verdict"] == "undecided"
    assert "non-specific" in verdicts.loc["specks", "note"]
    (message,) = (
        warning["message"]
        for warning in comparison.run.record["warnings"]
        if warning["message"].startswith("specks, A:")
    )
    report = comparison.run.folder.report.read_text("utf-8")
    assert report.index(message) < report.index("Is a gene repositioned?")


@pytest.mark.parametrize(
    ("group", "column"),
    [
        ("saturated", "nuclear_saturation"),
        ("defocused", "edge_width_px"),
        ("bleed-through", "background"),
        ("amplified", "mean_copies"),
        ("granules", "exterior_spots"),
    ],
)
def test_signals_record_each_condition(comparison, group, column):
    signals = pd.read_csv(comparison.run.folder.path / "signals.csv")
    means = signals.groupby(signals["sample"].str[:-1])[column].mean()
    assert means[group] > 1.3 * means["normal"]
