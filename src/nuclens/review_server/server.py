"""Start and stop the server of `nuclens.review`."""

import secrets
import socket
import threading
from dataclasses import dataclass, field
from typing import Self

import uvicorn

from nuclens.core.errors import UsageError, format_error
from nuclens.quality.grading_order import Order
from nuclens.review_server.routes import build_app
from nuclens.review_server.session import ReviewSession
from nuclens.runs.image_locator import ImageLocator
from nuclens.runs.run import Run

_LOOPBACK_ADDRESS = "127.0.0.1"
_SECRET_BYTE_COUNT = 16
_JOIN_TIMEOUT_S = 0.2


@dataclass(frozen=True)
class ReviewServer:
    """A running server for the page on which nuclei are graded, as returned by `nuclens.review`.

    The server runs in a background thread and accepts connections only from this machine. It runs until
    `stop` is called, its ``with`` block ends, or the process exits. Each grade is saved to the run
    immediately, so no grade is lost when the server stops.

    Attributes
    ----------
    url : str
        The address to open in a browser. It contains a secret, and anyone on this machine who has the
        address can grade.

    Examples
    --------
    >>> with nuclens.review("run", reviewer="Ada") as server:
    ...     print(server.url)
    ...     server.wait()
    """

    url: str
    _server: uvicorn.Server = field(repr=False)
    _thread: threading.Thread = field(repr=False)

    def wait(self) -> None:
        """Block until another thread stops the server, or until Ctrl-C raises `KeyboardInterrupt`."""
        while self._thread.is_alive():
            self._thread.join(_JOIN_TIMEOUT_S)  # On Windows, Ctrl-C cannot interrupt a join without timeout.

    def stop(self) -> None:
        """Shut down the server, and block until it has stopped. Further calls have no effect."""
        self._server.should_exit = True
        self.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


def start_review_server(
    run: Run, locator: ImageLocator, reviewer: str | None, order: Order, where: str | None, port: int
) -> ReviewServer:
    """Serve the review page of `run` on the loopback interface. `nuclens.review` documents the options."""
    session = ReviewSession(run, locator, where)
    secret = secrets.token_urlsafe(_SECRET_BYTE_COUNT)
    default_reviewer = None if reviewer is None else session.resolve_reviewer_name(reviewer)
    app = build_app(session, secret, default_reviewer, order)
    try:
        listener = socket.create_server((_LOOPBACK_ADDRESS, port))
    except (OSError, OverflowError) as error:
        raise UsageError(
            f"--port {port}: {format_error(error)}. Pass another port, or omit --port to use any free one."
        ) from error
    url = f"http://{_LOOPBACK_ADDRESS}:{listener.getsockname()[1]}/#{secret}"
    server = uvicorn.Server(
        uvicorn.Config(app, log_config=None, access_log=False, lifespan="off", ws="none", proxy_headers=False)
    )
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    return ReviewServer(url, server, thread)
