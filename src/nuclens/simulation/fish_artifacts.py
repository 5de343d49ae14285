"""Simulate a multichannel FISH image with the artifacts of staining and acquisition."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import ndimage

from nuclens.core.array_types import Array, LabelArray
from nuclens.core.filters import blur_gaussian
from nuclens.simulation.fish import add_spot, list_pixels_by_cedt, sample_cedt, simulate_probe_background
from nuclens.simulation.tissue import CAMERA_OFFSET, Tissue

_NUCLEAR_BACKGROUND_PHOTONS = 30
_REFERENCE_NOISE = 10
"""The standard deviation of a probe's typical background in a nucleus, in photons."""
_MAX_COUNTS = 65535
_MAX_PLACEMENT_ATTEMPTS = 50
_CLUSTERS_PER_NUCLEUS = 2
_SPECK_INTENSITY_SPREAD = 0.3
_HOT_PIXEL_AMPLITUDES = 20
_SPOT_COLUMNS = ["probe", "label", "x_px", "y_px", "cedt"]


@dataclass(frozen=True, kw_only=True)
class FishConditions:
    """The properties of a simulated FISH image. The defaults give a clean image.

    Attributes
    ----------
    copies, min_separation_px
        The number of separate gene copies per nucleus, and their minimum distance if they fit.
    cluster_copies, cluster_radius_px, amplified_fraction
        In `amplified_fraction` of the nuclei, the first probe instead has `cluster_copies` copies in two
        discs of `cluster_radius_px`.
    snr, intensity_spread
        The median spot amplitude over the background noise, and the standard deviation of its logarithm.
    sigma_px, max_sigma_px
        The Gaussian sigma of the spots. With `max_sigma_px`, it is log-uniform between the two.
    crosstalk
        The fraction of each probe's spots that appears in the other probes' channels.
    bleed_through
        The fraction of the nuclear stain that appears in each probe's channel.
    specks, speck_intensity
        The number of non-specific specks per mean nuclear area, inside and outside the nuclei, and their
        median amplitude relative to the spots.
    granules
        The number of autofluorescent granules per mean nuclear area. They lie between the nuclei, and are as
        bright as the spots.
    particles
        The number of autofluorescent particles per nucleus, which appear in every probe's channel.
    hot_pixel_fraction
        The fraction of each probe's pixels that are hot.
    probe_overexposure, nuclear_overexposure
        The median spot amplitude, or nuclear intensity, over the detector's range. 0 disables clipping.
    nuclear_photons, nuclear_defocus_px
        The median intensity of the nuclei, and the Gaussian sigma of their additional blur.
    """

    copies: int = 2
    min_separation_px: float = 0
    cluster_copies: int = 0
    cluster_radius_px: float = 4
    amplified_fraction: float = 0.8
    snr: float = 10
    intensity_spread: float = 0.2
    sigma_px: float = 1.2
    max_sigma_px: float | None = None
    crosstalk: float = 0
    bleed_through: float = 0
    specks: float = 0
    speck_intensity: float = 0.35
    granules: float = 0
    particles: int = 0
    hot_pixel_fraction: float = 0
    probe_overexposure: float = 0
    nuclear_overexposure: float = 0
    nuclear_photons: float = 1000
    nuclear_defocus_px: float = 0


@dataclass(frozen=True)
class SimulatedFishImage:
    """A simulated image and its ground truth.

    Attributes
    ----------
    channels
        The uint16 plane of "DAPI" and of each probe, by name.
    spots
        One row per gene copy, with its `probe`, `label`, `x_px`, `y_px` and `cedt`.
    """

    channels: dict[str, Array]
    spots: pd.DataFrame


def simulate_fish_image(
    tissue: Tissue, mean_cedts: Mapping[str, float], conditions: FishConditions, seed: int = 0
) -> SimulatedFishImage:
    """Simulate FISH probes in the nuclei of `tissue`, which may be a real image with its true outlines.

    Parameters
    ----------
    tissue
        The nuclear stain, at any gain and without a camera offset, and its labels.
    mean_cedts
        The mean radial position of each probe, by name. 0.5 gives a uniform distribution.
    conditions
        The signals and the artifacts.
    seed
        Random seed.
    """
    rng = np.random.default_rng(seed)
    labels = tissue.labels
    stain = np.maximum(tissue.image, 0).astype(np.float32)
    stain *= conditions.nuclear_photons / np.median(stain[labels > 0])
    stain = blur_gaussian(stain, conditions.nuclear_defocus_px)
    amplitude = conditions.snr * _REFERENCE_NOISE
    pixels_by_label = {
        label: list_pixels_by_cedt(rng, labels, label, box)
        for label, box in enumerate(ndimage.find_objects(labels), 1)
        if box is not None
    }
    spot_rows = []
    signals = {}
    for probe_index, (probe, mean_cedt) in enumerate(mean_cedts.items()):
        points = []
        for label, pixels in pixels_by_label.items():
            is_amplified = probe_index == 0 and rng.random() < conditions.amplified_fraction
            for y, x, cedt in _place_copies(rng, pixels, mean_cedt, conditions, is_amplified):
                spot_rows.append((probe, label, x, y, cedt))
                points.append((y, x))
        signals[probe] = _render_spots(rng, labels, points, amplitude, conditions)
    particle_points = [
        point for pixels in pixels_by_label.values() for point in rng.choice(pixels, conditions.particles)
    ]
    shared_photons = conditions.bleed_through * stain
    shared_photons += _render_spots(rng, labels, particle_points, amplitude, conditions)
    nuclear_range = conditions.nuclear_overexposure and (
        conditions.nuclear_photons / conditions.nuclear_overexposure
    )
    channels = {"DAPI": _expose(rng, stain + _NUCLEAR_BACKGROUND_PHOTONS, nuclear_range)}
    for probe, signal in signals.items():
        photons = simulate_probe_background(rng, labels) + shared_photons
        probe_range = conditions.probe_overexposure and (
            float(np.median(photons[labels > 0])) + amplitude / conditions.probe_overexposure
        )
        photons += signal + conditions.crosstalk * (sum(signals.values()) - signal)
        photons += _render_debris(rng, labels, len(pixels_by_label), amplitude, conditions)
        channels[probe] = _expose(rng, photons, probe_range)
    return SimulatedFishImage(channels, pd.DataFrame(spot_rows, columns=_SPOT_COLUMNS))


