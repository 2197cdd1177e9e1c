import json
import shutil
from functools import reduce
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
    deep = reduce(lambda inner, _: [inner], range(100_000), [])
    for wrong, message in [
        ({}, "no loader state"),
        (None, "no loader state"),
        (state | {"format": 3}, "format 3"),
        (state | {"epoch": -1}, "damaged at epoch"),
        ({"format": 1}, "damaged at"),
        (state | {"format": 2}, "lacks .* torch.distributed.checkpoint"),
        (state | {"format": deep}, "damaged.*nested"),
        (
            state | {"sources": [state["sources"][0] | {"arguments": {"a": deep}}]},
            "damaged.*nested",
        ),
        (beyond, "outside its epoch"),
    ]:
        with pytest.raises(ShardyardError, match=message):
            restored(wrong, images)


@pytest.mark.parametrize("steps", [0, 1, 3, 4, 9])
def test_skipping_reads_nothing_and_equals_taking_the_steps(tars, epochs, steps):
    read = []
    dataset = Samples(tars, transform=lambda sample: read.append(sample["key"]) or {})
    loader = restored(state_after(2, dataset, workers=0)[0], dataset)
    read.clear()
    loader.skip(steps)
    copy = restored(loader.state_dict(), dataset)
    found = []
    for epoch in range(loader.epoch, 3):
        loader.set_epoch(epoch)
        found += keys(loader)
    assert found == [batch for epoch in epochs for batch in epoch][2 + steps :]
    assert read == [key for batch in found for key in batch]
    assert next(iter(copy))["key"] == found[0]


@pytest.mark.parametrize("steps", [2, 3, 5])
def test_skipping_inside_the_training_loop(images, epochs, steps):
    found = []
    with Loader(images, 4, workers=2) as loader:
        for epoch in range(3):
            loader.set_epoch(epoch)
            for batch in loader:
                found.append((epoch, batch["key"]))
                if len(found) == 2:
                    loader.skip(steps)
    expected = [(epoch, batch) for epoch in range(3) for batch in epochs[epoch]]
    assert found == expected[:2] + expected[2 + steps :]


def test_a_skip_counts_from_the_epoch_that_was_set_and_holds_once(images, epochs):
    loader = Loader(images, 4, workers=0)
    loader.set_epoch(2)
    loader.skip(1)
    loader.skip(2)
    assert next(iter(loader))["key"] == epochs[2][3]
    assert keys(loader) == epochs[2]
    with pytest.raises(ShardyardError, match="steps must be a whole number of at least 0"):
        loader.skip(-1)


def test_a_skip_before_the_ranks_are_known_is_refused(images, monkeypatch):
    loader = Loader(images, 2, workers=0)
    loader.skip(1)
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ShardyardError, match="Call skip after the process group"):
        next(iter(loader))


def test_a_state_of_another_dataset_of_your_own_is_refused():
    class Versioned(list):
        version = "1"

    state = Loader(data := Versioned(range(9)), 2).state_dict()
    assert len(list(restored(state, data, 2))) == 4
    data.version = "2"
    for other, message in [
        (data, "version 1, but .* version 2. Open the same data"),
        (Versioned(range(10)), "saved on 9 samples"),
        (list(range(9)), "type Versioned, but this loader has a list"),
    ]:
        with pytest.raises(ShardyardError, match=message):
            restored(state, other, 2)


def test_a_mix_per_sample_resumes_with_other_weights_but_not_per_batch(images, others):
    def mix(weight, per="sample"):
        return Mix({"a": (images, weight), "b": (others, 1)}, per=per)

    state, before = state_after(2, mix(1), steps_per_epoch=9)
    stream = before + flat_keys(restored(state, mix(3), 8, steps_per_epoch=9))
    assert len({*[key for key in stream if key[0] == "b"][:10]}) == 10
    assert len({*[key for key in stream if key[0] != "b"][:21]}) == 21
    with pytest.raises(ShardyardError, match="Pass per='sample'"):
        restored(state, mix(1, "batch"))
    with pytest.raises(ShardyardError, match=r"weights \(1.0, 1.0\).*Give the same weights"):
        restored(state_after(1, mix(1), shuffle="blocks")[0], mix(3), shuffle="blocks")
