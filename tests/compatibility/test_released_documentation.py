"""The commands, examples and names in the user docs of commit 4c6bd79 still work."""

import _thread
import inspect
import json
import logging
import re
import shutil
import subprocess
import sys
import threading
import urllib.request
import webbrowser
from functools import partial
from operator import attrgetter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tifffile

import nuclens

INTERFACE = json.loads((Path(__file__).parent / "fixtures" / "documented_interface.json").read_bytes())
CODE_BLOCKS = INTERFACE["code_blocks"]
FIRST_IMAGE = "simulated/images/simulated_P01.ome.tif"
DEMO_COMMAND = "nuclens demo -o demo"
REVIEW_TIMEOUT_S = 300
GUIDE_OUTPUTS = {
    "finding-nuclei": "run/report.html run/nuclei.csv run/counts.csv run/labels exports/nuclei.h5ad",
    "choosing-a-segmenter": "estimate/summary.csv study/regions study/fields scores/report.html",
    "trusting-nuclei": "graded/selected.csv ranker.json ranker-report.html",
    "gene-position": "genes/report.html genes/comparisons.csv agreement/summary.csv",
}

READ_KEYWORDS = "channel pixel_size_um axes pair channel_names"
SELECTION_KEYWORDS = "min_quality top weighted where"
RUN_KEYWORDS = (
    f"{READ_KEYWORDS} samples regions include exclude expand_um positive markers ranker scheduler config "
    "workers on_progress"
)
# For each function: positional arguments that name missing inputs, and its keywords in docs/commands.md.
DOCUMENTED_CALLS = {
    "inspect": (["missing"], READ_KEYWORDS),
    "segment": (["missing", "output"], f"{RUN_KEYWORDS} method diameter_px model tile_px"),
    "measure": (["missing", "masks", "output"], RUN_KEYWORDS),
    "export": (["missing", "geojson", "output"], "images workers"),
    "sample": (["missing", "output"], f"{READ_KEYWORDS} count size_px fields diameter_px"),
    "benchmark": (
        ["missing"],
        f"{READ_KEYWORDS} predictions images methods protocol tune samples by diameter_px",
    ),
    "train": (
        ["output"],
        f"{READ_KEYWORDS} images labels complete run minutes steps method model diameter_px",
    ),
    "review": (["missing"], "reviewer order where images port"),
    "rank": (["missing"], f"{SELECTION_KEYWORDS} wanted ranker images"),
    "fit_ranker": (["missing", "output"], "truth features target images"),
    "fish": (["missing", {"A": 1}], "threshold faintest spot_sigma_px offsets_px images"),
    "compare": (["missing", "normal"], f"{SELECTION_KEYWORDS} samples measure min_nuclei images"),
    "agree": (["missing", "other", "output"], "reference min_iou"),
}


def list_code_blocks(page, language):
    return [block["code"] for block in CODE_BLOCKS[page] if block["language"] == language]


def list_commands(page):
    """Return the `nuclens` command lines in the shell blocks of `page`, without comments."""
    lines = "".join(list_code_blocks(page, "sh")).splitlines()
    return [line.partition("#")[0].strip() for line in lines if line.startswith("nuclens ")]


def run_python_examples(page):
    """Execute the Python blocks of `page`, and return their global variables."""
    variables = {}
    for code in list_code_blocks(page, "python"):
        exec(code, variables)
    return variables


def assert_has_columns(table, names):
    assert set(names.split()) - set(table.columns) == set()


@pytest.fixture
def reduced_workspace(workspace):
    """The workspace with only three of the nine simulated images, from both groups, to save time."""
    samples = pd.read_csv("simulated/samples.csv", dtype=str)
    is_kept = samples["image"].isin(["simulated_P01", "simulated_P02", "simulated_P08"])
    for image_id in samples["image"][~is_kept]:
        Path(f"simulated/images/{image_id}.ome.tif").unlink()
        Path(f"simulated/truth/{image_id}.tif").unlink()
    samples[is_kept].to_csv("simulated/samples.csv", index=False)
    return workspace


@pytest.fixture
def small_demo(reduced_workspace):
    """`demo/` with the layout that `nuclens demo` writes, from the much smaller images of the fixtures."""
    shutil.copytree("study", "demo")
    shutil.copytree("simulated", "demo/simulated")
    shutil.rmtree("study")  # The guides write to this path and the following ones.
    shutil.rmtree("agreement")
    Path("ranker.json").unlink()
    Path("ranker-report.html").unlink()
    return reduced_workspace / "demo"


@pytest.fixture
def opened_urls(monkeypatch):
    """Replace the browser with a function that records the URL and then raises KeyboardInterrupt."""
    urls = []

    def record_and_interrupt(url, *args, **kwargs):
        urls.append(url)
        raise KeyboardInterrupt

    monkeypatch.setattr(webbrowser, "open", record_and_interrupt)
    timer = threading.Timer(REVIEW_TIMEOUT_S, _thread.interrupt_main)
    timer.start()
    yield urls
    timer.cancel()


