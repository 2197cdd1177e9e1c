"""Finding the samples that a saved state will deliver next."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardyard_loaders.datasets import KINDS
from shardyard_loaders.datasets.base import reader_of
from shardyard_loaders.state import SavedState, check_same_data
from shardyard_loaders.storage.base import Origin
from shardyard_loaders.storage.opening import Location
from shardyard_store.errors import UsageError


@dataclass(frozen=True)
class NextStep:
    epoch: int
    step: int
    source: str | None
    """The dataset's name in the mix, or None for a single dataset."""
    dataset: str
    version: str
    samples: list[Origin]
    """The samples of the global batch, in rank order."""


def next_step(state: Mapping[str, Any], store: Location | None = None) -> NextStep:
    """Describe the step after a saved state.

    Only indexes and sample tables are read, so a sample that `on_error` would replace is listed
    too.
    """
    saved = SavedState.parse(state)
    schedule, cursor = saved.schedule, saved.cursor
    if not schedule.steps_left(cursor):
        cursor = schedule.start_of(cursor.epoch + 1, cursor)
    step = next(schedule.steps(cursor))
    source = saved.sources[step.source]
    if source.kind not in KINDS or "data" not in source.arguments:
        raise UsageError(
            f"The state does not say how to open its dataset, a {source.kind}: "
            "it has a class of your own, or was given as a long list of files."
        )
    try:
        dataset = KINDS[source.kind](**source.arguments, store=store)
    except TypeError as error:
        raise UsageError(f"The loader state is damaged: {error}.") from error
    reader = reader_of(dataset)
    check_same_data(source, reader.info)
    indices, _ = schedule.stream(step.source).at(step.position, np.arange(step.samples))
    samples = [reader.origin(index) for index in indices.tolist()]
    return NextStep(
        cursor.epoch, cursor.step, source.name or None, repr(dataset), dataset.version, samples
    )
