"""What all engines share: their settings, a task, and its failure."""

import traceback
from dataclasses import dataclass
from typing import Literal, Protocol, TypeVar

from shardyard_assets.progress import Advance
from shardyard_assets.settings import Count, Seconds, Settings
from shardyard_store.errors import ShardyardError

R_co = TypeVar("R_co", covariant=True)


class EngineSettings(Settings):
    kind: Literal["local", "inline"] = "local"
    workers: Count | None = None
    """By default, one for each CPU that this process may use."""
    time: Seconds | None = None
    """How long one task may take before its worker is ended."""


class Task(Protocol[R_co]):
    """A piece of work that can be pickled, and run twice without harm."""

    def run(self, advance: Advance) -> R_co: ...


@dataclass(frozen=True)
class Failure:
    message: str
    error: type[ShardyardError] | None = None
    """The kind of an expected failure."""
    traceback: str = ""
    """Given for an unexpected one."""


def attempt(task: Task[R_co], advance: Advance) -> R_co | Failure:
    try:
        return task.run(advance)
    except ShardyardError as error:
        return Failure(str(error), type(error))
    except Exception as error:
        return Failure(f"{type(error).__name__}: {error}", traceback=traceback.format_exc().strip())
