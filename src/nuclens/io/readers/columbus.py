"""Reader for the multi-page TIFF files of a Columbus export, whose pages only its index file identifies."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import product
from pathlib import Path
from typing import NamedTuple

from nuclens.core.array_types import Array
from nuclens.core.errors import InputError
from nuclens.io.readers.instrument_metadata import (
    COLUMBUS_INDEX_NAME,
    InstrumentMetadata,
    iterate_elements,
    read_harmony_index,
)
from nuclens.io.readers.raster import Index, Raster, translate_read_errors

_NAME_PATTERN = re.compile(r"(?P<row>\d{3})(?P<column>\d{3})-(?P<site>\d+)")

type _PageIndices = dict[tuple[int, ...], int]
"""The page of each time point, plane and channel."""


class _ExportIndex(NamedTuple):
    metadata: InstrumentMetadata
    pages_by_file: Mapping[str, _PageIndices]


def apply_columbus_index(path: Path, rasters: Sequence[Raster]) -> Sequence[Raster]:
    """Return the `rasters` of the TIFF file `path`, with the axes TZCYX if a Columbus index lists it.

    Raises
    ------
    InputError
        If the index does not assign exactly one page to every time point, plane and channel.
    """
    index_path = path.with_name(COLUMBUS_INDEX_NAME)
    name_match = _NAME_PATTERN.fullmatch(path.stem)
    if name_match is None or not index_path.is_file():
        return rasters
    metadata, pages_by_file = _read_index(index_path.absolute(), index_path.stat().st_mtime_ns)
    pages = pages_by_file.get(path.name, {})
    raster = rasters[0]
    page_count = raster.shape[0] if len(raster.shape) == 3 else 1
    axis_ids = [sorted({key[axis] for key in pages}) for axis in range(3)]
    is_complete = set(pages) == set(product(*axis_ids)) and sorted(pages.values()) == list(range(page_count))
    if len(rasters) > 1 or raster.axes[-2:] != "YX" or len(raster.shape) > 3 or not is_complete:
        raise InputError(
            f"{path}: its pages do not match {COLUMBUS_INDEX_NAME}. Export the measurement again."
        )

    def read_plane(index: Index) -> Array:
        key = tuple(
            ids[position] for ids, position in zip(axis_ids, index, strict=False) if isinstance(position, int)
        )
        return raster.read((pages[key], *index[3:])[-len(raster.shape) :])

    channels = [metadata.channels.get(channel_id, metadata.default) for channel_id in axis_ids[2]]
    shape = raster.shape[-2:]
    return [
        replace(
            raster,
            axes="TZCYX",
            shape=(*map(len, axis_ids), *shape),
            read=read_plane,
            files=(path, index_path),
            channel_names=tuple(channel.name for channel in channels),
            spacing=channels[0].get_spacing(shape),
            well=f"r{int(name_match['row'])}c{int(name_match['column'])}",
            site=name_match["site"],
        )
    ]


@lru_cache(maxsize=1)
def _read_index(path: Path, mtime_ns: int) -> _ExportIndex:
    """Parse the index once for all files of a plate. `mtime_ns` invalidates the cached result."""
    pages_by_file: dict[str, _PageIndices] = {}
    with translate_read_errors(path):
        for element in iterate_elements(path, ("Image",)):
            url = element.find("{*}URL")
            if url is not None and url.text:
                key = tuple(
                    int(element.findtext(f"{{*}}{name}ID", "1")) for name in ("Timepoint", "Plane", "Channel")
                )
                pages_by_file.setdefault(url.text, {})[key] = int(url.get("BufferNo", "0"))
    return _ExportIndex(read_harmony_index(path.parent), pages_by_file)
