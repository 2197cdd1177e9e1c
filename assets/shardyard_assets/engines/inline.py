"""Run tasks one after another in this process, where a debugger can follow them."""

import sys
from collections.abc import Generator, Sequence
from contextlib import redirect_stdout
from typing import TypeVar

from shardyard_assets.engines.tasks import EngineSettings, Failure, Task, run_catching
from shardyard_assets.progress import Advance

R = TypeVar("R")


def run(
    settings: EngineSettings, tasks: Sequence[Task[R]], advance: Advance
) -> Generator[tuple[int, R | Failure], None, None]:
    for index, task in enumerate(tasks):
        with redirect_stdout(sys.stderr):  # keep a task's output out of `--json`
            outcome = run_catching(task, advance)
        yield index, outcome
