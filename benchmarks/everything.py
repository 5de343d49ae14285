"""Time every command and public function on inputs of two sizes, from the command line and from Python.

    python benchmarks/everything.py FOLDER [WORKLOAD...] [--json FILE]

The inputs are generated once and cached in FOLDER, which needs about 6 GB. Chromium, Playwright and torch
are required. Only the public API is called, so PYTHONPATH can select another version of nuclens to time.
--json also writes every timing to FILE as {row name: seconds}.
"""

import json
import os
import shutil
import statistics
import subprocess
import sys
from contextlib import chdir
from functools import partial
from itertools import islice, product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import cyclopts
import tifffile
from common import describe_machine, measure_seconds
from playwright.sync_api import sync_playwright

import nuclens

SEGMENT_STEP = {"segment images -o run": lambda: nuclens.segment("images", "run")}
MEASURE_STEP = {"measure images --masks masks -o other": lambda: nuclens.measure("images", "masks", "other")}
BENCHMARK_STEP = {
    "benchmark --truth masks --pred ours=other -o scores": lambda: nuclens.benchmark(
        "masks", "scores", predictions={"ours": "other"}
    )
}


def create_export_steps(run_name, *formats):
    return {
        f"export {run_name} --to {export_format} -o {export_format}": partial(
            nuclens.export, run_name, export_format, export_format
        )
        for export_format in formats
    }


def read_first_tiff(directory):
    return tifffile.imread(next(Path(directory).iterdir()))


def segment_in_memory():
    return nuclens.segment(read_first_tiff("images"))


def score_in_memory():
    labels = nuclens.prepare_labels(read_first_tiff("masks"), "standard")
    return nuclens.score_labels(labels, labels)


WORKLOADS = {
    "image": (
        "1 image of 256 x 256 px",
        "make_fields",
        [1],
        {
            "--help": None,
            "inspect images": lambda: nuclens.inspect("images"),
            **SEGMENT_STEP,
            "segment(array)": segment_in_memory,
            "rank run": lambda: nuclens.rank("run"),
            "train --images images --labels masks --steps 50 -o model/a.onnx": lambda: nuclens.train(
                "model/a.onnx", images="images", labels="masks", steps=50
            ),
            "simulate_tissue()": nuclens.simulate_tissue,
            "demo -o demo": lambda: nuclens.demo("demo"),
        },
    ),
    "fields": (
        "200 and 2,000 such images",
        "make_fields",
        [200, 2000],
        {
            **SEGMENT_STEP,
            "inspect images": lambda: nuclens.inspect("images"),
            **MEASURE_STEP,
            "rank run": lambda: nuclens.rank("run"),
            "open_run(run).read_nuclei()": lambda: nuclens.open_run("run").read_nuclei(),
            "rank run --fit --truth masks -o fit/a.json": lambda: nuclens.fit_ranker(
                "run", "fit/a.json", truth="masks"
            ),
            **BENCHMARK_STEP,
            "benchmark --images images -o estimates": lambda: nuclens.benchmark(
                None, "estimates", images="images"
            ),
            "agree run other -o agreement": lambda: nuclens.agree("run", "other", "agreement"),
            **create_export_steps("run", "geojson", "rois", "h5ad", "ome-zarr"),
        },
    ),
    "channels": (
        "40 channels of 1 and 10 megapixels",
        "make_channels",
        [1, 10],
        {
            "segment images --expand 2 -o run": lambda: nuclens.segment("images", "run", expand_um=2),
            **create_export_steps("run", "geojson", "h5ad"),
        },
    ),
    "slide": (
        "Slides of 21 and 205 megapixels",
        "make_tissue",
        [9, 28],
        {
            **SEGMENT_STEP,
            "sample images -o cuts": lambda: nuclens.sample("images", "cuts"),
            **create_export_steps("run", "ome-zarr"),
        },
    ),
    "large": (
        "Nuclei of 100 px, in 4 and 40 megapixels",
        "make_large_nuclei",
        [4, 40],
        {**SEGMENT_STEP, "segment(array)": segment_in_memory},
    ),
    "stacks": (
        "17 and 170 FISH stacks",
        "make_stacks",
        [17, 170],
        {
            "segment images --samples samples.csv -o run": lambda: nuclens.segment(
                "images", "run", samples="samples.csv"
            ),
            "fish run --probe A B": lambda: nuclens.fish("run", {"A": "A", "B": "B"}),
            "compare run --reference normal": lambda: nuclens.compare("run", "normal"),
        },
    ),
    "rows": (
        "100,000 and 1,000,000 nuclei",
        "make_rows",
        [100_000, 1_000_000],
        {
            **MEASURE_STEP,
            "rank other": lambda: nuclens.rank("other"),
            "open_run(other).read_nuclei()": lambda: nuclens.open_run("other").read_nuclei(),
            "measure_features(labels, image)": lambda: nuclens.measure_features(
                read_first_tiff("masks"), read_first_tiff("images")
            ),
            "score_labels(prepare_labels(...))": score_in_memory,
            "review(other)": lambda: nuclens.review("other").stop(),
            **BENCHMARK_STEP,
            **create_export_steps("other", "geojson", "rois", "h5ad"),
        },
    ),
}
"""Per workload: the title, the generator in workloads.py, input sizes, and {command line: Python call}."""
REVIEWED_RUNS = {"image": "run", "fields": "run", "slide": "run", "rows": "other"}
INPUT_NAMES = {"images", "masks", "samples.csv"}


