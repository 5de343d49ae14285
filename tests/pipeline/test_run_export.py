"""Run exports, read back with each format's reference library and with nuclens."""

import json
from typing import NamedTuple

import anndata
import numpy as np
import pytest
import roifile
import shapely
import tifffile
import zarr
from helpers import read_file_tree, save_ome_tiff, save_tiff
from ome_zarr_models.v04.image import Image
from skimage.segmentation import expand_labels

import nuclens
from nuclens.io.writers import imagej


class EdgeCaseRuns(NamedTuple):
    labels: np.ndarray
    plain: nuclens.Run
    expanded: nuclens.Run


@pytest.fixture(scope="module")
def edge_case_runs(tmp_path_factory):
    """Return a label image with edge-case shapes, and its runs with `expand_um` 0 and 1.

    The shapes are a pixel, a line, a ring around a nucleus, two blocks that touch at a corner, and a C whose
    ends touch at a corner.
    """
    directory = tmp_path_factory.mktemp("export")
    labels = np.zeros((40, 60), np.uint32)
    labels[2, 2] = 1
    labels[5, 5:15] = 2
    labels[10:20, 10:20] = 300
    labels[12:18, 12:18] = 0
    labels[14:16, 14:16] = 70_000
    labels[25:28, 25:28] = 5
    labels[28:31, 28:31] = 5
    labels[30:33, 40:43] = 6
    labels[31, 41] = 0
    labels[30, 40] = 0
    intensity = np.random.default_rng(0).random((2, 40, 60), np.float32)
    intensity[1, 2, 2] = np.nan
    for image_id in ("a", "sub/é b"):
        save_ome_tiff(
            directory / f"in/{image_id}.ome.tif", intensity, names=["DAPI", 'CD4/"8"'], PhysicalSizeX=0.5
        )
        save_tiff(directory / f"masks/{image_id}.tif", labels)
    (directory / "s.csv").write_text("image,patient\na,007\né b,=1+1\n", "utf-8")
    runs = [
        nuclens.measure(
            directory / "in",
            directory / "masks",
            directory / f"run{expand_um}",
            samples=directory / "s.csv",
            expand_um=expand_um,
        )
        for expand_um in (0, 1)
    ]
    return EdgeCaseRuns(labels, *runs)


def reject_json_constant(constant):
    raise ValueError(constant)


def test_geojson_export_is_strict_json_with_valid_exact_polygons(edge_case_runs, tmp_path):
    labels, plain_run, expanded_run = edge_case_runs
    for run, object_type, geometry_key in [
        (plain_run, "detection", "geometry"),
        (expanded_run, "cell", "nucleusGeometry"),
    ]:
        path = nuclens.export(run, "geojson", tmp_path / object_type)[1]
        features = json.loads(path.read_text("utf-8"), parse_constant=reject_json_constant)["features"]
        assert len(features) == 6
        for feature in features:
            properties = feature["properties"]
            nucleus_polygon = shapely.from_geojson(json.dumps(feature[geometry_key]))
            measurements = properties["measurements"]
            mask = labels == int(properties["name"])
            assert properties["objectType"] == object_type
            assert properties["metadata"]["patient"] == "=1+1"
            assert nucleus_polygon.is_valid
            assert nucleus_polygon.area == mask.sum()
            assert (nucleus_polygon.centroid.x, nucleus_polygon.centroid.y) == pytest.approx(
                (measurements["x_px"] + 0.5, measurements["y_px"] + 0.5)
            )
            assert all(isinstance(value, float) for value in measurements.values())
            assert ('mean_CD4/"8"' in measurements) == (properties["name"] != "1")
            cell_mask = expand_labels(labels, 2 * (object_type == "cell")) == int(properties["name"])
            assert shapely.geometry.shape(feature["geometry"]).area == cell_mask.sum()


