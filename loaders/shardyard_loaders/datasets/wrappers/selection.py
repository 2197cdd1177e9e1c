"""Some rows of a dataset: what `select`, views, `Join` and torch's `Subset` all read through."""

import base64
import zlib
from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import torch

from shardyard_loaders.cache import Range
from shardyard_loaders.datasets.reader import (
    Batch,
    BatchReader,
    Buckets,
    ContentHashes,
    Identity,
    Request,
    Wrapper,
)
from shardyard_loaders.datasets.tables import rows_of_keys, take
from shardyard_loaders.sampling.order import Indices
from shardyard_loaders.storage.base import SampleOrigin
from shardyard_loaders.workers.buffers import Buffers
from shardyard_store.errors import UsageError
from shardyard_store.hashing import hash_bytes, hash_json
from shardyard_store.releases.manifest import VERSION_LENGTH

_MAX_BYTES_IN_STATE = 6000
"""A selection that compresses to this size is kept in a saved state, so that `trace` can use it."""


class Renumbered(Wrapper):
    """A reader whose samples are rows of `inner`, which still reads whole batches."""

    @property
    @abstractmethod
    def rows(self) -> npt.NDArray[Any]:
        """The index in `inner` of every sample."""

    def inner_indices(self, indices: Indices) -> Indices:
        return self.rows[indices].astype(np.int64)

    def read(self, request: Request, buffers: Buffers) -> Batch:
        return self.inner.read(self._translated(request), buffers)

    def items(self, request: Request) -> list[Any]:
        return self.inner.items(self._translated(request))

    def collate(self, items: Sequence[Any], buffers: Buffers) -> Batch:
        return self.inner.collate(items, buffers)

    def ranges(self, request: Request) -> Iterable[Range]:
        return self.inner.ranges(self._translated(request))

    def origin(self, index: int) -> SampleOrigin:
        return self.inner.origin(self._inner_index(index))

    def table(self, columns: Sequence[str] | None) -> pa.Table:
        table, rows = self.inner.table(columns), self.rows
        return pa.table([take(column, rows) for column in table.columns], table.column_names)

    def buckets(self) -> Buckets | None:
        buckets = self.inner.buckets()
        return buckets and buckets._replace(ids=buckets.ids[self.rows])

    def content_hashes(self) -> ContentHashes:
        rows = self.rows
        return self.inner.content_hashes().changed(lambda each: take(each, rows))

    def _inner_index(self, index: int) -> int:
        return int(self.inner_indices(np.array([index]))[0])

    def _translated(self, request: Request) -> Request:
        outer = request.substitutes
        return Request(  # `dataclasses.replace` takes three times as long
            self.inner_indices(request.indices),
            request.seeds,
            outer and (lambda seed, attempt: self._inner_index(outer(seed, attempt))),
            request.shuffled,
            request.skip_errors,
            request.skipped,
            request.on_device,
        )


class Rows(Renumbered):
    """Sample i is sample `rows[i]` of `inner`."""

    def __init__(self, inner: BatchReader, rows: npt.NDArray[Any], **changes: Any) -> None:
        super().__init__(inner, length=len(rows), **changes)
        self._rows = rows.astype(np.uint32, copy=False) if inner.info.length < 1 << 32 else rows

    @property
    def rows(self) -> npt.NDArray[Any]:
        return self._rows


def selected(inner: BatchReader, rows: Indices) -> Rows:
    """Keep these rows, which must be ascending, under a version and an identity that cover them."""
    arguments: dict[str, Any] = {"of": inner.info.identity._asdict()}
    packed = zlib.compress(np.packbits(_as_mask(rows)).tobytes(), 1)
    if len(packed) <= _MAX_BYTES_IN_STATE:
        arguments["rows"] = base64.b64encode(packed).decode()
    version = version_of_rows(inner, rows)
    return Rows(inner, rows, version=version, identity=Identity("select", arguments))


