"""Connected-component labeling, relabeling and cleanup of 2D label images."""

import numpy as np

from nuclens.core.array_types import Array, LabelArray
from nuclens.core.filters import get_border_pixels
from nuclens.core.jit import compile_kernel

_UNASSIGNED = -1


@compile_kernel
def find_root(parents: Array, node: int) -> int:
    """Return the root of `node` in the union-find forest `parents`, with in-place path halving."""
    while parents[node] != node:
        parents[node] = parents[parents[node]]
        node = parents[node]
    return node


@compile_kernel
def label_connected_components(labels: LabelArray) -> tuple[LabelArray, Array, Array]:
    """Label the 4-connected components of equal value, including those of the background.

    Returns
    -------
    components
        An int32 image with the shape of `labels`. Components are numbered from 0 in raster order.
    component_values
        The value in `labels` of each component.
    areas
        The pixel count of each component.
    """
    # The nodes of the union-find forest are horizontal runs of equal value.
    components = np.empty(labels.shape, np.int32)
    parents = np.empty(labels.size, np.int32)
    run_lengths = np.empty(labels.size, np.int32)
    component_values = np.empty(labels.size, labels.dtype)
    run_index = -1
    for row in range(labels.shape[0]):
        merged_run = _UNASSIGNED
        for column in range(labels.shape[1]):
            value = labels[row, column]
            if column == 0 or value != labels[row, column - 1]:
                run_index += 1
                merged_run = _UNASSIGNED
                parents[run_index] = run_index
                run_lengths[run_index] = 0
                component_values[run_index] = value
            components[row, column] = run_index
            run_lengths[run_index] += 1
            if row and labels[row - 1, column] == value and components[row - 1, column] != merged_run:
                merged_run = components[row - 1, column]
                upper_root = find_root(parents, merged_run)
                current_root = find_root(parents, run_index)
                parents[max(upper_root, current_root)] = min(upper_root, current_root)
    areas = np.zeros(run_index + 1, np.int64)
    component_count = 0
    # A parent has a lower index than `node`, so its entry in `parents` is already a component index.
    for node in range(run_index + 1):
        if parents[node] == node:
            parents[node] = component_count
            component_values[component_count] = component_values[node]
            component_count += 1
        else:
            parents[node] = parents[parents[node]]
        areas[parents[node]] += run_lengths[node]
    remap_labels(components, parents)
    return components, component_values[:component_count].copy(), areas[:component_count]


@compile_kernel
def remap_labels(labels: LabelArray, lookup_table: Array) -> None:
    """Replace each label by `lookup_table[label]`, in place."""
    for row in range(labels.shape[0]):
        for column in range(labels.shape[1]):
            labels[row, column] = lookup_table[labels[row, column]]


def filter_labels(labels: LabelArray, is_retained: Array) -> None:
    """Remove each object for which `is_retained[label]` is false and renumber the others from 1, in place.

    `is_retained[0]`, the entry of the background, is set to false.
    """
    is_retained[0] = False
    remap_labels(labels, np.cumsum(is_retained) * is_retained)


@compile_kernel
def find_adjacent_pairs(labels: LabelArray) -> list[tuple[int, int]]:
    """Return the pairs of different labels that are 4-adjacent. A pair can repeat, in either order."""
    pairs = []
    last_neighbors = np.full(labels.max() + 1, _UNASSIGNED)
    for row in range(labels.shape[0]):
        for column in range(1, labels.shape[1]):
            label = labels[row, column]
            neighbor = labels[row, column - 1]
            if label != neighbor and last_neighbors[label] != neighbor:
                pairs.append((label, neighbor))
                last_neighbors[label] = neighbor
        if row:
            for column in range(labels.shape[1]):
                label = labels[row, column]
                neighbor = labels[row - 1, column]
                if label != neighbor and last_neighbors[label] != neighbor:
                    pairs.append((label, neighbor))
                    last_neighbors[label] = neighbor
    return pairs


