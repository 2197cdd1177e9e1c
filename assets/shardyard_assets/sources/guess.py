"""Guessing a catalog's entry from what a source looks like."""

import re
from dataclasses import dataclass
from pathlib import Path

from shardyard_assets.files import visible
from shardyard_assets.sources import coco
from shardyard_assets.sources.splits import usual_split
from shardyard_store.errors import UsageError


@dataclass(frozen=True)
class Guess:
    recipe: str
    splits: dict[str, Path]
    """Each split's source."""


def guess_source(path: Path) -> Guess:
    if not path.exists():
        raise UsageError(f"{path} does not exist.")
    if files := coco.caption_files(path):
        return Guess("images", _named(files))
    folders = {each.name: each for each in visible(path) if each.is_dir()}
    if splits := {name: folder for name, folder in folders.items() if usual_split(name)}:
        return Guess(
            "images", _named(splits if len(splits) > 1 or len(folders) == 1 else {"train": path})
        )
    if not folders and path.suffix.lower() != ".json":
        raise UsageError(f"{path} is neither a folder of classes nor a COCO caption file.")
    words = re.split(r"[^A-Za-z0-9]+", path.stem)
    return Guess("images", {next(filter(None, map(usual_split, words)), "train"): path})


def _named(sources: dict[str, Path]) -> dict[str, Path]:
    """Name splits without their years, unless that would make two alike; `train` comes first."""
    short = {
        re.sub(r"(?<=[A-Za-z])[-_]?\d{4}$", "", name).lower(): p for name, p in sources.items()
    }
    named = short if len(short) == len(sources) else sources
    order = {"train": 0, "val": 1, "test": 2, None: 3}
    return dict(sorted(named.items(), key=lambda split: order[usual_split(split[0])]))
