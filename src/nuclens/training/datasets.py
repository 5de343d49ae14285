"""The training data: public datasets whose licenses permit training, and simulated tissue."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from nuclens.core.array_types import Array, FloatArray, LabelArray
from nuclens.core.filters import downsample_mean, get_border_pixels
from nuclens.core.label_operations import measure_typical_diameter
from nuclens.masks.annotated_datasets import read_annotated_split
from nuclens.simulation import Scene, Tissue

DATASET_WEIGHTS = {"dsb2018": 0.16, "bitdepth": 0.15, "kromp": 0.11, "hnscc": 0.12}
"""The sampling weight of each public dataset. `polyps` and `intestine` have copyleft licenses."""
_SCENE_PROBABILITIES: dict[Scene, float] = {
    "glands": 0.5,
    "tumour": 0.22,
    "lymphoid": 0.1,
    "stroma": 0.1,
    "culture": 0.08,
}
_EMPTY_FIELD_DIAMETER_PX = 22.0
_PYRAMID_LEVEL_COUNT = 5
_LABEL_OFFSETS_PX = {"bitdepth": (0.25, 0.7)}
"""The (row, column) translation that aligns the labels of a dataset with its images."""


@dataclass(frozen=True)
class TrainingField:
    """An annotated image from which training patches are sampled.

    Attributes
    ----------
    pyramid
        The image and its successive 2x downsamplings, scaled so that nuclei have an intensity of about 1.
    labels
        The label image, with the shape of the first pyramid level.
    diameters_px
        The equivalent diameter of each nucleus, indexed by label. For a nucleus that the image border
        truncates, the value is at least `typical_diameter_px`.
    typical_diameter_px
        The typical nucleus diameter.
    label_offset_px
        The (row, column) translation that aligns `labels` with the image.
    annotated_mask
        A uint8 mask of the annotated pixels, or None if all pixels are annotated.
    """

    pyramid: list[Array]
    labels: LabelArray
    diameters_px: FloatArray
    typical_diameter_px: float
    label_offset_px: tuple[float, float]
    annotated_mask: Array | None = None


@dataclass(frozen=True)
class TrainingDataset:
    """A group of fields that are sampled uniformly.

    Attributes
    ----------
    fields
        The annotated images of the dataset.
    weight
        The relative probability that a training example comes from this dataset.
    """

    fields: Sequence[TrainingField]
    weight: float


def prepare_field(
    image: Array, labels: LabelArray, label_offset_px: tuple[float, float] = (0, 0)
) -> TrainingField:
    """Build a `TrainingField` from an `image` and its `labels`, both of shape (rows, columns)."""
    typical_diameter_px = measure_typical_diameter(labels) if labels.any() else _EMPTY_FIELD_DIAMETER_PX
    diameters_px = np.sqrt(4 * np.bincount(labels.ravel()) / np.pi).astype(np.float32)
    border_labels = get_border_pixels(labels)
    diameters_px[border_labels] = np.maximum(diameters_px[border_labels], typical_diameter_px)
    diameters_px[0] = 0
    pyramid: list[Array] = [_normalize_intensity(image, labels)]
    for _ in range(_PYRAMID_LEVEL_COUNT - 1):
        pyramid.append(downsample_mean(pyramid[-1], 2))
    return TrainingField(
        pyramid, labels.astype(np.uint16), diameters_px, typical_diameter_px, label_offset_px
    )


def load_public_datasets(data_directory: Path) -> list[TrainingDataset]:
    """Load the images with nuclei from `data_directory`/NAME/train for each name in `DATASET_WEIGHTS`."""
    datasets = []
    for dataset_name, weight in DATASET_WEIGHTS.items():
        fields = [
            prepare_field(image, labels, _LABEL_OFFSETS_PX.get(dataset_name, (0, 0)))
            for _, image, labels in read_annotated_split(data_directory / dataset_name / "train")
            if labels.any()
        ]
        datasets.append(TrainingDataset(fields, weight))
    return datasets


def sample_field(rng: np.random.Generator, datasets: Sequence[TrainingDataset]) -> TrainingField:
    """Return a random field from `datasets`, which are chosen in proportion to their weights."""
    weights = np.array([dataset.weight for dataset in datasets])
    fields = datasets[rng.choice(len(datasets), p=weights / weights.sum())].fields
    return fields[int(rng.integers(len(fields)))]


def sample_scene(rng: np.random.Generator) -> Scene:
    """Return a random tissue architecture. The densest ones are the most probable."""
    scenes = list(_SCENE_PROBABILITIES)
    return scenes[rng.choice(len(scenes), p=list(_SCENE_PROBABILITIES.values()))]


def simulate_field(simulate_tissue: Callable[[], Tissue]) -> TrainingField:
    """Call `simulate_tissue` until its result contains a nucleus, and return that result as a field."""
    while True:
        tissue = simulate_tissue()
        if tissue.labels.any():
            return prepare_field(tissue.image, tissue.labels)


def _normalize_intensity(image: Array, labels: LabelArray) -> FloatArray:
    """Map the first percentile of `image` to 0, and the median intensity of its nuclei to 1."""
    signal = image.astype(np.float32) - np.float32(np.quantile(image, 0.01))
    nucleus_intensity = np.median(signal[labels > 0]) if labels.any() else 0
    divisor = nucleus_intensity if nucleus_intensity > 0 else signal.max() or 1
    return np.asarray(signal / divisor, np.float32)
