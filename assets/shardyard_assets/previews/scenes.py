"""Point clouds with their wireframes, each from the side and from above."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from shardyard_assets.previews.canvas import MARGIN, WIDTH, Box, Canvas, grid_of
from shardyard_assets.previews.charts import Array, ticks, titled
from shardyard_assets.previews.colours import FAINT, INK, PANEL
from shardyard_assets.previews.content import Drawn, Section
from shardyard_assets.previews.sampler import Sampler
from shardyard_assets.recipes.scenes.palettes import TIERS
from shardyard_store.formats.hoho.scenes import CAMERA_POINT

_SCENES, _MOST_POINTS = 4, 5000
_FIELDS = (
    *("scene_xyz", "scene_type_ids", "scene_gestalt_ids", "bbox_center", "bbox_scale", "bbox_R"),
    *("wf_vertices_raw", "wf_edges_raw", "wf_edge_kept_mask"),
)
_TIERS = {
    "corner": "#c4245c",
    "roof line": "#e0641b",
    "roof": "#e3b23c",
    "rest of the house": "#6fa3d6",
    "background": "#c3c8cf",
}
_REMOVED = "#009e73"


def _view(yaw: float, pitch: float) -> Array:
    """Rows: to the right, up, and toward the viewer. Y is up in the world."""
    (sy, cy), (sp, cp) = ((math.sin(a), math.cos(a)) for a in map(math.radians, (yaw, pitch)))
    return np.array([[cy, 0, -sy], [-sy * sp, cp, -cy * sp], [sy * cp, sp, cy * cp]])


def _oblique(scene: Mapping[str, Any]) -> Array:
    """Onto a corner of the house, whichever way it stands."""
    vertices, edges = _wireframe(scene)
    along = np.diff(vertices[edges], axis=1)[:, 0, ::2]
    x, z = along[np.linalg.norm(along, axis=1).argmax()] if len(along) else (1, 0)
    return _view(35 - math.degrees(math.atan2(z, x)), 24)


def _wireframe(scene: Mapping[str, Any]) -> tuple[Array, Array]:
    vertices, edges = scene["wf_vertices_raw"].astype(np.float64), scene["wf_edges_raw"]
    # A legacy shard's edges were never checked.
    return vertices, edges if ((edges >= 0) & (edges < len(vertices))).all() else edges[:0]


def draw(sampler: Sampler) -> Drawn:
    scenes = [each for each in sampler.records(_FIELDS, _SCENES) if each.keys() >= set(_FIELDS)]
    if not scenes:
        return Drawn(None, Section("scenes", notes=["They are too large to show."]), "Scenes")
    cells = grid_of(len(scenes), 2, 230)
    bottom = cells[-1].bottom
    canvas = Canvas(sampler.release.ref, sampler.subtitle(len(scenes), "scenes"), bottom + 22)
    rows = []
    for cell, scene in zip(cells, scenes, strict=True):
        counts = [f"{len(scene[n]):,}" for n in ("scene_xyz", "wf_vertices_raw", "wf_edges_raw")]
        rows.append([scene["key"], *counts])
        box = titled(canvas, cell, scene["key"], "{} points, {} vertices, {} edges".format(*counts))
        side, above = box.inset(right=0.4 * box.width + 2), box.inset(left=0.6 * box.width + 2)
        _draw_view(canvas, side, scene, _oblique(scene), "from the side")
        _draw_view(canvas, above, scene, _view(0, 90), "from above")
    legend = [*_TIERS.items(), ("wireframe", INK)]
    if not all(scene["wf_edge_kept_mask"].all() for scene in scenes):
        legend.append(("chimney, filtered out", _REMOVED))
    canvas.legend(Box(MARGIN, bottom + 10, WIDTH - MARGIN, bottom + 22), legend)
    header = ["key", "points", "vertices", "edges"]
    return Drawn(canvas.image, Section("scenes", header, rows), "Scenes")


def _draw_view(canvas: Canvas, box: Box, scene: Mapping[str, Any], view: Array, name: str) -> None:
    on_surfaces = np.flatnonzero(scene["scene_type_ids"] != CAMERA_POINT)[:_MOST_POINTS]
    normalised = scene["scene_xyz"][on_surfaces].astype(np.float64)
    points = (scene["bbox_scale"] * normalised @ scene["bbox_R"] + scene["bbox_center"]) @ view.T
    ids = scene["scene_gestalt_ids"][on_surfaces]
    tiers = TIERS[np.where((ids >= 0) & (ids < len(TIERS)), ids, -1)]
    vertices, edges = _wireframe(scene)
    vertices = vertices @ view.T

    # The house fills the frame. Stray points and the background may fall outside it.
    house = points[tiers < len(_TIERS) - 1]
    house = house if len(house) > 20 else points
    ends = np.concatenate([vertices, np.percentile(house, [1, 99], 0) if len(house) else points])
    low, high = (ends.min(0)[:2], ends.max(0)[:2]) if len(ends) else (np.zeros(2), np.ones(2))
    frame = box.inset(8, 22, 8, 24)
    per_metre = float(min(np.array([frame.width, frame.height]) / np.maximum(high - low, 1e-3)))

    def on_page(seen: Array) -> Array:
        return np.asarray((seen[:, :2] - (low + high) / 2) * (per_metre, -per_metre) + frame.middle)

    canvas.fill(box, PANEL)
    colours, dots, inner = list(_TIERS.values()), on_page(points), box.inset(2, 18, 2, 18)
    inside = np.asarray(((dots >= inner[:2]) & (dots <= inner[2:])).all(axis=1))
    for at in np.argsort(points[:, 2], kind="stable"):
        if inside[at]:
            canvas.dot(dots[at], colours[tiers[at]], 1.1)
    corners, kept = on_page(vertices), scene["wf_edge_kept_mask"]
    for number, edge in enumerate(edges[:_MOST_POINTS]):
        canvas.line(corners[edge], INK if kept[number : number + 1].all() else _REMOVED, 1.5)

    canvas.text((box.left + 6, box.top + 10), name, FAINT, 10)
    metres, text = ticks(0, 0.5 * box.width / per_metre, 4)[1]
    x, y = box.left + 8, box.bottom - 10
    canvas.line([(x, y), (x + metres * per_metre, y)], FAINT, 1.5)
    canvas.text((x + metres * per_metre + 5, y), f"{text} m", FAINT, 10)
