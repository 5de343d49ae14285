"""The table of the instruments' file naming schemes. docs/layouts.md lists an example of each.

A scheme is a regular expression for the file name without its extension. Letter case is ignored, and `~`
stands for any separator. A named group is a field, and includes its label, as in `_s1`:

plate, well, site, time
    The location of the image. Like all text outside the other fields, they identify the image.
cycle, channel
    Together they identify the channel, and determine the channel order.
exposure
    It distinguishes the exposures of one channel.
marker, dye
    The name of the channel. The dye applies if there is no marker.
background
    It matches in a background or bleach exposure, which is not a measurement of the marker.
plane
    The Z plane. A file without one is a stored projection if the same channel also has planes.
thumbnail
    It matches in a preview, which is skipped.
guid, ignored, ignored_2
    Text without a meaning, which may differ between the files of one image.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from nuclens.io.readers.instrument_metadata import (
    InstrumentMetadata,
    read_harmony_index,
    read_incell_description,
    read_yokogawa_measurement,
)

GUID_REGEX = r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"

_PLATE = r"(?P<plate>.*?~)??"
# The rows after P exist only in 1,536-well plates, and their letters also label sites and time points.
_WELL = r"(?P<well>(?:[a-p]|a[a-f])\d\d|(?:[a-z]|a[a-f])\d\d?(?=~[st]\d))"
_LANTHANIDE = "(?:la|ce|pr|nd|sm|eu|gd|tb|dy|ho|er|tm|yb|lu)"
_ELEMENT = f"(?:{_LANTHANIDE}|ir|pt|pd|in|te|xe|ba|pb|bi|cs|rh|ru|sn|os|au|hg|y|i|arar|ar|bckg)"
_MASS = r"(?:8[09]|9[689]|1\d\d|20\d)"
_MASS_FIRST_ISOTOPE = rf"{_MASS}(?:{_ELEMENT}|cd)"
# Cadmium is limited to its masses, because CD also starts the names of markers.
_ELEMENT_FIRST_ISOTOPE = rf"(?:{_ELEMENT}{_MASS}|cd(?:10[68]|11[0-46]))(?:di)?"
_COMMON_ISOTOPE = rf"(?<![a-z\d])(?:19[13]ir|ir19[13]|1[3-7]\d{_LANTHANIDE}|{_LANTHANIDE}1[3-7]\d)(?:di)?"
_MACSIMA_CLONE = r"~c~(?!c~).*?"
_MACSIMA_DIRECTORY = r"(?P<ignored_2>(?:\d+~)?cycle~?\d+)"


@dataclass(frozen=True)
class NamingScheme:
    """How the software of an instrument names its files.

    Attributes
    ----------
    name
        The name of the instrument or software, for display.
    file_regex
        Matches the entire file name without its extension.
    directory_regex
        Matches the entire name of a directory that contains further fields.
    requires_directory
        Whether the scheme applies only in a directory that matches `directory_regex`.
    signature_regex
        The scheme applies only in a directory in which the path of a matching file contains this pattern.
        It protects ordinary names from a permissive `file_regex`.
    correction_regex
        Matches the name of a correction image beside the instrument's files.
    read_metadata
        Reads the instrument's metadata files in a directory.
    has_camera_resolution
        Whether the TIFF resolution tags contain the camera's pixel pitch instead of the pixel size.
    has_raw_cycles
        Whether the cycles have not been registered to each other.
    """

    name: str
    file_regex: str
    directory_regex: str | None = None
    requires_directory: bool = False
    signature_regex: str = ""
    correction_regex: str | None = None
    read_metadata: Callable[[Path], InstrumentMetadata] = lambda directory: InstrumentMetadata()
    has_camera_resolution: bool = False
    has_raw_cycles: bool = False


NAMING_SCHEMES = (
    NamingScheme(
        "ImageXpress",
        rf"{_PLATE}(?P<time>t\d+~)?{_WELL}(?P<site>~s\d+)?(?P<channel>~w\d\d?)?(?P<plane>~z\d+)?"
        rf"(?P<thumbnail>~thumb)?(?P<guid>~?{GUID_REGEX})?",
        # ZStep_0 contains the projections.
        directory_regex=r"(?P<ignored>zstep~?0+)|(?P<plane>zstep~?\d+)",
        signature_regex=rf"\d~w\d[^/]*$|~thumb[^/]*$|{GUID_REGEX}$|(?:zstep|timepoint)~?\d+/[^/]*$",
    ),
    NamingScheme(
        "Harmony",
        rf"{_PLATE}(?P<well>r\d+~?c\d+)(?P<site>~?f\d+)(?P<plane>~?p\d+)?(?P<channel>~?ch\d+)"
        r"(?P<time>~?(?:sk|t)\d+)?(?:~?fk\d+)?(?:~?fl\d+)?",
        read_metadata=read_harmony_index,
        has_camera_resolution=True,
    ),
    NamingScheme(
        "Columbus",
        r"(?P<well>0[0-3]\d0[0-4]\d)(?P<site>~\d+)~(?P<time>\d{3})(?P<plane>\d{3})(?P<channel>\d{3})",
        read_metadata=read_harmony_index,
        has_camera_resolution=True,
    ),
    NamingScheme(
        "Yokogawa CellVoyager",
        rf"{_PLATE}{_WELL}(?P<time>~t\d+)(?P<site>~?f\d+)~?l\d+(?P<ignored>~?a\d+)(?P<plane>~?z\d+)"
        r"(?P<channel>~?c\d+)",
        correction_regex=r"(?:otf_)?(?:dc_.*cam\d+|sc_.*ch\d+)",
        read_metadata=read_yokogawa_measurement,
    ),
    NamingScheme(
        "Yokogawa CQ1",
        # Plane 0 is the projection.
        r"w\d+(?P<site>~?f\d+)(?P<time>~?t\d+)(?:(?P<ignored>~?z0+)|(?P<plane>~?z\d+))(?P<channel>~?c\d+)",
        directory_regex=r"(?P<ignored_2>image|projection)",
    ),
    NamingScheme(
        "IN Cell",
        rf"{_PLATE}(?P<well>[a-z]{{1,2}}~*\d\d?)~?\((?=fld|wv)(?P<site>fld~?\d+)?"
        r"(?P<channel>~?wv~(?P<marker>.+?)(?:~wix~?\d+)?)?(?P<plane>~z~?\d+)?"
        r"(?:(?P<time>~+time~?\d+)(?P<ignored>~+\d+~?ms)?)?\)(?P<thumbnail>~thumb)?",
        read_metadata=read_incell_description,
    ),
    NamingScheme(
        "CODEX",
        r"(?:.*~)?reg\d+(?:~x\d+~y\d+)?(?P<cycle>~(?:cyc|t)\d+)(?P<plane>~z\d+)?(?P<channel>~(?:cha?|c)\d+)"
        r"(?P<marker>~.+)?",
    ),
    NamingScheme(
        "raw CODEX",
        r".*\d(?P<plane>~z\d+)(?P<channel>~ch\d+)",
        directory_regex=r"(?P<cycle>cyc\d+)(?:~reg\d+)?(?P<ignored>~.*)?",
        requires_directory=True,
        has_raw_cycles=True,
    ),
    NamingScheme(
        "Cell DIVE",
        r".+?(?P<cycle>~\d+\.\d+\.\d+)~r\d+(?P<channel>~(?:dapi|fitc|cy\d))(?P<marker>~.*?)??"
        r"(?P<ignored>~+final.*)?",
    ),
    NamingScheme(
        "MACSima",
        r"(?P<cycle>c~\d+~s~\d+~(?:s|(?P<background>b|af)))(?P<channel>~[^_]+?)~r~\d+~w~.+?~roi~\d+"
        rf"(?P<ignored>~a~(?P<marker>.+?)(?:{_MACSIMA_CLONE})?)",
        directory_regex=_MACSIMA_DIRECTORY,
    ),
    NamingScheme(
        "MACSima",
        r"(?P<cycle>\d+~(?:s|(?P<background>b|af)))~r~\d+~w~.+?~roi~\d+"
        rf"(?P<ignored>~a~(?P<channel>(?P<marker>.+?)(?:{_MACSIMA_CLONE})?))",
        directory_regex=_MACSIMA_DIRECTORY,
    ),
    NamingScheme(
        "raw MACSima",
        r"(?P<cycle>cyc~\d+~scn~\d+~st~(?:s|(?P<background>b|af)))~r~\d+~w~.+?~roi~\d+(?:~f~\d+)?"
        # The DAPI files have no antigen, or one that is not their stain.
        rf"(?P<ignored>(?:(?:~a~.*?)?~d~(?=(?P<dye>dapi))|(?:~a~(?P<marker>.*?)(?:{_MACSIMA_CLONE})?)?~d~)"
        r"(?P<channel>[a-z\d]+~exp~[\d.]+))",
        directory_regex=_MACSIMA_DIRECTORY,
        has_raw_cycles=True,
    ),
    NamingScheme(
        "raw MACSima",
        r"(?P<cycle>\d+~(?:antigen|(?P<background>bleach))cycle)(?P<ignored>~(?P<channel>(?P<marker>.+?)~v\d+~.+?)"
        r"~\d+bit).*~r~\d+~w~\d+~g~\d+~f~\d+(?P<exposure>~e~[\d.]+)",
        directory_regex=r"(?P<ignored_2>\d+~(?:antigen|bleach)cycle.*)",
        has_raw_cycles=True,
    ),
    NamingScheme(
        "histoCAT",
        rf"(?P<ignored>{_MASS_FIRST_ISOTOPE}~(?=.*\)$))?(?P<marker>.+?)(?P<channel>(?:~|~?\(){_ELEMENT_FIRST_ISOTOPE}\)?)",
        signature_regex=rf"{_COMMON_ISOTOPE}\)?$",
    ),
    NamingScheme(
        "MCD Viewer",
        rf"(?:.*?~)??(?P<channel>{_MASS_FIRST_ISOTOPE}|{_ELEMENT_FIRST_ISOTOPE})(?P<marker>~.+)",
        signature_regex=rf"{_COMMON_ISOTOPE}~[^/]*$",
    ),
    NamingScheme(
        "MIBI",
        r"(?P<channel>.+)",
        directory_regex=r"fov~\d+~scan~\d+",
        requires_directory=True,
    ),
)
"""The schemes in order of precedence."""
