"""Guessing the catalog entry for a source of images, for `shardyard init`."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from shardyard_assets.guessing import image_folders, image_listings, image_urls
from shardyard_assets.guessing.image_folders import ImageTree, SplitFolder
from shardyard_assets.guessing.image_listings import FoundListing
from shardyard_assets.inputs.listing import SplitSource
from shardyard_assets.inputs.patterns import match_local
from shardyard_assets.inputs.walking import is_image, visible, walk
from shardyard_assets.messages import some_of
from shardyard_assets.recipes.images.sources import (
    archives,
    arrow_files,
    doubts,
    extraction,
    flat_folder,
    folder_layout,
    folder_names,
    forms,
    json_files,
    karpathy,
    listings,
    subsets,
)
from shardyard_assets.recipes.images.sources.class_folders import shared_subfolders
from shardyard_assets.recipes.images.sources.image_search import ImageIndex
from shardyard_assets.recipes.images.sources.listed_images import search_folder
from shardyard_assets.recipes.images.sources.request import SourceOptions, SourceRequest
from shardyard_assets.recipes.images.sources.sampled_access import SampledAccess, SplitTooLargeError
from shardyard_assets.recipes.source_text import SourceText
from shardyard_store.errors import SourceError


@dataclass(frozen=True)
class Reading:
    """One way to read a source."""

    splits: Mapping[str, str]
    """Each split's source, as an absolute path or pattern. An undivided source is under ''."""
    params: Mapping[str, Any] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()
    files: Mapping[str, str] = field(default_factory=dict)
    """The paths of the source's files by name, so that those which are left out can be named."""


def readings_of(source: str, options: SourceOptions, access: SampledAccess) -> list[Reading]:
    """The ways to read a path or a pattern, the likeliest first. Paths may be unpacked ones."""
    outer, member = archives.divided(SplitSource("train", source, Path()))
    root, paths = match_local(outer.source, Path())
    text = SourceText(access.cache, options.encoding)
    request = SourceRequest(outer, root, tuple(paths), access, options, text, member=member)
    if not member and (tables := image_urls.url_tables(request, source)):
        return [Reading(*tables)]
    return _of_paths(request, source)


def _of_paths(request: SourceRequest, source: str) -> list[Reading]:
    """The readings of the request's paths, all of which `source` names."""
    if len(request.paths) == 1 and request.path.is_dir():
        return _of_folder(request)
    try:
        kind = forms.kind_of(request)
    except SplitTooLargeError:
        kind = ""
    splits: list[str] = []
    if kind == "archive":
        return _of_archives(request, source)
    if kind == "listing" and len(request.paths) == 1:
        return [_of_one_listing(request)]
    if kind == "table":
        assert isinstance(request.access, SampledAccess)
        splits = arrow_files.splits_in(
            [x for x in request.paths if str(x) not in request.access.sparse]
        )
    elif kind == "karpathy":
        splits = list(karpathy.rows_by_split(request.path, request))
    elif kind == "listing":
        splits = [
            x for path in request.paths for x in image_listings.read_plain(path, request).splits
        ]
    return [Reading(dict.fromkeys(splits or [""], source))]


def _of_archives(request: SourceRequest, source: str) -> list[Reading]:
    inner = archives.unpacked(request)
    if len(request.paths) > 1:  # a path cannot lead into all of them, so a build finds the splits
        found = folder_layout.find_dataset_files(inner) if inner.path.is_dir() else {}
        return [Reading(dict.fromkeys(found or [""], source))]
    if request.member:
        return _of_paths(inner, f"{inner.unpacked_to}/{request.member}")
    assert inner.unpacked_to
    top, warnings = inner.unpacked_to, []
    if len(only := visible(top)) == 1 and only[0].is_dir():  # the folder that was packed
        top = only[0]
        is_expected = extraction.stem_of(request.path.name).lower() == top.name.lower()
        if not (is_expected or folder_names.is_generic(top.name)) and all(
            is_image(each.name) for each in visible(top)
        ):
            warnings.append(f"'{top.name}', the only folder in {request.path}, is no class.")
    readings = _of_folder(inner.narrowed(top.parent, [top]))
    return [replace(each, warnings=(*warnings, *each.warnings)) for each in readings]


