"""Searching a folder for listed images, whatever their case, suffix and subfolder."""

import os
import posixpath
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from operator import itemgetter
from pathlib import Path

from shardyard_assets.inputs.walking import is_image, normalize_name
from shardyard_assets.recipes.images.sources import folder_names
from shardyard_assets.spilling.containers import SpillDict, SpillList, spill_sorted
from shardyard_store.errors import SourceError


class Spellings:
    """Finds how a path is spelled on disk, as the file systems of Windows and macOS would."""

    def __init__(self) -> None:
        self._listed: set[Path] = set()
        self._names: SpillDict[list[str]] = SpillDict()

    def find(self, folder: Path, name: str) -> str | None:
        """The one path in `folder` that differs from `name` only in case or an image's suffix."""
        found: list[str] = []
        for part in name.split("/"):
            parent = folder.joinpath(*found)
            options = [part] if part in (".", "..") else self._alike(parent, part)
            if part not in options and len(options) != 1:
                return None
            found.append(part if part in options else options[0])
        return "/".join(found)

    def _alike(self, folder: Path, name: str) -> list[str]:
        if folder not in self._listed:
            self._listed.add(folder)
            # If the folder cannot be listed, the image is reported as missing.
            with suppress(OSError, ValueError), os.scandir(folder) as entries:
                pairs = ((f"{folder}/{x}", e.name) for e in entries for x in _spellings(e.name))
                self._names.update(_grouped(pairs))
        return self._names.get(f"{folder}/{_fold(name)}", [])


class ImageIndex:
    """The images below a folder, looked up by the end of their path."""

    def __init__(self, names: Iterable[str]) -> None:
        pairs = (
            (spelling, name)
            for name in filter(is_image, names)
            for end in {_end(name, 1), _end(name, 2)}
            for spelling in _spellings(end)
        )
        self._by_end = SpillDict(_grouped(pairs))

    def matches(self, listed: str) -> dict[str, str]:
        """The images that `listed` could mean, each under the folder that it would start from.

        It may also start above the indexed folder, as `../input/train/a.jpg` does.
        """
        listed = _fold(posixpath.normpath(listed.strip().replace("\\", "/")))
        found = {}
        for name in self._by_end.get(_end(listed, 2), ()):
            for spelling in _spellings(name):
                if f"/{spelling}".endswith(f"/{listed}"):
                    found["/".join(name.split("/")[: -1 - listed.count("/")])] = name
                elif listed.endswith(f"/{spelling}"):
                    found[""] = name
        return found

    def locate(
        self, listed: Sequence[str], split: str, where: Path
    ) -> tuple[str, Iterable[str]] | None:
        """The folder above all listed images, and their names in it. None if none is there.

        Folders of other splits than `split` count only if no other folder has any of the images.
        """
        matches = SpillList(map(self.matches, listed))
        folders = {folder for each in matches for folder in each}
        wanted = folder_names.split_name(split)
        kinds = _split_kinds(folders)
        if wanted:
            folders = {f for f in folders if kinds[f] in (None, wanted.kind)} or folders

        def rank(folder: str) -> tuple[bool, ...]:
            is_own = bool(wanted and kinds[folder] == wanted.kind)
            return not folder, is_own, folder_names.holds_images(posixpath.basename(folder))

        # A folder that loses one name loses all, or a mask would stand in for a missing image.
        for name, each in zip(listed, matches, strict=True):
            best, *others = sorted(sorted(folders & each.keys()), key=rank, reverse=True) or [""]
            if others and rank(others[0]) == rank(best):
                raise SourceError(
                    f"{where} names {name}, which could be {each[best]} or {each[others[0]]}. "
                    "Set `image_folder` in the dataset's `params`, or list whole paths."
                )
            folders -= set(others)
        if not folders:
            return None
        top = posixpath.commonpath(folders)
        return top, (
            next((each[f].removeprefix(f"{top}/") for f in each if f in folders), name)
            for name, each in zip(listed, matches, strict=True)
        )


def _grouped(pairs: Iterable[tuple[str, str]]) -> Iterator[tuple[str, list[str]]]:
    for key, group in groupby(spill_sorted(pairs, key=itemgetter(0)), itemgetter(0)):
        yield key, [value for _, value in group]


def _split_kinds(folders: set[str]) -> dict[str, str | None]:
    """For each folder, the kind of split that a part of its path names."""
    splits = folder_names.splits_among({part for each in folders for part in each.split("/")})
    return {
        each: next((splits[part].kind for part in each.split("/")[::-1] if part in splits), None)
        for each in folders
    }


def _fold(name: str) -> str:
    return normalize_name(name).lower()


def _spellings(name: str) -> tuple[str, ...]:
    folded = _fold(name)
    return (folded, folded.rpartition(".")[0]) if is_image(name) else (folded,)


def _end(name: str, parts: int) -> str:
    return "/".join(name.split("/")[-parts:])
