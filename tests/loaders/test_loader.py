import gc
import pickle
import threading
import time
from itertools import islice

import pytest
import torch

from shardyard_loaders import Images, Loader, ranks
from shardyard_store import ShardyardError
from tests.loaders.data import encoded, flat_keys, keys, pixels, write_tars

ALL = [f"{n:04d}" for n in range(21)]
PNG = encoded(pixels(0))
BACKENDS = [{"workers": 0}, {"workers": 2, "backend": "threads"}, {"workers": 2}]


def epoch_keys(dataset, epoch, **options):
    loader = Loader(dataset, 4, workers=0, **options)
    loader.set_epoch(epoch)
    return keys(loader)


def test_shuffling_drops_the_last_batch_and_order_keeps_it(images):
    shuffled, in_order = Loader(images, 4), Loader(images, 4, shuffle=False)
    assert (len(shuffled), len(in_order)) == (5, 6)
    assert flat_keys(in_order) == ALL
    seen = flat_keys(shuffled)
    assert len(set(seen)) == 20
    assert seen != sorted(seen)
    assert sorted(flat_keys(Loader(images, 4, drop_last=False))) == ALL
    assert flat_keys(Loader(images, 4, shuffle=False, drop_last=True)) == ALL[:20]


def test_a_rank_without_samples_gets_an_empty_batch_of_the_right_shape(tars):
    three = Images(tars, limit=3, dtype=torch.float32)
    batches = [next(iter(Loader(three, 2, shuffle=False, rank=r, world_size=4))) for r in range(4)]
    assert keys(batches) == [["0000"], ["0001"], ["0002"], []]
    assert (batches[3]["image"].shape, batches[3]["image"].dtype) == ((0, 3, 8, 12), torch.float32)
    assert (batches[3]["label"].shape, batches[3]["label"].dtype) == ((0,), torch.int64)


def test_seed_one_is_not_epoch_one(images):
    assert epoch_keys(images, 0, seed=1) != epoch_keys(images, 1, seed=0)


@pytest.mark.parametrize("options", BACKENDS)
def test_how_passes_follow_each_other(images, options):
    epochs = [epoch_keys(images, epoch) for epoch in range(4)]
    with Loader(images, 4, **options) as loader:
        assert keys(loader) == epochs[0]
        taken = iter(loader)
        assert [next(taken)["key"] for _ in range(len(loader))] == epochs[1]  # never exhausted
        assert next(iter(loader))["key"] == epochs[2][0]
        assert keys(loader) == epochs[2]  # it was unfinished
        early = iter(loader)
        iter(loader)
        loader.sampler.set_epoch(1)
        assert keys(early) == epochs[1]
        loader.set_epoch(1)
        assert keys(loader) == epochs[1]
        assert loader.epoch == 2
        assert list(taken) == []


@pytest.mark.parametrize(
    ("steps", "options", "warnings"),
    [
        ([1, 5, 1, 5], {}, 0),
        ([1, 1, 1], {}, 1),
        ([2, 2, 2], {}, 1),
        ([2, 2, 2], {"shuffle": False}, 0),
    ],
)
def test_repeating_an_unfinished_epoch_is_warned_of_once(caplog, steps, options, warnings):
    loader = Loader(range(20), 4, workers=0, **options)
    for count in steps:
        list(islice(loader, count))
    assert caplog.text.count("starts again with the same batches") == warnings


@pytest.mark.parametrize(("first", "warns"), [(0, True), (2, False)])
def test_going_back_from_a_loaded_state_is_warned_of(caplog, first, warns):
    saved, loader = (Loader(range(20), 4, workers=0) for _ in range(2))
    saved.set_epoch(2)
    next(iter(saved))
    loader.load_state_dict(saved.state_dict())
    for epoch in range(first, 4):
        loader.set_epoch(epoch)
        list(islice(loader, 2))
    assert ["range(loader.epoch" in each for each in caplog.messages] == [True] * warns


def test_arguments_of_torchs_loader_are_answered_together():
    with pytest.raises(TypeError, match=r"`workers`\.\n.*device='cuda'.*\nLoader takes no `x`\.$"):
        Loader(range(20), 4, num_workers=2, pin_memory=True, x=1)


def test_a_newer_pass_ends_an_older_one_aloud(images):
    loader = Loader(images, 4, workers=0)
    older = iter(loader)
    next(older)
    next(iter(loader))
    with pytest.raises(ShardyardError, match="two loaders"):
        next(older)


def test_steps_per_epoch_cuts_one_stream_of_reshuffled_passes(images):
    loader = Loader(images, 4, steps_per_epoch=7, workers=0)
    epochs = [keys(loader) for _ in range(3)]
    assert len(loader) == 7
    assert {len(batch) for epoch in epochs for batch in epoch} == {4}
    stream = [key for epoch in epochs for batch in epoch for key in batch]
    passes = [stream[start : start + 21] for start in range(0, 84, 21)]
    assert all(sorted(each) == ALL for each in passes)
    assert len(set(map(tuple, passes))) == 4
    assert epoch_keys(images, 2, steps_per_epoch=7) == epochs[2]


@pytest.mark.parametrize("options", BACKENDS)
@pytest.mark.parametrize("hold", [lambda x: x, lambda x: x[1:, :, 2], lambda x: x.numpy()[::2]])
def test_what_the_caller_holds_is_never_overwritten(tars, options, hold):
    with Loader(Images(tars, size=96), 2, steps_per_epoch=40, **options) as loader:
        held, copies = [], []
        for batch in loader:
            held.append(hold(batch["image"]))
            copies.append(hold(batch["image"].clone()))
    assert all((ours == copy).all() for ours, copy in zip(held, copies, strict=True))


