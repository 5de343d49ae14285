"""Run stardist.matching for each stdin line "ground-truth path, prediction path".

The elapsed time in seconds and the match counts per IoU threshold are printed as JSON.
"""

import json
import sys
import time

import tifffile
from stardist.matching import matching

for line in sys.stdin:
    true_labels, predicted_labels = map(tifffile.imread, line.rstrip("\n").split("\t"))
    start_time = time.perf_counter()
    threshold_stats = matching(true_labels, predicted_labels, thresh=[step / 10 for step in range(1, 10)])
    match_counts = [[int(stats.tp), int(stats.fp), int(stats.fn)] for stats in threshold_stats]
    print(json.dumps([time.perf_counter() - start_time, match_counts]), flush=True)
