"""Point clouds with their wireframes, each from the side and from above."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
from matplotlib.collections import LineCollection
from matplotlib.colors import to_rgba_array
from matplotlib.ticker import MaxNLocator

from shardyard_assets.previews.charts import ROUND_STEPS, Array
from shardyard_assets.previews.content import Drawing, Section
from shardyard_assets.previews.page import Box, Panel, draw_page
from shardyard_assets.previews.sampler import Sampler
from shardyard_assets.previews.style import GREEN, MUTED, TEXT
from shardyard_assets.recipes.scenes.palettes import TIERS
from shardyard_store.formats.hoho.scenes import CAMERA_POINT

_SCENES, _MAX_POINTS = 4, 5000
_FIELDS = (
    *("scene_xyz", "scene_type_ids", "scene_gestalt_ids", "bbox_center", "bbox_scale", "bbox_R"),
    *("wf_vertices_raw", "wf_edges_raw", "wf_edge_kept_mask"),
)
_TIER_COLOURS = {
    "corner": "#c4245c",
    "roof line": "#e0641b",
    "roof": "#e3b23c",
    "rest of the house": "#6fa3d6",
    "background": "#c3c8cf",
}


def _view(yaw: float, pitch: float) -> Array:
    """A rotation whose rows point right, up, and toward the viewer. The world's Y axis is up."""
    (sy, cy), (sp, cp) = ((math.sin(a), math.cos(a)) for a in map(math.radians, (yaw, pitch)))
    return np.array([[cy, 0, -sy], [-sy * sp, cp, -cy * sp], [sy * cp, sp, cy * cp]])


def _oblique(scene: Mapping[str, Any]) -> Array:
    """A view onto a corner of the house, at a fixed angle to its longest edge."""
    vertices, edges = _wireframe(scene)
    directions = np.diff(vertices[edges], axis=1)[:, 0, ::2]
    x, z = directions[np.linalg.norm(directions, axis=1).argmax()] if len(directions) else (1, 0)
    return _view(35 - math.degrees(math.atan2(z, x)), 24)


def _wireframe(scene: Mapping[str, Any]) -> tuple[Array, Array]:
    vertices, edges = scene["wf_vertices_raw"].astype(np.float64), scene["wf_edges_raw"]
    # Legacy shards were never checked, so an edge may name a vertex that does not exist.
    return vertices, edges if ((edges >= 0) & (edges < len(vertices))).all() else edges[:0]


def draw(sampler: Sampler) -> Drawing:
    scenes = [each for each in sampler.records(_FIELDS, _SCENES) if each.keys() >= set(_FIELDS)]
    if not scenes:
        return Drawing(None, Section("scenes", notes=["They are too large to show."]), "Scenes")
    panels, rows = [], []
    for scene in scenes:
        counts = [f"{len(scene[n]):,}" for n in ("scene_xyz", "wf_vertices_raw", "wf_edges_raw")]
        rows.append([scene["key"], *counts])
        subtitle = "{} points, {} vertices, {} edges".format(*counts)
        panels.append(Panel(scene["key"], subtitle, partial(_draw_scene, scene)))
    legend = [*_TIER_COLOURS.items(), ("wireframe", TEXT)]
    if not all(scene["wf_edge_kept_mask"].all() for scene in scenes):
        legend.append(("chimney, filtered out", GREEN))
    subtitle = sampler.subtitle(len(scenes), "scenes")
    picture = draw_page(sampler.release.ref, subtitle, panels, 2, 234, legend)
    header = ["key", "points", "vertices", "edges"]
    return Drawing(picture, Section("scenes", header, rows), "Scenes")


def _draw_scene(scene: Mapping[str, Any], box: Box) -> None:
    _draw_view(box.inset(right=0.4 * box.width + 2), scene, _oblique(scene), "from the side")
    _draw_view(box.inset(left=0.6 * box.width + 2), scene, _view(0, 90), "from above")


def _draw_view(box: Box, scene: Mapping[str, Any], view: Array, name: str) -> None:
    on_surfaces = np.flatnonzero(scene["scene_type_ids"] != CAMERA_POINT)[:_MAX_POINTS]
    normalised = scene["scene_xyz"][on_surfaces].astype(np.float64)
    points = (scene["bbox_scale"] * normalised @ scene["bbox_R"] + scene["bbox_center"]) @ view.T
    ids = scene["scene_gestalt_ids"][on_surfaces]
    tiers = TIERS[np.where((ids >= 0) & (ids < len(TIERS)), ids, -1)]
    vertices, edges = _wireframe(scene)
    vertices = vertices @ view.T

    # The house fills the frame. Stray points and the background may fall outside it.
    house = points[tiers < len(_TIER_COLOURS) - 1]
    house = house if len(house) > 20 else points
    framed = np.concatenate([vertices, np.percentile(house, [1, 99], 0) if len(house) else points])
    low, high = (framed.min(0)[:2], framed.max(0)[:2]) if len(framed) else (np.zeros(2), np.ones(2))
    area = box.inset(2, 18, 2, 18)
    size = np.array([area.width, area.height])
    points_per_metre = float(min((size - 12) / np.maximum(high - low, 1e-3)))
    middle, reach = (low + high) / 2, size / points_per_metre / 2
    (left, bottom), (right, top) = middle - reach, middle + reach

    box.fill()
    axes = area.axes()
    axes.set(xlim=(left, right), ylim=(bottom, top))
    axes.set_axis_off()
    far_to_near = np.argsort(points[:, 2], kind="stable")
    x, y, _ = points[far_to_near].T
    colours = to_rgba_array(list(_TIER_COLOURS.values()))[tiers[far_to_near]]
    axes.scatter(x, y, 7, colours, linewidths=0)
    lines, kept = list(vertices[edges[:_MAX_POINTS], :2]), scene["wf_edge_kept_mask"]
    line_colours = [TEXT if kept[n : n + 1].all() else GREEN for n in range(len(lines))]
    axes.add_collection(LineCollection(lines, colors=line_colours, lw=1.4, capstyle="round"))

    box.inset(left=6, top=3).text(name, 9)
    metres = MaxNLocator(4, steps=ROUND_STEPS).tick_values(0, (right - left) / 2)[1]
    length = metres * points_per_metre
    box.inset(8, box.height - 11, box.width - 8 - length, 9.5).fill(MUTED)
    box.inset(left=13 + length, top=box.height - 18).text(f"{metres:g} m", 9)
