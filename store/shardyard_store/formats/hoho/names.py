"""The names of the dataset, its splits, its cache versions and its legacy shards."""

import re
from pathlib import Path
from typing import NamedTuple

from shardyard_store.errors import UsageError

DATASET_ID = "usm3d/hoho22k_2026_trainval"
CACHE_VERSION = "sem_v10"
SUPPORTED_CACHE_VERSIONS = ("sem_v7", "sem_v10", "sem_v11")
CHIMNEYS_REMOVED = "sem_v11"
"""The only cache version whose records differ from the rest: its wireframes have no chimneys."""

_VALIDATION = ("validation", "val", "valid", "dev")
_SHARD = re.compile(r"([^.]+)\.(sem_v\d+)\.shard(\d+)-of-(\d+)\.pkl")


class ShardName(NamedTuple):
    split: str
    version: str
    number: int
    total: int


def parse_version(version: object) -> str:
    """Normalise a cache version: `sem_v10`, `V10` and `10` all give `sem_v10`."""
    name = re.sub(r"^(?:sem_v|v)?", "sem_v", str(version).strip().lower(), count=1)
    if name in SUPPORTED_CACHE_VERSIONS:
        return name
    raise UsageError(f"cache_version must be sem_v7, sem_v10 or sem_v11, not {version!r}")


def split_spellings(split: str) -> tuple[str, ...]:
    """The names under which a split may be stored. HoHo's own name for it comes first."""
    return _VALIDATION if split in _VALIDATION else (split,)


def shard_filename(
    split: str, shard_idx: int, total: int, cache_version: str | int = CACHE_VERSION
) -> str:
    """The file name of a legacy shard."""
    prefix = f"{split_spellings(split)[0]}.{parse_version(cache_version)}"
    return f"{prefix}.shard{shard_idx:03d}-of-{total:03d}.pkl"


def cache_store(cache_dir: Path) -> Path:
    """The store in which `build_shards` keeps what it builds from the tars in `cache_dir`."""
    return cache_dir / "shardyard" / "store"


def cache_dataset(split: str, cache_version: str | int) -> str:
    """The name of one split and version in the `cache_store`."""
    return f"{split_spellings(split)[0]}_{parse_version(cache_version)}"


def parse_shard_name(name: str) -> ShardName | None:
    match = _SHARD.fullmatch(name)
    return ShardName(match[1], match[2], int(match[3]), int(match[4])) if match else None