def run_command(command_line, **environment_variables):
    command = [sys.executable, "-m", "nuclens", *command_line.split()]
    subprocess.run(command, check=True, capture_output=True, env=os.environ | environment_variables)


def generate_inputs(directory, generator_name, input_size):
    """Run a generator of workloads.py with this repository's nuclens, whose internal modules it imports."""
    script_directory = Path(__file__).resolve().parent
    search_path = os.pathsep.join(map(str, [script_directory, script_directory.parent / "src"]))
    script = (
        f"import pathlib, sys, workloads; workloads.{generator_name}(pathlib.Path(sys.argv[1]), {input_size})"
    )
    for name in ("images", "masks"):
        (directory / name).mkdir(parents=True)
    subprocess.run(
        [sys.executable, "-c", script, directory], check=True, env=os.environ | {"PYTHONPATH": search_path}
    )


def enter_input_directory(directory, generator_name, input_size):
    """Generate missing inputs, delete previous results, and return a context that enters `directory`."""
    if not directory.exists():
        generate_inputs(directory, generator_name, input_size)
    for path in directory.iterdir():
        if path.is_dir() and path.name not in INPUT_NAMES:
            shutil.rmtree(path)
    return chdir(directory)


def remove_output_option(command_line):
    return command_line.partition(" -o ")[0]


