"""The sensor that keeps a dataset's Dagster partitions in step with its planned shards."""

import threading

import dagster as dg

from shardyard_assets.orchestration.names import PENDING, Names
from shardyard_assets.orchestration.runs import fail_killed_runs
from shardyard_assets.orchestration.steps import LoadEntry
from shardyard_assets.planning.dry_run import shard_ids
from shardyard_store.errors import ShardyardError


def discovery_sensor(names: Names, load: LoadEntry) -> dg.SensorDefinition:
    """Each dataset has its own sensor, so a slow or broken source does not delay the others."""
    listing = threading.Lock()

    @dg.sensor(
        name=f"discover_{names.group}",
        description=f"Lists the source of `{names.dataset}`, and gives each shard a partition.",
        minimum_interval_seconds=60,
        default_status=dg.DefaultSensorStatus.RUNNING,
    )
    def discover(context: dg.SensorEvaluationContext) -> dg.SensorResult:
        instance = context.instance
        fail_killed_runs(instance)
        known = instance.get_dynamic_partitions(names.partitions)
        # Dagster abandons a slow tick without stopping it. Such ticks could use up all its threads.
        if not listing.acquire(blocking=False):
            return dg.SensorResult(skip_reason="An earlier tick is still listing the source.")
        try:
            wanted = shard_ids(load())
            outcome = f"The source makes {len(wanted):,} shards."
        except ShardyardError as error:
            # With no partition the UI could launch nothing, and so would never show the error.
            wanted, outcome = list(known) or [PENDING], str(error)
        finally:
            listing.release()
        new = sorted(set(wanted) - set(known))
        gone = sorted(set(known) - set(wanted))
        requests: list[dg.AddDynamicPartitionsRequest | dg.DeleteDynamicPartitionsRequest] = []
        if new:
            requests.append(dg.AddDynamicPartitionsRequest(names.partitions, new))
        if gone and not _is_being_backfilled(instance, names):
            requests.append(dg.DeleteDynamicPartitionsRequest(names.partitions, gone))
        return dg.SensorResult(skip_reason=outcome, dynamic_partitions_requests=requests)

    return discover


def _is_being_backfilled(instance: dg.DagsterInstance, names: Names) -> bool:
    """Whether a backfill is running. It would break if one of its partitions were deleted."""
    return any(
        backfill.status.name == "REQUESTED"
        and {names.raw, names.shards} & set(backfill.asset_selection or ())
        for backfill in instance.get_backfills(limit=100)
    )
