"""Web servers, fsspec's other protocols and S3's messages. tests/contract has the rest."""

import hashlib
import pickle
import random
import time
import uuid
from contextlib import closing

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardyard_store.errors import MissingError, StoreError, UsageError
from shardyard_store.io import remote
from shardyard_store.io.arrow import table_to_bytes
from shardyard_store.io.object_store import ObjectFolder
from shardyard_store.io.opening import open_folder
from tests.servers.minio import SECRET
from tests.servers.ports import free_port
from tests.servers.proxy import FAULTS, Proxy
from tests.servers.web import serving

DATA = random.Random(0).randbytes(5000)
ODD_NAME = "a b/ü+%20#&=.bin"


@pytest.fixture(params=["disk", "s3 through fsspec alone", "memory"])
def writable(request, tmp_path):
    if request.param == "disk":
        return open_folder(f"file://{tmp_path}")
    if request.param == "memory":
        return open_folder(f"memory://{uuid.uuid4().hex}")
    return ObjectFolder(request.getfixturevalue("bucket").url)


@pytest.fixture(params=["s3", "web", "web without ranges"])
def served(request, tmp_path):
    """A folder of three files, and the proxy before it."""
    for name, data in {"data": DATA, "empty": b"", ODD_NAME: b"odd"}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(data)
    if request.param == "s3":
        bucket = request.getfixturevalue("bucket")
        yield open_folder(bucket.upload(tmp_path)), bucket.proxy
        return
    with serving(tmp_path, ranges=request.param == "web") as url, closing(Proxy(url)) as proxy:
        yield open_folder(proxy.url), proxy


def test_files_are_written_listed_and_removed(writable):
    assert (writable.read("a/b"), writable.size("a/b"), writable.names("a")) == (None, None, [])
    writable.write("a/b", b"old")
    writable.write("a/b", b"newer")
    writable.write("ab", b"beside")
    with writable.scratch() as scratch:
        (scratch / "draft").write_bytes(DATA)
        writable.adopt(scratch / "draft", f"a/{ODD_NAME}")
    assert writable.read("a/b") == b"newer"
    assert b"".join(writable.chunks(f"a/{ODD_NAME}")) == DATA
    assert writable.read_range(f"a/{ODD_NAME}", 4990, 20) == DATA[4990:]
    assert writable.names("a") == ["a b", "b"]
    entries = sorted(writable.walk("a"))
    assert [each[:2] for each in entries] == [(f"a/{ODD_NAME}", 5000), ("a/b", 5)]
    assert all(abs(each.modified - time.time()) < 300 for each in entries)
    writable.remove([f"a/{ODD_NAME}", "never there"])
    assert [each.name for each in writable.walk("a")] == ["a/b"]
    with pytest.raises(MissingError):
        writable.read_range(f"a/{ODD_NAME}", 0, 1)


def test_a_store_that_ignores_the_condition_is_refused(monkeypatch):
    from fsspec.implementations.memory import MemoryFileSystem

    write = MemoryFileSystem.pipe_file
    monkeypatch.setattr(MemoryFileSystem, "pipe_file", lambda *given, **_: write(*given))
    folder = open_folder(f"memory://{uuid.uuid4().hex}")
    folder.write("pointer", b"theirs")
    with pytest.raises(StoreError, match="ignores conditional writes"):
        folder.create("pointer", b"ours")
    assert folder.read("pointer") == b"theirs"


@settings(max_examples=30)
@given(st.integers(0, 5100), st.integers(0, 5100))
def test_a_range_is_that_slice_of_the_file(served, offset, size):
    assert served[0].read_range("data", offset, size) == DATA[offset : offset + size]


@pytest.mark.parametrize("piece", [999, 1000, 5000])
def test_whole_files_are_read_in_pieces(served, monkeypatch, piece):
    monkeypatch.setattr(remote, "_CHUNK_SIZE", piece)
    folder = pickle.loads(pickle.dumps(served[0]))
    assert b"".join(folder.chunks("data")) == folder.read("data") == DATA
    assert b"".join(folder.chunks("empty")) == folder.read("empty") == b""
    assert [folder.size(name) for name in ("data", "empty", ODD_NAME, "no")] == [5000, 0, 3, None]


