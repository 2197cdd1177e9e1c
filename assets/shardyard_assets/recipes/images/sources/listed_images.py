"""Finding the image files that a listing or a caption file names."""

import os
import posixpath
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from shardyard_assets.inputs.listing import Input
from shardyard_assets.inputs.walking import file_input, is_image, keys_for, normalize_name, walk
from shardyard_assets.recipes.images.sources.folder_names import holds_annotations
from shardyard_assets.recipes.images.sources.image_search import ImageIndex, Spellings
from shardyard_assets.recipes.images.sources.labels import labels_of
from shardyard_assets.recipes.images.sources.metadata import INLINE, merged_metadata
from shardyard_assets.recipes.images.sources.request import SourceRequest
from shardyard_assets.spilling.containers import SpillDict, SpillList, column, repeated
from shardyard_store.errors import SourceError

_ABSOLUTE = re.compile(r"/|[A-Za-z]:/")
_IMPLIED_SUFFIXES = (".jpg", ".png", ".jpeg", ".webp", ".JPEG", ".JPG", ".tif")
_MAX_PROBES = 100


class ListedImage(NamedTuple):
    """A row that names an image."""

    name: str
    fields: Mapping[str, Any]
    origin: str
    problem: str = ""


def inputs_for(
    request: SourceRequest,
    path: Path,
    listed: Sequence[ListedImage],
    folder_names: Sequence[str] = (),
) -> Sequence[Input]:
    """One input for each image that the file `path` names, however many rows name it.

    `folder_names` are likely names of the folder that holds the images, the split's first.
    """
    given = SpillList(
        posixpath.normpath(name.replace("\\", "/")) for name in column(listed, "name")
    )
    folder, located = _locate(request, path, given, folder_names)
    names = SpillList(name if is_image(name) else _with_suffix(folder, name) for name in located)
    inputs = _inputs(request, folder, names, listed)
    missing, spellings = (each.source for each in inputs if not each.file), Spellings()
    on_disk = SpillDict((x, found) for x in missing if (found := spellings.find(folder, x)))
    if any(name != found for name, found in on_disk.items()):
        names = SpillList(on_disk.get(normalize_name(name), name) for name in names)
        return _inputs(request, folder, names, listed)
    return inputs


def search_folder(listing: Path) -> Path:
    """The folder that is searched for a listing's images: its own, or the one above `meta/`."""
    return listing.parent.parent if holds_annotations(listing.parent.name) else listing.parent


def _inputs(
    request: SourceRequest, folder: Path, names: Sequence[str], listed: Sequence[ListedImage]
) -> Sequence[Input]:
    names, listed = _one_row_each(names, listed, request.options.task)
    keys = keys_for(SpillList(map(normalize_name, names)))
    inputs: SpillList[Input] = SpillList()
    for key, name, image in zip(keys, names, listed, strict=True):
        sample = confined_to_archive(
            file_input(key, folder, name, image.fields, image.origin), request
        )
        if image.problem and not sample.problem:
            sample = sample._replace(problem=image.problem)
        inputs.append(sample)
    return inputs


def _one_row_each(
    names: Sequence[str], listed: Sequence[ListedImage], task: str | None
) -> tuple[Sequence[str], Sequence[ListedImage]]:
    """Merge the rows about each image, in the place of the first."""
    if not repeated(map(normalize_name, names)):
        return names, listed
    merged: SpillDict[tuple[str, ListedImage]] = SpillDict()
    for name, image in zip(names, listed, strict=True):
        if earlier := merged.get(normalize_name(name)):
            image = _merged(earlier[1], image, task)
        merged[normalize_name(name)] = name, image
    return SpillList(x for x, _ in merged.values()), SpillList(x for _, x in merged.values())


def confined_to_archive(sample: Input, request: SourceRequest) -> Input:
    """Reject a file outside the archive: an untrusted listing must not read other local files."""
    top, given = request.unpacked_to, request.options.image_folder
    if top and given and not _is_within(request.located(given), top):
        return sample
    if top and sample.file and not _is_within(Path(sample.file.path), top):
        return sample._replace(file=None, problem="it lies outside the archive")
    return sample


