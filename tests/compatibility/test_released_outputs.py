"""The outputs of commit 4c6bd79 open with their stored values, and work on them can continue."""

import json
import shutil
import sqlite3
import zipfile
from contextlib import closing
from pathlib import Path

import pandas as pd
import pytest
import tifffile

import nuclens

pytestmark = pytest.mark.usefixtures("workspace")

IMAGE_IDS = [f"simulated_P{number:02}" for number in range(1, 10)]
IMAGE_PATHS = [f"simulated/images/{image_id}.ome.tif" for image_id in IMAGE_IDS]
FINISHED_RUNS = ["study", "classical", "custom_model", "measured"]
STORED_SELECTION = {"min_quality": 0.4, "where": "area_px > 150 and contact < 0.9"}
# 8-bit inference differs between CPUs, so recomputed labels are compared by F1, not pixel by pixel.
MIN_RECOMPUTED_F1 = 0.9


def read_json(path):
    return json.loads(Path(path).read_bytes())


def read_grade_rows(path):
    with closing(sqlite3.connect(path)) as database:
        query = "SELECT reviewer, image, outline_hash, grade, undone FROM grades ORDER BY id"
        return database.execute(query).fetchall()


def get_file_identity(path):
    """Return values that change when the file at `path` is rewritten, even with the same content."""
    status = Path(path).stat()
    return status.st_ino, status.st_mtime_ns


def compute_f1(expected_labels, actual_labels):
    return nuclens.score_labels(expected_labels, actual_labels).counts[0.5].f1


def assert_contains_columns(actual, expected, **tolerance):
    """Assert that `actual` has the rows and columns of `expected`. It may have additional columns."""
    assert len(expected) > 0
    pd.testing.assert_frame_equal(
        actual[list(expected.columns)], expected, check_dtype=False, check_exact=not tolerance, **tolerance
    )


def assert_csv_preserved(path, released_directory, ignored_columns=()):
    """Assert that the CSV file at `path` has the released file's values, to the 7 digits that are stored."""
    expected = pd.read_csv(released_directory / path).drop(columns=list(ignored_columns))
    assert_contains_columns(pd.read_csv(path), expected, rtol=1e-5, atol=1e-9)


