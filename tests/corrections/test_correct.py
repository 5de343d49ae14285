import json
import shutil
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tifffile
from correction_helpers import SHAPE, edit_labels, get_changes, read_labels, read_nuclei
from helpers import draw_discs, read_file_tree, save_tiff

import nuclens
from nuclens.api.inputs import open_pipeline
from nuclens.io import tables, temporary_arrays
from nuclens.measurement.nucleus_table import NucleusMeasurer
from nuclens.pipeline.label_sources import SegmenterLabelSource
from nuclens.runs.grade_store import add_grade
from nuclens.segmentation.network.segmenter import NetworkSegmenter
from nuclens.training.annotations import read_graded_crops

pytestmark = pytest.mark.usefixtures("disc_run")


@pytest.fixture
def edit(disc_run):
    """Write an edited mask of `a` to `masks`, and return its labels and the expected changes."""
    edited, changes = edit_labels(read_labels())
    save_tiff(Path("masks/a.tif"), edited)
    return edited, changes


def list_manual_labels():
    return set(read_nuclei().query("origin == 'manual'").index)


def assert_measurements_equal(run, expected_run):
    actual, expected = (
        table.read_nuclei()
        .drop(columns=["quality", "origin"])
        .sort_values(["image", "label"], ignore_index=True)
        for table in (run, expected_run)
    )
    pd.testing.assert_frame_equal(actual, expected, rtol=1e-9)


def build_square_feature(left, top, side_px, **properties):
    ring = [[left, top], [left + side_px, top], [left + side_px, top + side_px], [left, top + side_px]]
    geometry = {"type": "Polygon", "coordinates": [[*ring, ring[0]]]}
    return {"type": "Feature", "geometry": geometry, "properties": {"objectType": "annotation", **properties}}


def export_features():
    nuclens.export("run", "geojson", "export")
    return json.loads(Path("export/a.geojson").read_text())["features"]


def write_features(features):
    Path("export/a.geojson").write_text(json.dumps({"type": "FeatureCollection", "features": features}))


def test_command_stores_changes_and_keeps_other_nuclei(cli, edit):
    edited, changes = edit
    before = read_nuclei()
    assert cli("correct", "run", "--masks", "masks") == (
        0,
        "1 added, 1 changed, 1 deleted in 1 of 2 images.\n",
        [],
    )
    after = read_nuclei()
    assert np.array_equal(read_labels(), edited)
    assert list_manual_labels() == {label for label, change in changes.items() if change != "deleted"}
    columns = ["x_px", "area_px", "quality", "origin"]
    assert (
        after[columns].query("origin == 'automatic'").equals(before[columns].drop(changes, errors="ignore"))
    )
    assert cli("correct", "run", "--masks", "masks")[1] == "No outline differs from the run.\n"


def test_tables_equal_those_of_measuring_corrected_labels(disc_study, edit):
    run = nuclens.correct("run", "masks").run
    assert_measurements_equal(run, nuclens.measure(disc_study / "images", "run/labels", "new", expand_um=3))
    assert Path("run/counts.csv").read_text() == Path("new/counts.csv").read_text()


def test_only_neighbors_are_measured_and_nothing_is_segmented(monkeypatch):
    measured_labels = []
    measure_boxes = NucleusMeasurer.__call__

    def record_boxes(measurer, boxes):
        measured_labels.extend(boxes[:, 0])
        return measure_boxes(measurer, boxes)

    monkeypatch.setattr(NucleusMeasurer, "__call__", record_boxes)
    monkeypatch.delattr(SegmenterLabelSource, "write_labels")
    labels = read_labels()
    nuclens.correct("run", {"a": np.where(labels == labels[20, 20], 0, labels)})
    assert sorted(measured_labels) == sorted(labels[[20, 50, 50], [50, 20, 50]])


def test_manual_outlines_are_selected_unless_on_border():
    labels = read_labels()
    labels[120:124, 20:60] = 100
    labels[140:, 100:120] = 101
    nuclens.correct("run", {"a": labels})
    assert nuclens.rank("run", min_quality=0.99, where="origin = manual").selected["label"].tolist() == [100]


def test_unchanged_nucleus_keeps_grade_and_changed_nucleus_loses_it(disc_run, edit):
    nuclei = disc_run.read_image_nuclei(disc_run.images[0])
    for outline_hash in nuclei["outline_hash"].tolist():
        add_grade(disc_run.folder.grades, "A", "a", outline_hash, "reject")
    nuclens.correct("run", "masks")
    assert set(read_nuclei().query("review_grade != 0").index) == list_manual_labels()
    assert set(pd.read_csv("run/selected.csv").query("image == 'a'")["label"]) == list_manual_labels()


