"""Finding one split's tars, or its legacy shards, in the folders that users already have."""

import json
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from itertools import count, islice
from pathlib import Path
from urllib.parse import unquote

from shardyard_store.errors import SourceError
from shardyard_store.formats.hoho.names import (
    CACHE_VERSION,
    DATASET_ID,
    parse_shard_name,
    parse_version,
    split_spellings,
)
from shardyard_store.formats.tar_samples import TAR_SUFFIXES

Location = str | os.PathLike[str]

_TAR_URL = re.compile(
    r"(?:hf:/|https?://[^/]+)/datasets/(?P<id>[^/@]+/[^/@]+)(?:(?:@|/resolve/).+?)?"
    r"/data/(?P<split>[^/]+)/(?P<name>dataset-\d+\.tar)(?:\?.*)?"
)


class NothingFoundError(SourceError, FileNotFoundError):
    """A folder has none of the shards or tars that were asked for."""


def discover_tars(
    cache_dir: Location, dataset_id: str = DATASET_ID, split: str = "train"
) -> list[Path]:
    """A split's tars by number, in a Hugging Face cache or in a copy of the dataset."""
    folder = Path(cache_dir).expanduser()
    if tars := downloaded_tars(folder, split, dataset_id):
        return list(tars.values())
    folder = split_folder(folder, split) or folder
    if folder.name not in split_spellings(split):
        return []
    names = [name for name in list_folder(folder) if name.lower().endswith(TAR_SUFFIXES)]
    return [folder / name for name in sorted(names, key=lambda name: (len(name), name))]


def split_folder(folder: Path, split: str) -> Path | None:
    """The split's own folder inside a copy of the dataset."""
    places = (
        above / name for above in (folder / "data", folder) for name in split_spellings(split)
    )
    return next(filter(os.path.isdir, places), None)


def downloaded_tars(cache: Path, split: str, dataset_id: str | None = None) -> dict[str, Path]:
    """The tars in the cache of the `datasets` library, by the names that they have on the Hub.

    With no `dataset_id`, those of HoHo22k, or else of the only dataset that is laid out like it.
    """
    downloads = cache if cache.name == "downloads" else cache / "downloads"
    found: dict[str, list[tuple[str, Path]]] = {}
    for note in (downloads / name for name in list_folder(downloads) if name.endswith(".json")):
        match = _TAR_URL.fullmatch(_url_in(note))
        if match and match["split"] in split_spellings(split):
            found.setdefault(match["id"], []).append((match["name"], note.with_suffix("")))
    if dataset_id is None and DATASET_ID not in found and len(found) > 1:
        raise SourceError(
            f"{downloads} holds tars of {' and '.join(sorted(found))}. Use a cache with only one."
        )
    wanted = dataset_id or (DATASET_ID if DATASET_ID in found else next(iter(found), ""))
    tars: dict[str, Path] = {}
    for name, path in sorted(found.get(wanted, ()), key=lambda tar: (len(tar[0]), tar)):
        if not path.is_file():
            raise SourceError(
                f"{path}, the download of {name}, is gone. Download it again, "
                f"or delete {path.name}.json to go without it."
            )
        if tars.setdefault(name, path) != path:
            raise SourceError(
                f"{name} was downloaded twice, as {tars[name]} and {path}, perhaps at two "
                "revisions. Delete one of them, and its .json file."
            )
    return tars


def discover_shards(
    cache_dir: Location, split: str = "train", cache_version: str | int = CACHE_VERSION
) -> list[Path]:
    """A folder's legacy shards in order. If there are any, they must be one complete set."""
    folder = Path(cache_dir).expanduser()
    paths = (folder / name for name in list_folder(folder))
    return list(select_shards(paths, split, parse_version(cache_version), whole=True).values())


def select_shards(
    paths: Iterable[Path], split: str, version: str, *, whole: bool
) -> dict[int, Path]:
    """The shards of one split and version among `paths`, by number. `whole` refuses gaps."""
    shards: dict[int, Path] = {}
    totals: dict[int, Path] = {}
    for path in paths:
        name = parse_shard_name(path.name)
        if not name or name.split not in split_spellings(split) or name.version != version:
            continue
        totals.setdefault(name.total, path)
        if len(totals) > 1:
            raise SourceError(
                f"{' and '.join(map(str, totals.values()))} are of different builds, so scenes "
                "would come twice. Move one build's shards away."
            )
        if shards.setdefault(name.number, path) != path:
            raise SourceError(f"{shards[name.number]} and {path} have one number. Remove one.")
        if name.number >= name.total:
            raise SourceError(f"{path} has a number beyond its total. Correct its name.")
    for total, path in totals.items():
        if whole and len(shards) < total:
            missing = islice((n for n in count() if n not in shards), min(8, total - len(shards)))
            raise SourceError(
                f"{path.parent} lacks {total - len(shards):,} of the {total:,} shards of "
                f"{split}.{version}, starting with {', '.join(map(str, missing))}. Restore them, "
                f"or ask for only those that are there with a pattern: {path.parent}/*.pkl"
            )
    return dict(sorted(shards.items()))


def no_shards_error(
    where: object, paths: Iterable[Path], split: str, version: str
) -> NothingFoundError:
    names = filter(None, (parse_shard_name(path.name) for path in paths))
    others = ", ".join(sorted({f"{name.split}.{name.version}" for name in names}))
    return NothingFoundError(
        f"{where} holds no legacy shards named {split}.{version}.shardNNN-of-NNN.pkl"
        + (f", only those of {others}. " if others else ". ")
        + "Correct the path, the split or cache_version, or build a `scenes` dataset."
    )


def list_folder(folder: Path) -> list[str]:
    """The names that are not hidden. Nothing, if there is no such folder."""
    try:
        return sorted(name for name in os.listdir(folder) if not name.startswith("."))
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise SourceError(f"Cannot read {folder}: {error.strerror}.") from error


def _url_in(note: Path) -> str:
    try:
        data = note.read_bytes()
    except OSError as error:
        raise SourceError(f"Cannot read {note}: {error.strerror}.") from error
    with suppress(ValueError, KeyError, TypeError):
        return unquote(json.loads(data)["url"])
    if note.with_suffix("").is_file():
        raise SourceError(
            f"{note} does not say what was downloaded. Delete both files, and download it again."
        )
    return ""
