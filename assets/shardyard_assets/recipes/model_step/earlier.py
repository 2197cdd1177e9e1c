"""Finding a sample's result in the previous release, so that the model need not see it again."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from shardyard_assets.inputs.listing import Input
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
    """One shard's results in the earlier shards, by key and by the digest of the inputs.

    A shard that is damaged or gone has no results, so that the model computes them again.
    """

    def __init__(
        self,
        inputs: Sequence[Input],
        digests: Callable[[EarlierShard], Sequence[str | None]],
    ) -> None:
        """`digests` returns the `ModelInput.digest` that each row of a shard was computed from."""
        self._shards: Sequence[EarlierShard] = inputs[0].locator or ()
        self._rows: dict[tuple[str, str | None], tuple[int, int]] = {}
        self._files: dict[int, tuple[RecordFile, list[str]] | None] = {}
        self._stack = ExitStack()
        # If the parent was shuffled, the earlier shards may hold every sample between them.
        wanted = input_names(inputs) if self._shards else None
        for number, shard in enumerate(self._shards):
            with suppress(StoreError):
                table, computed_from = shard.own.stored_table(read_verified), digests(shard)
                rows = pc.indices_nonzero(pc.is_in(table[name_column(inputs)], wanted))
                keys = table["key"].take(rows).to_pylist()
                for row, key in zip(rows.to_pylist(), keys, strict=True):
                    self._rows[key, computed_from[row]] = number, row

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


def name_column(inputs: Sequence[Input]) -> str:
    """The column that tells which earlier samples may come from these inputs.

    A motion clip gives several samples, whose keys are known only once it is read.
    """
    return "key" if inputs[0].parent else "source"


def input_names(inputs: Sequence[Input]) -> pa.Array:
    if not inputs[0].parent:
        return pa.array([each.source for each in inputs], pa.large_string())
    return pa.concat_arrays([stored_names(each.parent, "key") for each in inputs if each.parent])


def stored_names(shard: ReleasedShard, column: str) -> pa.Array:
    with suppress(StoreError):  # a worker reports a damaged parent
        return shard.stored_table()[column].cast(pa.large_string()).combine_chunks()
    return pa.array([], pa.large_string())


def _record(file: RecordFile, names: Sequence[str], row: int) -> Values:
    return {name: file.get(name, row) for name in names}
