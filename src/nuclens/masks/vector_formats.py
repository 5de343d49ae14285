"""Readers for nuclear outlines in ImageJ ROI sets and GeoJSON files."""

import zipfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from nuclens.core.array_types import Array
from nuclens.core.errors import InputError
from nuclens.io.geojson import (
    GeoJsonFeature,
    Polygon,
    check_file_size,
    check_vertex_count,
    is_zipped_geojson,
    read_features,
)

Rings = list[Array]
"""A polygon as closed rings of shape (n, 2), in x and y from the image corner. The even-odd rule applies."""

_MAX_NUCLEUS_DIAMETER_PX = 500
_MIN_ENCLOSING_AREA_RATIO = 5
_MIN_ENCLOSED_FRACTION = 0.9


@dataclass(frozen=True)
class Outlines:
    """The polygons of a vector mask.

    Attributes
    ----------
    nuclei
        The nuclear outlines by label, which is the 1-based index in the file.
    enclosing_regions
        The regions drawn around the nuclei, or an empty list if they enclose less than 90% of the nuclei.
    source
        A description of how the file was interpreted, for display.
    """

    nuclei: dict[int, Rings]
    enclosing_regions: list[Rings]
    source: str


def read_imagej_rois(path: Path, *, include_annotations: bool = False) -> Outlines:
    """Read a `.roi` file or a ZIP archive of ROIs. An archive that contains GeoJSON goes to `read_geojson`.

    Raises
    ------
    InputError
        If the file contains no nuclear outline, has ROIs on several slices or exceeds a size limit.
    """
    from roifile import ROI_SUBTYPE, ROI_TYPE, ImagejRoi

    if path.suffix.lower() == ".zip" and is_zipped_geojson(path):
        return read_geojson(path, include_annotations=include_annotations)
    encoded_rois = _read_roi_bytes(path)
    area_types = (ROI_TYPE.POLYGON, ROI_TYPE.RECT, ROI_TYPE.OVAL, ROI_TYPE.FREEHAND, ROI_TYPE.TRACED)
    rois = {
        label: roi
        for label, roi in enumerate(map(ImagejRoi.frombytes, encoded_rois), 1)
        if roi.roitype in area_types and roi.subtype not in (ROI_SUBTYPE.TEXT, ROI_SUBTYPE.IMAGE)
    }
    for positions in (
        {roi.position for roi in rois.values() if not roi.c_position},
        {roi.z_position for roi in rois.values()},
        {roi.t_position for roi in rois.values()},
    ):
        # Position 0 means that the ROI is not associated with a slice.
        if len(positions - {0}) > 1:
            raise InputError(
                f"{path}: the ROIs are on several slices. Save those of one slice, or use Remove Positions."
            )
    vertex_counts = [max(roi.n_coordinates, roi.shape_roi_size // 3) for roi in rois.values()]
    check_vertex_count(path, max(vertex_counts, default=0))
    polygons = {
        label: [np.asarray(ring, float) for ring in roi.coordinates(multi=True)]
        for label, roi in rois.items()
    }
    return _classify_polygons(path, polygons, set(), "ImageJ ROIs", len(encoded_rois))


def read_geojson(path: Path, *, include_annotations: bool = False) -> Outlines:
    """Read a GeoJSON file, preferring the nuclei of QuPath cells, then detections, then any polygons.

    With `include_annotations`, the other polygons are nuclei too, unless they are regions.

    Raises
    ------
    InputError
        If the file has features but no nuclear outline, or exceeds a size limit.
    """
    all_features = read_features(path)
    features = [feature for feature in all_features if feature.polygons]
    if len(features) == 1:
        # Merged annotations are a single feature with one polygon per object.
        (merged_feature,) = features
        features = [
            GeoJsonFeature(
                [polygon], merged_feature.nucleus_polygons, "", merged_feature.classification, False
            )
            for polygon in merged_feature.polygons
        ]

    if any(feature.nucleus_polygons for feature in features):
        source = "the nuclei of QuPath cells"
        candidate_flags = [bool(feature.nucleus_polygons) for feature in features]
    elif 2 * sum(feature.is_detection for feature in features) >= len(features) > 0:
        source = "QuPath detections"
        candidate_flags = [feature.is_detection for feature in features]
    else:
        source = "GeoJSON areas"
        candidate_flags = [True] * len(features)

    polygons = {}
    excluded_labels = set()
    for label, (feature, is_candidate) in enumerate(zip(features, candidate_flags, strict=True), 1):
        polygons[label] = _flatten_rings(feature.nucleus_polygons or feature.polygons)
        # QuPath classes that end in * denote areas, not objects.
        if not (is_candidate or include_annotations) or feature.classification.endswith("*"):
            excluded_labels.add(label)
    return _classify_polygons(path, polygons, excluded_labels, source, max(len(all_features), len(features)))


def _read_roi_bytes(path: Path) -> list[bytes]:
    if path.suffix.lower() == ".roi":
        check_file_size(path, path.stat().st_size)
        return [path.read_bytes()]
    with zipfile.ZipFile(path) as archive:
        members = [member for member in archive.infolist() if _is_roi_member(member.filename)]
        if not members:
            raise InputError(
                f"{path}: the archive contains no .roi file. Save the set from ImageJ's ROI Manager."
            )
        check_file_size(path, sum(member.file_size for member in members))
        return [archive.read(member) for member in members]


def _is_roi_member(name: str) -> bool:
    # macOS adds an AppleDouble file with the prefix "._" for every member.
    return name.lower().endswith(".roi") and not name.rpartition("/")[2].startswith("._")


def _flatten_rings(polygons: list[Polygon]) -> Rings:
    return [ring for polygon in polygons for ring in polygon]


def _classify_polygons(
    path: Path, polygons: dict[int, Rings], excluded_labels: set[int], source: str, feature_count: int
) -> Outlines:
    """Separate nuclei from regions, which are too large for a nucleus or enclose more than two polygons."""
    import shapely

    if not feature_count:
        return Outlines({}, [], source)
    labels = np.array(list(polygons), int)
    lines = [shapely.LineString(np.concatenate([*rings, rings[0]])) for rings in polygons.values()]
    hulls = shapely.convex_hull(np.array(lines, object))
    areas = shapely.area(hulls)
    outer_indices, inner_indices = shapely.STRtree(shapely.centroid(hulls)).query(hulls, "contains")
    is_enclosing = areas[outer_indices] > _MIN_ENCLOSING_AREA_RATIO * areas[inner_indices]
    outer_indices = outer_indices[is_enclosing]
    inner_indices = inner_indices[is_enclosing]

    enclosed_counts = np.bincount(outer_indices, minlength=len(polygons))
    is_region = (enclosed_counts > 2) | (areas > np.pi / 4 * _MAX_NUCLEUS_DIAMETER_PX**2)
    is_nucleus = ~is_region & ~np.isin(labels, list(excluded_labels))
    nucleus_count = int(is_nucleus.sum())
    if not nucleus_count:
        raise InputError(f"{path}: the file contains only points, lines or regions. Outline each nucleus.")

    encloses_nucleus = ~is_nucleus[outer_indices] & is_nucleus[inner_indices]
    enclosing_regions = []
    if len(np.unique(inner_indices[encloses_nucleus])) >= _MIN_ENCLOSED_FRACTION * nucleus_count:
        enclosing_regions = [polygons[label] for label in labels[np.unique(outer_indices[encloses_nucleus])]]
    if feature_count > nucleus_count:
        source += f", leaving out {feature_count - nucleus_count} that mark no nucleus"
    return Outlines({int(label): polygons[label] for label in labels[is_nucleus]}, enclosing_regions, source)
