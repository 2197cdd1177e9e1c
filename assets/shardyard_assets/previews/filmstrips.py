"""Trajectories: frames in the order of time, beside the path on which they were taken."""

from typing import Any

import numpy as np

from shardyard_assets.previews.canvas import GAP, MARGIN, TOP, WIDTH, Box, Canvas
from shardyard_assets.previews.charts import Axes, figure, range_of, titled
from shardyard_assets.previews.colours import BLUE, FAINT, ORANGE
from shardyard_assets.previews.contact_sheet import paste_tile, size_argument
from shardyard_assets.previews.content import Drawn, Section
from shardyard_assets.previews.sampler import SamplePosition, Sampler, spread
from shardyard_assets.previews.tar_samples import affordable, locate, thumbnail
from shardyard_store.releases.shards import SAMPLE_TABLE

COLUMNS = ("traj_id", "frame_idx", "position_x", "position_y", "yaw")
_STRIPS, _FRAMES, _NEIGHBOURS = 4, 5, 1000
_HEIGHT, _PATH_WIDTH = 138, 190
_CONTEXT = 4  # the loader's default


def filmstrips(sampler: Sampler) -> Drawn:
    found = sampler.folder.map(lambda place: _frames(sampler, place), sampler.places(_STRIPS))
    strips = list({frames[0]["traj_id"]: frames for frames in found}.values())
    chosen = [[frames[at] for at in spread(_FRAMES, len(frames))] for frames in strips]
    located = locate(sampler, [frame["place"] for frames in chosen for frame in frames])
    samples = affordable(located)
    thumbnails = sampler.folder.map(lambda each: thumbnail(each, len(samples)), samples)
    by_key = {sample.key: each for sample, each in zip(samples, thumbnails, strict=True)}
    keys = (sample.key for sample in located)

    bottom = TOP + len(strips) * (_HEIGHT + GAP) - GAP
    canvas = Canvas(sampler.release.ref, sampler.subtitle(len(samples), "frames"), bottom)
    rows = []
    for number, (frames, shown) in enumerate(zip(strips, chosen, strict=True)):
        top, name = TOP + number * (_HEIGHT + GAP), str(frames[0]["traj_id"])
        box = titled(canvas, Box(MARGIN, top, WIDTH - MARGIN, top + _HEIGHT), name)
        path = np.array([_position(frame) for frame in frames])
        path = path[np.isfinite(path).all(axis=1)]
        plot = box.inset(left=box.width - _PATH_WIDTH)
        axes = Axes(canvas, plot, range_of(path[:, 0]), range_of(path[:, 1]), equal=True)
        canvas.text((axes.box.left, top + 12), "position_y by position_x", FAINT, 11)
        canvas.line([axes.at(*point) for point in path], BLUE, 1.5)
        width = (box.width - _PATH_WIDTH - 6) / _FRAMES
        for at, frame in enumerate(shown):
            tile = Box(box.left + at * width, box.top, box.left + (at + 1) * width - 6, box.bottom)
            if thumb := by_key.get(next(keys)):
                paste_tile(canvas, tile.inset(bottom=16), thumb)
            canvas.text((tile.left, tile.bottom - 6), f"frame {frame['frame_idx']}", FAINT, 11)
            if np.isfinite(point := _position(frame)).all():
                canvas.dot(axes.at(*point), ORANGE, 2 if at else 4)
        length = np.linalg.norm(np.diff(path, axis=0), axis=1).sum()
        rows.append([name, f"{len(frames):,}", figure(length)])
    note = "Dots mark the frames that are shown, and the large one is the first."
    section = Section("trajectories", ["traj_id", "frames read", "path length"], rows, 1, [note])
    ready = "action_stats" in sampler.tables and max(map(len, strips)) > _CONTEXT
    reader = "Trajectories" if ready else "Images"
    return Drawn(canvas.image, section, reader, size_argument(thumbnails))


def _frames(sampler: Sampler, place: SamplePosition) -> list[dict[str, Any]]:
    """The frames of one sample's trajectory that lie near it in its shard."""
    table = sampler.open(place.shard, SAMPLE_TABLE)
    start = max(0, place.row - _NEIGHBOURS)
    columns = [table.column(name, start, place.row + _NEIGHBOURS) for name in COLUMNS]
    frames = [
        dict(zip(COLUMNS, values, strict=True), place=SamplePosition(place.shard, row))
        for row, values in enumerate(zip(*columns, strict=True), start)
    ]
    own = (frame for frame in frames if frame["traj_id"] == frames[place.row - start]["traj_id"])
    return sorted(own, key=lambda frame: frame["frame_idx"])


def _position(frame: dict[str, Any]) -> Any:
    return np.array([frame["position_x"], frame["position_y"]], np.float64)
