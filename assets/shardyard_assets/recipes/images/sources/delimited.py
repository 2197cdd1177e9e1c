"""CSV and TSV files as people and spreadsheets save them."""

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from shardyard_assets.inputs.walking import IMAGE_SUFFIXES, is_image
from shardyard_assets.recipes.images.sources.columns import role_of, simplified
from shardyard_store.errors import SourceError

_SEPARATORS = ",\t;|"
_LOOKED_AT = 50
_IMAGE_NAME = "(?:" + "|".join(map(re.escape, sorted(IMAGE_SUFFIXES))) + ")"


class NoListing(SourceError):
    """The file may be about something else altogether."""


@dataclass(frozen=True)
class _Header:
    separator: str
    line: int
    names: list[str]


def read_delimited(
    text: str, path: Path, image_column: str | None
) -> tuple[list[str], list[tuple[str, dict[str, str]]]]:
    """The columns' names, and each row with its place."""
    text = text.removesuffix("\x1a")
    header = _find_header(text, path, image_column)
    # A title may hold any quotes, so it is never parsed.
    lines = list(islice(io.StringIO(text, newline=""), header.line - 1, None))
    try:
        rows = _rows(lines, header, path, csv.QUOTE_MINIMAL)
    except SourceError:
        # Most programs write tabs without quoting, and leave a caption's own quotes as they are.
        width = len(header.names) - 1
        if header.separator != "\t" or any(x.count("\t") != width for x in lines if x.strip()):
            raise
        rows = _rows(lines, header, path, csv.QUOTE_NONE)
    return header.names, rows


def _find_header(text: str, path: Path, image_column: str | None) -> _Header:
    lines = list(islice(io.StringIO(text, newline=""), _LOOKED_AT))
    found = [each for sign in _SEPARATORS for each in _headers(lines, sign, image_column)]
    if not found:
        raise NoListing(
            f"{path} has no header row that names a column of images. Begin it with a row such "
            "as `file_name,label`, with commas, tabs, semicolons or bars between the columns."
        )
    return max(found, key=lambda each: (each[0], len(list(filter(None, each[1].names)))))[1]


def _headers(
    lines: list[str], separator: str, image_column: str | None
) -> Iterator[tuple[tuple[bool, int, int], _Header]]:
    """Each row above the first image's that could be the header, with how much it looks it."""
    above = None
    for number, line in enumerate(lines, 1):
        try:
            cells = [each.strip() for each in next(_reader([line], separator, strict=False))]
        except csv.Error:
            continue
        if any(map(is_image, cells)):
            if above and len(above.names) >= len(cells) > 1:
                yield (False, 0, above.line), above
            return
        if any(cells):
            above = _Header(separator, number, cells)
            roles = set(map(role_of, cells)) - {None}
            named = bool(image_column) and simplified(image_column or "") in map(simplified, cells)
            if (named or "image" in roles) and len(cells) > 1:
                yield (True, len(roles), number), above
            elif named or "image" in roles:
                # `file;name` is not one column, though it is spelt like `file_name`.
                if not any(sign in cells[0] for sign in _SEPARATORS):
                    yield (False, 0, number), above
            elif len(roles) > 1:
                yield (False, len(roles), number), above


def _reader(
    lines: list[str], separator: str, *, strict: bool, quoting: int = csv.QUOTE_MINIMAL
) -> Iterator[list[str]]:
    return csv.reader(
        lines,
        delimiter=separator,
        skipinitialspace=True,
        strict=strict,
        quoting=quoting,  # type: ignore[arg-type]
    )


def _rows(
    lines: list[str], header: _Header, path: Path, quoting: int
) -> list[tuple[str, dict[str, str]]]:
    names, separator = header.names, header.separator
    sign = re.escape(separator)
    swallowed = re.compile(
        rf"[\r\n][^\r\n]*{_IMAGE_NAME}{sign}|[\r\n].*{sign}.*{_IMAGE_NAME}$", re.I
    )
    if quoting != csv.QUOTE_NONE:  # spaces after a closing quote are padding
        padding = re.compile(rf'" +(?={sign}|[\r\n]*$)')
        lines = [line if '""' in line else padding.sub('"', line) for line in lines]
    reader = _reader(lines, separator, strict=True, quoting=quoting)
    rows, number = [], header.line
    try:
        for cells in reader:
            place = f"line {number}"
            if any(cell.strip() for cell in cells[len(names) :]):
                raise SourceError(
                    f"{path}, {place} has {len(cells)} cells, and the header has {len(names)}. "
                    f"Put double quotes around each cell that holds {separator!r}."
                )
            if any(swallowed.search(cell) for cell in cells):
                raise csv.Error("a quote that opens here takes in the rows below")
            stripped = [cell.strip() for cell in cells]
            if any(stripped) and stripped != names:
                rows.append((place, dict(zip(names, stripped, strict=False))))
            number = header.line + reader.line_num  # type: ignore[attr-defined]
    except csv.Error as error:
        raise SourceError(
            f"{path}, line {number}: its quotes do not pair up ({error}). Put double quotes "
            "around the whole cell, and double each one inside it."
        ) from None
    return rows
