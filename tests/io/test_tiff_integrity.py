"""Tests that every reader rejects corrupt TIFF files for which tifffile would return substitute pixels."""

import logging
import struct
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import imagecodecs
import numpy as np
import PIL.Image
import pytest
import tifffile
from helpers import draw_discs, save_ome_tiff, save_tiff

from nuclens import InputError
from nuclens.io.label_images import open_labels
from nuclens.io.readers import open_rasters, tiff_pixels
from nuclens.io.readers.tiff import read_first_series
from nuclens.masks import read_mask
from nuclens.masks.annotated_datasets import read_annotated_split
from nuclens.masks.slide_masks import open_slide_mask

IMAGE, LABELS = draw_discs((96, 96), [(20, 20), (80, 80)], 16)
LABELS = LABELS.astype(np.uint8)
NOISE = np.random.default_rng(0).integers(1, 255, (96, 96), np.uint8)
LAYOUTS = {"strips": {"rowsperstrip": 32}, "tiles": {"tile": (32, 32)}}


def read_pixels(path):
    with closing(open_rasters(path)[0]) as raster:
        return raster.read((slice(None),) * len(raster.shape))


def read_last_plane(path):
    with closing(open_rasters(path)[0]) as raster:
        return raster.read((raster.shape[0] - 1, slice(None), slice(None)))


def read_label_image(path):
    with open_labels(path, LABELS.shape) as labels:
        return labels[:, :]


def read_slide_mask(path):
    with open_slide_mask(path) as mask:
        return mask.plane[:, :]


def zero_last_segment(path, intact_fraction=0.0):
    with tifffile.TiffFile(path) as tiff:
        offset = tiff.pages[-1].dataoffsets[-1]
        byte_count = tiff.pages[-1].databytecounts[-1]
    intact_byte_count = int(byte_count * intact_fraction)
    with path.open("r+b") as file:
        file.seek(offset + intact_byte_count)
        file.write(bytes(byte_count - intact_byte_count))
    return path


def zero_last_tag_values(path, tag_names):
    with tifffile.TiffFile(path, mode="r+") as tiff:
        for name in tag_names:
            tag = tiff.pages.first.tags[name]
            tag.overwrite((*tag.value[:-1], 0))


@pytest.fixture(params=["in memory", "by window"])
def decoding_mode(request, monkeypatch):
    """Select the decoding mode. "by window" reads tiles via Zarr and strips via `TiffPage.segments`."""
    if request.param == "by window":
        monkeypatch.setattr(tiff_pixels, "_MAX_CACHED_BYTES", 0)


@pytest.mark.usefixtures("decoding_mode")
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("compression", "intact_fraction"),
    [
        *((name, 0) for name in ["zstd", "jpegxr"]),
        *(
            (name, fraction)
            for name in ["lzw", "packbits", "zlib", "lzma", "png", "jpeg", "jpeg2000", "jpegxl", "lerc"]
            for fraction in [0, 0.9]
        ),
    ],
)
def test_zeroed_segment_is_rejected(tmp_path, compression, intact_fraction, layout):
    path = save_tiff(tmp_path / "a.tif", NOISE, compression=compression, **LAYOUTS[layout])
    assert np.array_equal(read_pixels(path), tifffile.imread(path))
    with pytest.raises(InputError, match=r"a\.tif: the file is damaged"):
        read_pixels(zero_last_segment(path, intact_fraction))


@pytest.mark.parametrize("seed", range(10))
def test_lzw_zeroed_tail_that_decodes_to_full_size_is_rejected(tmp_path, seed):
    pixels = np.random.default_rng(seed).integers(1, 255, (16, 16), np.uint8)
    path = zero_last_segment(save_tiff(tmp_path / "a.tif", pixels, compression="lzw"), 0.9)
    with pytest.raises(InputError, match="damaged"):
        read_pixels(path)


@pytest.mark.parametrize("width", range(88, 96))
def test_lzw_zero_padding_after_end_code_is_valid(tmp_path, width):
    pixels = NOISE[:, :width].copy()
    strips = iter([imagecodecs.lzw_encode(pixels.tobytes()) + bytes(16)])
    path = save_tiff(tmp_path / "a.tif", strips, shape=pixels.shape, dtype="u1", compression="lzw")
    assert np.array_equal(read_pixels(path), pixels)


