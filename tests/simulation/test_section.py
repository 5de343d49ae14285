import numpy as np
import pytest

from nuclens.core.label_operations import measure_typical_diameter
from nuclens.simulation import SCENES
from nuclens.simulation.section import simulate_section


@pytest.mark.parametrize("scene_name", SCENES)
def test_labels_have_requested_diameter_and_bright_foreground(scene_name):
    section = simulate_section(np.random.default_rng(1), (300, 400), 20, scene_name)
    assert 13 < measure_typical_diameter(section.labels) < 30
    assert section.image[section.labels > 0].mean() > 1.3 * section.image[section.labels == 0].mean()
