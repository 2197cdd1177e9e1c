"""Columns that only the samples' bytes can give, such as image sizes. Each node caches them."""

import io
from collections.abc import Callable, Collection, Generator, Iterator
from contextlib import closing, suppress
from functools import partial
from itertools import pairwise
from typing import Any

import pyarrow as pa
from PIL import Image

from shardyard_loaders.cache.remote_files import fetch_now, use_prefetched
from shardyard_loaders.storage.base import LazySample, Storage
from shardyard_loaders.storage.index_cache import IndexCache, Stamp, Summary
from shardyard_store.errors import SampleError, StoreError
from shardyard_store.formats.images.decoding import image_format
from shardyard_store.hashing import hash_json
from shardyard_store.io.arrow import map_table, table_to_bytes

SIZE_COLUMNS = ("width", "height")

_SAMPLES_PER_FETCH = 64
_ORIENTATION_MARKS = (b"eXIf", b"EXIF", b"exif", b"Orientation")


def scan(
    storage: Storage[Any],
    purpose: object,
    names: Collection[str | None],
    describe: Callable[[Iterator[LazySample]], pa.Table],
) -> list[pa.Table]:
    """Return `describe(samples)` for each shard, computing in parallel what is not cached.

    Args:
        purpose: A JSON value that changes whenever `describe` does.
        names: The members that `describe` reads, as `Storage.ranges` takes them.
    """
    cache = IndexCache(remote=storage.remote)
    shards = {
        stamp._replace(path=f"{stamp.path}#{hash_json(purpose)}"): range(start, end)
        for stamp, (start, end) in zip(storage.stamps(), pairwise(storage.starts), strict=True)
        if start < end
    }

    def table(stamp: Stamp) -> pa.Table:
        path = cache.path([stamp], "arrow")
        with suppress(StoreError):  # the entry is missing or truncated
            return map_table(path)
        with closing(_samples(storage, shards[stamp], names)) as samples:
            described = describe(samples)
        with cache.if_possible():
            cache.write(path, table_to_bytes(described))
        return described

    def fill(stamp: Stamp) -> Summary:
        return {"rows": len(table(stamp))}

    cache.summary(storage.description.title, list(shards), fill, lambda summaries: {})
    return list(map(table, shards))


def scan_sizes(storage: Storage[Any], name: str | None, exif: bool) -> pa.Table:
    """Return each image's `width` and `height` as it is decoded; nulls if it cannot be."""
    describe = partial(_sizes, name=name, exif=exif)
    return pa.concat_tables(scan(storage, ["sizes", name, exif], [name], describe))


def _samples(
    storage: Storage[Any], indices: range, names: Collection[str | None]
) -> Generator[LazySample, None, None]:
    for start in range(0, len(indices), _SAMPLES_PER_FETCH):
        some = indices[start : start + _SAMPLES_PER_FETCH]
        with use_prefetched(fetch_now(storage.ranges(some, names)) if storage.remote else None):
            yield from map(storage.sample, some)


def _sizes(samples: Iterator[LazySample], name: str | None, exif: bool) -> pa.Table:
    rows = []
    for sample in samples:
        try:
            height, width = _size(sample, name, exif)
            rows.append({"width": width, "height": height})
        except SampleError:
            rows.append({})  # the error is raised when the sample is read
    return pa.Table.from_pylist(rows, pa.schema(dict.fromkeys(SIZE_COLUMNS, pa.int32())))


def _size(sample: LazySample, name: str | None, exif: bool) -> tuple[int, ...]:
    """Return an image's height and width: from its header if that is certain, else by decoding."""
    picture = sample.image(name, exif)
    if shape := getattr(picture, "shape", None):
        return tuple(shape[:2])
    stored = sample.get(name or sample.image_name())
    data: bytes = (stored.get("bytes") if isinstance(stored, dict) else stored) or b""
    kind = image_format(data)
    if kind in ("png", "webp") and not (exif and any(map(data.__contains__, _ORIENTATION_MARKS))):
        with suppress(OSError, ValueError, Image.DecompressionBombError):
            return Image.open(io.BytesIO(data), formats=[kind.upper()]).size[::-1]
    return picture.decode(None, None).shape[:2]
