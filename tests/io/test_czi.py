"""CZI scenes, mosaics, pixel types and metadata, on files from `czi_writer`."""

from contextlib import closing

import czifile
import numpy as np
import pytest
from czi_writer import FILE_HEADER_BYTES, ZSTD, Subblock, save_czi

from nuclens import InputError
from nuclens.images.channels import resolve_raster_channels
from nuclens.io.readers import open_rasters
from nuclens.io.readers.raster import PixelSpacing

TILES = np.random.default_rng(0).integers(1, 4000, (4, 20, 30)).astype(np.uint16)
METADATA = """
<Information><Image><Dimensions>
  <Channels>
    <Channel Name="unused"/><Channel Name="Ch1"><Fluor>DAPI</Fluor></Channel><Channel Name="CD3"/>
  </Channels>
  <S><Scenes><Scene Index="2" Name="B4"/></Scenes></S>
</Dimensions></Image></Information>
<Scaling><Items>
  <Distance Id="X"><Value>2.5e-7</Value></Distance><Distance Id="Y"><Value>5e-7</Value></Distance>
</Items></Scaling>
"""


def read_scenes(path):
    scene_arrays = []
    for raster in open_rasters(path):
        with closing(raster):
            scene_arrays.append(raster.read((slice(None),) * len(raster.shape)))
    return scene_arrays


@pytest.fixture
def mosaic(tmp_path):
    """Yield `(raster, expected_pixels)` for a mosaic with negative origin, overlap, gap and pyramid."""
    subblocks = [
        Subblock(TILES[0], {"X": -10, "Y": -5, "M": 1}),
        Subblock(TILES[1], {"X": 10, "Y": 0, "M": 0}),
        Subblock(TILES[2], {"X": 60, "Y": 40, "M": 2}),
        Subblock(TILES[3], {"X": -12, "Y": -8, "M": 3}, downsampling=4),
    ]
    expected_pixels = np.zeros((65, 100), np.uint16)
    expected_pixels[5:25, 20:50] = TILES[1]
    expected_pixels[:20, :30] = TILES[0]
    expected_pixels[45:, 70:] = TILES[2]
    with closing(open_rasters(save_czi(tmp_path / "a.czi", subblocks))[0]) as raster:
        yield raster, expected_pixels


@pytest.mark.parametrize(
    "window", [np.s_[:, :], np.s_[3:50, 15:80], np.s_[30:40, 5:60], np.s_[7, 10:], np.s_[50:999, 99]]
)
def test_mosaic_window_matches_composite(mosaic, window):
    raster, expected_pixels = mosaic
    assert raster.shape == expected_pixels.shape
    assert np.array_equal(raster.read(window), expected_pixels[window])


def test_window_decodes_only_intersecting_subblocks(mosaic, monkeypatch):
    raster, _ = mosaic
    decode = czifile.CziSubBlockSegmentData.data
    mosaic_indices = []

    def record_decode(subblock, **options):
        mosaic_indices.append(subblock.directory_entry.mosaic_index)
        return decode(subblock, **options)

    monkeypatch.setattr(czifile.CziSubBlockSegmentData, "data", record_decode)
    raster.read(np.s_[40:, 60:])
    assert mosaic_indices == [2]


def test_overlapping_scenes_are_read_separately(tmp_path):
    subblocks = [Subblock(TILES[0], {"S": 3}), Subblock(TILES[1], {"S": 1, "X": 10})]
    assert np.array_equal(read_scenes(save_czi(tmp_path / "a.czi", subblocks)), TILES[[1, 0]])


def test_plane_indices_can_start_at_nonzero_offset(tmp_path):
    subblocks = [
        Subblock(TILES[2 * channel + z], {"Z": z + 5, "C": channel + 1, "T": 3})
        for channel, z in np.ndindex(2, 2)
    ]
    path = save_czi(tmp_path / "a.czi", subblocks)
    assert open_rasters(path)[0].axes == "CZYX"
    assert np.array_equal(read_scenes(path)[0], TILES.reshape(2, 2, 20, 30))


