"""What all engines share: their settings, the task interface and task failures."""

import pickle
import traceback
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Protocol, TypeVar

from pydantic import BeforeValidator, Field

from shardyard_assets.progress import Advance
from shardyard_assets.settings import Count, Seconds, Settings
from shardyard_store.errors import ShardyardError
from shardyard_store.errors.messages import as_lines, quoted

R_co = TypeVar("R_co", covariant=True)

Lines = Annotated[list[str], BeforeValidator(lambda v: v.splitlines() if isinstance(v, str) else v)]


class EngineSettings(Settings):
    """The `engine` block. An engine ignores other engines' keys, so `--engine` can switch kinds."""

    kind: Literal["local", "inline", "slurm", "dask"] = "local"
    workers: Count | None = None
    max_parallel: Count | None = None
    time: Seconds | None = None
    partition: str | None = None
    account: str | None = None
    cpus: Count | None = None
    gpus: Annotated[str, Field(pattern=r"^([\w.-]+:)?\d+$")] | None = None
    memory: Annotated[str, Field(pattern=r"^\d+ ?([KMGTkmgt]i?[Bb]?)?$")] | None = None
    setup: Lines = []
    extra: dict[str, Any] = {}
    folder: str = ".shardyard/jobs"
    address: str | None = None


class Task(Protocol[R_co]):
    """A unit of work that can be pickled, and is safe to run twice."""

    def run(self, advance: Advance) -> R_co: ...


@dataclass(frozen=True)
class PickledTask:
    """A task that is unpickled as it runs, so a failed import counts as the task's failure."""

    data: bytes

    def run(self, advance: Advance) -> Any:
        return pickle.loads(self.data).run(advance)


@dataclass(frozen=True)
class Failure:
    """The outcome of a task that did not succeed."""

    message: str
    error: type[ShardyardError] | None = None
    """The exception's class, if it was one of Shardyard's own."""
    traceback: str = ""
    """The traceback, if it was any other exception."""

    @property
    def in_full(self) -> str:
        return as_lines(self.message, *[quoted(self.traceback)] * bool(self.traceback))


def run_catching(task: Task[R_co], advance: Advance) -> R_co | Failure:
    try:
        return task.run(advance)
    except ShardyardError as error:
        return Failure(str(error), type(error))
    except (Exception, SystemExit) as error:
        return Failure(f"{type(error).__name__}: {error}", traceback=traceback.format_exc().strip())
