import re

import numpy as np
import pytest
from helpers import draw_discs, save_ome_tiff, save_tiff
from layouts import inspect_names, read_images
from scipy import ndimage

import nuclens


def draw_field(seed):
    """Return a nuclear channel, a membrane channel and a defocused plane of one simulated field."""
    rng = np.random.default_rng(seed)
    image, labels = draw_discs((256, 256), rng.integers(256, size=(90, 2)), 14, seed=seed)
    membrane = ndimage.gaussian_filter(60.0 * (ndimage.morphological_gradient(labels, 5) > 0), 1)
    return [
        image,
        *(
            rng.poisson(signal + 10).astype(np.uint16)
            for signal in (membrane, ndimage.gaussian_filter(image, 2))
        ),
    ]


FIELDS = [draw_field(seed) for seed in range(4)]


def find_patterns(message):
    return re.findall(r"--pair '([^']+)'", message)


@pytest.mark.parametrize(
    ("template", "tokens"),
    [
        ("f{field}_{token}", ("Sox2", "Nanog")),
        ("{token}-embryo{field}", ("green", "farred")),
        ("embryo{field}/{token}", ("Sox2", "Nanog")),
        ("{token}/embryo{field}", ("Sox2", "Nanog")),
        ("img{field}_{token}", ("0", "1")),
    ],
)
def test_unknown_channel_names_are_rejected_with_working_pattern(tmp_path, template, tokens):
    for field in range(2):
        for token, pixels in zip(tokens, FIELDS[field], strict=False):
            save_tiff(tmp_path / f"{template.format(field=field, token=token)}.tif", pixels)
    inspection = nuclens.inspect(tmp_path)
    assert (inspection.images, len(inspection.failures)) == ([], 4)
    (pattern,) = {find_patterns(message)[0] for message in inspection.failures.values()}
    images = read_images(tmp_path, pair=pattern, channel=0 if tokens[0] == "0" else tokens[0])
    np.testing.assert_array_equal(
        [pixels[info.nuclear_channel.value] for info, pixels in images], [FIELDS[0][0], FIELDS[1][0]]
    )


def draw_spots(seed, shape=(256, 256)):
    """Return a channel of spots at random positions, which correlates with no other channel."""
    rng = np.random.default_rng(seed)
    return rng.poisson(20 + ndimage.gaussian_filter(4000.0 * (rng.random(shape) < 0.002), 1)).astype(
        np.uint16
    )


def draw_weak_marker(seed):
    """Return round objects, a small part of whose signal is in the nuclei of `FIELDS[seed]`."""
    return (draw_field(seed + 10)[0] + 0.12 * FIELDS[seed][0]).astype(np.uint16)


def check_rejected_with_working_pattern(directory, nuclear_channel, expected_planes):
    inspection = nuclens.inspect(directory)
    assert inspection.images == []
    (pattern,) = {find_patterns(message)[0] for message in inspection.failures.values()}
    images = read_images(directory, pair=pattern, channel=nuclear_channel)
    assert {len(pixels) for _, pixels in images} == {2}
    np.testing.assert_array_equal(
        [pixels[info.nuclear_channel.value] for info, pixels in images], expected_planes
    )


@pytest.mark.parametrize(
    ("template", "field_count"),
    [
        ("a_{word}", 1),
        ("f{field}_{word}", 3),
        ("{word}-embryo{field}", 3),
        ("embryo{field}/{word}", 2),
        ("f{field}_{number}_{word}", 2),
        ("f{field}_{word}_{counter:04}", 3),
        ("img{field}{word}", 2),
        ("roi{field}/{word}({number})_{word}", 2),
        ("WellB{field}_{word}", 2),
        ("f{field}_{word}_z{plane}", 2),
    ],
)
def test_uncorrelated_channel_without_nuclei_is_rejected(tmp_path, template, field_count):
    for field, index, plane in np.ndindex(field_count, 2, 2):
        name = template.format(
            field=field + 1,
            word=["Xyl", "Abc9"][index],
            number=411 + index,
            counter=2 * field + index,
            plane=plane,
        )
        save_tiff(tmp_path / f"{name}.tif", draw_spots(field) if index else FIELDS[field][0])
    check_rejected_with_working_pattern(tmp_path, "Xyl", [field[0] for field in FIELDS[:field_count]])


