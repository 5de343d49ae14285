"""Marker statistics, region filters and nucleus counts."""

import json

import numpy as np
import pandas as pd
import pytest
import tifffile
from helpers import draw_discs, measure_nuclei, save_ome_tiff, save_tiff
from hypothesis import given
from hypothesis import strategies as st
from skimage.segmentation import expand_labels as reference_expand_labels

import nuclens
from nuclens.measurement.expansion import expand_labels


@given(st.integers(0, 999), st.sampled_from([1, 1.5, 2, 4.3, 9]))
def test_expand_labels_matches_scikit_image(seed, distance_px):
    rng = np.random.default_rng(seed)
    labels = (rng.integers(1, 99, (25, 31)) * (rng.random((25, 31)) < rng.uniform(0.005, 0.2))).astype(
        np.uint32
    )
    labels[3, 3] = 7
    assert np.array_equal(
        expand_labels(labels, float(distance_px)), reference_expand_labels(labels, distance_px)
    )


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.float32])
@pytest.mark.parametrize("tile_px", [23, 1024])
def test_marker_statistics_match_numpy_across_tile_edges(tile_px, dtype):
    labels = nuclens.simulate_tissue((150, 170), scene="tumour", seed=4).labels
    intensity = (
        np.random.default_rng(0).integers(0, 7 if dtype == np.uint8 else 60_000, labels.shape).astype(dtype)
    )
    nucleus_table = measure_nuclei(labels, {"a": intensity}, "a", tile_px=tile_px, expand_px=3.5)
    cell_labels = reference_expand_labels(labels, 3.5)
    for row in nucleus_table.to_dict("records"):
        nucleus_mask = labels == row["label"]
        cell_mask = cell_labels == row["label"]
        assert row["cell_area_px"] == cell_mask.sum()
        for prefix, pixel_values in [
            ("", intensity[nucleus_mask]),
            ("ring_", intensity[cell_mask & ~nucleus_mask]),
            ("cell_", intensity[cell_mask]),
        ]:
            pixel_values = pixel_values.astype(float)
            expected = (
                [pixel_values.mean(), np.median(pixel_values), pixel_values.sum()]
                if len(pixel_values)
                else [np.nan] * 3
            )
            assert [
                row[f"{prefix}{statistic}_a"] for statistic in ("mean", "median", "total")
            ] == pytest.approx(expected, nan_ok=True)


def test_empty_ring_yields_nan_in_row_of_its_nucleus():
    labels = np.pad(np.pad([[5]], 2, constant_values=9), 3)
    nucleus_table = measure_nuclei(labels, {"a": labels + 1.0}, "a", expand_px=2)
    assert nucleus_table["ring_mean_a"].tolist() == pytest.approx([np.nan, 1], nan_ok=True)
    assert nucleus_table["cell_mean_a"][0] == 6


def test_saturation_is_detected_at_dtype_and_camera_maximum():
    intensity, labels = draw_discs((30, 130), [(15, 15), (15, 45), (15, 75), (15, 105)], 16)
    intensity[15, 15] = 65535
    intensity[15, 44:47] = 4095
    intensity[15, 75] = 4095
    intensity[15, 114] = 65535
    nucleus_table = measure_nuclei(labels, {"a": intensity}, "a", expand_px=3)
    assert nucleus_table["saturated_a"].tolist() == [True, True, False, False]
    assert nucleus_table["ring_saturated_a"].tolist() == [False, False, False, True]


def test_nuclear_means_match_inform_table(data):
    stem = data / "files/inform/FIHC4__0929309_HP_IM3_2"
    measured_nuclei = nuclens.measure(
        f"{stem}_component_data.tif", f"{stem}_binary_seg_maps.tif"
    ).nuclei.set_index("label")
    inform_table = pd.read_csv(f"{stem}_cell_seg_data.txt", sep="\t", index_col="Cell ID")
    assert len(measured_nuclei) == len(inform_table) == 270
    for channel_name in ["Alexa 594", "Cy3", "Cy5", "DAPI", "FITC"]:
        column = f"Nucleus {channel_name} Mean (Normalized Counts, Total Weighting)"
        assert (measured_nuclei[f"mean_{channel_name}"] - inform_table[column]).abs().max(
            skipna=False
        ) < 0.001


@pytest.fixture
def measure_arguments(tmp_path):
    """Return CLI arguments to measure ten nuclei spaced 40 px along x. Even labels are CD3-positive."""
    nuclear_channel, labels = draw_discs((100, 400), [(50, 20 + 40 * index) for index in range(10)], 18)
    marker_channel = np.where((labels % 2 == 0) & (labels > 0), 900, 10).astype(np.uint16)
    save_ome_tiff(
        tmp_path / "tma.ome.tif",
        np.stack([nuclear_channel, marker_channel]),
        names=["DAPI", "CD3"],
        PhysicalSizeX=0.5,
    )
    save_tiff(tmp_path / "masks/tma.tif", labels)

    def create_box_feature(left, right, **properties):
        ring = [[left, 0], [right, 0], [right, 150], [left, 150], [left, 0]]
        return {
            "type": "Feature",
            "geometry": {"type": "Polygon", "coordinates": [ring]},
            "properties": properties,
        }

    features = [
        create_box_feature(0, 160, name="A-1", classification={"name": "Tumor"}),
        create_box_feature(160, 320, name="A-2", classification={"names": ["Stroma", "Dense"]}),
        create_box_feature(0, 40, name="fold", classification={"name": "Ignore*"}),
    ]
    (tmp_path / "tma.geojson").write_text(json.dumps(features))
    (tmp_path / "s.csv").write_text("image,region,patient\ntma,A-1,P1\ntma,A-2,P2\n")
    return (
        "measure",
        tmp_path / "tma.ome.tif",
        "--masks",
        tmp_path / "masks",
        "--regions",
        tmp_path / "tma.geojson",
        "-o",
        tmp_path / "run",
    )


