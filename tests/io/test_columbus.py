import pickle

import numpy as np
import pytest
from helpers import save_tiff
from layouts import read_images

import nuclens
from nuclens.io.readers import open_rasters

PIXELS = np.random.default_rng(0).integers(1000, size=(3, 2, 8, 9), dtype=np.uint16)
CHANNEL_NAMES = ("Alexa 488", "HOECHST 33342")


def write_index(directory, entries):
    """Write an index of the `(file name, page, plane, channel)` tuples in `entries`."""
    images = "".join(
        f'<Image><URL BufferNo="{page}">{name}</URL><PlaneID>{plane + 1}</PlaneID>'
        f"<TimepointID>1</TimepointID><ChannelID>{channel + 1}</ChannelID>"
        f"<ChannelName>{CHANNEL_NAMES[channel]}</ChannelName>"
        '<ImageResolutionX Unit="m">6E-07</ImageResolutionX>'
        '<ImageResolutionY Unit="m">6E-07</ImageResolutionY>'
        "<ImageSizeX>9</ImageSizeX><ImageSizeY>8</ImageSizeY></Image>"
        for name, page, plane, channel in entries
    )
    (directory / "ImageIndex.ColumbusIDX.xml").write_text(
        f'<EvaluationInputData xmlns="http://www.perkinelmer.com/Columbus"><Images>{images}</Images>'
        "</EvaluationInputData>"
    )


def write_stack(directory, positions):
    write_index(directory, [("002003-4.tif", page, *position) for page, position in enumerate(positions)])
    return save_tiff(
        directory / "002003-4.tif", np.stack([PIXELS[position] for position in positions]), metadata=None
    )


def check_image(directory):
    ((info, pixels),) = read_images(directory)
    np.testing.assert_array_equal(pixels, PIXELS.max(axis=0))
    assert (info.channel_names, info.nuclear_channel.value, info.pixel_size_um.value) == (
        CHANNEL_NAMES,
        1,
        0.6,
    )
    assert (info.location.well, info.location.site) == ("B03", "4")
    assert nuclens.inspect(directory).skipped == {}


def test_single_page_files_are_named_by_index(tmp_path):
    entries = [
        (f"002003-4-001{plane + 1:03}{channel + 1:03}.tif", 0, plane, channel)
        for plane, channel in np.ndindex(3, 2)
    ]
    for name, _, plane, channel in entries:
        save_tiff(tmp_path / name, PIXELS[plane, channel])
    write_index(tmp_path, entries)
    check_image(tmp_path)


@pytest.mark.parametrize("sort_key", [lambda position: position, lambda position: position[::-1]])
def test_pages_are_assigned_by_index(tmp_path, sort_key):
    path = write_stack(tmp_path, sorted(np.ndindex(3, 2), key=sort_key))
    check_image(tmp_path)
    assert pickle.loads(pickle.dumps(open_rasters(path)[0])).axes == "TZCYX"


def test_stack_with_missing_plane_is_rejected(tmp_path):
    write_stack(tmp_path, list(np.ndindex(3, 2))[:-1])
    assert "do not match ImageIndex" in nuclens.inspect(tmp_path).failures["002003-4"]
