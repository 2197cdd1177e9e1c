"""Finding the files of a source, and giving each sample its key."""

import os
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardyard_assets.inputs.listing import Input, SourceFile
from shardyard_assets.spilling.containers import SpillList, repeated, spill_sorted
from shardyard_store.errors import SourceError
from shardyard_store.formats.tar.writer import safe_key
from shardyard_store.io.lfs import POINTER, is_pointer_file, refuse_pointer
from shardyard_store.io.source_files import unreadable_error
from shardyard_store.io.text import decode_text
from shardyard_store.releases.store import MARKER

# Some of these need a plug-in to decode. They are listed so that they are rejected, not skipped.
IMAGE_SUFFIXES = frozenset(
    "." + suffix
    for group in (
        "jpg jpeg jpe jfif mpo png apng webp gif bmp dib tif tiff",
        "ppm pgm pbm pnm tga pcx ico jp2 j2k jpf jpx qoi avif heic heif jxl",
    )
    for suffix in group.split()
)
_SYSTEM_FILES = frozenset(
    {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "lost+found", "icon\r"}
)


@dataclass(frozen=True)
class Tree:
    """The files and folders below a folder, as relative names with forward slashes."""

    files: Sequence[str]
    folders: Sequence[str]


def is_hidden(name: str) -> bool:
    """Whether a name is that of a hidden or system file, which is never data."""
    return name.startswith(".") or name.lower() in _SYSTEM_FILES


def is_image(name: str) -> bool:
    return name[name.rfind(".") :].lower() in IMAGE_SUFFIXES


def visible(folder: Path) -> list[Path]:
    """The sorted entries of `folder`, without hidden files and stores. Empty for a non-folder."""
    return [folder / name for name in sorted(entry.name for entry in visible_entries(folder))]


def visible_entries(folder: Path) -> Iterator[os.DirEntry[str]]:
    """Like `visible`, but one at a time and in any order, for a folder that may be huge."""
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                may_be_folder = entry.is_symlink() or entry.is_dir()
                if not is_hidden(entry.name) and not (may_be_folder and _is_store(entry.path)):
                    yield entry
    except (FileNotFoundError, NotADirectoryError):
        return
    except OSError as error:
        raise unreadable_error(folder, error) from error


def walk(root: Path) -> Tree:
    """List everything visible below `root`, following links. An unreadable folder is an error."""
    folders: SpillList[str] = SpillList()
    files = spill_sorted(_files_below(root, folders))
    return Tree(files, spill_sorted(folders))


def _files_below(root: Path, folders: SpillList[str]) -> Iterator[str]:
    """Yield the files in any order, and append the folders to `folders`."""
    pending: list[tuple[str, tuple[tuple[int, int], ...]]] = [("", ())]
    while pending:
        prefix, ancestors = pending.pop()
        folder = root / prefix
        try:
            found = os.stat(folder)
            if (found.st_dev, found.st_ino) in ancestors:
                raise SourceError(f"{folder} is a link to a folder above it. Remove the link.")
            with os.scandir(folder) as entries:
                for entry in entries:
                    if is_hidden(entry.name):
                        continue
                    if entry.is_dir():
                        if _is_store(entry.path):
                            continue
                        folders.append(prefix + entry.name)
                        lineage = (*ancestors, (found.st_dev, found.st_ino))
                        pending.append((f"{prefix}{entry.name}/", lineage))
                    elif entry.is_symlink() and not entry.is_file() and "." not in entry.name:
                        raise SourceError(f"{entry.path} is a broken link. Fix or remove it.")
                    else:
                        yield prefix + entry.name
        except OSError as error:
            raise unreadable_error(folder, error) from error


def _is_store(path: str | Path) -> bool:
    """Whether a folder is a store, as found in a source folder that also holds the catalog."""
    return os.path.exists(f"{path}/{MARKER}")


def normalize_name(name: str) -> str:
    """Normalise a file name to valid NFC text, equal on all systems. macOS decomposes accents."""
    if name.isascii():
        return name
    valid = name.encode(errors="surrogateescape").decode(errors="backslashreplace")
    return unicodedata.normalize("NFC", valid)


def keys_for(names: Sequence[str]) -> Iterator[str]:
    """A key for each file name: the name without its suffix, unless two keys would be equal."""
    stems = SpillList(normalize_name(x[: x.rfind(".")] if is_image(x) else x) for x in names)
    shared = repeated(stems)
    return (
        safe_key(name if stem in shared else stem) for stem, name in zip(stems, names, strict=True)
    )


def file_input(
    key: str, folder: Path, name: str, fields: Mapping[str, Any], origin: str = ""
) -> Input:
    """The input for the file `name` in `folder`. If it is unusable, it has a `problem`."""
    source = normalize_name(name)
    for spelling in (name, source, unicodedata.normalize("NFD", name)):
        try:
            file = SourceFile.at(os.path.join(folder, spelling))
        except (FileNotFoundError, NotADirectoryError, ValueError):
            continue
        except OSError as error:
            if error.errno:
                raise unreadable_error(folder / name, error) from error
            return Input(key, source, None, fields, problem="it is not a file", origin=origin)
        if is_pointer_file(file.path, file.size):
            return Input(key, source, None, fields, problem=f"it is {POINTER}", origin=origin)
        return Input(key, source, file, fields, origin=origin)
    return Input(key, source, None, fields, problem="the file does not exist", origin=origin)


def source_file(path: Path, *, allow_pointer: bool = False) -> SourceFile:
    """Describe a file that must be readable. A Git LFS pointer is an error, unless allowed."""
    try:
        file = SourceFile.at(path)
    except OSError as error:
        raise unreadable_error(path, error) from error
    if not allow_pointer:
        refuse_pointer(path, file.size)
    return file


def require_distinct(paths: Iterable[Path]) -> None:
    """Raise if two paths resolve to the same file.

    No later check would catch this, because repeated keys may be prefixed with their file's name.
    """
    first: dict[Path, Path] = {}
    for path in paths:
        if first.setdefault(target := path.resolve(), path) != path:
            raise SourceError(
                f"{first[target]} and {path} are the same file, whose samples would appear twice. "
                "Remove one of them, or narrow the source."
            )


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise unreadable_error(path, error) from error


def read_text(path: Path) -> str:
    """Read a text file to which no `encoding` parameter applies. Recipes use `SourceText`."""
    try:
        return decode_text(read_bytes(path), where=path)
    except ValueError as error:
        raise SourceError(f"Cannot read {path}: {error}.") from error
