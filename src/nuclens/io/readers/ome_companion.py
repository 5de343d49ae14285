"""Reader for OME-TIFF datasets whose metadata is in a separate companion file."""

from pathlib import Path
from xml.etree import ElementTree

from nuclens.core.errors import InputError
from nuclens.io.readers.raster import Raster, translate_read_errors
from nuclens.io.readers.tiff import open_tiff_dataset

COMPANION_SUFFIX = ".ome"


def open_ome_companion(path: Path) -> list[Raster]:
    """Return one raster for each image of the companion file `path`."""
    pixel_paths = list_companion_pixel_files(path)
    if not pixel_paths:
        raise InputError(f"{path}: the OME-XML file refers to no TIFF file. Export the image as OME-TIFF.")
    # tifffile would omit an image whose files are all missing.
    if missing_paths := [pixel_path for pixel_path in pixel_paths if not pixel_path.is_file()]:
        raise InputError(
            f"{path}: some planes are in files that are not here, such as {missing_paths[0].name}. "
            "Move all files into one directory."
        )
    # tifffile resolves the file names relative to the TIFF file that it opens.
    if pixel_paths[0].parent != path.parent:
        raise InputError(f"{path}: its TIFF files are in another directory. Convert the image to one file.")
    root = ElementTree.parse(path).getroot()
    return open_tiff_dataset(path, pixel_paths[0], ElementTree.tostring(root, encoding="unicode"))


def list_companion_pixel_files(path: Path) -> list[Path]:
    """Return the TIFF files that the companion file `path` refers to, or raise `InputError`."""
    with translate_read_errors(path):
        elements = ElementTree.parse(path).iterfind(".//{*}TiffData/{*}UUID[@FileName]")
        return list(dict.fromkeys(path.parent / element.attrib["FileName"] for element in elements))
