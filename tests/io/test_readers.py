"""Conformance of the readers to each format's specification, tested on generated files."""

import shutil
import struct
from functools import partial

import mrc
import numpy as np
import pytest
import tifffile
import zarr
from czi_writer import Subblock, save_czi
from helpers import draw_discs, save_ome_tiff, save_tiff

import nuclens
from nuclens import InputError
from nuclens.core.windows import get_full_window
from nuclens.images.discovery import discover_images
from nuclens.images.image import ReadOptions

PIXELS = np.random.default_rng(0).integers(0, 250, (2, 21, 30)).astype(np.uint16)


def read_images(path, **options):
    """Return the metadata and the (C, Y, X) pixels of each image in `path`."""
    images = []
    for source in discover_images([path], ReadOptions(**options)):
        with source.open_image() as image:
            planes = [channel[get_full_window(channel.shape)] for channel in image.channels]
            images.append((image.info, np.stack(planes)))
    return images


def write_zarr_image(group, pixels, names="yx", unit="micrometer", scale=(0.5, 0.5), **multiscale_attributes):
    axes = [{"name": name, "type": "space", "unit": unit} for name in names]
    resolution_level = {"path": "0", "coordinateTransformations": [{"type": "scale", "scale": list(scale)}]}
    group.attrs["ome"] = {
        "version": "0.5",
        "multiscales": [{"axes": axes, "datasets": [resolution_level], **multiscale_attributes}],
    }
    group.create_array("0", data=pixels)


@pytest.mark.parametrize(
    ("zarr_options", "expected_size_um"),
    [
        ({"names": ["row", "column"]}, 0.5),
        ({"unit": "angstrom", "scale": (2500, 2500)}, 0.25),
        ({"scale": (1, 1)}, None),
        ({"scale": (1, 1), "coordinateTransformations": [{"type": "scale", "scale": [0.3, 0.3]}]}, 0.3),
        ({"coordinateTransformations": [{"type": "scale", "path": "elsewhere"}]}, None),
    ],
)
def test_zarr_reader_resolves_axes_and_pixel_size(tmp_path, zarr_options, expected_size_um):
    write_zarr_image(zarr.create_group(tmp_path / "a.zarr"), PIXELS[0], **zarr_options)
    ((image_info, pixels),) = read_images(tmp_path / "a.zarr")
    assert image_info.pixel_size_um.value == expected_size_um
    assert np.array_equal(pixels[0], PIXELS[0])


def test_zarr_collection_is_read_in_series_order(tmp_path):
    root = zarr.create_group(tmp_path / "a.zarr", attributes={"ome": {"bioformats2raw.layout": 3}})
    root.create_group("OME", attributes={"ome": {"series": ["left", "inner"]}})
    for name, pixels in zip(["left", "inner"], PIXELS, strict=True):
        write_zarr_image(root.create_group(name), pixels)
    assert np.array_equal([pixels[0] for _, pixels in read_images(tmp_path / "a.zarr")], PIXELS)


def test_newer_zarr_version_is_rejected(tmp_path):
    group = zarr.create_group(tmp_path / "a.zarr")
    write_zarr_image(group, PIXELS[0])
    group.attrs["ome"] |= {"version": "0.7"}
    with pytest.raises(InputError, match="newer than version"):
        read_images(tmp_path / "a.zarr")


@pytest.mark.parametrize("time_point_count", [0, 1])
def test_deltavision_rows_are_flipped_vertically(tmp_path, time_point_count):
    mrc.save(PIXELS[:1], str(tmp_path / "a.dv"))
    with (tmp_path / "a.dv").open("r+b") as file:
        file.seek(180)
        file.write(struct.pack("<h", time_point_count))
    ((_, pixels),) = read_images(tmp_path / "a.dv")
    assert np.array_equal(pixels[0], PIXELS[0, ::-1])


