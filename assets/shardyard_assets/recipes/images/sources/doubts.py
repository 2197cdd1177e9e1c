"""Warnings about a source that can be read as the catalog says, but may be meant otherwise."""

import heapq
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path

from shardyard_assets.inputs.listing import WARN_IF_ALL, Listing, SplitSource
from shardyard_assets.inputs.split_names import split_in_name
from shardyard_assets.inputs.walking import source_file, visible_entries
from shardyard_assets.messages import some_of
from shardyard_assets.recipes.images.sources import folder_layout, folder_names, listings
from shardyard_assets.recipes.images.sources.folder_names import split_kind
from shardyard_assets.recipes.images.sources.labels import fields_of, labels_of
from shardyard_assets.recipes.images.sources.request import SourceOptions, SourceRequest
from shardyard_assets.spilling.containers import SpillList, column, distinct
from shardyard_store.errors import SourceError
from shardyard_store.io.lfs import POINTER, is_pointer_file

_TABLES = (*listings.SUFFIXES, ".json", ".txt")
_MAX_TABLE_BYTES = 100_000_000
_MAX_TABLES = 20
_LOST_CHARACTERS = re.compile(r"\?\?|\ufffd")
_NUMBERING = re.compile(r"(?<![a-z])[0-9a-f]{8,}|(?<!^n)(?<![0-9])[0-9]+")
"""The hash or number in a shard's name. ImageNet's `n01440764` is a class."""


def about_samples(source: SplitSource, options: SourceOptions, listing: Listing) -> Iterator[str]:
    """Warn of test images in train, and of labels whose characters were lost in saving."""
    if split_kind(source.split) == "train" and "division" not in listing.facts:
        counts = Counter(name.rpartition("/")[0] for name in column(listing.inputs, "source"))
        parts = {path: path.split("/") for path in counts}
        if options.class_level:  # the user has confirmed these
            for each in parts.values():
                del each[options.class_level - 1 : options.class_level]
        splits = folder_names.splits_among({part for each in parts.values() for part in each})
        held_out = {name for name, split in splits.items() if split.kind != "train"}
        if count := sum(counts[path] for path in counts if held_out.intersection(parts[path])):
            yield (
                f"Test or validation images enter '{source.split}': {count:,} of those in "
                f"{source.location} lie in {some_of(held_out)}. Give each split its own `source`."
            )
    labels = {
        x for each in fields_of(listing.inputs) for x in labels_of(each) if isinstance(x, str)
    }
    if lost := set(filter(_LOST_CHARACTERS.search, labels)):
        yield (
            f"Labels in {source.location} have lost characters to an encoding that lacks them, so "
            f"classes may have merged: {some_of(lost)}. Save the original again as UTF-8."
        )


def joined_files(request: SourceRequest, listing: Listing) -> Iterator[str]:
    """Warn if a folder's tables or tars, read as one split, are named like more than shards."""
    if len(request.paths) < 2 or "division" in listing.facts:
        return
    names = [path.relative_to(request.root).as_posix() for path in request.paths]
    kinds = {name: split_kind(split_in_name(name) or "") for name in names}
    held_out = [name for name in names if kinds[name] in ("val", "test")]
    series = {_NUMBERING.sub("#", name): name for name in reversed(names)}
    if held_out and split_kind(request.split) == "train":
        yield (
            f"Test or validation images enter '{request.split}', from {some_of(held_out)} in "
            f"{request.root}. Give each split its own `source`, as a pattern."
        )
    elif len(series) > 1 and not re.search(r"[*?{\[]", request.source.source):
        yield (
            f"Files in {request.root} that are named like different subsets or classes are read "
            f"as one, and their names are no labels: {some_of(series.values())}. To choose among "
            "them or to confirm this, write `source` as a pattern."
        )


def unread_tables(request: SourceRequest, listing: Listing) -> Iterator[str]:
    """Warn of tables in or beside a folder of images that may hold annotations for them."""
    folder = request.folder
    for name in request.contents[0]:
        if "/" not in name and name.endswith(listings.SUFFIXES) and is_pointer_file(folder / name):
            yield f"{folder / name} is {POINTER}."
    if request.options.task or split_kind(request.split) == "test" or not listing.inputs:
        return
    if any(labels_of(each) or "captions" in each for each in fields_of(listing.inputs)):
        return
    probes = listing.inputs[:: len(listing.inputs) // 20 + 1]
    stems = sorted({Path(each.source).stem for each in probes})

    def names_most(text: str) -> bool:
        return 2 * sum(bool(re.search(rf"{re.escape(x)}\b", text)) for x in stems) > len(stems)

    for path in _tables_near(request):
        with suppress(SourceError):  # it may be no part of the dataset
            if source_file(path).size < _MAX_TABLE_BYTES and request.text.parsed(
                path, names_most, "names images", 1, stems, warn=False
            ):
                yield (
                    f"The images in {folder} have no labels or captions, and {path}, which names "
                    "them, is not read. Name it as the `source`, or set `task: none` in the "
                    "dataset's `params`."
                )


def unused_key_column(request: SourceRequest) -> Iterator[str]:
    """Warn of `key_column` for a source of image files, whose keys are always their names."""
    if name := request.options.key_column:
        yield (
            f"`key_column` is '{name}', but the keys of image files are their names. It applies "
            "to Parquet, Arrow, tars, tables of URLs and Python's dicts."
        )


def with_unused_label_column(bare: Listing, listing: Listing, request: SourceRequest) -> Listing:
    """Note a `label_column` that labels no image. `bare` is the listing without JSON files."""

    def has_labels(each: Listing) -> bool:
        return any(map(labels_of, fields_of(each.inputs)))

    if not (name := request.options.label_column) or has_labels(listing) > has_labels(bare):
        return listing
    warning = (
        f"`label_column` is '{name}', but no label is read from such a column. Name the table "
        "that has it as the `source`, or remove it from the dataset's `params`."
    )
    return replace(listing, facts={**listing.facts, WARN_IF_ALL: warning})


def each_kind_first(names: Sequence[str]) -> Sequence[str]:
    """Order skipped files so that the few that a warning names are of the rarest suffixes."""
    counts: Counter[str] = Counter()
    first: dict[str, str] = {}
    for name in names:
        counts[suffix := name.rpartition(".")[2].lower()] += 1
        first.setdefault(suffix, name)
    leading = [first[suffix] for suffix in sorted(first, key=lambda x: (counts[x], first[x]))]
    return distinct(SpillList(chain(leading, names)))


def _tables_near(request: SourceRequest) -> list[Path]:
    """The tables in the folder, and above it as far as the folders only wrap it."""
    folders = [request.folder]
    while len(folders) < 3 and folders[-1] != request.unpacked_to:
        if not folder_names.is_generic(folders[-1].name):
            break
        folders.append(folders[-1].parent)
    tables = []
    for folder in folders:
        with suppress(SourceError):
            names = (x.name for x in visible_entries(folder) if x.name.lower().endswith(_TABLES))
            likely = (
                name
                for name in names
                if not folder_layout.is_submission(name)
                and split_kind(name.rpartition(".")[0]) in (None, split_kind(request.split))
            )
            tables += [folder / name for name in heapq.nsmallest(_MAX_TABLES, likely)]
    return tables
