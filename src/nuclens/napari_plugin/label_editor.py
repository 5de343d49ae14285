"""The napari layers that show and edit the labels of one image."""

from typing import Any

import numpy as np
from napari.layers import Labels
from napari.utils.colormaps import DirectLabelColormap, label_colormap

from nuclens.core.array_types import Array, Window
from nuclens.core.windows import align_window, expand_window, get_full_window
from nuclens.corrections.edited_masks import EditedMask
from nuclens.io.temporary_arrays import CHUNK_PX, is_slide
from nuclens.napari_plugin.image_layers import build_transform
from nuclens.napari_plugin.label_buffer import LabelBuffer
from nuclens.napari_plugin.pyramid import Pyramid
from nuclens.runs.manifest import ProcessedImage
from nuclens.runs.run import Run

_EDIT_MARGIN_PX = 768
_CONTOUR_WIDTH_PX = 1
_FILL_OPACITY = 0.5


class LabelEditor:
    """The labels of `image`, initially editable around the pixel `center`.

    napari cannot paint into a pyramid. A slide therefore has a read-only pyramid, and an editable layer for
    one movable window. Edits are kept when the window moves.

    Attributes
    ----------
    edit_layer
        The layer for napari's label tools, which covers all of a field.
    layers
        The pyramid of a slide, followed by `edit_layer`.
    """

    def __init__(self, run: Run, image: ProcessedImage, center: tuple[int, int]) -> None:
        self._path = run.folder.labels(image.id)
        self._image = image
        self._buffer = LabelBuffer(self._path, image.shape)
        self._window = self._get_edit_window(center)
        self._pyramid = self._create_pyramid()
        transform = build_transform(image)
        self.edit_layer = Labels(self._buffer[self._window], name="nuclei", multiscale=False, **transform)
        self.edit_layer.brush_size = 5
        self.layers = [self.edit_layer]
        if self._pyramid:
            self.layers.insert(
                0, Labels(self._pyramid.levels, name="all nuclei", multiscale=True, **transform)
            )
            self.edit_layer.bounding_box.visible = True
            self.edit_layer.bounding_box.points = False
            self._place_edit_layer()

    def has_edits(self) -> bool:
        """Return whether the labels differ from those that are saved."""
        self._store_edits()
        return bool(self._buffer.edited_windows)

    def build_mask(self) -> EditedMask:
        """Return the edited labels, or raise `InputError` if the run's labels have changed meanwhile."""
        self._buffer.check_file_unchanged()
        self._store_edits()
        return EditedMask(self._path, self._buffer, edited_windows=self._buffer.edited_windows)

    def reload_labels(self) -> None:
        """Show the labels that are now saved, and discard any edits."""
        self._buffer = LabelBuffer(self._path, self._image.shape)
        self.edit_layer.data = self._buffer[self._window]
        self._pyramid = self._create_pyramid()
        if self._pyramid:
            self.layers[0].data = self._pyramid.levels

    def move_window(self, center: tuple[int, int]) -> None:
        """Make the surroundings of the pixel `center` editable."""
        window = self._get_edit_window(center)
        if self._pyramid is None or window == self._window:
            return
        self._store_edits()
        self._pyramid.refresh_window(self._window)
        self._window = window
        self._pyramid.hidden_window = window
        self.edit_layer.data = self._buffer[window]  # This also clears napari's undo history.
        self._place_edit_layer()
        self.layers[0].refresh()

    def to_pixel(self, position: Any) -> tuple[int, int]:
        """Convert a position in napari's world coordinates to a row and a column of the image."""
        row, column = np.round(np.asarray(position[-2:]) / self.edit_layer.scale).astype(int).tolist()
        return row, column

    def read_label(self, pixel: tuple[int, int]) -> int:
        """Return the label at `pixel`, which is 0 outside the image."""
        row, column = pixel
        rows, columns = self._window
        if rows.start <= row < rows.stop and columns.start <= column < columns.stop:
            return int(self.edit_layer.data[row - rows.start, column - columns.start])
        if 0 <= row < self._image.shape[0] and 0 <= column < self._image.shape[1]:
            return int(self._buffer[slice(row, row + 1), slice(column, column + 1)].item())
        return 0

    def set_colors(self, colors: dict[int, Array] | None) -> None:
        """Fill each label with its color and the others with white, or draw contours if `colors` is None."""
        if colors is None:
            colormap = label_colormap()
        else:
            colormap = DirectLabelColormap(color_dict={None: "white", 0: "transparent"})
            # The constructor would parse each color separately, which takes seconds for a slide.
            colormap.color_dict.update(colors)
        for layer in self.layers:
            layer.contour = _CONTOUR_WIDTH_PX if colors is None else 0
            layer.colormap = colormap
            layer.opacity = 1 if colors is None else _FILL_OPACITY

    def _create_pyramid(self) -> Pyramid | None:
        if not is_slide(self._image.shape):
            return None
        pyramid = Pyramid(self._buffer, np.dtype(np.uint32))
        pyramid.hidden_window = self._window
        return pyramid

    def _get_edit_window(self, center: tuple[int, int]) -> Window:
        shape = self._image.shape
        if not is_slide(shape):
            return get_full_window(shape)
        row, column = np.clip(center, 0, np.subtract(shape, 1)).tolist()
        window = expand_window((slice(row, row + 1), slice(column, column + 1)), _EDIT_MARGIN_PX, shape)
        return align_window(window, CHUNK_PX, shape)

    def _place_edit_layer(self) -> None:
        self.edit_layer.translate = self.edit_layer.scale * [span.start for span in self._window]

    def _store_edits(self) -> None:
        self._buffer.write_tiles(self._window, self.edit_layer.data)
