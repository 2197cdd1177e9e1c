"""Releases in a real S3 server, read through a proxy that counts and harms what passes."""

import logging
import os
import pickle
import shutil
import signal
import threading
from collections import Counter
from contextlib import suppress
from itertools import islice

import numpy as np
import psutil
import pytest
import torch

from shardyard_loaders import Images, Loader, Mix, Samples, Trajectories
from shardyard_loaders.pipeline import fetcher
from shardyard_store import ShardyardError
from shardyard_store.errors import StoreError
from shardyard_store.io import retry as patience
from shardyard_store.io.s3 import S3Folder
from tests.helpers import Project, wait_for
from tests.loaders import data
from tests.loaders.conformance import assert_same_batches
from tests.servers.bucket import own_bucket
from tests.servers.web import serving

SAMPLES, SHARDS = 512, 8
TASK = {"task": "classification"}


def sample(number):
    return data.labelled(number, 64, 48)  # 9 kB


@pytest.fixture(scope="module")
def disk(tmp_path_factory):
    """`photos`, whose tars hold 5.8 MB; `other`, as large; and `few`, of 11 samples."""
    store = tmp_path_factory.mktemp("store")
    for name, first in (("photos", 0), ("other", SAMPLES)):
        shards = np.arange(first, first + SAMPLES).reshape(SHARDS, -1).tolist()
        data.write_release(store, name, [{f"{n:04d}": sample(n) for n in s} for s in shards], TASK)
    few = [{f"{n}": data.labelled(n) for n in range(*span)} for span in ((0, 4), (4, 11))]
    data.write_release(store, "few", few, TASK)
    return store


@pytest.fixture(scope="module")
def uploaded(disk, s3_endpoint):
    with own_bucket(s3_endpoint) as bucket:
        return bucket.upload(disk)


@pytest.fixture
def url(uploaded, bucket):
    """The store in S3, reached through this test's own proxy."""
    return uploaded


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDYARD_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("SHARDYARD_CACHE_LIMIT", raising=False)
    return tmp_path / "cache"


def size_of(folder, pattern="*"):
    return sum(path.stat().st_size for path in folder.rglob(pattern) if path.is_file())


def photo_bytes(disk):
    return sum(size_of(folder, "data.tar") for folder in disk.rglob("photos") if folder.is_dir())


def epochs(dataset, count=1, batch_size=16, **options):
    with Loader(dataset, batch_size, **{"workers": 0} | options) as loader:
        return [batch for _ in range(count) for batch in loader]


def requests(bucket, where="data.tar"):
    return [seen for seen in bucket.proxy.requests if where in seen.path]


@pytest.mark.parametrize(
    ("kind", "shuffle", "backend", "workers", "limit"),
    [
        (Images, True, "processes", 2, "0"),
        (Images, "blocks", "processes", 1, "1GB"),
        (Samples, "blocks", "threads", 2, "200kB"),
        (Samples, False, "threads", 0, "1GB"),
    ],
)
def test_faults_change_no_batch(
    url, disk, bucket, monkeypatch, kind, shuffle, backend, workers, limit
):
    monkeypatch.setenv("SHARDYARD_CACHE_LIMIT", limit)
    dataset = kind("photos", store=url, limit=64)
    monkeypatch.setattr(patience, "_MAX_READ_TIMEOUT", 1)
    faults = ["damage", "stall", "429", "503", "drop", "cut", "damage"]
    waiting, harmed = list(faults), Counter()

    def fault(seen):
        where = (seen.path, seen.range)
        if not waiting or "data.tar" not in seen.path or harmed[where] == 2:
            return None
        harmed[where] += 1
        return waiting.pop(0)

    bucket.proxy.fault = fault
    found = epochs(dataset, 1, 2, shuffle=shuffle, backend=backend, workers=workers)
    assert_same_batches(found, epochs(kind("photos", store=disk, limit=64), 1, 2, shuffle=shuffle))
    assert not waiting


