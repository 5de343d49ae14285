"""Quantize a network to 8-bit arithmetic, which nearly halves its inference time on a CPU.

The quantizer of onnxruntime gives a much smaller speedup on these networks, because it retains three
operations that have no fast kernel: a convolution with one input channel, a convolution with 12 output
channels, and upsampling. This module rewrites each of the three as operations that have a fast kernel.
"""

import base64
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from nuclens.core.array_types import Array, FloatArray
from nuclens.core.parallel import count_cores
from nuclens.segmentation.network.model_format import FLOAT_KEY
from nuclens.segmentation.network.runtime import create_session
from nuclens.training.onnx_graph import index_initializers, read_attributes, read_metadata

_MAX_QUANTIZED_WEIGHT = 63
"""The maximum magnitude of a quantized weight. With one more bit, sums would overflow on processors without
VNNI, so results would depend on the CPU."""
_CLIPPED_FRACTION = 2e-5
"""This fraction of the calibration values is clipped at each end of an activation's range."""
_MIN_ACTIVATION_RANGE = 0.1
_KERNEL_CHANNEL_COUNT = 16
"""The fast convolution kernels compute this many output channels at a time."""
_CONTRIB_DOMAIN = "com.microsoft"
_INPUT_NAME = "image"
_OUTPUT_NAME = "maps"
_HEAD_NAME = "head"


@dataclass(frozen=True)
class _QuantizationParameters:
    """The affine mapping `real_value = scale * (uint8_value - zero_point)`."""

    scale: float
    zero_point: int

    @classmethod
    def from_values(cls, activation_values: Array) -> Self:
        lower_quantile, upper_quantile = np.quantile(
            activation_values, [_CLIPPED_FRACTION, 1 - _CLIPPED_FRACTION]
        )
        value_range = max(max(upper_quantile, 0) - min(lower_quantile, 0), _MIN_ACTIVATION_RANGE)
        # Rounding to float16 makes `scale` independent of the least significant bits of the activations.
        scale = float(np.float16(value_range / 255))
        return cls(scale, min(round(-min(lower_quantile, 0) / scale), 255))


def quantize_model(model_bytes: bytes, calibration_images: Sequence[FloatArray]) -> bytes:
    """Convert a floating-point ONNX model to 8-bit arithmetic.

    Parameters
    ----------
    model_bytes
        A serialized model from `export_network`.
    calibration_images
        Contrast-normalized images of shape (rows, columns), on which the activation ranges are measured.

    Returns
    -------
    bytes
        The serialized 8-bit model. Its metadata embeds `model_bytes`, for fine-tuning and for GPUs.
    """
    model = onnx.load_from_string(model_bytes)
    initializers = index_initializers(model.graph)
    builder = _QuantizedGraphBuilder(_sample_activations(model, calibration_images))
    nodes = [node for node in model.graph.node if node.op_type in ("Conv", "Add", "Relu", "Resize")]
    consumers = {node.input[0]: node for node in nodes}
    for node in nodes:
        input_name = node.input[0]
        consumer = consumers.get(node.output[0], onnx.NodeProto())
        # A Relu is fused into this node, because a zero point of 0 clips negative values. A Resize is split
        # between this convolution and the following addition.
        output_name = consumer.output[0] if consumer.op_type in ("Relu", "Resize") else node.output[0]
        if node.op_type == "Add":
            builder.emit_addition(input_name, node.input[1], output_name)
        elif node.op_type == "Conv":
            weight, bias = (
                numpy_helper.to_array(initializers[name]).astype(np.float32) for name in node.input[1:]
            )
            attributes = read_attributes(node)
            stride = attributes["strides"][0]
            padding = attributes["pads"][0]
            if node.output[0] == _OUTPUT_NAME:
                builder.emit_output_convolution(input_name, weight, bias)
            elif consumer.op_type == "Resize":
                builder.emit_upsampling_convolution(input_name, output_name, weight, bias)
            elif input_name == _INPUT_NAME:
                builder.emit_input_convolution(output_name, weight, bias, stride, padding)
            else:
                builder.emit_convolution(input_name, output_name, weight, bias, stride, padding)
    quantized_model = helper.make_model(
        helper.make_graph(builder.nodes, "bytes", model.graph.input, model.graph.output, builder.constants),
        ir_version=model.ir_version,
        opset_imports=[*model.opset_import, helper.make_opsetid(_CONTRIB_DOMAIN, 1)],
    )
    metadata = read_metadata(model) | {FLOAT_KEY: base64.b64encode(model_bytes).decode()}
    helper.set_model_props(quantized_model, metadata)
    return bytes(quantized_model.SerializeToString())


