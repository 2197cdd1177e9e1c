"""Samples whose images have no address in any file, written once to a file that gives them one."""

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress
from pathlib import Path
from typing import Any

from shardyard_assets.inputs.listing import Input, Listing
from shardyard_assets.inputs.split_names import choose_rows, usual_split
from shardyard_assets.inputs.walking import file_input, keys_for, portable, source_file
from shardyard_assets.progress import Advance
from shardyard_assets.recipes.images.sources.columns import simplified
from shardyard_assets.recipes.images.sources.request import SourceRequest
from shardyard_store.errors import SourceError
from shardyard_store.hashing import hash_bytes

_IMAGES, _ROWS = "images.bin", "rows.jsonl"


@dataclass(frozen=True)
class Item:
    image: bytes | Path | None = None
    """An encoded image, or a file that stays where it is."""
    fields: Mapping[str, Any] = field(default_factory=dict)
    id: str = ""
    """What the source calls it, if anything."""
    problem: str = ""
    split: tuple[str, str] | None = None
    """The column that may tell its split, and the value there."""


Contents = tuple[Mapping[str, Any], Iterable[Item]]
"""A source's facts, and its items."""


@dataclass(frozen=True)
class Spool:
    inputs: list[Input]
    """One for each item, with its id, if it has one, in place of a key."""
    splits: list[Sequence[str] | None]
    facts: Mapping[str, Any]


def spooled(
    request: SourceRequest,
    title: str,
    identity: object,
    read: Callable[[], Contents],
    *,
    again: bool,
) -> Spool:
    def fill(folder: Path) -> str:
        with request.access.progress.stage(f"reading {title}", None, "samples") as advance:
            return _write(folder, *read(), advance)

    why = f"a build must read {title} first"
    folder = request.access.unpacked.folder(["spool", 2, identity], fill, why=why, again=again)
    images = source_file(folder / _IMAGES)
    inputs, splits = [], []
    with open(folder / _ROWS, "rb") as rows:
        facts = json.loads(next(rows))
        for number, (name, where, fields, problem, split) in enumerate(map(json.loads, rows)):
            origin = f"row {number} of {title}"
            sample = Input(name, name, None, fields, problem=problem, origin=origin)
            if isinstance(where, str):
                found = file_input(name, Path(), where, fields)
                sample = sample._replace(file=found.file, problem=problem or found.problem)
                sample = sample._replace(origin=f"{where}, {origin}")
            elif where:
                sample = sample._replace(file=images, span=(where[0], where[1]), digest=where[2])
            inputs.append(sample)
            splits.append(split)
    return Spool(inputs, splits, facts)


def _write(folder: Path, facts: Mapping[str, Any], items: Iterable[Item], advance: Advance) -> str:
    """Returns a hash of all that was written."""
    whole = hashlib.sha256()
    with open(folder / _IMAGES, "wb") as images, open(folder / _ROWS, "wb") as rows:

        def add_row(value: object) -> None:
            rows.write(line := json.dumps(value).encode() + b"\n")
            whole.update(line)

        add_row(facts)
        for item in items:
            where: object = str(item.image) if isinstance(item.image, Path) else None
            if isinstance(item.image, bytes):
                where = images.tell(), images.write(item.image), hash_bytes(item.image)
            add_row([item.id, where, item.fields, item.problem, item.split])
            advance(1)
    return whole.hexdigest()


def split_listing(
    spool: Spool, places: Iterable[str], request: SourceRequest, title: str
) -> Listing:
    """The items of the request's split. `places` has a stand-in key for every item."""
    names = split_names(spool.splits)
    is_divided = any(names)
    for each, cell in zip(spool.inputs, spool.splits, strict=True):
        if is_divided and cell and not cell[1]:
            raise SourceError(f"The '{cell[0]}' is blank in {each.origin}. Fill it in.")
    chosen, facts = choose_rows(request.split, Counter(names), title)
    wanted = [name in (chosen, "") for name in names]
    inputs, insist = list(compress(spool.inputs, wanted)), bool(request.options.key_column)
    inputs = _keyed(inputs, compress(places, wanted), insist=insist)
    return Listing(inputs, facts={**spool.facts, **facts})


def split_names(cells: Sequence[Sequence[str] | None]) -> list[str]:
    """A `subset` or `set` with no word for a split in it tells where samples came from."""
    distinct = {(cell[0], cell[1]) for cell in cells if cell}
    columns = {name for name, x in distinct if simplified(name) == "split" or usual_split(x)}
    return [cell[1] if cell and cell[0] in columns else "" for cell in cells]


def _keyed(inputs: Sequence[Input], places: Iterable[str], *, insist: bool) -> list[Input]:
    """Keys from the ids if every input has its own, or the user insists; else from `places`."""
    ids = [each.key for each in inputs]
    if insist:
        if nameless := next((each for each in inputs if not each.key), None):
            raise SourceError(f"The column that `key_column` names is blank in {nameless.origin}.")
    elif not all(ids) or len(set(ids)) < len(ids):
        ids = list(places)
    return [
        each._replace(key=key, source=portable(name))
        for each, key, name in zip(inputs, keys_for(ids), ids, strict=True)
    ]
