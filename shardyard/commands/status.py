"""`shardyard status`"""

import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Any

import typer
from rich.filesize import decimal

from shardyard.commands.options import AsJson, CatalogFile, Names
from shardyard.terminal import counted, say, say_error, say_json, say_table
from shardyard_assets.catalog import load_catalog
from shardyard_assets.checks.release_checks import describe_causes
from shardyard_assets.releases.contents import damage_marks, release_files
from shardyard_assets.releases.diff import changed_values
from shardyard_store.errors import StoreError
from shardyard_store.errors.messages import Lines, as_lines
from shardyard_store.io.locate import catalog_path
from shardyard_store.releases.documents import DamagedError
from shardyard_store.releases.manifest import Manifest
from shardyard_store.releases.pointers import Pointers
from shardyard_store.releases.release import Release, open_dataset
from shardyard_store.releases.shards import Reject
from shardyard_store.releases.store import Store, StoredDataset

_MAX_SHOWN = 10


def status(names: Names = None, catalog: CatalogFile = None, as_json: AsJson = False) -> None:
    """Show releases, tags, history, counts, sizes, checks and rejects. No source is read."""
    results = {}
    for name, store in _stores(names or (), catalog).items():
        try:
            results[name] = _read_status(Store(store).dataset(name), every_release=as_json)
        except StoreError as error:
            say_error(f"{name}: {error}")
            results[name] = {"error": str(error)}
            continue
        if not as_json:
            _print_status(name, results[name])
    if as_json:
        say_json({"datasets": results})
    if any("error" in each for each in results.values()):
        raise typer.Exit(1)


def _stores(names: Sequence[str], catalog: Path | None) -> dict[str, str]:
    """Return each dataset's store. A training node may have a store but no catalog."""
    store = os.environ.get("SHARDYARD_STORE")
    if not store or catalog or os.environ.get("SHARDYARD_CATALOG") or catalog_path().exists():
        return {each.name: each.store for each in load_catalog(catalog).select(names)}
    if not (names := names or Store(store).dataset_names()):
        raise StoreError(f"{Store(store)} holds no dataset. Check SHARDYARD_STORE.")
    return {open_dataset(name, store).name: store for name in names}


def _read_status(stored: StoredDataset, *, every_release: bool) -> dict[str, Any]:
    pointers = stored.pointers.read()
    latest = pointers.latest
    info: dict[str, Any] = {
        "version": latest,
        "samples": 0,
        "splits": {},
        "checks": [],
        "rejects": [],
        "tags": pointers.tags,
        "rolled_back": pointers.rolled_back,
        "history": list(islice(_pointer_history(stored, pointers), _MAX_SHOWN)),
        "damaged": [],
        "parents": {},
    }
    known = {}
    if latest:
        if (manifest := stored.manifest(latest)) is None:
            raise StoreError(
                f"The manifest of {latest} is gone. `shardyard build` makes a new one."
            )
        known[latest] = _summary(manifest)
        rejects = stored.rejects(latest)
        info["samples"] = known[latest]["samples"]
        info["splits"] = {
            name: {
                "samples": s.samples,
                "rejected": s.rejected,
                "shards": len(s.shards),
                "bytes": s.size,
            }
            for name, s in manifest.splits.items()
        }
        for name, split in manifest.splits.items() if manifest.view else ():
            info["splits"][name]["left_out"] = split.left_out
        info["parents"] = manifest.parents
        info["checks"] = [check.model_dump() for check in manifest.checks]
        info["rejects"] = _flatten_rejects(rejects.splits if rejects else {})
        if marks := damage_marks(release := Release(stored, manifest)):
            files = release_files(release, find_tars=False)
            info["damaged"] = sorted(marks & {file.mark for file in files})
    versions = stored.versions()
    info["release_count"] = len(versions)
    if not every_release and len(versions) > _MAX_SHOWN:  # a manifest can be megabytes, so read few
        recent = {move["version"] for move in info["history"]} | pointers.versions
        versions = [version for version in versions if version in recent]
    releases = stored.folder.map(
        lambda each: known.get(each) or _read_summary(stored, each), versions
    )
    # Of releases made within one second, the one published last comes first.
    recency = {
        move["version"]: -index for index, move in reversed(list(enumerate(info["history"])))
    }
    info["releases"] = sorted(
        filter(None, releases),
        key=lambda each: (each["created"] or "", recency.get(each["version"], -_MAX_SHOWN)),
        reverse=True,
    )
    info["failed_build"] = None
    if (build := stored.last_build()) and build.version is None:
        info["failed_build"] = {
            "finished": build.finished,
            "checks": [check.model_dump() for check in build.checks],
            "rejects": _flatten_rejects(build.rejects),
        }
    return info


