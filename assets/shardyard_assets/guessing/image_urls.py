"""Guessing the entry for tables of URLs, without downloading any."""

import csv
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from shardyard_assets.guessing import image_listings
from shardyard_assets.inputs.split_names import split_in_cell
from shardyard_assets.inputs.walking import is_image, walk
from shardyard_assets.recipes.images.sources import arrow_files, extraction, folder_layout, listings
from shardyard_assets.recipes.images.sources.columns import (
    Columns,
    NoAnnotationError,
    normalized_name,
    split_column,
)
from shardyard_assets.recipes.images.sources.image_cells import hold_images
from shardyard_assets.recipes.images.sources.image_search import ImageIndex
from shardyard_assets.recipes.images.sources.listed_images import search_folder
from shardyard_assets.recipes.images.sources.request import SourceOptions, SourceRequest
from shardyard_assets.recipes.images.sources.spool import split_names
from shardyard_store.errors import SourceError

_URL = re.compile(r"\s*https?://", re.IGNORECASE)
_USUAL = re.compile(r"((image|img|photo|original)+(url|link)?|url|link)s?")
FAILING_URLS = 0.2
"""The `max_rejected` that a table of URLs starts with."""
_SUFFIXES = (".parquet", *listings.SUFFIXES, ".json")


class UrlTables(NamedTuple):
    splits: dict[str, str]
    params: dict[str, Any]
    warnings: tuple[str, ...]


def url_tables(request: SourceRequest, source: str) -> UrlTables | None:
    """Describe a source that has tables of URLs, and no images, archives or image columns."""
    files = request.contents[0]
    if any(is_image(name) or extraction.is_archive(name) for name in files):
        return None
    by_suffix = [[x for x in files if x.lower().endswith(suffix)] for suffix in _SUFFIXES]
    if not (tables := [request.folder / name for name in next(filter(None, by_suffix), [])]):
        return None
    if len(tables) < sum(map(len, by_suffix)):  # a build would read the others too
        source = _pattern(tables)
    first, given, rows = tables[0], request.options.url_column, []
    with suppress(SourceError, OSError, ValueError, csv.Error):  # another reading reports it
        rows = _rows(first, request)[:100]
    if not rows or not (column := given or _url_column(rows, first)):
        return None
    if not given and _names_local_images(first, request):
        return None
    names = list(dict.fromkeys(name for row in rows for name in row))
    params, warnings = _params(names, column, request.options, first)
    if header := _header_options(first, request).get("header"):
        params["header"] = header
    warnings.append(
        f"Some URLs usually fail, and each is a reject. The entry allows {FAILING_URLS:.0%}: set "
        "`max_rejected` to the share that you accept."
    )
    return UrlTables(_splits(tables, names, request, source), params, tuple(warnings))


def _rows(path: Path, request: SourceRequest) -> list[dict[str, Any]]:
    """Read the first rows of Parquet, or all rows of a text table if it has URLs."""
    if path.suffix.lower() == ".parquet":
        return arrow_files.first_rows(path)
    if not (found := _header_options(path, request)):
        return []
    options = request.options.model_copy(update=found)
    return [row for _, row in listings.read_table(path, replace(request, options=options))[1]]


def _header_options(path: Path, request: SourceRequest) -> dict[str, Any]:
    """The options for a text table of URLs: its URL column, or column names if it has no header."""
    rows = [] if path.suffix.lower() == ".parquet" else image_listings.first_rows(path, request)
    for above, row in pairwise([[], *rows]):
        if urls := [n for n, cell in enumerate(row) if _URL.match(cell)]:
            if len(above) > urls[0]:
                return {"image_column": above[urls[0]]}
            names = ["caption" if len(row) == 2 else f"column{n + 1}" for n in range(len(row))]
            names[urls[0]] = "url"
            return {"header": request.options.header or names}
    return {}


def _names_local_images(path: Path, request: SourceRequest) -> bool:
    if path.suffix.lower() == ".parquet":
        return False
    index = ImageIndex(walk(search_folder(path)).files)
    return image_listings.recognise(path, request, index, ()) is not None


def _url_column(rows: Sequence[dict[str, Any]], path: Path) -> str | None:
    cells = {name: [row.get(name) for row in rows] for name in rows[0]}
    found = [
        name
        for name, values in cells.items()
        if 2 * sum(isinstance(x, str) and bool(_URL.match(x)) for x in values) > len(values)
    ]
    others = [values for name, values in cells.items() if name not in found]
    if not found or any(hold_images(values) or any(map(_is_embedded, values)) for values in others):
        return None
    found = [name for name in found if hold_images(cells[name])] or found
    found = [name for name in found if _USUAL.fullmatch(normalized_name(name))] or found
    if len(found) > 1:
        raise SourceError(
            f"{path}: each of {', '.join(map(repr, found))} could be the images' URLs. "
            "Name one as `url_column`."
        )
    return found[0]


def _is_embedded(cell: object) -> bool:
    if isinstance(cell, list):
        return any(map(_is_embedded, cell))
    return isinstance(cell, bytes) or (isinstance(cell, dict) and "bytes" in cell)


def _params(
    names: list[str], column: str, options: SourceOptions, path: Path
) -> tuple[dict[str, Any], list[str]]:
    """The parameters that name the columns, and a warning if any was a choice."""
    options = options.model_copy(update={"image_column": column})
    try:
        columns = Columns.among(names, (), options, str(path))
    except NoAnnotationError as error:
        if options.implied_task:
            raise
        return {"url_column": column, "task": "none"}, [f"{error} The entry has `task: none`."]
    named = columns.params
    params, warnings = {"url_column": named.pop("image_column"), **named}, []
    if columns.label and columns.captions:
        params["task"] = "retrieval"
        del params["label_column"]
        warnings.append(f"{path} has both labels and captions. The entry has `task: retrieval`.")
    return params, warnings


def _splits(
    tables: list[Path], names: list[str], request: SourceRequest, source: str
) -> dict[str, str]:
    """Each split's source: by a column, or else by the names of the tables."""
    found: list[str] = []
    if column := split_column(names):
        for path in tables:
            if path.suffix.lower() == ".parquet":
                found += arrow_files.splits_in([path])
            else:
                found += split_names(
                    [(column, split_in_cell(row.get(column))) for row in _rows(path, request)]
                )
    by_name = folder_layout.by_split(tables, request.folder)
    if any(found) or len(by_name) == 1:
        return dict.fromkeys(list(filter(None, found)) or by_name, source)
    return {split: _pattern(paths) for split, paths in by_name.items()}


def _pattern(paths: Sequence[Path]) -> str:
    if len(paths) == 1:
        return str(paths[0])
    prefix = os.path.commonprefix(list(map(str, paths)))  # noqa: RUF071, a pattern ends mid-name
    return f"{prefix.rstrip('0123456789')}*{paths[0].suffix}"
