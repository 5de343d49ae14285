"""Detect, count and locate the spots of all probes in the nuclei of an image of any size."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from nuclens.core.array_types import Array, ColumnTable, Plane
from nuclens.core.column_table import concatenate_tables, count_rows, sort_by_label
from nuclens.core.errors import InputError
from nuclens.core.parallel import map_in_threads
from nuclens.core.windows import split_into_windows
from nuclens.gene_position.mixing_estimation import estimate_mixing
from nuclens.gene_position.probe_classification import GroupResult, classify_probes, describe_calibration
from nuclens.gene_position.probe_windows import (
    MAX_SATURATED_FRACTION,
    Detection,
    GroupWindow,
    ProbeChannel,
    detect_candidates,
    measure_conditions,
    read_group_window,
)
from nuclens.gene_position.radial_position import assign_shells, measure_radial_position
from nuclens.gene_position.settings import Probe, SpotDetectionSettings
from nuclens.gene_position.spot_columns import fill_spot_defaults
from nuclens.gene_position.spot_model import SpotModel
from nuclens.gene_position.unmixing import Mixing
from nuclens.images.channels import find_channel
from nuclens.images.image import Image
from nuclens.io.files import get_image_format
from nuclens.io.planes import split_z_planes
from nuclens.measurement.bounding_boxes import find_bounding_boxes
from nuclens.measurement.object_groups import (
    ObjectGroup,
    group_boxes_by_tile,
    map_object_groups,
    read_object_group,
)
from nuclens.measurement.schema import CONDITION_COLUMNS

_TILE_PX = 1024
_DEEP_STACK_TILE_PX = 512
_MAX_SHALLOW_STACK_PLANES = 16
_MARGIN_PX = 32
_MIN_CALIBRATION_NUCLEI = 60
_MAX_CALIBRATION_GROUPS = 4
_MAX_UNMIXED_CHANNELS = 5
"""In an image with more channels, only the probes are tested for cross-talk, and not the other channels."""
_MAX_JPEG_GHOST_FRACTION = 0.25
_RADIAL_COLUMNS = ("edt_px", "nedt", "cedt")
_SPOT_COLUMNS = (
    *["label", "probe", "x_px", "y_px", "z", *_RADIAL_COLUMNS, "shell", "intensity", "snr", "sigma_px"],
    *["copies", "estimated", "lower_bound", "coincident", "rejection"],
    *["fitted_sigma_px", "integrated_intensity", "relative_intensity"],
)


@dataclass(frozen=True)
class ProbeAnalysis:
    """The tables of one image. docs/columns.md defines their columns.

    Attributes
    ----------
    spots
        One row per accepted or rejected spot, sorted by `label`.
    conditions
        One row per nucleus and probe, with the `CONDITION_COLUMNS` and the `planted_cedt` of its test spot.
    calibration
        One row per probe, with the typical single spot and the unmixing coefficients.
    """

    spots: ColumnTable
    conditions: ColumnTable
    calibration: ColumnTable


def analyze_probes(
    labels: Plane,
    image: Image,
    probes: Sequence[Probe],
    imported_points: Mapping[str, Array],
    worker_count: int,
    *,
    correct_outlines: bool,
) -> ProbeAnalysis:
    """Apply `analyze_channels` to the `probes` of `image`. `imported_points` are by probe name.

    Raises
    ------
    InputError
        If the image is a color JPEG whose compression has copied spots between its channels, or saturated
        nuclear stain bleeds into a probe's channel in most of the nuclear area.
    """
    names = image.info.channel_names
    nuclear_index = image.info.nuclear_channel.value
    indices = [find_channel(names, probe.channel) or 0 for probe in probes]
    channels = [
        ProbeChannel(
            probe.name,
            split_z_planes(image.channels[index]),
            probe.detection,
            imported_points.get(probe.name),
        )
        for probe, index in zip(probes, indices, strict=True)
    ]
    other_channels = [
        ProbeChannel(name, split_z_planes(image.channels[index]), SpotDetectionSettings())
        for index, name in enumerate(names)
        if index not in (nuclear_index, *indices) and len(names) <= _MAX_UNMIXED_CHANNELS
    ]
    nuclear_planes = None if nuclear_index in indices else split_z_planes(image.nuclear)
    analysis = analyze_channels(
        labels, nuclear_planes, channels, other_channels, worker_count, correct_outlines=correct_outlines
    )
    for probe in probes:
        masked_fractions = analysis.conditions["masked_fraction"][analysis.conditions["probe"] == probe.name]
        if masked_fractions.sum() > MAX_SATURATED_FRACTION * len(masked_fractions):
            raise InputError(
                f"{image.info.id}: the nuclear stain is saturated in {masked_fractions.mean():.0%} of the "
                f"nuclear area, so its bleed-through into {probe.name} cannot be subtracted. "
                "Use a shorter exposure."
            )
    if [get_image_format(path) for path in image.info.files] == [".jpg"]:
        _check_no_ghosts(analysis.calibration, image.info.id, imported_points)
    analysis.spots["edt_um"] = analysis.spots["edt_px"] * (image.info.pixel_size_um.value or np.nan)
    return analysis


def _check_no_ghosts(calibration: ColumnTable, image_id: str, imported_names: Collection[str]) -> None:
    """Raise `InputError` if JPEG's chroma subsampling, which no coefficient describes, gives false spots."""
    for name, fraction in zip(calibration["probe"], calibration["share_ghosts"], strict=True):
        if fraction > _MAX_JPEG_GHOST_FRACTION and name not in imported_names:
            raise InputError(
                f"{image_id}: {fraction:.0%} of the spots of {name} lie on a brighter spot of another "
                "channel. JPEG compression copies small spots between colours, so they cannot be counted. "
                "Export the original image as TIFF or PNG, or as one file for each channel."
            )


