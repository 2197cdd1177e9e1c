"""Listings: tables with a row for each image file, as CSV, TSV, JSON Lines or a JSON list."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from shardyard_assets.inputs.listing import Input, Listing
from shardyard_assets.inputs.split_names import (
    canonical_split,
    choose_rows,
    split_in_cell,
    split_in_name,
)
from shardyard_assets.inputs.walking import is_image, normalize_name, source_file
from shardyard_assets.recipes.images.sources import folder_names
from shardyard_assets.recipes.images.sources.arrow_files import read_parquet
from shardyard_assets.recipes.images.sources.columns import NOTES, Columns, normalized_name, role_of
from shardyard_assets.recipes.images.sources.delimited import NotAListingError, read_delimited
from shardyard_assets.recipes.images.sources.json_files import read_values
from shardyard_assets.recipes.images.sources.labels import MISSING_VALUE, labels_of
from shardyard_assets.recipes.images.sources.listed_images import ListedImage, inputs_for
from shardyard_assets.recipes.images.sources.metadata import local_numbers, type_restorer
from shardyard_assets.recipes.images.sources.request import SourceOptions, SourceRequest
from shardyard_assets.recipes.images.sources.sampled_access import SampledAccess
from shardyard_assets.recipes.source_text import SET_ENCODING
from shardyard_assets.spilling.containers import SpillDict, SpillList, by_first_cell
from shardyard_store.errors import SampleError, SourceError
from shardyard_store.formats.tar.writer import safe_key
from shardyard_store.hashing import hash_json

SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson")
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_FLOAT = re.compile(r"-?\d+\.0|-?\d(\.\d+)?[eE]\+\d\d")
_SPACE_IN_WORD = re.compile(r"(?<=[^\x00-\x7f])\xa0|\xa0(?=[^\x00-\x7f])")

Rows = Sequence[tuple[str, dict[str, Any]]]
"""Each row's position in the file, such as `line 3`, and its cells by column."""
Table = tuple[list[str], Rows]
"""The column names, and the rows."""


def list_samples(request: SourceRequest) -> Listing:
    inputs: SpillList[Input] = SpillList()
    every_row: SpillList[Any] = SpillList()
    files = {
        path: {name: every_row.add(rows) for name, rows in rows_by_split(path, request).items()}
        for path in request.paths
    }
    counts: Counter[str] = Counter()
    for groups in files.values():
        counts.update({name: len(rows) for name, rows in groups.items()})
    chosen, facts = choose_rows(request.split, counts, request.title)
    for path, groups in files.items():
        if not (rows := groups.get(chosen) or groups.get("")):
            continue
        listed: SpillList[ListedImage] = SpillList()
        nameless: SpillList[ListedImage] = SpillList()
        for name, fields, position, problem in rows:
            row = ListedImage(name, fields, f"{position} of {path.name}", problem)
            (listed if name else nameless).append(row)
        folders = [split_in_name(path.stem) or request.split, path.stem]
        found: Iterable[Input] = inputs_for(request, path, listed, folders)
        if level := request.options.class_level:
            found = (_with_folder_as_label(each, level) for each in found)
        prefix = "".join(
            f"{normalize_name(x)}/" for x in path.parent.relative_to(request.root).parts
        )
        inputs.extend(
            each._replace(key=safe_key(prefix[:-1]) + "/" + each.key, source=prefix + each.source)
            if prefix
            else each
            for each in chain(found, _rejects_without_file(nameless))
        )
    listing = Listing(inputs, facts=facts)
    if request.options.split_by_folder:
        listing = _in_split_folder(inputs, request)
    if isinstance(request.access, SampledAccess):  # only `init` needs them
        columns = [_columns_of(path, request).params for path in files if files[path]]
        listing = replace(listing, facts={**listing.facts, "columns": columns})
    return listing


def _columns_of(path: Path, request: SourceRequest) -> Columns:
    names, rows = read_table(path, request)
    return Columns.among(names, image_columns(rows), request.options, str(path))


