"""Simulate training specimens that `simulate_specimen` does not: nuclei of two sizes, and embryos."""

import numpy as np

from nuclens.core.array_types import Array, FloatArray, Shape
from nuclens.core.filters import blur_gaussian
from nuclens.simulation.layout import Scene, sample_layout
from nuclens.simulation.random_fields import sample_log_uniform, sample_smooth_noise, sample_uniform_or_zero
from nuclens.simulation.rasterization import find_visible_nuclei, pack_nuclei, rasterize_nuclei
from nuclens.simulation.rendering import render_background, render_nuclei, sample_chromatin_textures
from nuclens.simulation.tissue import Tissue

_LARGE_NUCLEUS_SCENES: tuple[Scene, ...] = ("tumour", "tumour", "tumour", "glands", "culture")


def simulate_mixed_sizes(
    rng: np.random.Generator, shape: Shape, diameter_px: float, diameter_ratio: float
) -> Tissue:
    """Simulate small dense nuclei of about `diameter_px`, and nuclei that are `diameter_ratio` times as wide.

    The large nuclei form nests, or are scattered among the small ones. In most images they are vesicular,
    with a dim interior, a bright envelope and nucleoli. The result is as in `simulate_specimen`.
    """
    large_diameter_px = diameter_px * diameter_ratio
    enlargement = 1 + rng.uniform(0, 0.15)
    scene = _LARGE_NUCLEUS_SCENES[rng.integers(len(_LARGE_NUCLEUS_SCENES))]
    large_nuclei, cytoplasm_intensity = sample_layout(
        rng, shape, large_diameter_px / enlargement / 1.1, scene
    )
    if rng.random() < 0.6:
        max_count = shape[0] * shape[1] / large_diameter_px**2 * sample_log_uniform(rng, 0.05, 0.8)
        large_nuclei = rng.permutation(large_nuclei)[: 1 + int(max_count)]
    if rng.random() < 0.7:
        _make_vesicular(rng, large_nuclei)
    large_nuclei["max_overlap_fraction"] *= 0.6
    large_nuclei["edge_width_px"] /= diameter_ratio ** rng.uniform(0, 1)
    small_nuclei, _ = sample_layout(rng, shape, 1.2 * diameter_px / enlargement, "lymphoid")
    small_nuclei = small_nuclei[: int(len(small_nuclei) * sample_log_uniform(rng, 0.04, 2))]
    small_nuclei["max_overlap_fraction"] *= rng.uniform(0.5, 1)

    nuclei = np.concatenate([large_nuclei, small_nuclei])
    indices = np.flatnonzero(pack_nuclei(nuclei[:, None], shape, step_px=2))
    nuclei["semi_major_px"] *= enlargement
    nuclei["semi_minor_px"] *= enlargement
    occlusion = sample_uniform_or_zero(rng, 0.75, 0.05, 0.6)
    indices = indices[find_visible_nuclei(nuclei[indices], shape, occlusion)]
    nuclei = nuclei[indices]
    labels, costs = rasterize_nuclei(nuclei, shape, occlusion)
    is_large = indices < len(large_nuclei)
    intensity = np.zeros(shape, np.float32)
    transparency = rng.uniform(0, 0.7)
    for is_member, texture_px in ((is_large, diameter_px * diameter_ratio**0.7), (~is_large, diameter_px)):
        population = nuclei.copy()
        population["brightness"] *= is_member
        intensity += render_nuclei(
            population,
            labels,
            costs,
            sample_chromatin_textures(rng, texture_px),
            occlusion,
            transparency,
            relative_gap_width=rng.uniform(0, 0.07),
            envelope_width_px=texture_px * rng.uniform(0.05, 0.13),
        )
    return Tissue(intensity + render_background(rng, intensity, cytoplasm_intensity, diameter_px), labels)


