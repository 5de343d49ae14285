"""Tests of the selection of nuclei and of the yield of each sample."""

import numpy as np
import pandas as pd
import pytest
from helpers import save_tiff

import nuclens
from nuclens.quality.sample_yield import summarize_sample_yield


def test_selection_modes_and_yield_match_nucleus_table(study):
    nuclei = nuclens.open_run(study / "run").read_nuclei()
    interior_nuclei = nuclei[~nuclei["on_border"]]
    ranking = nuclens.rank(study / "run", top=7, wanted=1000)
    samples = ranking.samples.set_index("sample")
    for patient, patient_nuclei in interior_nuclei.groupby("patient"):
        selected_nuclei = ranking.selected[ranking.selected["sample"] == patient]
        assert selected_nuclei["quality"].tolist() == patient_nuclei["quality"].nlargest(7).tolist()
        sample_yield = samples.loc[patient]
        assert sample_yield["quality_score"] == pytest.approx(
            nuclei.loc[nuclei["patient"] == patient, "quality"].mean()
        )
        assert np.trapezoid(ranking.curves[patient], dx=1 / 40) == pytest.approx(
            sample_yield["quality_score"], abs=0.02
        )
        expected_good_count = patient_nuclei["quality"].sum()
        assert sample_yield["expected_good"] == pytest.approx(expected_good_count)
        good_per_image = expected_good_count / patient_nuclei["image"].nunique()
        assert sample_yield["more_images"] == np.ceil((1000 - expected_good_count) / good_per_image)

    thresholded_selection = nuclens.rank(study / "run", min_quality=0.8).selected
    assert len(thresholded_selection) == (interior_nuclei["quality"] >= 0.8).sum()

    weighted_selection = nuclens.rank(
        study / "run", weighted=True, where="group = B and area_px > 100"
    ).selected
    expected_weight = interior_nuclei.query("group == 'b' and area_px > 100")["quality"].sum()
    assert weighted_selection["weight"].sum() == pytest.approx(expected_weight)
    assert len(pd.read_csv(study / "run/selected.csv")) == len(weighted_selection)


def test_yield_counts_empty_images_and_disambiguates_duplicate_sample_names(tmp_path, tissue):
    for name, image in [("a", tissue.image), ("b", tissue.image * 0), ("c", tissue.image * 0)]:
        save_tiff(tmp_path / f"images/{name}.tif", image)
    (tmp_path / "samples.csv").write_text("image,sample,patient\na,1,X\nb,1,X\nc,1,Y\n")
    run = nuclens.segment(tmp_path / "images", tmp_path / "run", samples=tmp_path / "samples.csv")
    samples = nuclens.rank(run).samples
    assert samples[["sample", "images"]].to_numpy().tolist() == [["X / 1", 2], ["Y / 1", 1], ["(all)", 3]]
    assert samples["more_images"].isna().tolist() == [False, True, False]


def test_bias_check_reports_only_the_biased_feature():
    rng = np.random.default_rng(1)
    nuclei = pd.DataFrame(rng.normal(100, 10, (2000, 3)), columns=["size", "shape", "brightness"])
    is_selected = rng.random(2000) < 0.5
    nuclei["size"] += 8 * is_selected
    nuclei = nuclei.assign(
        sample="s", quality=0.5, effective_quality=0.5, usable=True, weight=is_selected.astype(float)
    )
    sample_yield = summarize_sample_yield(nuclei, np.zeros(2000, int), {"s": 1}, 100).iloc[0]
    assert sample_yield["differs_in"] == "size"
    assert sample_yield["size_low"] < 0.8 < sample_yield["size_high"]


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        (["--top", 3, "--weighted"], "only one"),
        (["--min-quality", 50], "from 0 to 1"),
        (["--where", "colour = red"], "area_px"),
        (["--where", "group = c"], "Choose from a, b"),
        (["--where", "area_px > 1,5"], "not a valid number"),
        (["--where", "__import__('os').getcwd()"], "not a valid comparison"),
        (["--fit"], "needs -o"),
        (["--truth", "x"], "belong to --fit"),
    ],
)
def test_rank_rejects_invalid_options(cli, study, options, expected_message):
    exit_status, _, error_lines = cli("rank", study / "run", *options)
    assert exit_status == 2
    assert expected_message in error_lines[0]
