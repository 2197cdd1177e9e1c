"""COCO's caption files, named directly or found in `annotations/` beside the images."""

import re
from functools import partial
from pathlib import Path
from typing import Any

from shardyard_assets.inputs.listing import Input, Listing
from shardyard_assets.inputs.walking import visible
from shardyard_assets.recipes.images.sources.json_files import entries, read_document
from shardyard_assets.recipes.images.sources.listed_images import ListedImage, inputs_for
from shardyard_assets.recipes.images.sources.metadata import other_fields
from shardyard_assets.recipes.images.sources.request import SourceRequest
from shardyard_assets.spilling.containers import SpillList
from shardyard_store.errors import SourceError
from shardyard_store.formats.tar.writer import safe_key


def caption_files(root: Path) -> dict[str, Path]:
    """The caption files of a COCO download, by the name of their image folder."""
    matches = (re.fullmatch(r"captions_(.+)\.json", p.name) for p in visible(root / "annotations"))
    return {match[1]: root / "annotations" / match[0] for match in matches if match}


def list_samples(request: SourceRequest) -> Listing:
    inputs: SpillList[Input] = SpillList()
    for path in request.paths:
        rows = request.text.parsed_rows(path, partial(_parse, path), "coco", 3)
        orphans, images = rows[0], rows[1:]
        listed = SpillList(
            ListedImage(name, fields, f"image {image_id} of {path.name}")
            for name, image_id, fields in images
        )
        # The 2014 file names include their folder's name: COCO_val2014_000000000042.jpg.
        folders = re.findall(r"COCO_(\w+?)_", images[0][0]) if images else []
        folders = [path.stem.removeprefix("captions_"), *folders]
        inputs.extend(inputs_for(request, path, listed, folders))
        for image_id in orphans:
            problem = f"it has captions for the image {image_id}, which its `images` do not list"
            inputs.append(Input(safe_key(f"image {image_id}"), path.name, problem=problem))
    return Listing(inputs)


def _parse(path: Path, text: str) -> list[Any]:
    """Return the ids with captions but no image, and then each image's name, id and fields."""
    document = read_document(text, path)
    captions: dict[str, list[str]] = {}
    for entry in entries(path, document, "annotations", image_id=(int, str), caption=(str,)):
        captions.setdefault(str(entry["image_id"]), []).append(entry["caption"])
    by_id: dict[str, Any] = {}
    for entry in entries(path, document, "images", id=(int, str), file_name=(str,)):
        if by_id.setdefault(str(entry["id"]), entry)["file_name"] != entry["file_name"]:
            raise SourceError(f"{path} gives two images the id {entry['id']}. Renumber one.")
    images = [
        (x["file_name"], n, {"captions": captions.get(n, []), **other_fields(x, "file_name")})
        for n, x in by_id.items()
    ]
    return [sorted(captions.keys() - by_id.keys()), *images]
