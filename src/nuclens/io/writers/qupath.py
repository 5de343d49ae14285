"""Writer of GeoJSON that QuPath 0.4 or later imports as detections with measurements."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import shapely

from nuclens.core.array_types import Array, ColumnTable
from nuclens.core.column_table import select_rows
from nuclens.io.atomic_writes import write_atomically

_NULL_MEMBER_PATTERN = re.compile(r',"(?:[^"\\]|\\.)*":null')
"""Matches a null JSON member after a comma. The first member is the label, which is never null."""
_ROWS_PER_BATCH = 2000


@dataclass(frozen=True)
class NucleusPolygons:
    """Rows of nuclei.csv with their outlines.

    Attributes
    ----------
    table
        The measurements, with one row per nucleus.
    nuclei
        One shapely geometry per row, with integer x and y in pixels.
    cells
        One cell geometry per row, or None if there are no cell outlines.
    """

    table: ColumnTable
    nuclei: Array
    cells: Array | None


def is_simple_polygon(geometries: Array) -> Array:
    """Return a boolean mask of the shapely `geometries` that are a single polygon without holes."""
    is_polygon = shapely.get_type_id(geometries) == shapely.GeometryType.POLYGON
    return np.asarray(is_polygon & (shapely.get_num_interior_rings(geometries) == 0))


def write_geojson(path: Path, chunks: Iterable[NucleusPolygons]) -> None:
    """Write a feature collection atomically, with one QuPath detection or cell per nucleus.

    Numeric columns become measurements, and text columns become metadata.
    """
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("w", encoding="utf-8", newline="\n") as file,
    ):
        file.write('{"type":"FeatureCollection","features":[')
        separator = "\n"
        for chunk in chunks:
            for start in range(0, len(chunk.nuclei), _ROWS_PER_BATCH):
                features = _serialize_features(chunk, slice(start, start + _ROWS_PER_BATCH))
                file.write(separator + ",\n".join(features))
                separator = ",\n"
        file.write("\n]}\n")


def _serialize_features(chunk: NucleusPolygons, rows: slice) -> Iterator[str]:
    table = select_rows(chunk.table, rows)
    text_columns = {name: column for name, column in table.items() if column.dtype.kind == "O"}
    metadata = _serialize_rows(pd.DataFrame(text_columns))
    # QuPath accepts only numbers as measurements, and fails on null.
    numeric_columns = {
        name: column
        for name, column in table.items()
        if name not in text_columns and not np.isnan(column).all()
    }
    measurement_matrix = np.array(list(numeric_columns.values()), float).T
    measurements = _serialize_rows(pd.DataFrame(measurement_matrix, columns=list(numeric_columns)))
    has_nulls = ~np.isfinite(measurement_matrix).all(axis=1)
    nuclei = _serialize_geometries(chunk.nuclei[rows])
    if chunk.cells is None:
        geometry_members = [f'"geometry":{nucleus}' for nucleus in nuclei]
    else:
        geometry_members = [
            f'"geometry":{cell},"nucleusGeometry":{nucleus}'
            for cell, nucleus in zip(_serialize_geometries(chunk.cells[rows]), nuclei, strict=True)
        ]
    object_type = json.dumps("detection" if chunk.cells is None else "cell")
    for index, label in enumerate(table["label"].tolist()):
        measurements_json = (
            _NULL_MEMBER_PATTERN.sub("", measurements[index]) if has_nulls[index] else measurements[index]
        )
        properties = (
            f'"objectType":{object_type},"name":"{label}",'
            f'"measurements":{measurements_json},"metadata":{metadata[index]}'
        )
        yield f'{{"type":"Feature",{geometry_members[index]},"properties":{{{properties}}}}}'


def _serialize_rows(table: pd.DataFrame) -> list[str]:
    return table.to_json(orient="records", lines=True, double_precision=7).split("\n")


def _serialize_geometries(geometries: Array) -> list[str]:
    """Return one GeoJSON string per geometry.

    Simple polygons are formatted directly, which is many times faster than `shapely.to_geojson`.
    """
    coordinates = shapely.get_coordinates(geometries).astype(int).ravel().tolist()
    stops = (2 * np.cumsum(shapely.get_num_coordinates(geometries))).tolist()
    geojson_strings = []
    start = 0
    for geometry, is_simple, stop in zip(geometries, is_simple_polygon(geometries), stops, strict=True):
        if is_simple:
            ring = ("[%d,%d]," * ((stop - start) // 2) % tuple(coordinates[start:stop]))[:-1]
            geojson_strings.append(f'{{"type":"Polygon","coordinates":[[{ring}]]}}')
        else:
            geojson_strings.append(str(shapely.to_geojson(geometry)))
        start = stop
    return geojson_strings
