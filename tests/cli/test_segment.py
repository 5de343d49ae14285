"""Outputs, errors and exit statuses of `nuclens segment`."""

import json

import numpy as np
import pandas as pd
import pytest
import tifffile
from helpers import save_tiff

import nuclens


def test_segment_command_outputs_match_python_api(cli, image_directory, tmp_path, tissue):
    exit_status, stdout, error_lines = cli("segment", image_directory, "-o", tmp_path / "run")
    assert (exit_status, error_lines) == (0, [])
    assert "DAPI (its name)" in stdout
    expected_segmentation = nuclens.segment(image_directory / "a.ome.tif")
    with tifffile.TiffFile(tmp_path / "run" / "labels" / "a.ome.tif") as tiff:
        labels = tiff.asarray()
        assert 'PhysicalSizeX="0.5"' in tiff.ome_metadata
    assert labels.dtype == np.uint16
    assert np.array_equal(labels, expected_segmentation.labels)
    nucleus_table = pd.read_csv(tmp_path / "run" / "nuclei.csv")
    assert list(nucleus_table)[:6] == ["image", "label", "x_px", "y_px", "area_px", "on_border"]
    pd.testing.assert_frame_equal(
        nucleus_table[nucleus_table.image == "a"][list(expected_segmentation.nuclei)],
        expected_segmentation.nuclei,
        rtol=1e-6,
        check_dtype=False,
    )
    assert nucleus_table.mean_CD3[4] == pytest.approx((tissue.image[::-1] * 3)[labels == 5].mean())
    assert nucleus_table[nucleus_table.image == "sub/b"][["mean_CD3", "area_um2"]].isna().all(axis=None)
    manifest = json.loads((tmp_path / "run" / "run.json").read_text())
    assert manifest["format_version"] == 2
    assert [(image["id"], image["status"]) for image in manifest["inputs"]] == [
        ("a", "done"),
        ("sub/b", "done"),
    ]
    assert manifest["inputs"][0]["nuclear_channel"] == {"value": 1, "source": "its name"}


def test_invalid_files_print_one_error_each_and_do_not_abort_batch(cli, image_directory, tmp_path):
    (image_directory / "cut.tif").write_bytes((image_directory / "a.ome.tif").read_bytes()[:5000])
    (image_directory / "other.czi").write_text("")
    save_tiff(image_directory / "planes.tif", np.zeros((2, 64, 64), np.uint8))
    save_tiff(image_directory / "empty.tif", np.zeros((64, 64), np.uint8))
    exit_status, _, error_lines = cli("segment", image_directory, "-o", tmp_path / "run")
    assert (exit_status, len(error_lines)) == (1, 3)
    image_records = json.loads((tmp_path / "run" / "run.json").read_text())["inputs"]
    assert [image["id"] for image in image_records if image["status"] == "done"] == ["a", "empty", "sub/b"]
    assert sorted(f"nuclens: {image['error']}" for image in image_records if "error" in image) == sorted(
        error_lines
    )
    assert "3 failed" in (tmp_path / "run" / "report.html").read_text("utf-8")
    assert cli("inspect", image_directory)[::2] == (1, sorted(error_lines))


def test_image_without_nuclei_writes_header_only_table(cli, tmp_path):
    assert (
        cli("segment", save_tiff(tmp_path / "a.tif", np.zeros((64, 64), np.uint8)), "-o", tmp_path / "run")[0]
        == 0
    )
    nucleus_table = pd.read_csv(tmp_path / "run" / "nuclei.csv")
    assert nucleus_table.empty
    assert "mean_channel_0" in nucleus_table


@pytest.mark.parametrize(
    "invalid_arguments",
    [
        "--diameter 0",
        "--diameter nan",
        "--diameter big",
        "--pixel-size -1",
        "--axes Q",
        "--tile 1",
        "--workers 0",
        "--pair x",
        "--model none.onnx",
        "--config none.json",
        "--samples none.csv",
        "--unknown",
        "none.tif",
    ],
)
def test_invalid_arguments_exit_with_status_2_and_write_nothing(
    cli, image_directory, tmp_path, invalid_arguments
):
    exit_status, _, error_lines = cli(
        "segment", image_directory, *invalid_arguments.split(), "-o", tmp_path / "run"
    )
    assert (exit_status, len(error_lines)) == (2, 1)
    assert not (tmp_path / "run").exists()


def test_unknown_channel_leaves_existing_run_unchanged(cli, image_directory, tmp_path):
    nuclens.segment(image_directory, tmp_path / "run")
    original_contents = {path: path.read_bytes() for path in (tmp_path / "run").rglob("*.*")}
    exit_status, _, error_lines = cli(
        "segment", image_directory / "a.ome.tif", "-o", tmp_path / "run", "--channel", "DPAI"
    )
    assert exit_status == 1
    assert "DPAI" in error_lines[0]
    assert {path: path.read_bytes() for path in (tmp_path / "run").rglob("*.*")} == original_contents
