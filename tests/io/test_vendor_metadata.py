import json
from unittest import mock
from xml.etree import ElementTree

import numpy as np
import pytest
import tifffile
from helpers import save_ome_tiff, save_tiff
from layouts import inspect_names, read_images

import nuclens

PLANES = np.random.default_rng(0).integers(1000, size=(6, 8, 9), dtype=np.uint16)
CAMERA_RESOLUTION = {"resolution": (1550.3, 1550.3), "resolutionunit": "centimeter", "metadata": None}
HARMONY_CHANNEL = (
    '<ChannelName>{name}</ChannelName><ImageResolutionX Unit="m">2.99E-07</ImageResolutionX>'
    '<ImageResolutionY Unit="m">2.99E-07</ImageResolutionY>'
    "<ImageSizeX>9</ImageSizeX><ImageSizeY>8</ImageSizeY>"
)


def save_metaseries(path, state="on", size=0.5, unit="um", illumination="DAPI"):
    properties = [
        ("spatial-calibration-state", "bool", state),
        ("spatial-calibration-x", "float", size),
        ("spatial-calibration-y", "float", size),
        ("spatial-calibration-units", "string", unit),
        ("_IllumSetting_", "string", illumination),
    ]
    xml = "".join(f'<prop id="{key}" type="{kind}" value="{value}"/>' for key, kind, value in properties)
    description = f"<MetaData><PlaneInfo>{xml}</PlaneInfo></MetaData>"
    return save_tiff(path, PLANES[0], description=description, software="MetaSeries", metadata=None)


@pytest.mark.parametrize(
    ("calibration", "expected_size_um"),
    [
        ({}, 0.5),
        ({"size": 325, "unit": "nm"}, 0.325),
        ({"state": "off"}, None),
        ({"size": 1, "unit": "pixel"}, None),
    ],
)
def test_metaseries_calibration_is_read(tmp_path, calibration, expected_size_um):
    (image,) = nuclens.inspect(save_metaseries(tmp_path / "a.tif", **calibration)).images
    assert image.pixel_size_um.value == expected_size_um


def test_metaseries_illumination_names_channels_and_wavelength_still_selects(tmp_path):
    for number, illumination in enumerate(["FITC", "DAPI", "FITC"], 1):
        save_metaseries(tmp_path / f"p_B02_w{number}.tif", illumination=illumination)
    (image,) = nuclens.inspect(tmp_path).images
    assert (image.channel_names, image.nuclear_channel.value) == (("FITC", "DAPI", "FITC_2"), 1)
    assert image.channel_names_source == "the metadata"
    assert nuclens.inspect(tmp_path, channel="w3").images[0].nuclear_channel.value == 2


@pytest.mark.parametrize("channel_order", ["BGU", ["B", "G", "U"]])
def test_cosmx_names_follow_channel_order(tmp_path, channel_order):
    reagents = [
        {"Fluorophore": {"ChannelId": key}, "BiologicalTarget": name}
        for key, name in [("U", "DNA"), ("B", "PanCK")]
    ]
    description = {
        "ChannelOrder": channel_order,
        "ImPixelSize_nm": 120,
        "MorphologyKit": {"MorphologyReagents": reagents},
    }
    path = save_tiff(
        tmp_path / "a.TIF",
        PLANES[:3],
        description=json.dumps(description),
        metadata=None,
        photometric="minisblack",
    )
    (image,) = nuclens.inspect(path).images
    assert (image.channel_names, image.pixel_size_um.value) == (("PanCK", "G", "DNA"), 0.12)


@pytest.mark.parametrize("page_count", [2, 9])
@pytest.mark.parametrize("is_mibitiff", [False, True])
def test_page_names_are_channel_names(tmp_path, is_mibitiff, page_count):
    names = (*(f"CD{index}" for index in range(1, page_count)), "DNA1")
    with tifffile.TiffWriter(tmp_path / "a.tiff") as writer:
        for name in names:
            if is_mibitiff:
                writer.write(PLANES[0], metadata=None, description=json.dumps({"channel.target": name}))
            else:
                writer.write(PLANES[0], metadata=None, extratags=[(285, "s", 0, name, True)])
    (image,) = nuclens.inspect(tmp_path).images
    assert (image.channel_names, image.nuclear_channel.value) == (names, page_count - 1)


def test_layer_name_of_single_page_is_not_channel_name(tmp_path):
    path = save_tiff(tmp_path / "a.tif", PLANES[0], extratags=[(285, "s", 0, "Background", True)])
    assert nuclens.inspect(path).images[0].channel_names == ("channel_0",)


@pytest.mark.parametrize(
    ("y_attributes", "expected_size_um"),
    [
        ({"PhysicalSizeY": 0.5}, 0.5),
        ({"PhysicalSizeY": 0.0005, "PhysicalSizeYUnit": "mm"}, 0.5),
        ({"PhysicalSizeY": 500, "PhysicalSizeYUnit": "µm"}, None),
        ({}, 0.5),
    ],
)
def test_ome_pixel_height_has_its_own_unit(tmp_path, y_attributes, expected_size_um):
    path = save_ome_tiff(
        tmp_path / "a.ome.tif", PLANES[0], "YX", PhysicalSizeX=500, PhysicalSizeXUnit="nm", **y_attributes
    )
    assert nuclens.inspect(path).images[0].pixel_size_um.value == expected_size_um


