"""What every `Folder` that holds a store does, on a disk and in each cloud."""

import os
import pickle
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from shardyard_store.errors import MissingError, StoreError
from shardyard_store.io import remote, retry
from shardyard_store.io.opening import open_folder
from tests.servers.proxy import FAULTS

DATA = random.Random(0).randbytes(5000)
ODD_NAME = "a b/ü+%20#&=?{}.bin"
MEGABYTE = 1 << 20


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """A file of three parts."""
    path = tmp_path_factory.mktemp("large") / "file"
    path.write_bytes(random.Random(1).randbytes(33 * MEGABYTE))
    return path


def test_files_are_written_listed_and_removed(place):
    folder = open_folder(place.url)
    assert (folder.read("a/b"), folder.size("a/b"), folder.names("a")) == (None, None, [])
    assert list(folder.walk("a")) == []
    folder.write("a/b", b"old")
    folder.write("a/b", b"newer")
    folder.write("ab/c", b"beside")
    with folder.scratch() as scratch:
        (scratch / "draft").write_bytes(DATA)
        folder.adopt(scratch / "draft", f"a/{ODD_NAME}")
    assert (place.get("a/b"), place.get(f"a/{ODD_NAME}")) == (b"newer", DATA)
    assert b"".join(folder.chunks(f"a/{ODD_NAME}")) == DATA
    assert folder.names("a") == ["a b", "b"]
    assert {"a", "ab"} <= set(folder.names(""))
    entries = sorted(folder.walk("a"))
    assert [each[:2] for each in entries] == [(f"a/{ODD_NAME}", 5000), ("a/b", 5)]
    assert all(abs(each.modified - time.time()) < 300 for each in entries)
    folder.remove([f"a/{ODD_NAME}", "never there"])
    assert place.names() == ["a/b", "ab/c"]
    with pytest.raises(MissingError):
        folder.read_range(f"a/{ODD_NAME}", 0, 1)


def test_a_range_is_that_slice_of_the_file(place, monkeypatch):
    monkeypatch.setattr(remote, "_CHUNK_SIZE", 1000)
    place.put("data", DATA)
    place.put("empty", b"")
    folder = pickle.loads(pickle.dumps(open_folder(place.url)))
    for offset, size in [(0, 1), (7, 0), (100, 4000), (4990, 20), (5000, 1), (6000, 9)]:
        assert folder.read_range("data", offset, size) == DATA[offset : offset + size]
    assert b"".join(folder.chunks("data")) == folder.read("data") == DATA
    assert b"".join(folder.chunks("empty")) == folder.read("empty") == b""
    assert (folder.size("data"), folder.size("empty")) == (5000, 0)


def test_of_racing_creators_exactly_one_wins(place):
    folder = open_folder(place.url)
    with ThreadPoolExecutor(8) as pool:
        for name in map(str, range(4)):
            won = list(pool.map(folder.create, [name] * 8, [b"%d" % n for n in range(8)]))
            assert won.count(True) == 1
            assert place.get(name) == b"%d" % won.index(True)


def test_a_forked_process_reads_and_writes(place):
    folder = open_folder(place.url)
    folder.write("data", DATA)
    assert folder.read("data") == DATA
    if not (child := os.fork()):
        try:
            folder.write("copy", folder.read("data"))
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    assert place.get("copy") == DATA


def test_a_range_costs_one_request(cloud):
    cloud.put("data", DATA)
    folder = open_folder(cloud.url)
    assert [folder.read_range("data", n, 1)[0] for n in range(5)] == list(DATA[:5])
    assert len(cloud.proxy.requests) == 5


def test_a_file_that_is_replaced_is_never_spliced(cloud, monkeypatch):
    monkeypatch.setattr(remote, "_CHUNK_SIZE", 1000)
    cloud.put("data", DATA)
    folder = open_folder(cloud.url)
    stamp, pieces = folder.stat("data").stamp, folder.chunks("data")
    assert next(pieces) == folder.read_range("data", 0, 1000, stamp) == DATA[:1000]
    cloud.put("data", DATA[::-1])
    with pytest.raises(remote.ReplacedError):
        next(pieces)
    with pytest.raises(remote.ReplacedError):
        folder.read_range("data", 0, 10, stamp)


