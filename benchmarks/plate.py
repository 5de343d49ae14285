"""Time `inspect` on a simulated plate of 384 wells, 9 sites and 5 channels, and on a tenth of it.

    python benchmarks/plate.py [--round-count N]

The files are in the page cache, and the times are CPU times. In each round, the tenth is timed five times
before the plate and five times after it, so that both do the same work under the same load. The exit
status is 1 if the plate takes more than 12 times as long as the tenth, or if any pixels are read.
"""

import gc
import statistics
import sys
import tempfile
import time
import uuid
from itertools import product
from pathlib import Path
from unittest import mock

import cyclopts
import numpy as np
import tifffile
from common import describe_machine, format_median_range

import nuclens
from nuclens.io.readers.tiff_pixels import TiffSeriesReader

ROUND_ORDER = ["Tenth"] * 5 + ["Plate"] + ["Tenth"] * 5
MAX_TIME_RATIO = 12
SITES = list(product("ABCDEFGHIJKLMNOP", range(1, 25), range(1, 10)))
CHANNEL_COUNT = 5


def write_plate(directory, sites):
    """Write ImageXpress files. They are small, because only their headers are read."""
    directory.mkdir()
    rng = np.random.default_rng(0)
    for (row, column, site), channel in product(sites, range(1, CHANNEL_COUNT + 1)):
        name = f"plate_{row}{column:02}_s{site}_w{channel}{uuid.UUID(bytes=rng.bytes(16))}.tif"
        tifffile.imwrite(directory / name, rng.integers(4096, size=(64, 64), dtype=np.uint16), metadata=None)


def time_inspection(directory, site_count):
    gc.collect()
    start_time = time.process_time()
    inspection = nuclens.inspect(directory, channel="w1")
    seconds = time.process_time() - start_time
    assert [len(image.channel_names) for image in inspection.images] == [CHANNEL_COUNT] * site_count
    return seconds


def main(round_count: int = 3):
    site_counts = {"Tenth": round(len(SITES) / 10), "Plate": len(SITES)}
    with (
        tempfile.TemporaryDirectory() as root,
        mock.patch.object(TiffSeriesReader, "read", autospec=True, side_effect=TiffSeriesReader.read) as read,
    ):
        for name, site_count in site_counts.items():
            write_plate(Path(root, name), SITES[:site_count])
        time_inspection(Path(root, "Tenth"), site_counts["Tenth"])  # The first call imports the modules.
        rounds = []
        for _ in range(round_count):
            times_s = {name: [] for name in site_counts}
            for name in ROUND_ORDER:
                times_s[name].append(time_inspection(Path(root, name), site_counts[name]))
            rounds.append([statistics.mean(values) for values in times_s.values()])
    print(f"{describe_machine()}; median and range of {round_count} rounds")
    for (name, site_count), times_s in zip(site_counts.items(), zip(*rounds, strict=True), strict=True):
        print(f"{name}, {site_count * CHANNEL_COUNT:,} files: {format_median_range(times_s, 2)} s")
    time_ratios = [plate_s / tenth_s for tenth_s, plate_s in rounds]
    print(f"Ratio: {format_median_range(time_ratios, 1)}\nPixel reads: {read.call_count}")
    sys.exit(statistics.median(time_ratios) > MAX_TIME_RATIO or read.call_count > 0)


if __name__ == "__main__":
    cyclopts.run(main)
