"""Draw enlarged nuclei of each sample, with their accepted and rejected spots."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
import pandas as pd

from nuclens.core.array_types import Array, Plane
from nuclens.core.errors import InputError
from nuclens.core.sequences import select_spaced_indices
from nuclens.core.windows import expand_window
from nuclens.gene_position.settings import Probe
from nuclens.images.channels import find_channel
from nuclens.images.image import Image
from nuclens.io.label_images import open_labels
from nuclens.pipeline.run_pipeline import RunPipeline
from nuclens.reporting.html_output import RgbColor
from nuclens.reporting.overlays import convert_to_display_gray, find_boundaries

_NUCLEAR_RGB = (45, 70, 170)
_OUTLINE_RGB = (150, 150, 150)
_MAX_THUMBNAILS = 240
_NUCLEI_PER_GALLERY_RANGE = (1, 6)
"""Every sample has a gallery. In a large study they are shorter, which limits the size of the report."""
_THUMBNAIL_SIDE_PX = 232
_THUMBNAIL_GAP_PX = 4
_MIN_MARKER_RADIUS_PX = 8
_MARKER_RADIUS_SIGMAS = 2.2
_CROSS_SIZE_PX = 9
_BACKGROUND_GAIN = 0.45
"""The intensity factor outside the nucleus. The contrast limits would otherwise saturate bright neighbors."""


@dataclass(frozen=True)
class SpotGallery:
    """A row of thumbnails of one sample's nuclei. `pixels` is RGB, and `labels` is in left-to-right order."""

    sample: str
    image_id: str
    labels: list[int]
    pixels: Array


