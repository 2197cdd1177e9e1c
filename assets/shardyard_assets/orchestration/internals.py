"""Every private name of Dagster's that Shardyard uses. A test fails if one of them moves."""

from collections.abc import Collection

import dagster as dg
from dagster._core.definitions.asset_checks.asset_check_evaluation import (
    AssetCheckEvaluationTargetMaterializationData,
)

DATA_VERSION = "dagster/data_version"
CODE_VERSION = "dagster/code_version"


def version_tags(
    data_version: str, code_version: str | None, parent: dg.EventLogRecord | None
) -> dict[str, str]:
    """The tags that Dagster gives an output. Without them the UI calls the asset unsynced."""
    tags = {DATA_VERSION: data_version, "dagster/data_version_is_user_provided": "true"}
    if code_version:
        tags[CODE_VERSION] = code_version
    if parent and (made := parent.asset_materialization):
        name = made.asset_key.to_user_string()
        tags[f"dagster/input_data_version/{name}"] = (made.tags or {}).get(DATA_VERSION, "")
        tags[f"dagster/input_event_pointer/{name}"] = str(parent.storage_id)
    return tags


def check_target(record: dg.EventLogRecord) -> AssetCheckEvaluationTargetMaterializationData:
    """Without it the UI shows a passed check as missing."""
    return AssetCheckEvaluationTargetMaterializationData(
        storage_id=record.storage_id, run_id=record.run_id, timestamp=record.timestamp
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
