"""The model format shared by training and inference: ONNX metadata, inputs and outputs.

The outline network predicts four maps: a foreground logit, the row and column components of a vector toward
the centroid of the pixel's nucleus, and the diameter of that nucleus. They are packed in an array of shape
(16, rows / 2, columns / 2), in which each map has four channels, one for each pixel of a 2 x 2 square.
A model of format version 1 has no diameter map.
"""

import numpy as np

from nuclens.core.array_types import FloatArray
from nuclens.core.jit import compile_kernel

FORMAT_KEY = "nuclens_format"
FORMAT_VERSION = 2
KIND_KEY = "nuclens_kind"
METHOD_KEY = "nuclens_method"
FLOAT_KEY = "nuclens_float"
"""The metadata key of a quantized model's Base64-encoded floating-point model, for training and GPUs."""

REFERENCE_DIAMETER_PX = 16.0
"""The diameter map contains log2 of the ratio of a nucleus's diameter to this value."""

VECTOR_SOFTNESS_PX = 2.0
"""A pixel whose nucleus has its centroid at the offset `d` has the vector `d / sqrt(|d|² + softness²)`."""

SIZE_CELL_PX = 8
"""The side length in pixels of a cell in the size network's output grid."""
SIZE_BINS_LOG2 = np.arange(2.5, 6, 0.5)
"""The diameters, as log2 of pixels, for which the size network predicts an area fraction in each cell."""

FOREGROUND_MAP = 0
ROW_VECTOR_MAP = 1
COLUMN_VECTOR_MAP = 2
DIAMETER_MAP = 3
MAP_COUNT = 4

_MAX_LOGIT = 8
_ENTRIES_PER_LOGIT = 16
_LAST_ENTRY = 2 * _MAX_LOGIT * _ENTRIES_PER_LOGIT
_SIGMOID_TABLE = (0.5 + 0.5 * np.tanh(np.linspace(-0.5, 0.5, _LAST_ENTRY + 1) * _MAX_LOGIT)).astype(
    np.float32
)


def has_diameter_map(maps: FloatArray) -> bool:
    """Return whether the packed `maps` include `DIAMETER_MAP`."""
    return len(maps) > 4 * DIAMETER_MAP


def get_half_resolution_map(maps: FloatArray, map_index: int) -> FloatArray:
    """Return a view of every second row and column of one of the packed `maps`."""
    return np.asarray(maps[4 * map_index])


@compile_kernel
def read_map(maps: FloatArray, map_index: int, row: int, column: int) -> np.float32:
    """Return the value of one of the packed `maps` at a full-resolution pixel, without a bounds check."""
    channel = 4 * map_index + 2 * (row & 1) + (column & 1)
    # Unsigned indices let Numba omit its wraparound check for negative indices.
    return np.float32(maps[np.uint32(channel), np.uint32(row >> 1), np.uint32(column >> 1)])


@compile_kernel
def read_foreground_probability(maps: FloatArray, row: int, column: int) -> np.float32:
    """Return a pixel's foreground probability from a lookup table, with an error of at most 0.008."""
    table_index = (float(read_map(maps, FOREGROUND_MAP, row, column)) + _MAX_LOGIT) * _ENTRIES_PER_LOGIT + 0.5
    return np.float32(_SIGMOID_TABLE[np.uint32(min(table_index, _LAST_ENTRY) if table_index > 0 else 0)])


@compile_kernel
def compute_target_vector(row_offset: float, column_offset: float) -> tuple[np.float32, np.float32]:
    """Return the vector that the network is trained to predict for a centroid at the given offset."""
    y = np.float32(row_offset)
    x = np.float32(column_offset)
    scale = np.float32(1) / np.sqrt(y * y + x * x + np.float32(VECTOR_SOFTNESS_PX**2))
    return y * scale, x * scale
