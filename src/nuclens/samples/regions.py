"""Named regions of an image, such as the cores of a tissue microarray, from QuPath GeoJSON files."""

import math
import zlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import shapely
from shapely.geometry.base import BaseGeometry

from nuclens.core.array_types import Array
from nuclens.core.errors import UsageError, format_error
from nuclens.io.files import normalize_name
from nuclens.io.geojson import read_features

_QUPATH_IGNORE_CLASS = "Ignore*"
_UNBOUNDED_AREA = shapely.box(-1e9, -1e9, 1e9, 1e9)
_PIXEL_CENTER = 0.5
"""QuPath's origin is the corner of the first pixel, but `x_px` and `y_px` are relative to its center."""
_POINT_BATCH_SIZE = 1 << 14
_ROUNDING_ERROR = 1e-11
"""The fraction of an area below which a difference of areas is taken for 0."""
_GEOJSON_READ_ERRORS = (
    OSError,
    EOFError,
    RecursionError,
    zlib.error,
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
    shapely.errors.ShapelyError,
)


@dataclass(frozen=True)
class RegionAnnotation:
    """A QuPath annotation in pixel coordinates. Its `name` defaults to its `classification`."""

    name: str
    classification: str
    geometry: BaseGeometry

    @property
    def selectors(self) -> list[str]:
        """The values by which `--include` and `--exclude` select the annotation.

        They are its name, its class, and the components of a derived class such as `Tumor: Positive`.
        """
        class_components = map(str.strip, self.classification.split(":"))
        return list(filter(None, (self.name, self.classification, *class_components)))


def read_regions(path: Path) -> list[RegionAnnotation]:
    """Read the polygon annotations that have a name or a class from a GeoJSON file.

    Raises
    ------
    UsageError
        If the file is not valid GeoJSON or contains no such annotation.
    """
    annotations = []
    try:
        for feature in read_features(path):
            name = feature.name or feature.classification
            if not name or not feature.polygons or feature.is_detection:
                continue
            polygons = [
                shapely.make_valid(shapely.Polygon(shell, holes)) for shell, *holes in feature.polygons
            ]
            annotations.append(
                RegionAnnotation(
                    name=" ".join(name.split()),
                    classification=" ".join(feature.classification.split()),
                    geometry=shapely.union_all(polygons),
                )
            )
    except _GEOJSON_READ_ERRORS as error:
        raise UsageError(
            f"{path}: the file is not valid GeoJSON ({format_error(error)}). Export it from QuPath again."
        ) from error
    if not annotations:
        raise UsageError(
            f"{path}: no polygon has a name or a class. Name the annotations in QuPath, and export again."
        )
    return annotations


def check_region_bounds(path: Path, annotations: Sequence[RegionAnnotation], shape: Sequence[int]) -> None:
    """Raise `UsageError` if an annotation from `path` is entirely outside an image of `shape`."""
    image_box = _create_image_box(shape)
    for annotation in annotations:
        if not annotation.geometry.intersects(image_box):
            raise UsageError(
                f"{path}: '{annotation.name}' is outside the image of {shape[1]} x {shape[0]} px. "
                "Export the regions from that image, in pixel coordinates."
            )


def merge_regions_by_name(annotations: Sequence[RegionAnnotation]) -> dict[str, BaseGeometry]:
    """Return the union of the annotations of each name."""
    geometries_by_name: dict[str, list[BaseGeometry]] = {}
    for annotation in annotations:
        geometries_by_name.setdefault(annotation.name, []).append(annotation.geometry)
    return {name: shapely.union_all(geometries) for name, geometries in geometries_by_name.items()}


def compute_included_area(
    annotations: Sequence[RegionAnnotation], include: Collection[str], exclude: Collection[str]
) -> BaseGeometry | None:
    """Return the area in which nuclei are analyzed, or None if it is unrestricted.

    `include` and `exclude` select annotations by their `selectors`. QuPath's class `Ignore*` is always
    excluded, and an empty `include` selects the entire image.
    """

    def select_geometries(selectors: Collection[str]) -> list[BaseGeometry]:
        keys = set(map(normalize_name, selectors))
        return [
            annotation.geometry
            for annotation in annotations
            if not keys.isdisjoint(map(normalize_name, annotation.selectors))
        ]

    excluded_geometries = select_geometries([*exclude, _QUPATH_IGNORE_CLASS])
    if not (include or excluded_geometries):
        return None
    included_area = shapely.union_all(select_geometries(include)) if include else _UNBOUNDED_AREA
    return included_area.difference(shapely.union_all(excluded_geometries))


