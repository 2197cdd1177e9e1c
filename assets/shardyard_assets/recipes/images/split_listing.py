"""Listing one split, with warnings about what it holds that a release would not use."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from shardyard_assets.inputs.listing import Input, Listing, SplitSource
from shardyard_assets.inputs.source_access import SourceAccess
from shardyard_assets.messages import first_few, some_of
from shardyard_assets.recipes.images.sources import SourceOptions, list_source, metadata
from shardyard_assets.recipes.images.sources.columns import NOTES, NoAnnotationError
from shardyard_assets.recipes.images.sources.flat_folder import captions_in
from shardyard_assets.recipes.images.sources.labels import (
    MISSING_VALUE,
    fields_of,
    is_placeholder,
    labels_of,
)
from shardyard_assets.recipes.images.sources.tar_captions import MULTILINE
from shardyard_assets.recipes.images.summary import EMPTY_COLUMNS, UNCLEAR_COLUMNS
from shardyard_assets.spilling.containers import SpillList

Notes = Mapping[str, Sequence[str]]
"""The names of the columns for each kind of note that `Columns.fields` makes."""


def list_split(source: SplitSource, access: SourceAccess, options: SourceOptions) -> Listing:
    """List a split. One with no column of labels or captions is listed without them.

    That is usual for a test split, so the error becomes a fact, which is raised if none has any.
    """
    try:
        return with_warnings(list_source(source, access, options), source.split)
    except NoAnnotationError as error:
        listing = list_source(source, access, options.model_copy(update={"task": "none"}))
        if _notes(fields_of(listing.inputs)).get(
            "set aside"
        ):  # only some of its files or items lack it
            raise
        facts = {**listing.facts, UNCLEAR_COLUMNS: str(error)}
        return with_warnings(replace(listing, facts=facts), source.split)


def with_warnings(listing: Listing, split: str) -> Listing:
    """Turn the samples' notes into warnings, so that they enter no fingerprint."""
    inputs, facts, warnings = listing.inputs, dict(listing.facts), list(listing.warnings)
    fields = SpillList(fields_of(inputs))
    notes = _notes(fields)
    labels = {label for each in fields for label in labels_of(each)}
    has_captions = any(each.get("captions") for each in fields)
    empty = [] if labels else [*notes.get("no label", ())]
    empty += [] if has_captions else notes.get("no caption", ())
    if empty:
        facts[EMPTY_COLUMNS] = f"{_columns(empty)} no values in the split '{split}'."
        warnings.append(facts[EMPTY_COLUMNS])
    elif not has_captions and any("captions" in each for each in fields):
        warnings.append(f"Every caption in the split '{split}' is empty.")
    if labels and all(map(is_placeholder, labels)):
        warnings.append(f"The only label in the split '{split}' is {min(map(repr, labels))}.")
    if unkept := notes.get("not kept"):
        warnings.append(
            f"{_columns(unkept)} bytes, images or large arrays in the split '{split}', which "
            "are not kept. The `records` recipe can store them."
        )
    if local := notes.get("local numbers"):
        warnings.append(
            f"In the split '{split}', numbers are kept as text in {some_of(local)}. Write them in "
            "ASCII digits, with a decimal point and no separator of thousands."
        )
    if {type(label) for label in labels} == {int, str}:
        warnings += _odd_label_warnings(inputs)
    inputs = _without(inputs, {NOTES}) if notes else inputs
    return replace(listing, inputs=inputs, facts=facts, warnings=warnings)


def without_metadata(listing: Listing) -> Listing:
    return replace(listing, inputs=_without(listing.inputs, {metadata.INLINE, metadata.HASH}))


def with_lines_as_captions(listing: Listing) -> Listing:
    """Make a caption of each line of a tar's text."""
    inputs = (
        each._replace(fields={**each.fields, "captions": captions_in(each.fields["captions"][0])})
        if MULTILINE in each.fields
        else each
        for each in listing.inputs
    )
    return replace(listing, inputs=_without(inputs, {MULTILINE}))


def _notes(fields: Iterable[Mapping[str, Any]]) -> Notes:
    found = defaultdict(set)
    for each in fields:
        for kind, name in each.get(NOTES, ()):
            found[kind].add(name)
    return {kind: sorted(names) for kind, names in found.items()}


def _without(inputs: Iterable[Input], names: Collection[str]) -> Sequence[Input]:
    return SpillList(
        each
        if each.fields.keys().isdisjoint(names)
        else each._replace(fields={k: v for k, v in each.fields.items() if k not in names})
        for each in inputs
    )


def _columns(names: Sequence[str]) -> str:
    quoted = ", ".join(map(repr, names))
    return f"The columns {quoted} have" if names[1:] else f"The column {quoted} has"


def _odd_label_warnings(inputs: Sequence[Input]) -> list[str]:
    """Name the cells that are not numbers, if most are: they turn all the labels into names."""
    cells = SpillList(
        (x, each.origin or each.source) for each in inputs for x in labels_of(each.fields)
    )
    odd = SpillList(x for x in cells if isinstance(x[0], str) and not MISSING_VALUE.fullmatch(x[0]))
    labels = {str(label) for label, _ in cells}
    is_padded = all(map(str.isdecimal, labels)) and len(set(map(len, labels))) == 1
    if not odd or 2 * len(odd) > len(cells) or is_padded:
        return []
    named = first_few([f"{label!r} ({where})" for label, where in odd[:3]], 3, len(odd))
    return [
        f"Most labels are numbers, but not {named}. Unless `classes` lists them, all labels "
        "are therefore sorted as names, and a number may not keep its value."
    ]
