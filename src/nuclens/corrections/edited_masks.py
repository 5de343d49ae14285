"""Open a mask that a user edited, and check that it can represent the nuclei of its image."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from nuclens.core.array_types import Array, Plane, Shape, Window
from nuclens.core.errors import InputError
from nuclens.io.files import get_format_suffix
from nuclens.io.readers.raster import translate_read_errors
from nuclens.io.temporary_arrays import is_slide
from nuclens.masks import MaskEncoding, is_vector_format, read_mask
from nuclens.masks.discovery import check_mask_shape
from nuclens.masks.rasterization import fill_polygons, rasterize_outlines
from nuclens.masks.slide_masks import open_mask_plane
from nuclens.masks.vector_formats import Rings, read_geojson, read_imagej_rois

_MIN_VISIBLE_FRACTION = 0.75
_BINARY_ENCODINGS = (MaskEncoding.BINARY, MaskEncoding.INVERTED_BINARY, MaskEncoding.ALPHA)


@dataclass(frozen=True)
class EditedMask:
    """The labels of one image after a user's edits.

    Attributes
    ----------
    name
        The file or argument to name in messages.
    encoding
        Only the values of a `LABELS` mask were chosen by the user.
    edited_windows
        Disjoint windows outside which `plane` is known to be unedited, or None.
    annotated_area
        A boolean mask of the regions whose nuclei a file of outlines lists, or None for the whole image.
    polygons
        The outlines from which `plane` was rasterized, by their value in it.
    """

    name: Path
    plane: Plane
    encoding: MaskEncoding = MaskEncoding.LABELS
    edited_windows: Sequence[Window] | None = None
    annotated_area: Array | None = None
    polygons: Mapping[int, Rings] = field(default_factory=dict)

    @property
    def is_binary(self) -> bool:
        """Whether the mask cannot separate nuclei that touch."""
        return self.encoding in _BINARY_ENCODINGS

    def check_visible(self, value: int, visible_area_px: int) -> None:
        """Raise `InputError` if other polygons hide over a quarter of the polygon `value`, if any."""
        if value not in self.polygons:
            return
        vertices = np.concatenate(self.polygons[value])
        size_xy = self.plane.shape[::-1]
        corner = np.floor(vertices.min(axis=0)).clip(0, size_xy)
        width, height = (np.ceil(vertices.max(axis=0)).clip(0, size_xy) - corner).astype(int).tolist()
        rings = [ring - corner for ring in self.polygons[value]]
        area_px = np.count_nonzero(fill_polygons({1: rings}, (height, width)))
        if visible_area_px < _MIN_VISIBLE_FRACTION * area_px:
            x_px, y_px = vertices.mean(axis=0)
            raise InputError(
                f"{self.name}: outlines overlap near x = {x_px:.0f}, y = {y_px:.0f}. "
                "Delete the outline that the new one replaces."
            )


@contextmanager
def open_edited_mask(path: Path, shape: Shape) -> Iterator[EditedMask]:
    """Yield the mask in `path`, or raise `InputError` if it is not a valid mask of an image of `shape`.

    The label image of a slide is read by window.
    """
    if is_vector_format(path):
        yield _read_polygons(path, shape)
        return
    if is_slide(shape) and (plane := open_mask_plane(path)):
        with closing(plane.raster):
            check_mask_shape(path, plane.shape, shape, "its image")
            plane.check_complete()
            yield EditedMask(path, plane)
        return
    mask = read_mask(path, shape)
    check_mask_shape(path, mask.value.shape, shape, "its image")
    yield EditedMask(path, mask.value, mask.encoding)


def _read_polygons(path: Path, shape: Shape) -> EditedMask:
    read_outlines = read_imagej_rois if get_format_suffix(path) in (".zip", ".roi") else read_geojson
    with translate_read_errors(path):
        # A nucleus that is drawn in QuPath is an annotation, whereas the exported ones are detections.
        outlines = read_outlines(path, include_annotations=True)
        mask = rasterize_outlines(path, outlines, shape)
    return EditedMask(path, mask.value, mask.encoding, None, mask.annotated_area, outlines.nuclei)
