import re

import numpy as np
import pytest
from helpers import save_ome_tiff, save_tiff
from hypothesis import given, settings
from hypothesis import strategies as st
from layouts import LAYOUTS, MARKERS, inspect_names, read_images, write_layout

import nuclens
from nuclens.images.locations import ImageLocation

GUID = "4821C3D4-0000-4000-8000-00000000000A"
OTHER_GUID = "A1B2C3D4-0000-4000-8000-00000000000A"


def summarize_channels(inspection):
    return {image.id: " ".join(image.channel_names) for image in inspection.images}


@pytest.mark.parametrize("layout_name", LAYOUTS)
@settings(max_examples=5)
@given(
    seed=st.integers(0, 1000),
    site_count=st.sampled_from([2, 1, 11]),
    plane_count=st.sampled_from([2, 1]),
    separator=st.sampled_from("_- "),
    change_case=st.sampled_from([str, str.lower, str.upper]),
    is_padded=st.booleans(),
)
def test_layout_equals_same_pixels_in_ome_tiff(
    tmp_path_factory, layout_name, seed, site_count, plane_count, separator, change_case, is_padded
):
    directory = tmp_path_factory.mktemp("layout")
    layout = LAYOUTS[layout_name]
    rng = np.random.default_rng(seed)
    pixels = rng.integers(
        1000, size=(site_count, 3, plane_count if layout.has_planes else 1, 6, 7), dtype=np.uint16
    )
    spelling = {"separator": separator, "change_case": change_case, "is_padded": is_padded}
    paths = list(write_layout(directory / "in", layout, pixels, rng, **spelling).values())
    rng.shuffle(paths)
    for site, stack in enumerate(pixels):
        save_ome_tiff(directory / "ome" / f"{site}.ome.tif", stack, "CZYX", list(MARKERS))

    images = read_images(paths if seed % 2 else directory / "in", channel=layout.nuclear_channel)

    assert len({info.channel_names for info, _ in images}) == 1
    for (info, actual), (expected_info, expected) in zip(images, read_images(directory / "ome"), strict=True):
        if layout.nuclear_channel is None:
            order = [
                next(i for i, name in enumerate(info.channel_names) if marker.lower() in name.lower())
                for marker in MARKERS
            ]
        else:
            order = [0, 1, 2]
        np.testing.assert_array_equal(actual[order], expected)
        assert (info.nuclear_channel.value, info.plane_count) == (order[0], expected_info.plane_count)


@pytest.mark.parametrize("layout_name", LAYOUTS)
@settings(max_examples=3)
@given(seed=st.integers(0, 1000), channel_index=st.integers(0, 2), plane_index=st.integers(0, 2))
def test_missing_file_never_shifts_channels_or_shortens_projection(
    tmp_path_factory, layout_name, seed, channel_index, plane_index
):
    directory = tmp_path_factory.mktemp("layout")
    layout = LAYOUTS[layout_name]
    rng = np.random.default_rng(seed)
    pixels = rng.integers(1000, size=(3, 3, 3 if layout.has_planes else 1, 6, 7), dtype=np.uint16)
    paths = write_layout(directory, layout, pixels, rng)
    channel = 0 if layout.nuclear_channel else None
    (complete_info, complete_pixels), *_ = read_images(directory, channel=channel)
    paths[0, channel_index, plane_index if layout.has_planes else 0].unlink()

    inspection = nuclens.inspect(directory, channel=channel)

    assert len(inspection.images) + len(inspection.failures) == 3
    if layout.has_planes or channel_index == 0:
        (message,) = inspection.failures.values()
        assert re.search("planes of the Z-stack are missing|no channel is named|in other images", message)
    else:
        info, actual = read_images(directory, channel=channel)[0]
        order = list(map(complete_info.channel_names.index, info.channel_names))
        np.testing.assert_array_equal(actual, complete_pixels[order])