def test_undo_restores_each_earlier_state(cli, edit):
    def read_state():
        return read_labels().tobytes(), Path("run/nuclei.csv").read_bytes()

    states = [read_state()]
    nuclens.correct("run", "masks")
    states.append(read_state())
    nuclens.correct("run", {"a": np.where(edit[0] == 500, 0, edit[0])})
    assert len({*states, read_state()}) == 3
    for state in reversed(states):
        assert cli("correct", "run", "--undo")[0] == 0
        assert read_state() == state
    assert cli("correct", "run", "--undo") == (2, "", ["nuclens: run has no correction to undo."])


def test_undo_of_one_image_keeps_other_image(edit):
    nuclens.correct("run", {"a": edit[0], "b": edit_labels(read_labels("b"))[0]})
    nuclei = nuclens.correct("run", undo=True, image="b").run.read_nuclei()
    assert set(nuclei.query("origin == 'manual'")["image"]) == {"a"}


@pytest.mark.parametrize("options", [{"diameter_px": 20}, {"method": "fiji-like", "diameter_px": 20}])
def test_corrections_survive_new_segmentation(disc_study, edit, options):
    edited, _ = edit
    nuclens.correct("run", "masks")
    run = nuclens.segment(disc_study / "images", "run", **options)
    labels = read_labels()
    for pixel in [(50, 50), (125, 70)]:
        assert np.array_equal(labels == labels[pixel], edited == edited[pixel])
    assert list_manual_labels() == {labels[50, 50], labels[125, 70]}
    assert not labels[50, 110]
    assert any("another segmentation" in warning.message for warning in run.manifest.warnings) == (
        "method" in options
    )
    assert_measurements_equal(run, nuclens.measure(disc_study / "images", "run/labels", "new"))
    nuclens.correct("run", undo=True)
    assert np.array_equal(read_labels(), nuclens.segment(disc_study / "images/a.ome.tif", **options).labels)


def test_corrections_follow_renamed_image_but_not_other_pixels(disc_study, edit):
    nuclens.correct("run", "masks")
    Path("images").mkdir()
    shutil.copy(disc_study / "images/b.ome.tif", "images/a.ome.tif")
    run = nuclens.segment("images", "run", diameter_px=20)
    assert not list_manual_labels()
    assert "kept, but not applied" in run.manifest.warnings[0].message
    shutil.copy(disc_study / "images/a.ome.tif", "c.ome.tif")
    run = nuclens.segment("c.ome.tif", "run", diameter_px=20)
    assert np.array_equal(read_labels("c"), edit[0])
    assert not run.manifest.warnings


@pytest.mark.parametrize(
    ("name", "create_mask", "message"),
    [
        ("b.tif", lambda labels: labels[:-1], "expected 190 x 150 px"),
        ("c.tif", lambda labels: labels, "matches no image of the run"),
        ("a_mask.tif", lambda labels: labels, "match this image"),
        ("b.tif", lambda labels: labels * (labels < 4), "only 3 of the 18 nuclei"),
        ("b.tif", lambda labels: np.roll(labels, 15, (0, 1)), "only 0 of the 18 nuclei"),
        ("b.tif", lambda labels: labels / 2, "labels must be integers"),
    ],
)
def test_invalid_mask_is_rejected_and_changes_nothing(cli, edit, name, create_mask, message):
    save_tiff(Path("masks") / name, create_mask(read_labels("b")))
    files = read_file_tree(Path("run"))
    exit_status, _, (error_line,) = cli("correct", "run", "--masks", "masks")
    assert exit_status == 1
    assert message in error_line
    assert read_file_tree(Path("run")) == files


def test_missing_image_is_rejected_before_anything_is_saved(disc_study, edit):
    shutil.copytree(disc_study / "images", "images")
    nuclens.rank("run", images="images")
    shutil.move("images", "moved")
    with pytest.raises(nuclens.InputError, match="no longer exists"):
        nuclens.correct("run", "masks")
    assert not Path("run/corrections.sqlite").exists()
    assert get_changes(nuclens.correct("run", "masks", images="moved")) == edit[1]


def test_force_accepts_empty_mask_with_any_name():
    save_tiff(Path("empty.tif"), np.zeros(SHAPE, np.uint16))
    run = nuclens.correct("run", "empty.tif", image="a", force=True).run
    assert [image.nucleus_count for image in run.images] == [0, 18]
    assert read_nuclei().empty


