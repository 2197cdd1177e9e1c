"""Roof scenes: labelled point clouds with their wireframes, and their augmentations."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from shardyard_loaders.arguments import check_choice, whole_number
from shardyard_loaders.cache import Range
from shardyard_loaders.datasets.base import Dataset
from shardyard_loaders.datasets.reader import Batch, DatasetInfo, Identity, Request
from shardyard_loaders.datasets.stored import StoredReader
from shardyard_loaders.datasets.wrappers.view import (
    view_fields,
    viewed,
)
from shardyard_loaders.storage.opening import Location
from shardyard_loaders.storage.records.scenes import open_scenes
from shardyard_loaders.storage.records.storage import RecordStorage, Row
from shardyard_loaders.workers.buffers import Buffers
from shardyard_store.errors import UsageError
from shardyard_store.formats.hoho.scenes import (
    ABSENT,
    CAMERA_POINT,
    POINT_FIELDS,
    STORED_FIELDS,
    TENSOR_FIELDS,
    WIREFRAME_FIELDS,
)

Scene = dict[str, npt.NDArray[Any]]


class Scenes(Dataset):
    """The scenes built by the `scenes` recipe.

    A batch stacks `verts_gt` and the `scene_*` and `bbox_*` fields. `key`, `order_id`,
    `n_gt_verts` and the `wf_*` arrays are lists, with None for what a scene lacks. Augmented or
    not, a point's world position is `bbox_scale * scene_xyz @ bbox_R + bbox_center`, plus jitter.

    Args:
        data: A REF, or a folder of legacy shards, which is packed once into the node's cache.
        limit: Use only the first `limit` scenes.
        n_pts: The number of points for each scene. By default, all that are stored.
        augment: Draw the points at random instead of taking the first, and apply `flip`, `yaw` and
            `jitter_sigma`.
        flip: Negate X, half of the time.
        yaw: Rotate about Y by a random angle.
        jitter_sigma: The standard deviation of the noise on the points, in normalised units.
        cache_version: Which legacy shards to read (`sem_v10`). A release is checked against it.
        columns: Columns of a view to put into the batches, besides its `text` and `label`.
    """

    def __init__(
        self,
        data: Location,
        split: str | None = None,
        *,
        store: Location | None = None,
        limit: int | None = None,
        n_pts: int | None = None,
        augment: bool = False,
        flip: bool = True,
        yaw: bool = True,
        jitter_sigma: float = 0.01,
        cache_version: str | int | None = None,
        columns: Sequence[str] | None = None,
    ) -> None:
        for name, value in (("augment", augment), ("flip", flip), ("yaw", yaw)):
            check_choice(name, value, True, False)
        if not (isinstance(jitter_sigma, int | float | np.number) and 0 <= jitter_sigma < math.inf):
            raise UsageError(f"jitter_sigma must be a number of at least 0, not {jitter_sigma!r}.")
        storage = open_scenes(data, split, store, cache_version)
        stored = storage.fields["scene_xyz"].shape[0] or 0
        n_pts = stored if n_pts is None else whole_number("n_pts", n_pts, minimum=1)
        if n_pts > stored:
            raise UsageError(
                f"n_pts is {n_pts}, but {storage.title} stores {stored} points for each "
                "scene. Ask for fewer, or build it with a larger n_pts."
            )
        augmentation = _Augmentation(flip, yaw, jitter_sigma) if augment else None
        reader = _ScenesReader(storage, n_pts, augmentation)
        super().__init__(viewed(reader, storage.split, view_fields(storage.split, columns)), limit)


@dataclass(frozen=True)
class _Augmentation:
    flip: bool
    yaw: bool
    jitter_sigma: float


class _ScenesReader(StoredReader):
    _storage: RecordStorage

    def __init__(
        self, storage: RecordStorage, n_pts: int, augmentation: _Augmentation | None
    ) -> None:
        self._storage = storage
        self._n_pts = n_pts
        self._augmentation = augmentation
        identity = Identity("Scenes", storage.arguments)
        self.info = DatasetInfo(identity, storage.version, len(storage), storage.remote)

    def read(self, request: Request, buffers: Buffers) -> Batch:
        rows = self._storage.rows(request.indices)
        batch: Batch = {"key": [row.key for row in rows]}
        for name, field in TENSOR_FIELDS.items():
            shape = rows[0].get(name).shape
            shape = (self._n_pts, *shape[1:]) if name in POINT_FIELDS else shape
            batch[name] = buffers.empty((len(rows), *shape), getattr(torch, field.loaded_dtype))
        arrays = {name: batch[name].numpy() for name in TENSOR_FIELDS}
        for number, (row, seed) in enumerate(zip(rows, request.seeds.tolist(), strict=True)):
            self._fill({name: array[number, ...] for name, array in arrays.items()}, row, seed)
        batch["order_id"] = [row.get("order_id") for row in rows]
        batch["n_gt_verts"] = [int(row.get("n_gt_verts")) for row in rows]
        absent = [row.get(ABSENT) for row in rows]
        for name in WIREFRAME_FIELDS:
            batch[name] = [
                None if name in missing else row.get(name).copy()
                for row, missing in zip(rows, absent, strict=True)
            ]
        return batch

    def ranges(self, request: Request) -> list[Range]:
        return self._storage.ranges(request.indices, STORED_FIELDS)

    def _fill(self, scene: Scene, row: Row, seed: int) -> None:
        """Write one stored scene into its row of the batch, and augment it."""
        for name in scene.keys() - POINT_FIELDS:
            scene[name][...] = row.get(name)
        if (augmentation := self._augmentation) is None:
            for name in POINT_FIELDS:
                scene[name][...] = row.get(name)[: self._n_pts]
            return
        rng = np.random.default_rng(seed)
        chosen = _subsample(row.get("scene_type_ids"), self._n_pts, rng)
        for name in POINT_FIELDS:
            scene[name][...] = row.get(name).take(chosen, axis=0)
        # Both are always drawn, so that switching one off leaves the other as it was.
        mirror, angle = rng.random() < 0.5, rng.uniform(0, math.tau)
        for points in (scene["scene_xyz"], scene["verts_gt"], scene["bbox_R"].T):
            _flip_and_rotate(points, augmentation.flip and mirror, angle if augmentation.yaw else 0)
        if augmentation.jitter_sigma:
            noise = rng.standard_normal((self._n_pts, 3), np.float32)
            scene["scene_xyz"] += noise * np.float32(augmentation.jitter_sigma)


def _subsample(kinds: npt.NDArray[Any], count: int, rng: np.random.Generator) -> npt.NDArray[Any]:
    """Choose `count` points: the cameras, and then others drawn without replacement."""
    is_camera = kinds == CAMERA_POINT
    cameras, others = np.flatnonzero(is_camera)[:count], np.flatnonzero(~is_camera)
    return np.concatenate([cameras, rng.choice(others, count - len(cameras), replace=False)])


def _flip_and_rotate(points: npt.NDArray[Any], mirror: bool, angle: float) -> None:
    """Optionally negate X, then rotate about Y, in place.

    This avoids a matrix product, whose rounding depends on the number of threads.
    """
    x, z = points[:, 0] * (-1 if mirror else 1), points[:, 2].copy()
    cos, sin = math.cos(angle), math.sin(angle)
    points[:, 0], points[:, 2] = cos * x + sin * z, cos * z - sin * x
