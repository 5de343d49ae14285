import json
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from helpers import draw_discs, save_tiff

import nuclens

IMAGE, LABELS = draw_discs((120, 160), [(y, x) for y in (20, 60, 100) for x in (20, 60, 100, 140)], 18)


@pytest.fixture
def study(tmp_path):
    """Return a directory with four images and their masks. The masks in `poor` omit 3 to 6 nuclei."""
    for omitted_count, image_name in enumerate("abcd", 3):
        save_tiff(tmp_path / "images" / f"{image_name}.tif", IMAGE)
        save_tiff(tmp_path / "truth" / f"{image_name}_mask.tif", LABELS > 0)
        save_tiff(tmp_path / "good" / f"{image_name}_cp_masks.tif", LABELS)
        save_tiff(tmp_path / "poor" / f"{image_name}.tif", LABELS * (omitted_count < LABELS))
    return tmp_path


def build_arguments(study):
    return [
        "benchmark",
        "--truth",
        study / "truth",
        "--pred",
        f"good={study}/good",
        "--pred",
        study / "poor",
        "-o",
        study / "out",
    ]


def test_benchmark_writes_tables_figures_and_recommendation(cli, study):
    (study / "sheet.csv").write_text("image,tissue\na.tif,skin\nb,skin\nc_mask,$x_$ <b>\nd,$x_$ <b>\n")
    exit_status, stdout, error_lines = cli(*build_arguments(study), "--samples", study / "sheet.csv")
    assert (exit_status, error_lines) == (0, [])
    assert "Use good" in stdout
    scores = pd.read_csv(study / "out" / "scores.csv")
    assert list(scores) == [
        "method",
        "image",
        "threshold",
        "tp",
        "fp",
        "fn",
        "precision",
        "recall",
        "f1",
        "jaccard",
    ]
    assert scores.query("method == 'poor' and threshold == 0.5")["fn"].tolist() == [3, 4, 5, 6]
    summary = pd.read_csv(study / "out" / "summary.csv").set_index(["level", "method"]).sort_index()
    assert summary.loc[("all", "poor"), "f1"] == pytest.approx(np.mean([18 / 21, 16 / 20, 14 / 19, 12 / 18]))
    assert summary.loc[("all", "poor"), "f1_pooled"] == pytest.approx(60 / 78)
    assert summary.loc[("skin", "poor"), "misses"] == 7
    assert summary.loc["all"]["verdict"].tolist() == ["winner", "behind"]
    assert "$x_$ <b>" in "".join(
        ElementTree.parse(study / "out" / "figures" / "strata-1.svg").getroot().itertext()
    )
    assert "$x_$ &lt;b&gt;" in (study / "out" / "report.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("corrupt_mask", "expected_message"),
    [
        (lambda path: path.unlink(), "has no mask of that name"),
        (lambda path: save_tiff(path, LABELS[:100]), "the size is 160 x 100 px"),
        (lambda path: save_tiff(path, np.pad(LABELS, 9)), "the size is 178 x 138 px"),
        (lambda path: path.write_text("junk"), "damaged"),
        (lambda path: save_tiff(path.with_name("d.tiff"), LABELS), "match this image"),
    ],
)
def test_invalid_mask_is_reported_and_excluded_from_means(cli, study, corrupt_mask, expected_message):
    corrupt_mask(study / "poor" / "d.tif")
    exit_status, _, error_lines = cli(*build_arguments(study))
    assert exit_status == 1
    assert expected_message in error_lines[0]
    assert "1 of 4 regions" in error_lines[-1]
    assert set(pd.read_csv(study / "out" / "summary.csv").query("stratum == 'all'")["n_images"]) == {3}
    assert json.loads((study / "out" / "benchmark.json").read_text())["left_out"] == ["d_mask"]
    assert "in no method's mean: d_mask" in (study / "out" / "report.html").read_text("utf-8")


def test_regions_of_one_patient_form_one_statistical_unit(study):
    (study / "sheet.csv").write_text("image,patient\na,1\nb,1\nc,2\nd,2\n")
    predictions = {name: study / name for name in ("good", "poor")}
    benchmark_result = nuclens.benchmark(
        study / "truth", predictions=predictions, samples=study / "sheet.csv"
    )
    assert benchmark_result.recommendation.winner is None


def test_default_methods_are_scored_and_timed(study):
    benchmark_result = nuclens.benchmark(study / "truth", study / "out", images=study / "images")
    overall_summary = benchmark_result.summary.query("stratum == 'all'").set_index("method")
    assert overall_summary["f1"].to_dict() == dict.fromkeys(
        ["network", "fiji-like", "cellprofiler-like", "qupath-like", "multistage"], 1
    )
    assert (overall_summary["seconds_per_megapixel"] > 0).all()
    assert (study / "out" / "figures" / "time.svg").exists()
    assert "No clear winner" in benchmark_result.recommendation.text


@pytest.mark.parametrize("mask_name", ["a_x45_y5", "a_x45_y5_w110_h70_mask", "a [x=45,y=5,w=110,h=70]"])
def test_ground_truth_crop_is_located_by_file_name(study, mask_name):
    save_tiff(study / "part" / f"{mask_name}.tif", LABELS[5:75, 45:155])
    benchmark_result = nuclens.benchmark(
        study / "part", predictions={"poor": study / "poor"}, images=study / "images", methods="network"
    )
    assert benchmark_result.images[["tp", "fp", "fn"]].to_numpy().tolist() == [[4, 0, 2], [6, 0, 0]]


