"""Simulate FISH signals with a known radial distribution, and patient cohorts."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import ndimage

from nuclens.core.array_types import Array, LabelArray, Shape
from nuclens.core.filters import blur_gaussian
from nuclens.core.parallel import count_cores, map_in_threads
from nuclens.simulation.random_fields import sample_smooth_noise
from nuclens.simulation.tissue import CAMERA_OFFSET, Tissue, simulate_marker, simulate_tissue

_BACKGROUND_PHOTONS = 60
_AUTOFLUORESCENCE_PHOTONS = 40
_AXIAL_SIGMA_PLANES = 0.9
_HYBRIDIZATION_EFFICIENCY = 0.9
_SPOTS_PER_NUCLEUS = 2
_MAX_WORKERS = 4


@dataclass(frozen=True)
class SimulatedProbe:
    """One FISH channel and its ground truth."""

    stack: Array
    """The uint16 image, of shape (planes, rows, columns)."""
    spots: pd.DataFrame
    """One row per spot, with its true `label`, `x_px`, `y_px`, `z` and `cedt`."""


@dataclass(frozen=True)
class SimulatedPatient:
    """The channels of one patient's image: the nuclear stain, a marker, and a probe for each gene."""

    name: str
    group: str
    tissue: Tissue
    marker: Array
    probes: dict[str, SimulatedProbe]


def simulate_probe(
    labels: LabelArray,
    *,
    mean_cedt: float = 0.5,
    copies: int = 2,
    snr: float = 10,
    sigma_px: float = 1.5,
    planes: int = 1,
    seed: int = 0,
) -> SimulatedProbe:
    """Simulate FISH spots over an uneven background and nuclear autofluorescence, with photon noise.

    Parameters
    ----------
    labels : numpy.ndarray, shape (rows, columns)
        Label image of the nuclei.
    mean_cedt : float, default 0.5
        Mean radial position, from 0 at the center to 1 at the periphery. 0.5 gives a uniform distribution.
    copies : int, default 2
        Gene copies per nucleus. Each copy produces a spot with probability 0.9, and spots may overlap.
    snr : float, default 10
        Median spot amplitude divided by the standard deviation of the local background. Amplitudes vary by
        approximately 20%.
    sigma_px : float, default 1.5
        Lateral Gaussian sigma of a spot.
    planes : int, default 1
        Number of z planes.
    seed : int, default 0
        Random seed.

    Returns
    -------
    SimulatedProbe
        The image stack and the table of true spots.
    """
    rng = np.random.default_rng(seed)
    background = simulate_probe_background(rng, labels)
    photons = np.repeat(background[None], planes, axis=0)
    spot_records = []
    for label, box in enumerate(ndimage.find_objects(labels), 1):
        if box is None:
            continue
        pixels_by_cedt = list_pixels_by_cedt(rng, labels, label, box)
        spot_count = int(rng.binomial(copies, _HYBRIDIZATION_EFFICIENCY))
        for cedt in sample_cedt(rng, mean_cedt, spot_count):
            pixel = pixels_by_cedt[min(int(cedt * len(pixels_by_cedt)), len(pixels_by_cedt) - 1)]
            z = (planes - 1) * rng.uniform(0.15, 0.85)
            y, x = pixel + rng.uniform(-0.5, 0.5, 2)
            amplitude = snr * np.sqrt(background[*pixel]) * np.exp(rng.normal(0, 0.2))
            add_spot(photons, (z, y, x), amplitude, sigma_px)
            spot_records.append((label, x, y, z, cedt))
    stack = (rng.poisson(photons) + CAMERA_OFFSET).clip(max=65535).astype(np.uint16)
    return SimulatedProbe(stack, pd.DataFrame(spot_records, columns=["label", "x_px", "y_px", "z", "cedt"]))


def simulate_study(
    shifts: Mapping[str, float],
    *,
    patients_per_group: int = 6,
    patient_std: float = 0.02,
    shape: Shape = (600, 600),
    diameter_px: float = 36,
    planes: int = 3,
    seed: int = 0,
) -> Iterator[SimulatedPatient]:
    """Yield one simulated image per patient, first for the group "normal" and then for "tumour".

    `shifts` maps each gene to its mean cedt in tumors minus its mean cedt in normal tissue. `patient_std` is
    the standard deviation of the mean cedt between patients. See `simulate_tissue` and `simulate_probe` for
    the other parameters.
    """

    def simulate_patient(patient_index: int) -> SimulatedPatient:
        rng = np.random.default_rng([seed, patient_index])
        is_tumor = patient_index >= patients_per_group
        seeds = rng.integers(1 << 31, size=2 + len(shifts)).tolist()
        tissue = simulate_tissue(shape, diameter_px=diameter_px, scene="tumour", seed=seeds.pop())
        probes = {}
        for gene, shift in shifts.items():
            mean_cedt = 0.5 + shift * is_tumor + rng.normal(0, patient_std)
            probes[gene] = simulate_probe(
                tissue.labels, mean_cedt=mean_cedt, sigma_px=1.2, planes=planes, seed=seeds.pop()
            )
        marker = simulate_marker(tissue.labels, 0.5 if is_tumor else 0.1, seeds.pop())
        return SimulatedPatient(
            f"P{patient_index + 1:02}", "tumour" if is_tumor else "normal", tissue, marker, probes
        )

    return map_in_threads(simulate_patient, range(2 * patients_per_group), min(count_cores(), _MAX_WORKERS))


