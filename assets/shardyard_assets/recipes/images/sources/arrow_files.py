"""Parquet and Arrow files with the images inside, as the `datasets` library writes them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa

from shardyard_assets.inputs.listing import Input, Listing
from shardyard_assets.inputs.split_names import split_in_cell
from shardyard_assets.inputs.walking import file_input, source_file
from shardyard_assets.recipes.images.sources.columns import Columns, split_column
from shardyard_assets.recipes.images.sources.listed_images import confined_to_archive
from shardyard_assets.recipes.images.sources.request import SourceOptions, SourceRequest
from shardyard_assets.recipes.images.sources.spool import (
    Contents,
    Item,
    Spool,
    split_listing,
    split_names,
    spooled,
)
from shardyard_store.errors import SampleError, SourceError, needs_extra
from shardyard_store.formats.images.saved_dataset import map_stream

SUFFIXES = (".parquet", ".arrow", ".feather")
_BATCH_ROWS = 64


def list_samples(request: SourceRequest) -> Listing:
    inputs: list[Input] = []
    fallback_keys: list[str] = []
    splits: list[Sequence[str] | None] = []
    classes = []
    options = request.options
    for path in request.paths:
        name = path.relative_to(request.root).as_posix()
        identity = [request.access.cache.digest(source_file(path)), options.for_columns()]
        part = spooled(request, name, identity, partial(_read, path, options), again=False)
        for number, each in enumerate(part.inputs):
            inputs.append(_external_image(path, each, request) if "file" in each.fields else each)
            fallback_keys.append(f"{name.removesuffix(path.suffix)}/{number:09d}")
        splits += part.splits
        classes.append(part.facts["classes"])
        if classes[-1] != classes[0]:
            raise SourceError(
                f"{request.path} and {path} name different classes, so their labels cannot be "
                "compared. Write them again from one dataset."
            )
    whole = Spool(inputs, splits, {"classes": classes[0]})
    return split_listing(whole, fallback_keys, request, request.title)


def splits_in(paths: Sequence[Path]) -> list[str]:
    """The split names in the files' split column. From Parquet, only that column is read."""
    cells = []
    for path in paths:
        try:
            if name := split_column(_open(path)[0].names):
                batches = _open(path, [name])[1]
                values = {x for batch in batches for x in batch[name].to_pylist()}
                cells += [(name, split_in_cell(each)) for each in values]
        except (OSError, pa.ArrowException) as error:
            raise _damaged(path, error) from error
    return sorted(set(split_names(cells)) - {""})


def read_parquet(path: Path) -> pa.Table:
    try:
        schema, batches = _open(path)
        return pa.Table.from_batches(batches, schema)
    except (OSError, pa.ArrowException) as error:
        raise _damaged(path, error) from error


def _external_image(path: Path, sample: Input, request: SourceRequest) -> Input:
    """The input for a row that holds only a file name. The file is looked up on every build."""
    fields = dict(sample.fields)
    given = request.options.image_folder
    folder = request.located(given) if given else path.parent
    found = file_input(sample.key, folder, fields.pop("file"), fields, sample.origin)
    return confined_to_archive(found, request)


def _read(path: Path, options: SourceOptions) -> Contents:
    with needs_extra("build", "Reading Parquet and Arrow"):
        import datasets

    try:
        schema, batches = _open(path)
        features = datasets.Features.from_arrow_schema(schema)
    except (OSError, ValueError, pa.ArrowException) as error:
        raise _damaged(path, error) from error
    with_images = [
        name
        for name, feature in features.items()
        if isinstance(feature, datasets.Image) or _holds_bytes(schema.field(name).type)
    ]
    columns = Columns.among(schema.names, with_images, options, str(path))
    label = features.get(columns.label)
    label = label[0] if isinstance(label, list) else getattr(label, "feature", label)
    classes = label.names if isinstance(label, datasets.ClassLabel) else None
    return {"classes": classes}, _items(path, batches, columns)


def _open(path: Path, only: list[str] | None = None) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
    if path.suffix.lower() == ".parquet":
        import pyarrow.parquet

        file = pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False)
        return file.schema_arrow, file.iter_batches(_BATCH_ROWS, columns=only)
    with pa.memory_map(str(path)) as mapped:
        is_stream = mapped.read(6) != b"ARROW1"
        table = map_stream(path) if is_stream else pa.ipc.open_file(mapped).read_all()
    return table.schema, iter(table.to_batches(_BATCH_ROWS))


def _holds_bytes(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind):
        return bool(kind.get_field_index("bytes") >= 0)
    return bool(pa.types.is_binary(kind) or pa.types.is_large_binary(kind))


def _items(path: Path, batches: Iterator[pa.RecordBatch], columns: Columns) -> Iterator[Item]:
    used = dict.fromkeys(
        filter(None, (columns.image, columns.label, columns.key, columns.split, *columns.captions))
    )
    try:
        for batch in batches:
            for row in batch.select(list(used)).to_pylist():
                yield replace(_item(row, columns), split=columns.split_of(row))
    except (OSError, pa.ArrowException) as error:
        raise _damaged(path, error) from error


def _item(row: dict[str, Any], columns: Columns) -> Item:
    cell = row[columns.image]
    data, file = (cell.get("bytes"), cell.get("path")) if isinstance(cell, dict) else (cell, None)
    if isinstance(data, str):
        data, file = None, data
    own_id = row[columns.key] if columns.key else (file or "").replace("\\", "/").split("/")[-1]
    name = "" if own_id is None else str(own_id)
    try:
        fields = columns.fields(row)
    except SampleError as error:
        return Item(id=name, problem=str(error))
    if isinstance(data, bytes):
        return Item(data, fields, name)
    if file:
        return Item(None, {**fields, "file": file.replace("\\", "/")}, name)
    return Item(None, fields, name, f"its '{columns.image}' holds no encoded image")


def _damaged(path: Path, error: Exception) -> SourceError:
    return SourceError(f"{path} is truncated or damaged: {error}. Copy or download it again.")
