"""Fit one or two Gaussian components and a background plane to the pixels of one window."""

import numpy as np

from nuclens.core.array_types import Array, FloatArray
from nuclens.core.jit import compile_kernel
from nuclens.gene_position.gaussians import (
    AMPLITUDE,
    MIN_SIGMA_PX,
    PARAMETER_COUNT,
    SIGMA,
    X,
    Y,
    evaluate_profile,
)

_BACKGROUND_TERM_COUNT = 3
_SAMPLES_PER_SIGMA = 1.6
"""A wider window is subsampled to this density, which bounds the time of a fit."""
_MAX_ITERATIONS = 10
_DAMPING = 1e-3
_CONVERGED_STEP = 0.08
_MAX_STEP = 0.6
"""The limit of one step: relative for the amplitude and the sigma, and in sigmas for the position."""


@compile_kernel
def fit_in_window(
    image: FloatArray,
    is_saturated: Array,
    components: Array,
    window: tuple[int, int, int, int],
    max_sigma_px: float,
) -> float:
    """Fit `components` and an inclined plane in place, by damped Gauss-Newton steps.

    Return the sum of squared residuals. A component that leaves the window gets the amplitude 0.
    """
    top, bottom, left, right = window
    stride = max(int(min(components[0, SIGMA], components[-1, SIGMA]) / _SAMPLES_PER_SIGMA), 1)
    pixel_count = len(range(top, bottom, stride)) * len(range(left, right, stride))
    # The last row of `terms` is the residual, so that one product gives the normal equations and the error.
    terms = np.empty((components.size + _BACKGROUND_TERM_COUNT + 1, pixel_count))
    plane = np.zeros(_BACKGROUND_TERM_COUNT)
    steps = np.empty(len(terms) - 1)
    error = 0.0
    for _ in range(_MAX_ITERATIONS):
        _evaluate_terms(image, is_saturated, components, plane, window, stride, terms)
        error = _solve_normal_equations(terms @ terms.T, steps)
        largest_step = 0.0
        for term in range(components.size):
            index, parameter = divmod(term, PARAMETER_COUNT)
            scale = components[index, AMPLITUDE if parameter == AMPLITUDE else SIGMA]
            largest_step = max(largest_step, abs(steps[term]) / scale)
        step_factor = min(_MAX_STEP / largest_step, 1.0)
        for term in range(components.size):
            components[term // PARAMETER_COUNT, term % PARAMETER_COUNT] += step_factor * steps[term]
        for term in range(_BACKGROUND_TERM_COUNT):
            plane[term] += step_factor * steps[components.size + term]
        for index in range(len(components)):
            components[index, SIGMA] = min(max(components[index, SIGMA], MIN_SIGMA_PX), max_sigma_px)
            if not (top - 1 < components[index, Y] < bottom and left - 1 < components[index, X] < right):
                components[index, AMPLITUDE] = largest_step = 0.0
        if largest_step < _CONVERGED_STEP:
            break
    return error * stride**2


@compile_kernel
def _evaluate_terms(
    image: FloatArray,
    is_saturated: Array,
    components: Array,
    plane: Array,
    window: tuple[int, int, int, int],
    stride: int,
    terms: Array,
) -> None:
    """Write the derivatives of the model, and then the residual, to the rows of `terms`."""
    top, bottom, left, right = window
    height = len(range(top, bottom, stride))
    width = len(range(left, right, stride))
    # Unsigned indices avoid the test for wraparound, and indexing without views avoids reference counting.
    background_row = np.uint64(components.size)
    residual_row = np.uint64(len(terms) - 1)
    has_saturated_pixels = False
    for row in range(height):
        dy = row - height / 2
        image_row = np.uint64(top + row * stride)
        for column in range(width):
            pixel = np.uint64(row * width + column)
            image_column = np.uint64(left + column * stride)
            dx = column - width / 2
            terms[background_row, pixel] = 1
            terms[background_row + np.uint64(1), pixel] = dy
            terms[background_row + np.uint64(2), pixel] = dx
            terms[residual_row, pixel] = (
                image[image_row, image_column] - plane[0] - plane[1] * dy - plane[2] * dx
            )
            has_saturated_pixels |= is_saturated[image_row, image_column]
    for index in range(len(components)):
        amplitude, y, x, sigma_px = components[index]
        first = index * PARAMETER_COUNT
        column_profile = evaluate_profile(0, width, (x - left) / stride, sigma_px / stride)
        inverse_sigma = 1 / sigma_px
        for row in range(height):
            dy = (top + row * stride - y) * inverse_sigma
            row_factor = np.exp(-0.5 * dy * dy)
            for column in range(width):
                pixel = np.uint64(row * width + column)
                dx = (left + column * stride - x) * inverse_sigma
                shape = row_factor * column_profile[np.uint64(column)]
                slope = shape * amplitude * inverse_sigma
                terms[np.uint64(first + AMPLITUDE), pixel] = shape
                terms[np.uint64(first + Y), pixel] = slope * dy
                terms[np.uint64(first + X), pixel] = slope * dx
                terms[np.uint64(first + SIGMA), pixel] = slope * (dy * dy + dx * dx)
                terms[residual_row, pixel] -= amplitude * shape
    if not has_saturated_pixels:
        return
    for row in range(height):
        for column in range(width):
            # A saturated pixel is a lower bound, so it constrains only a model that is below it.
            if (
                is_saturated[top + row * stride, left + column * stride]
                and terms[-1, row * width + column] < 0
            ):
                terms[:, row * width + column] = 0


@compile_kernel
def _solve_normal_equations(system: Array, solution: Array) -> float:
    """Solve the damped `system`, whose last column is the right side, and return the remaining error.

    `system` is overwritten. Unlike `np.linalg.solve`, this raises no exception for a degenerate component.
    """
    size = len(solution)
    for index in range(size):
        system[index, index] = system[index, index] * (1 + _DAMPING) + 1e-300
    for pivot in range(size):
        for row in range(pivot + 1, size + 1):
            factor = system[pivot, row] / system[pivot, pivot]
            for column in range(row, size + 1):
                system[row, column] -= factor * system[pivot, column]
    for row in range(size - 1, -1, -1):
        remainder = system[row, size]
        for column in range(row + 1, size):
            remainder -= system[row, column] * solution[column]
        solution[row] = remainder / system[row, row]
    return float(system[size, size])