def analyze_channels(
    labels: Plane,
    nuclear_planes: Sequence[Plane] | None,
    channels: Sequence[ProbeChannel],
    other_channels: Sequence[ProbeChannel] = (),
    worker_count: int = 1,
    *,
    correct_outlines: bool = True,
) -> ProbeAnalysis:
    """Unmix the probes' `channels`, detect and count their spots, and measure their radial position.

    Parameters
    ----------
    labels : (rows, columns) integer plane
        The label image of the nuclei.
    nuclear_planes
        The nuclear stain in z order, or None if there is none.
    channels
        The probes.
    other_channels
        Further channels, which are searched only as sources of cross-talk.
    worker_count
        The number of threads.
    correct_outlines
        Whether to measure positions from the edge of the nuclear stain, instead of from the given outlines.
    """
    all_channels = [*channels, *other_channels]
    tile_px = _TILE_PX if len(channels[0].planes) <= _MAX_SHALLOW_STACK_PLANES else _DEEP_STACK_TILE_PX
    boxes = find_bounding_boxes(labels, split_into_windows(labels.shape, tile_px), worker_count)
    if not len(boxes):
        return _create_empty_analysis(channels)

    def read_window(group_boxes: Array) -> GroupWindow:
        return read_group_window(
            read_object_group(labels, group_boxes, _MARGIN_PX),
            nuclear_planes,
            all_channels,
            correct_outlines=correct_outlines,
        )

    box_groups = sorted(group_boxes_by_tile(boxes, tile_px), key=len, reverse=True)
    nucleus_counts = np.cumsum(list(map(len, box_groups)))
    sample_size = min(
        int(np.searchsorted(nucleus_counts, _MIN_CALIBRATION_NUCLEI)) + 1, _MAX_CALIBRATION_GROUPS
    )
    windows = list(map(read_window, box_groups[:sample_size]))
    mixing, detections = estimate_mixing(windows, all_channels)
    results = [
        _measure_window(window, channels, mixing, window_detections)
        for window, window_detections in zip(windows, detections, strict=True)
    ]
    del windows, detections
    results += map_in_threads(
        lambda group_boxes: _measure_window(read_window(group_boxes), channels, mixing, None),
        box_groups[sample_size:],
        worker_count,
    )
    source_names = [channel.name for channel in all_channels]
    spot_tables, condition_tables, calibration = classify_probes(results, channels, mixing, source_names)
    spots = sort_by_label(
        concatenate_tables(
            {name: table[name] for name in _SPOT_COLUMNS if name in table} for table in spot_tables
        )
    )
    conditions = sort_by_label(concatenate_tables(condition_tables))
    _add_radial_positions(labels, boxes, spots, conditions, worker_count)
    return ProbeAnalysis(
        {name: spots[name] for name in _SPOT_COLUMNS},
        {name: conditions[name] for name in ("label", "probe", *CONDITION_COLUMNS, "planted_cedt")},
        calibration,
    )


