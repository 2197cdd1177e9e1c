"""Spooling images that workers cannot read directly, such as those in Parquet or from Python.

They are written once to a file in the store, where each has an offset and a size.
"""

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress
from pathlib import Path
from typing import Any

from shardyard_assets.inputs.listing import Input, Listing
from shardyard_assets.inputs.split_names import canonical_split, choose_rows
from shardyard_assets.inputs.walking import file_input, keys_for, normalize_name, source_file
from shardyard_assets.progress import Advance
from shardyard_assets.recipes.images.sources import metadata
from shardyard_assets.recipes.images.sources.columns import NoAnnotationError, normalized_name
from shardyard_assets.recipes.images.sources.request import SourceRequest
from shardyard_assets.spilling.containers import SpillList, repeated
from shardyard_store.errors import SourceError
from shardyard_store.hashing import hash_bytes

_IMAGES, _ROWS = "images.bin", "rows.jsonl"
_ERROR = "error"
_ID = "id"
"""The field that holds an id's column and value, until it is known whether ids are the keys."""


@dataclass(frozen=True)
class Item:
    image: bytes | Path | None = None
    """An encoded image, or the path of an image file, which is not copied."""
    fields: Mapping[str, Any] = field(default_factory=dict)
    id: str = ""
    """The source's own id for the item, if it has one."""
    problem: str = ""
    split: tuple[str, str] | None = None
    """The name of the split column, if there is one, and the item's value in it."""
    id_column: str | None = None


Contents = tuple[Mapping[str, Any], Iterable[Item]]
"""A source's facts, and its items."""


@dataclass(frozen=True)
class Spool:
    inputs: Sequence[Input]
    """One input for each item. Its key is still the item's id, or '' if it has none."""
    splits: Sequence[Sequence[str] | None]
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
            try:
                return _write(folder, *read(), advance)
            except NoAnnotationError as error:  # kept for plans, which cannot read the source
                return _write(folder, {_ERROR: str(error)}, (), advance)

    why = f"a build must read {title} first"
    folder = request.access.unpacked.folder(["spool", 3, identity], fill, why=why, again=again)
    images = source_file(folder / _IMAGES)
    inputs: SpillList[Input] = SpillList()
    splits: SpillList[Sequence[str] | None] = SpillList()
    with open(folder / _ROWS, "rb") as rows:
        if _ERROR in (facts := json.loads(next(rows))):
            raise NoAnnotationError(facts[_ERROR])
        for number, row in enumerate(map(json.loads, rows)):
            name, where, fields, problem, split, stored = row
            origin = f"row {number} of {title}"
            sample = Input(name, name, None, fields, problem=problem, origin=origin)
            if isinstance(where, str):
                found = file_input(name, Path(), where, fields)
                sample = sample._replace(file=found.file, problem=problem or found.problem)
                sample = sample._replace(origin=f"{where}, {origin}")
            elif where:
                sample = sample._replace(file=images, span=(where[0], where[1]), digest=where[2])
            if stored:
                sample = metadata.with_stored_metadata(sample, images, stored)
            inputs.append(sample)
            splits.append(split)
    return Spool(inputs, splits, facts)


def _write(folder: Path, facts: Mapping[str, Any], items: Iterable[Item], advance: Advance) -> str:
    """Write the spool's files, and return a hash of their content."""
    whole = hashlib.sha256()
    with open(folder / _IMAGES, "wb") as images, open(folder / _ROWS, "wb") as rows:

        def add_row(value: object) -> None:
            rows.write(line := json.dumps(value).encode() + b"\n")
            whole.update(line)

        def add_bytes(data: bytes) -> tuple[int, int, str]:
            return images.tell(), images.write(data), hash_bytes(data)

        add_row(facts)
        for item in items:
            where: object = str(item.image) if isinstance(item.image, Path) else None
            if isinstance(item.image, bytes):
                where = add_bytes(item.image)
            fields = dict(item.fields)
            others = dict(fields.pop(metadata.INLINE, {}))
            if item.id_column in others:
                fields[_ID] = {item.id_column: others.pop(item.id_column)}
            stored = add_bytes(metadata.encode_metadata(others)) if others else None
            add_row([item.id, where, fields, item.problem, item.split, stored])
            advance(1)
    return whole.hexdigest()


def split_listing(
    spool: Spool, fallback_keys: Iterable[str], request: SourceRequest, title: str
) -> Listing:
    """List the items of the requested split. `fallback_keys` has a key for every item."""
    names = split_names(spool.splits)
    is_divided = any(names)
    for each, cell in zip(spool.inputs, spool.splits, strict=True):
        if is_divided and cell and not cell[1]:
            raise SourceError(f"The '{cell[0]}' is blank in {each.origin}. Fill it in.")
    chosen, facts = choose_rows(request.split, Counter(names), title)
    wanted = SpillList(name in (chosen, "") for name in names)
    require_ids = bool(request.options.key_column)
    inputs = _keyed(
        SpillList(compress(spool.inputs, wanted)),
        compress(fallback_keys, wanted),
        require_ids=require_ids,
    )
    return Listing(inputs, facts={**spool.facts, **facts})


def split_names(cells: Sequence[Sequence[str] | None]) -> Sequence[str]:
    """Each item's split. A `subset` or `set` column counts only if it holds a usual split name."""
    columns: set[str] = set()
    for name, value in filter(None, cells):
        if name not in columns and (normalized_name(name) == "split" or canonical_split(value)):
            columns.add(name)
    return SpillList(cell[1] if cell and cell[0] in columns else "" for cell in cells)


def _keyed(
    inputs: Sequence[Input], fallback_keys: Iterable[str], *, require_ids: bool
) -> Sequence[Input]:
    """Use the ids as keys if they are required, or all present and unique; else `fallback_keys`."""
    ids = SpillList(each.key for each in inputs)
    if require_ids and (nameless := next((each for each in inputs if not each.key), None)):
        raise SourceError(f"The column that `key_column` names is blank in {nameless.origin}.")
    are_keys = require_ids or (all(ids) and not repeated(ids))
    ids = ids if are_keys else SpillList(fallback_keys)
    keyed: SpillList[Input] = SpillList()
    for each, key, name in zip(inputs, keys_for(ids), ids, strict=True):
        fields = dict(each.fields)
        if (own_id := fields.pop(_ID, None)) and not are_keys:
            fields[metadata.INLINE] = own_id
        keyed.append(each._replace(key=key, source=normalize_name(name), fields=fields))
    return keyed
