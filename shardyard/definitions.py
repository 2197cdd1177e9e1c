"""A catalog as Dagster definitions. Loading them neither imports torch nor reads a source."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated

import dagster as dg
from pydantic import BaseModel

from shardyard_assets.catalog import Catalog, DatasetEntry, load_catalog
from shardyard_assets.orchestration.assets import broken_asset, dataset_assets
from shardyard_assets.orchestration.automation import automation_sensor
from shardyard_assets.orchestration.internals import TRANSLATION
from shardyard_assets.orchestration.jobs import Job, build_job, refresh_job, verify_job
from shardyard_assets.orchestration.names import Names, checked_prefix
from shardyard_assets.orchestration.resource import ShardyardResource
from shardyard_assets.orchestration.specs import catalog_specs
from shardyard_schedules.discovery import discovery_sensor
from shardyard_schedules.schedules import refresh_schedule, verify_schedule
from shardyard_schedules.webhook import webhook_sensor
from shardyard_store.errors import UsageError, nearest_hint
from shardyard_store.io.locate import CATALOG_NAME

__all__ = ["ShardyardComponent", "ShardyardResource", "defs", "load_definitions"]


def load_definitions(
    catalog: str | os.PathLike[str] | None = None,
    *,
    key_prefix: str | Sequence[str] | None = None,
    select: str | Sequence[str] | None = None,
    translation: Callable[[dg.AssetSpec], dg.AssetSpec] | None = None,
) -> dg.Definitions:
    """Return the assets, jobs, sensors and schedules of the datasets in `select`, or of all.

    `key_prefix` goes before each asset key, and into the names of groups, jobs and sensors.
    `translation` is given each asset's spec, and returns the one to use.
    """
    whole, prefix = load_catalog(catalog), checked_prefix(key_prefix)
    specs = catalog_specs(whole, prefix, translation)
    loaded = whole if select is None else _selected(whole, select)
    assets, sensors, schedules = [], [], []
    jobs: list[Job] = []
    for name, dataset in loaded.datasets.items():
        names, load = specs[name].names, partial(_reload, loaded.path, name)
        assets += dataset_assets(dataset, specs[name], load)
        jobs.append(build_job(names))
        sensors.append(discovery_sensor(specs[name], load, loaded.path, probe=dataset.traits.auto))
        if dataset.schedule:
            family = loaded.with_descendants(name)
            jobs.append(job := refresh_job(names, family))
            schedule, sensor = refresh_schedule(job, dataset.schedule, loaded.path, names, family)
            schedules.append(schedule)
            sensors.append(sensor)
        if dataset.verify:
            jobs.append(verify_job(specs[name], load))
            schedules.append(verify_schedule(jobs[-1], dataset.verify, load))
    selection = None if select is None else loaded
    if auto := [specs[name].names for name, each in loaded.datasets.items() if each.traits.auto]:
        sensors.append(automation_sensor(_sensor_name("follow_sources", prefix, selection), auto))
    for name, problem in loaded.broken.items():
        if name in specs:
            assets.append(broken_asset(specs[name], problem))
    if loaded.webhook and (select is None or loaded.datasets):
        watched = [Names(name, prefix).qualified for name in (*loaded.datasets, *loaded.broken)]
        name = _sensor_name("report_failures", prefix, selection)
        sensors.append(webhook_sensor(name, loaded.webhook, watched))
    return dg.Definitions(assets=assets, jobs=jobs, sensors=sensors, schedules=schedules)


@dg.definitions
def defs() -> dg.Definitions:
    """The target of `workspace.yaml`. It loads `SHARDYARD_CATALOG`, or `./shardyard.yaml`."""
    executor = dg.Definitions(executor=dg.in_process_executor)
    return dg.Definitions.merge(load_definitions(), executor)


class _ScaffoldParams(BaseModel):
    catalog: str | None = None


class _Scaffolder(dg.Scaffolder[_ScaffoldParams]):
    """Writes the `defs.yaml` for `dg scaffold defs`."""

    @classmethod
    def get_scaffold_params(cls) -> type[_ScaffoldParams]:
        return _ScaffoldParams

    def scaffold(self, request: dg.ScaffoldRequest[_ScaffoldParams]) -> None:
        root = request.project_root or Path.cwd()
        catalog = os.path.relpath(request.params.catalog or root / CATALOG_NAME, root)
        dg.scaffold_component(request, {"catalog": f"{{{{ context.project_root }}}}/{catalog}"})


def _catalog_path(context: dg.ResolutionContext, given: str) -> Path:
    path = str(context.resolve_value(given))
    return context.resolve_source_relative_path(os.path.expanduser(path))


@dg.scaffold_with(_Scaffolder)
@dataclass
class ShardyardComponent(dg.Component, dg.Resolvable):
    """Adds the datasets of a Shardyard catalog, with their checks, jobs, sensors and schedules."""

    catalog: Annotated[
        str | os.PathLike[str],
        dg.Resolver(
            _catalog_path,
            model_field_type=str,
            description="The catalog's path. A relative one starts at this file's folder.",
            examples=["{{ context.project_root }}/shardyard.yaml"],
        ),
    ]
    key_prefix: Annotated[
        str | list[str] | None,
        dg.Resolver.default(description="Goes before each asset key, and into every other name."),
    ] = None
    select: Annotated[
        str | list[str] | None,
        dg.Resolver.default(description="The names of the datasets to add. By default, all."),
    ] = None
    translation: Annotated[Callable[[dg.AssetSpec, str], dg.AssetSpec] | None, TRANSLATION] = None

    def get_asset_spec(self, spec: dg.AssetSpec) -> dg.AssetSpec:
        """Return the spec to use for an asset. This applies `translation`; override it for more."""
        dataset = spec.metadata["shardyard/dataset"]
        return self.translation(spec, dataset) if self.translation else spec

    def build_defs(self, context: dg.ComponentLoadContext) -> dg.Definitions:
        return load_definitions(
            self.catalog,
            key_prefix=self.key_prefix,
            select=self.select,
            translation=self.get_asset_spec,
        )


def _selected(catalog: Catalog, select: str | Sequence[str]) -> Catalog:
    """The catalog with only the named entries, valid or not."""
    names = [select] if isinstance(select, str) else select
    known = [*catalog.datasets, *catalog.broken]
    for name in names:
        if name not in known:
            raise UsageError(f"{catalog.path} has no dataset '{name}'. {nearest_hint(name, known)}")
    return replace(
        catalog,
        datasets={name: each for name, each in catalog.datasets.items() if name in names},
        broken={name: each for name, each in catalog.broken.items() if name in names},
    )


def _sensor_name(work: str, prefix: tuple[str, ...], selection: Catalog | None) -> str:
    """The name of a sensor that serves many datasets, which differs between parts of a project."""
    first = sorted(selection.datasets)[:1] if selection else []
    return "_".join([work, *prefix, *first]).replace("-", "_")


def _reload(catalog: Path, name: str) -> DatasetEntry:
    return load_catalog(catalog).select([name])[0]
