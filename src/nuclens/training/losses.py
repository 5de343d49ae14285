"""The loss functions of the networks. Each takes a network's output and its batch of examples."""

import torch
from torch import Tensor
from torch.nn import functional

from nuclens.segmentation.network.model_format import (
    COLUMN_VECTOR_MAP,
    DIAMETER_MAP,
    FOREGROUND_MAP,
    REFERENCE_DIAMETER_PX,
    ROW_VECTOR_MAP,
    SIZE_BINS_LOG2,
    SIZE_CELL_PX,
)
from nuclens.training.examples import ExamplePlane

_MIN_ANNOTATED_FRACTION = 0.05
"""A lower bound on the annotated fraction, which limits the loss weights of a sparsely annotated example."""
_VECTOR_LOSS_WEIGHT = 2
_DIAMETER_LOSS_WEIGHT = 0.25


def compute_outline_loss(network_output: Tensor, batch: Tensor) -> Tensor:
    """Return the cross-entropy of the foreground plus the Charbonnier losses of the vectors and diameters.

    The diameter term is omitted for a network without a diameter map.
    """
    maps = functional.pixel_shuffle(network_output, 2)
    diameters_px = batch[:, ExamplePlane.DIAMETER]
    annotated_mask = batch[:, ExamplePlane.ANNOTATED]
    annotated_fractions = annotated_mask.mean((1, 2), keepdim=True).clamp(min=_MIN_ANNOTATED_FRACTION)
    annotation_weights = annotated_mask / annotated_fractions.sqrt()
    # The pixels of a smaller nucleus have a larger weight, because the scores count every nucleus equally.
    relative_diameters = diameters_px.clamp(min=1) / REFERENCE_DIAMETER_PX
    size_weights = (diameters_px > 0) / relative_diameters.clamp(min=0.5)
    foreground_loss = functional.binary_cross_entropy_with_logits(
        maps[:, FOREGROUND_MAP],
        batch[:, ExamplePlane.FOREGROUND],
        annotation_weights * (1 + 0.3 * size_weights),
    )
    row_errors = maps[:, ROW_VECTOR_MAP] - batch[:, ExamplePlane.ROW_VECTOR]
    column_errors = maps[:, COLUMN_VECTOR_MAP] - batch[:, ExamplePlane.COLUMN_VECTOR]
    vector_errors = (row_errors.square() + column_errors.square() + 0.04).sqrt()
    nucleus_losses = _VECTOR_LOSS_WEIGHT * size_weights * vector_errors
    if maps.shape[1] > DIAMETER_MAP:
        diameter_errors = ((maps[:, DIAMETER_MAP] - relative_diameters.log2()).square() + 0.04).sqrt()
        nucleus_losses = nucleus_losses + _DIAMETER_LOSS_WEIGHT * (diameters_px > 0) * diameter_errors
    return foreground_loss + (annotation_weights * nucleus_losses).mean()


def compute_size_loss(network_output: Tensor, batch: Tensor) -> Tensor:
    """Return the cross-entropy with the area fraction of each cell that the nuclei of each size bin cover."""
    diameters_log2 = batch[:, ExamplePlane.DIAMETER, None, ::2, ::2].clamp(min=1).log2()
    bins_log2 = float(SIZE_BINS_LOG2[0]) + 0.5 * torch.arange(len(SIZE_BINS_LOG2), device=batch.device)
    bin_weights = (1 - 2 * (diameters_log2 - bins_log2[:, None, None]).abs()).clamp(min=0)
    bin_fractions = functional.avg_pool2d(bin_weights, SIZE_CELL_PX // 2)
    target = torch.cat([1 - bin_fractions.sum(1, keepdim=True), bin_fractions], 1)
    return -(target * network_output.log_softmax(1)).sum(1).mean()
