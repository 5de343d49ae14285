"""Input builders and metrics that several test modules use."""

import os

import numpy as np
import pandas as pd
import pytest
import tifffile
import zarr
from scipy import ndimage

from nuclens.core.windows import make_tile_grid
from nuclens.evaluation import count_matches, find_overlaps
from nuclens.measurement.bounding_boxes import find_bounding_boxes
from nuclens.measurement.nucleus_table import NucleusMeasurer
from nuclens.measurement.object_groups import group_boxes_by_tile


def skip_unless_ci(reason):
    """Skip the test with `reason`, or fail it if `CI` is set, because CI requires all data and programs."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def compute_f1(true_labels, predicted_labels, threshold=0.5):
    return count_matches(find_overlaps(true_labels, predicted_labels), threshold).f1


def draw_discs(shape, centers, diameter_px, noise=0.03, seed=0):
    """Return an image of round nuclei with intensity 1000 above a background of 200, and its labels."""
    rows, columns = np.ogrid[: shape[0], : shape[1]]
    labels = np.zeros(shape, np.int32)
    for label, (row, column) in enumerate(centers, 1):
        labels[np.hypot(rows - row, columns - column) <= diameter_px / 2] = label
    intensity = ndimage.gaussian_filter((labels > 0).astype(np.float32), 0.8)
    noise_image = np.random.default_rng(seed).normal(0, noise, shape)
    return (200 + 1000 * (intensity + noise_image)).clip(0).astype(np.uint16), labels


def save_tiff(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    tifffile.imwrite(path, pixels, **options)
    return path


def save_ome_tiff(path, pixels, axes="CYX", names=None, options=None, **metadata):
    metadata |= {"axes": axes} | ({"Channel": {"Name": names}} if names else {})
    return save_tiff(path, pixels, ome=True, photometric="minisblack", metadata=metadata, **(options or {}))


def measure_nuclei(labels, channels, nuclear_channel_name, pixel_size_um=None, tile_px=1024, expand_px=0):
    box_groups = group_boxes_by_tile(
        find_bounding_boxes(labels, make_tile_grid(labels.shape, tile_px), 1), tile_px
    )
    measurer = NucleusMeasurer(labels, channels, nuclear_channel_name, pixel_size_um, expand_px)
    return pd.concat(pd.DataFrame(measurer(group)) for group in box_groups).sort_values(
        "label", ignore_index=True
    )


def create_ome_zarr(path, shape, chunks):
    """Create an empty OME-Zarr image and return its writable array."""
    resolution_level = {"path": "0", "coordinateTransformations": [{"type": "scale", "scale": [1, 1]}]}
    multiscales = [
        {"axes": [{"name": name, "type": "space"} for name in "yx"], "datasets": [resolution_level]}
    ]
    group = zarr.create_group(path, attributes={"ome": {"version": "0.5", "multiscales": multiscales}})
    return group.create_array("0", shape=shape, chunks=chunks, dtype="uint16")


def read_file_tree(directory):
    """Return a dict that maps each file path under `directory` to the file's bytes."""
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def append_newline(path):
    """Append a newline to `path` to simulate a user's edit, and return the new content."""
    content = path.read_bytes() + b"\n"
    path.write_bytes(content)
    return content
