"""End-to-end tests of the FISH workflow, on the simulated dataset of `nuclens.demo`."""

import shutil

import numpy as np
import pandas as pd
import pytest
from helpers import draw_discs, save_ome_tiff
from scipy.spatial.distance import cdist

import nuclens
from nuclens.simulation.fish import simulate_probe


@pytest.fixture
def run_directory(demo_comparison, tmp_path):
    return shutil.copytree(demo_comparison.run.folder.path, tmp_path / "copy")


def test_demo_recovers_simulated_shift_and_prints_report_path(cli, demo_comparison, monkeypatch):
    group_comparisons = demo_comparison.table.query("level == 'group'").set_index("probe")
    assert group_comparisons["verdict"].tolist() == ["repositioned", "no shift found"]
    assert group_comparisons.loc["GeneA", "shift"] == pytest.approx(0.15, abs=0.04)
    # `nuclens.demo` is slow, so it is mocked to return the `demo_comparison` fixture.
    monkeypatch.setattr(nuclens, "demo", lambda *_, **__: demo_comparison, raising=False)
    exit_status, stdout, _ = cli("demo", "-o", demo_comparison.run.folder.path)
    assert (exit_status, stdout.splitlines()[-1]) == (0, f"Open {demo_comparison.run.folder.report}")
    assert "simulated" in stdout


def test_spot_and_signal_tables_match_ground_truth_and_each_other(demo_comparison):
    directory = demo_comparison.run.folder.path
    spots, nuclei, true_spots = (
        pd.read_csv(directory / f"{name}.csv") for name in ("spots", "nuclei", "simulated/true_spots")
    )
    assert " ".join(spots.columns[:10]) == "image label probe x_px y_px edt_px nedt cedt shell quality"
    assert (spots["cedt"].isna() == spots["on_border"]).all()
    assert nuclei["spots_GeneA"].sum() == (spots["probe"] == "GeneA").sum()
    detected_positions, true_positions = (
        spot_table.query("image == 'simulated_P03' and probe == 'GeneB'")[["x_px", "y_px", "z"]]
        for spot_table in (spots, true_spots)
    )
    assert np.median(cdist(detected_positions, true_positions).min(1)) < 0.5
    selected_nuclei = nuclei.query("patient == 'P03' and quality >= 0.5 and not on_border")
    signal_row = pd.read_csv(directory / "signals.csv").query("sample == 'P03' and probe == 'GeneB'").iloc[0]
    assert signal_row["share_with_signal"] == pytest.approx((selected_nuclei["copies_GeneB"] > 0).mean())
    mean_positions = (
        spots.loc[spots.index.repeat(spots["copies"])]
        .query("probe == 'GeneA' and quality >= 0.5")
        .groupby(["group", "patient", "label"])["cedt"]
        .mean()
    )
    mean_positions = mean_positions.groupby(["group", "patient"]).mean().groupby("group").mean()
    assert demo_comparison.table["shift"][0] == pytest.approx(
        mean_positions["tumour"] - mean_positions["normal"], abs=1e-5
    )


def test_report_shows_verdicts_charts_and_galleries(page, demo_comparison):
    page.goto(demo_comparison.run.folder.report.as_uri())
    assert "repositioned outward" in page.inner_text("table")
    assert page.locator(".strip img").count() == 12
    assert page.evaluate("[...document.images].every(image => image.naturalWidth)")


def test_compare_applies_new_sample_sheet_and_filter_and_escapes_group_names(
    run_directory, demo_comparison, tmp_path
):
    sheet = pd.read_csv(run_directory / "simulated/samples.csv")
    sheet.assign(group=sheet["group"].map({"normal": "=ill", "tumour": "<b>well"})).to_csv(
        tmp_path / "s.csv", sep=";", index=False
    )
    comparison_table = nuclens.compare(
        run_directory, "<B>Well", samples=tmp_path / "s.csv", weighted=True, where="mean_Ki67 < 200"
    ).table
    assert (comparison_table["name"][0], comparison_table["direction"][0]) == ("=ill", "inward")
    assert (
        comparison_table["n_nuclei"][0]
        < demo_comparison.table.query("level == 'sample' and group == 'normal' and probe == 'GeneA'")[
            "n_nuclei"
        ].sum()
    )
    assert "<b>well" not in (run_directory / "report.html").read_text("utf-8")
    assert "'=ill" in (run_directory / "comparisons.csv").read_text()


