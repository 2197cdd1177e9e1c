"""Guessing which tables in a folder list its images, and what their columns hold."""

import csv
import posixpath
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice, takewhile
from pathlib import Path
from typing import Any

from shardyard_assets.inputs.split_names import split_in_cell
from shardyard_assets.inputs.walking import is_image
from shardyard_assets.recipes.images.sources import delimited, folder_layout, listings
from shardyard_assets.recipes.images.sources.columns import role_of, split_column
from shardyard_assets.recipes.images.sources.folder_names import short_name, splits_among
from shardyard_assets.recipes.images.sources.image_search import ImageIndex
from shardyard_assets.recipes.images.sources.request import SourceRequest
from shardyard_store.errors import SourceError
from shardyard_store.io.text import decode

_SUFFIXES = (*listings.SUFFIXES, ".json", ".txt")
_MAX_TABLES_IN_FOLDER = 20
_MAX_TABLES = 100
_HEAD_BYTES, _HEAD_ROWS = 1 << 16, 200
_CAPTION_WORDS = 4
_FRACTION = re.compile(r"-?\d*\.\d*[1-9]\d*")
_NO_ANNOTATION = re.compile(
    r"|index|unnamed.*|width|height|url|licen[cs]e|.*(fold|split|partition)|is.?(train|val|test).*",
    re.IGNORECASE,
)
_OF_ALL_SPLITS = re.compile(r"partition|train.*test", re.IGNORECASE)
"""Matches the name of a table that divides all images, such as `list_eval_partition`."""


@dataclass(frozen=True)
class FoundListing:
    path: Path
    splits: list[str]
    """The values of its split column."""
    names: list[str]
    """The images that it names, as it spells them."""
    params: dict[str, Any] = field(default_factory=dict)
    """What a build must be told in order to read it."""
    is_annotated: bool = False
    labels: frozenset[str] = frozenset()

    @property
    def is_plain(self) -> bool:
        """Whether it has a header row, and whole file names."""
        return not self.params.keys() & {"image_column", "header"}


def tables_among(files: Sequence[str]) -> list[str]:
    """The files that may be listings: not those beside an image, or in a folder of many."""
    stems = {x for name in files if is_image(name) for x in (name, name.rpartition(".")[0])}
    tables = [
        name
        for name in files
        if (name.lower().endswith(_SUFFIXES) or folder_layout.is_metadata(name))
        and name.rpartition(".")[0] not in stems
        and not folder_layout.is_submission(name)
    ]
    counts = Counter(map(posixpath.dirname, tables))
    tables = [name for name in tables if counts[posixpath.dirname(name)] <= _MAX_TABLES_IN_FOLDER]
    # A table for each class, as Tiny ImageNet's boxes, must not crowd out that of a split.
    siblings = Counter(posixpath.dirname(folder) for folder in counts)
    tables.sort(key=lambda x: (x.count("/"), siblings[posixpath.dirname(posixpath.dirname(x))]))
    return tables[:_MAX_TABLES]


def split_of(name: str) -> str:
    """The split that a table's relative name gives it: by its stem, or else by its folder."""
    *folders, stem = name.rpartition(".")[0].split("/")
    words = [] if _OF_ALL_SPLITS.search(stem) else re.split(r"[\W_]+", stem)
    for part in (stem, *words, *folders[::-1]):
        if found := splits_among([part]):
            return short_name(found[part].word)
    return ""


def read_plain(path: Path, request: SourceRequest, classes: Collection[str] = ()) -> FoundListing:
    """Describe a listing that a build can read as it is. Raises SourceError if it is faulty."""
    table = listings.read_table(path, request)
    image = request.options.image_column or next(iter(listings.image_columns(table[1])), "")
    found = _described(path, table, image, classes)
    if not found.splits and folder_layout.is_metadata(path.name):
        with suppress(SourceError):  # trying the entry reports it
            return replace(found, splits=list(filter(None, listings.rows_by_split(path, request))))
    return found


