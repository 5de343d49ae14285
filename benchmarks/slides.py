"""Measure time and peak memory on slides tiled from real images, with one process per command.

    python benchmarks/slides.py FOLDER [--stardist PYTHON]

The slides are generated once and cached in FOLDER, which needs about 15 GB.
"""

import shutil
import subprocess
import sys
from pathlib import Path
from typing import Annotated

import cyclopts
from common import NUCLEI_DIRECTORY, PEERS_DIRECTORY, describe_machine, start_worker, time_call
from workloads import make_slide

import nuclens
from nuclens.masks.annotated_datasets import read_annotated_split

SLIDES = {"tenth": (10_240, 2), "whole": (32_256, 2), "channels": (8192, 40)}
"""The side length in pixels and the channel count of each slide."""
PEAK_MEMORY_SCRIPT = (
    "import resource, sys, nuclens.cli; assert not nuclens.cli.main(sys.argv[1:]); "
    "print(resource.getrusage(0).ru_maxrss)"
)


def measure_command(*arguments):
    """Run a nuclens command, and return its elapsed time in seconds and its peak memory in gigabytes."""
    command = [sys.executable, "-c", PEAK_MEMORY_SCRIPT, *map(str, arguments)]
    completed_process, elapsed_s = time_call(
        lambda: subprocess.run(command, stdout=subprocess.PIPE, check=True, text=True)
    )
    return elapsed_s, int(completed_process.stdout.split()[-1]) * 1024 / 1e9


def main(
    directory: Annotated[Path, cyclopts.Parameter(name="--folder")],
    stardist: Path | None = None,
    slides: tuple[str, ...] = tuple(SLIDES),
    exports: bool = True,
):
    directory.mkdir(exist_ok=True)
    formats = ["geojson", "rois", "h5ad", "ome-zarr"] if exports else []
    print(describe_machine())
    print(f"| Slide | Nuclei | {' | '.join(['`segment`', *formats])} |\n{'|---' * (3 + len(formats))}|")
    for name in slides:
        side_px, channel_count = SLIDES[name]
        slide_path = directory / f"{name}.ome.tif"
        run_directory = directory / name
        if not slide_path.exists():
            make_slide(slide_path, side_px, channel_count)
        shutil.rmtree(run_directory, ignore_errors=True)
        expand_options = ["--expand", 2] if channel_count > 2 else []
        measurements = [measure_command("segment", slide_path, "-o", run_directory, *expand_options)]
        measurements += [
            measure_command("export", run_directory, "--to", export_format, "-o", run_directory / "exports")
            for export_format in formats
        ]
        shutil.rmtree(run_directory / "exports", ignore_errors=True)
        table_cells = " | ".join(
            f"{elapsed_s / side_px**2 * 1e6:.3f} s, {peak_gb:.2f} GB" for elapsed_s, peak_gb in measurements
        )
        nucleus_count = nuclens.open_run(run_directory).images[0].nucleus_count
        print(
            f"| {side_px**2 / 1e6:,.0f} megapixels, {channel_count} channels | "
            f"{nucleus_count:,} | {table_cells} |",
            flush=True,
        )
    if stardist:
        with start_worker(stardist, PEERS_DIRECTORY / "stardist_worker.py") as send_request:
            for split in ("hnscc/train", "polyps/train"):
                pixel_counts = {
                    name: image.size for name, image, _ in read_annotated_split(NUCLEI_DIRECTORY / split)
                }
                round_times_s = [
                    sum(
                        float(
                            send_request(
                                *(
                                    NUCLEI_DIRECTORY / split / subdirectory / f"{name}.tif"
                                    for subdirectory in ("images", "labels")
                                )
                            )
                        )
                        for name in pixel_counts
                    )
                    for _ in range(3)
                ]
                print(
                    f"StarDist on {split}, arrays in memory: "
                    f"{min(round_times_s) / sum(pixel_counts.values()) * 1e6:.2f} s per megapixel"
                )


if __name__ == "__main__":
    cyclopts.run(main)
