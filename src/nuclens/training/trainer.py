"""The optimizer step of one network, on the CPU or on a CUDA GPU."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from nuclens.training.examples import ExamplePlane
from nuclens.training.optimizers import create_optimizers

type LossFunction = Callable[[Tensor, Tensor], Tensor]


def get_training_device() -> torch.device:
    """Return the CUDA device if one is available, and otherwise the CPU."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


class Trainer:
    """Updates `network`, which is moved to the training device, to minimize `compute_loss`.

    These networks are so small that kernel launches would dominate a step on a GPU. The first step is
    therefore captured as a CUDA graph, and all batches must have the same shape.

    Attributes
    ----------
    network, optimizers
        The objects whose state a checkpoint must store.
    loss_sum
        The sum of the losses of all steps, which the caller may reset.
    """

    def __init__(self, network: nn.Module, compute_loss: LossFunction) -> None:
        self._device = get_training_device()
        self.network = network.train().to(self._device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.optimizers = create_optimizers(network, is_capturable=self._device.type == "cuda")
        self.loss_sum = torch.zeros((), device=self._device)
        self._compute_loss = compute_loss
        self._learning_rate_factor = torch.zeros((), device=self._device)
        self._batch = torch.empty(0, device=self._device)
        self._stream = torch.cuda.Stream() if self._device.type == "cuda" else None  # type: ignore[no-untyped-call]
        self._graph: torch.cuda.CUDAGraph | None = None

    def run_step(self, batch: Tensor, learning_rate_factor: float) -> None:
        """Update the weights on a `batch` of examples, at `learning_rate_factor` times the base rates.

        On a GPU, the step runs asynchronously on this trainer's stream, so that trainers run concurrently.
        Call `wait_for_step` before reading the weights or `loss_sum`.
        """
        self.wait_for_step()
        self._batch.resize_(batch.shape).copy_(batch)
        self._learning_rate_factor.fill_(learning_rate_factor)
        if not self._stream:
            self._update_weights()
            return
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            if self._graph:
                self._graph.replay()
                return
            # This eager step allocates the optimizers' state and selects the convolution algorithms.
            with torch.backends.cudnn.flags(enabled=True, benchmark=True):
                self._update_weights()
                self.network.zero_grad()
                self._graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(self._graph, stream=self._stream, capture_error_mode="thread_local"):
                    self._update_weights()

    def wait_for_step(self) -> None:
        """Block until the last step is complete."""
        if self._stream:
            self._stream.synchronize()

    def _update_weights(self) -> None:
        self.network.zero_grad()
        images = self._batch[:, ExamplePlane.IMAGE, None].contiguous(memory_format=torch.channels_last)
        with torch.autocast(self._device.type, torch.bfloat16, enabled=images.is_cuda, cache_enabled=False):
            network_output = self.network(images)
        loss = self._compute_loss(network_output.float(), self._batch)
        loss.backward()  # type: ignore[no-untyped-call]
        self.loss_sum += loss.detach()
        for optimizer in self.optimizers:
            for parameter_group in optimizer.param_groups:
                parameter_group["lr"] = self._learning_rate_factor * optimizer.defaults["lr"]
            optimizer.step()