def test_demo_writes_inputs_and_run_that_guides_use(tmp_path, monkeypatch, run_command):
    monkeypatch.chdir(tmp_path)
    run_command(DEMO_COMMAND)
    run = nuclens.open_run("demo")
    assert [image["status"] for image in run.record["inputs"]] == ["done"] * 12
    assert run.folder.report.is_file()
    assert_has_columns(pd.read_csv("demo/comparisons.csv"), "level probe verdict")
    assert_has_columns(pd.read_csv("demo/simulated/samples.csv"), "image patient group")
    assert len(list(Path("demo/simulated/truth").iterdir())) == 12
    (image,) = nuclens.inspect(f"demo/{FIRST_IMAGE}").images
    assert list(image.channel_names)[:4] == ["DAPI", "Ki67", "GeneA", "GeneB"]


@pytest.mark.parametrize("guide", GUIDE_OUTPUTS)
@pytest.mark.usefixtures("small_demo")
def test_guide_runs(guide, run_command, opened_urls):
    page = f"docs/guides/{guide}.md"
    commands = [command for command in list_commands(page) if command != DEMO_COMMAND]
    for command in commands:
        run_command(command)
    assert "nuclens" in run_python_examples(page)
    assert [path for path in GUIDE_OUTPUTS[guide].split() if not Path(path).exists()] == []
    assert len(opened_urls) == sum(command.startswith("nuclens review") for command in commands)


@pytest.mark.usefixtures("workspace")
def test_readme_example_and_commands_run(run_command):
    Path("FOLDER").mkdir()
    shutil.copy(FIRST_IMAGE, "FOLDER")
    for command in list_commands("README.md"):
        run_command(command)
    assert len(nuclens.open_run("RUN").read_nuclei()) > 10
    result = run_python_examples("README.md")["result"]
    assert result.labels.shape == (512, 512)


@pytest.mark.usefixtures("workspace")
def test_python_reference_example_runs():
    variables = run_python_examples("docs/python.md")
    assert isinstance(variables["tissue"], nuclens.Tissue)
    assert isinstance(variables["result"], nuclens.Segmentation)
    assert isinstance(variables["run"], nuclens.Run)
    assert variables["run"].folder.labels("field").is_file()


def test_features_example_has_documented_columns():
    variables = run_python_examples("docs/features.md")
    assert_has_columns(
        variables["features"],
        "label area_px perimeter_px major_axis_px minor_axis_px eccentricity solidity perimeter_per_area "
        "circularity circle_ratio ellipse_error erosion_split hull_perimeter_ratio mean_pairwise_distance "
        "polar_spread corners box_dimension fourier_harmonics intensity_mean intensity_range entropy "
        "glcm_contrast glcm_homogeneity glcm_energy glcm_correlation band_ratio edge_contrast contact",
    )
    tissue = nuclens.simulate_tissue((96, 96))
    assert_has_columns(
        nuclens.measure_features(tissue.labels, tissue.image, layout=True),
        "nuclei_in_image neighbours neighbour_distance betweenness",
    )


@pytest.mark.usefixtures("workspace")
def test_masks_command_runs(run_command):
    for source, directory in [(FIRST_IMAGE, "IMAGES"), ("simulated/truth/simulated_P01.tif", "MASKS")]:
        Path(directory).mkdir()
        shutil.copy(source, directory)
    (command,) = list_commands("docs/masks.md")
    run_command(command)
    labels = tifffile.imread(nuclens.open_run("RUN").folder.labels("simulated_P01"))
    np.testing.assert_array_equal(labels, tifffile.imread("MASKS/simulated_P01.tif"))


@pytest.mark.usefixtures("workspace")
def test_pairing_command_runs(run_command):
    Path("FOLDER").mkdir()
    for wavelength, pixels in zip((405, 488), tifffile.imread(FIRST_IMAGE), strict=False):
        for plane in (1, 2):
            tifffile.imwrite(f"FOLDER/field-{wavelength}nm-p{plane}.tif", pixels)
    (command,) = list_commands("docs/images.md")
    run_command(command)
    assert set(nuclens.open_run("RUN").read_nuclei()["image"]) == {"field"}


@pytest.mark.usefixtures("workspace")
def test_slide_commands_run(run_command):
    shutil.copy(FIRST_IMAGE, "slide.qptiff")
    Path("REGIONS").mkdir()
    shutil.copy("simulated/regions/simulated_P01.geojson", "REGIONS/slide.geojson")
    for command in list_commands("docs/slides.md"):
        if "--scheduler" not in command:
            run_command(command)
    assert set(nuclens.open_run("RUN").read_nuclei()["region"]) == {"Tumor"}
    assert Path("EXPORTS/nuclei.h5ad").is_file()


