"""Grayscale morphological reconstruction (Vincent 1993, IEEE Transactions on Image Processing 2:176)."""

import numpy as np

from nuclens.core.array_types import FloatArray
from nuclens.core.jit import compile_kernel


def reconstruct_by_dilation(seed: FloatArray, mask: FloatArray) -> FloatArray:
    """Dilate `seed` with 8-connectivity, clipped to `mask`, until convergence.

    `seed` and `mask` are 2D arrays of the same shape, without NaN, and `seed <= mask`.
    """
    reconstruction = np.ascontiguousarray(np.pad(seed, 1, constant_values=-np.inf))
    upper_bounds = np.ascontiguousarray(np.pad(mask, 1, constant_values=-np.inf))
    _propagate_maxima(reconstruction.ravel(), upper_bounds.ravel(), reconstruction.shape[1])
    return reconstruction[1:-1, 1:-1]


@compile_kernel
def _propagate_maxima(reconstruction: FloatArray, upper_bounds: FloatArray, width: int) -> None:
    """Run a raster scan in each direction, then propagate the remaining changes through a circular queue."""
    start = width + 1
    stop = len(reconstruction) - width - 1
    for sign, scan_indices in ((-1, range(start, stop, 1)), (1, range(stop - 1, start - 1, -1))):
        for pixel_index in scan_indices:
            propagated_value = reconstruction[pixel_index]
            for offset in (1, width - 1, width, width + 1):
                propagated_value = max(propagated_value, reconstruction[pixel_index + sign * offset])
            reconstruction[pixel_index] = min(propagated_value, upper_bounds[pixel_index])
    # The padding never changes, and a pixel is queued at most once at a time, so the queue cannot overflow.
    is_queued = upper_bounds > -np.inf
    queue = np.flatnonzero(is_queued)
    queue_head = 0
    queued_count = len(queue)
    while queued_count:
        pixel_index = queue[queue_head]
        queue_head = (queue_head + 1) % len(queue)
        queued_count -= 1
        is_queued[pixel_index] = False
        for offset in (-width - 1, -width, -width + 1, -1, 1, width - 1, width, width + 1):
            neighbor_index = pixel_index + offset
            propagated_value = min(reconstruction[pixel_index], upper_bounds[neighbor_index])
            if propagated_value > reconstruction[neighbor_index]:
                reconstruction[neighbor_index] = propagated_value
                if not is_queued[neighbor_index]:
                    is_queued[neighbor_index] = True
                    queue[(queue_head + queued_count) % len(queue)] = neighbor_index
                    queued_count += 1
