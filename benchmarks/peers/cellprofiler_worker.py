"""Run IdentifyPrimaryObjects for each line "path, threshold, declumping, min diameter, max diameter".

The labels overwrite the image file, and the elapsed time in seconds is printed.
"""

import sys
import time

import numpy as np
import tifffile
from cellprofiler_library.modules._identifyprimaryobjects import identifyprimaryobjects

for line in sys.stdin:
    image_path, threshold, declump, min_diameter_px, max_diameter_px = line.rstrip("\n").split("\t")
    image = tifffile.imread(image_path)
    start_time = time.perf_counter()
    labels = identifyprimaryobjects(
        ((image - image.min()) / np.ptp(image)).astype(np.float32),
        threshold_method={"li": "Minimum Cross-Entropy", "otsu": "Otsu"}[threshold],
        threshold_smoothing=1.3488,
        min_size=int(min_diameter_px),
        max_size=int(max_diameter_px),
        exclude_border_objects=False,
        unclump_method=declump.capitalize(),
        watershed_method=declump.capitalize(),
    )
    elapsed_s = time.perf_counter() - start_time
    tifffile.imwrite(image_path, labels.astype(np.int32))
    print(elapsed_s, flush=True)
