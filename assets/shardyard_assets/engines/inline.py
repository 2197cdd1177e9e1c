"""Runs tasks one after another in this process, where a debugger can follow them."""

from collections.abc import Generator, Sequence
from typing import TypeVar

from shardyard_assets.engines.tasks import EngineSettings, Failure, Task, attempt
from shardyard_assets.progress import Advance

R = TypeVar("R")


def run(
    settings: EngineSettings, tasks: Sequence[Task[R]], advance: Advance
) -> Generator[tuple[int, R | Failure], None, None]:
    for index, task in enumerate(tasks):
        yield index, attempt(task, advance)
