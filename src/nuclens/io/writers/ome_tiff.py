"""Writer of calibrated, multichannel OME-TIFF images."""

from collections.abc import Sequence
from pathlib import Path

import tifffile

from nuclens.core.array_types import Array
from nuclens.io.atomic_writes import write_atomically


def write_ome_tiff(
    path: Path, channels: Array, channel_names: Sequence[str], pixel_size_um: float | None
) -> None:
    """Write `channels`, an array of shape (C, Y, X) or (C, Z, Y, X), atomically to an OME-TIFF file."""
    metadata = {
        "axes": "CYX" if channels.ndim == 3 else "CZYX",
        "Channel": {"Name": list(channel_names)},
        **build_pixel_size_metadata(pixel_size_um),
    }
    with write_atomically(path) as temporary_path:
        tifffile.imwrite(temporary_path, channels, ome=True, photometric="minisblack", metadata=metadata)


def build_pixel_size_metadata(pixel_size_um: float | None) -> dict[str, float]:
    """Return the OME attributes for square pixels, or no attributes if `pixel_size_um` is None."""
    return {"PhysicalSizeX": pixel_size_um, "PhysicalSizeY": pixel_size_um} if pixel_size_um else {}
