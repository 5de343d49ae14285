"""The mixture of real and simulated examples on which the built-in networks are trained."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from itertools import islice

import numpy as np

from nuclens.core.array_types import Array, FloatArray
from nuclens.core.windows import INVERSE_GOLDEN_RATIO
from nuclens.simulation import Tissue, simulate_specimen
from nuclens.simulation.populations import simulate_embryo, simulate_mixed_sizes
from nuclens.simulation.random_fields import sample_log_uniform
from nuclens.simulation.section import simulate_section
from nuclens.training.datasets import (
    TrainingDataset,
    TrainingField,
    sample_field,
    sample_scene,
    simulate_field,
)
from nuclens.training.examples import create_background_example, create_example
from nuclens.training.patches import Patch, join_patches, paste_nuclei, sample_patch

CHUNK_SIZE = 32
"""The number of examples that are generated together. The examples of a simulated chunk share one field."""


class Category(Enum):
    """The origin of a chunk's examples."""

    REAL = auto()
    REAL_EXTREME_SIZE = auto()
    """Nuclei are smaller or larger than typical, so that the network learns to report their diameter."""
    REAL_MIXED_SIZES = auto()
    FLAT = auto()
    SECTION = auto()
    SIMULATED_EXTREME_SIZE = auto()
    SIMULATED_MIXED_SIZES = auto()
    EMBRYO = auto()
    BACKGROUND = auto()
    REAL_ANY_SCALE = auto()
    """Nuclei have any size that occurs in an image pyramid. Only the size network is trained on these."""
    SIMULATED_ANY_SCALE = auto()


@dataclass(frozen=True)
class Chunk:
    """`CHUNK_SIZE` examples of one category, as a float16 array."""

    examples: Array
    category: Category


CATEGORY_FREQUENCIES = {
    Category.REAL: 0.3,
    Category.REAL_EXTREME_SIZE: 0.03,
    Category.REAL_MIXED_SIZES: 0.025,
    Category.FLAT: 0.1,
    Category.SECTION: 0.24,
    Category.SIMULATED_EXTREME_SIZE: 0.05,
    Category.SIMULATED_MIXED_SIZES: 0.05,
    Category.EMBRYO: 0.02,
    Category.BACKGROUND: 0.03,
    Category.REAL_ANY_SCALE: 0.06,
    Category.SIMULATED_ANY_SCALE: 0.07,
}
"""The relative frequency with which each category is generated."""
_ARTIFACT_PROBABILITY = 0.25
_TYPICAL_DIAMETERS_PX = (10.5, 25.0)
_SMALL_DIAMETERS_PX = (7.5, 10.5)
_LARGE_DIAMETERS_PX = (25.0, 95.0)
_DIAMETER_RATIOS = (1.5, 4.3)
_MAX_REAL_SCALE = 3.0
_FIELD_SHAPE = (384, 384)

type _PatchStream = Iterator[tuple[Patch, float | None]]
"""An endless sequence of patches, each with the severity of its camera degradation."""


def generate_chunk(real_datasets: Sequence[TrainingDataset], seed: int, chunk_index: int) -> Chunk:
    """Return the chunk at `chunk_index` of the sequence for `seed`. It depends only on the arguments."""
    rng = np.random.default_rng([seed, chunk_index])
    # A low-discrepancy sequence gives the intended fractions even in a short run of chunks.
    cumulative_fractions = np.cumsum(list(CATEGORY_FREQUENCIES.values()))
    quantile = chunk_index * INVERSE_GOLDEN_RATIO % 1 * cumulative_fractions[-1]
    category = list(CATEGORY_FREQUENCIES)[int(np.searchsorted(cumulative_fractions, quantile))]
    has_artifacts = rng.random() < _ARTIFACT_PROBABILITY
    examples = list(islice(generate_examples(rng, real_datasets, category, has_artifacts), CHUNK_SIZE))
    return Chunk(np.stack(examples, dtype=np.float16), category)


def generate_examples(
    rng: np.random.Generator,
    real_datasets: Sequence[TrainingDataset],
    category: Category,
    has_artifacts: bool,
) -> Iterator[FloatArray]:
    """Yield examples of `category` endlessly. Simulated examples all come from one field."""
    while category is Category.BACKGROUND:
        yield create_background_example(rng)
    for patch, severity in _sample_patches(rng, real_datasets, category):
        yield create_example(rng, patch, severity=severity, has_artifacts=has_artifacts)


def _sample_patches(
    rng: np.random.Generator, real_datasets: Sequence[TrainingDataset], category: Category
) -> _PatchStream:
    match category:
        case Category.REAL | Category.REAL_EXTREME_SIZE | Category.REAL_MIXED_SIZES | Category.REAL_ANY_SCALE:
            while True:
                yield _sample_real_patch(rng, real_datasets, category), None
        case Category.SIMULATED_MIXED_SIZES:
            yield from _sample_mixed_size_patches(rng)
        case Category.SIMULATED_ANY_SCALE:
            yield from _sample_any_scale_patches(rng)
        case _:
            yield from _sample_single_size_patches(rng, category)


