"""Listing the samples of any step, without reading them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from shardyard_loaders.datasets.reader import BatchReader
from shardyard_loaders.sampling.schedule import Cursor, Schedule
from shardyard_loaders.sampling.shares import shares
from shardyard_loaders.storage.base import SampleOrigin


@dataclass(frozen=True)
class TracedStep:
    """The samples of one step. In a mix per sample, `source`, `dataset` and `version` are lists."""

    epoch: int
    step: int
    source: str | list[str] | None
    """The dataset's name in the mix, or None for a single dataset."""
    dataset: str | list[str]
    version: str | list[str]
    samples: list[SampleOrigin]
    """The samples of the global batch, in rank order."""

    def as_json(self) -> dict[str, Any]:
        return vars(self) | {"samples": [each._asdict() for each in self.samples]}


def trace_step(
    schedule: Schedule, cursor: Cursor, step: int, reader: Callable[[int], BatchReader]
) -> TracedStep:
    """Describe the step that comes `step` steps after the next one, or before it if negative.

    Only indexes and sample tables are read, so a sample that `on_error` would replace is listed
    too.
    """
    cursor = schedule.advance(cursor, step) if step >= 0 else schedule.rewind(cursor, -step)
    if not schedule.steps_left(cursor):
        cursor = schedule.start_of(cursor.epoch + 1, cursor)
    share, _ = next(shares(schedule, cursor, 0, 1))
    indices = share.indices.tolist()
    sources = [share.source] * len(indices) if share.sources is None else share.sources.tolist()

    def of_sources(fact: Callable[[int], str]) -> str | list[str]:
        return fact(share.source) if share.sources is None else list(map(fact, sources))

    return TracedStep(
        cursor.epoch,
        cursor.step,
        of_sources(schedule.names.__getitem__) or None,
        of_sources(lambda source: str(reader(source).info.identity)),
        of_sources(lambda source: reader(source).info.version),
        [reader(source).origin(index) for source, index in zip(sources, indices, strict=True)],
    )
