import numpy as np
from helpers import save_tiff

import nuclens
from nuclens.evaluation import count_matches, find_overlaps


def test_parameter_search_excludes_scored_region(tmp_path):
    """Check for data leakage: the optimal threshold of each region gives F1 = 0 on the other region."""
    rows, columns = np.indices((120, 160)) % 40 - 20
    image = (1000 * (1 - np.hypot(rows, columns) / 17)).clip(0)
    for image_name, threshold in [("wide", 10), ("narrow", 560)]:
        save_tiff(tmp_path / "images" / f"{image_name}.tif", image.astype(np.float32))
        save_tiff(tmp_path / "truth" / f"{image_name}.tif", image > threshold)
    options = {
        "images": tmp_path / "images",
        "methods": ["fiji-like:threshold=otsu"],
        "tune": True,
        "diameter_px": 22,
    }
    benchmark_result = nuclens.benchmark(tmp_path / "truth", **options)
    assert benchmark_result.images.query("method != 'fiji-like'")["f1"].max() == 0

    save_tiff(tmp_path / "truth" / "wide.tif", image > 560)
    benchmark_result = nuclens.benchmark(tmp_path / "truth", **options)
    assert benchmark_result.images["f1"].tolist() == [0, 0, 1, 1]
    tuned_method = benchmark_result.metadata["methods"]["fiji-like (tuned)"]["use"]
    predicted_labels = nuclens.segment(image, method=tuned_method, diameter_px=22).labels
    true_labels = nuclens.measure(image, tmp_path / "truth" / "wide.tif").labels
    assert count_matches(find_overlaps(true_labels, predicted_labels)).f1 == 1
