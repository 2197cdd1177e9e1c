"""The assets, checks and job, on a real Dagster instance."""

import subprocess
import sys

import dagster as dg
import pytest

from shardyard.definitions import load_definitions
from shardyard_assets.orchestration import internals, partitions, runs
from shardyard_assets.orchestration.instance import open_instance
from tests.helpers import write_image
from tests.instances import new_instance

SOURCE, RAW, SHARDS, RELEASE = (
    dg.AssetKey(["pets", name]) for name in ("source", "raw", "shards", "release")
)


@pytest.fixture
def instance(project, tmp_path_factory):
    with new_instance(project, tmp_path_factory) as opened:
        yield opened


def build(project):
    return project.run("build", "--json", "--engine", "inline")


def materialise(project, instance, selection, keys=None, own=()):
    """As a backfill does: one run over a range of partitions."""
    tags = {}
    if keys:
        instance.add_dynamic_partitions("pets_shards", keys)
        tags = {
            "dagster/asset_partition_range_start": keys[0],
            "dagster/asset_partition_range_end": keys[-1],
        }
    assets = [*load_definitions(project.catalog).assets, *own]
    return dg.materialize(
        assets, selection=selection, instance=instance, tags=tags, raise_on_error=False
    )


def materialised(instance, run_id, asset):
    records = instance.fetch_materializations(asset, limit=1000).records
    return [each.asset_materialization for each in records if each.run_id == run_id]


def green_partitions(instance):
    states = instance.get_status_by_partition(
        SHARDS,
        instance.get_dynamic_partitions("pets_shards"),
        dg.DynamicPartitionsDefinition(name="pets_shards"),
    )
    passed = [
        internals.passed_partitions(instance, dg.AssetCheckKey(SHARDS, name))
        for name in ("reads_back", "samples_accepted")
    ]
    built = {key for key, state in states.items() if state and state.name == "MATERIALIZED"}
    return built.intersection(*passed)


def failed_checks(result):
    return {
        (e.check_name, e.partition) for e in result.get_asset_check_evaluations() if not e.passed
    }


def test_the_graph(project):
    graph = load_definitions(project.with_pets().catalog).resolve_asset_graph()
    found = {
        node.key: (node.group_name, node.is_partitioned, node.parent_keys, len(node.check_keys))
        for node in graph.asset_nodes
    }
    assert found == {
        SOURCE: ("pets", False, set(), 0),
        RAW: ("pets", True, {SOURCE}, 2),
        SHARDS: ("pets", True, {RAW}, 3),
        RELEASE: ("pets", False, {SHARDS, SOURCE}, 8),
    }
    assert all(graph.get(key).blocking for key in graph.asset_check_keys)


def test_a_build_reports_what_changed_and_a_lost_history_is_filled_again(project, instance):
    first = build(project.with_pets(each=4)).json["pets"]
    ids = {shard.id for shard in project.release().split("train").shards}
    assert set(instance.get_dynamic_partitions("pets_shards")) == ids
    assert green_partitions(instance) == ids
    assert instance.get_materialized_partitions(RAW) == ids
    [run] = instance.get_runs()
    [release] = materialised(instance, run.run_id, RELEASE)
    assert (run.job_name, run.is_success) == ("build_pets", True)
    assert release.tags["dagster/data_version"] == first["version"]
    shards = materialised(instance, run.run_id, SHARDS)
    assert sum(each.metadata["dagster/partition_row_count"].value for each in shards) == 8
    assert len({each.tags["dagster/data_version"] for each in shards}) == len(ids)

    (project.data / "train/cat/000.jpg").unlink()
    second = build(project).json["pets"]
    ids = {shard.id for shard in project.release().split("train").shards}
    assert set(instance.get_dynamic_partitions("pets_shards")) == ids
    assert (
        len(materialised(instance, instance.get_runs()[0].run_id, SHARDS)) == second["built"] == 1
    )

    instance.wipe_assets([RAW, SHARDS, RELEASE])
    assert build(project).json["pets"]["built"] == 0
    assert len(materialised(instance, instance.get_runs()[0].run_id, SHARDS)) == len(ids)


def test_many_shards_are_grouped_and_a_change_reports_one_group(project, instance, monkeypatch):
    monkeypatch.setattr(partitions, "MAX_PARTITIONS", 16)
    build(project.with_pets(each=12, params={"max_count": 1}))
    ids = [shard.id for shard in project.release().split("train").shards]
    keys = instance.get_dynamic_partitions("pets_shards")
    assert set(keys) == {each[: len("train-0")] for each in ids} == green_partitions(instance)
    [run] = instance.get_runs()
    shown = materialised(instance, run.run_id, SHARDS)
    assert sum(each.metadata["dagster/partition_row_count"].value for each in shown) == 24
    events = [each.dagster_event for each in instance.all_logs(run.run_id) if each.dagster_event]
    data = [e.event_specific_data for e in events if e.event_type_value == "ASSET_CHECK_EVALUATION"]
    assert sum(bool(each.partition) for each in data) == 2 * len(keys)

    write_image(project.data / "train/cat/003.jpg", seed=1)
    [stale] = project.stale()
    result = materialise(project, instance, [RAW, SHARDS], [stale[: len("train-0")]])
    assert (result.success, project.stale()) == (True, {})
    assert build(project).json["pets"]["built"] == 0
    assert materialised(instance, instance.get_runs()[0].run_id, SHARDS) == []


