"""Fit a sum of round Gaussians to an image, and decide where one component or two explain the pixels."""

import numpy as np

from nuclens.core.array_types import Array, FloatArray
from nuclens.core.jit import compile_kernel
from nuclens.gene_position.gaussians import (
    AMPLITUDE,
    MIN_SIGMA_PX,
    PARAMETER_COUNT,
    SIGMA,
    WINDOW_RADIUS_SIGMAS,
    X,
    Y,
    get_square,
    measure_quadrupole,
    render_components,
)
from nuclens.gene_position.least_squares import fit_in_window

_MAX_OVERLAP_SIGMAS = 2.0
"""Two components overlap if their distance is below this multiple of the sum of their sigmas."""
_MIN_SEPARATION_SIGMAS = 0.8
_MIN_UNBALANCED_SEPARATION_SIGMAS = 1.3
"""The minimum distance of two components, as a multiple of the sum of their sigmas."""
_MIN_SPLIT_GAIN = 0.02
"""The minimum fraction of a spot's energy that a second component must explain."""
_MIN_SPLIT_AMPLITUDE_RATIO = 0.35
_MAX_SPLIT_SIGMA_RATIO = 1.1
_MIN_ELONGATION_SNR = 3
_MAX_SPLIT_ROUNDS = 4


def fit_components(
    residual: FloatArray,
    is_saturated: Array,
    fitted: Array,
    seeds: Array,
    split_noises: Array,
    min_snr: float,
    max_sigma_px: float,
) -> Array:
    """Fit a component to each seed, and split or merge components where the pixels demand it.

    Parameters
    ----------
    residual : (rows, columns) float32 array
        The image without its background and the `fitted` components. It is updated in place.
    is_saturated : (rows, columns) bool array
        The pixels whose true value may be higher than the recorded one.
    fitted, seeds : (n, 4) float64 arrays
        The components of an earlier call, and the initial values of the new ones.
    split_noises : (seeds,) array
        The standard deviation of a pixel near each seed. A seed with an infinite one is never split.
    min_snr
        The minimum significance of a second component, in standard deviations.
    max_sigma_px
        The upper bound of a sigma.

    Returns
    -------
    (components, 4) float64 array
        All components, including the `fitted` ones.
    """
    count = len(fitted) + len(seeds)
    components = np.zeros((len(fitted) + 2**_MAX_SPLIT_ROUNDS * len(seeds), PARAMETER_COUNT))
    components[:count] = np.concatenate([fitted, seeds])
    noises = np.full(len(components), np.inf)
    noises[len(fitted) : count] = split_noises
    is_pending = np.arange(len(components)) >= len(fitted)
    render_components(residual, seeds, -1.0)
    count = _refine_components(
        residual, is_saturated, components, count, noises, is_pending, float(min_snr), max_sigma_px
    )
    return np.asarray(components[:count][components[:count, AMPLITUDE] > 0])


@compile_kernel
def _refine_components(
    residual: FloatArray,
    is_saturated: Array,
    components: Array,
    count: int,
    noises: Array,
    is_pending: Array,
    min_snr: float,
    max_sigma_px: float,
) -> int:
    """Fit the pending ones of the first `count` `components` in place, and return the new count.

    Each is fitted together with its closest neighbor, while all others stay subtracted from `residual`.
    """
    pair = np.empty((2, PARAMETER_COUNT))
    for round_index in range(_MAX_SPLIT_ROUNDS + 1):
        for index in range(count):
            if not is_pending[index] or components[index, AMPLITUDE] <= 0:
                continue
            single = components[index : index + 1]
            neighbor_index = _find_overlapping(components[:count], index)
            if neighbor_index >= 0:
                _copy_component(pair[0], components[index])
                _copy_component(pair[1], components[neighbor_index])
                render_components(residual, pair, 1.0)
                _fit_pair_or_single(residual, is_saturated, pair, min_snr, max_sigma_px)
                render_components(residual, pair, -1.0)
                _copy_component(components[index], pair[0])
                _copy_component(components[neighbor_index], pair[1])
                if round_index == 0 or pair[1, AMPLITUDE] <= 0:
                    continue
            is_pending[index] = False
            render_components(residual, single, 1.0)
            if neighbor_index < 0:
                _fit_with_adaptive_window(residual, is_saturated, single, max_sigma_px)
            if round_index < _MAX_SPLIT_ROUNDS and _propose_split(
                residual, is_saturated, single, noises[index], pair
            ):
                _fit_pair_or_single(residual, is_saturated, pair, min_snr, max_sigma_px)
                if _is_contained(pair, components[index]):
                    _copy_component(components[index], pair[0])
                    _copy_component(components[count], pair[1])
                    render_components(residual, pair[1:], -1.0)
                    noises[count] = noises[index]
                    is_pending[index] = True
                    count += 1
            render_components(residual, single, -1.0)
    return count


@compile_kernel
def _copy_component(target: Array, source: Array) -> None:
    for parameter in range(PARAMETER_COUNT):
        target[parameter] = source[parameter]


@compile_kernel
def _find_overlapping(components: Array, index: int) -> int:
    """Return the index of the component that overlaps `components[index]` most, or -1."""
    _, y, x, sigma_px = components[index]
    nearest_index = -1
    min_overlap = _MAX_OVERLAP_SIGMAS**2
    for other in range(len(components)):
        squared_distance = (components[other, Y] - y) ** 2 + (components[other, X] - x) ** 2
        squared_width = (components[other, SIGMA] + sigma_px) ** 2
        if (
            squared_distance < min_overlap * squared_width
            and other != index
            and components[other, AMPLITUDE] > 0
        ):
            min_overlap = squared_distance / squared_width
            nearest_index = other
    return nearest_index


