import numpy as np
import pandas as pd
import pytest
import tifffile
from helpers import draw_discs, save_ome_tiff, save_tiff

import nuclens


@pytest.fixture
def slide(tmp_path):
    """Return the path and labels of an image with nuclei at y < 256 px, whose density increases with x."""
    centers = [(y, x) for x in range(12, 640, 24) for y in range(12, 256, 24 + (640 - x) // 16)]
    image, labels = draw_discs((400, 640), centers, 14)
    path = save_ome_tiff(
        tmp_path / "s.ome.tif", np.stack([image // 2, image]), names=["CD3", "DAPI"], PhysicalSizeX=0.5
    )
    return path, labels


def test_sampled_regions_span_densities_and_can_be_benchmarked(cli, slide, tmp_path):
    path, labels = slide
    assert cli("sample", path, "-o", tmp_path / "s", "--count", 3, "--size", 128)[0] == 0
    regions = pd.read_csv(tmp_path / "s" / "s.csv")
    assert regions["x_px"].tolist() == [0, 256, 512]
    assert regions["density"].is_monotonic_increasing
    for region_name, x, y in regions[["region", "x_px", "y_px"]].to_numpy():
        region_pixels = tifffile.imread(tmp_path / "s" / "regions" / f"{region_name}.ome.tif")
        assert np.array_equal(region_pixels, tifffile.imread(path)[1, y : y + 128, x : x + 128])
        save_tiff(tmp_path / "s" / "truth" / f"{region_name}.tif", labels[y : y + 128, x : x + 128])
    nuclens.segment(tmp_path / "s" / "fields", tmp_path / "run")
    for image_path in (path, tmp_path / "s" / "fields", tmp_path / "s" / "regions"):
        benchmark_result = nuclens.benchmark(
            tmp_path / "s" / "truth",
            images=image_path,
            methods="network",
            predictions={"run": tmp_path / "run"},
        )
        assert not benchmark_result.failures
        assert benchmark_result.images["f1"].min() > 0.75
    assert cli("sample", path, "-o", tmp_path / "s")[0] == 2


def test_sample_crops_fields_at_specified_coordinates(cli, slide, tmp_path):
    path, _ = slide
    assert cli("sample", path, "-o", tmp_path / "s", "--field", "300,20,200,150", "--count", 0)[0] == 0
    (field,) = nuclens.inspect(tmp_path / "s" / "fields").images
    assert field.id == "s_x300_y20_w200_h150"
    assert field.channel_names == ("CD3", "DAPI")
    assert field.pixel_size_um.value == 0.5
    assert np.array_equal(tifffile.imread(field.files[0]), tifffile.imread(path)[:, 20:170, 300:500])
    regions = nuclens.sample(path, tmp_path / "t", fields=[(300, 20, 200, 150)], size_px=100)
    assert regions["x_px"].sort_values().tolist() == [300, 400]
    assert cli("sample", path, "-o", tmp_path / "u", "--field", "600,0,100,100")[0] == 2
