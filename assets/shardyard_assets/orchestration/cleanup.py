"""Stop a step's workers and cluster jobs when its run is interrupted.

An interrupt that arrives while Dagster stores an event is raised outside the step's generator,
which is left open with its work still running. A resource closes the generator when the run ends.
"""

from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing
from typing import TypeVar

import dagster as dg

T = TypeVar("T")


@dg.resource(description="Ends a build's workers and jobs when its run ends.")
def _exits() -> Iterator[ExitStack]:
    with ExitStack() as stack:
        yield stack


RESOURCES = {"shardyard_exits": _exits}


def closed_with_run(
    context: dg.OpExecutionContext | dg.AssetExecutionContext, events: Generator[T, None, None]
) -> Iterator[T]:
    """Return `events`, registered to be closed when the run ends."""
    stack: ExitStack = context.resources.shardyard_exits
    return stack.enter_context(closing(events))
