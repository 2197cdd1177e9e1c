"""Recognising the form of a source, and calling the reader for that form."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from shardyard_assets.inputs.listing import Listing
from shardyard_assets.inputs.split_names import choose_split
from shardyard_assets.inputs.walking import is_image, normalize_name, require_distinct
from shardyard_assets.recipes.images.sources import (
    archives,
    arrow_files,
    class_folders,
    clip_benchmark_names,
    coco,
    extraction,
    flat_folder,
    folder_layout,
    json_files,
    karpathy,
    listings,
    python_code,
    tars,
    torchvision_names,
)
from shardyard_assets.recipes.images.sources.class_names import (
    CLASSES_FILE,
    COUNT_FILE,
    TEMPLATES_FILE,
    TYPE_FILE,
    with_class_files,
)
from shardyard_assets.recipes.images.sources.request import SourceRequest
from shardyard_store.errors import SourceError
from shardyard_store.formats.images.saved_dataset import is_saved_dataset

Form = Callable[[SourceRequest], Listing]

_BY_SCHEME: dict[str, Form] = {
    "python": python_code.list_samples,
    "torchvision": torchvision_names.list_samples,
    "clip_benchmark": clip_benchmark_names.list_samples,
}
_BY_KIND: dict[str, Form] = {
    "listing": listings.list_samples,
    "coco": coco.list_samples,
    "karpathy": karpathy.list_samples,
    "table": arrow_files.list_samples,
    "tar": tars.list_samples,
}
_CLIP_BENCHMARK_FILES = (CLASSES_FILE, TEMPLATES_FILE, TYPE_FILE, COUNT_FILE)


def python_form(source: str) -> Form | None:
    """The reader for a source such as `python:` or `torchvision:`; None for a source of files."""
    scheme, colon, _ = source.partition(":")
    return _BY_SCHEME.get(scheme) if colon else None


def list_files(request: SourceRequest) -> Listing:
    if len(request.paths) == 1 and request.path.is_dir():
        return _list_folder(request)
    kind = kind_of(request)
    if kind == "images":
        return _list_images(request)
    require_distinct(request.paths)
    if kind == "archive":
        return list_files(archives.unpacked(request))
    return with_class_files(_BY_KIND[kind](request), request.path.parent, request.text)


def kind_of(request: SourceRequest) -> str:
    """The kind shared by all the request's files: a key of `_BY_KIND`, `archive` or `images`."""
    paths = request.paths
    if any(is_image(path.name) or path.is_dir() for path in paths):
        return "images"
    kinds = {_kind_of_file(path, request): path for path in paths}
    if len(kinds) > 1:
        first, second, *_ = kinds.values()
        raise SourceError(f"{first} and {second} are of different kinds. Narrow the pattern.")
    [kind] = kinds
    return "tar" if kind == "archive" and archives.are_webdataset(request) else kind


def _kind_of_file(path: Path, request: SourceRequest) -> str:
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


def _list_folder(request: SourceRequest) -> Listing:
    root = request.path
    if not (found := folder_layout.find_dataset_files(request)):
        return _list_images(request)
    is_saved_dict = (root / "dataset_dict.json").exists()
    if not request.pick_split and found == folder_layout.split_folders(root) and not is_saved_dict:
        raise SourceError(
            f"The folders in {root} look like splits, not classes. In the catalog, end `source` "
            f"with /{{split}} and set `splits: [{', '.join(found)}]`."
        )
    paths = found[choose_split(request.split, found, root)]
    inner = request.narrowed(root if paths[0].is_relative_to(root) else paths[0].parent, paths)
    listing = list_files(inner)
    is_shared = len(found) > 1 or listing.facts.get("has_other_splits") or inner.root != root
    if is_shared or paths[0].is_dir() or is_saved_dataset(root):
        return listing
    # Report the files in the folder that no listing refers to, so that none is dropped silently.
    used = {each.file.path for each in listing.inputs if each.file} | set(map(str, paths))
    unused = [
        normalize_name(name)
        for name in request.contents[0]
        if f"{root}/{name}" not in used and name not in _CLIP_BENCHMARK_FILES
    ]
    return replace(listing, passed_over=[*listing.passed_over, *unused])


def _list_images(request: SourceRequest) -> Listing:
    task = request.options.task
    images = list(filter(is_image, request.contents[0]))
    tops = {name.partition("/")[0].lower() for name in images if "/" in name}
    is_flat = tops <= {"images"} or task in ("retrieval", "none")
    if is_flat or (not task and 2 * len(flat_folder.caption_files(request)) > len(images)):
        return flat_folder.list_samples(request)
    return class_folders.list_samples(request)
