"""Simulate a 2D tissue image and its ground-truth labels."""

from dataclasses import dataclass
from numbers import Real
from typing import get_args

import numpy as np

from nuclens.core.array_types import Array, LabelArray, Shape
from nuclens.core.errors import UsageError
from nuclens.core.filters import blur_gaussian
from nuclens.measurement.validation import validate_integer
from nuclens.simulation.layout import Scene, sample_layout
from nuclens.simulation.random_fields import sample_uniform_or_zero
from nuclens.simulation.rasterization import find_visible_nuclei, pack_nuclei, rasterize_nuclei
from nuclens.simulation.rendering import render_background, render_nuclei, sample_chromatin_textures

SCENES: tuple[Scene, ...] = get_args(Scene)
CAMERA_OFFSET = 100
_NUCLEUS_PHOTONS = 300
_BACKGROUND_PHOTONS = 20
_MIN_SIDE_PX = 8
_MIN_DIAMETER_PX = 2
_MAX_DIAMETER_PX = 1000


@dataclass(frozen=True)
class Tissue:
    """A simulated image of nuclei and its ground truth.

    Attributes
    ----------
    image : numpy.ndarray, shape (rows, columns)
        Intensity of the nuclear stain. From `simulate_tissue`, it is in uint16 camera counts.
    labels : numpy.ndarray, shape (rows, columns)
        int32 label image of the true nuclei, where 0 is the background.
    """

    image: Array
    labels: LabelArray


def simulate_tissue(
    shape: Shape = (512, 512), *, diameter_px: float = 17, scene: Scene = "glands", seed: int = 0
) -> Tissue:
    """Simulate a well-exposed DAPI image with its ground-truth labels.

    Parameters
    ----------
    shape : tuple of int, default (512, 512)
        Number of rows and columns, each at least 8.
    diameter_px : float, default 17
        Typical nucleus diameter in pixels, from 2 to 1000.
    scene : {"glands", "tumour", "lymphoid", "stroma", "culture"}, default "glands"
        Tissue architecture, which determines the cell types, their density and their orientation.
    seed : int, default 0
        Non-negative random seed. The same arguments produce the same image.

    Returns
    -------
    Tissue
        The uint16 ``image``, with blur and photon noise, and the int32 ``labels``.

    Raises
    ------
    UsageError
        If an argument has the wrong type or is out of range.

    Examples
    --------
    >>> import nuclens
    >>> tissue = nuclens.simulate_tissue((128, 256), diameter_px=30, scene="tumour", seed=1)
    >>> tissue.image.shape
    (128, 256)
    """
    if scene not in SCENES:
        raise UsageError(f"scene must be one of {', '.join(SCENES)}; got {scene!r}.")
    if np.shape(shape) != (2,):
        raise UsageError(f"shape must be (rows, columns); got {shape!r}.")
    row_count, column_count = (validate_integer(side, "Each side of shape", _MIN_SIDE_PX) for side in shape)
    if not isinstance(diameter_px, Real) or not _MIN_DIAMETER_PX <= float(diameter_px) <= _MAX_DIAMETER_PX:
        raise UsageError(
            f"diameter_px must be between {_MIN_DIAMETER_PX} and {_MAX_DIAMETER_PX}; got {diameter_px!r}."
        )
    shape = row_count, column_count
    diameter_px = float(diameter_px)  # A NumPy scalar would change the precision, and therefore the image.
    rng = np.random.default_rng(validate_integer(seed, "seed", 0))
    specimen = simulate_specimen(rng, shape, diameter_px, scene)
    photons = _NUCLEUS_PHOTONS * blur_gaussian(specimen.image, 0.035 * diameter_px)
    return Tissue(_sample_camera_counts(rng, photons), specimen.labels)


def simulate_marker(labels: LabelArray, positive_fraction: float, seed: int = 0) -> Array:
    """Simulate a uint16 marker image. Each nucleus is positive with probability `positive_fraction`."""
    rng = np.random.default_rng(seed)
    label_count = int(labels.max()) + 1
    photons_by_label = (rng.random(label_count) < positive_fraction) * rng.uniform(200, 600, label_count)
    photons_by_label[0] = 0
    return _sample_camera_counts(rng, blur_gaussian(photons_by_label[labels].astype(np.float32), 0.8))


def simulate_specimen(rng: np.random.Generator, shape: Shape, diameter_px: float, scene: Scene) -> Tissue:
    """Simulate the fluorescence of a specimen, without optical blur or camera noise.

    The image is float32, and nuclei have an intensity near 1. See `simulate_tissue` for the parameters, which
    this function does not validate.
    """
    # Nuclei are enlarged after packing, because random packing leaves wider gaps than real tissue has.
    enlargement = 1 + sample_uniform_or_zero(rng, 0.7, 0, 0.22)
    candidates, cytoplasm_intensity = sample_layout(rng, shape, diameter_px / enlargement, scene)
    nuclei = candidates[pack_nuclei(candidates[:, None], shape, step_px=1)]
    nuclei["semi_major_px"] *= enlargement
    nuclei["semi_minor_px"] *= enlargement
    occlusion = sample_uniform_or_zero(rng, 0.75, 0.05, 0.6)
    nuclei = nuclei[find_visible_nuclei(nuclei, shape, occlusion)]
    labels, costs = rasterize_nuclei(nuclei, shape, occlusion)
    transparency = rng.uniform(0, 0.8)
    relative_gap_width = rng.uniform(0, 0.09)
    envelope_width_px = diameter_px * rng.uniform(0.05, 0.13)
    textures = sample_chromatin_textures(rng, diameter_px)
    intensity = render_nuclei(
        nuclei, labels, costs, textures, occlusion, transparency, relative_gap_width, envelope_width_px
    )
    return Tissue(intensity + render_background(rng, intensity, cytoplasm_intensity, diameter_px), labels)


def _sample_camera_counts(rng: np.random.Generator, photons: Array) -> Array:
    return (rng.poisson(photons + _BACKGROUND_PHOTONS) + CAMERA_OFFSET).astype(np.uint16)
