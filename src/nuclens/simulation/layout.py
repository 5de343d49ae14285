"""Sample the tissue architecture of a scene, and the position, shape and appearance of candidate nuclei."""

from dataclasses import dataclass
from typing import Literal

import cv2
import numpy as np

from nuclens.core.array_types import Array, FloatArray, Shape
from nuclens.core.filters import blur_gaussian
from nuclens.simulation.random_fields import sample_log_uniform, sample_smooth_noise, sample_uniform_or_zero

Scene = Literal["glands", "tumour", "lymphoid", "stroma", "culture"]

NUCLEUS_DTYPE = np.dtype(
    [
        # The outline is an ellipse, deformed by the four fields from `curvature` to `harmonics`.
        ("row", "f4"),
        ("column", "f4"),
        ("semi_major_px", "f4"),
        ("semi_minor_px", "f4"),
        ("cos_angle", "f4"),
        ("sin_angle", "f4"),
        ("curvature", "f4"),
        ("taper", "f4"),
        ("squareness", "f4"),
        ("harmonics", "f4", 6),  # The cosine and sine amplitudes of the radial harmonics 3, 4 and 5.
        ("max_overlap_fraction", "f4"),
        ("z_order", "f4"),  # A nucleus occludes nuclei with a higher `z_order`.
        ("brightness", "f4"),
        ("edge_width_px", "f4"),
        ("thickness_contrast", "f4"),
        ("envelope_contrast", "f4"),
        ("fine_texture_contrast", "f4"),
        ("coarse_texture_contrast", "f4"),
        ("chromocenter_contrast", "f4"),
        ("nucleolus_contrast", "f4"),
        ("texture_offset", "i4", 2),
    ]
)


@dataclass(frozen=True)
class _CellType:
    """The uniform ranges from which each image samples the population parameters of one cell type."""

    relative_diameter: tuple[float, float]
    log_diameter_std: tuple[float, float]
    aspect_ratio: tuple[float, float]
    orientation_std_rad: tuple[float, float]
    brightness: tuple[float, float]
    vesicularity: float
    """The multiplier of the contrast of the nuclear envelope and the nucleoli."""


_COLUMNAR_CELL = _CellType((0.8, 1.25), (0.12, 0.28), (1.3, 2.9), (0.05, 0.3), (0.75, 1.2), 1.0)
_TUMOR_CELL = _CellType((0.95, 1.3), (0.1, 0.3), (1.15, 1.9), (0.2, 1.2), (0.5, 1.1), 1.2)
_LYMPHOCYTE = _CellType((0.65, 0.95), (0.08, 0.22), (1.08, 1.45), (0.6, 2.0), (0.85, 1.5), 0.6)
_SPINDLE_CELL = _CellType((0.65, 1.05), (0.15, 0.3), (1.8, 3.8), (0.15, 0.7), (0.6, 1.3), 0.6)
_CULTURED_CELL = _CellType((0.95, 1.05), (0.08, 0.25), (1.1, 1.6), (2.0, 3.0), (0.8, 1.2), 0.6)


