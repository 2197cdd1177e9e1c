"""Matching a source's globs, ranges and choices against files on disk or on a server."""

import glob
import os
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from shardyard_assets.inputs.walking import is_hidden, visible_entries
from shardyard_assets.spilling.containers import SpillList, distinct, spill_sorted
from shardyard_store.errors import SourceError
from shardyard_store.io.braces import BRACES, expand_braces

_ZARR_METADATA = (".zgroup", ".zarray", ".zattrs")


def fixed_folder(pattern: str) -> str:
    """The folder above a pattern's first wildcard, range or choice, or a plain path's parent."""
    varying = re.search(rf"[*?\[]|{BRACES.pattern}", pattern)
    return pattern[: varying.start() if varying else None].rpartition("/")[0]


def match_local(pattern: str, base: Path) -> tuple[Path, list[Path]]:
    """Return the folder that names are relative to, and the paths below it that match `pattern`.

    A path that exists is never treated as a pattern. A gap in a range, or no match, is an error.
    """
    root, paths = match_many(pattern, base)
    return root, list(paths)


def match_many(pattern: str, base: Path) -> tuple[Path, Sequence[Path]]:
    """Like `match_local`, for a pattern that may match each sample. The paths may lie on disk."""
    pattern = os.path.expanduser(pattern)
    if (plain := Path(os.path.abspath(base / pattern))).exists():
        return plain.parent, [plain]
    paths: SpillList[str] = SpillList()
    for each in expand_braces(pattern):
        path = Path(os.path.abspath(base / each))
        names = [each] if path.exists() else glob.iglob(each, root_dir=base, recursive=True)
        absolute = (os.path.abspath(os.path.join(base, name)) for name in names)
        found = spill_sorted(absolute, key=lambda name: name.split("/"))  # as paths compare
        if glob.has_magic(each) and not path.exists():
            _require_readable(each, base)
        if not found:
            raise SourceError(
                f"{'Nothing matches' if glob.has_magic(each) else 'The source does not exist:'} "
                f"{path}. Restore it, or correct the path or the split's name."
            )
        paths.extend(found)
    root = fixed_folder(pattern) or ("/" if pattern.startswith("/") else "")
    return Path(os.path.abspath(base / root)), SpillList(map(Path, distinct(paths)))


def _require_readable(pattern: str, base: Path) -> None:
    """Raise for an unreadable folder. `glob` treats one as empty, which would lose samples."""
    while (pattern := pattern if pattern.endswith("**") else os.path.dirname(pattern)).strip("/"):
        for name in glob.glob(f"{pattern}/", root_dir=base, recursive=True):
            next(visible_entries(base / name), None)
        if not glob.has_magic(pattern):
            return
        pattern = pattern.removesuffix("*")


@dataclass(frozen=True)
class Selection:
    names: dict[str, str]
    """Maps each name relative to the source to its full path."""
    is_folder: bool


def select_names(pattern: str, paths: Collection[str], shown: str) -> Selection:
    """Match `pattern` as `match_local` does, but against a server's list of files."""
    from fsspec.utils import glob_translate

    pattern = pattern.rstrip("/")
    if pattern in paths:
        return Selection({pattern.rpartition("/")[2]: pattern}, is_folder=False)
    prefix = f"{pattern}/" if pattern else ""
    found = [path for path in paths if path.startswith(prefix)]
    if not (is_folder := bool(found)):
        prefix = f"{root}/" if (root := fixed_folder(pattern)) else ""
        for each in expand_braces(pattern):
            matches = [each] if each in paths else []
            if not matches:
                matches = list(filter(re.compile(glob_translate(each)).match, paths))
            if not matches:
                raise SourceError(
                    f"{shown} names {each}, which is not there. Correct the `source`."
                )
            found += matches
    names = {path.removeprefix(prefix): path for path in sorted(found)}
    visible_names = {
        name: path
        for name, path in names.items()
        if all(part and (part in _ZARR_METADATA or not is_hidden(part)) for part in name.split("/"))
    }
    return Selection(visible_names, is_folder)
