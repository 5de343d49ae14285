"""Assemble the rows of the nucleus table."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from nuclens.core.array_types import Array, ColumnTable, Plane
from nuclens.measurement.expansion import expand_labels, get_expansion_margin
from nuclens.measurement.geometry import measure_geometry
from nuclens.measurement.intensity import build_pixel_index, measure_channel
from nuclens.measurement.object_groups import get_box_columns, read_object_group
from nuclens.measurement.outline_hash import hash_outlines
from nuclens.measurement.schema import HASH_COLUMN, LENGTH_NAMES, SHAPE_COLUMNS
from nuclens.measurement.surroundings import EDGE_MARGIN_PX, measure_edges


@dataclass(frozen=True)
class NucleusMeasurer:
    """A callable that measures one group of an image's nuclei, reading one channel at a time."""

    labels: Plane
    channels: Mapping[str, Plane]
    nuclear: str
    """The key of the nuclear stain in `channels`."""
    pixel_size_um: float | None = None
    """If None, the micrometer columns are NaN."""
    expand_px: float = 0
    """The width of the ring around each nucleus. If 0, the ring and cell columns are omitted."""

    @property
    def margin_px(self) -> int:
        """The distance from a nucleus within which other labels can affect its measurements."""
        return max(EDGE_MARGIN_PX, get_expansion_margin(self.expand_px))

    def __call__(self, boxes: Array) -> ColumnTable:
        """Return `SHAPE_COLUMNS`, the marker columns and `HASH_COLUMN`, with one row per box."""
        group = read_object_group(self.labels, boxes, self.margin_px)
        shape_columns = get_box_columns(boxes, self.labels.shape)
        shape_columns |= measure_geometry(group.labels, group.boxes, group.window)
        cell_labels = expand_labels(group.labels, self.expand_px) if self.expand_px else None
        pixel_index = build_pixel_index(group.labels, group.boxes, cell_labels, math.ceil(self.expand_px))
        marker_columns = pixel_index.area_columns
        for channel_name, channel in self.channels.items():
            pixels = np.ascontiguousarray(channel[group.window])
            marker_columns |= measure_channel(pixel_index, pixels, channel_name)
            if channel_name == self.nuclear:
                shape_columns |= measure_edges(group, pixels, shape_columns["diameter_px"])
                hashes = hash_outlines(group, pixels)
        pixel_size_um = self.pixel_size_um or np.nan
        for name in ("x", "y", *LENGTH_NAMES):
            shape_columns[f"{name}_um"] = shape_columns[f"{name}_px"] * pixel_size_um
        shape_columns["area_um2"] = shape_columns["area_px"] * pixel_size_um**2
        return {
            **{name: shape_columns[name] for name in SHAPE_COLUMNS},
            **marker_columns,
            HASH_COLUMN: hashes,
        }
