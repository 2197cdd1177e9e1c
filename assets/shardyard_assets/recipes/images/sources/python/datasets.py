"""Listing any Python dataset. Its content is known only by running it, so every build runs it."""

import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from itertools import count
from pathlib import Path
from typing import Any

from PIL import Image, ImageFile

from shardyard_assets.inputs.listing import Listing
from shardyard_assets.recipes.images.sources.class_names import template_problem
from shardyard_assets.recipes.images.sources.columns import Columns
from shardyard_assets.recipes.images.sources.labels import as_label, to_python
from shardyard_assets.recipes.images.sources.python.values import as_source_image, iterate, names_of
from shardyard_assets.recipes.images.sources.request import SourceRequest
from shardyard_assets.recipes.images.sources.spool import Contents, Item, split_listing, spooled
from shardyard_assets.spilling.containers import SpillDict, SpillList
from shardyard_assets.user_code.references import describe_error
from shardyard_store.errors import SampleError, ShardyardError, SourceError


def list_dataset(request: SourceRequest, make: Callable[[], Any], *, again: bool = True) -> Listing:
    """List the dataset that `make` returns. With `again=False`, reuse an earlier run's result."""
    title, options = request.source.source, request.options

    def read() -> Contents:
        with _running(request, ""):
            dataset = make()
            facts = _facts(dataset, request)
        return facts, _items(dataset, request)

    identity = [title, request.split, options.dataset_root, options.for_columns()]
    with redirect_stdout(sys.stderr):  # a dataset's prints must not corrupt the `--json` output
        spool = spooled(request, title, identity, read, again=again)
    labels = SpillList(each.fields.get("label") for each in spool.inputs)
    sentences = SpillDict((x, None) for x in labels if isinstance(x, str) and " " in x)
    if not options.task and not spool.facts["classes"] and 2 * len(sentences) > len(labels) > 1:
        raise SourceError(
            f"{title} gives texts such as '{min(sentences)}', which may be captions or class "
            "names. Set `task` in the dataset's `params` to retrieval or classification."
        )
    fallback_keys = (f"{number:09d}" for number in range(len(labels)))
    return split_listing(spool, fallback_keys, request, title)


def leave_files_unread(dataset: Any) -> Any:
    """Make a torchvision dataset yield file paths, so that the original bytes are kept."""
    if callable(getattr(dataset, "loader", None)) and not getattr(dataset, "transform", None):
        dataset.loader = os.path.abspath
    return dataset


@contextmanager
def _running(request: SourceRequest, where: str) -> Iterator[None]:
    try:
        yield
    except ShardyardError:
        raise
    except Exception as error:
        cause = describe_error(error, request.source.base)
        raise SourceError(f"{request.source.source} failed{where}: {cause}.") from error


def _facts(dataset: Any, request: SourceRequest) -> dict[str, Any]:
    classes, templates = names_of(dataset, "classes"), names_of(dataset, "templates")
    if not classes and isinstance(features := getattr(dataset, "features", None), Mapping):
        label = features.get(_columns(features, request).label)  # a Hugging Face dataset
        classes = names_of(getattr(label, "feature", label), "names")
    for template in templates:
        if problem := template_problem(template):
            raise SourceError(f"{request.source.source}: {problem}.")
    return {"classes": classes or None, "templates": templates or None}


def _items(dataset: Any, request: SourceRequest) -> Iterator[Item]:
    with _running(request, ""):
        values = iterate(dataset)
    end = object()
    for number in count():
        with _running(request, f" at row {number}"):
            if (value := next(values, end)) is end:
                return
            item = _item(value, request)
        yield item


def _columns(row: Mapping[str, Any], request: SourceRequest) -> Columns:
    with_images = [name for name, value in row.items() if isinstance(value, Image.Image | bytes)]
    return Columns.among(list(row), with_images, request.options, request.source.source)


def _item(value: Any, request: SourceRequest) -> Item:
    name, split, id_column = "", None, None
    try:
        if isinstance(value, Mapping):
            columns = _columns(value, request)
            if (id_column := columns.key) and value[id_column] is not None:
                name = str(to_python(value[id_column]))
            split = columns.split_of(value)
            image, fields = value[columns.image], columns.fields(value)
        elif not isinstance(value, tuple | list):
            image, fields = value, {}
        elif len(value) == 2:
            image, fields = value[0], _target(to_python(value[1]), request.options.task)
        else:
            raise SourceError(
                f"{request.source.source} gives {len(value)} values a sample. Give an image, an "
                "(image, label or captions) pair, or a dict."
            )
        image = _bytes_or_path(image, request)
        return Item(image, fields, name, split=split, id_column=id_column)
    except SampleError as error:
        return Item(id=name, problem=str(error), split=split)


def _target(target: Any, task: str | None) -> dict[str, Any]:
    if target is None or task == "none":
        return {}
    values = target if isinstance(target, list) else [target]
    are_texts = all(isinstance(each, str) for each in values)
    if task == "retrieval" or (not task and isinstance(target, list) and target and are_texts):
        if not are_texts:
            raise SampleError(f"its captions {target!r:.60} are not text")
        return {"captions": values}
    if isinstance(target, list) and (len(target) != 1 or task == "multilabel"):
        return {"labels": list(map(as_label, target))}
    return {"label": as_label(values[0])}


def _bytes_or_path(value: Any, request: SourceRequest) -> bytes | Path:
    # An image that Pillow has not decoded yet is unmodified, so its file's bytes can be used.
    is_untouched = isinstance(value, ImageFile.ImageFile) and value.tile and not value.tell()
    if is_untouched and os.path.isfile(value.filename or ""):
        return Path(value.filename).read_bytes()
    # The converter's options have no such parameter.
    has_range, base = bool(getattr(request.options, "pixel_range", None)), request.source.base
    image = as_source_image(value, has_pixel_range=has_range)
    if isinstance(image, Path):
        return image.absolute() if image.exists() and not (base / image).exists() else base / image
    return image
