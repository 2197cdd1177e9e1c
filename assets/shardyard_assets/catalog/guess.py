"""Guessing a catalog's entry from what a source looks like."""

import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from shardyard_assets.inputs.listing import SplitSource
from shardyard_assets.inputs.patterns import match_local
from shardyard_assets.inputs.source_access import SourceAccess
from shardyard_assets.inputs.split_names import split_in_name, usual_split
from shardyard_assets.inputs.walking import is_image
from shardyard_assets.progress import Progress
from shardyard_assets.recipes.grid.guess import guess_grid
from shardyard_assets.recipes.images.sources import (
    archives,
    arrow_files,
    contents,
    extraction,
    forms,
    karpathy,
    listings,
)
from shardyard_assets.recipes.images.sources.columns import UnclearColumn
from shardyard_assets.recipes.images.sources.request import SourceOptions, SourceRequest
from shardyard_assets.recipes.posteriors.guess import MOTION_LINES, dump_splits, motion_splits
from shardyard_assets.recipes.scenes.guess import scene_splits, version_lines
from shardyard_assets.recipes.source_text import SourceText
from shardyard_store.errors import SourceError, UsageError
from shardyard_store.releases.store import Store

_DESCRIPTIONS = (*listings.SUFFIXES, ".json")
_MOST_OF_A_KIND = 20


@dataclass(frozen=True)
class Guess:
    recipe: str
    splits: dict[str, Path]
    """Each split's source."""
    to_fill_in: tuple[str, ...] = ()
    """Lines of the entry, as comments, that only the user can settle."""
    params: tuple[str, ...] = ()
    """The lines under `params`."""


def guess_source(path: Path) -> Guess:
    """`path` may be a pattern. Nothing is unpacked, and no image is read."""
    if grid := guess_grid(path):
        return Guess("grid", {"train": grid[0]}, params=grid[1])
    if splits := motion_splits(path):
        return Guess("posteriors", _named(splits), MOTION_LINES)
    if splits := dump_splits(path):
        return Guess("posteriors", _named(splits))
    if splits := scene_splits(path):
        return Guess("scenes", _named(splits), params=version_lines(path))
    with TemporaryDirectory() as scratch:
        access = SourceAccess(Store(scratch).dataset("guess"), Progress(), may_fetch=False)
        # Which column is the label does not matter yet, and a build will ask if it is unclear.
        options = SourceOptions(task="none")
        try:
            root, paths = match_local(str(path), Path())
            source, text = SplitSource("train", str(path), root), SourceText(access.cache, None)
            request = SourceRequest(source, root, tuple(paths), access, options, text)
            splits = _splits(request, path, Path(scratch, "outline"))
        except SourceError as error:
            raise UsageError(str(error).replace(f"{scratch}/outline", str(path))) from error
    return Guess("images", _named(splits or {split_in_name(path.name) or "train": path}))


def _splits(request: SourceRequest, source: Path, outline: Path) -> dict[str, Path]:
    """The source of each split, or nothing if the source is not divided."""
    path = request.path
    if len(request.paths) == 1 and path.is_dir():
        found = contents.look_inside(request)
        if not found and not any(map(is_image, request.contents[0])):
            raise SourceError(f"{path} holds no images, and no listing, table or archive of any.")
        if list(found) == [""]:
            inner = request.narrowed(
                path if found[""][0].is_relative_to(path) else path.parent, found[""]
            )
            return _splits(inner, source, outline)
        return {
            name: paths[0] if len(paths) == 1 and not request.unpacked_to else source
            for name, paths in found.items()
        }
    if request.unpacked_to and extraction.is_archive(path.name):
        return {}
    kind = forms.kind_of(request)
    if kind == "archive":
        _write_outline(request, outline)
        return _splits(archives.inside(request, outline), source, outline)
    if kind == "table" and not request.unpacked_to:
        return dict.fromkeys(arrow_files.splits_in(request.paths), source)
    if kind in ("listing", "karpathy"):
        try:
            names = (listings if kind == "listing" else karpathy).rows_by_split(path, request)
        except UnclearColumn:
            return {}  # the cure is a line in the catalog, and a build will say which
        return dict.fromkeys(filter(None, names), source)
    return {}


def _write_outline(request: SourceRequest, folder: Path) -> None:
    """Enough of the archives to tell their splits: the listings, and a stand-in for other files."""
    budget = extraction.Budget(request)
    seen: Counter[tuple[str, str]] = Counter()
    folder.mkdir()
    for archive in request.paths:
        for member in extraction.members(archive, budget):
            target = folder / member.name
            seen[kind := (str(target.parent), target.suffix)] += 1
            if seen[kind] > _MOST_OF_A_KIND and not split_in_name(target.name):
                continue
            target.parent.mkdir(parents=True, exist_ok=True)
            with open(target, "wb") as file:
                if target.suffix.lower() in _DESCRIPTIONS and not member.link:
                    file.writelines(extraction.content(archive, member.open))
                else:
                    file.truncate(member.size)


def _named(sources: dict[str, Path]) -> dict[str, Path]:
    """Name splits without their years, unless that would make two alike; `train` comes first."""
    short = {
        re.sub(r"(?<=[A-Za-z])[-_]?\d{4}$", "", name).lower(): p for name, p in sources.items()
    }
    named = short if len(short) == len(sources) else sources
    order = {"train": 0, "val": 1, "test": 2, None: 3}
    return dict(sorted(named.items(), key=lambda split: order[usual_split(split[0])]))
