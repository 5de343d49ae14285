from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from skimage.measure import label as label_components

from nuclens.corrections import differences
from nuclens.corrections.corrected_labels import CorrectedLabels, Edit
from nuclens.corrections.differences import MaskComparison, list_changes
from nuclens.corrections.edited_masks import EditedMask
from nuclens.corrections.outlines import Outline

FULL_WINDOW = np.s_[0:60, 0:90]
RECTANGLES = st.tuples(
    st.integers(0, 59), st.integers(0, 89), st.integers(1, 50), st.integers(1, 50), st.integers(0, 9)
)


def draw_squares():
    labels = np.zeros((60, 90), np.uint32)
    for index in range(6):
        top, left = 30 * (index // 3) + 5, 30 * (index % 3) + 5
        labels[top : top + 20, left : left + 20] = index + 1
    return labels


def apply_edits(base, edits=()):
    labels, areas = np.unique(base[base > 0], return_counts=True)
    y, x = np.reshape(ndimage.center_of_mass(base > 0, base, labels), (-1, 2)).T
    return CorrectedLabels(base, {"label": labels, "x_px": x, "y_px": y, "area_px": areas}, edits)


def find_edit(labels, mask):
    return MaskComparison(labels, EditedMask(Path("mask"), mask)).build_edit(np.zeros(0, int)).edit


def list_objects(labels):
    return {(labels == label).tobytes() for label in np.unique(labels[labels > 0])}


@given(st.lists(st.lists(RECTANGLES, min_size=1, max_size=4), min_size=1, max_size=3))
def test_successive_edits_reproduce_components_of_each_mask(rectangles_by_edit):
    base = draw_squares()
    edits = []
    for rectangles in rectangles_by_edit:
        previous = apply_edits(base, edits)
        mask = previous[FULL_WINDOW]
        for top, left, height, width, value in rectangles:
            mask[top : top + height, left : left + width] = value
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(differences, "_TILE_PX", 32)
            patch.setattr(differences, "_INITIAL_MARGIN_PX", 2)
            edits.append(find_edit(previous, mask))
        corrected = apply_edits(base, edits)
        expected = label_components(mask, connectivity=2)
        expected[np.bincount(expected.ravel())[expected] < differences.MIN_AREA_PX] = 0
        assert list_objects(corrected[FULL_WINDOW]) == list_objects(expected)
        assert (len(corrected), corrected.conflict_count) == (len(list_objects(expected)), 0)
        for label in set(np.unique(corrected[FULL_WINDOW]).tolist()) - corrected.manual_labels - {0}:
            assert np.array_equal(corrected[FULL_WINDOW] == label, base == label)


def test_renumbered_mask_has_no_changes():
    base = draw_squares()
    assert not list_changes(find_edit(apply_edits(base), np.where(base, 7 - base, 0)))


def test_painting_elsewhere_with_used_label_adds_nucleus():
    base = draw_squares()
    mask = base.copy()
    mask[26:30, 60:70] = 1
    assert list_changes(find_edit(apply_edits(base), mask)) == {7: "added"}


def test_erased_line_splits_nucleus_and_larger_part_keeps_label():
    base = draw_squares()
    mask = base.copy()
    mask[5:25, 10] = 0
    edit = find_edit(apply_edits(base), mask)
    assert list_changes(edit) == {1: "changed", 7: "added"}
    assert apply_edits(base, [edit])[FULL_WINDOW][10, [6, 20]].tolist() == [7, 1]


def test_edit_of_other_segmentation_replaces_trims_and_relabels():
    drawn = Outline(6, 5, 5, np.ones((20, 35), bool))  # It covers nucleus 1 and a quarter of nucleus 2.
    erased = Outline(9, 35, 5, np.ones((20, 32), bool))  # It covers nucleus 4 and a tenth of nucleus 5.
    labels = apply_edits(draw_squares(), [Edit([erased], [drawn])])
    nuclei = labels.list_nuclei()
    assert dict(zip(nuclei["label"], nuclei["area_px"], strict=True)) == {
        2: 300,
        3: 400,
        5: 400,
        6: 400,
        7: 700,
    }
    assert (labels.manual_labels, labels.list_truncated_labels(), labels.conflict_count) == ({7}, [2], 3)


@given(st.integers(0, 30), st.integers(0, 30), st.integers(1, 30), st.sampled_from([1, 2, 4, 8]))
def test_outline_is_drawn_as_in_subsampled_image(top, left, side_px, step):
    outline = Outline(1, 13, 9, np.random.default_rng(0).random((11, 14)) > 0.3)
    image = np.zeros((60, 60), np.uint32)
    image[outline.window] = outline.mask
    window = np.s_[top : top + side_px, left : left + side_px]
    expected = image[window][::step, ::step]
    pixels = np.zeros_like(expected)
    outline.draw_into(pixels, window, 1, step)
    assert np.array_equal(pixels, expected)
