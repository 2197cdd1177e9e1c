"""Finding the image files that a listing or a caption file names."""

import os
import posixpath
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from shardyard_assets.inputs.listing import Input
from shardyard_assets.inputs.walking import file_input, is_image, keys_for, portable
from shardyard_assets.recipes.images.sources.labels import labels_of
from shardyard_assets.recipes.images.sources.request import SourceRequest
from shardyard_store.errors import SourceError

_ABSOLUTE = re.compile(r"/|[A-Za-z]:/")
_LEFT_OUT_SUFFIXES = (".jpg", ".png", ".jpeg", ".webp", ".JPEG", ".JPG", ".tif")
_TRIED = 100


class Mention(NamedTuple):
    """A row that names an image."""

    name: str
    fields: Mapping[str, Any]
    origin: str
    problem: str = ""


def named_inputs(
    request: SourceRequest, path: Path, mentions: Sequence[Mention], below: Sequence[str] = ()
) -> list[Input]:
    """A sample for each image that the file `path` names, however often it does.

    `below` are the likely names of the images' folder.
    """
    names = [posixpath.normpath(each.name.replace("\\", "/")) for each in mentions]
    folder, names = _locate(request, path, names, below)
    merged: dict[str, tuple[str, Mention]] = {}
    for name, mention in zip(names, mentions, strict=True):
        name = name if is_image(name) else _completed(folder, name)
        if earlier := merged.get(portable(name)):
            mention = _joined(earlier[1], mention, request.options.task)
        merged[portable(name)] = name, mention
    inputs = []
    for key, (name, mention) in zip(keys_for(list(merged)), merged.values(), strict=True):
        sample = confined(file_input(key, folder, name, mention.fields, mention.origin), request)
        inputs.append(sample._replace(problem=sample.problem or mention.problem))
    return inputs


def confined(sample: Input, request: SourceRequest) -> Input:
    """A table in an archive may be a stranger's, and must not reach this machine's other files."""
    top = None if request.options.image_folder else request.unpacked_to
    if top and sample.file and not _is_within(Path(sample.file.path), top):
        return sample._replace(file=None, problem="it lies outside the archive")
    return sample


def _locate(
    request: SourceRequest, path: Path, names: list[str], below: Sequence[str]
) -> tuple[Path, list[str]]:
    """The folder that holds the images, and their names within it."""
    if not names:
        return path.parent, names
    if given := request.options.image_folder:
        places = [request.located(given)]
    else:
        inner = [f"{top}{name}" for name in below for top in ("", "images/")]
        roots = (path.parent, path.parent.parent)
        places = [path.parent, *(root / name for name in (*inner, "images", "") for root in roots)]
        if top := request.unpacked_to:
            places = [place for place in places if _is_within(place, top)]
    absolute = [name for name in names if _ABSOLUTE.match(name)]
    relative = [name for name in names if not _ABSOLUTE.match(name)]
    if not relative and not given and any(map(os.path.isfile, _some(absolute))):
        here = [name for name in absolute if name.startswith("/")]
        inside = (place for place in places if all(_is_within(Path(n), place) for n in here))
        folder = next(inside, Path(os.path.commonpath([os.path.dirname(n) for n in here])))
        return folder, [os.path.relpath(n, folder) if n[0] == "/" else n for n in names]
    # The place with the most of them, as another may hold a few of the same names.
    found = []
    for place in dict.fromkeys(places):
        prefix = _foreign_prefix(place, absolute)
        within = [name.removeprefix(prefix) for name in _some(names)]
        count = sum(_exists(place, name) for name in within if not _ABSOLUTE.match(name))
        found.append((count, place, prefix))
    count, folder, prefix = max(found, key=lambda each: each[0])
    if not count:
        raise SourceError(
            f"The images that {path} names, such as {names[0]}, are not in {places[0]}"
            + (". Correct `image_folder`" if given else " or beside it. Set `image_folder`")
            + " in the dataset's `params`."
        )
    return folder, [name.removeprefix(prefix) for name in names]


def _some(names: list[str]) -> list[str]:
    return names[:: len(names) // _TRIED + 1]


def _foreign_prefix(place: Path, absolute: list[str]) -> str:
    """What stands for `place` in paths that were written on another machine."""
    for name in _some(absolute):
        for slash in re.finditer("/(?!/)", name):
            if _exists(place, name[slash.end() :]):
                return name[: slash.end()]
    return ""


def _exists(folder: Path, name: str) -> bool:
    name = name if is_image(name) else _completed(folder, name)
    return file_input("", folder, name, {}).file is not None


def _completed(folder: Path, name: str) -> str:
    """Some listings give an image's name without its suffix."""
    spellings = (name + suffix for suffix in ("", *_LEFT_OUT_SUFFIXES))
    return next((each for each in spellings if os.path.isfile(folder / each)), name)


def _is_within(path: Path, folder: Path) -> bool:
    return Path(os.path.normpath(path)).is_relative_to(folder)


def _joined(first: Mention, second: Mention, task: str | None) -> Mention:
    """Rows about one image add up: each may bring a caption, or one label of several."""
    fields = {**first.fields, **second.fields}
    problem = first.problem or second.problem
    if "captions" in fields:
        fields["captions"] = [*first.fields.get("captions", ()), *second.fields.get("captions", ())]
    earlier, later = labels_of(first.fields), labels_of(second.fields)
    if earlier and later != earlier:
        if task == "multilabel" or "labels" in fields:
            fields.pop("label", None)
            fields["labels"] = list(dict.fromkeys([*earlier, *later]))
        elif later:
            problem = problem or (
                f"it is listed as '{earlier[0]}' and as '{later[0]}', and `task` is not multilabel"
            )
    return Mention(first.name, fields, f"{first.origin}, {second.origin}", problem)
