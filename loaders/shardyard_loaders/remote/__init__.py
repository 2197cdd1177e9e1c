"""Bytes behind a URL: fetched ahead of training, checked, and kept in the node's cache."""

from shardyard_loaders.remote.files import Range, RemoteFile, RemoteFiles
from shardyard_loaders.remote.pool import in_parallel

__all__ = ["Range", "RemoteFile", "RemoteFiles", "in_parallel"]