def test_counts_density_and_positives_by_region(cli, measure_arguments, tmp_path):
    assert (
        cli(
            *measure_arguments,
            "--samples",
            tmp_path / "s.csv",
            "--positive",
            "cd3=500",
            "cell_mean_CD3=5",
            "--expand",
            2,
        )[0]
        == 0
    )
    count_table = (
        pd.read_csv(tmp_path / "run/counts.csv").fillna({"region": "", "patient": ""}).set_index("region")
    )
    assert count_table[["patient", "nuclei", "positive_cd3", "positive_cell_mean_CD3"]].T.to_dict("list") == {
        "(all)": ["", 9, 5, 9],
        "A-1": ["P1", 3, 2, 3],
        "A-2": ["P2", 4, 2, 4],
        "": ["", 2, 1, 2],
    }
    assert count_table["area_mm2"].tolist() == pytest.approx([0.009, 0.003, 0.004, 0.002])
    assert count_table["nuclei_per_mm2"].tolist() == pytest.approx([1000] * 4)
    ranking = nuclens.rank(tmp_path / "run", where="positive_cd3 = true")
    assert ranking.samples["sample"].tolist() == ["P1", "P2", "(all)"]
    assert sorted(ranking.selected["label"]) == [2, 4, 6, 8]


@pytest.mark.parametrize(
    ("options", "expected_labels"),
    [
        (["--include", "tumor"], [2, 3, 4]),
        (["--exclude", "A-2"], [2, 3, 4, 9, 10]),
        (["--exclude", "stroma"], [2, 3, 4, 9, 10]),
        (["--include", "fold"], []),
    ],
)
def test_include_and_exclude_filter_nuclei_by_region(
    cli, measure_arguments, tmp_path, options, expected_labels
):
    assert cli(*measure_arguments, *options)[0] == 0
    assert pd.read_csv(tmp_path / "run/nuclei.csv")["label"].tolist() == expected_labels
    (path,) = nuclens.export(tmp_path / "run", "geojson", tmp_path / "out")
    assert [
        int(feature["properties"]["name"]) for feature in json.loads(path.read_text())["features"]
    ] == expected_labels


@pytest.mark.parametrize(
    ("options", "expected_status", "expected_message"),
    [
        (["--include", "necrosis"], 2, "A-1, Tumor"),
        (["--positive", "CD8=5"], 2, "DAPI, CD3"),
        (["--positive", "CD3>5"], 2, "NAME=VALUE"),
        (["--positive", "ring_mean_CD3=5"], 2, "needs --expand"),
        (["--expand", 0.1], 1, "0.2 px"),
    ],
)
def test_invalid_region_and_marker_options_are_rejected(
    cli, measure_arguments, options, expected_status, expected_message
):
    actual_status, _, error_lines = cli(*measure_arguments, *options)
    assert actual_status == expected_status
    assert expected_message in error_lines[0]


@pytest.mark.parametrize(
    ("scene_count", "width", "expected_message"), [(2, 400, "tma_s0.geojson"), (1, 100, "outside")]
)
def test_regions_of_another_image_are_rejected(
    measure_arguments, tmp_path, scene_count, width, expected_message
):
    with tifffile.TiffWriter(tmp_path / "tma.ome.tif", ome=True) as file:
        for _ in range(scene_count):
            file.write(np.ones((100, width), np.uint8))
    with pytest.raises(nuclens.UsageError, match=expected_message):
        nuclens.segment(tmp_path / "tma.ome.tif", tmp_path / "run", regions=tmp_path / "tma.geojson")


def test_nucleus_with_nan_marker_is_excluded_from_positive_fraction(tmp_path):
    image, labels = draw_discs((60, 160), [(30, 30), (30, 80), (30, 130)], 20)
    marker_channel = np.array([0, 500, 10, np.nan], np.float32)[labels]
    path = save_ome_tiff(
        tmp_path / "a.ome.tif", np.stack([image.astype(np.float32), marker_channel]), names=["DAPI", "A"]
    )
    nuclens.measure(path, save_tiff(tmp_path / "masks/a.tif", labels), tmp_path / "run", positive={"A": 100})
    count_table = pd.read_csv(tmp_path / "run/counts.csv")
    assert count_table[["nuclei", "positive_A", "positive_A_share"]].to_numpy().tolist() == [[3, 1, 0.5]]
