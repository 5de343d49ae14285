"""Pack candidate nuclei into an image and rasterize their labels.

A nucleus is a record of `layout.NUCLEUS_DTYPE`.
"""

import numpy as np

from nuclens.core.array_types import Array, FloatArray, LabelArray, Shape
from nuclens.core.jit import compile_kernel

_BACKGROUND_COST = 9
"""The cost of a background pixel. It exceeds every return value of `compute_assignment_cost`."""
_MIN_VISIBLE_FRACTION = 0.4
"""The minimum area fraction, unoccluded and inside the image, at which a nucleus can be annotated."""


@compile_kernel
def compute_normalized_radius(nucleus: Array, row: int, column: int) -> float:
    """Return the distance of a pixel from the center of `nucleus`, scaled to 1 on its outline."""
    y = row - nucleus["row"]
    x = column - nucleus["column"]
    major_coordinate = (x * nucleus["cos_angle"] + y * nucleus["sin_angle"]) / nucleus["semi_major_px"]
    minor_coordinate = (y * nucleus["cos_angle"] - x * nucleus["sin_angle"]) / nucleus["semi_minor_px"]
    clipped_coordinate = min(max(major_coordinate, -1.3), 1.3)
    minor_coordinate -= nucleus["curvature"] * (clipped_coordinate * clipped_coordinate - 0.25)
    minor_coordinate /= 1 + nucleus["taper"] * clipped_coordinate
    radius = np.sqrt(major_coordinate * major_coordinate + minor_coordinate * minor_coordinate) + 1e-6
    if radius > 2:
        return float(radius)
    direction = complex(major_coordinate / radius, minor_coordinate / radius)
    phasor = direction * direction
    outline_radius = 1 + 0.15 * nucleus["squareness"] * phasor.imag**2
    amplitudes = nucleus["harmonics"]
    for harmonic_index in range(3):
        phasor *= direction
        outline_radius += (
            amplitudes[2 * harmonic_index] * phasor.real + amplitudes[2 * harmonic_index + 1] * phasor.imag
        )
    return float(radius / outline_radius)


@compile_kernel
def get_bounding_ranges(nucleus: Array, shape: tuple[int, ...], margin_px: float) -> tuple[range, range]:
    """Return the rows and columns that enclose `nucleus` and a margin, clipped to `shape`."""
    major_px = 1.25 * nucleus["semi_major_px"]
    minor_px = (1.3 + abs(nucleus["curvature"])) * nucleus["semi_minor_px"]
    half_height = np.hypot(major_px * nucleus["sin_angle"], minor_px * nucleus["cos_angle"]) + margin_px
    half_width = np.hypot(major_px * nucleus["cos_angle"], minor_px * nucleus["sin_angle"]) + margin_px
    row = nucleus["row"]
    column = nucleus["column"]
    return (
        range(max(int(row - half_height), 0), min(int(row + half_height) + 2, shape[0])),
        range(max(int(column - half_width), 0), min(int(column + half_width) + 2, shape[1])),
    )


@compile_kernel
def compute_assignment_cost(nucleus: Array, normalized_radius: float, occlusion: float) -> float:
    """Return the cost of assigning a pixel to `nucleus`. The lowest-cost nucleus labels the pixel."""
    return float(normalized_radius + occlusion * nucleus["z_order"] * min(4 * (1 - normalized_radius), 1))


