"""Project a Z-stack for the lateral fit of its spots, and then locate them along z."""

import cv2
import numpy as np

from nuclens.core.array_types import Array, ColumnTable, FloatArray
from nuclens.core.column_table import select_rows
from nuclens.core.jit import compile_kernel
from nuclens.gene_position.gaussians import measure_amplitude

_FOCUS_KERNEL_SIZE = (5, 5)
_FOCUS_SIGMA_PX = 1.4
_MIN_SECOND_PEAK_FRACTION = 0.4
_MAX_VALLEY_FRACTION = 0.6
"""Two maxima along z are two spots if the profile between them falls below this fraction of the lower one."""
_MIN_PROFILE_FRACTION = 0.1
"""A spot extends along z until its profile falls below this fraction of its peak."""


def project_stack(stack: FloatArray) -> FloatArray:
    """Return a 2D image in which each pixel of `stack` comes from the locally brightest planes.

    The planes are selected on a smoothed copy. A maximum projection would instead select the noise of each
    pixel, which truncates the flanks of a spot.
    """
    if len(stack) == 1:
        return np.asarray(stack[0])
    projection = np.zeros_like(stack[0])
    max_focus = np.full_like(projection, -np.inf)
    slab = np.empty_like(projection)
    focus = np.empty_like(projection)
    for z, plane in enumerate(stack):
        # The first and last planes have one neighbor, which they count twice, so that the noise stays even.
        _average_planes(stack[abs(z - 1)], plane, stack[min(z + 1, 2 * len(stack) - 3 - z)], slab)
        cv2.GaussianBlur(slab, _FOCUS_KERNEL_SIZE, _FOCUS_SIGMA_PX, dst=focus)
        _keep_brighter(slab.ravel(), focus.ravel(), projection.ravel(), max_focus.ravel())
    return np.asarray(projection)


def locate_along_z(candidates: ColumnTable, stack: FloatArray, min_snr: float) -> ColumnTable:
    """Give each of `candidates`, which were fitted in the projection, its `z` in `stack`.

    A candidate with several maxima along z becomes several rows. `amplitude` then refers to the brightest
    plane, and `integrated_intensity` is summed over the planes.
    """
    if len(stack) == 1:
        return candidates
    rows, z, amplitudes, amplitude_sums, peak_fractions = _find_axial_peaks(
        stack, candidates["y_px"], candidates["x_px"], candidates["fitted_sigma_px"]
    ).T
    rows = rows.astype(np.int64)
    located = select_rows(candidates, rows)
    located |= {
        "z": z,
        "snr": located["snr"] * peak_fractions,
        "amplitude": amplitudes,
        "integrated_intensity": 2 * np.pi * located["fitted_sigma_px"] ** 2 * amplitude_sums,
    }
    return select_rows(located, (located["snr"] >= min_snr) & (amplitudes > 0))


@compile_kernel
def _average_planes(lower: FloatArray, middle: FloatArray, upper: FloatArray, output: FloatArray) -> None:
    for row in range(len(output)):
        lower_row, middle_row, upper_row, output_row = lower[row], middle[row], upper[row], output[row]
        for x in range(len(output_row)):
            output_row[x] = np.float32(0.25) * (lower_row[x] + upper_row[x]) + np.float32(0.5) * middle_row[x]


@compile_kernel
def _keep_brighter(
    slab: FloatArray, focus: FloatArray, projection: FloatArray, max_focus: FloatArray
) -> None:
    """Copy the 1D `slab` to `projection` where `focus` exceeds `max_focus`, which is updated."""
    for index in range(len(slab)):
        # The selection is arithmetic, because a branch would be unpredictable and prevent vectorization.
        new_value, old_value = slab[index], projection[index]
        new_focus, old_focus = focus[index], max_focus[index]
        is_brighter = np.float32(new_focus > old_focus)
        projection[index] = is_brighter * new_value + (np.float32(1) - is_brighter) * old_value
        max_focus[index] = new_focus if new_focus > old_focus else old_focus


@compile_kernel
def _find_axial_peaks(stack: FloatArray, y_px: Array, x_px: Array, sigmas_px: Array) -> Array:
    """Return a row for each maximum of each spot's profile along z.

    The columns are the spot's index, the subpixel z, the amplitude, its sum over the planes of that maximum,
    and the amplitude as a fraction of the spot's highest one.
    """
    peaks = np.empty((len(y_px) * len(stack), 5))
    count = 0
    profile = np.empty(len(stack))
    for index in range(len(y_px)):
        for plane_index, plane in enumerate(stack):
            profile[plane_index] = measure_amplitude(plane, y_px[index], x_px[index], sigmas_px[index])
        max_amplitude = profile.max()
        is_claimed = np.zeros(len(stack), np.bool_)
        for z in np.argsort(-profile):
            if profile[z] < _MIN_SECOND_PEAK_FRACTION * max_amplitude:
                break
            if is_claimed[z]:
                continue
            start = z - _measure_extent(profile[z::-1], is_claimed[z::-1])
            stop = z + _measure_extent(profile[z:], is_claimed[z:]) + 1
            is_claimed[start:stop] = True
            offset = 0.0
            if 0 < z < len(stack) - 1 and profile[z] > max(profile[z - 1], profile[z + 1]):
                curvature = profile[z - 1] - 2 * profile[z] + profile[z + 1]
                offset = (profile[z - 1] - profile[z + 1]) / (2 * curvature)
            amplitude_sum = profile[start:stop].sum()
            peaks[count] = (float(index), z + offset, profile[z], amplitude_sum, profile[z] / max_amplitude)
            count += 1
    return peaks[:count]


@compile_kernel
def _measure_extent(profile: Array, is_claimed: Array) -> int:
    """Return the last index of `profile` that belongs to the maximum at index 0."""
    valley_index = 0
    for index in range(1, len(profile)):
        if is_claimed[index] or profile[index] < _MIN_PROFILE_FRACTION * profile[0]:
            return index - 1
        if profile[index] < profile[valley_index]:
            valley_index = index
        elif profile[valley_index] < _MAX_VALLEY_FRACTION * profile[index]:
            return valley_index
    return len(profile) - 1