@pytest.mark.parametrize("options", BACKENDS)
def test_buffers_are_recycled(tars, options):
    with Loader(Images(tars, size=96), 2, steps_per_epoch=60, **options) as loader:
        addresses, decoys = set(), []
        for batch in loader:
            addresses.add(batch["image"].data_ptr())
            decoys.append(torch.empty(1 << 16, dtype=torch.uint8))  # takes any that malloc got back
    assert len(addresses) <= 12


def test_threads_end_with_the_loader_and_leave_torchs_threads_alone(images):
    def ours():
        return [each for each in threading.enumerate() if each.name.startswith("shardyard")]

    gc.collect()
    before, others = torch.get_num_threads(), set(ours())
    torch.set_num_threads(3)
    try:
        loader = Loader(images, 4, workers=2, backend="threads")
        keys(loader)
        started, found = set(ours()) - others, []
        later = threading.Thread(target=lambda: found.append(torch.get_num_threads()))
        later.start()
        later.join()
        assert (len(started), torch.get_num_threads(), found) == (2, 3, [3])
    finally:
        torch.set_num_threads(before)
    del loader
    for thread in started:
        thread.join(10)
        assert not thread.is_alive()


def test_stats_count_what_was_delivered_and_the_wait(tars):
    loader = Loader(Images(tars, transform=lambda image: time.sleep(0.005) or image), 4, workers=0)
    before = loader.stats
    keys(loader)
    assert (loader.stats.batches, loader.stats.samples, loader.stats.skipped) == (5, 20, 0)
    assert before.wait_seconds == 0
    assert loader.stats.wait_seconds >= 20 * 0.005


@pytest.mark.parametrize("options", BACKENDS)
def test_batches_reach_a_device_in_order_and_before_a_later_fault(tmp_path, images, options):
    with Loader(images, 4, device="meta", **options) as loader:
        batches = list(loader)
    assert keys(batches) == epoch_keys(images, 0)
    assert all(batch["image"].is_meta and batch["label"].is_meta for batch in batches)

    write_tars(tmp_path, [6], lambda n: {"png": b"" if n == 4 else PNG})
    seen = []
    with Loader(Images(tmp_path), 1, shuffle=False, device="meta", **options) as loader:
        batches = iter(loader)
        for _ in range(4):
            seen += next(batches)["key"]
            time.sleep(0.02)  # so that the next one is ready, and is taken ahead
        with pytest.raises(ShardyardError, match="0004"):
            next(batches)
    assert seen == ALL[:4]


def test_a_running_loader_can_be_pickled_and_closed_and_goes_on(images):
    with Loader(images, 4, workers=1) as loader:
        batches = iter(loader)
        first = next(batches)["key"]
        loader.close()
        assert [first, *keys(batches)] == epoch_keys(images, 0)
        assert keys(pickle.loads(pickle.dumps(loader))) == epoch_keys(images, 1)


def test_ranks_come_from_torchruns_variables_whenever_they_are_set(images, monkeypatch):
    loader = Loader(images, 2, workers=0)
    assert len(loader) == 10
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert keys(loader) == [batch[2:] for batch in epoch_keys(images, 0, rank=0, world_size=1)]


@pytest.mark.filterwarnings("error")
def test_a_slurm_job_without_ranks_is_warned(images, monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "4")
    with pytest.warns(UserWarning, match="4 tasks"):
        Loader(images, 2)
    Loader(images, 2, rank=0, world_size=4)


@pytest.mark.parametrize(
    ("cpus", "local", "workers"), [(2, 1, 2), (2, 8, 1), (64, 8, 7), (99, 1, 16)]
)
def test_workers_default_to_the_ranks_share_of_cpus(images, monkeypatch, cpus, local, workers):
    monkeypatch.setattr(ranks, "available_cpus", lambda: cpus)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(local))
    assert Loader(images, 2)._settings.workers == workers


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 22}, "21 samples.*global batch of 22.*Lower batch_size.*drop_last=False"),
        ({"rank": 0, "world_size": 8}, "global batch of 32"),
        ({"batch_size": 22, "steps_per_epoch": 3}, "Lower batch_size"),
        ({"batch_size": 0}, "batch_size must"),
        ({"batch_size": 2.5}, "batch_size must"),
        ({"steps_per_epoch": 0}, "steps_per_epoch must"),
        ({"workers": -1}, "workers must"),
        ({"seed": None}, "seed must"),
        ({"rank": 1}, "both rank and world_size"),
        ({"rank": 2, "world_size": 2}, "rank must be below"),
        ({"backend": "process"}, "backend must.*'processes'"),
        ({"on_error": "ignore"}, "on_error must"),
        ({"shuffle": "yes"}, "shuffle must"),
        ({"device": "gpu"}, "names no device"),
        ({"device": "cuda:99"}, "CUDA devices"),
        ({"dataset": iter([1, 2])}, "can only be iterated.*__getitem__"),
        ({"repeats": 0}, "repeats must"),
        ({"collate_fn": "pad"}, "collate_fn must be a function"),
        ({"timeout": -1}, "timeout must"),
        ({"timeout": float("nan")}, "timeout must"),
        ({"multiprocessing_context": "spwan"}, "multiprocessing_context must.*'spawn'"),
        ({"multiprocessing_context": "spawn", "backend": "threads"}, "Leave one of them out"),
    ],
)
def test_wrong_arguments_are_named(images, options, message):
    with pytest.raises(ShardyardError, match=message):
        Loader(**{"dataset": images, "batch_size": 4} | options)
