"""A small run of round nuclei on a grid, and edits of its labels."""

from itertools import product

import numpy as np
import pandas as pd
import tifffile
from helpers import draw_discs, save_ome_tiff, save_tiff

SHAPE = (150, 190)
CENTERS = list(product(range(20, 110, 30), range(20, 180, 30)))
"""The 18 nuclei. The rows from 100 downward are empty."""


def write_disc_study(directory):
    """Write the images `a` and `b` to `directory/images`, and their labels to `directory/truth`."""
    for seed, name in enumerate("ab"):
        image, labels = draw_discs(SHAPE, CENTERS, 20, seed=seed)
        save_ome_tiff(
            directory / "images" / f"{name}.ome.tif",
            np.stack([image, image[::-1]]),
            names=["DAPI", "CD3"],
            PhysicalSizeX=0.5,
            PhysicalSizeY=0.5,
        )
        save_tiff(directory / "truth" / f"{name}.tif", labels)


def read_labels(image_id="a", run="run"):
    return tifffile.imread(f"{run}/labels/{image_id}.ome.tif").astype(np.int32)


def read_nuclei(image_id="a", run="run"):
    """Return the rows of one image in nuclei.csv, indexed by label."""
    nuclei = pd.read_csv(f"{run}/nuclei.csv")
    return nuclei[nuclei["image"] == image_id].set_index("label").sort_index()


def edit_labels(labels):
    """Return a copy with one nucleus added, one changed and one deleted, and the change of each label."""
    changed_label = int(labels[50, 50])
    deleted_label = int(labels[50, 110])
    edited = np.where(labels == deleted_label, 0, labels)
    edited[45:55, 50:72][edited[45:55, 50:72] == 0] = changed_label  # It now touches its right neighbor.
    edited[120:135, 60:80] = 500
    return edited, {changed_label: "changed", deleted_label: "deleted", 500: "added"}


def get_changes(correction):
    return dict(zip(correction.changes["label"], correction.changes["change"], strict=True))
