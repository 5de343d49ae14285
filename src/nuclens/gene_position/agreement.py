"""Measure whether two segmentations, A and B, yield the same radial positions and the same verdicts."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from scipy.spatial import KDTree

from nuclens.core.array_types import Array, Plane, Window
from nuclens.core.windows import split_into_windows
from nuclens.evaluation import find_overlaps, match_objects
from nuclens.gene_position.comparison import KEY_COLUMNS, POOLED_TEST_ALPHA, Verdict
from nuclens.gene_position.radial_position import (
    RADIAL_MEASURES,
    SHELL_COUNT,
    assign_shells,
    measure_radial_position,
)
from nuclens.measurement.bounding_boxes import find_bounding_boxes
from nuclens.measurement.object_groups import ObjectGroup, map_object_groups

PAIR_COLUMNS = ["label_a", "label_b", "cedt_a", "nedt_a", "cedt_b", "nedt_b"]
POINTS_PER_NUCLEUS = 10
_MAX_MATCH_DISTANCE_PX = 2
_PROBE_SPACING_PX = 1e3
"""The spacing of probes along an extra coordinate, which prevents matches between different probes."""
_TILE_PX = 1024


def sample_matched_points(
    labels_a: Plane, labels_b: Plane, selected_ids: Array, min_iou: float, worker_count: int = 1
) -> pd.DataFrame:
    """Sample random points in matched nuclei, and measure their radial position in both outlines.

    Parameters
    ----------
    labels_a, labels_b : (rows, columns) integer planes
        Two segmentations of one image.
    selected_ids
        The nuclei of `labels_a` to sample. Each label seeds the random points of its nucleus.
    min_iou
        The minimum IoU of a match. Unmatched nuclei are skipped.
    worker_count
        The number of threads.

    Returns
    -------
    pd.DataFrame
        `POINTS_PER_NUCLEUS` rows per matched nucleus, with `PAIR_COLUMNS`.
    """
    tiles = split_into_windows(labels_a.shape, _TILE_PX)
    boxes_a = find_bounding_boxes(labels_a, tiles, worker_count).astype(np.int64)
    boxes_b = find_bounding_boxes(labels_b, tiles, worker_count).astype(np.int64)
    ids_a, tops, bottoms, lefts, rights = boxes_a.T
    ids_b, *_ = boxes_b.T
    is_selected = np.isin(ids_a, selected_ids)
    # A match may be larger by a factor of 1 / `min_iou`, and the window must contain the entire match.
    margin_px = int(np.maximum(bottoms - tops, rights - lefts)[is_selected].max(initial=0) / min_iou)

    def measure_group(group: ObjectGroup) -> list[Array]:
        group_labels_b = np.asarray(labels_b[group.window])
        overlaps = find_overlaps(group.labels, group_labels_b)
        match_indices = match_objects(overlaps, min_iou)
        id_b_by_id_a = dict(
            zip(
                overlaps.true_ids[overlaps.true_indices[match_indices]],
                overlaps.predicted_ids[overlaps.predicted_indices[match_indices]],
                strict=True,
            )
        )
        group_offsets = np.repeat([span.start for span in group.window], 2)
        point_blocks = []
        for id_a, *bounds_a in group.boxes:
            if id_a not in id_b_by_id_a:
                continue
            id_b = id_b_by_id_a[id_a]
            bounds_b = boxes_b[np.searchsorted(ids_b, id_b), 1:] - group_offsets
            window = _get_enclosing_window(np.array([bounds_a, bounds_b]))
            positions = _measure_random_points(
                group.labels[window] == id_a, group_labels_b[window] == id_b, id_a
            )
            point_blocks.append(np.column_stack(np.broadcast_arrays(id_a, id_b, *positions)))
        return point_blocks

    group_results = map_object_groups(
        labels_a,
        boxes_a[is_selected],
        measure_group,
        margin_px=margin_px,
        tile_px=_TILE_PX,
        workers=worker_count,
    )
    point_rows = np.concatenate(
        [
            np.empty((0, len(PAIR_COLUMNS))),
            *(point_blocks for group_result in group_results for point_blocks in group_result),
        ]
    )
    return pd.DataFrame(point_rows, columns=PAIR_COLUMNS).astype({"label_a": np.int64, "label_b": np.int64})


def _get_enclosing_window(bounds: Array) -> Window:
    tops, bottoms, lefts, rights = bounds.clip(0).T
    return slice(tops.min(), bottoms.max()), slice(lefts.min(), rights.max())


def _measure_random_points(mask_a: Array, mask_b: Array, seed: int) -> list[Array]:
    """Return the `RADIAL_MEASURES` of uniform random points of `mask_a`, in `mask_a` and then in `mask_b`."""
    rng = np.random.default_rng(seed)
    pixels = rng.choice(np.argwhere(mask_a), POINTS_PER_NUCLEUS)
    points = pixels + rng.uniform(-0.5, 0.5, (POINTS_PER_NUCLEUS, 2))
    positions = [measure_radial_position(mask, points) for mask in (mask_a, mask_b)]
    return [position[name] for position in positions for name in RADIAL_MEASURES]


def pair_spots(spots_a: pd.DataFrame, spots_b: pd.DataFrame) -> pd.DataFrame:
    """Match the spots that two runs detected in one image, and return the `PAIR_COLUMNS` of each match.

    Two spots match if they have the same probe and are mutual nearest neighbors within 2 pixels.
    """
    probe_coordinates = {
        name: _PROBE_SPACING_PX * index for index, name in enumerate({*spots_a["probe"], *spots_b["probe"]})
    }

    def get_coordinates(spots: pd.DataFrame) -> Array:
        columns = [spots["x_px"], spots["y_px"], spots["z"].fillna(0), spots["probe"].map(probe_coordinates)]
        return np.column_stack(columns).astype(float)

    points_a = get_coordinates(spots_a)
    points_b = get_coordinates(spots_b)
    nearest_in_b = np.asarray(
        KDTree(points_b).query(points_a, distance_upper_bound=_MAX_MATCH_DISTANCE_PX)[1]
    )
    # KDTree reports a missing neighbor as the index `len(points_b)`, which selects the appended -1.
    nearest_in_a = np.append(KDTree(points_a).query(points_b)[1], -1)
    row_indices_a = np.flatnonzero(nearest_in_a[nearest_in_b] == np.arange(len(points_a)))
    matched_tables = [
        spots.iloc[row_indices][["label", *RADIAL_MEASURES]].add_suffix(suffix).reset_index(drop=True)
        for spots, row_indices, suffix in [
            (spots_a, row_indices_a, "_a"),
            (spots_b, nearest_in_b[row_indices_a], "_b"),
        ]
    ]
    return pd.concat(matched_tables, axis=1)[PAIR_COLUMNS]


def summarize_pairs(pairs: pd.DataFrame) -> Iterator[dict[str, object]]:
    """Yield the correlation, mean absolute error and bias of B against A, for a table with `PAIR_COLUMNS`.

    Each of the `RADIAL_MEASURES` has one row for all points, and then one for each shell of segmentation A.
    """
    shells = assign_shells(pairs["cedt_a"].to_numpy())
    subsets = {"all": pairs} | {str(shell): pairs[shells == shell] for shell in range(1, SHELL_COUNT + 1)}
    for measure in RADIAL_MEASURES:
        for shell_name, subset in subsets.items():
            values_a = subset[f"{measure}_a"]
            values_b = subset[f"{measure}_b"]
            has_variance = min(values_a.nunique(), values_b.nunique()) > 1
            yield {
                "measure": measure,
                "shell": shell_name,
                "n_points": len(subset),
                "correlation": values_a.corr(values_b) if has_variance else np.nan,
                "mean_absolute_error": (values_b - values_a).abs().mean(),
                "bias": (values_b - values_a).mean(),
            }


def compare_significance(p_values_a: Array, p_values_b: Array, alpha: float = POOLED_TEST_ALPHA) -> Array:
    """Return a mask that is True if both p-values or neither are below `alpha` (Cukierski et al. 2012)."""
    return np.asarray((p_values_a < alpha) == (p_values_b < alpha))


def pair_verdicts(comparisons_a: pd.DataFrame, comparisons_b: pd.DataFrame) -> pd.DataFrame:
    """Inner-join two results of `compare_positions` on `KEY_COLUMNS`, and add two agreement columns.

    `same` compares verdict and direction, and is NA if either verdict is undecided. `same_pooled_ks` applies
    `compare_significance` to the pooled test, and is NA if either p-value is missing.
    """
    columns = [*KEY_COLUMNS, "shift", "p_pooled_ks", "verdict", "direction"]
    joined = comparisons_a[columns].merge(comparisons_b[columns], on=KEY_COLUMNS, suffixes=("_a", "_b"))
    is_same = (joined["verdict_a"] == joined["verdict_b"]) & (joined["direction_a"] == joined["direction_b"])
    is_decided = (joined[["verdict_a", "verdict_b"]] != Verdict.UNDECIDED.value).all(axis=1)
    pooled_p_values = joined[["p_pooled_ks_a", "p_pooled_ks_b"]]
    is_same_pooled = pd.Series(compare_significance(*pooled_p_values.to_numpy().T), dtype="boolean")
    return joined.assign(
        same=is_same.astype("boolean").where(is_decided),
        same_pooled_ks=is_same_pooled.where(pooled_p_values.notna().all(axis=1)),
    )
