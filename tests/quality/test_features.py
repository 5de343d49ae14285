"""Tests of the measurements on which ranking and review depend."""

import numpy as np
from helpers import draw_discs, measure_nuclei
from scipy import ndimage

import nuclens
from nuclens.evaluation.matching import find_best_ious, find_overlaps
from nuclens.measurement.schema import HASH_COLUMN
from nuclens.quality.network_features import (
    measure_network_agreement,
    measure_self_agreement,
    predict_with_network,
)


def compute_outline_hash(labels, image, **options):
    return measure_nuclei(labels, {"a": image}, "a", **options)[HASH_COLUMN].item()


def apply_splitmix64(value):
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    value = (value ^ value >> 27) * 0x94D049BB133111EB % 2**64
    return value ^ value >> 31


def test_network_agreement_matches_reference_iou_across_object_groups():
    image = np.tile(nuclens.simulate_tissue((100, 300), scene="tumour").image, (1, 4))
    prediction = predict_with_network(image)
    shifted_labels = np.roll(prediction.labels, 3, axis=1)
    assert np.allclose(
        measure_network_agreement(shifted_labels, prediction)["network_iou"],
        find_best_ious(find_overlaps(prediction.labels, shifted_labels)),
    )
    np.testing.assert_equal(
        measure_network_agreement(prediction.labels, prediction), measure_self_agreement(prediction)
    )


def test_contact_detects_touching_nuclei_and_focus_detects_blur():
    image, labels = draw_discs((70, 200), [(35, 30), (35, 100), (35, 125)], 30, noise=0)
    sharp_features = measure_nuclei(labels, {"a": image}, "a")
    blurred_features = measure_nuclei(labels, {"a": ndimage.gaussian_filter(image, 4)}, "a")
    assert sharp_features["contact"][0] == 0
    assert 0.1 < sharp_features["contact"][1] < 0.25
    assert sharp_features["focus"][0] > 0.9 > 0.65 > blurred_features["focus"][0]


def test_outline_hash_depends_on_pixels_and_outline_but_not_on_label_or_tiling():
    image = np.arange(1200, dtype=np.uint16).reshape(30, 40)
    labels = np.zeros(image.shape, int)
    labels[12:20, 21:30] = 5
    outline_hash = compute_outline_hash(labels, image)

    # Stored grades are keyed by `outline_hash`, so the hash function must not change.
    pixel_hashes = (
        apply_splitmix64(
            (apply_splitmix64(y + 1) + (x << 32 | int(np.float32(image[y, x]).view(np.uint32)))) % 2**64
        )
        for y, x in np.argwhere(labels).tolist()
    )
    assert outline_hash % 2**64 == sum(pixel_hashes) % 2**64
    assert compute_outline_hash(labels * 9, image.astype(float), tile_px=8) == outline_hash
    assert compute_outline_hash(labels, image + 1) != outline_hash
    assert compute_outline_hash(np.roll(labels, 1), image) != outline_hash
