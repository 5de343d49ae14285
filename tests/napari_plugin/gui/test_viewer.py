"""Tests in a real napari window. Qt is imported within the tests, which are skipped without it."""

import json
import time
from pathlib import Path

import numpy as np
import pytest
from correction_helpers import read_labels, read_nuclei
from helpers import draw_discs, save_tiff

import nuclens
from nuclens.io import temporary_arrays

pytestmark = pytest.mark.filterwarnings("ignore:`json_encoders` is deprecated")  # napari uses it.


def wait_until(condition, timeout_s=120):
    from qtpy.QtTest import QTest

    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline
        QTest.qWait(10)
        time.sleep(0.02)  # `qWait` holds the GIL, which a worker thread needs.


def click_at(viewer, position):
    """Center the canvas on the world `position`, and click it with the mouse."""
    from qtpy.QtCore import Qt
    from qtpy.QtTest import QTest

    viewer.scene.camera.center = (0, *position)
    QTest.qWait(50)
    QTest.mouseClick(viewer.window._qt_viewer.canvas.native, Qt.MouseButton.LeftButton)


def choose_item(box, text):
    box.setCurrentText(text)
    box.activated.emit(box.currentIndex())
    box.textActivated.emit(text)


def read_shown_row(widget):
    table = widget.row_table
    return {table.item(row, 0).text(): table.item(row, 1).text() for row in range(table.rowCount())}


def test_painted_nucleus_is_saved_and_shown_after_reopening(open_viewer, disc_run):
    viewer, widget = open_viewer("run", "b")
    layer = viewer.layers["nuclei"]
    deleted_label = layer.data[20, 20]
    layer.fill((20, 20), 0)
    widget.new_button.click()
    layer.brush_size = 16
    click_at(viewer, (125 * 0.5, 70 * 0.5))
    widget.save_button.click()
    assert widget.status.text() == "1 added, 0 changed, 1 deleted in 1 of 2 images."
    viewer.close()

    viewer, widget = open_viewer("run", "b")
    nuclei = read_nuclei("b")
    assert deleted_label not in nuclei.index
    assert nuclei.query("origin == 'manual'").index.tolist() == [19]
    assert nuclei.loc[19, ["y_px", "x_px"]].tolist() == pytest.approx([125, 70], abs=1)
    assert np.array_equal(viewer.layers["nuclei"].data, read_labels("b"))
    click_at(viewer, (125 * 0.5, 70 * 0.5))
    assert read_shown_row(widget).items() >= {"image": "b", "label": "19", "origin": "manual"}.items()


def test_layers_are_aligned_and_nuclei_can_be_colored_and_stepped_through(open_viewer, fish_run):
    Path("regions").mkdir()
    ring = [[10, 20], [200, 20], [200, 250], [10, 20]]
    region = {"geometry": {"type": "Polygon", "coordinates": [ring]}, "properties": {"name": "core"}}
    Path("regions/P0.geojson").write_text(json.dumps({"type": "Feature", **region}))
    nuclens.segment("images/P0.ome.tif", "run", regions="regions")
    spots = nuclens.fish("run", {"G": "G"}).run.read_spots()
    viewer, widget = open_viewer("run")
    assert [layer.name for layer in viewer.layers] == ["DAPI", "G", "regions", "nuclei", "G spots"]
    assert {(*layer.scale, str(layer.units[0])) for layer in viewer.layers} == {(0.5, 0.5, "micrometer")}
    assert np.allclose(viewer.layers["G spots"].data, spots[["y_px", "x_px"]])
    assert viewer.layers["regions"].data[0].min(axis=0).tolist() == [19.5, 9.5]

    nuclei = read_nuclei("P0")
    for column in widget.view.browser.columns:
        assert widget.view.browser.compute_coloring(column).legend
    choose_item(widget.color_box, "area_px")
    layer = viewer.layers["nuclei"]
    assert layer.get_color(nuclei["area_px"].idxmax()) == pytest.approx([0.99, 0.91, 0.14, 1], abs=0.01)
    assert layer.get_color(nuclei["area_px"].idxmin()) == pytest.approx([0.27, 0, 0.33, 1], abs=0.01)

    first_label, second_label = nuclei.query("not on_border").nsmallest(2, "quality").index
    for button, label in [("next", first_label), ("next", second_label), ("previous", first_label)]:
        getattr(widget, f"{button}_button").click()
        assert (layer.selected_label, read_shown_row(widget)["label"]) == (label, str(label))
        assert viewer.scene.camera.center[-2:] == pytest.approx(nuclei.loc[label, ["y_um", "x_um"]], abs=0.01)
    layer.data[layer.data == first_label] = 0
    widget.save_button.click()
    assert len(viewer.layers["G spots"].data) == len(nuclens.open_run("run").read_spots())
    widget.next_button.click()
    assert layer.selected_label == second_label


