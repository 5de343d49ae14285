"""Tests of the radial position measures."""

import numpy as np
import pytest
from helpers import draw_discs

from nuclens.gene_position.radial_position import assign_shells, measure_radial_position


@pytest.fixture
def disc_mask():
    _, labels = draw_discs((121, 121), [(60, 60)], 100)
    return labels > 0


def test_radial_position_matches_analytic_values_in_disc(disc_mask):
    radii_px = np.array([0, 25, 45, 50.2, 53])
    radial_positions = measure_radial_position(disc_mask, 60 + radii_px[:, None] * [0.6, 0.8])
    assert radial_positions["edt_px"] == pytest.approx([50, 25, 5, 0, 0], abs=0.5)
    assert radial_positions["nedt"] == pytest.approx([0, 0.5, 0.9, 1, 1], abs=0.01)
    assert radial_positions["cedt"] == pytest.approx([0, 0.25, 0.81, 1, 1], abs=0.015)


def test_radial_position_ignores_holes(disc_mask):
    disc_mask[50:70, 50:70] = False
    assert measure_radial_position(disc_mask, np.array([[60.0, 60]]))["nedt"] == 0


@pytest.mark.parametrize("scale", [1, 0.25])
@pytest.mark.parametrize("shape_name", ["ellipse", "concave", "square"])
def test_uniform_points_are_equally_distributed_over_shells(shape_name, scale):
    y, x = (np.indices((200, 200)) - 100.3) / scale
    masks = {
        "ellipse": (x / 80) ** 2 + (y / 20) ** 2 < 1,
        "concave": ((x / 60) ** 2 + (y / 40) ** 2 < 1) & (np.hypot(x, y - 40) > 30),
        "square": np.maximum(abs(x), abs(y)) < 30,
    }
    rng = np.random.default_rng(0)
    points = rng.choice(np.argwhere(masks[shape_name]), 5000) + rng.uniform(-0.5, 0.5, (5000, 2))
    shells = assign_shells(measure_radial_position(masks[shape_name], points)["cedt"]).astype(int)
    assert np.bincount(shells)[1:] / 5000 == pytest.approx([0.2] * 5, abs=0.025)
