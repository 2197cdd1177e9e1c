"""URLs that are signed without the S3 client, judged by a real server."""

import os
import pickle
from types import SimpleNamespace

import pytest

from shardyard_store.io import cloud, s3
from shardyard_store.io.opening import open_folder
from shardyard_store.io.s3_signer import Signer
from tests.servers.minio import SECRET

NAMES = ["first", "a/b c+d", "é=&?#%41~*'(1)"]


@pytest.fixture
def folder(bucket):
    """It has read one file."""
    for name in NAMES:
        bucket.put(f"my store/{name}", name.encode())
    folder = open_folder(f"{bucket.url}/my store")
    assert folder.read("first") == b"first"
    return folder


def test_a_forked_process_reads_with_no_client_of_its_own(folder, bucket):
    if not (child := os.fork()):
        status = 1
        try:
            s3.S3Folder._connect = None
            assert [folder.read(name).decode() for name in NAMES] == NAMES
            status = 0
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0
    assert {seen.status for seen in bucket.proxy.requests} == {200}


def test_a_session_token_is_signed_too(bucket, monkeypatch):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "dummy/token+=")
    url = open_folder(bucket.url).signed_url("a")
    assert "dummy%2Ftoken" in url
    assert Signer.from_url(url, "a", SECRET)
    assert Signer.from_url(url, "a", "another secret") is None


@pytest.mark.parametrize("secret", [None, lambda client: ""])
def test_the_client_signs_again_before_a_url_expires(folder, bucket, monkeypatch, secret):
    monkeypatch.setattr(s3, "_URL_LIFETIME", 600)
    monkeypatch.setattr(s3, "_secret", secret or s3._secret)
    assert folder.read("first") == b"first"
    assert "X-Amz-Expires=3600&" in bucket.proxy.requests[-1].head
    later = s3.time.time() + 1801
    for module in (s3, cloud):
        monkeypatch.setattr(module, "time", SimpleNamespace(time=lambda: later))
    assert [folder.read(name).decode() for name in NAMES] == NAMES
    assert all("X-Amz-Expires=600&" in seen.head for seen in bucket.proxy.requests[-3:])


def test_nothing_that_signs_is_pickled(folder):
    assert b"X-Amz" not in pickle.dumps(folder)
    assert pickle.loads(pickle.dumps(folder)).read(NAMES[1]) == NAMES[1].encode()
