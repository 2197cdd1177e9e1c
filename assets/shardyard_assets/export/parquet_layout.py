"""Export records as Parquet: a file for each shard, with a row for each sample."""

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from shardyard_assets.export.context import ExportContext
from shardyard_assets.export.hub_config import remove_config, write_config
from shardyard_assets.export.output_folder import draft_folder
from shardyard_store.errors import UsageError
from shardyard_store.formats.records.arrow_file import RECORDS_FILE, flat_values
from shardyard_store.formats.records.fields import (
    BFLOAT16,
    BYTES,
    TEXT,
    Field,
    Fields,
    fields_from_json,
)
from shardyard_store.io.arrow import map_table
from shardyard_store.releases.released_shards import ReleasedShard, read_verified, shards_of
from shardyard_store.releases.sample_table import common_schema, conform
from shardyard_store.releases.shards import SAMPLE_TABLE
from shardyard_store.releases.views import ROW, superseded_fields

_FOLDER = "parquet"
_RELEASE_KEY = b"shardyard_release"
_GROUP_BYTES = 32 << 20


def export_parquet(export: ExportContext) -> list[str]:
    export.refuse_links()
    advice: list[str] = []
    with parquet_files(export, advice):
        pass
    return advice


@contextmanager
def parquet_files(export: ExportContext, advice: list[str]) -> Iterator[None]:
    """Draft the files, and move them into place if the block succeeds. Hints go to `advice`."""
    release, target = export.release, export.folder / _FOLDER
    _require_replaceable(target)
    by_split = {split: shards_of(release, split) for split in release.manifest.splits}
    everything = [shard for shards in by_split.values() for shard in shards if shard.shard.samples]
    schema = common_schema(release.dataset.folder.map(ReleasedShard.schema, everything))
    fields = fields_from_json(release.manifest.tables.get("fields", {}))
    hidden = superseded_fields(release.manifest.view_columns, fields)
    files: dict[str, list[str]] = {split: [] for split in by_split}
    with draft_folder(export.folder, by_split) as drafts:
        (drafts / _FOLDER).mkdir()
        for split, shards in by_split.items():
            for shard in shards:
                if shard.shard.samples:
                    stem = f"{_FOLDER}/{split}-{len(files[split]):05d}"
                    rows = _rows(shard, schema, fields, hidden)
                    _write(rows, drafts / f"{stem}.parquet", release.ref)
                    _copy_own_files(shard, drafts / stem)
                    files[split].append(f"{stem}.parquet")
                export.advance(1)
        yield
        remove_config(export.folder)
        if os.path.lexists(target):
            shutil.move(target, drafts / "replaced")
        (drafts / _FOLDER).rename(target)
        advice += write_config(export.folder, drafts, files)


def _require_replaceable(folder: Path) -> None:
    """Refuse a folder that holds anything but an earlier export, since it is replaced whole."""
    for path in sorted(folder.iterdir()) if folder.is_dir() else [folder]:
        table = path.with_name(f"{path.name.removesuffix('.parquet')}.parquet")
        with suppress(OSError, pa.ArrowException):
            if path != folder and _RELEASE_KEY in (pq.read_schema(table).metadata or {}):
                continue
        if os.path.lexists(path) and not path.name.startswith("."):
            raise UsageError(f"{path} exists, and no export wrote it. Export to another folder.")


def _copy_own_files(shard: ReleasedShard, folder: Path) -> None:
    """Copy the files of a user's recipe, which only that recipe can read."""
    base = shard.base
    for name in (
        () if RECORDS_FILE in base.shard.files else base.shard.files.keys() - {SAMPLE_TABLE}
    ):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        base.file(name).copy_to(folder / name)


def _write(tables: Iterator[pa.Table], path: Path, ref: str) -> None:
    first = next(tables)
    with pq.ParquetWriter(path, first.schema.with_metadata({_RELEASE_KEY: ref})) as writer:
        writer.write_table(first)
        for table in tables:
            writer.write_table(table)


def _rows(
    shard: ReleasedShard, schema: pa.Schema, fields: Fields, hidden: Sequence[str]
) -> Iterator[pa.Table]:
    """Yield a shard's sample table with its records' fields, some megabytes at a time."""
    table = conform(shard.table(read_verified), schema)
    if RECORDS_FILE not in shard.base.shard.files:
        yield table
        return
    selection = shard.selection(read_verified)
    replaced = [] if selection is None else [name.lower() for name in selection.column_names]
    replaced += hidden
    with shard.base.file(RECORDS_FILE).on_disk() as path:
        records = map_table(path)
        step = max(1, _GROUP_BYTES * len(records) // max(1, records.nbytes))
        names = dict.fromkeys([*records.column_names[1:], *fields])
        names = {name: None for name in names if name.lower() not in replaced}
        table = table.drop_columns([name for name in names if name in table.column_names])
        rows = np.arange(len(table)) if selection is None else selection[ROW].to_numpy()
        for start in range(0, len(records), step):
            low, high = rows.searchsorted([start, start + step])
            if low < high:
                part = table[low:high]
                taken = records[start : start + step].take(rows[low:high] - start)
                for name in names:
                    part = part.append_column(name, _nested(taken, name, fields.get(name)))
                yield part


def _nested(records: pa.Table, name: str, field: Field | None) -> pa.Array:
    """Return a field, with its arrays, which are stored flat with a shape, as lists of lists."""
    if field and name not in records.column_names:  # such as the labels of a test split
        return pa.nulls(len(records), _nested_type(field))
    array = records[name].combine_chunks()
    if not pa.types.is_struct(array.type):
        return array
    values = pc.list_flatten(flat_values(records, name)).combine_chunks()
    values = values.cast(pa.bool_()) if field and field.dtype == "bool" else values
    shapes = array.field("shape").flatten().to_numpy().reshape(len(array), -1)
    for axis in reversed(range(shapes.shape[1])):
        lengths = np.repeat(shapes[:, axis], shapes[:, :axis].prod(axis=1))
        offsets = np.concatenate([[0], lengths.cumsum()]).astype(np.int64)
        values = pa.LargeListArray.from_arrays(offsets, values)
    return values


def _nested_type(field: Field) -> pa.DataType:
    named = {TEXT: pa.large_string(), BYTES: pa.large_binary(), BFLOAT16: pa.float32()}
    kind = named.get(field.dtype) or pa.from_numpy_dtype(np.dtype(field.dtype))
    for _ in field.shape:
        kind = pa.large_list(kind)
    return kind
