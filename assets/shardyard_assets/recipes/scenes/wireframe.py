"""Checking the ground-truth wireframe, and removing chimneys from it."""

from itertools import combinations
from typing import Literal

import numpy as np
import numpy.typing as npt

from shardyard_store.errors import SampleError

Vertices = npt.NDArray[np.float32]
Edges = npt.NDArray[np.int64]

_MAX_CHIMNEY_VERTICES = 4
_CHIMNEY_AREA_M2 = 2.0
_AXES = {"xz": [0, 2], "xy": [0, 1]}


def check_wireframe(vertices: Vertices, edges: Edges) -> None:
    if not np.isfinite(vertices).all():
        raise SampleError("a vertex of its wireframe is not finite")
    if len(outside := edges[(edges < 0) | (edges >= len(vertices))]):
        raise SampleError(f"an edge names the vertex {outside[0]}, of {len(vertices)} vertices")


def without_chimneys(
    vertices: Vertices, edges: Edges, plane: Literal["xz", "xy"]
) -> npt.NDArray[np.bool_]:
    """The mask of the vertices to keep: all but small connected components, which are chimneys.

    If that would remove every vertex, all are kept.
    """
    components = np.arange(len(vertices))
    for first, second in edges.tolist():
        components[components == components[first]] = components[second]
    kept = np.ones(len(vertices), bool)
    for component in np.flatnonzero(np.bincount(components) <= _MAX_CHIMNEY_VERTICES):
        corners = vertices[components == component][:, _AXES[plane]].tolist()
        kept[components == component] = _hull_area(corners) >= _CHIMNEY_AREA_M2
    return kept if kept.any() else ~kept


def _hull_area(corners: list[list[float]]) -> float:
    """The area of the convex hull of at most four points.

    The four triangles of four points cover their hull exactly twice, even if one point is inside.
    """
    triangles = sum(
        abs((bx - ax) * (cy - ay) - (by - ay) * (cx - ax)) / 2
        for (ax, ay), (bx, by), (cx, cy) in combinations(corners, 3)
    )
    return triangles / 2 if len(corners) == 4 else triangles
