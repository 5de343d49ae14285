"""Loading and running ONNX models with onnxruntime.

In CPU benchmarks, neither OpenVINO nor ncnn was faster.
"""

import base64
import hashlib
import io
import logging
import threading
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, redirect_stdout
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from types import MappingProxyType

import numpy as np
import onnxruntime

from nuclens.core.array_types import FloatArray
from nuclens.core.errors import UsageError, format_error
from nuclens.core.serialization import check_format_version
from nuclens.segmentation.network.model_format import FLOAT_KEY, FORMAT_KEY, FORMAT_VERSION, KIND_KEY

onnxruntime.disable_telemetry_events()  # onnxruntime may have been imported before nuclens.

logger = logging.getLogger(__name__)

WEIGHTS_DIRECTORY = Path(__file__).parent / "weights"
_CUDA_PROVIDER = "CUDAExecutionProvider"
_GPU_PROVIDERS = (_CUDA_PROVIDER, "DmlExecutionProvider")
_GPU_LOCK = threading.Lock()
"""onnxruntime's GPU allocators are shared by all sessions, and are not thread-safe."""
_FATAL_SEVERITY = 4
"""The log level that suppresses onnxruntime's log output. Each failure is also raised as an exception."""
_PROBE_SHAPE = (1, 1, 64, 64)
_MAX_CACHED_MODELS = 8
_MAX_SMALL_INPUT_AREA_PX = 512 * 512
"""Buffers for inputs up to this area are retained: reallocating them slows a 256 px image by up to 9%."""


def create_session(
    weights: bytes, thread_count: int, gpu_providers: Sequence[str] = ()
) -> onnxruntime.InferenceSession:
    """Create an inference session for the serialized ONNX model `weights`.

    `thread_count` must be positive: by default, onnxruntime pins a thread to each core, even to cores
    outside the process's cpuset. `gpu_providers` take precedence over the CPU.
    """
    session_options = onnxruntime.SessionOptions()
    session_options.intra_op_num_threads = thread_count
    session_options.log_severity_level = _FATAL_SEVERITY
    session_options.enable_mem_pattern = False  # Memory patterns would retain a buffer for each tile shape.
    # Idle threads would otherwise busy-wait, and slow down the processing between two inferences.
    session_options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return onnxruntime.InferenceSession(weights, session_options, [*gpu_providers, "CPUExecutionProvider"])


@cache
def find_gpu_providers() -> tuple[str, ...]:
    """Return the GPU providers that can run a network, and log a warning if the installed providers fail.

    The result is memoized, so that all networks in a process use the same device.
    """
    installed_providers = [name for name in _GPU_PROVIDERS if name in onnxruntime.get_available_providers()]
    if not installed_providers:
        return ()
    cpu_session = create_session((WEIGHTS_DIRECTORY / "sizes.onnx").read_bytes(), 1)
    float_weights = base64.b64decode(cpu_session.get_modelmeta().custom_metadata_map[FLOAT_KEY])
    onnxruntime.set_default_logger_severity(_FATAL_SEVERITY)
    try:
        with redirect_stdout(io.StringIO()):  # onnxruntime prints provider failures to stdout.
            if _CUDA_PROVIDER in installed_providers:
                onnxruntime.preload_dlls()
            session = create_session(float_weights, 1, installed_providers)
            # A missing cuDNN library may not be detected before the first convolution.
            session.run(None, {"image": np.zeros(_PROBE_SHAPE, np.float32)})
        if active_providers := tuple(name for name in installed_providers if name in session.get_providers()):
            return active_providers
        cause = "onnxruntime fell back to the CPU"
    except Exception as error:  # noqa: BLE001  onnxruntime's errors have no narrower base class.
        cause = format_error(error)
    logger.warning(
        "%s did not start (%s), so the networks run on the CPU. "
        "To use the GPU, install the driver and libraries that this onnxruntime build requires.",
        " and ".join(installed_providers),
        cause,
    )
    return ()


@dataclass(frozen=True)
class _CompiledModel:
    session: onnxruntime.InferenceSession
    metadata: Mapping[str, str]
    weights: bytes
    float_weights: bytes
    digest: str


