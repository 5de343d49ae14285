"""Cross-correlation of two images, which shows whether they are of one field, and their offset."""

from typing import NamedTuple

import numpy as np

from nuclens.core.array_types import Array, Plane
from nuclens.core.windows import get_central_window

_CROP_SIZE_PX = 512
_FINE_SIGMA_PX = 1.5
_COARSE_SIGMA_PX = 8.0


class CorrelationPeak(NamedTuple):
    """The strongest correlation of two images.

    Attributes
    ----------
    coefficient
        The absolute value of Pearson's coefficient. A membrane marker correlates negatively with the nuclei.
    significance
        The ratio of `coefficient` to the root mean square of the coefficients at all offsets.
    offset_px
        The length of the offset at which it occurs.
    """

    coefficient: float
    significance: float
    offset_px: float


def read_central_crop(plane: Plane) -> Array:
    """Return the center of `plane` as float32, with 0 for the values that are not finite."""
    pixels = np.asarray(plane[get_central_window(plane.shape, _CROP_SIZE_PX)], np.float32)
    return np.nan_to_num(pixels, posinf=0, neginf=0)


def compute_structure_spectrum(pixels: Array) -> Array:
    """Return the Fourier transform of the cell-sized structure in `pixels`, normalized to unit energy.

    Hot pixels and uneven illumination are removed, because all images from one camera share them.
    """
    import cv2  # The import is slow, and most inputs need no correlation.

    denoised = cv2.medianBlur(
        np.ascontiguousarray(pixels.clip(*np.quantile(pixels[::2, ::2], [0.01, 0.99])), np.float32), 3
    )
    fine, coarse = (cv2.GaussianBlur(denoised, (0, 0), sigma) for sigma in (_FINE_SIGMA_PX, _COARSE_SIGMA_PX))
    structure = (fine - coarse).astype(np.float64)
    structure -= structure.mean()
    return np.fft.rfft2(structure / (np.linalg.norm(structure) or 1))


def find_correlation_peak(cross_spectrum: Array, max_offset_px: int) -> CorrelationPeak:
    """Return the best correlation within `max_offset_px`.

    `cross_spectrum` is one result of `compute_structure_spectrum` times the conjugate of another.
    """
    coefficients = np.abs(np.fft.irfft2(cross_spectrum))
    row_offsets, column_offsets = (
        np.abs(np.fft.fftfreq(length, 1 / length)) for length in coefficients.shape
    )
    offsets_px = np.hypot(row_offsets[:, None], column_offsets)
    index = np.where(offsets_px <= max_offset_px, coefficients, 0).argmax()
    coefficient = float(coefficients.flat[index])
    root_mean_square = float(np.sqrt(np.mean(coefficients**2)))
    return CorrelationPeak(coefficient, coefficient / (root_mean_square or 1), float(offsets_px.flat[index]))
