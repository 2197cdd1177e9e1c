"""Parquet and Arrow files with the images inside, as the `datasets` library writes them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import pyarrow as pa

from shardyard_assets.inputs.listing import Input, Listing, SourceFile
from shardyard_assets.inputs.source_cache import require_unchanged
from shardyard_assets.inputs.split_names import split_in_cell
from shardyard_assets.inputs.walking import file_input, source_file
from shardyard_assets.recipes.images.sources.columns import (
    Columns,
    split_column,
)
from shardyard_assets.recipes.images.sources.image_cells import (
    NotAnImageError,
    hold_images,
    image_in,
)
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
from shardyard_assets.spilling.containers import SpillList
from shardyard_store.errors import SampleError, SourceError, needs_extra
from shardyard_store.formats.images.saved_dataset import map_stream

SUFFIXES = (".parquet", ".arrow", ".feather")
_BATCH_ROWS = 64


def list_samples(request: SourceRequest) -> Listing:
    inputs: SpillList[Input] = SpillList()
    fallback_keys: SpillList[str] = SpillList()
    splits: SpillList[Sequence[str] | None] = SpillList()
    classes, columns = [], []
    options = request.options
    for path in request.paths:
        name = path.relative_to(request.root).as_posix()
        digest = request.access.cache.digest(file := source_file(path))
        read = partial(_read, file, digest, options)
        part = spooled(request, name, [digest, options.for_columns()], read, again=False)
        inputs.extend(_with_external_images(path, part.inputs, request))
        stem = name.removesuffix(path.suffix)
        fallback_keys.extend(f"{stem}/{number:09d}" for number in range(len(part.inputs)))
        splits.extend(part.splits)
        classes.append(part.facts["classes"])
        columns.append(part.facts.get("columns", {}))
        if classes[-1] != classes[0]:
            raise SourceError(
                f"{request.path} and {path} name different classes, so their labels cannot be "
                "compared. Write them again from one dataset."
            )
    whole = Spool(inputs, splits, {"classes": classes[0], "columns": columns})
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


def first_rows(path: Path) -> list[dict[str, Any]]:
    try:
        return list(islice(_rows(path, _open(path)[1]), _BATCH_ROWS))
    except (OSError, pa.ArrowException) as error:
        raise _damaged(path, error) from error


def read_parquet(path: Path) -> tuple[list[str], Iterator[dict[str, Any]]]:
    """The column names, and the rows."""
    try:
        schema, batches = _open(path)
        return schema.names, _rows(path, batches)
    except (OSError, pa.ArrowException) as error:
        raise _damaged(path, error) from error


def _with_external_images(
    path: Path, inputs: Sequence[Input], request: SourceRequest
) -> Iterable[Input]:
    """Find the files of the rows that hold only a name. They are looked up on every build."""
    names = SpillList(each.fields["file"] for each in inputs if "file" in each.fields)
    if not names:
        return inputs
    folders = [top / name for top in (path.parent, path.parent.parent) for name in ("", "images")]
    if given := request.options.image_folder:
        folders = [request.located(given)]
    probes = names[:: len(names) // _BATCH_ROWS + 1]
    folder = max(folders, key=lambda x: sum(bool(file_input("", x, n, {}).file) for n in probes))

    def found(sample: Input) -> Input:
        fields = dict(sample.fields)
        located = file_input(sample.key, folder, fields.pop("file"), fields, sample.origin)
        return confined_to_archive(located._replace(locator=sample.locator), request)

    return (found(each) if "file" in each.fields else each for each in inputs)


def _read(file: SourceFile, digest: str, options: SourceOptions) -> Contents:
    path = Path(file.path)
    with needs_extra("build", "Reading Parquet and Arrow"):
        import datasets

    try:
        schema, batches = _open(path)
        features = datasets.Features.from_arrow_schema(schema)
        rows = _rows(path, batches)
    except (OSError, ValueError, pa.ArrowException) as error:
        raise _damaged(path, error) from error
    first = list(islice(rows, _BATCH_ROWS))
    with_images = [
        name
        for name, feature in features.items()
        if isinstance(feature, datasets.Image) or _holds_bytes(schema.field(name).type)
    ] or [name for name in schema.names if hold_images([row[name] for row in first])]
    columns = Columns.among(schema.names, with_images, options, str(path))
    label = features.get(columns.label)
    label = label[0] if isinstance(label, list) else getattr(label, "feature", label)
    classes = label.names if isinstance(label, datasets.ClassLabel) else None

    def items() -> Iterator[Item]:
        yield from _items(path, chain(first, rows), columns)
        require_unchanged(file, digest)  # the spool is kept under that hash

    return {"classes": classes, "columns": columns.params}, items()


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
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        return _holds_bytes(kind.value_type)
    if pa.types.is_struct(kind):
        return bool(kind.get_field_index("bytes") >= 0)
    return bool(pa.types.is_binary(kind) or pa.types.is_large_binary(kind))


def _rows(path: Path, batches: Iterator[pa.RecordBatch]) -> Iterator[dict[str, Any]]:
    try:
        for batch in batches:
            yield from batch.to_pylist()
    except (OSError, pa.ArrowException) as error:
        raise _damaged(path, error) from error
    except (ValueError, OverflowError) as error:  # such as a date beyond Python's range
        raise SourceError(f"{path} has a value that cannot be read: {error}.") from error


def _items(path: Path, rows: Iterable[dict[str, Any]], columns: Columns) -> Iterator[Item]:
    """Yield an item for each row. A file in which no row has an image is an error."""
    cause, has_images = "", False
    for row in rows:
        try:
            (data, file), problem = image_in(row[columns.image]), ""
            has_images = True
        except NotAnImageError as error:
            data, file, problem = None, "", f"its '{columns.image}' {error}"
            cause = cause or problem
        item = _item(row, columns, data, file.replace("\\", "/"))
        yield replace(item, problem=item.problem or problem, split=columns.split_of(row))
    if cause and not has_images:
        advice = (
            "To download them, name the column as `url_column` in `params`"
            if "URL" in cause
            else ""
        )
        raise SourceError(
            f"No row of {path} has an image that can be read. In the first, {cause}. "
            f"{advice or 'Write one image in each row, or name another `image_column`'}."
        )


def _item(row: dict[str, Any], columns: Columns, data: bytes | None, file: str) -> Item:
    own_id = row[columns.key] if columns.key else file.rpartition("/")[2]
    name = "" if own_id is None else str(own_id)
    try:
        fields = columns.fields(row)
    except SampleError as error:
        return Item(id=name, problem=str(error))
    if data is None and file:
        fields["file"] = file
    return Item(data, fields, name, id_column=columns.key)


def _damaged(path: Path, error: Exception) -> SourceError:
    return SourceError(f"{path} is truncated or damaged: {error}. Copy or download it again.")