def _sample_activations(model: onnx.ModelProto, images: Sequence[FloatArray]) -> dict[str, Array]:
    """Return a sample of the input and of each layer's output by tensor name, as (positions, channels)."""
    instrumented_model = onnx.ModelProto()
    instrumented_model.CopyFrom(model)
    output_names = [node.output[0] for node in model.graph.node if node.op_type not in ("Cast", "Constant")]
    instrumented_model.graph.output.extend(
        helper.make_empty_tensor_value_info(tensor_name)
        for tensor_name in output_names
        if tensor_name != _OUTPUT_NAME
    )
    session = create_session(instrumented_model.SerializeToString(), count_cores())
    samples_by_tensor: dict[str, list[Array]] = {}
    for image in images:
        batch = np.ascontiguousarray(image)[None, None]
        tensors = [batch, *session.run(output_names, {_INPUT_NAME: batch})]
        for tensor_name, tensor in zip([_INPUT_NAME, *output_names], tensors, strict=True):
            _, channel_count, row_count, _ = tensor.shape
            stride = 3 if row_count > 32 else 1
            samples_by_tensor.setdefault(tensor_name, []).append(
                tensor[0, :, ::stride, ::stride].reshape(channel_count, -1).T
            )
    return {tensor_name: np.concatenate(arrays) for tensor_name, arrays in samples_by_tensor.items()}