def test_roi_export_splits_large_sets_and_removes_obsolete_parts(edge_case_runs, tmp_path, monkeypatch):
    monkeypatch.setattr(imagej, "MAX_ROIS_PER_SET", 4)
    paths = nuclens.export(edge_case_runs.plain, "rois", tmp_path)
    assert [path.name for path in paths[:2]] == ["a.zip", "a.part2.zip"]
    assert [roi.name for path in paths[:2] for roi in roifile.roiread(path)] == [
        "1",
        "2",
        "5",
        "6",
        "300",
        "70000",
    ]
    monkeypatch.setattr(imagej, "MAX_ROIS_PER_SET", 9)
    nuclens.export(edge_case_runs.plain, "rois", tmp_path)
    assert not (tmp_path / "a.part2.zip").exists()


def test_h5ad_export_matches_nucleus_table(edge_case_runs, tmp_path):
    run = edge_case_runs.expanded
    annotated_data = anndata.read_h5ad(*nuclens.export(run, "h5ad", tmp_path))
    nuclei = run.read_nuclei()
    assert list(annotated_data.var_names) == ["DAPI", 'CD4/"8"']
    assert annotated_data.obs_names.is_unique
    assert np.allclose(annotated_data.X, nuclei[["mean_DAPI", 'mean_CD4/"8"']], equal_nan=True)
    assert np.allclose(annotated_data.layers["ring_median"][:, 0], nuclei["ring_median_DAPI"], equal_nan=True)
    assert np.array_equal(annotated_data.obsm["spatial"], nuclei[["x_um", "y_um"]])
    for column_name in ("image", "patient", "label", "quality", "on_border", "x_um"):
        assert annotated_data.obs[column_name].tolist() == nuclei[column_name].tolist()


def test_run_without_nuclei_exports_in_every_format(tmp_path):
    run = nuclens.segment(save_tiff(tmp_path / "a.tif", np.zeros((30, 30), np.uint8)), tmp_path / "run")
    assert anndata.read_h5ad(*nuclens.export(run, "h5ad", tmp_path / "out")).shape == (0, 1)
    assert json.loads(nuclens.export(run, "geojson", tmp_path / "out")[0].read_text())["features"] == []
    assert len(nuclens.export(run, "rois", tmp_path / "out")) == 0
    assert len(nuclens.export(run, "ome-zarr", tmp_path / "out")) == 1


def test_ome_zarr_export_is_valid_and_round_trips_through_measure(cli, tmp_path, tissue):
    image = np.tile(tissue.image, (1, 5))
    run = nuclens.segment(
        save_ome_tiff(tmp_path / "a.ome.tif", image, "YX", PhysicalSizeX=0.4), tmp_path / "run"
    )
    for _ in range(2):
        assert cli("export", tmp_path / "run", "--to", "ome-zarr", "-o", tmp_path / "out")[0] == 0
    root = zarr.open_group(tmp_path / "out/a.ome.zarr", mode="r")
    labels = tifffile.imread(run.folder.labels("a"))
    assert Image.from_zarr(root).labels.attributes.labels == ["nuclei"]
    assert np.array_equal(root["labels/nuclei/1"], labels[::2, ::2])
    remeasured_segmentation = nuclens.measure(
        tmp_path / "out/a.ome.zarr", tmp_path / "out/a.ome.zarr/labels/nuclei"
    )
    assert np.array_equal(remeasured_segmentation.labels, labels)
    assert remeasured_segmentation.nuclei["area_um2"].equals(run.read_nuclei()["area_um2"])


def test_export_rejects_files_of_users_and_other_runs(cli, edge_case_runs, tmp_path):
    (tmp_path / "a.geojson").write_text("my regions")
    assert cli("export", edge_case_runs.plain.folder.path, "--to", "geojson", "-o", tmp_path)[0] == 2
    assert cli("export", edge_case_runs.plain.folder.path, "--to", "rois", "-o", tmp_path)[0] == 0
    assert cli("export", edge_case_runs.plain.folder.path, "--to", "geojson", "-o", tmp_path)[0] == 2
    assert cli("export", edge_case_runs.expanded.folder.path, "--to", "rois", "-o", tmp_path)[0] == 2
    assert (tmp_path / "a.geojson").read_text() == "my regions"


