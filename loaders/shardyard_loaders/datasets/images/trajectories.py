"""Frames of navigation trajectories: a context, a later frame, and the move between them."""

import json
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc
import torch

from shardyard_loaders.arguments import whole_number
from shardyard_loaders.cache import Range
from shardyard_loaders.datasets.base import Batch, Dataset, Identity, Request
from shardyard_loaders.datasets.images.framing import Framing, ImageBatch, Size
from shardyard_loaders.datasets.transforms import borrowed_generators
from shardyard_loaders.sampling.order import Indices, Seeds, draw
from shardyard_loaders.storage.base import Origin, Storage, StorageInfo, located
from shardyard_loaders.storage.opening import Data, Location, open_storage
from shardyard_loaders.workers.buffers import Buffers
from shardyard_store.errors import SampleError, SourceError, UsageError

_STATS_FILE = "recon_action_stats.json"
_POSE = ("position_x", "position_y", "yaw")
_TIME_SCALE = 128
_OFFSET = 1 << 32  # its number in the sample's random sequence, clear of those of `Framing`


class Trajectories(Dataset):
    """One sample for each frame that has `context_size - 1` frames before it, and one after.

    The data has a row for each frame, in any order: `image`, `traj_id`, `frame_idx`, `position_x`,
    `position_y` and `yaw`. A batch has `key`, `context_frames` (B,K,3,H,W), the target `image`
    (B,3,H,W), `action` (B,3) and `rel_time` (B,1).

    Args:
        size, dtype, transform: As for `Images`. All frames of a sample get the same randomness.
        len_traj_pred: The target lies 1 to so many frames ahead, at random.
        action_stats: `min`, `max` and `metric_waypoint_spacing`, or a JSON file of them.
            It defaults to `recon_action_stats.json`, in the data's folder or the one above.
        metric_waypoint_spacing: Overrides the one in `action_stats`.
    """

    def __init__(
        self,
        data: Data,
        split: str | None = None,
        *,
        store: Location | None = None,
        limit: int | None = None,
        size: Size = None,
        context_size: int = 4,
        len_traj_pred: int = 8,
        dtype: torch.dtype | str = torch.uint8,
        transform: Callable[[Any], Any] | None = None,
        action_stats: Location | Mapping[str, Any] | None = None,
        metric_waypoint_spacing: float | None = None,
    ) -> None:
        self._context_size = whole_number("context_size", context_size, least=1)
        self._len_traj_pred = whole_number("len_traj_pred", len_traj_pred, least=1)
        self._framing = Framing.of(size, dtype, transform)
        self._storage = open_storage(data, split, store)
        self._image = self._storage.image_name()
        about = self._storage.description
        frames = self._cached_frames = _Frames.of(self._storage, self._context_size)
        self._scale = _Scale.of(about, action_stats, metric_waypoint_spacing)
        if not frames.samples:
            raise UsageError(
                f"No trajectory in {about.title} has more than context_size={context_size} frames, "
                "so there are no samples. Lower context_size."
            )
        arguments = {"context_size": self._context_size, "action_stats": self._scale.as_json()}
        identity = Identity("Trajectories", about.arguments | arguments)
        super().__init__(
            identity,
            about.version,
            frames.samples,
            limit=limit,
            transform=transform,
            remote=self._storage.remote,
        )

    def _ranges(self, indices: Indices, seeds: Seeds) -> Iterable[Range]:
        frames, rows = self._frames, []
        for index, seed in zip(indices.tolist(), seeds.tolist(), strict=True):
            _, now, ahead = frames.find(index)
            rows += frames.rows[self._shown(now, ahead, seed)].tolist()
        return self._storage.ranges(rows, {self._image})

    def _read(self, request: Request, buffers: Buffers) -> Batch:
        frames, context = self._frames, self._context_size
        # One canvas, so that all frames are held to one size.
        canvas = ImageBatch(self._framing, len(request) * (context + 1), buffers)

        def build(
            row: int, found: tuple[str, int, int], seed: int
        ) -> tuple[str, list[float], list[float]]:
            key, now, ahead = found
            shown = self._shown(now, ahead, seed)
            offset = shown[-1] - now
            action = self._scale.action(frames.poses[now], frames.poses[now + offset])
            for slot, frame in enumerate(shown):
                sample = self._storage.sample(int(frames.rows[frame]))
                try:
                    if not all(map(math.isfinite, action)):
                        raise SampleError(f"a pose of the sample '{key}' is missing or not finite")
                    picture = sample.image(self._image, self._framing.exif)
                    canvas.paint(row * (context + 1) + slot, sample, picture, seed)
                except SampleError as error:
                    raise located(error, sample) from error
            return key, action, [offset / _TIME_SCALE]

        with borrowed_generators(self._transform):
            keys, actions, times = zip(*request.each(frames.find, build), strict=True)
        images = torch.unflatten(canvas.images, 0, (len(request), context + 1))
        return {
            "key": list(keys),
            "image": images[:, context],
            "context_frames": images[:, :context],
            "action": torch.tensor(actions, dtype=torch.float32, device="cpu"),
            "rel_time": torch.tensor(times, dtype=torch.float32, device="cpu"),
        }

    def _origin(self, index: int) -> Origin:
        key, now, _ = self._frames.find(index)
        row = int(self._frames.rows[now])
        return Origin(key, self._storage.sample(row).shard, self._storage.source(row))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_cached_frames": None}

    def _shown(self, now: int, ahead: int, seed: int) -> list[int]:
        """The context's frames, and then the target."""
        offset = 1 + draw(seed, _OFFSET) % min(self._len_traj_pred, ahead)
        return [*range(now - self._context_size + 1, now + 1), now + offset]

    @property
    def _frames(self) -> "_Frames":
        self._cached_frames = self._cached_frames or _Frames.of(self._storage, self._context_size)
        return self._cached_frames


