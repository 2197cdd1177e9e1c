"""Sources with a folder for each class, whose images may be at any depth below it."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from pathlib import Path

from shardyard_assets.inputs.listing import Input, Listing
from shardyard_assets.inputs.walking import file_input, is_image, keys_for, normalize_name
from shardyard_assets.messages import some_of
from shardyard_assets.recipes.images.sources import folder_names
from shardyard_assets.recipes.images.sources.request import SourceRequest
from shardyard_assets.spilling.containers import SpillList, spill_sorted
from shardyard_store.errors import SourceError


def list_samples(request: SourceRequest, level: int = 1) -> Listing:
    """List the images. A class is a folder `level` steps below the source."""
    root = request.folder
    files, folders = request.contents
    names = request.images
    classes = {_folder_at(level, name) for name in names} - {""}
    others = {_folder_at(level, f"{name}/") for name in folders} - classes - {""}
    filled = {_folder_at(level, name) for name in files} if others else set()
    if empty := sorted(
        x for x in others if not (x in filled and folder_names.holds_annotations(x))
    ):
        path = next(name for name in sorted(folders) if _folder_at(level, f"{name}/") == empty[0])
        raise SourceError(
            f"The class folder {root / path} holds no images. Add some, or remove the folder."
        )
    labels = {folder: {"label": normalize_name(folder)} for folder in classes}

    def sample(key: str, name: str) -> Input:
        if folder := _folder_at(level, name):
            return file_input(key, root, name, labels[folder])
        return file_input(key, root, name, {})._replace(problem="it lies in no class folder")

    inputs = SpillList(map(sample, keys_for(names), names))
    warnings = [] if request.options.class_level else list(_doubts(root, names))
    if not request.unpacked_to and (raw := [x for x in classes if not _is_unicode(x)]):
        warnings.append(
            f"The name of the class folder {root / normalize_name(min(raw))} is not Unicode, so "
            "its bytes are kept as escapes. Rename it, or name its archive as the source."
        )
    passed_over = SpillList(normalize_name(name) for name in files if not is_image(name))
    return Listing(inputs, passed_over, warnings=warnings)


def files_by_folder(names: Sequence[str]) -> dict[str, Sequence[str]]:
    """Group relative names by their top folder, which is removed from them."""

    def top(name: str) -> str:
        return name[: name.find("/") + 1]

    rests: SpillList[str] = SpillList()
    return {
        folder[:-1]: rests.add(name.removeprefix(folder) for name in below)
        for folder, below in groupby(spill_sorted(names, key=top), top)
        if folder
    }


def shared_subfolders(groups: Mapping[str, Sequence[str]]) -> set[str]:
    """The folders one level down, if they hold all images and most recur in each top folder."""
    if not groups or not all("/" in name for names in groups.values() for name in names):
        return set()
    inner = [set(files_by_folder(names)) for names in groups.values()]
    every = set.union(*inner)
    return every if len(every) > 1 and 2 * len(set.intersection(*inner)) > len(every) else set()


def splits_of_classes(groups: Mapping[str, Sequence[str]]) -> dict[str, str]:
    """Map folders to splits, if each is named after another one and all hold the same folders.

    By their names alone, `chest_train` and `xray_test` could be classes.
    """
    kinds = {name: kind for name in groups if (kind := folder_names.split_kind(name))}
    are_splits = len(set(kinds.values())) == len(groups) > 1 and shared_subfolders(groups)
    return kinds if are_splits else {}


def _folder_at(level: int, name: str) -> str:
    parts = name.split("/", level)
    return parts[level - 1] if len(parts) > level else ""


def _is_unicode(name: str) -> bool:
    return not any("\udc80" <= character <= "\udcff" for character in name)


def _doubts(root: Path, names: Sequence[str]) -> Iterator[str]:
    """Warn if the top folders do not look like classes."""
    groups = files_by_folder(names)
    inner = shared_subfolders(groups)
    confirm = "To confirm the classes, set `class_level: 1` in the dataset's `params`."
    if splits := folder_names.splits_among(groups) or splits_of_classes(groups):
        yield (
            f"Classes in {root} are named like splits: {some_of(splits)}. If they are splits, "
            f"give each its own `source`. {confirm}"
        )
    elif len(groups) == 1:
        [(only, below)] = groups.items()
        folders = files_by_folder(below)
        fix = "If it is no class, name it as the `source`."
        if folders:
            fix = f"If the classes lie in it ({some_of(folders)}), name it as the `source`."
        yield f"{root} has a single class, the folder '{only}'. {fix} {confirm}"
    elif inner and not folder_names.splits_among(inner):
        yield (
            f"The classes in {root} ({some_of(groups)}) hold the same folders ({some_of(inner)}). "
            f"If those are the classes, set `class_level: 2`. {confirm}"
        )
    elif folder_names.are_shards(groups) or (
        sum(map(folder_names.is_serial, groups)) > len(groups) / 2
    ):
        yield (
            f"The classes in {root} are named like shards: {some_of(groups)}. If they only divide "
            f"the files, set `task: none`. {confirm}"
        )
    elif any(map(folder_names.holds_images, groups)):
        yield (
            f"The classes in {root} are named like the parts of a dataset: {some_of(groups)}. "
            f"If only one holds the images, name it as the `source`. {confirm}"
        )
