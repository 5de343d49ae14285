"""Tests of copy numbers under cross-talk, bleed-through, clusters and non-specific signals."""

import numpy as np
import pytest
from fish_helpers import analyze_image, make_tissue, simulate_channels
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from scipy.spatial.distance import cdist

from nuclens.gene_position.copy_ratios import estimate_copy_ratio
from nuclens.gene_position.gaussians import add_gaussian
from nuclens.gene_position.order_statistics import select_quantile
from nuclens.simulation import Tissue


def measure_copy_error(tissue, image, pixel_size_um=None):
    """Return the relative error of the first probe's copy number, and the results of `analyze_image`."""
    spots, nuclei, calibration = analyze_image(tissue.labels, image.channels, pixel_size_um)
    return nuclei["copies_A"].sum() / (image.spots["probe"] == "A").sum() - 1, spots, nuclei, calibration


@pytest.mark.parametrize("copies", [1, 8])
@pytest.mark.parametrize("sigma_px", [1, 2, 4])
def test_separate_copies_are_counted_within_10_percent_despite_crosstalk(copies, sigma_px):
    tissue = make_tissue(max(40, 22 * sigma_px), 6)
    image = simulate_channels(
        tissue, "AB", copies=copies, sigma_px=sigma_px, min_separation_px=4 * sigma_px, crosstalk=0.35
    )
    error, _, _, calibration = measure_copy_error(tissue, image)
    assert abs(error) < 0.1
    assert calibration.loc["A", "crosstalk_from_B"] == pytest.approx(0.35, abs=0.07)
    assert calibration.loc["A", "sigma_px"] == pytest.approx(sigma_px, rel=0.12)


def test_spots_of_several_sizes_are_single_copies():
    tissue = make_tissue(80, 6)
    image = simulate_channels(tissue, copies=4, sigma_px=1, max_sigma_px=4, min_separation_px=14)
    assert abs(measure_copy_error(tissue, image)[0]) < 0.1


@pytest.mark.parametrize("amplified_fraction", [0.3, 0.8])
@pytest.mark.parametrize(("pixel_size_um", "sigma_px"), [(0.25, 1.2), (0.1, 1.5)])
def test_clusters_are_counted_within_20_percent_and_marked(pixel_size_um, sigma_px, amplified_fraction):
    tissue = make_tissue(8.5 / pixel_size_um, 8)
    radius_px = 0.7 / pixel_size_um
    image = simulate_channels(
        tissue,
        mean_cedt=0.35,
        sigma_px=sigma_px,
        cluster_copies=20,
        cluster_radius_px=radius_px,
        amplified_fraction=amplified_fraction,
        min_separation_px=2 * radius_px,
    )
    error, _, nuclei, _ = measure_copy_error(tissue, image, pixel_size_um)
    is_amplified = nuclei["label"].map(image.spots["label"].value_counts()) == 20
    assert abs(error) < 0.2
    assert nuclei["estimated_A"][is_amplified].mean() > 0.9
    assert nuclei["estimated_A"][~is_amplified].mean() < 0.2


def simulate_clusters(tissue, probe_names, copies, radius_px, amplified_fraction=1):
    return simulate_channels(
        tissue,
        probe_names,
        mean_cedt=0.35,
        cluster_copies=copies,
        cluster_radius_px=radius_px,
        amplified_fraction=amplified_fraction,
        min_separation_px=2 * radius_px,
    )


def test_clusters_of_three_copies_are_counted_within_15_percent():
    tissue = make_tissue()
    assert abs(measure_copy_error(tissue, simulate_clusters(tissue, "A", 6, 2.8, 0.8), 0.25)[0]) < 0.15


@pytest.mark.parametrize("probe_names", ["A", "AB"])
@pytest.mark.parametrize(("copies", "radius_px"), [(10, 2), (20, 2), (20, 2.8), (40, 4)])
def test_clusters_without_single_spots_have_only_a_lower_bound(probe_names, copies, radius_px):
    tissue = make_tissue(34, 6)
    image = simulate_clusters(tissue, probe_names, copies, radius_px)
    spots, nuclei, calibration = analyze_image(tissue.labels, image.channels)
    assert calibration["has_unknown_unit"].to_dict() == {name: name == "A" for name in probe_names}
    assert (spots["lower_bound"] == (spots["probe"] == "A")).all()
    assert nuclei.filter(regex="^(copies_A|ratio_)").isna().all(axis=None)
    assert 1.5 < nuclei["lower_bound_A"].mean() < copies


