"""Measure contour features on a fixed number of evenly spaced points, which makes them scale-invariant.

A point is the complex number ``x + iy``.
"""

import numpy as np

from nuclens.core.array_types import Array, ColumnTable, LabelArray
from nuclens.core.jit import compile_kernel
from nuclens.measurement.geometry import extract_padded_mask
from nuclens.measurement.object_groups import ObjectGroup

_POINT_COUNT = 64
_SECTOR_COUNT = 8
_PROJECTION_COUNT = 16
_CORNER_CHORD_POINTS = 3
_MIN_CORNER_ANGLE_RAD = np.radians(60)
_MAX_HARMONICS = 10
_MAX_RELATIVE_AREA_ERROR = 0.1
_KERNEL_COLUMNS = (
    "hull_perimeter_ratio",
    "mean_pairwise_distance",
    "polar_spread",
    "corners",
    "box_dimension",
)


def measure_contours(group: ObjectGroup) -> ColumnTable:
    """Return the contour features of each object, from the outer boundary of its topmost component."""
    contours = _sample_contours(group.labels, group.boxes)
    feature_columns = dict(zip(_KERNEL_COLUMNS, _compute_contour_features(contours).T, strict=True))
    return {**feature_columns, "fourier_harmonics": _count_harmonics(contours)}


@compile_kernel
def _sample_contours(labels: LabelArray, boxes: Array) -> Array:
    """Return `_POINT_COUNT` boundary points per object, evenly spaced and centered on their mean."""
    contours = np.empty((len(boxes), _POINT_COUNT), np.complex128)
    for object_index in range(len(boxes)):
        boundary_points = _trace_boundary(extract_padded_mask(labels, boxes[object_index]))
        arc_lengths = np.concatenate(
            (np.zeros(1), np.cumsum(np.abs(boundary_points[1:] - boundary_points[:-1])))
        )
        segment_index = 0
        for point_index in range(_POINT_COUNT):
            arc_length = arc_lengths[-1] * point_index / _POINT_COUNT
            while arc_lengths[segment_index + 1] <= arc_length:
                segment_index += 1
            segment_fraction = (arc_length - arc_lengths[segment_index]) / (
                arc_lengths[segment_index + 1] - arc_lengths[segment_index]
            )
            contours[object_index, point_index] = boundary_points[segment_index] + segment_fraction * (
                boundary_points[segment_index + 1] - boundary_points[segment_index]
            )
        contours[object_index] -= contours[object_index].mean()
    return contours


@compile_kernel
def _trace_boundary(mask: Array) -> Array:
    """Return the midpoints of the outer pixel edges as a closed path, with the object on its right."""
    boundary_points = np.empty(2 * mask.size + 1, np.complex128)
    initial_state = (1, int(mask[1].argmax()), 0, 1)
    row, column, dy, dx = initial_state
    point_count = 0
    while point_count == 0 or (row, column, dy, dx) != initial_state:
        boundary_points[point_count] = complex(column + dy / 2, row - dx / 2)
        point_count += 1
        if mask[row + dy - dx, column + dx + dy]:  # The front-left pixel is foreground, so turn left.
            row += dy - dx
            column += dx + dy
            dy, dx = -dx, dy
        elif mask[row + dy, column + dx]:
            row += dy
            column += dx
        else:
            dy, dx = dx, -dy
    boundary_points[point_count] = boundary_points[0]
    return boundary_points[: point_count + 1]


