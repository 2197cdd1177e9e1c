"""The parts of the HoHo loader that need no featuriser. `shardyard.hoho` adds the others."""

import os
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, SupportsIndex

import torch

from shardyard_loaders.datasets.scenes import Scenes
from shardyard_store.errors import StoreError, UsageError
from shardyard_store.formats.hoho import legacy
from shardyard_store.formats.hoho.discovery import discover_tars
from shardyard_store.formats.hoho.legacy import NothingFoundError
from shardyard_store.formats.hoho.names import (
    CACHE_VERSION,
    DATASET_ID,
    SUPPORTED_CACHE_VERSIONS,
    cache_dataset,
    cache_store,
    shard_filename,
)
from shardyard_store.formats.hoho.samples import decode_wds_sample
from shardyard_store.formats.hoho.scenes import TENSOR_FIELDS, WIREFRAME_FIELDS
from shardyard_store.formats.records.arrow_file import RECORDS_FILE
from shardyard_store.releases.release import Release, open_release
from shardyard_store.releases.store import Store

__all__ = [
    "CACHE_VERSION",
    "DATASET_ID",
    "SUPPORTED_CACHE_VERSIONS",
    "HoHoCachedDataset",
    "collate_fn",
    "decode_wds_sample",
    "discover_shards",
    "discover_tars",
    "shard_filename",
]

_OPTIONS = ("n_pts", "augment", "flip", "yaw", "jitter_sigma")


class HoHoCachedDataset(Scenes):
    """`Scenes` with the original's signature. An item leaves out the fields that it lacks.

    `cache_dir` is a folder that has legacy shards or was given to `build_shards`. If there is no
    such folder, it is a REF. Setting `n_pts`, `augment`, `flip`, `yaw` or `jitter_sigma` changes
    the items from then on.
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
        self.split = split
        self.n_pts, self.augment = n_pts, augment
        self.flip, self.yaw, self.jitter_sigma = flip, yaw, jitter_sigma
        data, store = _locate(cache_dir, split, cache_version)
        self._arguments: dict[str, Any] = {"data": data, "split": split, "store": store}
        self._arguments |= {"limit": n_samples, "cache_version": cache_version}
        super().__init__(**self._arguments, **self._options())

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "samples":
            raise UsageError("`samples` cannot be replaced. Pass n_samples, or use `select`.")
        if name in _OPTIONS and "_arguments" in vars(self):
            super().__init__(**self._arguments, **self._options() | {name: value})
        super().__setattr__(name, value)

    def __getitem__(self, index: SupportsIndex) -> dict[str, Any]:
        return _without_nones(super().__getitem__(index))

    @cached_property
    def samples(self) -> Sequence[dict[str, Any]]:
        """The stored records, with all their points and no augmentation. Each is read on access."""
        return _StoredRecords(Scenes(**self._arguments))

    def _options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _OPTIONS}


class _StoredRecords(Sequence[dict[str, Any]]):
    def __init__(self, scenes: Scenes) -> None:
        self._scenes = scenes

    def __len__(self) -> int:
        return len(self._scenes)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[number] for number in range(len(self))[index]]
        return _without_nones(self._scenes[index])


def discover_shards(
    cache_dir: str | os.PathLike[str],
    split: str = "train",
    cache_version: str | int = CACHE_VERSION,
) -> list[Path]:
    """A folder's legacy shards in order, or else the Arrow files that `build_shards` published."""
    if shards := legacy.discover_shards(cache_dir, split, cache_version):
        return shards
    if (release := _built_release(Path(cache_dir).expanduser(), split, cache_version)) is None:
        return []
    [built] = release.manifest.splits.values()
    return [release.dataset.shard_path(shard, RECORDS_FILE) for shard in built.shards]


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


def _without_nones(item: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in item.items() if value is not None}


def _locate(
    cache_dir: str | os.PathLike[str], split: str, cache_version: str | int
) -> tuple[str | Path, str | None]:
    """Return the `data` and `store` of `Scenes`, pinned so that they always open the same."""
    if not isinstance(cache_dir, str) or "/" in cache_dir or os.path.isdir(cache_dir):
        folder = Path(cache_dir).expanduser().absolute()
        if not cache_store(folder).is_dir() or legacy.discover_shards(folder, split, cache_version):
            return folder, None
        if (release := _built_release(folder, split, cache_version)) is None:
            raise NothingFoundError(
                f"{folder} has no complete build of {cache_dataset(split, cache_version)}. "
                "Run build_shards with this split and cache_version, for every shard_index."
            )
    else:
        try:
            release = open_release(cache_dir)
        except (UsageError, StoreError) as error:
            message = f"'{cache_dir}' is no folder, and no release. {error}"
            raise NothingFoundError(message) from error
    return release.ref, release.dataset.folder.address


def _built_release(folder: Path, split: str, cache_version: str | int) -> Release | None:
    """The release that `build_shards` published in `folder`, if there is one."""
    store, name = cache_store(folder), cache_dataset(split, cache_version)
    if not store.is_dir() or Store(str(store)).dataset(name).pointers.read().latest is None:
        return None
    return open_release(name, store)
