"""The true wireframe, and the filter that takes chimneys out of it."""

from itertools import combinations
from typing import Literal

import numpy as np
import numpy.typing as npt

from shardyard_store.errors import SampleError

Vertices = npt.NDArray[np.float32]
Edges = npt.NDArray[np.int64]

_MOST_CHIMNEY_VERTICES = 4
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
    """Which vertices stay: all but small, separate parts. If none would, all do."""
    parts = np.arange(len(vertices))
    for first, second in edges.tolist():
        parts[parts == parts[first]] = parts[second]
    kept = np.ones(len(vertices), bool)
    for part in np.flatnonzero(np.bincount(parts) <= _MOST_CHIMNEY_VERTICES):
        corners = vertices[parts == part][:, _AXES[plane]].tolist()
        kept[parts == part] = _hull_area(corners) >= _CHIMNEY_AREA_M2
    return kept if kept.any() else ~kept


def _hull_area(corners: list[list[float]]) -> float:
    """Of at most four points. The triangles of four cover their hull twice, convex or not."""
    triangles = sum(
        abs((bx - ax) * (cy - ay) - (by - ay) * (cx - ax)) / 2
        for (ax, ay), (bx, by), (cx, cy) in combinations(corners, 3)
    )
    return triangles / 2 if len(corners) == 4 else triangles
