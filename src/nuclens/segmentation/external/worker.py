"""A script that runs one external method. It requires only Python 3.9, NumPy and the method's package.

    python worker.py METHOD PACKAGE MODEL_PATH

An empty MODEL_PATH selects the pretrained model. The script loads the model and writes one JSON line with the
package's "version". Each JSON line on standard input then specifies the path of an .npy image, which the
script overwrites with its labels before it replies with an empty object. A failure is reported under the key
"error", or under "missing" if a module is not installed.
"""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Callable
from importlib import import_module
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

import numpy as np


def load_stardist(model_path: str | None) -> Callable[..., Any]:
    """Return StarDist's segmentation function, with the model in `model_path` or the pretrained model."""
    models = import_module("stardist.models")
    normalize_image = import_module("csbdeep.utils").normalize
    if model_path:
        model_directory = Path(model_path)
        if not list(model_directory.glob("*.h5")):  # StarDist would continue with random weights.
            raise FileNotFoundError(f"{model_path} contains no .h5 weights")
        network = models.StarDist2D(None, model_directory.name, str(model_directory.parent))
    else:
        network = models.StarDist2D.from_pretrained("2D_versatile_fluo")
    return lambda image, pixel_size_um, diameter_px: network.predict_instances(
        normalize_image(image, 1, 99.8)
    )[0]


def load_cellpose(model_path: str | None) -> Callable[..., Any]:
    """Return Cellpose's segmentation function, with the weights in `model_path` or the pretrained model."""
    models = import_module("cellpose.models")
    model_options = {"pretrained_model": model_path} if model_path else {}
    evaluation_options = {}
    if hasattr(models, "Cellpose"):  # Cellpose 4 removed the `Cellpose` class.
        network = (
            models.CellposeModel(gpu=True, **model_options) if model_path else models.Cellpose(True, "nuclei")
        )
        evaluation_options["channels"] = [0, 0]
    else:  # bfloat16 is very slow on CPUs.
        network = models.CellposeModel(gpu=True, use_bfloat16=False, **model_options)

    def segment_image(image: Any, pixel_size_um: float | None, diameter_px: float | None) -> Any:
        return network.eval(image, diameter=diameter_px, **evaluation_options)[0]

    return segment_image


def load_mesmer(model_path: str | None) -> Callable[..., Any]:
    """Return Mesmer's segmentation function, with the Keras model `model_path` or the pretrained model."""
    mesmer_class = import_module("deepcell.applications").Mesmer
    if model_path:
        network = mesmer_class(model=import_module("tensorflow").keras.models.load_model(model_path))
    else:
        network = mesmer_class()

    def segment_image(image: Any, pixel_size_um: float | None, diameter_px: float | None) -> Any:
        channels = np.stack([image, np.zeros_like(image)], axis=-1)  # Mesmer requires a membrane channel.
        return network.predict(channels[None], image_mpp=pixel_size_um, compartment="nuclear")

    return segment_image


def load_instanseg(model_path: str | None) -> Callable[..., Any]:
    """Return InstanSeg's segmentation function, with the TorchScript `model_path` or the pretrained model."""
    model = import_module("torch").jit.load(model_path) if model_path else "single_channel_nuclei"
    network = import_module("instanseg").InstanSeg(model, verbosity=0)
    return lambda image, pixel_size_um, diameter_px: network.eval_small_image(
        image[None], pixel_size_um, target="nuclei", return_image_tensor=False
    )


MODEL_LOADERS = {
    "stardist": load_stardist,
    "cellpose": load_cellpose,
    "mesmer": load_mesmer,
    "instanseg": load_instanseg,
}


def find_version(package: str) -> str:
    """Return the version of the distribution that provides `package`. Python 3.9 has no equivalent API."""
    for distribution in distributions():
        top_level_names = (distribution.read_text("top_level.txt") or "").split()
        if package in (top_level_names or [Path(file.parts[0]).stem for file in distribution.files or []]):
            return distribution.version
    raise ModuleNotFoundError(f"no installed distribution provides {package}")


def serve_requests(method: str, package: str, model_path: str | None) -> None:
    """Load the model of `method`, then process requests until standard input is closed."""
    with os.fdopen(os.dup(1), "w", buffering=1) as reply_stream:
        os.dup2(2, 1)  # The packages print to stdout, which would corrupt the replies.

        def send_reply(reply: dict[str, str]) -> None:
            reply_stream.write(json.dumps(reply) + "\n")

        def send_error(error: Exception) -> None:
            error_key = "missing" if isinstance(error, ModuleNotFoundError) else "error"
            send_reply({error_key: str(error) or type(error).__name__})

        try:
            segment_image = MODEL_LOADERS[method](model_path)
            send_reply({"version": find_version(package)})
        except Exception as error:  # noqa: BLE001  The parent process reports the error.
            send_error(error)
            # Block until EOF. Otherwise, the parent could detect and report the exit before it reads the
            # error reply.
            sys.stdin.read()
            return
        for line in sys.stdin:
            try:
                request = json.loads(line)
                image = np.load(request["path"])
                labels = segment_image(image, request["pixel_size_um"], request["diameter_px"])
                np.save(request["path"], np.asarray(labels).astype(np.int32).reshape(image.shape))
                send_reply({})
            except Exception as error:  # noqa: BLE001  The parent process reports the error.
                send_error(error)


if __name__ == "__main__":
    serve_requests(sys.argv[1], sys.argv[2], sys.argv[3] or None)
