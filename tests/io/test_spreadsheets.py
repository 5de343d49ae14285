"""Decoding and parsing of delimited text tables."""

import pytest

from nuclens import UsageError
from nuclens.io.spreadsheets import read_spreadsheet

# General-purpose encoding detection decodes many of these strings incorrectly in a short table.
WINDOWS_1252_VALUES = ["µ", "µm²", "é", "Müller", "Ærø", "25 °C", "€5", "±", "×40", "“x”", "Šimon", "DAPI"]
UNICODE_VALUES = ["\N{GREEK SMALL LETTER GAMMA}H2AX", "β-catenin", "Łódź", "核"]
UNICODE_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16"]


def parse_sheet_bytes(tmp_path, content, **options):
    path = tmp_path / "sheet.csv"
    path.write_bytes(content)
    return read_spreadsheet(path, ["image"], **options)


@pytest.mark.parametrize(
    ("cell_text", "encoding"),
    [
        *((cell_text, "cp1252") for cell_text in WINDOWS_1252_VALUES),
        *(
            (cell_text, encoding)
            for cell_text in WINDOWS_1252_VALUES + UNICODE_VALUES
            for encoding in UNICODE_ENCODINGS
        ),
    ],
)
def test_short_table_is_decoded_in_excel_encodings(tmp_path, cell_text, encoding):
    for delimiter in ",;\t":
        content = f"image{delimiter}group\r\na{delimiter}{cell_text}\r\n".encode(encoding)
        assert parse_sheet_bytes(tmp_path, content) == (["image", "group"], {2: ["a", cell_text]})
    assert parse_sheet_bytes(tmp_path, cell_text.encode(encoding), allow_bare_list=True) == (
        ["image"],
        {2: [cell_text]},
    )


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_encoding_is_detected_from_entire_file(tmp_path, encoding):
    text = "image,group\n" + f"a,{'b' * 1000}\n" * 300 + "c,µm\n"
    _, rows = parse_sheet_bytes(tmp_path, text.encode(encoding))
    assert rows[302] == ["c", "µm"]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf16_without_byte_order_mark_is_decoded(tmp_path, encoding):
    content = "image\tgroup\r\na\tµm\r\n".encode(encoding)
    assert parse_sheet_bytes(tmp_path, content) == (["image", "group"], {2: ["a", "µm"]})


def test_invisible_characters_in_key_heading_are_ignored(tmp_path):
    content = "\ufeff\ufeffimage\u200b,group\na,b\n".encode()
    assert parse_sheet_bytes(tmp_path, content) == (["image", "group"], {2: ["a", "b"]})


def test_binary_file_is_rejected(tmp_path):
    with pytest.raises(UsageError, match="cannot be read as text"):
        parse_sheet_bytes(tmp_path, bytes(range(256)))
