"""Slides, checkpoints and Dask clusters. The slide threshold is lowered to 100,000 pixels."""

import errno
import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tifffile
import zarr
from distributed import Client
from helpers import compute_f1, create_ome_zarr, draw_discs, save_ome_tiff, save_tiff
from scipy import ndimage

import nuclens
from nuclens.core.windows import split_into_windows
from nuclens.evaluation import find_overlaps, match_objects
from nuclens.io import tables, temporary_arrays
from nuclens.io.readers import tiff_pixels
from nuclens.masks.annotated_datasets import read_annotated_split
from nuclens.pipeline import executors
from nuclens.segmentation.network import runtime
from nuclens.segmentation.network.background import is_background

SEGMENT_OPTIONS = {"tile_px": 256, "expand_um": 1.5}


@pytest.fixture(autouse=True)
def lowered_size_limits(monkeypatch):
    monkeypatch.setattr(temporary_arrays, "MAX_FIELD_PIXELS", 100_000)
    monkeypatch.setattr(tables, "_MAX_CHUNK_CELLS", 20_000)
    monkeypatch.setattr(tiff_pixels, "_MAX_CACHED_BYTES", 0)


@pytest.fixture(scope="module")
def pixels():
    nuclear_channel = np.tile(nuclens.simulate_tissue((230, 460), scene="tumour", seed=2).image, (2, 5))
    return np.stack([nuclear_channel, nuclear_channel[::-1] // 2])


@pytest.fixture
def slide(tmp_path, pixels):
    options = {"tile": (128, 128), "compression": "zlib"}
    return save_ome_tiff(
        tmp_path / "in/s.ome.tif",
        pixels,
        names=["DAPI", "CD3"],
        options=options,
        PhysicalSizeX=0.5,
        PhysicalSizeY=0.5,
    )


@pytest.fixture(scope="module")
def expected(pixels):
    return nuclens.segment(pixels, channel=0, pixel_size_um=0.5, **SEGMENT_OPTIONS)


def assert_run_matches(directory, expected):
    assert np.array_equal(tifffile.imread(directory / "labels/s.ome.tif"), expected.labels)
    nucleus_table = (
        nuclens.open_run(directory)
        .read_nuclei()
        .query("image == 's'")
        .sort_values("label")
        .dropna(axis=1, how="all")
    )
    actual_values, expected_values = (
        table.drop(columns=["image", "origin"]).astype(float) for table in (nucleus_table, expected.nuclei)
    )
    assert np.allclose(actual_values, expected_values, equal_nan=True)
    assert not list(directory.rglob("*.work"))


def record_network_calls(monkeypatch):
    """Patch `Network.__call__`, and return a list that records each input shape of the outline network."""
    input_shapes = []
    call_network = runtime.Network.__call__

    def record_call(network, image):
        if network.metadata["nuclens_kind"] == "outlines":
            input_shapes.append(image.shape)
        return call_network(network, image)

    monkeypatch.setattr(runtime.Network, "__call__", record_call)
    return input_shapes


@pytest.mark.parametrize("layout", ["tiles", "strips", "zarr"])
def test_slide_matches_in_memory_result_and_writes_label_pyramid(slide, pixels, expected, tmp_path, layout):
    if layout == "strips":
        save_ome_tiff(
            slide, pixels, names=["DAPI", "CD3"], options={"compression": "zlib", "rowsperstrip": 37}
        )
    if layout == "zarr":
        axes = [{"name": "c", "type": "channel"}, *({"name": name, "type": "space"} for name in "yx")]
        ome_metadata = {
            "multiscales": [{"axes": axes, "datasets": [{"path": "0"}]}],
            "omero": {"channels": [{"label": "DAPI"}, {"label": "CD3"}]},
        }
        slide = tmp_path / "s.ome.zarr"
        zarr.create_group(slide, attributes={"ome": ome_metadata}).create_array(
            "0", data=pixels, chunks=(1, 100, 300)
        )
    run = nuclens.segment(slide, tmp_path / "run", pixel_size_um=0.5, **SEGMENT_OPTIONS)
    assert_run_matches(tmp_path / "run", expected)
    with tifffile.TiffFile(run.folder.labels("s")) as tiff:
        assert np.array_equal(tiff.series[0].levels[2].asarray(), expected.labels[::4, ::4])
    assert len(pd.read_csv(run.folder.path / "nuclei.csv")) == len(expected.nuclei)


@pytest.mark.parametrize("mask_kind", ["labels", "binary"])
def test_slide_mask_is_read_by_window(slide, expected, tmp_path, monkeypatch, mask_kind):
    mask = expected.labels * 1000
    if mask_kind == "binary":
        mask = (
            (ndimage.minimum_filter(mask, 3) == ndimage.maximum_filter(mask, 3)) * (mask > 0) * np.uint8(255)
        )
    save_tiff(tmp_path / "masks/s.tif", mask, tile=(64, 64), compression="zlib")
    monkeypatch.setattr("nuclens.masks.raster_formats.MAX_MASK_PIXELS", 0)
    labels = tifffile.imread(nuclens.measure(slide, tmp_path / "masks", tmp_path / "run").folder.labels("s"))
    if mask_kind == "labels":
        assert np.array_equal(labels, mask)
    else:
        assert compute_f1(ndimage.label(mask, np.ones((3, 3)))[0], labels, 1) == 1


@pytest.mark.parametrize("tile_px", [128, 200, 512])
@pytest.mark.parametrize("dataset_name", ["polyps", "intestine"])
def test_tiled_segmentation_matches_untiled_on_dense_tissue(data, dataset_name, tile_px):
    image = next(read_annotated_split(data / "nuclei" / dataset_name / "train"))[1][:800, :800]
    untiled_segmentation, tiled_segmentation = (
        nuclens.segment(image, tile_px=side_px) for side_px in (2048, tile_px)
    )
    assert compute_f1(untiled_segmentation.labels, tiled_segmentation.labels, 0.9) >= 0.995
    overlaps = find_overlaps(untiled_segmentation.labels, tiled_segmentation.labels)
    is_unmatched = ~untiled_segmentation.nuclei["label"].isin(
        overlaps.true_ids[overlaps.true_indices[match_objects(overlaps, 0.9)]]
    )
    tile_edges = [rows.start for rows, _ in split_into_windows(image.shape, tile_px)]
    assert (
        is_unmatched[
            np.abs(untiled_segmentation.nuclei["y_px"].to_numpy()[:, None] - tile_edges).min(1) < 12
        ].sum()
        <= 1
    )


@pytest.mark.parametrize("noise_std", [0, 0.01, 0.08])
def test_background_tiles_are_skipped_without_losing_isolated_nuclei(monkeypatch, noise_std):
    centers = [(40, 40), (40, 70), (70, 40), (700, 1030), (1278, 510)]
    image, labels = draw_discs((1300, 1300), centers, 16, noise_std)
    image = np.where(
        ndimage.binary_dilation(labels == 4, iterations=4),
        image - 0.7 * 1000 * ndimage.gaussian_filter(1.0 * (labels == 4), 0.8),
        image,
    )
    network_calls = record_network_calls(monkeypatch)
    assert compute_f1(labels, nuclens.segment(image, tile_px=256).labels) == 1
    assert len(network_calls) <= 16  # The image has 36 tiles, of which 16 have a nucleus in their context.


def test_low_contrast_tissue_is_not_classified_as_background(data):
    for dataset_name in ("polyps", "intestine", "hnscc"):
        image = next(read_annotated_split(data / "nuclei" / dataset_name / "train"))[1][:256, :256].astype(
            np.float32
        )
        assert not is_background(image, 20 * np.ptp(image))


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")])
@pytest.mark.parametrize("saved_tile_count", [7, 19])
def test_segment_resumes_after_interrupt_or_full_disk(
    cli, slide, expected, tmp_path, monkeypatch, error, saved_tile_count
):
    arguments = ("segment", slide, "-o", tmp_path / "run", "--tile", 256, "--expand", 1.5, "--workers", 1)
    saved_paths = []

    def save_until_error(path, arrays):
        if len(saved_paths) == saved_tile_count:
            raise error
        temporary_arrays.save_arrays(path, arrays)
        saved_paths.append(path)

    with monkeypatch.context() as patch:
        patch.setattr(executors, "save_arrays", save_until_error)
        assert cli(*arguments)[0] in (1, 130)
    assert not (tmp_path / "run/nuclei.csv").exists()
    assert "unfinished" in cli("rank", tmp_path / "run")[2][0]
    network_calls = record_network_calls(monkeypatch)
    assert cli(*arguments)[0] == 0
    assert len(network_calls) == max(18 - saved_tile_count, 0)
    assert_run_matches(tmp_path / "run", expected)


def start_cli_process(*arguments):
    script = (
        "import sys, nuclens.io.temporary_arrays, nuclens.cli; "
        "nuclens.io.temporary_arrays.MAX_FIELD_PIXELS = 100_000; sys.exit(nuclens.cli.main(sys.argv[1:]))"
    )
    return subprocess.Popen([sys.executable, "-c", script, *map(str, arguments)])


def wait_for_tiles(directory, tile_count, process):
    while len(list(directory.glob("stages/segment/*.work/*/*.zst"))) < tile_count:
        assert process.poll() is None
        time.sleep(0.005)


def test_concurrent_command_is_rejected_and_killed_run_resumes_from_checkpoints(
    cli, slide, expected, tmp_path, monkeypatch
):
    arguments = ("segment", slide, "-o", tmp_path / "run", "--tile", 256, "--expand", 1.5)
    with start_cli_process(*arguments) as process:
        wait_for_tiles(tmp_path / "run", 4, process)
        exit_status, _, error_lines = cli("rank", tmp_path / "run")
        process.kill()
    assert exit_status == 2
    assert "in use" in error_lines[0]
    first_tile_path = min((tmp_path / "run").glob("stages/segment/*.work/*/*.zst"))
    # A power failure can leave a truncated checkpoint.
    first_tile_path.write_bytes(first_tile_path.read_bytes()[:100])
    network_calls = record_network_calls(monkeypatch)
    assert cli(*arguments)[0] == 0
    assert len(network_calls) <= 15
    assert_run_matches(tmp_path / "run", expected)


def test_checkpoints_of_other_settings_are_not_reused(slide, expected, tmp_path):
    def raise_interrupt(progress):
        if progress.done > 0.3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        nuclens.segment(
            slide, tmp_path / "run", diameter_px=13, on_progress=raise_interrupt, **SEGMENT_OPTIONS
        )
    nuclens.segment(slide, tmp_path / "run", **SEGMENT_OPTIONS)
    assert_run_matches(tmp_path / "run", expected)


@pytest.fixture
def cluster(tmp_path):
    """Start a local Dask cluster, and yield the scheduler address and the two worker processes."""
    scheduler_file = tmp_path / "scheduler.json"
    process_options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "cwd": tmp_path}
    common_options = [
        "--scheduler-file",
        scheduler_file,
        "--host",
        "127.0.0.1",
        "--no-dashboard",
        "--dashboard-address",
        "127.0.0.1:0",
    ]
    commands = [["dask_scheduler", "--port", "0"], *[["dask_worker", "--nthreads", "1", "--no-nanny"]] * 2]
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", f"distributed.cli.{name}", *options, *common_options], **process_options
        )
        for name, *options in commands
    ]
    try:
        with Client(scheduler_file=str(scheduler_file), timeout=60, set_as_default=False) as client:
            client.wait_for_workers(2, timeout=60)
        yield json.loads(scheduler_file.read_text())["address"], processes[1:]
    finally:
        for process in processes:
            process.kill()
            process.wait()


