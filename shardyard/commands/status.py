"""`shardyard status`"""

from textwrap import indent
from typing import Any

import typer
from rich.filesize import decimal

from shardyard.commands.options import AsJson, CatalogFile, Names
from shardyard.terminal import complain, counted, say, say_json, say_table
from shardyard_assets.catalog import load_catalog
from shardyard_store.errors import StoreError
from shardyard_store.shards import Reject
from shardyard_store.store import Store, StoredDataset

_SHOWN = 10


def status(names: Names = None, catalog: CatalogFile = None, as_json: AsJson = False) -> None:
    """Show releases, counts, sizes, checks and rejects. No source is read."""
    found = {}
    for dataset in load_catalog(catalog).select(names or ()):
        try:
            found[dataset.name] = _gather(Store(dataset.store).dataset(dataset.name))
        except StoreError as error:
            complain(f"{dataset.name}: {error}")
            found[dataset.name] = {"error": str(error)}
            continue
        if not as_json:
            _tell(dataset.name, found[dataset.name])
    if as_json:
        say_json({"datasets": found})
    if any("error" in each for each in found.values()):
        raise typer.Exit(1)


def _gather(stored: StoredDataset) -> dict[str, Any]:
    latest = stored.pointers.read().latest
    facts: dict[str, Any] = {
        "version": latest,
        "samples": 0,
        "splits": {},
        "checks": [],
        "rejects": [],
    }
    releases = []
    for version in stored.versions():
        if (manifest := stored.manifest(version)) is None:
            continue
        samples = sum(split.samples for split in manifest.splits.values())
        releases.append({"version": version, "created": manifest.created, "samples": samples})
        if version == latest:
            rejects = stored.rejects(version)
            facts["samples"] = samples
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
    if latest and not facts["splits"]:
        raise StoreError(f"The manifest of {latest} is gone. `shardyard build` makes a new one.")
    facts["releases"] = sorted(releases, key=lambda release: str(release["created"]), reverse=True)
    facts["failed_build"] = None
    if (build := stored.last_build()) and build.version is None:
        facts["failed_build"] = {
            "finished": build.finished,
            "checks": [check.model_dump() for check in build.checks],
            "rejects": _flat(build.rejects),
        }
    return facts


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
        say(f"  {counted(len(facts['releases']), 'release')}:")
        for each in facts["releases"][:_SHOWN]:
            mark = "  latest" if each["version"] == facts["version"] else ""
            size = counted(each["samples"], "sample")
            say(f"    {each['version']}  {each['created']}  {size}{mark}")
    if failed := facts["failed_build"]:
        say(f"  The last build, at {failed['finished']}, published nothing.")
        _tell_problems(failed["checks"])


def _tell_problems(checks: list[dict[str, str]]) -> None:
    for check in checks:
        if check["outcome"] != "passed":
            say(indent(f"{check['outcome']}: {check['name']}: {check['message']}", "  "))