def assert_contains_values(actual, expected):
    """Assert that the JSON value `actual` equals `expected`, except that objects may have additional keys."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_contains_values(actual[key], value)
    elif isinstance(expected, list):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_contains_values(actual_item, expected_item)
    else:
        assert actual == expected


@pytest.mark.parametrize("run_name", FINISHED_RUNS)
def test_open_run_returns_stored_nuclei_without_images(run_name):
    shutil.rmtree("simulated")
    expected = pd.read_parquet(f"expected/{run_name}_nuclei.parquet")
    assert_contains_columns(nuclens.open_run(run_name).read_nuclei(), expected)


@pytest.mark.parametrize("run_name", ["study", "measured"])
def test_open_run_returns_stored_spots_without_images(run_name):
    shutil.rmtree("simulated")
    expected = pd.read_parquet(f"expected/{run_name}_spots.parquet")
    assert_contains_columns(nuclens.open_run(run_name).read_spots(), expected)


@pytest.mark.parametrize("run_name", FINISHED_RUNS)
def test_record_has_stored_values_under_documented_keys(run_name, released_directory):
    stored = read_json(released_directory / run_name / "run.json")
    record = nuclens.open_run(run_name).record
    assert record["format_version"] >= 1
    keys = [
        "nuclens_version",
        "segmenter",
        "settings",
        "samples",
        "ranker",
        "selection",
        "probes",
        "question",
    ]
    assert_contains_values(record, {key: stored[key] for key in keys if key in stored})
    input_keys = [
        "id",
        "files",
        "status",
        "error",
        "nuclei",
        "nuclear_channel",
        "pixel_size_um",
        "diameter_px",
    ]
    expected_inputs = [{key: image[key] for key in input_keys if key in image} for image in stored["inputs"]]
    assert_contains_values(record["inputs"], expected_inputs)


@pytest.mark.parametrize("run_name", FINISHED_RUNS)
def test_run_exposes_stored_labels_report_and_failures(run_name, released_directory):
    run = nuclens.open_run(run_name)
    assert run.failures == read_json("expected/failures.json")[run_name]
    assert run.folder.report.resolve() == Path(run_name, "report.html").resolve()
    for image_id in IMAGE_IDS[:2]:
        released_labels = released_directory / run_name / "labels" / f"{image_id}.ome.tif"
        assert run.folder.labels(image_id).read_bytes() == released_labels.read_bytes()


def test_rank_without_images_reproduces_stored_tables(released_directory):
    shutil.rmtree("simulated")
    names = ["nuclei.csv", "counts.csv", "quality.csv", "selected.csv", "spots.csv", "signals.csv"]
    for name in names:
        Path("study", name).unlink()
    ranking = nuclens.rank("study", wanted=40, **STORED_SELECTION)
    for name in names:
        assert_csv_preserved(f"study/{name}", released_directory)
    assert len(ranking.selected) == len(pd.read_csv("study/selected.csv"))
    assert list(ranking.samples["sample"]) == list(pd.read_csv("study/quality.csv")["sample"])
    assert read_grade_rows("study/grades.sqlite") == read_grade_rows(
        released_directory / "study/grades.sqlite"
    )


@pytest.mark.parametrize("run_name", ["classical", "custom_model", "measured"])
def test_rank_without_images_applies_new_selection(run_name):
    shutil.rmtree("simulated")
    ranking = nuclens.rank(run_name, top=3)
    nuclei = pd.read_parquet(f"expected/{run_name}_nuclei.parquet")
    assert_contains_columns(ranking.run.read_nuclei(), nuclei)
    expected = nuclei[~nuclei["on_border"]].sort_values("quality").groupby("image").tail(3)
    selected = pd.read_csv(f"{run_name}/selected.csv")
    assert sorted(selected["quality"]) == pytest.approx(sorted(expected["quality"]), rel=1e-5)


def test_compare_without_images_reproduces_stored_comparisons(released_directory):
    shutil.rmtree("simulated")
    Path("study/comparisons.csv").unlink()
    comparison = nuclens.compare("study", "normal", measure="nedt", min_nuclei=6, **STORED_SELECTION)
    # These two columns hold messages, whose wording may change.
    assert_csv_preserved("study/comparisons.csv", released_directory, ["note", "at_other_cut_offs"])
    verdicts = comparison.table.query("level == 'group'").set_index("probe")["verdict"]
    assert verdicts.to_dict() == {"A": "repositioned", "B": "no shift found"}
    stored_question = read_json(released_directory / "study/run.json")["question"]
    assert_contains_values(comparison.run.record["question"], stored_question)


def test_fish_finds_new_probe_in_moved_images_and_keeps_stored_selection():
    signals = nuclens.fish("study", {"Renamed": "GeneB"}, images="simulated/images")
    assert set(signals.run.read_spots()["probe"]) == {"Renamed"}
    assert_contains_values(signals.run.record["selection"], STORED_SELECTION)
    assert signals.samples["mean_copies"].between(1, 2.5).all()
    expected = pd.read_parquet("expected/study_nuclei.parquet")
    columns = ["image", "label", "region", "patient", "ring_mean_Ki67", "positive_Ki67", "review_grade"]
    assert_contains_columns(signals.run.read_nuclei(), expected[columns])


def test_rank_with_stored_ranker_reproduces_released_qualities(run_command):
    run_command("nuclens rank study --ranker ranker.json --images simulated/images")
    expected = pd.read_parquet("expected/study_fitted_quality.parquet")
    assert_contains_columns(nuclens.open_run("study").read_nuclei(), expected, atol=1e-5)


def test_fit_ranker_uses_stored_grades_and_replaces_stored_ranker(released_directory):
    fit = nuclens.fit_ranker("study", "ranker.json", images="simulated/images")
    assert fit.validation.roc_area > 0.5
    assert 0 <= fit.validation.calibration_error <= 1
    assert fit.validation.gained in (True, False)
    report = fit.report.read_text("utf-8")
    assert "synthetic-a" in report
    assert "synthetic-b" in report
    assert {"format_version", "intercept"} <= set(read_json("ranker.json"))
    assert read_grade_rows("study/grades.sqlite") == read_grade_rows(
        released_directory / "study/grades.sqlite"
    )


def test_undone_grade_is_not_counted():
    assert [row[1] for row in read_grade_rows("study/grades.sqlite") if row[-1]] == [IMAGE_IDS[3]]
    nuclei = nuclens.open_run("study").read_nuclei()
    assert set(nuclei.dropna(subset="review_grade")["image"]) == set(IMAGE_IDS[:3])


def test_stored_model_reproduces_released_labels():
    result = nuclens.segment(IMAGE_PATHS[0], model="tiny.onnx", diameter_px=20)
    expected = tifffile.imread(f"custom_model/labels/{IMAGE_IDS[0]}.ome.tif")
    assert expected.max() > 10
    assert compute_f1(expected, result.labels) >= MIN_RECOMPUTED_F1


def test_segment_accepts_stored_model_and_ranker(run_command, released_directory):
    run_command(
        f"nuclens segment {IMAGE_PATHS[0]} -o new --model tiny.onnx --ranker ranker.json --diameter 20"
    )
    record = nuclens.open_run("new").record
    stored = read_json(released_directory / "custom_model/run.json")
    assert record["segmenter"]["outlines"] == stored["segmenter"]["outlines"]
    assert_contains_values(record["ranker"], stored["ranker"])


def test_config_replays_classical_settings(run_command):
    run_command(f"nuclens segment {IMAGE_PATHS[0]} -o new --config classical/run.json")
    run = nuclens.open_run("new")
    assert_contains_values(run.record["settings"], read_json("classical/run.json")["settings"])
    assert "mean_Ki67" not in run.read_nuclei()
    expected = tifffile.imread(f"classical/labels/{IMAGE_IDS[0]}.ome.tif")
    assert compute_f1(expected, tifffile.imread(run.folder.labels(IMAGE_IDS[0]))) >= MIN_RECOMPUTED_F1


def test_config_replays_marker_settings_on_other_images():
    shutil.copy(IMAGE_PATHS[0], "other.ome.tif")
    nuclei = nuclens.segment("other.ome.tif", config="study/run.json").nuclei
    assert list(nuclei["positive_Ki67"]) == list(nuclei["mean_Ki67"] >= 250)
    assert nuclei["ring_area_px"].sum() > 0


@pytest.mark.parametrize(
    ("function_name", "options"),
    [("measure", {"masks": "simulated/truth"}), ("segment", {"model": "tiny.onnx", "diameter_px": 20})],
    ids=["measure", "segment"],
)
def test_interrupted_run_resumes_from_finished_images(function_name, options):
    run_name = f"interrupted_{function_name}"
    with pytest.raises(nuclens.UsageError):
        nuclens.open_run(run_name)
    stored = read_json(f"{run_name}/run.json")
    label_paths = sorted(Path(run_name, "labels").iterdir())
    assert len(label_paths) == 2
    identities = [get_file_identity(path) for path in label_paths]
    contents = {path.read_bytes() for path in label_paths}

    getattr(nuclens, function_name)(IMAGE_PATHS[:3], output=run_name, expand_um=1.5, **options)

    run = nuclens.open_run(run_name)
    assert [image["status"] for image in run.record["inputs"]] == ["done"] * 3
    assert list(run.read_nuclei()["image"].unique()) == IMAGE_IDS[:3]
    assert contents <= {path.read_bytes() for path in Path(run_name).rglob("*.ome.tif")}
    # Another version, or another size network, legitimately invalidates the stored labels.
    is_same_version = nuclens.__version__ == stored["nuclens_version"]
    is_same_network = run.record["segmenter"].get("sizes") == stored["segmenter"].get("sizes")
    if is_same_version and is_same_network:
        assert [get_file_identity(path) for path in label_paths] == identities
        assert not list(Path(run_name).glob("earlier/**/*.tif"))


def test_repeated_measure_keeps_stored_nuclei_and_probes(run_command):
    run_command(
        f"nuclens measure {' '.join(IMAGE_PATHS[:2])} --masks simulated/truth --expand 1.5 -o measured"
    )
    run = nuclens.open_run("measured")
    expected = pd.read_parquet("expected/measured_nuclei.parquet")
    columns = ["image", "label", "area_px", "mean_DAPI", "cell_mean_Ki67"]
    assert_contains_columns(run.read_nuclei(), expected[columns], rtol=1e-6)
    assert set(run.read_spots()["probe"]) == {"A", "B"}


def test_export_replaces_stored_exports_of_same_run(run_command, released_directory, workspace):
    # export.json identifies its run by absolute path. Update it, as if the run had never moved.
    manifest = read_json("export/export.json") | {"run": str((workspace / "measured").resolve())}
    Path("export/export.json").write_text(json.dumps(manifest), encoding="utf-8")
    geojson_paths = nuclens.export("measured", "geojson", "export")
    run_command("nuclens export measured --to rois -o export")

    assert set(manifest["files"]) <= {path.name for path in Path("export").iterdir()}
    assert len(geojson_paths) == 2
    for path in geojson_paths:
        expected_features = read_json(released_directory / "export" / path.name)["features"]
        geometries = [feature["geometry"] for feature in read_json(path)["features"]]
        assert geometries == [feature["geometry"] for feature in expected_features]
    first_archive, _ = sorted((released_directory / "export").glob("*.zip"))
    with (
        zipfile.ZipFile(first_archive) as expected,
        zipfile.ZipFile(f"export/{first_archive.name}") as actual,
    ):
        assert actual.namelist() == expected.namelist()


def test_export_of_new_format_keeps_stored_exports(run_command, released_directory):
    run_command("nuclens export measured --to h5ad -o export")
    assert Path("export/nuclei.h5ad").is_file()
    for name in read_json(released_directory / "export/export.json")["files"]:
        assert Path("export", name).read_bytes() == (released_directory / "export" / name).read_bytes()


def test_benchmark_of_stored_runs_reproduces_stored_scores(released_directory):
    result = nuclens.benchmark(
        "simulated/benchmark_truth",
        "benchmark",
        predictions={"study": "study", "classical": "classical"},
        samples="simulated/samples.csv",
    )
    assert not result.failures
    assert (
        result.recommendation.winner == read_json(released_directory / "benchmark/benchmark.json")["winner"]
    )
    assert result.recommendation.text
    for name in ("scores", "images", "summary", "differences"):
        ignored_columns = ["recommendation"] if name == "summary" else []  # A message.
        assert_csv_preserved(f"benchmark/{name}.csv", released_directory, ignored_columns)
        assert len(getattr(result, name)) == len(pd.read_csv(f"benchmark/{name}.csv"))


def test_agree_on_stored_runs_reproduces_stored_agreement(released_directory):
    agreement = nuclens.agree("measured", "study", "agreement")
    for name in ("summary", "positions"):
        assert_csv_preserved(f"agreement/{name}.csv", released_directory)
        assert len(getattr(agreement, name)) == len(pd.read_csv(f"agreement/{name}.csv"))
    expected_verdicts = pd.read_csv(released_directory / "agreement/verdicts.csv")
    assert set(expected_verdicts.columns) <= set(agreement.verdicts.columns)
    assert len(agreement.verdicts) == len(expected_verdicts)
