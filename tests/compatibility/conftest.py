"""Fixtures of the compatibility tests. They depend on nothing outside this directory but the public API."""

import os
import shlex
import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest

from nuclens.cli import main

FIXTURE_DIRECTORY = Path(__file__).parent / "fixtures"
INPUT_MTIME_NS = 1_700_000_000 * 10**9  # As in generate_fixtures.py.


@pytest.fixture
def released_directory():
    """The committed fixtures. Read them only: nuclens writes to every run that it opens."""
    return FIXTURE_DIRECTORY


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    """A copy of the fixtures as the working directory, with the inputs' original modification times."""
    directory = shutil.copytree(FIXTURE_DIRECTORY, tmp_path / "workspace")
    for path in (directory / "simulated").rglob("*"):
        os.utime(path, ns=(INPUT_MTIME_NS, INPUT_MTIME_NS))
    monkeypatch.chdir(directory)
    return directory


@pytest.fixture
def run_command():
    """A function that runs a `nuclens ...` command line in this process and asserts its exit status."""

    def run_and_check(command, expected_status=0):
        program, *arguments = shlex.split(command)
        assert program == "nuclens"
        assert main(arguments) == expected_status, command

    return run_and_check


@pytest.fixture
def requires_torch():
    """Skip the test if torch is not installed, or fail it if the CI environment variable is set."""
    if not find_spec("torch"):
        report = pytest.fail if os.environ.get("CI") else pytest.skip
        report("torch is not installed; install the train extra")
    import torch

    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)  # More threads are much slower on a loaded machine.
    yield
    torch.set_num_threads(thread_count)