def rows_by_split(path: Path, request: SourceRequest) -> dict[str, Sequence[Any]]:
    """Each row's file name, fields, position and problem, by split; under '' if there are none."""
    options = request.options
    is_metadata = path.stem.lower() == "metadata"
    variant = ("listing", 4, options.for_columns(), options.header, is_metadata)

    def parse(table: Table) -> Sequence[Any]:
        return _parse(table, path, options, is_metadata)

    if path.suffix.lower() == ".parquet":
        cache, file = request.access.cache, source_file(path)
        return by_first_cell(cache.parsed_rows(file, lambda: parse(_parquet_table(path)), *variant))
    rows = request.text.parsed_rows(path, lambda x: parse(_text_table(x, path, options)), *variant)

    def count_labels(text: str) -> int:
        return _count_labels(parse(_text_table(_SPACE_IN_WORD.sub("\ue000", text), path, options)))

    # The byte of Windows-1252's no-break space is a letter elsewhere, and cells are trimmed.
    if str(path) in request.text.assumed and (
        request.text.parsed(path, count_labels, "labels", *variant) > _count_labels(rows)
    ):
        raise SourceError(
            f"{path} is not UTF-8, and two of its labels would become one if it were read as "
            f"Windows-1252. Save it as UTF-8, or {SET_ENCODING}."
        )
    return by_first_cell(rows)


def is_listing(path: Path, request: SourceRequest) -> bool:
    """Whether a text table found in a folder lists images."""
    options = request.options

    def names_images(text: str) -> bool:
        try:
            _, rows = _text_table(text, path, options.model_copy(update={"header": None}))
        except NotAListingError:
            return False
        return bool(options.image_column or image_columns(rows))

    variant = ("is listing", 1, options.image_column)
    return bool(request.text.parsed(path, names_images, *variant, warn=False))


def read_table(path: Path, request: SourceRequest, *, warn: bool = False) -> Table:
    """A listing's cells, before any is interpreted."""
    if path.suffix.lower() == ".parquet":
        return _parquet_table(path)
    options = request.options

    def parse(text: str) -> Iterable[Any]:
        names, rows = _text_table(text, path, options)
        return chain([names], rows)

    variant = ("cells", 1, options.image_column, options.header)
    found = request.text.parsed_rows(path, parse, *variant, warn=warn)
    return found[0], found[1:]


def _parquet_table(path: Path) -> Table:
    names, rows = read_parquet(path)
    return names, SpillList((f"row {n}", row) for n, row in enumerate(rows))


def _text_table(text: str, path: Path, options: SourceOptions) -> Table:
    if path.suffix.lower() not in _JSON_SUFFIXES:
        return read_delimited(text, path, options.image_column, options.header)
    values = read_values(text, path)
    numbered = ((f"line {line}", value) for line, value in values)
    if len(values) == 1 and isinstance(values[0][1], list):
        numbered = ((f"entry {number}", value) for number, value in enumerate(values[0][1], 1))
    spellings: dict[str, str] = {}
    rows: SpillList[tuple[str, dict[str, Any]]] = SpillList()
    for position, value in numbered:
        if not isinstance(value, dict):
            raise NotAListingError(
                f"{path}, {position} should be an object, with the image's file name."
            )
        rows.append(
            (position, {spellings.setdefault(normalized_name(k), k): v for k, v in value.items()})
        )
    return list(spellings.values()), rows


def image_columns(rows: Rows) -> list[str]:
    """The columns in which most cells are the names of images."""
    first = [row for _, row in rows[:100]]
    counts = Counter(
        name
        for row in first
        for name, cell in row.items()
        if isinstance(cell, str) and is_image(cell.strip()) and "://" not in cell
    )
    return [name for name, count in counts.items() if 2 * count >= len(first)]


def _parse(table: Table, path: Path, options: SourceOptions, is_metadata: bool) -> Sequence[Any]:
    """Each row's split, file name, fields, position and problem."""
    names, rows = table
    if not rows:
        return ()
    if twice := [name for name, count in Counter(names).items() if count > 1 and role_of(name)]:
        raise SourceError(f"{path} has two columns named '{twice[0]}'. Rename or remove one.")
    columns = Columns.among(names, image_columns(rows), options, str(path))
    parsed: SpillList[Any] = SpillList()
    fields_in = field_reader(path, rows, columns)
    for position, row in with_types_restored(path, rows, columns):
        name = "" if row.get(columns.image) is None else str(row[columns.image]).strip()
        try:
            fields, problem = fields_in(row), ""
        except SampleError as error:
            fields, problem = {}, str(error)
        split = ""
        if columns.split and not (split := split_in_cell(row.get(columns.split))):
            raise SourceError(f"{path}, {position} has no '{columns.split}'. Fill it in.")
        parsed.append((split, name, fields, position, problem))
    return _by_top_folder(parsed) if is_metadata and not columns.split else parsed


