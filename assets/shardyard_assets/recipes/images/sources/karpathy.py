"""Karpathy's caption files, such as `dataset_coco.json`, in which each image names its split."""

import posixpath
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

from shardyard_assets.inputs.listing import Input, Listing
from shardyard_assets.inputs.split_names import choose_rows
from shardyard_assets.recipes.images.sources.json_files import entries, read_document
from shardyard_assets.recipes.images.sources.listed_images import ListedImage, inputs_for
from shardyard_assets.recipes.images.sources.metadata import other_fields
from shardyard_assets.recipes.images.sources.request import SourceRequest
from shardyard_store.errors import SourceError

_FLICKR_FOLDERS = ("flickr30k-images", "flickr30k_images", "Flicker8k_Dataset", "Images")


def list_samples(request: SourceRequest) -> Listing:
    inputs: list[Input] = []
    files = {path: rows_by_split(path, request) for path in request.paths}
    counts: Counter[str] = Counter()
    for groups in files.values():
        counts.update({name: len(rows) for name, rows in groups.items()})
    divided = len(counts) > 1
    if divided and request.split != "restval":  # usually left out on purpose: no warning
        del counts["restval"]
    chosen, facts = choose_rows(request.split, counts, request.title)
    for path, groups in files.items():
        listed = [
            ListedImage(name, fields, f"images[{index}] of {path.name}")
            for name, fields, index in groups.get(chosen) or groups.get("", [])
        ]
        inputs += inputs_for(request, path, listed, [request.split, *_FLICKR_FOLDERS])
    return Listing(inputs, facts=facts | {"has_other_splits": divided})


def rows_by_split(path: Path, request: SourceRequest) -> dict[str, list[Any]]:
    groups: dict[str, list[Any]] = request.text.parsed(path, partial(_parse, path), "karpathy", 2)
    return groups


def _parse(path: Path, text: str) -> dict[str, list[Any]]:
    groups: dict[str, list[Any]] = {}
    images = entries(path, read_document(text, path), "images", filename=(str,), sentences=(list,))
    for index, image in enumerate(images):
        captions = [
            each.get("raw") if isinstance(each, dict) else each for each in image["sentences"]
        ]
        if not all(isinstance(caption, str) for caption in captions):
            raise SourceError(f"{path}: a sentence of images[{index}] has no `raw` text.")
        name = posixpath.join(str(image.get("filepath") or ""), image["filename"])
        others = other_fields(image, "filepath", "filename", "split", "sentences")
        fields = {"captions": captions, **others}
        groups.setdefault(str(image.get("split") or ""), []).append((name, fields, index))
    if "" in groups and len(groups) > 1:
        raise SourceError(f"{path}: images[{groups[''][0][2]}] has no `split`. Fill it in.")
    return groups