def test_partly_resolved_clusters_give_the_intensity_of_one_copy():
    tissue = make_tissue(80, 6)
    assert abs(measure_copy_error(tissue, simulate_clusters(tissue, "AB", 16, 7), 0.1)[0]) < 0.2


def test_round_spots_that_are_wider_and_brighter_than_another_probe_are_single_copies():
    tissue = make_tissue(60, 6)
    channels = simulate_channels(tissue, sigma_px=3, snr=30, min_separation_px=12).channels
    channels["B"] = simulate_channels(tissue, seed=1).channels["A"]
    assert analyze_image(tissue.labels, channels)[1]["copies_A"].mean() == pytest.approx(2, abs=0.2)


def test_faint_wide_blobs_add_no_copies():
    tissue = make_tissue(80, 6)
    image = simulate_channels(tissue, snr=40, mean_cedt=0.8, min_separation_px=8)
    plane = image.channels["A"].astype(np.float32)
    for y, x in ndimage.center_of_mass(tissue.labels > 0, tissue.labels, np.unique(tissue.labels)[1::3]):
        for dy, dx in [(0, -6), (0, 6), (10, 0)]:
            add_gaussian(plane, 180.0, y + dy, x + dx, 3.5)
    _, nuclei, _ = analyze_image(tissue.labels, image.channels | {"A": plane})
    assert nuclei["copies_A"].sum() == pytest.approx(len(image.spots), rel=0.08)


def test_specks_that_overlap_the_signals_in_amplitude_are_rejected_by_their_exterior_density():
    tissue = make_tissue()
    errors = [
        measure_copy_error(tissue, simulate_channels(tissue, seed=seed, specks=8, speck_intensity=0.38))[0]
        for seed in range(3)
    ]
    assert np.mean(errors) < 0.6  # The specks outnumber the signals four to one.


@pytest.mark.parametrize(
    "conditions",
    [
        {"hot_pixel_fraction": 0.002},
        {"specks": 2, "speck_intensity": 0.3},
        {"granules": 3},
        {"snr": 40, "probe_overexposure": 1},
        {"snr": 40, "probe_overexposure": 3},
    ],
    ids=str,
)
def test_artifacts_add_no_copies_and_no_clusters(conditions):
    tissue = make_tissue()
    error, spots, _, calibration = measure_copy_error(
        tissue, simulate_channels(tissue, min_separation_px=6, **conditions)
    )
    assert abs(error) < 0.08
    assert spots["estimated"].mean() < 0.02
    assert not calibration.loc["A", "has_unknown_unit"]


def test_one_saturated_spot_among_dim_ones_is_one_copy():
    tissue = make_tissue()
    channels = simulate_channels(tissue).channels
    y, x = np.unravel_index(ndimage.distance_transform_edt(tissue.labels == 30).argmax(), tissue.labels.shape)
    plane = channels["A"].astype(np.float32)
    add_gaussian(plane, 3000.0, float(y), float(x), 1.2)
    spots, _, _ = analyze_image(tissue.labels, channels | {"A": plane.clip(max=800)})
    assert spots["copies"][np.hypot(spots["y_px"] - y, spots["x_px"] - x) < 2].tolist() == [1]


def test_channel_with_only_nuclear_bleed_through_has_no_signals():
    tissue = make_tissue()
    _, nuclei, calibration = analyze_image(
        tissue.labels, simulate_channels(tissue, copies=0, bleed_through=0.3).channels
    )
    assert calibration.loc["A", "bleed_through"] == pytest.approx(0.3, abs=0.02)
    assert nuclei["copies_A"].mean() < 0.03