def _of_folder(request: SourceRequest) -> list[Reading]:
    root, (files, _) = request.path, request.contents
    tree = ImageTree("", list(filter(is_image, files)))
    wrappers = list(image_folders.unwrapping(tree))
    folders = [root / each.path for each in wrappers]
    while not tree.images and len(only := visible(folders[-1])) == 1 and only[0].is_dir():
        folders.append(only[0])
    requests = [request, *(request.narrowed(each.parent, [each]) for each in folders[1:])]
    readings = next(filter(None, map(_of_declared, requests)), None) or _of_containers(request)
    if not readings and not tree.images:
        if not (found := folder_layout.find_dataset_files(request)):
            others = f" It holds {some_of(doubts.each_kind_first(files)[:5])}." * bool(files)
            raise SourceError(
                f"{root} holds no images, and no listing, table or archive of any.{others}"
            )
        readings = _of_files(request, found)
    readings = readings or _of_images(request, image_folders.split_folders(wrappers, root.name))
    readings = [replace(x, warnings=(*x.warnings, *_numbered_splits(x))) for x in readings]
    paths = {name: f"{root}/{name}" for name in files if not extraction.is_archive(name)}
    paths |= {
        x: f"{root}/{x}" for x in files if x not in paths and not _is_entered(root / x, request)
    }
    return [replace(each, files={**each.files, **paths}) for each in readings]


def _numbered_splits(reading: Reading) -> Iterator[str]:
    """Warn of splits that differ only in a number, since they may be the shards of one."""
    stems = {name: name.rstrip("0123456789") for name in reading.splits}
    counts = Counter(stems.values())
    if numbered := [name for name, stem in stems.items() if counts[stem] > 1 and stem != name]:
        yield (
            f"Each of {some_of(numbered)} is a split of its own. If they are parts of one, give "
            "it a pattern as its `source`."
        )


def _is_entered(archive: Path, request: SourceRequest) -> bool:
    assert isinstance(request.access, SampledAccess)
    return request.access.has_unpacked(archive)


def _of_declared(request: SourceRequest) -> list[Reading]:
    """The reading of a folder whose own files say what its splits are, if it is one."""
    root = request.path
    if found := folder_layout.declared_files(root):
        return [Reading({x: str(found[x][0] if x else root) for x in found})]
    if repository := subsets.in_folder(request):
        wanted = request.options.subset
        name = repository.choose(wanted or repository.likeliest, root)
        found_splits = repository.splits(name, root)
        if "" in found_splits:
            return _of_paths(request.narrowed(*found_splits[""]), str(root))
        splits = dict.fromkeys(found_splits, str(root))
        if len(repository.files) == 1:
            return [Reading(splits)]
        warning = (
            f"{root} has the subsets {some_of(repository.files, 20)}. The entry reads '{name}'. "
            "For another, change `subset`."
        )
        return [Reading(splits, {"subset": name}, () if wanted else (warning,))]
    documents = [
        path
        for path in folder_layout.listing_files(request)
        if path.suffix.lower() == ".json" and json_files.kind_of(path, request) != "listing"
    ]
    if documents:
        return _of_files(request, folder_layout.one_for_each_split(documents, root))
    return []


def _of_containers(request: SourceRequest) -> list[Reading]:
    if not (paths := folder_layout.containers(request)):
        return []
    return _of_files(
        request, folder_layout.split_folders(request) or folder_layout.by_split(paths, request.path)
    )


def _of_files(request: SourceRequest, found: folder_layout.BySplit) -> list[Reading]:
    """The readings of a folder, given the files or folders in which a build finds its splits."""
    root = request.path
    if any(len(paths) > 1 for paths in found.values()) and "" not in found:
        return [Reading(dict.fromkeys(found, str(root)))]
    if paths := found.get(""):
        # More tars or tables may be added to the folder.
        is_one = len(paths) == 1 and paths[0].suffix.lower() in (".json", ".zip")
        return _of_paths(request.narrowed(root, paths), str(paths[0] if is_one else root))
    splits = {}
    warnings: list[str] = []
    for split, [path] in found.items():
        splits[split] = str(path)
        if extraction.is_archive(path.name):
            inner, *_ = _of_paths(request.narrowed(root, [path]), str(path))
            if len(inner.splits) == 1 and not inner.params:
                [splits[split]] = inner.splits.values()
                warnings += inner.warnings
    return [Reading(splits, warnings=tuple(warnings))]


def _of_one_listing(request: SourceRequest) -> Reading:
    path, found = request.path, None
    if not _is_plain(path, request):
        index = ImageIndex(walk(search_folder(path)).files)
        found = image_listings.recognise(path, request, index, ())
    found = found or image_listings.read_plain(path, request)
    return Reading(dict.fromkeys(found.splits or [""], str(path)), found.params)


