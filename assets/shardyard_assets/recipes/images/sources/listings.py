"""Listings: tables with a row for each image file, as CSV, TSV, JSON Lines or a JSON list."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from shardyard_assets.inputs.listing import Input, Listing
from shardyard_assets.inputs.split_names import (
    canonical_split,
    choose_rows,
    split_in_cell,
    split_in_name,
)
from shardyard_assets.inputs.walking import is_image, normalize_name
from shardyard_assets.recipes.images.sources import folder_names
from shardyard_assets.recipes.images.sources.arrow_files import read_parquet
from shardyard_assets.recipes.images.sources.columns import Columns, normalized_name, role_of
from shardyard_assets.recipes.images.sources.delimited import NotAListingError, read_delimited
from shardyard_assets.recipes.images.sources.json_files import read_values
from shardyard_assets.recipes.images.sources.labels import MISSING_VALUE, labels_of
from shardyard_assets.recipes.images.sources.listed_images import ListedImage, inputs_for
from shardyard_assets.recipes.images.sources.request import SourceOptions, SourceRequest
from shardyard_assets.recipes.images.sources.sampled_access import SampledAccess
from shardyard_assets.recipes.source_text import SET_ENCODING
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
    inputs = []
    files = {path: rows_by_split(path, request) for path in request.paths}
    counts: Counter[str] = Counter()
    for groups in files.values():
        counts.update({name: len(rows) for name, rows in groups.items()})
    chosen, facts = choose_rows(request.split, counts, request.title)
    for path, groups in files.items():
        if not (rows := groups.get(chosen) or groups.get("")):
            continue
        listed = [
            ListedImage(name, fields, f"{position} of {path.name}", problem)
            for name, fields, position, problem in rows
        ]
        folders = [split_in_name(path.stem) or request.split, path.stem]
        found = inputs_for(request, path, [each for each in listed if each.name], folders)
        if level := request.options.class_level:
            found = [_with_folder_as_label(each, level) for each in found]
        found += _rejects_without_file([each for each in listed if not each.name])
        prefix = "".join(
            f"{normalize_name(x)}/" for x in path.parent.relative_to(request.root).parts
        )
        inputs += [
            each._replace(key=safe_key(prefix[:-1]) + "/" + each.key, source=prefix + each.source)
            if prefix
            else each
            for each in found
        ]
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


def rows_by_split(path: Path, request: SourceRequest) -> dict[str, list[Any]]:
    """Each row's file name, fields, position and problem, by split; under '' if there are none."""
    options = request.options
    is_metadata = path.stem.lower() == "metadata"
    variant = ("listing", 4, options.for_columns(), options.header, is_metadata)

    def parse(table: Table) -> dict[str, list[Any]]:
        return _parse(table, path, options, is_metadata)

    if path.suffix.lower() == ".parquet":
        return dict(request.parsed(path, lambda: parse(_parquet_table(path)), *variant))
    groups = request.text.parsed(path, lambda x: parse(_text_table(x, path, options)), *variant)

    def count_labels(text: str) -> int:
        return _count_labels(parse(_text_table(_SPACE_IN_WORD.sub("\ue000", text), path, options)))

    # The byte of Windows-1252's no-break space is a letter elsewhere, and cells are trimmed.
    if str(path) in request.text.assumed and (
        request.text.parsed(path, count_labels, "labels", *variant) > _count_labels(groups)
    ):
        raise SourceError(
            f"{path} is not UTF-8, and two of its labels would become one if it were read as "
            f"Windows-1252. Save it as UTF-8, or {SET_ENCODING}."
        )
    return dict(groups)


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
    parse = partial(_text_table, path=path, options=options)
    variant = ("cells", 1, options.image_column, options.header)
    names, rows = request.text.parsed(path, parse, *variant, warn=warn)
    return names, rows


def _parquet_table(path: Path) -> Table:
    table = read_parquet(path)
    return table.column_names, [(f"row {n}", row) for n, row in enumerate(table.to_pylist())]


def _text_table(text: str, path: Path, options: SourceOptions) -> Table:
    if path.suffix.lower() not in _JSON_SUFFIXES:
        return read_delimited(text, path, options.image_column, options.header)
    values = [(f"line {line}", value) for line, value in read_values(text, path)]
    if len(values) == 1 and isinstance(values[0][1], list):
        values = [(f"entry {number}", value) for number, value in enumerate(values[0][1], 1)]
    spellings: dict[str, str] = {}
    rows = []
    for position, value in values:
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