@pytest.mark.parametrize("name", ["renamed", "r01c01f01p01-ch1sk1fk1fl1"])
def test_harmony_resolution_tag_is_not_pixel_size(tmp_path, name):
    xml = b'<TiffImageDescription xmlns="http://www.perkinelmer.com/PEHH/HarmonyV5"/>'
    tags = [(65500, "B", len(xml), xml, True)] if name == "renamed" else []
    path = save_tiff(tmp_path / f"{name}.tiff", PLANES[0], extratags=tags, **CAMERA_RESOLUTION)
    assert nuclens.inspect(path).images[0].pixel_size_um.value is None


@pytest.mark.parametrize(
    ("index_name", "image_directory", "element"),
    [
        ("Index.idx.xml", "", "<Image><ChannelID>{number}</ChannelID>{channel}</Image>"),
        ("Index.xml", "r01c01", '<Map><Entry ChannelID="{number}">{channel}</Entry></Map>'),
    ],
)
def test_harmony_index_supplies_names_and_pixel_size(tmp_path, index_name, image_directory, element):
    xml = ""
    for number, name in enumerate(["Alexa 488", "HOECHST 33342"], 1):
        save_tiff(
            tmp_path / image_directory / f"r01c01f01p01-ch{number}sk1fk1fl1.tiff",
            PLANES[0],
            **CAMERA_RESOLUTION,
        )
        xml += element.format(number=number, channel=HARMONY_CHANNEL.format(name=name))
    index_path = tmp_path / index_name
    index_path.write_text(
        f'<EvaluationInputData xmlns="urn:harmony">{xml}</EvaluationInputData>', "utf-8-sig"
    )
    inspection = nuclens.inspect(tmp_path)
    (image,) = inspection.images
    assert (image.channel_names, image.nuclear_channel.value) == (("Alexa 488", "HOECHST 33342"), 1)
    assert (image.pixel_size_um.value, inspection.skipped) == (0.299, {})
    index_path.write_bytes(index_path.read_bytes()[:-40])
    assert f"{index_name}: the file is damaged" in nuclens.inspect(tmp_path).failures[image.id]


@pytest.mark.parametrize(("width_px", "expected_size_um"), [(9, 0.325), (18, None)])
def test_yokogawa_calibration_applies_to_images_of_stated_size(tmp_path, width_px, expected_size_um):
    namespace = 'xmlns:bts="http://www.yokogawa.co.jp/BTS/BTSSchema/1.0"'
    (tmp_path / "MeasurementDetail.mrf").write_text(
        f'<bts:MeasurementDetail bts:MeasurementSettingFileName="a.mes" {namespace}><bts:MeasurementChannel '
        'bts:Ch="2" bts:HorizontalPixelDimension="0.325" bts:VerticalPixelDimension="0.325" '
        f'bts:HorizontalPixels="{width_px}" bts:VerticalPixels="8"/></bts:MeasurementDetail>'
    )
    (tmp_path / "a.mes").write_text(
        f'<bts:MeasurementSetting {namespace}><bts:ChannelList><bts:Channel bts:Ch="2" bts:Target="Nucleus"/>'
        "</bts:ChannelList></bts:MeasurementSetting>"
    )
    (image,) = inspect_names(
        tmp_path, [f"p_B02_T0001F001L01A0{number}Z01C0{number}" for number in "12"]
    ).images
    assert (image.channel_names, image.pixel_size_um.value) == (("C01", "Nucleus"), expected_size_um)


def test_incell_calibration_is_read(tmp_path):
    (tmp_path / "a.xdce").write_text(
        '<ImageStack><ObjectiveCalibration pixel_width="0.65" pixel_height="0.65"/></ImageStack>'
    )
    (image,) = inspect_names(tmp_path, ["A - 1(fld 1 wv DAPI - DAPI)"]).images
    assert image.pixel_size_um.value == 0.65


@pytest.mark.parametrize(
    "options",
    [
        {"channel_names": list("abcdef"), "channel": "c"},
        {"axes": "CCYX", "channel": 2},
        {"axes": "rcyx", "channel": 2},
    ],
)
def test_cycles_on_time_axis_are_channels(tmp_path, options):
    path = save_tiff(tmp_path / "a.tif", PLANES.reshape(3, 2, 8, 9), imagej=True, metadata={"axes": "TCYX"})
    ((info, pixels),) = read_images(path, **options)
    np.testing.assert_array_equal(pixels, PLANES)
    assert info.nuclear_channel.value == 2
    assert len(read_images(path, channel_names=["DAPI", "CD3"])) == 3


def test_cycles_are_projected_separately(tmp_path):
    path = save_tiff(tmp_path / "a.tif", PLANES.reshape(2, 3, 8, 9), imagej=True, metadata={"axes": "TZYX"})
    ((_, pixels),) = read_images(path, channel_names=["DAPI", "CD3"])
    np.testing.assert_array_equal(pixels, PLANES.reshape(2, 3, 8, 9).max(axis=1))


def test_harmony_index_is_parsed_once_for_all_well_directories(tmp_path):
    channel_xml = HARMONY_CHANNEL.format(name="DAPI")
    (tmp_path / "Index.xml").write_text(f'<Maps><Entry ChannelID="1">{channel_xml}</Entry></Maps>')
    names = [f"r01c0{column}/r01c0{column}f01p01-ch01t01" for column in (1, 2, 3)]
    with mock.patch.object(ElementTree, "iterparse", wraps=ElementTree.iterparse) as iterparse:
        images = inspect_names(tmp_path, names).images
    assert ([image.pixel_size_um.value for image in images], iterparse.call_count) == ([0.299] * 3, 1)