def test_cluster_matches_local_result_with_and_without_worker_failure(
    cluster, slide, pixels, expected, tmp_path, monkeypatch
):
    address, workers = cluster
    directory = slide.parent
    for index in range(3):
        save_ome_tiff(
            directory / f"field{index}.ome.tif",
            pixels[:, :200, 100 * index :][..., :200],
            names=["DAPI", "CD3"],
            PhysicalSizeX=0.5,
        )
    (directory / "broken.tif").write_bytes(b"II*\0")
    local_run = nuclens.segment(directory, tmp_path / "local", **SEGMENT_OPTIONS)
    network_calls = record_network_calls(monkeypatch)
    monkeypatch.chdir(tmp_path.parent)  # The workers have a different working directory.

    def kill_first_worker(progress):
        if progress.image == "s" and progress.done % 1 > 0.35:
            workers[0].kill()

    for run_name, on_progress in [("uninterrupted", None), ("killed", kill_first_worker)]:
        output_directory = Path(tmp_path.name) / run_name
        run = nuclens.segment(
            directory.relative_to(tmp_path.parent),
            output_directory,
            scheduler=address,
            on_progress=on_progress,
            **SEGMENT_OPTIONS,
        )
        assert (run.folder.path / "nuclei.csv").read_bytes() == (
            local_run.folder.path / "nuclei.csv"
        ).read_bytes()
        assert list(run.failures) == ["broken"]
        assert_run_matches(output_directory, expected)
    assert (network_calls, workers[0].poll() is None) == ([], False)


