"""Unpacking untrusted archives: no member may leave the target folder or fill the disk."""

import bz2
import gzip
import lzma
import os
import posixpath
import re
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

from shardyard_assets.inputs.walking import is_hidden, source_file
from shardyard_assets.recipes.images.sources.request import SourceRequest
from shardyard_store.errors import SourceError
from shardyard_store.formats.tar.scan import compression

_ARCHIVE = re.compile(r"\.(zip|tar|tgz|tbz2?|txz|tar\.(gz|bz2|xz|zst))$", re.IGNORECASE)
_OPENERS: dict[str | None, Callable[..., Any]] = {
    None: open,
    "gzip": gzip.open,
    "bzip2": bz2.open,
    "xz": lzma.open,
}
_CORRUPTION_ERRORS = (
    OSError,
    EOFError,
    zlib.error,
    lzma.LZMAError,
    tarfile.TarError,
    zipfile.BadZipFile,
)
_CHUNK, _BLOCK = 1 << 20, 512
_ZIP_ENCRYPTED, _ZIP_UTF8 = 0x1, 0x800
_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")
ZIP_ENCODING = "cp437"
"""What the zip format prescribes for names that are not flagged as UTF-8."""


@dataclass(frozen=True)
class ArchiveMember:
    """A file in an archive."""

    name: str
    size: int
    open: Callable[[], IO[bytes] | None]
    link: str = ""
    """The name of the member that it links to, if it is a link."""
    is_unicode: bool = True
    """Whether the archive stores its name as UTF-8."""
    stored_name: str = ""
    """The name as the archive stores it, before backslashes are turned into slashes."""

    @property
    def has_unclear_backslash(self) -> bool:
        """Whether a backslash in the name may be half of a character, as in Shift JIS or GBK.

        Taking it for a slash would cut 表紙 and 表面 down to one folder.
        """
        ascii_word = "" if "/" in self.stored_name else "(?<![A-Za-z])"  # as in `café\\a.jpg`
        unclear = re.search(rf"{ascii_word}[^\x00-\x7f]\\", self.stored_name)
        return not self.is_unicode and bool(unclear)


class UnpackBudget:
    """The limit on the total unpacked size of a source's archives."""

    def __init__(self, request: SourceRequest) -> None:
        packed = sum(source_file(path).size for path in request.paths)
        self.limit = request.options.max_unpacked or max(10**9, 20 * packed)
        self._spent = 0

    def spend(self, size: int, archive: Path) -> None:
        self._spent += size
        if self._spent > self.limit:
            raise SourceError(
                f"{archive} unpacks to more than the limit of {self.limit:,} bytes. If you trust "
                "it, raise `max_unpacked` in the dataset's `params`, or unpack it yourself."
            )


def is_archive(name: str) -> bool:
    return bool(_ARCHIVE.search(name))


def stem_of(name: str) -> str:
    return _ARCHIVE.sub("", name)


def is_zip(name: str) -> bool:
    return name.lower().endswith(".zip")


def members(
    archive: Path, budget: UnpackBudget, encoding: str | None = None
) -> Iterator[ArchiveMember]:
    """Yield the files that are not hidden. Read each, if at all, before taking the next.

    `encoding` is that of the member names, if they are not UTF-8.
    """
    with _reading(archive):
        for member in (_zip_members if is_zip(archive.name) else _tar_members)(archive, encoding):
            budget.spend(member.size + _BLOCK, archive)
            is_visible = member.name and not any(map(is_hidden, member.name.split("/")))
            if is_visible or (not encoding and member.has_unclear_backslash):
                yield member


def extract(
    archive: Path,
    folder: Path,
    budget: UnpackBudget,
    encoding: str | None,
    is_needed: Callable[[Path, int], bool] = lambda path, size: True,
) -> None:
    """Unpack into `folder`. Links become hard links, so nothing is written through a symlink.

    A file whose content `is_needed` declines, given its path and size, is left sparse.
    """
    links = []
    for member in members(archive, budget, encoding):
        if member.link:
            links.append(member)
            continue
        with _creating(archive, folder, member.name) as target, open(target, "xb") as file:
            if is_needed(target, member.size):
                file.writelines(content(archive, member.open))
            else:
                file.truncate(member.size)
    for member in links:
        if not (folder / member.link).is_file():
            raise SourceError(
                f"{archive}: '{member.name}' is a link to '{member.link}', which is not a file in "
                "the archive. Pack it again with its links followed (tar -h)."
            )
        with _creating(archive, folder, member.name) as target:
            os.link(folder / member.link, target)


def content(archive: Path, opener: Callable[[], IO[bytes] | None]) -> Iterator[bytes]:
    with _reading(archive):
        stream = opener()
        assert stream is not None
        with stream:
            yield from iter(partial(stream.read, _CHUNK), b"")