def _read_summary(stored: StoredDataset, version: str) -> dict[str, Any] | None:
    try:
        manifest = stored.manifest(version)
    except DamagedError:  # a damaged release must not hide the others
        return {"version": version, "created": None, "samples": None}
    return _summary(manifest) if manifest else None


def _summary(manifest: Manifest) -> dict[str, Any]:
    samples = sum(split.samples for split in manifest.splits.values())
    return {"version": manifest.version, "created": manifest.created, "samples": samples}


def _pointer_history(stored: StoredDataset, newest: Pointers) -> Iterator[dict[str, Any]]:
    """Yield each change of `latest` or a tag, newest first. A removed tag has the version None."""
    for after, before in pairwise(chain(stored.pointers.history(newest), [Pointers()])):
        old, new = ({"latest": each.latest, **each.tags} for each in (before, after))
        for pointer, (previous, version) in changed_values(old, new).items():
            yield {
                "time": after.moved,
                "action": after.action,
                "pointer": pointer,
                "version": version,
                "previous": previous,
            }


def _flatten_rejects(rejects: dict[str, list[Reject]]) -> list[dict[str, str]]:
    return [{"split": split, **asdict(each)} for split in rejects for each in rejects[split]]


def _print_status(name: str, info: dict[str, Any]) -> None:
    if info["version"] is None:
        say(f"{name}: no release yet")
    else:
        say(f"{name}@{info['version']}")
        rows = [
            [
                split,
                f"{s['samples']:,}",
                f"{s['rejected']:,}",
                f"{s['shards']:,}",
                decimal(s["bytes"]),
            ]
            for split, s in info["splits"].items()
        ]
        say_table([["split", "samples", "rejected", "shards", "size"], *rows])
        for key, ref in info["parents"].items():
            say(f"  {key}: {ref}")
        for split, s in info["splits"].items():
            if left_out := s.get("left_out"):
                say(f"  left out of {split}: {describe_causes(left_out)}")
        passed = [check["name"] for check in info["checks"] if check["outcome"] == "passed"]
        say(f"  passed: {', '.join(passed)}")
        _print_problems(info["checks"])
        for each in info["rejects"][:_MAX_SHOWN]:
            say(f"  rejected: {each['split']}, {each['source']}: {each['reason']}")
        if info["rejects"][_MAX_SHOWN:]:
            say(f"  and {len(info['rejects']) - _MAX_SHOWN:,} more; --json lists them all")
        if damaged := info["damaged"]:
            say(f"  `verify` found damage in {len(damaged):,} of its parts. Run `shardyard build`.")
        _print_releases(info)
    if failed := info["failed_build"]:
        say(f"  The last build, at {failed['finished']}, published nothing.")
        _print_problems(failed["checks"])


def _print_releases(info: dict[str, Any]) -> None:
    say(f"  {counted(info['release_count'], 'release')}:")
    shown = 0
    for index, each in enumerate(info["releases"]):
        version = each["version"]
        pointers = {"latest": info["version"], **info["tags"]}
        marks = [pointer for pointer, target in pointers.items() if target == version]
        if index >= _MAX_SHOWN and not marks:
            continue
        marks += ["rolled back"] if version in info["rolled_back"] else []
        about = "its manifest is damaged"
        if each["created"]:
            about = f"{each['created']}  {counted(each['samples'], 'sample')}"
        say(f"    {version}  {about}  {', '.join(marks)}".rstrip())
        shown += 1
    if more := info["release_count"] - shown:
        say(f"    and {more:,} more; --json lists them all")
    if info["history"][1:]:
        say("  history:")
        for move in info["history"]:
            change = f"-> {move['version']}" if move["version"] else "removed"
            say(f"    {move['time']}  {move['action']:8}  {move['pointer']} {change}")


def _print_problems(checks: list[dict[str, str]]) -> None:
    for check in checks:
        if check["outcome"] != "passed":
            heading = f"{check['outcome']}: {check['name']}: "
            say(as_lines(heading + Lines(check["message"]), indent="  "))
