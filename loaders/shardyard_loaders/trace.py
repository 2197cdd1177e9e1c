"""Which samples a saved state will deliver next."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardyard_loaders.datasets import KINDS
from shardyard_loaders.state import SavedState, check_same_data
from shardyard_loaders.storage.base import Origin
from shardyard_loaders.storage.opening import Location
from shardyard_store.errors import UsageError


@dataclass(frozen=True)
class NextStep:
    epoch: int
    step: int
    source: str | None
    """Its name in the mix."""
    dataset: str
    version: str
    samples: list[Origin]
    """The global batch."""


def next_step(state: Mapping[str, Any], store: Location | None = None) -> NextStep:
    """Only indexes and sample tables are read, so a sample that `on_error` would skip is shown."""
    saved = SavedState.parse(state)
    schedule, place = saved.schedule, saved.place
    if not schedule.steps_left(place):
        place = schedule.start_of(place.epoch + 1, place)
    step = next(schedule.steps(place))
    source = saved.sources[step.source]
    if source.kind not in KINDS or "data" not in source.arguments:
        raise UsageError(
            f"The state does not say how to open its dataset, a {source.kind}: "
            "that is of a class of your own, or was given as a long list of files."
        )
    try:
        dataset = KINDS[source.kind](**source.arguments, store=store)
    except TypeError as error:
        raise UsageError(f"The loader state is damaged: {error}.") from error
    check_same_data(source, dataset)
    indices, _ = schedule.stream(step.source).at(step.position, np.arange(step.samples))
    samples = [dataset._origin(index) for index in indices.tolist()]
    return NextStep(
        place.epoch, place.step, source.name or None, repr(dataset), dataset.version, samples
    )