def with_types_restored(
    path: Path, rows: Rows, columns: Columns
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Convert the numbers that a table of text holds as text."""
    restore = type_restorer((row for _, row in rows), _untyped(path, columns))
    label = columns.label or ""

    def has_label(row: dict[str, Any]) -> bool:
        return bool(label and row.get(label) and not MISSING_VALUE.fullmatch(str(row[label])))

    # pandas writes the label 1 as 1.0 if another cell is blank, and NumPy as 1.0e+00.
    cells = (row[label] for _, row in (rows if label else ()) if has_label(row))
    are_whole = all(
        isinstance(x, str) and _FLOAT.fullmatch(x) and float(x).is_integer() for x in cells
    )
    for position, row in rows:
        row = restore(row)
        if are_whole and has_label(row):
            row[label] = int(float(row[label]))
        yield position, row


def field_reader(
    path: Path, rows: Rows, columns: Columns
) -> Callable[[dict[str, Any]], dict[str, Any]]:
    """`columns.fields`, with a note of each column whose numbers stay text."""
    examples = local_numbers((row for _, row in rows), _untyped(path, columns))
    notes = [("local numbers", f"{name!r} (such as {cell!r})") for name, cell in examples.items()]

    def with_notes(row: dict[str, Any]) -> dict[str, Any]:
        return (fields := columns.fields(row)) | {NOTES: [*fields.get(NOTES, ()), *notes]}

    return with_notes if notes else columns.fields


def _untyped(path: Path, columns: Columns) -> Sequence[str]:
    """The columns of metadata whose cells are text whatever they hold."""
    is_typed = path.suffix.lower() in (*_JSON_SUFFIXES, ".parquet")
    return () if is_typed else columns.metadata_names


def _by_top_folder(rows: Sequence[Any]) -> Sequence[Any]:
    """Split rows by top folder, since one Hugging Face `metadata` file may cover all splits."""

    def top(row: Sequence[Any]) -> str:
        return re.split(r"[\\/]", str(row[1]).removeprefix("./"))[0]

    if not all(canonical_split(top(row)) for row in rows) or len(set(map(top, rows))) < 2:
        return rows
    return SpillList((top(row), *row[1:]) for row in rows)


def _in_split_folder(inputs: Sequence[Input], request: SourceRequest) -> Listing:
    """Keep the images in the requested split's folder, and those in none, such as missing ones."""
    folders = SpillList(each.source.split("/")[:-1] for each in inputs)
    splits = folder_names.split_folders({part for parts in folders for part in parts})
    names = SpillList(next((splits[x] for x in parts if x in splits), "") for parts in folders)
    chosen, facts = choose_rows(request.split, Counter(names), request.title)
    kept = SpillList(
        each if name else each._replace(problem=each.problem or "it lies in no split's folder")
        for each, name in zip(inputs, names, strict=True)
        if name in (chosen, "")
    )
    return Listing(kept, facts=facts)


def _with_folder_as_label(sample: Input, level: int) -> Input:
    folders = sample.source.split("/")[:-1]
    if len(folders) < level:
        return sample._replace(problem=sample.problem or "it lies in no class folder")
    others = {name: value for name, value in sample.fields.items() if name != "labels"}
    return sample._replace(fields=others | {"label": folders[level - 1]})


def _count_labels(rows: Iterable[Any]) -> int:
    return len({label for row in rows for label in labels_of(row[2])})


def _rejects_without_file(listed: Iterable[ListedImage]) -> Iterator[Input]:
    """Rejects for rows that name no file. Their keys do not change when rows are reordered."""
    seen: SpillDict[int] = SpillDict()
    for each in listed:
        annotation = {
            x: each.fields[x] for x in ("label", "labels", "captions") if x in each.fields
        }
        digest = hash_json(annotation)[:12]
        seen[digest] = count = seen.get(digest, 0) + 1
        key = f"no-file-{digest}-{count}"
        yield Input(key, key, problem="the row names no image file", origin=each.origin)
