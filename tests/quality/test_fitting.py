"""Tests of fitting and validating a ranker."""

import json
import re

import numpy as np
import pandas as pd
import pytest
from helpers import save_tiff
from scipy import ndimage
from scipy.special import expit

import nuclens
from nuclens.evaluation.matching import find_best_ious, find_overlaps
from nuclens.quality.logistic_regression import fit_logistic_ranker


def test_fit_recovers_known_probabilities_from_soft_targets():
    rng = np.random.default_rng(0)
    features = pd.DataFrame(
        {"solidity": rng.uniform(0.5, 1, 20_000), "contact": rng.random(20_000), "corners": 1}
    )
    probabilities = expit(12 * (features["solidity"] - 0.8) - 2 * features["contact"]).to_numpy()
    ranker = fit_logistic_ranker(features, rng.binomial(3, probabilities) / 3, list(features))
    assert ranker.features == ["solidity", "contact"]
    assert np.abs(ranker.predict_quality(features) - probabilities).max() < 0.02


def test_ranker_fitted_to_ground_truth_rescores_run_reversibly(cli, study):
    ranker_path = study / "custom.json"
    nuclei_path = study / "run/nuclei.csv"
    original_csv = nuclei_path.read_bytes()
    exit_status, stdout, _ = cli(
        "rank", study / "run", "--fit", "--truth", study / "truth", "-o", ranker_path
    )
    assert (exit_status, nuclei_path.read_bytes()) == (0, original_csv)
    assert "leaving out one subject" in stdout
    assert json.loads(ranker_path.read_text())["format_version"] == 1
    report = (study / "custom-report.html").read_text("utf-8")
    assert all(
        text in report for text in ("007", "P2", "random forest", "linear SVM", "Random sets of grades")
    )

    assert cli("rank", study / "run", "--ranker", ranker_path)[0] == 0
    rescored_nuclei = nuclens.open_run(study / "run").read_nuclei()
    expected_nuclei = nuclens.segment(
        study / "images/glands.tif", method="fiji-like", ranker=ranker_path
    ).nuclei
    assert np.allclose(rescored_nuclei.query("image == 'glands'")["quality"], expected_nuclei["quality"])
    assert nuclei_path.read_bytes() != original_csv

    cli("rank", study / "run", "--ranker", "default")
    assert nuclei_path.read_bytes() == original_csv


def test_cropped_ground_truth_grades_only_fully_contained_nuclei(study):
    true_labels = nuclens.masks.read_mask(study / "truth/tumour.tif").value
    save_tiff(study / "crops/tumour_x40_y20.tif", true_labels[20:190, 40:230])
    ranker_fit = nuclens.fit_ranker(
        study / "run", study / "ranker.json", truth=study / "crops", features=["shape"]
    )
    labels = nuclens.masks.read_mask(study / "run/labels/tumour.ome.tif").value
    is_contained = [
        rows.start >= 20 and rows.stop <= 190 and columns.start >= 40 and columns.stop <= 230
        for rows, columns in ndimage.find_objects(labels)
    ]
    is_good = find_best_ious(find_overlaps(true_labels, labels))[is_contained] >= 0.7
    assert ranker_fit.validation.subjects["nuclei"].item() == sum(is_contained)
    assert ranker_fit.validation.subjects["good"].item() == pytest.approx(is_good.mean(), abs=0.03)
    assert ranker_fit.ranker.network_digest == ""


def test_fit_does_not_overwrite_non_ranker_file(cli, study):
    exit_status, _, error_lines = cli(
        "rank", study / "run", "--fit", "--truth", study / "truth", "-o", study / "run/run.json"
    )
    assert exit_status == 2
    assert re.search(r"is (no|not a|not a valid) ranker", error_lines[0])


def test_fit_requires_relocated_images_to_be_unmodified(cli, study):
    (study / "images").rename(study / "moved")
    fit_arguments = ("rank", study / "run", "--fit", "--truth", study / "truth", "-o", study / "ranker.json")
    assert cli("rank", study / "run", "--top", 5)[0] == 0
    _, _, error_lines = cli(*fit_arguments)
    assert "--images" in error_lines[0]
    assert cli("rank", study / "run", "--images", study / "moved")[0] == 0

    image_path = study / "moved/glands.tif"
    original_content = image_path.read_bytes()
    image_path.write_bytes((study / "moved/tumour.tif").read_bytes())
    _, _, error_lines = cli(*fit_arguments)
    assert "has changed" in error_lines[0]
    image_path.write_bytes(original_content)
    assert cli(*fit_arguments)[0] == 0
