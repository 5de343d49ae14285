"""Tests of fusing the outlines of several methods."""

import numpy as np
import pytest
from helpers import compute_f1, draw_discs

import nuclens
from nuclens.quality.fusion import fuse_labels


def test_fuse_labels_selects_best_non_overlapping_candidates():
    _, true_labels = draw_discs((40, 120), [(20, 20), (20, 38), (20, 90)], 18)
    merged_labels = np.minimum(true_labels, 1) + (true_labels == 3)
    split_labels = true_labels.copy()
    split_labels[20:][split_labels[20:] == 3] = 4
    fused_labels = fuse_labels(
        [merged_labels, split_labels], [np.array([0.1, 0.9]), np.array([0.8, 0.7, 0.2, 0.2])]
    )
    assert compute_f1(true_labels, fused_labels, 1) == 1
    assert not fuse_labels([merged_labels], [np.array([0.01, 0.0])]).any()


def test_fusion_outperforms_its_members_and_is_stable_under_tiling():
    simulated_tissue = nuclens.simulate_tissue((256, 256), scene="tumour", seed=5)
    member_methods = ["fiji-like", "qupath-like:blur=0.15"]
    fusion_method = "fuse:" + "+".join(member_methods)
    untiled_segmentation = nuclens.segment(simulated_tissue.image, method=fusion_method)
    tiled_segmentation = nuclens.segment(simulated_tissue.image, method=fusion_method, tile_px=128)
    member_f1s = [
        compute_f1(simulated_tissue.labels, nuclens.segment(simulated_tissue.image, method=member).labels)
        for member in member_methods
    ]
    assert compute_f1(simulated_tissue.labels, untiled_segmentation.labels) > max(member_f1s)
    assert compute_f1(untiled_segmentation.labels, tiled_segmentation.labels, 0.9) > 0.9


def test_fusion_returns_no_nuclei_for_blank_image():
    assert nuclens.segment(np.zeros((50, 50)), method="fuse").nuclei.empty


def test_fusion_rejects_single_method(tissue):
    with pytest.raises(nuclens.UsageError, match="two methods or more"):
        nuclens.segment(tissue.image, method="fuse:network")
