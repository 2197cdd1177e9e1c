"""From a dataset's first argument to its storage."""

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
    is_web,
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
from shardyard_store.io.secrets import without_secrets
from shardyard_store.releases.release import open_release

Location = str | os.PathLike[str]
Data = Location | Sequence[Location]

_TAR = re.compile(r"\.(tar|tgz|tar\.(gz|bz2|xz|zst))$", re.IGNORECASE)
_HELD_OUT = re.compile(r"(?<![a-z])(val|valid|validation|test)(?![a-z])", re.IGNORECASE)
_MOST_PATHS_SAVED = 16


def open_storage(data: Data, split: str | None, store: Location | None) -> Storage[Any]:
    """A release if `data` is a REF. Else a folder, tar, glob or range, or a list of those."""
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
    return UsageError(
        f"{without_secrets(url)} {problem}, and only tars can be read in place from a URL. If it "
        "is a store, pass the dataset's name, and the URL as store=."
    )


def _open_in_place(data: Data, split: str | None) -> Storage[Any]:
    given = data if isinstance(data, Sequence) and not isinstance(data, str) else [data]
    if not given or not all(isinstance(each, str | os.PathLike) for each in given):
        raise UsageError(f"A dataset's first argument is a REF, a path or paths; not {data!r}.")
    places = [_split_of(os.fspath(each), split) for each in given]
    remote = {is_url(place) for place in places}
    if len(remote) > 1:
        raise UsageError("A dataset's paths must be all local or all URLs. Use a Mix for both.")
    shown = [without_secrets(place) if is_url(place) else place for place in places]
    arguments: dict[str, Any] = {}
    if len(places) <= _MOST_PATHS_SAVED:  # a saved state stays small
        arguments["data"] = shown[0] if len(places) == 1 else shown
    if len(places) == 1 and _is_saved(places[0]):
        return ArrowInPlace(Path(places[0]), arguments)
    title = shown[0] + (f" and {len(places) - 1} more" if len(places) > 1 else "")
    paths = [path for place in places for path in _tars(place)]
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


def _split_of(given: str, split: str | None) -> str:
    """The absolute place of a split: the subfolder of its name, if the data is laid out so."""
    place = absolute(given)
    if "{split}" in place:
        return place.replace("{split}", split or "train")
    if not is_folder(place):
        if split and is_web(place):
            raise UsageError(
                f"{without_secrets(place)} has no split '{split}'. "
                "Put {split} in it, or drop split."
            )
        if split and is_file(place):
            raise UsageError(f"{place} is one file, so it has no split '{split}'. Leave split out.")
        if split and (glob.has_magic(place) or BRACES.search(place)):
            raise UsageError(f"{place} has no split '{split}'. Put {{split}} in it, or drop split.")
        return place
    if split and is_folder(subfolder := os.path.join(place, split)):
        return subfolder
    if _holds_data(place):
        if split == "train":
            _refuse_held_out(place)
        if split in (None, "train", os.path.basename(place)):
            return place
        raise UsageError(f"{place} has no subfolder '{split}'. To read its files, leave split out.")
    splits = ([] if is_url(place) else saved_splits(Path(place))) or [
        os.path.basename(each) for each in subfolders(place) if _holds_data(each)
    ]
    if split is None and (len(splits) == 1 or "train" in splits):
        return os.path.join(place, "train" if "train" in splits else splits[0])
    if splits:
        hint = nearest_hint(split or "train", splits)
        raise UsageError(f"{place} has no split '{split or 'train'}'. {hint}")
    if is_url(place):
        raise url_error(place, "holds no tars")
    raise SourceError(
        f"{place} holds no tars, and was not written by save_to_disk. For a folder of images, "
        "run `shardyard init FOLDER` and `shardyard build`, then open the dataset by its name."
    )


def _refuse_held_out(folder: str) -> None:
    """A folder without subfolders passes for `train`, unless its names say that it is not."""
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


def _is_saved(place: str) -> bool:
    return not is_url(place) and is_saved_dataset(Path(place))


def _holds_data(folder: str) -> bool:
    return _is_saved(folder) or any(map(_TAR.search, names_in(folder)))


def _tars(place: str) -> list[str]:
    if is_web(place):
        return sorted(web_files(place), key=_by_number)
    if is_file(place):
        return [place]
    if is_folder(place):
        found = [os.path.join(place, name) for name in names_in(place) if _TAR.search(name)]
    elif BRACES.search(place):
        found = [tar for each in expand_braces(place) for tar in _tars(each)]
    elif glob.has_magic(place):
        found = [path for path in matches(place) if _TAR.search(path)]
    else:
        raise SourceError(f"{place} does not exist. Check the path, or copy the missing file.")
    if not found:
        raise SourceError(f"There are no tars at {place}. Check the path.")
    # A compressed tar is refused when it is indexed, unless it has been unpacked beside itself.
    present = set(found)
    kept = [tar for tar in found if tar == (plain := _TAR.sub(".tar", tar)) or plain not in present]
    return sorted(kept, key=_by_number)


def _by_number(path: str) -> tuple[str, str]:
    """Puts 2.tar before 10.tar."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), path), path
