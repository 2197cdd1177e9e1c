"""The places where a store can be. Each has its own way to see the files, apart from Shardyard."""

import os
import uuid
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from unittest import mock

import pytest

from tests.servers.azurite import (
    ACCOUNT,
    azure_client,
    connection_string,
    find_azurite,
    running_azurite,
)
from tests.servers.google import Object, running_google
from tests.servers.proxy import Proxy


@dataclass
class Place:
    url: str
    put: Callable[[str, bytes], object]
    get: Callable[[str], bytes]
    names: Callable[[], list[str]]
    proxy: Proxy | None = None
    absent: str = ""
    """The URL of a store in a bucket that does not exist."""


@pytest.fixture(params=["disk", "s3", "google", "azure"])
def place(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["s3", "google", "azure"])
def cloud(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(autouse=True)
def own_cache(tmp_path):
    with mock.patch.dict(os.environ, SHARDYARD_CACHE=str(tmp_path / "cache")):
        yield


@pytest.fixture
def disk(tmp_path):
    root = tmp_path / "disk"

    def put(name, data):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data)

    def names():
        return sorted(p.relative_to(root).as_posix() for p in root.rglob("*") if p.is_file())

    return Place(str(root), put, lambda name: (root / name).read_bytes(), names)


@pytest.fixture
def s3(bucket):
    import s3fs

    s3fs.S3FileSystem.clear_instance_cache()  # a source's client would keep another test's proxy
    yield Place(bucket.url, bucket.put, bucket.get, bucket.names, bucket.proxy, "s3://absent/x")
    s3fs.S3FileSystem.clear_instance_cache()


@pytest.fixture
def google_server():
    with running_google() as server:
        yield server


@pytest.fixture
def google(google_server, tmp_path, monkeypatch):
    import fsspec

    objects = google_server.buckets[bucket := uuid.uuid4().hex[:12]] = {}
    with closing(Proxy(google_server.url)) as proxy:
        for name, value in google_server.client_environment(proxy.url, tmp_path).items():
            monkeypatch.setenv(name, value)
        fsspec.get_filesystem_class("gs").clear_instance_cache()
        yield Place(
            f"gs://{bucket}/team",
            lambda name, data: objects.update({f"team/{name}": Object(data)}),
            lambda name: objects[f"team/{name}"].data,
            lambda: sorted(name.removeprefix("team/") for name in objects),
            proxy,
            "gs://absent/x",
        )


@pytest.fixture(scope="session")
def azure_endpoint(tmp_path_factory):
    if not find_azurite():
        pytest.skip("it needs Azurite: put `azurite-blob` on the PATH")
    with running_azurite(tmp_path_factory.mktemp("azurite")) as endpoint:
        yield endpoint


@pytest.fixture
def container(azure_endpoint):
    container = azure_client(azure_endpoint).create_container(f"box{uuid.uuid4().hex[:12]}")
    yield container
    container.delete_container()


@pytest.fixture
def azure(azure_endpoint, container, monkeypatch):
    """The root of a new container, named together with its account."""
    import fsspec

    with closing(Proxy(azure_endpoint)) as proxy:
        monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", connection_string(proxy.url))
        fsspec.get_filesystem_class("abfs").clear_instance_cache()
        yield Place(
            f"abfs://{container.container_name}@{ACCOUNT}.dfs.core.windows.net",
            lambda name, data: container.upload_blob(name, data, overwrite=True),
            lambda name: container.download_blob(name).readall(),
            lambda: sorted(container.list_blob_names()),
            proxy,
            "az://absent/x",
        )
