"""Stores of every released format must still open. Fix the code, never these samples."""

import shutil
from pathlib import Path

import pyarrow as pa
import pytest
import torch
import yaml

from shardyard_loaders import Images, Join, Posteriors, Records, Windows, open_xarray
from shardyard_store.io.arrow import map_table
from shardyard_store.releases.index_pages import IndexPages
from shardyard_store.releases.release import open_release
from tests.frozen.loaders import assert_resumes
from tests.helpers import Project
from tests.servers.web import serving

HERE = Path(__file__).parent
FIRST, SECOND = HERE / "format-1", HERE / "format-2"
STATES = sorted(HERE.glob("format-*/states/*.json"))
every_format = pytest.mark.parametrize("folder", [FIRST, SECOND], ids=lambda each: each.name)
every_state = pytest.mark.parametrize("path", STATES, ids=lambda p: f"{p.parts[-3]}-{p.stem}")


def copy_of(folder, tmp_path):
    """A copy of a frozen project, at another path than the one where it was built."""
    return Project(shutil.copytree(folder, tmp_path / "project"))


def datasets_of(project):
    return yaml.safe_load(project.catalog.read_text())["datasets"]


@pytest.fixture(scope="module")
def url():
    with serving(HERE) as url:
        yield url


@every_state
def test_a_saved_state_is_followed_by_the_same_batches(path):
    assert_resumes(path)


@every_state
def test_and_so_it_is_from_a_web_server(path, url):
    assert_resumes(path, store=f"{url}/{path.parts[-3]}/store")


@every_format
def test_every_release_verifies(folder, tmp_path):
    project = copy_of(folder, tmp_path)
    assert project.run("status", "--json").json.keys() == datasets_of(project).keys()
    for name in datasets_of(project):
        result = project.run("verify", name)
        assert result.status == 0, result.out + result.err


@every_format
def test_its_catalog_builds_nothing_anew_and_collecting_harms_nothing(folder, tmp_path):
    project = copy_of(folder, tmp_path)
    before = {name: project.release(name).manifest.version for name in datasets_of(project)}
    assert project.run("gc", "--keep", "0", "--grace", "0").status == 0
    result = project.try_build()
    assert result.status == 0, result.err
    assert {name: (each["version"], each["built"]) for name, each in result.json.items()} == {
        name: (version, 0) for name, version in before.items()
    }


def test_tags_rollbacks_and_rejects_are_kept(tmp_path):
    project = copy_of(FIRST, tmp_path)
    assert list(project.rejects()) == ["cat/broken.png"]
    assert project.run("verify", "pets@second").status == 0
    assert project.release("pets").ref == project.release("pets@first").ref
    assert "+ dog/extra" in project.run("diff", "pets", "pets@second").out


def test_releases_of_format_1_serve_as_parents_without_their_sources(tmp_path):
    project = copy_of(FIRST, tmp_path)
    shutil.rmtree(project.data)
    hashed = {"join": {"hashes": "hashes"}, "where": "label = 1", "dedupe": {"by": "hashes.phash"}}
    views = {
        f"some_{name}": {"recipe": "view", "from": name, "params": {"where": "key >= '0'"}}
        for name in ("web", "words", "houses", "moves", "latents")
    }
    children = views | {
        "hashes": {"recipe": "features", "from": "pets", "params": {"model": "phash"}},
        "dogs": {"recipe": "view", "from": "pets", "params": hashed},
        "small": {"recipe": "images", "from": "web", "params": {"size": 4}},
    }
    project.write_catalog(**datasets_of(project), **children)
    before = {path: path.read_bytes() for path in project.store.glob("datasets/*/releases/*")}
    result = project.try_build(*children)
    assert result.status == 0, result.err
    assert result.json.keys() == children.keys()
    assert {path: path.read_bytes() for path in before} == before
    for name, entry in (views | {"small": children["small"]}).items():
        assert result.json[name]["samples"] == project.release(entry["from"]).split("train").samples

    store = {"store": project.store}
    parts = {"vae": Posteriors("latents", **store), "hash": Records("hashes", **store)}
    joined = Join({"dog": Images("dogs", **store), **parts})
    assert [item["key"] for item in joined] == [f"dog/{number:03d}" for number in range(5)]
    assert torch.equal(
        joined[2]["dog"]["image"], Images("pets", **store).by_key("dog/002")["image"]
    )


@pytest.mark.parametrize("name", ["notes", "odd_notes", "note_names"])
def test_the_pages_of_an_index_hold_its_rows(name):
    """Readers do without pages that they cannot use, so batches would not reveal a change."""
    release = open_release(name, SECOND / "store")
    [shard] = release.split("train").shards
    pages = IndexPages.of(shard)
    data = release.dataset.shard_path(shard, pages.file).read_bytes()
    found = [
        pages.decode(n, data[n * pages.page_size :][: pages.page_size]) for n in range(pages.count)
    ]
    index = map_table(release.dataset.shard_path(shard, pages.index))
    assert pa.concat_tables(found)[0].to_pylist() == index[0].to_pylist()


def test_a_grid_keeps_its_levels_units_and_static_fields():
    windows = Windows("weather", prognostic=["z@850"], boundary=[], steps=1, store=SECOND / "store")
    assert windows.levels == {"z@850": 850}
    assert windows.static_names == ("orography",)
    heights = torch.arange(24.0).reshape(1, 4, 6) % 4
    torch.testing.assert_close(windows.static, (heights - 1.5) / 1.25**0.5)
    assert open_xarray("weather", store=SECOND / "store")["t2m"].attrs["units"] == "K"