def _measure_window(
    window: GroupWindow,
    channels: Sequence[ProbeChannel],
    mixing: Mixing,
    detections: Sequence[Detection] | None,
) -> GroupResult:
    """Measure all `channels` in `window`. `detections` are reused if they were made with `mixing`."""
    rows, columns = window.group.window
    result = GroupResult([], [], window.areas)
    for index, (channel, pixels) in enumerate(zip(channels, window.channels, strict=False)):
        detection = detections[index] if detections else detect_candidates(window, channel, index, mixing)
        dx, dy, dz = channel.settings.offset_px
        candidates = detection.candidates
        # `read_group_window` has already compensated for the integer part of the offset.
        result.candidates.append(
            candidates
            | {
                "y_px": candidates["y_px"] + (rows.start + round(dy) - dy),
                "x_px": candidates["x_px"] + (columns.start + round(dx) - dx),
                "z": candidates["z"] - dz,
            }
        )
        conditions = measure_conditions(window, channel, pixels, detection)
        conditions["planted_y_px"] += rows.start
        conditions["planted_x_px"] += columns.start
        result.conditions.append(conditions)
    return result


def _create_empty_analysis(channels: Sequence[ProbeChannel]) -> ProbeAnalysis:
    def create_table(names: Sequence[str]) -> ColumnTable:
        return {name: np.empty(0) for name in names} | {
            "label": np.empty(0, np.int64),
            "probe": np.empty(0, object),
        }

    spots = create_table(_SPOT_COLUMNS) | fill_spot_defaults({"label": np.empty(0, np.int64)})
    calibration = concatenate_tables(describe_calibration(channel.name, SpotModel()) for channel in channels)
    return ProbeAnalysis(
        spots, create_table(("label", "probe", *CONDITION_COLUMNS, "planted_cedt")), calibration
    )


def _add_radial_positions(
    labels: Plane, boxes: Array, spots: ColumnTable, conditions: ColumnTable, worker_count: int
) -> None:
    """Add the radial columns to `spots`, and `planted_cedt` to `conditions`, in place."""
    spots |= {name: np.empty(count_rows(spots)) for name in _RADIAL_COLUMNS}
    conditions["planted_cedt"] = np.empty(count_rows(conditions))
    spot_points = np.column_stack([spots["y_px"], spots["x_px"]])
    planted_points = np.column_stack([conditions["planted_y_px"], conditions["planted_x_px"]])

    def measure_group(group: ObjectGroup) -> None:
        rows, columns = group.window
        for label, top, bottom, left, right in group.boxes.tolist():
            spot_rows, condition_rows = (
                slice(*np.searchsorted(table["label"], [label, label + 1])) for table in (spots, conditions)
            )
            points = np.concatenate([spot_points[spot_rows], planted_points[condition_rows]])
            positions = measure_radial_position(
                group.labels[top:bottom, left:right] == label,
                points - (rows.start + top, columns.start + left),
                conditions["outline_offset_px"][condition_rows.start],
            )
            spot_count = spot_rows.stop - spot_rows.start
            for name in _RADIAL_COLUMNS:
                spots[name][spot_rows] = positions[name][:spot_count]
            conditions["planted_cedt"][condition_rows] = positions["cedt"][spot_count:]

    list(map_object_groups(labels, boxes, measure_group, margin_px=0, tile_px=_TILE_PX, workers=worker_count))
    spots["shell"] = assign_shells(spots["cedt"])