@lru_cache(maxsize=_MAX_CACHED_MODELS)
def _compile_model(weights: bytes, thread_count: int, gpu_providers: tuple[str, ...]) -> _CompiledModel:
    """Parse and optimize a model. This is memoized because each call of `segment` creates a segmenter."""
    session = create_session(weights, thread_count)
    metadata = MappingProxyType(session.get_modelmeta().custom_metadata_map)
    float_weights = base64.b64decode(metadata.get(FLOAT_KEY, "")) or weights
    if gpu_providers:  # The GPU providers do not implement 8-bit convolution.
        weights = float_weights
        session = create_session(weights, thread_count, gpu_providers)
    # The arena never frees its first region, so the first inference must use a small input.
    with _GPU_LOCK if gpu_providers else nullcontext():
        _run_minimal_inference(session)
    return _CompiledModel(session, metadata, weights, float_weights, hashlib.sha256(weights).hexdigest()[:16])


def _run_minimal_inference(
    session: onnxruntime.InferenceSession, run_options: onnxruntime.RunOptions | None = None
) -> None:
    """Run `session` only for the effect on its memory arena. A failure affects no result, and is logged."""
    try:
        session.run(None, {"image": np.zeros(_PROBE_SHAPE, np.float32)}, run_options)
    except Exception as error:  # noqa: BLE001  The model may be invalid, or the build may have no arena.
        logger.debug("The minimal inference failed: %s", format_error(error))


class Network:
    """A thread-safe callable that runs an ONNX model, on a GPU if one is available.

    Inference retains buffers for the largest input until `release_memory` is called.

    Parameters
    ----------
    weights
        The serialized model.
    thread_count
        The number of threads for one inference.

    Attributes
    ----------
    metadata
        The model's ONNX metadata.
    weights
        The serialized model that is run. On a GPU, it equals `float_weights`.
    float_weights
        The floating-point original of a quantized model, or else the model itself.
    digest
        The first 16 hexadecimal digits of the SHA-256 hash of `weights`.
    """

    def __init__(self, weights: bytes, thread_count: int) -> None:
        gpu_providers = find_gpu_providers()
        model = _compile_model(weights, thread_count, gpu_providers)
        self.metadata = model.metadata
        self.weights = model.weights
        self.float_weights = model.float_weights
        self.digest = model.digest
        self._session = model.session
        self._lock = _GPU_LOCK if gpu_providers else nullcontext()
        self._arena_devices = "cpu:0;gpu:0" if _CUDA_PROVIDER in gpu_providers else "cpu:0"
        self._has_large_buffers = False

    def __call__(self, image: FloatArray) -> FloatArray:
        """Return the output, of shape (channels, rows, columns), for a normalized 2D float32 image.

        Both sides of `image` must be multiples of `BLOCK_PX`.
        """
        try:
            with self._lock:
                (maps,) = self._session.run(None, {"image": np.ascontiguousarray(image)[None, None]})
        finally:
            if image.size > _MAX_SMALL_INPUT_AREA_PX:
                self._has_large_buffers = True
        return np.asarray(maps[0], np.float32)

    def release_memory(self) -> None:
        """Free the inference buffers, unless all inputs were small. The network remains usable."""
        if not self._has_large_buffers:
            return
        self._has_large_buffers = False
        # onnxruntime shrinks its memory arena only at the end of an inference, so run a minimal inference.
        run_options = onnxruntime.RunOptions()
        run_options.add_run_config_entry("memory.enable_memory_arena_shrinkage", self._arena_devices)
        with self._lock:
            _run_minimal_inference(self._session, run_options)


def load_network(kind: str, path: Path | None = None) -> Network:
    """Load a single-threaded network and validate its metadata.

    Parameters
    ----------
    kind
        "outlines" or "sizes".
    path
        The ONNX file. The default is the built-in model of this kind.

    Raises
    ------
    UsageError
        If the file is unreadable, is not a valid model of this kind, or has a newer format version.
    """
    path = path or WEIGHTS_DIRECTORY / f"{kind}.onnx"
    remedy = "Pass a file from `nuclens train` as --model."
    try:
        network = Network(path.read_bytes(), 1)
    except Exception as error:  # onnxruntime's errors have no narrower base class.
        cause = error.strerror if isinstance(error, OSError) else "not an ONNX model"
        raise UsageError(f"{path}: {cause}. {remedy}") from error
    if network.metadata.get(KIND_KEY) != kind:
        raise UsageError(f"{path}: not an outline network. {remedy}")
    version_text = network.metadata.get(FORMAT_KEY, "")
    if not version_text.isdecimal() or int(version_text) == 0:
        raise UsageError(
            f"{path} is not a valid model: its format version must be a positive integer; "
            f"got {version_text!r}. {remedy}"
        )
    check_format_version(path, int(version_text), FORMAT_VERSION)
    return network
