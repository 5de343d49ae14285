"""Tests of the modules imported and the files written when nuclens starts in a new process."""

import os
import subprocess
import sys

import pytest


@pytest.mark.parametrize("arguments", [["--help"], ["segment", "--help"]])
def test_help_imports_no_numeric_library(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "nuclens", *arguments]
    completed_process = subprocess.run(
        command, capture_output=True, encoding="utf-8", errors="replace", check=True
    )
    imported_modules = {line.rpartition("|")[2].strip() for line in completed_process.stderr.splitlines()}
    assert "cyclopts" in imported_modules
    assert not imported_modules & {
        "numpy",
        "pandas",
        "scipy",
        "numba",
        "cv2",
        "onnxruntime",
        "pyarrow",
        "torch",
    }


def test_onnxruntime_writes_no_telemetry_id(tmp_path):
    inherited_environment = {
        name: os.environ[name] for name in ("PATH", "PYTHONPATH", "SYSTEMROOT") if name in os.environ
    }
    code = "import nuclens, numpy; nuclens.segment(numpy.zeros((64, 64)))"
    subprocess.run(
        [sys.executable, "-c", code], env=inherited_environment | {"HOME": str(tmp_path)}, check=True
    )
    assert [path for path in tmp_path.rglob("*") if "onnxruntime" in path.name] == []
