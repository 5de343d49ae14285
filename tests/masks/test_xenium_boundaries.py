import numpy as np
import pandas as pd
import pytest
from helpers import draw_discs, save_ome_tiff

import nuclens
from nuclens.masks.discovery import list_masks
from nuclens.masks.xenium_boundaries import read_boundaries

IMAGE, _ = draw_discs((64, 96), [(20, 20), (20, 60), (45, 40)], 16)
CORNERS_UM = [(6, 6), (26, 6), (16, 18)]
EXPECTED_LABELS = np.zeros(IMAGE.shape, np.uint32)
for label, (x_um, y_um) in enumerate(CORNERS_UM, 1):
    EXPECTED_LABELS[2 * y_um : 2 * y_um + 12, 2 * x_um : 2 * x_um + 16] = label


def create_table(cell_ids, **columns):
    """Return closed rectangles of 8 x 6 µm, each with one value of `cell_ids` and of `columns`."""
    vertices = [
        (x + dx, y + dy) for x, y in CORNERS_UM for dx, dy in [(0, 0), (8, 0), (8, 6), (0, 6), (0, 0)]
    ]
    table = pd.DataFrame(vertices, columns=["vertex_x", "vertex_y"], dtype=np.float32)
    return table.assign(
        **{name: np.repeat(values, 5) for name, values in {"cell_id": cell_ids, **columns}.items()}
    )


@pytest.fixture
def image_path(tmp_path):
    return save_ome_tiff(tmp_path / "morphology_focus.ome.tif", IMAGE, "YX", PhysicalSizeX=0.5)


@pytest.mark.parametrize(
    "table",
    [
        create_table(["zz-1", "aa-1", "mm-1"]),
        create_table([b"zz-1", b"aa-1", b"mm-1"]),
        create_table([7, 8, 9]),
        create_table(["zz-1", "aa-1", "mm-1"]).astype({"cell_id": "category"}),
        create_table(["zz-1", "zz-1", "mm-1"], label_id=[1, 2, 3]),
    ],
    ids=["text", "bytes", "integer", "dictionary", "multinucleate"],
)
def test_boundaries_are_imported_in_pixels(tmp_path, image_path, table):
    table.to_parquet(tmp_path / "nucleus_boundaries.parquet", row_group_size=4)
    result = nuclens.measure(image_path, tmp_path / "nucleus_boundaries.parquet")
    np.testing.assert_array_equal(result.labels, EXPECTED_LABELS)


def test_window_equals_part_of_full_plane(tmp_path):
    create_table([1, 2, 3]).to_parquet(tmp_path / "a.parquet")
    plane = read_boundaries(tmp_path / "a.parquet", IMAGE.shape, 0.5)
    np.testing.assert_array_equal(plane[15:40, 20:60], EXPECTED_LABELS[15:40, 20:60])


@pytest.mark.parametrize(
    ("table", "pixel_size_um", "expected_message"),
    [
        (create_table([1, 2, 3]), None, "pixel size is unknown"),
        (create_table([1, 2, 3]), 0.05, "outside the image"),
        (create_table([1, 2, 3]).drop(columns="vertex_y"), 0.5, "lacks one of the columns"),
        (create_table([1, 2, None]), 0.5, "a cell of the table is empty"),
    ],
)
def test_invalid_table_is_rejected(tmp_path, table, pixel_size_um, expected_message):
    table.to_parquet(tmp_path / "a.parquet")
    with pytest.raises(nuclens.InputError, match=expected_message):
        nuclens.measure(IMAGE, tmp_path / "a.parquet", pixel_size_um=pixel_size_um)


def test_other_parquet_files_are_not_masks(tmp_path):
    create_table([1, 2, 3]).to_parquet(tmp_path / "a.parquet")
    pd.DataFrame({"area": [1]}).to_parquet(tmp_path / "b.parquet")
    assert [name for name, _ in list_masks(tmp_path)] == ["a"]
