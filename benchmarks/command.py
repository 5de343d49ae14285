"""Time `nuclens segment` on one 2.6-megapixel image against importing common scientific libraries.

    python benchmarks/command.py

The baseline requires Matplotlib. Each round writes a new run, so no result is reused.
"""

import subprocess
import sys
import tempfile
from functools import partial

import cyclopts
from common import NUCLEI_DIRECTORY, describe_machine, format_median_range, measure_seconds

ROUND_COUNT = 7
BASELINE_IMPORTS = "import numpy, pandas, onnxruntime, matplotlib.pyplot, scipy.ndimage"


def time_python_command(*arguments):
    return measure_seconds(
        partial(subprocess.run, [sys.executable, *arguments], check=True, capture_output=True)
    )


def main():
    image_path = min((NUCLEI_DIRECTORY / "polyps" / "test" / "images").glob("*.tif"))
    round_times_s = []
    for _ in range(1 + ROUND_COUNT):
        with tempfile.TemporaryDirectory() as run_directory:
            commands = [
                ("-c", BASELINE_IMPORTS),
                ("-m", "nuclens", "segment", image_path, "-o", run_directory),
                ("-m", "nuclens", "--help"),
            ]
            round_times_s.append([time_python_command(*arguments) for arguments in commands])
    # The first round is excluded because it populates the caches.
    import_times_s, segment_times_s, help_times_s = zip(*round_times_s[1:], strict=True)
    time_ratios = [
        segment_s / import_s for segment_s, import_s in zip(segment_times_s, import_times_s, strict=True)
    ]
    print(f"{describe_machine()}; median and range of {ROUND_COUNT} rounds")
    print(f"Imports          {format_median_range(import_times_s, 2)} s")
    print(f"nuclens segment  {format_median_range(segment_times_s, 2)} s")
    print(f"Ratio            {format_median_range(time_ratios, 1)}")
    print(f"nuclens --help   {format_median_range(help_times_s, 2)} s")


if __name__ == "__main__":
    cyclopts.run(main)
