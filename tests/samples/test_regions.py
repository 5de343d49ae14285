import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st

from nuclens.samples import regions as regions_module
from nuclens.samples.regions import assign_region_names, list_included_regions, measure_areas


def create_discs(rng, count):
    return list(shapely.buffer(shapely.points(rng.uniform(0, 100, (count, 2))), rng.uniform(3, 30, count)))


@given(seed=st.integers(0, 1000), is_restricted=st.booleans())
def test_indexed_lookup_equals_exhaustive_lookup(seed, is_restricted):
    rng = np.random.default_rng(seed)
    regions = {f"R{index}": disc for index, disc in enumerate(create_discs(rng, 8))}
    excluded_area = shapely.union_all(create_discs(rng, 5))
    included_area = (
        shapely.union_all(create_discs(rng, 12)).difference(excluded_area) if is_restricted else None
    )
    x_px, y_px = rng.uniform(0, 99, (2, 50))

    remaining_area = shapely.box(0, 0, 100, 100) & (
        included_area if is_restricted else shapely.box(0, 0, 100, 100)
    )
    expected_areas = {}
    for name, geometry in regions.items():
        expected_areas[name] = (remaining_area & geometry).area
        remaining_area -= geometry
    expected_areas[""] = remaining_area.area
    expected_names = [
        next((name for name, geometry in regions.items() if geometry.intersects(point)), "")
        for point in shapely.points(x_px + 0.5, y_px + 0.5)
    ]

    areas = measure_areas(regions, included_area, (100, 100))
    assert areas == pytest.approx({name: area for name, area in expected_areas.items() if area > 1e-7})
    assert list(assign_region_names(regions, x_px, y_px)) == expected_names
    if is_restricted:
        assert list_included_regions(regions, included_area) == [
            name for name, disc in regions.items() if (disc & included_area).area
        ]


def test_point_tests_do_not_grow_with_product_of_points_and_regions(monkeypatch):
    regions = {f"R{index}": shapely.box(10 * index, 0, 10 * index + 9, 9) for index in range(500)}
    tested_counts = []
    intersects_xy = shapely.intersects_xy

    def count_tests(geometries, x, y):
        tested_counts.append(len(x))
        return intersects_xy(geometries, x, y)

    monkeypatch.setattr(regions_module.shapely, "intersects_xy", count_tests)
    names = assign_region_names(regions, np.arange(4, 5000, 10.0), np.full(500, 4.0))
    assert (list(names), sum(tested_counts)) == (list(regions), 500)
