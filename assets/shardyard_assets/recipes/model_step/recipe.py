"""The base class of recipes that store what a model computes for each sample."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, Generic, TypeVar

from shardyard_assets.inputs.listing import Input
from shardyard_assets.recipes.job import ShardJob
from shardyard_assets.recipes.model_step.batches import Batcher, Model, S
from shardyard_assets.recipes.model_step.earlier import EarlierResults, EarlierShard
from shardyard_assets.recipes.model_step.params import ModelParams
from shardyard_assets.recipes.model_step.samples import Values
from shardyard_assets.recipes.records.base import RecordRecipe
from shardyard_store.releases.released_shards import read_verified

M = TypeVar("M", bound=ModelParams)


class ModelRecipe(RecordRecipe[M], Generic[M, S]):
    """A sample's result depends on its key, its inputs, the model and the parameters alone.

    So results are carried over. The `locator` of a shard's first input lists the `EarlierShard`s
    that may hold some.
    """

    derives = True
    not_in_results: frozenset[str] = frozenset()
    """The entries of `depends_on` that change a shard, but no result of the model."""

    @abstractmethod
    def model_inputs(self, job: ShardJob, *, reading: bool) -> Iterator[S]:
        """Yield the shard's samples. Without `reading`, only their keys and digests are used."""

    @abstractmethod
    def load(self, summary: Mapping[str, Any]) -> Model:
        """Return the model. It is asked for once in each shard that needs it."""

    def earlier_digests(self, shard: EarlierShard) -> Sequence[str | None]:
        """The `ModelInput.digest` that each row of an earlier shard was computed from."""
        return list(shard.own.stored_table(read_verified)["content_hash"].to_pylist())

    def user_code(self) -> Sequence[str]:
        return [self.params.reference] if self.params.kind == "callable" else []

    def gpus(self) -> int:
        if self.params.kind in (None, "phash") or self.params.device in ("cpu", "mps"):
            return 0
        import torch

        count = torch.cuda.device_count()
        return count if self.params.device in (None, "cuda") else min(count, 1)

    def results(self, job: ShardJob) -> Iterator[tuple[S, Values]]:
        """Yield each sample with the model's result, or with the fields of its earlier record."""
        batcher: Batcher[S] = Batcher(job, lambda: self.load(job.summary), self.params.batch_size)
        with closing(self._earlier(job)) as earlier:
            yield from batcher.results(self.model_inputs(job, reading=True), earlier.find)

    def to_compute(self, inputs: Sequence[Input], summary: Mapping[str, Any]) -> int:
        """The number of a shard's samples that the model would see."""
        with closing(ShardJob(inputs, summary, Path(), lambda count: None)) as job:
            earlier = self._earlier(job)
            return sum(each not in earlier for each in self.model_inputs(job, reading=False))

    def _earlier(self, job: ShardJob) -> EarlierResults:
        return EarlierResults(job.all_inputs, self.earlier_digests)
