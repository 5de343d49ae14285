"""Render the fluorescence of rasterized nuclei and of their background."""

import numpy as np

from nuclens.core.array_types import Array, FloatArray, LabelArray
from nuclens.core.filters import blur_gaussian
from nuclens.core.jit import compile_kernel
from nuclens.simulation.random_fields import (
    sample_log_uniform,
    sample_smooth_noise,
    sample_speckles,
    sample_uniform_or_zero,
)
from nuclens.simulation.rasterization import (
    compute_assignment_cost,
    compute_normalized_radius,
    get_bounding_ranges,
)

_FINE_TEXTURE, _COARSE_TEXTURE, _CHROMOCENTERS, _NUCLEOLI = range(4)


def sample_chromatin_textures(rng: np.random.Generator, diameter_px: float) -> FloatArray:
    """Sample the fine, coarse, chromocenter and nucleolus textures, as an array of shape (side, side, 4)."""
    shape = (round(8 * diameter_px),) * 2

    def sample_length_px(min_diameters: float, max_diameters: float) -> float:
        return diameter_px * rng.uniform(min_diameters, max_diameters)

    texture_layers = [
        sample_smooth_noise(rng, shape, sample_length_px(0.02, 0.05)),
        sample_smooth_noise(rng, shape, sample_length_px(0.06, 0.14)),
        sample_speckles(rng, shape, sample_length_px(0.25, 0.55), sample_length_px(0.03, 0.07)),
        sample_speckles(rng, shape, sample_length_px(0.4, 0.8), sample_length_px(0.06, 0.15)) * 1.4,
    ]
    return np.stack(texture_layers, axis=-1).astype(np.float32)


@compile_kernel
def render_nuclei(
    nuclei: Array,
    labels: LabelArray,
    costs: FloatArray,
    textures: FloatArray,
    occlusion: float,
    transparency: float,
    relative_gap_width: float,
    envelope_width_px: float,
) -> FloatArray:
    """Render the fluorescence of `nuclei`.

    Parameters
    ----------
    nuclei : numpy.ndarray
        Records of `layout.NUCLEUS_DTYPE`.
    labels, costs : numpy.ndarray
        The label image and the assignment costs from `rasterize_nuclei`.
    textures : numpy.ndarray
        The texture layers from `sample_chromatin_textures`.
    occlusion : float
        The ``occlusion`` argument that was passed to `rasterize_nuclei`.
    transparency : float
        The fraction of the intensity of an occluded region that remains visible.
    relative_gap_width : float
        The width of the dark gap between adjacent nuclei, in nucleus radii.
    envelope_width_px : float
        The width of the bright nuclear envelope.

    Returns
    -------
    numpy.ndarray
        float32 image with the shape of `labels`.
    """
    intensity = np.zeros(labels.shape, np.float32)
    for nucleus_index in range(len(nuclei)):
        nucleus = nuclei[nucleus_index]
        rows, columns = get_bounding_ranges(nucleus, labels.shape, 2 * nucleus["edge_width_px"])
        row_offset = nucleus["texture_offset"][0] % max(len(textures) - len(rows), 1) - rows.start
        column_offset = nucleus["texture_offset"][1] % max(len(textures) - len(columns), 1) - columns.start
        for row in rows:
            for column in columns:
                radius = compute_normalized_radius(nucleus, row, column)
                if (radius - 1) * nucleus["semi_minor_px"] > 2 * nucleus["edge_width_px"]:
                    continue
                texel = textures[(row_offset + row) % len(textures), (column_offset + column) % len(textures)]
                neighbor_cost = costs[1 if labels[row, column] == nucleus_index + 1 else 0, row, column]
                cost = compute_assignment_cost(nucleus, min(radius, 1), occlusion)
                gap_distance = (neighbor_cost - cost) / 2 - relative_gap_width
                envelope_gain = max(1 + 0.45 * texel[_COARSE_TEXTURE] + 0.3 * texel[_FINE_TEXTURE], 0)
                unoccluded_profile = _evaluate_radial_profile(
                    nucleus, 1 - radius, envelope_width_px, envelope_gain
                )
                if gap_distance > 1 - radius:
                    occluded_profile = unoccluded_profile
                else:
                    occluded_profile = _evaluate_radial_profile(
                        nucleus, gap_distance, envelope_width_px, envelope_gain
                    )
                chromatin = np.exp(
                    nucleus["fine_texture_contrast"] * texel[_FINE_TEXTURE]
                    + nucleus["coarse_texture_contrast"] * texel[_COARSE_TEXTURE]
                )
                interior_weight = min(max(3 * (0.9 - radius), 0), 1)
                chromatin *= 1 - nucleus["nucleolus_contrast"] * min(texel[_NUCLEOLI], 1) * interior_weight
                chromatin += nucleus["chromocenter_contrast"] * (texel[_CHROMOCENTERS] - 0.1)
                profile = transparency * unoccluded_profile + (1 - transparency) * occluded_profile
                intensity[row, column] += nucleus["brightness"] * max(chromatin, 0) * profile
    return intensity


