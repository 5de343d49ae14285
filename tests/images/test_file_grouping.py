import numpy as np
import pytest
from helpers import save_ome_tiff, save_tiff
from PIL import Image

import nuclens
from nuclens.images.discovery import discover_images
from nuclens.images.image import ReadOptions

GUID = "0A1B2C3D-0A1B-0A1B-0A1B-0A1B2C3D4E5F"
PLANE = np.zeros((8, 9), np.uint8)


def create_and_inspect(directory, file_stems, **options):
    """Write a TIFF file for each of the comma-separated `file_stems`, and inspect `directory`."""
    for file_stem in file_stems.split(", "):
        save_tiff(directory / f"{file_stem}.tif", PLANE)
    return nuclens.inspect(directory, **options)


@pytest.mark.parametrize(
    ("file_stems", "options", "expected_channels"),
    [
        ("a_DAPI, a_CD3, b_DAPI, b_CD3", {}, {"a": "CD3 DAPI", "b": "CD3 DAPI"}),
        ("a_DAPI, a_PD-L1, a_2_DAPI, a_2_PD-L1", {}, {"a": "DAPI PD-L1", "a_2": "DAPI PD-L1"}),
        ("dapi_1, cy3_1, dapi_11, cy3_11", {}, {"1": "cy3 dapi", "11": "cy3 dapi"}),
        ("f1/DAPI, f1/CD8, f2/DAPI, f2/CD8", {}, {"f1": "CD8 DAPI", "f2": "CD8 DAPI"}),
        ("x_w1DAPI_s1, x_w2FITC_s1", {}, {"x_s1": "DAPI FITC"}),
        ("1-162hrhoe2, 1-162hrh2ax2", {}, {"1-162hr_2": "h2ax hoe"}),
        ("a_ch00, a_ch01", {"channel": 0}, {"a": "ch00 ch01"}),
        ("C1-a, C2-a", {"channel": 0}, {"a": "C1 C2"}),
        ("a_R, a_G, a_B", {}, {"a": "blue green red"}),
        ("a_DAPI, a_53BP1, a_Alexa_488", {}, {"a": "53BP1 Alexa_488 DAPI"}),
        ("DAPI/f1, CD3/f1, DAPI/f2, CD3/f2", {}, {"f1": "CD3 DAPI", "f2": "CD3 DAPI"}),
        ("f/dsDNA, f/CD3", {}, {"f": "CD3 dsDNA"}),
        ("a (blue), a (green)", {}, {"a": "blue green"}),
        ("a_405, a_488", {"channel": "405"}, {"a": "405 488"}),
        ("m_C1_DAPI, m_C1_CD3, m_C2_DAPI, m_C2_CD3", {}, {"m_C1": "CD3 DAPI", "m_C2": "CD3 DAPI"}),
        ("a_z1_DAPI, a_z2_DAPI, a_z1_CD3", {}, {"a": "CD3 DAPI"}),
        ("a, a_DAPI, a_GFP, a_Merge, a_DAPI_cp_masks", {}, {"a": "DAPI GFP"}),
        (f"p_w1{GUID}, p_w2{GUID}, p_w1_thumb{GUID}", {"channel": 0}, {"p": "w1 w2"}),
        ("a_PI, a_GFP", {"channel": "PI"}, {"a": "GFP PI"}),
        ("a-405, a-488", {"pair": "{image}-{channel}", "channel": "405"}, {"a": "405 488"}),
    ],
)
def test_single_channel_files_are_grouped_by_name(tmp_path, file_stems, options, expected_channels):
    inspection = create_and_inspect(tmp_path, file_stems, **options)
    assert {
        image_info.id: " ".join(image_info.channel_names) for image_info in inspection.images
    } == expected_channels
    assert not inspection.failures


@pytest.mark.parametrize(
    "file_stems",
    [
        "a_DAPI, b_DAPI",
        "a_A, a_B, a_G",
        "field1, field2, field10",
        "DAPI_1, DAPI_2",
        "a_DAPI, a_Hoechst",
        "a_merged, b_merged",
        "m_C1_DAPI, m_C2_DAPI",
        "C1, C2, T1",
        "tile_r1c1, tile_r1c2",
        "liver_W1_DAPI, liver_W2_DAPI",
        "a_z1, b_z2",
        "sec1, sec2",
        "1_img, 1_seg, 2_img, 2_seg",
        "well_B1, well_C1, well_C2, well_D1",
        "liver_DAPI, tonsil_1, tonsil_2",
    ],
)
def test_unrelated_files_are_not_grouped(tmp_path, file_stems):
    assert {image_info.id for image_info in create_and_inspect(tmp_path, file_stems).images} == set(
        file_stems.split(", ")
    )


def test_pair_off_disables_grouping(tmp_path):
    assert "--pair off" in create_and_inspect(tmp_path, "a_c1, a_c2").failures["a"]
    assert len(nuclens.inspect(tmp_path, pair="off").images) == 2


def test_files_are_grouped_by_plane_and_channel(tmp_path):
    pixels = np.random.default_rng(0).integers(255, size=(2, 3, 8, 9), dtype=np.uint8)
    for channel_index, z_index in np.ndindex(2, 3):
        save_tiff(
            tmp_path / f"a_z{z_index}_{['CD3', 'DAPI'][channel_index]}.tif", pixels[channel_index, z_index]
        )
    (source,) = discover_images([tmp_path], ReadOptions())
    with source.open_image() as image:
        assert (image.info.id, image.info.plane_count) == ("a", 3)
        assert np.array_equal([channel[0:8, 0:9] for channel in image.channels], pixels.max(1))
    (tmp_path / "a_z1_CD3.tif").unlink()
    assert "planes of the Z-stack are missing" in nuclens.inspect(tmp_path).failures["a"]


