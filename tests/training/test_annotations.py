import json

import numpy as np
import pytest
from helpers import draw_discs, save_tiff

from nuclens import simulate_tissue
from nuclens.api.inputs import list_image_sources
from nuclens.benchmarking.image_collection import ImageCollection
from nuclens.images.image import ReadOptions
from nuclens.masks.annotated_regions import list_annotated_regions
from nuclens.segmentation.network.segmenter import NetworkSegmenter
from nuclens.training.annotations import read_annotated_crops
from nuclens.training.holdout_evaluation import split_holdout

CENTERS = [(20 + 32 * row, 20 + 32 * column) for row in range(6) for column in range(8)]
IMAGE, LABELS = draw_discs((200, 264), CENTERS, 17)


def read_crops(directory, is_complete=False):
    images = ImageCollection(list_image_sources(directory / "images", ReadOptions()))
    regions, _ = list_annotated_regions(directory / "labels", [])
    return list(read_annotated_crops(regions, images, NetworkSegmenter(), None, is_complete))


def build_square_feature(x, y, side_px):
    ring = [[x, y], [x + side_px, y], [x + side_px, y + side_px], [x, y + side_px], [x, y]]
    return {"type": "Feature", "geometry": {"type": "Polygon", "coordinates": [ring]}, "properties": {}}


def test_omitted_nucleus_is_background_only_if_mask_is_complete(tmp_path):
    save_tiff(tmp_path / "images" / "a.tif", IMAGE)
    save_tiff(tmp_path / "labels" / "a.tif", (LABELS * (LABELS != 20)).astype(np.uint16))
    assert not read_crops(tmp_path)[0].annotated_mask[LABELS == 20].any()
    assert read_crops(tmp_path, is_complete=True)[0].annotated_mask.all()


@pytest.mark.parametrize("omitted_fraction", [0.1, 0.3, 0.6])
def test_omitted_nuclei_in_dense_tissue_are_mostly_unannotated(tmp_path, omitted_fraction):
    tissue = simulate_tissue((256, 256), seed=1)
    is_omitted = (np.random.default_rng(0).random(tissue.labels.max() + 1) < omitted_fraction)[tissue.labels]
    save_tiff(tmp_path / "images" / "a.tif", tissue.image)
    save_tiff(tmp_path / "labels" / "a.tif", (tissue.labels * ~is_omitted).astype(np.uint16))
    assert read_crops(tmp_path)[0].annotated_mask[is_omitted & (tissue.labels > 0)].mean() < 0.25


def test_crop_file_and_its_original_image_do_not_overlap_after_holdout_split(tmp_path):
    for name, window in {"s": np.s_[:, :], "s_x4_y36_w64_h160": np.s_[36:196, 4:68]}.items():
        save_tiff(tmp_path / "images" / f"{name}.tif", IMAGE[window])
        save_tiff(tmp_path / "labels" / f"{name}.tif", LABELS[window].astype(np.uint16))
    (training_crop,), (holdout_crop,) = split_holdout(read_crops(tmp_path))
    assert (training_crop.nucleus_count, holdout_crop.nucleus_count) == (38, 10)
    assert not training_crop.annotated_mask[36:196, 4:68].any()


def test_regions_are_located_by_file_name_and_by_enclosing_polygon(tmp_path):
    save_tiff(tmp_path / "images" / "a.tif", IMAGE)
    save_tiff(tmp_path / "labels" / "a_x36_y68.tif", LABELS[68:164, 36:132].astype(np.uint16))
    features = [
        build_square_feature(4, 4, 96),
        *(build_square_feature(x - 8, y - 8, 16) for y in (20, 52) for x in (20, 52)),
    ]
    (tmp_path / "labels" / "a.geojson").write_text(
        json.dumps({"type": "FeatureCollection", "features": features})
    )
    vector_crop, raster_crop = sorted(read_crops(tmp_path), key=lambda crop: crop.name)
    assert (vector_crop.annotated_mask.sum(), vector_crop.labels.max()) == (96 * 96, 4)
    assert np.array_equal(raster_crop.pixels[raster_crop.window], IMAGE[68:164, 36:132])
    assert raster_crop.labels.max() == 9
