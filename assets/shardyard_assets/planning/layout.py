"""Listing a dataset's splits, and grouping their inputs into shards."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations, pairwise, starmap
from operator import attrgetter, lt
from typing import Any

from shardyard_assets.catalog import DatasetEntry
from shardyard_assets.inputs.listing import WARN_IF_ALL, Input, SplitSource
from shardyard_assets.inputs.source_access import SourceAccess
from shardyard_assets.inputs.split_names import unread_row_warnings
from shardyard_assets.recipes.boundaries import shard_id
from shardyard_assets.recipes.source_text import ASSUMED_ENCODINGS, encoding_warnings
from shardyard_assets.spilling.containers import SpillList, column, is_spilled, spill_sorted
from shardyard_store.errors import SourceError
from shardyard_store.releases.manifest import View


@dataclass(frozen=True)
class Part:
    """The inputs of one shard."""

    id: str
    split: str
    inputs: Sequence[Input]
    """For a large source, the inputs are spilled to disk, and each pass reads them again."""


@dataclass(frozen=True)
class Layout:
    parts: list[Part]
    passed_over: Sequence[str]
    facts: dict[str, Mapping[str, Any]]
    warnings: list[str]
    view: View | None = None
    """Set by `summarise`, if the shards select rows of another release."""


def lay_out(dataset: DatasetEntry, access: SourceAccess) -> Layout:
    """List and group every split. A split that cannot be listed, or is empty, is an error."""
    parts: list[Part] = []
    passed_over: SpillList[str] = SpillList()
    warnings: list[str] = []
    shared: set[str] = set()
    assumed_encodings: dict[str, str] = {}
    facts: dict[str, Mapping[str, Any]] = {}
    listed: list[tuple[SplitSource, Sequence[Input]]] = []
    for source in dataset.splits:
        listing = dataset.recipe.list_inputs(source, access)
        inputs = _by_key(listing.inputs, source)
        if not inputs:
            raise SourceError(f"{source.location} holds nothing for the split '{source.split}'.")
        if inputs[0].parent:
            inputs = sorted(inputs, key=lambda each: each.parent.position if each.parent else 0)
        listed.append((source, inputs))
        for group in dataset.recipe.group(inputs):
            parts.append(Part(shard_id(source.split, group[0].key), source.split, group))
        passed_over.extend(listing.passed_over)
        warnings += listing.warnings
        facts[source.split] = split_facts = dict(listing.facts)
        shared.add(split_facts.pop(WARN_IF_ALL, ""))
        assumed_encodings |= split_facts.pop(ASSUMED_ENCODINGS, {})
    _require_distinct_splits(listed)
    if len(shared) == 1:
        warnings += filter(None, shared)
    warnings += unread_row_warnings(facts.values()) + encoding_warnings(assumed_encodings)
    return Layout(parts, passed_over, facts, warnings)


def with_inputs(
    parts: Iterable[Part], change: Callable[[Sequence[Input]], Sequence[Input]]
) -> list[Part]:
    """Change the inputs of one part at a time. Those that came from disk go back there."""
    spilled: SpillList[Input] = SpillList()
    return [
        replace(part, inputs=spilled.add(inputs) if is_spilled(part.inputs) else inputs)
        for part in parts
        for inputs in [change(part.inputs)]
    ]


def _by_key(inputs: Sequence[Input], source: SplitSource) -> Sequence[Input]:
    """Sort a split's inputs, whose keys must differ."""
    if is_spilled(inputs) and all(starmap(lt, pairwise(column(inputs, "key")))):
        return inputs
    inputs = spill_sorted(inputs if is_spilled(inputs) else list(inputs), key=attrgetter("key"))
    for index, (key, following) in enumerate(pairwise(column(inputs, "key"))):
        if key == following:
            first, second = inputs[index : index + 2]
            raise SourceError(
                f"{source.location}: {first.origin or first.source} and "
                f"{second.origin or second.source} have the same key, '{first.key}'. "
                "Rename or remove one of them."
            )
    return inputs


def _require_distinct_splits(listed: Sequence[tuple[SplitSource, Sequence[Input]]]) -> None:
    """Refuse two splits with the same inputs. Copies of files are left to the `leakage` check."""
    for (first, ours), (second, theirs) in combinations(listed, 2):
        if len(ours) == len(theirs) and all(
            a.fields == b.fields and _data_identity(first, a) == _data_identity(second, b)
            for a, b in zip(ours, theirs, strict=True)
        ):
            raise SourceError(
                f"The splits '{first.split}' and '{second.split}' resolve to the same samples, "
                f"those of {first.location}. Give each split its own `source`, or put {{split}} in "
                "it. To divide the samples, build one split and make a `view` with a `share`."
            )


def _data_identity(source: SplitSource, item: Input) -> object:
    """A value that two inputs share if they stand for the same data of the same source."""
    if item.remote:
        return item.remote.shown, item.remote.identity
    if item.file and not item.span:
        return os.path.realpath(item.file.path)
    # A source may be unpacked once for each split, so a part of a file is known by its hash.
    return source.location, item.digest or item.key
