"""Simulate a tissue section of finite thickness, as the weighted sum of several planes through 3D nuclei.

Nuclei that are sectioned near a pole appear small and dim, and no dark gap separates nuclei that adjoin along
an oblique surface.
"""

from dataclasses import dataclass

import numpy as np

from nuclens.core.array_types import Array, FloatArray, LabelArray, Shape
from nuclens.core.filters import blur_gaussian
from nuclens.simulation.layout import Scene, sample_layout
from nuclens.simulation.rasterization import pack_nuclei, rasterize_nuclei
from nuclens.simulation.rendering import render_background, render_nuclei, sample_chromatin_textures
from nuclens.simulation.tissue import Tissue

_PLANE_COUNT = 3
_MIN_VISIBLE_FRACTION = 0.45
"""The minimum visible area fraction of a nucleus. Below it, an annotator could not outline the nucleus."""


@dataclass(frozen=True)
class _RasterizedPlane:
    nuclei: Array
    """The cross-sections of the nuclei that intersect this plane."""
    local_labels: LabelArray
    """The label image in which label `i + 1` identifies `nuclei[i]`."""
    costs: FloatArray
    global_labels: LabelArray
    """The label image in which a nucleus has the same label in all planes."""


def simulate_section(rng: np.random.Generator, shape: Shape, diameter_px: float, scene: Scene) -> Tissue:
    """Simulate the fluorescence of a thick section. Parameters and result are as in `simulate_specimen`."""
    enlargement = 1 + rng.uniform(0.03, 0.2)
    candidates, cytoplasm_intensity = sample_layout(rng, shape, 1.12 * diameter_px / enlargement, scene)
    thickness_px = diameter_px * rng.uniform(0.15, 0.7)
    plane_z_px = (np.arange(_PLANE_COUNT) - (_PLANE_COUNT - 1) / 2) * thickness_px / _PLANE_COUNT
    cross_sections = _sample_cross_sections(rng, candidates, plane_z_px, diameter_px)
    cross_sections = cross_sections[pack_nuclei(cross_sections, shape, step_px=2)]
    cross_sections["semi_major_px"] *= enlargement
    cross_sections["semi_minor_px"] *= enlargement
    defocus_px = np.abs(plane_z_px - rng.uniform(-0.4, 0.4) * thickness_px)
    plane_weights = np.exp(-defocus_px / diameter_px * rng.uniform(0, 2.5)).astype(np.float32)
    plane_weights /= plane_weights.sum()

    labels = _project_labels(cross_sections, _rasterize_planes(cross_sections, shape), plane_weights)
    visible_areas = np.bincount(labels.ravel(), minlength=len(cross_sections) + 1)[1:]
    axis_products = cross_sections["semi_major_px"] * cross_sections["semi_minor_px"]
    cross_sections = cross_sections[visible_areas > _MIN_VISIBLE_FRACTION * np.pi * axis_products.max(1)]
    planes = _rasterize_planes(cross_sections, shape)
    labels = _project_labels(cross_sections, planes, plane_weights)

    textures = sample_chromatin_textures(rng, diameter_px)
    relative_gap_width = rng.uniform(0, 0.1)
    envelope_width_px = diameter_px * rng.uniform(0.04, 0.11)
    blur_sigmas_px = rng.uniform(0, 0.3) * defocus_px
    intensity = np.zeros(shape, np.float32)
    for plane, weight, sigma_px in zip(planes, plane_weights, blur_sigmas_px, strict=True):
        plane_intensity = render_nuclei(
            plane.nuclei,
            plane.local_labels,
            plane.costs,
            textures,
            occlusion=0.0,
            transparency=0.0,
            relative_gap_width=relative_gap_width,
            envelope_width_px=envelope_width_px,
        )
        intensity += weight * blur_gaussian(plane_intensity, sigma_px)
    if labels.any():
        intensity /= np.median(intensity[labels > 0])
    return Tissue(intensity + render_background(rng, intensity, cytoplasm_intensity, diameter_px), labels)


