"""Writing of label images."""

import numpy as np
import pytest
import tifffile

from nuclens.io import label_images


def test_write_labels_preserves_ids_above_16_bits(tmp_path):
    labels = np.arange(1, 265**2 + 1, dtype=np.uint32).reshape(265, 265)
    label_images.write_labels(tmp_path / "a.ome.tif", labels, labels.size, None)
    assert np.array_equal(tifffile.imread(tmp_path / "a.ome.tif"), labels)


@pytest.mark.parametrize(
    ("max_label", "expected_dtype"),
    [(65_535, np.uint16), (65_536, np.int32), (2**31 - 1, np.int32), (2**31, np.uint32)],
)
def test_write_labels_avoids_uint32_which_qupath_cannot_read(tmp_path, max_label, expected_dtype):
    label_images.write_labels(tmp_path / "a.ome.tif", np.full((3, 4), max_label, np.uint32), max_label, None)
    labels = tifffile.imread(tmp_path / "a.ome.tif")
    assert (labels.dtype, labels.max()) == (expected_dtype, max_label)