def _of_images(request: SourceRequest, folders: dict[str, SplitFolder]) -> list[Reading]:
    """The readings of a tree of images: with the listings in it, and by its folders alone."""
    index = ImageIndex([])
    if tables := image_listings.tables_among(request.contents[0]):
        index = ImageIndex(request.contents[0])
    classes = {name for each in folders.values() for name in each.tree.classes}
    offers: dict[str, list[_Offer]] = {}
    evident = folder_layout.listing_files(request)
    for name in tables:
        if found := _read(request, name, index, classes, request.path / name in evident):
            for split, offer in _offers(found, name, index, folders):
                if _is_of_use(offer, folders.get(split), folders):
                    offers.setdefault(split, []).append(offer)
    chosen = {split: best for split in offers if (best := _best(offers[split], request.path))}
    by_folders = _by_folders(request, folders)
    if not chosen:
        return [by_folders]
    with_listings = _with_listings(request, chosen, folders)
    # A faulty listing is an error, but a table that was only taken for one may be left out.
    is_certain = any(each.listing.is_plain for each in chosen.values())
    return [with_listings] if is_certain else [with_listings, by_folders]


@dataclass(frozen=True)
class _Offer:
    """A listing as the source of one split."""

    listing: FoundListing
    image_folder: str | None
    """The folder above its images, relative to the top. None if they were not found."""
    params: Mapping[str, Any]
    names_split: bool = False
    """Whether the listing itself says which split its images are in."""


def _is_plain(path: Path, request: SourceRequest) -> bool:
    return folder_layout.is_metadata(path.name) or listings.is_listing(path, request)


def _read(
    request: SourceRequest, name: str, index: ImageIndex, classes: set[str], is_evident: bool
) -> FoundListing | None:
    """Describe a table if it lists images. It `is_evident` if a build would find it by itself."""
    path = request.path / name
    if folder_layout.is_metadata(name) or is_evident:
        return image_listings.read_plain(path, request, classes)
    with suppress(SourceError):  # a build would not read it either, and it is named as unread
        if path.suffix.lower() != ".json" and listings.is_listing(path, request):
            return image_listings.read_plain(path, request, classes)
    return image_listings.recognise(path, request, index, classes)


def _offers(
    found: FoundListing, name: str, index: ImageIndex, folders: Mapping[str, SplitFolder]
) -> Iterator[tuple[str, _Offer]]:
    """Yield the splits whose images a table lists. `name` is its relative name."""
    own = image_listings.split_of(name)
    top, files = None, []
    with suppress(SourceError):
        if located := index.locate(found.names, own or "train", found.path):
            top = located[0]
            files = [os.path.join(top, each) for each in located[1]]
    if top is None and (
        not found.is_plain or ("/" in name and not folder_layout.is_metadata(name))
    ):
        return
    offer = _Offer(found, top, found.params, names_split=bool(own or found.splits))
    touched = Counter(
        split
        for file in set(files)
        for split in folders
        if file.startswith(folders[split].tree.path)
    )
    is_minority = 2 * touched.total() < sum(len(folders[split].tree.images) for split in touched)
    if is_minority and not offer.names_split and all(map(str.isdecimal, found.names)):
        return  # small numbers are also the ids of other things, such as classes
    if found.splits:
        yield from ((_matching(split, folders), offer) for split in found.splits)
    elif own:
        yield _matching(own, folders), offer
    elif len(touched) > 1:
        offer = replace(offer, params={**found.params, "split_by_folder": True})
        yield from ((split, offer) for split in touched)
    elif touched or top is None:
        yield next(iter(touched), "" if "" in folders else _matching("train", folders)), offer


def _matching(split: str, folders: Mapping[str, SplitFolder]) -> str:
    """The name that the folders have for a listing's split: `valid` for `val`."""
    kind = folder_names.split_kind(split)
    alike = [name for name in folders if kind and folder_names.split_kind(name) == kind]
    return alike[0] if len(alike) == 1 else split


def _is_of_use(offer: _Offer, own: SplitFolder | None, folders: Mapping[str, SplitFolder]) -> bool:
    """Whether a listing says more than the folders do, and agrees with them."""
    listing = offer.listing
    if listing.is_plain and (listing.is_annotated or folder_layout.is_metadata(listing.path.name)):
        return True
    if own is None:  # it divides one folder into splits
        return offer.names_split
    if len(own.tree.classes) > 1:
        return False
    classes = {name for each in folders.values() for name in each.tree.classes}
    if len(classes) > 1:
        return listing.is_annotated and listing.labels <= classes
    return listing.is_annotated or listing.is_plain


