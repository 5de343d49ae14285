import os
import sys
from importlib.util import find_spec

import pytest
from helpers import skip_unless_ci

import nuclens


@pytest.fixture
def open_viewer(monkeypatch):
    """Return a function that calls `nuclens.view` and returns the viewer and its widget."""
    if not find_spec("napari"):
        skip_unless_ci("napari is not installed; it comes with the view extra")
    if sys.platform == "linux" and not os.environ.get("DISPLAY"):
        skip_unless_ci("no display; run the tests with xvfb-run")
    monkeypatch.setenv("NAPARI_CONFIG", "")  # The user's settings are neither read nor written.
    import napari
    from qtpy.QtWidgets import QMessageBox

    slot_errors = []
    monkeypatch.setattr(sys, "excepthook", lambda _, error, __: slot_errors.append(error))
    monkeypatch.setattr(QMessageBox, "question", lambda *_: QMessageBox.StandardButton.Discard)

    def view_run(*arguments):
        viewer = nuclens.view(*arguments, block=False)
        return viewer, viewer.window.dock_widgets["Correct outlines (nuclens)"]

    yield view_run
    monkeypatch.setattr(QMessageBox, "question", lambda *_: QMessageBox.StandardButton.Discard)
    napari.Viewer.close_all()
    if slot_errors:  # Qt does not propagate the exceptions of slots.
        raise ExceptionGroup("Qt slots failed", slot_errors)
