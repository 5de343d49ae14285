"""Export a torch network in the ONNX format that inference loads."""

import io
import warnings

import onnx
import torch
from torch import nn

from nuclens.segmentation.network.model_format import FORMAT_KEY, FORMAT_VERSION, KIND_KEY


def export_network(network: nn.Module, kind: str) -> bytes:
    """Return `network` as a serialized ONNX model with float16 weights and a dynamic image size.

    `kind`, which is "outlines" or "sizes", is stored in the metadata with the format version.
    """
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        # The deprecated exporter is used because the dynamo exporter writes local source paths into the file.
        warnings.simplefilter("ignore", DeprecationWarning)
        torch.onnx.export(
            network,
            (torch.zeros(1, 1, 64, 64),),
            buffer,  # type: ignore[arg-type]
            input_names=["image"],
            output_names=["maps"],
            dynamic_axes={"image": {2: "rows", 3: "columns"}},
            opset_version=17,
            dynamo=False,
        )
    model = onnx.load_from_string(buffer.getvalue())
    # float16 halves the file size. onnxruntime evaluates the casts to float32 once, when it loads the model.
    for initializer in model.graph.initializer:
        float_name = initializer.name
        float16_weights = onnx.numpy_helper.to_array(initializer).astype("float16")
        initializer.CopyFrom(onnx.numpy_helper.from_array(float16_weights, f"{float_name}.half"))
        cast_node = onnx.helper.make_node("Cast", [initializer.name], [float_name], to=onnx.TensorProto.FLOAT)
        model.graph.node.insert(0, cast_node)
    onnx.helper.set_model_props(model, {FORMAT_KEY: str(FORMAT_VERSION), KIND_KEY: kind})
    return bytes(model.SerializeToString())
