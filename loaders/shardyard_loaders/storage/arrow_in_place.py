"""Reading a folder written by `save_to_disk` in place. A sample's key is its row number."""

from collections.abc import Iterable, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardyard_loaders.storage.base import Storage, StorageInfo
from shardyard_loaders.storage.data_file import DataFile
from shardyard_loaders.storage.index_cache import IndexCache, Stamp, Summary, unchanged
from shardyard_loaders.storage.open_shards import Opened
from shardyard_loaders.storage.released_split import with_key
from shardyard_loaders.storage.scanning import SIZE_COLUMNS, scan_sizes
from shardyard_store.errors import UsageError
from shardyard_store.formats.images.decoding import EncodedImage
from shardyard_store.formats.images.saved_dataset import image_bytes, map_stream, open_saved_dataset
from shardyard_store.hashing import hash_json
from shardyard_store.releases.manifest import VERSION_LENGTH

_DEFAULT_COLUMNS = {"label": ("label", "labels"), "text": ("text", "caption", "captions")}


class _Shard(NamedTuple):
    file: DataFile
    columns: dict[str, pa.ChunkedArray]


class _Row:
    def __init__(self, shard: _Shard, row: int, key: str) -> None:
        self.key = key
        self._shard = shard
        self._row = row

    @property
    def shard(self) -> str:
        return self._shard.file.path

    def names(self) -> Iterable[str]:
        return self._shard.columns

    def get(self, name: str) -> Any:
        return self._shard.columns[name][self._row].as_py()

    def image_name(self) -> str:
        return "image"

    def image(self, name: str | None, exif: bool) -> EncodedImage:
        data = image_bytes(self.get(name or "image"), Path(self.shard).parent)
        return EncodedImage(data, exif=exif)


class ArrowInPlace(Storage[_Shard]):
    def __init__(self, folder: Path, arguments: dict[str, Any]) -> None:
        saved = open_saved_dataset(folder)
        self._stamps = [Stamp.of(str(file)) for file in saved.files]
        summary = IndexCache().summary(str(folder), self._stamps, _summarise, _merge)
        self._names: list[str] = summary["columns"]
        self._image_columns = saved.image_columns
        files = [[file.name, s.size] for file, s in zip(saved.files, self._stamps, strict=True)]
        roles = {}
        for role, candidates in _DEFAULT_COLUMNS.items():
            if found := [name for name in candidates if name in self._names]:
                roles[role] = found[0]
        description = StorageInfo(
            title=str(folder),
            version=hash_json([files, summary, saved.fingerprint])[:VERSION_LENGTH],
            arguments=arguments,
            roles=roles,
            classes={name: names for name in self._names if (names := saved.class_names(name))},
            folder=folder,
        )
        super().__init__(description, [0, *accumulate(summary["counts"])])

    @property
    def names(self) -> Sequence[str]:
        return self._names

    @property
    def lists_all_names(self) -> bool:
        return True

    def image_name(self) -> str:
        if "image" in self._names:
            return "image"
        if len(self._image_columns) == 1:
            return self._image_columns[0]
        raise UsageError(
            f"{self.description.title} has no column 'image', only {', '.join(self._names)}. "
            "Name the one to use with columns={'image': NAME}."
        )

    def sample(self, index: int) -> _Row:
        shard, row = self._locate(index)
        shard.file.check()  # reading the mapping of a truncated file would kill the process
        return _Row(shard, row, str(index))

    def source(self, index: int) -> str:
        return self.sample(index).shard

    def table(self, columns: Sequence[str] | None) -> pa.Table:
        shards = (self._get(number)[1] for number in range(len(self._stamps)))
        stored = pa.concat_tables(pa.table(each.columns) for each in shards)
        found = {"key": pa.array(np.arange(len(self))).cast(pa.string())}
        for role, name in self.description.roles.items():
            if not pa.types.is_nested(stored[name].type):
                found[role] = stored[name]
            elif role == "text":
                first = pc.list_slice(stored[name], 0, 1, return_fixed_size_list=True)
                found[role] = pc.list_element(first, 0)
            else:
                found["labels"] = stored[name]
        for field in stored.schema:
            if field.name not in found and not _holds_media(field.type):
                found[field.name] = stored[field.name]
        sizes = [n for n in SIZE_COLUMNS if n not in found and (columns is None or n in columns)]
        if sizes and ("image" in self._names or len(self._image_columns) == 1):
            scanned = scan_sizes(self, self.image_name(), exif=True)
            found |= {name: scanned[name] for name in sizes}
        return with_key(pa.table(found), columns)

    def stamps(self) -> Sequence[Stamp]:
        return self._stamps

    def _open(self, shard: int, page: int | None) -> Opened[_Shard]:
        stamp = self._stamps[shard]
        file = DataFile(stamp.path, stamp.size, modified=stamp.modified)
        file.check()
        table = map_stream(stamp.path)
        return Opened(_Shard(file, dict(zip(table.schema.names, table.columns, strict=True))))


def _holds_media(kind: pa.DataType) -> bool:
    return bool(pa.types.is_nested(kind) or kind in (pa.binary(), pa.large_binary()))


def _summarise(stamp: Stamp) -> Summary:
    with unchanged(stamp):
        table = map_stream(stamp.path)
    return {"count": len(table), "columns": table.schema.names}


def _merge(summaries: list[Summary]) -> Summary:
    columns = summaries[0]["columns"] if summaries else []
    return {"counts": [summary["count"] for summary in summaries], "columns": columns}
