"""Measure one probe in the window of one group of nuclei: its candidates, and the technical conditions."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nuclens.core.array_types import Array, ColumnTable, FloatArray, Plane
from nuclens.core.column_table import select_rows, sort_by_label
from nuclens.core.jit import compile_kernel
from nuclens.gene_position.channel_windows import ChannelWindow, read_channel_window
from nuclens.gene_position.gaussians import add_gaussian
from nuclens.gene_position.nuclear_edge import NuclearEdge, measure_nuclear_edge
from nuclens.gene_position.order_statistics import compute_median
from nuclens.gene_position.settings import SpotDetectionSettings
from nuclens.gene_position.spot_candidates import find_candidates, measure_points
from nuclens.gene_position.spot_classification import classify_spots
from nuclens.gene_position.spot_columns import select_signals
from nuclens.gene_position.spot_model import estimate_signal_amplitude, estimate_spot_model
from nuclens.gene_position.unmixing import Mixing
from nuclens.gene_position.z_stacks import locate_along_z, project_stack
from nuclens.gene_position.zones import SearchedAreas, Zones, index_zones, measure_areas
from nuclens.measurement.bounding_boxes import LABEL
from nuclens.measurement.object_groups import ObjectGroup

_MAX_PLANTED_SPREAD = 0.3
_MIN_SATURATED_ENRICHMENT = 2
_MIN_SATURATED_EXCESS = 5
MAX_SATURATED_FRACTION = 0.5


@dataclass(frozen=True)
class ProbeChannel:
    """A channel to search for spots.

    Attributes
    ----------
    planes
        The planes in z order. A 2D image has one.
    imported_points
        The (z, y, x) of another tool's spots, which replace the detection.
    """

    name: str
    planes: Sequence[Plane]
    settings: SpotDetectionSettings
    imported_points: Array | None = None


@dataclass(frozen=True)
class GroupWindow:
    """The pixels around one group of nuclei, and what all probes share.

    Attributes
    ----------
    zones
        Every nucleus in the window, including parts of other groups' nuclei.
    own_indices
        The indices in `zones` of the group's nuclei.
    outline_offset_px
        The distance by which the outlines are moved outward: `edge.offset_px`, or 0.
    channels
        The pixels of each `ProbeChannel`, aligned with `nuclear` to the nearest pixel.
    """

    group: ObjectGroup
    zones: Zones
    own_indices: Array
    areas: SearchedAreas
    edge: NuclearEdge
    outline_offset_px: float
    nuclear: ChannelWindow
    channels: list[ChannelWindow]


@dataclass(frozen=True)
class Detection:
    """The candidates of one channel in a `GroupWindow`, in its coordinates.

    Attributes
    ----------
    stack
        The unmixed channel.
    projection, projected_candidates
        The 2D image that was searched, and the result of `find_candidates` in it.
    candidates
        The candidates of the group's own nuclei, located along z.
    is_masked
        Whether the candidates on saturated nuclear stain were dropped, because its bleed-through there is
        unknown and forms spots.
    """

    stack: FloatArray
    projection: FloatArray
    projected_candidates: ColumnTable
    candidates: ColumnTable
    is_masked: bool = False


def read_group_window(
    group: ObjectGroup,
    nuclear_planes: Sequence[Plane] | None,
    channels: Sequence[ProbeChannel],
    *,
    correct_outlines: bool,
) -> GroupWindow:
    """Read the window of `group` from the nuclear channel and from `channels`.

    Without `nuclear_planes`, the nuclear channel is blank.
    """
    zones = index_zones(group.labels)
    own_indices = np.searchsorted(zones.labels, np.sort(group.boxes[:, LABEL]))
    nuclear = read_channel_window(
        nuclear_planes or [np.broadcast_to(0, channels[0].planes[0].shape)], group.window
    )
    channel_windows = []
    for channel in channels:
        dx, dy, _ = channel.settings.offset_px
        channel_windows.append(read_channel_window(channel.planes, group.window, round(dy), round(dx)))
    edge = measure_nuclear_edge(nuclear.projection, zones)
    return GroupWindow(
        group,
        zones,
        own_indices,
        measure_areas(zones, own_indices),
        edge,
        edge.offset_px if correct_outlines else 0.0,
        nuclear,
        channel_windows,
    )


def detect_candidates(window: GroupWindow, channel: ProbeChannel, index: int, mixing: Mixing) -> Detection:
    """Unmix `channel`, which is `window.channels[index]`, and search it or measure its imported points."""
    pixels = window.channels[index]
    stack = mixing.unmix_channel(index, [other.stack for other in window.channels], window.nuclear.stack)
    projection = project_stack(stack)
    if channel.imported_points is None:
        projected_candidates = _find_own_candidates(window, channel, pixels, projection)
        is_masked = _has_saturated_bleed_through(window, projected_candidates, mixing.bleed_through[index])
        if is_masked:
            projected_candidates = _drop_on_saturated_stain(window, projected_candidates)
        return Detection(
            stack,
            projection,
            projected_candidates,
            locate_along_z(projected_candidates, stack, channel.settings.threshold),
            is_masked,
        )
    dx, dy, _ = channel.settings.offset_px
    rows, columns = window.group.window
    points = channel.imported_points - (0, rows.start + round(dy), columns.start + round(dx))
    candidates = _select_own_rows(
        window, measure_points(projection, window.zones, points, pixels.min_noise, channel.settings.sigma_px)
    )
    return Detection(stack, projection, candidates, candidates)


def measure_conditions(
    window: GroupWindow, channel: ProbeChannel, pixels: ChannelWindow, detection: Detection
) -> ColumnTable:
    """Return a row for each of the group's nuclei, with the conditions that need no other window."""
    zones = window.zones
    indices = window.own_indices
    saturation_flags = _split_samples(window.nuclear.is_saturated, zones, indices)
    saturations = np.array([np.count_nonzero(flags) / max(len(flags), 1) for flags in saturation_flags])
    edge_columns = {
        "outline_offset_px": window.outline_offset_px,
        "edge_offset_px": window.edge.offset_px,
        "edge_width_px": window.edge.width_px,
        "nuclear_snr": window.edge.snr,
    }
    return {
        "label": zones.labels[indices],
        "area_px": zones.areas_px[indices],
        "radius_px": np.sqrt(zones.areas_px[indices] / np.pi),
        **{name: np.full(len(indices), value) for name, value in edge_columns.items()},
        "nuclear_saturation": saturations,
        "masked_fraction": saturations * detection.is_masked,
        "background": np.array(list(map(compute_median, _split_samples(pixels.projection, zones, indices)))),
        **_plant_spots(window, channel, pixels, detection),
    }


