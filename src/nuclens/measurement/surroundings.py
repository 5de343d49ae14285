"""Compare each object with its surroundings: contact with other objects, focus and contrast."""

import numpy as np

from nuclens.core.array_types import Array, ColumnTable, LabelArray
from nuclens.core.jit import compile_kernel
from nuclens.measurement.bounding_boxes import LABEL
from nuclens.measurement.interior import compute_bounded_distance_transform, get_sampling_grid
from nuclens.measurement.object_groups import ObjectGroup

EDGE_MARGIN_PX = 32
"""The margin in pixels of an `ObjectGroup` that `measure_edges` requires."""
_NEAR_OFFSET_DIAMETERS = 0.08
_FAR_OFFSET_DIAMETERS = 0.24
_BAND_WIDTH_DIAMETERS = 0.12
_EDGE_COUNT, _CONTACT_COUNT, _NEAR_DIFFERENCE, _FAR_DIFFERENCE = range(4)
_INTERIOR, _INNER_BAND, _BAND, _MINIMUM = range(4)


def measure_edges(group: ObjectGroup, pixels: Array, diameter_px: Array) -> ColumnTable:
    """Return the `contact` and `focus` columns, both in [0, 1].

    `pixels` has the shape of `group.labels`, and `diameter_px` has one value per object. `contact` is the
    fraction of the boundary that adjoins other objects. `focus` is the ratio of the intensity differences
    across the boundary at a short and a long offset, or NaN if the intensity does not decrease toward the
    background.
    """
    far_offsets_px = (_FAR_OFFSET_DIAMETERS * diameter_px).clip(2, EDGE_MARGIN_PX - 1)
    edge_sums = _sum_boundary_edges(group.labels, group.boxes, pixels, far_offsets_px)
    edge_counts, contact_counts, near_differences, far_differences = edge_sums.T
    is_defined = (far_differences > 0) & np.isfinite(far_differences)
    focus = np.divide(
        near_differences, far_differences, out=np.full(len(edge_sums), np.nan), where=is_defined
    )
    return {"contact": contact_counts / np.maximum(edge_counts, 1), "focus": focus.clip(0, 1)}


def measure_surroundings(group: ObjectGroup, pixels: Array) -> ColumnTable:
    """Return the `band_ratio` and `edge_contrast` columns.

    `pixels` must be finite and have the shape of `group.labels`.
    """
    interior_means, inner_band_means, band_means, min_intensities = _measure_zones(
        group.labels, group.boxes, pixels
    ).T
    amplitudes = np.maximum(interior_means - min_intensities, 0)
    inverse_amplitudes = np.divide(1, amplitudes, out=np.zeros(len(amplitudes)), where=amplitudes > 0)
    return {
        "band_ratio": np.where(amplitudes > 0, (band_means - min_intensities) * inverse_amplitudes, 1).clip(
            0, 4
        ),
        "edge_contrast": ((inner_band_means - band_means) * inverse_amplitudes).clip(-2, 2),
    }


@compile_kernel
def _sum_boundary_edges(labels: LabelArray, boxes: Array, pixels: Array, far_offsets_px: Array) -> Array:
    """Count each object's boundary and contact edges. Sum intensity differences at background edges."""
    edge_sums = np.zeros((len(boxes), 4))
    last_row = labels.shape[0] - 1
    last_column = labels.shape[1] - 1
    for index in range(len(boxes)):
        label, top, bottom, left, right = boxes[index]
        near_px = int(far_offsets_px[index] * _NEAR_OFFSET_DIAMETERS / _FAR_OFFSET_DIAMETERS) + 1
        far_px = int(far_offsets_px[index]) + 1
        for row in range(top, bottom):
            for column in range(left, right):
                if labels[row, column] != label or (
                    labels[max(row - 1, 0), column] == label == labels[min(row + 1, last_row), column]
                    and labels[row, max(column - 1, 0)] == label == labels[row, min(column + 1, last_column)]
                ):
                    continue
                for dy, dx in ((0, 1), (1, 0), (0, -1), (-1, 0)):
                    neighbor_label = labels[
                        min(max(row + dy, 0), last_row), min(max(column + dx, 0), last_column)
                    ]
                    if neighbor_label == label:
                        continue
                    edge_sums[index, _EDGE_COUNT] += 1
                    edge_sums[index, _CONTACT_COUNT] += neighbor_label != 0
                    outer_row = row + far_px * dy
                    outer_column = column + far_px * dx
                    inner_row = row - far_px * dy
                    inner_column = column - far_px * dx
                    is_in_bounds = (
                        min(outer_row, outer_column, inner_row, inner_column) >= 0
                        and max(outer_row, inner_row) <= last_row
                        and max(outer_column, inner_column) <= last_column
                    )
                    if is_in_bounds and not neighbor_label and not labels[outer_row, outer_column]:
                        near_inner = float(pixels[row - (near_px - 1) * dy, column - (near_px - 1) * dx])
                        near_outer = float(pixels[row + near_px * dy, column + near_px * dx])
                        far_inner = float(pixels[inner_row + dy, inner_column + dx])
                        far_outer = float(pixels[outer_row, outer_column])
                        edge_sums[index, _NEAR_DIFFERENCE] += near_inner - near_outer
                        edge_sums[index, _FAR_DIFFERENCE] += far_inner - far_outer
    return edge_sums


@compile_kernel
def _measure_zones(labels: LabelArray, boxes: Array, pixels: Array) -> Array:
    """Return the mean intensity of the interior, inner band and outer band, and the minimum intensity."""
    zone_statistics = np.empty((len(boxes), 4))
    for index in range(len(boxes)):
        label = boxes[index, LABEL]
        rows, columns, diameter = get_sampling_grid(labels, boxes[index], _BAND_WIDTH_DIAMETERS)
        label_crop = labels[rows.start : rows.stop : rows.step, columns.start : columns.stop : columns.step]
        pixel_crop = pixels[rows.start : rows.stop : rows.step, columns.start : columns.stop : columns.step]
        band_width = max(_BAND_WIDTH_DIAMETERS * diameter, 1.0)
        max_distance = int(band_width) + 1
        inner_distances = compute_bounded_distance_transform(label_crop == label, max_distance)
        outer_distances = compute_bounded_distance_transform(label_crop != label, max_distance)
        zone_intensity_sums = np.zeros(3)
        zone_pixel_counts = np.zeros(3)
        min_intensity = np.inf
        for row in range(label_crop.shape[0]):
            for column in range(label_crop.shape[1]):
                intensity = float(pixel_crop[row, column])
                is_in_interior = inner_distances[row, column] > 0
                is_in_inner_band = 0 < inner_distances[row, column] <= band_width
                is_in_band = 0 < outer_distances[row, column] <= band_width
                for zone, is_in_zone in enumerate((is_in_interior, is_in_inner_band, is_in_band)):
                    if is_in_zone:
                        zone_intensity_sums[zone] += intensity
                        zone_pixel_counts[zone] += 1
                        min_intensity = min(min_intensity, intensity)
        for zone in (_INTERIOR, _INNER_BAND, _BAND):
            # An object that fills the image has no band pixels.
            source_zone = zone if zone_pixel_counts[zone] else _INTERIOR
            zone_statistics[index, zone] = zone_intensity_sums[source_zone] / zone_pixel_counts[source_zone]
        zone_statistics[index, _MINIMUM] = min_intensity
    return zone_statistics
