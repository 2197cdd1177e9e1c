"""`shardyard build`"""

from dataclasses import replace
from enum import StrEnum
from functools import partial
from importlib.util import find_spec
from typing import Annotated

import typer

from shardyard.commands.options import AsJson, CatalogFile, Names
from shardyard.terminal import complain, counted, say, say_json, terminal_progress
from shardyard_assets.build import BuildReport, build_dataset
from shardyard_assets.catalog import load_catalog
from shardyard_store.errors import UsageError, needs_extra

_JSON_FIELDS = ("version", "published", "samples", "built", "reused", "failed", "rejected")


class Engine(StrEnum):
    local = "local"
    inline = "inline"


def build(
    names: Names = None,
    engine: Annotated[Engine | None, typer.Option(help="In place of the catalog's engine.")] = None,
    workers: Annotated[int | None, typer.Option(min=1, help="Shards to build at once.")] = None,
    no_dagster: Annotated[
        bool, typer.Option("--no-dagster", help="Build the same, but leave no history for the UI.")
    ] = False,
    catalog: CatalogFile = None,
    as_json: AsJson = False,
) -> None:
    """Build the shards that are stale, check them, and publish a release."""
    reports = []
    try:
        loaded = load_catalog(catalog)
        datasets = loaded.select(names or ())
        run = partial(build_dataset, progress=terminal_progress())
        with needs_extra("build", "Building"):
            if not find_spec("pandera"):  # only workers import it, and each would fail alike
                raise ModuleNotFoundError(name="pandera")
            if not no_dagster:
                from shardyard_assets.orchestration.jobs import build_through_dagster

                run = partial(build_through_dagster, catalog=loaded.path, **run.keywords)
        overrides = {"kind": engine and engine.value, "workers": workers}
        for dataset in datasets:
            settings = dataset.engine.model_copy(update={k: v for k, v in overrides.items() if v})
            reports.append(run(replace(dataset, engine=settings)))
            _tell(reports[-1], quietly=as_json)
    except UsageError:
        if as_json:
            _say_json(reports)
        raise
    if as_json:
        _say_json(reports)
    if any(report.errors for report in reports):
        raise typer.Exit(1)


def _say_json(reports: list[BuildReport]) -> None:
    datasets = {}
    for report in reports:
        datasets[report.dataset] = {field: getattr(report, field) for field in _JSON_FIELDS}
    say_json({"datasets": datasets})


def _tell(report: BuildReport, *, quietly: bool) -> None:
    name = report.dataset
    for warning in report.warnings:
        complain(f"{name}: {warning}", "warning")
    if report.errors:
        complain(f"{name} was not published. " + "\n".join(report.errors))
    elif not quietly:
        state = "published" if report.changed else "is current" if report.published else "stored"
        rejected = f", {report.rejected:,} rejected" if report.rejected else ""
        say(
            f"{name}@{report.version} {state}: {counted(report.samples, 'sample')}{rejected}; "
            f"{counted(report.built, 'shard')} built, {report.reused:,} reused"
        )