@pytest.mark.parametrize("tokens", [("Xyl", "Abc"), ("0", "1")])
def test_weak_correlation_is_detected_across_fields(tmp_path, tokens):
    for field in range(4):
        save_tiff(tmp_path / f"f{field}_{tokens[0]}.tif", FIELDS[field][0])
        save_tiff(tmp_path / f"f{field}_{tokens[1]}.tif", draw_weak_marker(field))
    check_rejected_with_working_pattern(tmp_path, tokens[0], [field[0] for field in FIELDS])


@pytest.mark.parametrize("side_px", [8, 48, 100])
def test_small_files_with_unknown_words_are_rejected(tmp_path, side_px):
    planes = [field[0][:side_px, :side_px] for field in FIELDS]
    for (field, index), plane in zip(np.ndindex(2, 2), planes, strict=True):
        save_tiff(tmp_path / f"roi{field}_{['Xyl', 'Abc'][index]}.tif", plane)
    check_rejected_with_working_pattern(tmp_path, "Xyl", planes[::2])


def test_channel_files_with_z_axis_are_rejected(tmp_path):
    for word, plane in zip(["Xyl", "Abc"], FIELDS[0], strict=False):
        save_ome_tiff(tmp_path / f"a_{word}.ome.tif", np.stack([plane] * 3), "ZYX")
    check_rejected_with_working_pattern(tmp_path, "Xyl", [FIELDS[0][0]])


@pytest.mark.parametrize(("words", "stored_names"), [(("Xyl", "EdU"), ("", "")), ("01", ("DAPI", "Abc"))])
def test_channel_names_are_evidence_without_correlation(tmp_path, words, stored_names):
    for word, name, field in zip(words, stored_names, FIELDS, strict=False):
        save_ome_tiff(tmp_path / f"a_{word}.ome.tif", field[0], "YX", [name])
    check_rejected_with_working_pattern(tmp_path, words[0], [FIELDS[0][0]])


def test_empty_numbered_fields_need_no_option(tmp_path):
    noise = np.random.default_rng(0).poisson(100, (2, 256, 256)).astype(np.uint16)
    for index, pixels in enumerate([FIELDS[0][0], *noise]):
        save_tiff(tmp_path / f"img_{index}.tif", pixels)
    assert len(nuclens.inspect(tmp_path).images) == 3


@pytest.mark.parametrize("template", ["a_p{}", "a_slice{}", "z0{}/a", "a_p{}_DAPI"])
def test_unknown_plane_numbers_are_rejected_with_working_pattern(tmp_path, template):
    for plane, pixels in enumerate(FIELDS[0][::2], 1):
        save_tiff(tmp_path / f"{template.format(plane)}.tif", pixels)
        if "DAPI" in template:
            save_tiff(tmp_path / f"a_p{plane}_CD3.tif", FIELDS[0][1])
    first_message, _ = nuclens.inspect(tmp_path).failures.values()
    ((info, pixels),) = read_images(tmp_path, pair=find_patterns(first_message)[1])
    np.testing.assert_array_equal(pixels[info.nuclear_channel.value], np.maximum(*FIELDS[0][::2]))


@pytest.mark.parametrize(
    "names",
    [
        ["p1_tumour", "p1_stroma", "p2_tumour", "p2_stroma"],
        ["p1_ileum", "p1_caecum", "p2_ileum", "p2_caecum"],
        ["E2F8_EdU_mouse1", "E2F8_pH3_mouse1", "E2F4_EdU_mouse2", "E2F4_pH3_mouse3"],
        ["slide1_1", "slide1_2", "slide2_1", "slide2_2"],
        ["img_1", "img_2", "img_3", "img_4"],
        ["control/1", "control/2", "treated/1", "treated/2"],
    ],
)
def test_different_fields_need_no_option_despite_shared_camera_artifacts(tmp_path, names):
    rng = np.random.default_rng(0)
    hot_pixels = 20_000 * (rng.random((256, 256)) < 0.005)
    vignette = np.outer(*[np.hanning(400)[72:-72]] * 2)
    for name, field in zip(names, FIELDS, strict=True):
        save_tiff(tmp_path / f"{name}.tif", (field[0] * vignette + hot_pixels).astype(np.uint16))
    assert sorted(image.id for image in nuclens.inspect(tmp_path).images) == sorted(names)


def test_pattern_for_separate_images_keeps_channels_combined(tmp_path):
    for step, pixels in enumerate(FIELDS[0][::2]):
        save_tiff(tmp_path / f"a_{step}_DAPI.tif", pixels)
        save_tiff(tmp_path / f"a_{step}_CD3.tif", FIELDS[0][1])
    message = nuclens.inspect(tmp_path).failures["a_0"]
    assert "--pair off" not in message
    images = nuclens.inspect(tmp_path, pair=find_patterns(message)[-1]).images
    assert [image.channel_names for image in images] == [("CD3", "DAPI")] * 2