def sample_layout(
    rng: np.random.Generator, shape: Shape, diameter_px: float, scene: Scene
) -> tuple[Array, FloatArray]:
    """Sample the candidate nuclei and the cytoplasm of one image.

    Returns an array of `NUCLEUS_DTYPE` in packing order, with more candidates than `pack_nuclei` will accept,
    and the cytoplasm intensity in [0, 1], with the given `shape`.
    """
    level_set = sample_smooth_noise(rng, shape, diameter_px * rng.uniform(2.2, 5.5))
    level_set -= np.quantile(level_set[::4, ::4], rng.uniform(0.15, 0.55))
    parenchyma_mask = (level_set > 0).astype(np.uint8)
    inner_distance_px = _compute_chamfer_distance(parenchyma_mask)
    outer_distance_px = _compute_chamfer_distance(1 - parenchyma_mask)
    signed_distance = (inner_distance_px - outer_distance_px) / diameter_px
    gradient_y, gradient_x = np.gradient(blur_gaussian(signed_distance.astype(np.float32), 0.6 * diameter_px))
    normal_angles_rad = np.arctan2(gradient_y, gradient_x)
    tangent_angles_rad = normal_angles_rad + np.pi / 2
    is_stroma = signed_distance < -rng.uniform(0.1, 0.7)
    density_modulation = np.exp(sample_smooth_noise(rng, shape, 4 * diameter_px) * rng.uniform(0, 0.9))

    def sample_population(
        cell_type: _CellType, density: Array, angles_rad: Array = tangent_angles_rad
    ) -> Array:
        return _sample_nuclei(rng, cell_type, diameter_px, density, angles_rad)

    if scene == "glands":
        is_epithelium = (signed_distance > 0) & (signed_distance < sample_log_uniform(rng, 1, 6))
        density = is_epithelium * sample_log_uniform(rng, 5, 25) + (signed_distance > 0) * 0.03
        primary_nuclei = sample_population(_COLUMNAR_CELL, density, normal_angles_rad)
    elif scene == "tumour":
        angles_rad = sample_smooth_noise(rng, shape, 4 * diameter_px) * 1.2
        density = (signed_distance > 0) * sample_log_uniform(rng, 1, 12)
        primary_nuclei = sample_population(_TUMOR_CELL, density, angles_rad)
    elif scene == "lymphoid":
        primary_nuclei = sample_population(
            _LYMPHOCYTE, (signed_distance > -2) * sample_log_uniform(rng, 3, 14)
        )
    elif scene == "stroma":
        is_stroma = signed_distance < rng.uniform(0, 6)
        primary_nuclei = sample_population(_TUMOR_CELL, density_modulation * 0.05)
    else:
        colony_density = (level_set > rng.uniform(0.8, 2.2)) * sample_log_uniform(rng, 0.3, 5)
        density = colony_density + sample_log_uniform(rng, 0.005, 0.3)
        return sample_population(_CULTURED_CELL, density), np.zeros(shape, np.float32)
    stromal_nuclei = np.concatenate(
        [
            sample_population(_SPINDLE_CELL, is_stroma * sample_log_uniform(rng, 0.1, 1.5)),
            sample_population(
                _LYMPHOCYTE, is_stroma * density_modulation * sample_log_uniform(rng, 0.2, 4) + 0.01
            ),
            sample_population(_TUMOR_CELL, is_stroma * sample_log_uniform(rng, 0.02, 0.5)),
        ]
    )
    cytoplasm_intensity = np.where(
        is_stroma, rng.uniform(0.2, 1), rng.uniform(0.3, 1) * (signed_distance < rng.uniform(2, 6))
    )
    return np.concatenate([primary_nuclei, rng.permutation(stromal_nuclei)]), cytoplasm_intensity.astype(
        np.float32
    )


def _compute_chamfer_distance(mask: Array) -> Array:
    """Approximate the distance transform with a 3 × 3 kernel.

    `cv2.DIST_MASK_PRECISE` would change the image generated for a given seed.
    """
    return np.minimum(cv2.distanceTransform(mask, cv2.DIST_L2, 3), 1e4)