@compile_kernel
def pack_nuclei(cross_sections: Array, shape: Shape, step_px: int) -> Array:
    """Return the mask of the candidates that are accepted when they are inserted in order.

    `cross_sections` has shape (candidates, planes), with zero-length axes where a nucleus does not intersect
    a plane. A candidate is rejected if its center is occupied, or if its overlap with accepted nuclei,
    sampled every `step_px`, exceeds its `max_overlap_fraction`.
    """
    labels = np.zeros((cross_sections.shape[1], *shape), np.int32)
    is_accepted = np.zeros(len(cross_sections), np.bool_)
    for index in range(len(cross_sections)):
        plane_indices = np.flatnonzero(cross_sections[index]["semi_major_px"])
        overlap_budget = 0.0
        for plane_index in plane_indices:
            nucleus = cross_sections[index, plane_index]
            row = min(max(int(nucleus["row"]), 0), shape[0] - 1)
            column = min(max(int(nucleus["column"]), 0), shape[1] - 1)
            max_overlap_px = (
                nucleus["max_overlap_fraction"] * np.pi * nucleus["semi_major_px"] * nucleus["semi_minor_px"]
            )
            overlap_budget += max_overlap_px / step_px**2
            if labels[plane_index, row, column]:
                overlap_budget = -np.inf
        for plane_index in plane_indices:
            if overlap_budget >= 0:
                overlap_budget = _subtract_overlap(
                    overlap_budget,
                    cross_sections[index, plane_index],
                    cross_sections[:, plane_index],
                    labels[plane_index],
                    step_px,
                )
        is_accepted[index] = overlap_budget >= 0
        if not is_accepted[index]:
            continue
        for plane_index in plane_indices:
            rows, columns = get_bounding_ranges(cross_sections[index, plane_index], shape, 0.0)
            for row in rows:
                for column in columns:
                    if compute_normalized_radius(cross_sections[index, plane_index], row, column) < 1:
                        labels[plane_index, row, column] = index + 1
    return is_accepted


@compile_kernel
def rasterize_nuclei(nuclei: Array, shape: Shape, occlusion: float) -> tuple[LabelArray, FloatArray]:
    """Return the int32 labels, and the two lowest assignment costs per pixel, of shape (2, rows, columns).

    With an `occlusion` of 0, overlapping nuclei are separated at equal normalized radii. With a higher value,
    the nucleus with the lower `z_order` retains more of its shape.
    """
    labels = np.zeros(shape, np.int32)
    costs = np.full((2, *shape), _BACKGROUND_COST, np.float32)
    for index in range(len(nuclei)):
        rows, columns = get_bounding_ranges(nuclei[index], shape, 0.0)
        for row in rows:
            for column in columns:
                normalized_radius = compute_normalized_radius(nuclei[index], row, column)
                if normalized_radius >= 1:
                    continue
                cost = compute_assignment_cost(nuclei[index], normalized_radius, occlusion)
                costs[1, row, column] = min(costs[1, row, column], max(costs[0, row, column], cost))
                if cost < costs[0, row, column]:
                    costs[0, row, column] = cost
                    labels[row, column] = index + 1
    return labels, costs


def find_visible_nuclei(nuclei: Array, shape: Shape, occlusion: float) -> Array:
    """Return the mask of the `nuclei` that an annotator could outline. See `rasterize_nuclei`."""
    labels, _ = rasterize_nuclei(nuclei, shape, occlusion)
    visible_areas = np.bincount(labels.ravel(), minlength=len(nuclei) + 1)[1:]
    min_areas = _MIN_VISIBLE_FRACTION * np.pi * nuclei["semi_major_px"] * nuclei["semi_minor_px"]
    return np.asarray(visible_areas > min_areas)


@compile_kernel
def _subtract_overlap(
    overlap_budget: float, nucleus: Array, all_nuclei: Array, labels: LabelArray, step_px: int
) -> float:
    """Return `overlap_budget` minus the sampled overlap of `nucleus` with the nuclei in `labels`.

    Overlap with a much smaller nucleus has a higher weight, to limit occlusion.
    """
    rows, columns = get_bounding_ranges(nucleus, labels.shape, 0.0)
    for row in range(rows.start, rows.stop, step_px):
        for column in range(columns.start, columns.stop, step_px):
            if labels[row, column] and compute_normalized_radius(nucleus, row, column) < 1:
                neighbor = all_nuclei[labels[row, column] - 1]
                neighbor_size = neighbor["semi_major_px"] * neighbor["semi_minor_px"]
                overlap_budget -= max(
                    1.0, 0.5 * nucleus["semi_major_px"] * nucleus["semi_minor_px"] / neighbor_size
                )
        if overlap_budget < 0:
            break
    return overlap_budget
