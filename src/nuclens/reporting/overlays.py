"""Draw outlines, centroids and heatmaps over the nuclear channel, for visual quality control."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import pandas as pd

from nuclens.core.array_types import Array, LabelArray, Plane, Window
from nuclens.core.filters import fill_no_data
from nuclens.core.windows import get_full_window, get_window_shape, intersect_windows
from nuclens.pipeline.overview import OVERVIEW_SIDE_PX, compute_overview, get_overview_factor
from nuclens.quality.selection import DEFAULT_MIN_QUALITY
from nuclens.reporting.html_output import encode_jpeg

OUTLINE_RGB = (255, 196, 0)
LOW_QUALITY_RGB = (235, 90, 235)
_FIELD_RGB = (70, 200, 255)

_DISPLAY_SIDE_PX = OVERVIEW_SIDE_PX
_DISPLAY_DIAMETER_PX = 40
"""Detail views are magnified until the median nucleus has this diameter."""
_MAX_OUTLINED_SIDE_RATIO = 2.4
"""The maximum ratio of image side to detail view side at which the full image is drawn with outlines."""
_MIN_DETAILED_SIDE_RATIO = 1.8
"""The ratio of image side to detail view side above which detail views are drawn."""
_MAX_DETAIL_OVERLAP = 0.25
"""The maximum fraction of its area that a detail view shares with another."""
_MIN_HEATMAP_NUCLEI = 3000
_MAX_HEATMAP_BINS_PER_AXIS = 140
_MIN_HEATMAP_BIN_DIAMETERS = 5
_CONTRAST_SAMPLE_SIZE = 1 << 17
_CONTRAST_QUANTILES = (0.005, 0.998)
_GAMMA_LOOKUP_TABLE = (255 * np.linspace(0, 1, 2048) ** 0.75).astype(np.uint8)
"""The lookup table for a gamma correction of 0.75, which keeps dim nuclei visible."""


@dataclass(frozen=True)
class Overlay:
    """A part of an image at display size, with a separate layer for its outlines.

    Attributes
    ----------
    window
        The part of the full-resolution image that is shown.
    pixels
        A uint8 image, which is grayscale, or RGB for a heatmap.
    outlines
        An indexed image of the same height and width: 1 on outlines, 2 on low-quality ones, 0 elsewhere.
    """

    caption: str
    window: Window
    pixels: Array
    outlines: Array


def draw_image_overlays(
    nuclear: Plane, labels: Plane, nuclei: pd.DataFrame, overview: Array | None
) -> list[Overlay]:
    """Draw the full image, followed by heatmaps if it has many nuclei, and detail views if it is large.

    Parameters
    ----------
    nuclei
        A table with the columns `label`, `x_px`, `y_px`, `quality` and `diameter_px`.
    overview
        The stored result of `compute_overview` for a slide. If None, it is computed when needed.
    """
    diameter_px = float(nuclei["diameter_px"].median()) if len(nuclei) else 0
    detail_side_px = round(_DISPLAY_SIDE_PX * diameter_px / _DISPLAY_DIAMETER_PX)
    is_low_quality = nuclei["quality"].to_numpy() < DEFAULT_MIN_QUALITY
    low_quality_ids = nuclei["label"].to_numpy()[is_low_quality]
    shape = nuclear.shape
    if max(shape) <= max(_MAX_OUTLINED_SIDE_RATIO * detail_side_px, _DISPLAY_SIDE_PX):
        overlays = [draw_overlay("Full image", nuclear, labels, get_full_window(shape), low_quality_ids)]
    else:
        overview = compute_overview(nuclear) if overview is None else overview
        overlays = [_draw_centroids(overview, nuclei, is_low_quality, shape)]
        if len(nuclei) >= _MIN_HEATMAP_NUCLEI:
            overlays += _draw_heatmaps(nuclei, shape, overview.shape)
    if detail_side_px and max(shape) > _MIN_DETAILED_SIDE_RATIO * detail_side_px:
        for caption, window in _select_detail_windows(nuclei, shape, detail_side_px).items():
            overlays.append(draw_overlay(caption, nuclear, labels, window, low_quality_ids))
    return overlays


def draw_overlay(
    caption: str, nuclear: Plane, labels: Plane, window: Window, low_quality_ids: Sequence[int] | Array = ()
) -> Overlay:
    """Draw `window` of `nuclear` with the outlines of `labels`, and mark those in `low_quality_ids`."""
    is_upsampled = max(get_window_shape(window)) < _DISPLAY_SIDE_PX
    interpolation = cv2.INTER_CUBIC if is_upsampled else cv2.INTER_AREA
    gray = resize_for_display(convert_to_display_gray(nuclear[window]), interpolation)
    window_labels = labels[window]
    is_low_quality = dilate_mask(resize_for_display(np.isin(window_labels, low_quality_ids).view(np.uint8)))
    boundaries = find_boundaries(resize_for_display(window_labels.astype(np.int32)))
    return Overlay(caption, window, gray, boundaries * (1 + is_low_quality))


def write_region_overview(
    path: Path, nuclear: Plane, fields: Sequence[Window], regions: Sequence[Window]
) -> None:
    """Write the downsampled image as JPEG, with rectangles for `fields` and for the numbered `regions`."""
    side_px = 2 * _DISPLAY_SIDE_PX
    downsampling_factor = get_overview_factor(nuclear.shape, side_px)
    rgb = np.dstack([convert_to_display_gray(compute_overview(nuclear, side_px))] * 3)

    def get_corners(window: Window) -> tuple[tuple[int, int], tuple[int, int]]:
        rows, columns = window
        return (columns.start // downsampling_factor, rows.start // downsampling_factor), (
            columns.stop // downsampling_factor,
            rows.stop // downsampling_factor,
        )

    for region_number, region in enumerate(regions, 1):
        (left, top), bottom_right = get_corners(region)
        cv2.rectangle(rgb, (left, top), bottom_right, OUTLINE_RGB, 2)
        cv2.putText(
            rgb, str(region_number), (left + 5, top + 22), cv2.FONT_HERSHEY_SIMPLEX, 0.7, OUTLINE_RGB, 2
        )
    for field in fields:
        cv2.rectangle(rgb, *get_corners(field), _FIELD_RGB, 2)
    path.write_bytes(encode_jpeg(rgb))


def resize_for_display(pixels: Array, interpolation: int = cv2.INTER_NEAREST_EXACT) -> Array:
    """Resize the 2D array `pixels` so that its longer side is `_DISPLAY_SIDE_PX` pixels."""
    size_xy = [max(round(length * _DISPLAY_SIDE_PX / max(pixels.shape)), 1) for length in pixels.shape[::-1]]
    return cv2.resize(pixels, size_xy, interpolation=interpolation)


def convert_to_display_gray(pixels: Array, reference: Array | None = None) -> Array:
    """Convert `pixels` to uint8, with contrast limits from `reference`, which defaults to `pixels`."""
    reference = pixels if reference is None else reference
    sampled_pixels = reference[:: reference.size // _CONTRAST_SAMPLE_SIZE + 1]
    finite_values = sampled_pixels[np.isfinite(sampled_pixels)]
    lower_limit, upper_limit = (
        np.quantile(finite_values, _CONTRAST_QUANTILES).tolist() if finite_values.size else (0, 0)
    )
    shifted_pixels = np.subtract(
        fill_no_data(pixels), lower_limit, dtype=np.result_type(pixels.dtype, np.float32)
    )
    max_index = len(_GAMMA_LOOKUP_TABLE) - 1
    lookup_indices = shifted_pixels * (max_index / (upper_limit - lower_limit or 1))
    return np.asarray(_GAMMA_LOOKUP_TABLE.take(lookup_indices.clip(0, max_index).astype(np.intp)))


def find_boundaries(labels: LabelArray) -> Array:
    """Return a mask of the boundaries of `labels`. They are one pixel wide, even between objects."""
    boundaries = np.zeros(labels.shape, bool)
    boundaries[1:] |= labels[1:] != labels[:-1]
    boundaries[:, 1:] |= labels[:, 1:] != labels[:, :-1]
    return boundaries


def dilate_mask(mask: Array) -> Array:
    """Dilate a uint8 `mask` by one pixel, downward and to the right."""
    return cv2.dilate(mask, np.ones((2, 2), np.uint8))


def _draw_centroids(
    overview: Array, nuclei: pd.DataFrame, is_low_quality: Array, shape: tuple[int, ...]
) -> Overlay:
    """Mark each centroid on `overview`, where outlines are too small. Omit dots that would occlude it."""
    downsampling_factor = get_overview_factor(shape)
    centroid_mask: Array = np.zeros(overview.shape, np.uint8)
    if len(nuclei) < centroid_mask.size / 20:
        rows = (nuclei["y_px"].to_numpy() // downsampling_factor).astype(int)
        columns = (nuclei["x_px"].to_numpy() // downsampling_factor).astype(int)
        centroid_mask[rows, columns] = 1 + is_low_quality
    if len(nuclei) < centroid_mask.size / 40:
        centroid_mask = dilate_mask(centroid_mask)
    caption = "Full image, with a dot on each nucleus" if centroid_mask.any() else "Full image"
    return Overlay(caption, get_full_window(shape), convert_to_display_gray(overview), centroid_mask)


def _draw_heatmaps(
    nuclei: pd.DataFrame, shape: tuple[int, ...], overview_shape: tuple[int, ...]
) -> list[Overlay]:
    """Draw the density and the mean quality of the nuclei. Bins without nuclei are black."""
    bin_side_px = max(
        math.ceil(max(shape) / _MAX_HEATMAP_BINS_PER_AXIS),
        round(_MIN_HEATMAP_BIN_DIAMETERS * nuclei["diameter_px"].median()),
    )
    nucleus_counts, mean_qualities = _bin_nuclei(nuclei, shape, bin_side_px)
    factor = get_overview_factor(shape)
    bin_rows, bin_columns = (
        np.minimum(np.arange(overview_length) * factor, length - 1) // bin_side_px
        for overview_length, length in zip(overview_shape, shape, strict=True)
    )

    def draw_heatmap(caption: str, fractions: Array) -> Overlay:
        bgr = cv2.applyColorMap((255 * fractions.clip(0, 1)).astype(np.uint8), cv2.COLORMAP_VIRIDIS)
        rgb = (bgr[..., ::-1] * (nucleus_counts > 0)[..., None])[bin_rows][:, bin_columns]
        return Overlay(caption, get_full_window(shape), rgb, np.zeros(overview_shape, np.uint8))

    max_count = np.quantile(nucleus_counts[nucleus_counts > 0], 0.99)
    max_density = max_count / bin_side_px**2 * 100_000
    density_caption = f"Density, from 0 (purple) to {max_density:.0f} nuclei per 100,000 px (yellow)"
    return [
        draw_heatmap(density_caption, nucleus_counts / max_count),
        draw_heatmap("Mean quality, from 0 (purple) to 1 (yellow)", mean_qualities),
    ]


def _bin_nuclei(nuclei: pd.DataFrame, shape: tuple[int, ...], bin_side_px: int) -> tuple[Array, Array]:
    """Return the count and the mean quality of the nuclei in each square bin, as 2D arrays."""
    grid_shape = [math.ceil(length / bin_side_px) for length in shape]
    bin_indices = _find_bin_indices(nuclei, bin_side_px, grid_shape[1])
    bin_count = math.prod(grid_shape)
    nucleus_counts = np.bincount(bin_indices, minlength=bin_count).reshape(grid_shape)
    quality_sums = np.bincount(bin_indices, nuclei["quality"], bin_count).reshape(grid_shape)
    return nucleus_counts, quality_sums / np.maximum(nucleus_counts, 1)


def _find_bin_indices(nuclei: pd.DataFrame, bin_side_px: int, bins_per_row: int) -> Array:
    bin_rows = nuclei["y_px"].to_numpy() // bin_side_px
    bin_columns = nuclei["x_px"].to_numpy() // bin_side_px
    return np.asarray((bin_rows * bins_per_row + bin_columns).astype(np.int32))


def _select_detail_windows(nuclei: pd.DataFrame, shape: tuple[int, ...], side_px: int) -> dict[str, Window]:
    """Return distinct square windows by caption. Each is centered on the nuclei of one representative bin."""
    nucleus_counts, mean_qualities = _bin_nuclei(nuclei, shape, side_px)
    bins_by_density = np.argsort(-nucleus_counts.ravel(), kind="stable")[: np.count_nonzero(nucleus_counts)]
    bin_indices = _find_bin_indices(nuclei, side_px, nucleus_counts.shape[1])

    def get_centered_slice(center: float, length: int) -> slice:
        start = max(min(int(center) - side_px // 2, length - side_px), 0)
        return slice(start, min(start + side_px, length))

    def get_bin_window(bin_index: int) -> Window:
        y, x = nuclei.loc[bin_indices == bin_index, ["y_px", "x_px"]].mean()
        return get_centered_slice(y, shape[0]), get_centered_slice(x, shape[1])

    densest_window = get_bin_window(bins_by_density[0])
    windows = {"Highest density": densest_window}
    if len(nuclei) >= _MIN_HEATMAP_NUCLEI:
        # The sparsest quarter is excluded, because the mean quality of a few objects is noisy.
        dense_bins = bins_by_density[: len(bins_by_density) * 3 // 4 + 1]
        worst_window = get_bin_window(dense_bins[mean_qualities.ravel()[dense_bins].argmin()])
        if _is_distinct(worst_window, [densest_window]):
            windows["Lowest quality"] = worst_window
        else:
            windows = {"Lowest quality, and high density": worst_window}
    density_ranks = np.arange(len(bins_by_density))
    ranks_from_median = np.argsort(np.abs(density_ranks - len(density_ranks) // 2), kind="stable")
    for window in map(get_bin_window, bins_by_density[ranks_from_median[: len(density_ranks) // 2 + 1]]):
        if _is_distinct(window, windows.values()):
            return windows | {"Typical density": window}
    return windows


def _is_distinct(window: Window, other_windows: Iterable[Window]) -> bool:
    """Return whether each of `other_windows` covers at most `_MAX_DETAIL_OVERLAP` of `window`."""
    overlap_shapes = (get_window_shape(intersect_windows(window, other)) for other in other_windows)
    overlap_areas = (max(height, 0) * max(width, 0) for height, width in overlap_shapes)
    return max(overlap_areas) <= _MAX_DETAIL_OVERLAP * math.prod(get_window_shape(window))
