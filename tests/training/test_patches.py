import numpy as np
import pytest
from helpers import draw_discs

from nuclens import simulate_tissue
from nuclens.training.datasets import prepare_field
from nuclens.training.examples import ExamplePlane, create_example
from nuclens.training.patches import join_patches, paste_nuclei, sample_patch


@pytest.mark.parametrize("scale", [0.2, 0.55, 1, 1.7])
def test_example_aligns_image_and_labels(scale):
    side_px = round(100 / scale)
    image, labels = draw_discs((side_px, side_px), [(side_px / 2, side_px / 2)], 20 / scale, noise=0)
    field = prepare_field((image - np.float32(200)) / 1000, labels)
    offsets_px = []
    for seed in range(30):
        rng = np.random.default_rng(seed)
        example = create_example(rng, sample_patch(rng, field, scale), severity=None)
        if example[ExamplePlane.FOREGROUND].sum() > 250:  # Scan padding hides the nucleus of some examples.
            image_centroid = np.argwhere(example[ExamplePlane.IMAGE] > 0.7).mean(0)
            label_centroid = np.argwhere(example[ExamplePlane.FOREGROUND] > 0.5).mean(0)
            offsets_px.append(image_centroid - label_centroid)
    assert len(offsets_px) >= 25
    assert np.median(np.abs(offsets_px)) < 0.15


@pytest.mark.parametrize("combine_patches", [join_patches, paste_nuclei])
def test_composite_patch_has_diameters_of_both_scales(combine_patches):
    labels = simulate_tissue((300, 300), diameter_px=16, scene="lymphoid", seed=1).labels
    field = prepare_field((labels > 0).astype(np.float32), labels)
    rng = np.random.default_rng(0)
    patch = combine_patches(rng, sample_patch(rng, field, 0.8), sample_patch(rng, field, 3))
    diameters_px = patch.diameters_px[patch.labels[patch.labels > 0]] / field.typical_diameter_px
    assert np.median(diameters_px[diameters_px < 1.4]) == pytest.approx(0.8, rel=0.2)
    assert np.median(diameters_px[diameters_px > 1.4]) == pytest.approx(3, rel=0.2)
    assert np.median(patch.image[patch.labels > 0]) > 0.5
