"""The places where a store may lie."""

import os
from pathlib import Path

from shardyard_store.errors import UsageError
from shardyard_store.folders.base import Entry, Folder, MissingError
from shardyard_store.folders.local import LocalFolder

__all__ = ["Entry", "Folder", "LocalFolder", "MissingError", "open_folder"]


def open_folder(location: str | os.PathLike[str]) -> Folder:
    """Nothing is read, written or connected to yet."""
    if "://" in os.fspath(location):
        scheme = os.fspath(location).partition("://")[0]
        raise UsageError(f"A store must be a folder, not a {scheme}:// URL.")
    return LocalFolder(Path(os.path.abspath(Path(location).expanduser())))
