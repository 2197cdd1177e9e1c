"""The writer of all of Shardyard's tars. The same samples always give the same bytes.

Plain headers are packed here, because `tarfile` takes seven times as long for each member.
"""

import os
import re
import tarfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa

from shardyard_store.formats.tar.index import IndexBuilder, with_checksums
from shardyard_store.formats.tar.scan import BLOCK

_MODE = 0o444
_ZEROS = bytes(BLOCK)
_UNSAFE_IN_KEY = re.compile(r"[%.\x00-\x1f\x7f\udc80-\udcff]|^_(?=_)|^/|/$")


def safe_key(name: str) -> str:
    """Percent-encode the characters that would keep `name` from reading back as a WebDataset key.

    Readers end a key at its first dot, and skip names such as `__background__/x`. Different names
    give different keys.
    """
    return _UNSAFE_IN_KEY.sub(lambda match: f"%{ord(match[0]) & 0xFF:02X}", name)


class TarWriter:
    """Writes WebDataset samples to `file`, and keeps their index."""

    def __init__(self, file: BinaryIO) -> None:
        self.index = IndexBuilder()
        self._checksums: list[list[int]] = []
        self._file = file
        self._position = 0

    def add(self, key: str, members: Mapping[str, bytes]) -> None:
        """Append one sample, its members sorted by suffix. `key` must be a `safe_key`."""
        spans = self.add_unindexed(key, members)
        self.index.add(key, spans)
        self._checksums.append([zlib.crc32(members[suffix]) for suffix, _, _ in spans])

    def add_unindexed(self, key: str, members: Mapping[str, bytes]) -> list[tuple[str, int, int]]:
        """Append a sample without indexing it. Returns each member's suffix, offset and size."""
        spans = []
        for suffix in sorted(members):
            content = members[suffix]
            header = _header(f"{key}.{suffix}", len(content))
            padding = -len(content) % BLOCK
            self._file.writelines((header, content, _ZEROS[:padding]))
            spans.append((suffix, self._position + len(header), len(content)))
            self._position += len(header) + len(content) + padding
        return spans

    def checked_index(self) -> pa.Table:
        """Return the index with its checksums, as a release stores it."""
        return with_checksums(self.index.table(), self._checksums)

    def finish(self) -> None:
        """Write the end mark, and pad the last record as `tar` does."""
        end = self._position + 2 * BLOCK
        self._file.write(bytes(2 * BLOCK + -end % tarfile.RECORDSIZE))


def _library_header(name: str, size: int) -> bytes:
    info = tarfile.TarInfo(name)
    info.size, info.mode = size, _MODE
    return info.tobuf(tarfile.PAX_FORMAT, "utf-8")


_OWNER = b"%07o\0%07o\0%07o\0" % (_MODE, 0, 0)
_TIME = b"%011o\0" % 0
_TAIL = b"0".ljust(101, b"\0") + tarfile.POSIX_MAGIC.ljust(255, b"\0")
_FIXED_SUM = sum(_OWNER + _TIME + b" " * 8 + _TAIL)


def _header(name: str, size: int) -> bytes:
    if len(name) > 100 or not name.isascii() or size >= 8**11:
        return _library_header(name, size)
    encoded, octal = name.encode(), b"%011o\0" % size
    checksum = b"%06o\0 " % (_FIXED_SUM + sum(encoded) + sum(octal))
    return b"".join((encoded.ljust(100, b"\0"), _OWNER, octal, _TIME, checksum, _TAIL))


def confirm_index(path: Path, index: pa.Table) -> list[str]:
    """Check that each member's header is where `index` says, and return the index's keys."""
    keys: list[str] = index["key"].to_pylist()
    members = index["members"].combine_chunks()
    flat = members.flatten()
    columns = [flat.field(name).to_pylist() for name in ("suffix", "offset", "size")]
    owners = (keys[row] for row in members.value_parent_indices().to_pylist())
    with open(path, "rb", buffering=0) as file:
        length = os.fstat(file.fileno()).st_size
        for key, suffix, offset, size in zip(owners, *columns, strict=True):
            header = _header(f"{key}.{suffix}", size)
            if (
                offset + size > length
                or os.pread(file.fileno(), len(header), offset - len(header)) != header
            ):
                raise ValueError(f"{key}.{suffix} is not where the index says.")
    return keys
