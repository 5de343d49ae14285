import os
import struct

import imagecodecs
import numpy as np
import pytest
import tifffile
from helpers import save_ome_tiff, save_tiff
from PIL import Image

import nuclens
from nuclens import InputError
from nuclens.core.windows import get_full_window
from nuclens.images.discovery import discover_images
from nuclens.images.image import ReadOptions
from nuclens.io.readers import tiff_pixels


def make_random_stack(*shape, dtype=np.uint16):
    """Return random planes of 48 x 64 pixels with a dark background and a few bright pixels."""
    return (np.random.default_rng(0).random((*shape, 48, 64)) ** 6 * np.iinfo(dtype).max).astype(dtype)


def read_image(path, **options):
    (source,) = discover_images([path], ReadOptions(**options))
    with source.open_image() as image:
        return image.info, np.stack([channel[get_full_window(channel.shape)] for channel in image.channels])


@pytest.mark.parametrize(
    "channel_name", ["DAPI (DAPI)", "dapi", "Hoechst 33342", "DNA1", "DNA2(Ir193Di)", "01_Nuclei"]
)
def test_nuclear_channel_is_selected_by_name(tmp_path, channel_name):
    image_info, _ = read_image(
        save_ome_tiff(
            tmp_path / "a.ome.tif",
            make_random_stack(4),
            names=["DNA-PKcs", "nuclear pores", channel_name, "CD3"],
        )
    )
    assert (image_info.nuclear_channel.value, image_info.nuclear_channel.source) == (2, "its name")


def test_error_lists_channels_when_no_name_is_nuclear(tmp_path):
    path = save_ome_tiff(tmp_path / "a.ome.tif", make_random_stack(3), names=["CD3 (Opal 520)", "CD31", "PI"])
    with pytest.raises(InputError, match=r"0 CD3 \(Opal 520\), 1 CD31, 2 PI.*--channel"):
        read_image(path)
    for query, expected_index in [("pi", 2), ("1", 1), (2, 2), ("cd3", 0)]:
        assert read_image(path, channel=query)[0].nuclear_channel.value == expected_index
    for invalid_query in ("DAPI", 3, -1, 520):
        with pytest.raises(InputError, match="no channel matches"):
            read_image(path, channel=invalid_query)


@pytest.mark.parametrize("competing_name", ["Autofluorescence DAPI", "Blank (DAPI)", "SYTOX Green"])
def test_exact_stain_name_takes_precedence(tmp_path, competing_name):
    image_info, _ = read_image(
        save_ome_tiff(tmp_path / "a.ome.tif", make_random_stack(2), names=[competing_name, "DAPI"])
    )
    assert image_info.nuclear_channel.value == 1


def test_single_marker_channel_is_not_selected_as_nuclear(tmp_path):
    with pytest.raises(InputError, match="0 CD8"):
        read_image(save_ome_tiff(tmp_path / "a.ome.tif", make_random_stack(), "YX", ["CD8"]))


def test_imagej_slices_with_stain_labels_are_channels(tmp_path):
    metadata = {"axes": "ZYX", "Labels": ["m1_GFP", "m1_DAPI", "m1_Cy5"]}
    image_info, _ = read_image(
        save_tiff(tmp_path / "a.tif", make_random_stack(3), imagej=True, metadata=metadata)
    )
    assert (image_info.channel_names, image_info.plane_count) == (("GFP", "DAPI", "Cy5"), 1)


def test_appended_tiff_pages_form_one_stack(tmp_path):
    for plane in make_random_stack(3):
        save_tiff(tmp_path / "a.tif", plane, append=True)
    assert np.array_equal(read_image(tmp_path, channel=1)[1], make_random_stack(3))


