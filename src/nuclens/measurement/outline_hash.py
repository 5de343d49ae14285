"""Hash an outline together with its pixel values, independently of its label.

Stored review grades are keyed by this hash, so its definition must never change.
"""

import numpy as np

from nuclens.core.array_types import Array, LabelArray
from nuclens.core.jit import compile_kernel
from nuclens.measurement.object_groups import ObjectGroup


def hash_outlines(group: ObjectGroup, pixels: Array) -> Array:
    """Return one int64 hash per object, from the image coordinates and float32 values of its pixels.

    `pixels` has the shape of `group.labels`.
    """
    pixel_bits = np.ascontiguousarray(pixels, np.float32).view(np.uint32)
    rows, columns = group.window
    return _hash_objects(group.labels, group.boxes, pixel_bits, rows.start, columns.start).view(np.int64)


@compile_kernel
def _hash_objects(
    labels: LabelArray, boxes: Array, pixel_bits: Array, row_offset: int, column_offset: int
) -> Array:
    hashes = np.zeros(len(boxes), np.uint64)
    for object_index in range(len(boxes)):
        label, top, bottom, left, right = boxes[object_index]
        for row in range(top, bottom):
            row_seed = _mix_bits(np.uint64(row_offset + row + 1))
            row_hash = np.uint64(0)
            for column in range(left, right):
                if labels[row, column] == label:
                    pixel_key = np.uint64(column_offset + column) << np.uint64(32) | pixel_bits[row, column]
                    row_hash += _mix_bits(row_seed + pixel_key)
            hashes[object_index] += row_hash
    return hashes


@compile_kernel
def _mix_bits(value: np.uint64) -> np.uint64:
    """Apply the SplitMix64 finalizer (Steele, Lea and Flood 2014), with its published constants."""
    value = (value ^ value >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    value = (value ^ value >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return value ^ value >> np.uint64(31)