@compile_kernel
def _compute_contour_features(contours: Array) -> Array:
    """Return the features in `_KERNEL_COLUMNS`, as an array with one row per contour."""
    features = np.empty((len(contours), len(_KERNEL_COLUMNS)))
    directions = np.exp(-1j * np.pi * np.arange(_PROJECTION_COUNT) / _PROJECTION_COUNT)
    turning_angles_rad = np.empty(_POINT_COUNT)
    sector_point_counts = np.empty(_SECTOR_COUNT)
    for object_index, contour in enumerate(contours):
        perimeter = signed_area = distance_sum = 0.0
        sector_point_counts[:] = 0
        for index, point in enumerate(contour):
            perimeter += _compute_norm(point - contour[index - 1])
            signed_area += (contour[index - 1].conjugate() * point).imag / 2
            sector_point_counts[int((np.angle(point) / (2 * np.pi) + 1) * _SECTOR_COUNT) % _SECTOR_COUNT] += 1
            incoming_chord = point - contour[index - _CORNER_CHORD_POINTS]
            outgoing_chord = contour[(index + _CORNER_CHORD_POINTS) % _POINT_COUNT] - point
            turning_angles_rad[index] = abs(np.angle(outgoing_chord * incoming_chord.conjugate()))
            for other_index in range(index % 2, index, 2):
                distance_sum += _compute_norm(point - contour[other_index])
        pair_count = _POINT_COUNT * (_POINT_COUNT - 2) / 4
        features[object_index] = (
            min(_estimate_hull_perimeter(contour, directions) / perimeter, 1),
            distance_sum / pair_count / np.sqrt(4 * abs(signed_area) / np.pi),
            sector_point_counts.std() / sector_point_counts.mean(),
            float(_count_corners(turning_angles_rad)),
            np.log2(_count_occupied_cells(contour, 8) / _count_occupied_cells(contour, 2)) / 2,
        )
    return features


@compile_kernel
def _compute_norm(vector: complex) -> float:
    return float(np.sqrt(vector.real**2 + vector.imag**2))


@compile_kernel
def _estimate_hull_perimeter(contour: Array, directions: Array) -> float:
    """Return the convex hull perimeter of `contour` by Cauchy's formula: pi times the mean width."""
    width_sum = 0.0
    for direction in directions:
        min_projection = max_projection = 0.0
        for point in contour:
            projection = (point * direction).real
            min_projection = min(min_projection, projection)
            max_projection = max(max_projection, projection)
        width_sum += max_projection - min_projection
    return np.pi * width_sum / len(directions)


@compile_kernel
def _count_corners(turning_angles_rad: Array) -> int:
    """Count the runs of consecutive points whose turning angle exceeds `_MIN_CORNER_ANGLE_RAD`."""
    corner_count = 0
    for index in range(_POINT_COUNT):
        corner_count += turning_angles_rad[index] > _MIN_CORNER_ANGLE_RAD >= turning_angles_rad[index - 1]
    return corner_count


@compile_kernel
def _count_occupied_cells(contour: Array, grid_size: int) -> int:
    """Count the cells that contain a point, in a square grid that spans the contour's longer extent."""
    x = contour.real - contour.real.min()
    y = contour.imag - contour.imag.min()
    scale = 0.999999 * grid_size / max(x.max(), y.max())
    is_occupied = np.zeros((grid_size, grid_size), np.bool_)
    for index in range(_POINT_COUNT):
        is_occupied[int(y[index] * scale), int(x[index] * scale)] = True
    return int(is_occupied.sum())


def _count_harmonics(contours: Array) -> Array:
    """Count the elliptic Fourier harmonics that reconstruct a contour within `_MAX_RELATIVE_AREA_ERROR`."""
    harmonic_orders = np.fft.fftfreq(_POINT_COUNT, 1 / _POINT_COUNT)
    power_spectrum = np.abs(np.fft.fft(contours) / _POINT_COUNT) ** 2
    areas = np.pi * np.abs(power_spectrum @ harmonic_orders)
    perimeters = np.abs(contours - np.roll(contours, 1, axis=1)).sum(axis=1)
    residual_power = power_spectrum @ (np.abs(harmonic_orders)[:, None] > np.arange(1, _MAX_HARMONICS))
    # The area between two contours is their length times the normal component of their displacement, which
    # averages 2 / pi of its magnitude.
    area_errors = perimeters[:, None] * np.sqrt(residual_power) * 2 / np.pi
    return np.asarray(1 + (area_errors > _MAX_RELATIVE_AREA_ERROR * areas[:, None]).sum(axis=1))