def test_a_damaged_index_is_fetched_again(url, disk, bucket):
    dataset = Images("few", store=url)
    bucket.proxy.fail_next("damage", "damage", where="index.arrow")
    assert torch.equal(dataset[3]["image"], Images("few", store=disk)[3]["image"])
    assert len(requests(bucket, "index.arrow")) == 3


def test_trajectories_ask_ahead_for_just_the_frames_that_they_show(bucket, tmp_path, monkeypatch):
    rows = {f"{n:03d}": row for n, row in enumerate(data.frames([30, 9]))}
    samples = [(key, {"png": row.pop("image")}) for key, row in rows.items()]
    shards = [dict(samples[:20]), dict(samples[20:])]
    data.write_release(tmp_path / "store", "recon", shards, {"task": "none"}, rows)
    monkeypatch.setenv("SHARDYARD_CACHE_LIMIT", "0")
    remote, local = (
        Trajectories("recon", store=store, action_stats=data.ACTION_STATS)
        for store in (bucket.upload(tmp_path / "store"), tmp_path / "store")
    )
    askers = set()
    original = S3Folder.read_range

    def read_range(self, name, *span):
        if name.endswith("data.tar"):
            askers.add(threading.current_thread().name)
        return original(self, name, *span)

    monkeypatch.setattr(S3Folder, "read_range", read_range)
    assert_same_batches(epochs(remote, 2, 4), epochs(local, 2, 4))
    assert askers == {"shardyard-request"}


@pytest.mark.parametrize("place", ["store", "disk", "url"])
def test_a_tars_release_wherever_its_tars_lie(bucket, tmp_path, place):
    project = Project(tmp_path / "project")
    data.write_tars(project.data, [4, 5])
    with serving(project.data) as web:
        source = "data" if place == "disk" else f"{web}/{{0..1}}.tar"
        project.write_catalog(web={"recipe": "tars", "source": source})
        project.build()
        expected = epochs(Images("web", store=project.store), 1, 4)
        if place == "url":
            shutil.rmtree(project.store / "downloads")
        if place == "store":
            shutil.rmtree(project.data)
        for store, workers in ((project.store, 0), (bucket.upload(project.store), 1)):
            assert_same_batches(epochs(Images("web", store=store), 1, 4, workers=workers), expected)


def test_opening_fetches_no_index_and_the_first_batch_no_shard(url, disk, bucket):
    for kind in (Images, Samples):
        dataset = kind("photos", store=url)
    assert not requests(bucket, "shards/")
    assert dataset[70]["png"] == sample(70)["png"]
    assert [seen.path.rpartition("/")[2] for seen in requests(bucket, "shards/")] == [
        "index.arrow",
        "data.tar",
    ]
    with Loader(dataset, 4, workers=0) as loader:
        next(iter(loader))
    assert max(seen.sent for seen in requests(bucket)) < photo_bytes(disk) / SHARDS / 8


@pytest.mark.parametrize(("backend", "workers"), [("processes", 1), ("threads", 1), ("threads", 0)])
def test_requests_run_ahead_in_a_mix_and_into_the_next_epoch(
    url, bucket, monkeypatch, backend, workers
):
    monkeypatch.setenv("SHARDYARD_CACHE_LIMIT", "0")
    mix = Mix({name: Samples(name, store=url, limit=128) for name in ("photos", "other")})
    with Loader(mix, 1, backend=backend, workers=workers, steps_per_epoch=8) as loader:
        batches = iter(loader)
        next(batches)
        wait_for(lambda: len(requests(bucket)) >= 8 + 8, seconds=30)
        rest = list(batches)
        # All that the next epoch needs is here, or it would raise.
        wait_for(lambda: sum(seen.sent > 0 for seen in requests(bucket)) >= 8 + 16, seconds=30)
        bucket.proxy.fault = lambda seen: "403" if "data.tar" in seen.path else None
        assert len(rest) + len(list(loader)) == 15


def test_a_run_of_blocks_is_one_request(url, bucket, monkeypatch):
    monkeypatch.setenv("SHARDYARD_CACHE_LIMIT", "0")
    epochs(Samples("photos", store=url), 1, 4, shuffle="blocks", workers=2)
    runs = SAMPLES // 8
    assert len(requests(bucket)) <= runs + SHARDS + 16  # and some of the next epoch's


