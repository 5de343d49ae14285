import json
import shutil

import numpy as np
import pandas as pd
import pytest
from helpers import draw_discs, save_ome_tiff, save_tiff
from layouts import LAYOUTS, MARKERS, write_layout

import nuclens
from nuclens.pipeline.group_comparison import replace_sample_sheet
from nuclens.runs.image_locator import ImageLocator


def draw_site(nucleus_count):
    image, _ = draw_discs(
        (96, 96), [(18 + 30 * (index // 3), 18 + 30 * (index % 3)) for index in range(nucleus_count)], 18
    )
    return np.stack([[image // 2, image], [image // 3, image // 4], [image[::-1], image[:, ::-1]]])


def read_pixels(run, **options):
    locator = ImageLocator(run.manifest.settings, **options)
    images = []
    for record in run.images:
        with locator.open_image(record) as image:
            assert image.info.channel_names == record.channel_names
            images.append([channel[0:96, 0:96] for channel in image.channels])
    return images


@pytest.fixture(scope="module")
def plate_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("plate")
    for well, nucleus_counts in {"A01": (2, 4), "B03": (9, 9), "C02": (5, 5)}.items():
        for site, nucleus_count in enumerate(nucleus_counts, 1):
            for channel, planes in enumerate(draw_site(nucleus_count)[:2], 1):
                save_tiff(directory / "in" / f"p_{well}_s{site}_w{channel}.tif", planes[1])
                save_tiff(directory / "in" / f"p_{well}_s{site}_w{channel}_thumb.tif", planes[1, ::4, ::4])
    for site in "12":
        (directory / "in" / f"p_C02_s{site}_w1.tif").unlink()
    (directory / "in" / "p.HTD").write_text("")
    return nuclens.segment(directory / "in", directory / "run", channel="w1", method="fiji-like")


def test_well_and_site_are_columns(plate_run):
    counts = pd.read_csv(plate_run.folder.path / "counts.csv")
    assert counts[["well", "site", "nuclei"]].to_numpy().tolist() == [
        ["A01", 1, 2],
        ["A01", 2, 4],
        ["B03", 1, 9],
        ["B03", 2, 9],
    ]
    nuclei = nuclens.open_run(plate_run.folder.path).read_nuclei()
    assert nuclei["well"].value_counts().to_dict() == {"A01": 6, "B03": 18}


def test_wells_can_be_filtered_and_given_a_later_sheet(plate_run, tmp_path):
    shutil.copytree(plate_run.folder.path, tmp_path / "run")
    ranking = nuclens.rank(tmp_path / "run", min_quality=0, where="well = A01 and site = 2")
    assert ranking.selected["image"].tolist() == ["p_A01_s2"] * 4
    (tmp_path / "sheet.csv").write_text("well,group\nA/1,control\nB/3,drug\n")
    nuclei = replace_sample_sheet(ranking.run, tmp_path / "sheet.csv").read_nuclei()
    assert set(zip(nuclei["well"], nuclei["group"], strict=True)) == {("A01", "control"), ("B03", "drug")}


def test_manifest_accounts_for_every_file(plate_run):
    record = plate_run.record
    paths = [path for entry in record["inputs"] + record["skipped"] for path in entry["files"]]
    assert sorted(paths) == sorted(map(str, plate_run.folder.path.with_name("in").iterdir()))
    assert {entry["reason"]: len(entry["files"]) for entry in record["skipped"]} == {
        "thumbnail": 12,
        "not an image format": 1,
    }
    assert record["inputs"][0]["file_channels"] == ["w1", "w2"]


def test_report_maps_wells_and_lists_each_cause_once(plate_run, page):
    page.goto(plate_run.folder.report.as_uri())
    count_map, quality_map = page.locator(".plate-map").all()
    assert count_map.locator(".well").all_inner_texts() == ["3", "9", "–"]
    assert count_map.locator("tr").nth(2).locator("td").nth(2).inner_text() == "9"
    expected_quality = plate_run.read_nuclei().groupby("well")["quality"].mean()
    assert quality_map.locator(".well").all_inner_texts() == [*map("{:.2f}".format, expected_quality), "–"]
    assert count_map.locator(".failed-well").get_attribute("title") == "C02: 0 images, 2 failed"
    assert page.locator(".failures li").count() == 1


def test_time_points_of_one_file_are_a_column(tmp_path):
    path = save_ome_tiff(tmp_path / "a.ome.tif", draw_site(3)[0], "TYX")
    nuclei = nuclens.segment(path, tmp_path / "run", method="fiji-like").read_nuclei()
    assert nuclei["time_point"].tolist() == ["0"] * 3 + ["1"] * 3


@pytest.mark.parametrize("layout_name", ["ImageXpress", "Yokogawa"])
def test_measurements_equal_those_of_ome_tiff(tmp_path, layout_name):
    pixels = draw_site(7)
    write_layout(tmp_path / "in", LAYOUTS[layout_name], pixels[None], np.random.default_rng(0))
    path = save_ome_tiff(tmp_path / "a.ome.tif", pixels, "CZYX", list(MARKERS))
    expected = nuclens.segment(path, method="fiji-like").nuclei.drop(columns="image")
    actual = nuclens.segment(tmp_path / "in", channel_names=MARKERS, method="fiji-like").nuclei
    assert len(expected) == 7
    pd.testing.assert_frame_equal(actual.drop(columns=["image", "well", "site"]), expected)


@pytest.mark.parametrize("layout_name", ["ImageXpress", "channel directories"])
def test_moved_images_are_assembled_as_when_segmented(tmp_path, layout_name):
    layout = LAYOUTS[layout_name]
    pixels = np.stack([draw_site(3), draw_site(4)])
    write_layout(tmp_path / "in", layout, pixels, np.random.default_rng(0))
    run = nuclens.segment(
        tmp_path / "in", tmp_path / "run", channel=layout.nuclear_channel, method="fiji-like"
    )
    expected = read_pixels(run)
    np.testing.assert_array_equal(
        [channels[run.images[0].nuclear_channel.value] for channels in expected], pixels[:, 0].max(axis=1)
    )
    shutil.copytree(tmp_path / "in", tmp_path / "moved", copy_function=shutil.copy)
    shutil.rmtree(tmp_path / "in")
    np.testing.assert_array_equal(read_pixels(run, search_paths=[tmp_path / "moved"]), expected)


@pytest.mark.parametrize(
    ("layout_name", "options"),
    [
        ("stain suffix", {}),
        ("stain suffix", {"pair": "{image}_z{plane}_{channel}"}),
        ("channel directories", {}),
        ("Harmony", {"pair": "off"}),
    ],
)
def test_record_without_file_channels_is_assembled_as_stored(tmp_path, layout_name, options):
    write_layout(tmp_path / "in", LAYOUTS[layout_name], draw_site(3)[None], np.random.default_rng(0))
    run = nuclens.segment(tmp_path / "in", tmp_path / "run", method="fiji-like", **options)
    expected = read_pixels(run)
    manifest = json.loads(run.folder.manifest.read_bytes())
    if options.get("pair") == "off":  # Format version 1 read each of these planes as an image by default.
        manifest["settings"]["pair"] = "auto"
    for image in manifest["inputs"]:
        del image["file_channels"]
    run.folder.manifest.write_text(json.dumps(manifest))
    np.testing.assert_array_equal(read_pixels(nuclens.open_run(run.folder.path)), expected)


@pytest.mark.parametrize(
    ("name", "channel", "expected_ids", "expected_channel_count", "expected_pixel_size_um"),
    [
        ("imagexpress", "w1", ["Projection-Mix_E07_s1", "Projection-Mix_E07_s2"], 4, 1.3668),
        ("yokogawa", "405", ["D08_T0001F001L01", "D08_T0001F002L01"], 2, 0.325),
        ("imc", 0, ["E34_imc", "G01_imc", "J02_imc"], 5, None),
        ("molkart", None, ["molkart"], 2, None),
    ],
)
def test_real_platform_directory(
    data, tmp_path, name, channel, expected_ids, expected_channel_count, expected_pixel_size_um
):
    directory = data / "platforms" / name
    inspection = nuclens.inspect(directory, channel=channel)
    assert inspection.failures == {}
    for image, expected_id in zip(inspection.images, expected_ids, strict=True):
        assert image.id.endswith(expected_id)
        assert (len(image.channel_names), image.pixel_size_um.value) == (
            expected_channel_count,
            expected_pixel_size_um,
        )
    paths = {path for paths in [*inspection.files.values(), *inspection.skipped.values()] for path in paths}
    assert paths == {path for path in directory.rglob("*") if path.is_file()}


def test_no_public_fluorescence_image_is_rejected(data):
    directories = [*data.glob("nuclei/*/*/images"), *data.glob("unseen/*/images")]
    for directory in directories:
        inspection = nuclens.inspect(directory)
        assert (len(inspection.images), inspection.failures) == (len(list(directory.iterdir())), {})
    assert directories
