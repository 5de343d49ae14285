"""Render round Gaussians, and measure the amplitude and the elongation of a spot at a known position.

A component is one row of a float64 array with the columns `AMPLITUDE`, `Y`, `X` and `SIGMA`.
"""

import numpy as np

from nuclens.core.array_types import Array, FloatArray
from nuclens.core.jit import compile_kernel

PARAMETER_COUNT = 4
AMPLITUDE, Y, X, SIGMA = range(PARAMETER_COUNT)
MIN_SIGMA_PX = 0.6
WINDOW_RADIUS_SIGMAS = 2.8
_SUPPORT_RADIUS_SIGMAS = 4


@compile_kernel
def add_gaussian(image: FloatArray, amplitude: float, y: float, x: float, sigma_px: float) -> None:
    """Add a Gaussian with its center at (`y`, `x`) to the 2D `image`, in place."""
    radius_px = _SUPPORT_RADIUS_SIGMAS * sigma_px
    left = max(int(x - radius_px + 1), 0)
    right = min(int(x + radius_px + 1), image.shape[1])
    column_profile = evaluate_profile(left, right, x, sigma_px)
    for row in range(max(int(y - radius_px + 1), 0), min(int(y + radius_px + 1), len(image))):
        row_factor = amplitude * np.exp(-0.5 * ((row - y) / sigma_px) ** 2)
        for index in range(right - left):
            image[row, left + index] += row_factor * column_profile[index]


@compile_kernel
def render_components(image: FloatArray, components: Array, sign: float) -> None:
    """Add `sign` times each of `components` to the 2D `image`, in place."""
    for index in range(len(components)):
        component = components[index]
        if component[AMPLITUDE] > 0:
            add_gaussian(image, sign * component[AMPLITUDE], component[Y], component[X], component[SIGMA])


@compile_kernel
def measure_amplitude(plane: Array, y: float, x: float, sigma_px: float) -> float:
    """Return the least-squares amplitude of a Gaussian of fixed shape above a constant, in a 2D `plane`."""
    top, bottom, left, right = get_square(y, x, sigma_px, plane.shape)
    column_profile = evaluate_profile(left, right, x, sigma_px)
    model_sum = squared_sum = pixel_sum = product_sum = 0.0
    for row in range(top, bottom):
        row_factor = np.exp(-0.5 * ((row - y) / sigma_px) ** 2)
        for index in range(right - left):
            model = row_factor * column_profile[index]
            model_sum += model
            squared_sum += model * model
            pixel_sum += plane[row, left + index]
            product_sum += model * plane[row, left + index]
    count = max((bottom - top) * (right - left), 1)
    return (product_sum - model_sum * pixel_sum / count) / max(squared_sum - model_sum**2 / count, 1e-9)


@compile_kernel
def measure_elongations(residual: FloatArray, is_saturated: Array, components: Array) -> Array:
    """Return the amplitude of the quadrupole in `residual` at each component, relative to its own."""
    elongations = np.empty(len(components))
    for index in range(len(components)):
        elongation, _ = measure_quadrupole(residual, is_saturated, components[index], 0.0)
        elongations[index] = elongation / components[index, AMPLITUDE]
    return elongations


@compile_kernel
def measure_quadrupole(
    image: FloatArray, is_saturated: Array, component: Array, amplitude: float
) -> tuple[float, float]:
    """Return the amplitude and the angle of the elongation of a spot that has `amplitude` in `image`."""
    _, y, x, sigma_px = component
    top, bottom, left, right = get_square(y, x, sigma_px, image.shape)
    column_profile = evaluate_profile(left, right, x, sigma_px)
    axial_moment = diagonal_moment = 0.0
    for row in range(top, bottom):
        dy = (row - y) / sigma_px
        row_factor = np.exp(-0.5 * dy * dy)
        for index in range(right - left):
            dx = (left + index - x) / sigma_px
            if not is_saturated[row, left + index]:
                model = row_factor * column_profile[index]
                weighted_residual = (image[row, left + index] - amplitude * model) * model
                axial_moment += weighted_residual * (dx * dx - dy * dy)
                diagonal_moment += weighted_residual * 2 * dx * dy
    # Each of the two quadrupole kernels has the same norm as the Gaussian itself.
    norm = np.pi * sigma_px**2
    return np.hypot(axial_moment, diagonal_moment) / norm, np.arctan2(diagonal_moment, axial_moment) / 2


@compile_kernel
def evaluate_profile(start: int, stop: int, center: float, sigma_px: float) -> Array:
    """Return a 1D Gaussian of amplitude 1 at the integers from `start` up to `stop`, exclusive."""
    profile = np.empty(max(stop - start, 0))
    for index in range(len(profile)):
        profile[index] = np.exp(-0.5 * ((start + index - center) / sigma_px) ** 2)
    return profile


@compile_kernel
def get_square(y: float, x: float, sigma_px: float, shape: tuple[int, ...]) -> tuple[int, int, int, int]:
    """Return the top, bottom, left and right of the pixels that constrain one component."""
    radius_px = WINDOW_RADIUS_SIGMAS * sigma_px + 1
    top, left = max(round(y - radius_px), 0), max(round(x - radius_px), 0)
    return top, min(round(y + radius_px) + 1, shape[0]), left, min(round(x + radius_px) + 1, shape[1])