@pytest.mark.parametrize("export_format", ["geojson", "rois"])
def test_export_directory_is_valid_benchmark_ground_truth(tmp_path, tissue, export_format):
    image_path = save_tiff(tmp_path / "a.tif", tissue.image)
    nuclens.export(nuclens.segment(image_path, tmp_path / "run"), export_format, tmp_path / "out")
    benchmark_result = nuclens.benchmark(tmp_path / "out", images=image_path, methods=["network"])
    assert (len(benchmark_result.failures), benchmark_result.summary["f1"][0]) == (0, 1)


def test_export_removes_only_its_obsolete_files(fish_run, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(imagej, "MAX_ROIS_PER_SET", 50)
        assert tmp_path / "out/P0.part2.zip" in nuclens.export("run", "rois", tmp_path / "out")
    nuclens.export("run", "geojson", "out")
    (tmp_path / "out/P0.part1_corrected.zip").write_text("my outlines")
    nuclens.segment("images/P0.ome.tif", "run")
    nuclens.export("run", "rois", "out")
    listed_files = json.loads((tmp_path / "out/export.json").read_text())["files"]
    assert listed_files == ["P0.geojson", "P0.zip", "P1.geojson"]
    assert {path.name for path in (tmp_path / "out").glob("P*")} == {*listed_files, "P0.part1_corrected.zip"}


def test_export_rejects_user_file_with_name_of_roi_part(fish_run, tmp_path, monkeypatch):
    nuclens.export("run", "rois", "out")
    (tmp_path / "out/P0.part2.zip").write_text("my outlines")
    original_contents = read_file_tree(tmp_path / "out")
    monkeypatch.setattr(imagej, "MAX_ROIS_PER_SET", 50)
    with pytest.raises(nuclens.UsageError, match=r"P0\.part2\.zip"):
        nuclens.export("run", "rois", "out")
    assert read_file_tree(tmp_path / "out") == original_contents


def test_export_ignores_listed_paths_outside_its_directory(fish_run, tmp_path):
    nuclens.export("run", "geojson", "out")
    (tmp_path / "mine.geojson").write_text("my regions")
    manifest = json.loads((tmp_path / "out/export.json").read_text())
    manifest["files"] += ["../mine.geojson", str(tmp_path / "mine.geojson")]
    (tmp_path / "out/export.json").write_text(json.dumps(manifest))
    nuclens.export("run", "geojson", "out")
    assert (tmp_path / "mine.geojson").read_text() == "my regions"


def test_export_continues_after_corrupt_labels_and_preserves_previous_file(cli, fish_run, tmp_path):
    nuclens.export("run", "geojson", "out")
    (tmp_path / "out/P1.geojson").unlink()
    fish_run.folder.labels("P0").write_bytes(b"damaged")
    next((tmp_path / "run/stages/quality").glob("P1.*")).unlink()
    exit_status, _, error_lines = cli("export", "run", "--to", "geojson", "-o", "out")
    assert (exit_status, len(error_lines)) == (1, 1)
    assert {path.name for path in (tmp_path / "out").glob("P*")} == {"P0.geojson", "P1.geojson"}


def test_sample_column_with_marker_prefix_is_not_treated_as_marker(fish_run, tmp_path):
    (tmp_path / "samples.csv").write_text("image,mean_age\nP0,61\nP1,\n")
    nuclei = nuclens.segment("images", "run", samples="samples.csv").read_nuclei()
    assert set(nuclei["mean_age"]) == {"61", ""}
    annotated_data = anndata.read_h5ad(*nuclens.export("run", "h5ad", "out"))
    assert list(annotated_data.var_names) == ["DAPI", "G"]
    assert set(annotated_data.obs["mean_age"]) == {"61", ""}