def test_one_broken_image_fails_its_partition_alone_and_gates_the_release(project, instance):
    project.with_pets(each=6, engine={"kind": "inline"})
    broken = project.data / "train/dog/004.jpg"
    broken.write_bytes(broken.read_bytes()[:700])
    keys = list(project.stale())
    result = materialise(project, instance, [RAW, SHARDS], keys)
    [(check, partition)] = failed_checks(result)
    assert (result.success, check) == (False, "samples_accepted")
    assert instance.get_materialized_partitions(SHARDS) == set(keys) - {partition}
    assert list(project.rejects()) == ["dog/004.jpg"]
    assert not materialise(project, instance, [RAW, SHARDS], [partition]).success
    assert "dog/004.jpg" in project.run("status").out

    result = materialise(project, instance, [RELEASE])
    assert (result.success, failed_checks(result)) == (
        False,
        {("rejects_within_budget", None), (check, partition)},
    )
    assert instance.get_latest_materialization_event(RELEASE) is None

    write_image(broken)
    assert build(project).status == 0
    assert green_partitions(instance) == set(keys)


def test_raw_alone_and_checks_alone_build_and_publish_nothing(project, instance):
    keys = list(project.with_pets(each=6, engine={"kind": "inline"}).stale())
    assert materialise(project, instance, [RAW], keys).success
    assert instance.get_materialized_partitions(RAW) == set(keys)
    assert list(project.stale()) == keys
    assert materialise(project, instance, [SHARDS], keys[:1]).success
    checks = dg.AssetSelection.checks_for_assets(RELEASE)
    assert failed_checks(materialise(project, instance, checks)) == {("all_shards_present", None)}
    assert materialise(project, instance, [SHARDS], keys).success
    result = materialise(project, instance, checks)
    assert [each.passed for each in result.get_asset_check_evaluations()] == [True] * 8
    assert project.run("status", "--json").json["pets"]["version"] is None
    assert materialise(project, instance, [RELEASE]).success
    assert len(project.samples()) == 12


@pytest.mark.parametrize("pending", [False, True])
def test_one_run_of_all_three_assets_publishes(project, instance, pending):
    [key] = project.with_pets(params={}, engine={"kind": "inline"}).stale()
    result = materialise(project, instance, [RAW, SHARDS, RELEASE], ["pending" if pending else key])
    assert (result.success, failed_checks(result)) == (True, set())
    assert len(materialised(instance, result.run_id, RELEASE)) == 1
    assert not [e for e in instance.all_logs(result.run_id) if "did not yield" in e.user_message]
    assert len(project.samples()) == 20


def test_a_teams_asset_follows_the_release_in_one_run_unless_nothing_is_published(
    project, instance
):
    keys = list(project.with_pets(each=6, engine={"kind": "inline"}).stale())
    trained_on = []

    @dg.asset(deps=[["pets", "release"]])
    def model():
        trained_on.append(project.release().manifest.version)

    selection = [RAW, SHARDS, RELEASE, model.key]
    result = materialise(project, instance, selection, keys, [model])
    assert (result.success, trained_on) == (True, [project.release().manifest.version])
    shards = materialised(instance, result.run_id, SHARDS)
    assert sorted(each.partition for each in shards) == sorted(keys)
    assert green_partitions(instance) == set(keys)
    assert len(materialised(instance, result.run_id, RELEASE)) == 1

    (project.data / "train/cat/000.jpg").write_bytes(b"no image")
    assert not materialise(project, instance, [RELEASE, model.key], own=[model]).success
    assert len(trained_on) == 1


def test_a_failed_build_gives_one_message_and_a_failed_run(project, instance):
    project.set_pets()
    result = build(project)
    assert (result.status, result.err.count("\n")) == (1, 1)
    assert result.json["pets"]["published"] is False
    assert instance.get_runs()[0].is_failure


def test_a_killed_run_is_marked_as_failed(project, instance):
    script = "from shardyard_store.io.processes import this_process; print(this_process())"
    ended = subprocess.check_output([sys.executable, "-c", script], text=True).strip()
    job = load_definitions(project.with_pets().catalog).resolve_job_def("build_pets")
    started = dg.DagsterRunStatus.STARTED
    dead, elsewhere = (
        instance.create_run_for_job(job, status=started, tags={"shardyard/process": process})
        for process in (ended, "another-host.1")
    )
    with open_instance(project.catalog):
        assert instance.get_run_by_id(dead.run_id).is_failure
        assert instance.get_run_by_id(elsewhere.run_id).status == started


def test_a_teams_own_step_after_ours_is_not_taken_for_dead(project, instance, monkeypatch):
    """Under Dagster's default executor, the process of our step has ended by then."""
    project.with_pets(each=2, engine={"kind": "inline"}).build()

    @dg.asset(deps=[RELEASE])
    def model(context):
        monkeypatch.setattr(runs, "has_ended", lambda process: True)
        monkeypatch.setattr(runs, "_HEARTBEAT_TIMEOUT_SECONDS", -1)
        assert runs.datasets_of(instance.get_run_by_id(context.run.run_id)) == ["pets"]
        assert runs.unfinished_runs(instance) == []
        assert not instance.get_run_by_id(context.run.run_id).is_finished

    assets = [*load_definitions(project.catalog).assets, model]
    result = dg.materialize(assets, selection=[RELEASE, model.key], instance=instance)
    assert result.is_node_success("model")