def _sample_nuclei(
    rng: np.random.Generator, cell_type: _CellType, diameter_px: float, density: Array, angles_rad: Array
) -> Array:
    """Sample one population. `density` is a map of the expected number of candidates per nucleus area."""
    median_diameter_px = diameter_px * rng.uniform(*cell_type.relative_diameter)
    cumulative_counts = np.cumsum(density.ravel(), dtype=np.float64) / (np.pi / 4 * median_diameter_px**2)
    nucleus_count = rng.poisson(cumulative_counts[-1])
    flat_indices = np.searchsorted(cumulative_counts, rng.uniform(0, cumulative_counts[-1], nucleus_count))
    rows, columns = np.unravel_index(flat_indices, density.shape)

    def sample_lognormal(median: float, log_std: float) -> Array:
        return np.asarray(median * np.exp(log_std * rng.standard_normal(nucleus_count)))

    nuclei = np.zeros(nucleus_count, NUCLEUS_DTYPE)
    nuclei["row"] = rows + rng.uniform(-0.5, 0.5, nucleus_count)
    nuclei["column"] = columns + rng.uniform(-0.5, 0.5, nucleus_count)
    # Nuclei that are sectioned near a pole appear smaller, dimmer and less sharp.
    section_scales = np.where(
        rng.random(nucleus_count) < rng.uniform(0, 0.25), rng.uniform(0.55, 0.9, nucleus_count), 1
    )
    radii_px = (
        sample_lognormal(median_diameter_px / 2, rng.uniform(*cell_type.log_diameter_std)) * section_scales
    )
    elongations = sample_lognormal(rng.uniform(*cell_type.aspect_ratio) - 1, 0.4) * section_scales
    aspect_ratios = np.minimum(1 + elongations, 5.5)
    nuclei["semi_major_px"] = radii_px * np.sqrt(aspect_ratios)
    nuclei["semi_minor_px"] = radii_px / np.sqrt(aspect_ratios)
    orientation_std_rad = rng.uniform(*cell_type.orientation_std_rad)
    orientations_rad = angles_rad[rows, columns] + rng.normal(0, orientation_std_rad, nucleus_count)
    nuclei["cos_angle"] = np.cos(orientations_rad)
    nuclei["sin_angle"] = np.sin(orientations_rad)
    irregularities = sample_lognormal(sample_log_uniform(rng, 0.4, 1.4), 0.45)
    nuclei["curvature"] = np.clip(rng.normal(0, 0.25, nucleus_count) * irregularities, -0.9, 0.9)
    nuclei["taper"] = np.clip(rng.normal(0, 0.13, nucleus_count) * irregularities, -0.5, 0.5)
    nuclei["squareness"] = rng.uniform(-0.1, 0.8, nucleus_count)
    harmonics = rng.normal(0, [0.035, 0.035, 0.022, 0.022, 0.015, 0.015], (nucleus_count, 6))
    nuclei["harmonics"] = np.clip(harmonics * irregularities[:, None], -0.11, 0.11)

    defocus = np.abs(rng.normal(0, rng.uniform(0.2, 1), nucleus_count)) + (1 - section_scales)
    log_brightness = rng.normal(0, rng.uniform(0.06, 0.3), nucleus_count) - 0.2 * defocus
    nuclei["max_overlap_fraction"] = rng.uniform(0.08, 0.5)
    nuclei["z_order"] = np.clip(rng.normal(0, 0.5, nucleus_count) - 2.5 * log_brightness, -2, 2)
    nuclei["brightness"] = rng.uniform(*cell_type.brightness) * np.exp(log_brightness)
    nuclei["edge_width_px"] = diameter_px * (0.012 + 0.03 * defocus)
    sharpness = 1 / (1 + defocus**2)
    nuclei["thickness_contrast"] = np.clip(sample_lognormal(rng.uniform(0.05, 0.7), 0.3), 0, 1)
    envelope_contrast = sample_uniform_or_zero(rng, 0.65, 0.1, 1.0) * cell_type.vesicularity
    nuclei["envelope_contrast"] = sample_lognormal(envelope_contrast, 0.5) * sharpness
    nuclei["fine_texture_contrast"] = sample_lognormal(sample_log_uniform(rng, 0.05, 0.3), 0.25) * sharpness
    nuclei["coarse_texture_contrast"] = sample_lognormal(sample_log_uniform(rng, 0.05, 0.26), 0.3)
    chromocenter_contrast = sample_uniform_or_zero(rng, 0.5, 0.2, 1.3)
    nuclei["chromocenter_contrast"] = sample_lognormal(chromocenter_contrast, 0.3) * sharpness
    nucleolus_contrast = sample_uniform_or_zero(rng, 0.6, 0.2, 0.8) * cell_type.vesicularity
    nuclei["nucleolus_contrast"] = np.minimum(sample_lognormal(nucleolus_contrast, 0.4), 0.9)
    nuclei["texture_offset"] = rng.integers(1 << 16, size=(nucleus_count, 2))
    return nuclei