def draw_spot_galleries(
    pipeline: RunPipeline, selected_nuclei: pd.DataFrame, probe_colors: Mapping[str, RgbColor]
) -> list[SpotGallery]:
    """Return a gallery for each sample, from its readable image with the most `selected_nuclei`."""
    run = pipeline.run
    records_by_id = {record.id: record for record in run.images_with_spots}
    selected_nuclei = selected_nuclei[selected_nuclei["image"].isin(records_by_id)]
    samples = list(selected_nuclei.groupby("sample", sort=False, observed=True))
    nucleus_count = int(np.clip(_MAX_THUMBNAILS // max(len(samples), 1), *_NUCLEI_PER_GALLERY_RANGE))

    def draw_gallery(named_sample: tuple[Any, pd.DataFrame]) -> SpotGallery | None:
        sample, sample_nuclei = named_sample
        record = records_by_id[sample_nuclei["image"].value_counts().index[0]]
        ranked_labels = sample_nuclei["label"][sample_nuclei["image"] == record.id].to_numpy()
        gallery_labels = ranked_labels[select_spaced_indices(len(ranked_labels), nucleus_count)]
        nuclei = pd.DataFrame(run.read_image_nuclei(record, ["major_axis_px"])).set_index("label")
        spots = pd.DataFrame(run.read_image_spots(record, include_rejected=True))
        try:
            with (
                pipeline.locator.open_image(record) as image,
                open_labels(run.folder.labels(record.id), image.info.shape) as labels,
            ):
                thumbnails = [
                    _draw_thumbnail(image, labels, nucleus, spots, run.manifest.probes, probe_colors)
                    for nucleus in nuclei.loc[gallery_labels].itertuples()
                ]
        except InputError:  # The overlay section of the report shows the error message.
            return None
        return SpotGallery(str(sample), record.id, gallery_labels.tolist(), np.hstack(thumbnails))

    return [gallery for gallery in map(draw_gallery, samples) if gallery]


def _draw_thumbnail(
    image: Image,
    labels: Plane,
    nucleus: Any,
    spots: pd.DataFrame,
    probes: Sequence[Probe],
    probe_colors: Mapping[str, RgbColor],
) -> Array:
    """Draw an RGB composite of one nucleus and mark its spots. `nucleus` is a row indexed by label."""
    y = round(nucleus.y_px)
    x = round(nucleus.x_px)
    radius_px = round(0.6 * nucleus.major_axis_px) + 3
    window = expand_window((slice(y, y + 1), slice(x, x + 1)), radius_px, labels.shape)
    origin_xy = np.array([window[1].start, window[0].start])
    scale = _THUMBNAIL_SIDE_PX / (2 * radius_px + 1)
    translation = (_THUMBNAIL_SIDE_PX - 1) / 2 - scale * ((x, y) - origin_xy)
    transform = np.column_stack([scale * np.eye(2), translation])
    mask = np.asarray(labels[window]) == nucleus.Index

    def warp_to_thumbnail(pixels: Array, interpolation: int = cv2.INTER_CUBIC) -> Array:
        thumbnail_size_px = (_THUMBNAIL_SIDE_PX, _THUMBNAIL_SIDE_PX)
        return cv2.warpAffine(pixels, transform, thumbnail_size_px, flags=interpolation)

    intensities = [convert_to_display_gray(image.nuclear[window]) / np.float32(255)]
    for probe in probes:
        channel = image.channels[find_channel(image.info.channel_names, probe.channel) or 0]
        intensities.append(_normalize_probe_intensity(channel[window], mask))
    colors = np.array([_NUCLEAR_RGB, *(probe_colors[probe.name] for probe in probes)], np.float32)
    composite = (np.dstack(intensities) @ colors).clip(0, 255) * np.where(mask, 1, _BACKGROUND_GAIN)[
        ..., None
    ]
    rgb = warp_to_thumbnail(composite.astype(np.uint8))
    rgb[find_boundaries(warp_to_thumbnail(mask.view(np.uint8), cv2.INTER_NEAREST))] = _OUTLINE_RGB
    for spot in spots[spots["label"] == nucleus.Index].to_dict("records"):
        center = (
            np.rint(transform @ [spot["x_px"] - origin_xy[0], spot["y_px"] - origin_xy[1], 1])
            .astype(int)
            .tolist()
        )
        _draw_marker(rgb, spot, center, scale, probe_colors[spot["probe"]])
    return np.pad(rgb, [(0, 0), (0, _THUMBNAIL_GAP_PX), (0, 0)], constant_values=128)


def _draw_marker(
    rgb: Array, spot: Mapping[Any, Any], center: list[int], scale: float, color: RgbColor
) -> None:
    """Draw a cross on a rejected `spot`, or else a circle with its number of copies unless that is 1."""
    if spot["rejection"]:
        cv2.drawMarker(rgb, center, color, cv2.MARKER_TILTED_CROSS, _CROSS_SIZE_PX, 1, cv2.LINE_AA)
        return
    radius_px = round(np.fmax(_MARKER_RADIUS_SIGMAS * scale * spot["fitted_sigma_px"], _MIN_MARKER_RADIUS_PX))
    cv2.circle(rgb, center, radius_px, color, 1, cv2.LINE_AA)
    if spot["copies"] > 1 or spot["lower_bound"]:
        text = f"{spot['copies']}+" if spot["lower_bound"] else str(spot["copies"])
        origin = (center[0] + radius_px, center[1] - radius_px // 2)
        cv2.putText(rgb, text, origin, cv2.FONT_HERSHEY_SIMPLEX, 0.5, color, 1, cv2.LINE_AA)


def _normalize_probe_intensity(pixels: Array, mask: Array) -> Array:
    """Scale `pixels` to [0, 1], from the median to the maximum within `mask`."""
    intensity = np.nan_to_num(pixels.astype(np.float32))
    median, upper_quartile, maximum = np.quantile(intensity[mask], [0.5, 0.75, 1])
    # The lower bound on the range keeps the noise dim in a nucleus that has no spot.
    display_range = max(maximum - median, 8 * (upper_quartile - median)) or 1
    return np.asarray(((intensity - median) / display_range).clip(0, 1), np.float32)
