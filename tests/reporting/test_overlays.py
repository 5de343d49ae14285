from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from helpers import draw_discs

from nuclens.reporting.overlays import draw_image_overlays, draw_overlay


def test_draw_overlay_aligns_outlines_with_nuclei():
    image, labels = draw_discs((100, 100), [(50, 60)], 20, noise=0)
    overlay = draw_overlay("", image, labels, (slice(30, 70), slice(30, 90)))
    np.testing.assert_allclose(
        np.argwhere(overlay.outlines).mean(0), np.argwhere(overlay.pixels > 150).mean(0), atol=1.5
    )


def draw_simulated_overlays(x_px, y_px, quality, side_px):
    """Draw a blank square image with nuclei of 10 px at the given centroids."""
    nuclei = pd.DataFrame({"x_px": x_px, "y_px": y_px, "quality": quality, "diameter_px": 10})
    pixels = np.zeros((side_px, side_px), np.uint16)
    return draw_image_overlays(pixels, pixels, nuclei.assign(label=nuclei.index + 1), None)


def test_overview_dots_have_color_of_their_quality():
    overview = draw_simulated_overlays([100, 400, 800], [200, 600, 900], [0.49, 0.5, 0.9], 1120)[0]
    assert overview.outlines[[100, 300, 450], [50, 200, 400]].tolist() == [2, 1, 1]


@pytest.mark.parametrize("worst_center_px", [210, 490, 770])
def test_close_ups_are_distinct_and_include_lowest_quality(worst_center_px):
    rng = np.random.default_rng(0)
    x_px, y_px = np.concatenate([rng.uniform(0, 980, (3000, 2)), rng.uniform(140, 280, (200, 2))]).T
    quality = np.where(np.maximum(abs(x_px - worst_center_px), abs(y_px - worst_center_px)) < 70, 0.1, 0.9)
    x_px = np.append(x_px, rng.uniform(worst_center_px - 70, worst_center_px + 70, 30))
    y_px = np.append(y_px, rng.uniform(worst_center_px - 70, worst_center_px + 70, 30))
    close_ups = draw_simulated_overlays(x_px, y_px, np.append(quality, [0.1] * 30), 980)[3:]
    centers = {view.caption: np.array([span.start + 70 for span in view.window]) for view in close_ups}
    assert len(centers) >= 2
    assert all(np.abs(first - second).max() >= 70 for first, second in combinations(centers.values(), 2))
    (worst_center,) = [center for caption, center in centers.items() if "Lowest quality" in caption]
    assert np.abs(worst_center - worst_center_px).max() < 20
