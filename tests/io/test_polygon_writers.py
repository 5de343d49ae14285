"""Round trips of polygons through the GeoJSON and ImageJ writers."""

import numpy as np
import pandas as pd
import roifile
import shapely
from hypothesis import example, given
from hypothesis import strategies as st

from nuclens.core.windows import get_full_window
from nuclens.io.writers import imagej
from nuclens.io.writers.qupath import NucleusPolygons, write_geojson
from nuclens.masks import read_mask
from nuclens.measurement.bounding_boxes import find_bounding_boxes
from nuclens.measurement.object_groups import read_object_group
from nuclens.measurement.polygons import trace_polygons


def trace_label_polygons(labels):
    boxes = find_bounding_boxes(labels, [get_full_window(labels.shape)], 1)
    return boxes[:, 0], trace_polygons(read_object_group(labels, boxes, 0))


def test_write_roi_sets_preserves_coordinates_above_16_bits(tmp_path):
    polygon = shapely.box(70_000, 40_000, 70_005, 40_003)
    (path,) = imagej.write_roi_sets(
        tmp_path, "a", [NucleusPolygons(pd.DataFrame({"label": [1]}), [polygon], None)]
    )
    assert shapely.Polygon(roifile.roiread(path)[0].coordinates(multi=True)[0]).equals(polygon)


@given(st.integers(0, 9999))
@example(1878)  # With this seed, one object's holes and disconnected pixels have equal areas.
def test_labels_round_trip_through_geojson_and_roi_sets(tmp_path_factory, seed):
    rng = np.random.default_rng(seed)
    directory = tmp_path_factory.mktemp("polygons")
    labels = np.zeros((9, 40), np.uint32)
    # The labels occupy disjoint column ranges, so no label is classified as an enclosing region.
    for label in range(1, 5):
        labels[:, 10 * label - 10 : 10 * label] = label * (rng.random((9, 10)) < rng.uniform(0.3, 1))
    label_ids, geometries = trace_label_polygons(labels)
    assert shapely.is_valid(geometries).all()
    polygons = NucleusPolygons(pd.DataFrame({"image": "a", "label": label_ids}), geometries, None)
    write_geojson(directory / "a.geojson", [polygons])
    for path in [directory / "a.geojson", *imagej.write_roi_sets(directory, "a", [polygons])]:
        assert np.array_equal(read_mask(path, labels.shape).value, labels)
