import json
import shutil
from itertools import islice

import pytest

from shardyard_loaders import Images, Loader, Mix, Samples
from shardyard_store import ShardyardError
from tests.helpers import Project, write_image
from tests.loaders.data import flat_keys, keys, write_tars


def state_after(steps, dataset, batch_size=4, **options):
    with Loader(dataset, batch_size, **{"workers": 2, "backend": "threads"} | options) as loader:
        delivered = flat_keys(islice(loader, steps))
        return json.loads(json.dumps(loader.state_dict())), delivered


def restored(state, dataset, batch_size=4, **options):
    loader = Loader(dataset, batch_size, workers=0, **options)
    loader.load_state_dict(state)
    return loader


@pytest.fixture(scope="module")
def epochs(images):
    loader = Loader(images, 4, workers=0)
    return [keys(loader) for _ in range(3)]


def test_the_state_counts_delivered_batches_not_prefetched_ones(images, epochs):
    state, _ = state_after(2, images)
    loader = restored(state, images)
    assert (len(loader), loader.state_dict()) == (5, state)
    assert keys(loader) == epochs[0][2:]
    assert keys(loader) == epochs[1]
    assert len(json.dumps(state)) < 600


def test_only_the_saved_epoch_keeps_the_place_and_only_once(images, epochs):
    state, _ = state_after(2, images)
    loader = restored(state, images)
    iter(loader)
    loader.set_epoch(0)
    assert loader.state_dict() == state
    assert next(iter(loader))["key"] == epochs[0][2]
    assert keys(loader) == epochs[0]
    loader = restored(state, images)
    loader.set_epoch(2)
    assert keys(restored(loader.state_dict(), images)) == keys(loader) == epochs[2]


def test_a_state_saved_at_the_last_step_repeats_nothing(images, epochs):
    state, _ = state_after(5, images)
    assert restored(state, images).epoch == 1
    assert keys(restored(state, images)) == epochs[1]
    loader = restored(state, images, 1)
    loader.set_epoch(0)
    assert keys(loader) == []
    assert flat_keys(loader)[:4] == epochs[1][0]


@pytest.mark.parametrize("batch_size", [1, 3, 20])
def test_another_global_batch_goes_on_without_a_repeat_or_a_gap(images, batch_size):
    state, before = state_after(2, images, drop_last=False)
    after = flat_keys(restored(state, images, batch_size, drop_last=False))
    assert before + after == flat_keys(Loader(images, 21, workers=0))


def test_nothing_that_is_skipped_is_read(tars):
    read = []
    dataset = Samples(tars, transform=lambda sample: read.append(sample["key"]) or {})
    state, _ = state_after(3, dataset, workers=0)
    read.clear()
    assert flat_keys(restored(state, dataset)) == read
    assert len(read) == 8


def test_a_state_of_another_version_gives_the_ref_to_pin(tmp_path):
    project = Project(tmp_path).with_pets(each=4, splits=("train", "test"))
    old = project.build()["version"]
    dataset = Images("pets", store=project.store)
    state, _ = state_after(1, dataset)
    write_image(project.data / "train/cat/new.jpg")
    project.build()
    assert (len(dataset), dataset.version) == (8, old)
    with pytest.raises(ShardyardError, match=f"Pin the dataset to 'pets@{old}'"):
        restored(state, Images("pets", store=project.store))
    with pytest.raises(ShardyardError, match="split='train'"):
        restored(state, Images(f"pets@{old}", split="test", store=project.store))
    pinned = Images(f"pets@{old}", store=project.store)
    assert keys(restored(state, pinned)) == keys(Loader(dataset, 4))[1:]


def test_a_state_follows_moved_tars_but_not_changed_ones(tars, images, epochs, tmp_path):
    state, _ = state_after(2, images)
    moved = shutil.copytree(tars, tmp_path / "moved")
    assert keys(restored(state, Images(moved))) == epochs[0][2:]
    with pytest.raises(ShardyardError, match=f"version {images.version}.*{tars}"):
        restored(state, Images(write_tars(tmp_path / "other", [8, 13])))
    with pytest.raises(ShardyardError, match="saved on 21 samples"):
        restored(state, Images(tars, limit=20))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seed": 1}, "Pass seed=0"),
        ({"shuffle": False}, "Pass shuffle=True"),
        ({"steps_per_epoch": 3}, "Pass steps_per_epoch=None"),
    ],
)
def test_a_state_of_another_order_is_refused(images, options, message):
    with pytest.raises(ShardyardError, match=message):
        restored(state_after(2, images)[0], images, **options)


def test_a_mix_resumes_with_other_weights_but_not_other_sources(images, others):
    state, before = state_after(2, Mix({"a": (images, 1), "b": (others, 1)}), steps_per_epoch=60)
    reweighted = Mix({"a": (images, 5), "b": (others, 1)})
    stream = before + flat_keys(restored(state, reweighted, steps_per_epoch=60))
    assert len({*[key for key in stream if key[0] == "b"][:10]}) == 10
    assert len({*[key for key in stream if key[0] != "b"][:21]}) == 21
    with pytest.raises(ShardyardError, match="a Mix of a, b, but this loader has a single dataset"):
        restored(state, images)


def test_what_is_no_state_is_refused(images):
    state, _ = state_after(2, images)
    beyond = state | {"sources": [state["sources"][0] | {"position": 22}]}
    for wrong, message in [
        ({}, "no loader state"),
        (None, "no loader state"),
        (state | {"format": 2}, "format 2"),
        (state | {"epoch": -1}, "damaged at epoch"),
        ({"format": 1}, "damaged at"),
        (beyond, "outside its epoch"),
    ]:
        with pytest.raises(ShardyardError, match=message):
            restored(wrong, images)