def test_comparison_reports_verdict_at_other_quality_thresholds(run_directory):
    comparison_table = nuclens.compare(run_directory, "normal", min_quality=0.995).table
    assert comparison_table["verdict"][0] == "undecided"
    assert "repositioned outward at 0.5" in comparison_table["at_other_cut_offs"][0]


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["fish", "--probe", "A=Cy5"], "0 DAPI, 1 Ki67, 2 GeneA, 3 GeneB"),
        (["fish", "--probe", "A=4"], "3 GeneB"),
        (["fish", "--probe", "A=2", "B=GeneA"], "both channel 2"),
        (
            [
                "compare",
                "--reference",
                "x",
                "--samples",
                "image,patient,group,ratio_GeneA_GeneB\nsimulated_P01,1,x,2",
            ],
            "is taken",
        ),
        (["fish", "--probe", "A=0"], "nuclear channel"),
        (["fish", "--probe", "A=2", "A=3"], "one name"),
        (["fish", "--probe", "A=2", "--offset", "B=1,1"], "Choose from A"),
        (["fish", "--probe", "A=2", "--offset", "A=1"], "X,Y"),
        (["compare", "--reference", "healthy"], "normal, tumour"),
        (["compare", "--reference", "normal", "--samples", "image,group\nsimulated_P01,normal"], "patient"),
        (
            ["compare", "--reference", "normal", "--samples", "image,patient,group\nP99,1,normal"],
            "simulated_P01",
        ),
    ],
)
def test_invalid_arguments_are_rejected_without_modifying_run(
    cli, demo_comparison, tmp_path, arguments, expected_message
):
    if "--samples" in arguments:
        (tmp_path / "s.csv").write_text(arguments[-1])
        arguments = [*arguments[:-1], tmp_path / "s.csv"]
    original_mtime_ns = demo_comparison.run.folder.manifest.stat().st_mtime_ns
    exit_status, _, error_lines = cli(arguments[0], demo_comparison.run.folder.path, *arguments[1:])
    assert (exit_status, demo_comparison.run.folder.manifest.stat().st_mtime_ns) == (2, original_mtime_ns)
    assert expected_message in error_lines[-1]


def test_segment_updates_or_removes_stale_fish_outputs(run_directory, demo_comparison):
    images_directory = demo_comparison.run.folder.path / "simulated/images"
    spots = (run_directory / "spots.csv").read_bytes()
    nuclens.segment(images_directory, run_directory, samples=run_directory / "simulated/samples.csv")
    assert (run_directory / "spots.csv").read_bytes() == spots
    assert not (run_directory / "comparisons.csv").exists()
    nuclens.segment(images_directory / "simulated_P01.ome.tif", run_directory, method="fiji-like")
    spots, nuclei = (pd.read_csv(run_directory / f"{name}.csv") for name in ("spots", "nuclei"))
    assert (
        spots.query("probe == 'GeneA'")["label"].value_counts().to_dict()
        == nuclei.query("spots_GeneA > 0").set_index("label")["spots_GeneA"].to_dict()
    )
    nuclens.segment(
        save_ome_tiff(run_directory.parent / "plain.tif", draw_discs((60, 60), [(30, 30)], 20)[0], "YX"),
        run_directory,
    )
    assert not (run_directory / "spots.csv").exists()
    with pytest.raises(nuclens.UsageError, match="has no spots"):
        nuclens.compare(run_directory, "normal")


