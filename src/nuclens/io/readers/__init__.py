"""One reader for each image file format. A reader reports the stored metadata and infers nothing.

To add a format, write a function that returns the rasters of a file, and register it in `_READERS`.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from nuclens.core.errors import InputError
from nuclens.io.files import get_format_suffix
from nuclens.io.readers.columbus import apply_columbus_index
from nuclens.io.readers.czi import open_czi
from nuclens.io.readers.deltavision import open_deltavision
from nuclens.io.readers.lif import open_lif
from nuclens.io.readers.nd2 import open_nd2
from nuclens.io.readers.npy import open_npy
from nuclens.io.readers.ome_companion import COMPANION_SUFFIX, open_ome_companion
from nuclens.io.readers.ome_zarr import open_zarr
from nuclens.io.readers.png_jpeg import open_png_or_jpeg
from nuclens.io.readers.raster import Raster, translate_read_errors
from nuclens.io.readers.tiff import open_tiff

_READERS: dict[str, Callable[[Path], Sequence[Raster]]] = {
    **dict.fromkeys([".tif", ".tiff"], lambda path: apply_columbus_index(path, open_tiff(path))),
    **dict.fromkeys([".qptiff", ".btf", ".tf8"], open_tiff),
    **dict.fromkeys([".png", ".jpg", ".jpeg"], open_png_or_jpeg),
    COMPANION_SUFFIX: open_ome_companion,
    ".zarr": open_zarr,
    ".czi": open_czi,
    ".nd2": open_nd2,
    ".lif": open_lif,
    **dict.fromkeys([".dv", ".r3d"], open_deltavision),
    ".npy": open_npy,
}
_UNSUPPORTED_SUFFIXES = [
    *[".lsm", ".zvi", ".oib", ".oif", ".oir", ".vsi", ".lof", ".ims", ".stk", ".ics", ".flex", ".c01"],
    *[".im3", ".svs", ".ndpi", ".scn", ".mrxs", ".bif", ".vms", ".isyntax", ".mcd", ".bmp", ".jp2"],
]
IMAGE_SUFFIXES = frozenset([*_READERS, *_UNSUPPORTED_SUFFIXES]) - {".npy"}
"""The suffixes that a directory search includes.

Unsupported formats are included so that they are reported instead of skipped. A .npy file is read only if it
is passed explicitly, because those in an image directory are usually masks.
"""


def open_rasters(path: Path) -> Sequence[Raster]:
    """Return one picklable raster for each scene of an image file, without loading the pixels.

    Raises
    ------
    InputError
        If the format is unsupported, or the file is corrupt or contains no image.
    """
    reader = _READERS.get(get_format_suffix(path))
    if reader is None:
        raise InputError(f"{path}: nuclens does not read this format. Export it as OME-TIFF.")
    with translate_read_errors(path):
        rasters = reader(path)
    if not rasters:
        raise InputError(f"{path}: the file contains no image. Copy or export it again.")
    return [
        replace(raster, reopen=partial(_open_scene, path.absolute(), scene_index))
        for scene_index, raster in enumerate(rasters)
    ]


def _open_scene(path: Path, scene_index: int) -> Raster:
    return open_rasters(path)[scene_index]
