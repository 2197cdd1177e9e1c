"""Frames of navigation trajectories: a context, a later frame, and the move between them."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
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
from shardyard_loaders.datasets.base import Dataset
from shardyard_loaders.datasets.images.preprocessing import ImageBatch, Preprocessing, Size
from shardyard_loaders.datasets.reader import (
    Batch,
    BatchReader,
    DatasetInfo,
    Identity,
    Request,
    with_sample_location,
)
from shardyard_loaders.datasets.transforms import isolated_generators
from shardyard_loaders.sampling.order import Indices, draw
from shardyard_loaders.storage.base import SampleOrigin, Storage, StorageInfo
from shardyard_loaders.storage.opening import Data, Location, open_storage
from shardyard_loaders.storage.view_rows import ViewRows
from shardyard_loaders.workers.buffers import Buffers
from shardyard_store.errors import SampleError, SourceError, UsageError
from shardyard_store.io.nesting import parse_json
from shardyard_store.releases.views import with_view_columns

_STATS_FILE = "recon_action_stats.json"
_POSE = ("position_x", "position_y", "yaw")
_TIME_SCALE = 128
_OFFSET = 1 << 32  # a counter in the sample's random sequence, above those of preprocessing


class Trajectories(Dataset):
    """One sample for each frame that has `context_size - 1` frames before it, and one after.

    The data has a row for each frame, in any order: `image`, `traj_id`, `frame_idx`, `position_x`,
    `position_y` and `yaw`. A batch has `key`, `context_frames` (B,K,3,H,W), the target `image`
    (B,3,H,W), `action` (B,3) and `rel_time` (B,1).

    `action` is the move as seen from the last context frame, divided by the waypoint spacing and
    scaled from `min`..`max` to -1..1, and then the turn, in [-pi, pi). `rel_time` is the number of
    frames to the target, divided by 128.

    Args:
        size, dtype, transform: As for `Images`. All frames of a sample get the same randomness.
        len_traj_pred: The target is 1 to `len_traj_pred` frames ahead, drawn at random.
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
        context_size = whole_number("context_size", context_size, minimum=1)
        len_traj_pred = whole_number("len_traj_pred", len_traj_pred, minimum=1)
        preprocessing = Preprocessing.of(size, dtype, transform)
        storage = open_storage(data, split, store)
        image_name = storage.image_name()
        frames = _Frames.of(storage, context_size)
        scale = _ActionScale.of(storage.description, action_stats, metric_waypoint_spacing)
        if not frames.samples:
            raise UsageError(
                f"No trajectory in {storage.description.title} has more than "
                f"context_size={context_size} frames, so there are no samples. Lower context_size."
            )
        reader = _TrajectoriesReader(
            storage, preprocessing, image_name, frames, scale, len_traj_pred
        )
        super().__init__(reader, limit)


class _TrajectoriesReader(BatchReader):
    def __init__(
        self,
        storage: Storage[Any],
        preprocessing: Preprocessing,
        image_name: str | None,
        frames: "_Frames",
        scale: "_ActionScale",
        len_traj_pred: int,
    ) -> None:
        self._storage = storage
        self._preprocessing = preprocessing
        self._image_name = image_name
        self._cached_frames = frames
        self._context_size = frames.context_size
        self._scale = scale
        self._len_traj_pred = len_traj_pred
        arguments = {"context_size": frames.context_size, "action_stats": scale.as_json()}
        self.info = DatasetInfo(
            Identity("Trajectories", storage.description.arguments | arguments),
            storage.description.version,
            frames.samples,
            storage.remote,
            functions=int(preprocessing.transform is not None),
        )

    def read(self, request: Request, buffers: Buffers) -> Batch:
        frames, context = self._frames, self._context_size
        # One tensor holds all frames, so they are all checked to have the same size.
        output = ImageBatch(self._preprocessing, len(request) * (context + 1), buffers)

        def build(
            row: int, found: tuple[str, int, int], seed: int
        ) -> tuple[str, list[float], list[float]]:
            key, now, ahead = found
            chosen = self._choose_frames(now, ahead, seed)
            offset = chosen[-1] - now
            action = self._scale.action(frames.poses[now], frames.poses[now + offset])
            for slot, frame in enumerate(chosen):
                sample = self._storage.sample(int(frames.rows[frame]))
                try:
                    if not all(map(math.isfinite, action)):
                        raise SampleError(f"a pose of the sample '{key}' is missing or not finite")
                    picture = sample.image(self._image_name, self._preprocessing.exif)
                    output.fill_row(row * (context + 1) + slot, sample, picture, seed)
                except SampleError as error:
                    raise with_sample_location(error, sample) from error
            return key, action, [offset / _TIME_SCALE]

        with isolated_generators(self._preprocessing.transform):
            keys, actions, times = zip(*request.map_rows(frames.find, build), strict=True)
        images = torch.unflatten(output.images, 0, (len(request), context + 1))
        return {
            "key": list(keys),
            "image": images[:, context],
            "context_frames": images[:, :context],
            "action": torch.tensor(actions, dtype=torch.float32, device="cpu"),
            "rel_time": torch.tensor(times, dtype=torch.float32, device="cpu"),
        }

    def ranges(self, request: Request) -> Iterable[Range]:
        frames, rows = self._frames, []
        for index, seed in zip(request.indices.tolist(), request.seeds.tolist(), strict=True):
            _, now, ahead = frames.find(index)
            rows += frames.rows[self._choose_frames(now, ahead, seed)].tolist()
        return self._storage.ranges(rows, {self._image_name})

    def origin(self, index: int) -> SampleOrigin:
        key, now, _ = self._frames.find(index)
        row = int(self._frames.rows[now])
        return SampleOrigin(key, self._storage.sample(row).shard, self._storage.source(row))

    def table(self, columns: Sequence[str] | None) -> pa.Table:
        """Describe each sample by the row of its current frame."""
        frames = self._frames
        keys, current, _ = zip(*map(frames.find, range(frames.samples)), strict=True)
        table, _ = _frame_table(self._storage, columns)
        table = table.take(frames.table_rows[list(current)]).drop_columns("key")
        return table.add_column(0, "key", pa.array(keys, pa.string()))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_cached_frames": None}

    def _choose_frames(self, now: int, ahead: int, seed: int) -> list[int]:
        """Return the indices of the context frames, followed by that of the target."""
        offset = 1 + draw(seed, _OFFSET) % min(self._len_traj_pred, ahead)
        return [*range(now - self._context_size + 1, now + 1), now + offset]

    @property
    def _frames(self) -> "_Frames":
        self._cached_frames = self._cached_frames or _Frames.of(self._storage, self._context_size)
        return self._cached_frames


