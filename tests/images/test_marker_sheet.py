import numpy as np
import pytest
from helpers import draw_discs, save_ome_tiff, save_tiff

import nuclens
from nuclens import UsageError
from nuclens.images.marker_sheet import read_marker_sheet

CHANNEL_NAMES = ("CD3", "DAPI", "α-SMA")  # noqa: RUF001
CD3, DAPI, SMA = CHANNEL_NAMES
STACK = np.stack([draw_discs((64, 64), [(30, 30)], 18)[0] // divisor for divisor in (2, 1, 4)])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "sheet_text",
    [
        f"{CD3}\n{DAPI}\n{SMA}",
        f"marker\r\n{CD3} \r\n{DAPI}\r\n{SMA}\r\n\r\n",
        f"channel_number,cycle_number,marker_name\n1,1,{CD3}\n2,1,{DAPI}\n3,1,{SMA}\n",
        f"Channel #,Marker\n1,{CD3}\n3,{SMA}\n2,{DAPI}",
        f"No.,Channel No.,Marker\n1,Ch3,{SMA}\n2,Ch1,{CD3}\n3,Ch2,{DAPI}",
        f"channel_id,marker\n2.0,{DAPI}\n1.0,{CD3}\n3.0,{SMA}",
        f"channel,marker\n2.00E+00,{DAPI}\n1e0,{CD3}\n3.00E+00,{SMA}",
        f"channel,marker\n647,{CD3}\n405,{DAPI}\n488,{SMA}",
        f"cycle,channel,marker\n2,1,{SMA}\n1,1,{CD3}\n1,2,{DAPI}",
        f"Panel 7;\n\nChannel;Marker Name\n2;{SMA}\n0;{CD3}\n1;{DAPI}\n;\n",
        f'channel\tname\n1\t"{CD3}"\n2\t"{DAPI}"\n3\t"{SMA}"\n',
    ],
)
def test_read_marker_sheet_accepts_common_layouts_and_encodings(tmp_path, sheet_text, encoding):
    (tmp_path / "a.csv").write_bytes(sheet_text.encode(encoding))
    assert read_marker_sheet(tmp_path / "a.csv")[0] == CHANNEL_NAMES


def test_names_are_normalized_to_nfc(tmp_path):
    (tmp_path / "a.csv").write_text("DAPI\nke\u0301ratine\n", encoding="utf-8")
    assert read_marker_sheet(tmp_path / "a.csv")[0] == ("DAPI", "k\xe9ratine")


def test_nonconsecutive_channel_numbers_are_rejected(tmp_path):
    (tmp_path / "a.csv").write_text("channel,marker\n1,CD3\n3,DAPI\n")
    with pytest.raises(UsageError, match="number the channels consecutively"):
        read_marker_sheet(tmp_path / "a.csv")


@pytest.mark.parametrize("sheet_text", ["channel_number\n1\n2\n3\n", "channel,marker\n1,\n2,\n"])
def test_sheet_without_names_is_rejected(tmp_path, sheet_text):
    (tmp_path / "a.csv").write_text(sheet_text)
    with pytest.raises(UsageError, match="one column of names"):
        read_marker_sheet(tmp_path / "a.csv")


def test_sheet_determines_column_names_and_nuclear_channel(cli, tmp_path):
    sheet_path = tmp_path / "markers.csv"
    sheet_path.write_text("marker\nCD3\nDAPI\nCD8\n")
    save_ome_tiff(tmp_path / "in" / "valid.ome.tif", STACK)
    save_ome_tiff(tmp_path / "in" / "short.ome.tif", STACK[:2])
    save_ome_tiff(tmp_path / "in" / "reordered.ome.tif", STACK, names=["DAPI", "CD3", "CD8"])
    exit_status, _, error_lines = cli(
        "segment", tmp_path / "in", "-o", tmp_path / "run", "--marker-sheet", sheet_path
    )
    assert exit_status == 1
    assert any("short" in line and "marker sheet" in line for line in error_lines)
    assert any("reordered" in line and "Check the order" in line for line in error_lines)
    assert "marker sheet" in (tmp_path / "run" / "run.json").read_text(encoding="utf-8")
    unlabeled_path = save_tiff(tmp_path / "plain.tif", STACK, photometric="minisblack")
    nuclei = nuclens.segment(unlabeled_path, channel_names=sheet_path).nuclei
    assert nuclei["mean_DAPI"][0] == pytest.approx(4 * nuclei["mean_CD8"][0], rel=0.01)


def test_row_order_under_unknown_heading_is_rejected(tmp_path):
    (tmp_path / "a.csv").write_text("Kanal,marker\n2,CD3\n1,DAPI\n")
    with pytest.raises(UsageError, match="different order"):
        read_marker_sheet(tmp_path / "a.csv")


@pytest.mark.parametrize(
    "sheet_text", ["channel,marker\nDAPI,DAPI\nCy5,CD3\nFITC,Ki67", "CD3\nHoechst\nKi67"]
)
def test_sheet_that_contradicts_stored_names_is_rejected(tmp_path, sheet_text):
    (tmp_path / "a.csv").write_text(sheet_text)
    path = save_ome_tiff(tmp_path / "a.ome.tif", STACK, names=["DAPI", "FITC", "Cy5"])
    with pytest.raises(nuclens.InputError, match="Check the order"):
        nuclens.segment(path, channel_names=tmp_path / "a.csv")


@pytest.mark.parametrize("heading", ["channel_number", "Channel", "Wave"])
@pytest.mark.parametrize(
    "template", ["Ch_{}", "w{}", "W {}", "#{}", "{}.00E+00", "CH-0{}", "{}.", "Channel_{}"]
)
def test_labeled_channel_numbers_give_order(tmp_path, heading, template):
    rows = [f"{template.format(number)},{name}" for number, name in [(1, "DAPI"), (3, "Ki67"), (2, "CD3")]]
    (tmp_path / "a.csv").write_text("\n".join([f"{heading},marker", *rows]))
    assert read_marker_sheet(tmp_path / "a.csv")[0] == ("DAPI", "CD3", "Ki67")


@pytest.mark.parametrize(
    "cells", [("Kanal 2", "Kanal 1"), ("2 (green)", "1 (blue)"), ("2nd", "1st"), ("2", "one")]
)
def test_unparsed_channel_numbers_are_not_replaced_by_row_order(tmp_path, cells):
    (tmp_path / "a.csv").write_text(f"channel,marker\n{cells[0]},CD3\n{cells[1]},DAPI\n")
    with pytest.raises(UsageError, match="the column 'channel'"):
        read_marker_sheet(tmp_path / "a.csv")
