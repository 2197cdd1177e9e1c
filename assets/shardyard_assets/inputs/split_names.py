"""Recognising the usual names of splits, and matching a catalog's splits to a source's."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from shardyard_store.errors import SourceError, nearest_hint

_SYNONYMS = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "dev": "val",
    "eval": "val",
    "test": "test",
    "testing": "test",
}


def canonical_split(name: str) -> str | None:
    """`train`, `val` or `test` if `name` is a synonym of one, perhaps with a year; else None."""
    return _SYNONYMS.get(re.sub(r"[-_]?\d+$", "", name.lower()))


def split_in_name(name: str) -> str | None:
    """The word for a split in a name such as `train-00000-of-00002.parquet`."""
    return next((word for word in re.split(r"[^A-Za-z0-9]+", name) if canonical_split(word)), None)


def plain_name(name: str) -> str:
    """Spell a name as a catalog allows: `évaluation 2` gives `evaluation_2`. It may be empty."""
    in_ascii = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode()
    return re.sub(r"[^A-Za-z0-9_-]+", "_", in_ascii)[:90].strip("_-")


def choose_split(wanted: str, offered: Collection[str], where: Path | str) -> str:
    """The source's name for the split `wanted`, such as `valid` for `val`, or `train2017`."""
    if wanted in offered:
        return wanted
    usual = canonical_split(wanted)
    matches = [
        name
        for name in offered
        if wanted.lower() in (name.lower(), plain_name(name).lower())
        or canonical_split(name) == (usual or "")
    ]
    if len(matches) == 1:
        return matches[0]
    if len(offered) == 1 and not (usual and canonical_split(next(iter(offered)))):
        return next(iter(offered))
    raise SourceError(
        f"{where} has {'several splits' if matches else 'no split'} for '{wanted}'. "
        f"Name the split as the source does. {nearest_hint(wanted, matches or offered)}"
    )


def split_in_cell(cell: object) -> str:
    return "" if cell is None else unicodedata.normalize("NFKC", str(cell)).strip().lower()


def choose_rows(wanted: str, counts: Mapping[str, int], where: str) -> tuple[str, dict[str, Any]]:
    """Return the split column's value that means `wanted`, and the facts to add to the listing.

    `counts` has the number of rows for each value. Rows counted under '' have no split, and belong
    to every one.
    """
    named = {name: count for name, count in counts.items() if name}
    if not named:
        return "", {}
    chosen = choose_split(wanted, named, where)
    division = {"where": where, "counts": named, "chosen": chosen}
    return chosen, {"has_other_splits": len(named) > 1, "division": division}


def unread_row_warnings(facts: Iterable[Mapping[str, Any]]) -> list[str]:
    """Warn of rows that no split reads, except for a usual split that is left out entirely."""
    divisions = [each["division"] for each in facts if "division" in each]
    taken = {(each["where"], each["chosen"]) for each in divisions}
    kinds = {(where, canonical_split(name)) for where, name in taken}
    warnings = (
        f"{where}: {count:,} {'row has' if count == 1 else 'rows have'} the split '{name}', "
        "which is not read. Correct the spelling, or ask for that split too."
        for where, counts in ((each["where"], each["counts"]) for each in divisions)
        for name, count in counts.items()
        if (where, name) not in taken
        and (not canonical_split(name) or (where, canonical_split(name)) in kinds)
    )
    return list(dict.fromkeys(warnings))
