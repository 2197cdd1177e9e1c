"""Commands follow a release's links to its parent, its joins and its base."""

import json
import random
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import dagster as dg
import pytest

from shardyard.definitions import load_definitions
from shardyard_assets.building.build import Build, build_dataset
from shardyard_assets.catalog import load_catalog
from shardyard_assets.progress import Progress
from shardyard_assets.releases.gc import collect
from shardyard_assets.releases.retention import Policy
from shardyard_store.releases import documents
from shardyard_store.releases.released_shards import shards_of
from shardyard_store.releases.store import Store
from tests.assets.recipes.view.viewing import build, left_out, view
from tests.helpers import Project, write_classes, write_image
from tests.loaders.data import write_tars

ENTRIES = {
    "pets": {"recipe": "images", "source": "data/pets", "params": {"max_count": 3}},
    "web": {"recipe": "tars", "source": "data/web"},
    "cats": view("pets", where="label = 0"),
    "marks": view("pets", columns={"mark": "left(content_hash, 4)"}),
    "some": view("cats", join={"m": "marks"}, where="key <> 'cat/000'", columns={"text": "m.mark"}),
}
GC = ("gc", "--keep", "0", "--grace", "0", "--json")


@pytest.fixture
def family(project):
    write_classes(project.data / "pets", each=6)
    write_tars(project.data / "web", [3, 3])
    project.write_catalog(**ENTRIES)
    build(project)
    return project


def change_a_cat(project, seed=1):
    write_image(project.data / "pets/cat/001.jpg", seed=seed)


def images_of(project, ref):
    found = {}
    for shard in shards_of(project.release(ref), "train"):
        if shard.shard.samples:
            with shard.open() as samples:
                found |= {sample.key: sample.members[sample.tar.image_name()] for sample in samples}
    return found


def test_gc_keeps_all_that_a_kept_view_was_made_of_and_frees_it_with_the_view(family):
    old = {name: family.release(name).manifest.version for name in ENTRIES}
    images = images_of(family, "some")
    assert images["cat/001"] == (family.data / "pets/cat/001.jpg").read_bytes()
    family.run("tag", "some", "paper")
    change_a_cat(family)
    build(family)
    result = family.run(*GC).json
    assert not any(each["removed"] for each in result.values())
    assert result["marks"]["kept"][old["marks"]] == f"a parent of some@{old['some']}"
    assert images_of(family, "some@paper") == images
    assert family.run("verify", f"pets@{old['pets']}").status == 0

    family.run("tag", "some", "paper", "--remove")
    expected = {name: [version] * (name != "web") for name, version in old.items()}
    for flags in (["--dry-run"], []):
        assert {n: each["removed"] for n, each in family.run(*GC, *flags).json.items()} == expected
    assert family.run("verify", "some").status == 0

    family.write_catalog(**ENTRIES, late=view(f"pets@{old['pets']}"))
    result = family.try_build("late")
    assert result.status == 1
    assert "late was not published" in result.err
    assert "collected by `shardyard gc`" in " ".join(result.err.split())


def test_a_shardyard_that_knows_only_format_1_frees_nothing_and_reads_the_rest(family, monkeypatch):
    change_a_cat(family)
    build(family, "pets")
    formats = {
        path.relative_to(family.store).parts[1:3]
        for path in family.store.rglob("*.json")
        if '\n "format": 2' in path.read_text()
    }
    assert formats == {(name, "releases") for name in ("cats", "marks", "some")}
    before = sorted(family.store.rglob("datasets/**/*"))
    monkeypatch.setattr(documents, "FORMAT", 1)
    result = family.run(*GC)
    assert result.status == 1
    assert "Upgrade Shardyard" in result.err
    assert sorted(family.store.rglob("datasets/**/*")) == before
    assert family.run("verify", "pets").status == 0


def test_a_view_being_built_keeps_a_parent_that_is_superseded_meanwhile(family):
    family.write_catalog(**ENTRIES | {"cats": view("pets", where="width > 0")})
    for name in ("cats", "marks", "some"):
        shutil.rmtree(family.store / "datasets" / name)
    images = images_of(family, "pets")
    with Build(load_catalog(family.catalog).datasets["cats"], Progress()) as running:
        change_a_cat(family)
        build(family, "pets")
        assert "pets" in json.loads(family.run(*GC).out)["busy"]
        list(running.shards())
        assert running.release(running.check()).published
    family.run(*GC)
    assert images_of(family, "cats") == images


