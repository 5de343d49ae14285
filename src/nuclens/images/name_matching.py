"""Matching of names to images.

Two kinds of name refer to an image. A file name that another tool generated, such as that of a mask, may have
affixes and crop coordinates, and is matched by `NameIndex` and `ImageIndex`. A user-entered reference, such
as a sample sheet cell, is an image id or a path suffix, and is matched by `ImageReferenceResolver`.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

from nuclens.core.array_types import Shape
from nuclens.core.errors import UsageError
from nuclens.images.discovery import ImageSource
from nuclens.io.files import normalize_name, strip_extension

Origin = tuple[int, int]
"""The row and column of the top-left pixel of a crop."""

_MASK_KEYWORD_REGEX = (
    r"cp_masks|binary_seg_maps|component_data|masks?|labels?|seg|segmentation|roiset|rois?|gt|truth|pred"
    r"|annotations?|objects|nuclei"
)
_IMAGE_EXTENSION_REGEX = r"(\.ome)?(\.(tiff?|qptiff|png|jpe?g|czi|nd2|lif|dv|zarr))?"
_MASK_AFFIX_PATTERN = re.compile(
    rf"{_IMAGE_EXTENSION_REGEX}([ _.-]+({_MASK_KEYWORD_REGEX}))*$"
    rf"|(?:^|(?<=/))(mask of|{_MASK_KEYWORD_REGEX})[ _-]+"
)
_CROP_NAME_PATTERNS = [
    re.compile(r"(?P<image>.*?)_x(?P<x>\d+)_y(?P<y>\d+)(?:_w(?P<w>\d+)_h(?P<h>\d+))?"),
    re.compile(r"(?P<image>.*?) ?\[x=(?P<x>\d+),y=(?P<y>\d+),w=(?P<w>\d+),h=(?P<h>\d+)\]"),
]
_UNBOUNDED_SHAPE = (1 << 40, 1 << 40)
_MAX_LISTED_IDS = 12


def strip_mask_affixes(name: str) -> str:
    """Normalize `name`, and remove the affixes that tools add to mask names, such as `_cp_masks`."""
    normalized = normalize_name(name)
    return _MASK_AFFIX_PATTERN.sub("", normalized) or normalized


@dataclass(frozen=True)
class CropLocation:
    """The normalized name of an image, and the origin and shape of a crop within it, if they are known."""

    image_name: str
    origin: Origin | None = None
    shape: Shape | None = None

    @classmethod
    def from_name(cls, name: str) -> Self:
        """Parse `IMAGE_x1_y2`, `IMAGE_x1_y2_w3_h4` or `IMAGE [x=1,y=2,w=3,h=4]`, or a plain image name."""
        stripped_name = strip_mask_affixes(name)
        for pattern in _CROP_NAME_PATTERNS:
            if match := pattern.fullmatch(stripped_name):
                origin = (int(match["y"]), int(match["x"]))
                shape = (int(match["h"]), int(match["w"])) if match["w"] else None
                return cls(strip_mask_affixes(match["image"]), origin, shape)
        return cls(stripped_name)


class _CropRank(NamedTuple):
    """The sort key of a crop that contains a region. The minimum is the best crop."""

    cost: int
    region_origin: Origin


class NameIndex[Item]:
    """An index of `(name, item)` pairs that tolerates mask affixes and missing parent directories."""

    def __init__(self, items: Iterable[tuple[str, Item]]) -> None:
        self._by_name: dict[str, list[Item]] = {}
        self._by_stripped_name: dict[str, list[Item]] = {}
        self._by_basename: dict[str, list[tuple[str, Item]]] = {}
        self._crops_by_basename: dict[str, list[tuple[CropLocation, Item]]] = {}
        for name, item in items:
            stripped_name = strip_mask_affixes(name)
            self._by_name.setdefault(normalize_name(name), []).append(item)
            self._by_stripped_name.setdefault(stripped_name, []).append(item)
            self._by_basename.setdefault(_get_basename(stripped_name), []).append((stripped_name, item))
            crop = CropLocation.from_name(name)
            if crop.origin:
                self._crops_by_basename.setdefault(_get_basename(crop.image_name), []).append((crop, item))

    def find_items(self, name: str) -> list[Item]:
        """Return the items that match `name` exactly, else without mask affixes, else as a path suffix."""
        stripped_name = strip_mask_affixes(name)
        if items := self._by_name.get(normalize_name(name)) or self._by_stripped_name.get(stripped_name):
            return list(items)
        candidates = self._by_basename.get(_get_basename(stripped_name), [])
        return [item for candidate, item in candidates if _is_either_path_suffix(candidate, stripped_name)]

    def find_items_for_image(self, source: ImageSource) -> list[Item]:
        """Return the items that match the id of `source`, else its scene id, else any of its file names."""
        if items := self.find_items(source.id) or self.find_items(source.scene_id):
            return items
        stems = [strip_extension(path.name) for path in source.files]
        return list(dict.fromkeys(item for stem in stems for item in self.find_items(stem)))

    def find_region(
        self, name: str, location: CropLocation, shape: Shape | None
    ) -> tuple[list[Item], Origin | None]:
        """Find the items that contain a region.

        The order of precedence is an item that matches `name`, a larger crop, and the complete image.

        Parameters
        ----------
        name
            The name of the region.
        location
            The image of the region and its origin in that image.
        shape
            `(height, width)` of the region in pixels. If it is None, a crop need only contain the origin.

        Returns
        -------
        items : list
            The best matches. The list is empty if nothing matches.
        origin : tuple of int or None
            The origin of the region within the items, or None if they match `name` itself.
        """
        if items := self.find_items(name):
            return items, None
        if location.origin is None:
            return [], None
        ranked_items = [
            (rank, item)
            for crop, item in self._find_crops(location.image_name)
            if (rank := _rank_crop(crop, location.origin, shape))
        ]
        if not ranked_items:
            return self.find_items(location.image_name), location.origin
        best_rank = min(rank for rank, _ in ranked_items)
        return [item for rank, item in ranked_items if rank == best_rank], best_rank.region_origin

    def _find_crops(self, image_name: str) -> list[tuple[CropLocation, Item]]:
        candidates = self._crops_by_basename.get(_get_basename(image_name), [])
        return [(crop, item) for crop, item in candidates if crop.image_name == image_name] or [
            (crop, item) for crop, item in candidates if _is_either_path_suffix(crop.image_name, image_name)
        ]


class ImageIndex[Item]:
    """An index of `(image_id, files, item)` triples that is searched by id first, and then by file name."""

    def __init__(self, images: Iterable[tuple[str, Sequence[Path], Item]]) -> None:
        images = list(images)
        self._by_id = NameIndex((image_id, item) for image_id, _, item in images)
        self._by_file_name = NameIndex(
            (strip_extension(path.name), item) for _, files, item in images for path in files
        )

    def find_region(
        self, name: str, location: CropLocation, shape: Shape | None
    ) -> tuple[list[Item], Origin | None]:
        """Find the images that contain a region, as in `NameIndex.find_region`.

        An item is repeated if several of its files match.
        """
        items, origin = self._by_id.find_region(name, location, shape)
        if items:
            return items, origin
        return self._by_file_name.find_region(name, location, shape)


class ImageReferenceResolver:
    """Resolves a reference that is an image id, an alias, or a path suffix with or without the extension."""

    def __init__(self, sources: Sequence[ImageSource]) -> None:
        self._ids_by_name = {normalize_name(source.id): source.id for source in sources}
        # The innermost dictionaries are ordered sets of image ids.
        self._ids_by_alias: dict[str, dict[str, None]] = {}
        self._ids_by_path_suffix: dict[str, dict[tuple[Path, ...], dict[str, None]]] = {}
        for source in sources:
            for alias in source.aliases:
                self._ids_by_alias.setdefault(alias, {})[source.id] = None
            image_id = normalize_name(source.id)
            paths = [normalize_name(path.absolute().as_posix()) for path in source.files]
            for name in [
                image_id,
                image_id.removesuffix(source.id_suffix),
                *paths,
                *map(strip_extension, paths),
            ]:
                components = name.split("/")
                for start in range(len(components)):
                    ids_by_files = self._ids_by_path_suffix.setdefault("/".join(components[start:]), {})
                    ids_by_files.setdefault(source.files, {})[source.id] = None

    def resolve_reference(self, reference: str, error_prefix: str, *, required: bool = True) -> list[str]:
        """Return the id of one image, or the ids of all scenes and time points of one file or alias.

        Raises
        ------
        UsageError
            If `reference` matches several files, or if it matches none and is `required`. The message starts
            with `error_prefix`, which names the file and row of the reference.
        """
        key = normalize_name(reference).removeprefix("./")
        if key in self._ids_by_name:
            return [self._ids_by_name[key]]
        if ids := self._ids_by_alias.get(key) or self._ids_by_alias.get(strip_mask_affixes(key)):
            return list(ids)
        matches = [list(ids) for ids in self._ids_by_path_suffix.get(key, {}).values()]
        if len(matches) > 1:
            raise UsageError(
                f"{error_prefix}: '{reference}' matches both '{matches[0][0]}' and '{matches[1][0]}'. "
                "Use the full image id."
            )
        if not matches and required:
            id_list = ", ".join(list(self._ids_by_name.values())[:_MAX_LISTED_IDS])
            if len(self._ids_by_name) > _MAX_LISTED_IDS:
                id_list += " and more"
            raise UsageError(
                f"{error_prefix}: no image is named '{reference}'. The images are {id_list}. "
                "`nuclens inspect` lists their ids."
            )
        return matches[0] if matches else []


def _rank_crop(crop: CropLocation, origin: Origin, shape: Shape | None) -> _CropRank | None:
    """Rank `crop` as the source of the region at `origin`, or return None if it does not contain the region.

    The cost is the negated margin around the region in pixels. If `crop.shape` is None, it is the Manhattan
    distance from `crop.origin` to `origin`.
    """
    crop_top, crop_left = crop.origin or (0, 0)
    crop_height, crop_width = crop.shape or _UNBOUNDED_SHAPE
    height, width = shape or (1, 1)
    top = origin[0] - crop_top
    left = origin[1] - crop_left
    margin_px = min(top, left, crop_height - top - height, crop_width - left - width)
    if margin_px < 0:
        return None
    return _CropRank(-margin_px if crop.shape else top + left, (top, left))


def _get_basename(name: str) -> str:
    return name.rpartition("/")[2]


def _is_either_path_suffix(first_path: str, second_path: str) -> bool:
    """Return whether one path is a proper suffix of the other: `a/x` matches `x`, but not `b/x`."""
    return first_path.endswith("/" + second_path) or second_path.endswith("/" + first_path)