def test_pseudocolored_rgb_files_are_one_channel_each(tmp_path):
    for channel_name, color in [("DAPI", (0, 0, 90)), ("FITC", (0, 70, 0))]:
        Image.new("RGB", (9, 8), color).save(tmp_path / f"a_{channel_name}.png")
    with discover_images([tmp_path], ReadOptions())[0].open_image() as image:
        assert [channel[0:1, 0:1].item() for channel in image.channels] == [90, 70]


def test_image_fails_when_nuclear_file_is_missing(tmp_path):
    inspection = create_and_inspect(tmp_path, "a_DAPI, a_CD3, b_CD3")
    assert [image_info.id for image_info in inspection.images] == ["a"]
    assert "no channel is named as a nuclear stain (0 CD3)" in inspection.failures["b"]


@pytest.mark.parametrize(
    "file_stems",
    ["a_DAPI_405, a_GFP_488", "A1_1_DAPI_001, A1_2_SMA_001", "DAPI_x_1, Sox2_y_2", "f1/a_DAPI, f2/a_CD3"],
)
def test_unpaired_marker_file_is_rejected(tmp_path, file_stems):
    inspection = create_and_inspect(tmp_path, file_stems)
    assert [image_info.id for image_info in inspection.images] == file_stems.split(", ")[:1]
    assert "may be a marker" in inspection.failures[file_stems.split(", ")[1]]


def test_channel_index_must_select_same_channel_in_all_images(tmp_path):
    inspection = create_and_inspect(tmp_path, "a_ch00, a_ch01, a_ch02, b_ch01, b_ch02", channel=0)
    assert "channel 0 is ch00 in other images" in inspection.failures["b"]


def test_pair_pattern_must_match_file_names(tmp_path):
    assert list(create_and_inspect(tmp_path, "a-DAPI, a-CD3, b_CD3", pair="{image}-{channel}").failures) == [
        "b_CD3"
    ]
    with pytest.raises(nuclens.UsageError, match="matches no file"):
        nuclens.inspect(tmp_path, pair="{image}_{channel}.tif")


def test_paired_files_merge_their_metadata(tmp_path):
    save_ome_tiff(tmp_path / "a_ch0.ome.tif", PLANE, "YX", ["CD3"])
    save_ome_tiff(tmp_path / "a_ch1.ome.tif", PLANE, "YX", ["DAPI"], PhysicalSizeX=0.25)
    (image_info,) = nuclens.inspect(tmp_path).images
    assert (image_info.channel_names, image_info.pixel_size_um.value) == (("CD3", "DAPI"), 0.25)
    save_ome_tiff(tmp_path / "a_ch0.ome.tif", PLANE, "YX", ["CD3"], PhysicalSizeX=1)
    assert nuclens.inspect(tmp_path).images[0].pixel_size_um.value is None


def test_multichannel_plane_files_are_projected(tmp_path):
    for z_index in "123":
        save_ome_tiff(tmp_path / f"a_z{z_index}.ome.tif", np.stack([PLANE] * 2), names=["DAPI", "CD3"])
    assert [(image_info.id, image_info.plane_count) for image_info in nuclens.inspect(tmp_path).images] == [
        ("a", 3)
    ]


def test_invalid_file_fails_its_group(tmp_path):
    (tmp_path / "a_CD3.tif").write_bytes(b"II*")
    save_tiff(tmp_path / "b_CD3.tif", PLANE[:4])
    inspection = create_and_inspect(tmp_path, "a_DAPI, b_DAPI")
    assert "a_CD3.tif: the file is damaged" in inspection.failures["a"]
    assert "differ in size" in inspection.failures["b"]


def test_multichannel_files_are_not_paired(tmp_path):
    for cycle in "12":
        save_ome_tiff(tmp_path / f"a_c{cycle}.ome.tif", np.stack([PLANE] * 2), names=["DAPI", "CD3"])
    assert [image_info.id for image_info in nuclens.inspect(tmp_path).images] == ["a_c1", "a_c2"]


def test_ids_are_unique_and_system_files_are_ignored(tmp_path):
    Image.fromarray(PLANE).save(tmp_path / "X.png")
    for system_file in ("._x.tif", "Thumbs.db", "notes.txt"):
        (tmp_path / system_file).write_text("not an image")
    inspection = create_and_inspect(tmp_path, "x, a/x, b/x, é [1,2], v1.2")
    assert {image_info.id for image_info in inspection.images} == {
        "x.tif",
        "X.png",
        "a/x",
        "b/x",
        "é [1,2]",
        "v1.2",
    }
    assert not inspection.failures
    overlapping_inputs = nuclens.inspect([tmp_path / "a", tmp_path / "b" / "x.tif", tmp_path / "b"])
    assert [image_info.id for image_info in overlapping_inputs.images] == ["a/x", "b/x"]


def test_channel_index_must_select_same_stain_in_multichannel_files(tmp_path):
    for stem, names in {"a": ["DAPI", "CD3"], "b": ["CD3", "DAPI"], "c": ["DAPI", "CD3"]}.items():
        save_ome_tiff(tmp_path / f"{stem}.ome.tif", np.stack([PLANE] * 2), names=names)
    failures = nuclens.inspect(tmp_path, channel=0).failures
    assert list(failures) == ["b"]
    assert "channel 0 is DAPI in other images" in failures["b"]
    assert not nuclens.inspect(tmp_path, channel="DAPI").failures
