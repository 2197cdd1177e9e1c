"""`shardyard gc`"""

import re
from typing import Annotated

import typer
from rich.filesize import decimal

from shardyard.commands.options import AsJson, CatalogFile
from shardyard.terminal import counted, say, say_json, say_table
from shardyard_assets.catalog import load_catalog
from shardyard_assets.releases.gc import Collected, collect
from shardyard_assets.releases.retention import Policy, pins_of
from shardyard_store.errors import UsageError
from shardyard_store.releases.leases import DOWNLOADS
from shardyard_store.releases.store import Store

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}


def gc(
    keep: Annotated[
        int, typer.Option(min=0, metavar="N", help="Keep each dataset's last N releases.")
    ] = 3,
    grace: Annotated[
        str,
        typer.Option(
            metavar="TIME", help="Keep anything superseded within this time, such as 0, 90m or 7d."
        ),
    ] = "7d",
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only show what would be deleted.")
    ] = False,
    catalog: CatalogFile = None,
    as_json: AsJson = False,
) -> None:
    """Delete old releases and unused files from the catalog's store. Safe to run during builds."""
    seconds = _parse_grace(grace)
    loaded = load_catalog(catalog)
    for problem in loaded.broken.values():
        raise UsageError(f"`gc` removed nothing, as an invalid entry may pin a release. {problem}")
    policy = Policy(keep, seconds, pins_of(loaded.datasets.values()))
    result = collect(Store(loaded.store), policy, dry_run=dry_run)
    if as_json:
        datasets = {
            n: {"kept": kept, "removed": result.removed[n]} for n, kept in result.kept.items()
        }
        freed = {k: {"files": count, "bytes": result.bytes[k]} for k, count in result.files.items()}
        say_json({"dry_run": dry_run, "datasets": datasets, "busy": result.busy, "freed": freed})
    else:
        _print_result(result, dry_run)


def _parse_grace(text: str) -> float:
    if text == "0":
        return 0
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?)([smhdw])", text, re.ASCII)):
        raise UsageError(
            f"--grace {text} should be 0, or a number with a unit (s, m, h, d or w), such as 7d."
        )
    return float(match[1]) * _SECONDS[match[2]]


def _print_result(result: Collected, dry_run: bool) -> None:
    for name, kept in result.kept.items():
        removed = result.removed[name]
        verb = "to remove" if dry_run else "removed"
        say(f"{name}: {counted(len(kept), 'release')} kept, {len(removed):,} {verb}")
        if dry_run:
            for version, reason in kept.items():
                say(f"  keep {version}: {reason}")
            for version in removed:
                say(f"  remove {version}")
    for scope, processes in result.busy.items():
        what = "downloads" if scope == DOWNLOADS else scope
        say(f"{what}: left alone, as it is in use by {', '.join(processes)}. Run `gc` again later.")
    files = counted(result.files.total(), "file")
    say(f"{'Would free' if dry_run else 'Freed'} {decimal(result.bytes.total())} in {files}")
    if result.files:
        say_table(
            [[k, counted(n, "file"), decimal(result.bytes[k])] for k, n in result.files.items()]
        )
