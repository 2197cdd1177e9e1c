"""Finding the dataset in a folder: caption files, listings, tables, tars or split folders."""

import os
import posixpath
import re
from collections.abc import Sequence
from pathlib import Path

from shardyard_assets.inputs.split_names import canonical_split, split_in_name
from shardyard_assets.inputs.walking import is_image, source_file, visible_entries, walk
from shardyard_assets.recipes.images.sources import (
    arrow_files,
    coco,
    extraction,
    folder_names,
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
from shardyard_store.io.lfs import is_pointer_file

BySplit = dict[str, Sequence[Path]]
"""Paths by split name. A dataset that is not divided into splits is under ''."""

_METADATA = re.compile(r"(.*/)?metadata\.(csv|tsv|jsonl|parquet)", re.IGNORECASE)
_LIKELY_JSON = re.compile(r"dataset|caption|annotation|karpathy|label|metadata", re.IGNORECASE)
_SUBMISSION = re.compile(r"(^|/|sample.?|example.?)submission(?!s)", re.IGNORECASE)
_HUB_SHARD = re.compile(r"(?:.*/)?(\w+)-\d{5}-of-\d{5}.*")
MAX_PREVIEW_IMAGES = 5
"""A dataset may have this many loose images beside it, as for its README."""


def declared_files(root: Path) -> BySplit:
    """The splits of a COCO download or a `save_to_disk` folder, whose files have fixed names."""
    if files := coco.caption_files(root):
        return {name: [path] for name, path in files.items()}
    if file := coco.caption_files(root.parent).get(root.name):
        return {"": [file]}
    if splits := saved_splits(root):
        return {name: [root / name] for name in splits}
    if is_saved_dataset(root):
        return {"": open_saved_dataset(root).files}
    return {}


def find_dataset_files(request: SourceRequest) -> BySplit:
    """The files or folders that hold each split. Empty if the folder's images are the dataset."""
    if listed := listing_files(request):
        return one_for_each_split(listed, request.path)
    if divided := split_folders(request):
        return divided
    metadata = [request.path / name for name in request.contents[0] if is_metadata(name)]
    return by_split(metadata or containers(request), request.path)


def split_folders(request: SourceRequest) -> BySplit:
    root, options = request.path, request.options
    if options.class_level and not request.pick_split:
        return {}
    folders = {x.name for x in visible_entries(root) if not is_image(x.name) and os.path.isdir(x)}
    usual = {x: x for x in folders if canonical_split(x) or (root / x / COUNT_FILE).exists()}
    loose = folder_names.split_folders(folders)
    # A single folder with a split's name, among other folders, is a class.
    splits = usual if len(usual) > 1 or usual.keys() == folders else {}
    if (
        len({each.kind for each in folder_names.splits_among(folders).values()}) > 1
        and 3 * len(loose) >= len(folders)
        and (request.pick_split or options.task not in ("none", "retrieval"))
    ):
        splits = loose | usual
    elif request.pick_split and folders == {root.name}:  # as in `test_set/test_set`
        splits = splits or loose
    return {split: [root / folder] for folder, split in sorted(splits.items())}


def listing_files(request: SourceRequest) -> list[Path]:
    """The listings and files of captions that lie directly in the folder."""
    names = (each.name for each in visible_entries(request.path))
    files = [request.path / name for name in sorted(filter(_may_describe_images, names))]
    return [path for path in files if is_metadata(path.name)] or [
        path for path in files if _describes_images(path, request)
    ]


def one_for_each_split(found: Sequence[Path], root: Path) -> BySplit:
    splits = by_split([path for path in found if split_in_name(path.stem)] or found)
    for paths in splits.values():
        if len(paths) > 1:
            raise SourceError(
                f"Both {paths[0].name} and {paths[1].name} in {root} list images. "
                "Name one of them as the source."
            )
    return splits


def is_metadata(name: str) -> bool:
    return bool(_METADATA.fullmatch(name))


def is_submission(name: str) -> bool:
    """Whether a table is a competition's sample answer, whose labels are placeholders."""
    return bool(_SUBMISSION.search(name))


def containers(request: SourceRequest) -> list[Path]:
    """The tars, tables or zips below the folder, if they hold the dataset's images."""
    root = request.path
    files, folders = request.contents
    images = request.images
    if len(images) > MAX_PREVIEW_IMAGES:
        return []
    image_bytes = sum(source_file(root / name, allow_pointer=True).size for name in images)
    tars, tables, archives = _containers_by_kind(files)
    # img2dataset writes a table of metadata beside each folder of images.
    tables = [name for name in tables if name.rpartition(".")[0] not in folders]
    for names in (tars, tables, [] if image_bytes else archives):
        if sum(source_file(root / name).size for name in names) > image_bytes:
            return [root / name for name in sorted(names, key=_natural_order)]
    return []


def dataset_files_among(names: Sequence[str]) -> list[str]:
    """The `metadata` files, or else the tars or tables, judged by the names alone."""
    if metadata := list(filter(is_metadata, names)):
        return metadata
    if sum(map(is_image, names)) > MAX_PREVIEW_IMAGES:
        return []
    return next(filter(None, _containers_by_kind(names)), [])


def paths_for(root: Path, names: Sequence[str]) -> tuple[Path, list[Path]]:
    """The folder that keys start in, and what to read of the files that a card names."""
    images = list(filter(is_image, names))
    tables = [name for name in names if name.lower().endswith((*listings.SUFFIXES, ".json"))]
    if chosen := dataset_files_among(names) or ([] if images else tables or names):
        return root, [root / name for name in sorted(chosen, key=_natural_order)]
    folder = root / posixpath.commonpath([posixpath.dirname(name) for name in images])
    if folder != root and folder_names.splits_among([folder.parent.name]):
        folder = folder.parent  # the split has a single class
    if sum(map(is_image, walk(folder).files)) == len(images):
        return folder.parent, [folder]
    return folder, [root / name for name in names]


def by_split(paths: Sequence[Path], root: Path | None = None) -> BySplit:
    """Group paths by the split in their names, if every name has one."""
    names = {path: path.relative_to(root).as_posix() if root else path.name for path in paths}
    splits = {path: split_in_name(name) for path, name in names.items()}
    is_divided = any(splits.values())
    groups: dict[str, list[Path]] = {}
    for path, name in names.items():
        shard = _HUB_SHARD.fullmatch(name) if is_divided else None  # as in `extra-00000-of-00001`
        groups.setdefault(splits[path] or (shard[1] if shard else ""), []).append(path)
    return {"": paths} if "" in groups else dict(groups)


def _containers_by_kind(names: Sequence[str]) -> tuple[list[str], list[str], list[str]]:
    """The tars, the tables, and all archives."""
    archives = list(filter(extraction.is_archive, names))
    tables = [name for name in names if name.lower().endswith(arrow_files.SUFFIXES)]
    return [name for name in archives if not extraction.is_zip(name)], tables, archives


def _may_describe_images(name: str) -> bool:
    if (lower := name.lower()).endswith(".json"):
        return bool(_LIKELY_JSON.search(stem := name[: -len(".json")]) or canonical_split(stem))
    return lower.endswith(listings.SUFFIXES) or lower in ("captions.txt", "metadata.parquet")


def _describes_images(path: Path, request: SourceRequest) -> bool:
    if is_submission(path.name) or not path.is_file() or is_pointer_file(path):
        return False
    if path.suffix.lower() == ".json" and (kind := json_files.kind_of(path, request)) != "listing":
        return kind != "objects"
    return listings.is_listing(path, request)


def _natural_order(name: str) -> list[str | int]:
    """A sort key that puts 2.tar before 10.tar."""
    return [int(part) if n % 2 else part for n, part in enumerate(re.split(r"([0-9]+)", name))]
