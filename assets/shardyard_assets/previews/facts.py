"""What stands beside the picture: counts, class balance, rejects, and the code that loads it."""

import json
from itertools import zip_longest

from pydantic_core import from_json
from rich.filesize import decimal

from shardyard_assets.previews.content import Drawn, Section
from shardyard_store.releases.documents import DamagedError
from shardyard_store.releases.release import Release

_CLASSES, _REJECTS = 20, 10
_HEAD_OF_REJECTS = 256 << 10


def counts(release: Release) -> Section:
    rows = [
        [name, f"{s.samples:,}", f"{s.rejected:,}", f"{len(s.shards):,}", decimal(s.size)]
        for name, s in release.manifest.splits.items()
    ]
    return Section("splits", ["split", "samples", "rejected", "shards", "size"], rows)


def class_balance(release: Release) -> Section | None:
    """Of many classes, the largest and the smallest."""
    by_split = release.manifest.tables.get("class_counts")
    if not by_split:
        return None
    names = release.manifest.tables.get("classes") or []
    columns = zip_longest(names, *by_split.values())
    classes = [
        (str(number if name is None else name), [count or 0 for count in found])
        for number, (name, *found) in enumerate(columns)
        if name is not None or any(found)
    ]
    ranked = sorted(classes, key=lambda each: -sum(each[1]))
    most, least = sum(ranked[0][1]), sum(ranked[-1][1])
    total = sum(split.samples for split in release.manifest.splits.values())
    notes = [f"Classes: {len(classes):,}. The smallest has {least:,}, and the largest {most:,}."]
    for at, split in enumerate(by_split):
        if absent := [name for name, found in classes if not found[at]]:
            notes.append(f"Classes with no sample in {split}: {len(absent):,}, such as {absent[0]}")
    if len(classes) > _CLASSES:
        classes = ranked[: _CLASSES // 2] + ranked[-_CLASSES // 2 :]
        notes.insert(1, f"These are the {_CLASSES // 2} largest and the {_CLASSES // 2} smallest.")
    rows = [
        [name, *(f"{count:,}" for count in found), f"{sum(found) / total:.1%}"]
        for name, found in classes
    ]
    return Section("classes", ["class", *by_split, "share"], rows, notes=notes)


def rejects(release: Release) -> Section | None:
    """Only the start of the list is read, as it may hold millions."""
    total = sum(split.rejected for split in release.manifest.splits.values())
    if not total:
        return None
    stored = release.dataset
    name = stored.rejects_file(release.manifest.version)
    head = stored.folder.read_range(name, 0, _HEAD_OF_REJECTS)
    try:
        splits = from_json(head, allow_partial=len(head) == _HEAD_OF_REJECTS)["splits"]
        by_split = [
            [[split, r["source"], r["reason"]] for r in found[:_REJECTS] if "reason" in r]
            for split, found in splits.items()
        ]
    except (ValueError, KeyError, TypeError) as error:
        raise DamagedError(stored.folder.where(name), "it is no list of rejects") from error
    # In turns, so that one split's rejects do not hide another's.
    rows = [row for turn in zip_longest(*by_split) for row in turn if row][:_REJECTS]
    more = [f"And {total - len(rows):,} more, in {stored.folder.where(name)}"]
    return Section(
        "rejects", ["split", "source", "reason"], sorted(rows), 3, more * (total > len(rows))
    )


def loading_code(release: Release, split: str, drawn: Drawn) -> str | None:
    if drawn.reader is None:
        return None
    options = {"split": split, **drawn.arguments}
    arguments = [_literal(release.ref), *(f"{k}={_literal(v)}" for k, v in options.items())]
    # Well under the samples, as a window or a trajectory takes several.
    batch = max(1, min(8, release.split(split).samples // 16))
    # Short lines: a long one would push all of Dagster's metadata off its page.
    return (
        f"from shardyard_loaders import {', '.join(sorted([drawn.reader, 'Loader']))}\n"
        f"data = {drawn.reader}({', '.join(arguments)},\n"
        f"    store={_literal(release.dataset.folder.location)})\n"
        f"loader = Loader(data, batch_size={batch})"
    )


def _literal(value: object) -> str:
    plain = isinstance(value, str) and value.isprintable()
    return json.dumps(value, ensure_ascii=False) if plain else repr(value)
