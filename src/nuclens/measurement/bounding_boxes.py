"""Find the bounding box of each object in a tiled label image.

A box is one row of an integer array with the columns `LABEL`, `TOP`, `BOTTOM`, `LEFT` and `RIGHT`. Bottom
and right are exclusive.
"""

import numpy as np

from nuclens.core.array_types import Array, LabelArray, Plane, Window
from nuclens.core.jit import compile_kernel
from nuclens.core.parallel import map_in_threads

LABEL, TOP, BOTTOM, LEFT, RIGHT = range(5)
MAX_SLIDE_OBJECT_PX = 4096
"""The maximum object width or height in a slide, which bounds the memory of a measurement window."""
_HASH_TABLE_SIZE = 4093


def find_bounding_boxes(labels: Plane, tiles: list[Window], workers: int) -> Array:
    """Return the boxes of all objects as a uint32 array of shape (objects, 5), sorted by label.

    `tiles` must partition `labels`, and `workers` threads read the tiles. An object that spans several tiles
    has a single box.
    """

    def find_tile_boxes(tile: Window) -> Array:
        top = tile[0].start
        left = tile[1].start
        boxes = _merge_boxes(_find_partial_boxes(np.ascontiguousarray(labels[tile], np.uint32)))
        return np.asarray(boxes + np.array([0, top, top, left, left]), np.uint32)

    if len(tiles) == 1:
        return find_tile_boxes(tiles[0])
    return _merge_boxes(np.concatenate(list(map_in_threads(find_tile_boxes, tiles, workers))))


def _merge_boxes(boxes: Array) -> Array:
    """Replace the boxes of each label with their union, and sort the result by label."""
    if not len(boxes):
        return boxes
    boxes = boxes[np.argsort(boxes[:, LABEL])]
    label_starts = np.flatnonzero(np.append(True, boxes[1:, LABEL] != boxes[:-1, LABEL]))
    merged_boxes = np.minimum.reduceat(boxes, label_starts)
    merged_boxes[:, [BOTTOM, RIGHT]] = np.maximum.reduceat(boxes[:, [BOTTOM, RIGHT]], label_starts)
    return merged_boxes


@compile_kernel
def _find_partial_boxes(labels: LabelArray) -> Array:
    """Return one or more boxes per label: a label starts a new box after each hash collision."""
    boxes = np.empty((labels.size, 5), np.int64)
    box_count = 0
    box_index_by_slot = np.full(_HASH_TABLE_SIZE, -1)
    run_starts = np.empty(labels.shape[1] + 1, np.int64)
    for row, row_labels in enumerate(labels):
        run_starts[0] = 0
        run_count = 1
        # This loop is branchless, because the branch predictor cannot predict where a run ends.
        for column in range(1, len(row_labels)):
            run_starts[np.uint32(run_count)] = column
            run_count += row_labels[np.uint32(column)] != row_labels[np.uint32(column - 1)]
        run_starts[run_count] = len(row_labels)
        for run_index in range(run_count):
            start = run_starts[run_index]
            stop = run_starts[run_index + 1]
            label = np.int64(row_labels[start])
            if not label:
                continue
            slot = label % _HASH_TABLE_SIZE
            if box_index_by_slot[slot] < 0 or boxes[box_index_by_slot[slot], LABEL] != label:
                boxes[box_count, LABEL] = label
                boxes[box_count, TOP] = row
                boxes[box_count, LEFT] = start
                boxes[box_count, RIGHT] = stop
                box_index_by_slot[slot] = box_count
                box_count += 1
            box = boxes[box_index_by_slot[slot]]
            box[BOTTOM] = row + 1
            box[LEFT] = min(box[LEFT], start)
            box[RIGHT] = max(box[RIGHT], stop)
    return boxes[:box_count].copy()
