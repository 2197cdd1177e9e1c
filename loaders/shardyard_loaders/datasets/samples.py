"""The samples of any WebDataset tar, as undecoded bytes."""

from collections.abc import Iterable, Sequence
from typing import Any

from shardyard_loaders.arguments import check_callable
from shardyard_loaders.cache import Range
from shardyard_loaders.datasets.base import Dataset
from shardyard_loaders.datasets.collate import collate
from shardyard_loaders.datasets.reader import Batch, DatasetInfo, Identity, Request
from shardyard_loaders.datasets.stored import StoredReader
from shardyard_loaders.datasets.transforms import ItemTransform, isolated_generators, transform_item
from shardyard_loaders.datasets.wrappers.mapping import Mapped
from shardyard_loaders.datasets.wrappers.view import (
    ViewField,
    view_fields,
    viewed,
)
from shardyard_loaders.storage.base import LazySample
from shardyard_loaders.storage.opening import Data, Location, open_storage
from shardyard_loaders.storage.tars.base import TarStorage
from shardyard_loaders.workers.buffers import Buffers
from shardyard_store.errors import UsageError
from shardyard_store.releases.views import ROLE_MEMBERS


class Samples(Dataset):
    """The members of WebDataset tars, in place or in a release.

    A batch has `key`, and for each lower-case suffix a list of bytes, with None for a sample that
    lacks the member.

    Args:
        data: A REF. Or, as a `Path` or with a slash, a folder, tar, glob or `{000..009}` range.
        limit: Use only the first `limit` samples.
        transform: Takes a dict of `key` and one sample's members, and returns a dict. Its numbers,
            arrays and tensors are stacked. It may raise SampleError for `on_error` to handle.
        columns: Columns of a view to put into the batches. Its `text` and `label` are always there,
            as the members `txt` and `cls`.
    """

    def __init__(
        self,
        data: Data,
        split: str | None = None,
        *,
        store: Location | None = None,
        limit: int | None = None,
        transform: ItemTransform | None = None,
        columns: Sequence[str] | None = None,
    ) -> None:
        check_callable("transform", transform)
        storage = open_storage(data, split, store)
        description = storage.description
        if not isinstance(storage, TarStorage):
            raise UsageError(
                f"{description.title} holds Arrow files, not tars. Read it with Images."
            )
        self.passed_over = description.passed_over
        """The number of tar members that belong to no sample, such as folders and hidden files."""
        fields = view_fields(storage.split, columns)
        for role, suffix in ROLE_MEMBERS.items():
            if role in fields:
                fields[suffix] = ViewField(role, _as_member)
                if role not in (columns or ()):
                    del fields[role]
        if fields and transform:  # it must see the view's columns
            reader = viewed(_SamplesReader(storage, None, all_fields=False), storage.split, fields)
            reader = Mapped(reader, transform, "The transform")
        else:
            reader = _SamplesReader(storage, transform, all_fields=transform is None)
            reader = viewed(reader, storage.split, fields)
        super().__init__(reader, limit)


class _SamplesReader(StoredReader):
    _storage: TarStorage

    def __init__(
        self, storage: TarStorage, transform: ItemTransform | None, *, all_fields: bool
    ) -> None:
        self._storage = storage
        self._transform = transform
        # Every batch has the same fields, unless there are too many suffixes to list.
        self._fields = list(
            map(_field_name, storage.names if all_fields and storage.lists_all_names else [])
        )
        self.info = DatasetInfo(
            Identity("Samples", storage.description.arguments),
            storage.description.version,
            len(storage),
            storage.remote,
            # Reading releases the GIL, and bytes are costly to send between processes.
            backend="threads",
            functions=int(transform is not None),
        )

    def read(self, request: Request, buffers: Buffers) -> Batch:
        self._storage.open_all(request.indices)
        with isolated_generators(self._transform):
            items = request.map_rows(self._storage.sample, self._build_item)
        keys = [item["key"] for item in items]
        names = dict.fromkeys(["key", *self._fields])
        for item in items:
            names.update(item)
        return {
            name: collate(name, [item.get(name) for item in items], keys, buffers) for name in names
        }

    def ranges(self, request: Request) -> Iterable[Range]:
        return self._storage.ranges(request.indices.tolist(), None)

    def _build_item(self, row: int, sample: LazySample, seed: int) -> dict[str, Any]:
        item = {name: sample.get(name) for name in sample.names()}
        if "key" in item:
            item[_field_name("key")] = item["key"]
        item["key"] = sample.key
        if self._transform is None:
            return item
        return transform_item(self._transform, item, seed, sample)


def _as_member(value: object) -> bytes:
    return str(value).encode()


def _field_name(suffix: str) -> str:
    """Name a member in the batch. The suffix `key` would clash with the sample's own key."""
    return ".key" if suffix == "key" else suffix
