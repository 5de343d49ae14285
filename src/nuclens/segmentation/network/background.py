"""A fast test for tiles that contain only background, so that inference can be skipped for them."""

import cv2
import numpy as np

from nuclens.core.array_types import FloatArray
from nuclens.core.filters import blur_gaussian, downsample_mean

# The sigmas of the difference of Gaussians refer to half the working resolution, where nuclei are 8 px wide.
_BLOB_SIGMA_PX = 1.5
_SURROUND_SIGMA_PX = 5.0
_MAX_RESPONSE_TO_NOISE_RATIO = 1.2
"""The response to unit-variance white noise has a standard deviation of 0.17; 1.2 is 7 sigma."""
_NEGLIGIBLE_CONTRAST_FRACTION = 0.004
"""A response up to this fraction of the nuclear contrast is background at any noise level."""
_SIGNIFICANT_CONTRAST_FRACTION = 0.1
"""A response above this fraction of the nuclear contrast is foreground at any noise level."""
_NORMAL_MEDIAN_ABSOLUTE_DEVIATION = 0.6745


def is_background(image: FloatArray, contrast: float) -> bool:
    """Return whether `image` has no nucleus-sized blob above its noise. Ambiguous cases return False.

    `image` is a 2D tile at the working resolution. `contrast` is the intensity range of the nuclei in the
    full image, or 0 if no nuclei were detected.
    """
    half_resolution_image = downsample_mean(image, 2)
    if min(half_resolution_image.shape) < 3:
        return False
    smoothed_image = blur_gaussian(
        np.asarray(cv2.medianBlur(half_resolution_image, 3), np.float32), _BLOB_SIGMA_PX
    )
    quarter_resolution_image = downsample_mean(smoothed_image, 2)
    max_response = float(
        (quarter_resolution_image - blur_gaussian(quarter_resolution_image, _SURROUND_SIGMA_PX / 2)).max()
    )
    # The second difference of white noise has six times the variance of the noise.
    median_difference = float(np.median(np.abs(np.diff(half_resolution_image[::4], 2))))
    noise_sigma = median_difference / np.sqrt(6) / _NORMAL_MEDIAN_ABSOLUTE_DEVIATION
    threshold = min(
        _MAX_RESPONSE_TO_NOISE_RATIO * noise_sigma, _SIGNIFICANT_CONTRAST_FRACTION * contrast or np.inf
    )
    return bool(max_response <= max(_NEGLIGIBLE_CONTRAST_FRACTION * contrast, threshold))