def render_background(
    rng: np.random.Generator,
    nuclear_intensity: FloatArray,
    cytoplasm_intensity: FloatArray,
    diameter_px: float,
) -> FloatArray:
    """Render haze, out-of-focus nuclei, and the autofluorescence of cytoplasm and fibers.

    `nuclear_intensity` is from `render_nuclei` and `cytoplasm_intensity` from `sample_layout`.
    The result has the same shape, and must be added to `nuclear_intensity`.
    """
    shape = (nuclear_intensity.shape[0], nuclear_intensity.shape[1])
    local_mean = blur_gaussian(nuclear_intensity, diameter_px * rng.uniform(0.3, 1.2))
    haze = local_mean * sample_uniform_or_zero(rng, 0.85, 0, 1) ** 1.5 * 1.3
    defocused_nuclei = sample_speckles(
        rng, shape, diameter_px * rng.uniform(1, 3), diameter_px * rng.uniform(0.25, 0.45)
    )
    defocused_nuclei *= (local_mean + 0.3 * cytoplasm_intensity) * sample_uniform_or_zero(rng, 0.6, 0, 0.6)
    fiber_noise = sample_smooth_noise(rng, shape, diameter_px * rng.uniform(0.2, 0.7))
    fibers = np.exp(-np.abs(fiber_noise) * rng.uniform(0, 4))
    texture_noise = sample_smooth_noise(rng, shape, diameter_px * rng.uniform(0.05, 0.4))
    texture = np.exp(texture_noise * rng.uniform(0.05, 0.35))
    smoothed_cytoplasm = blur_gaussian(cytoplasm_intensity, 0.2 * diameter_px)
    autofluorescence = smoothed_cytoplasm * (fibers + 0.5) * texture * sample_log_uniform(rng, 0.01, 0.35)
    return np.asarray(haze + defocused_nuclei + autofluorescence * np.exp(-nuclear_intensity), np.float32)


@compile_kernel
def _evaluate_radial_profile(
    nucleus: Array, edge_distance: float, envelope_width_px: float, envelope_gain: float
) -> float:
    """Return the relative intensity at `edge_distance`, which is 0 on the outline and 1 at the center."""
    edge_distance_px = edge_distance * nucleus["semi_minor_px"]
    ramp = min(max(0.5 + edge_distance_px / (4 * nucleus["edge_width_px"]), 0), 1)
    if ramp == 0:
        return 0.0
    thickness = np.sqrt(max(edge_distance * (2 - edge_distance), 0.05))
    envelope_intensity = (
        nucleus["envelope_contrast"] * envelope_gain / (1 + (edge_distance_px / envelope_width_px) ** 4)
    )
    intensity = 1 + nucleus["thickness_contrast"] * (thickness - 1) + 1.5 * envelope_intensity
    intensity /= 1 + 0.6 * nucleus["envelope_contrast"]
    return float(ramp * ramp * (3 - 2 * ramp) * intensity)