@dataclass(frozen=True)
class _Frames:
    """All frames, sorted by trajectory and then by time."""

    rows: Indices
    numbers: Indices
    poses: npt.NDArray[np.float64]
    names: list[Any]
    starts: Indices
    """Each trajectory's first frame, and at the end the number of frames."""
    first_samples: Indices
    context_size: int

    @classmethod
    def of(cls, storage: Storage[Any], context_size: int) -> Self:
        title = storage.description.title
        table = storage.table(["traj_id", "frame_idx", *_POSE])
        if table["traj_id"].null_count or table["frame_idx"].null_count:
            raise SourceError(f"{title} has a row with no traj_id or frame_idx. Remove that row.")
        for name in ("frame_idx", *_POSE):  # as text, frame 10 would come before frame 2
            if not (pa.types.is_integer(kind := table[name].type) or pa.types.is_floating(kind)):
                raise SourceError(
                    f"The column '{name}' of {title} holds {kind}, not numbers. Cast it to numbers."
                )
        rows = pc.sort_indices(table, [("traj_id", "ascending"), ("frame_idx", "ascending")])
        table = table.take(rows)
        runs = pc.run_end_encode(table["traj_id"].combine_chunks())
        names = runs.values.to_pylist()
        starts = np.concatenate([[0], runs.run_ends.to_numpy()])
        numbers = table["frame_idx"].to_numpy()
        if len(twice := np.setdiff1d(np.flatnonzero(numbers[1:] == numbers[:-1]) + 1, starts)):
            name = names[np.searchsorted(starts, twice[0]) - 1]
            raise SourceError(
                f"{title} has frame {numbers[twice[0]]} of the trajectory '{name}' twice. "
                "Give each trajectory a traj_id of its own."
            )
        poses = np.stack([table[name].to_numpy() for name in _POSE], 1).astype(np.float64)
        counts = np.maximum(0, np.diff(starts) - context_size)
        first_samples = np.concatenate([[0], np.cumsum(counts)])
        return cls(rows.to_numpy(), numbers, poses, names, starts, first_samples, context_size)

    @property
    def samples(self) -> int:
        return int(self.first_samples[-1])

    def find(self, index: int) -> tuple[str, int, int]:
        """A sample's key, its current frame, and how many frames of its trajectory follow that."""
        run = int(np.searchsorted(self.first_samples, index, side="right")) - 1
        now = int(self.starts[run] + self.context_size - 1 + index - self.first_samples[run])
        return f"{self.names[run]}/{self.numbers[now]}", now, int(self.starts[run + 1]) - 1 - now


@dataclass(frozen=True)
class _Scale:
    low: tuple[float, float]
    high: tuple[float, float]
    spacing: float

    @classmethod
    def of(
        cls, about: StorageInfo, given: Location | Mapping[str, Any] | None, spacing: float | None
    ) -> Self:
        stats = given or about.tables.get("action_stats")
        if not stats and about.folder:
            paths = (about.folder / _STATS_FILE, about.folder.parent / _STATS_FILE)
            stats = next((path for path in paths if path.exists()), None)
        if not stats:
            raise SourceError(
                f"There is no {_STATS_FILE} in or above {about.title}. Pass action_stats=."
            )
        where = "action_stats" if isinstance(stats, Mapping) else stats
        try:
            values = stats if isinstance(stats, Mapping) else json.loads(Path(stats).read_bytes())
            (low_x, low_y), (high_x, high_y) = map(float, values["min"]), map(float, values["max"])
            spacing = float(values["metric_waypoint_spacing"] if spacing is None else spacing)
            if not all(0 < each < math.inf for each in (high_x - low_x, high_y - low_y, spacing)):
                raise ValueError("a range is empty")
        except (OSError, ValueError, TypeError, KeyError) as error:
            raise SourceError(
                f"Cannot use {where} ({type(error).__name__}: {error}). It must hold `min` and a "
                "larger `max`, two numbers each, and a positive `metric_waypoint_spacing`."
            ) from error
        return cls((low_x, low_y), (high_x, high_y), spacing)

    def as_json(self) -> dict[str, Any]:
        return {"min": [*self.low], "max": [*self.high], "metric_waypoint_spacing": self.spacing}

    def action(self, pose: npt.NDArray[np.float64], target: npt.NDArray[np.float64]) -> list[float]:
        """The move as seen from `pose`, scaled to -1..1, and the turn."""
        dx, dy, turn = (target - pose).tolist()
        cos, sin = float(np.cos(pose[2])), float(np.sin(pose[2]))
        moves = ((dx * cos + dy * sin) / self.spacing, (dy * cos - dx * sin) / self.spacing)
        scaled = [
            2 * (move - low) / (high - low) - 1
            for move, low, high in zip(moves, self.low, self.high, strict=True)
        ]
        return [*scaled, (turn + math.pi) % math.tau - math.pi]
