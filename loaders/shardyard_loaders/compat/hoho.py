"""The parts of the HoHo loader that need no featuriser. `shardyard.hoho` adds the other two."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, SupportsIndex

import torch

from shardyard_loaders.datasets.scenes import Scenes
from shardyard_store.errors import StoreError, UsageError
from shardyard_store.formats.hoho.discovery import discover_tars
from shardyard_store.formats.hoho.legacy import NothingFoundError, discover_shards
from shardyard_store.formats.hoho.names import CACHE_VERSION, DATASET_ID, shard_filename
from shardyard_store.formats.hoho.samples import decode_wds_sample
from shardyard_store.formats.hoho.scenes import TENSOR_FIELDS, WIREFRAME_FIELDS
from shardyard_store.releases.release import open_release

__all__ = [
    "CACHE_VERSION",
    "DATASET_ID",
    "HoHoCachedDataset",
    "collate_fn",
    "decode_wds_sample",
    "discover_shards",
    "discover_tars",
    "shard_filename",
]


class HoHoCachedDataset(Scenes):
    """`Scenes` with the original's signature. An item leaves out the fields that it lacks.

    `cache_dir` is a folder of legacy shards or, if there is no such folder, a REF.
    """

    def __init__(
        self,
        cache_dir: str | os.PathLike[str],
        split: str = "train",
        n_pts: int = 8192,
        augment: bool = False,
        flip: bool = True,
        yaw: bool = True,
        jitter_sigma: float = 0.01,
        n_samples: int | None = None,
        cache_version: str | int = CACHE_VERSION,
    ) -> None:
        super().__init__(
            _folder_or_ref(cache_dir),
            split,
            limit=n_samples,
            n_pts=n_pts,
            augment=augment,
            flip=flip,
            yaw=yaw,
            jitter_sigma=jitter_sigma,
            cache_version=cache_version,
        )

    def __getitem__(self, index: SupportsIndex) -> dict[str, Any]:
        item = super().__getitem__(index)
        return {name: value for name, value in item.items() if value is not None}


def collate_fn(batch: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Stack `verts_gt` and the `scene_*` and `bbox_*` tensors. Other fields become lists."""
    items = [_with_colours(item) for item in batch]
    names = dict.fromkeys([*(name for item in items for name in item), *WIREFRAME_FIELDS])
    return {
        name: torch.stack([torch.as_tensor(item[name]) for item in items])
        if name in TENSOR_FIELDS
        else [item.get(name) for item in items]
        for name in names
    }


def _with_colours(item: Mapping[str, Any]) -> Mapping[str, Any]:
    """Give black points to an item that has no `scene_rgb`."""
    if item.get("scene_rgb") is not None:
        return item
    return {**item, "scene_rgb": torch.zeros(item["scene_xyz"].shape, dtype=torch.uint8)}


def _folder_or_ref(cache_dir: str | os.PathLike[str]) -> str | Path:
    if not isinstance(cache_dir, str) or "/" in cache_dir or os.path.isdir(cache_dir):
        return Path(cache_dir)
    try:
        return open_release(cache_dir).ref
    except (UsageError, StoreError) as error:
        raise NothingFoundError(f"'{cache_dir}' is no folder, and no release. {error}") from error
