"""Guessing a dataset's catalog entry from its source files, for `shardyard init`."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from pydantic import ValidationError

from shardyard_assets.guessing.grid import guess_grid
from shardyard_assets.guessing.image_urls import FAILING_URLS
from shardyard_assets.guessing.images import Reading, readings_of
from shardyard_assets.guessing.posteriors import MOTION_LINES, dump_splits, motion_splits
from shardyard_assets.guessing.scenes import scene_splits, version_lines
from shardyard_assets.inputs.split_names import plain_name, split_in_name
from shardyard_assets.recipes.images.sources.folder_names import short_name, split_kind
from shardyard_assets.recipes.images.sources.request import SourceOptions
from shardyard_assets.recipes.images.sources.sampled_access import SampledAccess
from shardyard_store.errors import SourceError, UsageError


@dataclass(frozen=True)
class Guess:
    recipe: str
    splits: Mapping[str, str]
    """Each split's source, as an absolute path or pattern."""
    params: Mapping[str, Any] = field(default_factory=dict)
    param_lines: tuple[str, ...] = ()
    """More parameters, as lines of YAML."""
    to_fill_in: tuple[str, ...] = ()
    """Commented-out lines of the entry, for the user to complete."""
    warnings: tuple[str, ...] = ()
    files: Mapping[str, str] = field(default_factory=dict)
    """The paths of the source's files by name, so that those which are left out can be named."""
    max_rejected: float = 0

    def with_paths(self, rewrite: Callable[[str], str]) -> Self:
        """Rewrite the sources, and the parameters that are a `Path`."""
        params = {
            name: Path(rewrite(str(value))) if isinstance(value, Path) else value
            for name, value in self.params.items()
        }
        splits = {name: rewrite(source) for name, source in self.splits.items()}
        return replace(self, splits=splits, params=params)


def guess_source(path: Path, given: Mapping[str, Any], access: SampledAccess) -> list[Guess]:
    """The entries that may fit a path or a pattern, the likeliest first.

    `given` holds the parameters that the user has set. Paths in archives are unpacked ones.
    """
    if grid := guess_grid(path):
        return [Guess("grid", {"train": str(grid.source)}, {}, grid.params, grid.to_fill_in)]
    if splits := motion_splits(path):
        return [Guess("posteriors", _named(splits), to_fill_in=() if given else MOTION_LINES)]
    if splits := dump_splits(path):
        return [Guess("posteriors", _named(splits))]
    if splits := scene_splits(path):
        return [Guess("scenes", _named(splits), param_lines=version_lines(path))]
    try:
        options = SourceOptions(**{x: given[x] for x in given if x in SourceOptions.model_fields})
    except ValidationError as error:
        first = error.errors()[0]
        raise UsageError(f"--param {first['loc'][0]}: {first['msg']}.") from None
    return [_images(each, path) for each in readings_of(str(path), options, access)]


def _images(reading: Reading, path: Path) -> Guess:
    splits = {
        name or split_in_name(path.name) or "train": source
        for name, source in reading.splits.items()
    }
    if len(set(map(short_name, splits))) == len(splits):
        splits = {short_name(name): source for name, source in splits.items()}
    named, params = _named(splits), dict(reading.params)
    guess = Guess("images", named, params, warnings=reading.warnings, files=reading.files)
    return replace(guess, max_rejected=FAILING_URLS) if "url_column" in params else guess


def _are_alike(first: str, second: str) -> bool:
    return plain_name(first) == plain_name(second) != ""


def _named(sources: Mapping[str, Path | str]) -> dict[str, str]:
    """Spell split names as a catalog allows, without years if it can, and put `train` first."""
    plain: dict[str, str] = {}
    for name, source in sources.items():
        if twin := next((x for x in sources if x != name and _are_alike(x, name)), None):
            raise SourceError(
                f"{source} has the splits '{name}' and '{twin}', which are spelled almost alike. "
                "Correct one of them."
            )
        if not plain_name(name):
            raise SourceError(
                f"{source} has the split '{name}', but a catalog's names are made of ASCII "
                "letters, digits, '_' and '-'. Rename the split there."
            )
        plain[plain_name(name)] = str(source)
    short = {re.sub(r"(?<=[A-Za-z])[-_]?\d{4}$", "", x).lower(): plain[x] for x in plain}
    named = short if len(short) == len(plain) else plain
    order = {"train": 0, "val": 1, "test": 2, None: 3}
    return dict(sorted(named.items(), key=lambda split: order[split_kind(split[0])]))
