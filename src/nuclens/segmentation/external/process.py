"""A child process with a request-reply protocol of JSON lines on its standard streams."""

import json
import subprocess
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import IO, cast

_POLL_INTERVAL_S = 0.25


class WorkerProcess:
    """A subprocess that runs `command` with `environment`, with standard error redirected to `log_path`."""

    def __init__(self, command: Sequence[str], environment: Mapping[str, str], log_path: Path) -> None:
        self._log_path = log_path
        with log_path.open("wb") as log_file:
            self._process = subprocess.Popen(
                command,
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log_file,
                env=environment,
            )
        self._stdin = cast(IO[bytes], self._process.stdin)
        self._replies = SimpleQueue[bytes]()
        # On Windows, a pipe cannot be read with a timeout, so a thread reads it.
        threading.Thread(target=self._read_replies, daemon=True).start()

    def is_running(self) -> bool:
        """Return whether the process is still running."""
        return self._process.poll() is None

    def send_request(self, request: Mapping[str, object]) -> None:
        """Write `request` to the standard input of the process, as one line of JSON."""
        with suppress(OSError):  # The process has exited, which `receive_reply` reports.
            self._stdin.write(json.dumps(request).encode() + b"\n")

    def receive_reply(self, timeout_s: float) -> dict[str, str]:
        """Wait for the next reply and return it.

        Raises
        ------
        TimeoutError
            If no reply arrives within `timeout_s`.
        ChildProcessError
            If the process has exited. The message includes the last line of its log.
        """
        deadline = time.monotonic() + timeout_s
        while True:
            # The exit status is polled, because the pipe remains open while any descendant is running.
            was_running = self.is_running()
            with suppress(Empty):
                return dict(json.loads(self._replies.get(timeout=_POLL_INTERVAL_S)))
            if not was_running:
                last_line = self._log_path.read_text(errors="replace").strip().rpartition("\n")[2]
                message = f"its process ended with status {self._process.returncode}: {last_line}"
                raise ChildProcessError(message.removesuffix(": "))
            if time.monotonic() > deadline:
                raise TimeoutError(f"no reply within {timeout_s:g} s")

    def close(self) -> None:
        """Kill the process and wait for it to exit."""
        self._process.kill()
        self._process.wait()
        self._stdin.close()

    def _read_replies(self) -> None:
        with cast(IO[bytes], self._process.stdout) as stdout:
            for line in stdout:
                # Skip non-JSON lines, which a wrapper script or an import prints during startup.
                if line.startswith(b"{") and line.endswith(b"\n"):
                    self._replies.put(line)
