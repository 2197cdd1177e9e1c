"""Checking with the `webdataset` library's own reader that a tar holds what its index says.

The library is handed an open stream, so it never opens a URL or a pipe. None of its decoders runs.
"""

import importlib
import importlib.util
import io
import sys
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from itertools import islice, repeat
from types import ModuleType
from typing import Any

import pyarrow as pa

from shardyard_store.formats.tar.index import INDEX_FILE, TAR_FILE

_ALIAS = "_shardyard_webdataset"
_ADDED_BY_LIBRARY = ("__key__", "__url__")

_Members = dict[str, tuple[int, int | None]]
"""The size and the CRC-32 of each member of a sample, by suffix."""


def must_conform(files: Collection[str], details: Mapping[str, Any]) -> bool:
    """Whether a shard has an indexed tar that its recipe wrote.

    The `tars` recipe may hold an unpacked copy of another tool's tar, and then records
    `passed_over`. Such a tar is exempt: it still has the rejected samples, its keys may be
    prefixed in the index, and a sample's members need not be adjacent.
    """
    return TAR_FILE in files and INDEX_FILE in files and "passed_over" not in details


def webdataset_mismatch(tar: Iterable[bytes], index: bytes) -> str:
    """Describe the first difference between a tar as `webdataset` reads it and its index file.

    Returns an empty string if they agree, or if `index` is not in Shardyard's format: a user's
    recipe may give any meaning to a file of that name. `tar` gives the bytes in chunks, and may
    be left unfinished. An error that it raises is passed on.
    """
    if (expected := _indexed_samples(index)) is None:
        return ""
    stream = _ChunkStream(iter(tar))
    samples = _library_samples(io.BufferedReader(stream, 1 << 16), _library())
    try:
        mismatch = _compare(samples, expected)
    except MemoryError:
        raise
    except Exception as error:  # `tarfile` and the library raise many types
        mismatch = f"webdataset cannot read it: {_reason(error)}"
    if stream.error:
        raise stream.error
    return mismatch


def _compare(samples: Iterable[dict[str, Any]], expected: Mapping[str, _Members]) -> str:
    seen = set()
    for sample in samples:
        key = sample["__key__"]
        if key not in expected:
            return f"webdataset finds the key '{key}', which is not in the index"
        if key in seen:
            return f"webdataset finds the key '{key}' twice"
        seen.add(key)
        members = expected[key]
        if (suffixes := sample.keys() - _ADDED_BY_LIBRARY) != members.keys():
            return (
                f"webdataset finds the members {sorted(suffixes)} for the key '{key}', "
                f"and the index lists {sorted(members)}"
            )
        for suffix, (size, checksum) in members.items():
            data = sample[suffix]
            if len(data) != size or (checksum is not None and checksum != zlib.crc32(data)):
                return f"webdataset reads other bytes for '{key}.{suffix}' than the index describes"
    missing = next((key for key in expected if key not in seen), None)
    return "" if missing is None else f"webdataset does not find the key '{missing}'"


def _indexed_samples(index: bytes) -> dict[str, _Members] | None:
    """Return each sample's members by key, or None if `index` is not the index of a tar."""
    with suppress(KeyError, TypeError, ValueError, AttributeError, OSError, pa.ArrowException):
        table = pa.ipc.open_file(index).read_all()
        members = table["members"].combine_chunks()
        flat = members.flatten()
        # The library puts suffixes in lower case.
        suffixes = map(str.lower, flat.field("suffix").cast(pa.string()).to_pylist())
        checksums: Iterable[int | None] = repeat(None)
        if "crc32" in table.column_names:
            checksums = table["crc32"].combine_chunks().flatten().to_pylist()
        contents = zip(flat.field("size").to_pylist(), checksums, strict=False)
        pairs = zip(suffixes, contents, strict=False)
        counts = zip(table["key"].to_pylist(), members.value_lengths().to_pylist(), strict=True)
        return {key: dict(islice(pairs, count)) for key, count in counts}
    return None


def _library_samples(stream: io.BufferedReader, library: ModuleType) -> Iterator[dict[str, Any]]:
    """Run the two stages with which `webdataset.WebDataset` turns an open tar into samples."""
    yield from library.group_by_keys(library.tar_file_expander([{"url": "", "stream": stream}]))


def _reason(error: Exception) -> str:
    """Return an error's own message, without the objects that the library appends to it."""
    return str(error.args[0] if error.args else repr(error)).partition(" @ <")[0]


@cache
def _library() -> ModuleType:
    """Import `webdataset.tariterators` without torch, which costs each worker 1.5 s and 170 MB.

    The package imports torch for its dataset classes, through its module `pytorch`; reading a tar
    needs none of that. So the library's files are imported under an alias whose `__init__` never
    runs, and whose `pytorch` is a placeholder. The real `webdataset` and `torch` are unaffected.
    """
    spec = importlib.util.find_spec("webdataset")
    if spec is None:
        raise ModuleNotFoundError("No module named 'webdataset'", name="webdataset")
    package, placeholder = ModuleType(_ALIAS), ModuleType(f"{_ALIAS}.pytorch")
    package.__path__ = list(spec.submodule_search_locations or ())
    for name in ("DataLoader", "IterableDataset", "TorchTensor"):
        setattr(placeholder, name, type(name, (), {}))
    for module in (package, placeholder):
        sys.modules.setdefault(module.__name__, module)
    return importlib.import_module(f"{_ALIAS}.tariterators")


class _ChunkStream(io.RawIOBase):
    """A readable stream over chunks of bytes.

    A failure to get a chunk ends the stream and is kept in `error`. The library would rewrite the
    exception, and it would be mistaken for damage in the tar.
    """

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self.error: Exception | None = None
        self._chunks = chunks
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            self._rest = self._rest or memoryview(next(filter(None, self._chunks), b""))
        except Exception as error:
            self.error = error
        count = min(len(buffer), len(self._rest))
        buffer[:count], self._rest = self._rest[:count], self._rest[count:]
        return count
