"""Recognising the form of a source, and calling the reader for that form."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path

from shardyard_assets.inputs.listing import Listing
from shardyard_assets.inputs.split_names import choose_split
from shardyard_assets.inputs.walking import is_image, normalize_name, require_distinct
from shardyard_assets.messages import some_of
from shardyard_assets.recipes.images.sources import (
    archives,
    arrow_files,
    class_folders,
    coco,
    doubts,
    extraction,
    flat_folder,
    folder_layout,
    json_files,
    karpathy,
    listings,
    sidecars,
    subsets,
    tars,
    url_tables,
)
from shardyard_assets.recipes.images.sources.class_names import (
    CLASSES_FILE,
    COUNT_FILE,
    TEMPLATES_FILE,
    TYPE_FILE,
    with_class_files,
)
from shardyard_assets.recipes.images.sources.python import (
    clip_benchmark_names,
    torchvision_names,
    user_code,
)
from shardyard_assets.recipes.images.sources.request import SourceRequest
from shardyard_assets.recipes.images.sources.sampled_access import SampledAccess
from shardyard_assets.spilling.containers import SpillDict, SpillList
from shardyard_store.errors import SourceError
from shardyard_store.formats.images.saved_dataset import is_saved_dataset
from shardyard_store.io.lfs import refuse_pointer

Form = Callable[[SourceRequest], Listing]

_BY_SCHEME: dict[str, Form] = {
    "python": user_code.list_samples,
    "torchvision": torchvision_names.list_samples,
    "clip_benchmark": clip_benchmark_names.list_samples,
}
_BY_KIND: dict[str, Form] = {
    "listing": listings.list_samples,
    "coco": coco.list_samples,
    "objects": coco.list_samples,  # which says that it has no captions
    "karpathy": karpathy.list_samples,
    "table": arrow_files.list_samples,
    "tar": tars.list_samples,
}
CLIP_BENCHMARK_FILES = (CLASSES_FILE, TEMPLATES_FILE, TYPE_FILE, COUNT_FILE)


def python_form(source: str) -> Form | None:
    """The reader for a source such as `python:` or `torchvision:`; None for a source of files."""
    scheme, colon, _ = source.partition(":")
    return _BY_SCHEME.get(scheme) if colon else None


def list_files(request: SourceRequest) -> Listing:
    if request.options.url_column:
        return _list_urls(request)
    if len(request.paths) == 1 and request.path.is_dir():
        return _list_folder(request)
    kind = kind_of(request)
    if kind == "images":
        return _list_images(request)
    require_distinct(request.paths)
    if kind == "archive":
        return _list_archives(request)
    read = request
    if isinstance(request.access, SampledAccess) and kind in ("table", "tar"):
        is_divided = kind == "table" and bool(arrow_files.splits_in(request.paths[:1]))
        paths = request.access.first_files(request.split, request.paths, all_or_none=is_divided)
        read = request.narrowed(request.root, paths)
    listing = with_class_files(_BY_KIND[kind](read), request.path.parent, request.text)
    if kind not in ("table", "tar"):
        listing = _with_warnings(listing, doubts.unused_key_column(request))
    return _with_warnings(listing, doubts.joined_files(request, listing))


def kind_of(request: SourceRequest) -> str:
    """The kind shared by all the request's files: a key of `_BY_KIND`, `archive` or `images`."""
    paths = request.paths
    if any(is_image(path.name) or path.is_dir() for path in paths):
        return "images"
    if isinstance(request.access, SampledAccess):
        request.access.require_content(request.path)
    kinds = {_kind_of_file(path, request): path for path in paths}
    if len(kinds) > 1:
        first, second, *_ = kinds.values()
        raise SourceError(f"{first} and {second} are of different kinds. Narrow the pattern.")
    [kind] = kinds
    is_webdataset = kind == "archive" and not request.member and archives.are_webdataset(request)
    return "tar" if is_webdataset else kind


def _kind_of_file(path: Path, request: SourceRequest) -> str:
    refuse_pointer(path)
    suffix = path.suffix.lower()
    if suffix == ".json":
        return json_files.kind_of(path, request)
    if suffix in (*listings.SUFFIXES, ".txt", ".tab") or path.name.lower() == "metadata.parquet":
        return "listing"
    if suffix in arrow_files.SUFFIXES:
        return "table"
    if extraction.is_archive(path.name):
        return "archive"
    raise SourceError(
        f"{path} is not in a form that the `images` recipe reads: a folder, CSV, TSV, JSON, JSON "
        "Lines, Parquet, Arrow, tar or zip. Save a spreadsheet as CSV."
    )


