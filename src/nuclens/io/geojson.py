"""Reader for GeoJSON files, including the properties that QuPath adds."""

import gzip
import json
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from nuclens.core.array_types import Array
from nuclens.core.errors import InputError

MAX_FILE_BYTES = 1 << 30
MAX_VERTICES = 1_000_000
"""The maximum number of vertices in one shape."""
_DETECTION_TYPES = {"cell", "detection", "tile", "pathcellobject", "pathdetectionobject"}

Polygon = list[Array]
"""The exterior ring, followed by the holes. Each is an (N, 2) array of x and y in pixels.

The origin is the top left corner of the top left pixel.
"""


@dataclass(frozen=True)
class GeoJsonFeature:
    """One object of a GeoJSON file.

    Attributes
    ----------
    polygons
        The polygons of the geometry. The list is empty for points and lines.
    nucleus_polygons
        The polygons of the nucleus, if the object is a QuPath cell.
    name, classification
        The object's name and class name, or empty strings.
    is_detection
        Whether QuPath marks the object as a detection, cell or tile, as opposed to an annotation.
    """

    polygons: list[Polygon]
    nucleus_polygons: list[Polygon]
    name: str
    classification: str
    is_detection: bool


def read_features(path: Path) -> list[GeoJsonFeature]:
    """Read all features, including nested child objects, from a plain, gzipped or zipped GeoJSON file.

    Raises
    ------
    InputError
        If the features are on several planes, or exceed `MAX_FILE_BYTES` or `MAX_VERTICES`.
    """
    content = json.loads(_read_bytes(path))
    top_level_features = content if isinstance(content, list) else content.get("features", [content])
    raw_features = list(_flatten_features(top_level_features))
    planes = [(feature.get("geometry") or {}).get("plane", {}) for feature in raw_features]
    if len({(plane.get("z", 0), plane.get("t", 0)) for plane in planes}) > 1:
        raise InputError(f"{path}: the objects are on several planes or time points. Export only one plane.")
    features = list(map(_parse_feature, raw_features))
    for feature in features:
        check_vertex_count(path, sum(len(ring) for polygon in feature.polygons for ring in polygon))
    return features


def check_file_size(path: Path, byte_count: int) -> None:
    """Raise `InputError` if `byte_count`, the size of the outlines in `path`, exceeds `MAX_FILE_BYTES`."""
    if byte_count > MAX_FILE_BYTES:
        raise InputError(f"{path}: the outline data exceeds the limit of 1 GB. Export a label image instead.")


def check_vertex_count(path: Path, vertex_count: int) -> None:
    """Raise `InputError` if the `vertex_count` of a shape in `path` exceeds `MAX_VERTICES`."""
    if vertex_count > MAX_VERTICES:
        raise InputError(
            f"{path}: a shape with {vertex_count:,} vertices exceeds the limit of {MAX_VERTICES:,}. "
            "Simplify it."
        )


def is_zipped_geojson(path: Path) -> bool:
    """Return whether the only member of the ZIP archive `path` is a .geojson or .json file."""
    with zipfile.ZipFile(path) as archive:
        return [Path(name).suffix.lower() for name in archive.namelist()] in ([".geojson"], [".json"])


def _read_bytes(path: Path) -> bytes:
    check_file_size(path, path.stat().st_size)
    if path.suffix.lower() == ".zip":
        with zipfile.ZipFile(path) as archive:
            check_file_size(path, archive.infolist()[0].file_size)
            return archive.read(archive.infolist()[0])
    if path.suffix.lower() != ".gz":
        return path.read_bytes()
    with gzip.open(path) as file:
        # Seeking measures the decompressed size in constant memory.
        check_file_size(path, file.seek(MAX_FILE_BYTES + 1))
        file.seek(0)
        return file.read()


def _flatten_features(features: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    for feature in features:
        properties = feature.get("properties") or {}
        if properties.get("objectType") != "root":
            yield feature
        yield from _flatten_features(properties.get("childObjects") or properties.get("children") or [])


def _parse_feature(feature: dict[str, Any]) -> GeoJsonFeature:
    properties = feature.get("properties") or {}
    classification = properties.get("classification") or {}
    if not isinstance(classification, str):
        classification = classification.get("name") or ": ".join(classification.get("names", []))
    object_type = properties.get("objectType") or properties.get("object_type") or feature.get("id")
    return GeoJsonFeature(
        polygons=_parse_polygons(feature.get("geometry", feature)),
        nucleus_polygons=_parse_polygons(feature.get("nucleusGeometry")),
        name=str(properties.get("name") or ""),
        classification=classification,
        is_detection=str(object_type).lower() in _DETECTION_TYPES,
    )


def _parse_polygons(geometry: dict[str, Any] | None) -> list[Polygon]:
    if geometry is None:
        return []
    if geometry["type"] == "GeometryCollection":
        return [polygon for member in geometry["geometries"] for polygon in _parse_polygons(member)]
    coordinates = geometry.get("coordinates", [])
    polygons = {"Polygon": [coordinates], "MultiPolygon": coordinates}.get(geometry["type"], [])
    return [[np.array(ring, float)[:, :2] for ring in polygon] for polygon in polygons if polygon]
