"""All that Shardyard uses of Dagster beyond its public API, which is why Dagster is pinned.

A test fails if another module imports a private name, or calls a private method of the instance.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import dagster as dg
from dagster._core.definitions.asset_checks.asset_check_evaluation import (
    AssetCheckEvaluationTargetMaterializationData,
)
from dagster._core.definitions.source_asset import SYSTEM_METADATA_KEY_SOURCE_ASSET_OBSERVATION
from dagster._core.definitions.unresolved_asset_job_definition import UnresolvedAssetJobDefinition
from dagster._core.execution.backfill import BulkActionStatus
from dagster.components.utils.translation import TranslationFnResolver

DATA_VERSION = "dagster/data_version"
CODE_VERSION = "dagster/code_version"
HEARTBEAT_TAG = ".dagster/shardyard_alive"  # the UI hides tags with this prefix

AssetJob = UnresolvedAssetJobDefinition
"""What the public `define_asset_job` returns."""

NO_LOG_CAPTURE = {
    "compute_logs": {
        "module": "dagster._core.storage.noop_compute_log_manager",
        "class": "NoOpComputeLogManager",
    }
}

TRANSLATION: dg.Resolver = TranslationFnResolver(lambda dataset: {"dataset": dataset})
"""Reads a component's `translation` as Dagster's own integrations do."""


def home_of(instance: dg.DagsterInstance) -> Path:
    return Path(instance.root_directory)


def tag_run(instance: dg.DagsterInstance, run_id: str, tags: Mapping[str, str]) -> None:
    instance.add_run_tags(run_id, tags)


def last_event_time(instance: dg.DagsterInstance, run_id: str) -> float | None:
    records = instance.get_records_for_run(run_id, limit=1, ascending=False).records
    return records[0].event_log_entry.timestamp if records else None


def fail_run(instance: dg.DagsterInstance, run: dg.DagsterRun, cause: str) -> None:
    """Mark a run as failed, and free the slots that its steps hold in pools."""
    instance.report_run_failed(run, cause)
    if instance.event_log_storage.supports_global_concurrency_limits:
        instance.event_log_storage.free_concurrency_slots_for_run(run.run_id)


def create_pools(instance: dg.DagsterInstance, pools: Iterable[str]) -> None:
    """Give new pools the default limit. Dagster does so only after it has launched their runs."""
    if instance.global_op_concurrency_default_limit:
        for pool in pools:
            instance.event_log_storage.initialize_concurrency_limit_to_default(pool)


def note_on_run(instance: dg.DagsterInstance, run: dg.DagsterRun, note: str) -> None:
    instance.report_engine_event(note, run)


def step_errors(instance: dg.DagsterInstance, run_id: str) -> list[str]:
    """A line for each step that failed in a run, with its name and the cause."""
    lines = []
    for entry in instance.all_logs(run_id, of_type=dg.DagsterEventType.STEP_FAILURE):
        data = entry.get_dagster_event().step_failure_data
        given = data.user_failure_data and data.user_failure_data.description
        lines.append(f"{entry.step_key}: {given or data.error_display_string}".strip())
    return lines


def version_tags(
    data_version: str, code_version: str | None, parents: Iterable[dg.EventLogRecord | None]
) -> dict[str, str]:
    """The tags that Dagster gives an output. Without them the UI calls the asset unsynced."""
    tags = {DATA_VERSION: data_version, "dagster/data_version_is_user_provided": "true"}
    if code_version:
        tags[CODE_VERSION] = code_version
    for parent in parents:
        if parent and (made := parent.asset_materialization):
            name = made.asset_key.to_user_string()
            tags[f"dagster/input_data_version/{name}"] = str(data_version_of(made))
            tags[f"dagster/input_event_pointer/{name}"] = str(parent.storage_id)
    return tags


def data_version_of(made: dg.AssetMaterialization | None) -> str | None:
    return (made.tags or {}).get(DATA_VERSION, "INITIAL") if made else None


def input_version(made: dg.AssetMaterialization | None, asset: dg.AssetKey) -> str | None:
    """The data version of `asset` from which `made` was made."""
    tags = (made.tags if made else None) or {}
    return tags.get(f"dagster/input_data_version/{asset.to_user_string()}")


def check_target(record: dg.EventLogRecord) -> AssetCheckEvaluationTargetMaterializationData:
    """Link a check to a materialisation. Otherwise the UI shows a passed check as missing."""
    return AssetCheckEvaluationTargetMaterializationData(
        storage_id=record.storage_id, run_id=record.run_id, timestamp=record.timestamp
    )


def finished_outputs(
    context: dg.AssetExecutionContext, assets: Sequence[dg.AssetKey]
) -> Iterator[object]:
    """The outputs of a step that has reported by events. Only outputs let later steps run.

    A plain output would be recorded as one more materialisation of every partition in the run,
    all with one data version. Dagster records none for an output with this metadata key.
    """
    silent = {SYSTEM_METADATA_KEY_SOURCE_ASSET_OBSERVATION: True}
    for asset in assets:
        if asset in context.selected_asset_keys:
            yield dg.MaterializeResult(asset_key=asset, metadata=silent)
    for name, check in context.assets_def.check_specs_by_output_name.items():
        if check.key in context.selected_asset_check_keys:
            yield dg.Output(None, name)


def partition_versions(
    instance: dg.DagsterInstance, asset: dg.AssetKey
) -> dict[str, tuple[str, int]]:
    """Each partition's data version, and the id of that event, or 0 if a later run failed it."""
    storage, kind = instance.event_log_storage, dg.DagsterEventType.ASSET_MATERIALIZATION
    attempted = storage.get_latest_asset_partition_materialization_attempts_without_materializations
    failed, events = attempted(asset), storage.get_latest_storage_id_by_partition(asset, kind)
    return {
        key: (tags[DATA_VERSION], 0 if key in failed else events.get(key, 0))
        for key, tags in storage.get_latest_tags_by_partition(asset, kind, [DATA_VERSION]).items()
    }


def passed_partitions(instance: dg.DagsterInstance, check: dg.AssetCheckKey) -> set[str | None]:
    """The partitions whose latest materialisation has passed `check`."""
    return {
        info.partition_key
        for info in instance.event_log_storage.get_asset_check_partition_info([check])
        if info.is_current and info.latest_execution_status.name == "SUCCEEDED"
    }


def backfilled_assets(instance: dg.DagsterInstance) -> set[dg.AssetKey]:
    """The assets of the backfills that are in progress."""
    backfills = instance.get_backfills(status=BulkActionStatus.REQUESTED)
    return {asset for backfill in backfills for asset in backfill.asset_selection or ()}


def planned_assets(instance: dg.DagsterInstance, run: dg.DagsterRun) -> set[dg.AssetKey]:
    """The assets that a run is to materialise. A run of a whole job does not list them itself."""
    if run.asset_selection:
        return set(run.asset_selection)
    if not run.execution_plan_snapshot_id:
        return set()
    return set(instance.get_execution_plan_snapshot(run.execution_plan_snapshot_id).asset_selection)
