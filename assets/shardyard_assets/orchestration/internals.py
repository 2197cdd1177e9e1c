"""All that Shardyard uses of Dagster beyond its public API, which is why Dagster is pinned.

A test fails if another module imports a private name, or calls a private method of the instance.
"""

from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

import dagster as dg
from dagster._core.definitions.asset_checks.asset_check_evaluation import (
    AssetCheckEvaluationTargetMaterializationData,
)
from dagster._core.definitions.source_asset import SYSTEM_METADATA_KEY_SOURCE_ASSET_OBSERVATION
from dagster.components.utils.translation import TranslationFnResolver

DATA_VERSION = "dagster/data_version"
CODE_VERSION = "dagster/code_version"
HEARTBEAT_TAG = ".dagster/shardyard_alive"  # the UI hides tags with this prefix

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
            tags[f"dagster/input_data_version/{name}"] = (made.tags or {}).get(DATA_VERSION, "")
            tags[f"dagster/input_event_pointer/{name}"] = str(parent.storage_id)
    return tags


def check_target(record: dg.EventLogRecord) -> AssetCheckEvaluationTargetMaterializationData:
    """Link a check to a materialisation. Otherwise the UI shows a passed check as missing."""
    return AssetCheckEvaluationTargetMaterializationData(
        storage_id=record.storage_id, run_id=record.run_id, timestamp=record.timestamp
    )


def silent_output(asset: dg.AssetKey) -> dg.MaterializeResult[None]:
    """An output that lets the steps downstream of `asset` run, which events alone do not.

    A plain output would be recorded as one more materialisation of every partition in the run,
    all with one data version. Dagster records none for an output with this metadata key.
    """
    return dg.MaterializeResult(
        asset_key=asset, metadata={SYSTEM_METADATA_KEY_SOURCE_ASSET_OBSERVATION: True}
    )


def green_partitions(
    instance: dg.DagsterInstance, asset: dg.AssetKey, checks: Collection[str]
) -> dict[str, str]:
    """The data version of each partition that is materialised and passed all `checks`."""
    storage = instance.event_log_storage
    passed: dict[str | None, int] = {}
    keys = [dg.AssetCheckKey(asset, name) for name in checks]
    for info in storage.get_asset_check_partition_info(keys):
        if info.is_current and info.latest_execution_status.name == "SUCCEEDED":
            passed[info.partition_key] = passed.get(info.partition_key, 0) + 1
    attempted = storage.get_latest_asset_partition_materialization_attempts_without_materializations
    failed = attempted(asset)
    tags = storage.get_latest_tags_by_partition(
        asset, dg.DagsterEventType.ASSET_MATERIALIZATION, [DATA_VERSION]
    )
    return {
        partition: found[DATA_VERSION]
        for partition, found in tags.items()
        if passed.get(partition) == len(checks) and partition not in failed
    }
