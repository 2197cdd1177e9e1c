"""A catalog as Dagster definitions. Loading them neither imports torch nor reads a source."""

import os
from functools import partial
from pathlib import Path

import dagster as dg

from shardyard_assets.catalog import DatasetEntry, load_catalog
from shardyard_assets.orchestration.assets import broken_asset, dataset_assets
from shardyard_assets.orchestration.jobs import build_job, build_op, refresh_job, verify_job
from shardyard_schedules.discovery import discovery_sensor
from shardyard_schedules.schedules import refresh_schedule, verify_schedule
from shardyard_schedules.webhook import webhook_sensor
from shardyard_store.releases.store import NAME_PATTERN

__all__ = ["defs", "load_definitions"]


def load_definitions(catalog: str | os.PathLike[str] | None = None) -> dg.Definitions:
    """Return the assets, jobs, sensors and schedules of every dataset in the catalog."""
    loaded = load_catalog(catalog)
    loads = {name: partial(_reload, loaded.path, name) for name in loaded.datasets}
    builds = {name: build_op(name, load) for name, load in loads.items()}
    assets, jobs, sensors, schedules = [], [], [], []
    for name, dataset in loaded.datasets.items():
        load = loads[name]
        assets += dataset_assets(dataset, load)
        jobs.append(build_job(name, builds[name]))
        sensors.append(discovery_sensor(name, load))
        if dataset.schedule:
            family = loaded.with_descendants(name)
            jobs.append(refresh_job(family, builds))
            names = [each.name for each in family]
            schedules.append(refresh_schedule(jobs[-1], dataset.schedule, loaded.path, names))
        if dataset.verify:
            jobs.append(verify_job(name, load))
            schedules.append(verify_schedule(jobs[-1], dataset.verify, load))
    for name, problem in loaded.broken.items():
        if NAME_PATTERN.fullmatch(name):
            assets.append(broken_asset(name, problem))
    if loaded.webhook:
        sensors.append(webhook_sensor(loaded.webhook, [*loaded.datasets, *loaded.broken]))
    return dg.Definitions(assets=assets, jobs=jobs, sensors=sensors, schedules=schedules)


@dg.definitions
def defs() -> dg.Definitions:
    """The target of `workspace.yaml`. It loads `SHARDYARD_CATALOG`, or `./shardyard.yaml`."""
    executor = dg.Definitions(executor=dg.in_process_executor)
    return dg.Definitions.merge(load_definitions(), executor)


def _reload(catalog: Path, name: str) -> DatasetEntry:
    return load_catalog(catalog).select([name])[0]
