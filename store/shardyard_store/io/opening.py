"""The places where a store may lie."""

import os
from pathlib import Path
from urllib.parse import unquote

from shardyard_store.io.folder import Folder
from shardyard_store.io.local import LocalFolder


def open_folder(location: str | os.PathLike[str]) -> Folder:
    """Nothing is read, written or connected to yet. A client is imported only for its URLs."""
    scheme, is_url, rest = os.fspath(location).partition("://")
    scheme = scheme.lower()
    if not is_url or scheme == "file":
        path = Path(unquote(rest.removeprefix("localhost")) if is_url else location)
        return LocalFolder(Path(os.path.abspath(path.expanduser())))
    if scheme in ("http", "https"):
        from shardyard_store.io.web import WebFolder

        return WebFolder(f"{scheme}://{rest}")
    if scheme in ("s3", "s3a"):
        from shardyard_store.io.s3 import S3Folder

        return S3Folder(f"s3://{rest}")
    from shardyard_store.io.objects import ObjectFolder

    return ObjectFolder(f"{scheme}://{rest}")
