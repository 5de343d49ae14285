"""Rasterization of polygons. A pixel belongs to a polygon if its center is inside."""

from pathlib import Path

import numpy as np

from nuclens.core.array_types import Array, LabelArray, Shape
from nuclens.core.errors import InputError
from nuclens.core.jit import compile_kernel
from nuclens.masks.mask import Mask, MaskEncoding
from nuclens.masks.raster_formats import check_mask_size
from nuclens.masks.vector_formats import Outlines, Rings

_MAX_OUTSIDE_FRACTION = 0.05


def rasterize_outlines(path: Path, outlines: Outlines, shape: Shape) -> Mask:
    """Rasterize the `outlines` from the file `path` to a mask of `shape`.

    Overlapping pixels are assigned to the nucleus with the smaller bounding box.

    Raises
    ------
    InputError
        If `shape` exceeds the size limit, or more than 5% of the outlines are outside the image.
    ValueError
        If a coordinate is not finite.
    """
    check_mask_size(path, shape)
    vertex_lists = [np.concatenate(rings) for rings in outlines.nuclei.values()]
    minima = np.reshape([vertices.min(axis=0) for vertices in vertex_lists], (-1, 2))
    maxima = np.reshape([vertices.max(axis=0) for vertices in vertex_lists], (-1, 2))
    check_outlines_inside(path, minima, maxima, shape)
    labels = fill_polygons(outlines.nuclei, shape)
    source = outlines.source
    missing_count = len(vertex_lists) - int(np.count_nonzero(np.bincount(labels[labels > 0])))
    if missing_count > 0:
        source += f"; {missing_count} are hidden, outside or smaller than a pixel"
    annotated_area = rasterize_area(outlines.enclosing_regions, shape) if outlines.enclosing_regions else None
    return Mask(labels, source, MaskEncoding.POLYGONS, annotated_area)


def check_outlines_inside(path: Path, minima: Array, maxima: Array, shape: Shape) -> None:
    """Check the bounding boxes of the outlines in `path`, whose corners are rows of x and y, against `shape`.

    Raises
    ------
    InputError
        If more than 5% of the outlines are outside the image.
    ValueError
        If a coordinate is not finite.
    """
    if not np.isfinite([minima, maxima]).all():
        raise ValueError("a coordinate is not a finite number")
    outside_count = np.count_nonzero(((minima >= shape[::-1]) | (maxima <= 0)).any(axis=1))
    if outside_count > _MAX_OUTSIDE_FRACTION * len(minima):
        raise InputError(
            f"{path}: {outside_count} of {len(minima)} outlines are outside the image of "
            f"{shape[1]} x {shape[0]} px. Export them from that image, in pixel coordinates."
        )


def fill_polygons(polygons: dict[int, Rings], shape: Shape) -> LabelArray:
    """Draw `polygons`, by label. An overlap is assigned to the polygon with the smaller bounding box."""
    label_values = list(polygons)
    edge_lists = list(map(_list_edges, polygons.values()))
    labels = np.zeros(shape, np.uint32)
    box_areas = np.array([np.ptp(edges[:, :2], axis=0).prod() for edges in edge_lists])
    for index in np.argsort(-box_areas, kind="stable"):
        _fill_polygon(labels, edge_lists[index], label_values[index])
    return labels


def rasterize_area(polygons: list[Rings], shape: Shape) -> Array:
    """Return the union of `polygons` as a boolean array of `shape`."""
    union_mask = np.zeros(shape, np.uint8)
    for rings in polygons:
        _fill_polygon(union_mask, _list_edges(rings), 1)
    return union_mask.view(bool)


def _list_edges(rings: Rings) -> Array:
    """Return the edges of all `rings` as an array with the columns x0, y0, x1 and y1."""
    return np.concatenate([np.hstack([ring, np.roll(ring, -1, 0)]) for ring in rings])


@compile_kernel
def _fill_polygon(labels: LabelArray, edges: Array, label: int) -> None:
    """Write `label` by even-odd scanline filling. A pixel center on an edge is assigned as in ImageJ."""
    row_count, column_count = labels.shape
    crossings = np.empty(len(edges))
    start_y = edges[:, 1]
    start_row = int(min(max(start_y.min(), 0), row_count))
    stop_row = int(min(max(start_y.max() + 1, 0), row_count))
    for row in range(start_row, stop_row):
        crossing_count = 0
        y = row + 0.5
        for index in range(len(edges)):
            x0, y0, x1, y1 = edges[index, 0], edges[index, 1], edges[index, 2], edges[index, 3]
            if (y0 < y) != (y1 < y):
                x = x0 + (y - y0) * (x1 - x0) / (y1 - y0)
                crossings[crossing_count] = min(max(x + 0.5 + 1e-8, 0), column_count)
                crossing_count += 1
        sorted_crossings = np.sort(crossings[:crossing_count])
        for index in range(0, crossing_count, 2):
            labels[row, int(sorted_crossings[index]) : int(sorted_crossings[index + 1])] = label
