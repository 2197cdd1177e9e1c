"""Catalogs in a team's Dagster project: prefixes, selections, the component and the resource."""

import os
import subprocess
import sys
from datetime import UTC, datetime
from pathlib import Path

import dagster as dg
import pyarrow.parquet as pq
import pytest
import yaml

from shardyard.definitions import ShardyardResource, load_definitions
from shardyard_assets.orchestration.instance import dagster_home
from shardyard_assets.orchestration.runs import datasets_of
from shardyard_store.errors import UsageError
from tests.helpers import Project, write_classes
from tests.instances import new_instance

INLINE = {"engine": {"kind": "inline"}}
PETS = {"recipe": "images", "source": "data/train", **INLINE}
TIMED = {"schedule": "@daily", "verify": "@weekly"}


@pytest.fixture
def instance(project, tmp_path_factory):
    with new_instance(project, tmp_path_factory) as opened:
        yield opened


def set_family(project, each=2):
    write_classes(project.data / "train", each=each)
    cats = {"recipe": "view", "from": "pets", "params": {"where": "label = 0"}, **INLINE}
    project.write_catalog(pets=PETS | TIMED, cats=cats | {"auto": True})
    with open(project.catalog, "a") as catalog:
        catalog.write("webhook: http://127.0.0.1:9/hook\n")
    return project


def key(text):
    return dg.AssetKey(text.split("/"))


def parents(definitions, asset):
    found = definitions.resolve_asset_graph().get(key(asset)).parent_keys
    return {each.to_user_string() for each in found}


def names_in(definitions):
    return {each.name for each in (*definitions.jobs, *definitions.sensors, *definitions.schedules)}


def rows(instance, asset):
    event = instance.get_latest_materialization_event(key(asset))
    return event and event.asset_materialization.metadata["dagster/row_count"].value


def test_two_catalogs_with_the_same_datasets_keep_apart(project, instance, tmp_path):
    other = set_family(Project(tmp_path / "other"), each=3)
    plain = load_definitions(set_family(project).catalog)
    prefixed = load_definitions(other.catalog, key_prefix="lab/eu-1")
    both = dg.Definitions.merge(plain, prefixed)
    dg.Definitions.validate_loadable(both)
    released = {"build_pets", "refresh_pets", "verify_pets", "discover_pets", "report_failures"}
    assert released <= names_in(plain)
    assert names_in(plain).isdisjoint(names_in(prefixed))
    assert "lab/eu-1/pets/release" in parents(both, "lab/eu-1/cats/raw")

    def tick(name):
        context = dg.build_schedule_context(instance, datetime(2027, 1, 1, tzinfo=UTC))
        return both.resolve_schedule_def(name).evaluate_tick(context)

    busy = both.resolve_job_def("build_pets")
    instance.create_run_for_job(busy, status=dg.DagsterRunStatus.STARTED, tags=busy.run_tags)
    assert "has not ended" in tick("refresh_pets").skip_message
    assert tick("refresh_lab_eu_1_pets").run_requests
    for job in ("refresh_lab_eu_1_pets", "verify_lab_eu_1_pets"):
        result = both.resolve_job_def(job).execute_in_process(instance=instance)
        assert datasets_of(instance.get_run_by_id(result.run_id))[0] == "lab/eu-1/pets"
    assert [rows(instance, f"lab/eu-1/{name}/release") for name in ("pets", "cats")] == [6, 3]
    assert rows(instance, "pets/release") is None
    assert instance.get_dynamic_partitions("lab_eu_1_pets_shards")
    assert not instance.get_dynamic_partitions("pets_shards")

    sensor = both.resolve_sensor_def("discover_lab_eu_1_cats")
    instance.add_dynamic_partitions("lab_eu_1_cats_shards", ["gone"])
    context = dg.build_sensor_context(instance, definitions=both)
    sensor.evaluate_tick(context)
    shards = [shard.id for shard in other.release("cats").split("train").shards]
    assert instance.get_dynamic_partitions("lab_eu_1_cats_shards") == shards


