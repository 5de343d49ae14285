from pathlib import Path

import pytest

from nuclens import UsageError
from nuclens.images.discovery import ImageSource
from nuclens.images.image import ReadOptions
from nuclens.images.name_matching import CropLocation, ImageIndex, ImageReferenceResolver, NameIndex


def make_source(image_id, *files, **source_attributes):
    return ImageSource(image_id, tuple(map(Path, files)), ReadOptions(), **source_attributes)


def make_index(*indexed_names):
    return NameIndex((name, name) for name in indexed_names)


@pytest.mark.parametrize(
    ("query", "expected_match"),
    [("A_mask", ["a_mask"]), ("a_gt", ["a", "a_mask"]), ("x", ["b/x"]), ("c/x", [])],
)
def test_find_items_prefers_exact_name_then_stripped_name_then_path_suffix(query, expected_match):
    assert make_index("a", "a_mask", "b/x").find_items(query) == expected_match


@pytest.mark.parametrize(
    "indexed_names", [("a_s0_t1", "a_s0", "a_DAPI"), ("a_s0", "a_DAPI"), ("a_DAPI", "a_s0_t0")]
)
def test_find_items_for_image_prefers_id_then_scene_id_then_file_name(indexed_names):
    source = make_source("a_s0_t1", "a_DAPI.tif", id_suffix="_s0_t1", time_suffix="_t1")
    assert make_index(*indexed_names).find_items_for_image(source) == [indexed_names[0]]


@pytest.mark.parametrize(
    ("region_name", "expected_match"),
    [
        ("a_x60_y40", (["a_x20_y0_w100_h100"], (40, 40))),
        ("a_x500_y40", (["a"], (40, 500))),
        ("a", (["a"], None)),
        ("b", ([], None)),
    ],
)
def test_find_region_prefers_crop_with_widest_margin(region_name, expected_match):
    name_index = make_index("a", "a_x0_y0_w100_h100", "a_x20_y0_w100_h100")
    assert (
        name_index.find_region(region_name, CropLocation.from_name(region_name), (20, 20)) == expected_match
    )


@pytest.mark.parametrize(("region_name", "expected_match"), [("a", ["first"]), ("b_DAPI", ["second"])])
def test_image_index_prefers_id_to_file_name(region_name, expected_match):
    image_index = ImageIndex(
        [("a", [Path("c.tif")], "first"), ("b", [Path("a.tif"), Path("b_DAPI.tif")], "second")]
    )
    assert image_index.find_region(region_name, CropLocation.from_name(region_name), None) == (
        expected_match,
        None,
    )


def test_file_reference_resolves_to_all_scenes():
    sources = [make_source(f"a{suffix}", "a.czi", id_suffix=suffix) for suffix in ("_s0", "_s1")]
    assert ImageReferenceResolver(sources).resolve_reference("A.czi", "sheet") == ["a_s0", "a_s1"]


def test_ambiguous_reference_is_rejected():
    resolver = ImageReferenceResolver([make_source("a/x", "a/x.tif"), make_source("b/x", "b/x.tif")])
    with pytest.raises(UsageError, match="sheet: 'x' matches both 'a/x' and 'b/x'"):
        resolver.resolve_reference("x", "sheet")
