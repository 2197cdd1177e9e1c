"""Finding one split's tars in a Hugging Face cache or a local copy of the dataset."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PosixPath
from typing import Any
from urllib.parse import unquote

from shardyard_store.errors import SourceError
from shardyard_store.formats.hoho.names import DATASET_ID, split_spellings
from shardyard_store.formats.tar.stream import TAR_SUFFIXES
from shardyard_store.io.nesting import parse_json
from shardyard_store.io.source_files import list_folder, unreadable_error

_TAR_URL = re.compile(
    r"(?:hf:/|https?://[^/]+)/datasets/(?P<id>[^/@]+/[^/@]+)(?:(?:@|/resolve/).+?)?"
    r"/data/(?P<split>[^/]+)/(?P<name>dataset-\d+\.tar)(?:\?.*)?"
)


class NumberedTar(PosixPath):
    """A tar's path, which also unpacks as `(index, path)`, as HoHo's own loader gives it."""

    _index = -1  # of a path derived from a tar's, such as its `parent`

    @classmethod
    def of(cls, index: int, path: Path) -> "NumberedTar":
        tar = cls(path)
        tar._index = index
        return tar

    def __iter__(self) -> Iterator[Any]:
        return iter((self._index, Path(self)))

    def __len__(self) -> int:
        return 2

    def __getitem__(self, item: int | slice) -> Any:
        return tuple(self)[item]

    def __eq__(self, other: object) -> bool:
        return tuple(self) == other if isinstance(other, tuple) else super().__eq__(other)

    __hash__ = PosixPath.__hash__

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self),), {"_index": self._index}


def discover_tars(
    cache_dir: str | os.PathLike[str], dataset_id: str = DATASET_ID, split: str = "train"
) -> list[NumberedTar]:
    """A split's tars in numeric order, from a Hugging Face cache or a copy of the dataset.

    A tar's index is the number in `dataset-NNNN.tar`. If any has another name, it is its position.
    """
    folder = Path(cache_dir).expanduser()
    tars = downloaded_tars(folder, split, dataset_id) or _copied_tars(folder, split)
    numbers = [int(m[1]) for name in tars if (m := re.match(r"dataset-(\d+)\.", name))]
    indices = numbers if len(numbers) == len(tars) else range(len(tars))
    return list(map(NumberedTar.of, indices, tars.values()))


def _copied_tars(folder: Path, split: str) -> dict[str, Path]:
    folder = split_folder(folder, split) or folder
    if folder.name not in split_spellings(split):
        return {}
    names = [name for name in list_folder(folder) if name.lower().endswith(TAR_SUFFIXES)]
    return {name: folder / name for name in sorted(names, key=lambda name: (len(name), name))}


def split_folder(folder: Path, split: str) -> Path | None:
    """The split's folder inside a copy of the dataset, or None."""
    candidates = (
        parent / name for parent in (folder / "data", folder) for name in split_spellings(split)
    )
    return next(filter(os.path.isdir, candidates), None)


def downloaded_tars(cache: Path, split: str, dataset_id: str | None = None) -> dict[str, Path]:
    """A split's tars in the cache of the `datasets` library, keyed by their names on the Hub.

    With no `dataset_id`, these are HoHo22k's, or else those of the only dataset with its layout.
    """
    downloads = cache if cache.name == "downloads" else cache / "downloads"
    found: dict[str, list[tuple[str, Path]]] = {}
    for sidecar in (downloads / name for name in list_folder(downloads) if name.endswith(".json")):
        match = _TAR_URL.fullmatch(_url_in(sidecar))
        if match and match["split"] in split_spellings(split):
            found.setdefault(match["id"], []).append((match["name"], sidecar.with_suffix("")))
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


def _url_in(sidecar: Path) -> str:
    """The URL in a download's `.json` sidecar; "" for a JSON file that belongs to no download."""
    try:
        data = sidecar.read_bytes()
    except OSError as error:
        raise unreadable_error(sidecar, error) from error
    with suppress(ValueError, KeyError, TypeError):
        return unquote(parse_json(data)["url"])
    if sidecar.with_suffix("").is_file():
        raise SourceError(
            f"{sidecar} does not say what was downloaded. Delete both files, and download it again."
        )
    return ""