def _list_urls(request: SourceRequest) -> Listing:
    listing = url_tables.list_samples(request)
    names = sorted(set(request.contents[0]).difference(listing.passed_over))
    tables = request.narrowed(request.folder, [request.folder / name for name in names])
    return _with_warnings(listing, doubts.joined_files(tables, listing))


def _list_archives(request: SourceRequest) -> Listing:
    inner = archives.unpacked(request)
    with inner.naming_archive():
        listing = list_files(inner)
    return replace(listing, warnings=list(map(inner.shown, listing.warnings)))


def _list_folder(request: SourceRequest) -> Listing:
    root = request.path
    if found := folder_layout.declared_files(root):
        return _list_split(request, found)
    if repository := subsets.in_folder(request):
        return _list_subset(request, repository)
    if not (found := folder_layout.find_dataset_files(request)):
        return _list_images(request)
    if not request.pick_split and found == folder_layout.split_folders(request):
        names = {split: paths[0].name for split, paths in found.items()}
        if list(names.values()) == [root.name]:
            raise SourceError(
                f"{root} wraps another folder named '{root.name}', which is no class. Give the "
                f"split '{request.split}' the `source` {request.source.location}/{root.name}."
            )
        fix = f"end `source` with /{{split}} and set `splits: [{', '.join(found)}]`"
        if any(split != name for split, name in names.items()):
            fix = "give each split its own `source`, as `shardyard init` does"
        raise SourceError(
            f"The folders in {root} look like splits, not classes: {some_of(names.values())}. "
            f"In the catalog, {fix}."
        )
    return _list_split(request, found)


def _list_subset(request: SourceRequest, repository: subsets.Subsets) -> Listing:
    root, wanted = request.path, request.options.subset
    name = repository.choose(wanted, root)
    splits = repository.splits(name, root)
    where = f"The subset '{name}' of {root}" if wanted or len(repository.files) > 1 else root
    chosen = splits[choose_split(request.split, splits, where)]
    options = request.options.model_copy(update={"subset": None})
    inner = replace(request, options=options).narrowed(*chosen)
    listing = list_files(inner)
    if len(repository.files) == len(splits) == 1 and inner.root == root:
        listing = _with_unused_files(listing, request, inner.paths)
    listing = replace(listing, facts={**listing.facts, "subset": name})
    return _with_warnings(listing, repository.warnings(wanted, root))


def _list_split(request: SourceRequest, found: folder_layout.BySplit) -> Listing:
    root = request.path
    paths = found[choose_split(request.split, found, root)]
    inner = request.narrowed(root if paths[0].is_relative_to(root) else paths[0].parent, paths)
    listing = list_files(inner)
    if len(found) > 1 or inner.root != root or is_saved_dataset(root):
        return listing
    return _with_unused_files(listing, request, paths)


def _with_unused_files(listing: Listing, request: SourceRequest, paths: Sequence[Path]) -> Listing:
    """Report the files in the folder that no listing refers to, so none is dropped silently."""
    if listing.facts.get("has_other_splits") or paths[0].is_dir():
        return listing
    read = chain((each.file.path for each in listing.inputs if each.file), map(str, paths))
    used = SpillDict((path, None) for path in read)
    unused = (
        normalize_name(name)
        for name in request.contents[0]
        if f"{request.path}/{name}" not in used and name not in CLIP_BENCHMARK_FILES
    )
    return replace(listing, passed_over=SpillList(chain(listing.passed_over, unused)))


def _list_images(request: SourceRequest) -> Listing:
    task, level = request.options.task, request.options.class_level
    images = request.images
    tops = {name.partition("/")[0].lower() for name in images if "/" in name}
    if task in ("retrieval", "none") or not tops:
        listing = flat_folder.list_samples(request)
    elif level:
        listing = class_folders.list_samples(request, level)
    elif tops == {"images"} and task and any(name.count("/") > 1 for name in images):
        listing = class_folders.list_samples(request, 2)
    elif tops == {"images"} or (not task and flat_folder.is_captioned(request)):
        listing = flat_folder.list_samples(request)
    else:
        listing = class_folders.list_samples(request)
    listing = doubts.with_unused_label_column(
        listing, sidecars.with_json_files(listing, request), request
    )
    listing = _with_warnings(listing, doubts.unused_key_column(request))
    return _with_warnings(listing, doubts.unread_tables(request, listing))


def _with_warnings(listing: Listing, warnings: Iterable[str]) -> Listing:
    return replace(listing, warnings=[*listing.warnings, *warnings])