def _parse(
    table: Table, path: Path, options: SourceOptions, is_metadata: bool
) -> dict[str, list[Any]]:
    names, rows = table
    if not rows:
        return {}
    if twice := [name for name, count in Counter(names).items() if count > 1 and role_of(name)]:
        raise SourceError(f"{path} has two columns named '{twice[0]}'. Rename or remove one.")
    columns = Columns.among(names, image_columns(rows), options, str(path))
    restore_types(path, rows, columns)
    groups: dict[str, list[Any]] = {}
    for position, row in rows:
        name = "" if row.get(columns.image) is None else str(row[columns.image]).strip()
        try:
            fields, problem = columns.fields(row), ""
        except SampleError as error:
            fields, problem = {}, str(error)
        split = ""
        if columns.split and not (split := split_in_cell(row.get(columns.split))):
            raise SourceError(f"{path}, {position} has no '{columns.split}'. Fill it in.")
        groups.setdefault(split, []).append((name, fields, position, problem))
    return _by_top_folder(groups[""]) if is_metadata and "" in groups else groups


def restore_types(path: Path, rows: Rows, columns: Columns) -> None:
    """Convert the numbers that a table of text holds as text, in place."""
    if columns.label:
        _restore_whole_numbers(rows, columns.label)
    if path.suffix.lower() not in (*_JSON_SUFFIXES, ".parquet"):
        columns.restore_types([row for _, row in rows])


def _restore_whole_numbers(rows: Rows, column: str) -> None:
    """Convert labels back to integers: pandas writes 1.0 if a cell is blank, NumPy 1.0e+00."""
    filled = [
        row for _, row in rows if row.get(column) and not MISSING_VALUE.fullmatch(str(row[column]))
    ]
    cells = [row[column] for row in filled]
    if all(isinstance(x, str) and _FLOAT.fullmatch(x) and float(x).is_integer() for x in cells):
        for row in filled:
            row[column] = int(float(row[column]))


def _by_top_folder(rows: list[Any]) -> dict[str, list[Any]]:
    """Split rows by top folder, since one Hugging Face `metadata` file may cover all splits."""
    groups: dict[str, list[Any]] = {}
    for row in rows:
        groups.setdefault(re.split(r"[\\/]", row[0].removeprefix("./"))[0], []).append(row)
    return groups if len(groups) > 1 and all(map(canonical_split, groups)) else {"": rows}


def _in_split_folder(inputs: list[Input], request: SourceRequest) -> Listing:
    """Keep the images in the requested split's folder, and those in none, such as missing ones."""
    folders = [each.source.split("/")[:-1] for each in inputs]
    splits = folder_names.split_folders({part for parts in folders for part in parts})
    names = [next((splits[x] for x in parts if x in splits), "") for parts in folders]
    chosen, facts = choose_rows(request.split, Counter(names), request.title)
    kept = [
        each if name else each._replace(problem=each.problem or "it lies in no split's folder")
        for each, name in zip(inputs, names, strict=True)
        if name in (chosen, "")
    ]
    return Listing(kept, facts=facts)


def _with_folder_as_label(sample: Input, level: int) -> Input:
    folders = sample.source.split("/")[:-1]
    if len(folders) < level:
        return sample._replace(problem=sample.problem or "it lies in no class folder")
    others = {name: value for name, value in sample.fields.items() if name != "labels"}
    return sample._replace(fields=others | {"label": folders[level - 1]})


def _count_labels(groups: dict[str, list[Any]]) -> int:
    return len({label for rows in groups.values() for row in rows for label in labels_of(row[1])})


def _rejects_without_file(listed: list[ListedImage]) -> list[Input]:
    """Rejects for rows that name no file. Their keys do not change when rows are reordered."""
    seen: Counter[str] = Counter()
    inputs = []
    for each in listed:
        annotation = {
            x: each.fields[x] for x in ("label", "labels", "captions") if x in each.fields
        }
        seen[digest := hash_json(annotation)[:12]] += 1
        key = f"no-file-{digest}-{seen[digest]}"
        inputs.append(Input(key, key, problem="the row names no image file", origin=each.origin))
    return inputs
