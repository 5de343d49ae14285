"""Stitching of segmented tiles."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from skimage.measure import label

from nuclens.core.array_types import ResolvedValue
from nuclens.segmentation.base import SegmentationPlan, TileResult
from nuclens.segmentation.tiling import segment_tiles


@given(st.integers(4, 70))
def test_segment_tiles_writes_every_object_once_for_any_tile_size(tile_px):
    rows, columns = np.indices((61, 67))
    expected_labels = (rows // 6 * 20 + columns // 7 + 1).astype(np.int32)
    plan = SegmentationPlan(
        lambda window: TileResult(label(expected_labels[window]).astype(np.int32)),
        ResolvedValue(6, ""),
        tile_px,
        halo_px=12,
        grid_px=1,
    )
    labels = np.zeros(expected_labels.shape, np.uint32)
    assert segment_tiles(plan, labels, worker_count=2).areas.size == len(np.unique(expected_labels))
    assert np.array_equal(label(labels), label(expected_labels))
