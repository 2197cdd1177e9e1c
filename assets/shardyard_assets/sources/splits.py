"""The words by which people name splits."""

import re
from collections.abc import Collection
from pathlib import Path

from shardyard_store.errors import SourceError, nearest_hint

_USUAL = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "dev": "val",
    "eval": "val",
    "test": "test",
    "testing": "test",
}


def usual_split(name: str) -> str | None:
    """`train`, `val` or `test`, if `name` is a word for one, perhaps with a year."""
    return _USUAL.get(re.sub(r"[-_]?\d+$", "", name.lower()))


def split_in_name(name: str) -> str | None:
    """The word for a split in a name such as `train-00000-of-00002.parquet`."""
    return next((word for word in re.split(r"[^A-Za-z0-9]+", name) if usual_split(word)), None)


def choose_split(wanted: str, offered: Collection[str], where: Path) -> str:
    """The source's name for the split `wanted`: `valid` for `val`, say, or `train2017`."""
    if wanted in offered:
        return wanted
    usual = usual_split(wanted)
    alike = [n for n in offered if n.lower() == wanted.lower() or usual_split(n) == (usual or "")]
    if len(alike) == 1:
        return alike[0]
    if len(offered) == 1 and not (usual and usual_split(next(iter(offered)))):
        return next(iter(offered))
    raise SourceError(
        f"{where} has no one split for '{wanted}'. Name the split as the source does. "
        f"{nearest_hint(wanted, alike or offered)}"
    )
