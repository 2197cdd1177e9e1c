"""Reading CSV and TSV listings with the `csv` module, after finding the header and the separator.

`csv.Sniffer` cannot find them: it is misled by title rows, and by the punctuation in captions.
"""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from shardyard_assets.inputs.walking import IMAGE_SUFFIXES, is_image
from shardyard_assets.recipes.images.sources.columns import normalized_name, role_of
from shardyard_assets.spilling.containers import SpillList
from shardyard_store.errors import SourceError

_SEPARATORS = ",\t;|"
_MAX_HEADER_LINE = 50
_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")
_IMAGE_SUFFIX = "(?:" + "|".join(map(re.escape, sorted(IMAGE_SUFFIXES))) + ")"


class NotAListingError(SourceError):
    """The file does not look like a list of images, and may be unrelated to the dataset."""


class _Header(NamedTuple):
    """A row that could be the header. Of several, the one that compares greatest is chosen."""

    names_image_column: bool
    known_columns: int
    line: int
    width: int
    separator: str
    names: list[str]


def read_delimited(
    text: str, path: Path, image_column: str | None, names: Sequence[str] | None = None
) -> tuple[list[str], Sequence[tuple[str, dict[str, str]]]]:
    """Return the column names, and each row's position (`line 3`) with its cells by column.

    `names` are those of the columns if the file has no header row.
    """
    lines = lines_of(text)
    candidates = (each for s in _SEPARATORS for each in _possible_headers(lines, s, image_column))
    if header := max(candidates, key=lambda each: each[:4], default=None):
        lines = lines[header.line - 1 :]  # a title may hold unbalanced quotes
    elif names:
        separator, lines = with_separator(lines)
        header = _Header(True, 0, 1, len(names), separator, list(names))
    else:
        raise NotAListingError(
            f"{path} has no header row that names a column of images. Begin it with a row such "
            "as `file_name,label`, with commas, tabs, semicolons or bars between the columns. Or "
            "in the dataset's `params`, name that column as `image_column`, or all as `header`. "
            "For images at URLs, set `url_column`."
        )
    try:
        return header.names, _rows(lines, header, path, quoted=True)
    except SourceError:
        # Most programs write TSV without quoting, and leave a caption's own quotes as they are.
        tabs = len(header.names) - 1
        if header.separator != "\t" or any(x.count("\t") != tabs for x in lines if x.strip()):
            raise
        return header.names, _rows(lines, header, path, quoted=False)


def lines_of(text: str) -> Sequence[str]:
    """The lines with their ends. `io.StringIO` would copy the text, at four bytes a character."""
    return SpillList(x[0] for x in _LINE.finditer(text, 0, len(text) - text.endswith("\x1a")))


def with_separator(lines: Sequence[str]) -> tuple[str, Sequence[str]]:
    """Find the separator without a header's help: the one that the most lines hold.

    If most hold none, spaces separate the cells, and the lines are returned with tabs for them.
    """
    first = [line for line in lines[:_MAX_HEADER_LINE] if line.strip()]
    counts = {each: sum(each in line for line in first) for each in "\t,;|"}
    separator = max(counts, key=counts.__getitem__)
    if 2 * counts[separator] > len(first):
        return separator, lines
    cell = re.compile(
        rf"^\D.*?{_IMAGE_SUFFIX}(?=\s|$)|\S+", re.IGNORECASE
    )  # a name may hold spaces
    return "\t", SpillList("\t".join(cell.findall(line.strip())) + "\n" for line in lines)


def _possible_headers(
    lines: Sequence[str], separator: str, image_column: str | None
) -> Iterator[_Header]:
    """Yield the rows with known column names, and the last row before the first image."""
    previous = None
    for number, line in enumerate(lines[:_MAX_HEADER_LINE], 1):
        try:
            [row] = csv.reader([line], delimiter=separator, skipinitialspace=True)
        except csv.Error:
            continue
        cells = [each.strip() for each in row]
        if any(map(is_image, cells)):
            if previous and len(previous.names) >= len(cells) > 1:
                yield previous
            return
        if not any(cells):
            continue
        previous = _Header(False, 0, number, sum(map(bool, cells)), separator, cells)
        roles = set(map(role_of, cells)) - {None}
        is_named = bool(
            image_column and normalized_name(image_column) in map(normalized_name, cells)
        )
        has_image = is_named or "image" in roles
        if len(cells) > 1 and (has_image or len(roles) > 1):
            yield previous._replace(names_image_column=has_image, known_columns=len(roles))
        elif has_image and not any(each in cells[0] for each in _SEPARATORS):
            yield previous  # a single column, which `file;name` is not, though `file_name` is


def _rows(
    lines: Iterable[str], header: _Header, path: Path, *, quoted: bool
) -> Sequence[tuple[str, dict[str, str]]]:
    names, separator = header.names, header.separator
    escaped = re.escape(separator)
    # A cell that holds another image's row: two stray quotes have paired up across lines.
    holds_row = re.compile(
        rf"[\r\n][^\r\n]*{_IMAGE_SUFFIX}{escaped}|[\r\n].*{escaped}.*{_IMAGE_SUFFIX}$", re.I
    )
    if quoted:  # the strict parser refuses spaces after a closing quote
        padding = re.compile(rf'" +(?={escaped}|[\r\n]*$)')
        lines = (line if '""' in line else padding.sub('"', line) for line in lines)
    reader = csv.reader(
        lines,
        delimiter=separator,
        skipinitialspace=True,
        strict=True,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
    )
    rows: SpillList[tuple[str, dict[str, str]]] = SpillList()
    number = header.line
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells[len(names) :]):
                raise SourceError(
                    f"{path}, line {number} has {len(cells)} cells, and the header has "
                    f"{len(names)}. Put double quotes around each cell that holds {separator!r}."
                )
            if any(map(holds_row.search, row)):
                raise csv.Error("a quote that opens here includes the rows below")
            if any(cells) and cells != names:
                rows.append((f"line {number}", dict(zip(names, cells, strict=False))))
            number = header.line + reader.line_num
    except csv.Error as error:
        raise SourceError(
            f"{path}, line {number}: its quotes do not pair up ({error}). Put double quotes "
            "around the whole cell, and double each one inside it."
        ) from None
    return rows
