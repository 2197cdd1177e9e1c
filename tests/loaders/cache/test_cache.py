"""The node's cache by itself, in front of a folder on disk."""

import errno
import fcntl
import os
import random
import signal
import threading
import time
import zlib
from itertools import accumulate, count

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardyard_loaders.cache import CachedFiles, Range, eviction, in_parallel
from shardyard_loaders.cache.remote_files import fetch_now, runs_of, use_prefetched
from shardyard_store.hashing import hash_bytes
from shardyard_store.io.local import LocalFolder
from shardyard_store.releases.shards import StoredFile

DATA = random.Random(0).randbytes(400_000)
_names = count()


class Counting(LocalFolder):
    fetched = 0

    def read_range(self, name, offset, size):
        self.fetched += size
        return super().read_range(name, offset, size)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDYARD_CACHE", str(tmp_path / "cache"))
    (tmp_path / "data").write_bytes(DATA)
    return Counting(tmp_path)


def cut(folder, sizes, identity=None, *, checked=True, gap=0):
    """The file's ranges, as a dataset of its own sees them."""
    identity = identity or f"file {next(_names)}"
    file = CachedFiles([identity], "data@1").open(folder, "data", identity, len(sizes))
    offsets = accumulate((size + gap for size in sizes), initial=0)
    return [
        Range(file, number, at, size, zlib.crc32(DATA[at : at + size]) if checked else None)
        for number, (at, size) in enumerate(zip(offsets, sizes, strict=False))
    ]


def read(ranges):
    for each in ranges:
        assert each.file.read(*each[1:]) == DATA[each.offset : each.offset + each.size]


def used(folder):
    sizes = [path.stat().st_size for path in (folder.root / "cache").glob("remote/*")]
    return sum(-(-size // 4096) * 4096 for size in sizes)


@settings(max_examples=25)
@given(st.lists(st.integers(0, 5000), min_size=1, max_size=30), st.booleans(), st.data())
def test_each_range_is_fetched_once_in_any_order(folder, sizes, checked, draw):
    ranges, folder.fetched = cut(folder, sizes, checked=checked), 0
    asked = draw.draw(st.lists(st.lists(st.sampled_from(ranges), max_size=12), max_size=6))
    for number, some in enumerate(asked):
        with use_prefetched(fetch_now(some) if number % 2 else None):
            read(some)
    assert folder.fetched == sum(each.size for each in {each for some in asked for each in some})


@given(st.lists(st.integers(0, 19)), st.sampled_from([0, 512, 70_000]))
def test_only_neighbours_are_joined(folder, numbers, gap):
    ranges = cut(folder, [10] * 20, gap=gap)
    runs = [[each.number for each in run] for run in runs_of(ranges[n] for n in numbers)]
    assert [n for run in runs for n in run] == sorted(set(numbers))
    starts = [n for n in sorted(set(numbers)) if n - 1 not in numbers or gap == 70_000]
    assert [run[0] for run in runs] == starts


def test_a_range_of_20_megabytes(folder):
    (folder.root / "large").write_bytes(large := DATA * 50)
    file = CachedFiles(["large"], None).open(folder, "large", "large", 1)
    for _ in range(2):
        assert file.read(0, 0, len(large), zlib.crc32(large)) == large
    assert folder.fetched == len(large)


def test_writers_killed_at_any_moment_leave_it_right_and_within_its_limit(folder, monkeypatch):
    monkeypatch.setenv("SHARDYARD_CACHE_LIMIT", "300kB")
    draw = random.Random(0)
    whole = StoredFile(size=30_000, sha256=hash_bytes(DATA[:30_000]))

    def work(seed):
        own = random.Random(seed)
        ranges = cut(folder, [2000] * 100, f"shared {own.randrange(4)}")
        assert CachedFiles([whole.sha256], None).whole(folder, "data", whole) == DATA[:30_000]
        read(own.sample(ranges, 60))

    for turn in range(5):
        children = []
        for number in range(3):
            if not (child := os.fork()):
                try:
                    for step in range(10_000):
                        work(f"{turn} {number} {step}")
                finally:
                    os._exit(1)
            children.append(child)
        for child in children:
            time.sleep(draw.uniform(0.01, 0.05))
            os.kill(child, signal.SIGKILL)
        assert [os.waitpid(child, 0)[1] for child in children] == [signal.SIGKILL] * 3
        assert used(folder) <= 300_000
        work(turn)
    # The dead hold nothing back: a new dataset gets the room.
    read(ranges := cut(folder, [2000] * 130))
    folder.fetched = 0
    read(ranges)
    assert folder.fetched == 0


def test_an_index_displaces_ranges_and_the_longest_unused_dataset_goes_first(folder, monkeypatch):
    monkeypatch.setenv("SHARDYARD_CACHE_LIMIT", "250kB")
    for name in ("first", "second", "first", "third"):
        read(cut(folder, [100_000], name))
        time.sleep(0.02)  # file times move in ticks
    folder.fetched = 0
    read(in_use := cut(folder, [100_000], "first") + cut(folder, [100_000], "third"))
    assert folder.fetched == 0
    index = StoredFile(size=90_000, sha256=hash_bytes(DATA[:90_000]))
    for _ in range(2):
        assert CachedFiles([index.sha256], None).whole(folder, "data", index) == DATA[:90_000]
    assert folder.fetched == 90_000
    assert used(folder) <= 250_000
    read(in_use)


def test_without_locks_it_still_keeps(folder, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", refuse)
    read(cut(folder, [1000] * 10) * 2)
    assert folder.fetched == 10_000


def test_a_stopped_holder_of_the_lock_stops_nobody(folder, monkeypatch):
    monkeypatch.setattr(eviction, "_LOCK_SECONDS", 0.05)
    read(cut(folder, [10]))
    with open(folder.root / "cache/remote/ledger") as ledger:
        fcntl.flock(ledger, fcntl.LOCK_EX)
        read(cut(folder, [1000] * 10))


def test_no_request_is_lost_at_the_system_s_limit_of_threads(monkeypatch):
    start, left = threading.Thread.start, [None] * 2

    def limited(thread):
        if not left:
            raise RuntimeError("can't start new thread")
        left.pop()
        start(thread)

    found = []
    caller = threading.Timer(0, lambda: found.extend(in_parallel(slowly, range(9))))
    caller.daemon = True
    monkeypatch.setattr(threading.Thread, "start", limited)
    start(caller)
    caller.join(20)
    assert found == list(range(9))


def slowly(value):
    time.sleep(0.01)
    return value


def test_a_full_disk_stops_nobody(folder, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "pwritev", refuse)
    read(cut(folder, [1000] * 10) * 2)
    assert folder.fetched == 20_000