def test_each_fault_is_read_through(served, monkeypatch):
    monkeypatch.setenv("SHARDYARD_TIMEOUT", "3")
    folder, proxy = served
    for fault in (*FAULTS, "whole"):
        proxy.fail_next(fault)
        assert folder.read_range("data", 100, 4000) == DATA[100:4100], fault
        assert proxy.requests[-1 if fault == "whole" else -2].fault == fault
    proxy.fail_next("cut")
    assert folder.read("data") == DATA


def test_a_damaged_table_is_fetched_again_and_raises_if_it_stays_so(bucket):
    table = pa.table({"n": range(1000)})
    bucket.put("table", data := table_to_bytes(table))
    folder, digest = open_folder(bucket.url), hashlib.sha256(data).hexdigest()
    bucket.proxy.fail_next("damage", "damage")
    assert folder.table("table", digest) == table
    bucket.proxy.fail_at_random(1, ["damage"])
    with pytest.raises(StoreError, match="table is damaged"):
        folder.table("table", digest)


def test_a_signature_that_has_expired_is_made_again(bucket):
    bucket.put("data", DATA)
    folder = open_folder(bucket.url)
    assert folder.size("data") == 5000
    bucket.proxy.fail_next("403")
    assert folder.read("data") == DATA


@pytest.mark.parametrize(
    "use", [lambda f: f.read("a"), lambda f: f.write("a", b""), lambda f: list(f.walk("a"))]
)
@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"AWS_SECRET_ACCESS_KEY": f"not-{SECRET}"}, "SignatureDoesNotMatch.*AWS_SECRET"),
        ({"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}, "Credentials.*AWS_PROFILE"),
        ({"AWS_ENDPOINT_URL": None}, "Cannot reach.*AWS_ENDPOINT_URL"),
        ({}, "bucket of s3://absent/x does not exist"),
    ],
)
def test_a_store_that_cannot_be_used_gives_one_message(bucket, monkeypatch, use, change, said):
    monkeypatch.setenv("SHARDYARD_TIMEOUT", "0.2" if None in change.values() else "60")
    for name, value in change.items():
        monkeypatch.setenv(name, f"http://127.0.0.1:{free_port()}" if value is None else value)
    url = bucket.url if change else "s3://absent/x"
    with pytest.raises(StoreError, match=said) as raised:
        use(open_folder(url))
    assert url in str(raised.value)
    assert SECRET not in str(raised.value)
    assert "X-Amz" not in str(raised.value)


def test_a_web_login_and_query_are_sent_but_never_shown(tmp_path):
    from tests.assets.inputs.downloads.server import Server

    with closing(Server()) as server:
        server.files["/store/a"] = b"found"
        host = server.url.removeprefix("http://")
        folder = open_folder(f"http://me:open%20sesame@{host}/store/?token=hush")
        assert open_folder(folder.address).read("a") == b"found"
    [request] = server.requests
    assert request.query == "token=hush"
    assert request.headers["Authorization"] == "Basic bWU6b3BlbiBzZXNhbWU="
    assert folder.where("a") == f"http://{host}/store/a"
    with pytest.raises(StoreError, match=f"^http://{host}/store is a web server"):
        folder.write("a", b"")


@pytest.mark.parametrize(
    ("url", "said"),
    [
        ("s3://key:hush@bucket/x", "holds credentials"),
        ("s3://", "names no bucket"),
        ("http://me:hu/sh@127.0.0.1/x", "no valid host"),
        ("nowhere://bucket", "Protocol not known"),
    ],
)
def test_a_wrong_url_is_refused_without_its_secret(url, said):
    with pytest.raises(UsageError, match=said) as raised:
        open_folder(url).read("a")
    assert "hu" not in str(raised.value)