def test_unsaved_edits_are_not_lost_or_saved_over_other_changes(open_viewer, disc_run, monkeypatch):
    from qtpy.QtWidgets import QMessageBox

    viewer, widget = open_viewer("run")
    viewer.layers["nuclei"].fill((20, 20), 0)
    monkeypatch.setattr(QMessageBox, "question", lambda *_: QMessageBox.StandardButton.Cancel)
    choose_item(widget.image_box, "b")
    assert not widget.window().close()
    assert (widget.image_box.currentText(), viewer.layers["nuclei"].data[20, 20]) == ("a", 0)
    monkeypatch.setattr(QMessageBox, "question", lambda *_: QMessageBox.StandardButton.Save)
    choose_item(widget.image_box, "b")
    assert (read_labels("a")[20, 20], widget.view.browser.image.id, len(viewer.layers)) == (0, "b", 3)

    labels = read_labels("b")
    nuclens.correct("run", {"b": labels * (labels != 1)})
    viewer.layers["nuclei"].fill((80, 80), 0)
    widget.save_button.click()
    assert widget.status.text().startswith("Saving failed: Another command changed")
    assert len(read_nuclei("b")) == 17


def test_slide_is_pyramid_and_keeps_edits_of_several_windows(open_viewer, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(temporary_arrays, "MAX_FIELD_PIXELS", 100_000)
    image, labels = draw_discs((100, 4200), [(40, column) for column in range(50, 4200, 200)], 24)
    nuclens.measure(
        save_tiff(Path("images/s.tif"), image), save_tiff(Path("s.tif"), labels), "run", manual=True
    )
    viewer, widget = open_viewer("run")
    assert [layer.multiscale for layer in viewer.layers] == [True, True, False]
    layer = viewer.layers["nuclei"]
    for column in (50, 4050):
        viewer.scene.camera.center = (0, 40, column)
        widget.area_button.click()
        layer.fill(layer.world_to_data((40, column)), 0)
    assert viewer.layers["all nuclei"].data[-1][5, 50 // 8] == 0
    assert viewer.layers["all nuclei"].data[-1][5, 250 // 8] == 2
    widget.save_button.click()
    assert np.array_equal(read_labels("s"), np.where(np.isin(labels, [1, 21]), 0, labels))


def test_second_widget_segments_displayed_plane_of_selected_layer(open_viewer, disc_run):
    viewer, _ = open_viewer("run")
    _, widget = viewer.window.add_plugin_dock_widget("nuclens", "Segment nuclei")
    widget.segment_button.click()
    assert widget.status.text().startswith("Not segmented: Select the image layer")
    viewer.layers.clear()
    planes = [draw_discs((90, 120), [(30, 30), (60, 80), (25, 90)][:count], 20)[0] for count in (2, 3)]
    viewer.add_image(np.stack(planes), name="stack", scale=(1, 500, 500), translate=(0, 7, 9), units="nm")
    viewer.dims.set_current_step(0, 1)
    widget.segment_button.click()
    wait_until(widget.segment_button.isEnabled)
    assert widget.status.text() == "3 nuclei."
    layer = viewer.layers["stack nuclei"]
    assert (layer.scale.tolist(), layer.translate.tolist()) == ([500, 500], [7, 9])
    assert layer.features["diameter_um"].tolist() == pytest.approx([10] * 3, rel=0.1)
