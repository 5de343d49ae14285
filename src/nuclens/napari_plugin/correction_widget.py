"""The dock widget that opens a run, inspects its nuclei and saves corrections."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from qtpy.QtCore import QEvent
from qtpy.QtWidgets import (
    QComboBox,
    QFileDialog,
    QFormLayout,
    QHBoxLayout,
    QHeaderView,
    QMessageBox,
    QPushButton,
    QSizePolicy,
    QTableWidget,
    QTableWidgetItem,
    QVBoxLayout,
    QWidget,
)

from nuclens.api.options import PathLike, Paths
from nuclens.io.temporary_arrays import is_slide
from nuclens.napari_plugin.nucleus_browser import ReviewPosition
from nuclens.napari_plugin.run_view import RunView
from nuclens.napari_plugin.status_label import StatusLabel
from nuclens.runs.run import Run

_ROW_PADDING_PX = 8
_VIEW_WIDTH_DIAMETERS = 8
_TYPICAL_CANVAS_PX = 700
_MAX_CLICK_DISTANCE_PX = 3


class CorrectionWidget(QWidget):
    """The controls for one `RunView`, which is None until a run is opened."""

    def __init__(self, napari_viewer: Any) -> None:
        super().__init__()
        self.view: RunView | None = None
        self._viewer = napari_viewer
        self._review_position: ReviewPosition | None = None
        self._last_new_label = 0
        self.image_box = QComboBox()
        self.image_box.textActivated.connect(self._switch_image)
        self.color_box = QComboBox()
        self.color_box.activated.connect(lambda _: self._apply_colors())
        for box in (self.image_box, self.color_box):
            box.setSizeAdjustPolicy(QComboBox.SizeAdjustPolicy.AdjustToMinimumContentsLengthWithIcon)
        self.legend = StatusLabel()
        self.status = StatusLabel()
        self.row_table = QTableWidget(0, 2)
        self.row_table.horizontalHeader().hide()
        self.row_table.horizontalHeader().setSectionResizeMode(QHeaderView.ResizeMode.Stretch)
        self.row_table.verticalHeader().hide()
        self.row_table.verticalHeader().setDefaultSectionSize(self.fontMetrics().height() + _ROW_PADDING_PX)
        self.row_table.setEditTriggers(QTableWidget.EditTrigger.NoEditTriggers)
        self.previous_button = _create_button("Previous", lambda: self._step_through_nuclei(is_forward=False))
        self.next_button = _create_button("Next", lambda: self._step_through_nuclei(is_forward=True))
        self.new_button = _create_button("Draw a new nucleus", self._select_new_label)
        self.area_button = _create_button("Edit this area", self._move_edit_window)
        self.save_button = _create_button("Save corrections", self._save_corrections)
        self._run_controls = self._arrange_run_controls()
        self._run_controls.setEnabled(False)
        # Otherwise napari pads the dock, and the table keeps its minimum height.
        self.setSizePolicy(QSizePolicy.Policy.Preferred, QSizePolicy.Policy.Expanding)
        layout = QVBoxLayout(self)
        layout.addWidget(_create_button("Open a run…", self._choose_run))
        layout.addWidget(self._run_controls, stretch=1)
        layout.addWidget(self.status)
        napari_viewer.mouse_drag_callbacks.append(self._handle_click)

    def open_run(self, run: Run | PathLike, image_id: str | None = None, images: Paths | None = None) -> None:
        """Replace the layers of any earlier image by those of a `RunView`, whose errors are raised."""
        view = RunView(self._viewer, run, image_id, images)
        if self.view:
            self.view.close()
        self.view = view
        self._review_position = None
        self._last_new_label = 0
        record = view.browser.image
        self.image_box.clear()
        self.image_box.addItems([image.id for image in view.browser.run.images])
        self.image_box.setCurrentText(record.id)
        self.area_button.setVisible(is_slide(record.shape))
        self._run_controls.setEnabled(True)
        self._refresh_columns()
        self._watch_main_window()
        view.add_layers()
        self._viewer.canvas.overlays.scale_bar.visible = True
        self._viewer.reset_view()

    def eventFilter(self, watched: Any, event: Any) -> bool:
        """Cancel the closing of the main window unless the edits were saved or discarded."""
        if event.type() != QEvent.Type.Close or self.view is None:
            return False
        if not self._resolve_unsaved_edits():
            event.ignore()
            return True
        self.view.close_files()
        return False

    def _watch_main_window(self) -> None:
        ancestor = self
        while ancestor.parentWidget():  # `window()` would return the dock itself if it is floating.
            ancestor = ancestor.parentWidget()
        ancestor.installEventFilter(self)

    def _arrange_run_controls(self) -> QWidget:
        step_layout = QHBoxLayout()
        step_layout.addWidget(self.previous_button)
        step_layout.addWidget(self.next_button)
        controls = QWidget()
        form = QFormLayout(controls)
        form.setContentsMargins(0, 0, 0, 0)
        form.addRow("Image", self.image_box)
        form.addRow("Colour by", self.color_box)
        form.addRow(self.legend)
        form.addRow("Lowest quality", step_layout)
        for widget in (self.row_table, self.area_button, self.new_button, self.save_button):
            form.addRow(widget)
        return controls

    def _get_view(self) -> RunView:
        assert self.view is not None  # The controls are disabled until a run is open.
        return self.view

    def _choose_run(self) -> None:
        if self._resolve_unsaved_edits() and (path := QFileDialog.getExistingDirectory(self, "Open a run")):
            with self.status.report_outcome("Not opened"):
                self.open_run(path)

    def _switch_image(self, image_id: str) -> None:
        view = self._get_view()
        if image_id != view.browser.image.id and self._resolve_unsaved_edits():
            with self.status.report_outcome("Not opened"):
                self.open_run(view.browser.run, image_id, view.images)
        self.image_box.setCurrentText(self._get_view().browser.image.id)

    def _resolve_unsaved_edits(self) -> bool:
        """Offer to save any edits, and return whether the image may be closed."""
        if self.view is None or not self.view.editor.has_edits():
            return True
        buttons = QMessageBox.StandardButton
        answer = QMessageBox.question(
            self,
            "nuclens",
            "Save the corrections of this image?",
            buttons.Save | buttons.Discard | buttons.Cancel,
        )
        if answer == buttons.Save:
            self._save_corrections()
            return not self.view.editor.has_edits()
        return bool(answer == buttons.Discard)

    def _save_corrections(self) -> None:
        with self.status.report_outcome("Saving failed"):
            self.status.setText(str(self._get_view().save_corrections()))
            self._refresh_columns()

    def _refresh_columns(self) -> None:
        selected_column = self.color_box.currentText()
        self.color_box.clear()
        self.color_box.addItems(["(outlines)", *self._get_view().browser.columns])
        self.color_box.setCurrentText(selected_column)
        self.row_table.setRowCount(0)
        self._apply_colors()

    def _apply_colors(self) -> None:
        view = self._get_view()
        with self.legend.report_outcome("Not coloured"):
            if self.color_box.currentIndex() == 0:
                view.editor.set_colors(None)
            else:
                coloring = view.browser.compute_coloring(self.color_box.currentText())
                view.editor.set_colors(coloring.colors)
                self.legend.setText(coloring.legend)

    def _step_through_nuclei(self, *, is_forward: bool) -> None:
        view = self._get_view()
        index = view.browser.find_adjacent_index(self._review_position, is_forward=is_forward)
        if index is None:
            self.status.setText("There is no further nucleus in this direction.")
            return
        queue = view.browser.review_queue
        label = int(queue["label"][index])
        row, column = queue["y_px"][index], queue["x_px"][index]
        self._review_position = queue["quality"][index], label
        view.editor.move_window((round(row), round(column)))
        layer = view.editor.edit_layer
        layer.selected_label = label
        camera = self._viewer.scene.camera
        camera.center = (0, row * layer.scale[0], column * layer.scale[1])
        view_width_px = _VIEW_WIDTH_DIAMETERS * max(
            np.median(queue["diameter_px"]), queue["diameter_px"][index] / 2
        )
        camera.zoom = _TYPICAL_CANVAS_PX / (view_width_px * layer.scale[1])
        self._show_row(label, f"Nucleus {label} is number {index + 1:,} of {len(queue['label']):,}.")

    def _select_new_label(self) -> None:
        view = self._get_view()
        layer = view.editor.edit_layer
        self._last_new_label = max(view.browser.max_label, int(layer.data.max()), self._last_new_label) + 1
        layer.selected_label = self._last_new_label
        self._viewer.layers.selection.active = layer
        layer.mode = "paint"

    def _move_edit_window(self) -> None:
        editor = self._get_view().editor
        editor.move_window(editor.to_pixel(self._viewer.scene.camera.center))

    def _handle_click(self, viewer: Any, event: Any) -> Iterator[None]:
        """Show the row of the nucleus under a click. napari resumes this generator at each mouse event."""
        press_position = np.array(event.pos)
        yield
        while event.type == "mouse_move":
            yield
        if self.view and np.abs(event.pos - press_position).max() <= _MAX_CLICK_DISTANCE_PX:
            editor = self.view.editor
            is_inspecting = editor.edit_layer.mode in ("pan_zoom", "pick")
            if is_inspecting and (label := editor.read_label(editor.to_pixel(event.position))):
                self._show_row(label, f"Nucleus {label}.")

    def _show_row(self, label: int, message: str) -> None:
        self.row_table.setRowCount(0)
        with self.status.report_outcome("Not shown"):
            row = self._get_view().browser.read_row(label)
            self.row_table.setRowCount(len(row))
            for index, (name, value) in enumerate(row.items()):
                text = f"{value:.6g}" if isinstance(value, np.floating) else str(value)
                self.row_table.setItem(index, 0, QTableWidgetItem(name))
                self.row_table.setItem(index, 1, QTableWidgetItem(text))
            self.status.setText(
                message if row else f"Nucleus {label} is unsaved, or outside the included regions."
            )


def _create_button(text: str, on_click: Callable[[], None]) -> QPushButton:
    button = QPushButton(text)
    button.clicked.connect(lambda: on_click())  # The signal would pass its `checked` argument.
    return button
