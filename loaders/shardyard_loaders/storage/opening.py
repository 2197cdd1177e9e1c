"""From a dataset's first argument to its storage."""

import glob
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from shardyard_loaders.storage.arrow_in_place import ArrowInPlace
from shardyard_loaders.storage.base import Storage
from shardyard_loaders.storage.release import ReleasedTars
from shardyard_loaders.storage.tars_in_place import TarsInPlace
from shardyard_store.braces import BRACES, expand_braces
from shardyard_store.errors import SourceError, UsageError, nearest_hint
from shardyard_store.formats.saved_dataset import is_saved_dataset, saved_splits
from shardyard_store.release import open_release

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


def _open_in_place(data: Data, split: str | None) -> Storage[Any]:
    given = data if isinstance(data, Sequence) and not isinstance(data, str) else [data]
    if not given or not all(isinstance(each, str | os.PathLike) for each in given):
        raise UsageError(f"A dataset's first argument is a REF, a path or paths; not {data!r}.")
    places = [_split_of(os.fspath(each), split) for each in given]
    arguments: dict[str, Any] = {}
    if len(places) <= _MOST_PATHS_SAVED:  # a saved state stays small
        arguments["data"] = places[0] if len(places) == 1 else places
    if len(places) == 1 and is_saved_dataset(Path(places[0])):
        return ArrowInPlace(Path(places[0]), arguments)
    title = places[0] + (f" and {len(places) - 1} more" if len(places) > 1 else "")
    return TarsInPlace([path for place in places for path in _tars(place)], title, arguments)


def _split_of(given: str, split: str | None) -> str:
    """The absolute place of a split: the subfolder of its name, if the data is laid out so."""
    if "://" in given:
        raise UsageError(f"{given} is a URL. Only local files can be read in place.")
    place = os.path.abspath(os.path.expanduser(given))
    if "{split}" in place:
        return place.replace("{split}", split or "train")
    if not os.path.isdir(place):
        if split and os.path.lexists(place):
            raise UsageError(f"{place} is one file, so it has no split '{split}'. Leave split out.")
        if split and (glob.has_magic(place) or BRACES.search(place)):
            raise UsageError(f"{place} has no split '{split}'. Put {{split}} in it, or drop split.")
        return place
    if split and os.path.isdir(subfolder := os.path.join(place, split)):
        return subfolder
    if _holds_data(place):
        if split == "train":
            _refuse_held_out(place)
        if split in (None, "train", os.path.basename(place)):
            return place
        raise UsageError(f"{place} has no subfolder '{split}'. To read its files, leave split out.")
    subfolders = [os.path.join(place, name) for name in _names(place)]
    splits = saved_splits(Path(place)) or [
        os.path.basename(each) for each in subfolders if os.path.isdir(each) and _holds_data(each)
    ]
    if split is None and (len(splits) == 1 or "train" in splits):
        return os.path.join(place, "train" if "train" in splits else splits[0])
    if splits:
        hint = nearest_hint(split or "train", splits)
        raise UsageError(f"{place} has no split '{split or 'train'}'. {hint}")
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
    for name in _names(folder):
        if _TAR.search(name) and _HELD_OUT.search(name) and "train" not in name.lower():
            raise UsageError(
                f"{folder} has no subfolder 'train', and '{name}' looks like another split. "
                f"Give a pattern, such as '{folder}/*{{split}}*.tar'; or, to read all its tars, "
                "leave split out."
            )


def _holds_data(folder: str) -> bool:
    return is_saved_dataset(Path(folder)) or any(map(_TAR.search, _names(folder)))


def _tars(place: str) -> list[str]:
    if os.path.isfile(place):
        return [place]
    if os.path.isdir(place):
        found = [os.path.join(place, name) for name in _names(place) if _TAR.search(name)]
    elif BRACES.search(place):
        found = [tar for each in expand_braces(place) for tar in _tars(each)]
    elif glob.has_magic(place):
        found = [path for path in glob.glob(place, recursive=True) if _TAR.search(path)]
    else:
        raise SourceError(f"{place} does not exist. Check the path, or copy the missing file.")
    if not found:
        raise SourceError(f"There are no tars at {place}. Check the path.")
    # A compressed tar is refused when it is indexed, unless it has been unpacked beside itself.
    present = set(found)
    kept = [tar for tar in found if tar == (plain := _TAR.sub(".tar", tar)) or plain not in present]
    return sorted(kept, key=_by_number)


def _names(folder: str) -> list[str]:
    try:
        return sorted(name for name in os.listdir(folder) if not name.startswith("."))
    except OSError as error:
        raise SourceError(f"Cannot read {folder}: {error.strerror}.") from error


def _by_number(path: str) -> tuple[str, str]:
    """Puts 2.tar before 10.tar."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), path), path
