"""Partition the objects of a large image into groups, so that each is measured once and uncropped."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from nuclens.core.array_types import Array, ColumnTable, LabelArray, Plane, Window
from nuclens.core.parallel import map_in_threads
from nuclens.core.windows import expand_window, split_into_windows
from nuclens.measurement.bounding_boxes import BOTTOM, LABEL, LEFT, RIGHT, TOP, find_bounding_boxes

_GRID_OFFSET_PX = 64
"""The offset of the group grid from the tile grid. It avoids reading preceding file tiles for a margin."""


@dataclass(frozen=True)
class ObjectGroup:
    """A set of objects and the crop of the label image that contains them."""

    labels: LabelArray
    boxes: Array
    """The bounding boxes, of shape (objects, 5), relative to `labels`."""
    window: Window
    """The position of `labels` in the image."""


def measure_object_groups(
    labels: Plane,
    measure_group: Callable[[ObjectGroup], ColumnTable],
    *,
    margin_px: int = 0,
    tile_px: int,
    workers: int,
) -> ColumnTable:
    """Measure all objects of `labels`, one group at a time.

    `measure_group` returns one row per box of its group. The result has the columns `label` and `on_border`
    followed by the columns from `measure_group`, and is sorted by label. See `map_object_groups` for the
    other parameters.
    """

    def measure_with_labels(group: ObjectGroup) -> ColumnTable:
        return {"label": group.boxes[:, LABEL], **measure_group(group)}

    boxes = find_bounding_boxes(labels, split_into_windows(labels.shape, tile_px), workers)
    group_tables = list(
        map_object_groups(
            labels, boxes, measure_with_labels, margin_px=margin_px, tile_px=tile_px, workers=workers
        )
    )
    label_order = np.argsort(np.concatenate([group_table.pop("label") for group_table in group_tables]))
    columns = {
        column_name: np.concatenate([group_table.pop(column_name) for group_table in group_tables])[
            label_order
        ]
        for column_name in list(group_tables[0])
    }
    return {**get_box_columns(boxes, labels.shape), **columns}


def get_box_columns(boxes: Array, shape: tuple[int, ...]) -> ColumnTable:
    """Return the `label` and `on_border` columns of `boxes` in an image of the given `shape`."""
    is_on_border = (boxes[:, [TOP, BOTTOM, LEFT, RIGHT]] == (0, shape[0], 0, shape[1])).any(axis=1)
    return {"label": boxes[:, LABEL].astype(np.int64), "on_border": np.asarray(is_on_border)}


def group_boxes_by_tile(boxes: Array, tile_px: int) -> list[Array]:
    """Split `boxes` by the tile that contains their top-left corner. Empty input yields one empty group."""
    rows = np.maximum(boxes[:, TOP], _GRID_OFFSET_PX) - _GRID_OFFSET_PX
    columns = np.maximum(boxes[:, LEFT], _GRID_OFFSET_PX) - _GRID_OFFSET_PX
    tile_indices = rows // tile_px * (columns.max(initial=0) // tile_px + 1) + columns // tile_px
    tile_order = np.argsort(tile_indices, kind="stable")
    return np.split(boxes[tile_order], np.flatnonzero(np.diff(tile_indices[tile_order])) + 1)


def map_object_groups[Result](
    labels: Plane,
    boxes: Array,
    function: Callable[[ObjectGroup], Result],
    *,
    margin_px: int,
    tile_px: int,
    workers: int,
) -> Iterator[Result]:
    """Yield the result of `function` for each group of `boxes`, in tile order.

    Boxes are grouped by tiles of `tile_px`, and `workers` threads read each group with a margin of
    `margin_px`.
    """

    def process_group(group_boxes: Array) -> Result:
        return function(read_object_group(labels, group_boxes, margin_px))

    box_groups = group_boxes_by_tile(boxes, tile_px)
    return map_in_threads(process_group, box_groups, min(workers, len(box_groups)))


def read_object_group(labels: Plane, boxes: Array, margin_px: int) -> ObjectGroup:
    """Read the uint32 crop of `labels` that contains `boxes` and a margin, clipped to the image."""
    top, left = boxes[:, [TOP, LEFT]].min(axis=0).tolist() if len(boxes) else (0, 0)
    bottom, right = boxes[:, [BOTTOM, RIGHT]].max(axis=0, initial=1).tolist()
    window = expand_window((slice(top, bottom), slice(left, right)), margin_px, labels.shape)
    rows, columns = window
    box_offset = np.array([0, rows.start, rows.start, columns.start, columns.start])
    return ObjectGroup(np.ascontiguousarray(labels[window], np.uint32), boxes - box_offset, window)
