"""Reader for OME-Zarr 0.4 to 0.6: single images, bioformats2raw collections and plates."""

import math
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from nuclens.core.array_types import Array
from nuclens.core.errors import InputError
from nuclens.io.readers.raster import Index, PixelSpacing, Raster, translate_read_errors
from nuclens.io.readers.zarr_integrity import check_chunks_complete

_AXIS_LETTERS_BY_TYPE = {"channel": "C", "time": "T"}
_LATEST_VERSION = (0, 6)
_MAX_CHUNK_BYTES = 1 << 31


def open_zarr(path: Path) -> list[Raster]:
    """Return the full-resolution level of each image in a store, excluding slide label and macro images."""
    import zarr  # A module-level import would increase the startup time of every command.

    root = zarr.open(path, mode="r")
    if not isinstance(root, zarr.Group):
        raise InputError(
            f"{path}: the axes of a bare Zarr array are not known. Pass its parent OME-Zarr directory."
        )
    is_plate = "plate" in _read_attributes(root)
    rasters = [
        _create_raster(path, group, attributes, is_plate) for group, attributes in _find_image_groups(root)
    ]
    if not rasters:
        raise InputError(
            f"{path}: it has no OME-Zarr image metadata. Pass the directory whose metadata has multiscales."
        )
    return rasters


def _find_image_groups(group: Any) -> Iterator[tuple[Any, dict[str, Any]]]:
    attributes = _read_attributes(group)
    if "multiscales" in attributes:
        if attributes["multiscales"][0].get("name") not in ("label image", "macro image"):
            yield group, attributes
        return
    children = attributes.get("plate", {}).get("wells") or attributes.get("well", {}).get("images", [])
    child_paths = [child["path"] for child in children]
    if "bioformats2raw.layout" in attributes and not child_paths:
        series_paths = _read_attributes(group["OME"]).get("series") if "OME" in group else None
        child_paths = series_paths or sorted(filter(str.isdecimal, group.group_keys()), key=int)
    for child_path in child_paths:
        yield from _find_image_groups(group[child_path])


def _read_attributes(group: Any) -> dict[str, Any]:
    return dict(group.attrs.get("ome", group.attrs))


def _assign_axis_letters(axes: list[dict[str, str]]) -> str:
    """Return one letter per axis, from its type or its name.

    OME-Zarr permits any axis name. If no axis is named Y or X, the last two spatial axes are Y and X.
    """
    axis_letters = []
    for axis in axes:
        name = axis["name"].upper()
        default_letter = name if name in tuple("TCZYX") else "?"
        axis_letters.append(_AXIS_LETTERS_BY_TYPE.get(axis.get("type", ""), default_letter))
    if not {"Y", "X"} & set(axis_letters):
        spatial_indices = [index for index, axis in enumerate(axes) if axis.get("type") == "space"]
        for index, letter in zip(reversed(spatial_indices), "XYZ", strict=False):
            axis_letters[index] = letter
    return "".join(axis_letters)


def _convert_coordinate_systems(multiscale: dict[str, Any]) -> dict[str, Any]:
    """Convert version 0.6 metadata to the `axes` and the transformations of version 0.5.

    The output of the datasets' transformations is the physical coordinate system. The transformations of
    `multiscale` itself lead to other systems, and are omitted.
    """
    dataset, *coarse_datasets = multiscale["datasets"]
    (transformation,) = dataset["coordinateTransformations"]
    output = transformation["output"]
    output_name = output if isinstance(output, str) else output["name"]
    axes_by_system = {system["name"]: system["axes"] for system in multiscale["coordinateSystems"]}
    steps = transformation.get("transformations", [transformation])
    return {
        "axes": axes_by_system[output_name],
        "datasets": [dataset | {"coordinateTransformations": steps}, *coarse_datasets],
    }


def _read_spacing(
    group: Any, multiscale: dict[str, Any], axes: list[dict[str, str]], axis_letters: str
) -> PixelSpacing | None:
    scales = [
        transformation.get("scale")
        for node in (multiscale["datasets"][0], multiscale)
        for transformation in node.get("coordinateTransformations", [])
        if transformation.get("type") == "scale"
    ]
    if not {"X", "Y"} <= set(axis_letters) or None in scales:
        return None
    pixel_width, pixel_height = (
        math.prod(scale[axis_letters.index(axis)] for scale in scales) for axis in "XY"
    )
    x_unit, y_unit = (axes[axis_letters.index(axis)].get("unit") for axis in "XY")
    # The specification requires a scale of 1 where the pixel size is unknown, and many writers add a unit.
    if not x_unit or ((pixel_width, pixel_height) == (1, 1) and not _is_nuclens_export(group, multiscale)):
        return None
    return PixelSpacing(pixel_width, pixel_height, x_unit, "the OME-Zarr metadata", y_unit)


def _is_nuclens_export(group: Any, multiscale: dict[str, Any]) -> bool:
    """Return whether `write_ome_zarr` wrote `group`. It states a unit only for a calibrated image."""
    return multiscale.get("type") == "nearest" and len(multiscale["axes"]) == 2 and "labels/nuclei" in group


def _create_raster(path: Path, group: Any, attributes: dict[str, Any], is_plate: bool) -> Raster:
    multiscale = attributes["multiscales"][0]
    if tuple(map(int, re.findall(r"\d+", str(attributes.get("version", "")))[:2])) > _LATEST_VERSION:
        raise InputError(f"{path}: this OME-Zarr is newer than version 0.6. Save it as 0.4, 0.5 or 0.6.")
    if "coordinateSystems" in multiscale:
        multiscale = _convert_coordinate_systems(multiscale)
    level_paths = [dataset["path"] for dataset in multiscale["datasets"]]
    array = group[level_paths[0]]
    axes = [{"name": axis} if isinstance(axis, str) else axis for axis in multiscale.get("axes", "tczyx")]
    axis_letters = _assign_axis_letters(axes)
    if len(axis_letters) != array.ndim:
        raise ValueError(f"the metadata lists {len(axis_letters)} axes, but the array has {array.ndim}")
    if math.prod(array.chunks) * array.dtype.itemsize > _MAX_CHUNK_BYTES:
        raise InputError(f"{path}: the chunk size exceeds the limit of 2 GB. Save it with smaller chunks.")

    def read_pixels(index: Index) -> Array:
        with translate_read_errors(path):
            return np.asarray(array[index])

    labels = [channel.get("label") for channel in attributes.get("omero", {}).get("channels", [])]
    well, _, site = (group.path if is_plate else "").rpartition("/")
    return Raster(
        name=str(path),
        axes=axis_letters,
        shape=array.shape,
        dtype=array.dtype,
        read=read_pixels,
        files=(path,),
        channel_names=tuple("" if label is None else str(label) for label in labels),
        spacing=_read_spacing(group, multiscale, axes, axis_letters),
        scene=group.path,
        well=well,
        site=site,
        check_complete=partial(check_chunks_complete, path, group, level_paths),
    )
