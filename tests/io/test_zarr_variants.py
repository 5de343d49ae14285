import numpy as np
import pytest
import zarr
from helpers import create_ome_zarr, draw_discs, save_ome_tiff

import nuclens
from nuclens.masks import read_mask

IMAGE, LABELS = draw_discs((128, 192), [(30, 30), (90, 128), (30, 160), (100, 40)], 26)
AXES = [
    {"name": "c", "type": "channel"},
    *({"name": name, "type": "space", "unit": "micrometer"} for name in "yx"),
]


def write_pyramid(path, pixels, level_count, labels=("DAPI", "CD3"), zarr_format=3, **array_options):
    """Write `pixels` of shape (C, Y, X) in files of 64 x 64 px, and return the full-resolution array."""
    datasets = [{"path": str(level)} for level in range(level_count)]
    metadata = {
        "multiscales": [{"axes": AXES, "datasets": datasets}],
        "omero": {"channels": [{"label": label} for label in labels]},
    }
    group = zarr.create_group(
        path, zarr_format=zarr_format, attributes={"ome": metadata} if zarr_format == 3 else metadata
    )
    for level in range(level_count):
        data = pixels[:, :: 2**level, :: 2**level]
        group.create_array(str(level), data=data, **{"chunks": (1, 64, 64)} | array_options)
    return group["0"]


@pytest.mark.parametrize(
    "storage",
    [{"zarr_format": 2}, {"zarr_format": 3}, {"chunks": (1, 32, 32), "shards": (1, 64, 64)}],
    ids=["v2", "v3", "sharded"],
)
@pytest.mark.parametrize("channel", [0, 1])
@pytest.mark.parametrize(("level_count", "expected_evidence"), [(2, "coarser level"), (1, "cut off")])
def test_absent_chunk_with_evidence_of_signal_is_rejected(
    tmp_path, storage, channel, level_count, expected_evidence
):
    path = tmp_path / "a.zarr"
    array = write_pyramid(path, np.stack([IMAGE, IMAGE]), level_count, **storage)
    assert nuclens.inspect(path).failures == {}
    (path / "0" / array.metadata.encode_chunk_key((channel, 1, 2))).unlink()
    assert expected_evidence in nuclens.inspect(path).failures["a"]


@pytest.mark.parametrize("level_count", [1, 2])
def test_empty_chunks_are_background(tmp_path, level_count):
    image, labels = draw_discs((256, 256), [(64 - 30, 30), (200, 200)], 60)
    pixels = np.stack([image * (labels > 0), 0 * image])
    array = write_pyramid(tmp_path / "a.zarr", pixels, level_count)
    assert array.nchunks_initialized < array.nchunks / 2
    assert nuclens.inspect(tmp_path).failures == {}


def test_unscanned_tile_is_accepted_if_coarser_level_confirms_it(tmp_path):
    pixels = np.stack([IMAGE, IMAGE])
    pixels[:, 64:, 64:128] = 0
    write_pyramid(tmp_path / "a.zarr", pixels, 2)
    assert nuclens.inspect(tmp_path).failures == {}


def test_incomplete_mask_is_rejected(tmp_path):
    array = create_ome_zarr(tmp_path / "a.zarr", LABELS.shape, (64, 64))
    array[:] = LABELS
    (tmp_path / "a.zarr" / "0" / array.metadata.encode_chunk_key((1, 2))).unlink()
    with pytest.raises(nuclens.InputError, match="incomplete"):
        read_mask(tmp_path / "a.zarr")


@pytest.mark.parametrize(
    ("labels", "expected_names"), [((0, 1), ("0", "1")), ((405, None), ("405", "channel_1"))]
)
def test_numeric_channel_labels_are_text(tmp_path, labels, expected_names):
    write_pyramid(tmp_path / "a.zarr", np.stack([IMAGE, IMAGE]), 1, labels)
    assert nuclens.inspect(tmp_path, channel=1).images[0].channel_names == expected_names


@pytest.mark.parametrize("output", ["physical", {"name": "physical"}])
@pytest.mark.parametrize("has_translation", [False, True])
def test_version_0_6_is_read_in_its_physical_coordinate_system(tmp_path, output, has_translation):
    transformation = {"type": "scale", "scale": [1, 0.4, 0.4]}
    if has_translation:
        transformation = {
            "type": "sequence",
            "transformations": [transformation, {"type": "translation", "translation": [0, 5, 5]}],
        }
    multiscale = {
        "coordinateSystems": [{"name": "atlas", "axes": AXES[::-1]}, {"name": "physical", "axes": AXES}],
        "datasets": [
            {
                "path": "0",
                "coordinateTransformations": [transformation | {"input": {"path": "0"}, "output": output}],
            }
        ],
        "coordinateTransformations": [
            {"type": "scale", "scale": [1, 9, 9], "input": output, "output": {"name": "atlas"}}
        ],
    }
    group = zarr.create_group(
        tmp_path / "a.zarr", attributes={"ome": {"version": "0.6", "multiscales": [multiscale]}}
    )
    group.create_array("0", data=IMAGE[None])
    (image,) = nuclens.inspect(tmp_path).images
    assert (image.shape, image.pixel_size_um.value) == (IMAGE.shape, 0.4)


@pytest.mark.parametrize("pixel_size_um", [1.0, None])
def test_export_keeps_pixel_size_of_one_or_unknown(tmp_path, pixel_size_um):
    path = save_ome_tiff(tmp_path / "a.ome.tif", IMAGE, "YX")
    run = nuclens.segment(path, tmp_path / "run", method="fiji-like", pixel_size_um=pixel_size_um)
    (exported_path,) = nuclens.export(run, "ome-zarr", tmp_path / "export")
    assert nuclens.inspect(exported_path).images[0].pixel_size_um.value == pixel_size_um
