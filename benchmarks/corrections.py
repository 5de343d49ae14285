"""Compare `correct` on one nucleus of a 200-megapixel slide with `segment`, and measure the memory of `view`.

    xvfb-run --auto-servernum python benchmarks/corrections.py DIRECTORY

It needs the `view` extra, and about 2 GB in DIRECTORY, where the slide is cached. Each command runs in its
own process, so the figures include the imports. Run the demo beforehand, to fill Numba's cache.
"""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import cyclopts
from common import describe_machine
from workloads import make_slide

import nuclens

VIEW_SCRIPT = """
import sys, nuclens
viewer = nuclens.view(sys.argv[1], block=False)
widget = viewer.window.dock_widgets["Correct outlines (nuclens)"]
viewer.screenshot(sys.argv[2], canvas_only=False)
widget.color_box.setCurrentText("quality")
widget.color_box.activated.emit(widget.color_box.currentIndex())
for _ in range(3):
    widget.next_button.click()
    viewer.screenshot()
viewer.close()
"""
EDIT_SCRIPT = """
import sys, tifffile
labels = tifffile.imread(sys.argv[1])
label, row, column = map(int, sys.argv[3:])
crop = labels[row - 3 : row + 3, column : column + 20]
crop[crop == 0] = label
crop[0, 0] = 0
tifffile.imwrite(sys.argv[2], labels, tile=(512, 512), compression="zlib", compressionargs={"level": 1})
"""


def measure_process(name, *arguments):
    """Run Python with `arguments`, print a row of the table, and return the CPU time in seconds."""
    start_s = time.perf_counter()
    with subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, name
    cpu_s = usage.ru_utime + usage.ru_stime
    elapsed_s = time.perf_counter() - start_s
    print(
        f"| {name} | {cpu_s:.1f} s | {elapsed_s:.1f} s | {usage.ru_maxrss * 1024 / 1e9:.2f} GB |", flush=True
    )
    return cpu_s


def main(directory: Path, side_px: int = 14_336):
    slide_path = directory / f"slide{side_px}.ome.tif"
    run_path = directory / "run"
    mask_path = directory / "masks" / slide_path.name
    shutil.rmtree(mask_path.parent, ignore_errors=True)
    shutil.rmtree(run_path, ignore_errors=True)
    mask_path.parent.mkdir(parents=True)
    if not slide_path.exists():
        make_slide(slide_path, side_px, 2)
    print(f"{describe_machine()}\n| Command | CPU time | Elapsed | Peak memory |\n|---|---|---|---|")
    segment_s = measure_process("`segment`", "-m", "nuclens", "segment", slide_path, "-o", run_path)
    run = nuclens.open_run(run_path)
    (image,) = run.images
    nuclei = run.read_image_nuclei(image, ())
    nucleus = [str(int(nuclei[name][image.nucleus_count // 2])) for name in ("label", "y_px", "x_px")]
    # A child inherits the peak memory of its parent, so this process must not load the labels.
    subprocess.run(
        [sys.executable, "-c", EDIT_SCRIPT, run.folder.labels(image.id), mask_path, *nucleus], check=True
    )
    correct_s = measure_process(
        "`correct`", "-m", "nuclens", "correct", run_path, "--masks", mask_path.parent
    )
    manual_count = nuclens.open_run(run_path).images[0].corrections.manual_count
    print(f"{side_px**2 / 1e6:.0f} megapixels, {image.nucleus_count:,} nuclei, {manual_count} corrected")
    print(f"`correct` takes {correct_s / segment_s:.1%} of the CPU time of `segment`.", flush=True)
    measure_process("`view`", "-c", VIEW_SCRIPT, run_path, directory / "view.png")


if __name__ == "__main__":
    cyclopts.run(main)
