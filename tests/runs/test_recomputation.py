"""Recomputation of cached stages after an input or a stored table changes."""

import os
import shutil
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import tifffile
from scipy.ndimage import gaussian_filter

import nuclens
from nuclens.io.hashing import compute_partial_hash
from nuclens.pipeline.label_sources import SegmenterLabelSource


def test_corrupt_stage_table_raises_on_read_and_is_recomputed_by_rank(fish_run, tmp_path):
    expected_nuclei = fish_run.read_nuclei()
    (path,) = (tmp_path / "run/stages/measure").glob("P0.*")
    path.write_bytes(path.read_bytes()[:20])
    with pytest.raises(nuclens.InputError, match=path.name):
        nuclens.open_run("run").read_nuclei()
    assert nuclens.rank("run").run.read_nuclei().equals(expected_nuclei)


def erase_rows(path, channel_index, row_slice):
    """Set `row_slice` of channel `channel_index` to 0 in place, so that the file size is unchanged."""
    pixels = tifffile.memmap(path)
    pixels[channel_index, row_slice] = 0
    pixels.flush()


@pytest.mark.parametrize("measure_markers", [True, False])
def test_fish_remeasures_edited_probe_channel(fish_run, measure_markers):
    original_spots = nuclens.fish(
        nuclens.segment("images", "run", markers=measure_markers), {"G": "G"}
    ).run.read_spots()
    erase_rows("images/P0.ome.tif", 1, slice(0, 100))
    edited_run = nuclens.fish("run", {"G": "G"}).run
    erased_rows_query = "image == 'P0' and y_px < 80"
    assert len(original_spots.query(erased_rows_query)) > 10
    assert edited_run.read_spots().query(erased_rows_query).empty
    fresh_run = nuclens.fish(nuclens.segment("images", "fresh", markers=measure_markers), {"G": "G"}).run
    assert edited_run.read_nuclei().equals(fresh_run.read_nuclei())


@pytest.mark.parametrize("directory", ["images", "moved"])
def test_fish_accepts_copied_image_and_rejects_edited_nuclear_channel(fish_run, directory):
    expected_spots = nuclens.fish("run", {"G": "G"}).run.read_spots()
    shutil.copytree("images", "moved", copy_function=shutil.copy)
    os.utime("images/P0.ome.tif", (0, 0))
    assert nuclens.fish("run", {"G": "G"}, images=directory).run.read_spots().equals(expected_spots)
    erase_rows(f"{directory}/P0.ome.tif", 0, slice(5, 8))  # The file hash does not sample rows 5-7.
    with pytest.raises(nuclens.InputError, match=r"P0\.ome\.tif has changed"):
        nuclens.fish("run", {"G": "G"})


def test_accurate_method_quality_is_unchanged_by_feature_recomputation(fish_run, tmp_path):
    expected_quality = nuclens.segment("images", "run", method="accurate").read_nuclei()["quality"]
    for stage in ("network", "quality"):
        shutil.rmtree(tmp_path / "run/stages" / stage)
    np.testing.assert_allclose(nuclens.rank("run").run.read_nuclei()["quality"], expected_quality, atol=1e-6)


def test_corrected_channel_names_recompute_spots(fish_run):
    shutil.rmtree("images")
    Path("images").mkdir()
    nuclear_pixels = nuclens.simulate_tissue((192, 192), seed=3).image
    rows, columns = np.nonzero(nuclens.segment(nuclear_pixels).labels)
    impulses = np.zeros(nuclear_pixels.shape)
    impulses[rows[::400], columns[::400]] = 20000
    spot_pixels = np.random.default_rng(0).poisson(50 + gaussian_filter(impulses, 1.3)).astype(np.uint16)
    pixels = np.stack([nuclear_pixels, spot_pixels, np.full_like(nuclear_pixels, 50)])
    tifffile.imwrite("images/P0.ome.tif", pixels, metadata={"axes": "CYX"})

    def detect_spots(output_directory, channel_names):
        run = nuclens.segment("images", output_directory, channel_names=channel_names)
        return nuclens.fish(run, {"G": "G"}).run.read_spots()

    assert detect_spots("swapped", ["DAPI", "R", "G"]).empty
    expected_spots = detect_spots("fresh", ["DAPI", "G", "R"])
    assert len(expected_spots) > 10
    assert detect_spots("swapped", ["DAPI", "G", "R"]).equals(expected_spots)


def test_labels_recomputed_under_same_key_invalidate_tables(fish_run, monkeypatch):
    write_labels = SegmenterLabelSource.write_labels

    def write_fewer_labels(self, image, labels, *arguments):
        result = write_labels(self, image, labels, *arguments)
        labels[labels > 5] = 0
        return replace(result, max_label=5)

    nuclens.segment("images", "run", method="fiji-like")
    shutil.rmtree("run/labels")
    monkeypatch.setattr(SegmenterLabelSource, "write_labels", write_fewer_labels)
    nuclei = nuclens.segment("images", "run", method="fiji-like").read_nuclei()
    assert set(nuclei["label"]) == {1, 2, 3, 4, 5}


def test_run_is_unchanged_if_no_new_image_decodes(fish_run):
    expected_nuclei = fish_run.read_nuclei()
    Path("damaged").mkdir()
    tifffile.imwrite("damaged/new.tif", nuclens.simulate_tissue((192, 192)).image, compression="zlib")
    with tifffile.TiffFile("damaged/new.tif") as tiff, Path("damaged/new.tif").open("r+b") as file:
        file.seek(tiff.pages.first.dataoffsets[0])
        file.write(bytes(64))
    with pytest.raises(nuclens.InputError, match="is unchanged"):
        nuclens.segment("damaged", "run")
    assert nuclens.open_run("run").read_nuclei().equals(expected_nuclei)


def test_fish_on_version_1_run_accepts_touched_images_and_rejects_edited_nuclei(tmp_path, monkeypatch):
    monkeypatch.chdir(
        shutil.copytree(Path(__file__).parents[1] / "compatibility/fixtures", tmp_path / "copy")
    )
    path = Path("simulated/images/simulated_P01.ome.tif")
    probes = {"A": "GeneA"}
    expected_spots = nuclens.fish("study", probes, images="simulated/images").run.read_spots()
    os.utime(path, (0, 0))
    assert nuclens.fish("study", probes).run.read_spots().equals(expected_spots)
    stored_hash = compute_partial_hash(path, include_mtime=False)
    pixels = tifffile.imread(path)
    pixels[0] += 1
    tifffile.imwrite(
        path, pixels, description=tifffile.tiffcomment(path).encode(), metadata=None, photometric="minisblack"
    )
    # Simulate an edit that lies entirely outside the sampled bytes.
    monkeypatch.setattr(
        "nuclens.io.hashing.compute_partial_hash",
        lambda file, include_mtime: (
            stored_hash
            if file.name == path.name and not include_mtime
            else compute_partial_hash(file, include_mtime=include_mtime)
        ),
    )
    with pytest.raises(
        nuclens.InputError, match=r"P01\.ome\.tif has changed since it was segmented\. Segment it again\.$"
    ):
        nuclens.fish("study", probes)
    assert nuclens.open_run("study").read_spots().equals(expected_spots)


def test_each_input_is_hashed_once_per_variant(fish_run, monkeypatch):
    hash_spy = Mock(wraps=compute_partial_hash)
    monkeypatch.setattr("nuclens.io.hashing.compute_partial_hash", hash_spy)
    nuclens.segment(Path("images").resolve(), "other")
    assert hash_spy.call_count == 2 * len(fish_run.images)  # With and without the modification time.
