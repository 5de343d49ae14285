"""Measure each object's position in the Delaunay graph of the centroids."""

import numpy as np

from nuclens.core.array_types import Array, ColumnTable

_MAX_SOURCE_NODES = 200
"""The maximum number of source nodes whose shortest paths are used to estimate betweenness centrality."""


def measure_neighbor_graph(x_px: Array, y_px: Array, diameter_px: Array) -> ColumnTable:
    """Return the node count, degree, mean edge length and betweenness centrality of each object.

    `x_px`, `y_px` and `diameter_px` have one value for every object of the image. Edge lengths are in object
    diameters.
    """
    import networkx

    node_count = len(x_px)
    edges = _find_delaunay_edges(np.stack([x_px, y_px], axis=1))
    sources, targets = edges.T
    edge_lengths_px = np.hypot(x_px[targets] - x_px[sources], y_px[targets] - y_px[sources])
    degrees = np.bincount(edges.ravel(), minlength=node_count)
    length_sums_px = np.bincount(edges.ravel(), edge_lengths_px.repeat(2), node_count)
    graph = networkx.empty_graph(node_count)
    graph.add_edges_from(edges.tolist())
    source_count = _MAX_SOURCE_NODES if node_count > _MAX_SOURCE_NODES else None
    centralities = networkx.betweenness_centrality(graph, source_count, seed=0)
    return {
        "nuclei_in_image": np.full(node_count, node_count),
        "neighbours": degrees,
        "neighbour_distance": length_sums_px / np.maximum(degrees, 1) / diameter_px,
        "betweenness": np.array([centralities[node] for node in range(node_count)], float),
    }


def _find_delaunay_edges(points: Array) -> Array:
    from scipy.spatial import Delaunay, QhullError

    try:
        triangles = Delaunay(points).simplices
    except QhullError, ValueError:  # The points are collinear, or fewer than three.
        sort_order = np.lexsort(points.T)
        return np.stack([sort_order[:-1], sort_order[1:]], axis=1)
    return np.unique(np.sort(triangles[:, [0, 1, 1, 2, 2, 0]].reshape(-1, 2), axis=1), axis=0)
