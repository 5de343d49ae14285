"""Operations on the outline network's packed maps."""

import numpy as np
from scipy import ndimage

from nuclens.segmentation.network.inference import predict_with_mirroring
from nuclens.segmentation.network.label_decoder import _advance_positions


def pack_maps(maps):
    """Convert maps of shape (3, rows, columns) to the network's layout of (12, rows / 2, columns / 2)."""
    packed_row_count = maps.shape[1] // 2
    return (
        maps.reshape(3, packed_row_count, 2, -1, 2).transpose(0, 2, 4, 1, 3).reshape(12, packed_row_count, -1)
    )


def test_mirrored_prediction_is_transformed_back_before_averaging():
    def predict_gradient(image):
        """Return maps that are equivariant under reflection, so that mirroring does not change them."""
        return pack_maps(np.stack([image, *np.gradient(image)]))

    image = np.random.default_rng(0).normal(size=(32, 48)).astype(np.float32)
    np.testing.assert_allclose(
        predict_with_mirroring(predict_gradient, image), predict_gradient(image), atol=1e-6
    )


def test_advance_positions_interpolates_vectors_bilinearly():
    rng = np.random.default_rng(0)
    maps = rng.uniform(-1, 1, (3, 20, 30)).astype(np.float32)
    positions = rng.uniform([[0], [0]], [[19], [29]], (2, 200)).astype(np.float32)
    expected = positions + [
        2 * ndimage.map_coordinates(component, positions, order=1) for component in maps[1:]
    ]
    _advance_positions(pack_maps(maps), (20, 30), *positions)
    np.testing.assert_allclose(positions, expected, atol=1e-4)
