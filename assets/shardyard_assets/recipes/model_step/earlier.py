"""Finding a sample's result in the previous release, so that the model need not see it again."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial

from shardyard_assets.recipes.model_step.samples import ModelInput, Values
from shardyard_store.errors import StoreError
from shardyard_store.formats.records.arrow_file import RECORDS_FILE, RecordFile
from shardyard_store.releases.released_shards import ReleasedShard, read_verified


@dataclass(frozen=True)
class EarlierShard:
    """A shard of the previous release that was built with the same model and parameters."""

    own: ReleasedShard
    parent: ReleasedShard | None
    """The parent's shard that it was built from, if the store still has that release."""


class EarlierResults:
    """The results in some earlier shards, by key and by the digest of the inputs.

    A shard that is damaged or gone has no results, so that the model computes them again.
    """

    def __init__(
        self,
        shards: Sequence[EarlierShard],
        digests: Callable[[EarlierShard], Sequence[str | None]],
    ) -> None:
        """`digests` returns the `ModelInput.digest` that each row of a shard was computed from."""
        self._shards = shards
        self._rows: dict[tuple[str, str | None], tuple[int, int]] = {}
        self._files: dict[int, tuple[RecordFile, list[str]] | None] = {}
        self._stack = ExitStack()
        for number, shard in enumerate(shards):
            with suppress(StoreError):
                keys = shard.own.stored_table(read_verified)["key"].to_pylist()
                for row, identity in enumerate(zip(keys, digests(shard), strict=True)):
                    self._rows[identity] = number, row

    def close(self) -> None:
        self._stack.close()

    def __contains__(self, sample: ModelInput) -> bool:
        return (sample.origin.key, sample.digest) in self._rows

    def find(self, sample: ModelInput) -> Callable[[], Values] | None:
        """Return a function that reads the sample's earlier record, or None if it has none."""
        if sample not in self:
            return None
        number, row = self._rows[sample.origin.key, sample.digest]
        if number not in self._files:
            self._files[number] = None
            with suppress(StoreError):
                on_disk = self._shards[number].own.file(RECORDS_FILE).on_disk()
                file = RecordFile(self._stack.enter_context(on_disk))
                self._files[number] = file, list(file.fields())
        return partial(_record, *opened, row) if (opened := self._files[number]) else None


def _record(file: RecordFile, names: Sequence[str], row: int) -> Values:
    return {name: file.get(name, row) for name in names}
