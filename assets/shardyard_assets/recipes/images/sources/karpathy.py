"""Karpathy's caption files, such as `dataset_coco.json`, in which each image names its split."""

import posixpath
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from shardyard_assets.inputs.listing import Input, Listing
from shardyard_assets.inputs.split_names import choose_rows
from shardyard_assets.recipes.images.sources.json_files import entries, read_document
from shardyard_assets.recipes.images.sources.listed_images import ListedImage, inputs_for
from shardyard_assets.recipes.images.sources.metadata import other_fields
from shardyard_assets.recipes.images.sources.request import SourceRequest
from shardyard_assets.spilling.containers import SpillList, by_first_cell
from shardyard_store.errors import SourceError

_FLICKR_FOLDERS = ("flickr30k-images", "flickr30k_images", "Flicker8k_Dataset", "Images")


def list_samples(request: SourceRequest) -> Listing:
    inputs: SpillList[Input] = SpillList()
    files = {path: rows_by_split(path, request) for path in request.paths}
    counts: Counter[str] = Counter()
    for groups in files.values():
        counts.update({name: len(rows) for name, rows in groups.items()})
    divided = len(counts) > 1
    if divided and request.split != "restval":  # usually left out on purpose: no warning
        del counts["restval"]
    chosen, facts = choose_rows(request.split, counts, request.title)
    for path, groups in files.items():
        listed = SpillList(
            ListedImage(name, fields, f"images[{index}] of {path.name}")
            for name, fields, index in groups.get(chosen) or groups.get("", [])
        )
        inputs.extend(inputs_for(request, path, listed, [request.split, *_FLICKR_FOLDERS]))
    return Listing(inputs, facts=facts | {"has_other_splits": divided})


def rows_by_split(path: Path, request: SourceRequest) -> dict[str, Sequence[Any]]:
    groups = by_first_cell(request.text.parsed_rows(path, partial(_parse, path), "karpathy", 2))
    if "" in groups and len(groups) > 1:
        raise SourceError(f"{path}: images[{groups[''][0][2]}] has no `split`. Fill it in.")
    return groups


def _parse(path: Path, text: str) -> Iterator[tuple[str, str, dict[str, Any], int]]:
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
        yield str(image.get("split") or ""), name, fields, index
