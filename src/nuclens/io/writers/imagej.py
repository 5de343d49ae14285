"""Writer of ROI sets for ImageJ's ROI Manager."""

import io
import zipfile
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

import numpy as np
import shapely
from roifile import ROI_TYPE, ImagejRoi

from nuclens.core.array_types import Array
from nuclens.io.atomic_writes import write_atomically
from nuclens.io.writers.qupath import NucleusPolygons, is_simple_polygon

MAX_ROIS_PER_SET = 50_000
"""The maximum number of ROIs per archive. The ROI Manager cannot handle larger sets, so they are split."""
_MAX_INT16 = 32_767
_ROI_FORMAT_VERSION = 228
_MOVE_TO = 0
_LINE_TO = 1
_CLOSE_PATH = 4


def write_roi_sets(directory: Path, name: str, chunks: Iterable[NucleusPolygons]) -> list[Path]:
    """Write one ROI per nucleus, named by its label, and return the paths of the archives.

    The first `MAX_ROIS_PER_SET` ROIs are written to NAME.zip in `directory`, the next to NAME.part2.zip,
    and so on. No file is written if there are no nuclei.
    """
    rois = chain.from_iterable(map(_create_rois, chunks))
    paths: list[Path] = []
    for first_roi in rois:
        paths.append(directory / (f"{name}.part{len(paths) + 1}.zip" if paths else f"{name}.zip"))
        buffer = io.BytesIO()  # Writing directly to a file would take several system calls per member.
        with zipfile.ZipFile(buffer, "w") as archive:
            for roi in chain([first_roi], islice(rois, MAX_ROIS_PER_SET - 1)):
                archive.writestr(zipfile.ZipInfo(f"{roi.name}.roi"), roi.tobytes())
        with write_atomically(paths[-1]) as temporary_path:
            temporary_path.write_bytes(buffer.getbuffer())
    return paths


def _create_rois(chunk: NucleusPolygons) -> Iterator[ImagejRoi]:
    bounds = shapely.bounds(chunk.nuclei).astype(int)
    vertex_counts = shapely.get_num_coordinates(chunk.nuclei)
    origins = bounds[:, :2].repeat(vertex_counts, 0)
    vertices = (shapely.get_coordinates(chunk.nuclei) - origins).astype(np.int16)
    offsets = np.cumsum(vertex_counts) - vertex_counts
    is_traced = is_simple_polygon(chunk.nuclei) & (bounds.max(1) <= _MAX_INT16)
    labels = chunk.table["label"].tolist()
    for index, (label, (left, top, right, bottom)) in enumerate(zip(labels, bounds.tolist(), strict=True)):
        roi = ImagejRoi(
            name=str(label), left=left, top=top, right=right, bottom=bottom, version=_ROI_FORMAT_VERSION
        )
        if is_traced[index]:
            roi.roitype = ROI_TYPE.TRACED
            roi.n_coordinates = int(vertex_counts[index]) - 1
            roi.integer_coordinates = vertices[offsets[index] : offsets[index] + roi.n_coordinates]
        else:  # A composite ROI supports holes, multiple components and coordinates beyond 16 bits.
            roi.roitype = ROI_TYPE.RECT
            roi.multi_coordinates = np.concatenate(list(_encode_rings(chunk.nuclei[index])), dtype=np.float32)
            roi.shape_roi_size = len(roi.multi_coordinates)
        yield roi


def _encode_rings(geometry: shapely.Geometry) -> Iterator[Array]:
    """Yield each ring as a flat array of path opcodes, with x and y after each move or line opcode."""
    for ring in shapely.get_rings(shapely.get_parts(geometry)):
        vertices = shapely.get_coordinates(ring)[:-1]
        opcodes = [_MOVE_TO, *[_LINE_TO] * (len(vertices) - 1)]
        yield np.append(np.column_stack([opcodes, vertices]), _CLOSE_PATH)