def time_workload(directory, workload_name):
    """Print the timing table of one workload, and return its timings as {row name: seconds}."""
    title, generator_name, input_sizes, steps = WORKLOADS[workload_name]
    command_times_s = {}
    call_times_s = {}
    key_latencies_s = []
    # The first two rounds warm up compilation and imports. The last round writes the run that is reviewed.
    rounds = [(input_sizes[0], False), *product(input_sizes, (True, False))]
    for input_size, uses_cli in rounds:
        with enter_input_directory(directory / f"{workload_name}-{input_size}", generator_name, input_size):
            # On the large input, only the first CLI command is timed. Others would only add start-up time.
            step_count = 1 if uses_cli and input_size != input_sizes[0] else None
            for command_line, python_call in islice(steps.items(), step_count):
                if uses_cli and "(" not in command_line:
                    command_times_s[command_line, input_size] = measure_seconds(
                        partial(run_command, command_line)
                    )
                elif not uses_cli and python_call:
                    call_times_s[command_line, input_size] = measure_seconds(python_call)
            if workload_name in REVIEWED_RUNS and input_size == input_sizes[-1] and not uses_cli:
                key_latencies_s = measure_key_latencies(REVIEWED_RUNS[workload_name])
    print(f"\n| {title} | Command | Python | Growth |\n|---|---|---|---|")
    for command_line in steps:
        table_cells = [
            ", ".join(
                f"{times_s[command_line, input_size]:.3g}"
                for input_size in input_sizes
                if (command_line, input_size) in times_s
            )
            for times_s in (command_times_s, call_times_s)
        ]
        growth_text = ""
        if len(input_sizes) > 1:
            time_ratio = (
                call_times_s[command_line, input_sizes[-1]] / call_times_s[command_line, input_sizes[0]]
            )
            growth_text = f"{time_ratio:.1f}"
        print(
            f"| `{remove_output_option(command_line)}` | {' | '.join(table_cells)} | {growth_text} |",
            flush=True,
        )
    timings = {
        f"{workload_name}-{input_size}, {interface}: {remove_output_option(command_line)}": elapsed_s
        for interface, times_s in [("command", command_times_s), ("Python", call_times_s)]
        for (command_line, input_size), elapsed_s in times_s.items()
    }
    if key_latencies_s:
        median_s = statistics.median(key_latencies_s)
        max_s = max(key_latencies_s)
        print(f"| A key of `review`: median, slowest | {median_s:.3f}, {max_s:.3f} | | |")
        timings[f"{workload_name}-{input_sizes[-1]}, review key: median"] = median_s
        timings[f"{workload_name}-{input_sizes[-1]}, review key: slowest"] = max_s
    return timings


def measure_key_latencies(run_name):
    """Return the latency in seconds from each key press to the next nucleus, with 200 ms between presses."""
    press_script = """key => new Promise(resolve => {
        const startMs = performance.now();
        new MutationObserver(() => resolve((performance.now() - startMs) / 1000))
            .observe(document.getElementById("nucleus-name"), {childList: true});
        document.body.dispatchEvent(new KeyboardEvent("keydown", {key, bubbles: true}));
    })"""
    with sync_playwright() as playwright, nuclens.review(run_name, reviewer="timing") as server:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        latencies_s = []
        page.goto(server.url)
        page.wait_for_selector("#nucleus")
        for key in "gmrsu" * 6:
            page.wait_for_selector("body[aria-busy=false]")
            latencies_s.append(page.evaluate(press_script, key))
    return latencies_s


def time_first_runs(directory):
    """Print and return the timings of commands that start with an empty Numba cache."""
    print("\n| The first run after installing | Command |\n|---|---|")
    timings = {}
    for command_line in ("segment images -o run", "demo -o demo"):
        with (
            enter_input_directory(directory / "image-1", "make_fields", 1),
            TemporaryDirectory() as cache_directory,
        ):
            elapsed_s = measure_seconds(partial(run_command, command_line, NUMBA_CACHE_DIR=cache_directory))
        print(f"| `{remove_output_option(command_line)}` | {elapsed_s:.3g} |")
        timings[f"first, command: {remove_output_option(command_line)}"] = elapsed_s
    return timings


def main(
    directory: Annotated[Path, cyclopts.Parameter(name="--folder")],
    only: tuple[str, ...] = (*WORKLOADS, "first"),
    *,
    json_path: Annotated[Path | None, cyclopts.Parameter(name="--json")] = None,
):
    print(f"{describe_machine()}; seconds")
    timings = {}
    for workload_name in only:
        if workload_name == "first":
            timings |= time_first_runs(directory.absolute())
        else:
            timings |= time_workload(directory.absolute(), workload_name)
        if json_path:
            # Writing after each workload preserves the finished timings if a later workload fails.
            json_path.write_text(json.dumps(timings, indent=2) + "\n", "utf-8")


if __name__ == "__main__":
    cyclopts.run(main)
