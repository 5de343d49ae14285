"""Merging of adjacent fragments into the unions that best fit a model of nuclear shape.

A fragment is summarized by its raw moments and its support function, which is its maximum projection onto
each of several directions. A union's summary is computed from its members' summaries, without reading pixels.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from nuclens.core.array_types import Array, LabelArray
from nuclens.core.jit import compile_kernel
from nuclens.core.label_operations import filter_labels, find_adjacent_pairs, remap_labels

# The column indices of the array that `measure_shape_features` returns.
LOG_AREA = 0
SOLIDITY = 1
ELLIPSE_ERROR = 2
_FEATURE_COUNT = 3

# The raw moments are the sums of 1, y, x, y², x² and xy over an object's pixels.
_AREA = 0
_MOMENT_COUNT = 6

_DIRECTION_COUNT = 16
_PIXEL_RADIUS = 0.4
"""The support function adds this distance to each pixel center, to approximate the pixel's extent."""
_MAX_UNION_SIZE = 6
_MIN_EXAMPLE_COUNT = 20
_MIN_EXAMPLE_SOLIDITY = 0.9
_PRIOR_SOLIDITY = 0.95
_PRIOR_DEVIATIONS = (0.6, 0.09, 0.09)


@dataclass(frozen=True)
class ShapeModel:
    """An independent Gaussian model of a nucleus's log area, solidity and ellipse error."""

    means: tuple[float, ...]
    deviations: tuple[float, ...] = _PRIOR_DEVIATIONS

    @classmethod
    def fit_to_objects(cls, label_images: Sequence[LabelArray], diameter_px: float) -> Self:
        """Fit the model to the convex objects in `label_images` whose size is close to `diameter_px`.

        With fewer than `_MIN_EXAMPLE_COUNT` such objects, the result is a prior for a disk of that diameter.
        """
        prior_log_area = float(np.log(np.pi / 4 * diameter_px**2))
        features = np.concatenate([measure_shape_features(labels)[1:] for labels in label_images])
        is_convex = features[:, SOLIDITY] > _MIN_EXAMPLE_SOLIDITY
        has_expected_area = np.abs(features[:, LOG_AREA] - prior_log_area) < 2 * _PRIOR_DEVIATIONS[LOG_AREA]
        example_features = features[is_convex & has_expected_area]
        if len(example_features) < _MIN_EXAMPLE_COUNT:
            return cls((prior_log_area, _PRIOR_SOLIDITY, 0.0))
        # Isolated nuclei vary less than nuclei split from a cluster, so `_PRIOR_DEVIATIONS` is a lower bound
        # on the standard deviations.
        deviations = np.maximum(example_features.std(axis=0), _PRIOR_DEVIATIONS)
        return cls(tuple(np.median(example_features, axis=0)), tuple(deviations))


def measure_shape_features(labels: LabelArray) -> Array:
    """Return an array of shape (max label + 1, 3), with the columns LOG_AREA, SOLIDITY and ELLIPSE_ERROR."""
    return _compute_feature_table(*_summarize_objects(labels))


def merge_fragments(fragments: LabelArray, model: ShapeModel) -> LabelArray:
    """Merge adjacent objects of the label image `fragments` in place, and return it with consecutive labels.

    Unions that score higher under `model` than their members are accepted in descending order of that gain.
    Each fragment joins at most one union.
    """
    moments, supports = _summarize_objects(fragments)
    label_count = len(moments)
    adjacent_pairs = np.array(find_adjacent_pairs(fragments), np.int64).reshape(-1, 2)
    adjacent_pairs = adjacent_pairs[adjacent_pairs.all(axis=1)]
    # The adjacency graph is stored in compressed sparse row format.
    edge_keys = np.unique(np.concatenate([adjacent_pairs, adjacent_pairs[:, ::-1]]) @ [label_count, 1])
    source_labels, neighbors = np.divmod(edge_keys, label_count)
    neighbor_starts = np.searchsorted(source_labels, np.arange(label_count + 1))
    unions, score_gains = _enumerate_unions(
        moments, supports, neighbor_starts, neighbors, np.array(model.means), np.array(model.deviations)
    )
    union_order = np.argsort(-score_gains, kind="stable")[: np.count_nonzero(score_gains > 0)]
    merged_labels = _select_disjoint_unions(unions[union_order], label_count)
    remap_labels(fragments, merged_labels)
    filter_labels(fragments, merged_labels == np.arange(label_count))
    return fragments


@compile_kernel
def _summarize_objects(labels: LabelArray) -> tuple[Array, Array]:
    """Return the raw moments and the support function of each object, indexed by label."""
    moments = np.zeros((labels.max() + 1, _MOMENT_COUNT))
    supports = np.full((labels.max() + 1, _DIRECTION_COUNT), -np.inf)
    angles = 2 * np.pi * np.arange(_DIRECTION_COUNT) / _DIRECTION_COUNT
    sines = np.sin(angles)
    cosines = np.cos(angles)
    for y in range(labels.shape[0]):
        for x in range(labels.shape[1]):
            label = labels[y, x]
            if label:
                for moment_index, moment_term in enumerate((1, y, x, y * y, x * x, x * y)):
                    moments[label, moment_index] += moment_term
                # Only the end of a horizontal run can be a vertex of the convex hull.
                if x in (0, labels.shape[1] - 1) or labels[y, x - 1] != label or labels[y, x + 1] != label:
                    for direction in range(_DIRECTION_COUNT):
                        projection = y * sines[direction] + x * cosines[direction] + _PIXEL_RADIUS
                        supports[label, direction] = max(supports[label, direction], projection)
    return moments, supports


