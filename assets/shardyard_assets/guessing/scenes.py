"""Detecting HoHo's tars and legacy shards, for `shardyard init`."""

import tarfile
from contextlib import suppress
from itertools import islice
from pathlib import Path

from shardyard_assets.inputs.split_names import canonical_split
from shardyard_assets.inputs.walking import visible
from shardyard_store.formats.hoho.names import parse_shard_name

_MAX_MEMBERS_INSPECTED = 300


def scene_splits(path: Path) -> dict[str, Path]:
    """The source of each split, if `path` is a copy of the dataset, a part of one, or a cache."""
    for top in (path, path / "data"):
        folders = (each for each in visible(top) if canonical_split(each.name))
        if found := {each.name: each for each in folders if _holds_scenes(each)}:
            return found
    if _holds_scenes(path):
        return {path.name if canonical_split(path.name) else "train": path}
    return {name.partition(".")[0]: path for name in _legacy_names(path)}


def version_lines(path: Path) -> tuple[str, ...]:
    """The `params` line that selects the newest version of a folder's legacy shards, if any."""
    versions = {name.split(".")[1] for name in _legacy_names(path)}
    return (f"cache_version: {max(versions, key=lambda x: (len(x), x))}",) if versions else ()


def _legacy_names(folder: Path) -> list[str]:
    return [each.name for each in visible(folder) if parse_shard_name(each.name)]


def _holds_scenes(path: Path) -> bool:
    if first := next((each for each in [*visible(path), path] if each.suffix == ".tar"), None):
        # The other recipes' guesses report an unreadable tar.
        with suppress(OSError, tarfile.TarError), tarfile.open(first, "r:") as tar:
            members = islice(tar, _MAX_MEMBERS_INSPECTED)
            return any(each.name.lower().endswith(".wf_vertices.npy") for each in members)
    return False
