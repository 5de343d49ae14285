import os
import shutil
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from correction_helpers import write_disc_study
from helpers import save_ome_tiff, save_tiff, skip_unless_ci
from hypothesis import settings
from playwright.sync_api import sync_playwright

import nuclens
from nuclens import simulate_tissue
from nuclens.cli import main
from nuclens.simulation.fish import simulate_probe

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def data():
    path = Path(os.environ.get("NUCLENS_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not (path / "nuclei").is_dir():
        skip_unless_ci(f"no public data in {path}; set NUCLENS_DATA")
    return path


@pytest.fixture(scope="session")
def tissue():
    return simulate_tissue((200, 260), scene="stroma", seed=3)


@pytest.fixture
def cli(capsys):
    """Return a function that runs the CLI and returns `(exit_status, stdout, stderr_lines)`."""

    def run_command(*arguments):
        exit_status = main([str(argument) for argument in arguments])
        captured = capsys.readouterr()
        return exit_status, captured.out, captured.err.splitlines()

    return run_command


@contextmanager
def launch_browser():
    browser_path = next(
        filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None
    )
    if not browser_path:
        skip_unless_ci("no Chromium on the path")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=browser_path)


@pytest.fixture
def page():
    with launch_browser() as browser:
        yield browser.new_page()


@pytest.fixture(scope="module")
def shared_browser():
    with launch_browser() as browser:
        yield browser


@pytest.fixture(scope="session")
def simulated_study(tmp_path_factory):
    directory = tmp_path_factory.mktemp("study")
    for seed, scene_name in enumerate(["glands", "tumour", "stroma"]):
        simulated_tissue = simulate_tissue((200, 240), scene=scene_name, seed=seed + 1)
        save_tiff(directory / "images" / f"{scene_name}.tif", simulated_tissue.image)
        save_tiff(directory / "truth" / f"{scene_name}.tif", simulated_tissue.labels)
    (directory / "samples.csv").write_text("image,patient,group\nglands,007,a\ntumour,P2,b\nstroma,P2,b\n")
    return directory


@pytest.fixture
def study(simulated_study, tmp_path):
    """Return a directory with three simulated images in `images`, `truth` labels and a fiji-like `run`."""
    shutil.copytree(simulated_study, tmp_path, dirs_exist_ok=True)
    nuclens.segment(
        tmp_path / "images", tmp_path / "run", method="fiji-like", samples=tmp_path / "samples.csv"
    )
    return tmp_path


@pytest.fixture(scope="session")
def demo_comparison(tmp_path_factory):
    return nuclens.demo(tmp_path_factory.mktemp("demo"))


@pytest.fixture
def torch():
    if not find_spec("torch"):
        skip_unless_ci("torch is not installed; it comes with the train extra")
    import torch

    torch.set_num_threads(1)  # Thread contention under high CPU load blocks torch for minutes.
    return torch


@pytest.fixture(scope="session")
def fish_images(tmp_path_factory):
    directory = tmp_path_factory.mktemp("fish")
    for seed in range(2):
        tissue = nuclens.simulate_tissue((300, 300), diameter_px=26, scene="tumour", seed=seed)
        channels = np.stack([tissue.image, simulate_probe(tissue.labels).stack[0]]).astype(np.uint16)
        save_ome_tiff(
            directory / "images" / f"P{seed}.ome.tif", channels, names=["DAPI", "G"], PhysicalSizeX=0.5
        )
        save_tiff(directory / "truth" / f"P{seed}.tif", tissue.labels)
    (directory / "samples.csv").write_text("image,patient,group\nP0,P0,normal\nP1,P1,tumour\n")
    return directory


@pytest.fixture
def fish_run(fish_images, tmp_path, monkeypatch):
    """Change to `tmp_path`, segment two simulated FISH images into `run`, and return the `Run`."""
    shutil.copytree(fish_images, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return nuclens.segment("images", "run", samples="samples.csv")


@pytest.fixture(scope="session")
def disc_study(tmp_path_factory):
    directory = tmp_path_factory.mktemp("discs")
    write_disc_study(directory)
    nuclens.segment(directory / "images", directory / "run", diameter_px=20, expand_um=3)
    return directory


@pytest.fixture
def disc_run(disc_study, tmp_path, monkeypatch):
    """Change to `tmp_path`, and return its copy of `run`, whose images stay in `disc_study`."""
    shutil.copytree(disc_study / "run", tmp_path / "run")
    monkeypatch.chdir(tmp_path)
    return nuclens.open_run("run")


@pytest.fixture
def image_directory(tmp_path, tissue):
    channels = np.stack([tissue.image[::-1] * 3, tissue.image])
    save_ome_tiff(
        tmp_path / "in" / "a.ome.tif", channels, names=["CD3", "DAPI"], PhysicalSizeX=0.5, PhysicalSizeY=0.5
    )
    save_tiff(tmp_path / "in" / "sub" / "b.tif", tissue.image[:100])
    return tmp_path / "in"