def _best(offers: list[_Offer], root: Path) -> _Offer | None:
    """The one listing that is likeliest to be meant. None if several are equally likely."""

    def rank(offer: _Offer) -> tuple[int, ...]:
        path, listing = offer.listing.path, offer.listing
        is_metadata = folder_layout.is_metadata(path.name)
        return is_metadata, listing.is_annotated, listing.is_plain, offer.names_split

    best = [each for each in offers if rank(each) == max(map(rank, offers))]
    if all(each.listing.is_plain and each.listing.path.parent == root for each in best):
        folder_layout.one_for_each_split([each.listing.path for each in best], root)  # or raise
    return best[0] if len(best) == 1 else None


def _with_listings(
    request: SourceRequest, chosen: Mapping[str, _Offer], folders: Mapping[str, SplitFolder]
) -> Reading:
    """The chosen listings, and the folders of the splits that have none."""
    if "" in chosen and len(chosen) > 1:  # a list of everything, beside the lists of the splits
        whole = chosen[""]
        chosen = {split: each for split, each in chosen.items() if split}
        if whole.listing.is_annotated and not any(x.listing.is_annotated for x in chosen.values()):
            chosen = {"": whole}
    rest = {
        split: each
        for split, each in folders.items()
        if split and split not in chosen and len(folders) > 1
    }
    reading = _by_folders(request, rest)
    splits, params = dict(reading.splits), dict(reading.params)
    for split, offer in sorted(chosen.items(), key=lambda each: each[1].listing.is_annotated):
        path = offer.listing.path
        splits[split] = str(path.parent if folder_layout.is_metadata(path.name) else path)
        params |= offer.params
    tree = folders[""].tree if "" in folders else None
    if tree and len(tree.classes) > 1:
        listed = [each.listing for each in chosen.values()]
        if not any(each.is_plain and each.is_annotated for each in listed):
            # The listings give the splits, and the folders in their paths the classes.
            folder = {x.image_folder for x in chosen.values()}.pop() or ""
            params["class_level"] = tree.path.removeprefix(f"{folder}/").count("/") + 1
    if not all(each.listing.is_plain for each in chosen.values()):
        places = {split: each.image_folder for split, each in chosen.items()}
        if pattern := _image_folder(places):
            params["image_folder"] = request.path / pattern
    classes = {name for each in rest.values() for name in each.tree.classes}
    warnings = [
        f"The labels in {each.listing.path} ({some_of(foreign)}) are not the names of class "
        f"folders ({some_of(classes)}), so they become further classes."
        for each in chosen.values()
        if len(classes) > 1 and (foreign := each.listing.labels - classes)
    ]
    return Reading(splits, params, (*reading.warnings, *warnings))


def _image_folder(places: Mapping[str, str | None]) -> str | None:
    """One `image_folder` for all splits' folders, if there is one."""
    split, place = next(iter(places.items()))
    for pattern in (place, place and split and place.replace(split, "{split}")):
        if pattern and all(pattern.replace("{split}", x) == places[x] for x in places):
            return pattern
    return None


def _by_folders(request: SourceRequest, folders: Mapping[str, SplitFolder]) -> Reading:
    """The reading in which the folders below each split are classes, unless they cannot be."""
    root = request.path
    reading = Reading({split: each.source(root) for split, each in folders.items()})
    nested = [each.tree for each in folders.values() if each.tree.folders]
    if not nested or request.options.task or request.options.class_level:
        return reading
    if flat_folder.is_captioned(request):
        is_choice = any(len(tree.folders) > 1 for tree in nested)
        return replace(reading, params={"task": "retrieval"} if is_choice else {})
    if not all(tree.is_sharded for tree in nested):
        return reading
    first = nested[0]
    where = f"The folders in {root / first.path} ({some_of(first.folders)}) are taken for shards"
    if all(shared_subfolders({x: t.images for x, t in tree.folders.items()}) for tree in nested):
        warning = f"{where}, and those in them for classes. If not, change `class_level`."
        return replace(reading, params={"class_level": 2}, warnings=(warning,))
    warning = f"{where}. If they are classes, replace `task: none` with `class_level: 1`."
    return replace(reading, params={"task": "none"}, warnings=(warning,))
