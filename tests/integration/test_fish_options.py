"""Tests of ratios, imported spots, other measures and failed images, in `fish` and `compare`."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from fish_helpers import make_tissue, simulate_channels
from helpers import save_ome_tiff, save_tiff
from PIL import Image

import nuclens


@pytest.fixture(scope="module")
def measured_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("options")
    tissue = make_tissue(34, 6)
    for seed, name in enumerate("ab"):
        image = simulate_channels(tissue, ["HER2", "CEP17"], seed=seed, min_separation_px=7)
        save_ome_tiff(
            directory / f"in/{name}.ome.tif",
            np.stack(list(image.channels.values())),
            names=list(image.channels),
        )
        save_tiff(directory / f"masks/{name}.tif", tissue.labels)
        image.spots.to_csv(directory / f"true_{name}.csv", index=False)
    return directory


@pytest.fixture(scope="module")
def measured_run(measured_directory, tmp_path_factory):
    """A run for the tests that do not modify it."""
    return nuclens.measure(
        measured_directory / "in", measured_directory / "masks", tmp_path_factory.mktemp("run")
    )


@pytest.fixture
def run(measured_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(measured_directory, tmp_path / "work"))
    return nuclens.measure("in", "masks", "run")


def read_true_points(image_id):
    spots = pd.read_csv(f"true_{image_id}.csv").query("probe == 'HER2'")
    return spots[["y_px", "x_px"]].round(2).set_axis(["y", "x"], axis=1)


def test_ratio_is_in_csv_and_report_until_fish_runs_without_it(run, cli):
    exit_status, stdout, _ = cli("fish", "run", "--probe", "HER2", "CEP17", "--ratio", "HER2/CEP17")
    assert (exit_status, "no diagnosis" in stdout) == (0, True)
    row = pd.read_csv("run/ratios.csv").iloc[0]
    nuclei = (
        pd.read_csv("run/selected.csv")
        .query("image == 'a'")[["image", "label"]]
        .merge(pd.read_csv("run/nuclei.csv"))
    )
    assert row["n_nuclei"] == len(nuclei)
    assert row["ratio"] == pytest.approx(nuclei["copies_HER2"].sum() / nuclei["copies_CEP17"].sum())
    assert row["ratio"] == pytest.approx(1, abs=0.1)
    assert "nothing is corrected" in Path("run/report.html").read_text("utf-8")
    nuclens.fish("run", {"HER2": "HER2"})
    assert not Path("run/ratios.csv").exists()


def test_spot_sigma_applies_to_its_probe_only(run, cli):
    assert cli("fish", "run", "--probe", "HER2", "CEP17", "--spot-sigma", "HER2=1.7")[0] == 0
    sigmas_px = pd.read_csv("run/spots.csv").groupby("probe")["sigma_px"].mean()
    assert sigmas_px.to_dict() == pytest.approx({"HER2": 1.7, "CEP17": 1.2}, abs=0.1)


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["--ratio", "HER2/HER2"], "two different probes"),
        (["--spot-sigma", "X=2"], "names no probe"),
        (["--spot-sigma", "HER2=wide"], "NAME=PX"),
        (["--spot-intensity", "HER2=900"], "needs --spot-sigma"),
        (["--spot-sigma", "1", "--spot-intensity", "0"], "positive number"),
        (["--spots", "absent.csv"], "cannot be read"),
        (["--spots", "true_a.csv"], "which of the 2 images"),
    ],
)
def test_invalid_option_is_refused(run, cli, arguments, expected_message):
    exit_status, _, error_lines = cli("fish", "run", "--probe", "HER2", "CEP17", *arguments)
    assert (exit_status, expected_message in error_lines[-1]) == (2, True)


TABLE_WRITERS = {
    "RS-FISH": lambda points, path: (
        points[["x", "y"]].assign(t=1, c=1, intensity=9).to_csv(path, index=False)
    ),
    "RS-FISH from ImageJ": lambda points, path: points[["x", "y"]].to_csv(path, index_label=" "),
    "big-fish": lambda points, path: np.savetxt(path, points, delimiter=";"),
    "big-fish as NumPy": lambda points, path: np.save(path.with_suffix(".npy"), points),
    "U-FISH": lambda points, path: points.to_csv(path, index=False, header=["axis-0", "axis-1"]),
    "Spotiflow": lambda points, path: points.assign(probability=0.9).to_csv(path, index=False),
    "decimal commas": lambda points, path: points.to_csv(path, index=False, sep=";", decimal=","),
}


@pytest.mark.parametrize("tool", TABLE_WRITERS)
def test_imported_spots_replace_detection(run, tool):
    Path("tables").mkdir()
    for image_id in "ab":
        TABLE_WRITERS[tool](read_true_points(image_id)[::2], Path(f"tables/{image_id}.csv"))
    signals = nuclens.fish("run", {"HER2": "HER2"}, spots="tables")
    spots = signals.run.read_spots().query("image == 'b'")
    assert np.sort(spots["x_px"]) == pytest.approx(np.sort(read_true_points("b")["x"][::2]))
    assert signals.run.record["warnings"] == []


def test_one_table_holds_several_images_and_probes_and_is_read_again_after_an_edit(run):
    table = pd.concat(pd.read_csv(f"true_{name}.csv").assign(image=f"{name}.ome.tif") for name in "ab")
    for rows in (table, table[::3]):
        rows.to_csv("all.csv", index=False)
        spots = nuclens.fish("run", {"HER2": 1, "CEP17": 2}, spots="all.csv").run.read_spots()
        assert (
            spots.groupby(["image", "probe"]).size().tolist()
            == rows.groupby(["image", "probe"]).size().tolist()
        )


def test_rows_of_another_channel_are_skipped_and_copies_are_kept(run):
    table = pd.concat(pd.read_csv(f"true_{name}.csv").assign(image=name, copies=3) for name in "ab")
    table.to_csv("all.csv", index=False)
    nuclei = nuclens.fish("run", {"HER2": 1}, spots="all.csv").run.read_nuclei()
    assert nuclei["copies_HER2"].sum() == 3 * (table["probe"] == "HER2").sum()


@pytest.mark.parametrize(
    ("files", "expected_message"),
    [
        ({"a": "x,y,probe\n9,9,HER2\n9,20,HER-2"}, "row 3 has the probe 'HER-2'"),
        ({"a": "x,y,probe\n9,9,HER2\n9,20,"}, "row 3 has the probe ''"),
        ({"a": "x,y,gene\n9,9,HER2\n9,20,MYC"}, "row 3 has the probe 'MYC'"),
        ({"a": "x,y,channel\n9,9,1\n9,20,2"}, "row 2 has the channel '1'"),
        ({"a": "x,y,c\n9,9,2\n9,20,0"}, "row 3 has the c '0'"),
        ({"a": "x,y,frame\n9,9,0\n9,20,1"}, "several time points"),
        ({"a": "x,y,copies\n9,9,0.5"}, "row 2 has 0.5 copies"),
        ({"a": "x,y,lower_bound\n9,9,True"}, "only lower bounds"),
        ({"a": "x,y,image\n9,9,a\n9,20,b"}, "names another image"),
        ({"a": "x,y\n9,9", "c": "x,y\n9,20"}, "not named after exactly one image"),
    ],
)
def test_rows_that_would_be_skipped_or_misassigned_are_refused(
    measured_run, tmp_path, files, expected_message
):
    for name, text in files.items():
        (tmp_path / f"{name}.csv").write_text(text)
    with pytest.raises(nuclens.UsageError, match=expected_message):
        nuclens.fish(measured_run, {"HER2": 1}, spots=tmp_path)


def test_image_without_rows_of_a_probe_fails_and_a_log_is_ignored(run):
    Path("tables").mkdir()
    Path("tables/log.txt").write_text("Detection finished.\n")
    read_true_points("a").assign(c=2).to_csv("tables/a.csv", index=False)
    read_true_points("b").assign(c=3).to_csv("tables/b.csv", index=False)
    assert list(nuclens.fish("run", {"HER2": 1}, spots="tables").run.spot_failures) == ["b"]
    Path("all.csv").write_text("x,y,image,probe\n9,9,a,HER2\n9,9,b,CEP17")
    assert list(nuclens.fish("run", {"HER2": 1}, spots="all.csv").run.spot_failures) == ["b"]


def test_image_with_only_clusters_has_bounds_until_the_spot_intensity_is_given(run, cli):
    image = simulate_channels(
        make_tissue(34, 6),
        ["HER2", "CEP17"],
        0.35,
        cluster_copies=20,
        cluster_radius_px=2.8,
        amplified_fraction=1,
    )
    save_ome_tiff(Path("in/b.ome.tif"), np.stack(list(image.channels.values())), names=list(image.channels))
    Path("samples.csv").write_text("image,patient,group\na,P1,normal\nb,P2,tumour\n")
    nuclens.measure("in", "masks", "run", samples="samples.csv")
    signals = nuclens.fish("run", {"HER2": 1, "CEP17": 2}, ratio="HER2/CEP17")
    normal, amplified = signals.ratios.to_dict("records")
    assert normal["ratio"] == pytest.approx(1, abs=0.1)
    assert np.isnan([amplified[name] for name in ("ratio", "ratio_high", "numerator_copies")]).all()
    assert 0.5 < amplified["ratio_low"] < 10
    assert signals.samples["mean_copies"].isna().tolist() == [False, False, True, False]
    assert f"at least {amplified['ratio_low']:.2f}" in Path("run/report.html").read_text("utf-8")
    for measure in ("copies", "ratio_HER2_CEP17"):
        table = nuclens.compare("run", "normal", measure=measure).table
        is_affected = table["name"].isin(["tumour", "P2"]) & (table["probe"] != "CEP17")
        assert (table["note"].str.contains("lower bounds") == is_affected).all()
    control = signals.calibration.iloc[0]
    options = (
        f"--spot-sigma HER2={control['sigma_px']} --spot-intensity HER2={control['integrated_intensity']}"
    )
    assert cli(*f"fish run --probe HER2 CEP17 --ratio HER2/CEP17 {options}".split())[0] == 0
    assert pd.read_csv("run/ratios.csv")["ratio"].tolist() == pytest.approx([1, 10], rel=0.15)


def test_bleed_through_of_mostly_saturated_stain_fails_its_image(run):
    image = simulate_channels(
        make_tissue(34, 6), ["HER2", "CEP17"], bleed_through=0.2, nuclear_overexposure=1.03
    )
    save_ome_tiff(Path("in/b.ome.tif"), np.stack(list(image.channels.values())), names=list(image.channels))
    failures = nuclens.fish(nuclens.measure("in", "masks", "run"), {"HER2": 1}).run.spot_failures
    assert list(failures) == ["b"]
    assert "cannot be subtracted" in failures["b"]


def test_swapped_axes_give_a_warning_and_coordinates_outside_the_image_fail(run, cli):
    Path("tables").mkdir()
    read_true_points("a").to_csv("tables/a.csv", index=False, header=["x", "y"])
    (10 * read_true_points("b")).to_csv("tables/b.csv", index=False)
    exit_status, _, error_lines = cli("fish", "run", "--probe", "HER2", "--spots", "HER2=tables")
    assert exit_status == 1
    assert "outside the image" in error_lines[0]
    assert "do not lie on a signal" in error_lines[1]


@pytest.mark.parametrize("missing_id", "ab")
def test_missing_image_fails_alone_and_counts_as_no_nuclei(run, cli, missing_id):
    path = Path(f"in/{missing_id}.ome.tif")
    path.rename("hidden")
    exit_status, _, error_lines = cli("fish", "run", "--probe", "HER2")
    assert (exit_status, "no longer exists" in error_lines[0]) == (1, True)
    assert "no longer exists" in json.loads(Path("run/run.json").read_bytes())["warnings"][0]["message"]
    nuclei = nuclens.rank("run").run.read_nuclei()
    assert (nuclei["copies_HER2"].isna() == (nuclei["image"] == missing_id)).all()
    assert pd.read_csv("run/signals.csv").set_index("sample")["n_nuclei"][missing_id] == 0
    Path("hidden").rename(path)
    assert nuclens.fish("run", {"HER2": "HER2"}).run.spot_failures == {}


def test_channel_with_another_gene_fails_by_name_and_is_refused_by_index(run):
    image = simulate_channels(make_tissue(34, 6), ["FRA2", "CEP17"])
    save_ome_tiff(Path("in/b.ome.tif"), np.stack(list(image.channels.values())), names=list(image.channels))
    nuclens.measure("in", "masks", "run")
    assert list(nuclens.fish("run", {"HER2": "HER2"}).run.spot_failures) == ["b"]
    with pytest.raises(nuclens.UsageError, match="is HER2 in one image and FRA2 in b"):
        nuclens.fish("run", {"HER2": 1})


def test_compare_tests_any_numeric_column(demo_comparison, tmp_path):
    directory = shutil.copytree(demo_comparison.run.folder.path, tmp_path / "copy")
    comparison = nuclens.compare(directory, "normal", measure="mean_Ki67")
    row = comparison.table.iloc[0]
    nuclei = comparison.run.read_nuclei().query("quality >= 0.5 and not on_border")
    means = nuclei.groupby(["group", "patient"])["mean_Ki67"].mean().groupby("group").mean()
    assert (row["verdict"], row["direction"]) == ("different", "higher")
    assert row["shift"] == pytest.approx(means["tumour"] - means["normal"])
    assert "Does mean_Ki67 differ?" in comparison.run.folder.report.read_text("utf-8")


def test_compare_needs_no_spots_for_a_column_and_refuses_other_names(run):
    Path("samples.csv").write_text("image,patient,group\na,P1,x\nb,P2,y\n")
    assert set(nuclens.compare("run", "x", samples="samples.csv", measure="area_px").table["verdict"]) == {
        "undecided"
    }
    for measure, expected_message in [
        ("aera_px", "such as area_px"),
        ("group", "not a numeric"),
        ("copies", "no spots"),
    ]:
        with pytest.raises(nuclens.UsageError, match=expected_message):
            nuclens.compare("run", "x", measure=measure)
    nuclens.fish("run", {"HER2": 1, "CEP17": 2})
    assert set(nuclens.compare("run", "x", measure="copies").table["probe"]) == {"HER2", "CEP17"}


def analyze_her2_image(data, name, directory):
    """Return the signals of a real image, in thresholded outlines that do not depend on a network."""
    from scipy import ndimage
    from skimage.filters import threshold_otsu

    path = data / f"files/fish/her2_tissue/{name}.jpg"
    nuclear = ndimage.gaussian_filter(np.asarray(Image.open(path))[..., 2].astype(float), 2)
    labels, _ = ndimage.label(ndimage.binary_fill_holes(nuclear > 0.9 * threshold_otsu(nuclear)))
    masks = save_tiff(directory / f"{name}.tif", labels.astype(np.uint16))
    return nuclens.fish(nuclens.measure(path, masks, directory / "run"), {"HER2": 0, "CEP17": 1})


def test_real_large_signals_are_found_and_rim_specks_are_not(data, tmp_path):
    spots = analyze_her2_image(data, "FISH2", tmp_path).run.read_spots().query("probe == 'CEP17'")
    for x, y in [(900, 1100), (820, 960), (921, 575), (1745, 945), (1040, 640)]:
        assert spots["copies"][np.hypot(spots["x_px"] - x, spots["y_px"] - y) < 12].tolist() == [1]
    assert 35 < len(spots) < 70


def test_real_green_signals_are_not_counted_as_red(data, tmp_path):
    signals = analyze_her2_image(data, "FISH5", tmp_path)
    assert 0.15 < signals.calibration.set_index("probe").loc["HER2", "crosstalk_from_CEP17"] < 0.45
    assert signals.run.read_spots().query("probe == 'HER2'")["coincident"].mean() < 0.12


def test_real_irregular_single_signals_are_not_clusters(data, tmp_path):
    planes = [
        Image.open(data / f"files/fish/fishalyser/SampleFISH_{name}.jpg").convert("L") for name in "BRG"
    ]
    path = save_ome_tiff(tmp_path / "a.ome.tif", np.stack(planes), names=["DAPI", "R", "G"])
    signals = nuclens.fish(nuclens.segment(path, tmp_path / "run"), {"R": 1, "G": 2})
    assert signals.samples["mean_copies"].tolist() == pytest.approx([2, 2], abs=0.3)


def test_color_jpeg_that_copies_green_spots_into_red_is_refused(data, tmp_path):
    run = nuclens.segment(data / "files/fish/fishalyser/SampleFISH.jpg", tmp_path / "run")
    with pytest.raises(nuclens.InputError, match="spots of R lie on a brighter spot"):
        nuclens.fish(run, {"R": 0})
    assert nuclens.fish(run, {"G": 1}).samples["mean_copies"].item() == pytest.approx(2, abs=0.3)