def _plant_spots(
    window: GroupWindow, channel: ProbeChannel, pixels: ChannelWindow, detection: Detection
) -> ColumnTable:
    """Add a typical spot at a random position in each nucleus, and test whether detection counts it.

    This reveals a sensitivity that depends on the radial position, whatever its cause.
    """
    zones = window.zones
    rng = np.random.default_rng(0)
    points = _sample_nuclear_points(zones.indices, zones.boxes, window.own_indices, rng)
    recoveries = np.full(len(points), np.nan)
    columns = {"planted_y_px": points[:, 0], "planted_x_px": points[:, 1], "planted_recovery": recoveries}
    if channel.imported_points is not None:
        return columns
    model = estimate_spot_model(detection.projected_candidates, window.areas, channel.settings.sigma_px)
    if np.isnan(model.amplitude):
        return columns

    def count_copies(candidates: ColumnTable) -> Array:
        signals = select_signals(classify_spots(candidates, model, window.areas, channel.settings)[0])
        nucleus_indices = np.searchsorted(zones.labels, signals["label"])
        return np.bincount(nucleus_indices, signals["copies"], len(zones.labels))[window.own_indices]

    planted_image = detection.projection.copy()
    amplitudes = model.amplitude * rng.lognormal(
        0, min(model.amplitude_spread, _MAX_PLANTED_SPREAD), len(points)
    )
    for amplitude, (y, x) in zip(amplitudes, points, strict=True):
        add_gaussian(planted_image, amplitude, y, x, model.sigma_px)
    planted_candidates = _find_own_candidates(window, channel, pixels, planted_image)
    if detection.is_masked:
        planted_candidates = _drop_on_saturated_stain(window, planted_candidates)
    planted_counts = count_copies(planted_candidates)
    recoveries[:] = planted_counts > count_copies(detection.projected_candidates)
    return columns