def contains_points(geometry: BaseGeometry, x_px: Array, y_px: Array) -> Array:
    """Return a boolean array that is true for the points inside `geometry` or on its boundary."""
    shapely.prepare(geometry)
    return np.asarray(shapely.intersects_xy(geometry, x_px + _PIXEL_CENTER, y_px + _PIXEL_CENTER))


def assign_region_names(regions: Mapping[str, BaseGeometry], x_px: Array, y_px: Array) -> Array:
    """Return for every point the name of the first region that contains it, or an empty string."""
    names = np.array([*regions, ""], object)
    region_indices = np.full(len(x_px), len(regions))
    geometries = np.array(list(regions.values()), object)
    shapely.prepare(geometries)
    tree = shapely.STRtree(geometries)
    for start in range(0, len(x_px), _POINT_BATCH_SIZE):
        x_batch = x_px[start : start + _POINT_BATCH_SIZE] + _PIXEL_CENTER
        y_batch = y_px[start : start + _POINT_BATCH_SIZE] + _PIXEL_CENTER
        point_indices, candidates = tree.query(shapely.points(x_batch, y_batch))
        is_inside = shapely.intersects_xy(
            geometries[candidates], x_batch[point_indices], y_batch[point_indices]
        )
        np.minimum.at(region_indices, start + point_indices[is_inside], candidates[is_inside])
    return np.asarray(names[region_indices])


def list_included_regions(
    regions: Mapping[str, BaseGeometry], included_area: BaseGeometry | None
) -> list[str]:
    """Return the names of the regions that overlap `included_area`, which is unrestricted if it is None."""
    if included_area is None:
        return list(regions)
    indexed_area = _IndexedArea(included_area)
    return [name for name, geometry in regions.items() if indexed_area.measure_overlap(geometry)]


def measure_areas(
    regions: Mapping[str, BaseGeometry], included_area: BaseGeometry | None, shape: Sequence[int]
) -> dict[str, float]:
    """Return the area in pixels of every region, clipped to `included_area` and to an image of `shape`.

    An overlap is assigned to the first region, and the key "" is the area outside all regions. Areas of 0 are
    omitted.
    """
    total_area = _create_image_box(shape).intersection(
        _UNBOUNDED_AREA if included_area is None else included_area
    )
    indexed_area = _IndexedArea(total_area)
    tree = shapely.STRtree(list(regions.values()))
    areas_px = {}
    for index, (name, geometry) in enumerate(regions.items()):
        neighbors = tree.query(geometry)
        earlier_area = shapely.union_all(tree.geometries[neighbors[neighbors < index]])
        areas_px[name] = indexed_area.measure_overlap(geometry.difference(earlier_area))
    areas_px[""] = total_area.area - math.fsum(areas_px.values())
    return {
        name: area_px for name, area_px in areas_px.items() if area_px > _ROUNDING_ERROR * total_area.area
    }


class _IndexedArea:
    """An area whose overlap with a small geometry takes time only for the nearby polygons and holes."""

    def __init__(self, area: BaseGeometry) -> None:
        parts = shapely.get_parts(shapely.get_parts(area))
        polygons = parts[shapely.get_type_id(parts) == shapely.GeometryType.POLYGON]
        rings, polygon_indices = shapely.get_rings(polygons, return_index=True)
        self._tree = shapely.STRtree(np.asarray(shapely.polygons(rings)))
        # The first ring of a polygon is its shell, and the others are holes.
        self._signs = np.where(np.diff(polygon_indices, prepend=-1) > 0, 1, -1)

    def measure_overlap(self, geometry: BaseGeometry) -> float:
        """Return the area of the intersection with `geometry`."""
        indices = self._tree.query(geometry)
        ring_areas = shapely.area(shapely.intersection(self._tree.geometries[indices], geometry))
        overlap = math.fsum(self._signs[indices] * ring_areas)
        return overlap if overlap > _ROUNDING_ERROR * geometry.area else 0.0


def _create_image_box(shape: Sequence[int]) -> BaseGeometry:
    return shapely.box(0, 0, shape[1], shape[0])
