"""A store's life on a disk and in each cloud: build, load, tag, gc and copy."""

import pytest
import torch

from shardyard_loaders import Images, Loader, Samples
from tests.assets.counting import tar_bytes
from tests.assets.releases.history import collect_all, done, set_web
from tests.helpers import Project, write_image


def batches(store, ref="pets", workers=0):
    with Loader(Images(ref, store=store, size=8), 4, seed=3, workers=workers) as loader:
        return [(batch["key"], batch["image"].clone()) for batch in loader]


def assert_same(found, expected):
    assert [keys for keys, _ in found] == [keys for keys, _ in expected]
    assert torch.equal(*(torch.cat([images for _, images in each]) for each in (found, expected)))


def keys_of(samples):
    return [samples[index]["key"] for index in range(len(samples))]


def test_a_release_is_built_loaded_collected_and_copied(place, tmp_path):
    local = Project(tmp_path / "project").with_pets(each=6)
    project = Project(local.root, store=place.url)
    project.catalog = project.root / "other.yaml"
    project.set_pets()
    first = project.build()["version"]
    assert first == local.build()["version"]
    assert project.build()["built"] == 0
    assert_same(batches(place.url, workers=2), batches(local.store))

    write_image(local.data / "train/cat/000.jpg", seed=1)
    second = project.build()
    assert (second["version"], second["built"]) == (local.build()["version"], 1)
    done(project, "tag", "pets", "v2")
    assert collect_all(project)["datasets"]["pets"]["removed"] == [first]
    tars = {place.get(name) for name in place.names() if name.endswith("data.tar")}
    assert tars == {path.read_bytes() for path in local.shard_files()}
    assert done(project, "verify", "pets")["datasets"]["pets"]["ok"]

    done(project, "copy", "pets@v2", tmp_path / "out")
    assert_same(batches(tmp_path / "out", "pets@v2"), batches(local.store))
    done(local, "copy", "pets", f"{place.url}/in")
    assert_same(batches(f"{place.url}/in"), batches(local.store))


def test_a_sample_costs_one_request(cloud, project):
    project.with_pets(each=6).build()
    done(project, "copy", "pets", cloud.url)
    images = Images("pets", store=cloud.url, size=8)
    cloud.proxy.requests.clear()
    with Loader(images, 1, workers=0) as loader:
        assert len(list(loader)) == 12
    assert sum(seen.path.endswith("data.tar") for seen in cloud.proxy.requests) == 12
    assert {seen.status for seen in cloud.proxy.requests} == {206}


@pytest.mark.parametrize(
    ("source", "keys"),
    [("tars/0.tar", ["0a", "0b"]), ("tars", ["0a", "0b", "1a", "1b"]), ("t*/1.*", ["1a", "1b"])],
)
def test_tars_beside_the_store_are_a_source_and_are_read_in_place(place, tmp_path, source, keys):
    for number in range(2):
        place.put(f"tars/{number}.tar", tar_bytes(number))
    url, store = f"{place.url}/{source}", f"{place.url}/store"
    project = set_web(Project(tmp_path / "project", store=store), url)
    project.build()
    assert project.release("web").split("train").source == url
    assert keys_of(Samples("web", store=store)) == keys_of(Samples(url)) == keys


def test_a_source_that_refuses_is_not_blamed_on_the_network(cloud, project):
    cloud.put("tars/0.tar", tar_bytes(0))
    cloud.proxy.fail_at_random(1, ["403"])
    result = set_web(project, f"{cloud.url}/tars").try_build()
    assert "a token is needed" in " ".join((result.out + result.err).split())
    assert len(cloud.proxy.requests) <= 8