def test_pattern_for_unpaired_marker_keeps_planes_combined(tmp_path):
    names = [
        f"B2_{number}_1Z{plane}_{marker}_001"
        for number, marker in enumerate(["DAPI", "SMA"])
        for plane in (0, 1)
    ]
    (message,) = inspect_names(tmp_path, names).failures.values()
    (image,) = nuclens.inspect(tmp_path, pair=find_patterns(message)[0]).images
    assert (image.channel_names, image.plane_count) == (("DAPI", "SMA"), 2)


def test_time_points_of_one_field_are_separate_images(tmp_path):
    for time_point, pixels in enumerate(FIELDS[0][::2]):
        save_tiff(tmp_path / f"a_t{time_point}.tif", pixels)
    assert len(nuclens.inspect(tmp_path).images) == 2


@pytest.mark.parametrize(
    ("names", "expected_channels"),
    [
        (["a_DAPI_405", "a_GFP_488", "b_DAPI_405", "b_GFP_488"], ["DAPI", "GFP"]),
        (["A1_1_DAPI_001", "A1_2_SMA_001", "A1_1_DAPI_002", "A1_2_SMA_002"], ["DAPI", "SMA"]),
        (["a_cyc1_DAPI", "a_cyc1_CD3", "a_cyc2_DAPI", "a_cyc2_CD8"], ["CD3", "DAPI", "CD8", "DAPI_2"]),
        (
            ["Cycle 1/a_DAPI", "Cycle 1/a_CD3", "Cycle 2/a_DAPI", "Cycle 2/a_CD8"],
            ["CD3", "DAPI", "CD8", "DAPI_2"],
        ),
    ],
)
def test_message_has_pattern_that_groups_files(tmp_path, names, expected_channels):
    (pattern,) = {find_patterns(message)[0] for message in inspect_names(tmp_path, names).failures.values()}
    inspection = nuclens.inspect(tmp_path, pair=pattern)
    assert [list(image.channel_names) for image in inspection.images] == [expected_channels] * (
        4 // len(expected_channels)
    )


def test_multichannel_cycles_are_rejected_until_combined(tmp_path):
    for cycle, marker in enumerate(["CD3", "CD8"], 1):
        save_ome_tiff(tmp_path / f"a_cycle{cycle}.ome.tif", np.stack(FIELDS[0][:2]), names=["DAPI", marker])
    (pattern,) = find_patterns(nuclens.inspect(tmp_path).failures["a_cycle1"])
    (image,) = nuclens.inspect(tmp_path, pair=pattern).images
    assert (image.id, image.channel_names) == ("a", ("DAPI", "CD3", "DAPI_2", "CD8"))


@pytest.mark.parametrize(
    "names", [["f/CD3", "f/CD45", "f/Lamin"], ["a_GFP", "a_mCherry"], ["a_405", "a_488"], ["ch1/a", "ch2/a"]]
)
def test_channels_without_known_stain_are_one_image_that_needs_channel_option(tmp_path, names):
    (message,) = inspect_names(tmp_path, names).failures.values()
    assert "Select one with --channel" in message
    assert len(nuclens.inspect(tmp_path, channel=1).images[0].channel_names) == len(names)


def test_stray_file_beside_instrument_files_is_rejected(tmp_path):
    inspection = inspect_names(tmp_path, ["p_B02_w1", "p_B02_w2", "p_B02_w2 - Copy"], channel="w1")
    assert "does not follow the ImageXpress scheme" in inspection.failures["p_B02_w2 - Copy"]


@pytest.mark.parametrize("channel", ["DAPI", "HH3", 1, "405"])
def test_channel_option_that_matches_nothing_is_an_error(tmp_path, channel):
    inspection = inspect_names(tmp_path, ["field_1", "field_2"], channel=channel)
    assert all(
        f"no channel matches --channel {channel}" in message for message in inspection.failures.values()
    )
    assert not inspection.images


@pytest.mark.parametrize(
    ("name", "channel"), [("a", 0), ("a_dapi", "DAPI"), ("DAPI/a", "dapi"), ("p_B02_w1", "w1")]
)
def test_channel_option_matches_name_of_single_channel_file(tmp_path, name, channel):
    (image,) = inspect_names(tmp_path, [name], channel=channel).images
    assert image.nuclear_channel.source == "given"
