"""Aggregate the spots of each nucleus into copy numbers, ratios, distances and ranker features."""

from collections.abc import Sequence
from itertools import combinations

import cv2
import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from nuclens.core.array_types import Array, ColumnTable, Plane
from nuclens.gene_position.radial_position import fill_holes
from nuclens.measurement.object_groups import ObjectGroup, measure_object_groups

_MAX_DOUBLET_DISTANCE_UM = 0.5
"""The distance below which two spots of one probe are counted as one locus."""
_MAX_DOUBLET_DISTANCE_SIGMAS = 4.7
"""The doublet distance limit if the pixel size is unknown: twice the full width at half maximum."""
_MAX_DOUBLET_DISTANCE_PLANES = 2
_MAX_CHANCE_NEIGHBORS = 0.12
"""A pair is two loci in a nucleus so crowded that a copy has this many others nearby by chance."""
_MIN_CLUSTERED_FRACTION = 0.1
_MAX_REPLICATED_COPIES = 4
"""In an image with that fraction of its copies in clusters, a nucleus with more copies has no doublets."""
_MAX_PAIRED_SPOTS = 200
"""Pairwise distances use at most this many spots per nucleus, those with the highest SNR."""
_HULL_EDGE_FRACTIONS = np.arange(2, 7).reshape(-1, 1, 1) / 8
"""Hull edges are sampled away from their endpoints, which are spots and may lie on the outline."""
_TILE_PX = 1024


def measure_spot_patterns(
    labels: Plane,
    spots: ColumnTable,
    probe_names: Sequence[str],
    pixel_size_um: float | None,
    worker_count: int = 1,
) -> ColumnTable:
    """Summarize the spots of all probes for each nucleus.

    Parameters
    ----------
    labels : (rows, columns) integer plane
        The label image of the nuclei.
    spots
        The accepted rows of `ProbeAnalysis.spots`, sorted by `label`.
    probe_names
        The probes, in the order of their output columns.
    pixel_size_um
        The pixel size in micrometres. If None, the `distance_*_um` columns are NaN.
    worker_count
        The number of threads.

    Returns
    -------
    ColumnTable
        One row per nucleus, with its `label`, spot and copy counts, ratios, distances and `fish_` features.
        docs/columns.md defines them.
    """
    points = np.column_stack([spots["x_px"], spots["y_px"]])
    probes = spots["probe"]
    nucleus_table = measure_object_groups(
        labels,
        lambda group: _measure_hulls(group, points, spots["label"]),
        tile_px=_TILE_PX,
        workers=worker_count,
    )
    del nucleus_table["on_border"]
    areas_px = nucleus_table.pop("area_px")
    nucleus_count = len(nucleus_table["label"])
    nucleus_indices = np.searchsorted(nucleus_table["label"], spots["label"])
    source_rows, target_rows = _list_spot_pairs(nucleus_indices, spots["snr"])
    pair_distances_px = np.hypot(*(points[source_rows] - points[target_rows]).T)
    is_same_probe = probes[source_rows] == probes[target_rows]
    doublet_distances_px = _MAX_DOUBLET_DISTANCE_SIGMAS * spots["sigma_px"]
    if pixel_size_um:
        doublet_distances_px = np.full(len(points), _MAX_DOUBLET_DISTANCE_UM / pixel_size_um)
    # The comparison is negated so that the NaN `z` of a 2D image evaluates to True.
    is_near_in_z = ~(np.abs(spots["z"][source_rows] - spots["z"][target_rows]) > _MAX_DOUBLET_DISTANCE_PLANES)
    is_near = is_same_probe & is_near_in_z & (pair_distances_px < doublet_distances_px[source_rows])
    loci = _label_loci(source_rows[is_near], target_rows[is_near], len(points))
    locus_copies = np.bincount(loci, spots["copies"])[loci]

    def count_by_nucleus(spot_rows: Array) -> Array:
        return np.bincount(nucleus_indices[spot_rows], minlength=nucleus_count)

    def average_distances(pairs: Array | slice) -> Array:
        distance_sums_px = np.bincount(
            nucleus_indices[source_rows[pairs]], pair_distances_px[pairs], nucleus_count
        )
        return _divide_or_nan(distance_sums_px, count_by_nucleus(source_rows[pairs]))

    distances_px = {}
    for name in probe_names:
        nucleus_table[f"spots_{name}"] = count_by_nucleus(probes == name)
        probe_copies = spots["copies"] * (probes == name)
        totals = np.bincount(nucleus_indices, probe_copies, nucleus_count)
        chance_neighbors = (
            (totals - 1)[nucleus_indices] * np.pi * doublet_distances_px**2 / areas_px[nucleus_indices]
        )
        cluster_copies = np.bincount(nucleus_indices, probe_copies * (locus_copies > 2), nucleus_count)
        is_amplified = cluster_copies > 0
        if cluster_copies.sum() > _MIN_CLUSTERED_FRACTION * totals.sum():
            is_amplified |= totals > _MAX_REPLICATED_COPIES
        is_doublet = (
            (locus_copies == 2) & (chance_neighbors < _MAX_CHANCE_NEIGHBORS) & ~is_amplified[nucleus_indices]
        )
        doublet_counts = np.bincount(nucleus_indices, probe_copies * is_doublet, nucleus_count) // 2
        copies = (totals - doublet_counts).astype(np.int64)
        is_unknown = spots["lower_bound"][probes == name].any()
        nucleus_table[f"copies_{name}"] = np.full(nucleus_count, np.nan) if is_unknown else copies
        nucleus_table[f"lower_bound_{name}"] = copies
        nucleus_table[f"estimated_{name}"] = (
            count_by_nucleus((probes == name) & spots["estimated"] & ~is_doublet) > 0
        )
        distances_px[name] = average_distances(is_same_probe & (probes[source_rows] == name))
    for name_a, name_b in combinations(probe_names, 2):
        nucleus_table[f"ratio_{name_a}_{name_b}"] = _divide_or_nan(
            nucleus_table[f"copies_{name_a}"], nucleus_table[f"copies_{name_b}"]
        )
        is_cross_pair = (probes[source_rows] == name_a) & (probes[target_rows] == name_b)
        min_distances_px = np.full(nucleus_count, np.nan)
        np.fmin.at(
            min_distances_px, nucleus_indices[source_rows[is_cross_pair]], pair_distances_px[is_cross_pair]
        )
        distances_px[f"{name_a}_{name_b}"] = min_distances_px
    for name, nucleus_distances_px in distances_px.items():
        nucleus_table[f"distance_{name}_px"] = nucleus_distances_px
        nucleus_table[f"distance_{name}_um"] = nucleus_distances_px * (pixel_size_um or np.nan)
    nucleus_table["fish_count"] = np.bincount(nucleus_indices, minlength=nucleus_count)
    nucleus_table["fish_distance_px"] = np.nan_to_num(average_distances(slice(None)))
    return nucleus_table


