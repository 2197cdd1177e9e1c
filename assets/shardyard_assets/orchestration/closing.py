"""Ending a step's work when its run is stopped.

An interrupt that arrives while Dagster stores an event is raised outside the step's generator,
which is then left open. Its workers and cluster jobs would go on, unless something closed it.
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
    stack: ExitStack = context.resources.shardyard_exits
    return stack.enter_context(closing(events))
