"""Building from Python, and what that shares with the `build` command."""

import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from importlib.util import find_spec
from typing import Any

from shardyard.terminal import terminal_progress
from shardyard_assets.building.build import BuildReport, build_dataset
from shardyard_assets.catalog import Catalog, DatasetEntry, load_catalog
from shardyard_assets.planning.plan import ShardFilter
from shardyard_store.errors import ShardyardError, needs_extra
from shardyard_store.errors.messages import as_lines

_JSON_FIELDS = ("version", "published", "samples", "built", "reused", "failed", "rejected")


def build_catalog(
    given: str | os.PathLike[str] | Mapping[str, Any], names: Sequence[str] | None
) -> dict[str, Any]:
    catalog = load_catalog(given)
    # An empty list, as a filter may give, asks for nothing.
    datasets = catalog.select(names or ()) if names is None or names else []
    run = builder(catalog, through_dagster=not isinstance(given, Mapping))  # the UI needs a file
    reports = []
    for dataset in datasets:
        reports.append(report := run(dataset))
        for warning in report.warnings:
            warnings.warn(f"{dataset.name}: {warning}", stacklevel=3)
    failures = [
        f"{report.dataset} was not published. " + as_lines(*report.errors)
        for report in reports
        if report.errors
    ]
    if failures:
        raise ShardyardError(as_lines(*failures))
    return summary(reports)


def builder(
    catalog: Catalog, *, through_dagster: bool, only: ShardFilter | None = None
) -> Callable[[DatasetEntry], BuildReport]:
    """Return the function that builds one of the catalog's datasets."""
    progress = terminal_progress()
    with needs_extra("build", "Building"):
        if not find_spec("pandera"):  # fail once here, not in every worker
            raise ModuleNotFoundError(name="pandera")
        if through_dagster:
            from shardyard_assets.orchestration.jobs import build_through_dagster

            return partial(build_through_dagster, catalog=catalog.path, progress=progress)
    return partial(build_dataset, progress=progress, only=only)


def summary(reports: Iterable[BuildReport]) -> dict[str, Any]:
    """Describe builds as `build --json` does."""
    datasets = {
        report.dataset: {field: getattr(report, field) for field in _JSON_FIELDS}
        | ({} if report.computed is None else {"computed": report.computed})
        for report in reports
    }
    return {"datasets": datasets}
