"""Run big-fish for each stdin line "image path, sigma, output path", and save the local maxima.

The automatic threshold and the CPU time in seconds are printed.
"""

import sys
import time

import numpy as np
from bigfish import detection, stack

for line in sys.stdin:
    image_path, sigma, output_path = line.rstrip("\n").split("\t")
    image = np.load(image_path)
    sigmas_px = (0.9, float(sigma), float(sigma))[-image.ndim :]
    start_time = time.process_time()
    _, threshold = detection.detect_spots(
        image, return_threshold=True, log_kernel_size=sigmas_px, minimum_distance=sigmas_px
    )
    elapsed_s = time.process_time() - start_time
    filtered_image = stack.log_filter(image, sigmas_px)
    local_maxima = detection.local_maximum_detection(filtered_image, sigmas_px)
    spots, _ = detection.spots_thresholding(filtered_image, local_maxima, 1e-6)
    np.save(output_path, np.column_stack([spots[:, ::-1][:, :2], filtered_image[tuple(spots.T)]]))
    print(threshold or 0, elapsed_s, flush=True)
