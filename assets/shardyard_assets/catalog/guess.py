"""Guessing a dataset's catalog entry from its source files, for `shardyard init`."""

import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from shardyard_assets.inputs.listing import SplitSource
from shardyard_assets.inputs.patterns import match_local
from shardyard_assets.inputs.source_access import SourceAccess
from shardyard_assets.inputs.split_names import canonical_split, split_in_name
from shardyard_assets.inputs.walking import is_image
from shardyard_assets.progress import Progress
from shardyard_assets.recipes.grid.guess import guess_grid
from shardyard_assets.recipes.images.sources import (
    archives,
    arrow_files,
    extraction,
    folder_layout,
    forms,
    karpathy,
    listings,
)
from shardyard_assets.recipes.images.sources.columns import AmbiguousColumnError
from shardyard_assets.recipes.images.sources.request import SourceOptions, SourceRequest
from shardyard_assets.recipes.posteriors.guess import MOTION_LINES, dump_splits, motion_splits
from shardyard_assets.recipes.scenes.guess import scene_splits, version_lines
from shardyard_assets.recipes.source_text import SourceText
from shardyard_store.errors import SourceError, UsageError
from shardyard_store.releases.store import Store

_LISTING_SUFFIXES = (*listings.SUFFIXES, ".json")
_MAX_PLACEHOLDERS = 20
"""The number of files of one suffix in one folder that an archive's outline keeps."""


@dataclass(frozen=True)
class Guess:
    recipe: str
    splits: dict[str, Path]
    """Each split's source."""
    to_fill_in: tuple[str, ...] = ()
    """Commented-out lines of the entry, for the user to complete."""
    params: tuple[str, ...] = ()
    """The lines under `params`."""


def guess_source(path: Path) -> Guess:
    """Guess the entry for a path or a pattern, without unpacking archives or reading images."""
    if grid := guess_grid(path):
        return Guess("grid", {"train": grid[0]}, params=grid[1])
    if splits := motion_splits(path):
        return Guess("posteriors", _with_short_names(splits), MOTION_LINES)
    if splits := dump_splits(path):
        return Guess("posteriors", _with_short_names(splits))
    if splits := scene_splits(path):
        return Guess("scenes", _with_short_names(splits), params=version_lines(path))
    with TemporaryDirectory() as scratch:
        access = SourceAccess(Store(scratch).dataset("guess"), Progress(), may_fetch=False)
        # The label column does not matter yet. If it is ambiguous, the build will say so.
        options = SourceOptions(task="none")
        try:
            root, paths = match_local(str(path), Path())
            source, text = SplitSource("train", str(path), root), SourceText(access.cache, None)
            request = SourceRequest(source, root, tuple(paths), access, options, text)
            splits = _splits(request, path, Path(scratch, "outline"))
        except SourceError as error:
            raise UsageError(str(error).replace(f"{scratch}/outline", str(path))) from error
    return Guess("images", _with_short_names(splits or {split_in_name(path.name) or "train": path}))


def _splits(request: SourceRequest, source: Path, outline: Path) -> dict[str, Path]:
    """The source of each split. Empty if the source is not divided into splits."""
    path = request.path
    if len(request.paths) == 1 and path.is_dir():
        found = folder_layout.find_dataset_files(request)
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
        except AmbiguousColumnError:
            return {}  # a parameter in the catalog fixes this, and the build will name it
        return dict.fromkeys(filter(None, names), source)
    return {}


def _write_outline(request: SourceRequest, folder: Path) -> None:
    """Unpack just enough to find the splits: the listings, and placeholders for other files."""
    budget = extraction.UnpackBudget(request)
    seen: Counter[tuple[str, str]] = Counter()
    folder.mkdir()
    for archive in request.paths:
        for member in extraction.members(archive, budget):
            target = folder / member.name
            seen[kind := (str(target.parent), target.suffix)] += 1
            if seen[kind] > _MAX_PLACEHOLDERS and not split_in_name(target.name):
                continue
            target.parent.mkdir(parents=True, exist_ok=True)
            with open(target, "wb") as file:
                if target.suffix.lower() in _LISTING_SUFFIXES and not member.link:
                    file.writelines(extraction.content(archive, member.open))
                else:
                    file.truncate(member.size)


def _with_short_names(sources: dict[str, Path]) -> dict[str, Path]:
    """Drop the years from split names, unless two would then be equal, and put `train` first."""
    short = {
        re.sub(r"(?<=[A-Za-z])[-_]?\d{4}$", "", name).lower(): p for name, p in sources.items()
    }
    named = short if len(short) == len(sources) else sources
    order = {"train": 0, "val": 1, "test": 2, None: 3}
    return dict(sorted(named.items(), key=lambda split: order[canonical_split(split[0])]))