def test_binary_mask_is_rejected_if_nuclei_touch(disc_study, edit):
    nuclens.measure(disc_study / "images/a.ome.tif", "masks", "imported")
    save_tiff(Path("binary/a.tif"), (edit[0] > 0).astype(np.uint8))
    with pytest.raises(nuclens.InputError, match="binary"):
        nuclens.correct("imported", "binary")


@pytest.mark.parametrize("export_format", ["geojson", "rois", "ome-zarr"])
def test_exported_corrections_are_found_in_original_run(edit, export_format):
    edited, changes = edit
    shutil.copytree("run", "other")
    nuclens.export(nuclens.correct("other", "masks").run, export_format, "export")
    added_label = 500 if export_format == "ome-zarr" else 19
    expected = {added_label if label == 500 else label: change for label, change in changes.items()}
    assert get_changes(nuclens.correct("run", "export")) == expected
    assert np.array_equal(read_labels(), np.where(edited == 500, added_label, edited))


def test_qupath_annotation_among_exported_cells_is_added():
    write_features([*export_features(), build_square_feature(60, 120, 15)])
    assert get_changes(nuclens.correct("run", "export")) == {19: "added"}
    assert read_nuclei().loc[19, "area_px"] == 225


def test_polygon_drawn_over_undeleted_polygon_is_rejected():
    write_features([*export_features(), build_square_feature(38, 38, 25)])
    with pytest.raises(nuclens.InputError, match="outlines overlap near x = 4"):
        nuclens.correct("run", "export")


def test_nuclei_outside_exported_region_are_kept():
    features = [
        feature for feature in export_features() if feature["properties"]["measurements"]["x_px"] < 95
    ]
    deleted_label = int(features.pop()["properties"]["name"])
    write_features([*features, build_square_feature(0, 0, 95)])
    assert get_changes(nuclens.correct("run", "export")) == {deleted_label: "deleted"}


def test_nuclei_that_export_omits_are_kept(disc_study):
    Path("regions").mkdir()
    Path("regions/a.geojson").write_text(json.dumps(build_square_feature(0, 0, 95, name="core")))
    nuclens.segment(disc_study / "images/a.ome.tif", "run", diameter_px=20, regions="regions", include="core")
    assert len(export_features()) == 9
    assert nuclens.correct("run", "export").changes.empty


@pytest.mark.parametrize("arguments", [(), ("--masks", "run/labels")])
def test_label_file_edited_in_run_is_imported(cli, edit, arguments):
    original = read_labels()
    content = save_tiff(Path("run/labels/a.ome.tif"), edit[0]).read_bytes()
    assert "Store the edits with `nuclens correct run`" in cli("rank", "run")[2][0]
    assert cli("correct", "run", *arguments)[0] == 0
    assert len(list_manual_labels()) == 2
    assert content in read_file_tree(Path("run/earlier")).values()
    assert cli("rank", "run")[0] == 0
    nuclens.correct("run", undo=True)
    assert np.array_equal(read_labels(), original)


def test_label_file_that_segment_archives_can_be_imported(disc_study, edit, caplog):
    save_tiff(Path("run/labels/a.ome.tif"), edit[0])
    nuclens.segment(disc_study / "images", "run", diameter_px=20, expand_um=3)
    assert "The label files of a have edits" in caplog.text
    (archived_path,) = Path("run/earlier").glob("a.*")
    assert get_changes(nuclens.correct("run", archived_path, image="a")) == edit[1]


def test_deleted_label_file_is_restored_with_its_corrections(edit):
    nuclens.correct("run", "masks")
    Path("run/labels/a.ome.tif").unlink()
    nuclens.rank("run")
    assert np.array_equal(read_labels(), edit[0])


def test_released_run_can_be_corrected_and_restored():
    shutil.copytree(Path(__file__).parents[1] / "compatibility" / "fixtures", "released")
    run = nuclens.open_run("released/classical")
    image_id = run.images[0].id
    labels = read_labels(image_id, "released/classical")
    label_path = run.folder.labels(image_id)
    content = label_path.read_bytes()
    save_tiff(label_path, labels * (labels != 1))
    with pytest.raises(nuclens.InputError, match="repeat the command that made the run"):
        nuclens.correct(run)
    label_path.write_bytes(content)
    correction = nuclens.correct(run, {image_id: labels * (labels != 1)}, images="released/simulated")
    assert get_changes(correction) == {1: "deleted"}
    nuclens.correct(run, undo=True)
    assert label_path.read_bytes() == content


