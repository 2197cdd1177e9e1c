"""Listing a dataset's splits, and grouping their inputs into shards."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from operator import attrgetter
from typing import Any

from shardyard_assets.catalog import DatasetEntry
from shardyard_assets.inputs.listing import Input
from shardyard_assets.inputs.source_access import SourceAccess
from shardyard_assets.inputs.split_names import unread_row_warnings
from shardyard_assets.recipes.boundaries import shard_id
from shardyard_assets.recipes.source_text import ASSUMED_ENCODINGS, encoding_warnings
from shardyard_store.errors import SourceError


@dataclass(frozen=True)
class Part:
    """The inputs of one shard."""

    id: str
    split: str
    inputs: Sequence[Input]


@dataclass(frozen=True)
class Layout:
    parts: list[Part]
    passed_over: list[str]
    facts: dict[str, Mapping[str, Any]]
    warnings: list[str]


def lay_out(dataset: DatasetEntry, access: SourceAccess) -> Layout:
    """List and group every split. A split that cannot be listed, or is empty, is an error."""
    parts: list[Part] = []
    passed_over: list[str] = []
    warnings: list[str] = []
    assumed_encodings: dict[str, str] = {}
    facts: dict[str, Mapping[str, Any]] = {}
    for source in dataset.splits:
        listing = dataset.recipe.list_inputs(source, access)
        inputs = sorted(listing.inputs, key=attrgetter("key"))
        if not inputs:
            raise SourceError(f"{source.location} holds nothing for the split '{source.split}'.")
        for first, second in pairwise(inputs):
            if first.key == second.key:
                raise SourceError(
                    f"{source.location}: {first.origin or first.source} and "
                    f"{second.origin or second.source} have the same key, '{first.key}'. "
                    "Rename or remove one of them."
                )
        for group in dataset.recipe.group(inputs):
            parts.append(Part(shard_id(source.split, group[0].key), source.split, group))
        passed_over += listing.passed_over
        warnings += listing.warnings
        facts[source.split] = split_facts = dict(listing.facts)
        assumed_encodings |= split_facts.pop(ASSUMED_ENCODINGS, {})
    warnings += unread_row_warnings(facts.values()) + encoding_warnings(assumed_encodings)
    return Layout(parts, passed_over, facts, warnings)
