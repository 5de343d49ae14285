import json

import openpyxl
import pandas as pd
import pytest
from helpers import draw_discs, save_tiff

import nuclens
from nuclens import UsageError

VALID_SHEET = "image,sample,patient,group,site\na,S1,007,normal,Zürich\nsub/b,S2,NA,tumour,\n"
EXPECTED_ROWS = [["a", "S1", "007", "normal", "Zürich"]] * 2 + [["sub/b", "S2", "NA", "tumour", ""]] * 2


@pytest.fixture
def segment_with_sheet(tmp_path):
    for name in ("a", "sub/b"):
        save_tiff(tmp_path / "in" / f"{name}.tif", draw_discs((80, 160), [(40, 40), (40, 120)], 16)[0])

    def segment_and_read_nuclei(sheet_content, name="sheet.csv", **options):
        if sheet_content is not None:
            (tmp_path / name).write_bytes(
                sheet_content.encode() if isinstance(sheet_content, str) else sheet_content
            )
        nuclens.segment(tmp_path / "in", tmp_path / "run", samples=tmp_path / name, **options)
        return pd.read_csv(tmp_path / "run" / "nuclei.csv", dtype=str, keep_default_na=False)

    return segment_and_read_nuclei


@pytest.mark.parametrize(
    "sheet_content",
    [
        VALID_SHEET,
        VALID_SHEET.replace(",", ";").encode("utf-8-sig"),
        VALID_SHEET.replace("\n", "\r\n").encode("cp1252"),
        VALID_SHEET.replace(",", "\t").encode("utf-16"),
        "My study, 2026\n\n" + VALID_SHEET.replace("\n", "\n,,,,\n\n"),
        VALID_SHEET.replace("image,sample", " Image , SAMPLE")
        .replace("\na,", "\nA.TIF,")
        .replace("sub/b", "b"),
        VALID_SHEET.replace("sub/b", r"sub\b.tif").replace("\n", ",,\n"),
    ],
)
def test_sample_sheet_accepts_common_layouts_and_encodings(segment_with_sheet, sheet_content):
    assert (
        segment_with_sheet(sheet_content)[["image", "sample", "patient", "group", "site"]].to_numpy().tolist()
        == EXPECTED_ROWS
    )


def test_sample_sheet_is_read_from_excel_workbook(segment_with_sheet, tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Notes"])
    sheet = workbook.create_sheet()
    for row in [["Title"], [], [None, "Image", "Patient"], [None, "a", "007"], [None, "b", 12]]:
        sheet.append(row)
    sheet["D3"], sheet["D4"] = "Group", "normal"
    sheet.merge_cells("D4:D5")
    workbook.save(tmp_path / "sheet.xlsx")
    nucleus_table = segment_with_sheet(None, "sheet.xlsx")
    assert nucleus_table["patient"].tolist() == ["007", "007", "12", "12"]
    assert set(nucleus_table["group"]) == {"normal"}


@pytest.mark.parametrize(
    ("sheet_content", "expected_message"),
    [
        (VALID_SHEET + "c,S3,1,normal,\n", "row 4: no image is named 'c'"),
        (VALID_SHEET + "a.tif,S3,1,normal,\n", "row 4: 'a' is listed twice"),
        ("image,region\na,A1\na,a1\n", "region 'a1' of 'a' is listed twice"),
        ("image,region\na,A1\na,A2\n", "--regions"),
        ("file,patient\na,1\n", "no column is headed 'image'"),
        ("image,patient,Patient\na,1,2\n", "2 columns have the heading 'patient'"),
        ("image,label\na,1\n", "taken by a measurement"),
        ("image,patient\na,Smith, J\n", "row 2 has a value under no heading"),
        ('image,patient\na,"1\nb,2\n', "quote"),
        ("image,group\na,AA\nb,Aa\n", "both 'AA' and 'Aa'"),
        ("image,patient\na,Case1a\nb,Case1A\n", "both 'Case1a' and 'Case1A'"),
        ("image,group\n", "no rows"),
        ("image,group\n,x\n", "row 2: the image cell is empty"),
        (None, "cannot be read"),
    ],
)
def test_invalid_sheet_is_rejected_before_output_is_created(
    segment_with_sheet, tmp_path, sheet_content, expected_message
):
    with pytest.raises(UsageError, match=expected_message):
        segment_with_sheet(sheet_content)
    assert not (tmp_path / "run").exists()


def test_image_without_row_logs_warning(segment_with_sheet, caplog):
    assert segment_with_sheet("image,patient\na,1\n")["patient"].tolist() == ["1", "1", "", ""]
    assert "'sub/b'" in caplog.text


def test_group_spelling_variants_are_unified(segment_with_sheet):
    assert set(segment_with_sheet("image,group\na,Tumour\nb,tumour.\u200b\n")["group"]) == {"Tumour"}


def test_formula_like_cells_are_escaped(segment_with_sheet):
    nucleus_table = segment_with_sheet("image,patient,group,@dose\na,=1+1,+,-1.5\nb,-2+3,+/+,x\n")
    assert nucleus_table[["patient", "group", "'@dose"]].to_numpy()[::2].tolist() == [
        ["'=1+1", "+", "-1.5"],
        ["'-2+3", "+/+", "x"],
    ]


def test_regions_assign_several_patients_to_one_image(segment_with_sheet, tmp_path):
    def make_region(name, left, width=80):
        ring = [[left, 0], [left + width, 0], [left + width, 80], [left, 80], [left, 0]]
        return {
            "type": "Feature",
            "geometry": {"type": "Polygon", "coordinates": [ring]},
            "properties": {"name": name},
        }

    regions_path = tmp_path / "a.geojson"
    regions_path.write_text(
        json.dumps(
            {
                "type": "FeatureCollection",
                "features": [make_region("A1", 0), make_region("A2", 80), make_region("Tumor", 20, 40)],
            }
        )
    )
    nucleus_table = segment_with_sheet(
        "image,region,patient\na,A2,P2\na,a1,P1\nb,,P3\n", regions=regions_path
    )
    assert nucleus_table[["region", "patient"]].to_numpy().tolist() == [
        ["A1", "P1"],
        ["A2", "P2"],
        ["", "P3"],
        ["", "P3"],
    ]
    with pytest.raises(UsageError, match="no region 'A3'"):
        segment_with_sheet("image,region\na,A3\n", regions=regions_path)
