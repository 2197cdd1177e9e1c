"""A place of its own in the S3 server, reached through a proxy of its own."""

import os
import uuid
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from unittest import mock

from tests.servers.minio import BUCKET, client_environment, s3_client
from tests.servers.proxy import Proxy


@dataclass
class Bucket:
    endpoint: str
    """The server itself. What goes there is neither counted nor harmed."""
    proxy: Proxy
    prefix: str

    @property
    def url(self):
        return f"s3://{BUCKET}/{self.prefix}"

    @cached_property
    def client(self):
        return s3_client(self.endpoint)

    def put(self, name, data):
        self.client.put_object(Bucket=BUCKET, Key=f"{self.prefix}/{name}", Body=data)

    def get(self, name):
        return self.client.get_object(Bucket=BUCKET, Key=f"{self.prefix}/{name}")["Body"].read()

    def delete(self, name):
        self.client.delete_object(Bucket=BUCKET, Key=f"{self.prefix}/{name}")

    def names(self):
        pages = self.client.get_paginator("list_objects_v2").paginate(
            Bucket=BUCKET, Prefix=f"{self.prefix}/"
        )
        keys = (each["Key"] for page in pages for each in page.get("Contents", ()))
        return sorted(key.removeprefix(f"{self.prefix}/") for key in keys)

    def upload(self, folder, to=""):
        """Copy a local folder, such as a store, as `aws s3 sync` would. Returns its URL."""
        for path in Path(folder).rglob("*"):
            if path.is_file():
                self.put(Path(to, path.relative_to(folder)).as_posix(), path.read_bytes())
        return f"{self.url}/{to}".rstrip("/")


@cache
def _models(search_path=None):
    """Most of the time that a new client takes goes into reading these again."""
    from botocore.loaders import create_loader

    return create_loader(search_path)


@contextmanager
def own_bucket(endpoint):
    """Meanwhile, this process and those that it starts reach S3 through the bucket's proxy."""
    proxy = Proxy(endpoint)
    with (
        closing(proxy),
        mock.patch.dict(os.environ, client_environment(proxy.url)),
        mock.patch("botocore.session.create_loader", _models),
    ):
        yield Bucket(endpoint, proxy, uuid.uuid4().hex[:12])