def simulate_positions(
    *,
    shift: float = 0,
    patient_counts: tuple[int, int] = (8, 8),
    patient_std: float = 0.03,
    tumor_std_factor: float = 1,
    nuclei_per_patient: int = 100,
    seed: int = 0,
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Simulate the radial positions of one gene in a cohort, without images.

    Parameters
    ----------
    shift : float, default 0
        Mean cedt in tumors minus the mean cedt in normal tissue.
    patient_counts : tuple of int, default (8, 8)
        Number of normal and of tumor patients.
    patient_std : float, default 0.03
        Standard deviation of the mean cedt between normal patients.
    tumor_std_factor : float, default 1
        Multiplier of ``patient_std`` for tumor patients.
    nuclei_per_patient : int, default 100
        Nuclei per patient. Each nucleus has two spots, which share a per-nucleus random effect.
    seed : int, default 0
        Random seed.

    Returns
    -------
    spots, samples : pandas.DataFrame
        The input tables of `compare_positions`.
    """
    rng = np.random.default_rng(seed)
    is_tumor = np.repeat([False, True], patient_counts)
    patient_names = [f"P{index}" for index in range(len(is_tumor))]
    patient_means = (
        0.5 + shift * is_tumor + rng.normal(0, patient_std * np.where(is_tumor, tumor_std_factor, 1))
    )
    nucleus_means = rng.normal(patient_means.repeat(nuclei_per_patient), 0.1)
    spot_columns = {
        "sample": np.repeat(patient_names, _SPOTS_PER_NUCLEUS * nuclei_per_patient),
        "nucleus": np.arange(len(nucleus_means)).repeat(_SPOTS_PER_NUCLEUS),
        "probe": "gene",
        "position": sample_cedt(rng, nucleus_means.repeat(_SPOTS_PER_NUCLEUS)),
        "weight": 1.0,
    }
    sample_columns = {"patient": patient_names, "group": np.where(is_tumor, "tumour", "normal"), "batch": ""}
    return pd.DataFrame(spot_columns), pd.DataFrame(sample_columns, patient_names)


def list_pixels_by_cedt(
    rng: np.random.Generator, labels: LabelArray, label: int, box: tuple[slice, ...]
) -> Array:
    """Return the (row, column) of each pixel of the nucleus `label` in `box`, from its center outward."""
    mask = np.pad(labels[box] == label, 1)
    edge_distances_px = ndimage.distance_transform_edt(mask)[mask]
    tie_breakers = 0.01 * rng.random(len(edge_distances_px))
    mask_origin = [axis_slice.start - 1 for axis_slice in box]
    return np.asarray(np.argwhere(mask)[np.argsort(tie_breakers - edge_distances_px)] + mask_origin)


def sample_cedt(rng: np.random.Generator, mean_cedt: float | Array, sample_count: int | None = None) -> Array:
    """Sample cedt values from a beta distribution, which is uniform for a `mean_cedt` of 0.5."""
    mean_cedt = np.clip(mean_cedt, 0.02, 0.98)
    return np.asarray(rng.beta(2 * mean_cedt, 2 * (1 - mean_cedt), sample_count))


def simulate_probe_background(rng: np.random.Generator, labels: LabelArray) -> Array:
    """Return the expected photon counts without spots."""
    shape = (labels.shape[0], labels.shape[1])
    max_label = int(labels.max())
    diameter_px = np.sqrt(4 / np.pi * np.count_nonzero(labels) / max(max_label, 1)) + 1
    nucleus_levels = rng.uniform(0.4, 1.6, max_label + 1)[labels] * (labels > 0)
    autofluorescence = blur_gaussian(nucleus_levels.astype(np.float32), 1.5)
    autofluorescence *= np.exp(0.08 * sample_smooth_noise(rng, shape, diameter_px / 10))
    illumination = np.exp(0.3 * sample_smooth_noise(rng, shape, 2 * diameter_px))
    return np.asarray(_BACKGROUND_PHOTONS * illumination + _AUTOFLUORESCENCE_PHOTONS * autofluorescence)


def add_spot(photons: Array, center_zyx: tuple[float, ...], amplitude: float, sigma_px: float) -> None:
    """Add a Gaussian spot to `photons`, of shape (planes, rows, columns), in place."""
    sigmas = (_AXIAL_SIGMA_PLANES, sigma_px, sigma_px)
    window = [
        slice(max(int(center - 4 * sigma), 0), min(int(center + 4 * sigma) + 2, length))
        for center, sigma, length in zip(center_zyx, sigmas, photons.shape, strict=True)
    ]
    squared_distances = sum(
        ((coordinates - center) / sigma) ** 2
        for coordinates, center, sigma in zip(np.ogrid[*window], center_zyx, sigmas, strict=True)
    )
    photons[*window] += amplitude * np.exp(-squared_distances / 2)