@pytest.mark.parametrize("description", [None, "<CompartmentType>Nucleus</CompartmentType>"])
def test_corrupt_mask_is_rejected(tmp_path, description):
    path = save_tiff(
        tmp_path / "a.tif", LABELS, compression="packbits", rowsperstrip=32, description=description
    )
    assert np.array_equal(read_mask(path).value, LABELS)
    with pytest.raises(InputError, match="damaged"):
        read_mask(zero_last_segment(path))


@pytest.mark.parametrize("read_file", [read_label_image, read_slide_mask, read_first_series])
def test_corrupt_label_image_is_rejected(tmp_path, read_file):
    path = save_tiff(tmp_path / "a.tif", LABELS, compression="packbits", rowsperstrip=32)
    assert np.array_equal(read_file(path), LABELS)
    with pytest.raises(InputError, match="damaged"):
        read_file(zero_last_segment(path))


@pytest.mark.parametrize("subdirectory_name", ["images", "labels"])
def test_corrupt_annotated_image_is_rejected(tmp_path, subdirectory_name):
    save_tiff(tmp_path / "images/a.tif", IMAGE, compression="packbits")
    save_tiff(tmp_path / "labels/a.tif", LABELS, compression="packbits")
    zero_last_segment(tmp_path / subdirectory_name / "a.tif")
    with pytest.raises(InputError, match=f"{subdirectory_name}.a.tif: the file is damaged"):
        list(read_annotated_split(tmp_path))


@pytest.mark.parametrize("read_file", [read_pixels, read_last_plane])
def test_corruption_in_last_page_is_rejected(tmp_path, read_file):
    path = save_ome_tiff(
        tmp_path / "a.ome.tif", np.stack([IMAGE, IMAGE]), options={"compression": "packbits"}
    )
    with pytest.raises(InputError, match="damaged"):
        read_file(zero_last_segment(path))


def test_corruption_is_detected_in_tifffile_worker_threads(tmp_path, monkeypatch):
    monkeypatch.setattr(tifffile.TiffPage, "maxworkers", 4)
    path = zero_last_segment(save_tiff(tmp_path / "a.tif", IMAGE, compression="packbits", rowsperstrip=8))
    with pytest.raises(InputError, match="damaged"):
        read_pixels(path)


def test_corruption_is_detected_with_logging_disabled(tmp_path, caplog, request):
    caplog.set_level(logging.CRITICAL, "tifffile")
    logging.disable()
    request.addfinalizer(lambda: logging.disable(logging.NOTSET))
    with pytest.raises(InputError, match="damaged"):
        read_pixels(zero_last_segment(save_tiff(tmp_path / "a.tif", IMAGE, compression="packbits")))


def test_concurrent_reads_reject_only_the_corrupt_file(tmp_path):
    paths = [
        save_tiff(tmp_path / name, IMAGE, compression="packbits", rowsperstrip=2)
        for name in ["a.tif", "b.tif"]
    ]
    zero_last_segment(paths[1])
    with ThreadPoolExecutor(8) as executor:
        futures = [executor.submit(read_pixels, path) for path in paths * 20]
    assert all(np.array_equal(future.result(), IMAGE) for future in futures[::2])
    assert all(isinstance(future.exception(), InputError) for future in futures[1::2])


def test_tifffile_logging_is_unchanged_for_other_callers(tmp_path, caplog):
    caplog.set_level(logging.ERROR, "tifffile")
    path = zero_last_segment(save_tiff(tmp_path / "a.tif", IMAGE, compression="packbits"))
    assert tifffile.imread(path).shape == IMAGE.shape
    assert [(record.name, record.levelname) for record in caplog.records] == [("tifffile", "ERROR")]


