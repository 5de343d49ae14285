"""Checks that an image is complete and shows fluorescent nuclei, before it is segmented."""

from nuclens.core.errors import InputError
from nuclens.images.dark_object_detection import has_dark_objects
from nuclens.images.field_correlation import (
    compute_structure_spectrum,
    find_correlation_peak,
    read_central_crop,
)
from nuclens.images.image import Image
from nuclens.images.label_image_detection import check_is_intensity_image

_OVERRIDE_HINT = "To process the image regardless, pass --no-check-content."
_MAX_CYCLE_OFFSET_PX = 2
_CYCLE_SEARCH_RADIUS_PX = 128
_MIN_CYCLE_SIGNIFICANCE = 8.0


def check_image_content(image: Image, *, is_segmented: bool = True, has_markers: bool = True) -> None:
    """Raise `InputError` if `image` is incomplete, a mask, not fluorescence, or misregistered between cycles.

    Parameters
    ----------
    is_segmented
        Whether a segmenter will look for bright nuclei in the image, as opposed to measuring imported masks.
    has_markers
        Whether the channels other than the nuclear one will be measured.
    """
    for channel in image.channels if has_markers else [image.nuclear]:
        for plane in channel.raster_planes:
            plane.check_complete()
    check_is_intensity_image(image)
    if is_segmented and has_dark_objects(image.nuclear):
        raise InputError(
            f"{_get_name(image)}: the nuclear channel has dark objects on a bright background, as in a "
            "bright-field, H&E or inverted image. Pass a fluorescence channel with bright nuclei. "
            + _OVERRIDE_HINT
        )
    if has_markers:
        _check_cycle_registration(image)


def _check_cycle_registration(image: Image) -> None:
    """Compare the nuclear stain of each cycle with the nuclear channel, because nuclens does not register."""
    if not image.repeated_nuclear_indices:
        return
    reference = compute_structure_spectrum(read_central_crop(image.nuclear))
    for index in image.repeated_nuclear_indices:
        spectrum = compute_structure_spectrum(read_central_crop(image.channels[index]))
        peak = find_correlation_peak(reference * spectrum.conj(), _CYCLE_SEARCH_RADIUS_PX)
        if peak.significance >= _MIN_CYCLE_SIGNIFICANCE and peak.offset_px > _MAX_CYCLE_OFFSET_PX:
            raise InputError(
                f"{_get_name(image)}: the cycles are not registered: {image.info.channel_names[index]} is "
                f"{peak.offset_px:.0f} px off the nuclear channel, so markers would be measured outside "
                f"their nuclei. Register the cycles, or pass --no-markers. {_OVERRIDE_HINT}"
            )


def _get_name(image: Image) -> str:
    return image.nuclear.raster_planes[0].raster.name
