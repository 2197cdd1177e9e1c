"""Opening the storage that a dataset's first argument names."""

import glob
import os
import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from shardyard_loaders.storage.arrow_in_place import ArrowInPlace
from shardyard_loaders.storage.base import Storage
from shardyard_loaders.storage.locations import (
    absolute,
    is_file,
    is_folder,
    is_url,
    matches,
    names_in,
    subfolders,
    web_files,
)
from shardyard_loaders.storage.tars.in_place import LocalTars, TarsInPlace
from shardyard_loaders.storage.tars.released import ReleasedTars
from shardyard_loaders.storage.tars.remote import RemoteTars
from shardyard_store.errors import SourceError, UsageError, nearest_hint
from shardyard_store.formats.images.saved_dataset import is_saved_dataset, saved_splits
from shardyard_store.io.braces import BRACES, expand_braces
from shardyard_store.io.opening import is_web
from shardyard_store.io.secrets import without_secrets
from shardyard_store.releases.release import open_release

Location = str | os.PathLike[str]
Data = Location | Sequence[Location]

_TAR = re.compile(r"\.(tar|tgz|tar\.(gz|bz2|xz|zst))$", re.IGNORECASE)
_HELD_OUT = re.compile(r"(?<![a-z])(val|valid|validation|test)(?![a-z])", re.IGNORECASE)
_MAX_PATHS_IN_STATE = 16


def open_storage(data: Data, split: str | None, store: Location | None) -> Storage[Any]:
    """Open a release if `data` is a REF; else a folder, tar, glob or range, or a list of those."""
    storage: Storage[Any]
    if isinstance(data, str) and "/" not in data:
        storage = ReleasedTars(open_release(data, store), split)
    else:
        storage = _open_in_place(data, split)
    if not len(storage):
        where = storage.description.title + (f", split '{split}'," if split else "")
        raise SourceError(f"{where} holds no samples. A tar's members must be named KEY.SUFFIX.")
    return storage


def url_error(url: str, problem: str = "is a URL") -> UsageError:
    """Return the error for a URL whose data cannot be read in place."""
    return UsageError(
        f"{without_secrets(url)} {problem}, and only tars can be read in place from a URL. If it "
        "is a store, pass the dataset's name, and the URL as store=."
    )


def _open_in_place(data: Data, split: str | None) -> Storage[Any]:
    given = data if isinstance(data, Sequence) and not isinstance(data, str) else [data]
    if not given or not all(isinstance(each, str | os.PathLike) for each in given):
        raise UsageError(f"A dataset's first argument is a REF, a path or paths; not {data!r}.")
    locations = [_split_location(os.fspath(each), split) for each in given]
    remote = {is_url(location) for location in locations}
    if len(remote) > 1:
        raise UsageError("A dataset's paths must be all local or all URLs. Use a Mix for both.")
    shown = [without_secrets(location) if is_url(location) else location for location in locations]
    arguments: dict[str, Any] = {}
    if len(locations) <= _MAX_PATHS_IN_STATE:  # this keeps a saved state small
        arguments["data"] = shown[0] if len(locations) == 1 else shown
    if len(locations) == 1 and _is_saved_dataset(locations[0]):
        return ArrowInPlace(Path(locations[0]), arguments)
    title = shown[0] + (f" and {len(locations) - 1} more" if len(locations) > 1 else "")
    paths = [path for location in locations for path in _find_tars(location)]
    _require_distinct(paths)
    return TarsInPlace(RemoteTars(paths) if any(remote) else LocalTars(paths), title, arguments)


def _require_distinct(paths: Sequence[str]) -> None:
    real_folder = cache(os.path.realpath)

    def real(path: str) -> str:
        folder, name = os.path.split(path)
        return os.path.realpath(path) if os.path.islink(path) else f"{real_folder(folder)}/{name}"

    seen: dict[str, str] = {}
    for path in paths:
        if (target := path if is_url(path) else real(path)) in seen:
            also = "" if seen[target] == path else f", also as {seen[target]}"
            raise UsageError(
                f"{without_secrets(path) if is_url(path) else path} is named twice{also}. Name it "
                "once. To see some data more often, give it a weight in a Mix."
            )
        seen[target] = path


