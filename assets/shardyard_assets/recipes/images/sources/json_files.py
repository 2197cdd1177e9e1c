"""Parsing JSON and JSON Lines, and recognising which form of source a `.json` file is."""

import json
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from shardyard_assets.recipes.images.sources.request import SourceRequest
from shardyard_assets.spilling.containers import SpillList
from shardyard_store.errors import SourceError
from shardyard_store.io.nesting import require_shallow

_BETWEEN_VALUES = re.compile(r"[ \t\r\n\ufeff\x1a]*")


def read_values(text: str, path: Path) -> Sequence[tuple[int, Any]]:
    """Parse each top-level value, with its line number: one for JSON, many for JSON Lines."""
    decoder = json.JSONDecoder(object_pairs_hook=_refuse_conflicting_keys)
    values: SpillList[tuple[int, Any]] = SpillList()
    start, end, line = 0, 0, 1
    while (gap := _BETWEEN_VALUES.match(text, end)) and gap.end() < len(text):
        line, start = line + text.count("\n", start, gap.end()), gap.end()
        try:
            value, end = decoder.raw_decode(text, start)
            require_shallow(value)
        except json.JSONDecodeError as error:
            raise SourceError(
                f"{path}, line {error.lineno}: this is not JSON: {error.msg}."
            ) from error
        except (ValueError, RecursionError) as error:
            raise SourceError(f"{path}, from line {line}: {error}.") from error
        values.append((line, value))
    return values


def read_document(text: str, path: Path) -> Any:
    values = read_values(text, path)
    if len(values) != 1:
        raise SourceError(f"{path} should hold one JSON value, and holds {len(values):,}.")
    return values[0][1]


def kind_of(path: Path, request: SourceRequest) -> str:
    """The form of a `.json` file: `coco`, `karpathy`, `listing`, or COCO's `objects`."""
    kind: str = request.text.parsed(path, partial(_kind, path), "json kind", 2, warn=False)
    return kind


def entries(path: Path, document: Any, part: str, **fields: tuple[type, ...]) -> list[Any]:
    """Return the list `document[part]`, after checking that each entry has the typed `fields`."""
    found = document.get(part) if isinstance(document, dict) else None
    if not isinstance(found, list):
        raise SourceError(f"{path} is not a caption file: it has no list of `{part}`.")
    for index, entry in enumerate(found):
        for name, kinds in fields.items():
            if not isinstance(entry, dict) or not isinstance(entry.get(name), kinds):
                raise SourceError(
                    f"{path}: {part}[{index}] has no valid `{name}`, which a caption file needs."
                )
    return found


def _kind(path: Path, text: str) -> str:
    values = read_values(text, path)
    document = values[0][1] if len(values) == 1 else None
    if not isinstance(document, dict) or not document.keys() & {"images", "annotations"}:
        return "listing"
    images = document.get("images")
    first = images[0] if isinstance(images, list) and images else None
    if isinstance(first, dict) and "sentences" in first:
        return "karpathy"
    notes = document.get("annotations")
    has_captions = isinstance(notes, list) and any(
        isinstance(each, dict) and "caption" in each for each in notes
    )
    return "objects" if "categories" in document and not has_captions else "coco"


def _refuse_conflicting_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value = dict(pairs)
    for name, each in pairs if len(value) < len(pairs) else ():
        if value[name] != each:
            raise ValueError(f"an object gives '{name}' twice, with two values")
    return value
