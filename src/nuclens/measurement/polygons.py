"""Convert objects to polygons that follow the pixel edges, so that polygon and pixel areas are equal."""

import numpy as np
import shapely

from nuclens.core.array_types import Array, LabelArray
from nuclens.core.jit import compile_kernel
from nuclens.measurement.bounding_boxes import LEFT, TOP
from nuclens.measurement.geometry import extract_padded_mask
from nuclens.measurement.object_groups import ObjectGroup


def trace_polygons(group: ObjectGroup) -> Array:
    """Return an object array with one valid shapely Polygon or MultiPolygon per object.

    Coordinates are (x, y) in pixels, with the origin at the top-left corner of the image.
    """
    if not len(group.boxes):
        return np.empty(0, object)
    vertices, object_indices, is_simple = _trace_outer_rings(group.labels, group.boxes)
    origin = np.array([group.window[1].start, group.window[0].start])
    polygons = np.asarray(shapely.polygons(shapely.linearrings(vertices + origin, indices=object_indices)))
    for index in np.flatnonzero(~is_simple):
        transitions = np.diff(extract_padded_mask(group.labels, group.boxes[index]).astype(np.int8))
        rows, run_starts = np.nonzero(transitions > 0)
        _, run_stops = np.nonzero(transitions < 0)
        left, top = origin + group.boxes[index, [LEFT, TOP]]
        run_rectangles = shapely.box(left + run_starts, top + rows - 1, left + run_stops, top + rows)
        polygons[index] = shapely.simplify(shapely.union_all(run_rectangles), 0)
    return polygons


@compile_kernel
def _trace_outer_rings(labels: LabelArray, boxes: Array) -> tuple[Array, Array, Array]:
    """Trace the outer boundary of each object's topmost component.

    Returns the (x, y) vertices, the object index of each vertex, and whether each ring is simple: it
    encloses exactly its object and does not touch itself.
    """
    vertices = [(0, 0, 0)][:0]  # Numba infers the element type from the literal.
    is_simple = np.ones(len(boxes), np.bool_)
    for index in range(len(boxes)):
        mask = extract_padded_mask(labels, boxes[index])
        initial_state = (1, int(mask[1].argmax()), 0, 1)
        row, column, dy, dx = initial_state
        edge_count = 0
        while not edge_count or (row, column, dy, dx) != initial_state:
            edge_count += 1
            front_pixel = mask[row + dy, column + dx]
            front_left_pixel = mask[row + dy - dx, column + dx + dy]
            if front_pixel and not front_left_pixel:
                row += dy
                column += dx
                continue
            y = row + (1 + dy - dx) // 2
            x = column + (1 + dx + dy) // 2
            vertices.append((x + boxes[index, LEFT] - 1, y + boxes[index, TOP] - 1, index))
            if front_pixel:
                row += dy - dx
                column += dx + dy
                dy, dx = -dx, dy
            else:
                is_simple[index] &= not front_left_pixel
                dy, dx = dx, -dy
        # A hole or another component would add edges. In an area comparison, they could cancel out.
        boundary_edge_count = (mask[1:] != mask[:-1]).sum() + (mask[:, 1:] != mask[:, :-1]).sum()
        is_simple[index] &= edge_count == boundary_edge_count
    coordinates = np.empty((len(vertices), 2), np.int64)
    object_indices = np.empty(len(vertices), np.int64)
    for vertex_index, (x, y, object_index) in enumerate(vertices):
        coordinates[vertex_index] = x, y
        object_indices[vertex_index] = object_index
    return coordinates, object_indices, is_simple
