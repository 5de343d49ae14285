"""The direction in which the edges of an image curve, which shows whether its objects are bright or dark."""

from typing import NamedTuple

import numpy as np

from nuclens.core.array_types import Array

_SIGMA_PX = 1.5
_MAX_ARC_CURVATURE = 0.15
"""The curvature in 1/px above which an edge is a corner, or the outline of a very small object."""


class EdgeBalance(NamedTuple):
    """The fraction of the edges that curve around the dark side, minus that around the bright side.

    `overall` counts all edges, and `arcs` omits corners. `pixel_count` is the effective sample size.
    """

    overall: float
    arcs: float
    pixel_count: float


def remove_noise(pixels: Array) -> Array:
    """Return `pixels` as float32, without hot pixels and smoothed for `compute_edge_balance`."""
    import cv2  # The import is slow, and most inputs do not need it.

    return cv2.GaussianBlur(cv2.medianBlur(np.ascontiguousarray(pixels, np.float32), 3), (0, 0), _SIGMA_PX)


def compute_edge_balance(image: Array) -> EdgeBalance:
    """Average the sign of the isophote curvature, weighted by the fourth power of the gradient magnitude."""
    center = image[1:-1, 1:-1]
    d_x = (image[1:-1, 2:] - image[1:-1, :-2]) / 2
    d_y = (image[2:, 1:-1] - image[:-2, 1:-1]) / 2
    d_xx = image[1:-1, 2:] + image[1:-1, :-2] - 2 * center
    d_yy = image[2:, 1:-1] + image[:-2, 1:-1] - 2 * center
    d_xy = (image[2:, 2:] + image[:-2, :-2] - image[2:, :-2] - image[:-2, 2:]) / 4
    squared_gradients = d_x**2 + d_y**2
    # The curvature is this value divided by the cube of the gradient magnitude.
    scaled_curvatures = d_xx * d_y**2 - 2 * d_xy * d_x * d_y + d_yy * d_x**2
    is_arc = np.abs(scaled_curvatures) < _MAX_ARC_CURVATURE * squared_gradients**1.5
    weights = squared_gradients.astype(np.float64) ** 2
    if not weights.any():
        return EdgeBalance(0, 0, 1)
    weights /= weights.sum()
    votes = weights * np.sign(scaled_curvatures)
    return EdgeBalance(float(votes.sum()), float(votes[is_arc].sum()), float(1 / np.sum(weights**2)))