def test_duplicate_channel_names_are_made_unique(tmp_path):
    image_info, _ = read_image(
        save_ome_tiff(tmp_path / "a.ome.tif", make_random_stack(4), names=["DAPI", "CD3", "DAPI", "DAPI_2"])
    )
    assert image_info.channel_names == ("DAPI", "CD3", "DAPI_3", "DAPI_2")
    assert image_info.nuclear_channel.value == 0


@pytest.mark.parametrize("plane_count", [2, 3, 4, 5])
@pytest.mark.parametrize("as_samples", [False, True])
def test_unlabeled_axis_requires_channel_or_axes_option(tmp_path, plane_count, as_samples):
    pixels = make_random_stack(plane_count)
    layout = (
        {"photometric": "rgb", "planarconfig": "separate"}
        if as_samples and plane_count > 2
        else {"photometric": "minisblack"}
    )
    path = save_tiff(tmp_path / "a.tif", pixels, **layout)
    with pytest.raises(InputError, match=f"{plane_count} x 48 x 64.*--channel.*--axes ZYX"):
        read_image(path)
    assert np.array_equal(read_image(path, channel=1)[1], pixels)
    assert np.array_equal(read_image(path, axes="zyx")[1][0], pixels.max(0))


def test_array_axes_are_resolved_like_file_axes():
    assert "--channel" in nuclens.inspect(make_random_stack(3)).failures["image"]
    for array in (make_random_stack(3), np.moveaxis(make_random_stack(3), 0, 2)):
        (image_info,) = nuclens.inspect(array, channel=2).images
        assert (image_info.shape, len(image_info.channel_names)) == ((48, 64), 3)
    assert [image_info.id for image_info in nuclens.inspect(make_random_stack(2), axes="TYX").images] == [
        "image_t0",
        "image_t1",
    ]


@pytest.mark.parametrize("cache_bytes", [0, 1 << 27])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"byteorder": ">"},
        {"compression": "lzw"},
        {"compression": "zlib", "tile": (16, 32)},
        {"bigtiff": True},
    ],
)
def test_window_of_z_stack_is_maximum_projection(tmp_path, monkeypatch, options, cache_bytes):
    monkeypatch.setattr(tiff_pixels, "_MAX_CACHED_BYTES", cache_bytes)
    pixels = make_random_stack(3, 2)
    (source,) = discover_images(
        [save_ome_tiff(tmp_path / "a.ome.tif", pixels, "ZCYX", ["CD3", "DAPI"], options)], ReadOptions()
    )
    with source.open_image() as image:
        assert image.info.plane_count == 3
        assert np.array_equal(image.nuclear[5:40, 30:64], pixels[:, 1, 5:40, 30:].max(0))


def test_imagej_hyperstack_yields_one_image_per_time_point(tmp_path):
    pixels = make_random_stack(2, 3, 2)
    metadata = {"axes": "TZCYX", "unit": r"\u00B5m", "Labels": ["GFP", "Hoechst"] * 6}
    path = save_tiff(tmp_path / "a.tif", pixels, imagej=True, resolution=(4, 4), metadata=metadata)
    sources = discover_images([path], ReadOptions())
    assert [source.id for source in sources] == ["a_t0", "a_t1"]
    with sources[1].open_image() as image:
        assert image.info.scene_id == "a"
        assert image.info.pixel_size_um.value == 0.25
        assert np.array_equal(image.nuclear[0:48, 0:64], pixels[1, :, 1].max(0))


