"""Dataset paths, timers and table formatting for the benchmark scripts."""

import os
import platform
import statistics
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

NUCLEI_DIRECTORY = (
    Path(os.environ.get("NUCLENS_DATA", Path(__file__).parents[2] / "shared" / "data")) / "nuclei"
)
PEERS_DIRECTORY = Path(__file__).parent / "peers"
VALIDATION_SPLITS = {
    "dsb2018": "val",
    "kromp": "val",
    "bitdepth": "val",
    "hnscc": "val",
    "polyps": "train",
    "intestine": "train",
}
"""The validation split of each dataset. No built-in model is trained on polyps or intestine."""


def time_call(function):
    """Call `function` and return its return value and the elapsed time in seconds."""
    start_time = time.perf_counter()
    return function(), time.perf_counter() - start_time


def measure_seconds(function):
    """Call `function` and return the elapsed time in seconds."""
    return time_call(function)[1]


@contextmanager
def start_worker(*command):
    """Start `command`, and yield a function that writes a tab-separated request and reads the response."""
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as worker:

        def send_request(*request_fields):
            print(*request_fields, sep="\t", file=worker.stdin, flush=True)
            return worker.stdout.readline()

        yield send_request


def format_median_range(measurements, decimal_places=3):
    """Format `measurements` as `median (minimum to maximum)`, rounded to `decimal_places`."""
    return (
        f"{statistics.median(measurements):.{decimal_places}f} "
        f"({min(measurements):.{decimal_places}f} to {max(measurements):.{decimal_places}f})"
    )


def describe_machine():
    """Return the core count, the architecture and the Python version as one line."""
    return f"{os.cpu_count()} {platform.machine()} cores, Python {platform.python_version()}"


def get_split_directory(dataset_name, split):
    """Return the directory of the `validation` or `test` split of a dataset."""
    return NUCLEI_DIRECTORY / dataset_name / ("test" if split == "test" else VALIDATION_SPLITS[dataset_name])


def print_table(title, rows_by_name):
    """Print `rows_by_name`, whose values are {column: value}, as a Markdown table with a row of means."""
    columns = list(next(iter(rows_by_name.values())))
    column_means = {
        column: statistics.fmean(row[column] for row in rows_by_name.values()) for column in columns
    }
    print(f"\n| {title} | {' | '.join(columns)} |\n|{'---|' * (1 + len(columns))}")
    for row_name, row in {
        **{f"`{row_name}`": row for row_name, row in rows_by_name.items()},
        "Mean": column_means,
    }.items():
        print(f"| {row_name} | {' | '.join(f'{value:.3f}' for value in row.values())} |", flush=True)


def read_fish_backgrounds(source, image_count):
    """Return `image_count` tissues with nuclei of about 30 px, into which FISH signals can be simulated.

    The `source` "real" gives images of `intestine/train`, on which no built-in model is trained, with their
    annotated outlines. The source "simulated" needs no data.
    """
    import numpy as np
    import pandas as pd
    import tifffile

    from nuclens.core.filters import blur_gaussian
    from nuclens.simulation import Tissue, simulate_specimen

    if source == "simulated":
        specimens = (
            simulate_specimen(np.random.default_rng(seed), (440, 440), 34, "tumour")
            for seed in range(100, 100 + image_count)
        )
        return [Tissue(blur_gaussian(specimen.image, 1.2), specimen.labels) for specimen in specimens]
    manifest = pd.read_csv(NUCLEI_DIRECTORY / "manifest.csv").query("set == 'intestine' and split == 'train'")
    tissues = []
    for name in manifest.nlargest(image_count, "median_diameter_px")["name"]:
        image, labels = (
            tifffile.imread(NUCLEI_DIRECTORY / "intestine/train" / kind / f"{name}.tif")
            for kind in ("images", "labels")
        )
        tissues.append(Tissue((image - np.quantile(image, 0.01)).astype(np.float32), labels.astype(np.int32)))
    return tissues