@pytest.mark.parametrize("interrupted_name", ["a.json", "a.ome.tif", "nuclei.csv", "run.json"])
def test_interrupted_correction_is_never_omitted_and_is_finished_later(edit, monkeypatch, interrupted_name):
    replace_file = Path.replace

    def replace_and_interrupt(source, target):
        result = replace_file(source, target)
        if target.name == interrupted_name:
            raise KeyboardInterrupt
        return result

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", replace_and_interrupt)
        with pytest.raises(KeyboardInterrupt):
            nuclens.correct("run", "masks")
    with pytest.raises(nuclens.UsageError, match="finish with `nuclens correct run`"):
        nuclens.open_run("run")
    nuclens.rank("run")
    assert np.array_equal(read_labels(), edit[0])
    assert len(list_manual_labels()) == 2


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGKILL")
def test_killed_process_loses_no_saved_correction(edit):
    script = (
        "import os, signal, nuclens, nuclens.pipeline.run_correction as stage\n"
        "stage.sync_corrections = lambda *_: os.kill(os.getpid(), signal.SIGKILL)\n"
        "nuclens.correct('run', 'masks')"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGKILL
    nuclens.correct("run")
    assert np.array_equal(read_labels(), edit[0])


def test_lost_database_does_not_revert_corrections_silently(edit):
    nuclens.correct("run", "masks")
    Path("run/corrections.sqlite").unlink()
    with pytest.raises(nuclens.InputError, match=r"corrections\.sqlite is missing"):
        nuclens.rank("run")
    assert np.array_equal(read_labels(), edit[0])


def test_database_of_newer_version_is_rejected(edit):
    nuclens.correct("run", "masks")
    with closing(sqlite3.connect("run/corrections.sqlite")) as database:
        database.execute("PRAGMA user_version = 2")
    with pytest.raises(nuclens.UsageError, match="newer nuclens"):
        nuclens.open_run("run")


def test_training_uses_exactly_the_manual_outlines(edit):
    nuclens.correct("run", "masks")
    with open_pipeline("run") as pipeline:
        crops = list(read_graded_crops(pipeline, NetworkSegmenter(), 20))
    assert sum(crop.nucleus_count for crop in crops) == 2
    expected_area_px = read_nuclei().query("origin == 'manual'")["area_px"].sum()
    assert sum(np.count_nonzero(crop.labels) for crop in crops) == expected_area_px


def test_ranker_is_fitted_without_manual_outlines(study):
    run = nuclens.open_run(study / "run")
    labels = tifffile.imread(run.folder.labels("glands"))
    labels[80:120, 80:120] = 5000
    nuclens.correct(run, {"glands": labels})
    nuclens.fit_ranker(run, "ranker.json", truth=study / "truth", features=["shape", "layout"])
    nuclei = nuclens.rank(run, ranker="ranker.json").run.read_nuclei()
    assert ((nuclei["quality"] == 1) == (nuclei["origin"] == "manual")).all()


def test_sample_sheet_keeps_its_origin_column(disc_study):
    Path("samples.csv").write_text("image,origin\na,colon\nb,lung\n")
    nuclens.measure(disc_study / "images", disc_study / "truth", "new", samples="samples.csv")
    assert set(read_nuclei(run="new")[["origin", "outline_origin"]].itertuples(index=False)) == {
        ("colon", "imported")
    }


@pytest.mark.parametrize("added_label", [900, 70_000])
def test_slide_has_corrections_in_every_pyramid_level_and_table(monkeypatch, added_label):
    monkeypatch.setattr(temporary_arrays, "MAX_FIELD_PIXELS", 100_000)
    monkeypatch.setattr(tables, "_MAX_CHUNK_CELLS", 300)
    image, labels = draw_discs((120, 2100), [(40, column) for column in range(32, 2100, 60)], 24)
    save_tiff(Path("slide/s.tif"), image)
    nuclens.measure("slide", save_tiff(Path("s.tif"), labels), "slide_run")
    labels[labels == 3] = 0
    labels[35:45, 500:540] = 9  # This nucleus spans two tiles.
    labels[81:103, 2077:2099] = added_label
    correction = nuclens.correct("slide_run", save_tiff(Path("masks/s.tif"), labels))
    assert get_changes(correction) == {3: "deleted", 9: "changed", added_label: "added"}
    for level in range(3):
        pixels = tifffile.imread("slide_run/labels/s.ome.tif", level=level)
        assert np.array_equal(pixels, labels[:: 2**level, :: 2**level])
    assert_measurements_equal(correction.run, nuclens.measure("slide", "masks", "new"))
