"""The architectures of the outline network and the size network.

Neither network has a full-resolution layer, because such layers would dominate the run time on a CPU. Other
architectures of the same cost were no more accurate. The attribute names of the modules are stored as keys
in checkpoints and as node names in ONNX files, so renaming an attribute invalidates existing checkpoints.
"""

from itertools import pairwise

from torch import Tensor, nn
from torch.nn import functional

from nuclens.segmentation.network.model_format import MAP_COUNT, SIZE_BINS_LOG2

_PIXELS_PER_OUTPUT_POSITION = 4


def _build_conv_layer(
    in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1
) -> nn.Module:
    padding = (kernel_size - stride + 1) // 2
    convolution = nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels))


class _EncoderStage(nn.Module):
    """A strided convolution that is followed by `depth` residual convolutions."""

    def __init__(
        self, in_channels: int, out_channels: int, depth: int, kernel_size: int = 3, stride: int = 2
    ) -> None:
        super().__init__()
        self.entry = _build_conv_layer(in_channels, out_channels, kernel_size, stride)
        self.layers = nn.ModuleList(_build_conv_layer(out_channels, out_channels) for _ in range(depth))

    def forward(self, features: Tensor) -> Tensor:
        features = functional.relu(self.entry(features))
        for layer in self.layers:
            features = functional.relu(features + layer(features))
        return features


class _DecoderStage(nn.Module):
    """A stage that upsamples coarse features by 2, adds the skip connection, and convolves the sum."""

    def __init__(self, coarse_channels: int, fine_channels: int) -> None:
        super().__init__()
        self.reduce = _build_conv_layer(coarse_channels, fine_channels, kernel_size=1)
        self.mix = _build_conv_layer(fine_channels, fine_channels)

    def forward(self, coarse_features: Tensor, fine_features: Tensor) -> Tensor:
        upsampled_features = functional.interpolate(self.reduce(coarse_features), scale_factor=2)
        return functional.relu(self.mix(fine_features + upsampled_features))


class OutlineNetwork(nn.Module):
    """A U-Net that predicts the maps that `model_format` describes.

    Parameters
    ----------
    widths
        The number of channels at each level, from the finest to the coarsest.
    depths
        The number of residual convolutions at each level.
    """

    def __init__(self, widths: tuple[int, ...], depths: tuple[int, ...]) -> None:
        super().__init__()
        # The construction order determines which random numbers initialize each stage.
        later_stages = [
            _EncoderStage(*channels, depth)
            for channels, depth in zip(pairwise(widths), depths[1:], strict=True)
        ]
        self.down = nn.ModuleList([_EncoderStage(1, widths[0], depths[0], kernel_size=6), *later_stages])
        self.up = nn.ModuleList(_DecoderStage(*channels) for channels in pairwise(reversed(widths)))
        self.head = nn.Conv2d(widths[0], MAP_COUNT * _PIXELS_PER_OUTPUT_POSITION, 1)

    def forward(self, features: Tensor) -> Tensor:
        """Map (batch, 1, rows, columns) to (batch, 16, rows / 2, columns / 2), in `pixel_shuffle` order."""
        skip_connections = []
        for encoder_stage in self.down:
            features = encoder_stage(features)
            skip_connections.append(features)
        for decoder_stage, skip_features in zip(self.up, reversed(skip_connections[:-1]), strict=True):
            features = decoder_stage(features, skip_features)
        output: Tensor = self.head(features)
        return output


class SizeNetwork(nn.Module):
    """A network that classifies the nucleus diameter in each cell of 8 x 8 pixels."""

    def __init__(self) -> None:
        super().__init__()
        self.fine = nn.Sequential(_EncoderStage(1, 16, 1, kernel_size=8, stride=4), _EncoderStage(16, 32, 1))
        self.coarse = _EncoderStage(32, 48, 3)
        self.merge = _DecoderStage(48, 32)
        self.head = nn.Conv2d(32, 1 + len(SIZE_BINS_LOG2), 1)

    def forward(self, image: Tensor) -> Tensor:
        """Map (batch, 1, rows, columns) to logits of shape (batch, 1 + bins, rows / 8, columns / 8).

        Channel 0 is the class of cells that contain no nucleus in any size bin.
        """
        fine_features = self.fine(image)
        logits: Tensor = self.head(self.merge(self.coarse(fine_features), fine_features))
        return logits