@pytest.mark.parametrize("gain", [1, 0.4])
@pytest.mark.parametrize("separation_px", [0, 1.5])
@pytest.mark.parametrize("fused_fraction", [1, 0.5])
def test_adjacent_probes_are_not_removed_as_crosstalk(gain, separation_px, fused_fraction):
    tissue = make_tissue()
    image = simulate_channels(tissue, "AB", snr=25, min_separation_px=8)
    rng = np.random.default_rng(0)
    partner = np.zeros(tissue.labels.shape, np.float32)
    first_spots, second_spots = (image.spots.query("probe == @name") for name in "AB")
    for first, second in zip(first_spots.itertuples(), second_spots.itertuples(), strict=False):
        spot = first if rng.random() < fused_fraction else second
        angle = rng.uniform(0, 2 * np.pi)
        y, x = spot.y_px + separation_px * np.sin(angle), spot.x_px + separation_px * np.cos(angle)
        add_gaussian(partner, 250 * gain * rng.lognormal(0, 0.2), y, x, 1.2)
    _, nuclei, calibration = analyze_image(tissue.labels, image.channels | {"B": rng.poisson(partner + 80)})
    assert not calibration.filter(like="crosstalk").to_numpy().any()
    assert nuclei[["copies_A", "copies_B"]].mean().tolist() == pytest.approx([2, 2], abs=0.2)


def test_particle_in_three_channels_is_rejected():
    tissue = make_tissue(40, 7)
    _, nuclei, _ = analyze_image(tissue.labels, simulate_channels(tissue, "ABC", particles=1).channels)
    assert nuclei.filter(like="copies_").mean().tolist() == pytest.approx([2, 2, 2], abs=0.15)


def test_particle_in_two_channels_is_counted_and_marked():
    tissue = make_tissue(40, 7)
    spots, nuclei, _ = analyze_image(tissue.labels, simulate_channels(tissue, "AB", particles=1).channels)
    assert nuclei["copies_A"].mean() == pytest.approx(3, abs=0.25)
    assert spots["coincident"].mean() == pytest.approx(1 / 3, abs=0.06)


def test_ratio_intervals_cover_the_true_values():
    rng = np.random.default_rng(0)
    rows = [estimate_copy_ratio(rng.poisson(5, 40), rng.poisson(2, 40), np.ones(40)) for _ in range(1000)]
    for name, expected in [("numerator_copies", 5), ("denominator_copies", 2), ("ratio", 2.5)]:
        coverage = np.mean([row[f"{name}_low"] < expected < row[f"{name}_high"] for row in rows])
        assert coverage == pytest.approx(0.95, abs=0.02)


@pytest.mark.parametrize("nucleus_count", [0, 1, 5])
def test_ratio_without_denominator_is_undefined(nucleus_count):
    row = estimate_copy_ratio(np.ones(nucleus_count), np.zeros(nucleus_count), np.ones(nucleus_count))
    assert (row["n_nuclei"], np.isnan(row["ratio"])) == (nucleus_count, True)


@given(st.lists(st.integers(-5, 5), min_size=1), st.floats(0, 1))
def test_select_quantile_matches_sorting(values, fraction):
    expected = sorted(values)[min(int(fraction * len(values)), len(values) - 1)]
    assert select_quantile(np.array(values, float), fraction) == expected


def test_bleed_through_of_wide_saturated_patches_gives_no_clusters_and_only_lower_bounds():
    tissue = make_tissue(40, 7)
    stain = tissue.image / np.median(tissue.image[tissue.labels > 0])
    for y, x in ndimage.center_of_mass(tissue.labels > 0, tissue.labels, np.unique(tissue.labels)[1::3]):
        add_gaussian(stain, 5.0, y, x, 5.0)
    image = simulate_channels(Tissue(stain, tissue.labels), bleed_through=0.1, nuclear_overexposure=0.6)
    _, nuclei, _ = analyze_image(tissue.labels, image.channels)
    assert nuclei["copies_A"].isna().all()
    assert 1 < nuclei["lower_bound_A"].mean() <= 2


def test_bleed_through_of_saturated_chromocenters_gives_no_signals():
    tissue = make_tissue()
    stain = tissue.image / np.median(tissue.image[tissue.labels > 0])
    for y, x in simulate_channels(tissue, seed=1, mean_cedt=0.3).spots[["y_px", "x_px"]].to_numpy():
        add_gaussian(stain, 8.0, y, x, 1.5)
    image = simulate_channels(
        Tissue(stain, tissue.labels), snr=15, bleed_through=0.05, nuclear_overexposure=0.3
    )
    spots, _, _ = analyze_image(tissue.labels, image.channels)
    distances_px = cdist(spots[["y_px", "x_px"]], image.spots[["y_px", "x_px"]]).min(1)
    assert (distances_px > 3).mean() < 0.03
    assert len(spots) > 0.7 * len(image.spots)  # True spots on the saturated stain are ignored too.