def _find_own_candidates(
    window: GroupWindow, channel: ProbeChannel, pixels: ChannelWindow, image: FloatArray
) -> ColumnTable:
    candidates = find_candidates(
        image,
        window.zones,
        pixels.is_saturated,
        min_snr=channel.settings.threshold,
        min_noise=pixels.min_noise,
        sigma_px=channel.settings.sigma_px,
        is_projection=len(channel.planes) > 1,
    )
    return _select_own_rows(window, candidates)


def _has_saturated_bleed_through(window: GroupWindow, candidates: ColumnTable, bleed_through: float) -> bool:
    """Return whether the `candidates` on saturated nuclear stain are probably its bleed-through.

    Their intensity is then much denser there than elsewhere. If too little of the nuclei is unsaturated for
    that comparison, it suffices that the bleed-through is as bright as half a signal.
    """
    if not bleed_through:
        return False
    fraction = window.nuclear.is_saturated[*window.zones.sample_points.T].mean()
    inside = select_rows(candidates, candidates["outside_px"] == 0)
    if fraction > MAX_SATURATED_FRACTION:
        return bool(bleed_through * np.ptp(window.nuclear.projection) > estimate_signal_amplitude(inside) / 2)
    intensities = inside["integrated_intensity"]
    other_intensity = _drop_on_saturated_stain(window, inside)["integrated_intensity"].sum()
    expected_intensity = other_intensity * fraction / (1 - fraction)
    min_excess = _MIN_SATURATED_EXCESS * compute_median(intensities)
    return bool(
        intensities.sum() - other_intensity > _MIN_SATURATED_ENRICHMENT * expected_intensity + min_excess
    )


def _drop_on_saturated_stain(window: GroupWindow, candidates: ColumnTable) -> ColumnTable:
    rows, columns = (np.rint(candidates[name]).astype(np.int64) for name in ("y_px", "x_px"))
    return select_rows(candidates, ~window.nuclear.is_saturated[rows, columns])


def _select_own_rows(window: GroupWindow, candidates: ColumnTable) -> ColumnTable:
    own_candidates = select_rows(
        candidates, np.isin(candidates["label"], window.zones.labels[window.own_indices])
    )
    return sort_by_label(
        own_candidates
        | {"outline_offset_px": np.full(len(own_candidates["label"]), window.outline_offset_px)}
    )


@compile_kernel
def _sample_nuclear_points(
    indices: Array, boxes: Array, own_indices: Array, rng: np.random.Generator
) -> Array:
    """Return the (y, x) of a uniformly distributed point in each of the nuclei `own_indices`."""
    points = np.empty((len(own_indices), 2))
    for row, index in enumerate(own_indices):
        _, top, bottom, left, right = boxes[index]
        while True:
            y = top + (bottom - top) * rng.random()
            x = left + (right - left) * rng.random()
            if indices[int(y), int(x)] == index:
                points[row] = y - 0.5, x - 0.5
                break
    return points


def _split_samples(image: Array, zones: Zones, indices: Array) -> list[Array]:
    """Return the values of `image` in the subsample of each of the nuclei `indices`."""
    values = image[*zones.sample_points.T]
    return [values[zones.sample_starts[index] : zones.sample_starts[index + 1]] for index in indices]
