import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from skimage.measure import label
from skimage.segmentation import clear_border, find_boundaries

import nuclens
from nuclens.evaluation import MatchCounts, prepare_labels, score_labels
from nuclens.masks import read_mask

LABEL_IMAGES = arrays(np.int32, (5, 6), elements=st.integers(0, 4), fill=st.nothing())
LABELS = np.repeat([[0, 0, 1, 1, 2, 2, 0, 0]], 4, axis=0)


@given(LABEL_IMAGES)
def test_gapped_objects_match_published_preprocessing(coarse_labels):
    labels = np.kron(coarse_labels, np.ones((3, 3), np.int32))
    window = np.s_[1:14, 3:17]
    separated_mask = (labels > 0) & ~find_boundaries(labels, connectivity=2, mode="outer")
    expected_labels = label(clear_border(label(separated_mask[window])))
    assert np.array_equal(label(prepare_labels(labels, "gapped", window)), expected_labels)


@given(LABEL_IMAGES, LABEL_IMAGES)
def test_gapped_counts_match_reference_implementation(true_labels, predicted_labels):
    true_ids = set(true_labels.ravel()) - {0}
    predicted_ids = set(predicted_labels.ravel()) - {0}

    def compute_iou(true_id, predicted_id):
        true_mask = true_labels == true_id
        predicted_mask = predicted_labels == predicted_id
        return (true_mask & predicted_mask).sum() / (true_mask | predicted_mask).sum()

    # Negating `predicted_id` makes `max` break IoU ties by the lowest `predicted_id`.
    best_matches = [
        max(
            ((compute_iou(true_id, predicted_id), -predicted_id) for predicted_id in predicted_ids),
            default=(0, 0),
        )
        for true_id in true_ids
    ]
    for threshold, match_counts in score_labels(true_labels, predicted_labels, "gapped").counts.items():
        match_count = len({negated_id for iou, negated_id in best_matches if iou > 0 and iou >= threshold})
        assert match_counts == MatchCounts(
            match_count, len(predicted_ids) - match_count, len(true_ids) - match_count
        )


def test_published_ground_truth_has_3967_nuclei(data):
    true_label_images = [
        prepare_labels(read_mask(path).value, "gapped") for path in (data / "paper-truth").glob("*.tiff")
    ]
    assert (
        sum(
            score_labels(true_labels, true_labels, "gapped").counts[1].tp for true_labels in true_label_images
        )
        == 3967
    )


def test_score_counts_all_error_types():
    true_labels = np.array([[1, 1, 1, 1, 1, 2, 2, 2, 3, 4, 5, 6, 0, 0]])
    predicted_labels = np.array([[1, 1, 1, 1, 0, 2, 3, 4, 5, 5, 5, 0, 0, 6]])
    score = score_labels(true_labels, predicted_labels)
    assert (score.splits, score.merges, score.misses, score.inventions) == (1, 1, 1, 1)
    assert score.counts[0.5] == score.counts[0.8] == MatchCounts(1, 5, 5)
    assert score.counts[0.3] == MatchCounts(3, 3, 3)
    assert score.panoptic_quality == pytest.approx(0.8 / 6)
    assert score.auc == pytest.approx(4 / 5 / 6)
    assert score_labels(true_labels, predicted_labels, "gapped").auc == pytest.approx(0.1 * (3.5 / 2 + 5 / 6))


@pytest.mark.parametrize("protocol", ["standard", "gapped"])
@pytest.mark.parametrize("seed", range(6))
def test_score_is_invariant_to_label_permutation(protocol, seed):
    rng = np.random.default_rng(seed)
    true_labels = nuclens.simulate_tissue((120, 120), seed=seed).labels
    predicted_labels = np.roll(
        np.where(true_labels % 7 == 1, true_labels + 1, true_labels), rng.integers(-3, 4, 2), (0, 1)
    )

    def permute_labels(labels):
        return np.append(0, 1 + 1000 * rng.permutation(labels.max()))[labels]

    def compute_counts(*label_images):
        score = score_labels(*(prepare_labels(labels, protocol) for labels in label_images), protocol)
        return score.counts, score.merges, score.splits

    assert compute_counts(permute_labels(true_labels), permute_labels(predicted_labels)) == compute_counts(
        true_labels, predicted_labels
    )


@pytest.mark.parametrize("protocol", ["Standard", "", None])
def test_unknown_protocol_is_rejected(protocol):
    with pytest.raises(nuclens.UsageError, match="protocol must be"):
        score_labels(LABELS, LABELS, protocol)
    with pytest.raises(nuclens.UsageError, match="protocol must be"):
        prepare_labels(LABELS, protocol)


@pytest.mark.parametrize(
    ("labels", "expected_message"),
    [
        (LABELS > 0, "boolean mask"),
        (LABELS / 2, "dtype float64"),
        (LABELS - 1, "negative label -1"),
        (LABELS[None], "2D"),
        (LABELS[:0], "non-empty"),
        (np.ma.masked_equal(LABELS, 2), "masked"),
        (LABELS.astype(np.uint64) << 62, "Renumber"),
    ],
)
def test_invalid_labels_are_rejected(labels, expected_message):
    for true_labels, predicted_labels in [(LABELS, labels), (labels, LABELS)]:
        with pytest.raises(nuclens.InputError, match=expected_message):
            score_labels(true_labels, predicted_labels)
    with pytest.raises(nuclens.InputError, match=expected_message):
        prepare_labels(labels, "gapped")


@pytest.mark.parametrize("labels", [LABELS.tolist(), LABELS.astype(">u2"), LABELS << 40])
@pytest.mark.parametrize("protocol", ["standard", "gapped"])
def test_label_representation_does_not_change_score(labels, protocol):
    true_labels, predicted_labels = [prepare_labels(np.pad(array, 1), protocol) for array in (LABELS, labels)]
    assert score_labels(true_labels, predicted_labels, protocol).counts[1] == MatchCounts(2, 0, 0)
    assert score_labels(LABELS, labels, protocol).counts[1] == MatchCounts(2, 0, 0)


@pytest.mark.parametrize("mask_value", [True, 256, 0.5, np.arange(1, 5)[:, None]])
def test_area_mask_includes_all_nonzero_pixels(mask_value):
    prepared_labels = prepare_labels(LABELS, "standard", area=(LABELS == 1) * mask_value)
    assert np.array_equal(prepared_labels, LABELS == 1)


def test_window_bounds_follow_numpy_slicing():
    labels = np.pad(LABELS, 2)
    expected_labels = prepare_labels(labels, "gapped", np.s_[0:8, 2:12])
    assert expected_labels.max() == 2
    assert np.array_equal(prepare_labels(labels, "gapped", np.s_[:, -10:99]), expected_labels)
    with pytest.raises(nuclens.UsageError, match="step 1"):
        prepare_labels(labels, "gapped", np.s_[::2, :])