@pytest.mark.parametrize(
    ("names", "channel", "expected_channels"),
    [
        (
            [
                f"p_B02_s1_w1{OTHER_GUID}",
                f"p_B02_s1_w2{GUID}",
                f"p_B02_s2_w1{GUID}",
                f"p_B02_s2_w2{OTHER_GUID}",
            ],
            0,
            {"p_B02_s1": "w1 w2", "p_B02_s2": "w1 w2"},
        ),
        (["p_B02_w1", "p_B02_w2", "p_B02"], 0, {"p_B02": "w1 w2"}),
        (["ZStep_1/p_B02_s1", "ZStep_2/p_B02_s1"], None, {"p_B02_s1": "channel_0"}),
        (
            ["r01c01f01p01-ch1sk1fk1fl1", "r01c01f01p01-ch2sk1fk1fl1"],
            0,
            {"r01c01f01p01_sk1fk1fl1": "ch1 ch2"},
        ),
        (
            ["p_B02_T0001F001L01A02Z01C01", "p_B02_T0001F001L01A01Z01C02"],
            0,
            {"p_B02_T0001F001L01_Z01": "C01 C02"},
        ),
        (
            ["B - 02(fld 1 wv UV - DAPI)", "B - 02(fld 1 wv Red - Cy5)"],
            None,
            {"B - 02(fld 1)": "Red - Cy5 UV - DAPI"},
        ),
        (
            ["reg001_cyc002_ch002_CD3", "reg001_cyc002_ch001_DAPI", "reg001_cyc001_ch001_DAPI"],
            "DAPI",
            {"reg001": "DAPI DAPI_2 CD3"},
        ),
        (["r/191Ir_DNA1", "r/193Ir_DNA2", "r/170Er_CD3", "r/89Y_a_b"], None, {"r": "a_b CD3 DNA1 DNA2"}),
        (
            ["r/DNA1_Ir191", "r/CD20_In115", "r/CD138_Sm152", "r/HLA_DR_Yb174"],
            None,
            {"r": "CD20 DNA1 CD138 HLA_DR"},
        ),
        (["r/Ir191_DNA1", "r/In115_CD20", "r/Cd111_CD138"], None, {"r": "CD138 CD20 DNA1"}),
        (["a_z1", "a_z2", "a"], None, {"a": "channel_0"}),
        (["x/a_ch0", "x/a_ch1", "y/a_w1", "y/a_w2"], 0, {"x/a": "ch0 ch1", "y/a": "w1 w2"}),
        (["r/191Ir_191Ir", "r/170Er_CD3"], None, {"r": "CD3 191Ir"}),
        (
            [
                "S1_1.0.4_R000_DAPI__FINAL_F",
                "S1_1.0.4_R000_Cy3_CD3-AF555_FINAL_AFR_F",
                "S1_10.0.4_R000_DAPI__FINAL_F",
            ],
            None,
            {"S1_R000": "CD3-AF555 DAPI DAPI_2"},
        ),
        (
            [
                f"C-001_S-000_{scan}_{dye}_R-01_W-D01_ROI-01_A-{marker}"
                for scan in "SB"
                for dye, marker in [("DAPI", "DAPI"), ("APC", "CD3_C-REA1")]
            ],
            None,
            {"R-01_W-D01_ROI-01": "CD3 background DAPI background CD3 DAPI"},
        ),
        (
            [
                f"CYC-001_SCN-002_ST-S_R-01_W-B01_ROI-001_F-001{fields}_EXP-{exposure}"
                for fields, exposure in [
                    ("_D-DAPI", 50),
                    ("_A-HLA-C_C-R1_D-PE", 9.5),
                    ("_A-HLA-C_C-R1_D-PE", 76),
                ]
            ],
            None,
            {"CYC-001_SCN-002_ST-S_R-01_W-B01_ROI-001_F-001": "DAPI HLA-C HLA-C_2"},
        ),
        (
            [f"CYC-001_SCN-002_ST-S_R-01_W-B01_ROI-001_A-CD3_C-_D-{dye}_EXP-50" for dye in ("APC", "DAPI")],
            None,
            {"CYC-001_SCN-002_ST-S_R-01_W-B01_ROI-001": "CD3 DAPI"},
        ),
        (["r/191Ir_DNA1(Ir191Di)", "r/170Er_CD3(Er170Di)", "r/CD8(Dy162Di)"], None, {"r": "CD8 CD3 DNA1"}),
        (
            [
                "Image/W0001F0001T0001Z001C1",
                "Image/W0001F0001T0001Z002C1",
                "Projection/W0001F0001T0001Z000C1",
            ],
            None,
            {"W0001F0001T0001_C1": "channel_0"},
        ),
        (["f/HH3", "f/CD3", "f/Na_K_ATPase", "f/CD45"], None, {"f": "CD3 CD45 HH3 Na_K_ATPase"}),
        (["f/DAPI1", "f/DAPI2", "f/CD3", "f/CD31"], None, {"f": "CD3 CD31 DAPI1 DAPI2"}),
        (["f/nuclear", "f/membrane"], None, {"f": "membrane nuclear"}),
        (["a_dapi", "a_CD3", "b_DAPI", "b_cd3"], None, {"a": "CD3 dapi", "b": "CD3 dapi"}),
        (["a_w1DAPI", "a_w2GFP", "b_w1GFP", "b_w2DAPI"], None, {"a": "DAPI GFP", "b": "DAPI GFP"}),
    ],
)
def test_ids_and_channel_names(tmp_path, names, channel, expected_channels):
    inspection = inspect_names(tmp_path, names, channel=channel)
    assert (summarize_channels(inspection), inspection.failures) == (expected_channels, {})


