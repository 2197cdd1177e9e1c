"""Finding the dataset in a folder: caption files, listings, tables, tars or split folders."""

import re
from collections.abc import Sequence
from pathlib import Path

from shardyard_assets.inputs.split_names import canonical_split, split_in_name
from shardyard_assets.inputs.walking import is_image, source_file, visible
from shardyard_assets.recipes.images.sources import (
    arrow_files,
    coco,
    extraction,
    json_files,
    listings,
)
from shardyard_assets.recipes.images.sources.class_names import COUNT_FILE
from shardyard_assets.recipes.images.sources.request import SourceRequest
from shardyard_store.errors import SourceError
from shardyard_store.formats.images.saved_dataset import (
    is_saved_dataset,
    open_saved_dataset,
    saved_splits,
)

BySplit = dict[str, Sequence[Path]]
"""Paths by split name. A dataset that is not divided into splits is under ''."""

_METADATA = re.compile(r"(.*/)?metadata\.(csv|tsv|jsonl|parquet)", re.IGNORECASE)
_LIKELY_JSON = re.compile(r"dataset|caption|annotation|karpathy|label|metadata", re.IGNORECASE)
_MAX_PREVIEW_IMAGES = 5
"""A repository of tars or tables may include this many loose images, as for its README."""


def find_dataset_files(request: SourceRequest) -> BySplit:
    """The files or folders that hold each split. Empty if the folder's images are the dataset."""
    root = request.path
    if files := coco.caption_files(root):
        return {name: [path] for name, path in files.items()}
    if file := coco.caption_files(root.parent).get(root.name):
        return {"": [file]}
    if splits := saved_splits(root):
        return {name: [root / name] for name in splits}
    if is_saved_dataset(root):
        return {"": open_saved_dataset(root).files}
    return _listings(request) or split_folders(root) or _in_subfolders(request)


def split_folders(root: Path) -> BySplit:
    folders = [each for each in visible(root) if not is_image(each.name) and each.is_dir()]
    splits = [
        each for each in folders if canonical_split(each.name) or (each / COUNT_FILE).exists()
    ]
    # A single folder with a split's name, among other folders, is a class.
    is_divided = len(splits) > 1 or splits == folders
    return {each.name: [each] for each in splits} if is_divided else {}


def _listings(request: SourceRequest) -> BySplit:
    files = visible(request.path)
    found = [path for path in files if _METADATA.fullmatch(path.name)] or [
        path for path in files if not is_image(path.name) and _describes_images(path, request)
    ]
    by_split = _by_split([path for path in found if split_in_name(path.stem)] or found)
    for paths in by_split.values():
        if len(paths) > 1:
            raise SourceError(
                f"Both {paths[0].name} and {paths[1].name} in {request.path} list images. "
                "Name one of them as the source."
            )
    return by_split


def _describes_images(path: Path, request: SourceRequest) -> bool:
    suffix = path.suffix.lower()
    if suffix == ".json" and (_LIKELY_JSON.search(path.stem) or canonical_split(path.stem)):
        return json_files.kind_of(path, request) != "listing" or listings.is_listing(path, request)
    is_table = suffix in listings.SUFFIXES or path.name.lower() == "captions.txt"
    return is_table and path.is_file() and listings.is_listing(path, request)


def _in_subfolders(request: SourceRequest) -> BySplit:
    root = request.path
    files, _ = request.contents
    others = [name for name in files if not is_image(name)]
    if metadata := [root / name for name in others if _METADATA.fullmatch(name)]:
        return _by_split(metadata, root)
    if len(files) - len(others) > _MAX_PREVIEW_IMAGES:
        return {}
    image_bytes = sum(source_file(root / name).size for name in files if is_image(name))
    archives = [name for name in others if extraction.is_archive(name)]
    for names in (
        [name for name in archives if not extraction.is_zip(name)],
        [name for name in others if name.lower().endswith(arrow_files.SUFFIXES)],
        [] if image_bytes else archives,
    ):
        if sum(source_file(root / name).size for name in names) > image_bytes:
            return _by_split([root / name for name in sorted(names, key=_natural_order)], root)
    return {}


def _by_split(paths: Sequence[Path], root: Path | None = None) -> BySplit:
    """Group paths by the split in their names, if every name has one."""
    groups: dict[str, list[Path]] = {}
    for path in paths:
        name = path.relative_to(root).as_posix() if root else path.name
        groups.setdefault(split_in_name(name) or "", []).append(path)
    return {"": paths} if "" in groups else dict(groups)


def _natural_order(name: str) -> list[str | int]:
    """A sort key that puts 2.tar before 10.tar."""
    return [int(part) if n % 2 else part for n, part in enumerate(re.split(r"([0-9]+)", name))]