def clean_labels(labels: LabelArray, min_area_px: float) -> LabelArray:
    """Return an int32 label image in which each object is one connected component without holes.

    Each component of at least `min_area_px` pixels becomes an object, numbered from 1 in raster order. A
    smaller component is merged into the largest adjacent object, or removed if there is none. A hole is
    filled if a single object encloses it.
    """
    components, component_values, areas = label_connected_components(labels)
    is_object = (component_values != 0) & (areas >= min_area_px)
    is_small = (component_values != 0) & ~is_object
    object_ids = np.cumsum(is_object) * is_object
    enclosing_ids = np.full(len(object_ids), _UNASSIGNED)
    enclosing_ids[get_border_pixels(components)] = 0
    _assign_components(components, is_small, areas * is_object, object_ids, enclosing_ids)
    remap_labels(components, np.where(object_ids == 0, np.maximum(enclosing_ids, 0), object_ids))
    return components


@compile_kernel
def _assign_components(
    components: LabelArray, is_small: Array, object_areas: Array, object_ids: Array, enclosing_ids: Array
) -> None:
    """Update `object_ids` and `enclosing_ids`, which are indexed by component, in place.

    A small component gets the id of its largest adjacent object. The enclosing id of a component becomes
    the object id that all its neighbors have, or 0 if their ids differ.
    """
    pairs = find_adjacent_pairs(components)
    max_neighbor_areas = np.zeros(len(object_ids), np.int64)
    for component_a, component_b in pairs:
        for component, neighbor in ((component_a, component_b), (component_b, component_a)):
            if is_small[component] and object_areas[neighbor] > max_neighbor_areas[component]:
                object_ids[component] = object_ids[neighbor]
                max_neighbor_areas[component] = object_areas[neighbor]
    for component_a, component_b in pairs:
        for component, neighbor in ((component_a, component_b), (component_b, component_a)):
            if enclosing_ids[component] == _UNASSIGNED:
                enclosing_ids[component] = object_ids[neighbor]
            elif enclosing_ids[component] != object_ids[neighbor]:
                enclosing_ids[component] = 0


@compile_kernel
def measure_centroids(labels: LabelArray) -> tuple[Array, Array, Array]:
    """Return the areas, centroid rows and centroid columns in pixels, as arrays indexed by label.

    All three arrays are 0 for the background and for unused labels.
    """
    areas, row_sums, column_sums = np.zeros((3, labels.max() + 1), np.int64)
    for row in range(labels.shape[0]):
        for column in range(labels.shape[1]):
            label = labels[row, column]
            if label:
                areas[label] += 1
                row_sums[label] += row
                column_sums[label] += column
    return areas, row_sums / np.maximum(areas, 1), column_sums / np.maximum(areas, 1)


@compile_kernel
def find_source_labels(labels: LabelArray, source_labels: LabelArray) -> Array:
    """Return, indexed by label, the majority value of `source_labels` within each object of `labels`.

    Background pixels of `source_labels` are ignored, and an object that overlaps no source object gets 0.
    The Boyer-Moore majority vote is used, so without a strict majority any overlapping label can result.
    """
    candidates, vote_counts = np.zeros((2, labels.max() + 1), np.int64)
    for row in range(labels.shape[0]):
        for column in range(labels.shape[1]):
            label = labels[row, column]
            source_label = source_labels[row, column]
            if label and source_label:
                if not vote_counts[label]:
                    candidates[label] = source_label
                vote_counts[label] += 1 if candidates[label] == source_label else -1
    return np.asarray(candidates)


def measure_typical_diameter(labels: LabelArray) -> float:
    """Return the area-weighted geometric mean of the objects' equivalent diameters, in pixels.

    This is the quantity that automatic diameter estimation predicts. `labels` must contain an object.
    """
    areas = np.bincount(labels.ravel())[1:]
    areas = areas[areas > 0]
    return float(np.exp(np.average(np.log(4 * areas / np.pi) / 2, weights=areas)))
