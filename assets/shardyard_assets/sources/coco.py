"""COCO's caption files, named directly or found in `annotations/` beside the images."""

import json
import os
import re
from pathlib import Path
from typing import Any

from shardyard_assets.files import file_input, keys_for, read_text, source_file, visible
from shardyard_assets.inputs import Input, Listing
from shardyard_assets.sources.request import Request
from shardyard_assets.sources.splits import usual_split
from shardyard_store.errors import SourceError, nearest_hint
from shardyard_store.formats.tar_writer import safe_key


def recognises(request: Request) -> bool:
    path = request.path
    if path.is_file():
        return path.suffix.lower() == ".json"
    return bool(caption_files(path)) or path.name in caption_files(path.parent)


def caption_files(root: Path) -> dict[str, Path]:
    """The caption files of a COCO download, by the name of their folder of images."""
    matches = (re.fullmatch(r"captions_(.+)\.json", p.name) for p in visible(root / "annotations"))
    return {match[1]: root / "annotations" / match[0] for match in matches if match}


def list_samples(request: Request) -> Listing:
    path = _caption_file(request)
    images, orphans = request.access.cache.parsed(
        source_file(path), lambda: _parse(path), "coco", 1
    )
    names = [name for name, _, _ in images]
    folder = request.image_folder or _image_folder(path, names)
    inputs = []
    for key, (name, image_id, captions) in zip(keys_for(names), images, strict=True):
        origin = f"image {image_id} of {path.name}"
        inputs.append(file_input(key, folder, name, {"captions": captions}, origin))
    for image_id in orphans:
        problem = f"it has captions for the image {image_id}, which its `images` do not list"
        inputs.append(Input(safe_key(f"image {image_id}"), path.name, problem=problem))
    return Listing(inputs)


def _caption_file(request: Request) -> Path:
    path = request.path
    if path.is_file():
        return path
    if not (files := caption_files(path)):
        return caption_files(path.parent)[path.name]
    if request.split in files:
        return files[request.split]
    wanted = usual_split(request.split)
    alike = [name for name in files if wanted and usual_split(name) == wanted]
    if len(alike) != 1:
        raise SourceError(
            f"{path / 'annotations'} has no one caption file for the split '{request.split}'. "
            f"Name the split after a file. {nearest_hint(request.split, alike or files)}"
        )
    return files[alike[0]]


def _image_folder(path: Path, names: list[str]) -> Path:
    name = path.stem.removeprefix("captions_")
    roots = (path.parent.parent, path.parent)
    places = [root / below for below in (name, f"images/{name}", "images", "") for root in roots]
    for place in places:
        if any(os.path.isfile(place / each) for each in names[:100]):
            return place
    if not names:
        return path.parent
    raise SourceError(
        f"The images that {path} names, such as {names[0]}, are not in {places[0]} or beside it. "
        "Set `params: {image_folder: ...}` in the catalog."
    )


def _parse(path: Path) -> tuple[list[tuple[str, str, list[str]]], list[str]]:
    """Each image's file name, id and captions, and the ids that have only captions."""
    try:
        document = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise SourceError(f"{path}, line {error.lineno}: this is not JSON: {error.msg}.") from error
    captions: dict[str, list[str]] = {}
    for entry in _entries(path, document, "annotations", image_id=(int, str), caption=(str,)):
        captions.setdefault(str(entry["image_id"]), []).append(entry["caption"])
    names: dict[str, str] = {}
    for entry in _entries(path, document, "images", id=(int, str), file_name=(str,)):
        name = entry["file_name"].replace("\\", "/")
        if names.setdefault(str(entry["id"]), name) != name:
            raise SourceError(f"{path} gives two images the id {entry['id']}. Renumber one.")
    images = [(name, image_id, captions.get(image_id, [])) for image_id, name in names.items()]
    return images, sorted(captions.keys() - names.keys())


def _entries(path: Path, document: Any, part: str, **fields: tuple[type, ...]) -> list[Any]:
    entries = document.get(part) if isinstance(document, dict) else None
    if not isinstance(entries, list):
        raise SourceError(f"{path} is no COCO caption file: it has no list of `{part}`.")
    for index, entry in enumerate(entries):
        for name, kinds in fields.items():
            if not isinstance(entry, dict) or not isinstance(entry.get(name), kinds):
                raise SourceError(
                    f"{path}: {part}[{index}] has no valid `{name}`, as COCO captions must."
                )
    return entries