def _sample_real_patch(
    rng: np.random.Generator, real_datasets: Sequence[TrainingDataset], category: Category
) -> Patch:
    def sample_at_diameter(field: TrainingField, diameter_px: float) -> Patch:
        scale = min(diameter_px / field.typical_diameter_px, _MAX_REAL_SCALE)
        return sample_patch(rng, field, scale)

    field = sample_field(rng, real_datasets)
    if category is Category.REAL_ANY_SCALE:
        return sample_patch(rng, field, sample_log_uniform(rng, 1 / 9, 2), reflect_border=rng.random() < 0.5)
    if category is Category.REAL_MIXED_SIZES:
        small_diameter_px, diameter_ratio = _sample_size_pair(rng)
        large_field = field if rng.random() < 0.4 else sample_field(rng, real_datasets)
        combine_patches = paste_nuclei if rng.random() < 0.65 else join_patches
        return combine_patches(
            rng,
            sample_at_diameter(field, small_diameter_px),
            sample_at_diameter(large_field, small_diameter_px * diameter_ratio),
        )
    diameters_px = _TYPICAL_DIAMETERS_PX
    if category is Category.REAL_EXTREME_SIZE:
        diameters_px = _SMALL_DIAMETERS_PX if rng.random() < 0.2 else _LARGE_DIAMETERS_PX
    return sample_at_diameter(field, sample_log_uniform(rng, *diameters_px))


def _sample_size_pair(rng: np.random.Generator) -> tuple[float, float]:
    """Return the diameter of the smaller population, and the diameter ratio."""
    return sample_log_uniform(rng, 8.5, 18), sample_log_uniform(rng, *_DIAMETER_RATIOS)


def _sample_mixed_size_patches(rng: np.random.Generator) -> _PatchStream:
    small_diameter_px, diameter_ratio = _sample_size_pair(rng)
    simulated_diameter_px = 1.15 * small_diameter_px
    field = simulate_field(
        partial(simulate_mixed_sizes, rng, _FIELD_SHAPE, simulated_diameter_px, diameter_ratio)
    )
    while True:
        scale = small_diameter_px / simulated_diameter_px * sample_log_uniform(rng, 0.87, 1.15)
        yield sample_patch(rng, field, scale), rng.uniform(0.7, 1.1) / diameter_ratio**0.5


def _sample_single_size_patches(rng: np.random.Generator, category: Category) -> _PatchStream:
    severities = (0.7, 1.1)
    diameters_px = _TYPICAL_DIAMETERS_PX
    simulate_tissue: Callable[[], Tissue]
    if category is Category.EMBRYO:
        simulate_tissue = partial(simulate_embryo, rng, _FIELD_SHAPE, 17)
        diameters_px = (9, 20)
        severities = (0.2, 1.0)
    elif category is not Category.SIMULATED_EXTREME_SIZE:
        simulate_tissue = partial(_simulate_scene, rng, rng.uniform(19, 24), category is Category.SECTION)
    elif rng.random() < 0.15:
        simulate_tissue = partial(_simulate_scene, rng, rng.uniform(11, 14), rng.random() < 0.5)
        diameters_px = _SMALL_DIAMETERS_PX
    else:
        simulate_tissue = partial(_simulate_scene, rng, rng.uniform(36, 48), rng.random() < 0.6)
        diameters_px = _LARGE_DIAMETERS_PX
        severities = (0.3, 1.0)
    field = simulate_field(simulate_tissue)
    while True:
        scale = sample_log_uniform(rng, *diameters_px) / field.typical_diameter_px
        yield sample_patch(rng, field, scale), rng.uniform(*severities)


def _sample_any_scale_patches(rng: np.random.Generator) -> _PatchStream:
    simulate_tissue: Callable[[], Tissue]
    quantile = rng.random()
    if quantile < 0.2:
        simulate_tissue = partial(simulate_embryo, rng, _FIELD_SHAPE, sample_log_uniform(rng, 9, 20))
    elif quantile < 0.35:
        simulate_tissue = partial(
            simulate_mixed_sizes, rng, _FIELD_SHAPE, rng.uniform(11, 20), rng.uniform(*_DIAMETER_RATIOS)
        )
    else:
        simulate_tissue = partial(_simulate_scene, rng, sample_log_uniform(rng, 9, 70), quantile < 0.55)
    field = simulate_field(simulate_tissue)
    while True:
        scale = sample_log_uniform(rng, 1 / 12, 2)
        yield sample_patch(rng, field, scale, reflect_border=rng.random() < 0.5), rng.uniform(0.6, 1.1)


def _simulate_scene(rng: np.random.Generator, diameter_px: float, has_depth: bool) -> Tissue:
    simulate_tissue = simulate_section if has_depth else simulate_specimen
    return simulate_tissue(rng, _FIELD_SHAPE, diameter_px, sample_scene(rng))
