"""The job of every worker: from a rank's share of a step to its batch."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from shardyard_loaders.cache.prefetched import Prefetched
from shardyard_loaders.cache.remote_files import Range, use_prefetched
from shardyard_loaders.datasets.collate import collate_items
from shardyard_loaders.datasets.reader import BatchReader, Request
from shardyard_loaders.datasets.transforms import isolated_generators, seed_generators
from shardyard_loaders.pipeline.nesting import without_samples
from shardyard_loaders.sampling.order import derive
from shardyard_loaders.sampling.population import Population
from shardyard_loaders.sampling.shares import Share
from shardyard_loaders.workers.buffers import Buffers
from shardyard_store.errors import UsageError
from shardyard_store.errors.messages import one_line

CollateFunction = Callable[[list[Any]], Any]

_MAX_NAMED_SAMPLES = 8


@dataclass(frozen=True)
class ReadJob:
    """Turns a rank's shares into calls of the sources' readers."""

    names: tuple[str, ...]
    readers: tuple[BatchReader, ...]
    populations: tuple[Population, ...]
    shuffled: bool
    skip_errors: bool
    collate_fn: CollateFunction | None = None
    on_device: bool = False
    """Whether readers may leave `Deferred` fields to the loader's device."""
    _fields: dict[int, list[str]] = field(default_factory=dict)
    """The names in an item of each source, as far as they were looked up."""

    def __call__(
        self, task: tuple[Share, Prefetched | None], buffers: Buffers
    ) -> tuple[Any, list[str]]:
        """Return a share's batch, and the errors of the samples that were replaced in it."""
        share, prefetched = task
        skipped: list[str] = []
        with use_prefetched(prefetched):
            batch = self._batch(share, buffers, skipped)
            if share.empty:
                return without_samples(batch, self._batch(share.twice(), buffers, [])), []
        return batch, skipped

    def ranges(self, share: Share) -> Iterator[Range]:
        """List the remote bytes to prefetch for a share."""
        for part, _ in share.by_source():
            if (reader := self.readers[part.source]).info.remote:
                yield from reader.ranges(self._request(part, []))

    def uses_global_generators(self, source: int) -> bool:
        return self.collate_fn is not None or self.readers[source].info.uses_global_generators

    def describe(self, share: Share) -> str:
        """Name a share's samples for a message. It reads nothing, since storage may be stalled."""
        described = []
        for part, _ in share.by_source():
            shown = ", ".join(map(str, part.indices[:_MAX_NAMED_SAMPLES].tolist()))
            more = ", ..." if len(part.indices) > _MAX_NAMED_SAMPLES else ""
            name = f" of '{name}'" if (name := self.names[part.source]) else ""
            described.append(f"{shown}{more}{name}")
        return f"the samples at the indices {' and '.join(described)}"

    def _batch(self, share: Share, buffers: Buffers, skipped: list[str]) -> Any:
        if share.sources is None and self.collate_fn is None:
            batch = self.readers[share.source].read(self._request(share, skipped), buffers)
            return self._with_source(batch, share.source)
        items: list[Any] = [None] * len(share.indices)
        for part, rows in share.by_source():
            read = self.readers[part.source].items(self._request(part, skipped))
            for row, item in zip(rows, read, strict=True):
                items[row] = item
        sources = [share.source] * len(items) if share.sources is None else share.sources.tolist()
        if self.collate_fn is None:
            return self._collate_mixed(items, sources, buffers)
        with isolated_generators(self.collate_fn):
            seed_generators(derive(int(share.seeds[0]), "collate"))
            try:
                return self.collate_fn(list(map(self._with_source, items, sources)))
            except Exception as error:
                samples = self._describe_items(share, items)
                error.add_note(one_line(f"collate_fn raised this on {samples}."))
                raise

    def _collate_mixed(self, items: list[Any], sources: list[int], buffers: Buffers) -> Any:
        """Collate the items of several sources. The fields do not depend on which ones occur."""
        infos = [reader.info for reader in self.readers]
        kinds = {each.torch_collated or (each.identity.kind, each.functions) for each in infos}
        collate = self.readers[0].collate if len(kinds) == 1 else collate_items
        if not all(isinstance(item, Mapping) for item in items):
            return collate(items, buffers)
        fields = {source: list(item) for source, item in zip(sources, items, strict=True)}
        fields = {n: fields.get(n) or self._look_up_fields(n) for n in range(len(self.readers))}
        shared = set.intersection(*map(set, fields.values()))
        listed = {name: None for names in fields.values() for name in names if name not in shared}
        batch = collate([{n: v for n, v in e.items() if n not in listed} for e in items], buffers)
        batch |= {name: [item.get(name) for item in items] for name in listed}
        self._check_no_source(batch, next((n for n in fields if "source" in fields[n]), 0))
        return batch | {"source": [self.names[source] for source in sources]}

    def _look_up_fields(self, source: int) -> list[str]:
        if source not in self._fields:
            substitutes = partial(self.populations[source].substitute, 0)
            index, seed = np.array([substitutes(0, 0)]), np.zeros(1, np.uint64)
            [item] = self.readers[source].items(Request(index, seed, substitutes, skip_errors=True))
            self._fields[source] = list(item) if isinstance(item, Mapping) else []
        return self._fields[source]

    def _with_source(self, value: Any, source: int) -> Any:
        """Add the source's name to an item or a batch of a mix, if that is a dict."""
        if not self.names[source] or not isinstance(value, Mapping):
            return value
        self._check_no_source(value, source)
        return {**value, "source": self.names[source]}

    def _check_no_source(self, value: Mapping[str, Any], source: int) -> None:
        if "source" in value:
            raise UsageError(
                f"'{self.names[source]}' has a column 'source', where a Mix puts its own. "
                "Rename the column."
            )

    def _describe_items(self, share: Share, items: list[Any]) -> str:
        if all(isinstance(item, Mapping) and "key" in item for item in items):
            return f"the keys {[item['key'] for item in items]}"
        return self.describe(share)

    def _request(self, share: Share, skipped: list[str]) -> Request:
        substitutes = partial(self.populations[share.source].substitute, share.group)
        on_device = self.on_device and not share.empty
        return Request(
            share.indices,
            share.seeds,
            substitutes,
            self.shuffled,
            self.skip_errors,
            skipped,
            on_device,
        )
