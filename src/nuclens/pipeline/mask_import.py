"""Import the labels of a run from another tool's masks."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import cv2
import numpy as np

from nuclens.core.array_types import Array, ResolvedValue, Window, WritablePlane
from nuclens.core.errors import InputError
from nuclens.core.windows import get_full_window, make_tile_grid
from nuclens.images.discovery import ImageSource
from nuclens.images.image import Image
from nuclens.io.files import get_format_suffix
from nuclens.io.hashing import compute_partial_hash
from nuclens.io.readers.raster import translate_read_errors
from nuclens.io.temporary_arrays import is_slide
from nuclens.masks import MaskEncoding, read_mask
from nuclens.masks.discovery import MaskDirectory, check_mask_shape
from nuclens.masks.pixel_encodings import decode_mask_pixels
from nuclens.masks.slide_masks import SlideMask, open_slide_mask
from nuclens.masks.xenium_boundaries import BOUNDARY_DESCRIPTION, BOUNDARY_SUFFIX, read_boundaries
from nuclens.pipeline.executors import Executor
from nuclens.pipeline.label_sources import FractionCallback, LabelResult, ignore_progress
from nuclens.segmentation.base import SegmentationPlan, TileResult
from nuclens.segmentation.tiling import segment_tiles

logger = logging.getLogger(__name__)

_TILE_PX = 2048
_HALO_PX = 256


@dataclass(frozen=True)
class _MaskReference:
    """A mask file, with the index and count of its time points if it is a stack; or a named array."""

    path: Path
    time_point: tuple[int, int] | None = None
    array: Array | None = None


@dataclass(frozen=True)
class MaskLabelSource:
    """Imports masks with their label values, so that tables can be joined on `label` across tools."""

    masks: Mapping[str, _MaskReference | InputError]
    """By image id, the mask reference, or the `InputError` from the failed lookup."""

    @classmethod
    def from_path(cls, path: Path, sources: Sequence[ImageSource]) -> Self:
        """Match the masks at `path`, a directory or one file, to the images in `sources`."""
        mask_directory = MaskDirectory(path, sources)
        if unmatched_paths := mask_directory.unmatched_paths:
            logger.warning("%d masks match no image, such as %s.", len(unmatched_paths), unmatched_paths[0])
        masks: dict[str, _MaskReference | InputError] = {}
        for source in sources:
            try:
                masks[source.id] = _MaskReference(*mask_directory.find_mask(source.id))
            except InputError as error:
                masks[source.id] = error
        return cls(masks)

    @classmethod
    def from_array(cls, array: Array, image_id: str) -> Self:
        """Use `array`, of shape `(height, width)` plus an optional colour axis, as the mask of one image."""
        if array.ndim not in (2, 3) or not array.size:
            raise InputError(f"masks: the shape {array.shape} is not that of a mask. Pass rows by columns.")
        return cls({image_id: _MaskReference(Path("masks"), array=array)})

    @property
    def identity(self) -> dict[str, str]:
        """The entry of the manifest that marks a run of imported masks."""
        return {"method": "masks"}

    def list_cache_inputs(self, image_id: str) -> list[object]:
        """Return a hash of the image's mask file. The image's cache key includes the time point."""
        path = self._get_reference(image_id).path
        with translate_read_errors(path):
            return [compute_partial_hash(path)]

    def write_labels(
        self,
        image: Image,
        labels: WritablePlane,
        checkpoint_directory: Path | None,
        executor: Executor,
        on_progress: FractionCallback = ignore_progress,
    ) -> LabelResult:
        """Decode the mask of `image` into `labels`, or raise `InputError`."""
        shape = image.info.shape
        reference = self._get_reference(image.info.id)
        path = reference.path
        if get_format_suffix(path) == BOUNDARY_SUFFIX and not reference.time_point:
            boundaries = SlideMask(
                read_boundaries(path, shape, image.info.pixel_size_um.value), MaskEncoding.LABELS
            )
            max_label = _copy_slide_mask(boundaries, labels, executor.worker_count, on_progress)
            return _describe_import(max_label, path, BOUNDARY_DESCRIPTION)
        if reference.array is None and is_slide(shape) and not reference.time_point:
            with open_slide_mask(path) as slide_mask:
                if slide_mask:
                    check_mask_shape(path, slide_mask.plane.shape, shape, "its image")
                    max_label = _copy_slide_mask(slide_mask, labels, executor.worker_count, on_progress)
                    return _describe_import(max_label, path, slide_mask.source)
        if reference.array is None:
            mask = read_mask(path, shape, reference.time_point)
        else:
            mask = decode_mask_pixels(path, reference.array)
        check_mask_shape(path, mask.value.shape, shape, "its image")
        labels[get_full_window(shape)] = mask.value
        return _describe_import(int(mask.value.max()), path, mask.source)

    def close(self) -> None:
        """Do nothing, because no file stays open between images."""

    def _get_reference(self, image_id: str) -> _MaskReference:
        if isinstance(reference := self.masks[image_id], InputError):
            raise reference
        return reference


def _describe_import(max_label: int, path: Path, description: str) -> LabelResult:
    return LabelResult(max_label, ResolvedValue(value=None, source=f"{path.name} is {description}"))


def _copy_slide_mask(
    mask: SlideMask, labels: WritablePlane, worker_count: int, on_progress: FractionCallback
) -> int:
    """Copy a label image, or label the connected components of a binary one. Return the largest label."""
    if mask.encoding is MaskEncoding.LABELS:
        max_label = 0
        for window in make_tile_grid(mask.plane.shape, _TILE_PX):
            tile = mask.plane[window].astype(np.uint32)
            labels[window] = tile
            max_label = max(max_label, int(tile.max()))
        return max_label

    def label_components(window: Window) -> TileResult:
        _, components = cv2.connectedComponents((mask.plane[window] != 0).view(np.uint8))
        return TileResult(np.asarray(components, np.int32))

    plan = SegmentationPlan(label_components, ResolvedValue(None, ""), _TILE_PX, _HALO_PX, 1)
    return len(segment_tiles(plan, labels, worker_count=worker_count, on_tile=on_progress).areas)
