"""The napari layers of an image's channels, spots and regions."""

from collections.abc import Iterator
from itertools import cycle
from typing import Any

import numpy as np
import shapely
from napari.layers import Image as ImageLayer
from napari.layers import Points, Shapes

from nuclens.core.array_types import Array, Window
from nuclens.core.filters import fill_no_data
from nuclens.images.image import Image
from nuclens.napari_plugin.pyramid import Pyramid
from nuclens.runs.manifest import ProcessedImage
from nuclens.runs.run import Run

_COLOR_NAMES = ("green", "magenta", "red", "cyan", "yellow", "blue")
_SPOT_COLOR_NAMES = ("red", "cyan", "magenta", "orange")
_CONTRAST_QUANTILES = (0.01, 0.999)
_SPOT_DIAMETER_PX = 5
_PIXEL_CENTER = 0.5
"""Regions are measured from the corner of the first pixel, and napari measures from its center."""


def build_transform(image: ProcessedImage) -> dict[str, Any]:
    """Return the layer arguments that place pixel coordinates in µm, if `image` has a pixel size."""
    pixel_size_um = image.pixel_size_um.value
    return {"scale": (pixel_size_um,) * 2, "units": ("um",) * 2} if pixel_size_um else {}


def create_channel_layers(
    record: ProcessedImage, image: Image, sample_window: Window
) -> Iterator[ImageLayer]:
    """Yield a lazy layer for each channel, with contrast limits from `sample_window`.

    Only the nuclear channel is visible, because the others would obscure the outlines and are slow to read.
    """
    color_names = cycle(_COLOR_NAMES)
    for index, (name, channel) in enumerate(zip(record.channel_names, image.channels, strict=True)):
        is_nuclear = index == record.nuclear_channel.value
        sample = channel[sample_window]
        levels = Pyramid(channel, sample.dtype).levels
        yield ImageLayer(
            levels if len(levels) > 1 else levels[0],
            multiscale=len(levels) > 1,
            rgb=False,
            name=name,
            colormap="gray" if is_nuclear else next(color_names),
            blending="additive",
            contrast_limits=_compute_contrast_limits(sample),
            visible=is_nuclear,
            **build_transform(record),
        )


def create_spot_layers(run: Run, image: ProcessedImage) -> Iterator[Points]:
    """Yield a layer with the signals of each probe that `fish` measured in `image`."""
    if not (probes := run.list_probes(image)):
        return
    spots = run.read_image_spots(image)
    for probe, color_name in zip(probes, cycle(_SPOT_COLOR_NAMES), strict=False):
        is_probe = spots["probe"] == probe.name
        layer = Points(
            np.column_stack([spots["y_px"][is_probe], spots["x_px"][is_probe]]),
            name=f"{probe.name} spots",
            size=_SPOT_DIAMETER_PX,
            face_color="transparent",
            border_color=color_name,
            border_width=0.1,
            **build_transform(image),
        )
        layer.editable = False
        yield layer


def create_region_layers(run: Run, image: ProcessedImage) -> Iterator[Shapes]:
    """Yield one layer with the boundaries of the named regions of `image`, if it has any."""
    rings = [
        (name, shapely.get_coordinates(ring)[:, ::-1] - _PIXEL_CENTER)
        for name, geometry in run.samples.regions.get(image.id, {}).items()
        for ring in shapely.get_rings(shapely.get_parts(geometry))
    ]
    if rings:
        layer = Shapes(
            [vertices for _, vertices in rings],
            shape_type="path",
            name="regions",
            features={"region": [name for name, _ in rings]},
            text="region",
            edge_color="white",
            edge_width=max(max(image.shape) / 1000, 1),
            **build_transform(image),
        )
        layer.editable = False
        yield layer


def _compute_contrast_limits(sample: Array) -> tuple[float, float]:
    low, high = np.quantile(fill_no_data(sample), _CONTRAST_QUANTILES).tolist()
    return low, high if high > low else low + max(abs(low), 1)