def _frame_table(storage: Storage[Any], columns: Sequence[str] | None) -> tuple[pa.Table, Indices]:
    """Return the frames' table, with a view applied, and each of its rows' row in the storage."""
    if not (storage.split and storage.split.is_view):
        return storage.table(columns), np.arange(len(storage))
    rows = ViewRows(storage.split).all_base_indices().astype(np.int64)
    return with_view_columns(storage.table(columns).take(rows), storage.split.view_columns()), rows


@dataclass(frozen=True)
class _Frames:
    """All frames, sorted by trajectory and then by time."""

    rows: Indices
    """Each frame's row in the storage."""
    table_rows: Indices
    """Each frame's row in the table, which for a view has only some rows of the storage."""
    numbers: Indices
    """Each frame's `frame_idx`."""
    poses: npt.NDArray[np.float64]
    names: list[Any]
    starts: Indices
    """Each trajectory's first frame, and at the end the number of frames."""
    first_samples: Indices
    """Each trajectory's first sample index, and at the end the number of samples."""
    context_size: int

    @classmethod
    def of(cls, storage: Storage[Any], context_size: int) -> Self:
        title = storage.description.title
        table, stored_rows = _frame_table(storage, ["traj_id", "frame_idx", *_POSE])
        for name in ("traj_id", "frame_idx", *_POSE):
            if name not in table.column_names:
                raise UsageError(
                    f"{title} has no column '{name}'. Trajectories needs a row for each frame, "
                    f"with image, traj_id, frame_idx, {', '.join(_POSE)}."
                )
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
        if len(repeated := np.setdiff1d(np.flatnonzero(numbers[1:] == numbers[:-1]) + 1, starts)):
            name = names[np.searchsorted(starts, repeated[0]) - 1]
            raise SourceError(
                f"{title} has frame {numbers[repeated[0]]} of the trajectory '{name}' twice. "
                "Give each trajectory a traj_id of its own."
            )
        poses = np.stack([table[name].to_numpy() for name in _POSE], 1).astype(np.float64)
        counts = np.maximum(0, np.diff(starts) - context_size)
        first_samples = np.concatenate([[0], np.cumsum(counts)])
        order = np.asarray(rows, np.int64)
        return cls(
            stored_rows[order], order, numbers, poses, names, starts, first_samples, context_size
        )

    @property
    def samples(self) -> int:
        return int(self.first_samples[-1])

    def find(self, index: int) -> tuple[str, int, int]:
        """Return a sample's key, its current frame, and the number of frames after that one."""
        run = int(np.searchsorted(self.first_samples, index, side="right")) - 1
        now = int(self.starts[run] + self.context_size - 1 + index - self.first_samples[run])
        return f"{self.names[run]}/{self.numbers[now]}", now, int(self.starts[run + 1]) - 1 - now


@dataclass(frozen=True)
class _ActionScale:
    """The statistics that scale a move to -1..1."""

    low: tuple[float, float]
    high: tuple[float, float]
    spacing: float

    @classmethod
    def of(
        cls,
        description: StorageInfo,
        given: Location | Mapping[str, Any] | None,
        spacing: float | None,
    ) -> Self:
        stats = given or description.tables.get("action_stats")
        if not stats and description.folder:
            paths = (description.folder / _STATS_FILE, description.folder.parent / _STATS_FILE)
            stats = next((path for path in paths if path.exists()), None)
        if not stats:
            raise SourceError(
                f"There is no {_STATS_FILE} in or above {description.title}. Pass action_stats=."
            )
        where = "action_stats" if isinstance(stats, Mapping) else stats
        try:
            values = stats if isinstance(stats, Mapping) else parse_json(Path(stats).read_bytes())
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
        """Return the scaled move to `target`, as seen from `pose`, and the change of yaw."""
        dx, dy, turn = (target - pose).tolist()
        cos, sin = float(np.cos(pose[2])), float(np.sin(pose[2]))
        moves = ((dx * cos + dy * sin) / self.spacing, (dy * cos - dx * sin) / self.spacing)
        scaled = [
            2 * (move - low) / (high - low) - 1
            for move, low, high in zip(moves, self.low, self.high, strict=True)
        ]
        return [*scaled, (turn + math.pi) % math.tau - math.pi]