def _place_copies(
    rng: np.random.Generator, pixels: Array, mean_cedt: float, conditions: FishConditions, is_amplified: bool
) -> Array:
    """Return the (y, x, cedt) of each copy in a nucleus, whose `pixels` are sorted by cedt."""
    has_clusters = is_amplified and conditions.cluster_copies > 0
    loci = np.empty((0, 3))
    for _ in range(_CLUSTERS_PER_NUCLEUS if has_clusters else conditions.copies):
        for cedt in sample_cedt(rng, mean_cedt, _MAX_PLACEMENT_ATTEMPTS):
            point = pixels[min(int(cedt * len(pixels)), len(pixels) - 1)] + rng.uniform(-0.5, 0.5, 2)
            if (np.linalg.norm(loci[:, :2] - point, axis=1) >= conditions.min_separation_px).all():
                loci = np.vstack([loci, [*point, cedt]])
                break
    if not has_clusters:
        return loci
    copies = []
    for index in range(conditions.cluster_copies):
        distances_px = np.linalg.norm(pixels - loci[index % len(loci), :2], axis=1)
        pixel_index = rng.choice(np.flatnonzero(distances_px <= conditions.cluster_radius_px))
        copies.append([*(pixels[pixel_index] + rng.uniform(-0.5, 0.5, 2)), pixel_index / len(pixels)])
    return np.array(copies)


def _render_spots(
    rng: np.random.Generator,
    labels: LabelArray,
    points: Array | list[tuple[float, float]],
    amplitude: float,
    conditions: FishConditions,
) -> Array:
    """Return an image of the shape of `labels` with a spot at each (y, x) of `points`."""
    photons = np.zeros((1, *labels.shape))
    log_sigma_range = np.log([conditions.sigma_px, conditions.max_sigma_px or conditions.sigma_px])
    for y, x in points:
        spot_amplitude = amplitude * np.exp(rng.normal(0, conditions.intensity_spread))
        add_spot(photons, (0, y, x), spot_amplitude, np.exp(rng.uniform(*log_sigma_range)))
    return np.asarray(photons[0])


def _render_debris(
    rng: np.random.Generator,
    labels: LabelArray,
    nucleus_count: int,
    amplitude: float,
    conditions: FishConditions,
) -> Array:
    """Return the specks, granules and hot pixels of one probe's channel."""
    nuclear_areas_per_image = labels.size * nucleus_count / np.count_nonzero(labels)

    def sample_points(density: float) -> Array:
        point_count = rng.poisson(density * nuclear_areas_per_image)
        return rng.uniform(0, np.subtract(labels.shape, 1), (point_count, 2))

    debris = FishConditions(sigma_px=conditions.sigma_px, intensity_spread=_SPECK_INTENSITY_SPREAD)
    speck_amplitude = conditions.speck_intensity * amplitude
    photons = _render_spots(rng, labels, sample_points(conditions.specks), speck_amplitude, debris)
    granule_points = sample_points(conditions.granules)
    granule_points = granule_points[labels[*np.rint(granule_points).astype(int).T] == 0]
    photons += _render_spots(rng, labels, granule_points, amplitude, debris)
    is_hot = rng.random(labels.shape) < conditions.hot_pixel_fraction
    return np.asarray(photons + is_hot * _HOT_PIXEL_AMPLITUDES * amplitude)


def _expose(rng: np.random.Generator, photons: Array, detector_range: float) -> Array:
    """Return camera counts with photon noise, clipped at `detector_range` photons unless that is 0."""
    counts = np.minimum(rng.poisson(photons), detector_range or np.inf) + CAMERA_OFFSET
    return np.asarray(counts.clip(max=_MAX_COUNTS), np.uint16)
