"""A label that shows the outcome of an action, with its warnings or its error."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from logging.handlers import BufferingHandler

from qtpy.QtCore import Qt
from qtpy.QtWidgets import QApplication, QLabel

from nuclens.core.errors import NuclensError

_MAX_WARNINGS = 100


class StatusLabel(QLabel):
    """Wrapped plain text. Messages contain users' text, which Qt must not interpret as HTML."""

    def __init__(self) -> None:
        super().__init__()
        self.setTextFormat(Qt.TextFormat.PlainText)
        self.setWordWrap(True)

    @contextmanager
    def report_outcome(self, failure_prefix: str) -> Iterator[None]:
        """Show the warnings that the block logs. A `NuclensError` or `OSError` is shown, not raised."""
        handler = BufferingHandler(_MAX_WARNINGS)
        logger = logging.getLogger("nuclens")
        logger.addHandler(handler)
        QApplication.setOverrideCursor(Qt.CursorShape.WaitCursor)
        self.clear()
        try:
            yield
        except (NuclensError, OSError) as error:
            self.setText(f"{failure_prefix}: {error}")
        finally:
            QApplication.restoreOverrideCursor()
            logger.removeHandler(handler)
        self.setText("\n".join([self.text(), *(record.getMessage() for record in handler.buffer)]))
