"""Match true and predicted objects one to one.

Time and memory scale with the number of overlapping pairs, not with the product of the object counts.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.sparse import coo_array, csr_array, eye_array, hstack
from scipy.sparse.csgraph import maximum_bipartite_matching, min_weight_full_bipartite_matching

from nuclens.core.array_types import Array, LabelArray
from nuclens.core.errors import InputError
from nuclens.core.jit import compile_kernel

_TRUE_ID, _PREDICTED_ID, _AREA = range(3)


@dataclass(frozen=True)
class Overlaps:
    """The objects of two label images, and the object pairs that share at least one pixel.

    Attributes
    ----------
    true_ids, predicted_ids : numpy.ndarray
        The sorted labels of all objects.
    true_areas, predicted_areas : numpy.ndarray
        The area of each object, in pixels.
    true_indices, predicted_indices : numpy.ndarray
        Each pair's indices into `true_ids` and `predicted_ids`. Pairs are sorted by `true_indices`.
    intersection_areas : numpy.ndarray
        Each pair's intersection area, in pixels.
    iou : numpy.ndarray
        Each pair's intersection over union.
    """

    true_ids: Array
    predicted_ids: Array
    true_areas: Array
    predicted_areas: Array
    true_indices: Array
    predicted_indices: Array
    intersection_areas: Array
    iou: Array


@dataclass(frozen=True)
class MatchCounts:
    """The detection counts at one IoU threshold, and the ratios derived from them.

    A ratio with a zero denominator is 1 if both images are empty, and 0 otherwise.

    Attributes
    ----------
    tp : int
        True positives: the number of matched pairs.
    fp : int
        False positives: the number of unmatched predicted objects.
    fn : int
        False negatives: the number of unmatched true objects.
    """

    tp: int
    fp: int
    fn: int

    @classmethod
    def from_overlaps(cls, overlaps: Overlaps, match_count: int) -> Self:
        """Return the counts for a matching of ``match_count`` pairs of the objects in ``overlaps``."""
        return cls(
            match_count, len(overlaps.predicted_ids) - match_count, len(overlaps.true_ids) - match_count
        )

    @property
    def precision(self) -> float:
        """The fraction of predicted objects that are matched."""
        return self._compute_ratio(self.tp + self.fp)

    @property
    def recall(self) -> float:
        """The fraction of true objects that are matched."""
        return self._compute_ratio(self.tp + self.fn)

    @property
    def f1(self) -> float:
        """The harmonic mean of precision and recall."""
        return self._compute_ratio(self.tp + (self.fp + self.fn) / 2)

    @property
    def jaccard(self) -> float:
        """The object-level Jaccard index, ``tp / (tp + fp + fn)``."""
        return self._compute_ratio(self.tp + self.fp + self.fn)

    def _compute_ratio(self, denominator: float) -> float:
        return self.tp / denominator if denominator else float(self.fp + self.fn == 0)


def find_overlaps(true_labels: LabelArray, predicted_labels: LabelArray) -> Overlaps:
    """Find all overlapping pairs of objects in two 2D label images.

    Labels need not be consecutive, and 0 is the background. Raises `InputError` if the shapes differ or a
    dtype is not an integer type.
    """
    if true_labels.shape != predicted_labels.shape:
        raise InputError(
            f"The true labels have shape {true_labels.shape} and the predicted labels "
            f"{predicted_labels.shape}. Pass label images of the same shape."
        )
    if {true_labels.dtype.kind, predicted_labels.dtype.kind} - {"u", "i"}:
        raise InputError(
            f"Labels must have integer dtypes; got {true_labels.dtype} and {predicted_labels.dtype}."
        )
    dtype = np.uint32 if max(true_labels.itemsize, predicted_labels.itemsize) <= 4 else np.int64
    pair_entries = _count_label_pairs(
        np.ascontiguousarray(true_labels, dtype), np.ascontiguousarray(predicted_labels, dtype)
    )
    true_ids, rows = np.unique(pair_entries[:, _TRUE_ID], return_inverse=True)
    predicted_ids, columns = np.unique(pair_entries[:, _PREDICTED_ID], return_inverse=True)
    shape = len(true_ids), len(predicted_ids)
    contingency_table = coo_array((pair_entries[:, _AREA], (rows, columns)), shape=shape).tocsr()
    is_true_object = true_ids != 0
    is_predicted_object = predicted_ids != 0
    true_areas = contingency_table.sum(1)[is_true_object]
    predicted_areas = contingency_table.sum(0)[is_predicted_object]
    pairs = contingency_table[is_true_object][:, is_predicted_object].tocoo()
    return Overlaps(
        true_ids=true_ids[is_true_object],
        predicted_ids=predicted_ids[is_predicted_object],
        true_areas=true_areas,
        predicted_areas=predicted_areas,
        true_indices=pairs.row,
        predicted_indices=pairs.col,
        intersection_areas=pairs.data,
        iou=pairs.data / (true_areas[pairs.row] + predicted_areas[pairs.col] - pairs.data),
    )


def match_objects(overlaps: Overlaps, threshold: float = 0.5) -> Array:
    """Return the sorted pair indices of a maximum one-to-one matching with an IoU of at least `threshold`.

    Ties between maximum-cardinality matchings are resolved by the highest total IoU.
    """
    candidate_pairs = np.flatnonzero(overlaps.iou >= threshold)
    true_indices = overlaps.true_indices[candidate_pairs]
    predicted_indices = overlaps.predicted_indices[candidate_pairs]
    is_ambiguous = np.bincount(true_indices)[true_indices] > 1
    is_ambiguous |= np.bincount(predicted_indices)[predicted_indices] > 1
    if not is_ambiguous.any():
        return candidate_pairs
    ambiguous_pairs = candidate_pairs[is_ambiguous]
    _, rows = np.unique(true_indices[is_ambiguous], return_inverse=True)
    _, columns = np.unique(predicted_indices[is_ambiguous], return_inverse=True)
    match_costs = coo_array((2 - overlaps.iou[ambiguous_pairs], (rows, columns)))
    # A dummy column lets each true object remain unmatched, at a cost that exceeds any gain in total IoU.
    dummy_costs = eye_array(match_costs.shape[0]) * (2 + len(ambiguous_pairs))
    _, assigned_columns = min_weight_full_bipartite_matching(hstack([match_costs, dummy_costs], format="csr"))
    assigned_pairs = ambiguous_pairs[assigned_columns[rows] == columns]
    return np.sort(np.concatenate([candidate_pairs[~is_ambiguous], assigned_pairs]))


def count_matches(overlaps: Overlaps, threshold: float = 0.5) -> MatchCounts:
    """Return the counts for the matching of `match_objects`, without the cost of maximizing the total IoU."""
    is_candidate = overlaps.iou >= threshold
    if not is_candidate.any():
        return MatchCounts.from_overlaps(overlaps, 0)
    edges = overlaps.true_indices[is_candidate], overlaps.predicted_indices[is_candidate]
    shape = len(overlaps.true_ids), len(overlaps.predicted_ids)
    graph = csr_array((is_candidate[is_candidate], edges), shape)
    return MatchCounts.from_overlaps(overlaps, int((maximum_bipartite_matching(graph) >= 0).sum()))


def find_best_matches(overlaps: Overlaps, true_areas: Array | None = None) -> tuple[Array, Array]:
    """Return the id of each predicted object's highest-IoU true object, and the intersection area.

    Areas are in pixels. The id and the area are 0 for an object that overlaps no true object. If the true
    objects extend beyond the compared images, pass their full areas as `true_areas`, in the order of
    `overlaps.true_ids`.
    """
    if true_areas is None:
        true_areas = overlaps.true_areas
    area_sums = true_areas[overlaps.true_indices] + overlaps.predicted_areas[overlaps.predicted_indices]
    ranked_pairs = np.argsort(-overlaps.intersection_areas / area_sums, kind="stable")  # Monotonic in IoU.
    predicted_indices, best_ranks = np.unique(overlaps.predicted_indices[ranked_pairs], return_index=True)
    best_pairs = ranked_pairs[best_ranks]
    matched_ids = np.zeros(len(overlaps.predicted_ids), np.int64)
    matched_ids[predicted_indices] = overlaps.true_ids[overlaps.true_indices[best_pairs]]
    intersection_areas = np.zeros_like(matched_ids)
    intersection_areas[predicted_indices] = overlaps.intersection_areas[best_pairs]
    return matched_ids, intersection_areas


def find_best_ious(overlaps: Overlaps) -> Array:
    """Return each predicted object's highest IoU with a true object, or 0 if it has no overlap."""
    best_ious = np.zeros(len(overlaps.predicted_ids))
    np.maximum.at(best_ious, overlaps.predicted_indices, overlaps.iou)
    return best_ious


