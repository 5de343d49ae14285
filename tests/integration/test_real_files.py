"""Tests of every public data file in index.csv. The constants add expected values missing from index.csv."""

import csv
import shutil
from fnmatch import fnmatch

import czifile
import liffile
import mrc
import nd2
import numpy as np
import PIL.Image
import pytest
import tifffile
import zarr

import nuclens
from nuclens import InputError
from nuclens.core.windows import get_full_window
from nuclens.images.discovery import discover_images
from nuclens.images.image import ReadOptions
from nuclens.io.geojson import read_features
from nuclens.masks import read_mask

NO_STAIN_MESSAGE = "no channel is named as a nuclear stain.*--channel"
AMBIGUOUS_IMAGES = {
    "czi/Well*": (NO_STAIN_MESSAGE, {}),
    "dv/*": (NO_STAIN_MESSAGE, {}),
    "fish/partseg/*": (NO_STAIN_MESSAGE, {}),
    "fish/spotlearn/*": ("axes of the shape 15 x 128 x 128 are not known.*--channel", {}),
    "imagej_tiff/Fluorescence*": (NO_STAIN_MESSAGE, {}),
    "imagej_tiff/*nup*": (NO_STAIN_MESSAGE, {}),
    "labels/2024*": ("looks like a label image.*--channel", {}),
    "lif/*": ("side view.*--axes", {"axes": "TCYX"}),
    "nd2/*zstack*": (NO_STAIN_MESSAGE, {}),
    "ome_tiff/stacked*": ("not known.*--axes", {"axes": "CYX"}),
    "ome_tiff/*": (NO_STAIN_MESSAGE, {}),
    "ome_zarr/input10*": (NO_STAIN_MESSAGE, {}),
    "spots/xyzc*": (NO_STAIN_MESSAGE, {}),
}
"""Maps a path pattern to the expected error regex and the read options required in addition to `channel`."""
FILES_WITH_CHANNEL_NAMES = [
    "czi/*",
    "dv/*",
    "inform/*",
    "labels/*",
    "lif/*",
    "nd2/*",
    "qptiff/*",
    "*.ome.zarr",
    "*/test_im*",
]
"""Path patterns of files that store their channel names. For other files, index.csv lists descriptions."""
INVALID_MASKS = {
    "*/freeline.roi": "points, lines",
    "*/line?.roi": "points, lines",
    "*point.roi": "points, lines",
    "*/polyline.roi": "points, lines",
    "*.txt": "not a supported mask format",
    "*_Mask.npy": "several masks or planes.*--axes",
}
NUCLEUS_COUNTS = {
    "*/Single_cells.geojson": 121,
    "*_segmentation.geojson": 136,
    "*_Tumor.tif": 1,
    "*_Margin.tif": 2,
}
"""Nucleus counts that override `n_objects`, which includes points and regions and omits raster areas."""
SLIDE_ANNOTATIONS = ["*/MultiPolygon.geojson", "*/polygon.geojson"]


def find_by_pattern(values_by_pattern, relative_path):
    return next(
        (value for pattern, value in values_by_pattern.items() if fnmatch(relative_path, pattern)), None
    )


def read_with_format_library(path):
    """Return `(pixels, axes)` of the first image in `path`. `axes` is None if index.csv lists the same."""
    if path.suffix == ".czi":
        with czifile.CziFile(path) as file:
            pixels = file.scenes[0].asarray(maxworkers=1)
        return pixels.reshape(-1, *pixels.shape[-2:]), "CYX"
    if path.suffix == ".zarr":
        group = zarr.open_group(path, mode="r")
        group = group if "ome" in group.attrs else group["0"]
        return group[group.attrs.get("ome", group.attrs)["multiscales"][0]["datasets"][0]["path"]][:], None
    if path.suffix == ".lif":
        return liffile.imread(path)[0], "CYX"
    if path.suffix == ".dv":
        return mrc.imread(str(path))[..., ::-1, :], None  # Bio-Formats flips the Y axis.
    readers_by_suffix = {".nd2": nd2.imread, ".npy": np.load, ".jpg": PIL.Image.open}
    return np.asarray(readers_by_suffix.get(path.suffix, tifffile.imread)(str(path))), None


