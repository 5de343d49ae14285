import json
import zipfile

import numpy as np
import pytest
import shapely
import tifffile
from helpers import compute_f1, draw_discs, save_tiff
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from roifile import ImagejRoi, roiwrite
from skimage.segmentation import find_boundaries

from nuclens import InputError
from nuclens.masks import MaskEncoding, read_mask
from nuclens.masks.rasterization import rasterize_area

IMAGE, LABELS = draw_discs((60, 90), [(15, 15), (15, 50), (42, 30), (45, 70)], 18)


def make_square(x, y, size_px):
    return [[x, y], [x + size_px, y], [x + size_px, y + size_px], [x, y + size_px], [x, y]]


def make_feature(geometry_type, coordinates, object_type="annotation", **extra_members):
    geometry = {"type": geometry_type, "coordinates": coordinates}
    return {
        "type": "Feature",
        "geometry": geometry,
        "properties": {"objectType": object_type},
        **extra_members,
    }


def make_indexed_image(indices, colors):
    image = Image.fromarray(indices.astype(np.uint8))
    image.putpalette(np.ravel(colors).tolist())
    return image


COLORS = np.array([(255, 255, 255), (255, 0, 0), (0, 90, 0), (255, 0, 0), (0, 90, 0)], np.uint8)
FOREGROUND = LABELS > 0
MASK_WRITERS = {
    "labels.tif": lambda path: save_tiff(path, LABELS * 250_000_000),
    "float.tif": lambda path: save_tiff(path, LABELS.astype(np.float32)),
    "palette.tif": lambda path: save_tiff(
        path, LABELS.astype(np.uint8), colormap=np.zeros((3, 256), np.uint16)
    ),
    "binary.tif": lambda path: save_tiff(path, FOREGROUND * np.uint8(255)),
    "inverted_lut.tif": lambda path: save_tiff(path, FOREGROUND * np.uint8(255), photometric="miniswhite"),
    "bits.tif": lambda path: save_tiff(path, FOREGROUND),
    "black_on_white.png": lambda path: Image.fromarray(~FOREGROUND).save(path),
    "uint16.png": lambda path: Image.fromarray((LABELS * 300).astype(np.uint16)).save(path),
    "gray_rgb.png": lambda path: Image.fromarray(LABELS.astype(np.uint8)).convert("RGBA").save(path),
    "colors.png": lambda path: Image.fromarray(COLORS[LABELS]).save(path),
    "palette.png": lambda path: make_indexed_image(LABELS, COLORS).save(path),
    "few_colors.png": lambda path: make_indexed_image(
        np.array([2, 0, 1, 0, 1])[LABELS], COLORS[[1, 2, 0]]
    ).save(path),
    "reused_palette.png": lambda path: make_indexed_image(np.array([0, 1, 2, 1, 2])[LABELS], COLORS[:3]).save(
        path
    ),
    "alpha.png": lambda path: Image.fromarray(
        np.dstack([FOREGROUND * np.uint8(value) for value in (59, 2, 2, 63)])
    ).save(path),
    "classes.tif": lambda path: save_tiff(path, (1 + FOREGROUND).astype(np.uint8)),
    "on_255.tif": lambda path: save_tiff(path, np.where(FOREGROUND, LABELS, 255)),
    "on_blue.png": lambda path: Image.fromarray(
        np.vstack([(0, 0, 255), COLORS[:4]]).astype(np.uint8)[LABELS]
    ).save(path),
    "planar.tif": lambda path: save_tiff(
        path, np.moveaxis(COLORS[LABELS], 2, 0), photometric="rgb", planarconfig="separate"
    ),
    "mesmer.npy": lambda path: np.save(path, LABELS[None, ..., None]),
    "array.npy": lambda path: np.save(path, LABELS),
}


@pytest.mark.parametrize("file_name", MASK_WRITERS)
def test_read_mask_decodes_every_raster_encoding(tmp_path, file_name):
    MASK_WRITERS[file_name](tmp_path / file_name)
    assert compute_f1(LABELS, read_mask(tmp_path / file_name).value, 1) == 1


def test_binary_mask_reports_its_encoding(tmp_path):
    mask = read_mask(MASK_WRITERS["binary.tif"](tmp_path / "a.tif"))
    assert mask.encoding is MaskEncoding.BINARY
    assert "connected pieces" in mask.source


def test_read_mask_does_not_invert_when_foreground_spans_image(tmp_path):
    labels = draw_discs((40, 40), [(20, 20)], 48)[1]
    assert compute_f1(labels, read_mask(save_tiff(tmp_path / "a.tif", labels * 255)).value, 1) == 1


