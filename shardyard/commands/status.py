"""`shardyard status`"""

import os
from collections.abc import Iterator, Sequence
from itertools import chain, islice, pairwise
from pathlib import Path
from textwrap import indent
from typing import Any

import typer
from rich.filesize import decimal

from shardyard.commands.options import AsJson, CatalogFile, Names
from shardyard.terminal import complain, counted, say, say_json, say_table
from shardyard_assets.catalog import load_catalog
from shardyard_assets.releases.contents import release_files
from shardyard_assets.releases.diff import changed_values
from shardyard_store.errors import StoreError
from shardyard_store.io.locate import catalog_path
from shardyard_store.releases.documents import DamagedError
from shardyard_store.releases.manifest import Manifest
from shardyard_store.releases.pointers import Pointers
from shardyard_store.releases.release import Release, open_dataset
from shardyard_store.releases.shards import Reject
from shardyard_store.releases.store import Store, StoredDataset

_SHOWN = 10


def status(names: Names = None, catalog: CatalogFile = None, as_json: AsJson = False) -> None:
    """Show releases, tags, history, counts, sizes, checks and rejects. No source is read."""
    found = {}
    for name, store in _stores(names or (), catalog).items():
        try:
            found[name] = _gather(Store(store).dataset(name), every_release=as_json)
        except StoreError as error:
            complain(f"{name}: {error}")
            found[name] = {"error": str(error)}
            continue
        if not as_json:
            _tell(name, found[name])
    if as_json:
        say_json({"datasets": found})
    if any("error" in each for each in found.values()):
        raise typer.Exit(1)


def _stores(names: Sequence[str], catalog: Path | None) -> dict[str, str]:
    """Each dataset's. A training node may have a store and no catalog."""
    store = os.environ.get("SHARDYARD_STORE")
    if not store or catalog or os.environ.get("SHARDYARD_CATALOG") or catalog_path().exists():
        return {each.name: each.store for each in load_catalog(catalog).select(names)}
    if not (names := names or Store(store).dataset_names()):
        raise StoreError(f"{Store(store)} holds no dataset. Check SHARDYARD_STORE.")
    return {open_dataset(name, store).name: store for name in names}


def _gather(stored: StoredDataset, *, every_release: bool) -> dict[str, Any]:
    pointers = stored.pointers.read()
    latest = pointers.latest
    facts: dict[str, Any] = {
        "version": latest,
        "samples": 0,
        "splits": {},
        "checks": [],
        "rejects": [],
        "tags": pointers.tags,
        "rolled_back": pointers.rolled_back,
        "history": list(islice(_moves(stored, pointers), _SHOWN)),
        "damaged": [],
    }
    known = {}
    if latest:
        if (manifest := stored.manifest(latest)) is None:
            raise StoreError(
                f"The manifest of {latest} is gone. `shardyard build` makes a new one."
            )
        known[latest] = _summary(manifest)
        rejects = stored.rejects(latest)
        facts["samples"] = known[latest]["samples"]
        facts["splits"] = {
            name: {
                "samples": s.samples,
                "rejected": s.rejected,
                "shards": len(s.shards),
                "bytes": s.size,
            }
            for name, s in manifest.splits.items()
        }
        facts["checks"] = [check.model_dump() for check in manifest.checks]
        facts["rejects"] = _flat(rejects.splits if rejects else {})
        if marks := stored.damaged():
            files = release_files(Release(stored, manifest), find_tars=False)
            facts["damaged"] = sorted(marks & {file.mark for file in files})
    versions = stored.versions()
    facts["release_count"] = len(versions)
    if not every_release and len(versions) > _SHOWN:  # a manifest may hold megabytes
        recent = {move["version"] for move in facts["history"]} | pointers.versions
        versions = [version for version in versions if version in recent]
    releases = stored.folder.map(lambda each: known.get(each) or _release(stored, each), versions)
    # Of releases made within one second, the one published last comes first.
    place = {move["version"]: -at for at, move in reversed(list(enumerate(facts["history"])))}
    facts["releases"] = sorted(
        filter(None, releases),
        key=lambda each: (each["created"] or "", place.get(each["version"], -_SHOWN)),
        reverse=True,
    )
    facts["failed_build"] = None
    if (build := stored.last_build()) and build.version is None:
        facts["failed_build"] = {
            "finished": build.finished,
            "checks": [check.model_dump() for check in build.checks],
            "rejects": _flat(build.rejects),
        }
    return facts


