"""Readers for the metadata files that plate imagers write beside their TIFF files."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from xml.etree import ElementTree

from nuclens.core.array_types import Shape
from nuclens.io.readers.raster import PixelSpacing, translate_read_errors

COLUMBUS_INDEX_NAME = "ImageIndex.ColumbusIDX.xml"
_HARMONY_INDEX_NAMES = ("Index.xml", "Index.idx.xml", "Index.ref.xml", COLUMBUS_INDEX_NAME)
_YOKOGAWA_NAMESPACE = "{http://www.yokogawa.co.jp/BTS/BTSSchema/1.0}"


@dataclass(frozen=True)
class ChannelMetadata:
    """The name and the calibration of a channel. `shape` is the image size to which `spacing` applies."""

    name: str = ""
    spacing: PixelSpacing | None = None
    shape: Shape | None = None

    def get_spacing(self, shape: tuple[int, ...] | None) -> PixelSpacing | None:
        """Return `spacing`, unless an image of `shape` has been cropped or resampled."""
        return self.spacing if self.shape in (None, shape) else None


@dataclass(frozen=True)
class InstrumentMetadata:
    """The content of `files`: the metadata by channel number, and the `default` for other channels."""

    files: tuple[Path, ...] = ()
    channels: dict[int | None, ChannelMetadata] = field(default_factory=dict)
    default: ChannelMetadata = ChannelMetadata()


def read_harmony_index(directory: Path) -> InstrumentMetadata:
    """Read the index file of Harmony or Columbus in `directory`.

    Harmony 4 repeats the channel's metadata in each `Image` element, and later versions list it once in
    `Entry` elements.
    """
    path = next((directory / name for name in _HARMONY_INDEX_NAMES if (directory / name).is_file()), None)
    if path is None:
        return InstrumentMetadata()
    values_by_channel: dict[int | None, dict[str, str]] = {}
    with translate_read_errors(path):
        for element in iterate_elements(path, ("Image", "Entry")):
            if channel_id := element.get("ChannelID") or element.findtext("{*}ChannelID"):
                values = values_by_channel.setdefault(int(channel_id), {})
                values |= {_get_local_name(child): child.text for child in element if child.text}
        channels = {}
        for number, values in values_by_channel.items():
            spacing = shape = None
            if "ImageResolutionX" in values:
                width_m, height_m = (float(values[f"ImageResolution{axis}"]) for axis in "XY")
                spacing = PixelSpacing(width_m, height_m, "m", path.name)
            if "ImageSizeX" in values:
                shape = int(values["ImageSizeY"]), int(values["ImageSizeX"])
            channels[number] = ChannelMetadata(values.get("ChannelName", ""), spacing, shape)
    return InstrumentMetadata((path,), channels)


def read_yokogawa_measurement(directory: Path) -> InstrumentMetadata:
    """Read MeasurementDetail.mrf in `directory`, and the channel names in the settings file that it names."""
    path = directory / "MeasurementDetail.mrf"
    if not path.is_file():
        return InstrumentMetadata()
    files = [path]
    names = {}
    channels: dict[int | None, ChannelMetadata] = {}
    with translate_read_errors(path):
        root = ElementTree.parse(path).getroot()
        settings_path = directory / Path(_get_attributes(root).get("MeasurementSettingFileName", "")).name
        if settings_path.is_file():
            files.append(settings_path)
            with translate_read_errors(settings_path):
                for element in ElementTree.parse(settings_path).findall("{*}ChannelList/{*}Channel"):
                    values = _get_attributes(element)
                    names[values["Ch"]] = values.get("Target") or values.get("Fluorophore", "")
        for values in map(_get_attributes, root.findall("{*}MeasurementChannel")):
            width_um, height_um = (
                float(values[f"{axis}PixelDimension"]) for axis in ("Horizontal", "Vertical")
            )
            channels[int(values["Ch"])] = ChannelMetadata(
                names.get(values["Ch"], ""),
                PixelSpacing(width_um, height_um, "um", path.name),
                (int(values["VerticalPixels"]), int(values["HorizontalPixels"])),
            )
    return InstrumentMetadata(tuple(files), channels)


def read_incell_description(directory: Path) -> InstrumentMetadata:
    """Read the calibration in the .xdce file in `directory`, if there is exactly one such file."""
    paths = list(directory.glob("[!.]*.xdce"))
    if len(paths) != 1:
        return InstrumentMetadata()
    (path,) = paths
    with translate_read_errors(path):
        for element in iterate_elements(path, ("ObjectiveCalibration",)):
            width_um, height_um = (float(element.attrib[f"pixel_{side}"]) for side in ("width", "height"))
            spacing = PixelSpacing(width_um, height_um, "um", path.name)
            return InstrumentMetadata((path,), default=ChannelMetadata(spacing=spacing))
    return InstrumentMetadata()


def iterate_elements(path: Path, local_names: tuple[str, ...]) -> Iterator[ElementTree.Element]:
    """Yield the elements with one of `local_names`, and clear each afterwards to bound the memory use."""
    with path.open("rb") as file:
        for _, element in ElementTree.iterparse(file):
            if _get_local_name(element) in local_names:
                yield element
                element.clear()


def _get_local_name(element: ElementTree.Element) -> str:
    return element.tag.rpartition("}")[2]


def _get_attributes(element: ElementTree.Element) -> dict[str, str]:
    return {name.removeprefix(_YOKOGAWA_NAMESPACE): value for name, value in element.attrib.items()}
