"""Detachment of outlines from the image border, where only background pixels connect them to it.

After downsampling, a gap of a few pixels between a nucleus and the border is too narrow for the network to
resolve. The nucleus would then be flagged as `on_border`, and excluded from the analysis.
"""

import numpy as np

from nuclens.core.array_types import FloatArray, LabelArray, Window

_MIN_ZOOM = 1.5
_BAND_WORKING_PX = 3
_MAX_BACKGROUND_FRACTION = 0.3
"""The maximum intensity of a background pixel, as a fraction of the upper quartile within the object."""


def trim_border_contacts(
    labels: LabelArray, intensity: FloatArray, window: Window, image_shape: tuple[int, ...], zoom: float
) -> None:
    """Remove the background pixels near the border from each object that touches it only with such pixels.

    Parameters
    ----------
    labels
        The label image of `window`, which is modified in place.
    intensity
        The pixels of `window`.
    window, image_shape
        These determine which sides of `labels` are the border of the image.
    zoom
        The width of a working pixel, in image pixels.
    """
    if zoom < _MIN_ZOOM:
        return
    rows, columns = window
    # The order is that in which `np.rot90` moves each side to the top.
    is_border = [
        rows.start == 0,
        columns.stop == image_shape[1],
        rows.stop == image_shape[0],
        columns.start == 0,
    ]
    band_px = round(_BAND_WORKING_PX * zoom)
    for turn_count in np.flatnonzero(is_border).tolist():
        band_labels = np.rot90(labels, turn_count)[: 2 * band_px]
        band_intensity = np.rot90(intensity, turn_count)[: 2 * band_px]
        band_intensity = band_intensity - band_intensity.min()
        for label in np.setdiff1d(band_labels[0], 0):
            contact_columns = np.flatnonzero(band_labels[0] == label)
            vicinity = np.s_[:, max(contact_columns[0] - 2 * band_px, 0) : contact_columns[-1] + 2 * band_px]
            object_mask = band_labels[vicinity] == label
            threshold = _MAX_BACKGROUND_FRACTION * np.quantile(band_intensity[vicinity][object_mask], 0.75)
            if (band_intensity[0, contact_columns] < threshold).all():
                background_mask = object_mask & (band_intensity[vicinity] < threshold)
                band_labels[vicinity][:band_px][background_mask[:band_px]] = 0