class _QuantizedGraphBuilder:
    """Accumulates the nodes and constants of a graph on uint8 tensors in channels-last layout."""

    def __init__(self, activations: Mapping[str, Array]) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[TensorProto] = []
        self._parameters = {
            name: _QuantizationParameters.from_values(activation_values)
            for name, activation_values in activations.items()
        }
        self._channel_means = {
            name: activation_values.mean(0).astype(np.float16)
            for name, activation_values in activations.items()
        }
        self._output_parameters = [
            _QuantizationParameters.from_values(activation_values)
            for activation_values in activations[_OUTPUT_NAME].T
        ]
        self._column_upsampled_names: set[str] = set()

    def emit_input_convolution(
        self, output_name: str, weight: FloatArray, bias: FloatArray, stride: int, padding: int
    ) -> None:
        """Emit the first layer as a space-to-depth transform and a convolution of `stride`**2 channels."""
        scale, zero_point = self._get_parameter_arrays(_INPUT_NAME)
        quantized_name = self._emit_node("QuantizeLinear", [_INPUT_NAME, scale, zero_point])
        padded_name = self._emit_node(
            "Pad", [quantized_name, np.tile([0, 0, padding, padding], 2), zero_point]
        )
        row_count = self._emit_node("Shape", [padded_name], start=2, end=3)
        block_row_count = self._emit_node("Div", [row_count, np.array([stride])])
        block_shape = self._emit_node(
            "Concat", [np.array([1]), block_row_count, np.array([stride, -1, stride])], axis=0
        )
        blocks_name = self._emit_node("Reshape", [padded_name, block_shape])
        transposed_name = self._emit_node("Transpose", [blocks_name], perm=[0, 1, 3, 2, 4])
        packed_name = self._emit_node("Reshape", [transposed_name, np.array([0, 0, 0, -1])])
        self._parameters[packed_name] = self._parameters[_INPUT_NAME]
        self._channel_means[packed_name] = self._channel_means[_INPUT_NAME].repeat(stride**2)
        kernel_size = weight.shape[2] // stride
        weight = weight.reshape(-1, kernel_size, stride, kernel_size, stride).transpose(0, 2, 4, 1, 3)
        self.emit_convolution(
            packed_name, output_name, weight.reshape(-1, stride**2, kernel_size, kernel_size), bias
        )

    def emit_convolution(
        self,
        input_name: str,
        output_name: str,
        weight: FloatArray,
        bias: FloatArray,
        stride: int = 1,
        padding: int = 0,
    ) -> None:
        """Emit a convolution whose weights are quantized symmetrically for each output channel."""
        scales = np.maximum(np.abs(weight).max((1, 2, 3)), 1e-8) / np.float32(_MAX_QUANTIZED_WEIGHT)
        quantized_weight = np.rint(weight / scales[:, None, None, None])
        # Without this bias correction, the rounding errors would shift the mean of each output channel.
        rounding_errors = weight - quantized_weight * scales[:, None, None, None]
        bias = bias + rounding_errors.sum((2, 3)) @ self._channel_means[input_name]
        quantized_bias = np.rint(bias / scales / self._parameters[input_name].scale).astype(np.int32)
        inputs: list[str | Array] = [
            input_name,
            *self._get_parameter_arrays(input_name),
            quantized_weight.astype(np.int8),
            scales,
            np.zeros(len(scales), np.int8),
            *self._get_parameter_arrays(output_name),
            quantized_bias,
        ]
        self._emit_node(
            "QLinearConv",
            inputs,
            output_name,
            domain=_CONTRIB_DOMAIN,
            channels_last=1,
            strides=[stride] * 2,
            pads=[padding] * 4,
        )

    def emit_upsampling_convolution(
        self, input_name: str, output_name: str, weight: FloatArray, bias: FloatArray
    ) -> None:
        """Emit a convolution that duplicates its channels, which doubles the columns in channels-last layout.

        `emit_addition` completes the upsampling by doubling the rows.
        """
        self.emit_convolution(
            input_name, output_name, np.concatenate([weight] * 2), np.concatenate([bias] * 2)
        )
        self._column_upsampled_names.add(output_name)

    def emit_addition(self, first_name: str, second_name: str, output_name: str) -> None:
        """Emit an addition. If `second_name` is a column-upsampled tensor, it is broadcast over row pairs."""

        def emit_sum(first_operand: str, second_operand: str, sum_name: str = "") -> str:
            inputs: list[str | Array] = [
                first_operand,
                *self._get_parameter_arrays(first_name),
                second_operand,
                *self._get_parameter_arrays(second_name),
                *self._get_parameter_arrays(output_name),
            ]
            return self._emit_node("QLinearAdd", inputs, sum_name, domain=_CONTRIB_DOMAIN)

        if second_name not in self._column_upsampled_names:
            emit_sum(first_name, second_name, output_name)
            return
        coarse_rows = self._emit_node("Reshape", [second_name, np.array([0, 0, 1, -1])])
        leading_shape = self._emit_node("Shape", [second_name], end=2)
        row_pair_shape = self._emit_node("Concat", [leading_shape, np.array([2, -1])], axis=0)
        row_pairs = self._emit_node("Reshape", [first_name, row_pair_shape])
        summed_pairs = emit_sum(row_pairs, coarse_rows)
        self._emit_node("Reshape", [summed_pairs, self._emit_node("Shape", [first_name])], output_name)

    def emit_output_convolution(self, input_name: str, weight: FloatArray, bias: FloatArray) -> None:
        """Emit the last layer, with a separate scale and zero point for each output channel.

        The scales and zero points are folded into `weight` and `bias`, whose output channels are padded to a
        multiple of `_KERNEL_CHANNEL_COUNT`.
        """
        scales = np.array([parameters.scale for parameters in self._output_parameters], np.float32)
        zero_points = np.array([parameters.zero_point for parameters in self._output_parameters], np.uint8)
        channel_count = len(bias)
        channel_padding = (0, -channel_count % _KERNEL_CHANNEL_COUNT)
        self._parameters[_HEAD_NAME] = _QuantizationParameters(scale=1, zero_point=0)
        padded_weight = np.pad(weight / scales[:, None, None, None], [channel_padding, *[(0, 0)] * 3])
        padded_bias = np.pad(bias / scales + zero_points, channel_padding)
        self.emit_convolution(input_name, _HEAD_NAME, padded_weight, padded_bias)
        channels_first_name = self._emit_node("Transpose", [_HEAD_NAME], perm=[0, 3, 1, 2])
        starts, ends, axes = np.array([[0], [channel_count], [1]])
        unpadded_name = self._emit_node("Slice", [channels_first_name, starts, ends, axes])
        self._emit_node("DequantizeLinear", [unpadded_name, scales, zero_points], _OUTPUT_NAME, axis=1)

    def _get_parameter_arrays(self, tensor_name: str) -> tuple[Array, Array]:
        parameters = self._parameters[tensor_name]
        return np.array(parameters.scale, np.float32), np.array(parameters.zero_point, np.uint8)

    def _emit_node(
        self, operator: str, inputs: Sequence[str | Array], output_name: str = "", **attributes: Any
    ) -> str:
        """Append a node, and return the name of its output. Arrays in `inputs` become graph constants."""
        output_name = output_name or f"{operator}{len(self.nodes)}"
        input_names = []
        for operand in inputs:
            if isinstance(operand, str):
                input_names.append(operand)
            else:
                constant_name = f"constant{len(self.constants)}"
                self.constants.append(numpy_helper.from_array(operand, constant_name))
                input_names.append(constant_name)
        self.nodes.append(helper.make_node(operator, input_names, [output_name], **attributes))
        return output_name
