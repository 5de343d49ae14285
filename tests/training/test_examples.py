from dataclasses import replace
from itertools import islice, product

import numpy as np
import pytest
from helpers import compute_f1, draw_discs

from nuclens.segmentation.network.label_decoder import decode_labels
from nuclens.segmentation.network.presets import NETWORK_PRESETS
from nuclens.training.datasets import TrainingDataset, prepare_field
from nuclens.training.examples import EXAMPLE_SHAPE, ExamplePlane, compute_centroid_vectors, create_example
from nuclens.training.mixture import Category, generate_examples
from nuclens.training.patches import sample_patch


@pytest.mark.parametrize("preset", NETWORK_PRESETS.values())
def test_exact_targets_decode_to_original_labels(torch, tissue, preset):
    vectors = compute_centroid_vectors(tissue.labels)
    maps = np.stack([np.where(tissue.labels, 5, -5), *vectors]).astype(np.float32)
    packed_maps = torch.pixel_unshuffle(torch.from_numpy(maps), 2).numpy()
    assert compute_f1(tissue.labels, decode_labels(packed_maps, tissue.labels.shape, preset)[0], 0.9) > 0.95


def test_unannotated_nuclei_do_not_affect_loss(torch):
    from nuclens.training.losses import compute_outline_loss

    centers = [(20 + 32 * row, 20 + 32 * column) for row in range(6) for column in range(8)]
    image, labels = draw_discs((200, 264), centers, 17, noise=0.01)
    annotated_mask = labels == 20
    field = replace(
        prepare_field(image, labels * annotated_mask), annotated_mask=annotated_mask.astype(np.uint8)
    )
    for seed in range(12):
        rng = np.random.default_rng(seed)
        example = create_example(rng, sample_patch(rng, field, 1), severity=None)
        network_output = torch.zeros((1, 16, 80, 80), requires_grad=True)
        compute_outline_loss(network_output, torch.from_numpy(example)[None]).backward()
        has_gradient = torch.pixel_shuffle(network_output.grad, 2)[0].any(0).numpy()
        unlabeled_nucleus_mask = (example[ExamplePlane.IMAGE] > 0.9) & (example[ExamplePlane.FOREGROUND] == 0)
        assert unlabeled_nucleus_mask.sum() > 100
        assert (unlabeled_nucleus_mask & has_gradient).sum() < 10
        assert has_gradient[example[ExamplePlane.DIAMETER] > 0].all()


@pytest.mark.parametrize("category", Category)
def test_examples_with_artifacts_have_valid_planes(tissue, category):
    datasets = [TrainingDataset([prepare_field(tissue.image, tissue.labels)], 1)]
    examples = np.stack(
        list(islice(generate_examples(np.random.default_rng(0), datasets, category, True), 8))
    )
    assert examples.shape[1:] == EXAMPLE_SHAPE
    assert np.abs(examples[:, ExamplePlane.IMAGE]).max() <= 2
    is_nucleus = examples[:, ExamplePlane.DIAMETER] > 0
    assert is_nucleus.any() == (category is not Category.BACKGROUND)
    assert ((examples[:, ExamplePlane.FOREGROUND] > 0.5) == is_nucleus).mean() > 0.95


@pytest.mark.parametrize(
    ("flips_rows", "flips_columns", "transposes"), list(product([False, True], repeat=3))
)
def test_transformed_vectors_equal_vectors_of_transformed_labels(
    torch, tissue, flips_rows, flips_columns, transposes
):
    from nuclens.training.replay_buffer import transform_batch

    labels = tissue.labels[: EXAMPLE_SHAPE[1], : EXAMPLE_SHAPE[2]]
    example = np.zeros(EXAMPLE_SHAPE, np.float32)
    vector_planes = [ExamplePlane.ROW_VECTOR, ExamplePlane.COLUMN_VECTOR]
    example[ExamplePlane.IMAGE] = labels
    example[vector_planes] = compute_centroid_vectors(labels)
    example = transform_batch(torch.from_numpy(example)[None], flips_rows, flips_columns, transposes)[
        0
    ].numpy()
    expected_vectors = compute_centroid_vectors(example[ExamplePlane.IMAGE].astype(np.int32))
    np.testing.assert_allclose(example[vector_planes], expected_vectors, atol=1e-5)
