"""A catalog as Dagster definitions. Loading them imports no torch and touches no source."""

import os
from functools import partial
from pathlib import Path

import dagster as dg

from shardyard_assets.catalog import Dataset, load_catalog
from shardyard_assets.orchestration.assets import broken_asset, dataset_assets
from shardyard_assets.orchestration.jobs import build_job
from shardyard_schedules.discovery import discovery_sensor
from shardyard_store.store import NAME_PATTERN

__all__ = ["defs", "load_definitions"]


def load_definitions(catalog: str | os.PathLike[str] | None = None) -> dg.Definitions:
    """Each dataset's three assets, its build job and its sensor."""
    loaded = load_catalog(catalog)
    assets, jobs, sensors = [], [], []
    for name, dataset in loaded.datasets.items():
        load = partial(_reload, loaded.path, name)
        assets += dataset_assets(dataset, load)
        jobs.append(build_job(name, load))
        sensors.append(discovery_sensor(name, load))
    for name, problem in loaded.broken.items():
        if NAME_PATTERN.fullmatch(name):
            assets.append(broken_asset(name, problem))
    return dg.Definitions(assets=assets, jobs=jobs, sensors=sensors)


@dg.definitions
def defs() -> dg.Definitions:
    """What `workspace.yaml` names: the catalog in `SHARDYARD_CATALOG`, or in the working folder."""
    executor = dg.Definitions(executor=dg.in_process_executor)
    return dg.Definitions.merge(load_definitions(), executor)


def _reload(catalog: Path, name: str) -> Dataset:
    return load_catalog(catalog).select([name])[0]
