"""`shardyard.build`"""

import subprocess
import sys
from pathlib import Path

import pytest

import shardyard
from shardyard_assets.user_code.references import code_hashes
from shardyard_store import ShardyardError
from tests.helpers import REPOSITORY, write_classes


def catalog(**pets):
    entry = {"recipe": "images", "source": Path("data"), "params": {"classes": ("no", "1e5")}}
    cats = {"recipe": "view", "from": "pets", "params": {"where": "label = 0"}}
    return {"engine": {"kind": "inline"}, "datasets": {"pets": entry | pets, "some": cats}}


@pytest.fixture
def here(project, monkeypatch):
    monkeypatch.chdir(project.root)
    write_classes(project.data, ("no", "1e5"), each=3)
    return project


def test_a_dict_builds_in_the_working_folder(here):
    assert list(shardyard.build(catalog(), "pets")["datasets"]) == ["pets"]
    found = shardyard.build(catalog())["datasets"]
    assert [(each["samples"], each["built"]) for each in found.values()] == [(6, 0), (3, 1)]
    assert here.release().manifest.tables["classes"] == ["no", "1e5"]
    assert shardyard.build(catalog(), []) == {"datasets": {}}


def test_a_path_returns_what_the_command_prints_and_is_in_the_uis_history(project):
    project.with_pets(each=2, engine={"kind": "inline"}).build()
    assert shardyard.build(project.catalog) == {"datasets": project.try_build().json}
    assert list((project.root / ".shardyard/dagster/history/runs").iterdir())


def test_a_failed_check_raises(here):
    (here.data / "no/000.jpg").write_bytes(b"broken")
    with pytest.raises(ShardyardError, match="pets was not published"):
        shardyard.build(catalog(), ["pets"])


@pytest.mark.parametrize(
    ("pets", "said"),
    [
        ({"sorce": "x"}, r"^The catalog \(datasets.pets.sorce\).*source"),
        ({"params": {"classes": print}}, "Cannot read the catalog: it holds a builtin"),
    ],
)
def test_a_wrong_dict_names_its_key(here, pets, said):
    with pytest.raises(ShardyardError, match=said):
        shardyard.build(catalog(**pets))


def test_importing_the_package_imports_none_of_the_others():
    code = "import sys, shardyard; print([m for m in sys.modules if m.startswith('shardyard')])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "['shardyard']\n"


def test_the_demos_code_in_a_checkout_has_the_hashes_of_format_1():
    hashes = code_hashes("shardyard.demo.vae:load", REPOSITORY)
    assert {name: digest[:12] for name, digest in hashes.items()} == {
        "shardyard": "a799ba20aa9a",
        "shardyard.demo": "7e42fba96cf9",
        "shardyard.demo.vae": "7dc356726c12",
    }
