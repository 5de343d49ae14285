"""Tests of run locking on file systems that are read-only or do not support `flock`."""

import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import save_tiff

import nuclens
from nuclens.io import locking
from nuclens.runs.grade_store import add_grade, read_grades

fcntl = pytest.importorskip("fcntl")


@pytest.fixture(params=[errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP], ids=errno.errorcode.get)
def no_flock(request, monkeypatch):
    def raise_unsupported(*_):
        raise OSError(request.param, os.strerror(request.param))

    monkeypatch.setattr(fcntl, "flock", raise_unsupported)
    monkeypatch.setattr(locking, "LEASE_DURATION_S", 1.0)


def test_run_is_created_resumed_graded_and_read_without_flock(no_flock, tmp_path, tissue):
    def raise_interrupt(_):
        raise KeyboardInterrupt

    image_path = save_tiff(tmp_path / "a.tif", tissue.image)
    run_directory = tmp_path / "run #1?"
    with pytest.raises(KeyboardInterrupt):
        nuclens.segment(image_path, run_directory, on_progress=raise_interrupt)
    run = nuclens.segment(image_path, run_directory)
    add_grade(run.folder.grades, "first", "a", 1, "good")
    assert list(read_grades(run.folder.grades)["grade"]) == ["good"]
    assert len(nuclens.rank(run_directory).run.read_nuclei()) == len(run.read_nuclei()) > 0


def test_lease_of_a_killed_process_on_another_machine_expires(no_flock, tmp_path):
    script = (
        "import os, socket, sys; socket.gethostname = lambda: 'other-node'; import filelock; "
        "lease = filelock.SoftFileLease(sys.argv[1], lease_duration=1.0); lease.acquire(); os._exit(0)"
    )
    lease_path = tmp_path / ".lock.lease"
    subprocess.run([sys.executable, "-c", script, lease_path], check=True)
    assert "other-node" in lease_path.read_text()
    with locking.acquire_lock(tmp_path / ".lock"):
        assert "other-node" not in lease_path.read_text()


def test_lease_of_running_process_blocks_acquisition(no_flock, tmp_path):
    script = (
        "import sys, filelock; lease = filelock.SoftFileLease(sys.argv[1], lease_duration=1.0); "
        "lease.acquire(); print(flush=True); sys.stdin.read()"
    )
    command = [sys.executable, "-c", script, tmp_path / ".lock.lease"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as lease_holder:
        lease_holder.stdout.readline()
        with pytest.raises(TimeoutError), locking.acquire_lock(tmp_path / ".lock"):
            pass


def test_run_opens_on_read_only_network_share_reported_as_writable(tmp_path, tissue, monkeypatch):
    """Simulate a read-only network share on Windows, which `os.access` reports as writable."""

    def open_read_only(path, flags, *arguments, **options):
        if flags & (os.O_WRONLY | os.O_RDWR) and Path(path).is_relative_to(tmp_path):
            raise PermissionError(errno.EACCES, "Access is denied", str(path))
        return original_open(path, flags, *arguments, **options)

    expected_nuclei = nuclens.segment(
        save_tiff(tmp_path / "a.tif", tissue.image), tmp_path / "run"
    ).read_nuclei()
    original_open = os.open
    monkeypatch.setattr(os, "open", open_read_only)
    assert nuclens.open_run(tmp_path / "run").read_nuclei().equals(expected_nuclei)