def check_image(path, index_row):
    expected_message, options = find_by_pattern(AMBIGUOUS_IMAGES, index_row["path"]) or (None, {})
    nuclear_index = int(float(index_row["nuclear_channel_index"] or 0))
    if expected_message:
        with pytest.raises(InputError, match=expected_message):
            raise InputError(next(iter(nuclens.inspect(path).failures.values())))
        options = {**options, "channel": nuclear_index}
    sources = discover_images([path], ReadOptions(**options))
    with sources[0].open_image() as image:
        image_info = image.info
        pixels = np.stack([channel[get_full_window(channel.shape)] for channel in image.channels])
    assert image_info.nuclear_channel.value == nuclear_index
    assert (image_info.pixel_size_um.value or 0) == pytest.approx(
        float(index_row["pixel_size_um"] or 0), abs=1e-4
    )
    if any(fnmatch(index_row["path"], pattern) for pattern in FILES_WITH_CHANNEL_NAMES):
        assert ";".join(image_info.channel_names) == index_row["channel_names"]
    if index_row["axes"][0] == "S":
        assert len(sources) == int(index_row["shape"].split("x")[0])
    elif not options.get("axes"):
        assert image_info.axes.value == index_row["axes"].replace("N", "C")
    expected_pixels, axes = read_with_format_library(path)
    axes = axes or options.get("axes") or index_row["axes"].replace("N", "C").replace("S", "C")
    if expected_pixels.ndim != len(axes):
        expected_pixels = expected_pixels.reshape([int(size) for size in index_row["shape"].split("x")])
    expected_pixels = (
        np.moveaxis(expected_pixels, axes.index("C"), 0) if "C" in axes else expected_pixels[None]
    )
    non_channel_axes = [axis for axis in axes if axis != "C"]
    projected_axes = tuple(index for index, axis in enumerate(non_channel_axes, 1) if axis in "TZ")
    assert np.array_equal(pixels, expected_pixels.max(projected_axes))


def check_mask(path, index_row):
    if expected_message := find_by_pattern(INVALID_MASKS, index_row["path"]):
        with pytest.raises(InputError, match=expected_message):
            read_mask(path, (512, 512))
    elif any(fnmatch(index_row["path"], pattern) for pattern in SLIDE_ANNOTATIONS):
        assert len(read_features(path)) == float(index_row["n_objects"])
        with pytest.raises(InputError, match="outside the image"):
            read_mask(path, (64, 64))
    else:
        labels = read_mask(path, (1024, 1024)).value
        assert len(np.unique(labels)) - 1 == (
            find_by_pattern(NUCLEUS_COUNTS, index_row["path"]) or float(index_row["n_objects"])
        )
        if labels.max() > 20 and path.suffix in (".tif", ".tiff"):
            assert "label" in str(nuclens.inspect(path).failures)


@pytest.mark.filterwarnings("ignore:Reading `.npy`")
def test_every_indexed_file_is_read_correctly(data, subtests):
    with (data / "files" / "index.csv").open(encoding="utf-8") as index_file:
        index_rows = list(csv.DictReader(index_file))
    assert len(index_rows) > 100
    for index_row in index_rows:
        with subtests.test(index_row["path"]):
            path = data / "files" / index_row["path"]
            if index_row["n_objects"] or find_by_pattern(NUCLEUS_COUNTS, index_row["path"]):
                check_mask(path, index_row)
            else:
                check_image(path, index_row)


def test_measure_matches_mask_stack_to_time_points(data, tmp_path):
    image_path, mask_path = sorted((data / "files/fish/spotlearn").glob("*.npy"))
    assert len(nuclens.measure(image_path, mask_path, tmp_path, axes="TYX").read_nuclei()) == 44


def test_inform_export_directory_is_read_unmodified(data, tmp_path):
    for path in (data / "files/inform").glob("FIHC4*.tif"):
        shutil.copy(path, tmp_path)
    run = nuclens.measure(tmp_path, tmp_path, tmp_path.with_name("inform-run"))
    assert (run.failures, len(run.read_nuclei())) == ({}, 270)
    summary = nuclens.benchmark(tmp_path, images=tmp_path, methods=["network"]).summary.iloc[0]
    assert summary["tp"] + summary["fn"] == 270