@compile_kernel
def _compute_features(moments: Array, support: Array) -> tuple[float, float, float]:
    area, sum_y, sum_x, sum_yy, sum_xx, sum_xy = moments
    mean_y = sum_y / area
    mean_x = sum_x / area
    # The variance within a single pixel is 1/12.
    variance_y = sum_yy / area - mean_y * mean_y + 1 / 12
    variance_x = sum_xx / area - mean_x * mean_x + 1 / 12
    covariance = sum_xy / area - mean_x * mean_y
    ellipse_area = 4 * np.pi * np.sqrt(variance_y * variance_x - covariance * covariance)
    # The convex hull is approximated by the polygon with this support function.
    angle_step = 2 * np.pi / _DIRECTION_COUNT
    hull_area = 0.0
    for index in range(_DIRECTION_COUNT):
        distance = support[index]
        hull_area += distance * (support[index - 1] - distance * np.cos(angle_step)) / np.sin(angle_step)
    return np.log(area), area / hull_area, 1 - area / ellipse_area


@compile_kernel
def _compute_feature_table(moments: Array, supports: Array) -> Array:
    features = np.zeros((len(moments), _FEATURE_COUNT))
    for label in range(1, len(moments)):
        features[label] = _compute_features(moments[label], supports[label])
    return features


@compile_kernel
def _score_shape(moments: Array, support: Array, means: Array, deviations: Array) -> float:
    """Return the area times the shape's likelihood. A shape more regular than the mean is not penalized."""
    log_area, solidity, ellipse_error = _compute_features(moments, support)
    area_term = ((log_area - means[LOG_AREA]) / deviations[LOG_AREA]) ** 2
    solidity_term = (min(solidity - means[SOLIDITY], 0) / deviations[SOLIDITY]) ** 2
    ellipse_term = (max(ellipse_error - means[ELLIPSE_ERROR], 0) / deviations[ELLIPSE_ERROR]) ** 2
    squared_distance = area_term + (solidity_term + ellipse_term)
    return float(moments[_AREA] * np.exp(-squared_distance / 2))


@compile_kernel
def _enumerate_unions(
    moments: Array, supports: Array, neighbor_starts: Array, neighbors: Array, means: Array, deviations: Array
) -> tuple[Array, Array]:
    """Extend each adjacent pair greedily by its best neighbor, and record every intermediate union.

    Returns the member labels of each union, padded with 0, and its gain: the union's score minus the sum of
    its members' scores.
    """
    fragment_scores = np.zeros(len(moments))
    for label in range(len(moments)):
        if moments[label, _AREA]:
            fragment_scores[label] = _score_shape(moments[label], supports[label], means, deviations)
    max_log_area = means[LOG_AREA] + 2 * deviations[LOG_AREA]
    unions = np.zeros((len(neighbors) * (_MAX_UNION_SIZE - 1), _MAX_UNION_SIZE), np.int32)
    score_gains = np.zeros(len(unions))
    union_count = 0
    for first_label in range(1, len(moments)):
        for second_label in neighbors[neighbor_starts[first_label] : neighbor_starts[first_label + 1]]:
            if second_label <= first_label:
                continue
            member_labels = [first_label]
            union_moments = moments[first_label]
            union_support = supports[first_label]
            member_score_sum = fragment_scores[first_label]
            next_label = second_label
            while next_label and len(member_labels) < _MAX_UNION_SIZE:
                member_labels.append(next_label)
                union_moments = union_moments + moments[next_label]
                union_support = np.maximum(union_support, supports[next_label])
                member_score_sum += fragment_scores[next_label]
                unions[union_count, : len(member_labels)] = member_labels
                score_gains[union_count] = (
                    _score_shape(union_moments, union_support, means, deviations) - member_score_sum
                )
                union_count += 1
                if np.log(union_moments[_AREA]) >= max_log_area:
                    break
                next_label = 0
                best_gain = -np.inf
                for member_label in member_labels:
                    for neighbor in neighbors[
                        neighbor_starts[member_label] : neighbor_starts[member_label + 1]
                    ]:
                        if neighbor not in member_labels:
                            extended_moments = union_moments + moments[neighbor]
                            extended_support = np.maximum(union_support, supports[neighbor])
                            score = _score_shape(extended_moments, extended_support, means, deviations)
                            gain = score - fragment_scores[neighbor]
                            if gain > best_gain:
                                next_label = neighbor
                                best_gain = gain
    return unions[:union_count], score_gains[:union_count]


@compile_kernel
def _select_disjoint_unions(unions: Array, label_count: int) -> Array:
    """Accept unions in order, and return a lookup table from each label to the first label of its union."""
    merged_labels = np.arange(label_count)
    is_merged = np.zeros(label_count, np.bool_)
    for union in unions:
        member_labels = union[union > 0]
        if not is_merged[member_labels].any():
            is_merged[member_labels] = True
            merged_labels[member_labels] = member_labels[0]
    return merged_labels
