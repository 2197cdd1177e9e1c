"""`shardyard build`"""

import re
from dataclasses import replace
from enum import StrEnum
from typing import Annotated

import typer

from shardyard.building import builder, summary
from shardyard.commands.options import AsJson, CatalogFile, Names
from shardyard.terminal import counted, say, say_error, say_json
from shardyard_assets.building.build import BuildReport
from shardyard_assets.catalog import load_catalog
from shardyard_assets.planning.plan import ShardFilter
from shardyard_store.errors import ShardyardError, UsageError
from shardyard_store.errors.messages import as_lines


class Engine(StrEnum):
    local = "local"
    inline = "inline"
    slurm = "slurm"
    dask = "dask"


def build(
    names: Names = None,
    engine: Annotated[
        Engine | None,
        typer.Option(
            metavar="KIND", help="Override the catalog's engine: local, inline, slurm or dask."
        ),
    ] = None,
    workers: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="The number of shards to build at once.")
    ] = None,
    task: Annotated[
        str | None,
        typer.Option(
            metavar="I/N",
            help="Build only every Nth shard, starting at index I, on this machine and "
            "without Dagster. Run a plain `build` afterwards to publish.",
        ),
    ] = None,
    offline: Annotated[
        bool, typer.Option("--offline", help="Use only what `fetch` has downloaded.")
    ] = False,
    allow_shrink: Annotated[
        bool,
        typer.Option(
            "--allow-shrink", help="Publish even if a split has lost more than `max_shrink`."
        ),
    ] = False,
    no_dagster: Annotated[
        bool, typer.Option("--no-dagster", help="Build without recording the run for the UI.")
    ] = False,
    catalog: CatalogFile = None,
    as_json: AsJson = False,
) -> None:
    """Build the shards that are stale, check them, and publish a release."""
    reports = []
    try:
        loaded = load_catalog(catalog)
        datasets = loaded.select(names or ())
        # Concurrent tasks would lock up Dagster's database.
        only = _shard_filter(task) if task else None
        run = builder(loaded, through_dagster=not no_dagster and not task, only=only)
        for dataset in datasets:
            kind = dataset.engine.kind
            if engine or (task and kind != "inline"):
                kind = (engine or Engine.local).value
            overrides = {"kind": kind, "workers": workers or dataset.engine.workers}
            if kind == "local" != dataset.engine.kind:
                # A cluster's worker count would overload this machine.
                overrides["workers"] = workers
            settings = dataset.engine.model_copy(update=overrides)
            checks = dataset.checks.model_copy(update={"max_shrink": 1} if allow_shrink else {})
            reports.append(run(replace(dataset, engine=settings, checks=checks, offline=offline)))
            _print_report(reports[-1], task, quiet=as_json)
    except ShardyardError:
        if as_json:
            say_json(summary(reports))
        raise
    if as_json:
        say_json(summary(reports))
    if any(report.errors for report in reports):
        raise typer.Exit(1)


def _shard_filter(task: str) -> ShardFilter:
    match = re.fullmatch(r"(\d+)/(\d+)", task)
    if not match or int(match[1]) >= int(match[2]):
        raise UsageError(
            f"--task {task} should be I/N, with I from 0 to N - 1, such as 0/4 to 3/4."
        )
    return lambda index, _: index % int(match[2]) == int(match[1])


def _print_report(report: BuildReport, task: str | None, *, quiet: bool) -> None:
    name = report.dataset
    for warning in report.warnings:
        say_error(f"{name}: " + warning, "warning")
    if report.errors:
        say_error(f"{name} was not {'built' if task else 'published'}. " + as_lines(*report.errors))
    elif not quiet:
        state = "published" if report.changed else "is current" if report.published else "stored"
        state = "stays rolled back" if report.rolled_back else state
        what = f"{name}, task {task}" if task else f"{name}@{report.version} {state}"
        rejected = f", {report.rejected:,} rejected" if report.rejected else ""
        model = ""
        if report.built and report.computed is not None:
            model = f"; the model saw {counted(report.computed, 'sample')}"
        say(
            f"{what}: {counted(report.samples, 'sample')}{rejected}; "
            f"{counted(report.built, 'shard')} built, {report.reused:,} reused{model}"
        )