def test_ranker_with_fish_features_requires_run_with_spots(cli, run_directory, study):
    ranker_fit = nuclens.fit_ranker(
        run_directory, run_directory / "r.json", truth=run_directory / "simulated/truth", features=["fish"]
    )
    assert len(ranker_fit.ranker.features) == 5
    assert ranker_fit.validation.roc_area > 0.55
    assert cli("rank", run_directory, "--ranker", run_directory / "r.json")[0] == 0
    for arguments in (["rank", study / "run"], ["segment", study / "images", "-o", study / "run"]):
        assert (
            "FISH features, which this run lacks"
            in cli(*arguments, "--ranker", run_directory / "r.json")[2][0]
        )


def test_agreement_with_ground_truth_run_and_with_same_run(cli, demo_comparison, tmp_path):
    simulated_directory = demo_comparison.run.folder.path / "simulated"
    ground_truth_run = nuclens.measure(
        simulated_directory / "images",
        simulated_directory / "truth",
        tmp_path / "manual",
        samples=simulated_directory / "samples.csv",
    )
    assert set(nuclens.agree(ground_truth_run, demo_comparison.run).summary["points"]) == {"random points"}
    nuclens.fish(ground_truth_run, {"GeneA": 2})
    assert cli("agree", tmp_path / "manual", demo_comparison.run.folder.path, "-o", tmp_path / "out")[0] == 0
    overall_summary = pd.read_csv(tmp_path / "out/summary.csv").query("shell == 'all' and points == 'spots'")
    assert overall_summary["correlation"].between(0.85, 0.999).all()
    assert pd.read_csv(tmp_path / "out/verdicts.csv")["same"].mean() > 0.7
    self_agreement = nuclens.agree(demo_comparison.run, demo_comparison.run)
    assert self_agreement.summary["mean_absolute_error"].max() < 1e-6
    assert self_agreement.verdicts["same"].all()


def test_commands_accept_images_without_nuclei_or_spots(cli, tmp_path):
    image, _ = draw_discs((80, 80), [(40, 40)], 30)
    for image_name, nuclear_channel in [("a", image), ("b", image * 0)]:
        save_ome_tiff(
            tmp_path / f"in/{image_name}.ome.tif",
            np.stack([nuclear_channel, image * 0]),
            names=["DAPI", "red"],
        )
    (tmp_path / "s.csv").write_text("image,patient,group\na,1,x\nb,2,y\n")
    nuclens.segment(tmp_path / "in", tmp_path / "run")
    assert cli("fish", tmp_path / "run", "--probe", "red")[0] == 0
    assert pd.read_csv(tmp_path / "run/spots.csv").empty
    assert set(nuclens.compare(tmp_path / "run", "x", samples=tmp_path / "s.csv").table["verdict"]) == {
        "undecided"
    }
    assert cli("agree", tmp_path / "run", tmp_path / "run", "-o", tmp_path / "out")[0] == 0


def test_fish_rejects_channel_index_with_inconsistent_names(cli, tmp_path):
    for image_name, channel_names in [("a", ["DAPI", "FITC", "Cy3"]), ("b", ["DAPI", "Cy3", "FITC"])]:
        save_ome_tiff(
            tmp_path / f"in/{image_name}.ome.tif", np.zeros((3, 40, 40), np.uint8), names=channel_names
        )
    nuclens.segment(tmp_path / "in", tmp_path / "run")
    assert "is FITC in one image and Cy3 in b" in cli("fish", tmp_path / "run", "--probe", "A=1")[2][0]


@pytest.mark.parametrize("has_bleed_through", [False, True])
def test_fish_warns_of_bleed_through_between_probe_channels(tmp_path, caplog, has_bleed_through):
    tissue = nuclens.simulate_tissue((250, 250), diameter_px=40, scene="tumour")
    probe_channels = [
        simulate_probe(tissue.labels, seed=seed).stack[0] for seed in (0, int(not has_bleed_through))
    ]
    path = save_ome_tiff(
        tmp_path / "a.ome.tif", np.stack([tissue.image, *probe_channels]), names=["DAPI", "A", "B"]
    )
    nuclens.fish(nuclens.segment(path, tmp_path / "run"), {"A": 1, "B": 2})
    assert ("coincide" in caplog.text) == has_bleed_through