def save_lif(path, stored_pixels, channels, dimensions):
    """Write `stored_pixels` to a LIF file, and return `path`.

    `channels` contains `(tag, byte_offset)` tuples, and `dimensions` contains `(id, length, byte_stride)`.
    """
    channel_xml = "".join(
        f'<ChannelDescription DataType="0" ChannelTag="{tag}" Resolution="8" NameOfMeasuredQuantity="" '
        f'Min="0" Max="255" Unit="" LUTName="" IsLUTInverted="0" BytesInc="{offset}" BitInc="0"/>'
        for tag, offset in channels
    )
    dimension_xml = "".join(
        f'<DimensionDescription DimID="{dimension_id}" NumberOfElements="{length}" Origin="0" '
        f'Length="{(length - 1) * 4e-7}" Unit="m" BitInc="0" BytesInc="{stride}"/>'
        for dimension_id, length, stride in dimensions
    )
    xml = (
        '<LMSDataContainerHeader Version="2"><Element Name="a"><Children><Element Name="field"><Data><Image>'
        f"<ImageDescription><Channels>{channel_xml}</Channels><Dimensions>{dimension_xml}</Dimensions>"
        "</ImageDescription></Image></Data>"
        f'<Memory Size="{stored_pixels.nbytes}" MemoryBlockID="M"/></Element>'
        "</Children></Element></LMSDataContainerHeader>"
    )
    path.write_bytes(
        struct.pack("<IIBI", 0x70, 2 * len(xml) + 5, 0x2A, len(xml))
        + xml.encode("utf-16-le")
        + struct.pack("<IIBQBI", 0x70, 16, 0x2A, stored_pixels.nbytes, 0x2A, 1)
        + "M".encode("utf-16-le")
        + stored_pixels.tobytes()
    )
    return path


def test_lif_reader_returns_channels_and_pixel_size(tmp_path):
    stored_pixels = PIXELS.astype(np.uint8)
    path = save_lif(tmp_path / "a.lif", stored_pixels, [(0, 0), (0, 630)], [(1, 30, 1), (2, 21, 30)])
    ((image_info, pixels),) = read_images(path, channel=0)
    assert image_info.pixel_size_um.value == 0.4
    assert np.array_equal(pixels, PIXELS)


def test_lif_reader_removes_row_padding_of_rgb_image(tmp_path):
    rgb_planes = np.random.default_rng(0).integers(0, 250, (3, 21, 30)).astype(np.uint8)
    stored_pixels = np.pad(np.moveaxis(rgb_planes[::-1], 0, 2), [(0, 0), (0, 2), (0, 0)])
    path = save_lif(tmp_path / "a.lif", stored_pixels, [(3, 0), (2, 1), (1, 2)], [(1, 30, 3), (2, 21, 96)])
    assert np.array_equal(read_images(path, channel=2)[0][1], rgb_planes)


def test_single_file_of_multifile_ome_tiff_uses_matching_metadata(tmp_path):
    images_xml = "".join(
        f'<Image ID="Image:{index}" Name="Pos{index}">'
        f'<Pixels ID="Pixels:{index}" DimensionOrder="XYCZT" Type="uint16" '
        f'SizeX="30" SizeY="21" SizeC="1" SizeZ="1" SizeT="1" PhysicalSizeX="{pixel_size_um}">'
        '<TiffData IFD="0" PlaneCount="1">'
        f'<UUID FileName="p{index}.ome.tif">urn:uuid:{index}</UUID></TiffData>'
        "</Pixels></Image>"
        for index, pixel_size_um in enumerate([0.2, 0.6])
    )
    xml = (
        f'<OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" UUID="urn:uuid:1">{images_xml}</OME>'
    )
    ((image_info, pixels),) = read_images(
        save_tiff(tmp_path / "p1.ome.tif", PIXELS[1], description=xml, metadata=None)
    )
    assert image_info.pixel_size_um.value == 0.6
    assert np.array_equal(pixels[0], PIXELS[1])


def test_micro_manager_tiff_uses_ome_channel_names(tmp_path, monkeypatch):
    path = save_ome_tiff(tmp_path / "a.ome.tif", PIXELS, names=["FITC", "DAPI"], PhysicalSizeX=0.3)
    summary = {"Frames": 1, "Positions": 1, "Slices": 1, "Channels": 2, "MicroManagerVersion": "2"}
    with tifffile.TiffFile(path) as tiff:
        index_map = np.array([[channel, 0, 0, 0, page.offset] for channel, page in enumerate(tiff.pages)])
    monkeypatch.setattr(
        tifffile.TiffFile,
        "micromanager_metadata",
        {"Summary": summary, "IndexMap": index_map, "MajorVersion": 0},
    )
    with tifffile.TiffFile(path) as tiff:
        assert tiff.series[0].kind == "mmstack"
    ((image_info, pixels),) = read_images(path)
    assert (image_info.nuclear_channel.value, image_info.pixel_size_um.value) == (1, 0.3)
    assert np.array_equal(pixels, PIXELS)


def test_uncompressed_ycbcr_tiff_is_rejected(tmp_path):
    path = save_tiff(
        tmp_path / "a.tif", np.zeros((20, 20, 3), np.uint8), photometric="ycbcr", subsampling=(1, 1)
    )
    with pytest.raises(InputError, match="YCbCr"):
        read_images(path)


