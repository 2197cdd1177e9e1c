"""Engines run tasks. They know nothing of shards, and one failed task stops no other."""

from collections.abc import Generator, Sequence
from typing import TypeVar

from shardyard_assets.engines import inline, local
from shardyard_assets.engines.tasks import EngineSettings, Failure, Task
from shardyard_assets.progress import Advance

__all__ = ["EngineSettings", "Failure", "Task", "run_tasks"]

R = TypeVar("R")


def run_tasks(
    settings: EngineSettings, tasks: Sequence[Task[R]], advance: Advance
) -> Generator[tuple[int, R | Failure], None, None]:
    """Yield each task's index and outcome as it ends. Closing the generator cancels the rest."""
    engine = {"inline": inline.run, "local": local.run}[settings.kind]
    return engine(settings, tasks, advance)
