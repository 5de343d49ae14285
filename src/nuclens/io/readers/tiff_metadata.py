"""Channel names and pixel spacing from OME-XML, ImageJ metadata, QPTIFF descriptions and TIFF tags."""

import re
from functools import lru_cache
from xml.etree import ElementTree

from tifffile import RESUNIT, TiffFile

from nuclens.core.sequences import count_common_prefix
from nuclens.io.readers.raster import PixelSpacing
from nuclens.io.readers.tiff_vendor_metadata import (
    is_harmony_page,
    read_vendor_channel_names,
    read_vendor_spacing,
)

_UNITS = {RESUNIT.INCH: "inch", RESUNIT.CENTIMETER: "cm", RESUNIT.MILLIMETER: "mm", RESUNIT.MICROMETER: "um"}
_TIFF_DATA_ATTRIBUTES = ("IFD", "PlaneCount", "FirstC", "FirstZ", "FirstT")


def read_channel_names(tiff: TiffFile, series_index: int) -> tuple[str, ...]:
    """Return the channel names of a series, or an empty tuple if the file stores none."""
    series = tiff.series[series_index]
    if (pixels_element := _find_ome_pixels(tiff, series_index)) is not None:
        return tuple(channel.get("Name", "") for channel in pixels_element.findall("{*}Channel"))
    if "<PerkinElmer-QPI-ImageDescription" in series.keyframe.description:
        return tuple(_parse_qpi_name(page.aspage().description) for page in series.pages if page is not None)
    if series.kind == "imagej":
        channel_count = series.sizes.get("C", 1)
        if channel_count > 1 or series.size == series.keyframe.size:
            return read_slice_labels(tiff)[:channel_count]
        return ()
    return read_vendor_channel_names(series)


def read_channel_dyes(tiff: TiffFile, series_index: int) -> tuple[str, ...]:
    """Return the dye of each channel of an OME series, or an empty tuple for another kind of series."""
    pixels_element = _find_ome_pixels(tiff, series_index)
    channels = [] if pixels_element is None else pixels_element.findall("{*}Channel")
    return tuple(channel.get("Fluor", "") for channel in channels)


def read_slice_labels(tiff: TiffFile) -> tuple[str, ...]:
    """Return ImageJ's label of each plane, without file extension and common underscore-separated prefix.

    The channel index varies fastest.
    """
    labels = (tiff.imagej_metadata or {}).get("Labels", [])
    lines = [label.partition("\n")[0] for label in ([labels] if isinstance(labels, str) else labels)]
    # Bio-Formats generates labels such as "c:1/3 - file", which do not name a channel.
    lines = ["" if re.match(r"[czt]:\d+", line) else line for line in lines]
    token_lists = [re.split(r"(?<=_)", re.sub(r"\.(tiff?|png)$", "", line)) for line in lines]
    prefix_length = count_common_prefix(token_lists)
    return tuple("".join(tokens[min(prefix_length, len(tokens) - 1) :]) for tokens in token_lists)


def read_spacing(tiff: TiffFile, series_index: int) -> PixelSpacing | None:
    """Return the pixel spacing from the OME or vendor metadata, else from the resolution tags, else None."""
    pixels_element = _find_ome_pixels(tiff, series_index)
    if pixels_element is not None and (pixel_width := pixels_element.get("PhysicalSizeX")):
        x_unit = pixels_element.get("PhysicalSizeXUnit", "µm")
        pixel_height = pixels_element.get("PhysicalSizeY")
        y_unit = pixels_element.get("PhysicalSizeYUnit", "µm") if pixel_height else x_unit
        return PixelSpacing(
            float(pixel_width), float(pixel_height or pixel_width), x_unit, "the OME metadata", y_unit
        )
    page = tiff.series[series_index].keyframe
    if spacing := read_vendor_spacing(page):
        return spacing
    x_resolution, y_resolution = page.resolution
    if "XResolution" not in page.tags or not x_resolution or not y_resolution:
        return None
    if unit := (tiff.imagej_metadata or {}).get("unit", ""):
        return PixelSpacing(1 / x_resolution, 1 / y_resolution, str(unit), "the ImageJ calibration")
    if page.resolutionunit in _UNITS and not is_harmony_page(page):
        unit = _UNITS[RESUNIT(page.resolutionunit)]
        return PixelSpacing(
            1 / x_resolution, 1 / y_resolution, unit, "the TIFF resolution", is_resolution_tag=True
        )
    return None


