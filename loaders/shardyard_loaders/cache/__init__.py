"""Bytes behind a URL: fetched ahead of training, checked, and kept in the node's cache."""

from shardyard_loaders.cache.pool import in_parallel
from shardyard_loaders.cache.remote_files import CachedFile, CachedFiles, Range

__all__ = ["CachedFile", "CachedFiles", "Range", "in_parallel"]
