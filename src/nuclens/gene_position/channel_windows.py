"""Read the channels of an image in the window of one group of nuclei."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nuclens.core.array_types import Array, FloatArray, Plane, Window
from nuclens.core.filters import fill_no_data

_QUANTIZATION_NOISE = 0.5
"""If most pixels are exactly zero, the noise is only known to be below the quantization step."""
_MIN_SATURATED_PIXELS = 4
_SATURATION_TOLERANCE = 0.015
"""The fraction of the range below its maximum that counts as saturated, because JPEG blurs the limit."""


@dataclass(frozen=True)
class ChannelWindow:
    """The pixels of one channel in one window.

    Attributes
    ----------
    stack : (planes, rows, columns) float32 array
        The finite intensities.
    projection : (rows, columns) float32 array
        The maximum of `stack` along z.
    is_saturated : (rows, columns) bool array
        The pixels that reach the detector's limit in any plane. That limit is a maximum that recurs.
    min_noise
        A lower bound on the standard deviation of a pixel.
    """

    stack: FloatArray
    projection: FloatArray
    is_saturated: Array
    min_noise: float


def read_channel_window(planes: Sequence[Plane], window: Window, dy: int = 0, dx: int = 0) -> ChannelWindow:
    """Read `window`, shifted by (`dy`, `dx`) pixels, from all `planes`, with edge padding."""
    rows, columns = (
        np.clip(np.arange(span.start, span.stop) + shift, 0, length - 1)
        for span, shift, length in zip(window, (dy, dx), planes[0].shape, strict=True)
    )
    shifted_window = slice(int(rows[0]), int(rows[-1]) + 1), slice(int(columns[0]), int(columns[-1]) + 1)
    stack = np.empty((len(planes), len(rows), len(columns)), np.float32)
    for z, plane in enumerate(planes):
        pixels = fill_no_data(plane[shifted_window])
        stack[z] = pixels[np.ix_(rows - rows[0], columns - columns[0])] if dy or dx else pixels
    projection = stack.max(0) if len(stack) > 1 else stack[0]
    maximum = projection.max()
    limit = np.inf
    if np.count_nonzero(projection == maximum) >= _MIN_SATURATED_PIXELS:
        limit = maximum - _SATURATION_TOLERANCE * (maximum - projection.min())
    min_noise = _QUANTIZATION_NOISE if pixels.dtype.kind in "iu" else 0.0
    return ChannelWindow(stack, projection, projection > limit, min_noise)
