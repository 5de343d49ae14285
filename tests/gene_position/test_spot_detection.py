"""Tests of spot detection in one channel."""

import numpy as np
import pandas as pd
import pytest
import tifffile
from helpers import draw_discs
from scipy import ndimage
from scipy.spatial.distance import cdist

import nuclens
from nuclens.core.column_table import to_column_table
from nuclens.gene_position.probe_analysis import analyze_channels
from nuclens.gene_position.probe_windows import ProbeChannel
from nuclens.gene_position.settings import SpotDetectionSettings
from nuclens.gene_position.spot_columns import select_signals
from nuclens.gene_position.spot_patterns import measure_spot_patterns
from nuclens.simulation.fish import simulate_probe

LABELS = draw_discs((90, 250), [(45, 45), (45, 125), (45, 205)], 60)[1]
SPARSE_POINTS = [(35.3, 115.6), (58.0, 136.2)]
DENSE_POINTS = [(29.5 + 10 * (index // 5), 186.2 + 9.4 * (index % 5)) for index in range(20)]


def render_spots(points, sigma_px=1.5, shape=LABELS.shape):
    rows, columns = np.indices(shape)
    return sum(
        (np.exp(-((rows - y) ** 2 + (columns - x) ** 2) / (2 * sigma_px**2)) for y, x in points),
        np.zeros(shape),
    )


def add_shot_noise(intensity):
    return np.random.default_rng(0).poisson(intensity).astype(np.uint16)


def run_detection(image, labels=LABELS, **options):
    channel = ProbeChannel("a", list(image) if image.ndim == 3 else [image], SpotDetectionSettings(**options))
    return pd.DataFrame(select_signals(analyze_channels(labels, None, [channel]).spots))


def count_spots_per_nucleus(image):
    return np.bincount(run_detection(image)["label"], minlength=4)[1:].tolist()


def compute_max_error_px(spots, true_points):
    return cdist(spots[["y_px", "x_px"]], true_points).min(0).max()


@pytest.mark.parametrize("sigma_px", [1, 1.5, 2.2])
@pytest.mark.parametrize("gain", [1, 10, 0.001])
def test_detects_sparse_and_dense_spots_at_any_gain(gain, sigma_px):
    points = SPARSE_POINTS + DENSE_POINTS
    image = add_shot_noise(100 + 50 * (LABELS > 0) + 200 * render_spots(points, sigma_px)) * gain
    assert count_spots_per_nucleus(image) == [0, 2, 20]
    assert compute_max_error_px(run_detection(image), points) < 0.6


@pytest.mark.parametrize("plane_count", [1, 7])
@pytest.mark.parametrize(
    "scenario",
    [
        "noise",
        "zeros",
        "constant",
        "autofluorescence",
        "bright boundary",
        "eroded mask",
        "exact mask",
        "sparse counts",
        "hot pixels",
        "nan",
    ],
)
def test_detects_no_spots_in_background_and_artifacts(scenario, plane_count):
    mask = LABELS > 0
    eroded_mask = ndimage.binary_erosion(mask, iterations=2)
    boundary = ndimage.gaussian_filter(1.0 * (mask ^ eroded_mask), 1)
    shape = (plane_count, *LABELS.shape)
    images = {
        "noise": add_shot_noise(np.full(shape, 100)),
        "zeros": np.zeros(shape, np.uint8),
        "constant": np.full(shape, 0.3),
        "autofluorescence": add_shot_noise(
            np.linspace(50, 900, 250) + 900 * ndimage.gaussian_filter(1.0 * mask, 2) + np.zeros(shape)
        ),
        "bright boundary": add_shot_noise(100 + 300 * boundary + np.zeros(shape)),
        "eroded mask": add_shot_noise(np.full(shape, 900)) * eroded_mask,
        "exact mask": add_shot_noise(np.full(shape, 5000)) * mask,
        "sparse counts": add_shot_noise(np.full(shape, 0.02)),
        "hot pixels": add_shot_noise(100 + 3000 * (np.random.default_rng(1).random(shape) < 0.001)),
        "nan": np.where(mask, add_shot_noise(np.full(shape, 100)), np.nan),
    }
    assert count_spots_per_nucleus(images[scenario]) == [0, 0, 0]


def test_detects_saturated_spots_on_zero_background():
    image = (3000 * render_spots(SPARSE_POINTS, 2) - 60).clip(0, 255).astype(np.uint8)
    assert count_spots_per_nucleus(image) == [0, 2, 0]
    assert compute_max_error_px(run_detection(image), SPARSE_POINTS) < 0.7


def test_detects_spots_when_pixels_outside_nuclei_are_zero():
    image = add_shot_noise(500 + 300 * render_spots([*SPARSE_POINTS, (45, 17.5)])) * (LABELS > 0)
    assert count_spots_per_nucleus(image) == [1, 2, 0]


def test_detects_wide_spot_among_narrow_spots():
    intensity = (
        100 + 300 * render_spots(SPARSE_POINTS + DENSE_POINTS, 1) + 500 * render_spots([(40, 40)], 4.5)
    )
    assert count_spots_per_nucleus(add_shot_noise(intensity)) == [1, 2, 20]


def test_resolves_spots_along_z():
    intensity = sum(
        200 * np.exp(-((np.arange(12) - z) ** 2) / 2)[:, None, None] * render_spots([(40.4, 120.7)])
        for z in (2.3, 8)
    )
    spots = run_detection(add_shot_noise(100 + intensity)).sort_values("z")
    assert spots["z"].tolist() == pytest.approx([2.3, 8], abs=0.25)
    assert compute_max_error_px(spots, [(40.4, 120.7)]) < 0.2
    assert spots["intensity"].tolist() == pytest.approx([140, 145], rel=0.1)


def test_compensates_for_channel_offset():
    aligned_image = add_shot_noise(100 + 900 * render_spots(SPARSE_POINTS))
    shifted_image = add_shot_noise(100 + 900 * render_spots(np.add(SPARSE_POINTS, (-2.4, 31.3))))
    columns = ["label", "x_px", "y_px", "edt_px"]
    aligned_spots = run_detection(aligned_image).sort_values("x_px")[columns]
    corrected_spots = run_detection(shifted_image, offset_px=(31.3, -2.4, 0)).sort_values("x_px")[columns]
    assert np.allclose(aligned_spots, corrected_spots, atol=0.15)


def test_doublet_counts_as_two_spots_and_one_copy():
    image = add_shot_noise(100 + 500 * render_spots([(45, 40), (45, 45), (30, 50)], 1.3))
    spots = to_column_table(run_detection(image).assign(probe="a"))
    nucleus_row = pd.DataFrame(measure_spot_patterns(LABELS, spots, ["a"], 0.074)).iloc[0]
    assert (nucleus_row["spots_a"], nucleus_row["copies_a"]) == (3, 2)


@pytest.mark.parametrize("shift_px", [-0.3, 0, 0.3])
def test_spot_on_boundary_between_nuclei_is_reported_once(shift_px):
    _, labels = draw_discs((80, 130), [(40, 40), (40, 85)], 60)
    boundary_x = np.flatnonzero(labels[40] == 2)[0] - 0.5
    image = add_shot_noise(100 + 400 * render_spots([(40, boundary_x + shift_px)], shape=labels.shape))
    assert len(run_detection(image, labels)) == 1


def test_touching_neighbor_does_not_change_radial_position():
    image = add_shot_noise(100 + 900 * render_spots(SPARSE_POINTS))
    isolated_labels = np.where(LABELS == 2, 2, 0)
    touching_labels = np.where(
        isolated_labels == 0, np.roll(isolated_labels, 45, axis=1) * 3, isolated_labels
    )
    columns = ["edt_px", "nedt", "cedt"]
    expected = run_detection(image, isolated_labels)[columns]
    assert np.allclose(expected, run_detection(image, touching_labels)[columns], atol=0.01)


def test_precision_and_recall_exceed_95_percent_at_snr_5():
    labels = nuclens.simulate_tissue((600, 1100), diameter_px=90, scene="tumour", seed=7).labels
    probe = simulate_probe(labels, snr=5, seed=7)
    distances_px = cdist(run_detection(probe.stack, labels)[["x_px", "y_px"]], probe.spots[["x_px", "y_px"]])
    assert min((distances_px.min(axis) <= 3).mean() for axis in (0, 1)) > 0.95


def test_detects_one_spot_per_channel_in_real_nuclei(data):
    spot_counts = []
    for path in sorted((data / "files/fish/nma_round").glob("*.tiff"))[:20]:
        image = tifffile.imread(path)
        labels = (image[..., 2] > 30).astype(int)
        spot_counts += [len(run_detection(image[..., channel], labels)) for channel in (0, 1)]
    assert np.mean(np.equal(spot_counts, 1)) >= 0.9
