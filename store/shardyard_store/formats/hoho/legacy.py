"""The shards of the original loader: pickled lists of records, each with a `.count` file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shardyard_store.errors import SourceError
from shardyard_store.formats.data_pickle import load_data

_CURE = "Restore the shard, or build its scenes from their tar."


def read_legacy_shard(path: Path, count: int | None) -> list[Mapping[str, Any]]:
    """Its records, with arrays for tensors. There must be `count` of them, if that is known."""
    try:
        with open(path, "rb") as file:
            records = load_data(file)
    except OSError as error:
        raise SourceError(f"Cannot read {path}: {error.strerror}.") from error
    except ValueError as error:
        raise SourceError(f"{path} is refused: {error}. {_CURE}") from error
    if not isinstance(records, list) or not all(isinstance(each, dict) for each in records):
        raise SourceError(f"{path} holds no list of records. {_CURE}")
    if count is not None and count != len(records):
        raise SourceError(
            f"{path} holds {len(records):,} records, and its .count file says {count:,}. {_CURE}"
        )
    return records


def stated_count(shard: Path) -> int | None:
    """What the shard's `.count` file says, if it has one."""
    path = shard.with_name(f"{shard.name}.count")
    try:
        return int(path.read_bytes())
    except FileNotFoundError:
        return None
    except OSError as error:
        raise SourceError(f"Cannot read {path}: {error.strerror}.") from error
    except ValueError:
        raise SourceError(f"{path} holds no number. Correct it, or delete it.") from None
