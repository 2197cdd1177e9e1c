"""Trajectories as filmstrips: some frames in time order, beside the path that was travelled."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from shardyard_assets.previews.charts import Array, chart_axes, format_number, plottable
from shardyard_assets.previews.contact_sheet import draw_thumbnail, size_argument
from shardyard_assets.previews.content import Drawing, Section
from shardyard_assets.previews.page import Box, Panel, draw_page
from shardyard_assets.previews.sampler import SamplePosition, Sampler, spread
from shardyard_assets.previews.style import BLUE, ORANGE
from shardyard_assets.previews.tar_samples import Thumbnail, locate, thumbnail, within_budget
from shardyard_store.releases.shards import SAMPLE_TABLE

COLUMNS = ("traj_id", "frame_idx", "position_x", "position_y", "yaw")
_STRIPS, _FRAMES, _NEIGHBOURS = 4, 5, 1000
_HEIGHT, _PATH_WIDTH = 146, 190
_CONTEXT = 4  # the default number of context frames in `Trajectories`
Frame = dict[str, Any]


def filmstrips(sampler: Sampler) -> Drawing:
    found = sampler.folder.map(partial(_nearby_frames, sampler), sampler.positions(_STRIPS))
    strips = list({frames[0]["traj_id"]: frames for frames in found}.values())
    chosen = [[frames[index] for index in spread(_FRAMES, len(frames))] for frames in strips]
    located = locate(sampler, [frame["sample"] for frames in chosen for frame in frames])
    samples = within_budget(located)
    thumbnails = sampler.folder.map(lambda each: thumbnail(each, len(samples)), samples)
    by_key = {sample.key: each for sample, each in zip(samples, thumbnails, strict=True)}
    keys = (sample.key for sample in located)

    panels, rows = [], []
    for frames, shown in zip(strips, chosen, strict=True):
        name, path = str(frames[0]["traj_id"]), _coordinates(frames)
        path = path[np.isfinite(path).all(axis=1)]
        images = [by_key.get(next(keys)) for _ in shown]
        panels.append(Panel(name, "", partial(_draw_strip, shown, images, path)))
        length = np.linalg.norm(np.diff(path, axis=0), axis=1).sum()
        rows.append([name, f"{len(frames):,}", format_number(length)])
    subtitle = sampler.subtitle(len(samples), "frames")
    picture = draw_page(sampler.release.ref, subtitle, panels, 1, _HEIGHT)
    note = "Dots mark the frames that are shown, and the large one is the first."
    table = Section("trajectories", ["traj_id", "frames read", "path length"], rows, 1, [note])
    loadable = "action_stats" in sampler.tables and max(map(len, strips)) > _CONTEXT
    dataset_class = "Trajectories" if loadable else "Images"
    return Drawing(picture, table, dataset_class, size_argument(thumbnails))


def _draw_strip(
    frames: Sequence[Frame], images: Sequence[Thumbnail | None], path: Array, box: Box
) -> None:
    tiles = box.inset(right=_PATH_WIDTH + 26).split(_FRAMES, gap=6)
    for tile, frame, image in zip(tiles, frames, images, strict=False):
        if image:
            draw_thumbnail(tile.inset(bottom=28), image)
        tile.inset(top=tile.height - 26).text(f"frame {frame['frame_idx']}")
    axes = chart_axes(box.inset(left=box.width - _PATH_WIDTH), "position_x")
    axes.set_ylabel("position_y")
    axes.set_aspect("equal", "datalim")
    axes.plot(*path.T, color=BLUE, linewidth=1.5)
    x, y = _coordinates(frames).T
    axes.scatter(x, y, [64] + [16] * (len(frames) - 1), ORANGE, linewidths=0, zorder=3)
    axes.margins(0.08)


def _nearby_frames(sampler: Sampler, sample: SamplePosition) -> list[Frame]:
    """The frames of a sample's trajectory that are stored near it in its shard, in time order."""
    table = sampler.open(sample.shard, SAMPLE_TABLE)
    start = max(0, sample.row - _NEIGHBOURS)
    columns = [table.column(name, start, sample.row + _NEIGHBOURS) for name in COLUMNS]
    frames = [
        dict(zip(COLUMNS, values, strict=True), sample=SamplePosition(sample.shard, row))
        for row, values in enumerate(zip(*columns, strict=True), start)
    ]
    trajectory = frames[sample.row - start]["traj_id"]
    matching = (frame for frame in frames if frame["traj_id"] == trajectory)
    return sorted(matching, key=lambda frame: frame["frame_idx"])


def _coordinates(frames: Sequence[Frame]) -> Array:
    return plottable([(frame["position_x"], frame["position_y"]) for frame in frames])