def _release(stored: StoredDataset, version: str) -> dict[str, Any] | None:
    try:
        manifest = stored.manifest(version)
    except DamagedError:  # an old release must not hide the others
        return {"version": version, "created": None, "samples": None}
    return _summary(manifest) if manifest else None


def _summary(manifest: Manifest) -> dict[str, Any]:
    samples = sum(split.samples for split in manifest.splits.values())
    return {"version": manifest.version, "created": manifest.created, "samples": samples}


def _moves(stored: StoredDataset, newest: Pointers) -> Iterator[dict[str, Any]]:
    """Each change of a pointer, the newest first. A tag that was removed has no version."""
    for after, before in pairwise(chain(stored.pointers.history(newest), [Pointers()])):
        was, now = ({"latest": each.latest, **each.tags} for each in (before, after))
        for pointer, (previous, version) in changed_values(was, now).items():
            yield {
                "time": after.moved,
                "action": after.action,
                "pointer": pointer,
                "version": version,
                "previous": previous,
            }


def _flat(rejects: dict[str, list[Reject]]) -> list[dict[str, str]]:
    return [{"split": split, **each.model_dump()} for split in rejects for each in rejects[split]]


def _tell(name: str, facts: dict[str, Any]) -> None:
    if facts["version"] is None:
        say(f"{name}: no release yet")
    else:
        say(f"{name}@{facts['version']}")
        rows = [
            [
                split,
                f"{s['samples']:,}",
                f"{s['rejected']:,}",
                f"{s['shards']:,}",
                decimal(s["bytes"]),
            ]
            for split, s in facts["splits"].items()
        ]
        say_table([["split", "samples", "rejected", "shards", "size"], *rows])
        passed = [check["name"] for check in facts["checks"] if check["outcome"] == "passed"]
        say(f"  passed: {', '.join(passed)}")
        _tell_problems(facts["checks"])
        for each in facts["rejects"][:_SHOWN]:
            say(f"  rejected: {each['split']}, {each['source']}: {each['reason']}")
        if facts["rejects"][_SHOWN:]:
            say(f"  and {len(facts['rejects']) - _SHOWN:,} more; --json lists them all")
        if damaged := facts["damaged"]:
            say(f"  `verify` found damage in {len(damaged):,} of its parts. Run `shardyard build`.")
        _tell_releases(facts)
    if failed := facts["failed_build"]:
        say(f"  The last build, at {failed['finished']}, published nothing.")
        _tell_problems(failed["checks"])


def _tell_releases(facts: dict[str, Any]) -> None:
    say(f"  {counted(facts['release_count'], 'release')}:")
    shown = 0
    for at, each in enumerate(facts["releases"]):
        version = each["version"]
        pointers = {"latest": facts["version"], **facts["tags"]}
        marks = [pointer for pointer, target in pointers.items() if target == version]
        if at >= _SHOWN and not marks:
            continue
        marks += ["rolled back"] if version in facts["rolled_back"] else []
        about = "its manifest is damaged"
        if each["created"]:
            about = f"{each['created']}  {counted(each['samples'], 'sample')}"
        say(f"    {version}  {about}  {', '.join(marks)}".rstrip())
        shown += 1
    if more := facts["release_count"] - shown:
        say(f"    and {more:,} more; --json lists them all")
    if facts["history"][1:]:
        say("  history:")
        for move in facts["history"]:
            change = f"-> {move['version']}" if move["version"] else "removed"
            say(f"    {move['time']}  {move['action']:8}  {move['pointer']} {change}")


def _tell_problems(checks: list[dict[str, str]]) -> None:
    for check in checks:
        if check["outcome"] != "passed":
            say(indent(f"{check['outcome']}: {check['name']}: {check['message']}", "  "))