def _divide_or_nan(numerators: Array, denominators: Array) -> Array:
    return np.asarray(numerators / np.where(denominators, denominators, np.nan))


def _list_spot_pairs(nucleus_indices: Array, snrs: Array) -> tuple[Array, Array]:
    """Return the row indices of all ordered pairs of distinct spots in the same nucleus."""
    spot_rows = np.lexsort([-snrs, nucleus_indices])
    snr_ranks = np.arange(len(spot_rows)) - np.searchsorted(nucleus_indices, nucleus_indices)
    spot_rows = spot_rows[snr_ranks < _MAX_PAIRED_SPOTS]
    starts = np.searchsorted(nucleus_indices[spot_rows], nucleus_indices[spot_rows], "left")
    stops = np.searchsorted(nucleus_indices[spot_rows], nucleus_indices[spot_rows], "right")
    source_indices = np.arange(len(spot_rows)).repeat(stops - starts)
    target_indices = np.arange(len(source_indices)) - (np.cumsum(stops - starts) - stops)[source_indices]
    is_distinct = source_indices != target_indices
    return spot_rows[source_indices[is_distinct]], spot_rows[target_indices[is_distinct]]


def _label_loci(source_rows: Array, target_rows: Array, spot_count: int) -> Array:
    """Return the connected component of each spot, given the edges (`source_rows`, `target_rows`)."""
    adjacency = coo_array(
        (np.ones(len(source_rows)), (source_rows, target_rows)), shape=(spot_count, spot_count)
    )
    return np.asarray(connected_components(adjacency, directed=False)[1])


def _measure_hulls(group: ObjectGroup, points: Array, spot_labels: Array) -> ColumnTable:
    """Measure each nucleus's area, its fraction in the spots' convex hull, and if that hull leaves it."""
    area_fractions = np.zeros(len(group.boxes))
    crosses_outline = np.zeros(len(group.boxes))
    nucleus_labels, *_ = group.boxes.T
    starts = np.searchsorted(spot_labels, nucleus_labels, "left")
    stops = np.searchsorted(spot_labels, nucleus_labels, "right")
    group_rows, group_columns = group.window
    for index in np.flatnonzero(stops - starts > 1):
        label, top, bottom, left, right = group.boxes[index].tolist()
        local_points = points[starts[index] : stops[index]] - (
            group_columns.start + left,
            group_rows.start + top,
        )
        mask = fill_holes(group.labels[top:bottom, left:right] == label)
        vertices = cv2.convexHull(local_points.astype(np.float32))[:, 0]
        edges = vertices[np.arange(len(vertices)) - 1] - vertices
        edge_points = (vertices + _HULL_EDGE_FRACTIONS * edges).reshape(-1, 2)
        columns, rows = np.rint(edge_points).astype(int).T
        is_inside = mask.take(np.ravel_multi_index((rows, columns), mask.shape, "clip"))
        area_fractions[index] = cv2.contourArea(vertices) / np.count_nonzero(mask)
        crosses_outline[index] = not is_inside.all()
    areas_px = [
        np.count_nonzero(group.labels[top:bottom, left:right] == label)
        for label, top, bottom, left, right in group.boxes.tolist()
    ]
    return {
        "area_px": np.array(areas_px, float),
        "fish_hull_area": area_fractions,
        "fish_hull_crosses": crosses_outline,
    }