@pytest.mark.parametrize("file_name", ["a_mask.tif", "a_mask.npy"])
def test_mask_stack_is_matched_to_time_points(tmp_path, file_name):
    frames = [
        draw_discs((64, 90), [(30, 15 + 20 * index) for index in range(nucleus_count)], 14)
        for nucleus_count in (3, 1, 2)
    ]
    images, masks = (np.stack(planes) for planes in zip(*frames, strict=True))
    save_ome_tiff(tmp_path / "images" / "a.ome.tif", images, "TYX")
    save_masks = np.save if file_name.endswith("npy") else partial(tifffile.imwrite, photometric="minisblack")
    save_masks(tmp_path / file_name, masks)
    run = nuclens.measure(tmp_path / "images", tmp_path / file_name, tmp_path / "run")
    assert run.read_nuclei().groupby("image").size().to_dict() == {"a_t0": 3, "a_t1": 1, "a_t2": 2}
    save_masks(tmp_path / file_name, masks * 10)
    run = nuclens.measure(tmp_path / "images", tmp_path / file_name, tmp_path / "run")
    assert run.read_nuclei()["label"].tolist() == [10, 20, 30, 10, 10, 20]
    for mismatched_masks in (masks[0], masks[:2]):
        save_masks(tmp_path / file_name, mismatched_masks)
        failures = nuclens.measure(tmp_path / "images", tmp_path / file_name, tmp_path / "run").failures
        assert len(failures) == 3
        assert "3 time points" in failures["a_t0"]


def write_czi(path, pixels, _):
    subblocks = [
        Subblock(plane, {"X": 400 * scene, "C": channel, "S": scene})
        for scene in range(2)
        for channel, plane in enumerate(pixels)
    ]
    save_czi(path, subblocks)


def write_lif(path, pixels, _):
    _, height, width = pixels.shape
    stored_pixels = np.rint(pixels / pixels.max() * 255).astype(np.uint8)
    save_lif(path, stored_pixels, [(0, 0), (0, height * width)], [(1, width, 1), (2, height, width)])


def write_zarr(path, pixels, _):
    write_zarr_image(zarr.create_group(path), pixels, "cyx", scale=(1, 0.5, 0.5))


WRITERS = {
    "a.czi": write_czi,
    "a.lif": write_lif,
    "a.zarr": write_zarr,
    "a.dv": lambda path, pixels, _: mrc.save(pixels, str(path), zAxisOrder="w"),
    "a.nd2": lambda path, _, request: shutil.copy(
        request.getfixturevalue("data") / "files/nd2/example-multichannel.nd2", path
    ),
}


@pytest.mark.parametrize("file_name", WRITERS)
def test_every_command_reads_every_format(cli, tissue, tmp_path, request, file_name):
    path = tmp_path / file_name
    segment_run = tmp_path / "run"
    measure_run = tmp_path / "measure_run"
    spot_channel = np.random.default_rng(0).poisson(100, tissue.image.shape).astype(np.uint16)
    spot_channel[::9, ::9] += 900
    WRITERS[file_name](path, np.stack([spot_channel, tissue.image]), request)
    for command in [
        ["inspect", path],
        ["segment", path, "-o", segment_run, "--method", "fiji-like", "--diameter", 20],
        ["measure", path, "--masks", segment_run, "-o", measure_run],
        ["sample", path, "-o", tmp_path / "sample", "--count", 0, "--field", "0,0,64,64"],
        ["benchmark", "--truth", segment_run, "--images", path, "--method", "network", "-o", tmp_path / "b"],
    ]:
        assert cli(*command, "--channel", 1)[0] == 0, command
    for command in [
        ["rank", segment_run],
        *(["fish", directory, "--probe", "a=0"] for directory in (segment_run, measure_run)),
        ["agree", segment_run, measure_run, "-o", tmp_path / "agree"],
        ["export", segment_run, "--to", "ome-zarr", "-o", tmp_path / "out"],
    ]:
        assert cli(*command)[0] == 0, command
    segmented_nuclei, measured_nuclei = (
        nuclens.open_run(directory).read_nuclei() for directory in (segment_run, measure_run)
    )
    assert len(segmented_nuclei)
    assert segmented_nuclei["area_px"].equals(measured_nuclei["area_px"])
    original_images = read_images(path, channel=1)
    assert len(list((tmp_path / "sample/fields").iterdir())) == len(original_images)
    for (_, exported_pixels), (_, original_pixels) in zip(
        read_images(tmp_path / "out", channel=0), original_images, strict=True
    ):
        assert np.array_equal(exported_pixels[0], original_pixels[1])