def test_selections_of_one_catalog_join_up(project):
    catalog = set_family(project).catalog
    pets, cats = (load_definitions(catalog, select=each) for each in ("pets", ["cats"]))
    assert [op.name for op in pets.resolve_job_def("refresh_pets").nodes] == ["pets__build"]
    assert not any("pets" in name for name in names_in(cats))
    assert not cats.resolve_asset_graph().get(key("pets/release")).is_materializable
    both = dg.Definitions.merge(pets, cats)
    dg.Definitions.validate_loadable(both)
    assert "pets/release" in parents(both, "cats/raw")
    assert not load_definitions(catalog, select=[]).assets


def test_builds_and_checks_follow_the_keys_that_a_translation_gives(project, instance):
    def translation(spec):
        dataset, asset = (spec.metadata[f"shardyard/{each}"] for each in ("dataset", "asset"))
        new = dataset if asset == "release" else f"{dataset}_{asset}"
        deps = ["scrape"] if (dataset, asset) == ("pets", "raw") else spec.deps
        return spec.replace_attributes(key=["gold", new], group_name="data", deps=deps)

    definitions = load_definitions(set_family(project).catalog, translation=translation)
    assert "scrape" in parents(definitions, "gold/pets_raw")
    assert "gold/pets" in parents(definitions, "gold/cats_raw")
    dg.Definitions.validate_loadable(definitions)
    result = definitions.resolve_job_def("refresh_pets").execute_in_process(instance=instance)
    assert [rows(instance, f"gold/{name}") for name in ("pets", "cats")] == [4, 2]
    checked = {each.asset_check_key for each in result.get_asset_check_evaluations()}
    assert checked
    assert checked <= definitions.resolve_asset_graph().asset_check_keys
    assert {each.path[0] for each in instance.get_asset_keys()} == {"gold"}

    def follow(cursor):
        result = dg.evaluate_automation_conditions(definitions, instance, cursor=cursor)
        return result.get_num_requested(key("gold/cats")), result.cursor

    _, cursor = follow(None)
    requested, cursor = follow(cursor)
    assert requested == 0
    write_classes(project.data / "train", each=3)
    definitions.resolve_job_def("build_pets").execute_in_process(instance=instance)
    assert follow(cursor)[0] == 1


@pytest.mark.parametrize(
    ("options", "told"),
    [
        ({"select": ["pet"]}, "has no dataset 'pet'. Did you mean 'pets'"),
        ({"key_prefix": "my team"}, "'my team' is not allowed"),
        ({"translation": lambda spec: None}, "should be an AssetSpec"),
        ({"translation": lambda spec: spec.replace_attributes(key="one")}, "a key of its own"),
        ({"translation": lambda spec: spec.replace_attributes(partitions_def=None)}, "cannot be"),
    ],
)
def test_a_wrong_option_is_named(project, options, told):
    with pytest.raises(UsageError, match=told):
        load_definitions(set_family(project).catalog, **options)


def test_the_resource_pins_what_loaders_get(project, instance):
    from shardyard_loaders import Images

    first = project.with_pets(each=2).build()["version"]
    assert project.run("tag", "pets", "paper").status == 0
    sizes = []

    @dg.asset(deps=[["pets", "release"]])
    def model(context: dg.AssetExecutionContext, shardyard: ShardyardResource):
        pets = shardyard.release("pets", context)
        project.with_pets(each=3).build()  # published while the asset runs
        sizes.append(len(Images(pets.ref, "train", store=pets.store)))

    resource = ShardyardResource(catalog=str(project.catalog))
    result = dg.materialize([model], instance=instance, resources={"shardyard": resource})
    [made] = result.asset_materializations_for_node("model")
    assert (sizes, made.metadata["release of pets"].value) == ([4], f"pets@{first}")

    resource = ShardyardResource(store=str(project.store))
    assert resource.release("pets@paper").ref == f"pets@{first}" != resource.release("pets").ref
    assert project.run("rollback", "pets").status == 0
    assert resource.release("pets").ref == f"pets@{first}"
    with pytest.raises(dg.Failure, match="Did you mean 'pets'"):
        resource.release("pet")