@pytest.mark.parametrize(
    "names",
    [
        ["Pt194_DAPI", "Pt195_DAPI"],
        ["24h_liver", "48h_liver"],
        ["P01_s1", "P01_s2", "P02_s1"],
        ["cell_405", "cell_406", "cell_488"],
        ["GFP_DAPI", "WT_DAPI"],
        ["GFP/a_DAPI", "WT/a_DAPI"],
        ["Z1/a", "Z2/a"],
    ],
)
def test_ordinary_names_match_no_scheme(tmp_path, names):
    inspection = inspect_names(tmp_path, names)
    assert [(image.id, image.location) for image in inspection.images] == [
        (name, ImageLocation()) for name in names
    ]


@pytest.mark.parametrize("thumbnail_suffix", [f"_thumb{GUID}", "_Thumb", f"_THUMB{GUID.lower()}"])
@pytest.mark.parametrize("stem", ["p_B02_s1_w1", "p_B02_s1", "field"])
def test_thumbnails_are_skipped(tmp_path, stem, thumbnail_suffix):
    inspection = inspect_names(tmp_path, [stem + OTHER_GUID, stem + thumbnail_suffix])
    assert (len(inspection.images), inspection.failures) == (1, {})
    assert list(inspection.skipped.values()) == [[tmp_path / f"{stem}{thumbnail_suffix}.tif"]]


@pytest.mark.parametrize("projection_directory", ["", "ZStep_0/"])
def test_stored_projection_is_used_only_for_channel_without_planes(tmp_path, projection_directory):
    values = {"ZStep_1/p_B02_w1": 1, "ZStep_2/p_B02_w1": 2, "ZStep_1/p_B02_w3": 3}
    values |= {f"{projection_directory}p_B02_w1": 9, f"{projection_directory}p_B02_w2": 5}
    for name, value in values.items():
        save_tiff(tmp_path / f"{name}.tif", np.full((4, 5), value, np.uint8))
    ((info, pixels),) = read_images(tmp_path, channel="w1")
    assert (info.id, pixels[:, 0, 0].tolist()) == ("p_B02", [2, 5, 3])


def test_transmitted_light_through_dapi_filter_is_not_nuclear(tmp_path):
    names = [f"B - 02(fld 1 wv {light} - DAPI)" for light in ("TL-Brightfield", "TL-DIC", "UV")]
    (image,) = inspect_names(tmp_path, names).images
    assert image.channel_names[image.nuclear_channel.value] == "UV - DAPI"