def test_with_little_memory_it_fetches_less_far_ahead(url, disk, bucket, monkeypatch):
    monkeypatch.setattr(fetcher, "_MAX_BYTES_AHEAD", 100_000)
    monkeypatch.setattr(fetcher, "_MAX_BYTES_HELD", 200_000)
    with Loader(Samples("photos", store=url, limit=192), 2, shuffle="blocks", workers=0) as loader:
        found = []
        for batch in loader:
            found.append(batch)
            assert bucket.proxy.fetched("data.tar") < 23_000 * len(found) + 400_000
    local = Samples("photos", store=disk, limit=192)
    assert_same_batches(found, epochs(local, 1, 2, shuffle="blocks"))


@pytest.mark.parametrize("shuffle", [True, "blocks"])
def test_resume_fetches_nothing_that_it_skips(url, disk, bucket, shuffle):
    with Loader(Samples("photos", store=disk), 8, shuffle=shuffle, workers=0) as local:
        batches = iter(local)
        list(islice(batches, 58))
        state, expected = local.state_dict(), list(batches)
    with Loader(Samples("photos", store=url), 8, shuffle=shuffle, workers=0) as loader:
        loader.load_state_dict(state)
        assert_same_batches(list(loader), expected)
    assert bucket.proxy.fetched("data.tar") < 0.22 * photo_bytes(
        disk
    )  # with the next epoch's start


def test_a_pass_that_is_given_up_leaves_the_next_one_right(url, disk):
    def restless(store, **options):
        with Loader(Images("photos", store=store, limit=32), 4, **options) as loader:
            found = [*islice(loader, 3), *loader]
            loader.set_epoch(7)
            return [*found, *islice(loader, 6), *loader, *loader]

    assert_same_batches(restless(url, workers=2), restless(disk, workers=0))


@pytest.mark.parametrize("context", [None, "fork"])
def test_torch_s_own_loader(url, disk, bucket, context):
    def read(store, **options):
        dataset = pickle.loads(pickle.dumps(Images("photos", store=store, limit=32)))
        return list(torch.utils.data.DataLoader(dataset, 16, **options))

    found = read(url, num_workers=1 if context else 0, multiprocessing_context=context)
    assert_same_batches(found, read(disk))
    assert len(requests(bucket)) == 2


def run_ranks(url, bucket, **options):
    """The bytes that four processes fetch in each of two epochs."""
    context = torch.multiprocessing.get_context("fork")
    barrier, keys = context.Barrier(5), context.SimpleQueue()
    dataset = Samples("photos", store=url)

    def rank(number):
        torch.set_num_threads(1)
        with Loader(dataset, rank=number, world_size=4, **options) as loader:
            for _ in range(2):
                barrier.wait(120)
                keys.put(data.flat_keys(loader))
                barrier.wait(120)

    ranks = [context.Process(target=rank, args=(number,)) for number in range(4)]
    fetched = []
    try:
        for each in ranks:
            each.start()
        for _ in range(2):
            before = bucket.proxy.fetched()
            barrier.wait(120)
            barrier.wait(120)
            fetched.append(bucket.proxy.fetched() - before)
            assert len({key for _ in ranks for key in keys.get()}) == SAMPLES
    finally:
        for each in ranks:
            each.join(10)
            each.kill()
    return fetched


SHUFFLES = [{"shuffle": True, "batch_size": 8}, {"shuffle": "blocks", "batch_size": 4}]


@pytest.mark.parametrize(("options", "workers"), list(zip(SHUFFLES, (0, 1), strict=True)))
def test_four_ranks_fetch_the_data_once(url, disk, bucket, cache, options, workers):
    first, second = run_ranks(url, bucket, workers=workers, backend="processes", **options)
    assert 0.8 < first / photo_bytes(disk) <= 1.2
    assert second == 0
    assert len(requests(bucket, "index.arrow")) == SHARDS
    assert len(list(cache.rglob("*"))) <= 2 * SHARDS + 3


