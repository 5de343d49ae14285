"""Regenerate the screenshot of napari from the demo. This script requires the `view` extra and a display.

xvfb-run --auto-servernum --server-args "-screen 0 1600x1000x24" python docs/pictures/make_viewer.py
"""

from pathlib import Path
from tempfile import TemporaryDirectory

from PIL import Image
from qtpy.QtTest import QTest

import nuclens

WINDOW_SIZE_PX = (1400, 860)
JPEG_QUALITY = 80
REPAINT_DELAY_MS = 1000


def save_viewer_screenshot(run_directory: Path) -> None:
    """Capture the viewer at the nucleus of lowest quality, with the nuclei colored by quality."""
    viewer = nuclens.view(run_directory, block=False)
    viewer.window.resize(*WINDOW_SIZE_PX)
    widget = viewer.window.dock_widgets["Correct outlines (nuclens)"]
    widget.color_box.setCurrentText("quality")
    widget.color_box.activated.emit(widget.color_box.currentIndex())
    widget.next_button.click()
    QTest.qWait(REPAINT_DELAY_MS)
    screenshot = Image.fromarray(viewer.screenshot(canvas_only=False, flash=False)).convert("RGB")
    screenshot.save(Path(__file__).with_name("viewer.jpg"), quality=JPEG_QUALITY)
    viewer.close()


if __name__ == "__main__":
    with TemporaryDirectory() as temporary_directory:
        save_viewer_screenshot(nuclens.demo(Path(temporary_directory) / "demo").run.folder.path)
