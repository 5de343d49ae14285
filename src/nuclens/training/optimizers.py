"""The optimizers: Muon (Jordan et al. 2024) for the hidden convolutions, and AdamW for other parameters."""

import torch
from torch import Tensor, nn

_MOMENTUM = 0.95
_GRADIENT_WEIGHT = 0.05
"""The weight of each new gradient in the moving average, which is the complement of `_MOMENTUM`."""
_NEWTON_SCHULZ_ITERATION_COUNT = 5


class _Muon(torch.optim.Optimizer):
    """Nesterov momentum with an orthogonalized update, whose singular values are all close to 1.

    `torch.optim.Muon` accepts only 2D parameters, and computes in bfloat16, which is slow on most CPUs.
    """

    def __init__(self, weights: list[nn.Parameter], lr: float, weight_decay: float) -> None:
        super().__init__(weights, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for parameter_group in self.param_groups:
            for weight in parameter_group["params"]:
                momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
                momentum.lerp_(weight.grad, _GRADIENT_WEIGHT)
                update = _orthogonalize_matrix(weight.grad.lerp(momentum, _MOMENTUM).reshape(len(weight), -1))
                weight.mul_(1 - parameter_group["lr"] * parameter_group["weight_decay"])
                weight.sub_(update.reshape(weight.shape) * parameter_group["lr"])


def _orthogonalize_matrix(matrix: Tensor) -> Tensor:
    """Approximately orthogonalize `matrix` by Newton-Schulz iteration with Muon's published coefficients."""
    matrix = matrix / (matrix.square().sum().sqrt() + 1e-12)
    for _ in range(_NEWTON_SCHULZ_ITERATION_COUNT):
        gram_matrix = matrix @ matrix.T
        matrix = 3.4445 * matrix + (2.0315 * gram_matrix @ gram_matrix - 4.775 * gram_matrix) @ matrix
    return matrix


def create_optimizers(network: nn.Module, *, is_capturable: bool) -> list[torch.optim.Optimizer]:
    """Return a Muon and an AdamW optimizer that together update every parameter of `network`.

    Muon updates the convolution kernels, except those of the input layer and of `network.head`. If
    `is_capturable` is true, the steps can be captured in a CUDA graph.
    """
    hidden_kernels = []
    other_parameters = []
    for name, parameter in network.named_parameters():
        if parameter.ndim == 4 and parameter.shape[1] > 1 and not name.startswith("head"):
            hidden_kernels.append(parameter)
        else:
            other_parameters.append(parameter)
    return [
        _Muon(hidden_kernels, lr=0.015, weight_decay=0.02),
        torch.optim.AdamW(other_parameters, lr=0.005, weight_decay=0.01, capturable=is_capturable),
    ]
