"""Load an ONNX model as a trainable torch module, so that fine-tuning requires no checkpoint."""

from typing import Any

import onnx
import torch
from onnx import numpy_helper
from torch import Tensor, nn
from torch.nn import functional

from nuclens.core.errors import UsageError
from nuclens.segmentation.network.model_format import METHOD_KEY

_SUPPORTED_OPERATORS = {"Conv", "Relu", "Add", "Resize", "Constant", "Cast"}


def index_initializers(graph: onnx.GraphProto) -> dict[str, onnx.TensorProto]:
    """Return the initializers of `graph` indexed by name, and also by the output name of their Cast node."""
    initializers = {initializer.name: initializer for initializer in graph.initializer}
    cast_nodes = [node for node in graph.node if node.op_type == "Cast"]
    return initializers | {node.output[0]: initializers[node.input[0]] for node in cast_nodes}


def read_attributes(node: onnx.NodeProto) -> dict[str, Any]:
    """Return the attributes of `node` as Python values, by name."""
    return {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}


def read_metadata(model: onnx.ModelProto) -> dict[str, str]:
    """Return the metadata properties of `model`, by key."""
    return {entry.key: entry.value for entry in model.metadata_props}


class OnnxModule(nn.Module):
    """A torch module that evaluates an ONNX graph, with trainable convolutions.

    The export folds batch normalization into the convolutions, so a small training set cannot distort the
    normalization statistics.

    Parameters
    ----------
    model_bytes
        A serialized floating-point model from `export_network`.

    Raises
    ------
    UsageError
        If the model contains an unsupported operator.
    """

    def __init__(self, model_bytes: bytes) -> None:
        super().__init__()
        self._model = onnx.load_from_string(model_bytes)
        graph = self._model.graph
        if unsupported_operators := {node.op_type for node in graph.node} - _SUPPORTED_OPERATORS:
            raise UsageError(
                f"The model contains a {unsupported_operators.pop()} operator, which cannot be trained. "
                "Pass another --model."
            )
        self._initializers = index_initializers(graph)
        self._convolutions = {
            node.output[0]: self._load_convolution(node) for node in graph.node if node.op_type == "Conv"
        }
        # These attributes register the parameters. `create_optimizers` identifies the output layer by name.
        *hidden_layers, self.head = self._convolutions.values()
        self.hidden_layers = nn.ModuleList(hidden_layers)

    def forward(self, image: Tensor) -> Tensor:
        """Evaluate the graph on `image`, of shape (batch, 1, rows, columns)."""
        activations = {"image": image}
        for node in self._model.graph.node:
            inputs = [activations[name] for name in node.input if name in activations]
            output_name = node.output[0]
            match node.op_type:
                case "Conv":
                    activations[output_name] = self._convolutions[output_name](*inputs)
                case "Relu":
                    activations[output_name] = functional.relu(inputs[0])
                case "Add":
                    activations[output_name] = inputs[0] + inputs[1]
                case "Resize":
                    activations[output_name] = functional.interpolate(inputs[0], scale_factor=2)
        return activations["maps"]

    def serialize_model(self, method: str | None = None) -> bytes:
        """Return the ONNX model with the current weights, and with any `method` in its metadata."""
        if method:
            onnx.helper.set_model_props(self._model, read_metadata(self._model) | {METHOD_KEY: method})
        for node in self._model.graph.node:
            if layer := self._convolutions.get(node.output[0]):
                for initializer_name, parameter in zip(node.input[1:], layer.parameters(), strict=True):
                    initializer = self._initializers[initializer_name]
                    stored_dtype = numpy_helper.to_array(initializer).dtype
                    parameter_array = parameter.detach().cpu().numpy().astype(stored_dtype)
                    initializer.CopyFrom(numpy_helper.from_array(parameter_array, initializer.name))
        return bytes(self._model.SerializeToString())

    def _load_convolution(self, node: onnx.NodeProto) -> nn.Conv2d:
        attributes = read_attributes(node)
        weight, bias = (
            torch.tensor(numpy_helper.to_array(self._initializers[name])) for name in node.input[1:]
        )
        layer = nn.Conv2d(
            in_channels=weight.shape[1] * attributes["group"],
            out_channels=len(weight),
            kernel_size=attributes["kernel_shape"],
            stride=attributes["strides"],
            padding=attributes["pads"][0],
            groups=attributes["group"],
        )
        layer.load_state_dict({"weight": weight, "bias": bias})
        return layer
