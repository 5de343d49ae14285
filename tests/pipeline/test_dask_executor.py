"""Connection loss to a real Dask scheduler that the tests start on 127.0.0.1."""

import errno
import json
import os
import socket
import subprocess
import sys
import time
from contextlib import ExitStack

import pytest
from helpers import draw_discs, save_tiff

import nuclens
from nuclens.pipeline import dask_executor
from nuclens.pipeline.dask_executor import SchedulerError, connect_to_cluster

LOSS_MESSAGE = "scheduler was lost.*run the same command again"


@pytest.fixture
def start_cluster(tmp_path):
    """Yield a function that starts a Dask cluster and returns the scheduler's address and process."""
    scheduler_file = tmp_path / "scheduler.json"
    common_options = ["--scheduler-file", scheduler_file, "--host", "127.0.0.1", "--no-dashboard"]
    common_options += ["--dashboard-address", "127.0.0.1:0"]

    def start_process(module, *options):
        command = [sys.executable, "-m", f"distributed.cli.{module}", *options, *common_options]
        process = exit_stack.enter_context(subprocess.Popen(command, stderr=subprocess.DEVNULL, cwd=tmp_path))
        exit_stack.callback(process.kill)
        return process

    def start_processes(worker_count):
        scheduler_file.unlink(missing_ok=True)
        scheduler = start_process("dask_scheduler", "--port", "0")
        for _ in range(worker_count):
            start_process("dask_worker", "--nthreads", "1", "--no-nanny")
        while not (scheduler_file.exists() and scheduler_file.read_text().endswith("}")):
            assert scheduler.poll() is None
            time.sleep(0.05)
        return json.loads(scheduler_file.read_text())["address"], scheduler

    with ExitStack() as exit_stack:
        yield start_processes


def test_lost_scheduler_aborts_run_and_repeated_call_resumes(start_cluster, tmp_path):
    image_directory = tmp_path / "images"
    for index in range(6):
        save_tiff(
            image_directory / f"{index}.tif",
            draw_discs((64, 64), [(20 + 24 * (index % 2), 12 + 8 * index)], 16, seed=index)[0],
        )
    local_run = nuclens.segment(image_directory, tmp_path / "local")
    address, scheduler = start_cluster(1)

    def kill_scheduler(progress):
        if progress.done >= 1:
            scheduler.kill()
            scheduler.wait()

    with pytest.raises(SchedulerError, match=LOSS_MESSAGE):
        nuclens.segment(image_directory, tmp_path / "run", scheduler=address, on_progress=kill_scheduler)
    assert '"failed"' not in (tmp_path / "run" / "run.json").read_text()
    run = nuclens.segment(image_directory, tmp_path / "run", scheduler=start_cluster(1)[0])
    assert not run.failures
    assert (run.folder.path / "nuclei.csv").read_bytes() == (
        local_run.folder.path / "nuclei.csv"
    ).read_bytes()


@pytest.mark.parametrize("stop_method", ["kill", "terminate"])
def test_scheduler_lost_while_waiting_for_workers_prints_one_error(
    stop_method, start_cluster, cli, tmp_path, monkeypatch
):
    address, scheduler = start_cluster(0)
    monkeypatch.setattr(
        dask_executor.logger, "warning", lambda message_text: getattr(scheduler, stop_method)()
    )
    image_path = save_tiff(tmp_path / "a.tif", draw_discs((64, 64), [(20, 20)], 16)[0])
    exit_status, _, error_lines = cli("segment", image_path, "-o", tmp_path / "run", "--scheduler", address)
    assert (exit_status, len(error_lines)) == (1, 1)
    assert "run the same command again" in error_lines[0]


def test_job_error_is_distinguished_from_scheduler_loss(start_cluster, tmp_path):
    address, scheduler = start_cluster(1)
    with connect_to_cluster(address, []) as executor:
        with pytest.raises(OSError, match="absent") as job_error:
            list(executor.map(os.stat, [tmp_path / "absent"]))
        assert job_error.value.errno == errno.ENOENT
        job_results = executor.map(time.sleep, [0, 600])
        next(job_results)
        scheduler.kill()
        with pytest.raises(SchedulerError, match=LOSS_MESSAGE):
            next(job_results)
        with pytest.raises(SchedulerError, match=LOSS_MESSAGE):
            list(executor.map(abs, [1]))


@pytest.mark.parametrize("is_listening", [False, True], ids=["refused", "unresponsive"])
def test_connect_raises_when_scheduler_is_unreachable(is_listening, monkeypatch):
    monkeypatch.setattr(dask_executor, "_CONNECT_TIMEOUT_S", 0.3)
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        if is_listening:
            server.listen()
        with (
            pytest.raises(SchedulerError, match=r"no Dask scheduler answers.*run the same command again"),
            connect_to_cluster(f"tcp://127.0.0.1:{server.getsockname()[1]}", []),
        ):
            pass
