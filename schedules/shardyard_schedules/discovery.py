"""The sensor that keeps what Dagster shows of a dataset in step with its source and its store."""

import time
from collections.abc import Iterator
from pathlib import Path

import dagster as dg

from shardyard_assets.orchestration.names import PENDING
from shardyard_assets.orchestration.reporting import (
    Event,
    Reporter,
    report_outside_run,
    set_partitions,
)
from shardyard_assets.orchestration.runs import fail_killed_runs, is_requested
from shardyard_assets.orchestration.specs import DatasetSpecs
from shardyard_assets.orchestration.steps import LoadEntry
from shardyard_schedules.surveys import Survey, Surveyor, tick_seconds
from shardyard_store.errors import ShardyardError

_BUSY = "It is being built."


def discovery_sensor(
    specs: DatasetSpecs, load: LoadEntry, catalog: Path, *, probe: bool
) -> dg.SensorDefinition:
    """Each dataset has its own sensor, so a slow or broken source does not delay the others."""
    names = specs.names
    assets = {names.raw, names.shards, names.release}

    @dg.sensor(
        name=f"discover_{names.group}",
        description=f"Plans `{names.dataset}`, and shows which of its partitions are out of date.",
        asset_selection=dg.AssetSelection.assets(*sorted(assets)),
        minimum_interval_seconds=60,
        default_status=dg.DefaultSensorStatus.RUNNING,
    )
    def discover(context: dg.SensorEvaluationContext) -> dg.SkipReason:
        instance, start, limit = context.instance, time.monotonic(), tick_seconds("SENSOR")
        fail_killed_runs(instance)
        if is_requested(instance, assets):
            return dg.SkipReason(_BUSY)
        survey = Surveyor(catalog, names.dataset, probe).survey(start + limit / 3)
        if is_requested(instance, assets):
            return dg.SkipReason(_BUSY)
        survey = survey or Survey("unknown", "Planning is in progress.")
        # With no partition the UI could launch nothing, and so would never show an error.
        known = instance.get_dynamic_partitions(names.partitions)
        set_partitions(instance, names, survey.keys or known or [PENDING])
        try:
            events = _events(Reporter(instance, specs, load()), survey, start + limit / 2)
            report_outside_run(instance, names, events)
        except ShardyardError as error:
            return dg.SkipReason(str(error))
        return dg.SkipReason(survey.reason)

    return discover


def _events(reporter: Reporter, survey: Survey, deadline: float) -> Iterator[Event]:
    """What Dagster does not show yet. Partitions left at `deadline` wait for the next tick.

    The events are not left to the daemon, because each refers to the stored id of another.
    """
    shown, built = reporter.shown(), reporter.built_versions()
    is_current = survey.state == "current"
    is_reported = is_rebuilt = False
    for partition in survey.partitions:
        wanted, old = partition.versions, shown.get(partition.key)
        if wanted == old or time.monotonic() > deadline:
            continue
        if not wanted.shards:
            if old and old.raw != wanted.raw:  # a new partition is shown as missing
                yield from reporter.raw(partition)
        elif is_current or not partition.rejects:  # only a build can tell whether they block
            is_rebuilt |= built.get(partition.key) != wanted.shards
            yield from reporter.raw(partition)
            yield from reporter.shards(partition)
            is_reported = True
    if is_reported and is_current:
        yield from reporter.overall(survey.checks)
    yield from reporter.latest(in_sync=is_current, again=is_current and is_rebuilt)
    if survey.state != "unknown":
        yield from reporter.source(survey.change, survey.reason)
