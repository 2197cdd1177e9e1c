"""Engines run tasks, locally or on a cluster.

They know nothing about shards, and a failed task does not stop the others.
"""

from collections.abc import Generator, Sequence
from importlib import import_module
from typing import TypeVar

from shardyard_assets.engines.tasks import EngineSettings, Failure, Task
from shardyard_assets.progress import Advance
from shardyard_store.errors import needs_extra

__all__ = ["EngineSettings", "Failure", "Task", "run_tasks"]

R = TypeVar("R")


def run_tasks(
    settings: EngineSettings, tasks: Sequence[Task[R]], advance: Advance
) -> Generator[tuple[int, R | Failure], None, None]:
    """Yield each task's index and outcome as it ends. Closing the generator cancels the rest."""
    extra = "dask" if settings.kind == "dask" else "build"
    with needs_extra(extra, f"The {settings.kind} engine"):
        engine = import_module(f"{__name__}.{settings.kind}")
    yield from engine.run(settings, tasks, advance)
