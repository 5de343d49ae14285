"""Compare the segmentation throughput with StarDist 2D, alternating between the two on the same cores.

    python benchmarks/throughput.py PYTHON

PYTHON is an interpreter with `stardist` and `tensorflow-cpu` installed. The nuclens time covers all of
`nuclens.segment(array)`, including the diameter estimate and the measurement table.
"""

from functools import partial
from pathlib import Path

import cyclopts
from common import (
    NUCLEI_DIRECTORY,
    PEERS_DIRECTORY,
    describe_machine,
    format_median_range,
    measure_seconds,
    start_worker,
)

import nuclens
from nuclens.masks.annotated_datasets import read_annotated_split
from nuclens.segmentation.network.presets import NETWORK_PRESETS


def main(python: Path, split: str = "polyps/test", rounds: int = 7):
    images = {image_name: image for image_name, image, _ in read_annotated_split(NUCLEI_DIRECTORY / split)}
    megapixels = sum(image.size for image in images.values()) / 1e6
    nuclens_times = {method: [] for method in NETWORK_PRESETS}
    stardist_times = []
    with start_worker(python, PEERS_DIRECTORY / "stardist_worker.py") as send_request:

        def time_stardist(image_name):
            return float(
                send_request(
                    *(
                        NUCLEI_DIRECTORY / split / subdirectory / f"{image_name}.tif"
                        for subdirectory in ("images", "labels")
                    )
                )
            )

        for _ in range(1 + rounds):
            stardist_times.append(sum(map(time_stardist, images)) / megapixels)
            for method, method_times in nuclens_times.items():
                segment_calls = [partial(nuclens.segment, image, method=method) for image in images.values()]
                method_times.append(sum(map(measure_seconds, segment_calls)) / megapixels)
    print(f"{describe_machine()}; {split}, {megapixels:.1f} megapixels; median and range of {rounds} rounds")
    # The first round is a warm-up and is excluded.
    print(f"StarDist  {format_median_range(stardist_times[1:])} s per megapixel")
    for method, method_times in nuclens_times.items():
        speedups = [
            stardist_s / nuclens_s
            for stardist_s, nuclens_s in zip(stardist_times[1:], method_times[1:], strict=True)
        ]
        print(
            f"{method:<10}{format_median_range(method_times[1:])} s per megapixel, "
            f"{format_median_range(speedups, 1)} times as fast"
        )


if __name__ == "__main__":
    cyclopts.run(main)
