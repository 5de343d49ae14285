"""Compare the time for an image of two nuclear sizes with the total time for its two parts.

python benchmarks/mixed_sizes.py

The parts are simulated lymphoid tissue and tumor, side by side. All three images are timed in turns.
"""

from functools import partial

import cyclopts
import numpy as np
from common import describe_machine, format_median_range, measure_seconds

import nuclens

ROW_COUNT = 1536
CASES = [
    (14, 30, 1024, 1024),
    (14, 56, 1024, 1024),
    (14, 56, 256, 2048),
    (14, 56, 2048, 256),
    (30, 120, 1024, 2048),
]
"""The diameters of the small and the large nuclei, and the widths of their parts, in pixels."""


def main(rounds: int = 5):
    print(f"{describe_machine()}; median and range of {rounds} rounds")
    for small_px, large_px, small_width_px, large_width_px in CASES:
        parts = [
            nuclens.simulate_tissue((ROW_COUNT, width_px), diameter_px=diameter_px, scene=scene, seed=1).image
            for width_px, diameter_px, scene in [
                (small_width_px, small_px, "lymphoid"),
                (large_width_px, large_px, "tumour"),
            ]
        ]
        calls = [partial(nuclens.segment, image) for image in (np.hstack(parts), *parts)]
        _, *timings = ([measure_seconds(call) for call in calls] for _ in range(1 + rounds))
        ratios = [mixed_s / (small_s + large_s) for mixed_s, small_s, large_s in timings]
        print(
            f"{small_px} px in {small_width_px} columns, {large_px} px in {large_width_px}: "
            f"{format_median_range(ratios, 2)} times the time of the parts"
        )


if __name__ == "__main__":
    cyclopts.run(main)