def test_segment_command_fails_only_the_corrupt_image(cli, tmp_path):
    save_tiff(tmp_path / "images/intact.tif", IMAGE, compression="lzw")
    zero_last_segment(save_tiff(tmp_path / "images/zeroed.tif", IMAGE, compression="lzw", rowsperstrip=32))
    options = ["--method", "fiji-like", "--diameter", 16]
    exit_status, _, error_lines = cli("segment", tmp_path / "images", "-o", tmp_path / "run", *options)
    assert exit_status == 1
    assert sum("zeroed.tif: the file is damaged" in line for line in error_lines) == 1
    assert [path.name.split(".")[0] for path in (tmp_path / "run/labels").iterdir()] == ["intact"]


@pytest.mark.usefixtures("decoding_mode")
def test_sparse_tile_reads_as_zeros(tmp_path):
    path = save_tiff(tmp_path / "a.tif", IMAGE, compression="lzw", tile=(32, 32))
    zero_last_tag_values(path, ["TileOffsets", "TileByteCounts"])
    expected_pixels = IMAGE.copy()
    expected_pixels[64:, 64:] = 0
    assert np.array_equal(read_pixels(path), expected_pixels)


@pytest.mark.parametrize("tag_name", ["TileOffsets", "TileByteCounts"])
def test_tile_with_only_offset_or_byte_count_is_rejected(tmp_path, tag_name):
    path = save_tiff(tmp_path / "a.tif", IMAGE, compression="lzw", tile=(32, 32))
    zero_last_tag_values(path, [tag_name])
    with pytest.raises(InputError, match="has offset"):
        read_pixels(path)


@pytest.mark.parametrize("read_file", [read_pixels, read_mask])
def test_unreadable_structural_tag_is_rejected(tmp_path, read_file):
    path = save_tiff(tmp_path / "a.tif", LABELS, compression="zlib", predictor=True)
    with tifffile.TiffFile(path) as tiff:
        data_type_offset = tiff.pages.first.tags["Predictor"].offset + 2
    with path.open("r+b") as file:
        file.seek(data_type_offset)
        file.write(struct.pack("<H", 99))
    with pytest.raises(InputError, match="damaged"):
        read_file(path)


def test_imagej_hyperstack_with_missing_page_is_rejected(tmp_path):
    description = tifffile.imagej_description((3, 2, 96, 96), axes="ZCYX")
    options = {"description": description, "metadata": None, "compression": "zlib"}
    with pytest.raises(InputError, match=r"damaged.*planes are missing"):
        open_rasters(save_tiff(tmp_path / "a.tif", np.stack([IMAGE] * 5), **options))


@pytest.mark.parametrize(
    ("valid_xml", "invalid_xml", "expected_message"),
    [
        (' SizeC="2"', "", "invalid dimension order, size or index"),
        ('SizeC="2"', 'SizeC="x"', "invalid dimension order, size or index"),
        (' DimensionOrder="XYCZT"', "", "invalid dimension order, size or index"),
        ('IFD="0"', 'IFD="x"', "invalid dimension order, size or index"),
        ('IFD="0"', 'IFD="7"', "lists 2 images, but the file has 1"),
    ],
)
def test_invalid_ome_image_is_rejected_instead_of_omitted(tmp_path, valid_xml, invalid_xml, expected_message):
    path = tmp_path / "a.ome.tif"
    with tifffile.TiffWriter(path) as writer:
        for _ in range(2):
            writer.write(np.stack([IMAGE, IMAGE]), metadata={"axes": "CYX"})
    assert len(open_rasters(path)) == 2
    tifffile.tiffcomment(path, tifffile.tiffcomment(path).replace(valid_xml, invalid_xml, 1))
    with pytest.raises(InputError, match=expected_message):
        open_rasters(path)


def test_jpeg_file_with_zeroed_tail_is_rejected(tmp_path):
    path = tmp_path / "a.jpg"
    PIL.Image.fromarray(NOISE).save(path, comment=b"\xff\xd9")  # Embedded thumbnails also contain EOI.
    assert read_pixels(path).shape == NOISE.shape
    path.write_bytes(path.read_bytes()[:-500] + bytes(500))
    with pytest.raises(InputError, match="no end marker"):
        read_pixels(path)
