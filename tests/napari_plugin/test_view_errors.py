import sys

import pytest

from nuclens.api import corrections

pytestmark = pytest.mark.usefixtures("disc_run")


def test_unknown_image_is_usage_error(cli):
    assert cli("view", "run", "--image", "c") == (
        2,
        "",
        ["nuclens: run has no image 'c'. Its images are a, b."],
    )


def test_missing_extra_is_usage_error(cli, monkeypatch):
    monkeypatch.setattr(corrections, "find_spec", lambda _: None)
    exit_status, _, (error_line,) = cli("view", "run")
    assert exit_status == 2
    assert "'view' extra" in error_line


@pytest.mark.skipif(sys.platform != "linux", reason="other systems always have a display")
def test_missing_display_is_usage_error(cli, monkeypatch):
    monkeypatch.setattr(corrections, "find_spec", lambda _: True)
    for name in ("DISPLAY", "WAYLAND_DISPLAY", "QT_QPA_PLATFORM"):
        monkeypatch.delenv(name, raising=False)
    exit_status, _, (error_line,) = cli("view", "run")
    assert exit_status == 2
    assert "no display" in error_line