def _split_location(given: str, split: str | None) -> str:
    """Return the absolute path or URL of a split: the subfolder of that name, if there is one."""
    location = absolute(given)
    if "{split}" in location:
        return location.replace("{split}", split or "train")
    if not is_folder(location):
        if split and is_web(location):
            raise UsageError(
                f"{without_secrets(location)} has no split '{split}'. "
                "Put {split} in it, or drop split."
            )
        if split and is_file(location):
            raise UsageError(
                f"{location} is one file, so it has no split '{split}'. Leave split out."
            )
        if split and (glob.has_magic(location) or BRACES.search(location)):
            raise UsageError(
                f"{location} has no split '{split}'. Put {{split}} in it, or drop split."
            )
        return location
    if split and is_folder(subfolder := os.path.join(location, split)):
        return subfolder
    if _holds_data(location):
        if split == "train":
            _refuse_held_out(location)
        if split in (None, "train", os.path.basename(location)):
            return location
        raise UsageError(
            f"{location} has no subfolder '{split}'. To read its files, leave split out."
        )
    splits = ([] if is_url(location) else saved_splits(Path(location))) or [
        os.path.basename(each) for each in subfolders(location) if _holds_data(each)
    ]
    if split is None and (len(splits) == 1 or "train" in splits):
        return os.path.join(location, "train" if "train" in splits else splits[0])
    if splits:
        hint = nearest_hint(split or "train", splits)
        raise UsageError(f"{location} has no split '{split or 'train'}'. {hint}")
    if is_url(location):
        raise url_error(location, "holds no tars")
    raise SourceError(
        f"{location} holds no tars, and was not written by save_to_disk. For a folder of images, "
        "run `shardyard init FOLDER` and `shardyard build`, then open the dataset by its name."
    )


def _refuse_held_out(folder: str) -> None:
    """Refuse to read a flat folder as `train` if its name or a tar's suggests another split."""
    if os.path.basename(folder) == "train":
        return
    if _HELD_OUT.fullmatch(os.path.basename(folder)):
        raise UsageError(f"{folder} has no subfolder 'train'. To read its files, leave split out.")
    for name in names_in(folder):
        if _TAR.search(name) and _HELD_OUT.search(name) and "train" not in name.lower():
            raise UsageError(
                f"{folder} has no subfolder 'train', and '{name}' looks like another split. "
                f"Give a pattern, such as '{folder}/*{{split}}*.tar'; or, to read all its tars, "
                "leave split out."
            )


def _is_saved_dataset(location: str) -> bool:
    return not is_url(location) and is_saved_dataset(Path(location))


def _holds_data(folder: str) -> bool:
    return _is_saved_dataset(folder) or any(map(_TAR.search, names_in(folder)))


def _find_tars(location: str) -> list[str]:
    if is_web(location):
        return sorted(web_files(location), key=_natural_order)
    if is_file(location):
        return [location]
    if is_folder(location):
        found = [os.path.join(location, name) for name in names_in(location) if _TAR.search(name)]
    elif BRACES.search(location):
        found = [tar for each in expand_braces(location) for tar in _find_tars(each)]
    elif glob.has_magic(location):
        found = [path for path in matches(location) if _TAR.search(path)]
    else:
        raise SourceError(f"{location} does not exist. Check the path, or copy the missing file.")
    if not found:
        raise SourceError(f"There are no tars at {location}. Check the path.")
    # A compressed tar is refused when it is indexed, unless it has been unpacked beside itself.
    present = set(found)
    kept = [tar for tar in found if tar == (plain := _TAR.sub(".tar", tar)) or plain not in present]
    return sorted(kept, key=_natural_order)


def _natural_order(path: str) -> tuple[str, str]:
    """A sort key that puts 2.tar before 10.tar."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), path), path