def test_a_creator_whose_reply_is_lost_knows_whether_it_won(cloud):
    folder = open_folder(cloud.url)
    assert folder.create("first", b"")
    for data, wins in [(b"ours", True), (b"late", False)]:
        cloud.proxy.fail_next("lose")
        assert folder.create("pointer", data) == wins
    assert cloud.get("pointer") == b"ours"


def test_every_operation_goes_through_faults(cloud, monkeypatch):
    monkeypatch.setattr(retry, "_MAX_READ_TIMEOUT", 0.5)
    folder = open_folder(cloud.url)
    for fault in (*FAULTS, "520", "524"):
        for operation, expected in [
            (lambda: folder.write("all/data", DATA), None),
            (lambda: folder.read_range("all/data", 9, 4000), DATA[9:4009]),
            (lambda: [each.name for each in folder.walk("all")], ["all/data"]),
            (lambda: folder.remove(["all/data"]) or cloud.names(), []),
        ]:
            cloud.proxy.requests.clear()
            cloud.proxy.fail_next(fault)
            assert operation() == expected, fault
            assert cloud.proxy.requests[0].fault == fault


USES = [lambda f: f.read("a"), lambda f: f.write("a", b""), lambda f: list(f.walk("a"))]


def test_a_refusal_is_an_error_at_once(cloud):
    cloud.proxy.fail_at_random(1, ["403"])
    for use in USES:
        cloud.proxy.requests.clear()
        with pytest.raises(StoreError, match=f"^{cloud.url} refuses the request"):
            use(open_folder(cloud.url))
        assert len(cloud.proxy.requests) == 1


def test_a_missing_bucket_is_named(cloud):
    for use in USES:
        with pytest.raises(StoreError, match=f"bucket of {cloud.absent} does not exist"):
            use(open_folder(cloud.absent))


def test_only_the_part_that_failed_is_sent_again(cloud, large):
    faults = {1: "503"}
    seen = cloud.proxy.requests

    def fault(request):
        parts = sum(each.received >= MEGABYTE for each in seen)
        return faults.pop(parts, None) if request.received >= MEGABYTE else None

    cloud.proxy.fault = fault
    open_folder(cloud.url).put(large, "large")
    assert cloud.get("large") == large.read_bytes()
    assert not faults
    assert sum(each.received for each in seen) < (33 + 17) * MEGABYTE


def test_an_upload_whose_last_reply_is_lost_is_done(cloud, large):
    def is_last(request):
        completes = request.method == "POST" and "uploadId=" in request.head
        return completes or "comp=blocklist" in request.head or "bytes 33554432-" in request.head

    # AWS forgets an upload once it is complete.
    faults = ["404 NoSuchUpload"] * cloud.url.startswith("s3") + ["lose"]
    cloud.proxy.fault = lambda seen: faults.pop() if faults and is_last(seen) else None
    open_folder(cloud.url).put(large, "large")
    assert cloud.get("large") == large.read_bytes()
    assert not faults
    assert sum(each.received for each in cloud.proxy.requests) < 35 * MEGABYTE


@pytest.mark.parametrize("step", ["partNumber=3", "POST"])
def test_an_upload_that_s3_has_dropped_is_not_taken_for_done(s3, large, monkeypatch, step):
    monkeypatch.setattr(remote, "store_timeout", lambda: 0.2)
    s3.put("large", b"an earlier file")
    s3.proxy.fault = lambda seen: (
        "404 NoSuchUpload" if step in seen.head and "uploadId=" in seen.head else None
    )
    with pytest.raises(StoreError, match=r"dropped \w+ unfinished upload"):
        open_folder(s3.url).put(large, "large")
    assert (s3.get("large"), s3.proxy.requests[-1].method) == (b"an earlier file", "DELETE")


def test_an_upload_that_the_server_stops_reading_is_sent_again(cloud, large, monkeypatch):
    monkeypatch.setattr("shardyard_store.io.cloud.read_timeout", lambda: 0.25)
    monkeypatch.setattr("shardyard_store.io.cloud.store_timeout", lambda: 2)
    data = large.read_bytes()[: 15 * MEGABYTE]
    cloud.proxy.deaf = 1
    open_folder(cloud.url).write("large", data)
    assert (cloud.proxy.deaf, cloud.get("large") == data) == (0, True)
