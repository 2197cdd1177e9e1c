"""Any tar's samples, undecoded."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from shardyard_loaders.cache import Range
from shardyard_loaders.datasets.base import Batch, Dataset, Identity, Request
from shardyard_loaders.datasets.collate import collate
from shardyard_loaders.datasets.transforms import borrowed_generators, transformed_item
from shardyard_loaders.sampling.order import Indices, Seeds
from shardyard_loaders.storage.base import Origin, Sample
from shardyard_loaders.storage.opening import Data, Location, open_storage
from shardyard_loaders.storage.tars.base import TarStorage
from shardyard_loaders.workers.buffers import Buffers
from shardyard_store.errors import UsageError


class Samples(Dataset):
    """The members of WebDataset tars, in place or in a release.

    A batch has `key`, and for each lower-case suffix a list of bytes, with None for a sample that
    lacks the member.

    Args:
        data: A REF. Or, as a `Path` or with a slash, a folder, tar, glob or `{000..009}` range.
        limit: Use only the first so many samples.
        transform: Gets a dict of `key` and one sample's members, and gives a dict. Its numbers,
            arrays and tensors are stacked. It may raise SampleError for `on_error` to handle.
    """

    _backend = "threads"  # reading releases the GIL, and bytes are costly to send between processes

    def __init__(
        self,
        data: Data,
        split: str | None = None,
        *,
        store: Location | None = None,
        limit: int | None = None,
        transform: Callable[[dict[str, Any]], Mapping[str, Any]] | None = None,
    ) -> None:
        self._storage = open_storage(data, split, store)
        about = self._storage.description
        if not isinstance(self._storage, TarStorage):
            raise UsageError(f"{about.title} holds Arrow files, not tars. Read it with Images.")
        # Every batch has the same entries, unless suffixes are too many to list.
        listed = self._storage.names if self._storage.lists_all_names else []
        self._suffixes = list(map(_entry, listed))
        self.passed_over = about.passed_over
        """The tar members that belong to no sample, such as folders and hidden files."""
        identity = Identity("Samples", about.arguments)
        super().__init__(
            identity,
            about.version,
            len(self._storage),
            limit=limit,
            transform=transform,
            remote=self._storage.remote,
        )

    def _ranges(self, indices: Indices, seeds: Seeds) -> Iterable[Range]:
        return self._storage.ranges(indices.tolist(), None)

    def _read(self, request: Request, buffers: Buffers) -> Batch:
        self._storage.open_all(request.indices)
        with borrowed_generators(self._transform):
            items = request.each(self._storage.sample, self._build)
        keys = [item["key"] for item in items]
        names = dict.fromkeys(["key", *([] if self._transform else self._suffixes)])
        for item in items:
            names.update(item)
        return {
            name: collate(name, [item.get(name) for item in items], keys, buffers) for name in names
        }

    def _origin(self, index: int) -> Origin:
        return Origin(*self._storage.origin(index))

    def _build(self, row: int, sample: Sample, seed: int) -> dict[str, Any]:
        item = {name: sample.get(name) for name in sample.names()}
        if "key" in item:
            item[_entry("key")] = item["key"]
        item["key"] = sample.key
        if self._transform is None:
            return item
        return transformed_item(self._transform, item, seed, sample)


def _entry(suffix: str) -> str:
    return ".key" if suffix == "key" else suffix  # `key` is the sample's own
