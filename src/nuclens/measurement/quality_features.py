"""Measure the features that predict the quality of an outline. docs/features.md defines them."""

import numpy as np
import pandas as pd

from nuclens.core.array_types import ColumnTable, Plane
from nuclens.core.errors import InputError
from nuclens.core.filters import fill_no_data
from nuclens.core.windows import split_into_windows
from nuclens.measurement.contour import measure_contours
from nuclens.measurement.geometry import measure_geometry
from nuclens.measurement.interior import MAX_SAMPLING_MARGIN_PX, measure_interiors
from nuclens.measurement.neighbor_graph import measure_neighbor_graph
from nuclens.measurement.object_groups import ObjectGroup, measure_object_groups
from nuclens.measurement.surroundings import measure_edges, measure_surroundings
from nuclens.measurement.texture import measure_textures, normalize_intensities
from nuclens.measurement.validation import MAX_LABEL, validate_integer, validate_labels


def measure_features(
    labels: Plane,
    nuclear: Plane,
    *,
    surroundings: bool = True,
    layout: bool = False,
    tile_px: int = 1024,
    workers: int = 1,
) -> pd.DataFrame:
    """Measure the shape, texture and surroundings of each object in a label image.

    Both images are read tile by tile, so they may be larger than the available memory.

    Parameters
    ----------
    labels : numpy.ndarray or zarr.Array, shape (rows, columns)
        Integer label image with values from 0 to ``2**32 - 1``, where 0 is the background.
    nuclear : numpy.ndarray or zarr.Array, shape (rows, columns)
        Intensity image of the nuclear stain. NaN and infinite pixels are replaced with the minimum finite
        intensity of the window that is being measured.
    surroundings : bool, default True
        Whether to include ``band_ratio``, ``edge_contrast`` and ``contact``.
    layout : bool, default False
        Whether to include ``nuclei_in_image``, ``neighbours``, ``neighbour_distance`` and ``betweenness``,
        from the Delaunay graph of the centroids. These features are much slower to compute than all others.
    tile_px : int, default 1024
        Side length of a tile, in pixels. Objects that span several tiles are measured completely.
    workers : int, default 1
        Number of threads.

    Returns
    -------
    pandas.DataFrame
        One row per object, sorted by the ``label`` column. Every value is finite. Lengths and areas are in
        pixels, and intensities are in the units of ``nuclear``. The manual's page on features defines the
        columns.

    Raises
    ------
    InputError
        If the images are not non-empty, unmasked 2D arrays of the same shape, if ``labels`` has a
        non-integer dtype or a value out of range, or if ``nuclear`` is not real-valued.
    UsageError
        If ``tile_px`` or ``workers`` is not a positive integer.

    Examples
    --------
    >>> import nuclens
    >>> tissue = nuclens.simulate_tissue((128, 128))
    >>> features = nuclens.measure_features(tissue.labels, tissue.image)
    >>> irregular_labels = features.nlargest(5, "ellipse_error")["label"]
    """
    tile_px = validate_integer(tile_px, "tile_px", 1)
    workers = validate_integer(workers, "workers", 1)
    _validate_planes(labels, nuclear, tile_px)

    def measure_group(group: ObjectGroup) -> ColumnTable:
        pixels = np.ascontiguousarray(fill_no_data(nuclear[group.window]), np.float64)
        feature_columns = measure_geometry(group.labels, group.boxes, group.window)
        feature_columns["perimeter_per_area"] = feature_columns["perimeter_px"] / feature_columns["area_px"]
        feature_columns |= (
            measure_contours(group) | measure_interiors(group) | measure_textures(group, pixels)
        )
        if surroundings:
            feature_columns |= measure_surroundings(group, pixels)
            feature_columns["contact"] = measure_edges(group, pixels, feature_columns["diameter_px"])[
                "contact"
            ]
        return feature_columns

    feature_columns = measure_object_groups(
        labels, measure_group, margin_px=MAX_SAMPLING_MARGIN_PX, tile_px=tile_px, workers=workers
    )
    feature_columns |= normalize_intensities(
        feature_columns["intensity_mean"], feature_columns["intensity_range"]
    )
    if layout:
        feature_columns |= measure_neighbor_graph(
            feature_columns["x_px"], feature_columns["y_px"], feature_columns["diameter_px"]
        )
    return pd.DataFrame(feature_columns)


def _validate_planes(labels: Plane, nuclear: Plane, tile_px: int) -> None:
    """Validate `labels` and `nuclear` window by window, because either may exceed the available memory."""
    for parameter_name, plane in (("labels", labels), ("nuclear", nuclear)):
        if not hasattr(plane, "shape") or np.ma.isMaskedArray(plane):
            raise InputError(
                f"{parameter_name} is a {type(plane).__name__}. Pass a plain NumPy or Zarr array."
            )
    if len(labels.shape) != 2 or labels.shape != nuclear.shape or 0 in labels.shape:
        raise InputError(
            f"labels has shape {labels.shape} and nuclear has shape {nuclear.shape}. "
            "Pass two non-empty 2D images of the same shape."
        )
    if (dtype := np.asarray(nuclear[0:1, 0:1]).dtype).kind not in "biuf":
        raise InputError(f"nuclear has dtype {dtype}. Pass an integer or floating-point image.")
    if not np.can_cast(validate_labels(labels[0:1, 0:1], "labels").dtype, np.uint32):
        for window in split_into_windows(labels.shape, tile_px):
            validate_labels(labels[window], "labels", MAX_LABEL)
