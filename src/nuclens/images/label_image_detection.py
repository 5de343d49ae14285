"""Detection of a label image or a binary mask that was passed as an intensity image."""

import numpy as np

from nuclens.core.array_types import Array
from nuclens.core.errors import InputError
from nuclens.core.windows import get_central_window
from nuclens.images.image import Image

_CROP_SIZE_PX = 2560
_ROW_STRIDE = 3
_MIN_MEAN_RUN_PX = 3
_MIN_RUN_COUNT = 2
_MIN_LABELS_FOR_STATISTICS = 20


def check_is_intensity_image(image: Image) -> None:
    """Raise `InputError` if the center of the nuclear channel appears to be a label image or a binary mask.

    In-memory arrays and explicitly selected channels are not checked.
    """
    info = image.info
    if not info.files or image.is_nuclear_channel_explicit:
        return
    pixels = image.nuclear[get_central_window(info.shape, _CROP_SIZE_PX)][::_ROW_STRIDE]
    if is_mask(pixels):
        kind = "binary mask" if _is_binary_mask(pixels) else "label image"
        raise InputError(
            f"{info.files[0]}: the file looks like a {kind}. Pass it to `nuclens measure` as --masks. "
            f"If it is an intensity image, pass --channel {info.nuclear_channel.value}."
        )


def is_mask(pixels: Array) -> bool:
    """Return whether `pixels` consist of constant regions: two values, or labels on a background of 0."""
    return _is_binary_mask(pixels) or _is_label_image(pixels)


def _is_binary_mask(pixels: Array) -> bool:
    is_high = pixels == pixels.max()
    if is_high.all() or not (is_high | (pixels == pixels.min())).all():
        return False
    # An image with at most one count per pixel also has two values, but they do not form regions.
    minority_count = min(np.count_nonzero(is_high), np.count_nonzero(~is_high))
    run_count = np.count_nonzero(is_high[:, 1:] != is_high[:, :-1]) / 2
    return bool(minority_count >= _MIN_MEAN_RUN_PX * run_count >= _MIN_MEAN_RUN_PX * _MIN_RUN_COUNT)


def _is_label_image(pixels: Array) -> bool:
    is_foreground = pixels[:, 1:] != 0
    is_transition = pixels[:, 1:] != pixels[:, :-1]
    is_textured = np.count_nonzero(is_foreground & is_transition) >= 0.2 * np.count_nonzero(is_foreground)
    if is_textured or is_foreground.mean() >= 0.98:
        return False
    unique_values, areas = np.unique(pixels[pixels != 0], return_counts=True)
    if len(unique_values) < _MIN_LABELS_FOR_STATISTICS:
        return len(unique_values) > 1 and bool(unique_values[-1] == len(unique_values))
    # In an upsampled or clipped intensity image, every value occurs in many rows.
    rows_per_value = np.count_nonzero(np.diff(np.sort(pixels, axis=1), axis=1)) / len(unique_values)
    # The labels of a cropped label image are not consecutive. It differs from an upsampled image, which has
    # transitions in few columns, and from a clipped image, in which one value dominates.
    is_label_crop = is_transition.any(axis=0).mean() > 0.6 and areas.max() < 0.2 * areas.sum()
    return bool(
        rows_per_value < 0.25 * len(pixels) and (is_label_crop or np.median(np.diff(unique_values)) == 1)
    )
