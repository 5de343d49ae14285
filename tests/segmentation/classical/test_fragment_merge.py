import numpy as np
import pytest
from helpers import compute_f1, draw_discs
from skimage.measure import label

from nuclens.segmentation.classical.fragment_merge import LOG_AREA, ShapeModel, merge_fragments


def test_merge_fragments_restores_nuclei_without_merging_neighbors():
    _, true_labels = draw_discs((60, 110), [(30, 30), (30, 59), (30, 88)], 30)
    rows, columns = np.indices(true_labels.shape)
    quadrant_codes = true_labels * (1 + 4 * (rows < 27) + 16 * (columns % 29 < 5))
    fragments = label(quadrant_codes, connectivity=1).astype(np.int32)
    assert fragments.max() > 9
    model = ShapeModel.fit_to_objects([true_labels], 30)
    assert compute_f1(true_labels, merge_fragments(fragments, model), 0.9) == 1


def test_shape_model_fits_area_of_isolated_nuclei():
    centers = [(y, x) for y in range(20, 200, 40) for x in range(20, 200, 40)]
    _, true_labels = draw_discs((200, 200), centers, 24)
    model = ShapeModel.fit_to_objects([true_labels], 18)
    assert np.exp(model.means[LOG_AREA]) == pytest.approx((true_labels == 1).sum())