@pytest.mark.usefixtures("workspace", "requires_torch")
def test_training_example_runs_from_stored_model(monkeypatch):
    monkeypatch.setattr(nuclens, "train", partial(nuclens.train, model="tiny.onnx"))
    result = run_python_examples("docs/training.md")["result"]
    assert isinstance(result, nuclens.Training)
    assert result.gained in (True, False)
    for score in (result.f1, result.mean_f1):
        assert all(isinstance(value, float) for value in attrgetter("before", "after", "low", "high")(score))
    assert len(result.regions) > 0
    assert Path(result.model).samefile("model.onnx")


@pytest.mark.usefixtures("workspace", "requires_torch")
def test_training_commands_run_from_stored_model(run_command):
    sample_command, train_command, segment_command = list_commands("docs/training.md")
    shutil.rmtree("study")
    tifffile.imwrite("slide.qptiff", nuclens.simulate_tissue((288, 288), seed=1).image)
    run_command(sample_command)
    Path("study/truth").mkdir(exist_ok=True)
    for path in Path("study/regions").iterdir():
        tifffile.imwrite(f"study/truth/{path.name}", nuclens.segment(path).labels)
    run_command(f"{train_command} --steps 2 --model tiny.onnx")
    run_command(segment_command)
    assert len(nuclens.open_run("run").read_nuclei()) > 10


@pytest.mark.parametrize("module", ["nuclens", "nuclens.training", "nuclens.training.rankers"])
def test_module_prints_help(module, request, tmp_path):
    if module == "nuclens.training":
        request.getfixturevalue("requires_torch")
    command = [sys.executable, "-m", module, "--help"]
    process = subprocess.run(command, capture_output=True, cwd=tmp_path, timeout=300)
    assert process.returncode == 0, process.stderr
    assert process.stdout
    if module == "nuclens.training":
        assert b"--only" in process.stdout


@pytest.mark.parametrize("command", INTERFACE["options"])
def test_command_has_documented_options(command, run_command, capsys):
    run_command(f"nuclens {command} --help")
    options = re.findall(r"(?<![\w-])--?[a-z][a-z-]*", capsys.readouterr().out)
    assert set(INTERFACE["options"][command]) - set(options) == set()


def test_public_names_exist():
    assert [name for name in INTERFACE["public_names"] if not hasattr(nuclens, name)] == []