@pytest.mark.parametrize("options", SHUFFLES)
def test_a_cache_of_a_tenth(url, disk, bucket, cache, monkeypatch, options):
    size = photo_bytes(disk)
    monkeypatch.setenv("SHARDYARD_CACHE_LIMIT", str(size // 10))
    first, second = run_ranks(url, bucket, workers=0, **options)
    assert max(first, second) <= 1.5 * size
    assert second < first
    assert size // 15 < size_of(cache) <= size // 10


def test_an_old_dataset_makes_room_and_one_in_use_does_not(url, disk, bucket, cache, monkeypatch):
    monkeypatch.setenv("SHARDYARD_CACHE_LIMIT", str(limit := photo_bytes(disk) * 11 // 10))

    def fetched_by(dataset):
        before = bucket.proxy.fetched("data.tar")
        epochs(dataset, shuffle=False)
        assert size_of(cache) <= limit
        return bucket.proxy.fetched("data.tar") - before

    photos = Samples("photos", store=url)
    threads = set(threading.enumerate())
    assert fetched_by(photos)
    assert fetched_by(Samples("other", store=url))
    assert fetched_by(photos) == 0
    del photos
    wait_for(lambda: set(threading.enumerate()) <= threads, 30)  # they hold it until they end
    assert fetched_by(Samples("other", store=url))
    assert fetched_by(Samples("other", store=url)) == 0


def test_a_tiny_limit_evicts_only_from_the_cache(url, disk, cache, tmp_path, monkeypatch):
    tars = data.write_tars(cache / "remote" / "mine", [20])
    (cache / "remote" / "notes.txt").write_text("kept")
    (cache / "remote" / f"{'a' * 24}.ranges").symlink_to(tars / "0.tar")
    epochs(Samples("other", store=url), shuffle=False)
    before = {
        path: path.read_bytes() for path in [*disk.rglob("*.*"), tars / "0.tar"] if path.is_file()
    }
    monkeypatch.setenv("SHARDYARD_CACHE_LIMIT", "60 kB")

    def mix(store):
        remote = Images("photos", store=store, limit=24)
        return Mix({"remote": remote, "release": Images("few", store=disk), "tars": Images(tars)})

    assert_same_batches(epochs(mix(url), 2, 4, workers=1), epochs(mix(disk), 2, 4))
    assert all(path.read_bytes() == content for path, content in before.items())
    assert (cache / "remote" / "notes.txt").read_text() == "kept"
    assert size_of(cache / "remote", "*.ranges") + size_of(cache / "remote", "*.whole") <= 60_000


def test_a_damaged_cache_gives_no_wrong_byte(url, disk, cache):
    expected = epochs(Samples("photos", store=disk, limit=80), shuffle=False)
    random = np.random.default_rng(0)
    for harm in ("none", "flip", "cut", "slots"):
        for path in cache.glob("remote/*"):
            content = np.fromfile(path, np.uint8)
            if harm == "flip":
                content[random.integers(len(content), size=5)] ^= 1
            if harm == "slots":
                content[:200] = random.integers(256, size=len(content[:200]))
            path.unlink()
            content[: len(content) // 2 if harm == "cut" else None].tofile(path)
        assert_same_batches(epochs(Samples("photos", store=url, limit=80), shuffle=False), expected)


def test_a_cache_that_cannot_be_written_only_warns(url, disk, bucket, cache, caplog):
    cache.write_text("a file, where a folder should be")
    with caplog.at_level(logging.WARNING, "shardyard"):
        found = epochs(Samples("photos", store=url), shuffle=False)
    assert_same_batches(found, epochs(Samples("photos", store=disk), shuffle=False))
    assert bucket.proxy.fetched() < 1.2 * photo_bytes(disk)
    [warning] = caplog.messages
    assert "Set SHARDYARD_CACHE" in warning


def test_data_replaced_at_the_same_url_is_never_mixed_in(bucket, tmp_path):
    data.write_release(
        tmp_path / "store", "few", [{f"{n}": data.labelled(n) for n in range(9)}], TASK
    )
    dataset = Samples("few", store=bucket.upload(tmp_path / "store"))
    kept = dataset[0]
    for name in bucket.names():
        if name.endswith("data.tar"):
            bucket.put(name, bytes(255 - byte for byte in bucket.get(name)))
    assert dataset[0] == kept
    with pytest.raises(StoreError, match=r"data\.tar has changed, or was damaged, since few@"):
        epochs(dataset, 1, 4, workers=1, backend="processes", on_error="skip")
    for name in bucket.names():
        if name.endswith("data.tar"):
            bucket.delete(name)
    with pytest.raises(StoreError, match="may have been collected"):
        dataset[5]


@pytest.mark.parametrize(
    ("fault", "message", "backend"),
    [
        ("403", "AWS_ACCESS_KEY_ID", "processes"),
        ("drop", "Cannot reach s3://", "processes"),
        ("stall", "not answer in time", "threads"),
    ],
)
def test_a_store_that_fails_for_good_gives_one_error(
    url, bucket, monkeypatch, fault, message, backend
):
    dataset = Images("photos", store=url, limit=16)
    monkeypatch.setenv("SHARDYARD_TIMEOUT", "0.5")
    bucket.proxy.fault = lambda seen: fault
    with Loader(dataset, 8, workers=1, backend=backend) as loader:
        with pytest.raises(StoreError, match=message) as raised:
            list(loader)
        assert "Signature" not in str(raised.value)
        monkeypatch.delenv("SHARDYARD_TIMEOUT")
        bucket.proxy.fault = lambda seen: None
        assert len(list(loader)) == 2


def test_a_killed_fetcher_is_an_error_and_nothing_outlives_the_loader(url):
    others = set(psutil.Process().children())
    with Loader(Images("photos", store=url), 2, workers=1) as loader:
        batches = iter(loader)
        next(batches)
        ours = sorted(set(psutil.Process().children()) - others, key=lambda p: p.num_threads())
        assert len(ours) == 2
        ours[-1].kill()
        with pytest.raises(ShardyardError, match="killed by SIGKILL"):
            list(batches)
    assert set(psutil.Process().children()) == others


@pytest.mark.parametrize(
    ("backend", "ending"),
    [("threads", "exit"), ("threads", "SIGINT"), ("processes", "SIGINT"), ("processes", "SIGKILL")],
)
def test_a_store_that_stalls_keeps_no_process_alive(url, bucket, monkeypatch, backend, ending):
    monkeypatch.setenv("SHARDYARD_TIMEOUT", "3600")
    dataset, kept = Samples("photos", store=url), []
    for index in (0, 1):
        dataset[index]  # so the first batch is in the cache
    bucket.proxy.fault = lambda seen: "stall"
    context = torch.multiprocessing.get_context("fork")
    running = context.Event()

    def train():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        kept.append(batches := iter(Loader(dataset, 2, shuffle=False, workers=1, backend=backend)))
        next(batches)
        with suppress(KeyboardInterrupt):
            running.set()
            if ending != "exit":
                next(batches)

    (trainer := context.Process(target=train)).start()
    family = [psutil.Process(trainer.pid)]
    try:
        assert running.wait(60)
        if ending != "exit":
            family += family[0].children()
            assert len(family) == (3 if backend == "processes" else 1)
            os.kill(trainer.pid, getattr(signal, ending))
        wait_for(lambda: not any(map(is_alive, family)), 30)
    finally:
        for each in filter(is_alive, family):
            each.kill()
        trainer.join()
    assert trainer.exitcode == (-signal.SIGKILL if ending == "SIGKILL" else 0)


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.mark.parametrize("limit", ["lots", "-1", "1e9", "10 GB or so"])
def test_a_wrong_limit(url, monkeypatch, limit):
    monkeypatch.setenv("SHARDYARD_CACHE_LIMIT", limit)
    with pytest.raises(ShardyardError, match="SHARDYARD_CACHE_LIMIT must be a size"):
        Images("few", store=url)
