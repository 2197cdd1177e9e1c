"""Finding the samples of a step from a saved state alone, by opening its datasets again."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import Any

from shardyard_loaders.datasets.reader import BatchReader, Identity
from shardyard_loaders.datasets.reopening import reopen
from shardyard_loaders.datasets.sampling_options import Source
from shardyard_loaders.pipeline.tracing import TracedStep, trace_step
from shardyard_loaders.sampling.population import Population
from shardyard_loaders.state import SavedSource, SavedState, check_same_data, check_same_sampling
from shardyard_loaders.storage.opening import Location
from shardyard_store.errors import UsageError


def next_step(state: Mapping[str, Any], store: Location | None = None, step: int = 0) -> TracedStep:
    """Like `trace_step`, for a saved state. It opens only the datasets that it needs."""
    saved = SavedState.parse(state)

    @cache
    def reader(number: int) -> BatchReader:
        source = saved.sources[number]
        identity = Identity(source.kind, source.arguments)
        opened = reopen(identity, source.version, source.samples, store)
        check_same_data(source, replace(opened.info, identity=identity))
        return opened

    def population(number: int, source: SavedSource) -> Population:
        if not (source.sample_weights or source.groups):
            return Population(source.samples)
        cannot = UsageError(
            "The state does not hold its loader's weights or group_by, because they were given as "
            "an array or come from a dataset of your own. In Python, load the state into that "
            f"loader and call loader.trace({step})."
        )
        opened = reader(number)
        try:
            again = Source.of(source.name, opened, source.weights_by, source.grouped_by)
            check_same_sampling(source, again)
        except UsageError as error:
            raise cannot from error
        return again.population

    populations = tuple(population(*each) for each in enumerate(saved.sources))
    return trace_step(saved.schedule(populations), saved.cursor, step, reader)
