"""Assemble a preview from its parts. A part that fails is left out, and the reason is reported."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

import numpy as np

from shardyard_assets.previews import facts
from shardyard_assets.previews.changes import changes
from shardyard_assets.previews.content import Drawing, Preview, Section
from shardyard_assets.previews.sampler import Sampler
from shardyard_assets.previews.style import preview_style
from shardyard_assets.releases.querying import Matches
from shardyard_store.errors import ShardyardError
from shardyard_store.errors.messages import one_line
from shardyard_store.releases.release import Release

T = TypeVar("T")
_MAX_CELL_LENGTH, _MAX_NOTE_LENGTH = 160, 400


def make_preview(
    release: Release, previous: str | None = None, matches: Matches | None = None
) -> Preview:
    """Preview a release, and compare it with the version `previous`.

    With `matches`, the preview is of those samples alone.

    This never raises, because a build that has published must not fail over a picture.
    """
    problems: list[str] = []

    def attempt(part: str, make: Callable[[], T]) -> T | None:
        try:
            return make()
        except Exception as error:
            cause = str(error) if isinstance(error, ShardyardError) else repr(error)
            problems.append(f"Cannot show {part}: {one_line(cause, 2 * _MAX_NOTE_LENGTH)}")
            return None

    non_empty = [name for name, split in release.manifest.splits.items() if split.samples]
    split = "train" if "train" in non_empty else next(iter(non_empty), None)
    split = next(iter(matches))[0] if matches else split
    drawing = attempt("the samples", lambda: _draw(release, split, matches)) if split else None
    if matches:
        sections = [attempt("the matches", lambda: facts.matching(release, matches))]
    else:
        sections = [
            facts.counts(release),
            _parents(release),
            _left_out(release),
            attempt("the classes", lambda: facts.class_balance(release)),
            attempt("the rejects", lambda: facts.rejects(release)),
            attempt("the changes", lambda: changes(release, previous)),
        ]
    code = facts.loading_code(release, split, drawing) if split and drawing else None
    return Preview(drawing, [_printable(each) for each in sections if each], code, problems)


def _parents(release: Release) -> Section | None:
    rows = [list(each) for each in release.manifest.parents.items()]
    return Section("made of", ["key", "release"], rows, 2) if rows else None


def _left_out(release: Release) -> Section | None:
    splits = release.manifest.splits.items() if release.manifest.view else ()
    rows = [
        [name, cause, f"{n:,}"] for name, split in splits for cause, n in split.left_out.items()
    ]
    note = f'To list them: shardyard query {release.ref} "select * from left_out"'
    return Section("left out", ["split", "cause", "samples"], rows, 2, [note]) if rows else None


def _draw(release: Release, split: str, matches: Matches | None) -> Drawing:
    # These import matplotlib, which is slow and may warn about the user's settings.
    with preview_style():
        from shardyard_assets.previews import features, generic, grid, posteriors, scenes

    by_recipe = {
        "features": features.draw,
        "grid": grid.draw,
        "posteriors": posteriors.draw,
        "scenes": scenes.draw,
    }
    draw = by_recipe.get(release.manifest.base_recipe, generic.draw)
    with np.errstate(all="ignore"):  # the data may hold NaN, infinity or huge values
        drawing = draw(Sampler(release, split, matches))
    return replace(drawing, table=_printable(drawing.table))


def _printable(section: Section) -> Section:
    """Escape control codes in the section, and shorten its long cells and notes."""
    rows = [[one_line(cell, _MAX_CELL_LENGTH) for cell in row] for row in section.rows]
    notes = [one_line(note, _MAX_NOTE_LENGTH) for note in section.notes]
    return replace(section, rows=rows, notes=notes)
