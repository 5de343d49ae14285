"""Channel names and pixel spacing from the private TIFF metadata of instrument software."""

import json
from typing import Any

from tifffile import TiffPage, TiffPageSeries

from nuclens.io.readers.raster import PixelSpacing

_HARMONY_TAG = 65500


def read_vendor_channel_names(series: TiffPageSeries) -> tuple[str, ...]:
    """Return the channel names that MetaSeries, CosMx, MIBItiff or MCD Viewer stores, or an empty tuple."""
    keyframe = series.keyframe
    if keyframe.is_metaseries:
        name = _read_metaseries_plane(keyframe).get("_IllumSetting_", "")
        return (name,) if name and series.size == keyframe.size else ()
    description = _parse_json_description(keyframe)
    if "ChannelOrder" in description:
        reagents = description.get("MorphologyKit", {}).get("MorphologyReagents", [])
        targets = {
            reagent["Fluorophore"]["ChannelId"]: reagent.get("BiologicalTarget") for reagent in reagents
        }
        return tuple(targets.get(channel_id) or channel_id for channel_id in description["ChannelOrder"])
    if "channel.target" not in description and "PageName" not in keyframe.tags:
        return ()
    pages = [page.aspage() for page in series.pages if page is not None]
    names = tuple(
        str(_parse_json_description(page).get("channel.target") or page.tags.valueof("PageName", ""))
        for page in pages
    )
    # Image editors store the name of a layer as PageName, and the planes of a stack repeat one name.
    return names if len(set(names)) > 1 or "channel.target" in description else ()


def read_vendor_spacing(page: TiffPage) -> PixelSpacing | None:
    """Return the calibration that MetaSeries or CosMx stores in the description of `page`, if any."""
    if page.is_metaseries:
        plane = _read_metaseries_plane(page)
        if plane.get("spatial-calibration-state") is True:
            width, height, unit = (plane[f"spatial-calibration-{key}"] for key in ("x", "y", "units"))
            return PixelSpacing(float(width), float(height), unit, "the MetaSeries calibration")
    if size_nm := _parse_json_description(page).get("ImPixelSize_nm"):
        return PixelSpacing(float(size_nm), float(size_nm), "nm", "the CosMx metadata")
    return None


def is_harmony_page(page: TiffPage) -> bool:
    """Return whether Harmony wrote `page`, in which case the resolution tags are the camera's pixel pitch."""
    return _HARMONY_TAG in page.tags and "Harmony" in str(page.tags[_HARMONY_TAG].value)


def _read_metaseries_plane(page: TiffPage) -> dict[str, Any]:
    return dict((page.parent.metaseries_metadata or {}).get("PlaneInfo", {}))


def _parse_json_description(page: TiffPage) -> dict[str, Any]:
    try:
        description = json.loads(page.description)
    except ValueError:
        return {}
    return description if isinstance(description, dict) else {}