def simulate_embryo(rng: np.random.Generator, shape: Shape, diameter_px: float) -> Tissue:
    """Simulate evenly spaced nuclei with condensed chromatin, in a bright and grainy cytoplasm.

    The edge of the embryo may be in view. Nuclei have an intensity of about 1 above the cytoplasm.
    """

    def render_chromatin(nuclei: Array) -> Tissue:
        labels, costs = rasterize_nuclei(nuclei, shape, 0.0)
        textures = sample_chromatin_textures(rng, diameter_px)
        return Tissue(render_nuclei(nuclei, labels, costs, textures, 0.0, 0.5, 0.05, 1.0), labels)

    embryo_mask = _sample_embryo_mask(rng, shape, diameter_px)
    nuclei = _sample_embryo_nuclei(rng, embryo_mask, diameter_px)
    nuclei["envelope_contrast"] = 0
    nuclei["fine_texture_contrast"] = rng.uniform(0.1, 0.4)
    nuclei["coarse_texture_contrast"] = rng.uniform(0.15, 0.6)
    nuclei["chromocenter_contrast"] = sample_uniform_or_zero(rng, 0.6, 0.3, 2)
    nucleoplasm = render_chromatin(nuclei)
    nuclei["semi_major_px"] *= rng.uniform(0.7, 0.95)
    nuclei["semi_minor_px"] *= rng.uniform(0.6, 0.9)
    nuclei["harmonics"] = rng.normal(0, rng.uniform(0.02, 0.08), nuclei["harmonics"].shape).clip(-0.11, 0.11)
    chromatin = render_chromatin(nuclei).image
    intensity = chromatin + rng.uniform(0, 0.5) * (nucleoplasm.image - chromatin)
    # Chromosomes that condense for mitosis break a nucleus into bright fragments.
    chromosomes = sample_smooth_noise(rng, shape, diameter_px * rng.uniform(0.03, 0.07))
    intensity += sample_uniform_or_zero(rng, 0.35, 0.3, 1) * intensity * (2 * chromosomes.clip(0, 1.5) - 1)
    yolk = sample_smooth_noise(rng, shape, diameter_px * sample_log_uniform(rng, 0.2, 1.5))
    # In a sparse embryo, each nucleus lies in an island of brighter cytoplasm.
    islands = blur_gaussian((nucleoplasm.labels > 0).astype(np.float32), diameter_px * rng.uniform(0.5, 1.1))
    islands *= sample_uniform_or_zero(rng, 0.5, 0, 0.7) / max(float(islands.max()), 0.01)
    cytoplasm_intensity = (np.exp(yolk * rng.uniform(0, 0.25)) + islands) * sample_log_uniform(rng, 0.1, 2)
    intensity = (intensity + cytoplasm_intensity) * embryo_mask
    noise = sample_smooth_noise(rng, shape, diameter_px * rng.uniform(0.02, 0.06)) * rng.uniform(0, 0.3)
    return Tissue(np.asarray(intensity + noise * np.sqrt(np.abs(intensity)), np.float32), nucleoplasm.labels)


def _make_vesicular(rng: np.random.Generator, nuclei: Array) -> None:
    """Give `nuclei` dim interiors, bright envelopes and nucleoli, in place."""

    def sample_contrasts(min_median: float, max_median: float) -> Array:
        return np.asarray(rng.uniform(min_median, max_median) * np.exp(rng.normal(0, 0.25, len(nuclei))))

    nuclei["brightness"] *= sample_log_uniform(rng, 0.35, 1)
    nuclei["thickness_contrast"] *= 0.4
    nuclei["envelope_contrast"] = sample_contrasts(0.1, 1.3)
    nuclei["coarse_texture_contrast"] = sample_contrasts(0.08, 0.35)
    nuclei["nucleolus_contrast"] = np.minimum(sample_contrasts(0.2, 0.9), 0.9)
    nuclei["chromocenter_contrast"] = sample_contrasts(0, 1.6)


def _sample_embryo_mask(rng: np.random.Generator, shape: Shape, diameter_px: float) -> FloatArray:
    """Return a blurred ellipse of value 1, which covers between about half and all of the image."""
    rows, columns = np.indices(shape, np.float32) / max(shape) - rng.uniform(0.35, 0.65, (2, 1, 1))
    angle_rad = rng.uniform(0, np.pi)
    major_coordinates = (rows * np.cos(angle_rad) + columns * np.sin(angle_rad)) / rng.uniform(1, 2.5)
    minor_coordinates = columns * np.cos(angle_rad) - rows * np.sin(angle_rad)
    is_inside = np.hypot(major_coordinates, minor_coordinates) < rng.uniform(0.3, 0.8)
    return blur_gaussian(is_inside.astype(np.float32), diameter_px * rng.uniform(0.3, 2))


def _sample_embryo_nuclei(rng: np.random.Generator, embryo_mask: FloatArray, diameter_px: float) -> Array:
    """Return nuclei of similar size inside `embryo_mask`, each with an exclusion zone around it."""
    shape = (embryo_mask.shape[0], embryo_mask.shape[1])
    candidates, _ = sample_layout(rng, shape, diameter_px, "lymphoid")
    nuclei = rng.permutation(candidates[: len(candidates) // 2])
    rows = nuclei["row"].astype(int).clip(0, shape[0] - 1)
    columns = nuclei["column"].astype(int).clip(0, shape[1] - 1)
    nuclei = nuclei[embryo_mask[rows, columns] > 0.45]
    radii_px = diameter_px / 2 * np.exp(rng.normal(0, rng.uniform(0.04, 0.13), len(nuclei)))
    exclusion_zones = nuclei.copy()
    exclusion_zones["semi_major_px"] = radii_px * (0.98 + sample_log_uniform(rng, 0.05, 4))
    exclusion_zones["semi_minor_px"] = exclusion_zones["semi_major_px"]
    exclusion_zones["max_overlap_fraction"] = 0.1
    elongations = (nuclei["semi_major_px"] / nuclei["semi_minor_px"]).clip(1, 2) ** rng.uniform(0.25, 0.8)
    nuclei["semi_major_px"] = radii_px * elongations
    nuclei["semi_minor_px"] = radii_px / elongations
    nuclei = nuclei[pack_nuclei(exclusion_zones[:, None], shape, step_px=2)]
    return np.asarray(nuclei[find_visible_nuclei(nuclei, shape, 0.0)])
