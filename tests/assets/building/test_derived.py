"""Datasets that are made `from:` another's release."""

import dagster as dg
import pytest

from shardyard.definitions import load_definitions
from shardyard_store.io.arrow import map_table
from tests.helpers import write_image

RECIPE = """
from pandera.pyarrow import DataFrameSchema
from shardyard_assets.recipes import Recipe
from shardyard_store.io.arrow import map_table

class Keys(Recipe):
    derives = True

    def list_inputs(self, source, access):
        return access.parent_shards(source)

    def build(self, job):
        [parent] = job.inputs()
        with parent.parent.file("samples.arrow").on_disk() as path:
            table = map_table(path)
        (job.folder / "keys.txt").write_text(" ".join(table["key"].to_pylist()))
        return table.select(["key", "source", "content_hash"])

    def schema(self, summary):
        return DataFrameSchema({})

    def read_back(self, job):
        return (job.folder / "keys.txt").read_text().split()
"""
PETS = {
    "recipe": "images",
    "source": "data/{split}",
    "splits": ["train", "val"],
    "params": {"max_count": 6},
}


def keys(parent="pets", **more):
    return {"recipe": "copier:Keys", "from": parent, **more}


@pytest.fixture
def derived(project):
    (project.with_pets(splits=["train", "val"]).root / "copier.py").write_text(RECIPE)
    project.write_catalog(keys=keys(), pets=PETS)
    return project


def test_it_waits_for_its_parent_then_follows_it_shard_by_shard(derived):
    assert list(derived.run("plan", "keys", "--json").json["keys"]["stale"]) == ["pending"]
    alone = derived.try_build("keys")
    assert alone.status == 1
    assert "'pets', which has no release" in alone.err

    first = derived.try_build().json
    assert list(first) == ["pets", "keys"]
    assert (first["keys"]["built"], first["keys"]["samples"]) == (first["pets"]["built"], 40)
    assert derived.release("keys").split("val").source == f"pets@{first['pets']['version']}"

    write_image(derived.data / "val/dog/005.jpg", seed=1)
    assert [report["built"] for report in derived.try_build().json.values()] == [1, 1]
    tables = map(map_table, derived.shard_files("keys", "val", "samples.arrow"))
    assert sorted(k for table in tables for k in table["key"].to_pylist()) == sorted(
        derived.samples("pets", "val")
    )

    derived.write_catalog(keys=keys(f"pets@{first['pets']['version']}"), pets=PETS)
    assert derived.build("keys") == first["keys"] | {"built": 0, "reused": first["keys"]["built"]}


def test_dagster_shows_the_dependency(derived):
    graph = load_definitions(derived.catalog).resolve_asset_graph()
    assert graph.get(dg.AssetKey(["keys", "raw"])).parent_keys == {dg.AssetKey(["pets", "release"])}


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"keys": keys("pest")}, "Did you mean 'pets'"),
        ({"keys": keys("more"), "more": keys("keys")}, "cycle: keys from more from keys"),
        ({"keys": keys(source="data")}, "both `from` and a `source`"),
        ({"keys": keys() | {"recipe": "tars"}}, "tars recipe needs a `source`"),
        ({"keys": keys(splits=["test"])}, "has no split 'test'"),
    ],
)
def test_a_wrong_from_is_explained(derived, entries, message):
    derived.write_catalog(pets=PETS, **entries)
    result = derived.try_build()
    assert result.status == 2
    assert message in result.err


READER = """
from shardyard_assets.recipes.records import Record, RecordRecipe

class Reader(RecordRecipe):
    derives = True

    def list_inputs(self, source, access):
        return access.parent_shards(source)

    def records(self, job):
        for item in job.inputs():
            for sample in list(job.samples(item)):
                found = sample.fields or {name: sample.members[name] for name in ("jpg", "cls")}
                yield Record(sample.key, sample.source, sample.content_hash, dict(found))
"""


def test_a_recipe_reads_tars_records_and_views_of_them_in_order(derived):
    (derived.root / "reader.py").write_text(READER)
    odd = {"where": "key[-1] in ('1', '3')", "columns": {"label": "1 - label"}}
    derived.write_catalog(
        pets=PETS,
        odd={"recipe": "view", "from": "pets", "params": odd},
        first={"recipe": "reader:Reader", "from": "odd"},
        named={"recipe": "view", "from": "first", "params": {"columns": {"name": "upper(key)"}}},
        second={"recipe": "reader:Reader", "from": "named"},
    )
    result = derived.try_build()
    assert result.status == 0, result.err
    files = derived.shard_files("second", "val", "records.arrow")
    assert [row for path in files for row in map_table(path).to_pylist()] == [
        {
            "key": key,
            "jpg": (derived.data / f"val/{key}.jpg").read_bytes(),
            "cls": b"1" if "cat" in key else b"0",
            "name": key.upper(),
        }
        for key in ("cat/001", "cat/003", "dog/001", "dog/003")
    ]
    assert derived.release("second").manifest.format == 1