def saved_rows(arguments: Mapping[str, Any]) -> Indices:
    """Return the rows that `selected` put into an identity."""
    packed = zlib.decompress(base64.b64decode(arguments["rows"]))
    return np.flatnonzero(np.unpackbits(np.frombuffer(packed, np.uint8)))


def version_of_rows(inner: BatchReader, rows: Indices) -> str:
    return combined_version([inner], hash_bytes(rows.astype("<i8").tobytes()))


def combined_version(parts: Iterable[BatchReader], *more: object) -> str:
    """Return a version for a dataset that is made of `parts`."""
    described = []
    for info in (part.info for part in parts):
        arguments = info.identity.arguments
        # A release's version covers all its splits. Data in place may move, and so change its own.
        released = str(arguments.get("data")).endswith(f"@{info.version}")
        kind = info.identity.kind if info.torch_collated else None
        described.append([info.version, info.length, released and arguments.get("split"), kind])
    return hash_json([described, more])[:VERSION_LENGTH]


def parse_rows(reader: BatchReader, given: object) -> Indices:
    """Turn the argument of `select` into ascending indices."""
    length, values = reader.info.length, _as_array(given)
    if not len(values) or (values.dtype == bool and len(values) == length and not values.any()):
        raise UsageError(
            f"select: `rows` chooses none of the {length:,} samples of {reader.info.identity}. "
            "Loosen the condition."
        )
    if values.dtype == bool:
        if len(values) != length:
            raise UsageError(
                f"select: the mask `rows` has {len(values):,} values, but {reader.info.identity} "
                f"has {length:,} samples. Compute it from this dataset's own table()."
            )
        return np.flatnonzero(values)
    if values.dtype == object:
        _require_distinct(values)
        return rows_of_keys(reader, values.tolist(), "select")
    if len(outside := values[(values < 0) | (values >= length)]):
        raise UsageError(
            f"select: `rows` has the index {outside[0]}, but those of {reader.info.identity} run "
            f"from 0 to {length - 1}. Keys must be given as text."
        )
    rows = np.flatnonzero(_as_mask(values))
    if len(rows) < len(values):
        _require_distinct(values)
    return rows


def _as_array(given: Any) -> np.ndarray[Any, Any]:
    """Convert to a vector of booleans, of integers, or of `str` objects."""
    wrong = UsageError(
        f"select: `rows` must be a list or array of indices, of keys or of booleans; not "
        f"{given!r:.80}."
    )
    if isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable):
        raise wrong
    try:
        if isinstance(given, torch.Tensor):
            given = given.numpy(force=True)
        if not isinstance(given, pa.Array | pa.ChunkedArray | np.ndarray):
            scalars = np.generic, torch.Tensor, pa.Scalar
            given = [_as_python(each) if isinstance(each, scalars) else each for each in given]
        array = given if isinstance(given, pa.Array | pa.ChunkedArray) else pa.array(given)
    except (pa.ArrowException, TypeError, OverflowError, RuntimeError):
        raise wrong from None
    if pa.types.is_boolean(array.type):
        array = array.fill_null(False)  # a comparison with a missing value is not met, as in SQL
    values = np.asarray(array)
    is_text = values.dtype == object and all(isinstance(each, str) for each in values)
    if len(values) and not (is_text or values.dtype.kind in "biu"):
        raise wrong
    return values


def _as_python(scalar: Any) -> Any:
    return scalar.as_py() if isinstance(scalar, pa.Scalar) else scalar.item()


def _as_mask(rows: Indices) -> np.ndarray[Any, Any]:
    mask = np.zeros(int(rows.max()) + 1, bool)
    mask[rows] = True
    return mask


def _require_distinct(values: np.ndarray[Any, Any]) -> None:
    seen = set()
    for value in values.tolist():
        if value in seen:
            raise UsageError(
                f"select: `rows` has {value!r} twice, but a selection holds each sample once. Pass "
                "set(rows). To see some samples more often, give the loader `weights`."
            )
        seen.add(value)
