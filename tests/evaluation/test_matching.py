import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.optimize import linear_sum_assignment

from nuclens import InputError
from nuclens.evaluation import MatchCounts, count_matches, find_overlaps, match_objects

LABEL_IMAGES = arrays(np.uint8, (4, 5), elements=st.integers(0, 5), fill=st.nothing())


def solve_dense_assignment(true_labels, predicted_labels, iou_threshold):
    """Return the reference `MatchCounts` and the total matched IoU, computed from the dense IoU matrix."""
    true_masks = [true_labels == label for label in np.unique(true_labels) if label]
    predicted_masks = [predicted_labels == label for label in np.unique(predicted_labels) if label]
    iou_matrix = np.zeros((len(true_masks), len(predicted_masks)))
    for row, true_mask in enumerate(true_masks):
        for column, predicted_mask in enumerate(predicted_masks):
            iou_matrix[row, column] = (true_mask & predicted_mask).sum() / (true_mask | predicted_mask).sum()
    iou_matrix[iou_matrix < iou_threshold] = 0
    assigned_ious = iou_matrix[linear_sum_assignment((iou_matrix > 0) * 100 + iou_matrix, maximize=True)]
    match_count = np.count_nonzero(assigned_ious)
    match_counts = MatchCounts(match_count, len(predicted_masks) - match_count, len(true_masks) - match_count)
    return match_counts, assigned_ious.sum()


@given(LABEL_IMAGES, LABEL_IMAGES, st.sampled_from([0, 0.1, 0.2, 1 / 3, 0.5, 0.7, 1]))
def test_sparse_matching_equals_dense_assignment(true_labels, predicted_labels, iou_threshold):
    overlaps = find_overlaps(true_labels, predicted_labels)
    expected_counts, expected_total_iou = solve_dense_assignment(true_labels, predicted_labels, iou_threshold)
    assert count_matches(overlaps, iou_threshold) == expected_counts
    assert overlaps.iou[match_objects(overlaps, iou_threshold)].sum() == pytest.approx(expected_total_iou)


def test_object_split_into_equal_halves_matches_once():
    match_counts = count_matches(find_overlaps(np.array([[1, 1]]), np.array([[1, 2]])), 0.5)
    assert match_counts == MatchCounts(1, 1, 0)
    assert (match_counts.precision, match_counts.recall, match_counts.f1, match_counts.jaccard) == (
        0.5,
        1,
        2 / 3,
        0.5,
    )


def test_count_matches_handles_empty_images():
    background = np.zeros((3, 3), int)
    foreground = np.ones((3, 3), int)
    assert count_matches(find_overlaps(background, background)).f1 == 1
    assert count_matches(find_overlaps(foreground, background)).precision == 0
    assert count_matches(find_overlaps(background, foreground)) == MatchCounts(0, 1, 0)


def test_count_matches_handles_many_objects_with_sparse_ids():
    true_labels = np.arange(1, 265**2 + 1).reshape(265, 265)
    assert count_matches(find_overlaps(true_labels, true_labels * 10**9)) == MatchCounts(70_225, 0, 0)


def test_find_overlaps_rejects_mismatched_shapes():
    with pytest.raises(InputError, match="shape"):
        find_overlaps(np.zeros((2, 3), int), np.zeros((3, 2), int))