def read_plate_position(tiff: TiffFile, series_index: int) -> tuple[str, str]:
    """Return the well, as in `r1c1`, and the 1-based site of an OME series. Without a plate, both are ''."""
    image = _find_ome_image(tiff, series_index)
    if image is None:
        return "", ""
    return _index_plate_positions(tiff.ome_metadata).get(image.get("ID"), ("", ""))


def read_metadata_file_name(tiff: TiffFile) -> str | None:
    """Return the name of the file with the full metadata, if `tiff` has only an OME `BinaryOnly` element."""
    if not tiff.ome_metadata or "BinaryOnly" not in tiff.ome_metadata:
        return None
    element = _parse_ome(tiff.ome_metadata).find("{*}BinaryOnly")
    return None if element is None else element.get("MetadataFile")


def check_ome_metadata(tiff: TiffFile) -> None:
    """Raise `ValueError` if an OME image element is invalid or has no corresponding series.

    tifffile would omit such an image, or read its planes without their metadata.
    """
    try:
        images = _parse_ome_images(tiff.ome_metadata) if tiff.ome_metadata else []
    except ElementTree.ParseError:
        return  # The file is read as a plain TIFF, with every page.
    local_image_count = 0
    for element in (element for image in images for element in image.findall("{*}Pixels")):
        tiff_data_blocks = element.findall("{*}TiffData")
        integer_attributes = [
            element.get(f"Size{axis}", "") for axis in element.get("DimensionOrder") or "XYCZT"
        ]
        integer_attributes += [
            block.get(name, "0") for block in tiff_data_blocks for name in _TIFF_DATA_ATTRIBUTES
        ]
        if not element.get("DimensionOrder") or not all(
            value.strip().isdecimal() for value in integer_attributes
        ):
            raise ValueError(f"OME element {element.get('ID')} has an invalid dimension order, size or index")
        local_image_count += any(block.find("{*}UUID") is None for block in tiff_data_blocks)
    if tiff.series and tiff.series[0].kind == "ome" and len(tiff.series) < local_image_count:
        raise ValueError(
            f"the metadata lists {local_image_count} images, but the file has {len(tiff.series)}"
        )


def _find_ome_pixels(tiff: TiffFile, series_index: int) -> ElementTree.Element | None:
    image = _find_ome_image(tiff, series_index)
    return None if image is None else image.find("{*}Pixels")


def _find_ome_image(tiff: TiffFile, series_index: int) -> ElementTree.Element | None:
    series = tiff.series[series_index]
    if series.kind != "ome":
        return None
    images = _parse_ome_images(tiff.ome_metadata)
    if len(images) == len(tiff.series):
        return images[series_index]
    # tifffile omits images whose files are all missing, so the indices do not correspond.
    matches = [image for image in images if image.get("Name") == series.name]
    if len(matches) != 1:
        raise ValueError(f"the metadata lists {len(images)} images, but the file has {len(tiff.series)}")
    return matches[0]


@lru_cache(maxsize=1)
def _parse_ome(xml: str) -> ElementTree.Element:
    return ElementTree.fromstring(xml)


@lru_cache(maxsize=1)
def _parse_ome_images(xml: str) -> list[ElementTree.Element]:
    return _parse_ome(xml).findall("{*}Image")


@lru_cache(maxsize=1)
def _index_plate_positions(xml: str) -> dict[str | None, tuple[str, str]]:
    """Return the well and the site by OME image id. A file with several plates has no entries."""
    plates = _parse_ome(xml).findall("{*}Plate")
    wells = plates[0].findall("{*}Well[@Row][@Column]") if len(plates) == 1 else []
    return {
        reference.get("ID"): (f"r{int(well.attrib['Row']) + 1}c{int(well.attrib['Column']) + 1}", str(site))
        for well in wells
        for site, reference in enumerate(well.findall("{*}WellSample/{*}ImageRef"), 1)
    }


def _parse_qpi_name(description: str) -> str:
    """Return "marker (dye)" from a QPTIFF `description`, or one name if the other is empty or identical."""
    root = ElementTree.fromstring(description)
    dye = root.findtext("Name", "").strip()
    marker = (root.findtext("Biomarker/Name") or root.findtext("Biomarker", "")).strip()
    return f"{marker} ({dye})" if marker and dye and marker != dye else marker or dye