def _sample_cross_sections(
    rng: np.random.Generator, nuclei: Array, plane_z_px: Array, diameter_px: float
) -> Array:
    """Return cross-sections of shape (nuclei, planes). Non-intersecting planes have zero-length axes."""
    column_shape = (len(nuclei), 1)
    spacing_px = plane_z_px[1] - plane_z_px[0]
    semi_minor_px = nuclei["semi_minor_px"][:, None]
    aspect_ratios = nuclei["semi_major_px"][:, None] / semi_minor_px
    z_radii_px = semi_minor_px * aspect_ratios**0.25 * np.exp(rng.normal(0.05, 0.15, column_shape))
    z_centers_px = rng.uniform(-1, 1, column_shape) * (spacing_px + z_radii_px * rng.uniform(0.3, 0.8))

    def compute_scales(z_px: Array) -> Array:
        return np.asarray(np.sqrt(np.maximum(1 - ((z_px - z_centers_px) / z_radii_px) ** 2, 0)))

    section_scales = compute_scales(plane_z_px)
    section_scales[section_scales < 0.35] = 0
    cross_sections = np.repeat(nuclei[:, None], len(plane_z_px), 1)
    cross_sections["semi_major_px"] *= section_scales
    cross_sections["semi_minor_px"] *= section_scales
    for axis in ("row", "column"):
        cross_sections[axis] += (rng.normal(0, 0.25) + rng.normal(0, 0.25, column_shape)) * plane_z_px
    # An oblique surface blurs the edge over the lateral distance between the outlines in adjacent planes.
    scale_changes = np.abs(
        compute_scales(plane_z_px + spacing_px / 2) - compute_scales(plane_z_px - spacing_px / 2)
    )
    cross_sections["edge_width_px"] = 0.012 * diameter_px + scale_changes * semi_minor_px / 3
    cross_sections["texture_offset"] = rng.integers(1 << 16, size=cross_sections["texture_offset"].shape)
    cross_sections["brightness"] **= rng.uniform(0.5, 1)
    # Summing the planes already produces thickness contrast and overlap, and it averages out the textures.
    field_factors = {
        "thickness_contrast": rng.uniform(0, 0.5),
        "max_overlap_fraction": 0.7,
        "fine_texture_contrast": 1.4,
        "coarse_texture_contrast": 1.2,
        "chromocenter_contrast": rng.uniform(1, 3),
        "harmonics": rng.uniform(0.3, 1),
        "squareness": rng.uniform(0, 1),
    }
    for field_name, factor in field_factors.items():
        cross_sections[field_name] *= factor
    return np.asarray(cross_sections[section_scales.max(1) > 0.6])


def _rasterize_planes(cross_sections: Array, shape: Shape) -> list[_RasterizedPlane]:
    planes = []
    for plane_sections in cross_sections.T:
        nucleus_indices = np.flatnonzero(plane_sections["semi_major_px"])
        nuclei = plane_sections[nucleus_indices]
        local_labels, costs = rasterize_nuclei(nuclei, shape, occlusion=0.0)
        global_labels = np.append(0, nucleus_indices + 1).astype(np.int32)[local_labels]
        planes.append(_RasterizedPlane(nuclei, local_labels, costs, global_labels))
    return planes


def _project_labels(
    cross_sections: Array, planes: list[_RasterizedPlane], plane_weights: FloatArray
) -> LabelArray:
    """Label each pixel with its brightest and best-focused nucleus, as in manual annotation."""
    label_stack = np.stack([plane.global_labels for plane in planes])
    areas = cross_sections["semi_major_px"] * cross_sections["semi_minor_px"]
    in_focus_fractions = areas @ plane_weights / areas.max(1)
    salience = np.append(np.float32(0), cross_sections["brightness"][:, 0] * in_focus_fractions**0.7)
    plane_scores = [
        np.sqrt(np.tensordot(plane_weights, label_stack == labels, 1)) * salience[labels]
        for labels in label_stack
    ]
    return np.asarray(np.take_along_axis(label_stack, np.argmax(plane_scores, 0)[None], 0)[0])
