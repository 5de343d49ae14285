"""Reader for PNG and JPEG files."""

from functools import cache
from pathlib import Path

import imagecodecs
import numpy as np
from PIL import Image

from nuclens.core.array_types import Array
from nuclens.core.errors import InputError
from nuclens.io.readers.raster import JPEG_END_MARKER, PixelSpacing, Raster, translate_read_errors

_COLOR_MODES = {"RGB", "RGBA", "P", "CMYK"}


def open_png_or_jpeg(path: Path) -> list[Raster]:
    """Return the single raster of a PNG or JPEG file, as grayscale or RGB without an alpha channel."""
    try:
        header = Image.open(path, formats=["PNG", "JPEG"])
    except Image.DecompressionBombError as error:
        raise InputError(
            f"{path}: the image exceeds the limit of 178 megapixels for PNG and JPEG. Save it as TIFF."
        ) from error
    with header:
        is_png = header.format == "PNG"
        if is_png and getattr(header, "n_frames", 1) > 1:
            raise InputError(f"{path}: an animated PNG contains several images. Save it as TIFF.")
    is_color = header.mode in _COLOR_MODES

    @cache
    def decode_pixels() -> Array:
        with translate_read_errors(path):
            if is_png:  # Pillow would reduce 16-bit color to 8 bits.
                pixels = np.atleast_3d(imagecodecs.png_decode(path.read_bytes()))
                return pixels[..., :3] if is_color else pixels[..., 0]
            with path.open("rb") as file, Image.open(file) as image:
                # The file position is now at the first scan. Pillow would decode a zeroed tail as pixels.
                if JPEG_END_MARKER not in file.read():
                    raise EOFError("the JPEG data has no end marker")
                return np.asarray(image.convert("RGB" if is_color else "L"))

    spacing = None
    if (dpi := header.info.get("dpi")) and all(dpi):
        spacing = PixelSpacing(1 / dpi[0], 1 / dpi[1], "inch", "the picture's resolution")
    raster = Raster(
        name=str(path),
        axes="YXS" if is_color else "YX",
        shape=(header.height, header.width, 3) if is_color else (header.height, header.width),
        dtype=np.dtype(np.uint16 if header.mode.startswith("I") else np.uint8),
        read=lambda index: decode_pixels()[index],
        close=decode_pixels.cache_clear,
        files=(path,),
        spacing=spacing,
    )
    return [raster]
