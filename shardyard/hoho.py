"""A drop-in replacement for the original HoHo loader's module.

The featuriser is Shardyard's own. Its records have the original's fields, but not its values.
"""

import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.utils.data
from pydantic import ValidationError

from shardyard_assets.recipes.scenes.featuriser import featurise
from shardyard_assets.recipes.scenes.params import ScenesParams
from shardyard_loaders.arguments import whole_number
from shardyard_loaders.compat.hoho import (
    CACHE_VERSION,
    DATASET_ID,
    HoHoCachedDataset,
    collate_fn,
    decode_wds_sample,
    discover_shards,
    discover_tars,
    shard_filename,
)
from shardyard_store.errors import SampleError, SourceError, UsageError
from shardyard_store.formats.hoho.legacy import NothingFoundError
from shardyard_store.formats.hoho.scenes import ABSENT, TENSOR_FIELDS, scene_key
from shardyard_store.formats.tar.stream import open_tar

__all__ = [
    "CACHE_VERSION",
    "DATASET_ID",
    "HoHoCachedDataset",
    "HoHoStreamingDataset",
    "collate_fn",
    "decode_wds_sample",
    "discover_shards",
    "discover_tars",
    "process_sample",
    "shard_filename",
]

_Location = str | os.PathLike[str]


def process_sample(
    sample: Mapping[str, Any],
    n_pts: int = 8192,
    k_verts: int = 64,
    use_depth: bool = True,
    voxel_size_m: float = 0.0,
    cache_version: str | int = CACHE_VERSION,
) -> dict[str, Any]:
    """Featurise a sample as a build would. It may be raw, or come from `decode_wds_sample`.

    A scene that a build would reject raises a ShardyardError with the reason.
    """
    return _process(sample, _params(n_pts, k_verts, use_depth, voxel_size_m, cache_version))


class HoHoStreamingDataset(torch.utils.data.IterableDataset[dict[str, Any]]):
    """Featurises raw tars as it is iterated, for evaluation with no cache. It downloads nothing.

    The tars are `tar_paths`, or those that `discover_tars` finds in `cache_dir`, which defaults to
    the cache of the `datasets` library. A DataLoader's workers share the scenes among them. Of the
    first `n_samples` scenes, one that a build would reject is left out with a warning.
    """

    def __init__(
        self,
        dataset_id: str = DATASET_ID,
        split: str = "train",
        cache_dir: _Location | None = None,
        n_pts: int = 8192,
        k_verts: int = 64,
        use_depth: bool = True,
        voxel_size_m: float = 0.0,
        tar_paths: _Location | Sequence[_Location] | None = None,
        n_samples: int | None = None,
        cache_version: str | int = CACHE_VERSION,
    ) -> None:
        self._params = _params(n_pts, k_verts, use_depth, voxel_size_m, cache_version)
        self.n_samples = (
            None if n_samples is None else whole_number("n_samples", n_samples, minimum=1)
        )
        where = "tar_paths"
        if tar_paths is None:
            where = os.fspath(cache_dir or _datasets_cache())
            tar_paths = discover_tars(where, dataset_id, split)
        paths = [tar_paths] if isinstance(tar_paths, str | os.PathLike) else tar_paths
        self.tar_paths = [Path(path) for path in paths]
        if not self.tar_paths:
            raise NothingFoundError(
                f"{where} holds no tars of the split '{split}' of {dataset_id}. "
                "Download them, then name them with cache_dir or tar_paths."
            )

    def __iter__(self) -> Iterator[dict[str, Any]]:
        worker = torch.utils.data.get_worker_info()
        worker_id, workers = (worker.id, worker.num_workers) if worker else (0, 1)
        yielded = False
        for record in self._records(worker_id, workers, warn=True):
            yielded = True
            yield record
        # One worker's share may be empty or all rejected, so worker 0 checks all scenes before it
        # raises.
        if not yielded and worker_id == 0 and not any(self._records(0, 1, warn=False)):
            raise SourceError(
                f"No scene in {self.tar_paths[0]} or the other tars can be used. "
                "The warnings give the reasons."
            )

    def _records(self, worker_id: int, workers: int, *, warn: bool) -> Iterator[dict[str, Any]]:
        position = 0
        for path in self.tar_paths:
            with open_tar(path) as samples:
                for row in range(len(samples)):
                    if position % workers == worker_id:
                        key, members = samples.read(row)
                        try:
                            yield _process({**members, "__key__": key}, self._params)
                        except SampleError as error:
                            if warn:
                                warnings.warn(f"{path}: {error} It is left out.", stacklevel=1)
                    position += 1
                    if position == self.n_samples:
                        return


def _params(*values: object) -> ScenesParams:
    names = ("n_pts", "k_verts", "use_depth", "voxel_size_m", "cache_version")
    try:
        return ScenesParams.model_validate(dict(zip(names, values, strict=True)))
    except ValidationError as error:
        first = error.errors()[0]
        raise UsageError(
            f"{first['loc'][0]} cannot be {first['input']!r}: {first['msg']}."
        ) from None


def _process(sample: Mapping[str, Any], params: ScenesParams) -> dict[str, Any]:
    try:
        scene = sample if "image_ids" in sample else decode_wds_sample(sample)
        record = featurise(scene, params).record
    except SampleError as error:
        name = sample.get("order_id") or sample.get("__key__") or sample.get("key")
        raise SampleError(f"The scene '{name}' cannot be used: {error}.") from error
    for name in record.pop(ABSENT):
        del record[name]
    for name, field in TENSOR_FIELDS.items():
        record[name] = torch.from_numpy(record[name].astype(field.loaded_dtype, copy=False))
    return {"key": scene_key(record["order_id"]), **record, "n_gt_verts": int(record["n_gt_verts"])}


def _datasets_cache() -> Path:
    """Return the cache folder of the `datasets` library, without its slow import."""
    home = os.environ.get("HF_HOME") or Path(
        os.environ.get("XDG_CACHE_HOME", "~/.cache"), "huggingface"
    )
    return Path(os.environ.get("HF_DATASETS_CACHE") or Path(home, "datasets")).expanduser()
