"""Streaming writer of OME-Zarr 0.4, the version that most viewers support."""

from pathlib import Path
from typing import Any

import numpy as np
import zarr

from nuclens.core.array_types import Plane
from nuclens.io.atomic_writes import write_atomically
from nuclens.io.pyramids import build_pyramid_levels, list_level_shapes
from nuclens.io.temporary_arrays import CHUNK_PX

_NGFF_VERSION = "0.4"
LABELS_NAME = "nuclei"


def write_ome_zarr(
    path: Path, name: str, nuclear_channel: Plane, labels: Plane, pixel_size_um: float | None
) -> None:
    """Write an image and its labels atomically as pyramids to a new OME-Zarr store.

    `nuclear_channel` becomes the image called `name`. `labels` has the same shape, and is stored as uint32
    under `labels/nuclei`.
    """
    label_attributes = _build_multiscales(LABELS_NAME, labels.shape, pixel_size_um)
    label_attributes["image-label"] = {"version": _NGFF_VERSION, "source": {"image": "../../"}}
    with write_atomically(path) as root:
        _write_group(root, _build_multiscales(name, nuclear_channel.shape, pixel_size_um))
        _write_levels(root, nuclear_channel, nuclear_channel[slice(0, 1), slice(0, 1)].dtype)
        _write_group(root / "labels", {"labels": [LABELS_NAME]})
        labels_directory = root / "labels" / LABELS_NAME
        _write_group(labels_directory, label_attributes)
        _write_levels(labels_directory, labels, np.uint32)


def _write_group(directory: Path, attributes: dict[str, Any]) -> None:
    # Each node is opened as a separate store, because zarr would otherwise revisit all its parent groups.
    zarr.create_group(directory, attributes=attributes, zarr_format=2, overwrite=True)


def _write_levels(directory: Path, plane: Plane, dtype: Any) -> None:
    for level, (shape, tiles) in enumerate(build_pyramid_levels(plane, dtype, directory)):
        array = zarr.create_array(
            directory / str(level),
            shape=shape,
            chunks=tuple(min(length, CHUNK_PX) for length in shape),
            dtype=dtype,
            fill_value=0,
            compressors={"id": "blosc", "cname": "lz4"},
            chunk_key_encoding={"name": "v2", "separator": "/"},
            zarr_format=2,
            overwrite=True,
        )
        for window, tile in tiles:
            array[window] = tile


def _build_multiscales(name: str, shape: tuple[int, ...], pixel_size_um: float | None) -> dict[str, Any]:
    datasets = []
    for level in range(len(list_level_shapes(shape))):
        transformation = {"type": "scale", "scale": [(pixel_size_um or 1.0) * 2**level] * 2}
        datasets.append({"path": str(level), "coordinateTransformations": [transformation]})
    unit = {"unit": "micrometer"} if pixel_size_um else {}
    axes = [{"name": axis, "type": "space", **unit} for axis in "yx"]
    multiscale = {
        "version": _NGFF_VERSION,
        "name": name,
        "axes": axes,
        "datasets": datasets,
        "type": "nearest",
    }
    return {"multiscales": [multiscale]}
