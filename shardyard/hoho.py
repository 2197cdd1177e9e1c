"""A drop-in replacement for the original HoHo loader's module.

The featuriser is Shardyard's own. Its records have the original's fields, but not its values.
`python -m shardyard.hoho` is the command line of `build_shards`.
"""

import argparse
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import torch
import torch.utils.data
import yaml
from pydantic import ValidationError

from shardyard_assets.building.build import Build, BuildReport, build_dataset
from shardyard_assets.catalog import DatasetEntry, load_catalog
from shardyard_assets.progress import Progress
from shardyard_assets.recipes.scenes.featuriser import featurise
from shardyard_assets.recipes.scenes.params import ScenesParams
from shardyard_loaders.arguments import check_choice, whole_number
from shardyard_loaders.compat.hoho import (
    CACHE_VERSION,
    DATASET_ID,
    SUPPORTED_CACHE_VERSIONS,
    HoHoCachedDataset,
    collate_fn,
    decode_wds_sample,
    discover_shards,
    discover_tars,
    shard_filename,
)
from shardyard_store.errors import SampleError, ShardyardError, SourceError, UsageError
from shardyard_store.errors.messages import as_lines, displayed
from shardyard_store.formats.hoho import legacy
from shardyard_store.formats.hoho.discovery import downloaded_tars
from shardyard_store.formats.hoho.legacy import NothingFoundError
from shardyard_store.formats.hoho.names import cache_dataset, cache_store, split_spellings
from shardyard_store.formats.hoho.samples import wireframe_arrays
from shardyard_store.formats.hoho.scenes import ABSENT, TENSOR_FIELDS, scene_key
from shardyard_store.formats.tar.stream import open_tar
from shardyard_store.io.local import LocalFolder

__all__ = [
    "CACHE_VERSION",
    "DATASET_ID",
    "SUPPORTED_CACHE_VERSIONS",
    "HoHoCachedDataset",
    "HoHoStreamingDataset",
    "build_shards",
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
    *,
    on_error: Literal["raise", "skip"] = "raise",
) -> dict[str, Any] | None:
    """Featurise a sample as a build would. It may be raw, or come from `decode_wds_sample`.

    A scene that a build would reject raises a ShardyardError with the reason. With
    `on_error="skip"` it gives None, as in the original, and the reason is a warning.
    """
    check_choice("on_error", on_error, "raise", "skip")
    params = _params(n_pts, k_verts, use_depth, voxel_size_m, cache_version)
    try:
        return _process(sample, params)
    except SampleError as error:
        if on_error == "raise":
            raise
        _warn(str(error))
        return None


def build_shards(
    cache_dir: _Location,
    split: str = "train",
    shard_index: int = 0,
    total_shards: int = 1,
    *,
    n_pts: int = 8192,
    k_verts: int = 64,
    use_depth: bool = True,
    voxel_size_m: float = 0.0,
    cache_version: str | int = CACHE_VERSION,
    dataset_id: str = DATASET_ID,
) -> None:
    """Featurise every `total_shards`-th tar in `cache_dir`, starting at `shard_index`.

    This is a build of the `scenes` recipe, into a store inside `cache_dir`. The task that finishes
    last publishes the release that `HoHoCachedDataset(cache_dir)` reads. Bad scenes are left out
    with a warning.
    """
    total_shards = whole_number("total_shards", total_shards, minimum=1)
    if whole_number("shard_index", shard_index, minimum=0) >= total_shards:
        raise UsageError(f"shard_index must be from 0 to {total_shards - 1}, not {shard_index}.")
    params = _params(n_pts, k_verts, use_depth, voxel_size_m, cache_version)
    folder = Path(cache_dir).expanduser().absolute()
    dataset = _cache_entry(folder, split_spellings(split)[0], dataset_id, params)
    _report(build_dataset(dataset, Progress(), lambda n, _: n % total_shards == shard_index))
    with Build(dataset, Progress()) as build:
        if not build.plan.stale:
            _report(report := build.release(build.check()))
            if report.rejected:
                catalog = cache_store(folder).with_name(f"{dataset.name}.yaml")
                _warn(
                    f"{report.rejected:,} of {report.rejected + report.samples:,} scenes are left "
                    f"out. `shardyard status {dataset.name} --catalog {catalog}` says why."
                )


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
            raise _no_tars_error(where, split, dataset_id, "cache_dir or tar_paths")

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
                                _warn(f"{path}: {error} It is left out.")
                    position += 1
                    if position == self.n_samples:
                        return