def test_a_release_shows_its_columns_and_counts(project, instance):
    project.with_pets(each=2, splits=("train", "val"), **INLINE)
    assert project.run("build").status == 0
    shown = instance.get_latest_materialization_event(key("pets/release")).asset_materialization
    columns = {
        each.name: each.type for each in shown.metadata["dagster/column_schema"].value.columns
    }
    table = project.root / "samples.parquet"
    assert project.run("query", "pets", "select * from samples", "--output", table).status == 0
    assert list(columns) == pq.read_schema(table).names
    assert (columns["key"], columns["label"][:3]) == ("string", "int")
    counts = {k: v.value for k, v in shown.metadata.items() if isinstance(v, dg.IntMetadataValue)}
    stored = sum(path.stat().st_size for path in project.store.glob("datasets/pets/shards/*/*"))
    assert counts == {
        "dagster/row_count": 8,
        "samples in train": 4,
        "samples in val": 4,
        "rejected": 0,
        "shards": len(list(project.store.glob("datasets/pets/shards/*"))),
        "bytes": stored,
    }


TRAINING = """\
import dagster as dg
from shardyard.definitions import ShardyardResource

@dg.asset(deps=[["lab", "pets"]])
def model(context: dg.AssetExecutionContext, shardyard: ShardyardResource):
    shardyard.release("pets", context)

@dg.definitions
def training():
    resources = {"shardyard": ShardyardResource(catalog="shardyard.yaml")}
    return dg.Definitions(assets=[model], resources=resources)
"""
ATTRIBUTES = """\
  key_prefix: lab
  select: [pets]
  translation:
    key: "{{ 'lab/' ~ dataset if spec.key.path[-1] == 'release' else spec.key.to_user_string() }}"
post_processing:
  assets:
    - attributes: {owners: ["team:vision"]}
"""


def test_a_project_scaffolded_with_dg_materialises_a_dataset(project, instance, tmp_path):
    root = project.root / "lab"
    (tmp_path / "dg-settings.toml").write_text("[cli.telemetry]\nenabled = false\n")
    environment = os.environ | {
        "DAGSTER_HOME": str(dagster_home(project.catalog)),
        "DAGSTER_DG_UPDATE_CHECK_ENABLED": "0",
        "DG_CLI_CONFIG": str(tmp_path / "dg-settings.toml"),
        "HOME": str(tmp_path),
        "PYTHONPATH": f"{os.environ['PYTHONPATH']}:{root / 'src'}",  # in place of installing it
    }

    def run(program, *arguments, cwd=root):
        command = [Path(sys.executable).with_name(program), *arguments]
        done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr

    run("create-dagster", "project", "lab", "--no-uv-sync", cwd=project.root)
    lab = set_family(Project(root))
    run("dg", "scaffold", "defs", "shardyard.definitions.ShardyardComponent", "datasets")
    defs = root / "src/lab/defs/datasets/defs.yaml"
    assert yaml.safe_load(defs.read_text())["attributes"] == {
        "catalog": "{{ context.project_root }}/shardyard.yaml"
    }
    defs.write_text(defs.read_text() + ATTRIBUTES)
    (root / "src/lab/defs/training.py").write_text(TRAINING)
    instance.add_dynamic_partitions("lab_pets_shards", ["pending"])
    assets = "lab/pets/raw,lab/pets/shards,lab/pets,model"
    run("dg", "launch", "--assets", assets, "--partition", "pending")
    assert rows(instance, "lab/pets") == len(lab.samples()) == 4
    made = instance.get_latest_materialization_event(key("model")).asset_materialization
    assert made.metadata["release of pets"].value == lab.release().ref
