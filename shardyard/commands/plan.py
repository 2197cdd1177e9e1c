"""`shardyard plan`"""

from typing import Any

import typer

from shardyard.commands.options import AsJson, CatalogFile, Names
from shardyard.terminal import counted, say, say_error, say_json, terminal_progress
from shardyard_assets.catalog import DatasetEntry, load_catalog
from shardyard_assets.inputs.unpacking import PendingError
from shardyard_assets.planning.carrying import samples_to_compute
from shardyard_assets.planning.dry_run import dry_plan
from shardyard_assets.planning.plan import Plan, skipped_files_note
from shardyard_assets.releases.outlook import Outlook, outlook
from shardyard_store.errors import SourceError, StoreError
from shardyard_store.releases.store import Store

_MAX_SHOWN = 20


def plan(names: Names = None, catalog: CatalogFile = None, as_json: AsJson = False) -> None:
    """Show what a build would do, and why."""
    results: dict[str, dict[str, Any]] = {}
    changing: set[str] = set()
    for dataset in load_catalog(catalog).select(names or ()):
        waits_for = [name for name in _followed(dataset) if name in changing]
        try:
            planned = dry_plan(dataset, terminal_progress())
            stored = Store(dataset.store).dataset(dataset.name)
            expected, computed = outlook(planned, stored), samples_to_compute(planned, stored)
        except PendingError as pending:
            changing.add(dataset.name)
            results[dataset.name] = {"shards": 1, "stale": {"pending": str(pending)}}
            if not as_json:
                say(f"{dataset.name}: pending. {pending}")
            continue
        except (SourceError, StoreError) as error:
            say_error(f"{dataset.name}: " + str(error))
            results[dataset.name] = {"error": str(error)}
            continue
        if expected.needs_build or waits_for:
            changing.add(dataset.name)
        results[dataset.name] = {
            "latest": planned.latest,
            "shards": len(planned.shards),
            "stale": {shard.part.id: shard.reason for shard in planned.stale},
            "dropped": planned.dropped,
            "repairs": planned.repairs,
            "state": expected.state,
            "passed_over": len(planned.passed_over),
            "waits_for": waits_for,
        } | ({} if computed is None else {"computed": computed})
        if not as_json:
            _print_plan(planned, expected)
            if planned.stale and computed is not None:
                say(f"  The model would see {counted(computed, 'sample')}.")
            if waits_for:
                say(f"  More may be stale after the build of {', '.join(waits_for)}.")
    if as_json:
        say_json({"datasets": results})
    if any("error" in each for each in results.values()):
        raise typer.Exit(1)


def _followed(dataset: DatasetEntry) -> list[str]:
    """The parents whose latest release the dataset reads, and not a pinned one."""
    refs = [dataset.splits[0].parent, *dataset.recipe.joins().values()]
    return [name for name in dataset.parents if name in refs or f"{name}@latest" in refs]


def _print_plan(planned: Plan, expected: Outlook) -> None:
    dataset, stale = planned.dataset, planned.stale
    shards = counted(len(planned.shards), "shard")
    say(f"{dataset.name}: {len(stale):,} of {shards} to build")
    for shard in stale[:_MAX_SHOWN]:
        size = counted(len(shard.part.inputs), dataset.recipe.unit.removesuffix("s"))
        say(f"  {shard.part.id} ({size}): {shard.reason}")
    if stale[_MAX_SHOWN:]:
        say(f"  and {len(stale) - _MAX_SHOWN:,} more; --json lists them all")
    for file in planned.repairs[:_MAX_SHOWN]:
        say(f"  {file} is missing or damaged, and would be rebuilt")
    if not stale and not planned.repairs and expected.state != "current":
        say(f"  {expected.reason}")
    if planned.dropped:
        say(f"  {counted(len(planned.dropped), 'shard')} of the latest release would be left out")
    if rejected := sum(shard.record.shard.rejected for shard in planned.shards if shard.record):
        say(
            f"  The built shards reject {counted(rejected, 'sample')}; `shardyard status` says why."
        )
    for warning in planned.warnings:
        say(f"  {warning}")
    if note := skipped_files_note(planned):
        say(f"  {note}")
