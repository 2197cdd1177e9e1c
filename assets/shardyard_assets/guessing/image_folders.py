"""Guessing from a tree of images which folders are wrappers, splits, classes or shards."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from shardyard_assets.recipes.images.sources import folder_names
from shardyard_assets.recipes.images.sources.class_folders import files_by_folder, splits_of_classes
from shardyard_assets.recipes.images.sources.folder_layout import MAX_PREVIEW_IMAGES


@dataclass(frozen=True)
class ImageTree:
    """A folder, with the relative names of all images below it."""

    path: str
    """The folder's relative name with a final slash, or '' for the top."""
    images: Sequence[str] = field(repr=False)

    @cached_property
    def folders(self) -> dict[str, "ImageTree"]:
        groups = files_by_folder(self.images)
        return {name: ImageTree(f"{self.path}{name}/", groups[name]) for name in groups}

    @property
    def name(self) -> str:
        return self.path.removesuffix("/").rpartition("/")[2]

    @property
    def loose(self) -> int:
        """The number of images that lie directly in it."""
        return len(self.images) - sum(len(each.images) for each in self.folders.values())

    @property
    def has_previews(self) -> bool:
        """Whether a few images lie beside the folders that hold the dataset."""
        return 0 < self.loose <= MAX_PREVIEW_IMAGES and self.loose <= len(self.images) / 3

    @property
    def is_sharded(self) -> bool:
        files = {name: each.images for name, each in self.folders.items()}
        return bool(files) and folder_names.are_shards(files)

    @property
    def classes(self) -> set[str]:
        return set() if self.is_sharded else set(self.folders)


@dataclass(frozen=True)
class SplitFolder:
    tree: ImageTree
    pattern: str = ""
    """The part of the folder that belongs to the split, if not all does."""

    def source(self, top: Path) -> str:
        return (
            f"{top / self.tree.path}/{self.pattern}" if self.pattern else str(top / self.tree.path)
        )


def unwrapping(tree: ImageTree, classes: Collection[str] = ()) -> Iterator[ImageTree]:
    """Yield `tree`, then each folder that is all that the one before holds, and is no class."""
    yield tree
    names = list(tree.folders)
    if any(map(folder_names.holds_images, names)):  # as `images` beside `masks`
        names = [name for name in names if not folder_names.holds_annotations(name)]
    if len(names) != 1 or names[0] in classes or (tree.loose and not tree.has_previews):
        return
    only = tree.folders[names[0]]
    # In `cat/images/`, the class is still `cat`.
    has_classes = any(not folder_names.holds_images(name) for name in only.folders)
    if (
        has_classes
        or folder_names.is_generic(only.name)
        or folder_names.split_name(only.name) == folder_names.split_name(tree.name) is not None
        or only.name.lower() == tree.name.lower()
        or (only.folders and not classes)
    ):
        yield from unwrapping(only, classes)


def split_folders(wrappers: Sequence[ImageTree], name: str) -> dict[str, SplitFolder]:
    """The folder of each split in the last of `wrappers`. `name` is that of the first."""
    tree = wrappers[-1]
    if divided := _divided(tree):
        classes = {x for each in divided.values() if len(each.folders) > 1 for x in each.folders}
        return {split: _whole([*unwrapping(each, classes)][-1]) for split, each in divided.items()}
    inner = [folder_names.split_folders(each.folders) for each in tree.folders.values()]
    if len(inner) > 1 and len(inner[0]) > 1 and _are_splits_within_classes(tree, inner):
        return {
            split: SplitFolder(
                ImageTree(tree.path, [x for x in tree.images if x.split("/")[1:2] == [folder]]),
                f"*/{folder}",
            )
            for folder, split in inner[0].items()
        }
    names = [name, *(each.name for each in wrappers[1:])]
    named = (split for each in names[::-1] for split in folder_names.split_folders([each]).values())
    return {next(named, ""): _whole(tree)}


def _divided(tree: ImageTree) -> dict[str, ImageTree]:
    groups = {name: each.images for name, each in tree.folders.items()}
    splits = splits_of_classes(groups) | folder_names.split_folders(groups)
    if len(splits) == 1:  # `train` is a class among many, unless it has classes of its own
        [only] = splits
        if len(tree.folders[only].folders) < 2 or len(tree.folders) > 3:
            return {}
    elif 3 * len(splits) < len(tree.folders):
        return {}
    return {split: tree.folders[folder] for folder, split in splits.items()}


def _are_splits_within_classes(tree: ImageTree, inner: list[dict[str, str]]) -> bool:
    """Whether every folder holds the same splits, with images directly in them."""
    return all(each == inner[0] for each in inner) and not any(
        each.folders[split].folders for each in tree.folders.values() for split in inner[0]
    )


def _whole(tree: ImageTree) -> SplitFolder:
    """The folder as a source. A pattern leaves out previews, which lie in no class."""
    return SplitFolder(tree, "*/" * (tree.has_previews and len(tree.folders) > 1))
