from dataclasses import fields

import numpy as np
import pytest
from helpers import compute_f1, draw_discs

import nuclens
from nuclens.segmentation.classical.algorithms import CLASSICAL_ALGORITHMS
from nuclens.segmentation.classical.segmenter import ClassicalSegmenter
from nuclens.segmentation.network.runtime import load_network

PUBLIC_SETTINGS = {
    "fiji-like": "threshold=li,correction=1.0,blur=0.03,smallest=0.35,largest=4.0,tolerance=0.015",
    "cellprofiler-like": "threshold=li,correction=1.1,blur=0.03,smallest=0.35,largest=4.0,"
    "declump=shape,spacing=0.45",
    "qupath-like": "threshold=li,correction=0.5,blur=0.18,smallest=0.35,largest=4.0,"
    "background=1.5,tolerance=0.035",
    "multistage": "threshold=li,correction=0.9,blur=0.03,smallest=0.35,largest=4.0,"
    "background=1.5,smoothing=0.16",
}
"""Default settings by method. CLI commands and stored runs use the names; cache keys use order and values."""


@pytest.mark.parametrize("method", PUBLIC_SETTINGS)
def test_setting_names_and_identity_are_stable(method):
    expected_settings = dict(pair.split("=") for pair in PUBLIC_SETTINGS[method].split(","))
    algorithm = CLASSICAL_ALGORITHMS[method]()
    assert [field.name for field in fields(algorithm)] == list(expected_settings)
    assert algorithm.PARAMETER_GRID.keys() <= expected_settings.keys()
    assert list(ClassicalSegmenter(method, algorithm).identity.items()) == [
        ("method", method),
        *expected_settings.items(),
        ("sizes", load_network("sizes").digest),
    ]


@pytest.mark.parametrize("method", CLASSICAL_ALGORITHMS)
@pytest.mark.parametrize("diameter_px", [12, 30, 90])
def test_default_settings_scale_with_diameter(method, diameter_px):
    centers = diameter_px * np.array([(1.5, 1.5), (1.5, 2.4), (4, 2), (4, 5), (1.5, 5)])
    image, true_labels = draw_discs((6 * diameter_px, 7 * diameter_px), centers, diameter_px)
    assert compute_f1(true_labels, nuclens.segment(image, method=method).labels, 0.6) == 1
    tiled_result = nuclens.segment(image * 0.001 + 5, method=method, tile_px=2 * diameter_px + 9)
    assert compute_f1(true_labels, tiled_result.labels, 0.6) == 1


@pytest.mark.parametrize("method", CLASSICAL_ALGORITHMS)
def test_background_image_has_no_objects(method):
    for image in (
        np.zeros((200, 200)),
        np.random.default_rng(0).normal(size=(300, 300)),
        np.full((9, 9), np.nan),
    ):
        assert not nuclens.segment(image, method=method).labels.any()
