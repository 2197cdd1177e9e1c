"""Reading a folder written by `save_to_disk` in place. A sample's key is its row number."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from shardyard_loaders.storage.base import Storage, StorageInfo
from shardyard_loaders.storage.data_file import DataFile
from shardyard_loaders.storage.index_cache import IndexCache, Stamp, Summary, unchanged
from shardyard_store.errors import UsageError, nearest_hint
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
        super().__init__(description, summary["counts"])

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

    def table(self, columns: Sequence[str]) -> pa.Table:
        if missing := [name for name in columns if name not in self._names]:
            hint = nearest_hint(missing[0], self._names)
            raise UsageError(f"{self.description.title} has no column '{missing[0]}'. {hint}")
        shards = map(self._shard, range(len(self._stamps)))
        return pa.concat_tables(pa.table({n: each.columns[n] for n in columns}) for each in shards)

    def _open(self, shard: int) -> _Shard:
        stamp = self._stamps[shard]
        file = DataFile(stamp.path, stamp.size, modified=stamp.modified)
        file.check()
        table = map_stream(stamp.path)
        return _Shard(file, dict(zip(table.schema.names, table.columns, strict=True)))


def _summarise(stamp: Stamp) -> Summary:
    with unchanged(stamp):
        table = map_stream(stamp.path)
    return {"count": len(table), "columns": table.schema.names}


def _merge(summaries: list[Summary]) -> Summary:
    columns = summaries[0]["columns"] if summaries else []
    return {"counts": [summary["count"] for summary in summaries], "columns": columns}
