"""Quantiles and modes of small arrays, where the overhead of NumPy's functions exceeds the computation."""

import numpy as np

from nuclens.core.array_types import Array
from nuclens.core.jit import compile_kernel

NORMAL_MAD = 0.6745
"""The median absolute deviation of the standard normal distribution."""
MODE_BANDWIDTH = 0.2
_MODE_ITERATIONS = 20


def compute_median(values: Array) -> float:
    """Return the upper median of the 1D `values`, or NaN if there are none."""
    return select_quantile(values.astype(float), 0.5) if len(values) else np.nan


@compile_kernel
def select_quantile(values: Array, fraction: float) -> float:
    """Return the order statistic at `fraction` of the non-empty 1D float64 `values`, and reorder them.

    This is a quickselect without data-dependent branches in its inner loop.
    """
    target = min(int(fraction * len(values)), len(values) - 1)
    start = 0
    stop = len(values)
    while stop - start > 1:
        pivot = values[(start + stop) // 2]
        lower_stop = start + _move_to_front(values[start:stop], pivot)
        if target < lower_stop:
            stop = lower_stop
        elif lower_stop > start:
            start = lower_stop
        else:  # The pivot is the minimum, so the values that equal it are skipped.
            start += max(_move_to_front(values[start:stop], np.nextafter(pivot, np.inf)), 1)
            if target < start:
                return float(pivot)
    return float(values[target])


@compile_kernel
def _move_to_front(values: Array, pivot: float) -> int:
    """Move the `values` below `pivot` to the front, and return their count."""
    count = np.uint64(0)
    for index in range(len(values)):
        value = values[index]
        values[index] = values[count]
        values[count] = value
        count += np.uint64(value < pivot)
    return int(np.int64(count))


@compile_kernel
def find_mode(values: Array, start: float) -> float:
    """Return the local maximum of the density of `values` that mean shift reaches from `start`."""
    mode = start
    for _ in range(_MODE_ITERATIONS):
        weight_sum = step = 0.0
        for value in values:
            weight = np.exp(-0.5 * ((value - mode) / MODE_BANDWIDTH) ** 2)
            weight_sum += weight
            step += weight * (value - mode)
        mode += step / (weight_sum + 1e-300)
    return mode
