"""Reader for NumPy .npy files, which have no axis metadata."""

import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np

from nuclens.core.array_types import Array
from nuclens.core.errors import InputError
from nuclens.io.readers.raster import Index, Raster, translate_read_errors, wrap_array


def open_npy(path: Path) -> list[Raster]:
    """Return the single raster of a .npy file, with the axes that `wrap_array` assigns."""

    def read_pixels(index: Index) -> Array:
        # The file is mapped for one read only, because Windows prevents changes to a mapped file.
        with translate_read_errors(path):
            return np.array(open_npy_memmap(path)[index])

    return [replace(wrap_array(open_npy_memmap(path), str(path)), read=read_pixels, files=(path,))]


def open_npy_memmap(path: Path) -> Array:
    """Memory-map a .npy file read-only, without ever unpickling it.

    Raises
    ------
    InputError
        If the file is truncated or contains Python objects.
    """
    try:
        with warnings.catch_warnings(action="ignore"):  # NumPy warns about headers that Python 2 wrote.
            return np.lib.format.open_memmap(path, "r")
    except ValueError as error:
        raise InputError(
            f"{path}: the file is not a complete numeric array, and pickles such as Cellpose's _seg.npy "
            "are never opened. Save it as a PNG or TIFF image."
        ) from error
