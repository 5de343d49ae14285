"""Generate `fixtures/` from simulated data, with nuclens at commit 4c6bd79.

This script records how the fixtures were made. It refuses every other nuclens and never overwrites them.
It needs an editable install of a clean checkout of that commit, with the `train` extra.
"""

import contextlib
import importlib
import io
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import tifffile

import nuclens
from nuclens.cli import main as run_cli

RELEASE_COMMIT = "4c6bd79"
FIXTURE_DIRECTORY = Path(__file__).resolve().parent / "fixtures"
# Runs record absolute paths, so they are generated under a path that identifies no machine.
BUILD_DIRECTORY = Path("/data/nuclens-fixtures")
INPUT_MTIME_NS = 1_700_000_000 * 10**9
PIXEL_SIZE_UM = 0.4
IMAGE_SIDE_PX = 128
DIAMETER_PX = 20
IMAGE_IDS = [f"simulated_P{number:02}" for number in range(1, 10)]
NORMAL_PATIENT_COUNT = 5
SELECTION_OPTIONS = "--min-quality 0.4 --where 'area_px > 150 and contact < 0.9'"
# These embed 2.8 MB of images. The smaller reports of the other outputs are kept.
OMITTED_REPORTS = ["study/report.html", "measured/report.html", "benchmark/report.html"]


def import_internal(module_name, attribute_name):
    """Return an internal name of the released commit, which later versions need not have."""
    return getattr(importlib.import_module(f"nuclens.{module_name}"), attribute_name)


def find_release_checkout():
    """Return the checkout that `nuclens` was imported from. Exit unless it is a clean `RELEASE_COMMIT`."""
    checkout = Path(nuclens.__file__).resolve().parents[2]
    run_git = partial(subprocess.run, cwd=checkout, capture_output=True, text=True)
    commit = run_git(["git", "rev-parse", "HEAD"]).stdout
    changes = run_git(["git", "status", "--porcelain", "src", "docs", "README.md"]).stdout
    if not commit.startswith(RELEASE_COMMIT) or changes or not (checkout / "src" / "nuclens").is_dir():
        sys.exit(f"{nuclens.__file__} is not in a clean checkout of commit {RELEASE_COMMIT}.")
    return checkout


def run_command(command, expected_status=0):
    status = run_cli(shlex.split(command))
    if status != expected_status:
        sys.exit(f"`nuclens {command}` exited with {status}; expected {expected_status}.")


def list_image_paths(count):
    return [f"simulated/images/{image_id}.ome.tif" for image_id in IMAGE_IDS[:count]]