def test_names_and_spacing_are_read_from_metadata(tmp_path):
    subblocks = [Subblock(TILES[0], {"C": channel, "S": scene}) for channel in (1, 2) for scene in (0, 2)]
    unnamed_raster, named_raster = open_rasters(save_czi(tmp_path / "a.czi", subblocks, METADATA))
    assert (unnamed_raster.scene, named_raster.scene) == ("", "B4")
    assert resolve_raster_channels(named_raster).channel_names == ("Ch1 (DAPI)", "CD3")
    assert named_raster.spacing == PixelSpacing(2.5e-7, 5e-7, "m", "the CZI metadata")


@pytest.mark.parametrize("compression", [0, ZSTD])
@pytest.mark.parametrize("dtype", ["u1", "u2", "f4"])
def test_color_samples_are_in_rgb_order(tmp_path, dtype, compression):
    pixels = (np.dstack(TILES[:3]) // 100).astype(dtype)
    path = save_czi(tmp_path / "a.czi", [Subblock(pixels, compression=compression)])
    assert open_rasters(path)[0].axes == "YXS"
    np.testing.assert_array_equal(read_scenes(path)[0], pixels, strict=True)


def test_mixed_pixel_types_preserve_values(tmp_path):
    planes = [TILES[0].astype("u1"), TILES[1], TILES[2].astype("f4") / 8]
    path = save_czi(
        tmp_path / "a.czi", [Subblock(plane, {"C": channel}) for channel, plane in enumerate(planes)]
    )
    np.testing.assert_array_equal(read_scenes(path)[0], np.stack(planes), strict=True)


@pytest.mark.parametrize(
    ("subblocks", "expected_message"),
    [
        (
            [Subblock(TILES[0], {"C": channel, "Z": z}) for channel, z in [(0, 0), (1, 0), (0, 1)]],
            "tiles are missing",
        ),
        ([Subblock(TILES[0]), Subblock(TILES[1], {"C": 1}, downsampling=2)], "tiles are missing"),
        ([Subblock(TILES[0], downsampling=2)], "tiles are missing"),
        ([Subblock(TILES[0]), Subblock(np.dstack(TILES[:3]), {"C": 1})], "mixes color and grayscale"),
        ([Subblock(TILES[0]), Subblock(TILES[1], {"C": 1}, file_part=1)], "split across files"),
        ([Subblock(TILES[0]), Subblock(TILES[1], {"S": 0})], "no scene index"),
        ([Subblock(TILES[0], compression=1000)], "not supported"),
        ([Subblock(TILES[0], compression=ZSTD + 1)], "uncompressed size"),
        ([], "contains no image"),
    ],
)
def test_incomplete_or_unsupported_image_is_rejected(tmp_path, subblocks, expected_message):
    with pytest.raises(InputError, match=expected_message):
        read_scenes(save_czi(tmp_path / "a.czi", subblocks))


@pytest.mark.parametrize("identifier", [b"ZISRAWSUBBLOCK", b"ZISRAWDIRECTORY", b"ZISRAWMETADATA"])
def test_deleted_segment_is_rejected(tmp_path, identifier):
    path = save_czi(tmp_path / "a.czi", [Subblock(TILES[0])])
    path.write_bytes(path.read_bytes().replace(identifier, b"DELETED".ljust(len(identifier), b"\0")))
    with pytest.raises(InputError, match="damaged"):
        read_scenes(path)


def test_short_subblock_is_rejected(tmp_path):
    path = save_czi(tmp_path / "a.czi", [Subblock(TILES[0])])
    with path.open("r+b") as file:
        file.seek(FILE_HEADER_BYTES + 40)  # The first subblock's data size.
        file.write(TILES[0, :10].nbytes.to_bytes(8, "little"))
    with pytest.raises(InputError, match="does not match its directory entry"):
        read_scenes(path)
