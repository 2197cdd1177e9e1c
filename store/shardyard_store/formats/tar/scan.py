"""Indexing a WebDataset tar written by another tool, by reading only its headers.

Headers are parsed here because `tarfile` takes several times as long, and does not notice that a
tar was truncated between two members.
"""

import os
import re
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import pyarrow as pa

from shardyard_store.errors import SourceError
from shardyard_store.formats.tar.index import IndexBuilder
from shardyard_store.io.lfs import POINTER, is_pointer
from shardyard_store.io.source_files import unreadable_error

BLOCK = 512
_END_MARK = bytes(BLOCK)
_MAX_EXTENSION_BYTES = 1 << 20
_FILES, _HARD_LINK, _SPARSE = b"0\x007", ord("1"), ord("S")
_WITHOUT_CONTENT = b"123456"
_LONG_NAME, _LONG_LINK, _PAX, _PAX_GLOBAL = ord("L"), ord("K"), b"xX", ord("g")
_COMPRESSIONS = {
    b"\x1f\x8b": "gzip",
    b"BZh": "bzip2",
    b"\xfd7zXZ\0": "xz",
    b"\x28\xb5\x2f\xfd": "zstd",
}
# The folder that macOS adds to archives, and WebDataset's names for metadata.
_NOT_DATA = re.compile(r"(?:^|/)__MACOSX/|^__[^/]*__(?:$|/)")
_COPY_AGAIN = "Copy or download it again."

Read = Callable[[int, int], bytes]
"""Returns the bytes at an offset and of a size; fewer only at the end of the file."""


@dataclass(frozen=True)
class ScannedTar:
    index: pa.Table
    passed_over: int
    """How many members belong to no sample, such as folders, symbolic links and hidden files."""


def compression(path: str | os.PathLike[str]) -> str | None:
    """Detect `gzip`, `bzip2`, `xz` or `zstd` from a file's first bytes, or return None."""
    with open(path, "rb") as file:
        return compression_of(file.read(BLOCK))


def compression_of(first: bytes) -> str | None:
    """Detect a compression from the first block of a file."""
    if len(first) == BLOCK and _is_header(first):
        return None
    return next((name for magic, name in _COMPRESSIONS.items() if first.startswith(magic)), None)


def split_name(name: str) -> tuple[str, str] | None:
    """Split a member's name into its key and lower-case suffix, at the base name's first dot.

    That is WebDataset's rule. Returns None for a member that belongs to no sample.
    """
    base = name.rfind("/") + 1
    dot = name.find(".", base)
    if dot <= base or ("__" in name and _NOT_DATA.search(name.removeprefix("./"))):
        return None
    return name[:dot], name[dot + 1 :].lower()


def scan_tar(path: str | os.PathLike[str], *, shown_as: str | None = None) -> ScannedTar:
    """Group a tar's members into samples, in the order in which their keys first appear."""
    where = shown_as or os.fspath(path)
    try:
        with open(path, "rb", buffering=0) as file:
            return scan_open_tar(file.fileno(), where)
    except OSError as error:
        raise unreadable_error(where, error) from error


def scan_open_tar(descriptor: int, where: str) -> ScannedTar:
    """Index the very file that the caller reads, whatever its path has come to name."""
    length = os.fstat(descriptor).st_size
    return scan_with(lambda at, size: os.pread(descriptor, size, at), length, where)


def scan_with(read: Read, length: int, where: str) -> ScannedTar:
    """Index a tar of `length` bytes that is read through `read`. `where` names it in errors."""
    if kind := compression_of(read(0, BLOCK)):
        raise SourceError(
            f"{where} is compressed with {kind}, so it cannot be read in place. Unpack it, "
            "or build it with the `tars` recipe, which unpacks it into the store."
        )
    samples: dict[str, dict[str, tuple[int, int]]] = {}
    skipped = 0
    try:
        for name, span in members(read, length, where):
            if span is None or (parts := split_name(name)) is None:
                skipped += 1
                continue
            key, suffix = parts
            sample = samples.setdefault(key, {})
            if suffix in sample:
                raise SourceError(
                    f"{where}: the key '{key}' has the member '{suffix}' twice (letter case "
                    "is ignored). Write the tar again, with a unique key for each sample."
                )
            sample[suffix] = span
    except DamagedTarError as damage:
        raise SourceError(
            f"{where} {damage}{_describe_last_sample(samples)} {_COPY_AGAIN}"
        ) from None
    index = IndexBuilder()
    for key, sample in samples.items():
        index.add(key, [(suffix, *span) for suffix, span in sample.items()])
    return ScannedTar(index.table(), skipped)


class DamagedTarError(Exception):
    """A tar is truncated or corrupt. The message is worded to follow the tar's name."""


def _describe_last_sample(samples: dict[str, dict[str, tuple[int, int]]]) -> str:
    if not samples:
        return ""
    keys = reversed(samples)
    last = next(keys)
    missing = [f"'{last}.{s}'" for s in samples[next(keys, last)] if s not in samples[last]]
    if missing:
        return f" Its last key, '{last}', lacks {', '.join(missing[:5])}."
    return f" Its last key is '{last}', with {', '.join(list(samples[last])[:5])}."


