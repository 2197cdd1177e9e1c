"""Reading the samples of a local WebDataset tar in order. The tar may be compressed."""

import bz2
import gzip
import lzma
import os
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa

from shardyard_store.errors import SourceError
from shardyard_store.formats.tar.index import TarIndex
from shardyard_store.formats.tar.reader import TarReader
from shardyard_store.formats.tar.scan import BLOCK, compression_of, scan_open_tar
from shardyard_store.io.source_files import unreadable_error

TAR_SUFFIXES = (".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz", ".tar.zst")

_OPENERS: dict[str, Callable[[Any], Any]] = {
    "gzip": gzip.open,
    "bzip2": bz2.open,
    "xz": lzma.open,
    "zstd": lambda file: pa.input_stream(file, compression="zstd"),
}


class FileReader(TarReader):
    """Reads members from an open file. It is not thread-safe."""

    def __init__(self, file: BinaryIO, shown_as: str, index: TarIndex) -> None:
        super().__init__(shown_as, index)
        self._file = file

    def fetch(self, member: int, offset: int, size: int) -> bytes:
        with _reading(self.path):
            self._file.seek(offset)
            data = self._file.read(size)
        if len(data) != size:
            raise SourceError(f"{self.path} changed while it was being read. Try again.")
        return data


class TarSamples(FileReader):
    """The samples of an open tar that has no index yet, in the order of their keys' first use."""

    def __init__(self, file: BinaryIO, shown_as: str) -> None:
        with _reading(shown_as):
            scanned = scan_open_tar(file.fileno(), shown_as)
        if scanned.passed_over and not len(scanned.index):
            raise SourceError(f"{shown_as} holds no samples. Its members must be named KEY.SUFFIX.")
        super().__init__(file, shown_as, TarIndex(scanned.index))
        self.passed_over = scanned.passed_over

    def __len__(self) -> int:
        return len(self.index)

    def __iter__(self) -> Iterator[tuple[str, dict[str, bytes]]]:
        return map(self.read, range(len(self)))

    def read(self, row: int) -> tuple[str, dict[str, bytes]]:
        """Return a sample's key, and its members by lower-case suffix."""
        sample = self.sample(row)
        return sample.key, {suffix: sample.get(suffix) or b"" for suffix in sample.names()}


@contextmanager
def open_tar(path: str | os.PathLike[str], *, shown_as: str | None = None) -> Iterator[TarSamples]:
    """Open the samples of the tar at `path`."""
    shown_as = shown_as or os.fspath(path)
    with ExitStack() as stack:
        with _reading(shown_as):
            file = stack.enter_context(open(path, "rb"))
        yield stack.enter_context(samples_in(file, shown_as))


@contextmanager
def samples_in(file: BinaryIO, shown_as: str, scratch: Path | None = None) -> Iterator[TarSamples]:
    """Index an open tar. A compressed one is first unpacked into a temporary file.

    That file is made inside `scratch`, if given. Streaming would not work, because a sample's
    members need not be adjacent.
    """
    if not (kind := compression_in(file, shown_as)):
        yield TarSamples(file, shown_as)
        return
    with tempfile.TemporaryFile(dir=scratch) as plain:
        plain.writelines(unpacked(file, kind, shown_as))
        plain.flush()
        yield TarSamples(plain, shown_as)


def compression_in(file: BinaryIO, shown_as: str) -> str | None:
    with _reading(shown_as):
        return compression_of(os.pread(file.fileno(), BLOCK, 0))


def unpacked(file: BinaryIO, kind: str, shown_as: str) -> Iterator[bytes]:
    """Yield the decompressed bytes of an open file, in chunks."""
    with _reading(shown_as), _OPENERS[kind](file) as stream:
        while chunk := stream.read(1 << 20):
            yield chunk


@contextmanager
def _reading(shown_as: str) -> Iterator[None]:
    """Turn a failure to read or decompress into an error that names the file."""
    try:
        yield
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        if isinstance(error, OSError) and error.errno:
            raise unreadable_error(shown_as, error) from error
        raise SourceError(
            f"{shown_as} is truncated or damaged ({error}). Copy or download it again."
        ) from error
