"""The automation condition of a dataset with `auto: true`, and the sensor that evaluates it."""

from collections.abc import Sequence

import dagster as dg

from shardyard_assets.orchestration.names import Names

_Condition = dg.AutomationCondition


def follow_inputs(names: Names) -> dg.AutomationCondition[dg.AssetKey]:
    """Request the release once for each change of its source or of a parent's release.

    Dagster's `eager` would follow the partitions of `shards`, which the release itself builds.
    """
    shards, source = (dg.AssetSelection.assets(each) for each in (names.shards, names.source))
    changed = _Condition.any_deps_match(_Condition.data_version_changed()).ignore(shards)
    is_due = _Condition.missing() | _Condition.in_progress() | _Condition.will_be_requested()
    waits = _Condition.any_deps_match(is_due).ignore(shards | source)
    wanted = (changed | _Condition.initial_evaluation()).since(
        _Condition.newly_requested() & ~changed
    )
    return (
        wanted.with_label("its source or a parent has changed")
        & ~waits.with_label("a parent is due")
        & ~_Condition.in_progress()
    ).with_label("follows its source and parents")


def automation_sensor(name: str, datasets: Sequence[Names]) -> dg.SensorDefinition:
    """An automation sensor that starts by itself. Dagster's default one is off until started."""
    return dg.AutomationConditionSensorDefinition(
        name,
        target=dg.AssetSelection.assets(*(names.release for names in datasets)),
        description="Builds each dataset with `auto: true` when its source or a parent changes.",
        default_status=dg.DefaultSensorStatus.RUNNING,
    )
