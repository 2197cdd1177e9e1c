"""Choosing the `Folder` class for a path or URL."""

import os
from pathlib import Path
from urllib.parse import unquote

from shardyard_store.io.folder import Folder
from shardyard_store.io.local import LocalFolder


def is_web(location: str) -> bool:
    return location.lower().startswith(("http://", "https://"))


def open_folder(location: str | os.PathLike[str]) -> Folder:
    """Open a folder without any I/O. A remote client is imported only when its scheme is used."""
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
    if scheme == "hf" and rest.startswith("datasets/"):
        from shardyard_store.io.hub import HubFolder

        return HubFolder(f"hf://{rest}")
    if scheme in ("gs", "gcs"):
        from shardyard_store.io.gcs import GoogleFolder

        return GoogleFolder(f"{scheme}://{rest}")
    if scheme in ("az", "abfs", "abfss"):
        from shardyard_store.io.azure import AzureFolder

        return AzureFolder(f"{scheme}://{rest}")
    from shardyard_store.io.object_store import ObjectFolder

    return ObjectFolder(f"{scheme}://{rest}")