def members(
    read: Read, length: int, where: str, position: int = 0
) -> Iterator[tuple[str, tuple[int, int] | None]]:
    """Yield each member's name, with the offset and size of its content if it is a file."""
    spans: dict[bytes, tuple[int, int]] = {}
    extended: dict[bytes, bytes] = {}
    while (header := read(position, BLOCK)) != _END_MARK:
        if len(header) < BLOCK or not _is_header(header):
            raise _bad_header_error(header, position)
        kind, start = header[156], position + BLOCK
        describes_next = kind in _PAX or kind in (_LONG_NAME, _LONG_LINK, _PAX_GLOBAL)
        name = extended.get(b"path") or _name(header)
        text = name.decode("utf-8", "backslashreplace")
        try:
            size = _number(header[124:136])
            size = size if describes_next else int(extended.get(b"size", size))
            size = 0 if kind in _WITHOUT_CONTENT else size
            if size < 0 or (describes_next and size > _MAX_EXTENSION_BYTES):
                raise ValueError(f"it claims a size of {size:,} bytes")
            if size > length - start:
                raise DamagedTarError(
                    f"is truncated or damaged: the member '{text}' claims {size:,} bytes, "
                    f"but only {length - start:,} follow."
                )
            if describes_next:
                extended.update(_extension(kind, read(start, size)))
        except ValueError as error:
            raise DamagedTarError(f"has a damaged header at byte {position:,}: {error}.") from None
        position = start + size + -size % BLOCK
        if describes_next:
            continue
        if kind == _SPARSE or (extended and any(b"GNU.sparse" in each for each in extended)):
            raise SourceError(
                f"{where}: '{text}' is a sparse file. Write the tar again without --sparse."
            )
        span = None
        if kind in _FILES and not name.endswith(b"/"):
            span = spans[name] = (start, size)
        elif kind == _HARD_LINK:
            span = spans.get(extended.get(b"linkpath") or header[157:257].partition(b"\0")[0])
        yield text, span
        extended = {}
    _check_end(read, position)


def _bad_header_error(block: bytes, position: int) -> DamagedTarError:
    if position == 0 and is_pointer(block):
        return DamagedTarError(f"is {POINTER}.")
    if position == 0:
        return DamagedTarError("is not a tar." if block else "is empty (0 bytes).")
    if len(block) < BLOCK:
        return DamagedTarError("is truncated: it stops before a tar's end mark.")
    return DamagedTarError(f"has a damaged header at byte {position:,}.")


def _check_end(read: Read, end: int) -> None:
    """Refuse data after the end mark, which other readers would silently lose."""
    position = end
    while chunk := read(position, 1 << 20):
        position += len(chunk)
        if chunk.count(0) != len(chunk):
            raise DamagedTarError(
                f"has data after its end mark at byte {end:,}: a part of it was zeroed, or tars "
                "were joined with `cat` in place of `tar --concatenate`."
            )
        if position - end > 4 << 20:
            raise DamagedTarError(
                f"holds only zeros after byte {end:,}, as an unfinished download does."
            )


def _is_header(block: bytes) -> bool:
    try:
        stated = _number(block[148:156])
    except ValueError:
        return False
    # A fast byte sum: for up to 256 bytes, Adler-32's low half is their sum plus one.
    total = (zlib.adler32(block[:256]) & 0xFFFF) + (zlib.adler32(block[256:]) & 0xFFFF) - 2
    total += 8 * ord(" ") - sum(block[148:156])
    # Some old writers summed signed bytes.
    return stated == total or stated == total - 256 * sum(byte > 127 for byte in block)


def _number(field: bytes) -> int:
    if field[0] == 0x80:  # GNU's binary form, for 8 GiB and more
        return int.from_bytes(field[1:])
    return int(field.partition(b"\0")[0].strip() or b"0", 8)


def _name(header: bytes) -> bytes:
    name = header[:100].partition(b"\0")[0]
    if header[345] and header[257:263] == b"ustar\0":  # GNU's format keeps other fields there
        return header[345:500].partition(b"\0")[0] + b"/" + name
    return name


def _extension(kind: int, content: bytes) -> dict[bytes, bytes]:
    """Parse an extension header into PAX records that describe the next member."""
    if kind == _PAX_GLOBAL:
        return {}
    if kind not in _PAX:
        return {b"path" if kind == _LONG_NAME else b"linkpath": content.partition(b"\0")[0]}
    records = {}
    at = 0
    while at < len(content) and content[at]:
        space = content.index(b" ", at)
        end = at + int(content[at:space])
        if not space < end <= len(content):
            raise ValueError("a PAX record has a wrong length")
        name, _, value = content[space + 1 : end - 1].partition(b"=")
        records[name] = value
        at = end
    return records
