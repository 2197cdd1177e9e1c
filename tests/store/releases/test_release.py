import json

import pytest

from shardyard_store import ShardyardError
from shardyard_store.releases.release import open_release
from tests.helpers import write_image


def edit(path, change):
    value = json.loads(path.read_text())
    change(value)
    path.write_text(json.dumps(value))


def test_refs_name_releases(project):
    first = project.with_pets().build()["version"]
    write_image(project.data / "train/cat/new.jpg")
    second = project.build()["version"]
    refs = {"pets": second, "pets@latest": second, f"pets@{first[:6]}": first}
    assert {ref: project.release(ref).manifest.version for ref in refs} == refs
    assert project.release(f"pets@{first}").split("train").samples == 20


@pytest.mark.parametrize(
    ("ref", "message"),
    [
        ("pest", "no dataset 'pest'. Did you mean 'pets'"),
        ("pets@zzz", "no version or tag 'zzz'"),
        ("pets@", "no version or tag ''"),
        ("..", "no dataset name"),
    ],
)
def test_a_wrong_ref_is_explained(project, ref, message):
    project.with_pets().build()
    with pytest.raises(ShardyardError, match=message):
        project.release(ref)


def test_the_store_is_found_by_argument_then_variable_then_catalog(project, monkeypatch, tmp_path):
    version = project.with_pets().build()["version"]
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ShardyardError, match="No store is named"):
        open_release("pets")
    monkeypatch.setenv("SHARDYARD_CATALOG", str(project.catalog))
    assert open_release("pets").manifest.version == version
    monkeypatch.setenv("SHARDYARD_STORE", str(tmp_path / "other"))
    with pytest.raises(ShardyardError, match=r"no store at .*other"):
        open_release("pets")
    assert open_release("pets", project.store).manifest.version == version


@pytest.mark.parametrize("file", ["shardyard-store.json", "datasets/pets/pointers/recent.json"])
def test_a_newer_format_is_refused_and_left_alone(project, file):
    project.with_pets().build()
    (project.store / file).write_text('{"format": 3, "anything": []}')
    write_image(project.data / "train/cat/new.jpg")
    before = sorted(project.store.rglob("*"))
    with pytest.raises(ShardyardError, match=r"has store format 3.*Upgrade Shardyard"):
        project.release()
    for result in (project.try_build(), project.run("plan"), project.run("status")):
        assert result.status == 1
        assert "Upgrade Shardyard" in result.err
    assert sorted(project.store.rglob("*")) == before


def test_an_edited_manifest_is_noticed_and_a_build_restores_it(project):
    version = project.with_pets().build()["version"]
    path = project.store / f"datasets/pets/releases/{version}.json"
    edit(path, lambda manifest: manifest["tables"]["classes"].reverse())
    with pytest.raises(ShardyardError, match="does not hash to its version"):
        project.release()
    assert project.build()["built"] == 0
    assert project.release().manifest.tables["classes"] == ["cat", "dog"]