def test_gc_racing_with_builds_never_harms_a_listed_view(family):
    catalog, store, stop = load_catalog(family.catalog), Store(family.store), threading.Event()
    inline = catalog.datasets["pets"].engine.model_copy(update={"kind": "inline"})

    def collect_until_stopped():
        removed = 0
        while not stop.wait(0.01):
            removed += sum(map(len, collect(store, Policy(0, 0)).removed.values()))
        return removed

    draw = random.Random(0)
    with ThreadPoolExecutor(2) as pool:
        collectors = [pool.submit(collect_until_stopped) for _ in range(2)]
        try:
            for _ in range(5):
                change_a_cat(family, draw.randrange(3))
                for name in ("pets", *draw.sample(["cats", "marks", "some"], 2)):
                    entry = replace(catalog.datasets[name], engine=inline)
                    assert not build_dataset(entry, Progress()).errors
                assert len(images_of(family, "some")) == 5
        finally:
            stop.set()
        assert sum(each.result() for each in collectors)
    for name in ENTRIES:
        for version in store.dataset(name).versions():
            assert family.run("verify", f"{name}@{version}").status == 0


def test_a_copy_has_what_the_view_reads_and_no_more(family, tmp_path):
    target = Project(tmp_path / "other")
    target.write_catalog(**ENTRIES)
    assert family.run("copy", "some", target.store).status == 0
    assert target.run(*GC).status == 0
    assert target.run("verify", "some").status == 0
    assert images_of(target, "some") == images_of(family, "some")
    assert left_out(target, "some") == {"cat/000": "where"}
    assert sorted(path.name for path in (target.store / "datasets").iterdir()) == ["pets", "some"]
    copied, all_tars = (list(p.store.rglob("data.tar")) for p in (target, family))
    assert 0 < len(copied) < len(all_tars)
    assert family.run("copy", "some", target.store, "--json").json["some"]["sent"] == 0
    assert family.run("copy", "pets", target.store).status == 0
    assert target.run("verify", "pets").status == 0


def test_a_copied_view_of_tars_needs_no_source(family, tmp_path):
    family.write_catalog(**ENTRIES, first=view("web", where="label % 2 = 1"))
    build(family, "first")
    images = images_of(family, "first")
    target = Project(tmp_path / "other")
    target.write_catalog(**ENTRIES)
    assert family.run("copy", "first", target.store).status == 0
    shutil.rmtree(family.data / "web")
    target.run(*GC)
    assert images_of(target, "first") == images != {}


def test_verify_marks_damage_in_the_base_which_a_build_repairs(family):
    [shard, *_] = (
        each for each in shards_of(family.release("some"), "train") if each.shard.samples
    )
    path = family.store / shard.base.file("data.tar").name
    path.write_bytes(path.read_bytes()[::-1])
    result = family.run("verify", "some")
    assert result.status == 1
    assert "`shardyard build pets some` repairs" in " ".join(result.err.split())
    assert family.run("status", "some", "--json").json["some"]["damaged"]
    assert "is damaged" in family.run("tag", "some", "paper").err
    assert [each["built"] for each in build(family, "pets", "some").values()] == [1, 0]
    assert family.run("verify", "some").status == 0


def test_a_view_is_not_built_from_a_damaged_table(family):
    path = family.shard_files(name="samples.arrow")[0]
    path.write_bytes(path.read_bytes().replace(b"cat/000", b"cat/999"))
    family.write_catalog(**ENTRIES, late=view("pets"))
    assert "does not match its checksum" in " ".join(family.try_build("late").err.split())


def test_diff_and_rollback_name_the_parents(family):
    old = {name: family.release(name).ref for name in ENTRIES}
    change_a_cat(family)
    build(family)
    diff = json.loads(family.run("diff", old["some"], "some", "--json").out)
    assert diff["settings"] == {
        "from": [old["cats"], family.release("cats").ref],
        "join.m": [old["marks"], family.release("marks").ref],
    }
    assert diff["splits"]["train"]["changed"]["keys"] == ["cat/001"]
    assert ": cats, marks." in family.run("rollback", "pets").out
    assert not any(each["built"] for each in build(family).values())
    assert {name: family.release(name).ref for name in ENTRIES} == old


def test_dagster_follows_joins_in_its_lineage_and_in_a_refresh(family):
    family.write_catalog(**ENTRIES | {"pets": ENTRIES["pets"] | {"schedule": "@daily"}})
    family.catalog.write_text(f"engine: {{kind: inline}}\n{family.catalog.read_text()}")
    definitions = load_definitions(family.catalog)
    raw = definitions.resolve_asset_graph().get(dg.AssetKey(["some", "raw"]))
    assert raw.parent_keys == {dg.AssetKey([name, "release"]) for name in ("cats", "marks")}
    change_a_cat(family)
    with dg.instance_for_test() as instance:
        assert (
            definitions.resolve_job_def("refresh_pets")
            .execute_in_process(instance=instance)
            .success
        )
        event = instance.get_latest_materialization_event(dg.AssetKey(["some", "release"]))
    parents = family.release("some").manifest.parents
    assert parents == {"from": family.release("cats").ref, "join.m": family.release("marks").ref}
    metadata = event.asset_materialization.metadata
    assert "| train | where | 1 |" in metadata["left out"].value
    assert family.release("marks").manifest.version in metadata["made of"].value