def plain_tars(request: SourceRequest) -> Iterator[Path]:
    """Yield each of the request's tars, or for a compressed one its unpacked copy in the store."""
    budget = UnpackBudget(request)

    def fill(archive: Path, folder: Path) -> None:
        with open(folder / "plain.tar", "wb") as file:
            for chunk in content(archive, partial(_decompressed, archive)):
                budget.spend(len(chunk), archive)
                file.write(chunk)

    for path in request.paths:
        if not request.parsed(path, partial(compression, path), "compression", 1):
            yield path
            continue
        identity = ["plain tar", request.access.cache.digest(source_file(path))]
        why = f"a build must unpack {path.name} first"
        yield request.access.unpacked.folder(identity, partial(fill, path), why=why) / "plain.tar"


def _zip_members(archive: Path, encoding: str | None) -> Iterator[ArchiveMember]:
    with zipfile.ZipFile(archive, metadata_encoding=encoding) as opened:
        for info in opened.infolist():
            path, is_unicode = (info.filename, False) if encoding else _zip_name(info)
            name = _safe_name(archive, path)
            if info.flag_bits & _ZIP_ENCRYPTED:
                raise SourceError(f"{archive} needs a password. Unpack it yourself.")
            if stat.S_ISLNK(info.external_attr >> 16):
                with opened.open(info) as file:
                    target = file.read(4096).decode(encoding or "utf-8", errors="replace")
                link = _safe_name(archive, posixpath.join(posixpath.dirname(name), target), name)
                yield ArchiveMember(name, 0, lambda: None, link or ".", is_unicode)
            elif not info.filename.endswith(("/", "\\")):
                opener = partial(opened.open, info)
                yield ArchiveMember(name, info.file_size, opener, "", is_unicode, path)


def _zip_name(info: zipfile.ZipInfo) -> tuple[str, bool]:
    """A member's name, and whether it is stored as UTF-8.

    macOS and Linux write UTF-8 without setting the flag for it, so zipfile reads it as cp437.
    """
    if info.flag_bits & _ZIP_UTF8:
        return info.filename, True
    try:
        return info.filename.encode(ZIP_ENCODING).decode(), True
    except UnicodeError:
        return info.filename, False


def _tar_members(archive: Path, encoding: str | None) -> Iterator[ArchiveMember]:
    errors = "strict" if encoding else "surrogateescape"
    with (
        _decompressed(archive) as file,
        tarfile.open(fileobj=file, mode="r:", encoding=encoding, errors=errors) as opened,
    ):
        while info := opened.next():
            opened.members.clear()  # type: ignore[attr-defined]  # it would keep every header
            name = _safe_name(archive, info.name)
            is_unicode = not _UNDECODED_BYTE.search(name)
            if info.issym() or info.islnk():
                start = posixpath.dirname(name) if info.issym() else ""
                link = _safe_name(archive, posixpath.join(start, info.linkname), name)
                yield ArchiveMember(name, 0, lambda: None, link or ".", is_unicode)
            elif info.isfile():
                opener = partial(opened.extractfile, info)
                yield ArchiveMember(name, info.size, opener, "", is_unicode, info.name)
            elif not info.isdir():
                raise SourceError(f"{archive}: '{name}' is a device or a pipe. It is refused.")
        # tarfile treats a damaged or missing header as the end of the archive. Reading further
        # also makes the decompressor verify its checksum.
        if file.tell() - opened.offset < _BLOCK or any(file.read(4 * _CHUNK)):
            raise tarfile.ReadError(f"no member and no end mark at byte {opened.offset:,}")


def _decompressed(archive: Path) -> IO[bytes]:
    if (kind := compression(archive)) not in _OPENERS:
        raise SourceError(f"{archive} is compressed with {kind}. Decompress it first.")
    stream: IO[bytes] = _OPENERS[kind](archive, "rb")
    return stream


def _safe_name(archive: Path, path: str, link: str = "") -> str:
    """Normalise a member's path or a link's target, and refuse one that leaves the folder."""
    name = posixpath.normpath(path.replace("\\", "/"))
    if re.match(r"/|[A-Za-z]:/|\.\.(/|$)", name) or "\0" in name:
        what = f"'{link}' is a link to '{path}', which" if link else f"the member '{path}'"
        raise SourceError(
            f"{archive}: {what} leaves the folder that it is unpacked into. The archive is "
            "refused; pack it again with relative paths."
        )
    return "" if name == "." else name


@contextmanager
def _creating(archive: Path, folder: Path, name: str) -> Iterator[Path]:
    try:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        yield folder / name
    except (FileExistsError, NotADirectoryError):
        raise SourceError(
            f"{archive}: '{name}' appears twice, so it is unclear which is meant. Pack it again."
        ) from None


@contextmanager
def _reading(archive: Path) -> Iterator[None]:
    try:
        yield
    except NotImplementedError as error:
        raise SourceError(f"Cannot unpack {archive}: {error}. Unpack it yourself.") from error
    except UnicodeDecodeError as error:
        raise SourceError(
            f"{archive} has a member name that is not {error.encoding}: {error.object!r}. "
            "Correct `encoding` in the dataset's `params`, or unpack it yourself."
        ) from error
    except _CORRUPTION_ERRORS as error:
        raise SourceError(
            f"{archive} is truncated or damaged ({error}). Copy or download it again."
        ) from error
