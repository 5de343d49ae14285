"""Measure the intensity of each nucleus, its ring and its cell, in the units of the image."""

from dataclasses import dataclass

import numpy as np

from nuclens.core.array_types import Array, ColumnTable, LabelArray
from nuclens.core.jit import compile_kernel
from nuclens.measurement.schema import COMPARTMENTS, STATISTICS, format_marker_column

_SENSOR_SATURATION_LEVELS = np.array([255.0, 1023, 4095, 16383])
"""The maximum pixel values of 8-, 10-, 12- and 14-bit cameras, which are often stored in a wider dtype."""
_MIN_SATURATED_PIXELS = 3
"""The minimum pixel count at a sensor saturation level. A lower count could occur by chance."""


@dataclass(frozen=True)
class PixelIndex:
    """The pixels of a group of objects, indexed once and reused for every channel."""

    flat_indices: Array
    """Indices into the flattened window, ordered by object, with each nucleus before its ring."""
    offsets: Array
    """Shape (objects, 3): the nucleus start, ring start and ring stop in `flat_indices`."""
    has_rings: bool

    @property
    def area_columns(self) -> ColumnTable:
        """The ring and cell areas in pixels, or no columns if the labels were not expanded."""
        if not self.has_rings:
            return {}
        nucleus_starts, ring_starts, ring_stops = self.offsets.T
        return {"ring_area_px": ring_stops - ring_starts, "cell_area_px": ring_stops - nucleus_starts}


def build_pixel_index(
    labels: LabelArray, boxes: Array, cell_labels: LabelArray | None = None, radius_px: int = 0
) -> PixelIndex:
    """Index the pixels of the objects in `boxes`.

    To include rings, pass `cell_labels`, which is `labels` expanded by at most `radius_px`.
    """
    flat_indices, offsets = _index_pixels(
        labels, labels if cell_labels is None else cell_labels, boxes, radius_px
    )
    return PixelIndex(flat_indices, offsets, has_rings=cell_labels is not None)


def measure_channel(pixel_index: PixelIndex, channel: Array, channel_name: str) -> ColumnTable:
    """Return the `STATISTICS` and the saturation flag of one channel, for each compartment.

    `channel` has the shape of the indexed labels. The statistics of a compartment are NaN if it is empty or
    contains a NaN pixel.
    """
    pixel_values = channel.ravel()[pixel_index.flat_indices].astype(np.float64)
    dtype_max = float(np.iinfo(channel.dtype).max) if channel.dtype.kind in "iu" else np.nan
    nucleus_starts, ring_starts, ring_stops = pixel_index.offsets.T.copy()
    nucleus_prefix, ring_prefix, cell_prefix = COMPARTMENTS
    compartment_ranges = {nucleus_prefix: (nucleus_starts, ring_starts)}
    if pixel_index.has_rings:
        compartment_ranges[ring_prefix] = ring_starts, ring_stops
        # The cell must be last, because its in-place median selection mixes nucleus and ring pixels.
        compartment_ranges[cell_prefix] = nucleus_starts, ring_stops
    columns = ColumnTable()
    for compartment, (starts, stops) in compartment_ranges.items():
        statistics, is_saturated = _compute_statistics(pixel_values, starts, stops, dtype_max)
        for statistic, column in zip(STATISTICS, statistics, strict=True):
            columns[format_marker_column(channel_name, statistic, compartment)] = column
        columns[format_marker_column(channel_name, "saturated", compartment)] = is_saturated
    return columns


@compile_kernel
def _index_pixels(
    labels: LabelArray, cell_labels: LabelArray, boxes: Array, radius_px: int
) -> tuple[Array, Array]:
    flat_indices = np.empty(labels.size, np.uint32)
    offsets = np.empty((len(boxes), 3), np.int64)
    pixel_count = 0
    for object_index in range(len(boxes)):
        label, top, bottom, left, right = boxes[object_index]
        offsets[object_index] = pixel_count
        for compartment_index in range(2 if radius_px else 1):
            is_ring = compartment_index == 1
            margin_px = radius_px if is_ring else 0
            source_labels = cell_labels if is_ring else labels
            nucleus_label = 0 if is_ring else label
            for row in range(max(top - margin_px, 0), min(bottom + margin_px, labels.shape[0])):
                for column in range(max(left - margin_px, 0), min(right + margin_px, labels.shape[1])):
                    if source_labels[row, column] == label and labels[row, column] == nucleus_label:
                        flat_indices[pixel_count] = row * labels.shape[1] + column
                        pixel_count += 1
            offsets[object_index, compartment_index + 1 :] = pixel_count
    return flat_indices[:pixel_count], offsets


@compile_kernel
def _compute_statistics(
    pixel_values: Array, starts: Array, stops: Array, dtype_max: float
) -> tuple[Array, Array]:
    """Return the `STATISTICS`, of shape (3, objects), and the saturation flags. Reorders `pixel_values`."""
    statistics = np.full((3, len(starts)), np.nan)
    is_saturated = np.zeros(len(starts), np.bool_)
    for object_index in range(len(starts)):
        object_values = pixel_values[starts[object_index] : stops[object_index]]
        intensity_sum = 0.0
        max_intensity = -np.inf
        for intensity in object_values:
            intensity_sum += intensity
            max_intensity = max(max_intensity, intensity)
        if len(object_values) and not np.isnan(intensity_sum):
            statistics[:, object_index] = (
                intensity_sum / len(object_values),
                _select_median(object_values),
                intensity_sum,
            )
            is_saturated[object_index] = max_intensity == dtype_max or (
                max_intensity < dtype_max
                and max_intensity in _SENSOR_SATURATION_LEVELS
                and (object_values == max_intensity).sum() >= _MIN_SATURATED_PIXELS
            )
    return statistics, is_saturated


@compile_kernel
def _select_median(pixel_values: Array) -> float:
    """Return the median of `pixel_values` by quickselect, which reorders the array in place."""
    start = 0
    stop = len(pixel_values)
    median_index = len(pixel_values) // 2
    while stop - start > 1:
        pivot = pixel_values[(start + stop) // 2]
        split_index = _partition_values(pixel_values, start, stop, pivot)
        if median_index < split_index:
            stop = split_index
        elif split_index > start:
            start = split_index
        else:  # The pivot is the minimum, so only moving its duplicates to the front shrinks the range.
            start = _partition_values(pixel_values, start, stop, np.nextafter(pivot, np.inf))
            if median_index < start or start == split_index:
                break
    if len(pixel_values) % 2:
        return float(pixel_values[median_index])
    return float((pixel_values[:median_index].max() + pixel_values[median_index]) / 2)


@compile_kernel
def _partition_values(pixel_values: Array, start: int, stop: int, pivot: float) -> int:
    """Partition `pixel_values[start:stop]` in place, and return the index after the values below `pivot`.

    The loop is branchless, because the branch predictor cannot predict the order of the values.
    """
    for index in range(start, stop):
        value = pixel_values[np.uint64(index)]
        pixel_values[np.uint64(index)] = pixel_values[np.uint64(start)]
        pixel_values[np.uint64(start)] = value
        start += value < pivot
    return start
