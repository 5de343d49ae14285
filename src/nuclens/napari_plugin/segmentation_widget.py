"""The dock widget that segments the active image layer."""

from functools import partial
from typing import Any

import numpy as np
from napari.layers import Image as ImageLayer
from napari.qt.threading import create_worker
from qtpy.QtWidgets import QComboBox, QFormLayout, QPushButton, QSpinBox, QWidget

import nuclens
from nuclens.core.array_types import Array
from nuclens.core.errors import UsageError
from nuclens.io.temporary_arrays import is_slide
from nuclens.napari_plugin.status_label import StatusLabel
from nuclens.segmentation.network.presets import NETWORK_PRESETS

_MAX_DIAMETER_PX = 400


class SegmentationWidget(QWidget):
    """Runs `nuclens.segment` in a thread on the displayed plane of the active layer, and adds its labels."""

    def __init__(self, napari_viewer: Any) -> None:
        super().__init__()
        self._viewer = napari_viewer
        self._source_layer: Any = None
        self.method_box = QComboBox()
        self.method_box.addItems(list(NETWORK_PRESETS))
        self.diameter_box = QSpinBox()
        self.diameter_box.setRange(0, _MAX_DIAMETER_PX)
        self.diameter_box.setSpecialValueText("automatic")
        self.diameter_box.setSuffix(" px")
        self.segment_button = QPushButton("Segment the selected layer")
        self.segment_button.clicked.connect(lambda: self._start_segmentation())
        self.status = StatusLabel()
        form = QFormLayout(self)
        form.addRow("Method", self.method_box)
        form.addRow("Diameter", self.diameter_box)
        form.addRow(self.segment_button)
        form.addRow(self.status)

    def _start_segmentation(self) -> None:
        layer = self._viewer.layers.selection.active
        with self.status.report_outcome("Not segmented"):
            segment_plane = partial(
                nuclens.segment,
                self._read_displayed_plane(layer),
                method=self.method_box.currentText(),
                diameter_px=self.diameter_box.value() or None,
                pixel_size_um=_get_pixel_size_um(layer),
            )
            self.segment_button.setEnabled(False)
            self.status.setText("Segmenting…")
            self._source_layer = layer
            callbacks = {"returned": self._add_labels, "errored": self._show_error}
            create_worker(lambda: segment_plane(), _connect=callbacks, _start_thread=True)

    def _read_displayed_plane(self, layer: Any) -> Array:
        if not isinstance(layer, ImageLayer) or layer.rgb:
            raise UsageError("Select the image layer of the nuclear channel. Split an RGB layer first.")
        dims = self._viewer.dims
        if tuple(dims.displayed) not in [(dims.ndim - 2, dims.ndim - 1), (dims.ndim - 1, dims.ndim - 2)]:
            raise UsageError("Display the last two axes of the layer in 2D.")
        pixels = layer.data[0] if layer.multiscale else layer.data
        if is_slide(pixels.shape[-2:]):
            raise UsageError("The layer is a slide. Run `nuclens segment` on its file, and open that run.")
        position = np.round(layer.world_to_data(dims.point)[:-2]).astype(int).tolist()
        if not all(0 <= index < length for index, length in zip(position, pixels.shape, strict=False)):
            raise UsageError("The layer has no plane at the position of the sliders.")
        return np.asarray(pixels[*position, :, :])

    def _add_labels(self, result: nuclens.Segmentation) -> None:
        layer = self._source_layer
        self._viewer.add_labels(
            result.labels,
            name=f"{layer.name} nuclei",
            features=result.nuclei.drop(columns="image").assign(index=result.nuclei["label"]),
            scale=layer.scale[-2:],
            translate=layer.translate[-2:],
            rotate=layer.rotate[-2:, -2:],
            affine=layer.affine.affine_matrix[-3:, -3:],
            units=layer.units[-2:],
        )
        self.status.setText(f"{len(result.nuclei):,} nuclei.")
        self.segment_button.setEnabled(True)

    def _show_error(self, error: Exception) -> None:
        self.status.setText(f"Not segmented: {error}")
        self.segment_button.setEnabled(True)


def _get_pixel_size_um(layer: Any) -> float | None:
    """Return the pixel size of `layer`, or None unless its pixels are square and have a unit of length."""
    sizes = [abs(scale) * unit for scale, unit in zip(layer.scale[-2:], layer.units[-2:], strict=True)]
    if not all(size.is_compatible_with("um") for size in sizes):
        return None
    height_um, width_um = (float(size.m_as("um")) for size in sizes)
    return width_um if np.isclose(height_um, width_um, rtol=0.01) else None