@pytest.mark.parametrize("function_name", DOCUMENTED_CALLS)
def test_function_accepts_documented_keywords(function_name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    function = getattr(nuclens, function_name)
    arguments, keywords = DOCUMENTED_CALLS[function_name]
    parameters = inspect.signature(function).parameters
    defaults = {name: parameters[name].default if name in parameters else None for name in keywords.split()}
    with pytest.raises(nuclens.NuclensError):  # An unknown keyword raises TypeError instead.
        function(*arguments, **defaults)


@pytest.mark.usefixtures("workspace")
def test_segmentation_and_inspection_have_documented_attributes():
    events = []
    result = nuclens.segment(FIRST_IMAGE, diameter_px=20, on_progress=events.append)
    assert result.labels.dtype == np.uint32
    assert len(result.nuclei) == np.count_nonzero(np.unique(result.labels))
    assert result.diameter_px.value == 20
    assert result.diameter_px.source
    assert isinstance(events[-1], nuclens.Progress)
    assert (events[-1].image, events[-1].done) == ("simulated_P01", events[-1].total)
    inspection = nuclens.inspect([FIRST_IMAGE, "simulated/damaged/truncated.tif"])
    assert isinstance(inspection, nuclens.Inspection)
    assert len(inspection.failures) == 1
    for image in (result.image, *inspection.images):
        assert (image.id, tuple(image.shape)) == ("simulated_P01", (128, 128))
        assert list(image.channel_names) == ["DAPI", "Ki67", "GeneA", "GeneB"]
        assert (image.nuclear_channel.value, image.pixel_size_um.value) == (0, pytest.approx(0.4))
        assert image.nuclear_channel.source
        assert image.pixel_size_um.source


@pytest.mark.parametrize("scene", ["glands", "tumour", "lymphoid", "stroma", "culture"])
def test_array_functions_have_documented_attributes(scene):
    tissue = nuclens.simulate_tissue((128, 128), diameter_px=17, scene=scene, seed=0)
    assert tissue.image.shape == tissue.labels.shape
    labels = nuclens.prepare_labels(tissue.labels, "gapped")
    score = nuclens.score_labels(labels, labels, protocol="standard")
    assert isinstance(score, nuclens.Score)
    assert attrgetter("tp", "fp", "fn", "f1")(score.counts[0.5]) == (len(np.unique(labels)) - 1, 0, 0, 1)
    assert (score.auc, score.panoptic_quality) == pytest.approx((1, 1))
    assert (score.splits, score.merges, score.misses, score.inventions) == (0, 0, 0, 0)


@pytest.mark.usefixtures("workspace")
def test_estimate_has_documented_attributes_and_columns():
    estimate = nuclens.benchmark(images=FIRST_IMAGE, methods=["network", "fiji-like"])
    assert isinstance(estimate, nuclens.Estimate)
    assert estimate.advice
    assert not estimate.failures
    for table in (estimate.summary, estimate.images):
        assert_has_columns(table, "objects estimated_good estimated_share estimated_f1 estimated_f1_alone")


@pytest.mark.usefixtures("workspace")
def test_review_serves_stored_run():
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with nuclens.review("study", images="simulated/images") as server:
        assert isinstance(server, nuclens.ReviewServer)
        assert server.url.startswith("http://127.0.0.1:")
        with opener.open(server.url, timeout=REVIEW_TIMEOUT_S) as response:
            assert response.status == 200
        assert callable(server.stop)


@pytest.mark.parametrize(
    "method",
    [
        "accurate",
        "fiji-like:threshold=otsu,correction=1,blur=0.03,smallest=0.35,largest=4,tolerance=0.015,name=other",
        "cellprofiler-like:declump=intensity,spacing=0.45",
        "qupath-like:threshold=isodata,background=1.5",
        "multistage:smoothing=0.16",
        "fuse:network+qupath-like:blur=0.1",
    ],
    ids=lambda method: method.partition(":")[0],
)
@pytest.mark.usefixtures("workspace")
def test_method_accepts_documented_settings(method):
    assert len(nuclens.segment(FIRST_IMAGE, method=method).nuclei) > 0


def test_entry_point_adds_method(tmp_path, monkeypatch):
    (tmp_path / "compatibility_plugin.py").write_text(
        "calls = []\n"
        "def make(**settings):\n"
        "    def segment(image, pixel_size_um, diameter_px):\n"
        "        calls.append((settings, pixel_size_um, diameter_px))\n"
        "        return (image > float(settings['level'])).astype('int32')\n"
        "    return segment\n"
    )
    metadata_directory = tmp_path / "compatibility_plugin-1.0.dist-info"
    metadata_directory.mkdir()
    (metadata_directory / "METADATA").write_text(
        "Metadata-Version: 2.1\nName: compatibility-plugin\nVersion: 1.0\n"
    )
    (metadata_directory / "entry_points.txt").write_text(
        "[nuclens.methods]\nmine = compatibility_plugin:make\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    image = np.random.default_rng(0).poisson(100, (96, 96)).astype(np.uint16)
    image[40:56, 40:56] += 1000
    result = nuclens.segment(image, method="mine:level=500", pixel_size_um=0.5, diameter_px=18)
    np.testing.assert_array_equal(result.labels > 0, image > 500)
    assert sys.modules.pop("compatibility_plugin").calls == [({"level": "500"}, 0.5, 18)]


@pytest.mark.usefixtures("workspace")
def test_errors_have_documented_types_and_exit_statuses(run_command, caplog):
    assert issubclass(nuclens.UsageError, nuclens.NuclensError)
    assert issubclass(nuclens.InputError, nuclens.NuclensError)
    with pytest.raises(nuclens.InputError):
        nuclens.segment("simulated/damaged/truncated.tif")
    with pytest.raises(nuclens.UsageError):
        nuclens.segment(FIRST_IMAGE, method="unknown")
    run_command(f"nuclens segment {FIRST_IMAGE} -o new --method unknown", expected_status=2)
    with caplog.at_level(logging.WARNING, logger="nuclens"):
        run_command(f"nuclens segment {FIRST_IMAGE} simulated/damaged -o new", expected_status=1)
    assert any(record.name.partition(".")[0] == "nuclens" for record in caplog.records)
    assert list(nuclens.open_run("new").failures) == ["truncated"]


@pytest.mark.usefixtures("reduced_workspace")
def test_new_run_has_columns_of_released_run(run_command, released_directory):
    run_command(
        "nuclens segment simulated/images -o new --expand 1.5 --positive Ki67=250 "
        "--samples simulated/samples.csv --regions simulated/regions --exclude Fold"
    )
    shutil.copy("study/grades.sqlite", "new")
    signals = nuclens.fish("new", {"A": "GeneA", "B": 3})
    comparison = nuclens.compare(signals.run, "normal", min_nuclei=6)
    assert isinstance(signals, nuclens.Signals)
    assert isinstance(comparison, nuclens.Comparison)
    paths = sorted((released_directory / "study").glob("*.csv"))
    assert len(paths) == 7
    for path in paths:
        assert set(pd.read_csv(path).columns) - set(pd.read_csv(f"new/{path.name}").columns) == set(), (
            path.name
        )
