"""Finding and reading the original loader's shards: pickled records, with `.count` files."""

import os
from collections.abc import Iterable, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from shardyard_store.errors import SourceError
from shardyard_store.formats.data_pickle import load_data
from shardyard_store.formats.hoho.names import (
    CACHE_VERSION,
    parse_shard_name,
    parse_version,
    split_spellings,
)
from shardyard_store.io.source_files import list_folder, unreadable_error

_HINT = "Restore the shard, or build its scenes from their tar."


class NothingFoundError(SourceError, FileNotFoundError):
    """A folder has none of the shards or tars that were asked for."""


def discover_shards(
    cache_dir: str | os.PathLike[str],
    split: str = "train",
    cache_version: str | int = CACHE_VERSION,
) -> list[Path]:
    """A folder's legacy shards in order. If there are any, they must be one complete set."""
    folder = Path(cache_dir).expanduser()
    paths = (folder / name for name in list_folder(folder))
    return list(select_shards(paths, split, parse_version(cache_version), complete=True).values())


def select_shards(
    paths: Iterable[Path], split: str, version: str, *, complete: bool
) -> dict[int, Path]:
    """Select the shards of one split and version from `paths`, keyed by number.

    With `complete`, a missing shard is an error.
    """
    shards: dict[int, Path] = {}
    totals: dict[int, Path] = {}
    for path in paths:
        name = parse_shard_name(path.name)
        if not name or name.split not in split_spellings(split) or name.version != version:
            continue
        totals.setdefault(name.total, path)
        if len(totals) > 1:
            raise SourceError(
                f"{' and '.join(map(str, totals.values()))} are of different builds, so scenes "
                "would be duplicated. Move one build's shards away."
            )
        if shards.setdefault(name.number, path) != path:
            raise SourceError(f"{shards[name.number]} and {path} have one number. Remove one.")
        if name.number >= name.total:
            raise SourceError(f"{path} has a number beyond its total. Correct its name.")
    for total, path in totals.items():
        if complete and len(shards) < total:
            missing = islice((n for n in range(total) if n not in shards), 8)
            raise SourceError(
                f"{path.parent} lacks {total - len(shards):,} of the {total:,} shards of "
                f"{split}.{version}, starting with {', '.join(map(str, missing))}. Restore them, "
                f"or ask for only those that are there with a pattern: {path.parent}/*.pkl"
            )
    return dict(sorted(shards.items()))


def no_shards_error(
    where: object, paths: Iterable[Path], split: str, version: str
) -> NothingFoundError:
    names = filter(None, (parse_shard_name(path.name) for path in paths))
    others = ", ".join(sorted({f"{name.split}.{name.version}" for name in names}))
    return NothingFoundError(
        f"{where} holds no legacy shards named {split}.{version}.shardNNN-of-NNN.pkl"
        + (f", only those of {others}. " if others else ". ")
        + "Correct the path, the split or cache_version, or build a `scenes` dataset."
    )


def read_legacy_shard(path: Path, count: int | None) -> list[Mapping[str, Any]]:
    """Read a shard's records, with tensors as arrays. If `count` is given, it must match."""
    try:
        with open(path, "rb") as file:
            records = load_data(file)
    except OSError as error:
        raise unreadable_error(path, error) from error
    except ValueError as error:
        raise SourceError(f"{path} is refused: {error}. {_HINT}") from error
    if not isinstance(records, list) or not all(isinstance(each, dict) for each in records):
        raise SourceError(f"{path} holds no list of records. {_HINT}")
    if count is not None and count != len(records):
        raise SourceError(
            f"{path} holds {len(records):,} records, and its .count file says {count:,}. {_HINT}"
        )
    return records


def stated_count(shard: Path) -> int | None:
    """The record count in the shard's `.count` file, or None if it has no such file."""
    path = shard.with_name(f"{shard.name}.count")
    try:
        return int(path.read_bytes())
    except FileNotFoundError:
        return None
    except OSError as error:
        raise unreadable_error(path, error) from error
    except ValueError:
        raise SourceError(f"{path} holds no number. Correct it, or delete it.") from None
