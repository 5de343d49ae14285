"""One image of a run in a napari viewer."""

from contextlib import ExitStack
from typing import Any

import numpy as np

import nuclens
from nuclens.api.inputs import open_pipeline
from nuclens.api.options import PathLike, Paths
from nuclens.core.errors import UsageError
from nuclens.core.windows import expand_window
from nuclens.napari_plugin.image_layers import create_channel_layers, create_region_layers, create_spot_layers
from nuclens.napari_plugin.label_editor import LabelEditor
from nuclens.napari_plugin.nucleus_browser import NucleusBrowser
from nuclens.runs.label_files import is_label_file_current
from nuclens.runs.run import Run

_CONTRAST_MARGIN_PX = 384


class RunView:
    """The layers of the image `image_id` of `run`, or of its first image. The run is not locked.

    Raises
    ------
    UsageError
        If `run` is not a finished run, or has no such image.
    InputError
        If the image is missing or has changed, or its label file was edited.
    """

    def __init__(self, viewer: Any, run: Run | PathLike, image_id: str | None, images: Paths | None) -> None:
        self.images = images
        self._viewer = viewer
        with open_pipeline(run, images) as pipeline, ExitStack() as resources:
            run = pipeline.run
            record = run.images[0] if image_id is None else run.get_image(image_id)
            if not is_label_file_current(run.folder, record):
                raise pipeline.create_labels_error(record)
            image = resources.enter_context(pipeline.locator.open_image(record))
            self.browser = NucleusBrowser(run, record)
            row, column = self._find_typical_pixel()
            sample_window = expand_window(
                (slice(row, row + 1), slice(column, column + 1)), _CONTRAST_MARGIN_PX, record.shape
            )
            self.editor = LabelEditor(run, record, (row, column))
            self._spot_layers = list(create_spot_layers(run, record))
            self._other_layers = [
                *create_channel_layers(record, image, sample_window),
                *create_region_layers(run, record),
                *self.editor.layers,
            ]
        self._image = image

    def add_layers(self) -> None:
        """Add the layers to the viewer, and activate the editable one."""
        self._show_layers([*self._other_layers, *self._spot_layers])

    def close(self) -> None:
        """Remove the layers from the viewer, and close the image files."""
        self._remove_layers([*self._spot_layers, *reversed(self._other_layers)])
        self.close_files()

    def close_files(self) -> None:
        """Close the image files. A layer that is drawn later opens them again."""
        with self._image:
            pass

    def save_corrections(self) -> nuclens.Correction:
        """Store the edits with `nuclens.correct`, and show the updated labels and spots."""
        image_id = self.browser.image.id
        masks = {image_id: self.editor.build_mask()}
        try:
            correction = nuclens.correct(self.browser.run, masks, images=self.images)
        except OSError as error:
            try:
                nuclens.open_run(self.browser.run.folder.path)
            except UsageError as pending_error:  # The corrections are stored, but an output is not writable.
                raise UsageError(f"{error}. {pending_error} Then open the run again.") from error
            raise
        self.browser = NucleusBrowser(correction.run, correction.run.get_image(image_id))
        self.editor.reload_labels()
        self._remove_layers(self._spot_layers)
        self._spot_layers = list(create_spot_layers(correction.run, self.browser.image))
        self._show_layers(self._spot_layers)
        return correction

    def _find_typical_pixel(self) -> tuple[int, int]:
        """Return the centroid of the nucleus of median quality, which is in tissue, or the image's center."""
        queue = self.browser.review_queue
        if index := len(queue["label"]) // 2:
            return int(queue["y_px"][index]), int(queue["x_px"][index])
        row, column = np.floor_divide(self.browser.image.shape, 2).tolist()
        return row, column

    def _show_layers(self, layers: list[Any]) -> None:
        for layer in layers:
            self._viewer.add_layer(layer)
        if self.editor.edit_layer in self._viewer.layers:
            self._viewer.layers.selection.active = self.editor.edit_layer

    def _remove_layers(self, layers: list[Any]) -> None:
        for layer in layers:
            if layer in self._viewer.layers:
                self._viewer.layers.remove(layer)
