"""Reader for Xenium's boundary tables, which have one row per polygon vertex, in micrometers."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from nuclens.core.array_types import Array, LabelArray, Shape, Window
from nuclens.core.errors import InputError
from nuclens.core.windows import get_window_shape
from nuclens.io.readers.raster import translate_read_errors
from nuclens.masks.rasterization import check_outlines_inside, fill_polygons

BOUNDARY_SUFFIX = ".parquet"
BOUNDARY_DESCRIPTION = "Xenium boundaries"
_REQUIRED_COLUMNS = ("cell_id", "vertex_x", "vertex_y")
_MAX_VERTEX_COUNT = 200_000_000


@dataclass(frozen=True)
class BoundaryPlane:
    """A label plane that rasterizes polygons window by window, so that a slide needs no full-size array.

    Attributes
    ----------
    vertices
        The x and y of all vertices in pixels from the image corner, polygon by polygon.
    offsets
        The index of each polygon's first vertex, followed by the number of vertices.
    labels, minima, maxima
        The label and the bounding box of each polygon.
    """

    shape: Shape
    vertices: Array
    offsets: Array
    labels: Array
    minima: Array
    maxima: Array

    def __getitem__(self, window: Window) -> LabelArray:
        rows, columns = window
        origin = np.array([columns.start, rows.start])
        is_visible = ((self.maxima >= origin) & (self.minima <= (columns.stop, rows.stop))).all(axis=1)
        polygons = {
            int(self.labels[index]): [self.vertices[self.offsets[index] : self.offsets[index + 1]] - origin]
            for index in np.flatnonzero(is_visible)
        }
        return fill_polygons(polygons, get_window_shape(window))


def is_boundary_table(path: Path) -> bool:
    """Return whether the Parquet file `path` has the columns of a boundary table. An unreadable file may."""
    import pyarrow.parquet  # The import is slow, and only this format needs it.

    try:
        return set(_REQUIRED_COLUMNS) <= set(pyarrow.parquet.read_schema(path).names)
    except OSError, ValueError:
        return True


def read_boundaries(path: Path, shape: Shape, pixel_size_um: float | None) -> BoundaryPlane:
    """Read a boundary table for an image of `shape`.

    The label of a polygon is its `label_id`, which separates the nuclei of a multinucleate cell. In a table
    without that column, it is the 1-based index of its `cell_id` in the order of the rows.

    Raises
    ------
    InputError
        If the table is invalid or lies outside the image, or if `pixel_size_um` is None.
    """
    import pyarrow.parquet  # The import is slow, and only this format needs it.

    if not is_boundary_table(path):
        raise InputError(
            f"{path}: the table lacks one of the columns {', '.join(_REQUIRED_COLUMNS)}. "
            "Pass Xenium's nucleus_boundaries.parquet."
        )
    if pixel_size_um is None:
        raise InputError(
            f"{path}: the vertices are in µm, but the image's pixel size is unknown. "
            "Pass the table to `nuclens measure` with --pixel-size."
        )
    with translate_read_errors(path), pyarrow.parquet.ParquetFile(path) as file:
        if file.metadata.num_rows > _MAX_VERTEX_COUNT:
            raise InputError(
                f"{path}: the table exceeds the limit of {_MAX_VERTEX_COUNT:,} vertices. Split it."
            )
        id_column = "label_id" if "label_id" in file.schema_arrow.names else "cell_id"
        table = file.read([id_column, "vertex_x", "vertex_y"])
        if any(column.null_count for column in table.columns):
            raise ValueError("a cell of the table is empty")
        if id_column == "label_id":
            row_labels = table[id_column].cast("uint32").to_numpy()
        else:
            row_labels = table[id_column].to_pandas().factorize()[0] + 1
        if not row_labels.all():
            raise ValueError("a label_id is 0, which denotes the background")
        order = np.argsort(row_labels, kind="stable")
        vertices = np.stack([table[f"vertex_{axis}"].to_numpy()[order] for axis in "xy"], axis=1, dtype=float)
        vertices /= pixel_size_um
        labels, starts = np.unique(row_labels[order], return_index=True)
        minima = np.minimum.reduceat(vertices, starts)
        maxima = np.maximum.reduceat(vertices, starts)
        check_outlines_inside(path, minima, maxima, shape)
    return BoundaryPlane(shape, vertices, np.append(starts, len(vertices)), labels, minima, maxima)
