"""Classification of the content of an RGB or RGBA image from its pixel statistics."""

from collections.abc import Sequence
from enum import Enum, auto

import numpy as np

from nuclens.core.array_types import Array, Plane
from nuclens.core.windows import sort_quasirandomly, split_into_windows

_WINDOW_COUNT = 16
_WINDOW_SIZE_PX = 512
_BLUE_INDEX = 2


class RgbContent(Enum):
    """The kinds of image that a file with three or four samples per pixel can contain."""

    GRAYSCALE = auto()
    BLUE_COUNTERSTAIN = auto()
    NO_BLUE_SIGNAL = auto()
    BRIGHT_FIELD = auto()
    FOUR_CHANNELS = auto()


def classify_rgb_content(samples: Sequence[Plane]) -> RgbContent:
    """Classify an image from a subsample of its red, green, blue and optional alpha planes."""
    pixels = _sample_pixels(samples)
    # An alpha channel is expected to be binary, so more values indicate a fourth intensity channel.
    if len(pixels) > 3 and len(np.unique(pixels[3:])) > 2:
        return RgbContent.FOUR_CHANNELS
    rgb = pixels[:3].astype(np.float32)
    if (rgb == rgb[0]).all():
        return RgbContent.GRAYSCALE
    lower_quantile, median, upper_quantile = np.quantile(rgb[:, ::4], [0.001, 0.5, 0.999], axis=1)
    # Fluorescence has a dark background and a long upper tail, whereas bright-field has a long lower tail.
    if (median > 0.45 * rgb.max()).all() and (
        upper_quantile - median < 1.5 * (median - lower_quantile)
    ).all():
        return RgbContent.BRIGHT_FIELD
    # JPEG compression causes weak crosstalk from a bright color into the other two.
    intensity_ranges = np.ptp(rgb, axis=1)
    standard_deviations = rgb.std(axis=1)
    if (
        intensity_ranges[_BLUE_INDEX] <= 0.4 * intensity_ranges.max()
        and standard_deviations[_BLUE_INDEX] <= 0.1 * standard_deviations.max()
    ):
        return RgbContent.NO_BLUE_SIGNAL
    return RgbContent.BLUE_COUNTERSTAIN


def _sample_pixels(samples: Sequence[Plane]) -> Array:
    """Return an array of shape (samples, pixels) from quasirandom windows.

    Sampling continues until `_WINDOW_COUNT` windows are not constant, because a sample of only black windows
    would be classified as grayscale.
    """
    blocks = []
    nonconstant_count = 0
    windows = sort_quasirandomly(split_into_windows(samples[0].shape, _WINDOW_SIZE_PX))
    for index, window in enumerate(windows):
        pixels = np.stack([sample[window][::2, ::2].ravel() for sample in samples])
        is_constant = (pixels == pixels[:, :1]).all()
        if index < _WINDOW_COUNT or not is_constant:
            blocks.append(pixels)
        if not is_constant:
            nonconstant_count += 1
        if nonconstant_count == _WINDOW_COUNT:
            break
    return np.concatenate(blocks, axis=1)
