"""Draw the thumbnails from which a reviewer grades one nucleus."""

import cv2
import numpy as np

from nuclens.core.array_types import Array
from nuclens.reporting.overlays import OUTLINE_RGB, convert_to_display_gray, dilate_mask, find_boundaries
from nuclens.review_server.session import NucleusCrop

_THUMBNAIL_SIDE_PX = 400
_DETAIL_SIDE_RATIO = 1.6
"""The side of a detail view, relative to the longer side of the nucleus's bounding box."""
_MIN_EXTENT_PX = 6
_NEIGHBOR_RGB = (70, 140, 200)
_ELLIPSE_RGB = (0, 220, 255)
_MASK_GRAY = np.uint8(110)
_PIXEL_VARIANCE = 1 / 12
"""The variance of a uniform distribution over the width of one pixel."""


def draw_thumbnails(crop: NucleusCrop) -> dict[str, Array]:
    """Return four square RGB images of the nucleus in `crop`, by the id of their element on the page.

    `outline` and `raw` show the nucleus with and without its outline. `mask` shows its mask with the
    ellipse that has the same second moments. `surroundings` shows the full crop with all outlines.
    """
    points_xy = np.argwhere(crop.labels == crop.label)[:, ::-1]
    center_xy = (points_xy.min(0) + points_xy.max(0)) / 2
    extent_px = int(np.ptp(points_xy, axis=0).max()) + 1
    detail_side_px = _DETAIL_SIDE_RATIO * max(extent_px, _MIN_EXTENT_PX)

    detail_gray = convert_to_display_gray(crop.nuclear, _crop_square(crop.nuclear, center_xy, detail_side_px))
    raw_rgb, detail_labels = _warp_to_thumbnail(detail_gray, crop.labels, center_xy, detail_side_px)
    mask = detail_labels == crop.label
    outline_rgb = raw_rgb.copy()
    _draw_thick_outline(outline_rgb, mask)
    mask_rgb = np.dstack([_MASK_GRAY * mask] * 3)
    _draw_moment_ellipse(mask_rgb, points_xy - center_xy, _THUMBNAIL_SIDE_PX / detail_side_px)

    surroundings_rgb, surrounding_labels = _warp_to_thumbnail(
        convert_to_display_gray(crop.nuclear), crop.labels, center_xy, max(crop.labels.shape)
    )
    surroundings_rgb[find_boundaries(surrounding_labels)] = _NEIGHBOR_RGB
    _draw_thick_outline(surroundings_rgb, surrounding_labels == crop.label)
    return {"outline": outline_rgb, "raw": raw_rgb, "mask": mask_rgb, "surroundings": surroundings_rgb}


def _draw_thick_outline(rgb: Array, mask: Array) -> None:
    rgb[dilate_mask(find_boundaries(mask).view(np.uint8)).view(bool)] = OUTLINE_RGB


def _draw_moment_ellipse(rgb: Array, offsets_xy: Array, scale: float) -> None:
    """Draw the moment ellipse of the pixels at `offsets_xy` from the center, magnified by `scale`."""
    variances, eigenvectors = np.linalg.eigh(np.cov(offsets_xy.T, bias=True) + _PIXEL_VARIANCE * np.eye(2))
    centroid_xy = offsets_xy.mean(0) * scale + (_THUMBNAIL_SIDE_PX - 1) / 2
    axis_lengths_px = 4 * scale * np.sqrt(variances)
    angle_degrees = float(np.degrees(np.arctan2(eigenvectors[1, 0], eigenvectors[0, 0])))
    ellipse = (centroid_xy.tolist(), axis_lengths_px.tolist(), angle_degrees)
    cv2.ellipse(rgb, ellipse, _ELLIPSE_RGB, 2, cv2.LINE_AA)


def _crop_square(pixels: Array, center_xy: Array, side_px: float) -> Array:
    columns, rows = (
        slice(max(round(center - side_px / 2), 0), round(center + side_px / 2) + 1) for center in center_xy
    )
    return pixels[rows, columns]


def _warp_to_thumbnail(gray: Array, labels: Array, center_xy: Array, side_px: float) -> tuple[Array, Array]:
    """Resample a square of `gray`, as RGB, and of `labels`. Both results are 0 outside the arrays."""
    scale = _THUMBNAIL_SIDE_PX / side_px
    transform = np.column_stack([scale * np.eye(2), (_THUMBNAIL_SIDE_PX - 1) / 2 - scale * center_xy])
    thumbnail_size_px = (_THUMBNAIL_SIDE_PX, _THUMBNAIL_SIDE_PX)
    warped_gray = cv2.warpAffine(gray, transform, thumbnail_size_px, flags=cv2.INTER_CUBIC)
    warped_labels = cv2.warpAffine(
        labels.astype(float), transform, thumbnail_size_px, flags=cv2.INTER_NEAREST
    )
    return np.dstack([warped_gray] * 3), warped_labels
