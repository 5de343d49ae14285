"""The client that starts `worker.py` in an external method's environment and sends images to it.

Each method has a separate environment, because the dependencies of these packages conflict.
"""

import hashlib
import os
import shutil
import sys
import tempfile
import threading
import weakref
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nuclens.core.array_types import Array, LabelArray
from nuclens.core.errors import ProcessingError, UsageError, format_error
from nuclens.segmentation.external.process import WorkerProcess


class ExternalPackage(NamedTuple):
    """The package that implements an external method."""

    import_name: str
    install_instructions: str


EXTERNAL_METHODS = {
    "stardist": ExternalPackage("stardist", "pip install stardist tensorflow"),
    "cellpose": ExternalPackage(
        "cellpose", "pip install cellpose (or 'cellpose<4', which is much faster on a CPU)"
    ),
    "mesmer": ExternalPackage("deepcell", "pip install deepcell, on Python 3.10"),
    "instanseg": ExternalPackage("instanseg", "pip install instanseg-torch"),
}

_LOAD_TIMEOUT_S = 3600
"""The timeout for loading a model, which may include a download of over 1 GB."""
_MIN_TIMEOUT_S = 1800
_TIMEOUT_S_PER_MEGAPIXEL = 1500
"""Ten times the CPU run time per megapixel of the slowest method, Cellpose 4."""


class ExternalProcess:
    """A thread-safe callable that segments images in a worker process, which loads its model once.

    If the process exits or times out, the current image fails and the next call restarts the process.
    The process is terminated by `close`, or else when this object is garbage-collected.

    Parameters
    ----------
    name
        A key of `EXTERNAL_METHODS`.
    python
        The interpreter of the method's environment, or None for the current interpreter.
    model_path
        The model's file or directory, or None for the pretrained model.
    timeout_s
        The timeout for one image, in seconds. The default depends on the image's size.

    Attributes
    ----------
    identity
        The method's name, the package's version and the model's digest.

    Raises
    ------
    UsageError
        If the interpreter, the package or the model cannot be loaded.
    """

    def __init__(
        self, name: str, python: str | None, model_path: Path | None, timeout_s: float | None = None
    ) -> None:
        interpreter = shutil.which(Path(python or sys.executable).expanduser())
        if interpreter is None:
            raise UsageError(
                f"{name}: {python} is not an executable. Pass the interpreter of its environment as python=."
            )
        if model_path and not model_path.exists():  # Cellpose would only warn, and use another model.
            raise UsageError(f"{name}: the model {model_path} does not exist. Check the path.")
        package = EXTERNAL_METHODS[name]
        self._name = name
        self._model_path = model_path.resolve() if model_path else None
        self._timeout_s = timeout_s
        self._lock = threading.Lock()
        exit_stack = ExitStack()
        self._finalizer = weakref.finalize(self, exit_stack.close)
        self._directory = Path(
            exit_stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        )
        self._process_resources = exit_stack.enter_context(ExitStack())
        worker_path = Path(__file__).with_name("worker.py")
        self._command = [
            interpreter,
            str(worker_path),
            name,
            package.import_name,
            str(self._model_path or ""),
        ]
        self._environment = dict(os.environ)
        if python:  # PYTHONPATH would expose this environment's libraries to the other interpreter.
            self._environment.pop("PYTHONPATH", None)
        reply = self._start_process()
        if "version" not in reply:
            self.close()
        if "missing" in reply:
            raise UsageError(
                f"{name} is not installed in {interpreter} ({reply['missing']}). In a separate environment, "
                f"{package.install_instructions}; then pass --method {name}:python=INTERPRETER."
            )
        if "error" in reply:
            remedy = (
                "Check model=." if model_path else f"Check the network connection, or pass {name}:model=PATH."
            )
            if name == "mesmer" and not model_path:
                remedy += " Mesmer also needs DEEPCELL_ACCESS_TOKEN."
            raise UsageError(f"{name} could not load its model ({_format_error_reply(reply)}). {remedy}")
        self.identity = self._build_identity(reply["version"])

    def __call__(self, image: Array, pixel_size_um: float | None, diameter_px: float | None) -> LabelArray:
        """Return the int32 labels of a 2D `image`, or raise `ProcessingError` if the worker fails."""
        image_path = self._directory / "image.npy"
        timeout_s = self._timeout_s or max(_MIN_TIMEOUT_S, _TIMEOUT_S_PER_MEGAPIXEL * image.size / 1e6)
        with self._lock:
            if not self._finalizer.alive:
                raise ProcessingError(f"{self._name} was closed. Load the method again.")
            if not self._process.is_running():
                self._restart_process()
            np.save(image_path, image)
            self._process.send_request(
                {"path": str(image_path), "pixel_size_um": pixel_size_um, "diameter_px": diameter_px}
            )
            try:
                reply = self._receive_reply(timeout_s)
            except TimeoutError as error:
                raise ProcessingError(
                    f"{self._name} timed out ({error}). "
                    f"Pass a larger {self._name}:timeout=SECONDS, or a smaller --tile."
                ) from error
            except ChildProcessError as error:
                reply = {"error": str(error)}
            if reply:
                raise ProcessingError(
                    f"{self._name} failed ({_format_error_reply(reply)}). "
                    "Try a smaller --tile, or another method."
                )
            return np.asarray(np.load(image_path), np.int32)

    def close(self) -> None:
        """Terminate the process and delete its temporary directory. Later calls raise `ProcessingError`."""
        # `_lock` is not acquired, so that an interrupt does not block on a request in progress.
        self._finalizer()

    def _build_identity(self, version: str) -> dict[str, str]:
        model_digest = compute_model_digest(self._model_path) if self._model_path else "pretrained"
        return {"method": self._name, "version": version, "model": model_digest}

    def _start_process(self) -> dict[str, str]:
        """Start a worker and return its first reply. Terminate the worker if the reply has no "version"."""
        self._process_resources.close()
        self._process = WorkerProcess(self._command, self._environment, self._directory / "log")
        self._process_resources.callback(self._process.close)
        try:
            reply = self._receive_reply(max(_LOAD_TIMEOUT_S, self._timeout_s or 0))
        except (TimeoutError, ChildProcessError) as error:
            return {"error": str(error)}
        if "version" not in reply:
            self._process_resources.close()
        return reply

    def _restart_process(self) -> None:
        reply = self._start_process()
        if "version" not in reply:
            raise ProcessingError(
                f"{self._name} could not restart ({_format_error_reply(reply)}). Run the same command again."
            )
        # Without this check, another model's labels could be cached under this identity.
        if self._build_identity(reply["version"]) != self.identity:
            self._process_resources.close()
            raise ProcessingError(
                f"{self._name}'s version or model changed during the run. Run the same command again."
            )

    def _receive_reply(self, timeout_s: float) -> dict[str, str]:
        try:
            return self._process.receive_reply(timeout_s)
        except BaseException:  # Even after Ctrl-C, a late reply must not be attributed to the next image.
            self._process_resources.close()
            raise


def compute_model_digest(model_path: Path) -> str:
    """Return 16 hexadecimal digits of a SHA-256 hash over a model's file, or all files in its directory."""
    digest = hashlib.sha256()
    for path in filter(Path.is_file, [model_path, *sorted(model_path.rglob("*"))]):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:16]


def _format_error_reply(reply: dict[str, str]) -> str:
    return format_error(Exception(*reply.values()))
