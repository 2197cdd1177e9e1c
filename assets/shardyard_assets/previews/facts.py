"""The text of a preview: counts, class balance, rejects, and code that loads the release."""

import json
import re
from itertools import groupby, zip_longest

from pydantic_core import from_json
from rich.filesize import decimal

from shardyard_assets.previews.content import Drawing, Section
from shardyard_assets.releases.querying import Matches
from shardyard_store.releases.documents import DamagedError
from shardyard_store.releases.release import Release
from shardyard_store.releases.released_shards import shards_of

_MAX_CLASSES, _MAX_REJECTS = 20, 10
_EXAMPLE_KEYS = 3
_MAX_PATH_WIDTH = 25
_MAX_REJECT_BYTES = 256 << 10


def counts(release: Release) -> Section:
    rows = [
        [name, f"{s.samples:,}", f"{s.rejected:,}", f"{len(s.shards):,}", decimal(s.size)]
        for name, s in release.manifest.splits.items()
    ]
    return Section("splits", ["split", "samples", "rejected", "shards", "size"], rows)


def matching(release: Release, matches: Matches) -> Section:
    """Count a search's matches by split, and name the first few."""
    rows = []
    for split, found in groupby(matches, lambda place: place[0]):
        places = list(found)
        count = sum(len(matches[place]) for place in places)
        table = shards_of(release, split)[places[0][1]].table()
        keys = table["key"].take(matches[places[0]][:_EXAMPLE_KEYS]).to_pylist()
        rows.append([split, ", ".join(keys + ["..."] * (count > len(keys))), f"{count:,}"])
    return Section("matches", ["split", "keys", "samples"], rows, 2)


def class_balance(release: Release) -> Section | None:
    """Count samples by class and split. Of many classes, list only the largest and the smallest."""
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
    largest, smallest = sum(ranked[0][1]), sum(ranked[-1][1])
    total = sum(release.split(split).samples for split in by_split)
    notes = [
        f"Classes: {len(classes):,}. The smallest has {smallest:,}, and the largest {largest:,}."
    ]
    for column, split in enumerate(by_split):
        if absent := [name for name, found in classes if not found[column]]:
            notes.append(f"Classes with no sample in {split}: {len(absent):,}, such as {absent[0]}")
    if len(classes) > _MAX_CLASSES:
        classes = ranked[: _MAX_CLASSES // 2] + ranked[-_MAX_CLASSES // 2 :]
        notes.insert(
            1, f"These are the {_MAX_CLASSES // 2} largest and the {_MAX_CLASSES // 2} smallest."
        )
    rows = [
        [name, *(f"{count:,}" for count in found), f"{sum(found) / total:.1%}"]
        for name, found in classes
    ]
    return Section("classes", ["class", *by_split, "share"], rows, notes=notes)


def rejects(release: Release) -> Section | None:
    """List the first rejects. Only the start of their file is read, as it may hold millions."""
    total = sum(split.rejected for split in release.manifest.splits.values())
    if not total:
        return None
    stored = release.dataset
    name = stored.rejects_file(release.manifest.version)
    head = stored.folder.read_range(name, 0, _MAX_REJECT_BYTES)
    try:
        splits = from_json(head, allow_partial=len(head) == _MAX_REJECT_BYTES)["splits"]
        by_split = [
            [[split, r["source"], r["reason"]] for r in found[:_MAX_REJECTS] if "reason" in r]
            for split, found in splits.items()
        ]
    except (ValueError, KeyError, TypeError) as error:
        raise DamagedError(stored.folder.where(name), "it is not a list of rejects") from error
    # Interleave the splits, so that one split's rejects do not hide another's.
    rows = [row for group in zip_longest(*by_split) for row in group if row][:_MAX_REJECTS]
    more = [f"And {total - len(rows):,} more, in {stored.folder.where(name)}"]
    return Section(
        "rejects", ["split", "source", "reason"], sorted(rows), 3, more * (total > len(rows))
    )


def loading_code(release: Release, split: str, drawing: Drawing) -> str | None:
    if drawing.dataset_class is None:
        return None
    options = {"split": split, **drawing.arguments}
    arguments = [_literal(release.ref), *(f"{k}={_literal(v)}" for k, v in options.items())]
    # Keep the batch far below the sample count, as one window or trajectory spans several samples.
    batch = max(1, min(8, release.split(split).samples // 16))
    # A long line pushes all of Dagster's metadata off the page, so the store's path is cut up.
    store, parts = release.dataset.folder.location, [""]
    for piece in re.findall(rf"/?[^/]{{1,{_MAX_PATH_WIDTH - 1}}}|/", store):
        parts += [""] * (len(parts[-1] + piece) > _MAX_PATH_WIDTH)
        parts[-1] += piece
    return "\n".join(
        [
            "from shardyard_loaders import (",
            f"    {', '.join(sorted([drawing.dataset_class, 'Loader']))})",
            f"data = {drawing.dataset_class}(",
            *(f"    {argument}," for argument in arguments),
            "    store=" + "\n          ".join(map(_literal, parts)) + ")",
            f"loader = Loader(data, batch_size={batch})",
        ]
    )


def _literal(value: object) -> str:
    """Write a value as Python source, with double quotes where that is safe."""
    plain = isinstance(value, str) and value.isprintable()
    return json.dumps(value, ensure_ascii=False) if plain else repr(value)
