import numpy as np
import pytest
import zarr
from helpers import save_ome_tiff, save_tiff

from nuclens import UsageError
from nuclens.images.discovery import discover_images
from nuclens.images.image import ReadOptions
from nuclens.samples.sample_sheet import load_sample_sheet

PLATE_NAMES = ["p_A01_s1_w1", "p_A01_s2_w1", "p_B12_s1_w1"]


def load_rows(directory, names, sheet_text):
    """Return the values of the sample columns of each image."""
    for name in names:
        save_tiff(directory / f"{name}.tif", np.zeros((8, 9), np.uint8))
    (directory / "sheet.csv").write_text(sheet_text)
    sources = discover_images([directory], ReadOptions())
    table = load_sample_sheet(sources, directory / "sheet.csv", {})
    return [
        {name: table.find_row(source.id, "").get(name, "") for name in table.columns} for source in sources
    ]


@pytest.mark.parametrize("heading", ["image", "well", "Well"])
@pytest.mark.parametrize(
    "wells", [("A1", "B12"), ("A01", "b12"), ("A/1", "B/12"), ("A - 01", "B-12"), ("r01c01", "r02c12")]
)
def test_row_applies_to_every_site_of_well(tmp_path, heading, wells):
    rows = load_rows(tmp_path, PLATE_NAMES, f"{heading},group\n{wells[0]},control\n{wells[1]},drug\n")
    assert rows == [
        {"group": "control", "well": "A01", "site": "1"},
        {"group": "control", "well": "A01", "site": "2"},
        {"group": "drug", "well": "B12", "site": "1"},
    ]


def test_well_of_ome_zarr_plate_is_matched(tmp_path):
    plate = zarr.create_group(
        tmp_path / "p.zarr", attributes={"plate": {"wells": [{"path": "A/1"}, {"path": "B/3"}]}}
    )
    for well in ("A/1", "B/3"):
        group = plate.create_group(well, attributes={"well": {"images": [{"path": "0"}]}})
        image = group.create_group(
            "0", attributes={"multiscales": [{"axes": ["y", "x"], "datasets": [{"path": "0"}]}]}
        )
        image.create_array("0", shape=(8, 9), dtype="uint8")
    rows = load_rows(tmp_path, [], "image,group\nB03,drug\nA/1,control\n")
    assert [(row["well"], row["group"]) for row in rows] == [("A01", "control"), ("B03", "drug")]


def test_site_and_time_point_select_images_of_well(tmp_path):
    names = [f"TimePoint_{time}/p_A01_s{site}_w1" for time in "12" for site in "12"]
    rows = load_rows(tmp_path, names, "Well,Site,Time point,dose\nA1,,1,0\nA1,01,2,5\nA1,s2,2,7\n")
    assert [(row["site"], row["time_point"], row["dose"]) for row in rows] == [
        ("1", "1", "0"),
        ("2", "1", "0"),
        ("1", "2", "5"),
        ("2", "2", "7"),
    ]


def test_anatomical_site_column_is_kept(tmp_path):
    rows = load_rows(tmp_path, PLATE_NAMES, "well,site\nA1,colon\nB12,liver\n")
    assert [row["site"] for row in rows] == ["colon", "colon", "liver"]


def test_well_in_several_plates_requires_plate_column(tmp_path):
    names = ["day1/Images/r01c01f01p01-ch1", "day2/Images/r01c01f01p01-ch1"]
    with pytest.raises(UsageError, match=r"both 'day1/Images' and 'day2/Images'.*column 'plate'"):
        load_rows(tmp_path, names, "well,patient\nA1,007\n")
    rows = load_rows(tmp_path, names, "plate,well,patient\nDay2,A1,012\nday1/Images,A1,007\n")
    assert [row["patient"] for row in rows] == ["007", "012"]


def test_well_without_images_causes_warning(tmp_path, caplog):
    assert len(load_rows(tmp_path, PLATE_NAMES, "well,dose\nA1,0\nB12,1\nH12,2\n")) == 3
    assert "1 rows match no imaged well, such as 'H12'" in caplog.text


@pytest.mark.parametrize(
    ("sheet_text", "expected_message"),
    [
        ("well,dose\nA1,0\nA01,1\n", "listed twice"),
        ("well,dose\nfirst,0\n", "'first' is not a well"),
        ("well,dose\nH12,0\n", "no row names a well that has images"),
        ("image,dose\nfirst,0\n", "no image is named 'first'"),
    ],
)
def test_invalid_well_is_rejected(tmp_path, sheet_text, expected_message):
    with pytest.raises(UsageError, match=expected_message):
        load_rows(tmp_path, PLATE_NAMES, sheet_text)


@pytest.mark.parametrize(
    ("sheet_text", "expected_doses"),
    [
        ("image,time_point,dose\na,0,0\na,1.0,5\n", ["0", "5"]),
        ("image,time_point,dose\na,24,5\n", ["5", "5"]),
    ],
)
def test_time_point_selects_within_named_file(tmp_path, sheet_text, expected_doses):
    save_ome_tiff(tmp_path / "a.ome.tif", np.zeros((2, 8, 9), np.uint8), "TYX")
    assert [row["dose"] for row in load_rows(tmp_path, [], sheet_text)] == expected_doses


def test_time_point_of_endpoint_plate_is_ordinary_column(tmp_path):
    (row,) = load_rows(tmp_path, ["r01c01f01p01-ch1sk1fk1fl1"], "well,time_point\nA1,24\n")
    assert row["time_point"] == "24"