def _no_tars_error(where: object, split: str, dataset_id: str, arguments: str) -> NothingFoundError:
    return NothingFoundError(
        f"{where} holds no tars of the split '{split}' of {dataset_id}. "
        f"Download them, then name them with {arguments}."
    )


def _cache_entry(folder: Path, split: str, dataset_id: str, params: ScenesParams) -> DatasetEntry:
    """Write the catalog that builds one split of a cache, and return its entry."""
    if old := legacy.discover_shards(folder, split, params.cache_version):
        raise UsageError(
            f"{folder} holds shards of the original loader, such as {old[0].name}, and "
            "HoHoCachedDataset reads those first. To build from the tars, move them away."
        )
    if not (tars := discover_tars(folder, dataset_id, split)):
        raise _no_tars_error(folder, split, dataset_id, "cache_dir")
    if list(downloaded_tars(folder, split).values()) not in ([], tars):
        raise UsageError(
            f"{folder} also holds tars of {DATASET_ID}. Give {dataset_id} a cache of its own."
        )
    name, store = cache_dataset(split, params.cache_version), cache_store(folder)
    entry = {
        "recipe": "scenes",
        "source": "..",
        "splits": [split],
        "params": params.for_version(),
        "checks": {"max_rejected": 1, "max_shrink": 1},  # a cache follows its tars
        "engine": {"kind": "inline"},
    }
    catalog = {"store": store.name, "datasets": {name: entry}}
    LocalFolder(store.parent).write(f"{name}.yaml", yaml.safe_dump(catalog).encode())
    return load_catalog(store.parent / f"{name}.yaml").select([name])[0]


def _report(report: BuildReport) -> None:
    if report.errors:
        raise SourceError(f"{report.dataset} was not built. " + as_lines(*report.errors))
    for warning in report.warnings:
        _warn(f"{report.dataset}: " + warning)


def _warn(message: str) -> None:
    warnings.warn(displayed(message), stacklevel=2)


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
        featurised = featurise({**scene, **wireframe_arrays(scene)}, params)
    except SampleError as error:
        name = sample.get("order_id") or sample.get("__key__") or sample.get("key")
        raise SampleError(f"The scene '{name}' cannot be used: {error}.") from error
    record = featurised.record
    if featurised.unmatched:
        _warn(
            f"No view of the scene '{record['order_id']}' matches an image of COLMAP's, so "
            f"COLMAP's points have no labels. It has {featurised.unmatched}."
        )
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


def _main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        "python -m shardyard.hoho",
        description="Featurise one task's share of the tars in a cache. The last task publishes.",
        argument_default=argparse.SUPPRESS,
    )

    def add(name: str, text: str, **options: Any) -> None:
        flags = dict.fromkeys([f"--{name.replace('_', '-')}", f"--{name}"])
        parser.add_argument(*flags, help=text, **options)

    add("cache_dir", "the cache of the `datasets` library, or a copy of the dataset", required=True)
    add("split", "train (the default) or validation")
    add("shard_index", "this task's number, from 0", type=int)
    add("total_shards", "the number of tasks (1)", type=int)
    add("n_pts", "points in a scene (8192)", type=int)
    add("k_verts", "rows of verts_gt (64)", type=int)
    add("no_depth", "take no points from depth images", dest="use_depth", action="store_false")
    add("voxel_size_m", "keep one point in each cell of this size (0, which is off)", type=float)
    add("cache_version", f"{', '.join(SUPPORTED_CACHE_VERSIONS)} ({CACHE_VERSION})")
    add("dataset_id", f"the dataset's name on the Hub ({DATASET_ID})")
    try:
        build_shards(**vars(parser.parse_args(arguments)))
    except ShardyardError as error:
        parser.exit(2 if isinstance(error, UsageError) else 1, f"error: {error}\n")


if __name__ == "__main__":
    _main()
