"""A store on a stand-in for NFS, which another node changes while this one reads."""

import os
import shutil

import pytest
import torch
from torch.testing import assert_close

from shardyard_loaders import Images, Records, Windows
from shardyard_store.errors import MissingError, StoreError
from shardyard_store.io.local import LocalFolder
from shardyard_store.io.network_disk import can_map
from tests import grids
from tests.assets.counting import set_words, write_tars
from tests.servers.nfs import evict_pages, run_with_mount


@pytest.fixture
def mount(tmp_path):
    return tmp_path / "mount"


def test_a_file_that_another_node_adds_is_seen_at_once(project, mount):
    here, there = LocalFolder(mount), LocalFolder(project.root)
    reads = [
        (lambda top: here.read(f"{top}/b/c"), b"xyz"),
        (lambda top: here.size(f"{top}/b/c"), 3),
        (lambda top: here.read_range(f"{top}/b/c", 1, 1), b"y"),
        (lambda top: here.names(f"{top}/b"), ["c"]),
        (lambda top: [entry.size for entry in here.walk(f"{top}/b")], [3]),
    ]

    def read():
        for top, (call, expected) in enumerate(reads):
            assert not (mount / f"{top}/b/c").exists()
            there.write(f"{top}/b/c", b"xyz")
            assert not (mount / f"{top}/b/c").exists()  # the stand-in does remember
            assert call(top) == expected
        assert (can_map(here.path("0/b/c")), can_map(there.path("0/b/c"))) == (False, True)
        there.write("large", bytes(3 << 20))
        next(chunks := here.chunks("large"))
        there.remove(["large"])
        with pytest.raises(MissingError):
            list(chunks)

    run_with_mount(project.root, mount, read)


def test_a_shard_that_another_node_repairs_is_read(project, mount):
    project.with_pets().build()
    first, second, *_ = project.shard_files()
    expected = Images("pets", "train", store=project.store)

    def read():
        images = Images("pets", "train", store=mount)
        assert images[0]["key"] == expected[0]["key"]
        shutil.copy(first, project.root / "copy").replace(first)
        second.rename(project.root / "aside")
        assert not (mount / second.relative_to(project.store)).exists()
        (project.root / "aside").rename(second)
        evict_pages(mount)
        for index in range(len(images)):
            assert images[index]["image"].equal(expected[index]["image"])

    run_with_mount(project.store, mount, read)


def tensors(item):
    return {name: value for name, value in item.items() if isinstance(value, torch.Tensor | int)}


def pets(project):
    project.with_pets().build()
    return lambda store: Images("pets", "train", store=store)


def words(project):
    write_tars(project.data, 2)
    set_words(project).build()
    return lambda store: Records("words", "train", store=store)


def weather(project):
    grids.write(grids.weather(12), project.data / "era.zarr")
    project.write_catalog(
        era=grids.grid_entry("data/era.zarr", prognostic=["z@850", "z@500", "t2m"], boundary=[])
    )
    project.build()
    return lambda store: Windows("era", "train", store=store, prognostic=["t2m", "z@500"])


@pytest.mark.parametrize("build", [pets, words, weather])
def test_a_release_that_another_node_collects_gives_an_error(project, mount, build):
    open_dataset = build(project)
    expected = tensors(open_dataset(project.store)[0])

    def read():
        dataset = open_dataset(mount)
        assert_close(tensors(dataset[0]), expected)
        for folder, _, names in os.walk(project.store):
            for name in names:
                os.unlink(f"{folder}/{name}")
        evict_pages(mount)
        with pytest.raises(StoreError, match="shardyard build"):
            [dataset[index] for index in range(len(dataset))]

    run_with_mount(project.store, mount, read)