def test_repeated_name_has_same_suffix_in_image_that_lacks_first_occurrence(tmp_path):
    names = [f"reg00{region}_cyc00{cycle}_ch001_DAPI" for region, cycle in [(1, 1), (1, 2), (2, 2)]]
    inspection = inspect_names(tmp_path, names)
    assert summarize_channels(inspection) == {"reg001": "DAPI DAPI_2", "reg002": "DAPI_2"}
    assert inspection.warnings == [
        "The channel DAPI has no file in 1 of 2 images, such as reg002. Its columns are empty there."
    ]


def test_marker_sheet_is_not_applied_to_other_channels(tmp_path):
    names = ["p_B02_w1", "p_B02_w2", "p_B03_w1", "p_B03_w2", "p_B04_w1", "p_B04_w3"]
    inspection = inspect_names(tmp_path, names, channel_names=["DAPI", "CD3"])
    assert list(inspection.failures) == ["p_B04"]
    assert "its channels are w1, w3" in inspection.failures["p_B04"]


@pytest.mark.parametrize(
    ("names", "options", "expected_locations"),
    [
        (["TimePoint_3/p_B02_s04_w1"], {}, [("", "B02", "4", "3")]),
        (["r16c24f09p01-ch1sk2fk1fl1"], {}, [("", "P24", "9", "2")]),
        (["p_AF48_T0002F010L01A01Z01C01"], {}, [("", "AF48", "10", "2")]),
        (["H - 12(fld 1 z 1- time 3 - 60 ms)"], {}, [("", "H12", "1", "3")]),
        (["x_A01_f2_DAPI", "x_B01_f1_DAPI"], {}, [("", "A01", "2", ""), ("", "B01", "1", "")]),
        (["016024-12-003001001"], {}, [("", "P24", "12", "3")]),
        (["WellC3_site7_t2"], {}, [("", "C03", "7", "2")]),
        (["B2-7"], {"pair": "{well}-{site}"}, [("", "B02", "7", "")]),
        (["one_A01_w1", "two_A01_w1"], {}, [("one", "A01", "", ""), ("two", "A01", "", "")]),
        (["p1/A01/x_A01_w1", "p2/A01/x_A01_w1"], {}, [("p1/x", "A01", "", ""), ("p2/x", "A01", "", "")]),
    ],
)
def test_location_is_read_from_path(tmp_path, names, options, expected_locations):
    images = inspect_names(tmp_path, names, **options).images
    assert [image.location for image in images] == [ImageLocation(*values) for values in expected_locations]


def test_every_file_is_accounted_for(cli, tmp_path):
    names = [
        "p_B02_T0001F001L01A01Z01C01",
        "p_B02_T0001F001L01A02Z01C02",
        "DC_DCAM#1_CAM1",
        "SC_BP445_M01_CH01",
    ]
    for name in ["notes.txt", ".DS_Store", *(f"slide.{suffix}" for suffix in ("mcd", "SCN", "mrxs", "stk"))]:
        (tmp_path / name).write_text("")
    inspection = inspect_names(tmp_path, names, channel="C01")
    image_paths = [path for roles in inspection.files.values() for path in roles]
    skipped_paths = [path for paths in inspection.skipped.values() for path in paths]
    assert sorted(image_paths + skipped_paths) == sorted(tmp_path.iterdir())
    assert len(inspection.images) == 1

    exit_status, output, error_lines = cli("inspect", tmp_path, "--channel", "C01")
    assert exit_status == 1
    assert "C02: p_B02_T0001F001L01A02Z01C02.tif" in output
    assert "Skipped 2 (dark-frame or shading reference)" in output
    (error_line,) = error_lines
    assert re.search("4 images .*slide.mcd.*does not read this format", error_line)


def test_inspection_of_plate_reads_no_pixels(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    write_layout(tmp_path, LAYOUTS["Harmony"], rng.integers(99, size=(2, 2, 2, 64, 64), dtype=np.uint16), rng)
    monkeypatch.delattr("nuclens.io.planes.RasterPlane.__getitem__")
    assert len(nuclens.inspect(tmp_path, channel="ch1").images) == 2
