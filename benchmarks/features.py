"""Time all shape and texture features against nine scikit-image region properties, on one thread.

python benchmarks/features.py
"""

from functools import partial

import cyclopts
import numpy as np
from common import NUCLEI_DIRECTORY, describe_machine, format_median_range, measure_seconds
from skimage.measure import regionprops_table

from nuclens.masks.annotated_datasets import read_annotated_split
from nuclens.measurement import measure_features

REGION_PROPERTIES = [
    *["label", "area", "perimeter", "solidity", "eccentricity", "axis_major_length", "axis_minor_length"],
    *["intensity_mean", "intensity_std"],
]


def measure_throughput(function, inputs, nucleus_count):
    """Return the throughput of `function` on `inputs` in nuclei per second, for each of three rounds."""
    times_s = [sum(measure_seconds(partial(function, *arguments)) for arguments in inputs) for _ in range(3)]
    return nucleus_count / np.array(times_s)


def main():
    print(f"{describe_machine()}; true outlines of the test splits; median and range of 3 rounds")
    for dataset_name in ("polyps", "intestine", "kromp"):
        inputs = [
            (labels, image)
            for _, image, labels in read_annotated_split(NUCLEI_DIRECTORY / dataset_name / "test")
        ]
        nucleus_count = sum(len(measure_features(labels, image)) for labels, image in inputs)
        nuclens_throughputs = measure_throughput(
            partial(measure_features, surroundings=False), inputs, nucleus_count
        )
        skimage_throughputs = measure_throughput(
            partial(regionprops_table, properties=REGION_PROPERTIES), inputs, nucleus_count
        )
        print(
            f"{dataset_name}: {np.median(nuclens_throughputs):,.0f} "
            f"against {np.median(skimage_throughputs):,.0f} a second,",
            format_median_range(nuclens_throughputs / skimage_throughputs, 1),
        )


if __name__ == "__main__":
    cyclopts.run(main)