@pytest.mark.parametrize(
    ("file_name", "write_file", "expected_message"),
    [
        ("a.tif", lambda path: save_tiff(path, IMAGE), "intensity image"),
        ("a.tif", lambda path: save_tiff(path, LABELS / 7), "must be integers"),
        ("a.tif", lambda path: save_tiff(path, -LABELS), "must be integers"),
        ("a.tif", lambda path: save_tiff(path, np.stack([LABELS] * 2)), "several masks"),
        ("a.jpg", lambda path: Image.fromarray(FOREGROUND).convert("L").save(path), "TIFF or PNG"),
        ("a_seg.npy", lambda path: np.save(path, {"masks": LABELS}), "never opened.*PNG or TIFF"),
        ("a.geojson", lambda path: path.write_text('{"features": [{"geometry": 3}]}'), "damaged"),
        (
            "a.geojson",
            lambda path: path.write_text(json.dumps(make_feature("Polygon", [make_square(900, 9, 9)]))),
            "outside",
        ),
        ("a.tif", lambda path: save_tiff(path, find_boundaries(LABELS)), "contains outlines"),
        (
            "a.tif",
            lambda path: save_tiff(path, np.where(find_boundaries(LABELS), 2, FOREGROUND)),
            "contains outlines",
        ),
        ("a.geojson", lambda path: path.write_text(json.dumps(make_feature("Point", [9, 9]))), "only points"),
        (
            "a.zip",
            lambda path: roiwrite(path, [ImagejRoi.frompoints(make_square(2, 2, 8), z=z) for z in (1, 2)]),
            "slices",
        ),
        ("a.zip", lambda path: zipfile.ZipFile(path, "w").close(), "no .roi file"),
    ],
)
def test_read_mask_rejects_invalid_masks(tmp_path, file_name, write_file, expected_message):
    write_file(tmp_path / file_name)
    with pytest.raises(InputError, match=expected_message):
        read_mask(tmp_path / file_name, LABELS.shape)


@given(st.integers(0, 999))
def test_rasterize_area_includes_pixels_with_center_inside(seed):
    rng = np.random.default_rng(seed)
    angles = np.linspace(0, 2 * np.pi, 9, endpoint=False)
    ring = 10 + rng.uniform(1, 14, (9, 1)) * np.stack([np.cos(angles), np.sin(angles)], 1)
    rows, columns = np.indices((20, 22)) + 0.5
    area_mask = rasterize_area([[ring]], (20, 22))
    assert np.array_equal(area_mask, shapely.contains_xy(shapely.Polygon(ring), columns, rows))


def test_geojson_yields_only_nuclei(tmp_path):
    def read_areas(features):
        (tmp_path / "a.geojson").write_text(json.dumps({"type": "FeatureCollection", "features": features}))
        _, pixel_counts = np.unique(read_mask(tmp_path / "a.geojson", (60, 60)).value, return_counts=True)
        return pixel_counts[1:].tolist()

    features = [
        make_feature("Point", [3, 3]),
        make_feature("Polygon", [make_square(0, 0, 60)]),
        make_feature("Polygon", [make_square(50, 50, 2)]),
        make_feature("Polygon", [make_square(2, 2, 10), make_square(4, 4, 2)]),
        make_feature("MultiPolygon", [[make_square(20, 2, 3)], [make_square(25, 2, 4)]]),
    ]
    assert read_areas(features) == [4, 96, 25]
    nucleus_geometry = {"type": "Polygon", "coordinates": [make_square(32, 32, 5)]}
    assert read_areas(
        [
            *features,
            make_feature("Polygon", [make_square(30, 30, 10)], "cell", nucleusGeometry=nucleus_geometry),
        ]
    ) == [25]


def test_roi_set_preserves_overlapping_nuclei(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for roi_name, ring in [("small", make_square(8, 8, 4)), ("large", make_square(2, 2, 8))]:
            archive.writestr(f"{roi_name}.roi", ImagejRoi.frompoints(ring).tobytes())
        archive.writestr("__MACOSX/._small.roi", "AppleDouble")
    assert np.bincount(read_mask(tmp_path / "a.zip", (20, 20)).value.ravel())[1:].tolist() == [16, 60]


def test_rasterized_rois_match_fiji_labels(data):
    directory = data / "files" / "imagej_roi" / "gat"
    labels = read_mask(next(directory.glob("*.tif"))).value
    assert compute_f1(labels, read_mask(next(directory.glob("*.zip")), labels.shape).value, 1) == 1


def test_dense_binary_masks_are_invariant_to_inversion(data, tmp_path):
    for path in (data / "paper-truth").glob("*.tiff"):
        inverted_path = save_tiff(tmp_path / "a.tif", 255 - tifffile.imread(path))
        assert compute_f1(read_mask(path).value, read_mask(inverted_path).value, 1) == 1, path.name


@pytest.mark.parametrize(
    ("file_name", "encoding", "background_value"),
    [
        ("labels.tif", MaskEncoding.LABELS, 0),
        ("on_255.tif", MaskEncoding.LABELS, 255),
        ("classes.tif", MaskEncoding.BINARY, 1),
        ("black_on_white.png", MaskEncoding.INVERTED_BINARY, 0),
        ("reused_palette.png", MaskEncoding.REPEATED_VALUES, 0),
        ("colors.png", MaskEncoding.COLOR_CODED, 0),
    ],
)
def test_read_mask_reports_encoding_and_background(tmp_path, file_name, encoding, background_value):
    MASK_WRITERS[file_name](tmp_path / file_name)
    mask = read_mask(tmp_path / file_name)
    assert mask.encoding is encoding
    assert mask.background_value == background_value