def _locate(
    request: SourceRequest, path: Path, names: Sequence[str], folder_names: Sequence[str]
) -> tuple[Path, Iterable[str]]:
    """Find the folder that holds the images, and return it with their names relative to it."""
    if not names:
        return path.parent, names
    if given := request.options.image_folder:
        candidates = [request.located(given)]
    else:
        inner = [f"{top}{name}" for name in folder_names for top in ("", "images/")]
        roots = (path.parent, path.parent.parent)
        candidates = [
            path.parent,
            *(root / name for name in (*inner, "images", "") for root in roots),
        ]
        if top := request.unpacked_to:
            candidates = [candidate for candidate in candidates if _is_within(candidate, top)]
    absolute = SpillList(filter(_ABSOLUTE.match, names))
    if len(absolute) == len(names) and not given and any(map(os.path.isfile, _probes(absolute))):
        posix = SpillList(name for name in absolute if name.startswith("/"))
        inside = (
            candidate
            for candidate in candidates
            if all(_is_within(Path(n), candidate) for n in posix)
        )
        folder = next(inside, Path(os.path.commonpath(list(set(map(os.path.dirname, posix))))))
        return folder, (os.path.relpath(n, folder) if n[0] == "/" else n for n in names)
    # Choose the folder with the most matches, since another may hold a few of the same names.
    found, probes = [], _probes(names)
    for candidate in dict.fromkeys(candidates):
        prefix = _foreign_prefix(candidate, absolute)
        within = [name.removeprefix(prefix) for name in probes]
        count = sum(_exists(candidate, name) for name in within if not _ABSOLUTE.match(name))
        found.append((count, candidate, prefix))
    count, folder, prefix = max(found, key=lambda each: each[0])
    if count and not request.options.split_by_folder:
        return folder, (name.removeprefix(prefix) for name in names)
    below = candidates[0] if given else search_folder(path)
    if not given and request.unpacked_to and not _is_within(below, request.unpacked_to):
        below = path.parent
    split = "" if request.options.split_by_folder else next(iter(folder_names), request.split)
    index = ImageIndex(walk(below).files if below.is_dir() else ())
    if located := index.locate(names, split, path):
        return below / located[0], located[1]
    raise SourceError(
        f"The images that {path} names, such as {names[0]:.200}, are not in {candidates[0]}"
        + (". Correct `image_folder`" if given else " or beside it. Set `image_folder`")
        + " in the dataset's `params`."
    )


def _probes(names: Sequence[str]) -> Sequence[str]:
    """An evenly spaced sample of the names, to look for on disk."""
    return names[:: len(names) // _MAX_PROBES + 1]


def _foreign_prefix(candidate: Path, absolute: Sequence[str]) -> str:
    """The prefix that corresponds to `candidate` in absolute paths from another machine."""
    for name in _probes(absolute):
        for slash in re.finditer("/(?!/)", name):
            if _exists(candidate, name[slash.end() :]):
                return name[: slash.end()]
    return ""


def _exists(folder: Path, name: str) -> bool:
    name = name if is_image(name) else _with_suffix(folder, name)
    return file_input("", folder, name, {}).file is not None


def _with_suffix(folder: Path, name: str) -> str:
    """Complete an image name that a listing gives without its suffix."""
    spellings = (name + suffix for suffix in ("", *_IMPLIED_SUFFIXES))
    return next((each for each in spellings if os.path.isfile(folder / each)), name)


def _is_within(path: Path, folder: Path) -> bool:
    return Path(os.path.normpath(path)).is_relative_to(folder)


def _merged(first: ListedImage, second: ListedImage, task: str | None) -> ListedImage:
    """Merge two rows about the same image. Each may add captions, or one of several labels."""
    fields = {**first.fields, **second.fields}
    problem = first.problem or second.problem
    if "captions" in fields:
        fields["captions"] = [*first.fields.get("captions", ()), *second.fields.get("captions", ())]
    if INLINE in fields:
        fields[INLINE] = merged_metadata(
            first.fields.get(INLINE, {}), second.fields.get(INLINE, {})
        )
    earlier, later = labels_of(first.fields), labels_of(second.fields)
    if earlier and later != earlier:
        if task == "multilabel" or "labels" in fields:
            fields.pop("label", None)
            fields["labels"] = list(dict.fromkeys([*earlier, *later]))
        elif later:
            problem = problem or (
                f"it is listed as '{earlier[0]}' and as '{later[0]}', and `task` is not multilabel"
            )
    return ListedImage(first.name, fields, f"{first.origin}, {second.origin}", problem)
