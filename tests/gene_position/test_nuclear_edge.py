"""Tests of the correction from an outline to the edge of the nuclear stain."""

import numpy as np
import pytest
from helpers import draw_discs
from scipy import ndimage

from nuclens.gene_position.nuclear_edge import measure_nuclear_edge
from nuclens.gene_position.radial_position import measure_radial_position
from nuclens.gene_position.zones import index_zones

SHAPE = (140, 210)
CENTERS = [(y + 0.3, x + 0.6) for y in (35, 105) for x in (35, 105, 175)]


def measure_edge(outline_diameter_px, blur_px=1, photons=1000):
    """Measure discs of 40 px in outlines of another diameter."""
    stain = ndimage.gaussian_filter((draw_discs(SHAPE, CENTERS, 40)[1] > 0).astype(float), blur_px)
    image = np.random.default_rng(0).poisson(30 + photons * stain).astype(np.float32)
    return measure_nuclear_edge(
        image, index_zones(draw_discs(SHAPE, CENTERS, outline_diameter_px)[1].astype(np.uint32))
    )


@pytest.mark.parametrize(("blur_px", "photons"), [(1, 1000), (2.5, 1000), (1, 25)])
@pytest.mark.parametrize("outline_diameter_px", [37, 43])
def test_edge_does_not_move_with_outline_blur_or_intensity(outline_diameter_px, blur_px, photons):
    edge = measure_edge(outline_diameter_px, blur_px, photons)
    assert outline_diameter_px / 2 + edge.offset_px == pytest.approx(20 + measure_edge(40).offset_px, abs=0.3)
    assert edge.width_px == pytest.approx(blur_px, abs=0.4)


def test_image_without_stain_has_no_edge():
    edge = measure_edge(40, photons=0)
    assert (edge.offset_px, np.isnan(edge.width_px)) == (0, True)


@pytest.mark.parametrize("offset_px", [-2, -0.4, 0.4, 2])
def test_offset_moves_the_boundary_of_a_disc(offset_px):
    radii_px = np.array([10, 20, 27, 31.5])
    mask = draw_discs((81, 81), [(40.3, 40.2)], 60)[1] > 0
    positions = measure_radial_position(mask, (40.3, 40.2) + radii_px[:, None] * [0.6, 0.8], offset_px)
    assert positions["cedt"] == pytest.approx(np.minimum(radii_px / (30 + offset_px), 1) ** 2, abs=0.025)