def test_invalid_scheduler_address_is_rejected(cli, slide, tmp_path):
    exit_status, _, error_lines = cli("segment", slide, "-o", tmp_path / "run", "--scheduler", "nonsense://")
    assert (exit_status, (tmp_path / "run").exists()) == (2, False)
    assert "no Dask scheduler" in error_lines[0]


def test_segment_locates_nuclei_beyond_int32_pixel_index(tmp_path):
    side_px = 46_400
    centers = [(40, 40), (100, 150), (160, 60)]
    image, true_labels = draw_discs((200, 200), centers, 32)
    create_ome_zarr(tmp_path / "a.zarr", (side_px, side_px), (2048, 2048))[-200:, -200:] = image
    run = nuclens.segment(tmp_path / "a.zarr", tmp_path / "run")
    nuclei = run.read_nuclei().sort_values("y_px")
    assert nuclei[["y_px", "x_px"]].to_numpy() == pytest.approx(np.add(centers, side_px - 200), abs=0.5)
    with tifffile.imread(run.folder.labels("a"), aszarr=True, level=0) as store:
        corner_labels = zarr.open_array(store, mode="r")[-200:, -200:]
    assert compute_f1(true_labels, corner_labels) == 1
    assert [corner_labels[center] for center in centers] == nuclei["label"].tolist()