@compile_kernel
def _count_label_pairs(true_labels: LabelArray, predicted_labels: LabelArray) -> Array:
    """Return rows of `(true id, predicted id, area in pixels)`. An id pair may occur in several rows.

    A horizontal run of one id pair reuses the entry of an adjacent run in the previous image row, so the
    number of entries stays close to the number of pairs.
    """
    row_count, column_count = true_labels.shape
    entries = np.empty((1024, 3), np.int64)
    entry_count = 0
    previous_row_entries = np.empty(column_count, np.int64)
    for row in range(row_count):
        if entry_count + column_count > len(entries):
            entries = np.concatenate((entries, np.empty((len(entries) + column_count, 3), np.int64)))
        stop = 0
        while stop < column_count:
            start = stop
            entry_index = entry_count
            true_id = true_labels[row, start]
            predicted_id = predicted_labels[row, start]
            while (
                stop < column_count
                and true_labels[row, stop] == true_id
                and predicted_labels[row, stop] == predicted_id
            ):
                if (
                    entry_index == entry_count
                    and row > 0
                    and true_labels[row - 1, stop] == true_id
                    and predicted_labels[row - 1, stop] == predicted_id
                ):
                    entry_index = previous_row_entries[stop]
                stop += 1
            if entry_index == entry_count:
                entries[entry_index, _TRUE_ID] = true_id
                entries[entry_index, _PREDICTED_ID] = predicted_id
                entries[entry_index, _AREA] = 0
                entry_count += 1
            entries[entry_index, _AREA] += stop - start
            previous_row_entries[start:stop] = entry_index
    return entries[:entry_count]