@compile_kernel
def _is_contained(pair: Array, parent: Array) -> bool:
    """Return whether both components of `pair` are parts of `parent`, as opposed to its background."""
    for part in range(2):
        distance_px = np.hypot(pair[part, Y] - parent[Y], pair[part, X] - parent[X])
        if (
            pair[part, AMPLITUDE] < _MIN_SPLIT_AMPLITUDE_RATIO * parent[AMPLITUDE]
            or pair[part, SIGMA] > _MAX_SPLIT_SIGMA_RATIO * parent[SIGMA]
            or distance_px > WINDOW_RADIUS_SIGMAS * parent[SIGMA]
        ):
            return False
    return True


@compile_kernel
def _get_window(components: Array, shape: tuple[int, ...]) -> tuple[int, int, int, int]:
    """Return the union of `get_square` for the first and the last of `components`."""
    first = get_square(components[0, Y], components[0, X], components[0, SIGMA], shape)
    last = get_square(components[-1, Y], components[-1, X], components[-1, SIGMA], shape)
    return min(first[0], last[0]), max(first[1], last[1]), min(first[2], last[2]), max(first[3], last[3])


@compile_kernel
def _fit_with_adaptive_window(
    image: FloatArray, is_saturated: Array, single: Array, max_sigma_px: float
) -> None:
    """Fit one component, and repeat the fit in a new window while its sigma changes by more than a third."""
    for _ in range(3):
        initial_sigma_px = single[0, SIGMA]
        fit_in_window(image, is_saturated, single, _get_window(single, image.shape), max_sigma_px)
        if single[0, AMPLITUDE] <= 0 or 0.6 < single[0, SIGMA] / initial_sigma_px < 4 / 3:
            break


@compile_kernel
def _fit_pair_or_single(
    image: FloatArray, is_saturated: Array, pair: Array, min_snr: float, max_sigma_px: float
) -> None:
    """Fit `pair` in place. If one component explains the pixels as well, the second gets the amplitude 0."""
    window = _get_window(pair, image.shape)
    pair_error = fit_in_window(image, is_saturated, pair, window, max_sigma_px)
    first_flux = pair[0, AMPLITUDE] * pair[0, SIGMA] ** 2
    second_flux = pair[1, AMPLITUDE] * pair[1, SIGMA] ** 2
    distance_px = np.hypot(pair[0, Y] - pair[1, Y], pair[0, X] - pair[1, X])
    separation = distance_px / (pair[0, SIGMA] + pair[1, SIGMA])
    if min(first_flux, second_flux) <= 0 or separation > _MAX_OVERLAP_SIGMAS:
        return
    weight = second_flux / (first_flux + second_flux)
    single = np.empty((1, PARAMETER_COUNT))
    for parameter in range(PARAMETER_COUNT):
        single[0, parameter] = (1 - weight) * pair[0, parameter] + weight * pair[1, parameter]
    single[0, SIGMA] = np.sqrt(single[0, SIGMA] ** 2 + weight * (1 - weight) * distance_px**2 / 2)
    single[0, AMPLITUDE] = (first_flux + second_flux) / single[0, SIGMA] ** 2
    gain = fit_in_window(image, is_saturated, single, window, max_sigma_px) - pair_error
    energy = np.pi * (single[0, AMPLITUDE] * single[0, SIGMA]) ** 2
    top, bottom, left, right = window
    # The residual includes texture, which is correlated over a wide spot and so has fewer degrees of freedom.
    variance = pair_error / ((bottom - top) * (right - left)) * max(single[0, SIGMA] / 2, 1.0)
    amplitude_ratio = pair[0, AMPLITUDE] / pair[1, AMPLITUDE]
    is_balanced = _MIN_SPLIT_AMPLITUDE_RATIO < amplitude_ratio < 1 / _MIN_SPLIT_AMPLITUDE_RATIO
    min_separation = _MIN_SEPARATION_SIGMAS if is_balanced else _MIN_UNBALANCED_SEPARATION_SIGMAS
    if separation < min_separation or gain < max(min_snr**2 * variance, _MIN_SPLIT_GAIN * energy):
        _copy_component(pair[0], single[0])
        pair[1, AMPLITUDE] = 0


@compile_kernel
def _propose_split(
    image: FloatArray, is_saturated: Array, single: Array, pixel_noise: float, pair: Array
) -> bool:
    """Return whether the spot `single` is elongated. If so, write two components along its axis to `pair`."""
    amplitude, y, x, sigma_px = single[0]
    if amplitude <= 0 or pixel_noise == np.inf:
        return False
    elongation, angle = measure_quadrupole(image, is_saturated, single[0], amplitude)
    for index in range(2):
        offset_px = (index - 0.5) * 1.8 * sigma_px
        pair[index, AMPLITUDE] = 0.8 * amplitude
        pair[index, Y] = y + offset_px * np.sin(angle)
        pair[index, X] = x + offset_px * np.cos(angle)
        pair[index, SIGMA] = max(0.78 * sigma_px, MIN_SIGMA_PX)
    is_significant = elongation * np.sqrt(np.pi) * sigma_px > _MIN_ELONGATION_SNR * pixel_noise
    return bool(is_significant and elongation**2 > 0.5 * _MIN_SPLIT_GAIN * amplitude**2)
