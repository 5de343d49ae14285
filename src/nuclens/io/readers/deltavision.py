"""Reader for DeltaVision files, based on the mrc library."""

from pathlib import Path

import numpy as np

from nuclens.core.array_types import Array
from nuclens.io.readers.raster import Index, PixelSpacing, Raster, translate_read_errors

_HEADER_BYTES = 1024


def open_deltavision(path: Path) -> list[Raster]:
    """Return the single raster of a DeltaVision file, whose channels are named by wavelength."""
    import mrc  # A module-level import would increase the startup time of every command.

    with mrc.DVFile(path) as file:
        header = file.hdr
        axes = file.axes
        dtype = np.dtype(file.dtype)
        # Some writers store a count of 0 for a single time point or channel.
        shape = tuple(1 if length == 0 and axis in "TC" else length for axis, length in file.sizes.items())
    if np.prod(shape[:-2]) != header.n_sections:
        raise ValueError(f"the section count {header.n_sections} does not match the shape {shape}")
    data_offset = _HEADER_BYTES + header.ext_hdr_len
    wavelengths_nm = [getattr(header, f"wave{number}", 0) for number in range(1, header.nc + 1)]

    def read_pixels(index: Index) -> Array:
        with translate_read_errors(path):
            # Rows are stored bottom-up, but the coordinates of Fiji and QuPath outlines are top-down.
            return np.array(np.memmap(path, dtype, "r", data_offset, shape)[..., ::-1, :][index])

    raster = Raster(
        name=str(path),
        axes=axes,
        shape=shape,
        dtype=dtype,
        read=read_pixels,
        files=(path,),
        channel_names=tuple(f"{wavelength} nm" if wavelength > 0 else "" for wavelength in wavelengths_nm),
        spacing=PixelSpacing(header.dx, header.dy, "um", "the DeltaVision header"),
    )
    return [raster]
