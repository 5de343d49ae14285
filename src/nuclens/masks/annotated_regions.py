"""Regions with ground-truth annotations, and their positions within images and masks."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from nuclens.core.array_types import Shape, Window
from nuclens.core.errors import InputError, UsageError
from nuclens.images.name_matching import CropLocation, ImageIndex, NameIndex, Origin, strip_mask_affixes
from nuclens.io.files import find_files, normalize_name, strip_extension
from nuclens.masks.discovery import check_mask_shape, list_masks
from nuclens.masks.reader import MASK_SUFFIXES

MasksByMethod = dict[str, list[tuple[str, Path]]]
"""The region ids and mask paths of every segmentation method."""

_REGION_DIRECTORY_PATTERN = re.compile(r"(?P<image>.*)_(?P<x>\d+)_(?P<y>\d+)")


@dataclass(frozen=True)
class AnnotatedRegion:
    """An image or crop that has a ground-truth mask.

    Attributes
    ----------
    id
        The name of the region.
    truth_path
        The ground-truth mask file.
    location
        The image and the crop coordinates that the name encodes.
    files_span_field
        Whether images and masks named `id` may contain the full field, as in the benchmark paper's layout.
    """

    id: str
    truth_path: Path
    location: CropLocation
    files_span_field: bool = False

    def find_sources[Item](
        self, index: NameIndex[Item] | ImageIndex[Item], shape: Shape | None
    ) -> tuple[list[Item], Origin | None]:
        """Return the items of `index` that contain this region, and the region's origin within the items."""
        return index.find_region(self.id, self.location, shape)

    def get_window(self, path: Path, file_shape: Shape, origin: Origin | None, shape: Shape) -> Window:
        """Return the window of this region within the image or mask at `path`.

        Parameters
        ----------
        path, file_shape
            The file that contains the region, and the file's `(height, width)` in pixels.
        origin
            The origin from `find_sources`.
        shape
            `(height, width)` of the region in pixels.

        Raises
        ------
        InputError
            If the region exceeds `file_shape`, or if it has no origin and the shapes differ.
        """
        if origin is None and file_shape != shape and self.files_span_field:
            origin = self.location.origin
        if origin is None:
            check_mask_shape(path, file_shape, shape, f"the ground truth of {self.id}")
        top, left = origin or (0, 0)
        bottom = top + shape[0]
        right = left + shape[1]
        if bottom > file_shape[0] or right > file_shape[1]:
            raise InputError(
                f"{path}: the region {self.id} exceeds the image bounds. Check the x and y in its name."
            )
        return slice(top, bottom), slice(left, right)


def list_annotated_regions(
    truth_path: Path, image_paths: Iterable[Path]
) -> tuple[list[AnnotatedRegion], MasksByMethod]:
    """List the regions of the ground-truth file or directory `truth_path`, skipping `image_paths`.

    Returns
    -------
    regions : list of AnnotatedRegion
        One region per ground-truth mask.
    masks_by_method : dict
        The predictions in the directory. It is empty unless the directory has the benchmark paper's layout,
        `[Fields/]REGION/{ground_truth,Platforms}/`.

    Raises
    ------
    UsageError
        If there is no mask, or if two masks annotate the same region.
    """
    root = truth_path / "Fields" if (truth_path / "Fields").is_dir() else truth_path
    if directories := {path.parent for path in root.glob("*/ground_truth")}:
        directories.update(path.parent for path in root.glob("*/Platforms"))
        return _list_paper_layout(sorted(directories))
    regions: dict[str, AnnotatedRegion] = {}
    for name, path in list_masks(truth_path, image_paths):
        new_region = AnnotatedRegion(name, path, CropLocation.from_name(name))
        region = regions.setdefault(strip_mask_affixes(name), new_region)
        if region.truth_path != path:
            raise UsageError(
                f"{region.truth_path} and {path.name} are ground-truth masks of the same image. Remove one."
            )
    return list(regions.values()), {}


def _list_paper_layout(directories: list[Path]) -> tuple[list[AnnotatedRegion], MasksByMethod]:
    regions = []
    masks_by_method: MasksByMethod = {}
    for directory in directories:
        if match := _REGION_DIRECTORY_PATTERN.fullmatch(directory.name):
            location = CropLocation(normalize_name(match["image"]), (int(match["y"]), int(match["x"])))
        else:
            location = CropLocation(normalize_name(directory.name))
        truth_directory = directory / "ground_truth"
        truth_path = min(truth_directory.glob("gr_tr.tif*"), default=truth_directory / "gr_tr.tiff")
        regions.append(AnnotatedRegion(directory.name, truth_path, location, files_span_field=True))
        if (directory / "Platforms").is_dir():
            for path in find_files([directory / "Platforms"], MASK_SUFFIXES):
                masks_by_method.setdefault(strip_extension(path.name), []).append((directory.name, path))
    return regions, masks_by_method
