import numpy as np
import pandas as pd
import pytest
import tifffile
from helpers import draw_discs, save_ome_tiff, save_tiff
from PIL import Image

import nuclens

IMAGE, LABELS = draw_discs((60, 90), [(15, 15), (15, 50), (42, 30), (45, 70)], 18)
FOREGROUND = LABELS > 0


def test_measure_writes_run_and_reports_invalid_masks(cli, tmp_path):
    for image_id in ("a", "sub/b", "c", "d"):
        save_ome_tiff(
            tmp_path / "in" / f"{image_id}.ome.tif", np.stack([IMAGE, IMAGE // 2]), names=["DAPI", "CD3"]
        )
    save_tiff(tmp_path / "masks" / "a_cp_masks.tif", LABELS * 100_000)
    np.save(tmp_path / "masks" / "a_seg.npy", {})
    save_tiff(tmp_path / "masks" / "sub" / "b.tif", FOREGROUND)
    save_tiff(tmp_path / "masks" / "c.tif", LABELS[:50])
    arguments = ["measure", tmp_path / "in", "--masks", tmp_path / "masks", "-o", tmp_path / "run"]
    exit_status, _, error_lines = cli(*arguments)
    assert (exit_status, len(error_lines)) == (1, 2)
    assert "no mask of that name" in error_lines[0]
    assert "the size is 90 x 50 px; expected 90 x 60 px (its image" in error_lines[1]
    nucleus_table = pd.read_csv(tmp_path / "run" / "nuclei.csv")
    assert nucleus_table["label"].tolist() == [100_000, 200_000, 300_000, 400_000, 1, 2, 3, 4]
    assert nucleus_table["mean_CD3"][0] == pytest.approx((IMAGE // 2)[LABELS == 1].mean())
    assert np.array_equal(tifffile.imread(tmp_path / "run" / "labels" / "a.ome.tif"), LABELS * 100_000)
    assert "connected pieces" in (tmp_path / "run" / "report.html").read_text("utf-8")
    save_tiff(tmp_path / "masks" / "sub" / "b.tif", LABELS == 1)
    cli(*arguments)
    assert len(pd.read_csv(tmp_path / "run" / "nuclei.csv")) == 5


def test_mask_matching_two_images_is_rejected(tmp_path):
    for directory in "ab":
        save_tiff(tmp_path / "in" / directory / "x.tif", IMAGE)
    run = nuclens.measure(
        tmp_path / "in", save_tiff(tmp_path / "masks" / "x.tif", LABELS).parent, tmp_path / "run"
    )
    assert "matches both a/x and b/x" in run.failures["a/x"]


def test_mean_intensities_match_inform_output(data):
    stem = str(data / "files" / "inform" / "FIHC4__0929309_HP_IM3_2")
    segmentation = nuclens.measure(f"{stem}_component_data.tif", f"{stem}_binary_seg_maps.tif")
    measured_nuclei = segmentation.nuclei.set_index("label")
    inform_table = pd.read_table(f"{stem}_cell_seg_data.txt").set_index("Cell ID")
    np.testing.assert_allclose(
        measured_nuclei["mean_DAPI"],
        inform_table.filter(like="Nucleus DAPI Mean").iloc[:, 0][measured_nuclei.index],
        atol=1e-3,
    )


def test_measure_accepts_arrays():
    assert nuclens.measure(IMAGE, LABELS * 7).nuclei["label"].tolist() == [7, 14, 21, 28]


def test_measure_rejects_output_directory_as_mask_source(tmp_path):
    run = nuclens.segment(save_tiff(tmp_path / "a.tif", IMAGE), tmp_path / "run")
    with pytest.raises(nuclens.UsageError, match="new directory"):
        nuclens.measure(tmp_path / "a.tif", run.folder.path, run.folder.path)


@pytest.mark.parametrize(
    "mask_name", ["a.ome_cp_masks.png", "a.ome.tif-labels.png", "Mask of a.png", "A_GT.png"]
)
def test_mask_names_with_tool_affixes_are_matched(tmp_path, mask_name):
    Image.fromarray(FOREGROUND).save(tmp_path / mask_name)
    assert len(nuclens.measure(save_tiff(tmp_path / "a.ome.tif", IMAGE), tmp_path).nuclei) == 4