def recognise(
    path: Path, request: SourceRequest, index: ImageIndex, classes: Collection[str]
) -> FoundListing | None:
    """Describe a table of ids, or one with no header row, if it names the images of `index`."""
    with suppress(SourceError, OSError, ValueError, csv.Error):  # it may be no part of the dataset
        for params in _ways_to_read(path, request, index):
            options = request.options.model_copy(update=params)
            table = listings.read_table(path, replace(request, options=options))
            found = _described(path, table, params.get("image_column", "image"), classes)
            if "header" not in params:
                return replace(found, params=params | found.params)
            roles = {name: key.removesuffix("_column") for key, name in found.params.items()}
            return replace(found, params={"header": [roles.get(x, x) for x in params["header"]]})
    return None


def _ways_to_read(
    path: Path, request: SourceRequest, index: ImageIndex
) -> Iterator[dict[str, Any]]:
    """Yield the parameters that name the column with the most images, if there is one."""
    rows = first_rows(path, request)
    width = Counter(map(len, rows)).most_common(1)[0][0] if rows else 0
    rows = [row for row in rows if len(row) == width]
    columns, scores = list(zip(*rows, strict=True)), []
    for number, column in enumerate(columns):
        cells = set(column)
        found = sum(bool(cell and index.matches(cell)) for cell in cells)
        if 2 * found >= len(cells) and found:
            scores.append((found, role_of(column[0]) in ("image", "key"), bool(column[0]), -number))
    if not scores:
        return
    number = -max(scores)[-1]
    # The header is the last row above the images, since a title may come before it.
    above = list(takewhile(lambda x: not (index.matches(x) or is_image(x)), columns[number]))
    if names := list(filter(None, above)):
        yield {"image_column": next((x for x in names if role_of(x)), names[-1])}
    elif not above:
        yield {"header": ["image" if n == number else f"column{n + 1}" for n in range(width)]}


def first_rows(path: Path, request: SourceRequest) -> list[list[str]]:
    """The cells of a table's first rows, its header row included."""
    with open(path, "rb") as file:
        head = file.read(_HEAD_BYTES)
    if path.suffix.lower() in (".json", ".jsonl", ".ndjson"):
        if path.suffix.lower() == ".json" and b"[" not in head.partition(b"{")[0]:
            return []
        names, rows = listings.read_table(path, request)
        return [names, *([str(row.get(x, "")) for x in names] for _, row in rows[:_HEAD_ROWS])]
    if len(head) == _HEAD_BYTES and b"\0" not in head:
        head = head.rpartition(b"\n")[0]
    separator, lines = delimited.with_separator(
        delimited.lines_of(decode(head, request.options.encoding).text)
    )
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    return [[cell.strip() for cell in row] for row in islice(reader, _HEAD_ROWS) if any(row)]


def _described(
    path: Path, table: listings.Table, image: str, classes: Collection[str]
) -> FoundListing:
    names, rows = table

    def cells(column: str) -> list[str]:
        values = (row.get(column) for _, row in rows)
        return [text for x in values if x is not None and (text := str(x).strip())]

    column = split_column(names)
    splits = list(dict.fromkeys(map(split_in_cell, cells(column)))) if column else []
    found = FoundListing(path, splits, cells(image))
    others = [name for name in names if name != image]
    if usual := [name for name in others if role_of(name) in ("label", "caption")]:
        labels = [x for name in usual if role_of(name) == "label" for x in cells(name)]
        return replace(found, is_annotated=True, labels=frozenset(labels))
    unknown = {x: cells(x) for x in others if not role_of(x) and not _NO_ANNOTATION.fullmatch(x)}
    unknown = {name: values for name, values in unknown.items() if values}
    of_classes = [name for name, values in unknown.items() if set(values) <= set(classes)]
    of_text = [name for name, values in unknown.items() if _are_sentences(values)]
    if len(of_classes) != 1 and len(of_text) == 1:
        return replace(found, params={"caption_column": of_text[0]}, is_annotated=True)
    candidates = of_classes or list(unknown)
    if len(candidates) != 1 or any(map(_FRACTION.fullmatch, unknown[candidates[0]])):
        return found
    params, labels = {"label_column": candidates[0]}, unknown[candidates[0]]
    return replace(found, params=params, is_annotated=True, labels=frozenset(labels))


def _are_sentences(cells: list[str]) -> bool:
    words = sum(word.strip(".,").isalpha() for cell in cells for word in cell.split())
    return words >= _CAPTION_WORDS * len(cells)