def write_json(path, content):
    Path(path).write_text(json.dumps(content, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")


def write_image(image_id, seed, is_tumour, plane_count):
    """Write one simulated image and its true labels, with the channels and file names of `nuclens demo`."""
    simulate_probe = partial(import_internal("simulation.fish", "simulate_probe"), planes=plane_count)
    simulate_marker = import_internal("simulation.tissue", "simulate_marker")
    shape = (IMAGE_SIDE_PX, IMAGE_SIDE_PX)
    tissue = nuclens.simulate_tissue(shape, diameter_px=DIAMETER_PX, scene="tumour", seed=seed)
    channels = {
        "DAPI": tissue.image,
        "Ki67": simulate_marker(tissue.labels, 0.5 if is_tumour else 0.2, seed),
        "GeneA": simulate_probe(
            tissue.labels, mean_cedt=0.7 if is_tumour else 0.35, sigma_px=1.2, seed=100 + seed
        ).stack,
        "GeneB": simulate_probe(tissue.labels, sigma_px=1.2, seed=200 + seed).stack,
    }
    metadata = {
        "axes": "CZYX",
        "Channel": {"Name": list(channels)},
        "PhysicalSizeX": PIXEL_SIZE_UM,
        "PhysicalSizeY": PIXEL_SIZE_UM,
    }
    tifffile.imwrite(
        f"simulated/images/{image_id}.ome.tif",
        np.stack(np.broadcast_arrays(*channels.values())),
        ome=True,
        photometric="minisblack",
        compression="zlib",
        metadata=metadata,
    )
    tifffile.imwrite(f"simulated/truth/{image_id}.tif", tissue.labels.astype(np.uint16), compression="zlib")


def build_rectangle_feature(class_name, left, top, right, bottom):
    ring = [[left, top], [right, top], [right, bottom], [left, bottom], [left, top]]
    return {
        "type": "Feature",
        "geometry": {"type": "Polygon", "coordinates": [ring]},
        "properties": {"objectType": "annotation", "classification": {"name": class_name}},
    }


def write_inputs():
    for name in ("images", "truth", "regions", "damaged"):
        Path("simulated", name).mkdir(parents=True)
    rows = []
    for index, image_id in enumerate(IMAGE_IDS):
        is_tumour = index >= NORMAL_PATIENT_COUNT
        write_image(image_id, index + 2, is_tumour, plane_count=3 if image_id == IMAGE_IDS[-1] else 1)
        group = "tumour" if is_tumour else "normal"
        rows.append({"image": image_id, "patient": f"{index + 1:03}", "group": group, "site": "-simulated"})
    pd.DataFrame(rows).to_csv("simulated/samples.csv", index=False)
    features = [
        build_rectangle_feature("Tumor", 0, 0, 64, IMAGE_SIDE_PX),
        build_rectangle_feature("Stroma", 64, 0, IMAGE_SIDE_PX, 88),
        build_rectangle_feature("Fold", 64, 88, IMAGE_SIDE_PX, IMAGE_SIDE_PX),
    ]
    for image_id in IMAGE_IDS[:2]:
        collection = {"type": "FeatureCollection", "features": features}
        write_json(f"simulated/regions/{image_id}.geojson", collection)
    Path("simulated/damaged/truncated.tif").write_bytes(Path(list_image_paths(1)[0]).read_bytes()[:100])
    # Stage fingerprints include st_mtime_ns, which git does not store. conftest.py restores this value.
    for path in Path("simulated").rglob("*"):
        os.utime(path, ns=(INPUT_MTIME_NS, INPUT_MTIME_NS))


def train_tiny_model():
    """Train a narrow network from scratch, then pass it through `nuclens train` for a user's file format."""
    importlib.import_module("torch").set_num_threads(1)
    network_class = import_internal("training.networks", "OutlineNetwork")
    task = replace(
        import_internal("training.lessons", "OUTLINES"),
        network=partial(network_class, (12, 16, 24, 24), (1, 1, 1, 1)),
        batch=4,
    )
    source = replace(import_internal("training.sources", "simulate_source")(12, 256, (19, 24), 0), share=1.0)
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        fit = import_internal("training.loop", "fit")
        network = fit(task, lambda: [source], directory / "checkpoint.pt", steps=400)
        initial_model = directory / "initial.onnx"
        initial_model.write_bytes(import_internal("training.export", "export_network")(network, "outlines"))
        nuclens.train(
            "tiny.onnx",
            images="simulated/images",
            labels="simulated/truth",
            model=initial_model,
            steps=30,
            workers=1,
        )


def write_synthetic_grades(run):
    """Grade outlines by their IoU with the truth, as two synthetic reviewers with different thresholds."""
    add_grade = partial(import_internal("io.grades", "add_grade"), run.folder.grades)
    for image_id in IMAGE_IDS[:3]:
        truth = tifffile.imread(f"simulated/truth/{image_id}.tif")
        labels = tifffile.imread(run.folder.labels(image_id))
        nuclei = run.read_image(image_id)
        for label, outline_hash in zip(nuclei["label"], nuclei["outline_hash"], strict=True):
            mask = labels == label
            true_mask = truth == np.bincount(truth[mask]).argmax()
            iou = (mask & true_mask).sum() / (mask | true_mask).sum()
            for reviewer, min_good_iou in [("synthetic-a", 0.85), ("synthetic-b", 0.88)]:
                grade = ["reject", "maybe", "good"][np.digitize(iou, [min_good_iou - 0.05, min_good_iou])]
                add_grade(reviewer, image_id, int(outline_hash), grade)
    # This outline has no other grade, so its `review_grade` shows whether the undone grade is counted.
    outline_hash = int(run.read_image(IMAGE_IDS[3])["outline_hash"].iloc[0])
    grade_id = add_grade("synthetic-a", IMAGE_IDS[3], outline_hash, "reject")
    import_internal("io.grades", "undo_grade")(run.folder.grades, grade_id)


def write_finished_runs():
    two_images = " ".join(list_image_paths(2))
    run_command(
        "segment simulated/images -o study --expand 1.5 --positive Ki67=250 "
        "--samples simulated/samples.csv --regions simulated/regions --exclude Fold"
    )
    write_synthetic_grades(nuclens.open_run("study"))
    run_command(
        "fish study --probe A=GeneA B=3 --threshold 4.5 --faintest 0.2 --spot-sigma 1.2 --offset A=0.5,-0.25"
    )
    run_command(f"rank study {SELECTION_OPTIONS} --wanted 40")
    run_command(f"compare study --reference normal --measure nedt --min-nuclei 6 {SELECTION_OPTIONS}")
    run_command("rank study --fit -o ranker.json")
    run_command(
        f"segment {two_images} simulated/damaged/truncated.tif -o classical --diameter 19 --no-markers "
        "--method qupath-like:correction=0.6,blur=0.15,smallest=0.4",
        expected_status=1,
    )
    run_command("rank classical --top 5")
    run_command(f"segment {two_images} -o custom_model --model tiny.onnx --ranker ranker.json --diameter 20")
    run_command(f"measure {two_images} --masks simulated/truth -o measured --expand 1.5")
    run_command("fish measured --probe A=GeneA B=3")


def write_interrupted_runs():
    """Raise KeyboardInterrupt, as Ctrl-C does, when the third of three images starts."""

    def interrupt_third_image(progress):
        if progress.image == IMAGE_IDS[2]:
            raise KeyboardInterrupt

    images = list_image_paths(3)
    options = {"expand_um": 1.5, "workers": 1, "on_progress": interrupt_third_image}
    with contextlib.suppress(KeyboardInterrupt):
        nuclens.segment(images, "interrupted_segment", model="tiny.onnx", diameter_px=20, **options)
    with contextlib.suppress(KeyboardInterrupt):
        nuclens.measure(images, "simulated/truth", "interrupted_measure", **options)


def write_derived_outputs():
    run_command("export measured --to geojson -o export")
    run_command("export measured --to rois -o export")
    run_command("agree measured study -o agreement")
    Path("simulated/benchmark_truth").mkdir()
    for image_id in IMAGE_IDS[:2]:
        shutil.copy(f"simulated/truth/{image_id}.tif", "simulated/benchmark_truth")
    run_command(
        "benchmark --truth simulated/benchmark_truth --pred study=study --pred classical=classical "
        "--samples simulated/samples.csv -o benchmark"
    )


def write_expected_values():
    """Store what the released API returns, at full precision."""
    Path("expected").mkdir()
    failures = {}
    for name in ("study", "classical", "custom_model", "measured"):
        run = nuclens.open_run(name)
        run.read_nuclei().to_parquet(f"expected/{name}_nuclei.parquet", compression="zstd")
        failures[name] = run.failures
        if run.record["probes"]:
            run.read_spots().to_parquet(f"expected/{name}_spots.parquet", compression="zstd")
    write_json("expected/failures.json", failures)
    with tempfile.TemporaryDirectory() as name:
        run_copy = shutil.copytree("study", Path(name, "study"))
        nuclei = nuclens.rank(run_copy, ranker="ranker.json").run.read_nuclei()
        nuclei[["image", "label", "quality"]].to_parquet(
            "expected/study_fitted_quality.parquet", compression="zstd"
        )


def write_documented_interface(checkout):
    """Store the code blocks of the user docs, the public names, and each command's documented options."""
    pages = [checkout / "README.md", *sorted(checkout.glob("docs/**/*.md"))]
    texts = {page.relative_to(checkout).as_posix(): page.read_text("utf-8") for page in pages}
    code_blocks = {}
    for name, text in texts.items():
        if matches := re.findall(r"```(\w+)\n(.*?)```", text, re.S):
            code_blocks[name] = [{"language": language, "code": code} for language, code in matches]
    option_pattern = r"(?<![\w-])(?:--[a-z][a-z-]*|-o\b)"
    documented_options = set(re.findall(option_pattern, texts["docs/commands.md"])) - {"--help"}
    options = {}
    for command in re.findall(r"^## ([a-z]+)$", texts["docs/commands.md"], re.M):
        with contextlib.redirect_stdout(io.StringIO()) as help_text:
            run_command(f"{command} --help")
        # An option is declared at the start of a row. Descriptions mention other commands' options too.
        declarations = re.findall(r"^│ [* ]{0,3}((?:-[\w-]+ +)+)", help_text.getvalue(), re.M)
        options[command] = sorted(documented_options.intersection(" ".join(declarations).split()))
    interface = {"public_names": sorted(nuclens.__all__), "options": options, "code_blocks": code_blocks}
    write_json("documented_interface.json", interface)


def generate_fixtures():
    checkout = find_release_checkout()
    for directory in (FIXTURE_DIRECTORY, BUILD_DIRECTORY):
        if directory.exists():
            sys.exit(f"{directory} exists. The fixtures are never regenerated or overwritten.")
    BUILD_DIRECTORY.mkdir(parents=True)
    try:
        with contextlib.chdir(BUILD_DIRECTORY):
            write_documented_interface(checkout)
            write_inputs()
            train_tiny_model()
            write_finished_runs()
            write_interrupted_runs()
            write_derived_outputs()
            write_expected_values()
        for name in OMITTED_REPORTS:
            (BUILD_DIRECTORY / name).unlink()
        shutil.copytree(BUILD_DIRECTORY, FIXTURE_DIRECTORY)
    finally:
        shutil.rmtree(BUILD_DIRECTORY)


if __name__ == "__main__":
    generate_fixtures()
