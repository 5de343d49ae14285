"""The labels of one image with a user's unsaved edits."""

from pathlib import Path

import numpy as np

from nuclens.core.array_types import Array, Shape, Window
from nuclens.core.errors import InputError
from nuclens.core.windows import intersect_windows, list_tiles, to_local_window
from nuclens.io.label_images import open_labels
from nuclens.io.temporary_arrays import CHUNK_PX
from nuclens.runs.stage_cache import hash_label_file


class LabelBuffer:
    """A plane that reads the label file `path`, and holds the edited tiles in memory.

    The file is closed between reads, because an open file cannot be replaced on Windows.
    """

    def __init__(self, path: Path, shape: Shape) -> None:
        self.shape = shape
        self._path = path
        self._file_hash = hash_label_file(path)
        self._edited_tiles: dict[Window, Array] = {}

    @property
    def edited_windows(self) -> list[Window]:
        """The tiles that differ from the file."""
        return list(self._edited_tiles)

    def __getitem__(self, window: Window) -> Array:
        pixels = self._read_file(window)
        for tile in self._edited_tiles.keys() & list_tiles(window, CHUNK_PX, self.shape):
            overlap = intersect_windows(tile, window)
            pixels[to_local_window(overlap, window)] = self._edited_tiles[tile][
                to_local_window(overlap, tile)
            ]
        return pixels

    def write_tiles(self, window: Window, pixels: Array) -> None:
        """Store `pixels` as the content of `window`, which must consist of whole tiles of `CHUNK_PX`."""
        saved_pixels = self._read_file(window)
        for tile in list_tiles(window, CHUNK_PX, self.shape):
            local_tile = to_local_window(tile, window)
            if np.array_equal(pixels[local_tile], saved_pixels[local_tile]):
                self._edited_tiles.pop(tile, None)
            else:
                self._edited_tiles[tile] = pixels[local_tile].copy()

    def check_file_unchanged(self) -> None:
        """Raise `InputError` if the file was replaced, in which case saving would revert the other change."""
        if hash_label_file(self._path) != self._file_hash:
            raise InputError(
                f"Another command changed {self._path} after it was opened, so these edits cannot be saved. "
                "Open the run again."
            )

    def _read_file(self, window: Window) -> Array:
        with open_labels(self._path, self.shape) as labels:
            return np.array(labels[window], np.uint32)