def test_scenes_are_listed_without_slide_label_images(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.ome.tif", ome=True) as writer:
        for scene_name, pixel_size in [("one", 0.5), ("label image", 9.0), ("two", 0.25)]:
            writer.write(
                make_random_stack(),
                metadata={"Name": scene_name, "PhysicalSizeX": pixel_size, "PhysicalSizeY": pixel_size},
            )
    images = nuclens.inspect(tmp_path).images
    assert [(image_info.id, image_info.pixel_size_um.value) for image_info in images] == [
        ("a_s0", 0.5),
        ("a_s1", 0.25),
    ]


def test_multi_file_ome_tiff_is_one_image(tmp_path):
    pixels = make_random_stack(2)
    tiff_data = "".join(
        f'<TiffData FirstC="{channel_index}" IFD="0" PlaneCount="1">'
        f'<UUID FileName="{file_stem}.ome.tif">urn:uuid:{channel_index}</UUID></TiffData>'
        for channel_index, file_stem in enumerate("ab")
    )
    for channel_index, file_stem in enumerate("ab"):
        xml = (
            '<?xml version="1.0"?><OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" '
            f'UUID="urn:uuid:{channel_index}">'
            '<Image ID="Image:0"><Pixels DimensionOrder="XYCZT" Type="uint16" '
            'SizeX="64" SizeY="48" SizeC="2" SizeZ="1" SizeT="1">'
            f'<Channel Name="CD3"/><Channel Name="DAPI"/>{tiff_data}</Pixels></Image></OME>'
        )
        save_tiff(tmp_path / f"{file_stem}.ome.tif", pixels[channel_index], description=xml, metadata=None)
    assert np.array_equal(read_image(tmp_path)[1], pixels)
    (tmp_path / "b.ome.tif").unlink()
    with pytest.raises(InputError, match="files that are not here"):
        read_image(tmp_path)


@pytest.mark.parametrize(
    ("pixel_size", "unit", "expected_size_um"),
    [(325, "nm", 0.325), (5e-5, "cm", 0.5), (5e-7, "m", 0.5), (10_000, "µm", None), (1, "pixel", None)],
)
def test_pixel_size_is_read_from_ome_metadata(tmp_path, pixel_size, unit, expected_size_um):
    size_attributes = {
        "PhysicalSizeX": pixel_size,
        "PhysicalSizeY": pixel_size,
        "PhysicalSizeXUnit": unit,
        "PhysicalSizeYUnit": unit,
    }
    path = save_ome_tiff(tmp_path / "a.ome.tif", make_random_stack(), "YX", **size_attributes)
    assert read_image(path)[0].pixel_size_um.value == expected_size_um
    assert read_image(path, pixel_size_um=0.7)[0].pixel_size_um.value == 0.7


@pytest.mark.parametrize(
    ("options", "expected_size_um"),
    [
        ({"resolution": (72, 72), "resolutionunit": "inch"}, None),
        ({"resolution": (20_000, 20_000), "resolutionunit": "centimeter"}, 0.5),
        ({"resolution": (20_000, 10_000), "resolutionunit": "centimeter"}, None),
        ({"resolution": (2, 2), "imagej": True, "metadata": {"unit": "pixel"}}, None),
        ({"resolution": (2, 2), "imagej": True, "metadata": {"unit": "microns"}}, 0.5),
    ],
)
def test_pixel_size_is_read_from_tiff_resolution(tmp_path, options, expected_size_um):
    assert (
        read_image(save_tiff(tmp_path / "a.tif", make_random_stack(), **options))[0].pixel_size_um.value
        == expected_size_um
    )


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".tif"])
def test_rgb_content_determines_nuclear_channel(tmp_path, suffix):
    gray = np.zeros((48, 64), np.uint8)
    gray[16:32, 16:32] = 200

    def save_rgb(*samples):
        Image.fromarray(np.dstack(samples)).save(tmp_path / f"a{suffix}", dpi=(96, 96))
        return tmp_path / f"a{suffix}"

    image_info, pixels = read_image(save_rgb(gray, gray, gray))
    assert (len(pixels), image_info.pixel_size_um.value) == (1, None)
    image_info, _ = read_image(save_rgb(gray[::-1, ::-1], 0 * gray, gray))
    assert image_info.channel_names[image_info.nuclear_channel.value] == "blue"
    with pytest.raises(InputError, match="--channel"):
        read_image(save_rgb(0 * gray, gray, 0 * gray))
    with pytest.raises(InputError, match="bright-field"):
        read_image(save_rgb(240 - gray // 2, 230 - gray, 240 - gray // 3))


@pytest.mark.parametrize("column", range(100, 4096, 512))
def test_sparse_blue_signal_is_detected_in_large_rgb_image(tmp_path, column):
    pixels = np.zeros((4096, 4096, 3), np.uint8)
    pixels[300:320, column : column + 20, 2] = 200
    (image_info,) = nuclens.inspect(save_tiff(tmp_path / "a.tif", pixels)).images
    assert image_info.channel_names[image_info.nuclear_channel.value] == "blue"


def test_png_preserves_16_bit_values_and_drops_alpha(tmp_path):
    pixels = make_random_stack(4)
    pixels[3] = 65535
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(np.ascontiguousarray(np.moveaxis(pixels, 0, 2))))
    assert np.array_equal(read_image(tmp_path)[1], pixels[:3])


@pytest.mark.parametrize("file_format", ["ome", "imagej", "plain", "tiled", "png", "jpg"])
@pytest.mark.parametrize("retained_fraction", [0, 0.001, 0.3, 0.6, 0.9])
def test_truncated_file_is_rejected(tmp_path, file_format, retained_fraction):
    path = tmp_path / f"a.{file_format if file_format in ('png', 'jpg') else 'tif'}"
    if file_format in ("png", "jpg"):
        Image.fromarray(make_random_stack(dtype=np.uint8)).save(path)
    else:
        options = {
            "ome": {"ome": True, "metadata": {"axes": "CYX"}},
            "imagej": {"imagej": True, "metadata": {"axes": "CYX"}},
            "plain": {"metadata": None, "compression": "zlib"},
            "tiled": {"tile": (16, 16), "compression": "zlib"},
        }
        save_tiff(path, make_random_stack(5), **options[file_format])
    path.write_bytes(path.read_bytes()[: int(retained_fraction * path.stat().st_size)])
    with pytest.raises(InputError, match=r"a\.\w+: .*(damaged or truncated|no image).*again"):
        read_image(path, channel=0)


@pytest.mark.parametrize("size_px", [2_000_000_000, 200_000])
def test_implausible_header_dimensions_are_rejected(tmp_path, size_px):
    path = save_tiff(tmp_path / "a.tif", make_random_stack(), metadata=None, compression="zlib")
    content = bytearray(path.read_bytes())
    with tifffile.TiffFile(path) as tiff:
        for tag_name in ("ImageWidth", "ImageLength"):
            struct.pack_into("<I", content, tiff.pages[0].tags[tag_name].valueoffset, size_px)
    path.write_bytes(content)
    assert "damaged" in nuclens.inspect(path).failures["a"]


def test_segment_without_markers_decodes_only_nuclear_channel(tmp_path, monkeypatch):
    channel_names = [f"CD{index}" for index in range(39)] + ["DAPI"]
    path = save_ome_tiff(
        tmp_path / "a.ome.tif", make_random_stack(40), names=channel_names, options={"compression": "zlib"}
    )
    decoded_pages = []
    decode_page = tiff_pixels.TiffSeriesReader._decode_page

    def record_decoded_page(*args):
        decoded_pages.append(args[2])
        return decode_page(*args)

    monkeypatch.setattr(tiff_pixels.TiffSeriesReader, "_decode_page", record_decoded_page)
    assert list(nuclens.segment(path, markers=False).nuclei.filter(like="mean_")) == ["mean_DAPI"]
    assert decoded_pages == [39]


def test_file_modified_after_discovery_is_rejected(tmp_path):
    (source,) = discover_images([save_tiff(tmp_path / "a.tif", make_random_stack())], ReadOptions())
    os.utime(save_tiff(tmp_path / "a.tif", make_random_stack().T), (0, 0))
    with pytest.raises(InputError, match="changed during the run"), source.open_image() as image:
        image.nuclear[0:9, 0:9]