def test_region_outside_field_bounds_is_rejected(study, caplog):
    save_tiff(study / "part" / "a_x100_y0.tif", LABELS[:70, :70])
    with pytest.raises(nuclens.InputError):
        nuclens.benchmark(study / "part", predictions={"good": study / "good"})
    assert "exceeds the image bounds" in caplog.text


def test_region_matches_mask_in_same_subdirectory_and_validates_its_size(tmp_path):
    for patient, labels in [("p1", LABELS), ("p2", np.roll(LABELS, 12, 1)), ("p3", np.pad(LABELS, 5))]:
        save_tiff(tmp_path / "truth" / patient / "scan_x5_y5.tif", labels[5:75, 5:75])
        save_tiff(tmp_path / "predicted" / patient / "scan_x0_y0_w160_h120.tif", labels)
    benchmark_result = nuclens.benchmark(
        tmp_path / "truth", predictions={"predicted": tmp_path / "predicted"}
    )
    assert benchmark_result.images["f1"].tolist() == [1, 1]
    assert "170 x 130 px" in benchmark_result.failures[0]["error"]


def test_enclosing_polygon_limits_scored_area(study):
    def build_rectangle(x, y, width, height):
        return {
            "type": "Polygon",
            "coordinates": [[[x, y], [x + width, y], [x + width, y + height], [x, y + height]]],
        }

    (study / "a.geojson").write_text(
        json.dumps([build_rectangle(0, 0, 120, 40), *(build_rectangle(x, 12, 17, 17) for x in (12, 52, 92))])
    )
    (image_scores,) = nuclens.benchmark(
        study / "a.geojson", predictions={"good": study / "good"}
    ).images.itertuples()
    assert (image_scores.tp, image_scores.fp, image_scores.density) == (3, 0, 62.5)


def test_masks_can_be_stored_in_image_directory(study):
    for name in "abcd":
        save_tiff(study / "good" / f"{name}.tif", IMAGE)
    benchmark_result = nuclens.benchmark(
        study / "truth", images=study / "good", predictions={"good": study / "good"}, methods="network"
    )
    assert benchmark_result.images["f1"].tolist() == [1] * 8


def test_unreadable_ground_truth_is_listed_in_metadata(study):
    (study / "truth" / "d_mask.tif").rename(study / "truth" / "d.bmp")
    benchmark_result = nuclens.benchmark(study / "truth", predictions={"good": study / "good"})
    assert benchmark_result.metadata["left_out"] == ["d"]


def test_regions_without_patient_are_grouped_by_image(tmp_path):
    for name in ("a_x0_y0", "a_x9_y0", "b_x0_y0", "b_x9_y0"):
        save_tiff(tmp_path / "truth" / f"{name}.tif", LABELS)
    (tmp_path / "sheet.csv").write_text("image,patient\na.czi,1\nb,\nunannotated,3\n")
    benchmark_result = nuclens.benchmark(
        tmp_path / "truth", predictions={"x": tmp_path / "truth"}, samples=tmp_path / "sheet.csv"
    )
    assert benchmark_result.images["unit"].tolist() == ["patient 1", "patient 1", "b", "b"]


def test_vector_mask_shape_is_inferred_from_raster_mask(study):
    ring = [[11, 11], [30, 11], [30, 30], [11, 30]]
    (study / "vector").mkdir()
    (study / "vector" / "a.geojson").write_text(json.dumps({"type": "Polygon", "coordinates": [ring]}))
    benchmark_result = nuclens.benchmark(study / "vector", predictions={"good": study / "good"})
    assert benchmark_result.images["fp"].tolist() == [11]
    benchmark_result = nuclens.benchmark(
        study / "truth" / "a_mask.tif", predictions={"vector": study / "vector"}
    )
    assert benchmark_result.images["fn"].tolist() == [11]


def test_benchmark_paper_layout_is_detected(cli, tmp_path, monkeypatch):
    field_directory = tmp_path / "Fields" / "tonsil_1_55_5"
    save_tiff(field_directory / "ground_truth" / "gr_tr.tiff", (LABELS[5:75, 55:155] > 0) * np.uint8(255))
    save_tiff(field_directory / "Platforms" / "Mesmer.tiff", LABELS)
    save_tiff(field_directory / "Platforms" / "Fiji.tiff", (LABELS > 4) * np.uint8(255))
    save_tiff(tmp_path / "images" / "tonsil_1.tif", IMAGE)
    monkeypatch.chdir(tmp_path)
    assert (
        cli("benchmark", "--protocol", "gapped", "--images", "images", "--method", "network", "-o", "out")[0]
        == 0
    )
    image_scores = pd.read_csv("out/images.csv").set_index("method")
    assert image_scores[["tp", "fp", "fn"]].T.to_dict("list") == {
        "Fiji": [2, 0, 2],
        "Mesmer": [4, 0, 0],
        "network": [4, 0, 0],
    }


@pytest.mark.parametrize(
    "invalid_arguments",
    ["--method network", "--tune", "--by tissue", "--protocol x", "--pred good=x", "--pred x=none"],
)
def test_invalid_arguments_exit_with_status_2(cli, study, invalid_arguments):
    exit_status, _, error_lines = cli(*build_arguments(study), *invalid_arguments.split())
    assert (exit_status, len(error_lines)) == (2, 1)
    assert not (study / "out").exists()
