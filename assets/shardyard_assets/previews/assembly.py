"""Putting a preview together. A part that fails is left out, with the reason."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

import numpy as np

from shardyard_assets.previews import by_files, facts, grid, posteriors, scenes
from shardyard_assets.previews.changes import changes
from shardyard_assets.previews.content import Drawn, Preview, Section
from shardyard_assets.previews.sampler import Sampler
from shardyard_assets.printable import printable_line
from shardyard_store.errors import ShardyardError
from shardyard_store.releases.release import Release

T = TypeVar("T")
_BY_RECIPE = {"grid": grid.draw, "posteriors": posteriors.draw, "scenes": scenes.draw}
_MOST_IN_CELL, _MOST_IN_NOTE = 160, 400


def make_preview(release: Release, previous: str | None = None) -> Preview:
    """It never raises: a build that has published must not fail for want of a picture."""
    problems: list[str] = []

    def attempt(part: str, make: Callable[[], T]) -> T | None:
        try:
            return make()
        except Exception as error:
            cause = str(error) if isinstance(error, ShardyardError) else repr(error)
            problems.append(f"Cannot show {part}: {printable_line(cause, 2 * _MOST_IN_NOTE)}")
            return None

    filled = [name for name, split in release.manifest.splits.items() if split.samples]
    split = "train" if "train" in filled else next(iter(filled), None)
    drawn = attempt("the samples", lambda: _draw(release, split)) if split else None
    sections = [
        facts.counts(release),
        attempt("the classes", lambda: facts.class_balance(release)),
        attempt("the rejects", lambda: facts.rejects(release)),
        attempt("the changes", lambda: changes(release, previous)),
    ]
    code = facts.loading_code(release, split, drawn) if split and drawn else None
    return Preview(drawn, [_short(each) for each in sections if each], code, problems)


def _draw(release: Release, split: str) -> Drawn:
    draw = _BY_RECIPE.get(release.manifest.recipe, by_files.draw)
    with np.errstate(all="ignore"):  # the data may hold any number
        drawn = draw(Sampler(release, split))
    return replace(drawn, shown=_short(drawn.shown))


def _short(section: Section) -> Section:
    rows = [[printable_line(cell, _MOST_IN_CELL) for cell in row] for row in section.rows]
    return replace(
        section, rows=rows, notes=[printable_line(note, _MOST_IN_NOTE) for note in section.notes]
    )
