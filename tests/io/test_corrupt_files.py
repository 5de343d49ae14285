"""Corrupt and oversized files raise `NuclensError` in every format."""

import gzip
import json
import shutil
import zipfile

import numpy as np
import openpyxl
import PIL.Image
import pytest
from czi_writer import Subblock, save_czi
from helpers import create_ome_zarr, draw_discs, save_ome_tiff, save_tiff
from roifile import ImagejRoi

from nuclens import InputError, NuclensError
from nuclens.core.windows import get_full_window
from nuclens.images.discovery import discover_images
from nuclens.images.image import ReadOptions
from nuclens.images.marker_sheet import read_marker_sheet
from nuclens.io import geojson, spreadsheets
from nuclens.masks import read_mask

IMAGE, LABELS = draw_discs((64, 80), [(20, 20), (40, 55)], 16)
RING = [[2, 2], [12, 2], [12, 12], [2, 12], [2, 2]]
FEATURE = json.dumps({"type": "Feature", "geometry": {"type": "Polygon", "coordinates": [RING]}})


def save_rois(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("a.roi", ImagejRoi.frompoints(RING).tobytes())


def save_workbook(path):
    workbook = openpyxl.Workbook()
    for row in [["marker"], ["DAPI"], ["CD3"]]:
        workbook.active.append(row)
    workbook.save(path)


def read_image(path):
    options = ReadOptions(channel=0, axes="TCYX" if path.suffix == ".lif" else None)
    planes = []
    for source in discover_images([path], options)[:20]:
        with source.open_image() as image:
            planes += [channel[get_full_window(channel.shape)] for channel in image.channels]
    return planes


def read_outlines(path):
    return [read_mask(path, IMAGE.shape).value]


FORMATS = {
    "plain.tif": (lambda path: save_tiff(path, IMAGE), read_image),
    "tiled.ome.tif": (
        lambda path: save_ome_tiff(path, IMAGE, "YX", options={"tile": (32, 32), "compression": "zlib"}),
        read_image,
    ),
    "a.png": (lambda path: PIL.Image.fromarray(IMAGE).save(path), read_image),
    "a.jpg": (lambda path: PIL.Image.fromarray((IMAGE // 8).astype(np.uint8)).save(path), read_image),
    "a.npy": (lambda path: np.save(path, IMAGE), read_image),
    "a.czi": (lambda path: save_czi(path, [Subblock(IMAGE)]), read_image),
    "a.zarr": (lambda path: create_ome_zarr(path, IMAGE.shape, (32, 32)).__setitem__(..., IMAGE), read_image),
    "mask.tif": (lambda path: save_tiff(path, LABELS, compression="zlib"), read_outlines),
    "mask.png": (lambda path: PIL.Image.fromarray(LABELS.astype(np.uint8)).save(path), read_outlines),
    "a.geojson": (lambda path: path.write_text(FEATURE), read_outlines),
    "a.geojson.gz": (lambda path: path.write_bytes(gzip.compress(FEATURE.encode(), mtime=0)), read_outlines),
    "a.roi": (lambda path: ImagejRoi.frompoints(RING).tofile(path), read_outlines),
    "a.zip": (save_rois, read_outlines),
    "a.xlsx": (save_workbook, read_marker_sheet),
}


def check_corruption_handling(path, read_file):
    """Corrupt `path` at random and call `read_file`, which may raise only `NuclensError`.

    If `read_file` accepts a truncated file, it must return the original data.
    """
    expected = read_file(path)
    rng = np.random.default_rng(0)
    files = sorted(file for file in [path, *path.rglob("*")] if file.is_file())
    rejection_count = 0
    for iteration in range(24):
        file = files[rng.integers(len(files))]
        original_bytes = file.read_bytes()
        is_truncated = iteration % 2 == 0
        corrupted_bytes = np.frombuffer(original_bytes, np.uint8).copy()
        if is_truncated:
            corrupted_bytes = corrupted_bytes[: int(len(corrupted_bytes) * rng.random())]
        else:
            offsets = rng.integers(min(len(corrupted_bytes), 400), size=4)
            corrupted_bytes[offsets if iteration % 4 == 1 else -1 - offsets] = rng.integers(256, size=4)
        file.write_bytes(corrupted_bytes.tobytes())
        try:
            actual = read_file(path)
        except NuclensError:
            rejection_count += 1
        else:
            if is_truncated:
                for actual_item, expected_item in zip(actual, expected, strict=True):
                    assert np.array_equal(actual_item, expected_item)
        file.write_bytes(original_bytes)
    assert rejection_count


@pytest.mark.parametrize("file_name", FORMATS)
def test_corrupt_file_raises_nuclens_error(tmp_path, file_name):
    write_file, read_file = FORMATS[file_name]
    write_file(tmp_path / file_name)
    check_corruption_handling(tmp_path / file_name, read_file)


@pytest.mark.parametrize(
    "relative_path", ["nd2/example-zstack.nd2", "czi/0T-4C-0Z-7pos.czi", "dv/toxo.dv", "lif/xz-example.lif"]
)
def test_corrupt_vendor_file_raises_nuclens_error(data, tmp_path, relative_path):
    path = tmp_path / relative_path.split("/")[1]
    shutil.copyfile(data / "files" / relative_path, path)
    check_corruption_handling(path, read_image)


@pytest.mark.parametrize(("shape", "chunks"), [((10**6, 10**6), (64, 64)), ((10**5, 10**5), (10**5, 10**5))])
def test_oversized_zarr_array_or_chunk_is_rejected(tmp_path, shape, chunks):
    create_ome_zarr(tmp_path / "a.zarr", shape, chunks)
    with pytest.raises(InputError, match="limit"):
        read_image(tmp_path / "a.zarr")


@pytest.mark.parametrize(
    ("file_name", "module", "limit_name"),
    [
        ("a.geojson", geojson, "MAX_VERTICES"),
        ("a.geojson", geojson, "MAX_FILE_BYTES"),
        ("a.geojson.gz", geojson, "MAX_FILE_BYTES"),
        ("a.xlsx", spreadsheets, "MAX_FILE_BYTES"),
    ],
)
def test_file_exceeding_limit_is_rejected(tmp_path, monkeypatch, file_name, module, limit_name):
    write_file, read_file = FORMATS[file_name]
    write_file(tmp_path / file_name)
    monkeypatch.setattr(module, limit_name, 3)
    with pytest.raises(NuclensError, match="limit"):
        read_file(tmp_path / file_name)


def test_mosaic_tile_with_missing_channel_is_rejected(tmp_path):
    tiles = [Subblock(IMAGE, {"X": left, "C": channel}) for left, channel in [(0, 0), (0, 1), (80, 0)]]
    save_czi(tmp_path / "a.czi", tiles)
    with pytest.raises(InputError, match="tiles are missing"):
        read_image(tmp_path / "a.czi")
