import numpy as np
import pytest
from helpers import save_tiff
from layouts import read_images

import nuclens

PIXELS = np.random.default_rng(0).integers(1000, size=(2, 2, 8, 9), dtype=np.uint16)
OME_START = (
    '<?xml version="1.0" encoding="UTF-8"?><OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06"'
)


def write_dataset(directory, metadata_name, *, has_reference=True, encoding="utf-8"):
    """Write two wells of two channels, with one file per channel, and the metadata in `metadata_name`."""
    wells = images = ""
    for index, channels in enumerate(PIXELS):
        tiff_data = ""
        for channel, pixels in enumerate(channels):
            name = f"{'abcd'[2 * index + channel]}.ome.tif"
            description = (
                f'{OME_START} UUID="urn:uuid:{name}"><BinaryOnly MetadataFile="{metadata_name}"/></OME>'
            )
            save_tiff(
                directory / name, pixels, description=description if has_reference else None, metadata=None
            )
            uuid = f'<UUID FileName="{name}">urn:uuid:{name}</UUID>'
            tiff_data += f'<TiffData FirstC="{channel}" IFD="0" PlaneCount="1">{uuid}</TiffData>'
        wells += (
            f'<Well Row="1" Column="{index}"><WellSample><ImageRef ID="Image:{index}"/></WellSample></Well>'
        )
        images += (
            f'<Image ID="Image:{index}"><Pixels DimensionOrder="XYCZT" Type="uint16" SizeX="9" '
            'SizeY="8" SizeC="2" SizeZ="1" SizeT="1" PhysicalSizeX="0.4" PhysicalSizeXUnit="µm">'
            f'<Channel Name="CD3"/><Channel Name="DAPI"/>{tiff_data}</Pixels></Image>'
        )
    xml = f'{OME_START} UUID="urn:uuid:metadata"><Plate>{wells}</Plate>{images}</OME>\n'
    (directory / metadata_name).write_text(xml, encoding)


@pytest.mark.parametrize(
    ("metadata_name", "input_name", "options"),
    [
        ("x.companion.ome", "", {}),
        ("x.COMPANION.OME", "", {"has_reference": False}),
        ("x.companion.ome", "x.companion.ome", {"encoding": "utf-8-sig"}),
        ("x.companion.ome", "c.ome.tif", {}),
    ],
)
def test_companion_file_defines_images(tmp_path, metadata_name, input_name, options):
    write_dataset(tmp_path, metadata_name, **options)
    infos, pixels = zip(*read_images(tmp_path / input_name), strict=True)
    np.testing.assert_array_equal(pixels, PIXELS)
    assert [(info.id, info.location.well) for info in infos] == [("x_s0", "B01"), ("x_s1", "B02")]
    assert {(info.channel_names, info.pixel_size_um.value) for info in infos} == {(("CD3", "DAPI"), 0.4)}
    files = nuclens.inspect(tmp_path).files
    assert {path for roles in files.values() for path in roles} == set(tmp_path.iterdir())


@pytest.mark.parametrize("has_reference", [True, False])
@pytest.mark.parametrize("missing_names", ["a", "cd"])
def test_incomplete_dataset_is_rejected_and_not_split(tmp_path, missing_names, has_reference):
    write_dataset(tmp_path, "x.companion.ome", has_reference=has_reference)
    for name in missing_names:
        (tmp_path / f"{name}.ome.tif").unlink()
    inspection = nuclens.inspect(tmp_path)
    assert inspection.images == []
    assert f"not here, such as {missing_names[0]}.ome.tif" in inspection.failures["x"]
